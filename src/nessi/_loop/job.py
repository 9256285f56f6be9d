"""A running tool, in a task of its own. It writes nothing: the loop stores its questions and its outcome."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from .._base.checks import refuse_unknown
from .._base.json import scrub
from .._base.sync import call_on, finished
from .._context import Question, ToolContext
from .._errors import ToolError
from .._events import Answer, LoopEnd, ToolActionRequest, ToolProgress
from .._log.calls import OpenCall
from .._log.journal import Journal
from .._middleware import Middleware
from .._observe import ToolStep, observed, observers
from .._tools.definition import AnyTool
from .._tools.invoke import call_tool, crashed, returned
from .._tools.results import Outcome, failure
from .._tools.values import NotJson, normalise
from ..ai import ToolResultMessage
from .control import Control
from .hooks import around_call
from .input import checked_input
from .reporter import Reporter
from .settings import LoopOptions, Settings, checked_options
from .speaker import Speaker
from .subagents import SubAgents, fingerprint
from .tool_events import guards_among, may_change_result, vetted_event

_BUFFERED_PROGRESS = 10_000

inside_tool = ContextVar("inside_tool", default=False)


@dataclass(slots=True)
class OpenQuestion:
    position: int
    request: ToolActionRequest
    answer: Future[Answer] = field(default_factory=Future)
    is_shown: bool = False


class Job:
    # Most tools never change these, so a job pays nothing to set them.
    outcome: Outcome | None = None
    sub_agents: SubAgents | None = None
    is_in_tool = False
    """Rather than in the hooks around it."""
    _context: ToolContext[Any] | None = None
    _is_muted = False
    _last_position = 0
    _deadline: asyncio.Timeout | None = None
    _time_left: float | None = None
    _vetting: asyncio.Task[None] | None = None
    """Takes the progress in `_unvetted` through the middleware."""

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
        self.questions: list[OpenQuestion] = []
        self._call = open_call.to_run
        self._speaker = speaker
        self._journal = journal
        self._control = control
        self._reporter = reporter
        if not tool.signature or tool.signature.context_parameter:
            self._context = context = tool_context(open_call, speaker.options, reporter.loop_id)
            context.on_progress = self._progress
            context.on_question = partial(self._at_home, self._ask)
            context.on_run = partial(self._at_home, self._run)
        self.task = asyncio.Task(self._work(args), name=f"nessi-{tool.name}")

    @property
    def can_be_left(self) -> bool:
        """Whether the loop can pause without it: it only waits for answers, and may be started again."""
        parked = self.sub_agents.are_parked if self.sub_agents else None
        waits = bool(self.questions or parked) and parked is not False
        waits = waits and all(question.is_shown for question in self.questions)
        return waits and not self.task.done() and self.tool.idempotent

    @property
    def is_at_work(self) -> bool:
        """Whether it will move on by itself. In the hooks, it or its sub-agents may be waiting for a lock."""
        if self.task.done():
            return True
        return self.is_in_tool and not (self.can_be_left or (self.sub_agents and self.sub_agents.are_held_up))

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
        while self.questions:
            self.questions.pop().answer.cancel()

    def mute(self) -> None:
        """Its call has had its end event, so nothing more of it may reach the reader."""
        self._is_muted = True
        if self.sub_agents:
            self.sub_agents.relay.closed = True
        while self.questions:
            self.questions.pop().answer.cancel()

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
            if observers:
                with observed(step := ToolStep(self.tool.spec, self._call)):
                    self.outcome = await self._start(args)
                    step.result, step.issue = self.outcome.message, self.outcome.issue
            else:
                self.outcome = await self._start(args)
            if self._vetting and not (self._context and self._context.cancelled):
                await self._vetting  # progress comes before the result
        finally:
            try:
                if self._vetting:
                    self._vetting.cancel()
                if self.sub_agents:
                    await self.sub_agents.close()
                if self._vetting:
                    await finished([self._vetting])
            finally:
                self._control.notify()

    def _start(self, args: dict[str, Any]) -> Coroutine[Any, Any, Outcome]:
        if hooks := self._speaker.hooks.call:
            work = partial(
                around_call, hooks, self._speaker.context(), self._call, partial(self._execute, args)
            )
            return self._with_vetted_historical(work) if self.tool.historical else work()
        return self._execute(args)

    async def _with_vetted_historical(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """That function gets the tool's own object, which may hold more than the result that the hooks saw."""
        outcome, call = await work(), self._call
        hooks = [hook for hook in self._speaker.hooks.call if may_change_result(hook)]
        if not (hooks and (historical := outcome.message.historical_result)):
            return outcome
        # Set already, so that a stop keeps the result.
        self.outcome = without = Outcome(replace(outcome.message, historical_result=None))
        shown = Outcome(ToolResultMessage(call.id, call.name, historical.value, False))

        async def show() -> Outcome:
            return shown

        # With arguments of its own, so that a cache does not take it for the tool's result.
        # Not True, which a tool's own parameter of this name could be.
        call = replace(call, args=call.args | {"historical": "[historical value]"})
        return outcome if await around_call(hooks, self._speaker.context(), call, show) is shown else without

    async def _execute(self, args: dict[str, Any]) -> Outcome:
        tool, call, context = self.tool, self._call, self._context
        self.is_in_tool = True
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
            self._deadline, self.is_in_tool = None, False
        return await returned(tool, call, args, output, self._reporter.loop_id)

    # What the tool does through its context, from any thread.

    async def _at_home[T](self, method: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
        """Runs it on the job's event loop."""
        if (home := self.task.get_loop()) is asyncio.get_running_loop():
            return await method(*args)
        if home.is_closed():
            self._require_running()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(method(*args), home))

    def _require_running(self) -> None:
        if self.outcome or self.task.done() or (self._context and self._context.cancelled):
            raise RuntimeError("A question can be asked, and a sub-agent run, only while its tool runs.")

    async def _run(self, agent: object, input: Any, options: Mapping[str, object]) -> LoopEnd:
        self._require_running()
        if not isinstance(agent, Settings):
            raise TypeError(f"ctx.run() takes an Agent, not {type(agent).__name__}.")
        refuse_unknown("ctx.run()", options, {"output", "check", "output_retries", "tool_choice"})
        self.sub_agents = self.sub_agents or SubAgents(
            self._call, self.tool.idempotent, self._speaker, self._journal, self._control, self._reporter
        )
        return await self.sub_agents.run(agent, checked_input(input), checked_options(agent, options))

    async def _ask(self, question: Question) -> Answer:
        self._require_running()
        position = self._last_position = self._last_position + 1
        call, kind = self._call, question.kind
        request = self._reporter.request(
            kind,
            f"{call.id}_q{position}",
            question.name or call.name,
            normalise(call.args if question.args is None else question.args)[0],
            question.message and scrub(question.message),
            self.tool.approver if kind == "custom_approval" else None,
        )
        if self._guards:
            if self._vetting:
                await asyncio.wait([self._vetting])  # earlier progress comes first
            request = await vetted_event(self._guards, self._speaker.context(), call, request)
            self._require_running()
        # The id depends on the wording, so that a restarted tool is never given the answer to another question.
        wording = fingerprint(kind, request.name, request.args, request.message)
        asked = OpenQuestion(position, replace(request, call_id=f"{request.call_id}_{wording}"))
        self.questions.append(asked)
        self._control.notify()
        try:
            return await asyncio.wrap_future(asked.answer)
        finally:
            self._control.notify()

    def _progress(self, data: object) -> None:
        try:
            data = normalise(data)[0]
        except NotJson as error:  # which must not stop the tool halfway
            data = f"This progress cannot be shown: {error}."
        event = ToolProgress(self._call.id, self._call.name, data, **self._reporter.scope)
        call_on(self.task.get_loop(), partial(self._take_progress, event))

    def _take_progress(self, event: ToolProgress) -> None:
        if self.outcome or self.task.done():
            return
        if not self._guards:
            self._show(event)
        elif len(self._unvetted) < _BUFFERED_PROGRESS:
            self._unvetted.append(event)
            if not self._vetting or self._vetting.done():
                self._vetting = asyncio.Task(self._vet_progress(), name="nessi-progress")

    async def _vet_progress(self) -> None:
        context = self._speaker.context()
        while self._unvetted:
            with suppress(ToolError):
                self._show(await vetted_event(self._guards, context, self._call, self._unvetted.popleft()))

    def _show(self, event: ToolProgress) -> None:
        if not self._is_muted and self._reporter.channel.backlog < _BUFFERED_PROGRESS:
            self._reporter.channel.put((event,))  # at once, since the tool may go on without awaiting

    @cached_property
    def _guards(self) -> list[Middleware[Any]]:
        return guards_among(self._speaker.hooks.middleware)

    @cached_property
    def _unvetted(self) -> deque[ToolProgress]:
        return deque()


def tool_context(open_call: OpenCall, options: LoopOptions, loop_id: str) -> ToolContext[Any]:
    return ToolContext(
        deps=options.get("deps"),
        call_id=open_call.call.id,
        loop_id=loop_id,
        idempotency_key=open_call.idempotency_key,
        credits=options.get("credits"),
    )
