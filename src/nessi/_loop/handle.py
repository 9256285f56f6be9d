"""The handle that an application holds on a loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Literal, Self

from .._base.json import scrub
from .._base.sync import background_loop, call_on, can_block, finished, resolve, wait
from .._errors import ToolError
from .._events import Answer, EarlierEvent, Event, LoopEnd, Steer
from .input import checked_answer
from .job import inside_tool
from .lifecycle import Lifecycle


class Loop[Output = Any]:
    """One loop, to be iterated or awaited once. `push`, `steer`, `pause` and `abort` work from any thread."""

    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._task: asyncio.Task[None] | None = None
        self._used = False

    @property
    def loop_id(self) -> str:
        """A resume without an id learns its id when the loop is entered or starts."""
        return self._life.loop_id

    def push(self, answer: Answer) -> bool:
        """Answer a `tool_action_request`. False if the loop has ended: resume it, and push there."""
        return self._life.control.push(checked_answer(answer))

    def steer(self, text: str, id: str | None = None) -> None:
        """Add a user message before the next model request. Raises `RuntimeError` once the loop has ended."""
        if not text.strip():
            raise ValueError("A steering message cannot be empty.")
        if not self._life.control.steer(Steer(scrub(text), id)):
            raise RuntimeError("This loop has ended. Send the message as the input of a new one.")

    def pause(self) -> None:
        """Start nothing new, let running calls finish, and end as `paused`."""
        self._life.control.pause()

    def abort(self) -> None:
        """End now and for good, keeping what has arrived."""
        self._life.control.stop("aborted")

    async def result(self) -> LoopEnd[Output]:
        """Run to the end. Raises `LoopError` unless the loop stops, pauses or is aborted."""
        self._use("pause")
        self._go()
        async for _ in _Reader(self):
            pass
        end = self._life.end
        assert end
        if end.pending and inside_tool.get() and self._life.options.get("store") is None:
            raise ToolError(
                f"The agent that this tool runs needs an answer for its call to {end.pending[0].name}, and has "
                "no store to wait in, so that call was not run. Use agent.as_tool() or ctx.run(agent, input)."
            )
        if end.reason in ("stop", "paused", "aborted"):
            return end
        raise self._life.failure()

    def __await__(self) -> Generator[Any, None, LoopEnd[Output]]:
        return self.result().__await__()

    def __aiter__(self) -> AsyncIterator[EarlierEvent | LoopEnd[Output]]:
        self._use("wait")
        self._life.channel.open_for_reader()
        self._go()
        return _Reader(self)

    def __iter__(self) -> Generator[EarlierEvent | LoopEnd[Output]]:
        with closing(self.batches()) as batches:
            for batch in batches:
                yield from batch

    def batches(self) -> Generator[list[Event]]:
        """Sync iteration in lists of the events that are ready, for a reader that flushes its output."""
        event_loop = background_loop()
        self._use("wait")
        channel, woken = self._life.channel, threading.Lock()
        woken.acquire()
        channel.open_for_reader(in_thread=True)
        try:
            event_loop.call_soon_threadsafe(self._go)
            while (events := channel.take(woken.release)) is not None:
                if events:
                    yield events
                else:
                    woken.acquire()
        finally:
            if not channel.closed:
                self._life.control.stop("cancelled")
                if can_block():
                    wait(self._close())
        self._raise_if_refused()

    async def __aenter__(self) -> Self:
        if self._task or self._used:
            raise RuntimeError(_USED)
        event_loop = asyncio.get_running_loop()
        claimed, self._life.wanted = event_loop.create_future(), event_loop.create_future()
        self._task = asyncio.Task(self._life.main(claimed), loop=event_loop, name="nessi-loop")
        try:
            await claimed
        except asyncio.CancelledError:
            await self._close()
            raise
        self._raise_if_refused()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._used = True
        await self._close()

    def _use(self, on_request: Literal["wait", "pause"]) -> None:
        if self._used:
            raise RuntimeError(_USED)
        self._used = True
        self._life.control.on_request = self._life.control.on_request or on_request

    def _go(self) -> None:
        if wanted := self._life.wanted:
            call_on(wanted.get_loop(), partial(wanted.set_result, True))
        else:
            self._task = asyncio.Task(self._life.main(None), name="nessi-loop")

    async def _close(self) -> None:
        """Stop the loop and wait for its clean-up, however often the caller is cancelled meanwhile."""
        self._life.control.stop("cancelled")
        if (wanted := self._life.wanted) and not wanted.done():
            wanted.set_result(False)
        await finished([self._task] if self._task else [])

    def _raise_if_refused(self) -> None:
        if self._life.mistake:
            raise self._life.mistake


_USED = "A Loop runs once. Call agent.run() again for another."


class _Bell:
    """Wakes a reader without holding it, so that the reader can still be dropped."""

    __slots__ = ("future",)
    future: asyncio.Future[None]

    def __call__(self) -> None:
        resolve(self.future)


class _Reader:
    """A class, not a generator, so that dropping it stops the loop at once and not in some later task."""

    __slots__ = ("_bell", "_channel", "_event_loop", "_events", "_loop")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._channel = loop._life.channel
        self._events: Iterator[Event] = iter(())
        self._bell = _Bell()
        self._event_loop = asyncio.get_running_loop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        for event in self._events:
            return event
        while True:
            events = self._channel.take(self._bell)
            if events:
                self._events = iter(events)
                return next(self._events)
            if events is None:
                self._loop._raise_if_refused()
                raise StopAsyncIteration
            try:
                self._bell.future = asyncio.Future(loop=self._event_loop)
                await self._bell.future
            except asyncio.CancelledError:
                await self.aclose()
                raise

    async def aclose(self) -> None:
        await self._loop._close()

    def __del__(self) -> None:
        if not self._channel.closed:
            self._loop._life.control.stop("cancelled")
