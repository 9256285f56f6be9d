"""A loop that answers input: which loop of the conversation it is, what its start stores, and what its end does."""

from .._errors import SessionBusy, StoreConflict, StoreError
from .._events import Answer, LoopEnd, LoopStart, Steer
from .._log.conversation import Conversation
from .._log.loops import LoopState
from ..ai import File, Text, UserMessage
from ..records import LoopEnded, LoopStarted, Record
from .compaction import Compaction
from .control import Ended, Ending
from .hooks import vetted_input
from .inbox import Inbox, closing_records, unmatched
from .judge import Judge
from .lifecycle import Lifecycle
from .reporter import Reporter
from .settings import LoopOptions, Settings
from .speaker import Speaker, Team
from .subagents import Outer
from .turns import Turns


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
                if known.has_deps and conversation.open_calls and "deps" not in self.options:
                    # The call would start and fail, and its approval would be used up.
                    raise ValueError(
                        "This loop was started with deps, which are not stored. Pass them again."
                    )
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
        has_deps = self.options.get("deps") is not None
        await self.journal.write(*records, LoopStarted(self.loop_id, self.input, hooks, has_deps))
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


def _parts(message: UserMessage | None) -> list[str | File]:
    return [part.text if isinstance(part, Text) else part for part in message.content] if message else []
