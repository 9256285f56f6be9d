"""The log is the state: this fold over a conversation's records says what is open and what comes next.

- Only the last assistant message can have open calls, and a call that was closed never opens again.
- Only the latest loop can go on. A loop that starts, or a rewind, supersedes it.
- A sub-agent's records are nested in its caller's, and make a conversation of their own under that call.
- Nothing here does I/O or reads a clock, so a resumed loop sees exactly what the live one saw.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, assert_never

from .._aggregate import Aggregate, CallSummary, Timing, TurnSummary
from .._base.copies import detached
from .._base.json import Data, copy_json
from .._errors import StoreError
from .._events import Answer, ApprovalResponse, EndReason, LoopEnd, ToolActionRequest
from ..ai import AssistantMessage, Issue, Message, ToolCall, ToolResultMessage, Usage, UserMessage
from ..ai._for_loops import REJECTED_CALL, UNFINISHED, Memo, Scope
from ..records import (
    FORMAT_VERSION,
    Answered,
    Asked,
    CallFinished,
    CallStarted,
    Compacted,
    Correction,
    HandOver,
    Imported,
    LeftOut,
    LoopEnded,
    LoopStarted,
    Nested,
    Record,
    Replied,
    Rewound,
    Steered,
)
from .calls import OpenCall

Path: TypeAlias = tuple[tuple[str, int], ...]
"""To a sub-agent: each call that it runs in, with its position in that call."""


class Approval(Data, frozen=True):
    """An approval or a denial. `at` is when it was stored, in seconds since 1970."""

    request: ToolActionRequest
    answer: ApprovalResponse
    at: float


@dataclass(slots=True)
class Turn:
    message: AssistantMessage | None
    usage: Usage | None
    issues: list[Issue] = field(default_factory=list)
    results: dict[str, ToolResultMessage] = field(default_factory=dict)

    def summary(self, message: AssistantMessage) -> TurnSummary:
        rejected = {issue.call_id for issue in self.issues if issue.kind in REJECTED_CALL}
        calls = [self._summary_of(call) for call in message.tool_calls if call.id not in rejected]
        return TurnSummary(detached(message), self.usage or Usage(), calls, self.issues.copy())

    def _summary_of(self, call: ToolCall) -> CallSummary:
        if not (result := self.results.get(call.id)):
            return CallSummary(call.id, call.name, copy_json(call.args))
        args = call.args if result.edited_args is None else result.edited_args
        return CallSummary(call.id, call.name, copy_json(args), copy_json(result.result), result.is_error)


@dataclass(slots=True, eq=False)
class LoopState:
    id: str
    input: UserMessage | None = None
    messages_before: int = 0
    summaries_before: int = 0
    left_out_before: int = 0
    agent_before: str | None = None
    middleware: int = 0
    position: int | None = None
    """Of its first record, unless it began with calls open."""
    turns: list[Turn] = field(default_factory=list)
    turn_count: int = 0
    """What `max_turns` limits: the turns that did not fail, since the input or the last steering."""
    has_reply: bool = False
    malformed_streak: int = 0
    corrections: list[Correction] = field(default_factory=list)
    complaint: str | None = None
    """Against the last output, if the loop gave up on it."""
    result: ToolResultMessage | None = None
    """Of a tool in the last turn that ends the loop."""
    issues: list[Issue] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    final: LoopEnded | None = None
    """Set once it has ended for good."""
    reason: EndReason | None = None
    undelivered: list[str] = field(default_factory=list)
    wall_ms: float = 0
    generation_ms: float = 0
    tools_ms: float = 0
    waiting_ms: float = 0

    def aggregate(self, more_issues: Iterable[Issue] = ()) -> Aggregate:
        turns = [turn.summary(turn.message) for turn in self.turns if turn.message]
        timing = Timing.of(
            self.wall_ms, self.generation_ms, self.tools_ms, self.waiting_ms, self.usage.output
        )
        return Aggregate(turns, self.usage, [*self.issues, *more_issues], timing)

    @property
    def text(self) -> str:
        return next((turn.message.text for turn in reversed(self.turns) if turn.message), "")


class Conversation:
    def __init__(
        self, records: Iterable[Record] = (), outer: "Conversation | None" = None, key: str = ""
    ) -> None:
        self.length = 0
        self.key: str | None = None
        """Random, and the same for as long as the conversation exists."""
        self.last_record: Record | None = None
        self.messages: list[Message] = []
        self.summaries: list[Compacted] = []
        self.left_out: list[LeftOut] = []
        self.measured_from = 0
        """Usage in messages before this index says nothing of the context as it is now."""
        self.has_reworded_results = False
        self.open_calls: dict[str, OpenCall] = {}
        self.call_ids: set[str] = outer.call_ids if outer else set()
        self.approvals: list[Approval] = outer.approvals if outer else []
        """These two are shared with sub-agents."""
        self.answer_count = 0
        self.inner: dict[str, dict[int, Conversation]] = {}
        """Sub-agents' conversations, by call and position."""
        self.agent_id: str | None = None
        """Who has the conversation, where that is known."""
        self.caller_id: str | None = None
        """Who made the open calls."""
        self._key_prefix = key
        self._waiting: set[str] = set()
        self.steering_ids: dict[str, int] = {}
        """Each with the index of its message."""
        self.loops: dict[str, LoopState] = {}
        """Every loop by id, rewound ones too, so that none can run a second time."""
        self.lineage: list[LoopState] = []
        """The loops that make up `messages`."""
        self._running: set[str] = set()
        self.first_position = self.forgotten = 0
        self.forgotten_loops: set[str] = set()
        """After a checkpoint: the records and messages that were not read, and the ids of their loops."""
        self.checkpointed = 0
        """The length of the latest checkpoint."""
        self.size = 0
        """Of the records' JSON, where the store tells it."""
        self.memo: Memo = {}
        for record in records:
            self.apply(record)

    @property
    def latest(self) -> LoopState | None:
        return self.lineage[-1] if self.lineage else None

    @property
    def pending(self) -> list[ToolActionRequest]:
        return [detached(request) for _, call in self.all_open_calls() for request in call.pending]

    def suffices(self, loop_id: str | None = None, *, resumes: bool = False) -> bool:
        """Whether it has all that a loop needs: a new one, the loop `loop_id`, or with `resumes` the latest."""
        if not self.first_position:
            return True
        if resumes and not loop_id and self.lineage:
            loop_id = self.lineage[-1].id
        return (
            (self.summaries[-1].end if self.summaries else 0) >= self.forgotten
            and bool(self.lineage or not self.forgotten_loops)
            and (loop_id in self.loops or loop_id not in self.forgotten_loops)
        )

    def all_open_calls(self, path: Path = ()) -> Iterator[tuple[Path, OpenCall]]:
        """Those of sub-agents too."""
        for id, call in self.open_calls.items():
            yield path, call
            for position, inner in self.inner[id].items() if id in self.inner else ():
                yield from inner.all_open_calls((*path, (id, position)))

    def request_for(self, answer: Answer) -> tuple[Path, OpenCall] | None:
        """The call that has an open request which this answer fits."""
        return next((each for each in self.all_open_calls() if each[1].takes(answer, None)), None)

    def is_waiting(self, call_id: str) -> bool:
        """Whether the call, or a sub-agent of it, has an open request."""
        return call_id in self._waiting

    def inside(self, call_id: str, position: int) -> "Conversation":
        key, runs = self.open_calls[call_id].idempotency_key, self.inner.setdefault(call_id, {})
        if position not in runs:
            runs[position] = Conversation((), self, f"{key}-{position}/")
        return runs[position]

    def takes(self, record: Record) -> bool:
        """False if it is for a call that has ended, as one task can find while another has the turn to write."""
        if isinstance(record, Nested):
            call_id = record.call_id
            return call_id in self.open_calls and self.inside(call_id, record.position).takes(record.record)
        return not isinstance(record, Answered) or record.call_id in self.open_calls

    @property
    def answered(self) -> bool:
        """The last word is the model's, and it calls for nothing more."""
        last = self.messages[-1] if self.messages else None
        return isinstance(last, AssistantMessage) and not (last.tool_calls or last.paused or has_failed(last))

    def end_of(
        self,
        loop: LoopState,
        reason: EndReason,
        undelivered: list[str],
        scope: Scope,
        more_issues: Iterable[Issue] = (),
        output: object = None,
    ) -> LoopEnd:
        aggregate, pending = loop.aggregate(more_issues), self.pending if loop is self.latest else []
        return LoopEnd(
            reason,
            aggregate,
            loop.text,
            pending,
            undelivered,
            cause_of(reason, aggregate.issues),
            output,
            **scope,
        )

    def apply(self, record: Record) -> None:
        if record.v > FORMAT_VERSION:
            raise StoreError(
                f"This conversation is in format {record.v}, and this nessi reads up to {FORMAT_VERSION}. "
                "Upgrade nessi."
            )
        try:
            self._apply(record)
        except (LookupError, StopIteration):
            raise StoreError(
                f"Record {self.length} of this conversation does not fit those before it."
            ) from None

    def _apply(self, record: Record) -> None:
        # Records from before the first loop, or of a compaction run alone, count towards no loop.
        loop = self.lineage[-1] if self.lineage else LoopState("")
        if type(record) is Rewound or (type(record) is Compacted and record.loop_id != loop.id):
            loop = LoopState("")
        if self.last_record and (type(record) is LoopStarted or not loop.final):
            if record.writer != self.last_record.writer:
                self._running.clear()  # whatever ran has died with its writer
            if type(record) is not LoopStarted:
                self._count_time(loop, record.at - self.last_record.at)
                loop.reason = None
        match record:
            case Replied():
                self._add_reply(loop, record)
            case CallStarted():
                self.open_calls[record.call_id].apply(record)
                self._running.add(record.call_id)
            case CallFinished(message=message):
                self.messages.append(message)
                self.has_reworded_results |= _is_reworded(message)
                self._waiting.discard(message.call_id)
                if record.ends_loop:
                    loop.result = loop.result or message
                self.open_calls.pop(message.call_id, None)
                self._running.discard(message.call_id)
                if loop.turns:
                    loop.turns[-1].results[message.call_id] = message
                    loop.turns[-1].issues += record.issues
            case Asked() | Answered():
                self._add_exchange(record)
            case Nested():
                self._add_nested(loop, record)
            case HandOver():
                self.agent_id = record.to
            case LoopStarted():
                loop = self._start_loop(record)
            case LoopEnded():
                loop.reason = "aborted" if record.reason == "cancelled" else record.reason
                if record.undelivered:  # a text that was steered again and is left over again counts once
                    loop.undelivered += (Counter(record.undelivered) - Counter(loop.undelivered)).elements()
                loop.malformed_streak, loop.complaint = 0, record.complaint or loop.complaint
                self._running.clear()
                if record.reason in ("stop", "max_turns", "aborted"):
                    loop.final = record
            case Steered():
                self._add_steering(loop, record)
            case Compacted():
                loop.usage += record.usage or Usage()
                if record.summary:
                    self.summaries.append(record)
                    self.measured_from = len(self.messages)
            case Imported():
                self._import(record)
            case Rewound():
                self._rewind(self.loops[record.loop_id])
            case _:
                assert_never(record)
        if record.issues:
            loop.issues += record.issues
        self.length += 1
        self.key = self.key or record.writer
        self.last_record = record

    def _count_time(self, loop: LoopState, seconds: float) -> None:
        elapsed = seconds * 1000 if seconds > 0 else 0
        loop.wall_ms += elapsed
        if not self._running <= self._waiting:
            loop.tools_ms += elapsed
        elif self._waiting:
            loop.waiting_ms += elapsed

    def _add_exchange(self, record: Asked | Answered) -> None:
        open_call = self.open_calls[record.call_id]
        if isinstance(record, Asked):
            self.call_ids.add(record.request.call_id)
            if open_call.state == "answered":  # its edit was invalid
                self.approvals[:] = [each for each in self.approvals if each.answer is not open_call.answer]
        else:
            self.answer_count += 1
            answer, call = record.answer, open_call.call
            if isinstance(answer, ApprovalResponse) and answer.call_id not in open_call.answers:
                unasked = ToolActionRequest(
                    "approval", call.id, call.name, call.args, agent_id=self.caller_id
                )
                request = next(
                    (each for each in open_call.pending if each.call_id == answer.call_id), unasked
                )
                self.approvals.append(Approval(request, answer, record.at))
        open_call.apply(record)
        self._note_waiting(record.call_id)

    def _add_nested(self, loop: LoopState, record: Nested) -> None:
        self.inside(record.call_id, record.position).apply(record.record)
        innermost = record.record
        while isinstance(innermost, Nested):
            innermost = innermost.record
        if isinstance(innermost, Replied | Compacted) and innermost.usage:
            loop.usage += innermost.usage
        self.answer_count += isinstance(innermost, Answered)
        self._note_waiting(record.call_id)

    def _note_waiting(self, call_id: str) -> None:
        inner = self.inner.get(call_id, {}).values()
        if self.open_calls[call_id].pending or any(each._waiting for each in inner):
            self._waiting.add(call_id)
        else:
            self._waiting.discard(call_id)

    def _add_steering(self, loop: LoopState, record: Steered) -> None:
        if record.id is not None:  # one that was refused counts as part of the message before
            self.steering_ids[record.id] = len(self.messages) - (not record.text)
        if not record.text:
            return
        self.messages.append(UserMessage(record.text, correction=bool(record.correction)))
        loop.complaint = loop.result = None
        if record.correction in ("invalid", "missing"):
            loop.corrections.append(record.correction)
        else:
            loop.corrections.clear()
        if not record.correction:
            loop.turn_count = 0
            if record.text in loop.undelivered:
                loop.undelivered.remove(record.text)

    def next_loop(self, id: str, input: UserMessage | None = None, middleware: int = 0) -> LoopState:
        """As it would be if it started now."""
        return LoopState(
            id,
            input,
            len(self.messages),
            len(self.summaries),
            len(self.left_out),
            self.agent_id,
            middleware,
            None if self.open_calls else self.length,
        )

    def _start_loop(self, record: LoopStarted) -> LoopState:
        loop = self.next_loop(record.loop_id, record.input, record.middleware)
        self.loops[loop.id] = loop
        self.lineage.append(loop)
        if record.input:
            self.messages.append(record.input)
        elif self.open_calls or self.answered:  # it takes over the last turn
            last = next(
                message for message in reversed(self.messages) if isinstance(message, AssistantMessage)
            )
            loop.turns.append(Turn(last, None))
        return loop

    def _add_reply(self, loop: LoopState, record: Replied) -> None:
        loop.turns.append(Turn(record.message, record.usage, list(record.issues)))
        loop.generation_ms += record.generation_ms
        if record.usage:
            loop.usage += record.usage
        if record.left_out:
            self.left_out.append(record.left_out)
        if message := record.message:
            self.messages.append(message)
            self.agent_id = message.agent_id or self.agent_id
            self._open(message, record)
            if not has_failed(message):
                rejected = sum(issue.kind in REJECTED_CALL for issue in record.issues) if record.issues else 0
                in_vain = rejected and rejected == len(self.open_calls)
                loop.malformed_streak = loop.malformed_streak + 1 if in_vain else 0
                loop.turn_count += 1
                loop.has_reply = True

    def _open(self, message: AssistantMessage, record: Record) -> None:
        self._running.clear()
        self._waiting.clear()
        self.caller_id = message.agent_id
        self.open_calls, position = {}, 0
        for block in message.content:
            if type(block) is ToolCall:
                key = f"{self._key_prefix}{record.writer}-{self.length}-{position}"
                self.open_calls[block.id], position = OpenCall(block, key), position + 1
                self.call_ids.add(block.id)

    def _import(self, record: Imported) -> None:
        self.messages += record.messages
        for message in record.messages:
            if type(message) is AssistantMessage:
                for block in message.content:
                    if type(block) is ToolCall:
                        self.call_ids.add(block.id)
            elif type(message) is ToolResultMessage and _is_reworded(message):
                self.has_reworded_results = True
        finished = set()
        for message in reversed(record.messages):
            if isinstance(message, ToolResultMessage):
                finished.add(message.call_id)
                continue
            if isinstance(message, AssistantMessage) and not has_failed(message):
                self._open(message, record)
                self.open_calls = {id: call for id, call in self.open_calls.items() if id not in finished}
            break

    def _rewind(self, loop: LoopState) -> None:
        while self.lineage.pop() is not loop:
            pass
        del self.messages[loop.messages_before :]
        del self.summaries[loop.summaries_before :]
        del self.left_out[loop.left_out_before :]
        self.agent_id = loop.agent_before
        self._waiting.clear()
        self.steering_ids = {
            id: index for id, index in self.steering_ids.items() if index < len(self.messages)
        }
        self.measured_from = len(self.messages)
        self.open_calls = {}
        self._running.clear()


def _is_reworded(result: ToolResultMessage) -> bool:
    """Whether the model may be shown something other than the stored result."""
    return bool(result.historical_result or result.approval_reason) or result.edited_args is not None


def nested(path: Path, record: Record) -> Record:
    for call_id, position in reversed(path):
        record = Nested(call_id, position, record)
    return record


def cause_of(reason: EndReason | None, issues: Sequence[Issue]) -> Issue | None:
    """The issue that ended a loop."""
    for issue in reversed(issues) if reason in ("error", "context_overflow") else ():
        if not (issue.call_id or issue.kind in REJECTED_CALL or issue.reason in ("left_out", "corrected")):
            return issue
    return None


def has_failed(message: AssistantMessage) -> bool:
    """It was cut short, refused, or used up its tokens before it said anything."""
    if message.stop_reason == "max_tokens":
        return not (message.text or message.tool_calls)
    return message.stop_reason in UNFINISHED
