"""List prices and context windows, from the data that ships inside genai-prices. No network call is made."""

from contextlib import suppress
from typing import TYPE_CHECKING

from .._base.checks import needs_extra
from ._messages import Usage
from ._request import Rates

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_VENDORS = {
    name: name for name in ("anthropic", "azure", "deepseek", "groq", "mistral", "openai", "openrouter")
}
_VENDORS |= {"gemini": "google", "xai": "x-ai", "bedrock": "aws", "vertex": "google"}


class _ListPrices(Rates, frozen=True, kw_only=True):
    vendor: str
    model: str

    def price(self, usage: Usage) -> float:
        import genai_prices

        tokens = genai_prices.Usage(
            input_tokens=max(usage.input, usage.cache_read + usage.cache_write),
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
            cache_write_1h_tokens=min(usage.cache_write_1h, usage.cache_write),
            output_tokens=usage.output,
        )
        # The library files a tier under the name of each vendor's own parameter.
        tier = usage.service_tier
        context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier else None
        price = genai_prices.calc_price(tokens, self.model, provider_id=self.vendor, price_context=context)
        return float(price.total_price)

    def _of_model(self, model: str) -> Rates:
        return _ListPrices(vendor=self.vendor, model=model) if _find(self.vendor, model) else self


def dollar_rates(spec: str) -> Rates:
    """The list prices of "name:model", as rates at which a credit is a US dollar. Needs the extra `prices`.

    Give their `price()` the usage of one request, because prices can depend on its size.
    Raises `ValueError` if no price is known.
    """
    name, _, model = spec.partition(":")
    with needs_extra("prices"):
        if _find(name, model) is None:
            raise ValueError(
                f"genai-prices knows no price for {spec!r}. Upgrade it, or pass rates=Rates(...)."
            )
    return _ListPrices(vendor=_VENDORS[name], model=model)


def known_context_window(name: str, model: str) -> int | None:
    try:
        known = _find(name, model)
    except ModuleNotFoundError:
        return None
    return known.context_window if known else None


def _find(name: str, model: str) -> ModelInfo | None:
    if name not in _VENDORS:
        return None
    import genai_prices

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=_VENDORS[name]).model
    except LookupError:
        return None


class Purse:
    """Prices the providers that have no rates. A token costs one credit, unless credits are money.

    Credits count as money once a provider with such rates is seen: in the same fallback, behind a wrapper, or on
    the same budget. A provider without rates then costs its list price if that is known, or else as much as that one.
    """

    _money: Rates | None = None

    def note(self, rates: Rates | None) -> None:
        if rates and rates is not self._money and is_money(rates):
            self._money = rates

    def rates_for(self, spec: str) -> Rates:
        if isinstance(self._money, _ListPrices):
            with suppress(ValueError):
                return dollar_rates(spec)
        return self._money or Rates()


def is_money(rates: Rates) -> bool:
    """No model costs a cent a token, and nobody counts tokens in so small a unit."""
    return 0 < rates.price(Usage(1, 1)) < 0.01
