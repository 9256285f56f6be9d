"""One run's events, for any number of readers, none of whom can slow the run or make it hold more.

A reader has only a position. The newest events are kept as they came. A reader who is further behind, or new,
gets the digest. A write to a socket costs many times more than a delta, so deltas that follow each other closely
are handed to the readers together.
"""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from nessi import BlockDelta, Event, OutputDelta, to_json

from ._digest import Digest, innermost

_KEPT_BYTES = 1024 * 1024
_KEPT_EVENTS = 32  # however large they are
_DELTA_BYTES = 128  # what a kept delta takes, apart from its text
_BATCH_BYTES = 64 * 1024
_BATCH_SECONDS = 0.05
_HEARTBEAT_SECONDS = 15


class Frames:
    """The newest of `length` events, as SSE frames. They take `size` bytes."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(6)
        self.length = self.size = 0
        self._kept: list[bytes | BlockDelta] = []
        """A delta is much smaller than its frame, so it is encoded only when it is read."""
        self._sizes: list[int] = []
        self._template = f"id: {self.name}-%d\ndata: %s\n\n"

    def add(self, event: Event) -> int:
        """Returns the bytes that it takes."""
        self.length += 1
        if type(event) is BlockDelta:
            self._kept.append(event)
            size = _DELTA_BYTES + len(event.delta) * (1 if event.delta.isascii() else 4)
        else:
            self._kept.append(frame := (self._template % (self.length, to_json(event))).encode())
            size = len(frame)
        self._sizes.append(size)
        self.size += size
        return size

    def position_of(self, event_id: str) -> int | None:
        name, _, number = event_id.partition("-")
        is_mine = name == self.name and number.isdecimal() and len(number) < 16
        return int(number) if is_mine and self.holds(int(number)) else None

    def holds(self, position: int) -> bool:
        """Whether every event after the first `position` is still here."""
        return 0 <= self.length - position <= len(self._kept)

    def after(self, position: int) -> bytes:
        frames = []
        for kept in self._kept[len(self._kept) - self.length + position :]:
            position += 1
            frames.append(
                kept if type(kept) is bytes else (self._template % (position, to_json(kept))).encode()
            )
        return b"".join(frames)

    def trim(self) -> int:
        """Drop the oldest events beyond the limit, and return how many they were."""
        count, most = 0, len(self._kept) - _KEPT_EVENTS
        while self.size > _KEPT_BYTES and count < most:
            self.size -= self._sizes[count]
            count += 1
        del self._kept[:count], self._sizes[:count]
        return count


class Feed:
    def __init__(self, pacer: Pacer) -> None:
        self.frames = Frames()
        self.closed = False
        self._events: list[Event] = []
        self._digest = Digest()
        self._pacer = pacer
        self._held_bytes = 0
        self._hold_until = 0.0
        self._waiters: list[asyncio.Future[None]] = []
        self._event_loop = asyncio.get_running_loop()  # asking for it is a system call
        self._heartbeat = self._event_loop.call_later(_HEARTBEAT_SECONDS, self._beat)

    @property
    def length(self) -> int:
        return self.frames.length

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._held_bytes += self.frames.add(event)
        if self.frames.size > _KEPT_BYTES + _BATCH_BYTES:
            self._update_digest()
            del self._events[: self.frames.trim()]
        if not self._waiters:
            return
        is_delta = type(event) is BlockDelta or type(innermost(event)) in (BlockDelta, OutputDelta)
        if is_delta and self._held_bytes <= _BATCH_BYTES and monotonic() < self._hold_until:
            self._pacer.hold(self)
        else:
            self.wake()

    def close(self) -> None:
        self.closed = True
        self._heartbeat.cancel()
        self.wake()

    def events_after(self, position: int) -> list[Event]:
        return self._events[len(self._events) - self.length + position :]

    def digest(self, after: int = 0) -> list[Event]:
        self._update_digest()
        return self._digest.events(after)

    async def news(self, position: int) -> bool:
        """Wait for events after `position`, or for the end. False if it is time for a heartbeat instead."""
        if position == self.frames.length and not self.closed:
            self._waiters.append(waiter := self._event_loop.create_future())
            try:
                await waiter
            except asyncio.CancelledError:
                self._waiters = [each for each in self._waiters if each is not waiter]
                raise
        return position < self.frames.length or self.closed

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the events have made it true, or until the end."""
        while not (self.closed or condition()):
            await self.news(self.length)

    def wake(self) -> None:
        self._pacer.release(self)
        self._held_bytes, self._hold_until = 0, monotonic() + _BATCH_SECONDS
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _update_digest(self) -> None:
        """Only when it is needed, which for most runs is never."""
        self._digest.extend(self.events_after(self._digest.length))

    def _beat(self) -> None:
        self.wake()
        self._heartbeat = self._event_loop.call_later(_HEARTBEAT_SECONDS, self._beat)


class Pacer:
    """Sees to it that no feed holds a delta back for longer than `_BATCH_SECONDS`.

    A later delta usually comes first and takes the held ones along, so one timer serves all feeds.
    """

    def __init__(self) -> None:
        self._deadlines = OrderedDict[Feed, float]()
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, feed: Feed) -> None:
        self._deadlines.setdefault(feed, monotonic() + _BATCH_SECONDS)
        if not self._timer:
            self._wake_due()

    def release(self, feed: Feed) -> None:
        if self._deadlines.pop(feed, None) and not self._deadlines and self._timer:
            self._timer.cancel()
            self._timer = None

    def _wake_due(self) -> None:
        self._timer = None
        while self._deadlines:
            feed, deadline = next(iter(self._deadlines.items()))
            if (left := deadline - monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._wake_due)
                return
            feed.wake()
