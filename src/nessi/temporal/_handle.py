"""A handle on one loop. It directs and follows the loop through its store, and otherwise through its ticket."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from contextlib import aclosing, suppress
from typing import Any, Literal

from msgspec.structs import replace

from .. import (
    Answer,
    Event,
    Issue,
    IssueEvent,
    LoopEnd,
    LoopError,
    LoopStart,
    Steer,
    StoreError,
    ToolActionRequest,
    checked_answer,
    output_value,
)
from ._tickets import FINAL, Batch, Key, Ticket, Tickets, logger, state_after

_RECHECK = 60  # seconds, in case a ring is missed
_ALL_RUNS = 2**62


class RemoteLoop:
    """A handle on a loop that a worker runs, from `RemoteAgent.start` or `attach`.

    Await it for the loop's end, or iterate it for the events. Its methods are those of `nessi.Loop`, as
    coroutines. The loop runs on whether or not anyone holds a handle.
    """

    def __init__(
        self, tickets: Tickets, signal: Callable[[Key], Awaitable[None]], key: Key, output: Any
    ) -> None:
        self.session, self.loop_id = self._key = key
        self._tickets, self._signal, self._output = tickets, signal, output
        self._store = tickets.db.session(key.session)
        self._store.keeps_events = True

    async def push(self, answer: Answer) -> bool:
        """Answer a `tool_action_request`, which resumes a paused loop.

        False if the loop has ended, the conversation has no such open call, or an edit breaks the tool's schema.
        """
        answer, stored = checked_answer(answer), await self._store.snapshot()
        if stored.loop_id != self.loop_id:
            return False
        call = next((each for each in stored.calls if each.call_id == answer.call_id), None)
        is_taken = await self._store.push(answer)
        is_early = not is_taken and call is not None and call.state == "new"

        def add(ticket: Ticket) -> bool:
            if is_early and answer not in ticket.answers:
                ticket.answers.append(answer)
            return ticket.state in ("open", "waiting", "paused")

        if is_taken or is_early:
            return await self._direct(add) or is_taken
        # An earlier push may have stored the answer, and raised before it told Temporal.
        if call and call.state == "answered":
            return answer in (call.answer, *stored.answers) and await self._direct(add)
        if stored.calls and not stored.pending and (await self._ticket()).state in ("open", "waiting"):
            await self._direct(add)  # the same, for the answer to a running tool's question
        return False

    async def steer(self, text: str, id: str | None = None) -> None:
        """Add a user message before the next model request. Raises `RuntimeError` once the loop has ended."""
        message = Steer(text, uuid.uuid4().hex if id is None else id)
        if not text.strip():
            raise ValueError("A steering message cannot be empty.")
        while message not in (ticket := await self._ticket()).steering:
            if not ticket.steering:
                try:
                    return await self._store.steer(text, message.id, loop_id=self.loop_id)
                except RuntimeError:
                    if ticket.state != "open":
                        raise
            if ticket.is_taken and await self._store.is_claimed():
                await asyncio.sleep(0.02)  # it is just beginning or ending
                continue
            ticket.steering.append(message)
            if await self._tickets.write(self._key, ticket):
                break
        return None

    async def pause(self) -> None:
        """Start nothing new, let running calls finish, and end as `paused`."""

        def ask(ticket: Ticket) -> bool:
            ticket.pause = True
            return ticket.state in ("open", "waiting")

        if await self._direct(ask):
            await self._store.pause(loop_id=self.loop_id, wait=False)

    async def abort(self) -> None:
        """End a queued, running or paused loop for good. `result()` tells when that is done."""

        def ask(ticket: Ticket) -> bool:
            ticket.abort = True
            return ticket.state not in FINAL

        if await self._direct(ask):
            await self._store.abort(loop_id=self.loop_id, wait=False)

    async def result(self) -> LoopEnd:
        """Wait for the next end or pause. Raises `LoopError` unless the loop stops, pauses or is aborted."""
        async with aclosing(self._batches(ends_only=True)) as batches:
            end = self._typed((await anext(batches)).events[-1])
        if end.reason in ("stop", "paused", "aborted"):
            return end
        raise LoopError(
            f"The loop ended with {end.reason}. {end.error.message if end.error else ''}".rstrip(), end
        )

    def __await__(self) -> Generator[Any, None, LoopEnd]:
        return self.result().__await__()

    async def events(self, *, on_request: Literal["wait", "pause"] = "wait") -> AsyncGenerator[Event]:
        """The events since the loop last started or resumed, and then live ones until its `loop_end`.

        While the loop is paused for an answer the stream stays open, unless `on_request` is "pause".
        """
        if on_request not in ("wait", "pause"):
            raise ValueError('on_request must be "wait" or "pause".')
        has_started, requested = False, set[str | None]()  # each run repeats the open requests
        async with aclosing(self._batches(ends_only=False)) as batches:
            async for _, _, state, events in batches:
                if not has_started:
                    has_started = True
                    yield LoopStart(agent_id=events[0].agent_id, loop_id=self.loop_id)
                last = events[-1]
                for event in (*events, *last.pending) if isinstance(last, LoopEnd) else events:
                    if isinstance(event, ToolActionRequest):
                        if event.call_id in requested:
                            continue
                        requested.add(event.call_id)
                    elif isinstance(event, IssueEvent) and event.issue.reason == "invalid_edit":
                        requested.discard(event.issue.call_id)
                    if not isinstance(event, LoopStart | LoopEnd):
                        yield event
                if state != "open" and (state, on_request) != ("waiting", "wait"):
                    yield self._typed(last)
                    return

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    def _typed(self, end: Event) -> LoopEnd:
        """A schema cannot hold a type's validators, so a value that the worker took may still fail here."""
        assert isinstance(end, LoopEnd)
        if self._output is None or end.reason != "stop":
            return end
        try:
            return replace(end, output=output_value(self._output, end.output))
        except ValueError as error:
            text = f"This loop has ended with an answer that does not fit this output: {error}"
            issue = Issue("provider_error", text, reason="invalid_output")
            return replace(end, reason="error", error=issue, output=None)

    async def _batches(self, *, ends_only: bool) -> AsyncGenerator[Batch]:
        """A run in progress is followed through the store. An earlier one is read from the events that it left."""
        rung, event_loop = asyncio.Event(), asyncio.get_running_loop()
        unwatch = self._tickets.bell(self.session).watch(lambda: event_loop.call_soon_threadsafe(rung.set))
        after: tuple[int, int] | None = None
        followed = _ALL_RUNS if ends_only else 0
        try:
            while True:
                is_quiet = not rung.is_set()
                rung.clear()
                try:
                    ticket = await self._tickets.read(self._key, unexpired=True)
                    if not ticket or (is_quiet and ticket.state == "waiting"):
                        end = await self._end_if_any()  # its events have expired, or it was ended elsewhere
                        if not ticket and (await self._ticket()).state == "open":
                            rung.set()
                        elif not ticket or (end and end.reason in FINAL):
                            end = end or await self._stored_end()
                            yield Batch(0, 0, state_after(end), [end])
                    after = after or (ticket.since if ticket else 0, 0)
                    for batch in await self._tickets.batches(self._key, after, followed) if ticket else ():
                        after = batch.run, batch.position
                        yield batch
                    if ticket and ticket.is_taken and max(followed, after[0]) < ticket.run:
                        async with aclosing(self._live(ticket.run)) as events:
                            async for event in events:
                                followed = ticket.run
                                yield Batch(followed, 0, "open", [event])
                except StoreError as error:  # the loop outlasts an outage, and so does its follower
                    if after is None:
                        raise
                    logger.warning("Still waiting: %s", error)
                    event_loop.call_later(1, rung.set)
                with suppress(TimeoutError):
                    await asyncio.wait_for(rung.wait(), _RECHECK)
        finally:
            unwatch()

    async def _live(self, run: int) -> AsyncGenerator[Event]:
        """The events of a run in progress. There are none if it ended before it noticed this follower."""
        async with aclosing(self._store.follow()) as events:
            start = await anext(events, None)
            if start and start.loop_id == self.loop_id and (await self._ticket()).run == run:
                async for event in events:
                    if not isinstance(event, LoopEnd):
                        yield event

    async def _direct(self, edit: Callable[[Ticket], bool]) -> bool:
        """Store the ticket as `edit` has changed it, if that returns True, and have a worker look at it."""
        while edit(ticket := await self._ticket()):
            ticket.open()
            if await self._tickets.write(self._key, ticket):
                # Also for an open ticket, so that repeating a call makes up for a signal that failed.
                await self._signal(self._key)
                return True
        return False

    async def _ticket(self) -> Ticket:
        return await self._tickets.read(self._key) or Ticket(state_after(await self._stored_end()))

    async def _end_if_any(self) -> LoopEnd | None:
        return (await self._store.snapshot()).end_of(self.loop_id)

    async def _stored_end(self) -> LoopEnd:
        if end := await self._end_if_any():
            return end
        raise LookupError(
            f"The conversation {self.session!r} has no loop {self.loop_id!r} that has ended, has paused, "
            "or runs on Temporal."
        )
