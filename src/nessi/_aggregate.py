"""What a loop did, summed up."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import force_setattr

from ._base.json import Data
from .ai import AssistantMessage, Issue, Usage


class Timing(Struct, frozen=True, rename="camel"):
    """Where a loop's time went, in milliseconds.

    Tools that run together count once. `wall_ms` and `action_wait_ms` (the wait for answers) include pauses.
    `total_elapsed_ms` is generation plus tool execution.
    """

    wall_ms: float = 0
    generation_ms: float = 0
    tool_execution_ms: float = 0
    action_wait_ms: float = 0
    total_elapsed_ms: float = 0
    output_tokens_per_second: float = 0

    @classmethod
    def of(cls, wall: float, generation: float, tools: float, waiting: float, output_tokens: int) -> Timing:
        """Rounds the measured milliseconds, and works out the total and the speed."""
        generation, tools = round(generation, 3), round(tools, 3)
        speed = round(output_tokens * 1000 / generation, 1) if generation else 0
        return cls(round(wall, 3), generation, tools, round(waiting, 3), generation + tools, speed)


class CallSummary(Data, frozen=True):
    """A call and its result. `is_error` is None while the call is open."""

    call_id: str
    name: str
    args: dict[str, Any]
    result: Any = None
    is_error: bool | None = None


class TurnSummary(Struct, frozen=True, rename="camel"):
    """One turn of a loop: the model's reply, what it used, its calls with their results, and its issues."""

    message: AssistantMessage
    usage: Usage
    tool_calls: Sequence[CallSummary]
    issues: Sequence[Issue]


class Aggregate(Struct, frozen=True, rename="camel"):
    """What a loop did and used, in total and by turn. Add two with `+`.

    `usage` and `issues` also cover summaries, and requests that brought no message.
    """

    turns: Sequence[TurnSummary] = []
    usage: Usage = field(default_factory=Usage)
    issues: Sequence[Issue] = []
    timing: Timing = field(default_factory=Timing)
    tool_call_count: int = 0
    tool_error_count: int = 0
    tool_malformed_count: int = 0
    tool_cancelled_count: int = 0

    def __post_init__(self) -> None:
        calls = [call for turn in self.turns for call in turn.tool_calls]
        kinds = [issue.kind for issue in self.issues]
        force_setattr(self, "tool_call_count", len(calls))
        force_setattr(self, "tool_error_count", sum(1 for call in calls if call.is_error))
        force_setattr(self, "tool_malformed_count", kinds.count("malformed_tool_call"))
        force_setattr(self, "tool_cancelled_count", kinds.count("cancelled_tool_call"))

    def __add__(self, other: Aggregate) -> Aggregate:
        usage, mine, theirs = self.usage + other.usage, self.timing, other.timing
        timing = Timing.of(
            mine.wall_ms + theirs.wall_ms,
            mine.generation_ms + theirs.generation_ms,
            mine.tool_execution_ms + theirs.tool_execution_ms,
            mine.action_wait_ms + theirs.action_wait_ms,
            usage.output,
        )
        return Aggregate([*self.turns, *other.turns], usage, [*self.issues, *other.issues], timing)
