"""Whether a loop has its answer. With an output, each candidate is validated and checked once.

The log shows the verdict: a rejected candidate is followed by a correction, and an accepted one by the loop's end.
So a resume never judges a candidate twice, and judges one that has no verdict without asking the model again.
"""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from .._base.callbacks import settled
from .._base.json import copy_json, encode, scrub
from .._context import LoopContext
from .._errors import Blocked
from .._log.calls import WITHHELD
from .._log.journal import Journal
from .._log.loops import LoopState
from .._output.goal import Check, Goal, Rejected, submissions
from .._output.types import output_type
from ..ai import Issue, NessiError, ToolResultMessage
from ..records import Steered
from .control import Ended
from .hooks import vetted_text
from .reporter import Reporter
from .speaker import Speaker


class Judge(Struct, eq=False):
    _loop: LoopState
    _journal: Journal
    _reporter: Reporter
    value: object = None
    data: object = None
    """The accepted answer, as the application gets it and as it is stored."""
    complaint: str | None = None
    """What was wrong with the last candidate, if the loop gave up on it."""
    _accepted_at: int = -1

    async def has_answer(self, speaker: Speaker) -> bool:
        conversation, loop, goal = self._journal.conversation, self._loop, speaker.goal
        # A cancelled loop stores its steering before the results of the calls that were open.
        for message in reversed(conversation.messages):
            if message.role == "user":
                return False
            if message.role == "assistant":
                break
        if loop.result:
            self.data, self.value = loop.result.result, typed_result(self._author(speaker), loop.result)
            return True
        if goal is None:
            return conversation.answered
        if not (
            loop.turns and loop.turns[-1].message and (conversation.answered or submissions(loop.turns[-1]))
        ):
            return False
        if loop.complaint:  # the loop had given up on this one
            await self._journal.write(Steered(loop.complaint, correction="afresh"))
            return False
        try:
            if self._accepted_at != len(conversation.messages):
                await self._accept(goal, speaker)
        except Rejected as rejection:
            await self._correct(goal, rejection)
            return False
        return True

    def replay(self, speaker: Speaker, stored: object) -> object:
        """The output of a loop that has stopped. It is validated again, but not checked."""
        speaker = self._author(speaker)
        loop, goal = self._loop, speaker.goal
        if loop.result:
            return typed_result(speaker, loop.result)
        if goal is None:
            return copy_json(stored)
        with self._reporter.calling("output"):
            try:
                has_none = stored is None and bool(loop.turns and loop.turns[-1].message)
                return goal.type.validate(
                    goal.candidate(loop.turns[-1], with_tools=False) if has_none else stored
                )
            except (ValueError, Rejected) as error:
                text = f"This loop has ended with an answer that does not fit this output: {error}"
        self._reporter.report(Issue("provider_error", text, reason="invalid_output"))
        raise Ended("error")

    def _author(self, speaker: Speaker) -> Speaker:
        """Who wrote the loop's last reply. Another member of the team may have the conversation by now."""
        message = self._loop.turns[-1].message if self._loop.turns else None
        return speaker.team.member(message.agent_id) if message else speaker

    async def _accept(self, goal: Goal, speaker: Speaker) -> None:
        data = goal.candidate(self._loop.turns[-1], with_tools=speaker.has_tools)
        with self._reporter.calling("output"):  # a type's validators are the application's code
            try:
                value, problem = goal.type.validate(data), None
            except ValueError as error:
                value, problem = None, str(error)
        if problem is None and goal.check:
            problem = await self._reporter.consult(
                "check", _complaint_of, goal.check, speaker.context(), value
            )
            if problem and problem.strip() and speaker.hooks.input:
                problem = await self._reporter.consult_hooks(_vetted_complaint, speaker, problem)
        if problem is not None:
            raise goal.invalid(problem, with_tools=speaker.has_tools)
        self.data, self.value, self._accepted_at = data, value, len(self._journal.conversation.messages)

    async def _correct(self, goal: Goal, rejection: Rejected) -> None:
        complaint, kind = scrub(str(rejection)), rejection.kind
        if kind == "cut_off" or self._loop.corrections.count(kind) >= goal.retries:
            reason = "max_tokens" if kind == "cut_off" else "invalid_output"
            self._reporter.report(Issue("provider_error", scrub(rejection.problem), reason=reason))
            self.complaint = complaint
            raise Ended("error")
        self._reporter.report(Issue("provider_error", complaint, retryable=True, reason="corrected"))
        await self._journal.write(Steered(complaint, correction=kind))


async def _complaint_of(check: Check, ctx: LoopContext[Any], value: object) -> str | None:
    complaint = await settled(check(ctx, value))
    if not isinstance(complaint, str | None):  # True or False could mean either
        raise NessiError(f"it must return None or a complaint as text, not {type(complaint).__name__}.")
    return complaint or None


async def _vetted_complaint(speaker: Speaker, complaint: str) -> str:
    """A check has `deps`, which no hook has seen. The answer is rejected even if the words are blocked."""
    try:
        return await vetted_text(speaker.hooks, speaker.context(), complaint)
    except Blocked:
        return WITHHELD


def typed_result(speaker: Speaker, message: ToolResultMessage) -> object:
    """A stored result as its tool's type or else the loop's, so that a live loop and a replay give the same."""
    tool = speaker.tools.by_name.get(message.name)
    with suppress(ValueError):
        if tool and tool.result_type is not None:
            return output_type(tool.result_type).validate(message.result)
        if tool and tool.signature and tool.signature.output:
            return tool.signature.output.validate_json(encode(message.result))
        if speaker.goal:
            return speaker.goal.type.validate(message.result)
    return copy_json(message.result)
