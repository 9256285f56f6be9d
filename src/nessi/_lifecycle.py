"""Around the turns: the claim, which loop this is, its start, and its one end."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import AsyncExitStack

from msgspec.structs import replace

from ._answers import store_answers, unmatched
from ._channel import resolve
from ._claims import Holder
from ._compaction import compact
from ._control import Ended, Ending
from ._conversation import Conversation, LoopState
from ._errors import SessionBusy, StoreConflict, StoreError
from ._events import LoopEnd, LoopStart
from ._observe import LoopStep, observed
from ._results import abandoned
from ._run import Run, logger
from ._settings import Compactor
from ._turns import Goal, store_steering, take_turns
from .ai import File, Text, Usage, UserMessage
from .records import CallFinished, Compacted, LoopEnded, LoopStarted


class Work(ABC):
    """What a `Loop` does, in a task of its own: the only one that writes."""

    input: UserMessage | None = None

    def __init__(self, run: Run) -> None:
        self.run = run
        self.wanted: asyncio.Future[bool] | None = None
        """For a loop that was only entered so far: True once it is iterated or awaited, False if it is left."""
        self.end: LoopEnd | None = None
        self.error: BaseException | None = None
        """What the caller gets in place of events."""
        self._unreadable: Exception | None = None

    @abstractmethod
    def check(self) -> None:
        """Look at the conversation before anything is written, and raise for a caller's mistake."""

    @abstractmethod
    async def play(self) -> LoopEnd:
        """Everything from `loop_start` up to the end."""

    async def main(self, claimed: asyncio.Future[None] | None) -> None:
        run, control = self.run, self.run.control
        control.attach()
        holder, claim = Holder(run.store.key, lambda: control.stopping is not None), AsyncExitStack()
        try:
            await self._open(holder, claim)
            if claimed:
                resolve(claimed)
            if self.wanted and not await self.wanted:
                return
            step = LoopStep(run.agent.agent_id, run.loop_id, run.store.id, run.agent.provider, self.input)
            with observed(step):
                self.end = step.end = (
                    self._fail_early(self._unreadable) if self._unreadable else await self.play()
                )
        except BaseException as error:
            self.error = error
        finally:
            control.close()
            run.journal.leave_for_next_loop()
            try:
                await claim.aclose()
            except Exception:
                logger.warning("Could not give up the claim; it will lapse.", exc_info=True)
            finally:
                holder.release()
                if claimed:
                    resolve(claimed)
                # Last of all, so that whoever sees the end can start the next loop at once.
                run.channel.put([self.end] if self.end else [], last=True)

    async def _open(self, holder: Holder, claim: AsyncExitStack) -> None:
        run = self.run
        await holder.acquire()
        try:
            await claim.enter_async_context(run.store.claim())
            await run.journal.read()
        except SessionBusy:
            raise
        except Exception as error:
            self._unreadable = error
            return
        self.check()
        run.settle_in()

    def _fail_early(self, error: Exception) -> LoopEnd:
        self.run.emit(LoopStart(**self.run.scope))
        self.run.fail(error, "store")
        return self._end_of(LoopState(self.run.loop_id), "error")

    async def _guarded(self, step: Awaitable[Ending | None], otherwise: Ending = "stop") -> Ending:
        try:
            return await step or otherwise
        except Ended as ended:
            return ended.reason
        except asyncio.CancelledError:
            self.run.control.absorb_cancellation()
            return "cancelled"
        except Exception as error:
            return self.run.fail(error).reason

    def _end_of(self, loop: LoopState, reason: Ending, undelivered: list[str] | None = None) -> LoopEnd:
        run = self.run
        run.control.close()
        return LoopEnd(
            "aborted" if reason == "cancelled" else reason,
            loop.aggregate(run.journal.unsaved_issues),
            loop.text,
            run.conversation.pending if loop is run.conversation.latest else [],
            [*(undelivered or ()), *self._undelivered()],
            **run.scope,
        )

    def _undelivered(self) -> list[str]:
        stored = self.run.conversation.steering_ids
        return [steer.text for steer in self.run.control.steering if steer.id not in stored]


class Conversing(Work):
    def __init__(self, run: Run, input: UserMessage | None, goal: Goal) -> None:
        super().__init__(run)
        self.input = input
        self._goal = goal

    def check(self) -> None:
        run, conversation = self.run, self.run.journal.conversation
        if self.input is None and not run.options.get("loop_id") and conversation.latest:
            run.loop_id = conversation.latest.id
        if known := conversation.loops.get(run.loop_id):
            if self.input and _parts(self.input) != _parts(known.input):
                raise ValueError(f"The loop {run.loop_id!r} was started with other input. Use a new loop_id.")
        elif self.input is None and not conversation.messages:
            raise ValueError("There is nothing to resume in this conversation. Pass some input.")
        elif self.input and conversation.open_calls and run.options.get("if_pending") == "raise":
            names = ", ".join(open_call.call.name for open_call in conversation.open_calls.values())
            raise ValueError(f'Calls are pending ({names}). Answer them first, or pass if_pending="close".')
        if (known is conversation.latest and not (known and known.final)) if known else self.input is None:
            self._refuse_anothers_calls(conversation)

    def _refuse_anothers_calls(self, conversation: Conversation) -> None:
        """An answer is for the call that was shown, which another agent would close or run as something else."""
        agent = self.run.agent
        for open_call in conversation.open_calls.values():
            for asked in open_call.asked.values():
                name, asker = open_call.call.name, asked.request.agent_id or agent.agent_id
                if asker != agent.agent_id or (agent.fixed_tools and name not in agent.fixed_tools.by_name):
                    raise ValueError(
                        f"The agent {asker!r} has an open call to its tool {name}, which this agent "
                        f"({agent.agent_id!r}) cannot go on with. Resume with that agent, or send new input."
                    )

    async def play(self) -> LoopEnd:
        run, conversation = self.run, self.run.conversation
        if run.loop_id not in conversation.loops:
            try:
                closed = _closing_records(conversation) if self.input else []
                await run.journal.write(*closed, LoopStarted(run.loop_id, self.input))
            except StoreConflict:
                raise SessionBusy from None
            except StoreError as error:
                return self._fail_early(error)
        loop = conversation.loops[run.loop_id]
        run.control.known_calls = conversation.call_ids
        run.emit(LoopStart(**run.scope))
        if loop.final or loop is not conversation.latest:
            return self._replay(loop)
        reason = await self._guarded(take_turns(run, loop, self._goal))
        run.control.close()
        if run.control.steering:
            await self._guarded(run.catch_up())  # to see whether the reader stays for `undelivered`
        if run.control.stopping == "aborted" and reason in ("paused", "cancelled"):
            reason = "aborted"
        reason = await self._guarded(run.pay(), reason)
        if run.journal.usable:
            reason = await self._guarded(self._store_end(reason), reason)
        return self._end_of(loop, reason)

    def _replay(self, loop: LoopState) -> LoopEnd:
        """A loop that has ended for good, or was superseded, writes nothing."""
        run = self.run
        run.control.close()
        for answer, _ in run.control.answers:
            run.report(unmatched(answer))
        if loop.final and loop in run.conversation.lineage:
            return self._end_of(loop, loop.final.reason, list(loop.final.undelivered))
        return self._end_of(loop if loop in run.conversation.lineage else LoopState(loop.id), "aborted")

    async def _store_end(self, reason: Ending) -> None:
        run = self.run
        await store_answers(run)
        if run.control.stopping == "cancelled":  # nobody will read `undelivered`
            await store_steering(run)
        closed = _closing_records(run.conversation) if reason == "aborted" else []
        await run.journal.write(*closed, LoopEnded(reason, self._undelivered() or ()))


class Compacting(Work):
    """A compaction alone. It is no loop of the conversation, so it supersedes none."""

    def __init__(self, run: Run, compactor: Compactor) -> None:
        super().__init__(run)
        self._compactor = compactor

    def check(self) -> None:
        if self.run.loop_id in self.run.journal.conversation.loops:
            raise ValueError(f"The loop {self.run.loop_id!r} exists already. Use a new loop_id.")

    async def play(self) -> LoopEnd:
        run, started = self.run, asyncio.get_running_loop().time()
        run.emit(LoopStart(**run.scope))
        reason = await self._guarded(self._compact())
        reason = await self._guarded(run.pay(), reason)
        loop = LoopState(run.loop_id, wall_ms=(asyncio.get_running_loop().time() - started) * 1000)
        record = run.conversation.last_record
        if isinstance(record, Compacted) and record.writer == run.journal.writer:
            loop.usage, loop.issues = record.usage or Usage(), list(record.issues)
        end = self._end_of(loop, reason)
        failed = reason == "stop" and end.aggregate.issues
        return replace(end, reason="error") if failed else end

    async def _compact(self) -> None:
        await compact(self.run, self._compactor)


def _closing_records(conversation: Conversation) -> list[CallFinished]:
    return [CallFinished(abandoned(call).message) for call in conversation.open_calls.values()]


def _parts(message: UserMessage | None) -> list[str | File]:
    return [part.text if isinstance(part, Text) else part for part in message.content] if message else []
