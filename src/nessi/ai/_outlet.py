"""Where a provider sends what it gets. One outlet serves one request, across its retries and fallbacks.

Each attempt writes to a `Reply` of its own. The outlet passes their events on and adds up their usage, so that
whoever made the request has both even if it fails or is cancelled.
"""

import sys
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ._events import Issue, Retry, Scope, StreamEvent, UsageEvent
from ._messages import AssistantMessage, Usage
from ._prices import Purse
from ._reply.assembly import Events, Reply
from ._request import Completion, Rates, Request

if TYPE_CHECKING:
    from ._provider import Provider

type Deliver = Callable[[list[StreamEvent]], Awaitable[object] | None]
"""Takes a batch of events. What it returns is awaited before the next read."""
Memo = dict[object, Any]
"""Where providers keep their work on a conversation's old messages."""

# Weak, since cancelled timers and idle connections keep a copy of the context long after the request.
_FLUSHES_TO_JOIN = 24

_current: ContextVar[Callable[[], Outlet | None]] = ContextVar("outlet", default=lambda: None)


def origin_of(provider: Provider) -> str:
    """Its "name:model", as one string for all the loops that hold it."""
    return sys.intern(f"{provider.name}:{provider.model}")


class Outlet:
    """Where a provider sends the events and the usage of one request, across its retries and fallbacks.

    `call_ids` holds the ids that the conversation has used. New calls get other ones, which are added to it.
    """

    def __init__(
        self,
        deliver: Deliver | None = None,
        *,
        scope: Scope | None = None,
        call_ids: set[str] | None = None,
        memo: Memo | None = None,
        purse: Purse | None = None,
    ) -> None:
        self.usage: Usage | None = None
        """Of the attempts that have ended."""
        self.origin: str | None = None
        """The "name:model" of the latest attempt."""
        self.purse = purse
        """Prices the providers that have no rates."""
        self._outer = _current.get()()  # a provider that wraps another's `stream` has a second outlet inside
        self.memo: Memo | None = self._outer.memo if memo is None and self._outer else memo
        self._deliver = deliver
        self._events = Events(scope or Scope(), set() if call_ids is None else call_ids)
        self._reply: Reply | None = None
        self._rates: Rates | None = None
        self._is_counted = True
        self._attempts = self._flushes = 0

    # What providers call

    def begin(self, provider: "Provider", request: Request) -> Reply:
        """Start an attempt. After a failed one, call `retry` first."""
        self.origin, self._rates = origin_of(provider), provider.rates
        self.note_rates(provider.rates)
        self._reply, self._is_counted = Reply(request, provider.model, self.origin, self._events), False
        return self._reply

    async def flush(self) -> None:
        """Pass on the events so far, and wait for a reader that has fallen behind."""
        events = self.take()
        self._flushes += 1
        if not self._flushes % _FLUSHES_TO_JOIN and self._reply:
            self._reply.join_deltas()
        if self._deliver and events and (waiting := self._deliver(events)):
            await waiting

    def finish(self) -> Completion:
        """End the attempt as the vendor ended it."""
        reply = self._reply
        assert reply
        message = reply.close()
        message = replace(message, usage=self._count(message.usage))
        return Completion(
            message, self.usage or Usage(), message.stop_reason or "stop", reply.rejected_calls, reply.refusal
        )

    async def retry(self, issue: Issue, delay: float = 0) -> None:
        """Give up the attempt, and tell the reader to discard its blocks."""
        if reply := self._reply:
            self._count(reply.close("error").usage)
            self._events.call_ids.difference_update(reply.call_ids)
        self._reply = None
        self._attempts += 1
        self._events.append(Retry(self._attempts, delay, issue, **self._events.scope))
        await self.flush()

    def report(self, issue: Issue) -> None:
        """Tell the reader of trouble that does not end the request."""
        self._events.report(issue)

    def note_rates(self, rates: Rates | None) -> None:
        """Make a provider's rates known, so that providers without any can be priced in the same unit."""
        if rates and self.purse:
            self.purse.note(rates)
        if rates and self._outer:
            self._outer.note_rates(rates)

    def add_usage(self, usage: Usage | None) -> None:
        """Count the usage of a request that was made on the side."""
        if usage:
            self.usage = self.usage + usage if self.usage else usage

    @property
    def has_output(self) -> bool:
        """Whether the current attempt has started a block."""
        return self._reply is not None and self._reply.has_output

    # What the maker of the request calls

    def __enter__(self) -> None:
        self._token = _current.set(weakref.ref(self))

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    @property
    def issues(self) -> list[Issue]:
        """All that were reported so far."""
        return self._events.issues

    def take(self) -> list[StreamEvent]:
        """Remove and return the events that were not passed on yet."""
        events = self._events.copy()
        self._events.clear()
        return events

    def close(self, completion: Completion | None, failure: Issue | None = None) -> AssistantMessage | None:
        """The message as far as it came. With neither argument, the request was interrupted."""
        reason = completion.finish_reason if completion else "error" if failure else "interrupted"
        message = completion.message if completion else None
        if self._reply and not completion:
            cut = self._reply.close(reason)
            cut = replace(cut, usage=self._count(cut.usage))
            message = cut if cut.content else None
        if self.usage:
            self._events.append(UsageEvent(self.usage, reason, **self._events.scope))
        if failure:
            self._events.report(failure)
        return message

    def _count(self, usage: Usage | None) -> Usage | None:
        if usage and usage.credits_used is None:
            rates = self._rates or (self.purse and self.purse.rates_for(self.origin or ""))
            usage = (
                replace(usage, credits_used=self._reply.price(usage, rates))
                if rates and self._reply
                else usage
            )
        if not self._is_counted:
            self._is_counted = True
            self.add_usage(usage)
        return usage


Send = Callable[[Request, Outlet], Awaitable[Completion]]
