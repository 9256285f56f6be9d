"""A running tool, in a task of its own. It writes nothing: the run stores its questions and its outcome."""

import asyncio
import hashlib
import itertools
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ._channel import call_on
from ._context import Question, ToolContext, inside_tool
from ._conversation import OpenCall
from ._events import Answer, ToolActionRequest, ToolProgress
from ._invoke import call_tool, crashed, returned
from ._observe import ToolStep, observed
from ._results import Outcome, failure, normalise
from ._run import Run
from ._tools import AnyTool
from .ai._json import encode, scrub

_BUFFERED_PROGRESS = 10_000


@dataclass(slots=True)
class OpenQuestion:
    position: int
    request: ToolActionRequest
    answer: Future[Answer] = field(default_factory=Future)
    announced: bool = False


class Job:
    """One call that the loop has come to."""

    def __init__(self, run: Run, open_call: OpenCall, tool: AnyTool | None) -> None:
        self.open_call = open_call
        self.call = open_call.call
        self.tool = tool
        self.args: dict[str, Any] | None = None
        self.task: asyncio.Task[None] | None = None
        self.outcome: Outcome | None = None
        self.questions: deque[OpenQuestion] = deque()
        self.announced_request = False
        self.has_ended = False
        self.is_cleared = False
        """Its `needs_approval` function has said no."""
        self.alarm: asyncio.TimerHandle | None = None
        self._run = run
        self._context: ToolContext[Any] | None = None
        self._positions = itertools.count(1)
        self._deadline: asyncio.Timeout | None = None
        self._time_left: float | None = None

    @property
    def context(self) -> ToolContext[Any]:
        self._context = self._context or ToolContext(
            deps=self._run.deps,
            call_id=self.call.id,
            loop_id=self._run.loop_id,
            idempotency_key=self.open_call.idempotency_key,
            credits=self._run.credits,
            on_progress=self._progress,
            on_question=self._ask,
        )
        return self._context

    @property
    def can_be_left(self) -> bool:
        """For a pause: it has not started, or it waits for an answer and may be started again."""
        if self.task is None:
            return True
        waits = bool(self.questions) and all(question.announced for question in self.questions)
        return waits and not self.task.done() and self.tool is not None and self.tool.idempotent

    def start(self, tool: AnyTool, args: dict[str, Any]) -> None:
        self.task = asyncio.create_task(self._work(tool, args), name=f"nessi-{tool.name}")

    def cancel(self) -> None:
        self.context.cancelled.set()
        if self.task:
            self.task.cancel()
        self.drop_questions()

    def drop_questions(self) -> None:
        while self.questions:
            self.questions.popleft().answer.cancel()

    def set_clock(self, *, running: bool) -> None:
        """Waiting for a person does not count against the timeout."""
        deadline = self._deadline
        if not deadline or deadline.expired():
            return
        now, when = asyncio.get_running_loop().time(), deadline.when()
        if not running and when is not None:
            self._time_left = when - now
            deadline.reschedule(None)
        elif running and when is None and self._time_left is not None:
            deadline.reschedule(now + self._time_left)

    async def _work(self, tool: AnyTool, args: dict[str, Any]) -> None:
        inside_tool.set(True)
        try:
            with observed(step := ToolStep(tool.spec, self.call)):
                self.outcome = await self._execute(tool, args)
                step.result, step.issue = self.outcome.message, self.outcome.issue
        finally:
            self._run.control.notify()

    async def _execute(self, tool: AnyTool, args: dict[str, Any]) -> Outcome:
        wants_context = not tool.signature or tool.signature.context_parameter
        context: Any = self.context if wants_context else None
        try:
            if tool.timeout is None:
                output = await call_tool(tool, args, context)
            else:
                async with asyncio.timeout(tool.timeout) as self._deadline:
                    output = await call_tool(tool, args, context)
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            if not (self._deadline and self._deadline.expired()):
                if context and context.deps is None and "NoneType" in str(error):
                    error.add_note("ctx.deps is None, since run() got no deps=.")
                return crashed(self.call, error)
            self.context.cancelled.set()
            fate = "It may have taken effect." if tool.is_async else "It may still take effect."
            return failure(
                self.call, "timeout", f"Timed out after {tool.timeout} s, with unknown outcome. {fate}"
            )
        finally:
            self._deadline = None
        return await returned(tool, self.call, args, output, self._run.loop_id)

    # A tool may call these two from any thread.

    def _progress(self, data: object) -> None:
        run = self._run
        event = ToolProgress(self.call.id, self.call.name, normalise(data)[0], **run.scope)

        def send() -> None:
            if (
                self.task
                and not (self.task.done() or self.has_ended)
                and run.channel.backlog < _BUFFERED_PROGRESS
            ):
                run.emit(event)

        if self.task:
            call_on(self.task.get_loop(), send)

    async def _ask(self, question: Question) -> Answer:
        if not self.task or self.task.done() or self.context.cancelled:
            raise RuntimeError("A question can be asked only while its tool runs.")
        position = next(self._positions)
        name = question.name or self.call.name
        args = normalise(self.call.args if question.args is None else question.args)[0]
        message = question.message and scrub(question.message)
        # The id depends on the wording, so that a restarted tool is never given the answer to another question.
        wording = hashlib.sha256(encode((question.kind, name, args, message))).hexdigest()[:12]
        call_id = f"{self.call.id}_q{position}_{wording}"
        asked = OpenQuestion(
            position, ToolActionRequest(question.kind, call_id, name, args, message, **self._run.scope)
        )
        self.questions.append(asked)
        self._run.control.notify()
        try:
            return await asyncio.wrap_future(asked.answer)
        finally:
            self._run.control.notify()
