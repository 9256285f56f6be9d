"""Starting, following and directing loops from any machine. Each call writes to Postgres, then tells Temporal."""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from msgspec.structs import replace
from temporalio.client import Client

from .. import (
    Answer,
    Event,
    Input,
    Issue,
    IssueEvent,
    LoopEnd,
    LoopError,
    LoopStart,
    Steer,
    StoreError,
    Structured,
    ToolActionRequest,
    checked_answer,
    checked_input,
    output_format,
    output_value,
    to_json,
)
from ..ai import ResponseFormat
from ..stores import Postgres
from ._tickets import FINAL, Batch, Key, Ticket, Tickets, logger, state_after
from ._workflow import SIGNAL, ConversationWorkflow, Job

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

_ID_BYTES = 900  # Temporal takes 1,000, and a Postgres index about 2,700 for a session and a loop together
_RECHECK = 60
_ALL_RUNS = 2**62


class RemoteAgent:
    """The agent that workers run under `name`. Make one for each event loop, and share it between tasks."""

    def __init__(self, name: str, *, client: Client, db: Postgres) -> None:
        check_setup(name, db)
        self.name = name
        self._client = client
        self._tickets = Tickets(db)
        self._heartbeat_timeout: float | None = None

    async def start(
        self,
        input: Input | None = None,
        *,
        session: str,
        loop_id: str | None = None,
        if_pending: Literal["close", "raise"] = "close",
        output: Any = None,
        output_name: str = "",
    ) -> "RemoteLoop":
        """Have `input` answered after the conversation's earlier inputs, or without input resume a loop.

        `output` is a type, as in `agent.run`. Its schema travels to the worker, and the value is made here.
        """
        name = output_name or (output.name if isinstance(output, ResponseFormat) else "output")
        wanted = None if output is None else output_format(output, name)
        _check_id("session", session)
        if if_pending not in ("close", "raise"):
            raise ValueError('if_pending must be "close" or "raise".')
        text = None if input is None else to_json(checked_input(input))
        input_hash = text and hashlib.sha256(text.encode()).hexdigest()
        await self._registration()
        if loop_id is None:
            loop_id = (None if text else await self._current(session)) or uuid.uuid4().hex
        key = Key(session, _check_id("loop_id", loop_id))
        loop = RemoteLoop(self, key, output)
        while True:
            ticket = await self._tickets.read(key) or Ticket("error")
            keep_input = ticket.state == "open" or (
                not text and ticket.state == "error" and not await loop._end_if_any()
            )  # of a loop that failed before it began, the ticket has the only copy
            # After an error the input itself may have been what was refused, so the worker decides.
            if text and ticket.state != "error" and ticket.input_hash not in (None, input_hash):
                raise ValueError(f"The loop {loop_id!r} was started with other input. Use a new loop_id.")
            if not keep_input:
                ticket.input_hash, ticket.if_pending = input_hash, if_pending
            ticket.pause, ticket.output = False, wanted or ticket.output
            ticket.open()
            if await self._tickets.write(key, ticket, input=text, keep_input=keep_input):
                break
        await self._signal(key)
        return loop

    async def structured(
        self,
        input: Input | None = None,
        *,
        session: str,
        output: "TypeForm[T] | ResponseFormat",
        output_name: str = "",
        loop_id: str | None = None,
    ) -> Structured[T]:
        """A valid value of the type `output`, or a `StructuredOutputError`."""
        if cast(object, output) is None:
            raise TypeError("structured() needs output=.")
        loop = await self.start(
            input, session=session, loop_id=loop_id, output=output, output_name=output_name
        )
        try:
            end = await loop
        except LoopError as error:
            end = error.result
        return Structured.from_end(end, "native" if (await loop._ticket()).is_native else "fallback")

    async def attach(self, session: str, loop_id: str | None = None, *, output: Any = None) -> "RemoteLoop":
        """A handle on a loop, by default the running or else the latest one. It starts nothing."""
        _check_id("session", session)
        await self._registration()
        loop_id = await self._current(session) if loop_id is None else _check_id("loop_id", loop_id)
        if loop_id is None:
            raise LookupError(f"The conversation {session!r} has no loop.")
        loop = RemoteLoop(self, Key(session, loop_id), output)
        await loop._ticket()
        return loop

    async def _current(self, session: str) -> str | None:
        if keys := await self._tickets.keys(session, "open"):
            return keys[0].loop_id
        return (await self._tickets.db.session(session).state()).loop_id

    async def _registration(self) -> float:
        """A loop for a mistyped name would wait for a worker for ever, and hold up its conversation."""
        if self._heartbeat_timeout is None:
            agents = await self._tickets.agents()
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

    def __init__(self, agent: RemoteAgent, key: Key, output: Any) -> None:
        self.session, self.loop_id = self._key = key
        self._agent = agent
        self._output = output
        self._tickets = agent._tickets
        self._store = agent._tickets.db.session(key.session)
        self._store.keeps_events = True

    async def push(self, answer: Answer) -> bool:
        """Answer a `tool_action_request`, which resumes a paused loop.

        False if the loop has ended, or the conversation has no such open call.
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
        if (
            call and call.state == "answered"
        ):  # a push that raised has stored it, and may not have told Temporal
            return call.answer in (None, answer) and await self._direct(add)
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

    async def events(self, *, on_request: Literal["wait", "pause"] = "wait") -> AsyncGenerator[Event, None]:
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

    async def _batches(self, *, ends_only: bool) -> AsyncGenerator[Batch, None]:
        """A run that is going on is followed through the store, and any other is read from what it left."""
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

    async def _live(self, run: int) -> AsyncGenerator[Event, None]:
        """Nothing, if that run was over before it heard of us."""
        async with aclosing(self._store.follow()) as events:
            start = await anext(events, None)
            if start and start.loop_id == self.loop_id and (await self._ticket()).run == run:
                async for event in events:
                    if not isinstance(event, LoopEnd):
                        yield event

    async def _direct(self, edit: Callable[[Ticket], bool]) -> bool:
        """Change the ticket if `edit` agrees, and see that a worker looks at it."""
        while edit(ticket := await self._ticket()):
            ticket.open()
            if await self._tickets.write(self._key, ticket):
                # Also for an open ticket, so that repeating a call makes up for a signal that failed.
                await self._agent._signal(self._key)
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
