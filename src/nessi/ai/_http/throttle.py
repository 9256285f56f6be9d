"""One 429 holds back every request to that model, so that a batch slows down and finishes.

After the server's wait, requests leave one by one, at a pace that rises with each and is halved by the next 429.
While the service still serves others, a 429 uses up no retry. When it serves nobody, those who wait count each
429 as their own, so they all fail about as soon as a single request would. Until the first 429, nothing waits.
"""

import asyncio
import errno
import os
import random
import threading
from collections.abc import Hashable, Mapping
from functools import lru_cache
from math import inf
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from .._errors import ProviderError

LONGEST_WAIT = 60
"""A server that asks for more seconds than this is not waited for."""
_PATIENCE = 75  # seconds without an answer to anyone; most limits are counted by the minute
_PATIENCE_WITH_OPEN_REPLIES = 600
_EXCUSES = 20  # so that a request which alone is refused every time still ends
_SLOWEST_PACE, _FIRST_PACE, _FAST_PACE = 5.0, 20.0, 150.0  # requests a second
_TIMER_SLACK = 0.02  # timers are late and coarse, so a fast pace needs to catch up


def account_of(name: str, model: str, base_url: str, options: Mapping[str, Any]) -> Hashable:
    """Providers that are equal in this share a limit. It holds no key, since it outlives them."""
    key, headers = options.get("api_key"), options.get("headers") or {}
    keys = [value for header, value in headers.items() if header.lower().endswith(("authorization", "key"))]
    return name, model, base_url, hash((key if isinstance(key, Hashable) else id(key), *keys))


class Queues:
    """A first-come, first-served queue for each event loop, so that one that is blocked holds up no other."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

    def here(self) -> asyncio.Lock:
        return self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    def __bool__(self) -> bool:
        return bool(self._queues)


class _Gate:
    """What the requests of one account share, across threads."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may end an abandoned request at any point
        self.queues = Queues()
        self.running: dict[Throttle, float] = {}
        self.served_at = self.stalled_at = self.refused_at = self.opens_at = self.next_at = -inf
        self.pace: float | None = None
        self.refused_pace = inf
        self.holds = 0
        self.holds_in_a_row = 0

    def hold(self, sent_at: float, retry_after: float | None, is_excused: bool) -> None:
        with self.lock:
            now = self.refused_at = monotonic()
            if sent_at < self.opens_at:  # it was under way when the last hold began, and tells nothing new
                return
            if not self.holds_in_a_row:
                self.stalled_at, self.refused_pace = now, self.pace or inf
                self.pace = _FIRST_PACE if self.pace is None else max(self.pace / 2, _SLOWEST_PACE)
            wait = backoff(self.holds_in_a_row) if retry_after is None else retry_after
            if is_excused and self.holds_in_a_row >= 3:  # the server's word has failed three times
                wait = max(wait, backoff(self.holds_in_a_row - 3))
            self.opens_at = self.next_at = now + wait
            self.holds += 1
            self.holds_in_a_row += 1

    def take_slot(self) -> float:
        """When the next request may leave."""
        with self.lock:
            slot = max(self.next_at, monotonic() - _TIMER_SLACK)
            if self.pace:
                self.next_at = slot + 1 / self.pace
                # A slow pace always grows quickly, or 429s that come by chance would bring it to a crawl.
                is_near_limit = max(0.6 * self.refused_pace, _FAST_PACE) < self.pace < self.refused_pace
                self.pace += 0.125 if is_near_limit else 1
            return slot


@lru_cache(maxsize=4096)
def _gate_of(account: Hashable) -> _Gate:
    return _Gate()


class Throttle:
    """One request's place among the others of its account. With `retries=0` it never waits."""

    def __init__(self, account: Hashable, retries: int) -> None:
        self._gate = gate = _gate_of(account)
        self._retries = retries
        self._began_at = self._sent_at = monotonic()
        self._holds_before = gate.holds
        self._excused = 0
        self._has_company = False

    async def wait(self) -> None:
        """Wait until this request may leave. Raises `ProviderError` if the service has stopped serving."""
        gate = self._gate
        if gate.pace is None or not self._retries:
            return
        if not gate.queues and monotonic() > max(gate.refused_at, gate.opens_at) + _PATIENCE:
            with gate.lock:
                gate.pace, gate.holds_in_a_row = None, 0
            return
        self._has_company |= bool(gate.queues or gate.running)
        async with gate.queues.here():
            holds = None
            while holds != gate.holds:
                holds = gate.holds
                if min(holds - self._holds_before, gate.holds_in_a_row) > self._retries and not self._hopes():
                    raise ProviderError(
                        "rate limited: the service refused every request while this one waited for its turn",
                        status=429,
                        retryable=True,
                        reason="rate_limit",
                        retry_after=max(gate.opens_at - monotonic(), 0),
                    )
                slot = gate.take_slot()
                while (seconds := slot - monotonic()) > 0:  # some event loops wake a little early
                    await asyncio.sleep(seconds)

    def __enter__(self) -> None:
        with self._gate.lock:
            self._gate.running[self] = self._sent_at = monotonic()

    def __exit__(self, kind: object, *exception: object) -> None:
        gate = self._gate
        with gate.lock:
            del gate.running[self]
            if kind is None:
                gate.served_at, gate.holds_in_a_row = monotonic(), 0

    def excuses(self, failure: ProviderError) -> bool:
        """Note a failed attempt. True if it only came at a busy time, and may be repeated at no charge."""
        if not _is_crowding(failure) or (failure.retry_after or 0) > LONGEST_WAIT:
            return False
        gate = self._gate
        self._has_company |= bool(gate.queues or gate.running)
        is_excused = self._retries > 0 and self._excused < _EXCUSES and self._hopes()
        self._excused += is_excused
        gate.hold(self._sent_at, failure.retry_after, is_excused)
        return is_excused

    def _hopes(self) -> bool:
        """Whether it is one of several requests, of which the service has lately answered or taken some."""
        gate, now = self._gate, monotonic()
        if now < gate.served_at + _PATIENCE and (self._has_company or gate.served_at > self._began_at):
            return True
        if not gate.holds_in_a_row or now > gate.stalled_at + _PATIENCE_WITH_OPEN_REPLIES:
            return False
        with gate.lock:
            return next(iter(gate.running.values()), inf) < gate.stalled_at  # the oldest is the first


def backoff(failures: int) -> float:
    """Seconds to wait where the server names none."""
    return 0.5 * 2.0 ** min(failures, 4) * random.uniform(0.75, 1)


def _is_crowding(failure: ProviderError) -> bool:
    """Running out of sockets has the same cure as a rate limit."""
    if failure.reason == "connection":
        return os.strerror(errno.EMFILE) in failure.message
    return failure.reason == "rate_limit" and failure.retryable
