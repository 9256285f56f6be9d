"""The loop itself: turn after turn, until the model has answered or something ends it.

Each step asks the log what comes next, so resuming after a pause or a crash is this same code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from ._answers import store_answers
from ._callbacks import settled
from ._calls import Calls
from ._compaction import compact, is_due
from ._context import LoopContext
from ._control import Ending
from ._conversation import Conversation, LoopState, has_failed
from ._copies import detached
from ._events import Steer, SteerApplied, TurnEnd, TurnStart
from ._request import ModelRequest
from ._results import failure
from ._run import Run
from ._settings import Steering
from ._summarize import make_room
from .ai import AssistantMessage, Issue, Reply, Request, ResponseFormat, ToolCall
from .ai._json import scrub
from .ai._messages import UNFINISHED
from .ai._omissions import describe
from .ai._recovery import Search, declined
from .records import CallFinished, Record, Replied, Steered

_MALFORMED_TRIES = 3


@dataclass(frozen=True)
class Goal:
    """What the loop works towards. `structured()` sets another than the usual answer."""

    is_reached: Callable[[Conversation], bool] = lambda conversation: conversation.answered
    response_format: ResponseFormat | None = None


async def take_turns(run: Run, loop: LoopState, goal: Goal) -> Ending:
    agent, conversation, control = run.agent, run.conversation, run.control
    if conversation.open_calls:  # left by a pause or a crash
        await run.resolve_tools()
        with _turn(run, loop, len(loop.turns) - 1, resumed=True):
            await _run_calls(run)
    search, rescues, compacted = _search(run), 0, False
    while not conversation.open_calls:
        await run.catch_up()
        await store_answers(run)
        await _apply_steering(run)
        if goal.is_reached(conversation):
            if control.close(unless_steering=True):
                return "stop"
            continue
        if control.pausing:
            return "paused"
        if loop.malformed_streak >= _MALFORMED_TRIES:
            text = f"The model wrote no usable tool call in {_MALFORMED_TRIES} tries."
            run.report(Issue("provider_error", text, reason="malformed_tool_calls"))
            return "error"
        if agent.max_turns and loop.turn_count >= agent.max_turns:
            return "max_turns"
        await run.require_credits()
        if agent.compactor and not compacted and await is_due(run):
            await compact(run, agent.compactor)
            compacted = True
            continue  # that took time and credits, so look at everything again
        await run.resolve_tools()
        with _turn(run, loop, len(loop.turns)):
            problem = await _ask_model(run, goal, search)
            await _run_calls(run)
        if not problem:
            search, rescues, compacted = _search(run), 0, False
        elif search.needs_room and await make_room(run, rescues):
            rescues, compacted = rescues + 1, True
        else:
            return "context_overflow" if problem.context_overflow else "error"
    await run.catch_up()
    return "paused"


def _search(run: Run) -> Search:
    return Search(run.agent.provider.write, may_shorten=run.agent.compactor is not None)


@contextmanager
def _turn(run: Run, loop: LoopState, index: int, *, resumed: bool = False) -> Iterator[None]:
    run.enter_turn(index)
    run.emit(TurnStart(resumed, **run.scope))
    try:
        with run.calling("loop"):
            yield
    finally:
        message = loop.turns[index].message if index < len(loop.turns) and run.channel.has_reader else None
        run.emit(TurnEnd(message and detached(message), **run.scope))
        run.leave_turn()


async def _ask_model(run: Run, goal: Goal, search: Search) -> Issue | None:
    """Stream a reply and store it, however far it came. Returns what keeps it from counting, if anything."""
    request = ModelRequest(run, run.agent.provider, _next_request(run, goal), shown=True)
    await request.make(search.write)
    reply = request.reply
    run.journal.unsaved_issues += reply.issues
    non_answer = _non_answer(reply)
    left_out = None
    if omissions := search.lasting_omissions(passed=reply.has_output and reply.finish_reason != "error"):
        run.report(Issue("provider_error", describe(omissions, run.view.messages()), reason="left_out"))
        left_out = run.view.for_the_log(omissions)
    if non_answer:
        run.report(non_answer)
    message, closed_calls = _settle_unusable_calls(reply)
    await run.journal.write(
        Replied(message, reply.total_usage, round(request.seconds * 1000, 3), left_out), *closed_calls
    )
    await run.pay()
    run.control.check()
    return reply.failure or non_answer


async def _run_calls(run: Run) -> None:
    if run.conversation.open_calls:
        calls = Calls(run)
        try:
            with run.calling("loop"):  # so that a failed write is reported before the calls' ends
                await calls.run()
        finally:
            await calls.close(for_good=run.control.stopping == "aborted")


def _next_request(run: Run, goal: Goal) -> Request:
    agent = run.agent
    return Request(
        messages=run.view.messages(),
        system_prompt=agent.system_prompt,
        tools=run.tools.specs,
        response_format=goal.response_format,
        temperature=agent.temperature,
        max_output_tokens=agent.max_output_tokens,
        reasoning_effort=agent.reasoning_effort,
        extra_body=agent.extra_body,
    )


def _non_answer(reply: Reply) -> Issue | None:
    """For a request that succeeded, and still brought neither an answer nor a call."""
    if reply.failure or not (reply.message and has_failed(reply.message)):
        return None
    if reply.finish_reason == "error":
        return declined(reply)
    if reply.finish_reason == "max_tokens" and not reply.rejected_calls:
        text = "The model reached its output token limit before it answered."
        return Issue("provider_error", text, reason="max_tokens")
    return None


def _settle_unusable_calls(reply: Reply) -> tuple[AssistantMessage | None, list[Record]]:
    """Calls that must never run are stored together with their error results, so that they are never open."""
    message = reply.message
    if message is None:
        return None, []
    if reply.finish_reason in UNFINISHED:
        text = "The call was not run, because the reply that made it did not finish."
        return message, [CallFinished(failure(call, "not_run", text).message) for call in message.tool_calls]
    records: list[Record] = []
    for position, issue in enumerate(reply.rejected_calls):
        call = ToolCall(issue.call_id or f"rejected_{position}", issue.name or "unknown", {})
        message = replace(message, content=[*message.content, call])
        records.append(
            CallFinished(failure(call, "malformed_call", f"{issue.message} It was not run.").message)
        )
    return message, records


async def _apply_steering(run: Run) -> None:
    if callback := run.options.get("steering"):
        with run.calling("steering"), run.control.interruptible():
            for message in await ask_steering(callback, run.context()):
                run.control.steer(message)
    await store_steering(run)


async def ask_steering(callback: Steering, context: LoopContext[object]) -> list[Steer]:
    found = await settled(callback(context))
    messages = [found] if isinstance(found, str | Steer) else found or ()
    return [each if isinstance(each, Steer) else Steer(each) for each in messages]


async def store_steering(run: Run) -> None:
    """A message leaves the queue only once it is stored, so that a failed write leaves it undelivered."""
    queue = run.control.steering
    while queue:
        text, id = scrub(queue[0].text), queue[0].id
        if id not in run.conversation.steering_ids and text.strip():
            await run.journal.write(Steered(text, id))
            run.emit(SteerApplied(text, id, **run.scope))
        del queue[0]
