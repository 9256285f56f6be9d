"""Around the turns: the claim, which loop this is, its start, and its one end.

It runs in a task of its own, which is the only one that writes. The reader gets `loop_end` last of all, after
the claim is given up, so that whoever sees the end can start the next loop at once.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack

from .._base.ids import new_id
from .._base.sync import resolve
from .._errors import SessionBusy, StoreConflict, StoreError, logger
from .._events import LoopEnd, LoopStart
from .._log.claims import Holder
from .._log.conversation import Conversation, LoopState
from .._log.journal import Journal
from .._log.store import MemoryStore
from .._observe import LoopStep, observed
from .._tools.definition import Toolset
from .._tools.results import abandoned
from ..ai import File, Text, Usage, UserMessage
from ..records import CallFinished, Compacted, LoopEnded, LoopStarted
from .channel import Channel
from .compaction import Compaction
from .control import Control, Ended, Ending
from .inbox import Inbox
from .reporter import Reporter
from .requests import Requests
from .settings import RunOptions, Settings
from .speaker import Speaker
from .summarize import WHEN_REFUSED
from .turns import Goal, Turns


class Lifecycle(ABC):
    input: UserMessage | None = None

    def __init__(self, agent: Settings, options: RunOptions) -> None:
        self.agent = agent
        self.options = options
        self.loop_id = options.get("loop_id") or new_id()
        self.control = Control(options.get("on_request"))
        self.channel = Channel()
        self.wanted: asyncio.Future[bool] | None = None
        """For a loop that was only entered so far: True once it is iterated or awaited, False if it is left."""
        self.end: LoopEnd | None = None
        self.cause: BaseException | None = None
        """The exception behind the end's `error`."""
        self.mistake: BaseException | None = None
        """What the caller gets in place of events."""
        store = options.get("store")
        self._store = MemoryStore() if store is None else store
        self.journal = Journal(self._store, self.control.absorb_cancellation)

    @abstractmethod
    def check(self, conversation: Conversation) -> None:
        """Look at the conversation before anything is written, and raise for a caller's mistake."""

    @abstractmethod
    async def play(self, reporter: Reporter) -> LoopEnd:
        """Everything from `loop_start` up to the end."""

    async def main(self, claimed: asyncio.Future[None] | None) -> None:
        control = self.control
        control.attach()
        holder, claim = Holder(self._store.key, lambda: control.stopping is not None), AsyncExitStack()
        try:
            await holder.acquire()
            unreadable = await self._open(claim)
            if claimed:
                resolve(claimed)
            if not self.wanted or await self.wanted:
                await self._run(unreadable)
        except BaseException as error:
            self.mistake = error
        finally:
            control.close()
            self.journal.leave_for_next_loop()
            try:
                await claim.aclose()
            except Exception:
                logger.warning("Could not give up the claim; it will lapse.", exc_info=True)
            finally:
                holder.release()
                if claimed:
                    resolve(claimed)
                self.channel.put([self.end] if self.end else [], last=True)

    async def _open(self, claim: AsyncExitStack) -> Exception | None:
        try:
            await claim.enter_async_context(self._store.claim())
            await self.journal.read()
        except SessionBusy:
            raise
        except Exception as error:
            return error
        self.check(self.journal.conversation)
        return None

    async def _run(self, unreadable: Exception | None) -> None:
        agent = self.agent
        reporter = Reporter(self.channel, self.control, self.journal, agent.agent_id, self.loop_id)
        step = LoopStep(agent.agent_id, self.loop_id, self._store.id, agent.provider, self.input)
        with observed(step):
            self.end = step.end = (
                self._fail_early(reporter, unreadable) if unreadable else await self.play(reporter)
            )
        self.cause = reporter.cause

    def _fail_early(self, reporter: Reporter, error: Exception) -> LoopEnd:
        reporter.emit(LoopStart(**reporter.scope))
        reporter.fail(error, "store")
        return self._end_of(reporter, LoopState(self.loop_id), "error")

    def _requests(self, reporter: Reporter) -> Requests:
        call_ids = self.journal.conversation.call_ids.copy()
        requests = Requests(reporter, self.control, call_ids, self.options.get("credits"))
        requests.note_rates(self.agent.provider)
        return requests

    async def _guarded(
        self, reporter: Reporter, step: Awaitable[Ending | None], otherwise: Ending = "stop"
    ) -> Ending:
        try:
            return await step or otherwise
        except Ended as ended:
            return ended.reason
        except asyncio.CancelledError:
            self.control.absorb_cancellation()
            return "cancelled"
        except Exception as error:
            return reporter.fail(error).reason

    def _end_of(
        self, reporter: Reporter, loop: LoopState, reason: Ending, earlier: Sequence[str] = ()
    ) -> LoopEnd:
        self.control.close()
        undelivered = [*earlier, *Inbox(self.control, self.journal, reporter).undelivered()]
        return self.journal.conversation.end_of(
            loop,
            "aborted" if reason == "cancelled" else reason,
            undelivered,
            reporter.scope,
            self.journal.unsaved_issues,
        )


class Answering(Lifecycle):
    """A loop of the conversation: a new one, one that is resumed, or the replay of one that has ended."""

    def __init__(self, agent: Settings, options: RunOptions, input: UserMessage | None, goal: Goal) -> None:
        super().__init__(agent, options)
        self.input = input
        self._goal = goal

    def check(self, conversation: Conversation) -> None:
        if self.input is None and not self.options.get("loop_id") and conversation.latest:
            self.loop_id = conversation.latest.id
        if known := conversation.loops.get(self.loop_id):
            if self.input and _parts(self.input) != _parts(known.input):
                raise ValueError(
                    f"The loop {self.loop_id!r} was started with other input. Use a new loop_id."
                )
            if known is conversation.latest:
                self._refuse_anothers_calls(conversation)
        elif self.input is None:
            if not conversation.messages:
                raise ValueError("There is nothing to resume in this conversation. Pass some input.")
            self._refuse_anothers_calls(conversation)
        elif conversation.open_calls and self.options.get("if_pending") == "raise":
            names = ", ".join(open_call.call.name for open_call in conversation.open_calls.values())
            raise ValueError(f'Calls are pending ({names}). Answer them first, or pass if_pending="close".')

    def _refuse_anothers_calls(self, conversation: Conversation) -> None:
        """An answer is for the call that was shown, which another agent would close or run as something else."""
        agent = self.agent
        for open_call in conversation.open_calls.values():
            for asked in open_call.asked.values():
                name, asker = open_call.call.name, asked.request.agent_id or agent.agent_id
                if asker != agent.agent_id or (agent.fixed_tools and name not in agent.fixed_tools.by_name):
                    raise ValueError(
                        f"The agent {asker!r} has an open call to its tool {name}, which this agent "
                        f"({agent.agent_id!r}) cannot go on with. Resume with that agent, or send new input."
                    )

    async def play(self, reporter: Reporter) -> LoopEnd:
        journal, control, conversation = self.journal, self.control, self.journal.conversation
        if self.loop_id not in conversation.loops:
            try:
                closed = _closing_records(conversation) if self.input else []
                await journal.write(*closed, LoopStarted(self.loop_id, self.input))
            except StoreConflict:
                raise SessionBusy from None
            except StoreError as error:
                return self._fail_early(reporter, error)
        loop = conversation.loops[self.loop_id]
        control.known_calls = conversation.call_ids
        reporter.emit(LoopStart(**reporter.scope))
        inbox = Inbox(control, journal, reporter)
        if loop.final or loop is not conversation.latest:
            return self._replay(reporter, inbox, loop)
        speaker = Speaker(self.agent, conversation, self.loop_id, self.options)
        requests = self._requests(reporter)
        compaction = Compaction(journal, control, reporter, requests)
        turns = Turns(
            speaker, loop, self._goal, self.options, journal, control, reporter, inbox, requests, compaction
        )
        reason = await self._guarded(reporter, turns.take())
        control.close()
        if control.steering:
            await self._guarded(
                reporter, reporter.catch_up()
            )  # to see whether the reader stays for `undelivered`
        if control.stopping == "aborted" and reason in ("paused", "cancelled"):
            reason = "aborted"
        reason = await self._guarded(reporter, requests.pay(), reason)
        if journal.usable:
            reason = await self._guarded(
                reporter, self._store_end(inbox, turns.speaker.tools, reason), reason
            )
        return self._end_of(reporter, loop, reason)

    def _replay(self, reporter: Reporter, inbox: Inbox, loop: LoopState) -> LoopEnd:
        """A loop that has ended for good, or was superseded, writes nothing."""
        self.control.close()
        for answer, _ in self.control.answers:
            inbox.drop(answer)
        if loop not in self.journal.conversation.lineage:  # it was rewound
            return self._end_of(reporter, LoopState(loop.id), "aborted")
        if loop.final:
            return self._end_of(reporter, loop, loop.final.reason, loop.final.undelivered)
        return self._end_of(reporter, loop, "aborted")

    async def _store_end(self, inbox: Inbox, tools: Toolset, reason: Ending) -> None:
        await inbox.store_answers(tools)
        if self.control.stopping == "cancelled":  # nobody will read `undelivered`
            await inbox.store_steering()
        closed = _closing_records(self.journal.conversation) if reason == "aborted" else []
        await self.journal.write(*closed, LoopEnded(reason, inbox.undelivered() or ()))


class Compacting(Lifecycle):
    """A compaction alone. It is no loop of the conversation, so it supersedes none."""

    def check(self, conversation: Conversation) -> None:
        if self.loop_id in conversation.loops:
            raise ValueError(f"The loop {self.loop_id!r} exists already. Use a new loop_id.")

    async def play(self, reporter: Reporter) -> LoopEnd:
        journal, started = self.journal, time.perf_counter()
        reporter.emit(LoopStart(**reporter.scope))
        requests = self._requests(reporter)
        compaction = Compaction(journal, self.control, reporter, requests)
        reason = await self._guarded(reporter, self._compact(compaction))
        reason = await self._guarded(reporter, requests.pay(), reason)
        loop = LoopState(self.loop_id, wall_ms=(time.perf_counter() - started) * 1000)
        record = journal.conversation.last_record
        if isinstance(record, Compacted) and record.writer == journal.writer:
            loop.usage, loop.issues = record.usage or Usage(), list(record.issues)
        failed = reason == "stop" and (loop.issues or journal.unsaved_issues)
        return self._end_of(reporter, loop, "error" if failed else reason)

    async def _compact(self, compaction: Compaction) -> None:
        speaker = Speaker(self.agent, self.journal.conversation, self.loop_id, self.options)
        await compaction.run(speaker, self.agent.compactor or WHEN_REFUSED)


def _closing_records(conversation: Conversation) -> list[CallFinished]:
    return [CallFinished(abandoned(call).message) for call in conversation.open_calls.values()]


def _parts(message: UserMessage | None) -> list[str | File]:
    return [part.text if isinstance(part, Text) else part for part in message.content] if message else []
