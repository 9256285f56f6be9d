"""An operation waits out a restart, a failover or a lock, and gives up at a deadline."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from .. import StoreTimeout

TIMEOUT = 60
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5
_LAST_ATTEMPT = 3  # seconds for an attempt that begins just before the deadline


class TryAgain(Exception):
    """Its text names a cause that may pass. The connection is not used again."""


@dataclass
class Statement:
    sql: str
    values: Sequence[object]
    idempotent: bool = True
    is_own: bool = True
    """False for an application's, which may do anything."""
    is_short: bool = False
    """It is our own and idempotent, and its values and rows are small."""
    times_sent: int = 0


async def outlast[T](attempt: Callable[[float], Awaitable[T]], seconds: float, subject: str) -> T:
    """`attempt` is told how long it may take, and raises `TimeoutError` after that."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return await attempt(max(deadline - time.monotonic(), _LAST_ATTEMPT))
        except TimeoutError:
            raise StoreTimeout(f"{subject} has not answered within {seconds:g} seconds.") from None
        except TryAgain as again:
            if time.monotonic() >= deadline:
                raise StoreTimeout(f"{subject} could not be used for {seconds:g} seconds: {again}") from None
        await asyncio.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


def checked_seconds(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and 0 < value <= 86_400):
        raise ValueError(f"{name} must be above 0 seconds and at most a day, not {value!r}.")
    return float(value)
