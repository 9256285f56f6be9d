"""What a provider without rates costs. That is a credit a token, unless credits are money.

They are money once a provider with such rates is seen beside it: in its fallback, behind its wrapper, or
on the same budget. It then costs its list price if that is known, and otherwise what its neighbour costs.
"""

from contextlib import suppress
from contextvars import ContextVar

from msgspec.structs import replace

from ._messages import Usage
from ._prices import dollar_rates
from ._request import Rates


class Purse:
    """What is known of the credits of one budget."""

    money: Rates | None = None

    def note(self, rates: Rates | None) -> None:
        if isinstance(rates, Unpriced):
            self.money = rates.purse.money or self.money
        elif rates and rates is not self.money and is_money(rates):
            self.money = rates


paying: ContextVar[Purse | None] = ContextVar("paying", default=None)


class Unpriced(Rates, frozen=True, kw_only=True):
    purse: Purse
    model: str = ""

    def price(self, usage: Usage) -> float:
        rates = self.purse.money
        if rates and type(rates) is not Rates:  # list prices
            with suppress(ValueError, ModuleNotFoundError):
                rates = dollar_rates(self.model)
        return (rates or Rates()).price(usage)


def is_money(rates: Rates) -> bool:
    """No model costs a cent a token, and nobody counts tokens in so small a unit."""
    return 0 < rates.price(Usage(1, 1)) < 0.01


def rates_for(model: str, own: Rates | None, outer: Rates | None) -> Rates | None:
    """`outer` are those of what it answers for: a wrapper, a fallback or a loop."""
    if own and (purse := paying.get()):
        purse.note(own)
    knows_less = isinstance(own, Unpriced) and not own.purse.money
    rates = (outer or own) if knows_less else (own or outer)
    return replace(rates, model=model) if isinstance(rates, Unpriced) else rates
