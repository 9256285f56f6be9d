from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import cached_property

from ._billing import Purse, Unpriced
from ._errors import ProviderError, is_refusal
from ._provider import Provider, WritingProvider
from ._recovery import EMPTY_REPLY, is_empty
from ._registry import provider
from ._reply import Reply
from ._request import ResponseFormat


def fallback(first: Provider | str, *others: Provider | str) -> Provider:
    """Ask each provider in turn, after its own retries, until one answers. A change is a `retry` event."""
    return _Fallback([provider(each) if isinstance(each, str) else each for each in (first, *others)])


class _Fallback(WritingProvider):
    def __init__(self, providers: Sequence[Provider]) -> None:
        self._providers = providers
        self.name, self.model = providers[0].name, providers[0].model
        if any(each.rates for each in providers):  # then the others' tokens must count too
            self.rates = Unpriced(purse=(purse := Purse()))
            for each in reversed(providers):
                purse.note(each.rates)

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        return min(filter(None, (each.context_window for each in self._providers)), default=None)

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return all(each.supports_format(response_format) for each in self._providers)

    async def answer(self, reply: Reply) -> AsyncGenerator[None, None]:
        request, rates = reply.request, reply.rates
        refusal: ProviderError | None = None
        for left, each in zip(reversed(range(len(self._providers))), self._providers, strict=True):
            reply.request, reply.rates = request, rates
            try:
                async with aclosing(each.write(reply)) as reads:
                    async for _ in reads:
                        yield
                if not (left and is_empty(reply)):
                    return
                failure = ProviderError(EMPTY_REPLY)
            except ProviderError as error:
                failure = error
            if failure.context_overflow or (not refusal and is_refusal(failure.issue)):
                refusal = failure
            if not left:
                raise refusal or failure  # of all failures, a loop can mend a refusal
            reply.retry(failure.issue, 0)
            yield

    def __repr__(self) -> str:
        return f"fallback({', '.join(map(repr, self._providers))})"
