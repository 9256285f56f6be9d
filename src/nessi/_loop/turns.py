"""The loop itself: turn after turn, until the model has answered or something ends it.

Each step asks the log what comes next, so resuming after a pause or a crash is this same code.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from .._base.copies import detached
from .._base.ids import new_id
from .._events import TurnEnd, TurnStart
from .._log.conversation import has_failed
from .._log.journal import Journal
from .._log.loops import LoopState
from .._tools.results import failure
from ..ai import AssistantMessage, Completion, Issue, Request, ToolCall
from ..ai._for_loops import UNFINISHED, Search, declined, notice_of
from ..records import CallFinished, Record, Replied
from .calls import Calls
from .compaction import Compaction
from .control import Control, Ending
from .inbox import Inbox, ask_steering
from .judge import Judge
from .reporter import Reporter
from .requests import Exchange, Requests
from .speaker import Speaker, Team

_MALFORMED_TRIES = 3


@dataclass(eq=False, slots=True)
class Turns:
    team: Team
    loop: LoopState
    judge: Judge
    journal: Journal
    control: Control
    reporter: Reporter
    inbox: Inbox
    requests: Requests
    compaction: Compaction

    async def take(self) -> Ending:
        conversation, control, loop = self.journal.conversation, self.control, self.loop
        if conversation.open_calls:  # left by a pause or a crash
            speaker = self.team.speaker
            await speaker.resolve_tools(self.reporter)
            await self._take_turn(speaker, None)
        search, compacted = None, False
        while not conversation.open_calls:
            speaker = self.team.speaker
            await self._read_inbox(speaker)
            if await self.judge.has_answer(speaker):
                if control.close(unless_steering=True):
                    return "stop"
                continue
            if ending := self._reason_to_end():
                return ending
            await self.requests.require_credits()
            if not compacted and await self.compaction.run_if_due(speaker):
                compacted = True
                continue  # that took time and credits, so look at everything again
            request = await speaker.next_request(self.reporter, is_first=not loop.has_reply)
            search = search or self.requests.search(speaker)
            problem = await self._take_turn(speaker, (request, search))
            if not problem:
                search, compacted = None, False
            elif search.needs_room and await self.compaction.make_room(speaker, search.rounds):
                compacted = True
            else:
                return "context_overflow" if problem.context_overflow else "error"
        await self.reporter.catch_up()
        return "paused"

    async def _read_inbox(self, speaker: Speaker) -> None:
        await self.reporter.catch_up()
        await self.inbox.store_answers()
        if callback := speaker.options.get("steering"):
            for message in await self.reporter.consult("steering", ask_steering, callback, speaker.context()):
                self.control.steer(message)
        await self.inbox.store_steering()

    def _reason_to_end(self) -> Ending | None:
        if self.control.pausing:
            return "paused"
        if self.loop.malformed_streak >= _MALFORMED_TRIES:
            text = f"The model wrote no usable tool call in {_MALFORMED_TRIES} tries."
            self.reporter.report(Issue("provider_error", text, reason="malformed_tool_calls"))
            return "error"
        limit = self.team.leader.max_turns
        return "max_turns" if limit and self.loop.turn_count >= limit else None

    async def _take_turn(self, speaker: Speaker, ask: tuple[Request, Search] | None) -> Issue | None:
        """Without `ask`, it is the last turn again, to finish the calls that were left open."""
        reporter, turns = self.reporter, self.loop.turns
        index = len(turns) if ask else len(turns) - 1
        reporter.enter_turn(speaker.agent.agent_id, index)
        reporter.emit(TurnStart(not ask, **reporter.scope))
        try:
            with reporter.calling("loop"):
                problem = await self._ask_model(speaker, *ask) if ask else None
                if self.journal.conversation.open_calls:
                    await self._run_calls(speaker)
                return problem
        finally:
            message = turns[index].message if index < len(turns) and reporter.channel.has_reader else None
            reporter.emit(TurnEnd(message and detached(message), **reporter.scope))
            reporter.leave_turn(self.team.speaker.agent.agent_id)

    async def _ask_model(self, speaker: Speaker, request: Request, search: Search) -> Issue | None:
        """Stream a reply and store it, however far it came. Returns what keeps it from counting, if anything."""
        exchange = await self.requests.for_turn(speaker, request, search)
        self.journal.unsaved_issues += exchange.issues
        message, closed_calls = _with_unusable_calls_closed(exchange)
        if message and speaker.signature:
            message = replace(message, agent_id=speaker.signature)
        record = Replied(message, exchange.usage, round(exchange.seconds * 1000, 3))
        if omissions := search.lasting_omissions(
            passed=message is not None and message.stop_reason != "error"
        ):
            self.reporter.report(notice_of(omissions, request.messages))
            record.left_out = speaker.view.for_the_log(omissions)
        if non_answer := _non_answer(exchange.completion) if exchange.completion else None:
            self.reporter.report(non_answer)
        await self.journal.write(record, *closed_calls)
        await self.requests.pay()
        self.control.check()
        if exchange.ended:
            raise exchange.ended
        return exchange.failure or non_answer

    async def _run_calls(self, speaker: Speaker) -> None:
        calls = Calls(speaker, self.journal, self.control, self.reporter, self.inbox)
        try:
            with self.reporter.calling("loop"):  # so that a failure is reported before the calls' ends
                await calls.run()
        finally:
            await calls.close(for_good=self.control.stopping == "aborted")


def _non_answer(completion: Completion) -> Issue | None:
    """For a request that succeeded, and still brought neither an answer nor a call."""
    if completion.finish_reason == "max_tokens" and has_failed(completion.message) and not completion.issues:
        text = "The model reached its output token limit before it answered."
        return Issue("provider_error", text, reason="max_tokens")
    return declined(completion)


def _with_unusable_calls_closed(exchange: Exchange) -> tuple[AssistantMessage | None, list[Record]]:
    """Calls that must never run are stored together with their error results, so that they are never open."""
    message = exchange.message
    if message is None:
        return None, []
    if not exchange.completion or message.stop_reason in UNFINISHED:
        text = "The call was not run, because the reply that made it did not finish."
        return message, [CallFinished(failure(call, "not_run", text).message) for call in message.tool_calls]
    records: list[Record] = [
        CallFinished(failure(call, "unknown_tool", f"There is no tool {call.name} now.").message)
        for call in (message.tool_calls if exchange.unoffered else ())
        if call.id in exchange.unoffered
    ]
    for issue in exchange.completion.issues:
        call = ToolCall(issue.call_id or f"rejected_{new_id()}", issue.name or "unknown", {})
        message = replace(message, content=[*message.content, call])
        records.append(
            CallFinished(failure(call, "malformed_call", f"{issue.message} It was not run.").message)
        )
    return message, records
