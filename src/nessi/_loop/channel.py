"""Events on their way from a run to its reader, who may be in another thread, and to its followers.

Only the reader can make the run wait. Each follower has a channel of its own, which starts with the turn so far.
"""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import cast

from msgspec.structs import replace

from .._base.sync import call_on, resolve
from .._events import Event, LoopStart, OutputDelta, SubAgentEvent, ToolProgress, TurnStart
from ..ai import BlockDelta

_BUFFERED_EVENTS = 1024
_MAY_BE_LARGE = (ToolProgress, OutputDelta, SubAgentEvent)  # so that few of them are kept
_BATCHES_TO_JOIN = 16
_JOINED_CHARS = 4096
_KEPT_EVENTS = 8192  # for a follower, beyond which they are condensed


class Channel:
    def __init__(self) -> None:
        self.has_reader = False
        """Whether anybody may see the events. If not, they are dropped at once, and some are never made."""
        self.followers: tuple[Channel, ...] = ()
        self._is_iterated = self._is_hurried = self._keeps_all = False
        self._recent: list[Event] | None = None
        self._condense_at = _KEPT_EVENTS
        self._batches = 0
        self.closed = False
        self._events: list[Event] = []
        self._lock = threading.Lock()
        self._wake_reader: Callable[[], object] | None = None
        self._caught_up: list[asyncio.Future[None]] = []

    def open_for_reader(self) -> None:
        self.has_reader = self._is_iterated = True

    def allow_followers(self, *, whole: bool) -> None:
        self.has_reader, self._recent, self._keeps_all = True, [], whole

    def put(self, events: Sequence[Event], *, last: bool = False) -> bool:
        """Never blocks. True says that the buffer is full: wait for `caught_up`."""
        with self._lock:
            if self.closed:
                return False
            if self._is_iterated:
                self._events += events
            if (recent := self._recent) is not None:
                if events and type(events[0]) is TurnStart and not self._keeps_all:
                    self._forget_turn(recent)
                recent += events
                for event in events[:2]:  # a partial output comes after its delta
                    if type(event) in _MAY_BE_LARGE and _series(event):
                        self._condense_at -= 128
                self._batches += 1
                if len(recent) > self._condense_at:
                    self._condense(recent)
                elif len(events) < _BATCHES_TO_JOIN and not (
                    self._batches % _BATCHES_TO_JOIN or self._keeps_all
                ):
                    self._join_last_deltas(recent)
                for follower in self.followers:
                    follower._pass(events, last)
            self.closed = last
            wake, self._wake_reader = self._wake_reader, None
        if wake:
            wake()
        return len(self._events) > _BUFFERED_EVENTS

    @contextmanager
    def followed(self) -> Iterator["Channel"]:
        follower = Channel()
        follower.open_for_reader()
        with self._lock:
            follower._pass(self._recent or (), self.closed)
            self.followers += (follower,)
        try:
            yield follower
        finally:  # without the lock, because a finaliser may get here
            follower.closed = True
            self.followers = tuple(each for each in self.followers if each is not follower)

    def hurry(self) -> None:
        """From now on the run does not wait for its reader."""
        with self._lock:
            self._is_hurried = True
            caught_up, self._caught_up = self._caught_up, []
        _resolve_all(caught_up)

    async def next_batch(self) -> list[Event] | None:
        while True:
            woken = asyncio.get_running_loop().create_future()
            if (events := self.take(partial(_resolve_all, [woken]))) != []:
                return events
            await woken

    def _pass(self, events: Sequence[Event], last: bool) -> None:
        if self.put(events, last=last) and len(self._events) > self._condense_at:
            with self._lock:
                self._condense(self._events)

    def _forget_turn(self, recent: list[Event]) -> None:
        if any(type(event) is TurnStart for event in recent):
            recent[:] = recent[:1] if type(recent[0]) is LoopStart else ()
            self._condense_at = _KEPT_EVENTS

    def _join_last_deltas(self, recent: list[Event]) -> None:
        """A slow stream brings one delta a batch, and as events they take many times the room of their text."""
        first = len(recent)
        while first and type(event := recent[first - 1]) is BlockDelta and len(event.delta) < _JOINED_CHARS:
            first -= 1
        recent[first:] = _condensed(recent[first:])

    def _condense(self, events: list[Event]) -> None:
        events[:] = _condensed(events)
        self._condense_at = max(_KEPT_EVENTS, 2 * len(events))

    @property
    def backlog(self) -> int:
        return len(self._events)

    @property
    def is_read(self) -> bool:
        """The reader has dealt with every event."""
        return self._wake_reader is not None or self._is_hurried or not self._is_iterated

    def caught_up(self) -> asyncio.Future[None] | None:
        """A future for when the channel `is_read`, or None if it is."""
        with self._lock:
            if self.is_read:
                return None
            self._caught_up.append(asyncio.get_running_loop().create_future())
            return self._caught_up[-1]

    def take(self, wake: Callable[[], object]) -> list[Event] | None:
        """The next events; None after the last; or an empty list, and then `wake` is called later."""
        with self._lock:
            events, self._events = self._events, []
            if events or self.closed:
                return events or None
            self._wake_reader = wake
            caught_up, self._caught_up = self._caught_up, []
        if caught_up:
            _resolve_all(caught_up)
        return events


def _resolve_all(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        call_on(future.get_loop(), partial(resolve, future))


def _condensed(events: list[Event]) -> Iterator[Event]:
    """With neighbouring deltas joined, and only the last of each call's progress and of the partial outputs."""
    kinds = [_series(event) for event in events]
    last = {kind: place for place, kind in enumerate(kinds)}
    kept = (event for place, event in enumerate(events) if not kinds[place] or last[kinds[place]] == place)
    for block_id, group in groupby(kept, lambda event: type(event) is BlockDelta and event.block_id):
        if block_id:
            deltas = cast(list[BlockDelta], list(group))
            yield replace(deltas[0], delta="".join(each.delta for each in deltas))
        else:
            yield from group


def _series(event: Event) -> Hashable:
    """Equal for events of which each replaces the one before, also in a sub-agent. None for any other."""
    while type(event) is SubAgentEvent:
        event = event.event
    if type(event) is ToolProgress:
        return event.loop_id, event.call_id
    return (event.loop_id, None) if type(event) is OutputDelta else None
