"""A call's outcome as it is stored: plain JSON data, so that a live and a resumed loop send the same."""

from typing import Literal

import msgspec

from .._base.json import scrub
from .._events import ToolResult
from .._log.calls import OpenCall
from ..ai import Issue, ToolCall, ToolResultMessage

type FailureReason = Literal[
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
    call, answer = open_call.call, open_call.answer
    if isinstance(answer, ToolResult):
        return Outcome(
            ToolResultMessage(call.id, call.name, answer.result, answer.is_error, files=answer.files)
        )
    if answer and not answer.approved:
        return failure(call, "denied", f"The user denied this call. {answer.reason or ''}".rstrip())
    if open_call.state == "started":
        outcome = failure(call, "not_returned", "The call was started but did not return. It may have run.")
        return Outcome(open_call.with_approval(outcome.message), outcome.issue)
    return failure(call, "not_run", "The call was not run.")
