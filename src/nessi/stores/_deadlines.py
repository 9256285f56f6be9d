"""Time limits for futures. They share one timer on each event loop, which costs less than one for each."""

import asyncio
import contextvars
import threading
import weakref
from typing import Any

_SLACK_SECONDS = 0.1  # so that a crowd which waits out an outage is not looked through once for each of them
_of_thread = threading.local()


class Deadlines(dict[asyncio.Future[Any], float]):
    """Each of these futures gets a `TimeoutError` at its time, unless it is taken out before."""

    def __init__(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self.event_loop = event_loop
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0

    def add(self, future: asyncio.Future[Any], seconds: float) -> None:
        self[future] = deadline = self.event_loop.time() + seconds
        if not self._timer or deadline < self._due:
            self._look_at(deadline)

    def _look_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        # Without a context, which would keep a whole conversation in memory.
        self._timer, self._due = self.event_loop.call_at(due, self._look, context=contextvars.Context()), due

    def _look(self) -> None:
        self._timer = None
        for future in [each for each, deadline in self.items() if deadline <= self._due]:
            del self[future]
            if not future.done():
                future.set_exception(TimeoutError())
        if self:
            self._look_at(min(self.values()) + _SLACK_SECONDS)


def deadlines_of(event_loop: asyncio.AbstractEventLoop) -> Deadlines:
    known: Deadlines | None = _of_thread.deadlines() if hasattr(_of_thread, "deadlines") else None
    if known is None or known.event_loop is not event_loop:
        known = Deadlines(event_loop)
        _of_thread.deadlines = weakref.ref(known)  # its timer keeps it, until the event loop closes
    return known
