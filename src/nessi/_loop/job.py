"""A running tool, in a task of its own. It writes nothing: the loop stores its questions and its outcome."""

import asyncio
import hashlib
import itertools
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._base.checks import refuse_unknown
from .._base.json import encode, scrub
from .._base.sync import call_on
from .._context import Question, ToolContext
from .._events import Answer, LoopEnd, ToolActionRequest, ToolProgress
from .._log.calls import OpenCall
from .._log.journal import Journal
from .._observe import ToolStep, observed
from .._tools.definition import AnyTool
from .._tools.invoke import call_tool, crashed, returned
from .._tools.results import Outcome, failure
from .._tools.values import NotJson, normalise
from .control import Control
from .hooks import around_call
from .input import checked_input
from .reporter import Reporter
from .settings import LoopOptions, Settings, checked_options
from .speaker import Speaker
from .subagents import SubAgents

_BUFFERED_PROGRESS = 10_000

inside_tool = ContextVar("inside_tool", default=False)


@dataclass(slots=True)
class OpenQuestion:
    position: int
    request: ToolActionRequest
    answer: Future[Answer] = field(default_factory=Future)
    is_shown: bool = False


class Job:
    def __init__(
        self,
        tool: AnyTool,
        open_call: OpenCall,
        args: dict[str, Any],
        speaker: Speaker,
        journal: Journal,
        control: Control,
        reporter: Reporter,
    ) -> None:
        self.tool = tool
        self.outcome: Outcome | None = None
        self.questions: deque[OpenQuestion] = deque()
        self.sub_agents: SubAgents | None = None
        self._call = open_call.to_run
        self._speaker = speaker
        self._journal = journal
        self._control = control
        self._reporter = reporter
        self._is_muted = False
        self._positions = itertools.count(1)
        self._deadline: asyncio.Timeout | None = None
        self._time_left: float | None = None
        self._context: ToolContext[Any] | None = None
        if not tool.signature or tool.signature.context_parameter:
            self._context = tool_context(open_call, speaker.options, reporter.loop_id)
            self._context.on_run = self._run
            self._context.on_progress, self._context.on_question = self._progress, self._ask
        self.task = asyncio.create_task(self._work(args), name=f"nessi-{tool.name}")

    @property
    def can_be_left(self) -> bool:
        """For a pause: it waits for an answer, and may be started again."""
        parked = self.sub_agents.are_parked if self.sub_agents else None
        waits = bool(self.questions or parked) and parked is not False
        waits = waits and all(question.is_shown for question in self.questions)
        return waits and not self.task.done() and self.tool.idempotent

    def final_outcome(self) -> Outcome:
        """Once its task is done."""
        if self.outcome:
            return self.outcome
        error = asyncio.CancelledError() if self.task.cancelled() else self.task.exception()
        return crashed(self._call, error or RuntimeError())

    def cancel(self, *, for_good: bool) -> None:
        if self.sub_agents:
            self.sub_agents.is_being_left = not for_good
        if self._context:
            self._context.cancelled.set()
        self.task.cancel()
        self._drop_questions()

    def mute(self) -> None:
        """Its call has had its end event, so nothing more of it may reach the reader."""
        self._is_muted = True
        if self.sub_agents:
            self.sub_agents.relay.closed = True
        self._drop_questions()

    def _drop_questions(self) -> None:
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

    async def _work(self, args: dict[str, Any]) -> None:
        inside_tool.set(True)
        try:
            with observed(step := ToolStep(self.tool.spec, self._call)):
                if (hooks := self._speaker.hooks).call:
                    run = partial(self._execute, args)
                    self.outcome = await around_call(hooks, self._speaker.context(), self._call, run)
                else:
                    self.outcome = await self._execute(args)
                step.result, step.issue = self.outcome.message, self.outcome.issue
        finally:
            try:
                if self.sub_agents:
                    await self.sub_agents.close()
            finally:
                self._control.notify()

    async def _execute(self, args: dict[str, Any]) -> Outcome:
        tool, call, context = self.tool, self._call, self._context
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
                return crashed(call, error)
            if context:
                context.cancelled.set()
            fate = "It may have taken effect." if tool.is_async else "It may still take effect."
            return failure(call, "timeout", f"Timed out after {tool.timeout} s, with unknown outcome. {fate}")
        finally:
            self._deadline = None
        return await returned(tool, call, args, output, self._reporter.loop_id)

    # A tool may call these from any thread.

    async def _run(self, agent: object, input: Any, options: Mapping[str, object]) -> LoopEnd:
        if (home := self.task.get_loop()) is not asyncio.get_running_loop():
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self._run(agent, input, options), home)
            )
        if self.outcome or self.task.done() or (self._context and self._context.cancelled):
            raise RuntimeError("A sub-agent can be run only while its tool runs.")
        if not isinstance(agent, Settings):
            raise TypeError(f"ctx.run() takes an Agent, not {type(agent).__name__}.")
        refuse_unknown("ctx.run()", options, {"output", "check", "output_retries", "tool_choice"})
        self.sub_agents = self.sub_agents or SubAgents(
            self._call, self.tool.idempotent, self._speaker, self._journal, self._control, self._reporter
        )
        return await self.sub_agents.run(agent, checked_input(input), checked_options(agent, options))

    def _progress(self, data: object) -> None:
        reporter = self._reporter
        try:
            data = normalise(data)[0]
        except NotJson as error:  # which must not stop the tool halfway
            data = f"This progress cannot be shown: {error}."
        event = ToolProgress(self._call.id, self._call.name, data, **reporter.scope)

        def send() -> None:
            if not (self.task.done() or self._is_muted) and reporter.channel.backlog < _BUFFERED_PROGRESS:
                reporter.emit(event)

        call_on(self.task.get_loop(), send)

    async def _ask(self, question: Question) -> Answer:
        if self.task.done() or (self._context and self._context.cancelled):
            raise RuntimeError("A question can be asked only while its tool runs.")
        call, position = self._call, next(self._positions)
        name = question.name or call.name
        args = normalise(call.args if question.args is None else question.args)[0]
        message = question.message and scrub(question.message)
        # The id depends on the wording, so that a restarted tool is never given the answer to another question.
        wording = hashlib.sha256(encode((question.kind, name, args, message))).hexdigest()[:12]
        call_id = f"{call.id}_q{position}_{wording}"
        approver = self.tool.approver if question.kind == "custom_approval" else None
        asked = OpenQuestion(
            position, self._reporter.request(question.kind, call_id, name, args, message, approver)
        )
        self.questions.append(asked)
        self._control.notify()
        try:
            return await asyncio.wrap_future(asked.answer)
        finally:
            self._control.notify()


def tool_context(open_call: OpenCall, options: LoopOptions, loop_id: str) -> ToolContext[Any]:
    return ToolContext(
        deps=options.get("deps"),
        call_id=open_call.call.id,
        loop_id=loop_id,
        idempotency_key=open_call.idempotency_key,
        credits=options.get("credits"),
    )
