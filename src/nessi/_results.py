"""A call's outcome as it is stored: plain JSON data, so that a live and a resumed loop send the same."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec

from ._conversation import OpenCall
from ._events import ToolResult
from .ai import File, Issue, ToolCall, ToolResultMessage
from .ai._json import decode, encode, scrub
from .ai._limits import JSON_DEPTH, too_deep

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FailureReason: TypeAlias = Literal[
    "unknown_tool",
    "invalid_arguments",
    "invalid_output",
    "tool_error",
    "exception",
    "timeout",
    "denied",
    "malformed_call",
    "not_run",
    "not_returned",
]


class NotJson(ValueError):
    pass


class Outcome(msgspec.Struct, frozen=True):
    message: ToolResultMessage
    issue: Issue | None = None


def failure(call: ToolCall, reason: FailureReason, text: str) -> Outcome:
    text = scrub(text)
    issue = Issue(
        "timeout" if reason == "timeout" else "tool_execution_error",
        text,
        reason=reason,
        scope="tool" if reason == "timeout" else None,
        call_id=call.id,
        name=call.name,
    )
    return Outcome(ToolResultMessage(call.id, call.name, {"error": text, "reason": reason}, True), issue)


def abandoned(open_call: OpenCall) -> Outcome:
    """The outcome of a call that is closed without running it, or without waiting for it."""
    call, answer = open_call.call, open_call.answers.get(open_call.call.id)
    if isinstance(answer, ToolResult):
        return Outcome(
            ToolResultMessage(call.id, call.name, answer.result, answer.is_error, files=answer.files)
        )
    if answer and not answer.approved:
        return failure(call, "denied", f"The user denied this call. {answer.reason or ''}".rstrip())
    if open_call.started:
        return failure(call, "not_returned", "The call was started but did not return. It may have run.")
    return failure(call, "not_run", "The call was not run.")


def normalise(value: object, adapter: "TypeAdapter[Any] | None" = None) -> tuple[Any, Sequence[File]]:
    """A value as JSON data of its own, and the files that it held, each leaving a note in its place.

    Raises `NotJson` for what JSON cannot hold.
    """
    if type(value) is str:
        return scrub(value), ()
    from pydantic_core import to_jsonable_python

    files: list[File] = []
    misfits: list[str] = []

    def fallback(unknown: object) -> object:
        if isinstance(unknown, File):
            files.append(unknown)
            return {"type": "file", "mediaType": unknown.media_type, "attachment": len(files)}
        if isinstance(unknown, msgspec.Struct):
            return msgspec.to_builtins(unknown)
        misfits.append(type(unknown).__name__)  # pydantic would wrap an exception
        return None

    def dump(value: object) -> Any:
        files.clear()
        if adapter:
            return adapter.dump_python(value, mode="json", by_alias=True, fallback=fallback, warnings=False)
        return to_jsonable_python(value, fallback=fallback)

    try:
        plain = dump(value)
    except UnicodeEncodeError:  # pydantic passes on a lone surrogate in a value, but not in a key
        plain = dump(_with_scrubbed_keys(value))
    if misfits:
        raise NotJson(f"JSON cannot hold a value of type {misfits[0]}")
    if too_deep(plain):
        raise NotJson(f"the value nests deeper than the limit of {JSON_DEPTH} levels")
    return decode(encode(plain)), files or ()


def _with_scrubbed_keys(value: object) -> object:
    if isinstance(value, dict):
        return {
            scrub(key) if isinstance(key, str) else key: _with_scrubbed_keys(item)
            for key, item in value.items()
        }
    return [_with_scrubbed_keys(item) for item in value] if isinstance(value, list | tuple) else value
