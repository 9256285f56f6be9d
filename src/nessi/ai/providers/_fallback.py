from collections.abc import Sequence
from functools import cached_property

from .._errors import ProviderError, is_refusal
from .._history.recovery import EMPTY_REPLY, is_empty
from .._outlet import Outlet
from .._prices import Purse, is_money
from .._provider import Provider, WritingProvider
from .._request import Completion, Request, ResponseFormat
from ._registry import provider


def fallback(first: Provider | str, *others: Provider | str) -> Provider:
    """A provider that asks these in turn until one answers. Each is a provider or its "name:model".

    Each makes its own retries first. A change to the next one is reported as a `Retry` event.
    """
    return _Fallback([provider(each) if isinstance(each, str) else each for each in (first, *others)])


class _Fallback(WritingProvider):
    def __init__(self, providers: Sequence[Provider]) -> None:
        self._providers = providers
        self.name, self.model = providers[0].name, providers[0].model
        self.rates = next((each.rates for each in providers if each.rates and is_money(each.rates)), None)

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        return min(filter(None, (each.context_window for each in self._providers)), default=None)

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return all(each.supports_format(response_format) for each in self._providers)

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        if any(each.rates for each in self._providers):  # then the others' tokens must count too
            outlet.purse = outlet.purse or Purse()
            outlet.note_rates(self.rates)
        refusal: ProviderError | None = None
        for left, each in zip(reversed(range(len(self._providers))), self._providers, strict=True):
            try:
                completion = await each.send(request, outlet)
                if not (left and is_empty(completion)):
                    return completion
                failure = ProviderError(EMPTY_REPLY)
            except ProviderError as error:
                failure = error
            if failure.context_overflow or (not refusal and is_refusal(failure.issue)):
                refusal = failure
            if left:
                await outlet.retry(failure.issue)
        raise refusal or failure  # of all failures, a loop can mend a refusal

    def __repr__(self) -> str:
        return f"fallback({', '.join(map(repr, self._providers))})"
