"""A provider that keeps to known limits, for all tasks, threads and event loops that share the object.

Requests are spaced evenly, because vendors also enforce a minute's limit over single seconds.
"""

import asyncio
import threading
from contextlib import suppress
from math import inf
from time import monotonic

from .._http.throttle import Queues
from .._outlet import Outlet
from .._provider import Provider, Wrapper
from .._request import Completion, Request, estimate_tokens

_MINUTE = 61.5  # a little more, since requests do not arrive as evenly as they leave
_TIMER_SLACK = 0.015  # timers are late and coarse, so a fast pace needs to catch up
_FIRST_REPLY_TOKENS = 500


def limited(
    provider: Provider | str,
    *,
    requests_per_minute: float | None = None,
    tokens_per_minute: float | None = None,
    concurrency: int | None = None,
) -> Wrapper:
    """Wrap a provider so that requests wait, in their order, until your limits allow them.

    The limits hold for all tasks and threads that share the returned object.

    Args:
        provider: A provider, or its "name:model".
        requests_per_minute: Requests are spaced evenly to keep to it.
        tokens_per_minute: Counts input and output together.
        concurrency: The most requests in flight at once.
    """
    for name, limit, kind in [
        ("requests_per_minute", requests_per_minute, (int, float)),
        ("tokens_per_minute", tokens_per_minute, (int, float)),
        ("concurrency", concurrency, (int,)),
    ]:
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, kind) or not limit > 0):
            number = "number" if float in kind else "whole number"
            raise ValueError(f"{name} must be a {number} above 0, or None for no limit, not {limit!r}.")
    return _Limited(provider, requests_per_minute or inf, tokens_per_minute or inf, concurrency or inf)


class _Limited(Wrapper):
    def __init__(self, provider: Provider | str, requests: float, tokens: float, concurrency: float) -> None:
        super().__init__(provider)
        self._seconds_per_request, self._seconds_per_token = _MINUTE / requests, _MINUTE / tokens
        self._free_places = concurrency
        self._requests_due = self._tokens_due = -inf
        """When what was sent so far has had its share of time."""
        self._usual_excess: float | None = None
        """How many tokens a request takes beyond the estimate of its prompt."""
        self._lock = threading.RLock()
        self._queues = Queues()
        self._sleepers: set[asyncio.Future[None]] = set()

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        prompt = estimate_tokens(request.messages, request) if self._seconds_per_token else 0
        async with self._queues.here():
            reserved = await self._start(prompt, request.max_output_tokens)
        before = outlet.usage.total if outlet.usage else 0
        used = None
        try:
            completion = await self.provider.send(request, outlet)
            used = (outlet.usage or completion.usage).total - before
            return completion
        finally:
            self._finish(prompt, reserved, used)

    async def _start(self, prompt: int, max_output: int | None) -> float:
        """Wait for the limits, take a place, and return the tokens that are reserved."""
        while True:
            with self._lock:
                now = monotonic()
                seconds = max(self._requests_due, self._tokens_due) - now
                if self._free_places and seconds <= 0:
                    excess = self._usual_excess
                    if excess is None:
                        excess = min(max_output or inf, _FIRST_REPLY_TOKENS)
                    tokens = max(prompt + excess, 0)
                    earliest = now - _TIMER_SLACK
                    self._requests_due = max(self._requests_due, earliest) + self._seconds_per_request
                    self._tokens_due = max(self._tokens_due, earliest) + tokens * self._seconds_per_token
                    self._free_places -= 1
                    return tokens
                self._sleepers.add(woken := asyncio.get_running_loop().create_future())
                timeout = seconds if self._free_places else None
            try:
                await asyncio.wait([woken], timeout=timeout)
            finally:
                with self._lock:
                    self._sleepers.discard(woken)

    def _finish(self, prompt: int, reserved: float, used: int | None) -> None:
        """A request that failed keeps its reservation, since the vendor may have counted it."""
        with self._lock:
            self._free_places += 1
            if used is not None:
                self._tokens_due += (used - reserved) * self._seconds_per_token
                excess, usual = used - prompt, self._usual_excess
                self._usual_excess = excess if usual is None else usual + (excess - usual) / 8
            while self._sleepers:
                woken = self._sleepers.pop()
                with suppress(RuntimeError):  # its event loop has been closed
                    woken.get_loop().call_soon_threadsafe(woken.set_result, None)

    def __repr__(self) -> str:
        return f"limited({self.provider!r})"
