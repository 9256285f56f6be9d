"""Starting, following and directing loops from any machine. Each call writes to Postgres, then tells Temporal."""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import aclosing, suppress
from typing import Any, Literal

from temporalio.client import Client

from .. import (
    Answer,
    Event,
    Input,
    LoopEnd,
    LoopError,
    Steer,
    StoreError,
    checked_answer,
    checked_input,
    to_json,
)
from ..stores import Postgres
from ._splice import Splice
from ._transit import FINAL, Batch, Key, Ticket, Transit, state_after
from ._workflow import SIGNAL, ConversationWorkflow, Job

_ID_BYTES = 900  # Temporal takes 1,000, and a Postgres index about 2,700 for a session and a loop together
_RECHECK = 60


class RemoteAgent:
    """The agent that workers run under `name`. Make one for each event loop, and share it between tasks."""

    def __init__(self, name: str, *, client: Client, db: Postgres) -> None:
        check_setup(name, db)
        self.name = name
        self._client = client
        self._transit = Transit(db)
        self._heartbeat_timeout: float | None = None

    async def start(
        self,
        input: Input | None = None,
        *,
        session: str,
        loop_id: str | None = None,
        if_pending: Literal["close", "raise"] = "close",
    ) -> "RemoteLoop":
        """Have `input` answered after the conversation's earlier inputs, or without input resume a loop."""
        _check_id("session", session)
        if if_pending not in ("close", "raise"):
            raise ValueError('if_pending must be "close" or "raise".')
        text = None if input is None else to_json(checked_input(input))
        input_hash = text and hashlib.sha256(text.encode()).hexdigest()
        await self._registration()
        if loop_id is None:
            loop_id = (None if text else await self._current(session)) or uuid.uuid4().hex
        key = Key(session, _check_id("loop_id", loop_id))
        loop = RemoteLoop(self, key)
        while True:
            ticket = await self._transit.read(key) or Ticket("error")
            keep_input = ticket.state == "open" or (
                not text and ticket.state == "error" and not await loop._end_if_any()
            )  # of a loop that failed before it began, the ticket has the only copy
            # After an error the input itself may have been what was refused, so the worker decides.
            if text and ticket.state != "error" and ticket.input_hash not in (None, input_hash):
                raise ValueError(f"The loop {loop_id!r} was started with other input. Use a new loop_id.")
            if not keep_input:
                ticket.input_hash, ticket.if_pending = input_hash, if_pending
            ticket.pause = False
            ticket.open()
            if await self._transit.write(key, ticket, input=text, keep_input=keep_input):
                break
        await self._signal(key)
        return loop

    async def attach(self, session: str, loop_id: str | None = None) -> "RemoteLoop":
        """A handle on a loop, by default the running or else the latest one. It starts nothing."""
        _check_id("session", session)
        await self._registration()
        loop_id = await self._current(session) if loop_id is None else _check_id("loop_id", loop_id)
        if loop_id is None:
            raise LookupError(f"The conversation {session!r} has no loop.")
        loop = RemoteLoop(self, Key(session, loop_id))
        await loop._ticket()
        return loop

    async def _current(self, session: str) -> str | None:
        if keys := await self._transit.keys(session, "open"):
            return keys[0].loop_id
        return (await self._transit.db.session(session).state()).loop_id

    async def _registration(self) -> float:
        """A loop for a mistyped name would wait for a worker for ever, and hold up its conversation."""
        if self._heartbeat_timeout is None:
            agents = await self._transit.agents()
            if self.name not in agents:
                raise LookupError(
                    f"No worker has ever run the agent {self.name!r} on this database. "
                    f"Known agents: {', '.join(sorted(agents)) or 'none'}. Start one with `nessi worker`."
                )
            self._heartbeat_timeout = agents[self.name]
        return self._heartbeat_timeout

    async def _signal(self, key: Key) -> None:
        await self._client.start_workflow(
            ConversationWorkflow.run,
            [],
            id=f"nessi:{key.session}",
            task_queue=self.name,
            start_signal=SIGNAL,
            start_signal_args=[Job(self.name, *key, await self._registration())],
        )


class RemoteLoop:
    """A handle with the names of `Loop`, as coroutines. The loop runs on whether or not anyone holds one."""

    def __init__(self, agent: RemoteAgent, key: Key) -> None:
        self.session, self.loop_id = self._key = key
        self._agent = agent
        self._transit = agent._transit
        self._store = agent._transit.db.session(key.session)

    async def push(self, answer: Answer) -> bool:
        """Answer a `tool_action_request`, which resumes a paused loop.

        False if the loop has ended, or the conversation has no such open call.
        """
        answer = checked_answer(answer)
        # Each run is given all of the ticket's answers, so one that came early would meet a later call.
        stored = await self._store.snapshot()
        if answer.call_id not in [each.call_id for each in stored.calls] + [
            each.call_id for each in stored.pending
        ]:
            return False

        def add(ticket: Ticket) -> bool:
            if ticket.state not in ("open", "waiting", "paused"):
                return False
            if answer not in ticket.answers:
                ticket.answers.append(answer)
            return True

        return await self._direct(add)

    async def steer(self, text: str, id: str | None = None) -> None:
        """Add a user message before the next model request. Raises `RuntimeError` once the loop has ended."""
        message = Steer(text, uuid.uuid4().hex if id is None else id)
        if not text.strip():
            raise ValueError("A steering message cannot be empty.")
        while (ticket := await self._ticket()).state in ("open", "waiting"):
            if any(each.id == message.id for each in ticket.steering):
                return
            ticket.steering.append(message)
            if await self._transit.write(self._key, ticket):
                return
        if message.id not in (await self._store.snapshot()).steering_ids:
            raise RuntimeError("This loop has ended. Send the message as the input of a new one.")

    async def pause(self) -> None:
        """Start nothing new, let running calls finish, and end as `paused`."""

        def ask(ticket: Ticket) -> bool:
            ticket.pause = True
            return ticket.state in ("open", "waiting")

        await self._direct(ask)

    async def abort(self) -> None:
        """End a queued, running or paused loop for good. `result()` tells when that is done."""

        def ask(ticket: Ticket) -> bool:
            ticket.abort = True
            return ticket.state not in FINAL

        await self._direct(ask)

    async def result(self) -> LoopEnd:
        """Wait for the next end or pause. Raises `LoopError` unless the loop stops, pauses or is aborted."""
        async with aclosing(self._batches(ends_only=True)) as batches:
            end = (await anext(batches)).events[-1]
        assert isinstance(end, LoopEnd)
        if end.reason in ("stop", "paused", "aborted"):
            return end
        raise LoopError(
            f"The loop ended with {end.reason}. {end.error.message if end.error else ''}".rstrip(), end
        )

    def __await__(self) -> Generator[Any, None, LoopEnd]:
        return self.result().__await__()

    async def events(self, *, on_request: Literal["wait", "pause"] = "wait") -> AsyncGenerator[Event, None]:
        """The events since the loop last started or resumed, and then live ones until its `loop_end`.

        While the loop is paused for an answer the stream stays open, unless `on_request` is "pause".
        """
        if on_request not in ("wait", "pause"):
            raise ValueError('on_request must be "wait" or "pause".')
        splice = Splice()
        async with aclosing(self._batches(ends_only=False)) as batches:
            async for batch in batches:
                goes_on = batch.state == "open" or (batch.state == "waiting" and on_request == "wait")
                for event in splice.feed(batch):
                    if not (goes_on and isinstance(event, LoopEnd)):
                        yield event
                if not goes_on:
                    return

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    async def _batches(self, *, ends_only: bool) -> AsyncGenerator[Batch, None]:
        after, batches = await self._find_place((0, 0))
        while True:
            for batch in batches:
                after = batch.run, batch.position
                yield batch
            try:
                async with asyncio.timeout(_RECHECK):
                    batches = await self._transit.batches(self._key, after, ends_only)
            except TimeoutError:
                batches = []
                with suppress(StoreError):  # the loop outlasts an outage, and so does its follower
                    after, batches = await self._find_place(after)

    async def _find_place(self, after: tuple[int, int]) -> tuple[tuple[int, int], list[Batch]]:
        """Where to read on, and the end as the store has it if the events are gone."""
        while not (ticket := await self._transit.read(self._key, unexpired=True)):
            end, ticket = await self._end_if_any(), await self._ticket()
            if ticket.state != "open":
                end = end or await self._stored_end()
                return after, [Batch(ticket.run + 1, 0, state_after(end), [end])]
        return max(after, (ticket.since, 0)), []

    async def _direct(self, edit: Callable[[Ticket], bool]) -> bool:
        """Change the ticket if `edit` agrees, and see that a worker looks at it."""
        while edit(ticket := await self._ticket()):
            ticket.open()
            if await self._transit.write(self._key, ticket):
                # Also for an open ticket, so that repeating a call makes up for a signal that failed.
                await self._agent._signal(self._key)
                return True
        return False

    async def _ticket(self) -> Ticket:
        return await self._transit.read(self._key) or Ticket(state_after(await self._stored_end()))

    async def _end_if_any(self) -> LoopEnd | None:
        return (await self._store.snapshot()).end_of(self.loop_id)

    async def _stored_end(self) -> LoopEnd:
        if end := await self._end_if_any():
            return end
        raise LookupError(
            f"The conversation {self.session!r} has no loop {self.loop_id!r} that has ended, has paused, "
            "or runs on Temporal."
        )


def check_setup(name: str, db: Postgres) -> None:
    _check_id("name", name)
    if not isinstance(db, Postgres):
        raise TypeError(
            f"db= takes a nessi.stores.Postgres, which all machines share, not a {type(db).__name__}."
        )


def _check_id(what: str, value: str) -> str:
    if not (isinstance(value, str) and value.isprintable() and 0 < len(value.encode()) <= _ID_BYTES):
        raise ValueError(f"{what} must be printable text of 1 to {_ID_BYTES} bytes, not {value!r:.60}.")
    return value
