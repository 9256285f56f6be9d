"""A loop's model requests: each is streamed to the reader, timed, and paid for however it ends."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from msgspec import Struct

from .._base.callbacks import settled
from .._base.ids import new_id
from .._context import Credits
from .._errors import logger
from .._observe import RequestStep, observed
from ..ai import (
    AssistantMessage,
    Completion,
    Issue,
    Outlet,
    Provider,
    ProviderError,
    Request,
    StreamEvent,
    Usage,
)
from ..ai._for_loops import Memo, Purse, Send
from .control import Control, Ended
from .reporter import Reporter

_purses: weakref.WeakValueDictionary[int, Purse] = weakref.WeakValueDictionary()


class Exchange(Struct):
    """What a request has brought, however far it came."""

    message: AssistantMessage | None = None
    usage: Usage | None = None
    failure: Issue | None = None
    completion: Completion | None = None
    """None if it failed or was stopped."""
    issues: Sequence[Issue] = ()
    """Those that were sent as events."""
    seconds: float = 0
    """Without the time spent waiting for the reader."""


class Requests:
    def __init__(
        self, reporter: Reporter, control: Control, call_ids: set[str], credits: Credits | None
    ) -> None:
        self._reporter = reporter
        self._control = control
        self._call_ids = call_ids
        self._credits = credits
        self._purse = None if credits is None else _purse_of(credits)
        self._memo: Memo = {}
        self._unpaid: list[float] = []
        self._seconds_waited = 0.0

    def note_rates(self, provider: Provider) -> None:
        """They tell what the credits are, before this provider has made a request."""
        if self._purse:
            self._purse.note(provider.rates)

    async def for_turn(self, provider: Provider, request: Request, send: Send) -> Exchange:
        scope = self._reporter.scope
        outlet = Outlet(
            self._deliver, scope=scope, call_ids=self._call_ids, memo=self._memo, purse=self._purse
        )
        exchange = await self._make(provider, request, send, outlet, Exchange())
        self._reporter.channel.put(outlet.take())
        return exchange

    async def unseen(self, provider: Provider, request: Request, exchange: Exchange) -> None:
        """Fills in `exchange`, so that a caller who is cancelled still learns the usage."""
        await self._make(provider, request, provider.send, Outlet(purse=self._purse), exchange)

    async def _make(
        self, provider: Provider, request: Request, send: Send, outlet: Outlet, exchange: Exchange
    ) -> Exchange:
        started, self._seconds_waited = time.perf_counter(), 0
        with observed(step := RequestStep(provider, request)):
            try:
                with self._control.interruptible(), outlet:
                    exchange.completion = await send(request, outlet)
            except ProviderError as error:
                exchange.failure = error.issue
            except Ended:
                pass
            except Exception as error:
                logger.exception("The provider %r failed.", provider)
                self._reporter.cause = error
                text = f"The provider failed: {type(error).__name__}"
                exchange.failure = Issue("provider_error", text, reason="exception")
            finally:
                exchange.seconds = time.perf_counter() - started - self._seconds_waited
                step.message = exchange.message = outlet.close(exchange.completion, exchange.failure)
                step.usage = exchange.usage = outlet.usage
                step.failure, step.origin, exchange.issues = exchange.failure, outlet.origin, outlet.issues
                if outlet.usage and self._credits is not None:
                    self._unpaid.append(outlet.usage.credits_used or 0)
        return exchange

    def _deliver(self, events: list[StreamEvent]) -> Awaitable[None] | None:
        channel = self._reporter.channel
        caught_up = channel.put(events) and channel.caught_up()
        return self._wait_for_reader(caught_up) if caught_up else None

    async def _wait_for_reader(self, caught_up: asyncio.Future[None]) -> None:
        since = time.perf_counter()
        try:
            await caught_up
        finally:
            self._seconds_waited += time.perf_counter() - since

    async def require_credits(self) -> None:
        if self._credits is not None:
            await self.pay()
            if await self._reporter.consult("credits", self._credits.remaining) <= 0:
                raise Ended("no_credits")

    async def pay(self) -> None:
        """Comes after the write of what was paid for, and no stop interrupts it."""
        while self._unpaid and self._credits is not None:
            with self._reporter.calling("credits"):
                await settled(self._credits.deduct(self._unpaid.pop(0), new_id()))


def _purse_of(credits: Credits) -> Purse:
    """The same for all loops on these credits. It lives as long as they do, or else as long as those loops."""
    if not (purse := _purses.get(id(credits))):
        purse = _purses[id(credits)] = Purse()
        with suppress(TypeError):
            weakref.finalize(credits, id, purse)
    return purse
