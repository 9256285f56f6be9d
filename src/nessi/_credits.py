import threading
import weakref
from contextlib import suppress
from typing import Protocol

from ._callbacks import MaybeAwaitable
from .ai._billing import Purse


class Credits(Protocol):
    """What a loop spends. It starts no model request unless `remaining()` is above zero."""

    def remaining(self) -> MaybeAwaitable[float]: ...

    def deduct(self, amount: float, request_id: str, /) -> MaybeAwaitable[object]:
        """Charge for one request. No other request, in any conversation, has this id."""


class Budget:
    """Credits in memory, which loops in any thread may share."""

    def __init__(self, credits: float) -> None:
        self._remaining = credits
        self._lock = threading.Lock()

    def remaining(self) -> float:
        return self._remaining

    def deduct(self, amount: float, request_id: str = "") -> None:
        with self._lock:
            self._remaining -= amount

    def __repr__(self) -> str:
        return f"Budget({self._remaining})"


_purses: weakref.WeakValueDictionary[int, Purse] = weakref.WeakValueDictionary()


def purse_of(credits: Credits) -> Purse:
    """The same for all loops on these credits. It lives as long as they do, or else as those loops."""
    if not (purse := _purses.get(id(credits))):
        purse = _purses[id(credits)] = Purse()
        with suppress(TypeError):
            weakref.finalize(credits, id, purse)
    return purse
