"""A running loop and its feed. A loop of this process has a task of its own, so it outlives every connection."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from nessi import (
    Agent,
    BlockDelta,
    CompactionStart,
    Event,
    Loop,
    LoopEnd,
    LoopStart,
    SessionBusy,
    Store,
    SubAgentEvent,
    ToolActionRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
    TurnStart,
)

from ._feed import Feed, Pacer
from ._tools import find_tool

_QUESTION_SECONDS = 3600

logger = logging.getLogger("nessi.web")


class _Call(NamedTuple):
    start: ToolExecutionStart
    inside: str | None


def call_of(request_id: str) -> str:
    """The call that a running tool's question belongs to."""
    return request_id.rpartition("_q")[0]


class Live:
    """What the events of a running loop have told so far."""

    def __init__(self, store: Store, pacer: Pacer, work: Coroutine[None, None, None]) -> None:
        self.store = store
        self.feed = Feed(pacer)
        self.loop_id = ""
        self.first_turn: TurnStart | None = None
        """The feed tells this turn and the later ones. What came before is in the store."""
        self.end: LoopEnd | None = None
        self._calls: dict[str, _Call] = {}
        self._asked: set[str] = set()
        self.started = asyncio.get_running_loop().create_future()
        self.task = asyncio.Task(work, name="nessi-web")
        self.task.add_done_callback(self._end)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    async def waits_for(self) -> Sequence[ToolActionRequest]:
        """The open requests, if nothing can happen until one is answered."""
        if not self._only_waits():
            return ()
        pending = (await self.store.snapshot(last=1)).pending  # any worker may have taken an answer
        self._asked &= {request.call_id for request in pending}
        return pending if self._only_waits() else ()

    def can_pause(self, agent: Agent) -> bool:
        """Whether every waiting tool that has started can start again."""
        started = (call.start for id, call in self._calls.items() if id not in self._asked)
        tools = (find_tool(agent, start.agent_id, start.name) for start in started)
        return all(tool and tool.idempotent for tool in tools)

    async def ended(self) -> None:
        await asyncio.wait([self.task])

    def _only_waits(self) -> bool:
        if not (self._asked and self._calls):
            return False
        innermost = self._calls.keys() - {call.inside for call in self._calls.values()}
        return innermost <= {*self._asked, *map(call_of, self._asked)}

    def _note(self, event: Event, inside: str | None = None) -> bool:
        """Keep track of the open calls. True if the loop may now be waiting for an answer."""
        match event:
            case SubAgentEvent():
                return self._note(event.event, event.call_id)
            case ToolExecutionStart():
                self._calls[event.call_id] = _Call(event, inside)
            case ToolActionRequest():
                self._asked.add(event.call_id)
                return True
            case ToolExecutionEnd():
                self._calls.pop(event.call_id, None)
                return True
            case LoopStart() if not inside:
                self.loop_id = event.loop_id or ""
            case TurnStart() if not inside:
                self.first_turn = self.first_turn or event
            case LoopEnd() if not inside:
                self.end = event
        return False

    def _end(self, task: asyncio.Task[None]) -> None:
        self.feed.close()
        error = None if task.cancelled() else task.exception()
        if self.started.done():
            if error:
                logger.error("A loop failed.", exc_info=error)
        elif error:
            self.started.set_exception(error)
        else:
            self.started.set_result(None)


class Followed(Live):
    """A loop that runs elsewhere, for as long as one request reads it. Its feed stays empty if none runs."""

    def __init__(self, store: Store, pacer: Pacer) -> None:
        super().__init__(store, pacer, self._follow())

    async def _follow(self) -> None:
        async with aclosing(self.store.follow()) as events:
            async for event in events:
                self.feed.add(event)
                self._note(event)
                if isinstance(event, TurnStart | CompactionStart) and not self.started.done():
                    self.started.set_result(None)


class Running(Live):
    """A loop of this process. `check` is awaited with the claim held and nothing written, and refuses by raising."""

    def __init__(
        self,
        store: Store,
        pacer: Pacer,
        agent: Agent,
        loop: Loop,
        resume: Callable[[str], Loop],
        check: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self.ending = False
        """If set, the conversation's next loop waits for this one instead of being refused."""
        self._agent, self._loop = agent, loop
        self._paused_for: set[str] = set()
        self._patience: asyncio.TimerHandle | None = None
        self._giving_up: asyncio.Task[None] | None = None
        super().__init__(store, pacer, self._run(resume, check))

    def pause(self) -> None:
        self.ending, self._paused_for = True, set()
        self._loop.pause()

    def abort(self) -> None:
        self.ending, self._paused_for = True, set()
        self._loop.abort()

    async def goes_on(self) -> bool:
        """Whether it keeps running. For a loop that is ending, this waits to see."""
        await self.feed.until(lambda: not self.ending)
        if self.feed.closed:
            await self.ended()
        return not self.feed.closed

    async def _run(self, resume: Callable[[str], Loop], check: Callable[[], Awaitable[None]] | None) -> None:
        end = await self._read_loop(check)
        try:
            while end and end.reason == "paused" and await self._was_answered_meanwhile():
                self._loop, self.ending, self._paused_for = resume(self.loop_id), False, set()
                with suppress(SessionBusy):  # the worker that took the answer has resumed it
                    end = await self._read_loop(None)
        finally:
            if end:
                self.ending = True
                self._note(end)
                self.feed.add(end)

    async def _read_loop(self, check: Callable[[], Awaitable[None]] | None) -> LoopEnd | None:
        feed = self.feed
        try:
            async with self._loop:
                if check:
                    await check()
                async for event in self._loop:
                    if type(event) is LoopEnd:
                        return event
                    if type(event) is LoopStart:
                        if self.started.done():
                            continue
                        self.started.set_result(None)
                    feed.add(event)
                    if type(event) is not BlockDelta and self._note(event) and not self.ending:
                        await self._pause_if_waiting()
        finally:
            if self._patience:
                self._patience.cancel()
        return None

    async def _pause_if_waiting(self, *, is_late: bool = False) -> None:
        """A paused loop holds no memory. Only a tool that could not start again keeps it here."""
        if self._patience:
            self._patience.cancel()
        if not (pending := await self.waits_for()) or self.ending:
            return
        if is_late or self.can_pause(self._agent):
            self.pause()
            self._paused_for = {request.call_id for request in pending}
        else:
            self._patience = asyncio.get_running_loop().call_later(_QUESTION_SECONDS, self._give_up)

    def _give_up(self) -> None:
        self._patience = None
        self._giving_up = asyncio.Task(self._pause_if_waiting(is_late=True))

    async def _was_answered_meanwhile(self) -> bool:
        """A worker that took an answer while this loop was pausing saw it run, and so has not resumed it."""
        if not self._paused_for:
            return False
        stored = await self.store.snapshot(last=1)
        answered = self._paused_for - {request.call_id for request in stored.pending}
        return bool(answered) and stored.loop_id == self.loop_id
