"""The loops of this process, and what a request can do to one user's conversation."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from starlette.exceptions import HTTPException

from nessi import Agent, Answer, SessionBusy, Snapshot, Store, UserMessage

from ._history import unfinished_loop
from ._live import Live, Prepare

Options: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]

_LINGER_SECONDS = 60
_LINGERING = 100


class Hub:
    def __init__(self, max_loops: int, max_per_user: int) -> None:
        self.running: dict[str, Live] = {}
        self.closing = False
        self._ended: dict[str, tuple[Live, asyncio.TimerHandle]] = {}
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._per_user = Counter[str]()
        self._max_loops, self._max_per_user = max_loops, max_per_user

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def admit(self, user: str, key: str, make: Callable[[], Live]) -> Live:
        if self.closing:
            raise HTTPException(503, "The server is shutting down.")
        if key in self.running and not self.running[key].task.done():
            raise SessionBusy
        if len(self.running) >= self._max_loops:
            raise HTTPException(503, f"This server runs at most {self._max_loops} loops at once.")
        if self._per_user[user] >= self._max_per_user:
            raise HTTPException(429, f"A user can run at most {self._max_per_user} loops at once.")
        live = self.running[key] = make()
        self._per_user[user] += 1
        live.task.add_done_callback(lambda _: self._retire(user, key, live))
        return live

    def latest(self, key: str) -> Live | None:
        """The running loop, or the one that has just ended: a dropped line may still want its last events."""
        return self.running.get(key) or (self._ended[key][0] if key in self._ended else None)

    def forget(self, key: str) -> None:
        if key in self._ended:
            self._ended.pop(key)[1].cancel()

    async def close(self, grace: float) -> None:
        self.closing = True
        if not (lives := list(self.running.values())):
            return
        for live in lives:
            live.pause()
        try:
            await asyncio.wait([live.task for live in lives], timeout=grace)
        finally:
            for live in lives:
                live.task.cancel()
            await asyncio.wait([live.task for live in lives])

    def _retire(self, user: str, key: str, live: Live) -> None:
        if self.running.get(key) is live:
            del self.running[key]
        self._per_user[user] -= 1
        if not self._per_user[user]:
            del self._per_user[user]
        if live.feed.length:
            self.forget(key)
            self._ended[key] = live, asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.forget, key)
            if len(self._ended) > _LINGERING:
                self.forget(next(iter(self._ended)))


@dataclass
class Conversation:
    """Hold `lock` around whatever changes it, so that two requests take turns."""

    hub: Hub
    user: str
    key: str
    store: Store
    agent: Agent
    options: Options
    on_request: Literal["wait", "pause"] = "wait"

    @property
    def lock(self) -> asyncio.Lock:
        return self.hub.lock(self.key)

    async def live(self) -> Live | None:
        if (live := self.hub.running.get(self.key)) and not live.started.done():
            await asyncio.wait([live.started])
        return live if live and not live.task.done() else None

    async def history(self) -> Snapshot:
        return await self.store.snapshot()

    async def require(self) -> None:
        if not (await self.live() or await self.store.load(0)):
            raise HTTPException(404, "You have no conversation with this id.")

    async def start(
        self,
        input: UserMessage | None = None,
        loop_id: str | None = None,
        prepare: Prepare = lambda live: None,
        **options: Any,
    ) -> Live:
        if (previous := self.hub.running.get(self.key)) and previous.ending:
            await previous.ended()
        options |= await self.options()
        try:
            loop = self.agent.run(
                input, store=self.store, loop_id=loop_id, on_request=self.on_request, **options
            )
            live = self.hub.admit(self.user, self.key, lambda: Live(loop, self.store, input, prepare))
            await asyncio.shield(live.started)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        return live

    async def answer(self, answers: list[Answer]) -> tuple[Live, int]:
        """The loop that took the answers, and the position in its feed at which it did."""
        if live := await self.live():
            try:
                if not live.ending and live.answer(answers):
                    return live, live.feed.length
            except ValueError as error:
                raise HTTPException(400, str(error)) from None
            await live.ended()
        return await self.start(prepare=lambda live: live.answer(answers)), 0

    async def abort(self) -> None:
        if live := await self.live():
            live.abort()
            await live.ended()
        # It may have been paused, or have paused just before the abort reached it.
        if unfinished := unfinished_loop(await self.history()):
            live = await self.start(loop_id=unfinished.loop_id, prepare=Live.abort)
            await live.ended()
