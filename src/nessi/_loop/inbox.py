"""Storing what the application sends to a running loop: answers and steering. The first stored answer wins."""

from .._base.callbacks import settled
from .._base.json import scrub
from .._context import LoopContext
from .._events import Answer, Steer, SteerApplied
from .._log.journal import Journal
from .._tools.definition import Toolset
from ..ai import Issue
from ..records import Answered, Steered
from .control import Control
from .reporter import Reporter
from .settings import Steering


class Inbox:
    def __init__(self, control: Control, journal: Journal, reporter: Reporter) -> None:
        self._control = control
        self._journal = journal
        self._reporter = reporter

    async def store_answers(self, tools: Toolset) -> None:
        while self._control.answers:
            answer, was_known = self._control.answers.popleft()
            for open_call in self._journal.conversation.open_calls.values() if was_known else ():
                tool = tools.by_name.get(open_call.call.name)
                if open_call.takes(answer, tool.is_client if tool else None):
                    await self._journal.write(Answered(open_call.call.id, answer))
                    break
            else:
                self.drop(answer)

    def drop(self, answer: Answer) -> None:
        text = f"No open call waits for this {answer.type}, so it was dropped."
        self._reporter.report(
            Issue("tool_execution_error", text, reason="unmatched_answer", call_id=answer.call_id)
        )

    async def store_steering(self) -> None:
        """A message leaves the queue only once it is stored, so that a failed write leaves it undelivered."""
        queue = self._control.steering
        while queue:
            text, id = scrub(queue[0].text), queue[0].id
            if id not in self._journal.conversation.steering_ids and text.strip():
                await self._journal.write(Steered(text, id))
                self._reporter.emit(SteerApplied(text, id, **self._reporter.scope))
            del queue[0]

    def undelivered(self) -> list[str]:
        stored = self._journal.conversation.steering_ids
        return [steer.text for steer in self._control.steering if steer.id not in stored]


async def ask_steering(callback: Steering, context: LoopContext[object]) -> list[Steer]:
    found = await settled(callback(context))
    messages = [found] if isinstance(found, str | Steer) else found or ()
    return [each if isinstance(each, Steer) else Steer(each) for each in messages]
