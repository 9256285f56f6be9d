"""Sending a running loop's events to followers in other processes, through one mailbox for each of them."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from .._base.ids import new_id
from .._base.json import Data, encode, to_json
from .._errors import logger
from .._events import Event, LoopEnd, SubAgentEvent
from .._log.mailbox import emptied
from .._log.store import Store
from .channel import Channel

_BATCH_SECONDS = 0.03
_UNREAD_SECONDS = 5  # after which a follower counts as gone
_PARTING_SECONDS = 5
_LARGE_BYTES = 2**20


class Batch(Data, frozen=True):
    """The body of a letter to a follower."""

    events: list[Event]
    stored_turns: int = 0
    """How many turns were left out of a large `loop_end`, since reading them costs less than writing them again."""


class Publisher:
    """A follower is known by the name of its mailbox. `on_gone` is told of one that has stopped reading."""

    def __init__(self, store: Store, channel: Channel, on_gone: Callable[[str], Awaitable[None]]) -> None:
        self._store, self._channel, self._on_gone = store, channel, on_gone
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._outboxes: list[Channel] = []

    def add(self, name: str) -> None:
        self._tasks[name] = asyncio.Task(self._publish(name), name="nessi-publisher")

    def dismiss(self, name: str) -> None:
        clearing = self._clear(name, self._tasks.get(name))
        self._tasks[name] = asyncio.Task(clearing, name="nessi-publisher")

    async def finish(self, end: LoopEnd | None) -> None:
        await asyncio.sleep(0)  # so that each task has begun
        for outbox in self._outboxes:
            outbox.put([end] if end else [], last=True)
        await asyncio.wait(self._tasks.values(), timeout=_PARTING_SECONDS)

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _publish(self, name: str) -> None:
        box, run, counter = self._store.mailbox(name), new_id(), itertools.count()
        mark, marked_at = 0, time.monotonic()
        try:
            with self._channel.followed() as channel:
                self._outboxes.append(channel)
                while events := await channel.next_batch():
                    number = await box.post(f"{run}-{next(counter)}", _encoded(events))
                    if time.monotonic() - marked_at > _UNREAD_SECONDS:
                        if (unread := await box.read()) and unread[0].number <= mark:
                            await emptied(box)
                            await self._on_gone(name)
                            # A follower that was only frozen finds this empty batch, and asks again.
                            await box.post(new_id(), encode(Batch([])))
                            return
                        mark, marked_at = number or 0, time.monotonic()
                    if not channel.closed:
                        await asyncio.sleep(_BATCH_SECONDS)
        except Exception as error:
            logger.warning("Could not send events to a follower: %s", error)

    async def _clear(self, name: str, task: asyncio.Task[None] | None) -> None:
        if task:
            task.cancel()
            await asyncio.wait([task])
        with suppress(Exception):
            await emptied(self._store.mailbox(name))


def _encoded(events: list[Event]) -> bytes:
    end, turns = events[-1], 0
    if isinstance(end, LoopEnd) and len(encode(end.aggregate)) > _LARGE_BYTES:
        turns = len(end.aggregate.turns)
        events = [*events[:-1], replace(end, aggregate=replace(end.aggregate, turns=[]))]
    try:
        return to_json(Batch(events, turns)).encode()
    except TypeError:
        return to_json(Batch(list(map(_without_output, events)), turns)).encode()


def _without_output(event: Event) -> Event:
    """For an output of a type that has no JSON."""
    if type(event) is SubAgentEvent:
        return replace(event, event=_without_output(event.event))
    return replace(event, output=None) if isinstance(event, LoopEnd) else event
