"""Storing what the application sends to a running loop: answers and steering. The first stored answer wins.

An edit or a client's result for a sub-agent is looked at with that agent's tools and middleware, before it is stored.
"""

from contextlib import suppress

from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.json import scrub
from .._context import LoopContext
from .._events import Answer, Steer, SteerApplied, ToolResult
from .._log.calls import OpenCall
from .._log.conversation import nested
from .._log.journal import CallEnded, Journal
from .._tools.invoke import check_arguments
from .._tools.results import Outcome
from ..ai import Issue, ToolCall, ToolResultMessage, UserMessage
from ..records import Answered, Steered
from .control import Control, Refused
from .hooks import around_call, vetted_input, within_grace
from .reporter import Reporter
from .settings import Steering
from .speaker import Speaker, Team

_WITHHELD = "[withheld]"


class Inbox:
    def __init__(self, control: Control, journal: Journal, reporter: Reporter, team: Team) -> None:
        self._control = control
        self._journal = journal
        self._reporter = reporter
        self._team = team

    async def store_answers(self, *, is_last: bool = False) -> None:
        answers = self._control.answers
        if self._reporter.via or is_last:
            self._take_held()
        while answers:
            answer, was_known = answers[0]
            problem = await self._store_answer(answer, is_last) if was_known else unmatched(answer)
            answers.popleft()
            if problem:
                self._reporter.report(problem)

    def _take_held(self) -> None:
        """A sub-agent takes those for its own calls, and the outermost loop what is left at its end."""
        control, open_calls = self._control, self._journal.conversation.open_calls
        control.askers.update(dict.fromkeys(open_calls, self._team.speaker))
        own = {request.call_id for each in open_calls.values() for request in each.pending}
        for answer in reversed(control.held.copy()):
            if answer.call_id in own or not self._reporter.via:
                control.answers.appendleft((answer, True))
        control.held[:] = [each for each in control.held if self._reporter.via and each.call_id not in own]

    async def _store_answer(self, answer: Answer, is_last: bool) -> Issue | None:
        speaker, held = self._team.speaker, self._control.held
        for path, open_call in self._journal.conversation.all_open_calls():
            tool = None if path else speaker.tools.by_name.get(open_call.call.name)
            if not open_call.takes(answer, tool.is_client if tool else None):
                continue
            if path and (asker := self._control.askers.get(open_call.call.id)):
                speaker, tool = asker, asker.tools.by_name.get(open_call.call.name)
            elif path:
                is_result = isinstance(answer, ToolResult)
                lacks_hooks = is_result and any(
                    each.middleware > len(speaker.hooks.call) for each in open_call.asked.values()
                )
                is_edit = getattr(answer, "args", None) is not None
                if not is_last and (
                    lacks_hooks or is_edit or any(each.call_id == answer.call_id for each in held)
                ):
                    held.append(answer)
                    return None
                if lacks_hooks:
                    text = "The loop ended before the sub-agent's middleware saw this result. Push it again."
                    return replace(unmatched(answer), message=text)
            if isinstance(answer, ToolResult):
                answer = await self._vetted_result(speaker, open_call, answer)
            elif tool and answer.approved and answer.args is not None:
                checked = check_arguments(tool, replace(open_call.call, args=answer.args))
                if isinstance(checked, Outcome):
                    return invalid_edit(checked)
            with suppress(CallEnded):
                await self._journal.write(nested(path, Answered(open_call.call.id, answer)))
                self._control.notify_all()
                return None
            break
        return unmatched(answer)

    async def _vetted_result(self, speaker: Speaker, open_call: OpenCall, answer: ToolResult) -> ToolResult:
        """A client has run its tool already, so middleware sees the result here, before it is stored."""
        if not speaker.hooks.call:
            return answer
        asked = next((each for each in open_call.pending if each.call_id == answer.call_id), None)
        call = ToolCall(answer.call_id, asked.name, asked.args) if asked else open_call.call

        async def answered() -> Outcome:
            return Outcome(
                ToolResultMessage(call.id, call.name, answer.result, answer.is_error, files=answer.files)
            )

        outcome = await self._reporter.consult_hooks(
            around_call, speaker.hooks, speaker.context(), call, answered
        )
        message = outcome.message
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
                    del queue[0]
                    if id is not None:  # or its sender would offer it to every later loop
                        await self._journal.write(Steered("", id))
                    raise
                await self._journal.write(Steered(text, id))
                self._reporter.emit(SteerApplied(text, id, **self._reporter.scope))
            del queue[0]

    async def undelivered(self) -> list[str]:
        """It is shown and stored too, so it passes the middleware."""
        texts, speaker = [], self._team.speaker
        for steer in self._control.steering:
            if steer.id not in self._journal.conversation.steering_ids:
                texts.append(_WITHHELD if speaker.hooks.input else steer.text)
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
