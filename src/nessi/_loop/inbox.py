"""Storing what the application sends to a running loop: answers and steering. The first stored answer wins.

An edit or a client's result for a sub-agent is looked at with that agent's tools and middleware, before it is stored.
"""

import asyncio
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.json import scrub
from .._base.sync import finished
from .._context import LoopContext
from .._events import Answer, Steer, SteerApplied, ToolResult
from .._log.calls import WITHHELD, OpenCall, hooks_needed
from .._log.conversation import Conversation, nested
from .._log.journal import CallEnded, Journal
from .._tools.invoke import check_arguments
from .._tools.results import Outcome, abandoned
from ..ai import Issue, ToolCall, ToolResultMessage, UserMessage
from ..records import Answered, CallFinished, Steered
from .control import Control, Refused
from .hooks import around_call, vetted_approval, vetted_input, within_grace
from .reporter import Reporter
from .settings import Steering
from .speaker import Speaker, Team
from .tool_events import may_change_result, reentered


class Inbox(Struct, eq=False):
    _control: Control
    _journal: Journal
    _reporter: Reporter
    _team: Team
    vetting: dict[str, tuple[Answer, asyncio.Task[Outcome]]] = {}
    """By call, the clients' results that pass the hooks in a task. Each stays among the answers until it is stored."""

    async def store_answers(self, *, is_last: bool = False, beside_tools: bool = False) -> None:
        """`beside_tools` says that tools are running. A hook may wait for one of them, so the loop must not wait."""
        answers, desk = self._control.answers, self._control.desk
        if desk and desk.reading:
            await desk.settle()
            if not is_last:
                self._control.check()
        if self._reporter.via or is_last:
            self._take_held()
        while answers and (ready := self.ready()):
            # Letters go first, since `store.push` has told their senders that they count.
            index = next((i for i in ready if desk and desk.token_of(answers[i][0])), ready[0])
            answer, was_known = answers[index]
            was_vetted = answer.call_id in self.vetting
            problem = (
                await self._store_answer(answer, is_last, beside_tools) if was_known else unmatched(answer)
            )
            if was_vetted:
                del self.vetting[answer.call_id]
            elif answer.call_id in self.vetting:
                continue
            del answers[index]
            await self._conclude(answer, problem)

    def ready(self) -> list[int]:
        """The positions of the answers that wait neither for the hooks, nor behind one that does."""
        return [
            index
            for index, (answer, _) in enumerate(self._control.answers)
            if not (first := self.vetting.get(answer.call_id)) or (first[0] is answer and first[1].done())
        ]

    def callers_with_a_result_in_the_hooks(self) -> set[str]:
        """The calls whose sub-agents can go on as soon as the hooks return."""
        calls = self._journal.conversation.all_open_calls() if self.vetting else ()
        return {path[0][0] for path, each in calls if path and each.call.id in self.vetting}

    async def stop_vetting(self) -> None:
        """The results still wait, so they pass the hooks again before the loop ends."""
        tasks = [task for _, task in self.vetting.values()]
        self.vetting.clear()
        for task in tasks:
            task.cancel()
        try:
            await finished(tasks)
        except asyncio.CancelledError:
            self._control.absorb_cancellation()

    async def store_waiting_answers(self) -> None:
        """Those for a loop that new input is about to supersede."""
        for answer in self._control.desk.answers() if self._control.desk else ():
            await self._store_answer(answer, is_last=True)

    async def _conclude(self, answer: Answer, problem: Issue | None) -> None:
        if (desk := self._control.desk) and desk.token_of(answer):
            is_open = self._journal.conversation.request_for(answer)
            if is_open and not (problem and problem.reason == "invalid_edit"):
                return  # its letter stays until the sub-agent has seen it
            await desk.done_with(answer)
        if problem:
            self._reporter.report(problem)

    def _take_held(self) -> None:
        """A sub-agent takes those for its own calls, and the outermost loop what is left at its end."""
        control, open_calls = self._control, self._journal.conversation.open_calls
        control.askers.update(dict.fromkeys(open_calls, self._team.speaker))
        own = {request.call_id for each in open_calls.values() for request in each.pending}
        for answer in reversed(control.held.copy()):
            if answer.call_id in own or not self._reporter.via:
                control.answers.insert(0, (answer, True))
        control.held[:] = [each for each in control.held if self._reporter.via and each.call_id not in own]

    async def _store_answer(self, answer: Answer, is_last: bool, beside_tools: bool = False) -> Issue | None:
        speaker, held = self._team.speaker, self._control.held
        token = self._control.desk.token_of(answer) if self._control.desk else None
        for path, open_call in self._journal.conversation.all_open_calls():
            tool = None if path else speaker.tools.by_name.get(open_call.call.name)
            if not open_call.takes(answer, tool.is_client if tool else None):
                is_edited = open_call.call.id == answer.call_id and open_call.edited_args is not None
                if is_edited and path and not (is_last or answer.call_id in self._control.askers):
                    held.append(answer)  # the stored edit may prove invalid
                    return None
                continue
            if path and (asker := self._control.askers.get(open_call.call.id)):
                speaker, tool = asker, asker.tools.by_name.get(open_call.call.name)
            elif path:
                is_result = isinstance(answer, ToolResult)
                lacks_hooks = hooks_needed(open_call, answer) > speaker.hooks.on_answer(is_result=is_result)
                is_edit = getattr(answer, "args", None) is not None
                if not is_last and (
                    lacks_hooks or is_edit or any(each.call_id == answer.call_id for each in held)
                ):
                    held.append(answer)
                    return None
                if lacks_hooks:
                    text = "The loop ended before the sub-agent's middleware saw this answer. Push it again."
                    return replace(unmatched(answer), message=text)
            if isinstance(answer, ToolResult):
                if not (result := await self._vetted_result(speaker, open_call, answer, beside_tools)):
                    return None
                answer = result
            elif speaker.hooks.input and (answer.reason or answer.args):
                vetted = await self._reporter.consult_hooks(
                    vetted_approval, speaker.hooks, speaker.context(), open_call.call, answer
                )
                if isinstance(vetted, Outcome):
                    return invalid_edit(vetted)
                answer = vetted
            if tool and not isinstance(answer, ToolResult) and answer.approved and answer.args is not None:
                checked = check_arguments(tool, replace(open_call.call, args=answer.args))
                if isinstance(checked, Outcome):
                    return invalid_edit(checked)
            with suppress(CallEnded):
                await self._journal.write(nested(path, Answered(open_call.call.id, answer, token)))
                self._control.notify_all()
                return None
            break
        return unmatched(answer)

    async def _vetted_result(
        self, speaker: Speaker, open_call: OpenCall, answer: ToolResult, beside_tools: bool
    ) -> ToolResult | None:
        """A client has run its tool already, so middleware sees the result here. None if that goes on in a task."""
        if not speaker.hooks.call:
            return answer
        asked = next((each for each in open_call.pending if each.call_id == answer.call_id), None)
        call = ToolCall(answer.call_id, asked.name, asked.args) if asked else open_call.call

        async def answered() -> Outcome:
            return Outcome(
                ToolResultMessage(call.id, call.name, answer.result, answer.is_error, files=answer.files)
            )

        hooks = speaker.hooks.call
        if call.id != open_call.call.id:  # a question, whose tool is still inside these hooks
            hooks = [partial(reentered, hook) for hook in hooks if may_change_result(hook)]
        vet = partial(around_call, hooks, speaker.context(), call, answered, has_run=True)
        if started := self.vetting.get(call.id):
            message = (await self._reporter.consult_hooks(asyncio.wait_for, started[1], None)).message
        elif beside_tools and call.id == open_call.call.id and not self._control.stopping:
            task = asyncio.Task(vet(), name="nessi-client-result")
            task.add_done_callback(lambda _: self._control.notify())
            self.vetting[call.id] = answer, task
            return None
        else:
            message = (await self._reporter.consult_hooks(vet)).message
        return ToolResult(call.id, message.result, message.is_error, message.files)

    async def store_steering(self) -> None:
        """A message leaves the queue only once it is stored, so that a failed write leaves it undelivered."""
        queue = self._control.steering
        while queue:
            id = queue[0].id
            if id not in self._journal.conversation.steering_ids and queue[0].text.strip():
                try:
                    text = await self._vetted(queue[0])
                except Refused:
                    refused = queue.pop(0)
                    if id is not None:  # or its sender would offer it to every later loop
                        await self._journal.write(Steered("", id))
                    await self.done_with([refused])
                    raise
                await self._journal.write(Steered(text, id))
                self._reporter.emit(SteerApplied(text, id, **self._reporter.scope))
            await self.done_with([queue.pop(0)])

    async def done_with(self, steering: list[Steer]) -> None:
        if self._control.desk and steering:
            await self._control.desk.done_with(*steering)

    async def left_over(self, *, keeps_letters: bool) -> list[Steer]:
        """The steering that an end gives back. What came through the store waits, if the loop is to go on."""
        queue, desk = self._control.steering, self._control.desk
        if not desk or self._reporter.via:
            return queue
        await desk.look_again()
        own = [each for each in queue if not desk.token_of(each)]
        return own if keeps_letters else [*desk.steering(own=False), *own, *desk.steering(own=True)]

    async def undelivered(self, steering: list[Steer]) -> list[str]:
        """It is shown and stored too, so it passes the middleware."""
        texts, speaker = [], self._team.speaker
        for steer in steering:
            if steer.id not in self._journal.conversation.steering_ids:
                texts.append(WITHHELD if speaker.hooks.input else steer.text)
                if speaker.hooks.input:
                    with suppress(Exception):
                        message = UserMessage(steer.text)
                        texts[-1] = (
                            await within_grace(vetted_input, speaker.hooks, speaker.context(), message)
                        ).text
        return texts

    async def _vetted(self, steer: Steer) -> str:
        speaker, text = self._team.speaker, scrub(steer.text)
        if not speaker.hooks.input:
            return text
        return (
            await self._reporter.consult_hooks(
                vetted_input, speaker.hooks, speaker.context(), UserMessage(text)
            )
        ).text


def closing_records(conversation: Conversation) -> list[CallFinished]:
    return [CallFinished(abandoned(call).message) for call in conversation.open_calls.values()]


def unmatched(answer: Answer) -> Issue:
    text = f"No open call waits for this {answer.type}, so it was dropped."
    return Issue("tool_execution_error", text, reason="unmatched_answer", call_id=answer.call_id)


def invalid_edit(refusal: Outcome) -> Issue:
    assert refusal.issue
    text = f"The edited arguments were not taken, and the request stays open. {refusal.issue.message}"
    return replace(refusal.issue, message=text, reason="invalid_edit")


async def ask_steering(callback: Steering, context: LoopContext[object]) -> list[Steer]:
    found = await settled(callback(context))
    messages = [found] if isinstance(found, str | Steer) else found or ()
    return [each if isinstance(each, Steer) else Steer(each) for each in messages]
