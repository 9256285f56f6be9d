"""From the text that a model wrote to a call's arguments."""

from collections.abc import Sequence
from typing import Any

from . import _limits as limits
from ._json import decode
from ._messages import ToolCall
from ._request import ToolSpec


def parse_arguments(text: str) -> dict[str, Any] | str:
    """The arguments, or what is wrong with them."""
    if len(text) > limits.ARGUMENT_CHARS:
        return f"are longer than the limit of {limits.ARGUMENT_CHARS:,} characters"
    try:
        args: Any = decode(text, exact=True)
    except ValueError as error:
        return f"are not valid JSON ({error})"
    if not isinstance(args, dict):
        return "are not a JSON object"
    if len(text) > 2 * limits.JSON_DEPTH and limits.too_deep(args):
        return f"nest deeper than the limit of {limits.JSON_DEPTH} levels"
    return args


def as_meant(call: ToolCall, fragments: Sequence[str], tools: Sequence[ToolSpec]) -> ToolCall:
    """The call in its tool's own terms. `fragments` are its arguments as the model wrote them."""
    return call
