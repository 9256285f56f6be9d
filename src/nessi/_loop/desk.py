"""A running loop's side of control through the store: it takes the orders in the inbox, and serves followers.

The inbox is read only when it has rung, or when a loop goes on, so a loop that nobody controls sends nothing more.
A letter is removed only after the log holds what it brought. A crash in between repeats it, and the log knows its id.
"""

import asyncio
import itertools
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar

from msgspec.structs import replace

from .._base.ids import new_id
from .._base.json import Data, encode, to_json
from .._base.sync import call_on
from .._errors import logger
from .._events import Answer, Event, LoopEnd, Steer, SubAgentEvent
from .._log.journal import Journal
from .._log.mailbox import INBOX, Mailbox, Order, orders_in
from .._log.store import Store
from .channel import Channel
from .control import Control

_BATCH_SECONDS = 0.03
_UNREAD_SECONDS = 5  # after which a follower counts as gone
_PARTING_SECONDS = 5
_LARGE_BYTES = 2**20

serving = ContextVar["weakref.ref[Desk] | None"]("nessi_desk", default=None)
"""Set for a loop's own tools and callbacks, which cannot wait for its end.

Weak, since cancelled timers and idle connections keep a copy of the context long after the loop has ended.
"""


class Batch(Data, frozen=True):
    """The body of a letter to a follower."""

    events: list[Event]
    stored_turns: int = 0
    """How many turns were left out of a large `loop_end`, since reading them costs less than writing them again."""


class Desk:
    def __init__(
        self,
        store: Store,
        control: Control,
        channel: Channel,
        journal: Journal,
        loop_id: str,
        takes_input: bool,
        wanted: asyncio.Future[bool] | None,
    ) -> None:
        channel.allow_followers(whole=store.keeps_events)
        self.loop_id = loop_id
        self.takes_input = takes_input
        """False for a compaction, which leaves answers and steering to the conversation's loop."""
        self._wanted = wanted
        self._outboxes: list[Channel] = []
        self.reading: asyncio.Task[None] | None = None
        self.control, self.channel = control, channel
        self._store, self._journal = store, journal
        self._inbox = store.mailbox(INBOX)
        self._event_loop = asyncio.get_running_loop()
        self._orders: dict[int, Order] = {}
        """Those that were read, and are still in the inbox."""
        self._spent: set[int] = set()
        self._removed: set[int] = set()
        self._publishers: dict[str, asyncio.Task[None]] = {}
        self._has_rung = False
        self._unwatch: Callable[[], object] | None = None

    @property
    def is_only_entered(self) -> bool:
        return self._wanted is not None and not self._wanted.done()

    def open(self) -> None:
        serving.set(weakref.ref(self))
        self._unwatch = self._inbox.watch(self.ring)
        latest = self._journal.conversation.latest
        if self._has_rung or (latest and not latest.final):
            self._wake()

    def ring(self) -> None:
        call_on(self._event_loop, self._wake)

    async def settle(self) -> None:
        """Wait until all that has rung was taken."""
        while self.reading:
            await asyncio.wait([self.reading])

    def stop(self, kind: str) -> None:
        self.channel.hurry()  # whoever waits for this may be the reader
        if kind == "abort":
            self.control.stop("aborted")
        else:
            self.control.pause()

    def token_of(self, sent: Answer | Steer) -> str | None:
        return next((each.token for each in self._orders.values() if _brought(each, sent)), None)

    async def done_with(self, *sent: Answer | Steer) -> None:
        if self._orders:
            await self._remove(
                [n for n, order in self._orders.items() if any(_brought(order, each) for each in sent)]
            )

    def answers(self) -> list[Answer]:
        return [each.answer for each in self._orders.values() if each.answer]

    def steering(self, *, own: bool) -> list[Steer]:
        """What waits for this loop, or for earlier ones."""
        return [
            each.steer
            for each in self._orders.values()
            if each.steer and (each.loop_id == self.loop_id) == own
        ]

    async def look_again(self) -> None:
        """Senders take back what came too late."""
        if self._orders:
            self._wake()
        await self.settle()

    async def close(self, end: LoopEnd | None) -> None:
        """Followers elsewhere get the end while the claim is held, so that they never take this for a crash."""
        try:
            await self.settle()
            self._stop_watching()
            if self._publishers:
                await asyncio.sleep(0)  # so that each has begun
                for outbox in self._outboxes:
                    outbox.put([end] if end else [], last=True)
                await asyncio.wait(self._publishers.values(), timeout=_PARTING_SECONDS)
        finally:
            self._stop_watching()
            for task in filter(None, (self.reading, *self._publishers.values())):
                task.cancel()
        if self._orders and self._journal.usable:  # or an abort would be forgotten before it is in the log
            await self._remove([n for n, each in self._orders.items() if not (each.steer or each.answer)])

    def _stop_watching(self) -> None:
        unwatch, self._unwatch = self._unwatch, None
        if unwatch:
            unwatch()

    def _wake(self) -> None:
        self._has_rung = True
        if self._unwatch and not self.reading:
            self.reading = self._event_loop.create_task(self._read(), name="nessi-inbox")

    async def _read(self) -> None:
        try:
            while self._has_rung:
                self._has_rung = False
                found, known = await orders_in(self._inbox), self._orders
                self._orders = {n: known.get(n, each) for n, each in found.items() if n not in self._removed}
                await self._remove(
                    [n for n, each in self._orders.items() if n not in known and not self._take(each)]
                )
        except Exception as error:
            logger.warning("Could not read the loop's inbox, and will try again: %s", error)
            self._event_loop.call_later(1, self._wake)
        finally:
            self.reading = None

    def _take(self, order: Order) -> bool:
        """False if the letter is of no further use."""
        conversation, is_own = self._journal.conversation, order.loop_id == self.loop_id
        if order.steer:
            if order.steer.id in conversation.steering_ids:
                return False
            if is_own:
                self.control.steer(order.steer)
            return is_own or conversation.loops.get(order.loop_id or "") in conversation.lineage
        if order.answer:
            fits = conversation.request_for(order.answer) is not None
            if fits and is_own:
                self.control.push(order.answer)
            return fits
        if order.kind in ("follow", "unfollow"):
            return self._serve(order)
        if is_meant := is_own or order.loop_id is None or not self.takes_input:
            self.stop(order.kind)
        return is_meant

    def _serve(self, order: Order) -> bool:
        """A follower's letter stays, so that the next run can tell it if this one dies."""
        name = order.token
        leaving = [n for n, each in self._orders.items() if each.token == name and each.kind == "unfollow"]
        if not leaving:
            self._publishers[name] = asyncio.create_task(self._publish(name), name="nessi-publisher")
            return True
        self._spent.update(n for n, each in self._orders.items() if each.token == name)
        if order.kind == "unfollow":
            task = self._publishers.get(name)
            self._publishers[name] = asyncio.create_task(self._dismiss(name, task), name="nessi-publisher")
        return False

    async def _publish(self, name: str) -> None:
        box, run, counter = self._store.mailbox(name), new_id(), itertools.count()
        mark, marked_at = 0, time.monotonic()
        try:
            with self.channel.followed() as channel:
                self._outboxes.append(channel)
                while events := await channel.next_batch():
                    number = await box.post(f"{run}-{next(counter)}", _encoded(events))
                    if time.monotonic() - marked_at > _UNREAD_SECONDS:
                        if (unread := await box.read()) and unread[0].number <= mark:
                            await self._drop(name, box)
                            return
                        mark, marked_at = number or 0, time.monotonic()
                    if not channel.closed:
                        await asyncio.sleep(_BATCH_SECONDS)
        except Exception as error:
            logger.warning("Could not send events to a follower: %s", error)

    async def _drop(self, name: str, box: Mailbox) -> None:
        """A follower that was only frozen finds an empty batch, and asks again."""
        await emptied(box)
        await self._remove([n for n, each in self._orders.items() if each.token == name])
        await box.post(new_id(), encode(Batch([])))

    async def _dismiss(self, name: str, publisher: asyncio.Task[None] | None) -> None:
        if publisher:
            publisher.cancel()
            await asyncio.wait([publisher])
        with suppress(Exception):
            await emptied(self._store.mailbox(name))

    async def _remove(self, numbers: Collection[int]) -> None:
        self._spent.update(numbers)
        if spent := self._spent.copy():
            self._removed |= spent
            self._orders = {n: each for n, each in self._orders.items() if n not in spent}
            try:
                await self._inbox.remove(spent)
                self._spent -= spent
            except Exception as error:
                logger.warning("Could not remove letters from the loop's inbox: %s", error)


async def emptied(box: Mailbox) -> None:
    if letters := await box.read():
        await box.remove([each.number for each in letters])


def _brought(order: Order, sent: Answer | Steer) -> bool:
    return sent is order.steer or sent is order.answer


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
