"""`structured()`: the ordinary loop with an output, awaited, which gives a value or raises."""

from dataclasses import dataclass
from typing import Any, Literal, cast

from ._aggregate import Aggregate
from ._errors import LoopError, StructuredErrorCode, StructuredOutputError, how_it_ended
from ._events import LoopEnd
from ._loop.answering import Answering
from ._loop.handle import Loop
from ._loop.settings import LoopOptions, Settings
from ._loop.speaker import goal_of
from .ai import UserMessage

_CODES: dict[str | None, StructuredErrorCode] = {
    "invalid_output": "invalid_output",
    "max_tokens": "truncated",
}


@dataclass(frozen=True)
class StructuredMeta:
    """How `structured()` got its value."""

    mode: Literal["native", "fallback", "repair", "tool_loop"]
    """`native` if the provider enforced the schema, `fallback` if only the prompt asked for it, `repair` after
    a correction, and `tool_loop` if the value came through a tool call."""
    attempts: int
    """How many replies the model wrote."""


@dataclass(frozen=True)
class Structured[T]:
    """What `structured()` returns: the validated `output`, how it was got, and what the loop used."""

    output: T
    meta: StructuredMeta
    aggregate: Aggregate

    @staticmethod
    def from_end(end: LoopEnd[T], mode: Literal["native", "fallback"] = "fallback") -> Structured[T]:
        """The result for the end of a loop that had an `output`. Raises `StructuredOutputError` if it has none."""
        code: StructuredErrorCode
        if end.reason == "aborted":
            code, text = "aborted", "The loop was aborted, or newer input has superseded it."
        elif end.reason == "paused":
            code, text = "unsupported_tool", "A tool asked a question, which needs agent.run()."
        elif end.reason == "max_turns":
            code, text = "max_turns", how_it_ended(end)
        elif end.reason != "stop":
            code, text = _CODES.get(end.error.reason if end.error else None, "loop_failed"), how_it_ended(end)
        else:
            turns, issues = end.aggregate.turns, end.aggregate.issues
            was_corrected = any(issue.reason == "corrected" for issue in issues)
            meta = StructuredMeta(
                "tool_loop" if turns[-1].tool_calls else "repair" if was_corrected else mode, len(turns)
            )
            return Structured(cast(T, end.output), meta, end.aggregate)
        raise StructuredOutputError(text, code, end.aggregate, end.text)


async def structured(agent: Settings, input: UserMessage | None, options: LoopOptions) -> Structured[Any]:
    goal = goal_of(agent, options)
    if goal is None:
        raise TypeError("structured() needs output=, here or on the agent.")
    if options.get("on_request") == "wait":
        raise ValueError('structured() has nobody to answer a request. Use run() for on_request="wait".')
    life, failure = Answering(agent, options, input), None
    try:
        end = await Loop[Any](life)
    except LoopError as error:
        end, failure = error.result, error
    if isinstance(life.cause, StructuredOutputError):
        raise StructuredOutputError(str(life.cause), life.cause.code, end.aggregate, end.text)
    try:
        result = Structured.from_end(
            end, "native" if agent.provider.supports_format(goal.format) else "fallback"
        )
    except StructuredOutputError as error:
        raise error from failure
    if ended_by := life.journal.conversation.loops[end.loop_id or ""].result:  # a tool with `ends_loop`
        try:
            return Structured(goal.type.validate(ended_by.result), result.meta, end.aggregate)
        except ValueError as error:
            text = f"The tool {ended_by.name} ended the loop with a result that is no valid output: {error}"
            raise StructuredOutputError(text, "invalid_output", end.aggregate, end.text) from None
    return result
