"""Around the turns: the claim, which loop this is, its start, and its one end.

It runs in a task of its own, which is the only one that writes for this loop. The reader gets `loop_end` last, after
the claim is given up, so that whoever sees the end can start the next loop at once.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import AsyncExitStack

from .._base.ids import new_id
from .._base.sync import resolve
from .._errors import LoopError, SessionBusy, StoreConflict, StoreError, logger
from .._events import Answer, LoopEnd, LoopStart, Steer
from .._log.claims import Holder
from .._log.conversation import Conversation, LoopState
from .._log.journal import Journal
from .._log.store import MemoryStore
from .._observe import LoopStep, observed
from ..ai import File, Text, Usage, UserMessage
from ..records import Compacted, LoopEnded, LoopStarted, Record
from .channel import Channel
from .compaction import Compaction
from .control import Control, Ended, Ending
from .desk import Desk
from .hooks import vetted_input
from .inbox import Inbox, closing_records, unmatched
from .judge import Judge
from .reporter import Reporter
from .requests import Requests
from .settings import LoopOptions, Settings
from .speaker import Speaker, Team
from .subagents import Outer
from .summarize import WHEN_REFUSED
from .turns import Turns


class Lifecycle(ABC):
    input: UserMessage | None = None
    takes_input = True

    def __init__(self, agent: Settings, options: LoopOptions, outer: Outer | None = None) -> None:
        store = options.get("store")
        self._store = MemoryStore() if store is None else store
        self._outer = outer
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
        holder, claim = Holder(self._store.key, lambda: control.stopping is not None), AsyncExitStack()
        try:
            await holder.acquire()
            unreadable = await self._open(claim)
            if self.options.get("store") is not None:
                holder.desk = control.desk = desk = Desk(
                    self._store,
                    control,
                    self.channel,
                    self.journal,
                    self.loop_id,
                    self.takes_input,
                    self.wanted,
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
                async with claim:
                    if desk:
                        await desk.close(self.end)
                    await self.journal.close()
            except Exception:
                logger.warning("Could not give up the claim; it will lapse.", exc_info=True)
            finally:
                holder.release()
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

    async def _open(self, claim: AsyncExitStack) -> Exception | None:
        try:
            await claim.enter_async_context(self._store.claim())
            await self.journal.read(self.options.get("loop_id"), resumes=self.takes_input and not self.input)
        except SessionBusy:
            raise
        except Exception as error:
            return error
        self.check(self.journal.conversation)
        return None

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


class Answering(Lifecycle):
    """A loop of the conversation: a new one, one that is resumed, or the replay of one that has ended."""

    def __init__(
        self, agent: Settings, options: LoopOptions, input: UserMessage | None, outer: Outer | None = None
    ) -> None:
        super().__init__(agent, options, outer)
        self.input = input

    def check(self, conversation: Conversation) -> None:
        if self.input is None and not self.options.get("loop_id") and conversation.latest:
            self.loop_id = conversation.latest.id
        if known := conversation.loops.get(self.loop_id):
            if not (
                self._outer
                or self.agent.hooks.input
                or any(each.hooks.input for each in self.agent.members.values())
            ):
                self._refuse_other_input(known, self.input)
            if known is conversation.latest:
                self._refuse_anothers_calls(conversation)
        elif self.input is None:
            if not conversation.messages:
                raise ValueError("There is nothing to resume in this conversation. Pass some input.")
            self._refuse_anothers_calls(conversation)
        elif conversation.open_calls and self.options.get("if_pending") == "raise":
            names = ", ".join(open_call.call.name for open_call in conversation.open_calls.values())
            raise ValueError(f'Calls are pending ({names}). Answer them first, or pass if_pending="close".')

    def _refuse_other_input(self, known: LoopState, input: UserMessage | None) -> None:
        if input and _parts(input) != _parts(known.input):
            raise ValueError(f"The loop {self.loop_id!r} was started with other input. Use a new loop_id.")

    def _refuse_anothers_calls(self, conversation: Conversation) -> None:
        """An answer is for the call that was shown, which another agent would close or run as something else."""
        for open_call in conversation.open_calls.values():
            asked = next((each.request.agent_id for each in open_call.asked.values()), None)
            caller, name = conversation.caller_id or asked or self.agent.agent_id, open_call.call.name
            agent = self.agent.members.get(caller, self.agent)
            has_waited = open_call.asked or conversation.is_waiting(open_call.call.id)
            if caller != agent.agent_id or (
                has_waited and agent.fixed_tools and name not in agent.fixed_tools.by_name
            ):
                raise ValueError(
                    f"The agent {caller!r} has an open call to its tool {name}, which this agent "
                    f"({self.agent.agent_id!r}) cannot go on with. Resume with that agent, or send new input."
                )

    async def vet_input(self, speaker: Speaker) -> Exception | None:
        given, known = self.input, self.journal.conversation.loops.get(self.loop_id)
        if known and (self._outer or (given and _parts(given) == _parts(known.input))):
            self.input = known.input
        elif given and speaker.hooks.input:
            try:
                with self.control.interruptible():
                    self.input = again = await vetted_input(speaker.hooks, speaker.context(), given)
                    if known and _parts(again) != _parts(known.input):
                        again = await vetted_input(speaker.hooks, speaker.context(), given)
            except Exception as error:
                return error
            if (
                known and again == self.input
            ):  # hooks that answer differently each time leave nothing to compare
                self._refuse_other_input(known, again)
        elif known:
            self._refuse_other_input(known, given)
        return None

    async def play(self, team: Team, reporter: Reporter, inbox: Inbox) -> LoopEnd:
        journal, control, conversation = self.journal, self.control, self.journal.conversation
        if self.loop_id not in conversation.loops:
            try:
                await self._start(team, inbox)
            except StoreConflict:
                raise SessionBusy from None
            except (StoreError, Ended) as error:
                return await self._end_early(reporter, inbox, error)
        loop = conversation.loops[self.loop_id]
        control.known_calls = conversation.call_ids
        reporter.emit(LoopStart(**reporter.scope))
        judge = Judge(loop, journal, reporter)
        if loop.final or loop is not conversation.latest:
            return await self._replay(team, reporter, inbox, judge, loop)
        requests = self._requests(reporter)
        compaction = Compaction(journal, control, reporter, requests)
        turns = Turns(team, loop, judge, journal, control, reporter, inbox, requests, compaction)
        reason = await self._guarded(reporter, turns.take())
        control.close()
        if control.steering:
            await self._guarded(
                reporter, reporter.catch_up()
            )  # to see whether the reader stays for `undelivered`
        reason = await self._guarded(reporter, requests.pay(), reason)
        if journal.usable and (control.answers or control.held or control.steering):
            reason = await self._guarded(reporter, self._store_last_words(inbox), reason)
        if control.stopping == "aborted" and reason in ("paused", "cancelled"):
            reason = "aborted"
        keeps = reason in ("paused", "cancelled") or not journal.usable
        left = await inbox.left_over(keeps_letters=keeps)
        undelivered = await inbox.undelivered(left) if left else []
        if journal.usable:
            closed = closing_records(conversation) if reason == "aborted" else []
            end = LoopEnded(
                reason, undelivered.copy() or (), judge.data if reason == "stop" else None, judge.complaint
            )
            reason = await self._guarded(reporter, journal.write(*closed, end), reason)
            if control.desk and not (keeps or self._outer):
                reason = await self._guarded(
                    reporter, self._empty_inbox(inbox, end, left, undelivered), reason
                )
        return self._end_of(reporter, loop, reason, undelivered, judge.value)

    async def _start(self, team: Team, inbox: Inbox) -> None:
        """The loop before it gets the answers that wait, and gives back the steering."""
        conversation, desk, left = self.journal.conversation, self.control.desk, []
        records: list[Record] = []
        unseen: list[Answer] = []
        if desk and not self._outer and (before := conversation.latest) and not before.final:
            await desk.settle()
            await inbox.store_waiting_answers()
            unseen = desk.answers()
            if left := desk.steering(own=False):
                reason: Ending = "cancelled" if before.reason in (None, "aborted") else before.reason
                records.append(LoopEnded(reason, [*before.undelivered, *await inbox.undelivered(left)]))
        if self.input:
            records[:0] = closing_records(conversation)
        hooks = max(len(each.hooks.input) for each in (self.agent, *self.agent.members.values()))
        await self.journal.write(*records, LoopStarted(self.loop_id, self.input, hooks))
        for answer in filter(conversation.request_for, unseen):  # for a sub-agent that this loop takes over
            self.control.push(answer)
        if desk and not self._outer:
            stale = [each for each in desk.answers() if not conversation.request_for(each)]
            await desk.done_with(*left, *stale)

    async def _empty_inbox(
        self, inbox: Inbox, end: LoopEnded, left: list[Steer], undelivered: list[str]
    ) -> None:
        """Steering that was posted while the end was being written is added to it."""
        desk, conversation = self.control.desk, self.journal.conversation
        assert desk
        if not self.journal.usable:
            return
        await desk.settle()
        late = [each for each in desk.steering(own=True) if each not in left]
        if texts := await inbox.undelivered(late):
            undelivered += texts
            await self.journal.write(LoopEnded(end.reason, undelivered.copy(), end.output, end.complaint))
        stale = [each for each in desk.answers() if not conversation.request_for(each)]
        await desk.done_with(*left, *late, *stale)

    async def _store_last_words(self, inbox: Inbox) -> None:
        await inbox.store_answers(is_last=True)
        if self.control.stopping == "cancelled":  # nobody will read `undelivered`
            await inbox.store_steering()

    async def _replay(
        self, team: Team, reporter: Reporter, inbox: Inbox, judge: Judge, loop: LoopState
    ) -> LoopEnd:
        """A loop that has ended for good, or was superseded, writes nothing."""
        self.control.close()
        for answer, _ in self.control.answers:
            reporter.report(unmatched(answer))
        undelivered, final = await self._given_back(inbox), loop.final
        if loop not in self.journal.conversation.lineage:  # it was rewound
            return self._end_of(reporter, LoopState(loop.id), "aborted", undelivered)
        if final is None:
            return self._end_of(reporter, loop, "aborted", undelivered)
        reason, output = final.reason, None
        try:
            output = judge.replay(team.speaker, final.output) if reason == "stop" else None
        except Ended:
            reason = "error"
        return self._end_of(reporter, loop, reason, [*final.undelivered, *undelivered], output)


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


def _parts(message: UserMessage | None) -> list[str | File]:
    return [part.text if isinstance(part, Text) else part for part in message.content] if message else []
