"""Who holds which conversation in this process. A store's own `claim` keeps other processes out."""

import asyncio
import os
from collections.abc import Callable, Hashable

from msgspec import Struct

from .._base.sync import resolve_all
from .._errors import SessionBusy

_ROUNDS_TO_CLOSE = 16


class Holder(Struct, eq=False):
    key: Hashable
    is_leaving: Callable[[], bool]
    desk: object = None
    """Where the holder is a loop that has read the log: its side of control."""
    _waiting: list[asyncio.Future[None]] = []

    async def acquire(self) -> None:
        """Wait for a holder that is on its way out, and refuse to wait for any other."""
        while (holder := _holders.setdefault(self.key, self)) is not self:
            # After a break out of a generator around a loop, asyncio needs a few rounds to close it.
            for _ in range(_ROUNDS_TO_CLOSE):
                if holder.is_leaving():
                    break
                await asyncio.sleep(0)
            else:
                raise SessionBusy
            await holder.released()

    async def released(self) -> None:
        # Joining first and looking second misses no release in another thread.
        self._waiting.append(future := asyncio.get_running_loop().create_future())
        if _holders.get(self.key) is self:
            await future

    def release(self) -> None:
        if _holders.get(self.key) is self:
            del _holders[self.key]
            resolve_all(self._waiting)


_holders: dict[Hashable, Holder] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holders.clear)


def holder_of(key: Hashable) -> Holder | None:
    return _holders.get(key)
