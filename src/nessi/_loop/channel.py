"""Events on their way from a run to its reader, who may be in another thread."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from functools import partial

from .._base.sync import call_on, resolve
from .._events import Event

_BUFFERED_EVENTS = 1024


class Channel:
    def __init__(self) -> None:
        self.has_reader = False
        """Events for an awaited loop are dropped at once."""
        self.closed = False
        self._events: list[Event] = []
        self._lock = threading.Lock()
        self._wake_reader: Callable[[], object] | None = None
        self._caught_up: list[asyncio.Future[None]] = []

    def put(self, events: Iterable[Event], *, last: bool = False) -> bool:
        """Never blocks. True says that the buffer is full: wait for `caught_up`."""
        with self._lock:
            if self.closed:
                return False
            if self.has_reader:
                self._events += events
            self.closed = last
            wake, self._wake_reader = self._wake_reader, None
        if wake:
            wake()
        return len(self._events) > _BUFFERED_EVENTS

    @property
    def backlog(self) -> int:
        return len(self._events)

    @property
    def is_read(self) -> bool:
        """The reader has dealt with every event."""
        return self._wake_reader is not None or not self.has_reader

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
        for future in caught_up:
            call_on(future.get_loop(), partial(resolve, future))
        return events
