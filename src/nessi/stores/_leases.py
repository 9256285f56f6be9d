"""The Postgres claims of this process. A thread renews them, so a busy event loop does not lose them.

A claim with a `max_stall` is left to lapse once its event loop has been blocked for that long.
"""

import asyncio
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .. import SessionBusy
from .._base.ids import new_id

logger = logging.getLogger("nessi")


class _Lease:
    def __init__(self, token: str, max_stall: float | None) -> None:
        self.token, self._max_stall = token, max_stall
        self._event_loop = asyncio.get_running_loop()
        self._asked_at: float | None = None

    def is_wanted(self) -> bool:
        """Asks the event loop for a sign of life, which a later call looks for."""
        if self._max_stall is None:
            return True
        if (asked_at := self._asked_at) is not None:
            return time.monotonic() - asked_at < self._max_stall
        self._asked_at = time.monotonic()
        with suppress(RuntimeError):  # it has closed
            self._event_loop.call_soon_threadsafe(setattr, self, "_asked_at", None)
        return True


class Leases:
    def __init__(self, interval: float, renew: Callable[[list[str], list[str]], object]) -> None:
        """`renew` takes the names and the tokens of all claims, and blocks."""
        self._interval, self._renew = interval, renew
        self._start_afresh()
        _all.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[str, _Lease] = {}
        self._wake: threading.Event | None = None
        self._numbers = itertools.count()
        self.owner = new_id()
        """Every token starts with this, and a later token sorts after an earlier one."""

    @contextmanager
    def holding(self, name: str, max_stall: float | None) -> Iterator[str]:
        """Gives a new token, and renews the claim that the database has under it."""
        with self._lock:
            if name in self._held:
                raise SessionBusy
            if not self._wake:
                wake = threading.Event()
                threading.Thread(target=self._keep, args=[wake], name="nessi-leases", daemon=True).start()
                self._wake = wake
            token = f"{self.owner}-{next(self._numbers):012x}"
            self._held[name] = _Lease(token, max_stall)
        try:
            yield token
        finally:
            with self._lock:
                self._held.pop(name, None)

    def rest(self) -> None:
        """End the thread now, unless it has work."""
        if wake := self._wake:
            wake.set()

    def _keep(self, wake: threading.Event) -> None:
        due = time.monotonic()
        while True:
            wake.wait(due + self._interval - time.monotonic())
            wake.clear()
            due = time.monotonic()
            with self._lock:
                if not (held := self._held.copy()):
                    self._wake = None
                    return
            tokens = {name: lease.token for name, lease in held.items() if lease.is_wanted()}
            if stalled := len(held) - len(tokens):
                logger.warning("An event loop is blocked, so %d of its claims are left to lapse.", stalled)
            try:
                self._renew(list(tokens), list(tokens.values()))
            except Exception as error:  # the next append tells the loop, if it matters by then
                logger.info("Could not renew the claims: %s", error)


_all: weakref.WeakSet[Leases] = weakref.WeakSet()


def _forget_in_child() -> None:
    for leases in _all:
        leases._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
