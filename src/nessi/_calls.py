"""A turn's tool calls, from the stored reply to their stored results.

A call starts only after its start is in the log, and that is written only after its approval is.
So a started call without a result may have run, and only an idempotent one is started again.
"""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import suppress

from ._answers import store_answers
from ._callbacks import settled
from ._conversation import OpenCall
from ._copies import detached
from ._errors import ToolError
from ._events import (
    ApprovalResponse,
    RequestKind,
    ToolActionRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolResult,
)
from ._invoke import check_arguments, crashed, returned
from ._job import Job
from ._results import Outcome, abandoned, failure
from ._run import Run, logger
from ._tools import AnyTool
from .ai._json import copy_json
from .records import Asked, CallFinished, CallStarted

_CANCEL_GRACE = 5
_CANNOT_WAIT = (
    "This tool asked a question while the loop was to pause, and cannot be started again later. Ask before it "
    'starts with needs_approval=, allow a restart with idempotent=True, or run with on_request="wait".'
)


class Calls:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._jobs: list[Job] = []  # those between their start and end events
        self._running = 0

    async def run(self) -> None:
        """Returns when every call has a result, or the loop is to pause."""
        run = self._run
        for group in self._groups():
            await run.catch_up()
            await store_answers(run)
            if run.control.pausing:
                break
            for open_call in group:
                self._announce(open_call)
            await self._see_through()
            if self._jobs:
                break
        if run.conversation.open_calls:
            await self._ask_ahead()

    async def close(self, *, for_good: bool) -> None:
        """Stop what still runs, keep what has returned, and give every start event its end."""
        run = self._run
        try:
            await self._cancel([job for job in self._jobs if job.task])
            for job in self._jobs.copy():
                if run.journal.usable and (outcome := job.outcome or (for_good and abandoned(job.open_call))):
                    await self._finish(job, outcome)
        finally:
            for job in self._jobs.copy():
                self._end(job, ToolExecutionEnd(job.call.id, job.call.name, paused=True, **run.scope))

    def _groups(self) -> Iterator[list[OpenCall]]:
        """Each call alone, but for neighbours that may run together."""
        group: list[OpenCall] = []
        for open_call in list(self._run.conversation.open_calls.values()):
            if group and not (self._is_parallel(group[-1]) and self._is_parallel(open_call)):
                yield group
                group = []
            group.append(open_call)
        yield group

    def _is_parallel(self, open_call: OpenCall) -> bool:
        tool = self._run.tools.by_name.get(open_call.call.name)
        return tool is not None and tool.parallel

    def _announce(self, open_call: OpenCall, job: Job | None = None) -> None:
        call, run = open_call.call, self._run
        self._jobs.append(job or Job(run, open_call, run.tools.by_name.get(call.name)))
        run.emit(ToolExecutionStart(call.id, call.name, copy_json(call.args), **run.scope))

    async def _see_through(self) -> None:
        """Drive the announced calls until each has a result or, if the loop is to pause, waits for an answer."""
        run = self._run
        while True:
            for job in self._jobs.copy():
                if job.task:
                    await self._tend(job, job.task)
            for job in self._jobs.copy():
                if not job.task:
                    await self._advance(job)
            if not self._jobs:
                return
            if run.would_pause and all(job.can_be_left for job in self._jobs):
                await run.catch_up()  # the reader may answer at once
                if not run.control.answers:
                    return
            else:
                await run.control.news()
            await store_answers(run)

    async def _advance(self, job: Job) -> None:
        """Take a call that is not running as far as it can go: to a result, a request, or its start."""
        run, call = self._run, job.call
        ready = self._check(job)
        if isinstance(ready, Outcome):
            return await self._finish(job, ready)
        tool, args = ready
        answer = job.open_call.answers.get(call.id)
        if isinstance(answer, ToolResult):
            return await self._finish(job, await returned(tool, call, args, answer, run.loop_id))
        if kind := await self._needs(job, tool, args):
            await self._request(job, kind)
            if tool.is_client and tool.timeout is not None:
                await self._time_client(job, tool.timeout)
        elif not run.control.pausing and self._running != run.agent.max_parallel_tools:
            run.control.check()
            was_started = job.open_call.started
            await run.journal.write(CallStarted(call.id))
            if run.control.stopping and not was_started:
                return await self._finish(job, failure(call, "not_run", "The call was not run."))
            run.control.check()
            job.start(tool, args)
            self._running += 1
        return None

    def _check(self, job: Job) -> tuple[AnyTool, dict[str, object]] | Outcome:
        """The tool and its arguments, or why the call cannot run."""
        call, tool = job.call, job.tool
        answer = job.open_call.answers.get(call.id)
        is_denied = isinstance(answer, ApprovalResponse) and not answer.approved
        if is_denied or (job.open_call.started and not (tool and tool.idempotent)):
            return abandoned(job.open_call)
        if tool is None:
            names = ", ".join(self._run.tools.by_name) or "none"
            return failure(call, "unknown_tool", f"There is no tool {call.name}. The tools are: {names}.")
        asked = job.open_call.asked_before_start
        was_client = isinstance(answer, ToolResult) or (
            asked is not None and asked.request.kind == "client_tool"
        )
        if (answer or asked) and was_client != tool.is_client:
            return failure(call, "unknown_tool", f"The tool {call.name} has been replaced since this call.")
        args = check_arguments(tool, call) if job.args is None else job.args
        if isinstance(args, Outcome):
            return args
        job.args = args
        return tool, args

    async def _needs(self, job: Job, tool: AnyTool, args: dict[str, object]) -> RequestKind | None:
        """What must be answered before this call can go on."""
        open_call = job.open_call
        if open_call.started or job.is_cleared or job.call.id in open_call.answers:
            return None
        if tool.is_client:
            return "client_tool"
        if open_call.asked_before_start:  # once asked, it must be answered
            return "approval"
        if not callable(tool.needs_approval):
            return "approval" if tool.needs_approval else None
        with self._run.calling("needs_approval"), self._run.control.interruptible():
            job.is_cleared = not await settled(tool.needs_approval(job.context, args))
        return None if job.is_cleared else "approval"

    async def _request(self, job: Job, kind: RequestKind) -> None:
        call = job.call
        if not job.announced_request:
            await self._ask(
                job, 0, ToolActionRequest(kind, call.id, call.name, copy_json(call.args), **self._run.scope)
            )
            job.announced_request = True

    async def _ask(self, job: Job, position: int, request: ToolActionRequest) -> None:
        asked = job.open_call.asked.get(position)
        if not asked or asked.request.call_id != request.call_id:
            await self._run.journal.write(Asked(job.call.id, position, request))
        self._run.emit(detached(request))

    async def _time_client(self, job: Job, timeout: float) -> None:
        left = job.open_call.asked[0].at + timeout - time.time()
        if left <= 0:
            text = f"The application did not answer within {timeout} s. The call may have taken effect."
            await self._finish(job, failure(job.call, "timeout", text))
        else:
            if job.alarm:
                job.alarm.cancel()
            job.alarm = asyncio.get_running_loop().call_later(left, self._run.control.notify)

    async def _tend(self, job: Job, task: asyncio.Task[None]) -> None:
        """Store a running tool's outcome, or see to its questions."""
        if task.done():
            outcome = job.outcome or crashed(
                job.call, asyncio.CancelledError() if task.cancelled() else task.exception() or RuntimeError()
            )
            return await self._finish(job, outcome)
        for question in job.questions.copy():
            with suppress(InvalidStateError):  # the tool has stopped waiting
                if answer := job.open_call.answers.get(question.request.call_id):
                    question.answer.set_result(answer)
                elif self._run.would_pause and not (job.tool and job.tool.idempotent):
                    question.answer.set_exception(ToolError(_CANNOT_WAIT))
            if question.answer.done():
                job.questions.remove(question)
            elif not question.announced:
                job.set_clock(running=False)
                await self._ask(job, question.position, question.request)
                question.announced = True
        job.set_clock(running=not job.questions)
        return None

    async def _ask_ahead(self) -> None:
        """Before a pause, ask what the turn's later calls will need, so that one reply can answer them all."""
        run = self._run
        announced = {job.call.id for job in self._jobs}
        await self.close(for_good=False)
        for open_call in list(run.conversation.open_calls.values()):
            job = Job(run, open_call, run.tools.by_name.get(open_call.call.name))
            if open_call.call.id in announced or isinstance(ready := self._check(job), Outcome):
                continue
            if kind := await self._needs(job, *ready):
                self._announce(open_call, job)
                await self._request(job, kind)
                await self.close(for_good=False)

    async def _finish(self, job: Job, outcome: Outcome) -> None:
        run, message = self._run, outcome.message
        if outcome.issue:
            run.report(outcome.issue)
        await run.journal.write(CallFinished(message))
        end = ToolExecutionEnd(
            message.call_id,
            message.name,
            copy_json(message.result),
            message.is_error,
            files=list(message.files) or (),
            **run.scope,
        )
        self._end(job, end)

    def _end(self, job: Job, event: ToolExecutionEnd) -> None:
        job.has_ended = True
        job.drop_questions()
        if job.alarm:
            job.alarm.cancel()
        self._jobs.remove(job)
        self._running -= job.task is not None
        self._run.emit(event)

    async def _cancel(self, jobs: list[Job]) -> None:
        for _ in range(3):
            if not (jobs := [job for job in jobs if job.task and not job.task.done()]):
                return
            for job in jobs:
                job.cancel()
            try:
                await asyncio.wait([job.task for job in jobs if job.task], timeout=_CANCEL_GRACE)
            except asyncio.CancelledError:
                self._run.control.absorb_cancellation()
        for job in jobs:
            if job.task and not job.task.done():
                logger.error("The tool %s ignores cancellation, and is left running.", job.call.name)
