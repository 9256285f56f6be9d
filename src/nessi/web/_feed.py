"""One run's events, for any number of readers, none of whom can slow the run or make it hold more.

A reader has only a position. The newest events are kept as they came, each encoded once. One who is
further behind, or new, gets the digest: all events so far, with each block's deltas joined.
"""

import asyncio
import secrets
from collections import defaultdict

from msgspec.structs import replace

from nessi import (
    BlockDelta,
    CompactionStart,
    Event,
    OutputDelta,
    Retry,
    SubAgentEvent,
    ToolProgress,
    TurnStart,
    to_json,
)

_KEPT_BYTES = 1024 * 1024
_KEPT_EVENTS = 32  # however large they are
_BATCH_BYTES = 64 * 1024
_BATCHED = {BlockDelta, OutputDelta}
_BATCH_SECONDS = 0.05
_HEARTBEAT_SECONDS = 15


class Frames:
    """The newest of `length` events, as SSE frames."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(6)
        self.length = self.size = 0
        self._frames: list[bytes] = []

    def add(self, event: Event) -> int:
        self.length += 1
        frame = f"id: {self.name}-{self.length}\ndata: {to_json(event)}\n\n".encode()
        self._frames.append(frame)
        self.size += len(frame)
        return len(frame)

    def position_of(self, event_id: str) -> int | None:
        name, _, number = event_id.partition("-")
        is_mine = name == self.name and number.isdecimal() and len(number) < 16
        return int(number) if is_mine and self.holds(int(number)) else None

    def holds(self, position: int) -> bool:
        """Whether every event after the first `position` is still here."""
        return 0 <= self.length - position <= len(self._frames)

    def after(self, position: int) -> bytes:
        return b"".join(self._frames[len(self._frames) - self.length + position :])

    def trim(self) -> int:
        count = 0
        while self.size > _KEPT_BYTES and len(self._frames) - count > _KEPT_EVENTS:
            self.size -= len(self._frames[count])
            count += 1
        del self._frames[:count]
        return count


class Feed:
    def __init__(self) -> None:
        self.frames = Frames()
        self.digest = Digest()
        self.closed = False
        self._events: list[Event] = []
        self._unannounced_bytes = 0
        self._waiters: set[asyncio.Future[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._event_loop = asyncio.get_running_loop()  # asking for it is a system call
        self._heartbeat = self._event_loop.call_later(_HEARTBEAT_SECONDS, self._beat)

    @property
    def length(self) -> int:
        return self.frames.length

    def add(self, event: Event) -> None:
        frames, inner = self.frames, event if type(event) is BlockDelta else innermost(event)
        self._unannounced_bytes += frames.add(event)
        self._events.append(event)
        self.digest.add(frames.length, event, inner)
        if frames.size > _KEPT_BYTES + _BATCH_BYTES:
            del self._events[: frames.trim()]
        if not self._waiters:
            return
        if type(inner) not in _BATCHED or self._unannounced_bytes > _BATCH_BYTES:
            self.wake()
        elif not self._timer:  # a write to a socket costs many times more than a delta
            self._timer = self._event_loop.call_later(_BATCH_SECONDS, self.wake)

    def close(self) -> None:
        self.closed = True
        self._heartbeat.cancel()
        self.wake()

    def events_after(self, position: int) -> list[Event]:
        return self._events[len(self._events) - self.length + position :]

    async def news(self, position: int) -> bool:
        """Wait for events after `position`, or the end. False if it was time for a heartbeat."""
        if position == self.frames.length and not self.closed:
            waiter = self._event_loop.create_future()
            self._waiters.add(waiter)
            try:
                await waiter
            finally:
                self._waiters.discard(waiter)
        return position < self.frames.length or self.closed

    def wake(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._unannounced_bytes = None, 0
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def _beat(self) -> None:
        self.wake()
        self._heartbeat = self._event_loop.call_later(_HEARTBEAT_SECONDS, self._beat)


class Digest:
    """As large as what the run has said. It leaves out failed attempts, and keeps only the last progress and output."""

    def __init__(self) -> None:
        self._events: dict[int, Event] = {}
        self._texts: dict[int, bytearray] = {}
        self._attempts = defaultdict[str | None, dict[str | int, int]](dict)
        """For the loop and for each sub-agent: the positions of the events of its present attempt."""

    def add(self, position: int, event: Event, inner: Event) -> None:
        attempt = self._attempts[inner.loop_id]
        if type(inner) is BlockDelta:
            if (place := attempt.get(inner.block_id)) is None:
                place = attempt[inner.block_id] = position
                self._events[place], self._texts[place] = event, bytearray()
            self._texts[place] += inner.delta.encode("utf-8", "replace")
            return
        if isinstance(inner, Retry | TurnStart | CompactionStart):
            for place in attempt.values() if type(inner) is Retry else ():
                del self._events[place]
                self._texts.pop(place, None)
            attempt.clear()
        else:
            key = (
                inner.call_id
                if type(inner) is ToolProgress
                else ""
                if type(inner) is OutputDelta
                else position
            )
            position = attempt.setdefault(key, position)
        self._events[position] = event

    def events(self, after: int = 0) -> list[Event]:
        """Joined deltas, and the output, come from their beginning even if that was before `after`."""
        return [
            _with_delta(event, self._texts[place].decode()) if place in self._texts else event
            for place, event in self._events.items()
            if place > after or type(event) in (BlockDelta, OutputDelta)
        ]


def innermost(event: Event) -> Event:
    while type(event) is SubAgentEvent:
        event = event.event
    return event


def _with_delta(event: Event, text: str) -> Event:
    if type(event) is SubAgentEvent:
        return replace(event, event=_with_delta(event.event, text))
    return replace(event, delta=text)
