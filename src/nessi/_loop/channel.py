"""Events on their way from a run to its reader, who may be in another thread, and to its followers.

Only the reader can make the run wait. Each follower has a channel of its own, which starts with the turn so far.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from .._base.sync import resolve_all
from .._events import Event, TurnStart
from .catching_up import KEPT_BYTES, KEPT_EVENTS, TurnSoFar, condense, replaceable_bytes

_BUFFERED_EVENTS = 1024


class Channel:
    _unread_bytes = 0
    _is_read_in_thread = False

    def __init__(self) -> None:
        self.has_reader = False
        """Whether anybody may see the events. If not, they are dropped at once, and some are never made."""
        self.followers: tuple[Channel, ...] = ()
        self._is_iterated = self._is_hurried = False
        self._recent: TurnSoFar | None = None
        self._condense_at = KEPT_EVENTS
        self.closed = False
        self._events: list[Event] = []
        self._lock = threading.Lock()
        self._wake_reader: Callable[[], object] | None = None
        self._caught_up: list[asyncio.Future[None]] = []

    def open_for_reader(self, *, in_thread: bool = False) -> None:
        self.has_reader = self._is_iterated = True
        self._is_read_in_thread = in_thread

    def allow_followers(self, *, whole: bool) -> None:
        self.has_reader, self._recent = True, TurnSoFar(whole=whole)

    def put(self, events: Sequence[Event], *, last: bool = False, may_gather: bool = False) -> bool:
        """Never blocks. True says that the buffer is full: wait for `caught_up`.

        With `may_gather`, a reader in another thread is woken only when the run next awaits, as one in a task is.
        Woken for each event, it would take turns with the run for the GIL.
        """
        with self._lock:
            if self.closed:
                return False
            if self._is_iterated:
                self._events += events
            if (recent := self._recent) is not None:
                if events and type(events[0]) is TurnStart:
                    recent.begin_turn()
                recent += events
                if len(recent) >= recent.tidy_at:
                    recent.tidy()
                for follower in self.followers:
                    follower._pass(events, last)
            self.closed = last
            if may_gather and self._is_read_in_thread:
                if self._wake_reader and len(self._events) == len(events):
                    asyncio.get_running_loop().call_soon(self.put, ())
                return False
            wake, self._wake_reader = self._wake_reader, None
        if wake:
            wake()
        return len(self._events) > _BUFFERED_EVENTS

    @contextmanager
    def followed(self) -> Iterator[Channel]:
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
        resolve_all(caught_up)

    async def next_batch(self) -> list[Event] | None:
        while True:
            woken = asyncio.get_running_loop().create_future()
            if (events := self.take(partial(resolve_all, [woken]))) != []:
                return events
            await woken

    def _pass(self, events: Sequence[Event], last: bool) -> None:
        """For a follower's channel. Only one that is behind pays for measuring the events."""
        self._unread_bytes = self._unread_bytes + replaceable_bytes(events) if self._events else 0
        self.put(events, last=last)
        if len(self._events) > self._condense_at or self._unread_bytes > KEPT_BYTES:
            with self._lock:
                self._condense_at, self._unread_bytes = condense(self._events), 0

    @property
    def backlog(self) -> int:
        return len(self._events)

    @property
    def is_read(self) -> bool:
        """The reader has dealt with every event."""
        return (
            (self._wake_reader is not None and not self._events) or self._is_hurried or not self._is_iterated
        )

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
            if events := self._events:
                self._events = []
                return events
            if self.closed:
                return None
            self._wake_reader = wake
            if not self._caught_up:
                return []
            caught_up, self._caught_up = self._caught_up, []
        resolve_all(caught_up)
        return []
