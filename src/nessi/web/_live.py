"""A loop that runs in this process, in a task of its own, so that it outlives every connection."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeAlias

from starlette.exceptions import HTTPException

from nessi import (
    Answer,
    BlockDelta,
    Event,
    Loop,
    Snapshot,
    SteerApplied,
    Store,
    ToolActionRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolResult,
    UserMessage,
)

from ._feed import Feed
from ._history import unfinished_loop

Prepare: TypeAlias = Callable[["Live"], object]
"""Called with the claim held and the history read, before the loop writes. It refuses by raising."""

_HEARTBEAT_SECONDS = 15
_QUESTION_SECONDS = 3600
_QUEUED_STEERING = 32

logger = logging.getLogger("nessi.web")


class Live:
    before: Snapshot
    """The conversation as this run found it. The feed tells the rest."""

    def __init__(self, loop: Loop, store: Store, input: UserMessage | None, prepare: Prepare) -> None:
        self.loop = loop
        self.input = input
        self.feed = Feed()
        self.pending: dict[str, ToolActionRequest] = {}
        self.steering: list[str] = []
        self.ending = False
        """The next loop of this conversation waits for it, and is not refused."""
        self._open_calls: set[str] = set()
        self._answered: set[str] = set()
        self._patience: asyncio.TimerHandle | None = None
        self._heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._beat)
        self.started = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(store, prepare), name="nessi-web")
        self.task.add_done_callback(self._end)

    def answer(self, answers: list[Answer]) -> bool:
        """False if the loop has just ended."""
        if len({answer.call_id for answer in answers}) < len(answers):
            raise HTTPException(400, "A call has more than one answer.")
        for answer in answers:
            request = self.pending.get(answer.call_id)
            if not request or isinstance(answer, ToolResult) != (request.kind == "client_tool"):
                raise HTTPException(409, f"No open call waits for this {answer.type}.")
        for answer in answers:
            if not self.loop.push(answer):
                return False
            self.pending.pop(answer.call_id, None)
            self._answered.add(answer.call_id)
        return True

    def steer(self, text: str) -> None:
        if len(self.steering) >= _QUEUED_STEERING:
            raise HTTPException(429, f"{_QUEUED_STEERING} steering messages are waiting already.")
        try:
            self.loop.steer(text)
        except RuntimeError as error:
            self.ending = True
            raise HTTPException(409, str(error)) from None
        self.steering.append(text)

    def pause(self) -> None:
        self.ending = True
        self.loop.pause()

    def abort(self) -> None:
        self.ending = True
        self.loop.abort()

    async def ended(self) -> None:
        await asyncio.wait([self.task])

    async def _run(self, store: Store, prepare: Prepare) -> None:
        async with self.loop:
            self.before = await store.snapshot()
            self._take_over()
            prepare(self)
            self.started.set_result(None)
            async for event in self.loop:
                self.feed.add(event)
                if type(event) is not BlockDelta:
                    self._note(event)

    def _take_over(self) -> None:
        if any(loop.loop_id == self.loop.loop_id for loop in self.before.loops):
            self.input = None
        if (resumed := unfinished_loop(self.before)) and resumed.loop_id == self.loop.loop_id:
            self.pending = {request.call_id: request for request in self.before.pending}
            self.steering = list(resumed.undelivered)
            for text in self.steering:
                self.loop.steer(text)

    def _note(self, event: Event) -> None:
        match event:
            case SteerApplied() if event.message in self.steering:
                self.steering.remove(event.message)
            case ToolExecutionStart():
                self._open_calls.add(event.call_id)
            case ToolActionRequest() if event.call_id not in self._answered:
                self.pending[event.call_id] = event
                self._pause_if_idle()
            case ToolExecutionEnd():
                self._open_calls.discard(event.call_id)
                if not event.paused:
                    self.pending.pop(event.call_id, None)
                self._pause_if_idle()

    def _pause_if_idle(self) -> None:
        """A paused loop holds no memory, and any process can answer it. Only a running tool keeps it here."""
        if self._patience:
            self._patience.cancel()
        if self._open_calls and self._open_calls <= self.pending.keys():
            self.pause()
        elif self._open_calls and self.pending:
            self._patience = asyncio.get_running_loop().call_later(_QUESTION_SECONDS, self._give_up)

    def _give_up(self) -> None:
        if self.pending:
            self.pause()

    def _beat(self) -> None:
        self.feed.wake()
        self._heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._beat)

    def _end(self, task: asyncio.Task[None]) -> None:
        for timer in (self._heartbeat, self._patience):
            if timer:
                timer.cancel()
        self.feed.close()
        error = HTTPException(503, "The server is shutting down.") if task.cancelled() else task.exception()
        if error and not self.started.done():
            self.started.set_exception(error)
        elif error and not task.cancelled():
            logger.error("A loop failed.", exc_info=error)
