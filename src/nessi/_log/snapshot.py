"""A conversation as an application reads it: copies, all of the same moment."""

from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from typing import Any

from .._aggregate import Aggregate
from .._base.copies import detached
from .._base.json import Data
from .._events import Answer, EndReason, LoopEnd, ToolActionRequest
from ..ai import Issue, Message
from ..ai._for_loops import Scope
from ..records import Record
from .calls import CallState
from .conversation import Conversation, cause_of


class State(Data, frozen=True):
    running: bool
    pending: Sequence[ToolActionRequest]
    loop_id: str | None = None


class StoredLoop(Data, frozen=True):
    """A loop of the history. `reason` is None unless it has ended and not been resumed since."""

    loop_id: str
    messages: Sequence[Message]
    aggregate: Aggregate
    reason: EndReason | None = None
    final: bool = False
    """It has ended for good. A cancelled loop also reads `aborted`, but can be resumed."""
    undelivered: Sequence[str] = ()
    """Steering that one of its ends left over, and that was not applied since."""
    error: Issue | None = None
    """The issue that ended it."""


class StoredCall(Data, frozen=True):
    """A call that has no result yet. Only one that is `started` may have run."""

    call_id: str
    name: str
    args: dict[str, Any]
    state: CallState
    answer: Answer | None = None


class Snapshot:
    """Each part is worked out when it is first read."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._conversation = Conversation(records)
        self.length = self._conversation.length
        """How many records it was made from."""

    @cached_property
    def messages(self) -> list[Message]:
        """The whole history, compacted parts included."""
        return list(map(detached, self._conversation.messages))

    @property
    def imported(self) -> list[Message]:
        """The messages before the first loop."""
        lineage = self._conversation.lineage
        return self.messages[: lineage[0].messages_before if lineage else None]

    @cached_property
    def loops(self) -> list[StoredLoop]:
        lineage = self._conversation.lineage
        ends = [*(loop.messages_before for loop in lineage), None][1:]
        return [
            StoredLoop(
                loop.id,
                self.messages[loop.messages_before : end],
                loop.aggregate(),
                loop.reason,
                loop.final is not None,
                loop.undelivered or (),
                cause_of(loop.reason, loop.issues),
            )
            for loop, end in zip(lineage, ends, strict=True)
        ]

    @property
    def loop_id(self) -> str | None:
        """Of the latest loop."""
        return latest.id if (latest := self._conversation.latest) else None

    @cached_property
    def pending(self) -> list[ToolActionRequest]:
        return self._conversation.pending

    @cached_property
    def calls(self) -> list[StoredCall]:
        return [
            detached(StoredCall(each.call.id, each.call.name, each.call.args, each.state, each.answer))
            for each in self._conversation.open_calls.values()
        ]

    @property
    def steering_ids(self) -> Set[str]:
        """Those of the steering messages in the history."""
        return self._conversation.steering_ids.keys()

    def end_of(self, loop_id: str) -> LoopEnd | None:
        """How a loop stands, unless it runs, has crashed or is not in the history.

        A cancelled loop counts as `paused`, and one that newer input has superseded as `aborted`.
        """
        conversation = self._conversation
        loop = conversation.loops.get(loop_id)
        if loop is None or loop not in conversation.lineage:
            return None
        reason = loop.reason
        if not loop.final:
            reason = (
                "aborted" if loop is not conversation.latest else "paused" if reason == "aborted" else reason
            )
        return reason and conversation.end_of(loop, reason, loop.undelivered.copy(), Scope(loop_id=loop_id))
