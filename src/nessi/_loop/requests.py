"""A loop's model requests: each is streamed to the reader, timed, and paid for however it ends."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.ids import new_id
from .._context import Credits
from .._errors import logger
from .._observe import RequestStep, observed
from .._output.partial import PartialOutput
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
from ..ai._for_loops import Memo, Purse, Search, Send
from .control import Control, Ended
from .held import block_events, unquoted, without_reply
from .hooks import passed_through, vetted_reply
from .reporter import Reporter
from .speaker import Speaker

_purses: weakref.WeakValueDictionary[int, Purse] = weakref.WeakValueDictionary()


class Exchange(Struct):
    """What a request has brought, however far it came."""

    message: AssistantMessage | None = None
    usage: Usage | None = None
    failure: Issue | None = None
    completion: Completion | None = None
    """None if it failed or was stopped."""
    ended: Ended | None = None
    """To be raised once the rest is stored."""
    issues: Sequence[Issue] = ()
    """Those that were sent as events."""
    unoffered: Sequence[str] = ()
    """The ids of calls to tools that middleware had taken out of the request."""
    seconds: float = 0
    """Without the time spent waiting for the reader."""


class Requests:
    def __init__(
        self, reporter: Reporter, control: Control, call_ids: set[str], credits: Credits | None, memo: Memo
    ) -> None:
        self._reporter = reporter
        self._control = control
        self._call_ids = call_ids
        self._credits = credits
        self._purse = None if credits is None else _purse_of(credits)
        self._memo = memo
        self._unpaid: list[float] = []
        self._seconds_waited = 0.0
        self._output: PartialOutput | None = None
        self._vetted_already: tuple[Request, Request]

    def note_rates(self, provider: Provider) -> None:
        """They tell what the credits are, before this provider has made a request."""
        if self._purse:
            self._purse.note(provider.rates)

    def search(self, speaker: Speaker) -> Search:
        """Recovery works on the stored messages, and each of its tries passes the middleware."""
        agent = speaker.agent
        send = partial(self._send_vetted, speaker) if speaker.hooks.request else agent.provider.send
        return Search(send, may_shorten=bool(agent.compactor))

    async def for_turn(self, speaker: Speaker, request: Request, search: Search) -> Exchange:
        """Where middleware looks at replies, the blocks are held back until it has."""
        scope, goal, exchange = self._reporter.scope, speaker.goal, Exchange()
        is_held, is_read = bool(speaker.hooks.reply), self._reporter.channel.has_reader
        self._output = output = (
            PartialOutput(goal.type, scope, with_tools=speaker.has_tools) if goal and is_read else None
        )
        outlet = Outlet(
            partial(self._show_without_reply, speaker) if is_held else self._show,
            scope=scope,
            call_ids=self._call_ids,
            memo=self._memo,
            purse=self._purse,
        )
        vetted = await self._vetted(speaker, request) if speaker.hooks.request else request
        self._vetted_already = request, vetted
        with observed(step := RequestStep(speaker.agent.provider, vetted)):
            await self._make(step, search.send, request, outlet, exchange)
            events = outlet.take()
            if exchange.message and step.request.tools is not request.tools:
                hidden = {tool.name for tool in request.tools} - {tool.name for tool in step.request.tools}
                exchange.unoffered = [call.id for call in exchange.message.tool_calls if call.name in hidden]
            if is_held:
                await self._vet_reply(speaker, exchange)
                kept = block_events(exchange.message, scope) if exchange.message and is_read else ()
                events = [*kept, *without_reply(events, speaker.tools)]
            step.message = exchange.message
        self._reporter.channel.put(output.among(events) if output else events, may_gather=True)
        return exchange

    async def unseen(
        self, speaker: Speaker, provider: Provider, request: Request, exchange: Exchange
    ) -> None:
        """Fills in `exchange`, so that a caller who is cancelled still learns the usage."""
        request = await self._vetted(speaker, request)
        with observed(step := RequestStep(provider, request)):
            await self._make(step, provider.send, request, Outlet(purse=self._purse), exchange)
            step.message = None if speaker.hooks.reply else exchange.message  # they have yet to see it

    def _show(self, events: list[StreamEvent]) -> Awaitable[None] | None:
        channel, output = self._reporter.channel, self._output
        caught_up = channel.put(output.among(events) if output else events) and channel.caught_up()
        return self._wait_for_reader(caught_up) if caught_up else None

    def _show_without_reply(self, speaker: Speaker, events: list[StreamEvent]) -> Awaitable[None] | None:
        return self._show(without_reply(events, speaker.tools))

    async def _send_vetted(self, speaker: Speaker, request: Request, outlet: Outlet) -> Completion:
        first, vetted = self._vetted_already
        if request is not first:
            vetted = await self._vetted(speaker, request)
        return await speaker.agent.provider.send(vetted, outlet)

    async def _vetted(self, speaker: Speaker, request: Request) -> Request:
        if not speaker.hooks.request:
            return request
        lent = request.replace(messages=speaker.loans.lend(request.messages))
        vetted: Request = await self._reporter.consult(
            "middleware", passed_through, speaker.hooks.request, speaker.context(), lent
        )
        return vetted.replace(messages=speaker.loans.take_back(vetted.messages))

    async def _vet_reply(self, speaker: Speaker, exchange: Exchange) -> None:
        message, exchange.message = exchange.message, None
        exchange.issues = [unquoted(issue, speaker.tools) for issue in exchange.issues]
        if completion := exchange.completion:
            issues = [unquoted(issue, speaker.tools) for issue in completion.issues]
            exchange.completion = replace(completion, refusal=None, issues=issues)
        if message:
            try:
                exchange.message = await self._reporter.consult_hooks(
                    vetted_reply, speaker.hooks, speaker.context(), message, self._call_ids
                )
            except Ended as ended:
                exchange.ended, exchange.completion = ended, None

    async def _make(
        self, step: RequestStep, send: Send, request: Request, outlet: Outlet, exchange: Exchange
    ) -> None:
        started, self._seconds_waited = time.perf_counter(), 0
        try:
            with self._control.interruptible(), outlet:
                exchange.completion = await send(request, outlet)
        except ProviderError as error:
            exchange.failure = error.issue
        except Ended as ended:
            exchange.ended = ended
        except Exception as error:
            logger.exception("The provider %r failed.", step.provider)
            self._reporter.cause = error
            text = f"The provider failed: {type(error).__name__}"
            exchange.failure = Issue("provider_error", text, reason="exception")
        finally:
            if exchange.failure:  # which may have stopped an encoder halfway
                self._memo.clear()
            exchange.seconds = time.perf_counter() - started - self._seconds_waited
            exchange.message = outlet.close(exchange.completion, exchange.failure)
            step.usage = exchange.usage = outlet.usage
            step.failure, step.origin, exchange.issues = exchange.failure, outlet.origin, outlet.issues
            if outlet.usage and self._credits is not None:
                self._unpaid.append(outlet.usage.credits_used or 0)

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
