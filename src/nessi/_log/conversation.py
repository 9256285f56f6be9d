"""The log is the state: this fold over a conversation's records says what is open and what comes next.

- Only the last assistant message can have open calls, and a call that was closed never opens again.
- Only the latest loop can go on. A loop that starts, or a rewind, supersedes it.
- A sub-agent's records are nested in its caller's, and make a conversation of their own under that call.
- Nothing here does I/O or reads a clock, so a resumed loop sees exactly what the live one saw.
"""

from collections.abc import Iterable, Iterator, Set
from typing import Self, assert_never

from msgspec import Struct

from .._base.copies import detached
from .._base.json import Data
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
from .loops import LoopState, Turn, cause_of

type Path = tuple[tuple[str, int], ...]
"""The way to a sub-agent: each call that it runs in, with its position in that call."""
type _Other = Asked | Answered | Nested | HandOver | Steered | Compacted | Imported | Rewound
"""The records that a plain turn does not write."""


class Approval(Data, frozen=True):
    """An entry of `store.approvals()`: a request, and the approval or denial that it got."""

    request: ToolActionRequest
    answer: ApprovalResponse
    at: float
    """When the answer was stored, in seconds since 1970."""


class Conversation(Struct, eq=False):
    length: int = 0
    """How many records were folded."""
    key: str | None = None
    """Random, and the same for as long as the conversation exists."""
    last_record: Record | None = None
    messages: list[Message] = []
    summaries: list[Compacted] = []
    left_out: list[LeftOut] = []
    measured_from: int = 0
    """The usage of messages before this index is out of date, because of a compaction or a rewind."""
    has_reworded_results: bool = False
    """Lets the model's view skip its search for such results."""
    agent_id: str | None = None
    """Who has the conversation, where that is known."""
    steering_ids: dict[str, int] = {}
    """Each with the index of its message."""
    loops: dict[str, LoopState] = {}
    """Every loop by id, rewound ones too, so that none can run a second time."""
    lineage: list[LoopState] = []
    """The loops that make up `messages`."""

    open_calls: dict[str, OpenCall] = {}
    caller_id: str | None = None
    """Who made the open calls."""
    inner: dict[str, dict[int, Conversation]] = {}
    """Sub-agents' conversations, by call and position."""
    call_ids: set[str] = set()
    approvals: list[Approval] = []
    """These two are shared with sub-agents."""
    answer_count: int = 0
    _key_prefix: str = ""
    _waiting: set[str] = set()
    _running: set[str] = set()

    first_position: int = 0
    forgotten: int = 0
    forgotten_loops: Set[str] = frozenset()
    """After a checkpoint: how many records and messages were not read, and the ids of their loops."""
    checkpointed: int = 0
    """The length of the latest checkpoint."""
    size: int = 0
    """The bytes of the records' JSON, where the store tells it."""
    memo: Memo = {}
    """Providers keep the encoded history here."""

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        conversation = cls()
        for record in records:
            conversation.apply(record)
        return conversation

    @property
    def latest(self) -> LoopState | None:
        return self.lineage[-1] if self.lineage else None

    @property
    def pending(self) -> list[ToolActionRequest]:
        return [detached(request) for _, call in self.all_open_calls() for request in call.pending]

    def suffices(self, loop_id: str | None = None, *, resumes: bool = False) -> bool:
        """Whether a fold that began at a checkpoint can run a new loop, `loop_id`, or with `resumes` the latest."""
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
        """Each open call, also of sub-agents, with the way to its conversation."""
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

    def inside(self, call_id: str, position: int) -> Conversation:
        key, runs = self.open_calls[call_id].idempotency_key, self.inner.setdefault(call_id, {})
        if position not in runs:
            runs[position] = Conversation(
                call_ids=self.call_ids, approvals=self.approvals, _key_prefix=f"{key}-{position}/"
            )
        return runs[position]

    def takes(self, record: Record) -> bool:
        """False if the record is for a call that has ended, for instance while its task waited to write."""
        if isinstance(record, Nested):
            call_id = record.call_id
            return call_id in self.open_calls and self.inside(call_id, record.position).takes(record.record)
        return not isinstance(record, Answered) or record.call_id in self.open_calls

    @property
    def answered(self) -> bool:
        """Whether the last message is a finished reply without calls."""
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
        # Comparing types with `is` costs a fraction of a `match` on these classes.
        try:
            loop = self._start_loop(record) if type(record) is LoopStarted else self._continue_loop(record)
            if type(record) is Replied:
                self._add_reply(loop, record)
            elif type(record) is CallStarted:
                self.open_calls[record.call_id].apply(record)
                self._running.add(record.call_id)
            elif type(record) is CallFinished:
                self._add_result(loop, record)
            elif type(record) is LoopEnded:
                loop.end(record)
                self._running.clear()
            elif type(record) is not LoopStarted:
                self._add_other(loop, record)
        except LookupError, StopIteration:
            raise StoreError(
                f"Record {self.length} of this conversation does not fit those before it."
            ) from None
        if record.issues:
            loop.issues += record.issues
        self.length += 1
        self.key = self.key or record.writer
        self.last_record = record

    def _continue_loop(self, record: Record) -> LoopState:
        """The loop that the record belongs to, with the time since the record before added to it."""
        loop, last = self.lineage[-1] if self.lineage else None, self.last_record
        if not loop or type(record) is Rewound or (type(record) is Compacted and record.loop_id != loop.id):
            loop = LoopState("")  # these count towards no loop
        if last and not loop.final:
            if record.writer != last.writer:
                self._running.clear()  # whatever ran has died with its writer
            elapsed = (record.at - last.at) * 1000 if record.at > last.at else 0
            loop.wall_ms += elapsed
            if not self._running <= self._waiting:
                loop.tools_ms += elapsed
            elif self._waiting:
                loop.waiting_ms += elapsed
            loop.reason = None
        return loop

    def _add_other(self, loop: LoopState, record: _Other) -> None:
        match record:
            case Asked() | Answered():
                self._add_exchange(record)
            case Nested():
                self._add_nested(loop, record)
            case HandOver():
                self.agent_id = record.to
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

    def _add_result(self, loop: LoopState, record: CallFinished) -> None:
        message = record.message
        self.messages.append(message)
        if _is_reworded(message):
            self.has_reworded_results = True
        self.open_calls.pop(message.call_id, None)
        self._waiting.discard(message.call_id)
        self._running.discard(message.call_id)
        if record.ends_loop:
            loop.result = loop.result or message
        if loop.turns:
            turn = loop.turns[-1]
            turn.results[message.call_id] = message
            turn.issues += record.issues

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
        own = innermost(record)
        if (type(own) is Replied or type(own) is Compacted) and own.usage:
            loop.usage += own.usage
        self.answer_count += type(own) is Answered
        self._note_waiting(record.call_id)

    def _note_waiting(self, call_id: str) -> None:
        inner = self.inner.get(call_id, {}).values()
        if self.open_calls[call_id].pending or any(each._waiting for each in inner):
            self._waiting.add(call_id)
        else:
            self._waiting.discard(call_id)

    def _add_steering(self, loop: LoopState, record: Steered) -> None:
        if record.id is not None:  # a refused message has no text, and gets the index of the one before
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
        """The state that a loop would begin with if it started now."""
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
        if self.last_record and record.writer != self.last_record.writer:
            self._running.clear()
        loop = self.next_loop(record.loop_id, record.input, record.middleware)
        loop.has_deps = record.has_deps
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


def innermost(record: Record) -> Record:
    """A sub-agent's record, without the `Nested` around it."""
    while type(record) is Nested:
        record = record.record
    return record


def has_failed(message: AssistantMessage) -> bool:
    """Whether the reply was cut short, was refused, or used up its tokens before it said anything."""
    if message.stop_reason == "max_tokens":
        return not (message.text or message.tool_calls)
    return message.stop_reason in UNFINISHED
