"""One run of a loop on a worker: the ordinary loop, from its claim until it ends or pauses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace
from temporalio import activity

from .. import Aggregate, Event, Issue, IssueEvent, Loop, LoopEnd, LoopStart, Store, UserMessage
from ._replay import recorded
from ._tickets import FINAL, Key, Ticket, Tickets, logger, state_after

_MAX_TRIES = 10


class TryAgain(Exception):
    """Temporal is to run the activity again. The text goes into its history."""


class Run:
    def __init__(
        self, tickets: Tickets, key: Key, store: Store, ticket: Ticket, input: UserMessage | None
    ) -> None:
        self.key = key
        self.store = store
        self.ticket = ticket
        self.input = input
        self.is_native = False
        self._tickets = tickets
        self._has_played = False
        self._events: list[Event] = []

    async def play(self, make_loop: Callable[[Run], Awaitable[Loop]]) -> None:
        """Afterwards the ticket is ended, or still open because something came that the loop has not seen."""
        end = await self._end_of(make_loop)
        if self.input and self._has_played:
            await self._end_superseded()
        events, was_answered = self._events, False
        while True:
            ticket = await self._own_ticket()
            if not ticket.is_taken:  # the last write was stored, though it reported a conflict
                break
            ticket.tries, ticket.is_native = 0, self.is_native
            for answer in ticket.answers.copy() if end.pending else ():
                if await self.store.push(answer):
                    ticket.answers.remove(answer)
                    was_answered = True
            if self._goes_on(end, ticket, was_answered):
                if await self._tickets.write(self.key, ticket, events=events):
                    break
            elif await self._finish(self.key, ticket, end, events):
                break
        await self._tickets.ring(self.key.session)

    async def _end_of(self, make_loop: Callable[[Run], Awaitable[Loop]]) -> LoopEnd:
        try:
            loop = await make_loop(self)
        except Exception as error:
            logger.exception("Could not make the loop's deps or credits.")
            await self._take()
            problem = f"Making deps or credits failed: {type(error).__name__}."
            if self.ticket.tries < _MAX_TRIES:
                raise TryAgain(problem) from None
            return self._failure(problem, "gave_up")
        async with AsyncExitStack() as claim:
            try:
                await claim.enter_async_context(loop)
            except ValueError as error:  # the caller's mistake, in nessi's own words
                await self._take()
                return self._failure(str(error), "refused")
            await self._take()
            if self.ticket.tries > _MAX_TRIES and not self.ticket.abort:
                return self._failure(
                    f"The loop lost its worker or its store {_MAX_TRIES} times in a row.", "gave_up"
                )
            claim.callback(asyncio.Task(_pause_on_shutdown(loop)).cancel)
            ended = asyncio.Event()
            recording = asyncio.Task(recorded(self.store, ended))
            claim.callback(recording.cancel)
            end = await self._run(loop)
            ended.set()
            self._events = await recording
            return end

    async def _take(self) -> None:
        while True:
            self.ticket = await self._read()
            if self.ticket.state != "open":
                raise TryAgain("Another worker has taken over.")
            self.ticket.run, self.ticket.has_news = self.ticket.version + 1, False
            self.ticket.tries += 1
            if await self._tickets.write(self.key, self.ticket):
                return

    async def _run(self, loop: Loop) -> LoopEnd:
        handed = []
        with suppress(RuntimeError):  # it has ended for good, and gives the steering back
            for message in self.ticket.steering:
                await self.store.steer(message.text, message.id, loop_id=self.key.loop_id)
                handed.append(message)
        if self.ticket.pause:
            loop.pause()
        if self.ticket.abort:
            loop.abort()
        await self._tickets.ring(self.key.session)
        async for event in loop:
            if isinstance(event, IssueEvent) and event.issue.reason == "store":
                raise TryAgain("The store failed.")
            while handed and type(event) is LoopStart:  # now the loop is in the log, and its inbox keeps them
                ticket = await self._own_ticket()
                ticket.steering = [each for each in ticket.steering if each not in handed]
                handed = [] if await self._tickets.write(self.key, ticket) else handed
        assert isinstance(event, LoopEnd)
        self._has_played = True
        return event

    def _goes_on(self, end: LoopEnd, ticket: Ticket, was_answered: bool) -> bool:
        """Whether the loop must run again, for something that came while it was ending."""
        if end.reason in FINAL or not self._has_played:
            return False
        if ticket.abort or end.reason != "paused":
            return ticket.abort and not self.ticket.abort
        return not ticket.pause and (was_answered or ticket.has_news or activity.is_worker_shutdown())

    async def _end_superseded(self) -> None:
        """End the tickets of earlier loops that waited for an answer."""
        for key in await self._tickets.keys(self.key.session, "waiting"):
            rewound = LoopEnd("aborted", Aggregate(), "", [], [], loop_id=key.loop_id)
            end = (await self.store.snapshot()).end_of(key.loop_id) or rewound
            while (
                end.reason in FINAL
                and (ticket := await self._tickets.read(key))
                and ticket.state == "waiting"
            ):
                ticket.run = ticket.since = ticket.version + 1
                await self._finish(key, ticket, end, [])

    async def _finish(self, key: Key, ticket: Ticket, end: LoopEnd, events: list[Event]) -> bool:
        ticket.state = end.reason if ticket.pause else state_after(end)
        if ticket.steering and end.reason != "paused":
            stored = (await self.store.snapshot()).steering_ids
            left = [each.text for each in ticket.steering if each.id not in stored]
            end, ticket.steering = replace(end, undelivered=[*end.undelivered, *left]), []
        ticket.answers, ticket.pause, ticket.abort = [], False, False
        return await self._tickets.write(key, ticket, keep_input=not self._has_played, events=events, end=end)

    async def _read(self) -> Ticket:
        if ticket := await self._tickets.read(self.key):
            return ticket
        raise TryAgain("The loop's ticket is gone.")

    async def _own_ticket(self) -> Ticket:
        if (ticket := await self._read()).run != self.ticket.run:
            raise TryAgain("Another worker has taken over.")
        return ticket

    def _failure(self, message: str, reason: str) -> LoopEnd:
        issue = Issue("runtime_error", message, reason=reason)
        self._events.append(IssueEvent(issue, loop_id=self.key.loop_id))
        return LoopEnd("error", Aggregate(issues=[issue]), "", [], [], issue, loop_id=self.key.loop_id)


async def _pause_on_shutdown(loop: Loop) -> None:
    await activity.wait_for_worker_shutdown()
    loop.pause()
