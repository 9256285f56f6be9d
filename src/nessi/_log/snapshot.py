"""A conversation as an application reads it: copies, all of the same moment."""

from collections.abc import Collection, Sequence, Set
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from .._aggregate import Aggregate
from .._base.copies import detached
from .._base.json import Data, copy_json
from .._events import Answer, ApprovalResponse, EndReason, LoopEnd, Steer, ToolActionRequest
from ..ai import Issue, Message
from ..ai._for_loops import Scope
from .calls import CallState, OpenCall, hooks_needed, withheld
from .conversation import Approval, Conversation
from .loops import cause_of
from .mailbox import Order


class State(Data, frozen=True):
    """What `store.state()` tells of a conversation."""

    running: bool
    """Whether a loop holds the conversation now, in any process."""
    pending: Sequence[ToolActionRequest]
    """The requests that wait for an answer."""
    loop_id: str | None = None
    """The id of the latest loop."""
    agent_id: str | None = None
    """The member of a team that has the conversation."""


class StoredLoop(Data, frozen=True):
    """A loop of the history. `reason` is None unless it has ended and not been resumed since."""

    loop_id: str
    messages: Sequence[Message]
    aggregate: Aggregate
    reason: EndReason | None = None
    final: bool = False
    """It has ended for good. A cancelled loop also reads `aborted`, but can be resumed."""
    undelivered: Sequence[str] = ()
    """Steering that the loop has not applied."""
    error: Issue | None = None
    """The issue that ended it."""
    output: Any = None
    """The typed output, as JSON data."""


class StoredCall(Data, frozen=True):
    """A call that has no result yet. Only one that is `started` may have run."""

    call_id: str
    name: str
    args: dict[str, Any]
    state: CallState
    """`new`, `asked` (it waits for an answer), `answered` or `started`."""
    answer: Answer | None = None
    """Until middleware has seen it, a reason reads `[withheld]`, and an edit or a client's result is None."""
    via: Sequence[str] = ()
    """For a sub-agent's call: the calls that it runs in, outermost first."""


class Snapshot:
    """A conversation at one moment, from `store.snapshot()`. What it gives are copies, made when first read."""

    def __init__(
        self,
        conversation: Conversation,
        orders: Collection[Order] = (),
        earlier: int | None = None,
        is_past: bool = False,
    ) -> None:
        self.earlier = earlier
        """For a page with more history in front of it: what to pass as `before`."""
        self._is_past = is_past
        self._conversation = conversation
        self._orders = orders
        self._answers = {each.answer.call_id: each.answer for each in orders if each.answer}
        """The answers that are on their way to the log."""
        self.agent_id = conversation.agent_id
        """Who has the conversation, in a team or a sub-agent."""
        self.length = self._conversation.length
        """How many records the log had, up to its end."""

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
        """The history by loop, oldest first, without imported messages."""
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
                copy_json(loop.final.output) if loop.final else None,
            )
            for loop, end in zip(lineage, ends, strict=True)
        ]

    @property
    def loop_id(self) -> str | None:
        """The id of the latest loop."""
        return latest.id if (latest := self._conversation.latest) else None

    @cached_property
    def pending(self) -> list[ToolActionRequest]:
        """The requests that wait for an answer, also those of sub-agents."""
        return [each for each in self._conversation.pending if each.call_id not in self._answers]

    @cached_property
    def steering(self) -> list[Steer]:
        """The messages that wait for the latest loop, as they were sent. Middleware has not seen them yet."""
        sent = (each.steer for each in self._orders if each.steer and each.loop_id == self.loop_id)
        return [each for each in sent if each.id not in self._conversation.steering_ids]

    @cached_property
    def answers(self) -> list[Answer]:
        """The answers that wait in the inbox, as they were sent. Middleware has not seen them yet."""
        return list(map(detached, self._answers.values()))

    @cached_property
    def calls(self) -> list[StoredCall]:
        """The calls that have no result yet, also those of sub-agents."""
        return [
            detached(
                StoredCall(
                    each.call.id,
                    each.call.name,
                    each.call.args,
                    "answered" if each.state == "asked" and each.call.id in self._answers else each.state,
                    each.answer or _shown(each, self._answers.get(each.call.id)),
                    [id for id, _ in path] or (),
                )
            )
            for path, each in self._conversation.all_open_calls()
        ]

    @cached_property
    def approvals(self) -> list[Approval]:
        """Every approval and denial, in the order given."""
        return list(map(detached, self._conversation.approvals))

    def sub_agents(self, call_id: str) -> list[Snapshot]:
        """The conversations of the sub-agents that this call has run."""
        return [Snapshot(each) for each in self._conversation.inner.get(call_id, {}).values()]

    @property
    def steering_ids(self) -> Set[str]:
        """The ids of the steering messages in the history."""
        return self._conversation.steering_ids.keys()

    def end_of(self, loop_id: str) -> LoopEnd | None:
        """A loop's latest `LoopEnd`, or None if it runs, has crashed or is not in the history.

        A cancelled loop counts as `paused`, and one that newer input has superseded as `aborted`.
        """
        conversation = self._conversation
        loop = conversation.loops.get(loop_id)
        if loop is None or loop not in conversation.lineage:
            return None
        reason = loop.reason
        if not loop.final and (self._is_past or loop is not conversation.latest):
            reason = "aborted"
        elif not loop.final and reason == "aborted":
            reason = "paused"
        if not reason:
            return None
        output = copy_json(loop.final.output) if loop.final else None
        end = conversation.end_of(loop, reason, loop.undelivered.copy(), Scope(loop_id=loop_id), (), output)
        return replace(end, pending=self.pending) if end.pending else end


def _shown(call: OpenCall, waiting: Answer | None) -> ApprovalResponse | None:
    if not isinstance(waiting, ApprovalResponse):
        return None
    return withheld(waiting) if hooks_needed(call, waiting) else waiting
