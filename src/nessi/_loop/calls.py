"""A turn's tool calls, from the stored reply to their stored results. `_log/calls.py` states a call's life.

Calls run in order, and neighbouring `parallel` ones together. Each is taken as far as its state allows: to a
result, to a request, or to its start, which is stored before the tool runs.
"""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._base.copies import detached
from .._base.json import copy_json, encode
from .._errors import ToolError, logger
from .._events import (
    HandedOver,
    RequestKind,
    ToolActionRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolResult,
)
from .._log.calls import OpenCall
from .._log.journal import Journal
from .._tools.definition import AnyTool
from .._tools.invoke import check_arguments, returned
from .._tools.results import Outcome, abandoned, failure
from ..ai import ToolCall
from ..records import Asked, CallFinished, CallStarted, HandOver
from .control import CANNOT_WAIT, Control, Ended
from .inbox import Inbox, invalid_edit
from .job import Job, tool_context
from .reporter import Reporter
from .speaker import Speaker

_CANCEL_GRACE = 5
_SECONDS_IN_HOOKS = 5
_STORED_SCHEMA_BYTES = 16 * 1024  # since each request stores it again


@dataclass(slots=True, eq=False)
class _Announced:
    """A call between its start and end events, with what only this process knows of it."""

    open_call: OpenCall
    args: dict[str, Any] | None = None
    """Once they are validated."""
    is_cleared: bool = False
    """Its `needs_approval` function has said no."""
    has_shown_request: bool = False
    alarm: asyncio.TimerHandle | None = None
    job: Job | None = None


class Calls:
    def __init__(
        self,
        speaker: Speaker,
        journal: Journal,
        control: Control,
        reporter: Reporter,
        inbox: Inbox,
    ) -> None:
        self._tools = speaker.tools
        self._most_running = speaker.agent.max_parallel_tools
        self._speaker = speaker
        self._journal = journal
        self._control = control
        self._reporter = reporter
        self._inbox = inbox
        self._announced: list[_Announced] = []
        self._running = 0
        self._left: list[_Announced] = []
        """Stopped ahead of a pause."""

    async def run(self) -> None:
        """Returns when every call has a result, or the loop is to pause."""
        if self._reporter.via and self._speaker.hooks.call:
            self._control.is_held_up = self._is_held_up
        for open_call in list(self._journal.conversation.open_calls.values()):
            if open_call.edited_args is not None:  # first, so that a better answer finds its request open
                each = _Announced(open_call)
                if isinstance(ready := self._check(each), Outcome):
                    await self._reopen(each, ready)
        for group in self._groups():
            await self._reporter.catch_up()
            await self._inbox.store_answers()
            if self._control.pausing:
                break
            for open_call in group:
                self._announce(_Announced(open_call))
            await self._run_announced()
            while self._left and self._take_up_answered():
                await self._run_announced()
            if self._announced or self._left:
                break
        if self._journal.conversation.open_calls:
            await self._ask_ahead()

    async def close(self, *, for_good: bool) -> None:
        """Stop what still runs, keep what has returned, and give every start event its end."""
        self._control.is_held_up = None
        if self._inbox.vetting:
            await self._inbox.stop_vetting()
        if not (self._announced or for_good):
            return
        try:
            await self._cancel([each.job for each in self._announced if each.job], for_good=for_good)
            if for_good and self._journal.usable:  # or a client's tool that has run would count as not run
                with suppress(Ended):
                    await self._inbox.store_answers(is_last=True)
            for each in self._announced.copy():
                outcome = (each.job and each.job.outcome) or (for_good and abandoned(each.open_call))
                if outcome and self._journal.usable:
                    await self._finish(each, outcome)
        finally:
            for each in self._announced.copy():
                self._end_as_paused(each)

    def _groups(self) -> Iterator[list[OpenCall]]:
        """Each call alone, but for neighbours that may run together."""
        group: list[OpenCall] = []
        for open_call in list(self._journal.conversation.open_calls.values()):
            if group and not (self._is_parallel(group[-1]) and self._is_parallel(open_call)):
                yield group
                group = []
            group.append(open_call)
        yield group

    def _is_parallel(self, open_call: OpenCall) -> bool:
        tool = self._tools.by_name.get(open_call.call.name)
        return tool is not None and tool.parallel

    def _announce(self, each: _Announced) -> None:
        call = each.open_call.call
        self._announced.append(each)
        self._reporter.emit(
            ToolExecutionStart(call.id, call.name, copy_json(call.args), **self._reporter.scope)
        )

    async def _run_announced(self) -> None:
        """Until each has a result or, if the loop is to pause, waits for an answer."""
        control = self._control
        while True:
            for each in self._announced.copy():
                if each.job:
                    await self._look_after(each, each.job)
            for each in self._announced.copy():
                if not each.job:
                    await self._advance(each)
            if not self._announced:
                return
            if control.is_held_up and control.would_pause:
                control.notify_callers()  # one of their tools may be in the way
            if not control.would_pause:
                await control.news()
            elif not self._inbox.vetting and all(
                not each.job or each.job.can_be_left for each in self._announced
            ):
                await self._reporter.catch_up()  # the reader may answer at once
                if not control.answers:
                    return
            elif self._in_the_way():
                await self._wait_or_make_way()
            else:
                await control.news()
            await self._inbox.store_answers(beside_tools=self._running > 0)

    def _take_up_answered(self) -> bool:
        """Start those again that were stopped ahead of the pause, and have got their answer since."""
        is_waiting = self._journal.conversation.is_waiting
        answered = [each for each in self._left if not is_waiting(each.open_call.call.id)]
        if self._control.pausing or not answered:
            return False
        for each in answered:
            self._left.remove(each)
            self._announce(_Announced(each.open_call))
        return True

    def _is_held_up(self) -> bool:
        return self._running > 0 and not any(each.job and each.job.is_at_work for each in self._announced)

    def _in_the_way(self) -> list[tuple[_Announced, Job]]:
        """The tools that wait for an answer, if all else is in the hooks, and so may wait for a lock of theirs."""
        if not self._is_held_up():
            return []
        answered = self._inbox.callers_with_a_result_in_the_hooks()
        return [
            (each, each.job)
            for each in self._announced
            if each.job and each.job.can_be_left and each.open_call.call.id not in answered
        ]

    async def _wait_or_make_way(self) -> None:
        """If nothing moves, stop those tools now, which the pause would stop anyway."""
        is_overdue = False

        def ring() -> None:
            nonlocal is_overdue
            is_overdue = True
            self._control.notify()

        alarm = asyncio.get_running_loop().call_later(_SECONDS_IN_HOOKS, ring)
        try:
            await self._control.news()
        finally:
            alarm.cancel()
        if not is_overdue:
            return
        await self._reporter.catch_up()  # the reader may still answer
        waiting = [] if self._inbox.ready() else self._in_the_way()
        await self._cancel([job for _, job in waiting], for_good=False)
        for each, job in waiting:
            if job.outcome:
                await self._finish(each, job.outcome)
            else:
                self._left.append(each)
                self._end_as_paused(each)

    async def _advance(self, each: _Announced) -> None:
        open_call, ready = each.open_call, self._check(each)
        if isinstance(ready, Outcome):
            if await self._reopen(each, ready):
                return await self._advance(each)
            return await self._finish(each, ready)
        tool, args = ready
        if isinstance(answer := open_call.answer, ToolResult):
            await self._finish(
                each, await returned(tool, open_call.call, args, answer, self._reporter.loop_id)
            )
        elif kind := await self._needs(each, tool, args):
            await self._request(each, kind)
            if tool.is_client and tool.timeout is not None and open_call.call.id not in self._inbox.vetting:
                await self._time_client(each, tool.timeout)
        elif not self._control.pausing and self._running != self._most_running:
            await self._start(each, tool, args)
        return None

    def _check(self, each: _Announced) -> tuple[AnyTool, dict[str, object]] | Outcome:
        """The tool and its arguments, or why the call cannot run."""
        open_call, call = each.open_call, each.open_call.call
        tool = self._tools.by_name.get(call.name)
        if open_call.is_denied or (open_call.state == "started" and not (tool and tool.idempotent)):
            return abandoned(open_call)
        if tool is None:
            names = ", ".join(self._tools.by_name) or "none"
            return failure(call, "unknown_tool", f"There is no tool {call.name}. The tools are: {names}.")
        if open_call.is_for_client not in (None, tool.is_client):
            return failure(call, "unknown_tool", f"The tool {call.name} has been replaced since this call.")
        if tool.hands_over_to and self._journal.conversation.agent_id != self._speaker.agent.agent_id:
            return failure(call, "not_run", "The conversation has been handed over already.")
        args = each.args
        if args is None or open_call.edited_args is not None:
            checked = check_arguments(tool, open_call.to_run)
            if isinstance(checked, Outcome):
                return checked
            args = checked
        each.args = None if open_call.edited_args is not None else args
        return tool, args

    async def _reopen(self, each: _Announced, refusal: Outcome) -> bool:
        """Ask again if it is the approver's edit that is invalid. Whoever stored it may not have known the tool."""
        open_call, issue = each.open_call, refusal.issue
        is_edit = open_call.state == "answered" and open_call.edited_args is not None
        if not (is_edit and issue and issue.reason in ("invalid_arguments", "tool_error")):
            return False
        self._reporter.report(invalid_edit(refusal))
        await self._journal.write(self._asked(open_call, 0, self._request_for(open_call.call, "approval")))
        each.has_shown_request = False
        return True

    async def _needs(self, each: _Announced, tool: AnyTool, args: dict[str, object]) -> RequestKind | None:
        """What must be answered before this call can go on."""
        state, rule = each.open_call.state, tool.needs_approval
        if state in ("answered", "started") or each.is_cleared:
            return None
        if tool.is_client:
            return "client_tool"
        if state == "new" and callable(rule):
            rule = await self._reporter.consult(
                "needs_approval",
                rule,
                tool_context(each.open_call, self._speaker.options, self._reporter.loop_id),
                args,
            )
            each.is_cleared = not rule
        return "approval" if rule or state == "asked" else None

    async def _request(self, each: _Announced, kind: RequestKind) -> None:
        if not each.has_shown_request:
            await self._ask(each.open_call, 0, self._request_for(each.open_call.call, kind))
            each.has_shown_request = True

    def _request_for(self, call: ToolCall, kind: RequestKind) -> ToolActionRequest:
        return self._reporter.request(
            kind, call.id, call.name, call.args, None, self._tools.by_name[call.name].approver
        )

    async def _ask(self, open_call: OpenCall, position: int, request: ToolActionRequest) -> None:
        asked = open_call.asked.get(position)
        if not asked or asked.request.call_id != request.call_id:
            await self._journal.write(self._asked(open_call, position, request))
        self._reporter.emit(detached(open_call.asked[position].request))

    def _asked(self, open_call: OpenCall, position: int, request: ToolActionRequest) -> Asked:
        """With what a process that lacks the agent must know to take an answer."""
        record = Asked(open_call.call.id, position, request)
        record.middleware = self._speaker.hooks.on_answer(is_result=request.kind == "client_tool")
        if request.kind == "approval":
            schema = self._tools.by_name[request.name].spec.parameters
            record.parameters = dict(schema) if len(encode(schema)) <= _STORED_SCHEMA_BYTES else None
        return record

    async def _time_client(self, each: _Announced, timeout: float) -> None:
        left = each.open_call.asked[0].at + timeout - time.time()
        if left <= 0:
            text = f"The application did not answer within {timeout} s. The call may have taken effect."
            await self._finish(each, failure(each.open_call.call, "timeout", text))
        else:
            if each.alarm:
                each.alarm.cancel()
            each.alarm = asyncio.get_running_loop().call_later(left, self._control.notify)

    async def _start(self, each: _Announced, tool: AnyTool, args: dict[str, Any]) -> None:
        open_call, is_restart = each.open_call, each.open_call.state == "started"
        self._control.check()
        await self._journal.write(CallStarted(open_call.call.id))
        if self._control.stopping and not is_restart:
            return await self._finish(each, failure(open_call.call, "not_run", "The call was not run."))
        self._control.check()
        each.job = Job(tool, open_call, args, self._speaker, self._journal, self._control, self._reporter)
        self._running += 1
        return None

    async def _look_after(self, each: _Announced, job: Job) -> None:
        """Store a running tool's outcome, or see to its questions."""
        if job.task.done():
            return await self._finish(each, job.final_outcome())
        for question in job.questions.copy():
            with suppress(InvalidStateError):  # the tool has stopped waiting
                if answer := each.open_call.answers.get(question.request.call_id):
                    question.answer.set_result(answer)
                elif self._control.would_pause and not job.tool.idempotent:
                    question.answer.set_exception(ToolError(CANNOT_WAIT))
            if question.answer.done():
                job.questions.remove(question)
            elif not question.is_shown:
                job.set_clock(running=False)
                await self._ask(each.open_call, question.position, question.request)
                question.is_shown = True
        if job.sub_agents:
            job.sub_agents.wake_answered()
        job.set_clock(
            running=not (job.questions or self._journal.conversation.is_waiting(each.open_call.call.id))
        )
        return None

    async def _ask_ahead(self) -> None:
        """Before a pause, ask what the turn's later calls will need, so that one reply can answer them all."""
        seen = {each.open_call.call.id for each in (*self._announced, *self._left)}
        await self.close(for_good=False)
        for open_call in list(self._journal.conversation.open_calls.values()):
            each = _Announced(open_call)
            if open_call.call.id in seen:
                continue
            if isinstance(ready := self._check(each), Outcome) and await self._reopen(each, ready):
                ready = self._check(each)
            if isinstance(ready, Outcome):
                continue
            if kind := await self._needs(each, *ready):
                self._announce(each)
                await self._request(each, kind)
                await self.close(for_good=False)

    async def _finish(self, each: _Announced, outcome: Outcome) -> None:
        message, reporter = outcome.message, self._reporter
        if outcome.issue:
            reporter.report(outcome.issue)
        if each.job:
            message = each.open_call.with_approval(message)
        tool = None if message.is_error else self._tools.by_name.get(message.name)
        successor = tool.hands_over_to if tool else None
        await self._journal.write(
            CallFinished(message, tool is not None and tool.ends_loop),
            *([HandOver(successor)] if successor else ()),
        )
        result, files = copy_json(message.result), list(message.files) or ()
        self._end(
            each,
            ToolExecutionEnd(
                message.call_id, message.name, result, message.is_error, files=files, **reporter.scope
            ),
        )
        if successor:
            reporter.emit(HandedOver(successor, **reporter.scope))

    def _end_as_paused(self, each: _Announced) -> None:
        call = each.open_call.call
        self._end(each, ToolExecutionEnd(call.id, call.name, paused=True, **self._reporter.scope))

    def _end(self, each: _Announced, event: ToolExecutionEnd) -> None:
        if each.job:
            each.job.mute()
            self._running -= 1
        if each.alarm:
            each.alarm.cancel()
        self._announced.remove(each)
        self._reporter.emit(event)

    async def _cancel(self, jobs: list[Job], *, for_good: bool) -> None:
        for _ in range(3):
            if not (jobs := [job for job in jobs if not job.task.done()]):
                return
            for job in jobs:
                job.cancel(for_good=for_good)
            try:
                await asyncio.wait([job.task for job in jobs], timeout=_CANCEL_GRACE)
            except asyncio.CancelledError:
                self._control.absorb_cancellation()
        for job in jobs:
            if not job.task.done():
                logger.error("The tool %s ignores cancellation, and is left running.", job.tool.name)
