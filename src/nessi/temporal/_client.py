"""Queueing and finding loops from any machine. Each call writes to Postgres first, and then signals Temporal."""

import hashlib
import uuid
from typing import TYPE_CHECKING, Any, Literal, cast

from temporalio.client import Client

from .. import (
    Input,
    LoopError,
    Structured,
    checked_input,
    output_format,
    to_json,
)
from ..ai import ResponseFormat
from ..stores import Postgres
from ._handle import RemoteLoop
from ._tickets import Key, Ticket, Tickets
from ._workflow import SIGNAL, ConversationWorkflow, Job

if TYPE_CHECKING:
    from typing_extensions import TypeForm


_ID_BYTES = 900  # Temporal takes 1,000, and a Postgres index about 2,700 for a session and a loop together


class RemoteAgent:
    """Starts loops of an agent that workers run. Make one for each event loop, and share it between tasks.

    Args:
        name: The `name` of the agent's `Worker`s.
        client: A connected Temporal client.
        db: The database that the workers use.
    """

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
    ) -> RemoteLoop:
        """Queue a loop behind the conversation's earlier ones, and give its handle at once.

        Args:
            input: The user's message. Without it, a loop is resumed.
            session: The conversation's id.
            loop_id: Names the loop. With it, a call that raised can safely be repeated.
            if_pending: What new input does to open calls, as in `agent.run`.
            output: The type of the answer. Its schema goes to the worker, and the value is made here.
            output_name: What the model is told the answer is called.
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
        loop = RemoteLoop(self._tickets, self._signal, key, output)
        while True:
            ticket = await self._tickets.read(key) or Ticket("error")
            keep_input = ticket.state == "open" or (
                not text and ticket.state == "error" and not await loop._end_if_any()
            )  # if a loop failed before it began, the ticket has the only copy of its input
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

    async def structured[T](
        self,
        input: Input | None = None,
        *,
        session: str,
        output: "TypeForm[T] | ResponseFormat",
        output_name: str = "",
        loop_id: str | None = None,
    ) -> Structured[T]:
        """Run a loop and give its answer as a value of the type `output`, or raise `StructuredOutputError`."""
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

    async def attach(self, session: str, loop_id: str | None = None, *, output: Any = None) -> RemoteLoop:
        """A handle on a loop, by default the running or else the latest one. It starts nothing."""
        _check_id("session", session)
        await self._registration()
        loop_id = await self._current(session) if loop_id is None else _check_id("loop_id", loop_id)
        if loop_id is None:
            raise LookupError(f"The conversation {session!r} has no loop.")
        loop = RemoteLoop(self._tickets, self._signal, Key(session, loop_id), output)
        await loop._ticket()
        return loop

    async def _current(self, session: str) -> str | None:
        if keys := await self._tickets.keys(session, "open"):
            return keys[0].loop_id
        return (await self._tickets.db.session(session).state()).loop_id

    async def _registration(self) -> float:
        """The workers' heartbeat timeout. It raises for an unknown name, whose loop would wait for ever."""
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
