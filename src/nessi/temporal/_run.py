"""One run of a loop on a worker: the ordinary loop, from its claim until it ends or pauses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from msgspec.structs import replace
from temporalio import activity

from .. import Aggregate, Issue, IssueEvent, Loop, LoopEnd, Steer, Store, UserMessage
from ._poller import logger
from ._transit import FINAL, Key, Ticket, Transit, state_after

_MAX_TRIES = 10


class TryAgain(Exception):
    """Temporal is to run the activity again. The text goes into its history."""


class Run:
    def __init__(
        self, transit: Transit, key: Key, store: Store, ticket: Ticket, input: UserMessage | None
    ) -> None:
        self.key = key
        self.store = store
        self.ticket = ticket
        self.input = input
        self._transit = transit
        self._has_played = False
        self._loop: Loop | None = None
        self._pushed = 0
        self._answered: set[str] = set()

    async def steering(self, context: object) -> list[Steer]:
        """The loop skips the ids that it has stored, so every run can be given them all."""
        ticket = await self._read()
        self._pass_on(ticket)  # so that no request starts once a client's `pause` or `abort` has returned
        return ticket.steering

    async def play(self, make_loop: Callable[["Run"], Awaitable[Loop]]) -> None:
        """Afterwards the ticket is ended, or still open because something came that the loop has not seen."""
        end = await self._end_of(make_loop)
        if self.input and self._has_played:
            await self._end_superseded()
        while True:
            ticket = await self._read()
            if ticket.run != self.ticket.run:
                raise TryAgain("Another worker has taken over.")
            if ticket.state != "open" or ticket.since > ticket.run:  # the last write did land
                return
            ticket.tries = 0
            if self._goes_on(end, ticket):
                if await self._transit.write(self.key, ticket):
                    return
            elif await self._finish(self.key, ticket, end):
                return

    async def _end_of(self, make_loop: Callable[["Run"], Awaitable[Loop]]) -> LoopEnd:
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
            return await self._follow(loop)

    async def _take(self) -> None:
        while True:
            self.ticket = await self._read()
            if self.ticket.state != "open":
                raise TryAgain("Another worker has taken over.")
            self.ticket.run = self.ticket.version + 1
            self.ticket.tries += 1
            if await self._transit.write(self.key, self.ticket):
                return

    async def _follow(self, loop: Loop) -> LoopEnd:
        # An earlier run may have stored some answers, and the loop would report each as a second one.
        if self.ticket.answers:
            stored = await self.store.snapshot()
            waiting = {each.call_id for each in stored.pending}
            waiting |= {each.call_id for each in stored.calls if each.state == "new"}
            self._answered = {answer.call_id for answer in self.ticket.answers} - waiting
        self._loop = loop
        self._pass_on(self.ticket)
        helpers = [asyncio.create_task(self._watch()), asyncio.create_task(_pause_on_shutdown(loop))]
        try:
            async for event in loop:
                if isinstance(event, LoopEnd):
                    end = event
                elif isinstance(event, IssueEvent) and _is_database_failure(event.issue):
                    raise TryAgain("The store failed.")
                else:
                    self._transit.publish(self.key, self.ticket.run, event)
        finally:
            for helper in helpers:
                helper.cancel()
        self._has_played = True
        return end

    async def _watch(self) -> None:
        ticket = self.ticket
        while True:
            ticket = await self._transit.changed(self.key, ticket.version)
            self._pass_on(ticket)

    def _pass_on(self, ticket: Ticket) -> None:
        assert self._loop
        for answer in ticket.answers[self._pushed :]:
            self._pushed += 1
            if answer.call_id not in self._answered:
                self._loop.push(answer)
        if ticket.pause:
            self._loop.pause()
        if ticket.abort:
            self._loop.abort()

    def _goes_on(self, end: LoopEnd, ticket: Ticket) -> bool:
        if end.reason in FINAL or not self._has_played:
            return False
        if end.reason != "paused":
            return ticket.abort and not self.ticket.abort
        return ticket.version != self.ticket.version or activity.is_worker_shutdown()

    async def _end_superseded(self) -> None:
        for key in await self._transit.keys(self.key.session, "waiting"):
            rewound = LoopEnd("aborted", Aggregate(), "", [], [], loop_id=key.loop_id)
            end = (await self.store.snapshot()).end_of(key.loop_id) or rewound
            while (
                end.reason in FINAL
                and (ticket := await self._transit.read(key))
                and ticket.state == "waiting"
            ):
                ticket.run = ticket.since = ticket.version + 1
                await self._finish(key, ticket, end)

    async def _finish(self, key: Key, ticket: Ticket, end: LoopEnd) -> bool:
        ticket.state = end.reason if ticket.pause else state_after(end)
        if ticket.state == "waiting":  # steering stays for when the answer comes
            end = replace(end, undelivered=[])
        elif ticket.steering:
            stored = (await self.store.snapshot()).steering_ids
            end = replace(end, undelivered=[each.text for each in ticket.steering if each.id not in stored])
            ticket.steering = []
        ticket.answers, ticket.pause, ticket.abort = [], False, False
        return await self._transit.write(key, ticket, keep_input=not self._has_played, end=end)

    async def _read(self) -> Ticket:
        if ticket := await self._transit.read(self.key):
            return ticket
        raise TryAgain("The loop's ticket is gone.")

    def _failure(self, message: str, reason: str) -> LoopEnd:
        issue = Issue("runtime_error", message, reason=reason)
        self._transit.publish(self.key, self.ticket.run, IssueEvent(issue, loop_id=self.key.loop_id))
        return LoopEnd("error", Aggregate(issues=[issue]), "", [], [], issue, loop_id=self.key.loop_id)


def _is_database_failure(issue: Issue) -> bool:
    return issue.kind == "runtime_error" and issue.reason in ("store", "steering")


async def _pause_on_shutdown(loop: Loop) -> None:
    await activity.wait_for_worker_shutdown()
    loop.pause()
