"""From the text that a model wrote to the call that it meant."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ..._base import limits
from ..._base.json import decode, encode
from .._messages import ToolCall
from .._request import ToolSpec
from .mending import DigitsNeeded, exactly, only_match, parameters_of, spelling

_NAMESPACE = r"(?i)^(?:functions?|tools?|default_api)[.:/]+"
_SUFFIX = r"(?s)(?:<\|.*|:\d+|\(\))$"  # gpt-oss leaks its channel, and Kimi the call's number


def parse_arguments(text: str) -> dict[str, Any] | str:
    """The arguments, or what is wrong with them."""
    if len(text) > limits.ARGUMENT_CHARS:
        return f"are longer than the limit of {limits.ARGUMENT_CHARS:,} characters"
    try:
        args: Any = _decode(text)
    except ValueError as error:
        return f"are not valid JSON ({error})"
    if isinstance(args, str) and args.lstrip().startswith(("{", '"')):  # encoded twice
        return parse_arguments(args)
    if not isinstance(args, dict):
        return "are not a JSON object"
    if len(text) > 2 * limits.JSON_DEPTH and limits.too_deep(args):
        return f"nest deeper than the limit of {limits.JSON_DEPTH} levels"
    return args


def as_meant(call: ToolCall, fragments: Sequence[str], tools: Sequence[ToolSpec]) -> ToolCall:
    """The call in its tool's own terms. `fragments` are its arguments as the model wrote them."""
    tool = _tool_named(call.name, tools)
    if tool is None:
        return call
    if tool.name != call.name:
        call = replace(call, name=tool.name)
    if not call.args:
        return call
    try:
        parameters = parameters_of(encode(tool.parameters))
        try:
            args = parameters.mend_arguments(call.args)
        except DigitsNeeded:
            text = "".join(fragments)
            # A provider that makes its own events may end a call with other arguments than it streamed.
            is_same = parse_arguments(text) == call.args
            args = parameters.mend_arguments(exactly(text if is_same else json.dumps(call.args)))
        if args is not call.args:
            plain = parse_arguments(
                json.dumps(args, default=float)
            )  # without Decimals, and within the limits
            return replace(call, args=plain) if isinstance(plain, dict) else call
    except RecursionError, ArithmeticError:
        pass
    return call


def _decode(text: str) -> Any:
    try:
        return decode(text, exact=True)
    except ValueError as error:
        if "control character" not in str(error):
            raise
    with suppress(RecursionError):  # a line break or a tab that was not escaped
        text = json.dumps(json.loads(text, strict=False))
    return decode(text, exact=True)


def _tool_named(name: str, tools: Sequence[ToolSpec]) -> ToolSpec | None:
    for tool in tools:
        if tool.name == name:
            return tool
    by_name = {tool.name: tool for tool in tools}
    bare = re.sub(_SUFFIX, "", re.sub(_NAMESPACE, "", name.strip())).strip()
    return by_name.get(bare) or by_name.get(only_match(bare, list(by_name), spelling) or "")
