"""What the fold knows of one loop: its turns, its cost and how it ended. The loop's aggregate is made from this."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from .._aggregate import Aggregate, CallSummary, Timing, TurnSummary
from .._base.copies import detached
from .._base.json import copy_json
from .._events import EndReason
from ..ai import AssistantMessage, Issue, ToolCall, ToolResultMessage, Usage, UserMessage
from ..ai._for_loops import REJECTED_CALL
from ..records import Correction, LoopEnded


class Turn(Struct, eq=False):
    message: AssistantMessage | None
    usage: Usage | None
    issues: list[Issue] = []
    results: dict[str, ToolResultMessage] = {}

    def summary(self, message: AssistantMessage) -> TurnSummary:
        calls = message.tool_calls
        if self.issues:
            rejected = {issue.call_id for issue in self.issues if issue.kind in REJECTED_CALL}
            calls = [call for call in calls if call.id not in rejected]
        summaries = list(map(self._summary_of, calls))
        return TurnSummary(detached(message), self.usage or Usage(), summaries, self.issues.copy())

    def _summary_of(self, call: ToolCall) -> CallSummary:
        if not (result := self.results.get(call.id)):
            return CallSummary(call.id, call.name, copy_json(call.args))
        args = call.args if result.edited_args is None else result.edited_args
        return CallSummary(call.id, call.name, copy_json(args), copy_json(result.result), result.is_error)


class LoopState(Struct, eq=False):
    id: str
    input: UserMessage | None = None
    messages_before: int = 0
    """This and the next three say what a rewind to this loop keeps."""
    summaries_before: int = 0
    left_out_before: int = 0
    agent_before: str | None = None
    middleware: int = 0
    """How many `input` hooks its steering must pass."""
    position: int | None = None
    """Where its first record is in the log. None if it began with calls open, where no checkpoint can end."""
    has_deps: bool = False
    turns: list[Turn] = []
    turn_count: int = 0
    """What `max_turns` limits: the turns that did not fail, since the input or the last steering."""
    has_reply: bool = False
    malformed_streak: int = 0
    """How many turns in a row had only calls that could not be read."""
    corrections: list[Correction] = []
    complaint: str | None = None
    """What was wrong with the last output, if the loop gave up on it."""
    result: ToolResultMessage | None = None
    """The result of an `ends_loop` tool in the last turn."""
    issues: list[Issue] = []
    usage: Usage = Usage()
    final: LoopEnded | None = None
    """Set once it has ended for good."""
    reason: EndReason | None = None
    """Why it last ended. None while it runs, and after a crash."""
    undelivered: list[str] = []
    wall_ms: float = 0
    generation_ms: float = 0
    tools_ms: float = 0
    waiting_ms: float = 0

    def end(self, record: LoopEnded) -> None:
        self.reason = "aborted" if record.reason == "cancelled" else record.reason
        if record.undelivered:  # a text that was steered again and is left over again counts once
            self.undelivered += (Counter(record.undelivered) - Counter(self.undelivered)).elements()
        self.malformed_streak, self.complaint = 0, record.complaint or self.complaint
        if record.reason in ("stop", "max_turns", "aborted"):
            self.final = record

    def aggregate(self, more_issues: Iterable[Issue] = ()) -> Aggregate:
        turns = [turn.summary(turn.message) for turn in self.turns if turn.message]
        timing = Timing.of(
            self.wall_ms, self.generation_ms, self.tools_ms, self.waiting_ms, self.usage.output
        )
        return Aggregate(turns, self.usage, [*self.issues, *more_issues], timing)

    @property
    def text(self) -> str:
        return next((turn.message.text for turn in reversed(self.turns) if turn.message), "")


def cause_of(reason: EndReason | None, issues: Sequence[Issue]) -> Issue | None:
    """The issue that ended a loop."""
    for issue in reversed(issues) if reason in ("error", "context_overflow") else ():
        if not (issue.call_id or issue.kind in REJECTED_CALL or issue.reason in ("left_out", "corrected")):
            return issue
    return None
