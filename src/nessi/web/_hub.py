"""The loops of this process. Of those that have ended, it keeps only the last frames, within a bound."""

import asyncio
from collections import Counter
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

from starlette.exceptions import HTTPException

from nessi import Timing

from ._feed import Frames, Pacer
from ._live import Followed, Running

SHUTTING_DOWN = "The server is shutting down."
_LINGER_SECONDS = 60
_LINGERING = 100
_LINGERING_BYTES = 32 * 1024 * 1024


class Ended(NamedTuple):
    """Kept for a client that has lost its connection, and may still want the last events."""

    frames: Frames
    loop_id: str
    timing: Timing
    expiry: asyncio.TimerHandle


class Hub:
    def __init__(self, max_loops: int, max_per_user: int) -> None:
        self.running: dict[str, Running] = {}
        self.followed = WeakSet[Followed]()
        self.ended: dict[str, Ended] = {}
        self.closing = False
        self.pacer = Pacer()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._per_user = Counter[str]()
        self._max_loops, self._max_per_user = max_loops, max_per_user

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def require_room(self, user: str) -> None:
        if self.closing:
            raise HTTPException(503, SHUTTING_DOWN)
        if len(self.running) >= self._max_loops:
            raise HTTPException(503, f"This server runs at most {self._max_loops} loops at once.")
        if self._per_user[user] >= self._max_per_user:
            raise HTTPException(429, f"A user can run at most {self._max_per_user} loops at once.")

    def add(self, user: str, key: str, live: Running) -> None:
        self.running[key] = live
        self._per_user[user] += 1
        live.task.add_done_callback(lambda _: self._retire(user, key, live))

    def forget(self, key: str) -> None:
        if key in self.ended:
            self.ended.pop(key).expiry.cancel()

    async def close(self, grace: float) -> None:
        self.closing = True
        running = list(self.running.values())
        for live in running:
            live.pause()
        try:
            if running:
                await asyncio.wait([live.task for live in running], timeout=grace)
        finally:
            if tasks := [live.task for live in (*running, *self.followed)]:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def _retire(self, user: str, key: str, live: Running) -> None:
        if self.running.get(key) is live:
            del self.running[key]
        self._per_user[user] -= 1
        if not self._per_user[user]:
            del self._per_user[user]
        if live.end and live.feed.frames.size <= _LINGERING_BYTES:
            self.forget(key)
            expiry = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.forget, key)
            self.ended[key] = Ended(live.feed.frames, live.loop_id, live.end.aggregate.timing, expiry)
            while (
                len(self.ended) > _LINGERING
                or sum(each.frames.size for each in self.ended.values()) > _LINGERING_BYTES
            ):
                self.forget(next(iter(self.ended)))
