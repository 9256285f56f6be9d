"""Around the turns: the claim, which loop this is, its start, and its one end.

It runs in a task of its own, which is the only one that writes for this loop. The reader gets `loop_end` last, after
the claim is given up, so that whoever sees the end can start the next loop at once.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager

from .._base.ids import new_id
from .._base.sync import resolve
from .._errors import LoopError, SessionBusy, logger
from .._events import LoopEnd, LoopStart
from .._log.claims import Holder
from .._log.conversation import Conversation
from .._log.journal import Journal
from .._log.loops import LoopState
from .._log.store import MemoryStore
from .._observe import LoopStep, observed
from ..ai import Usage, UserMessage
from ..records import Compacted
from .channel import Channel
from .compaction import Compaction
from .control import Control, Ended, Ending
from .desk import Desk
from .inbox import Inbox
from .reporter import Reporter
from .requests import Requests
from .settings import LoopOptions, Settings
from .speaker import Speaker, Team
from .subagents import Outer
from .summarize import WHEN_REFUSED


class Lifecycle(ABC):
    input: UserMessage | None = None
    takes_input = True

    def __init__(self, agent: Settings, options: LoopOptions, outer: Outer | None = None) -> None:
        store = options.get("store")
        self._store = MemoryStore() if store is None else store
        self._outer = outer
        self._claim: AbstractAsyncContextManager[object] | None = None
        self.agent = agent
        self.options = options
        self.loop_id = options.get("loop_id") or new_id()
        self.control = outer.control if outer else Control(options.get("on_request"))
        self.channel = outer.channel if outer else Channel()
        self.journal = outer.journal if outer else Journal.of(self._store)
        self.journal.on_cancel = self.control.absorb_cancellation
        self.wanted: asyncio.Future[bool] | None = None
        """For a loop that was only entered so far: True once it is iterated or awaited, False if it is left."""
        self.end: LoopEnd | None = None
        self.cause: BaseException | None = None
        """The exception behind the end's `error`."""
        self.mistake: BaseException | None = None
        """What the caller gets in place of events."""

    @abstractmethod
    def check(self, conversation: Conversation) -> None:
        """Look at the conversation before anything is written, and raise for a caller's mistake."""

    @abstractmethod
    async def play(self, team: Team, reporter: Reporter, inbox: Inbox) -> LoopEnd:
        """Everything from `loop_start` up to the end."""

    async def main(self, claimed: asyncio.Future[None] | None) -> None:
        control = self.control
        control.attach()
        desk: Desk | None = None
        holder = Holder(self._store.key, control.is_stopping)
        try:
            await holder.acquire()
            claimed_at = time.time()
            unreadable = await self._open()
            if self.options.get("store") is not None:
                holder.desk = control.desk = desk = Desk(
                    self._store,
                    control,
                    self.channel,
                    self.journal,
                    self.loop_id,
                    self.takes_input,
                    self.wanted,
                    claimed_at,
                )
            if claimed:
                resolve(claimed)
            if not self.wanted or await self.wanted:
                if desk and not unreadable:
                    desk.open()
                await self._run(unreadable)
        except BaseException as error:
            self.mistake = error
        finally:
            control.close()
            try:
                await self._close(desk)
            except Exception:
                logger.warning("Could not give up the claim; it will lapse.", exc_info=True)
            finally:
                holder.release()
                control.desk = None  # so that an ended loop is freed without the garbage collector
                if claimed:
                    resolve(claimed)
                self.channel.put([self.end] if self.end else [], last=True)

    async def inside_outer(self) -> None:
        """In place of `main`, for a sub-agent. Its caller has the claim, and has read the log."""
        self.control.attach()
        self.check(self.journal.conversation)
        await self._run(None)
        self.channel.put([self.end] if self.end else [])

    def failure(self) -> LoopError:
        end = self.end
        assert end
        if end.reason == "max_turns":
            return LoopError(f"The loop reached max_turns={self.agent.max_turns} without an answer.", end)
        if end.reason == "no_credits":
            return LoopError("The loop has no credits left (no_credits).", end)
        said, cause = end.error.message if end.error else "", str(self.cause or "")
        error = LoopError(
            f"The loop ended with {end.reason}. {said}" + ("" if cause in said else f": {cause}"), end
        )
        error.__cause__ = self.cause
        return error

    async def _open(self) -> Exception | None:
        try:
            claim = self._store.claim()
            await claim.__aenter__()  # an AsyncExitStack would take a kilobyte for each open loop
            self._claim = claim
            await self.journal.read(self.options.get("loop_id"), resumes=self.takes_input and not self.input)
        except SessionBusy:
            raise
        except Exception as error:
            return error
        self.check(self.journal.conversation)
        return None

    async def _close(self, desk: Desk | None) -> None:
        try:
            if desk:
                await desk.close(self.end)
            await self.journal.close()
        finally:
            if self._claim is not None:
                await self._claim.__aexit__(None, None, None)

    async def _run(self, unreadable: Exception | None) -> None:
        outer, conversation = self._outer, self.journal.conversation
        team = Team(self.agent, conversation, self.loop_id, self.options, outer.hooks if outer else None)
        agent = team.speaker.agent
        reporter = Reporter(self.channel, self.control, self.journal, agent.agent_id, self.loop_id)
        if outer:
            reporter.via, reporter.outer_scope = outer.via, outer.scope
        inbox = Inbox(self.control, self.journal, reporter, team)
        refusal = unreadable or await self.vet_input(team.speaker)
        step = LoopStep(
            agent.agent_id, self.loop_id, self._store.id, agent.provider, None if refusal else self.input
        )
        with observed(step):
            playing = (
                self._end_early(reporter, inbox, refusal) if refusal else self.play(team, reporter, inbox)
            )
            self.end = step.end = await playing
        self.cause = reporter.cause
        team.close()

    async def vet_input(self, speaker: Speaker) -> Exception | None:
        """Returns what keeps the input from being stored."""
        return None

    async def _end_early(self, reporter: Reporter, inbox: Inbox, error: Exception) -> LoopEnd:
        """Nothing of this loop is in the log."""
        reporter.emit(LoopStart(**reporter.scope))
        source = "middleware" if self.journal.usable else "store"
        reason = (error if isinstance(error, Ended) else reporter.fail(error, source)).reason
        self.control.close()
        return self._end_of(reporter, LoopState(self.loop_id), reason, await self._given_back(inbox))

    async def _given_back(self, inbox: Inbox) -> list[str]:
        """For an end that writes nothing."""
        texts = await inbox.undelivered(self.control.steering)
        await inbox.done_with(self.control.steering)
        return texts

    def _requests(self, reporter: Reporter) -> Requests:
        journal, credits = self.journal, self.options.get("credits")
        memo = {} if self._outer else journal.conversation.memo
        requests = Requests(reporter, self.control, journal.taken_ids, credits, memo)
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
        self,
        reporter: Reporter,
        loop: LoopState,
        reason: Ending,
        undelivered: list[str],
        output: object = None,
    ) -> LoopEnd:
        told, issues = "aborted" if reason == "cancelled" else reason, self.journal.unsaved_issues
        output = output if reason == "stop" else None
        return self.journal.conversation.end_of(loop, told, undelivered, reporter.scope, issues, output)


class Compacting(Lifecycle):
    """A compaction alone. It is no loop of the conversation, so it supersedes none."""

    takes_input = False

    def check(self, conversation: Conversation) -> None:
        if self.loop_id in conversation.loops:
            raise ValueError(f"The loop {self.loop_id!r} exists already. Use a new loop_id.")

    async def play(self, team: Team, reporter: Reporter, inbox: Inbox) -> LoopEnd:
        journal, started = self.journal, time.perf_counter()
        reporter.emit(LoopStart(**reporter.scope))
        requests = self._requests(reporter)
        compaction = Compaction(journal, self.control, reporter, requests)
        reason = await self._guarded(reporter, self._compact(compaction, team.speaker))
        reason = await self._guarded(reporter, requests.pay(), reason)
        loop = LoopState(self.loop_id, wall_ms=(time.perf_counter() - started) * 1000)
        record = journal.conversation.last_record
        if isinstance(record, Compacted) and record.writer == journal.writer:
            loop.usage, loop.issues = record.usage or Usage(), list(record.issues)
        failed = reason == "stop" and (loop.issues or journal.unsaved_issues)
        self.control.close()
        return self._end_of(reporter, loop, "error" if failed else reason, await self._given_back(inbox))

    async def _compact(self, compaction: Compaction, speaker: Speaker) -> None:
        await compaction.run(speaker, speaker.agent.compactor or WHEN_REFUSED)
