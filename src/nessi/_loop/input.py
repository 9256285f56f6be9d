"""What an application hands to a loop, checked and made storable. Both raise for a caller's mistake."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from .._base.json import scrub
from .._events import Answer, ToolResult
from .._tools.values import normalise
from ..ai import File, Part, Text, UserMessage

Input = str | Sequence[Part] | UserMessage
"""What a loop answers: a text, a list of texts and files, or a whole message."""


def checked_input(input: Input) -> UserMessage:
    """The message that `agent.run(input)` would store."""
    content = input.content if isinstance(input, UserMessage) else input
    parts: list[Text | File] = []
    for part in content if isinstance(content, (list, tuple)) else [content]:
        if not isinstance(part, (str, Text, File)):
            raise TypeError(f"Input is made of strings and nessi.File objects, not {type(part).__name__}.")
        parts.append(
            part if isinstance(part, File) else Text(scrub(part if isinstance(part, str) else part.text))
        )
    if not any(isinstance(part, File) or part.text.strip() for part in parts):
        raise ValueError("The input is empty. To resume a conversation, pass no input.")
    return UserMessage(parts)


def checked_answer(answer: Answer) -> Answer:
    """The answer that `loop.push(answer)` would store."""
    if isinstance(answer, ToolResult):
        result, files = normalise(answer.result)
        answer = replace(answer, result=result, files=[*answer.files, *files] or ())
    try:
        checked: Answer = msgspec.convert(msgspec.to_builtins(answer), Answer)
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"This is no valid ApprovalResponse or ToolResult: {error}") from None
    return checked
