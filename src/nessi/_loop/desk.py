"""A running loop's side of control through the store: it takes the orders in the conversation's inbox.

The inbox is read only when it has rung, or when a loop goes on, so a loop that nobody controls sends nothing more.
A letter is removed only after the log holds what it brought. A crash in between repeats it, and the log knows its id.
"""

import asyncio
import time
import weakref
from collections.abc import Callable, Collection
from contextvars import ContextVar

from .._base.sync import call_on
from .._errors import logger
from .._events import Answer, LoopEnd, Steer
from .._log.journal import Journal
from .._log.mailbox import INBOX, Order, orders_in
from .._log.store import Store
from .channel import Channel
from .control import Control
from .publishing import Publisher

_NO_LETTERS = frozenset[int]()

serving = ContextVar["weakref.ref[Desk] | None"]("nessi_desk", default=None)
"""Set for a loop's own tools and callbacks, which cannot wait for its end.

Weak, since cancelled timers and idle connections keep a copy of the context long after the loop has ended.
"""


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
        claimed_at: float,
    ) -> None:
        channel.allow_followers(whole=store.keeps_events)
        self.loop_id = loop_id
        self.takes_input = takes_input
        """False for a compaction, which leaves answers and steering to the conversation's loop."""
        self._wanted, self._claimed_at = wanted, claimed_at
        self.reading: asyncio.Task[None] | None = None
        self.control, self.channel = control, channel
        self._store, self._journal = store, journal
        self._inbox = store.mailbox(INBOX)
        self._event_loop = asyncio.get_running_loop()
        self._orders: dict[int, Order] = {}
        """Those that were read, and are still in the inbox."""
        self._spent = self._removed = _NO_LETTERS
        """The letters that are still to be removed, and all that a read must ignore because they are done with."""
        self._publisher: Publisher | None = None
        self._has_rung = self._has_read = False
        self._crashed_id: str | None = None
        """The loop before this one, if it never ended. Until this one stores its input, senders take it for that."""
        self._unwatch: Callable[[], object] | None = None

    @property
    def is_only_entered(self) -> bool:
        """Whether the loop's `async with` was entered, and nobody has iterated or awaited it yet."""
        return self._wanted is not None and not self._wanted.done()

    def open(self) -> None:
        serving.set(weakref.ref(self))
        self._unwatch = self._inbox.watch(self.ring)
        latest = self._journal.conversation.latest
        self._crashed_id = latest.id if latest and latest.reason is None else None
        if self._has_rung or (latest and not latest.final):
            self._wake()

    def ring(self) -> None:
        call_on(self._event_loop, self._wake)

    async def settle(self) -> None:
        """Wait until the inbox has been read, if it has rung."""
        while self.reading:
            await asyncio.wait([self.reading])

    def stop(self, kind: str) -> None:
        self.channel.hurry()  # whoever waits for this may be the reader
        if kind == "abort":
            self.control.stop("aborted")
        else:
            self.control.pause()

    def token_of(self, sent: Answer | Steer) -> str | None:
        """The token of the letter that brought it. None for what was given to the loop's handle."""
        return next((each.token for each in self._orders.values() if _brought(each, sent)), None)

    async def done_with(self, *sent: Answer | Steer) -> None:
        """Remove the letters that brought these."""
        if self._orders:
            await self._remove(
                [n for n, order in self._orders.items() if any(_brought(order, each) for each in sent)]
            )

    def answers(self) -> list[Answer]:
        return [each.answer for each in self._orders.values() if each.answer] if self._orders else []

    def steering(self, *, own: bool) -> list[Steer]:
        """What waits for this loop, or for earlier ones."""
        if not self._orders:
            return []
        return [
            each.steer
            for each in self._orders.values()
            if each.steer and (each.loop_id == self.loop_id) == own
        ]

    async def look_again(self) -> None:
        """Read the inbox again, since a sender may have taken a letter back."""
        if self._orders:
            self._wake()
        await self.settle()

    async def close(self, end: LoopEnd | None) -> None:
        """Followers elsewhere get the end while the claim is held, so that they never take this for a crash."""
        try:
            await self.settle()
            self._stop_watching()
            if self._publisher:
                await self._publisher.finish(end)
        finally:
            self._stop_watching()
            if self.reading:
                self.reading.cancel()
            if self._publisher:
                self._publisher.cancel()
        if self._orders and self._journal.usable:  # or an abort would be forgotten before it is in the log
            await self._remove([n for n, each in self._orders.items() if not (each.steer or each.answer)])

    def _stop_watching(self) -> None:
        unwatch, self._unwatch = self._unwatch, None
        if unwatch:
            unwatch()

    def _wake(self) -> None:
        self._has_rung = True
        if self._unwatch and not self.reading:
            self.reading = asyncio.Task(self._read(), loop=self._event_loop, name="nessi-inbox")

    async def _read(self) -> None:
        try:
            while self._has_rung:
                self._has_rung = False
                found, known = await orders_in(self._inbox), self._orders
                self._removed = self._removed.intersection(found)
                self._orders = {n: known.get(n, each) for n, each in found.items() if n not in self._removed}
                useless = [n for n, each in self._orders.items() if n not in known and not self._take(each)]
                self._has_read = True
                await self._remove(useless)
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
        is_mistaken = order.loop_id == self._crashed_id and self._came_since_claim(order.sent_at)
        if is_meant := is_own or is_mistaken or order.loop_id is None or not self.takes_input:
            self.stop(order.kind)
        return is_meant

    def _came_since_claim(self, sent_at: float | None) -> bool:
        """A letter that is there from the start may be older. Only then is the sender's clock relied on."""
        return sent_at is not None and (self._has_read or self._claimed_at <= sent_at <= time.time())

    def _serve(self, order: Order) -> bool:
        """A follower's letter stays, so that the next run can tell it if this one dies."""
        name = order.token
        leaving = any(each.token == name and each.kind == "unfollow" for each in self._orders.values())
        self._publisher = self._publisher or Publisher(self._store, self.channel, self._forget_follower)
        if not leaving:
            self._publisher.add(name)
            return True
        self._spent |= self._letters_of(name)
        if order.kind == "unfollow":
            self._publisher.dismiss(name)
        return False

    async def _forget_follower(self, name: str) -> None:
        await self._remove(self._letters_of(name))

    def _letters_of(self, follower: str) -> frozenset[int]:
        return frozenset(n for n, each in self._orders.items() if each.token == follower)

    async def _remove(self, numbers: Collection[int]) -> None:
        self._spent = self._spent.union(numbers)
        if spent := self._spent:
            self._removed |= spent
            self._orders = {n: each for n, each in self._orders.items() if n not in spent}
            try:
                await self._inbox.remove(spent)
                self._spent -= spent
            except Exception as error:
                logger.warning("Could not remove letters from the loop's inbox: %s", error)


def _brought(order: Order, sent: Answer | Steer) -> bool:
    return sent is order.steer or sent is order.answer
