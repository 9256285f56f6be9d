"""Answers to open requests, in any protocol. Every check comes first, so that a refusal stores nothing."""

from collections.abc import Sequence

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from nessi import Answer, ApprovalResponse, Snapshot, ToolActionRequest, ToolResult

from ._conversation import Conversation
from ._guard import usable_answer
from ._live import Followed, Live
from ._tools import problems_with

_NOT_OPEN = "No open call waits for this {}. It may have been answered already."


async def answer(
    conversation: Conversation, answers: Sequence[Answer], stored: Snapshot
) -> tuple[Live, int | None]:
    """The loop that goes on with the answers, and the position in its feed at which it got them, if known."""
    before = conversation.hub.running.get(conversation.key)
    position = before.feed.length if before else 0
    await _store(conversation, answers, stored)
    live = await conversation.go_on(stored.loop_id)
    return live, position if live is before else None if isinstance(live, Followed) else 0


async def settle(conversation: Conversation, answers: Sequence[Answer], stored: Snapshot) -> None:
    """Carry out any answers that come with a new message, and do not ask the model."""
    if answers:
        await _store(conversation, answers, stored)
        await conversation.run_without_model(None, stored.loop_id)


async def _store(conversation: Conversation, answers: Sequence[Answer], stored: Snapshot) -> None:
    if len({answer.call_id for answer in answers}) < len(answers):
        raise HTTPException(400, "A call has more than one answer.")
    answers = [usable_answer(answer) for answer in answers]
    pending = {request.call_id: request for request in stored.pending}
    for answer in answers:
        await _check(conversation, answer, pending.get(answer.call_id))
    if not await conversation.local():
        await conversation.prepare()
    signed = [
        replace(x, by=conversation.caller.user) if isinstance(x, ApprovalResponse) else x for x in answers
    ]
    taken = [await conversation.store.push(answer) for answer in signed]
    if not all(taken):  # another worker was quicker
        if any(taken):
            await conversation.go_on(stored.loop_id)
        raise HTTPException(409, _NOT_OPEN.format(answers[taken.index(False)].type))


async def _check(conversation: Conversation, answer: Answer, request: ToolActionRequest | None) -> None:
    if not request or isinstance(answer, ToolResult) != (request.kind == "client_tool"):
        raise HTTPException(409, _NOT_OPEN.format(answer.type))
    if not await conversation.may_answer(request):
        raise HTTPException(403, "This request is not yours to answer.")
    if isinstance(answer, ApprovalResponse) and answer.approved and answer.args is not None:
        if request.kind != "approval":
            raise HTTPException(400, "A running tool's question has no arguments to edit.")
        problems = (tool := await conversation.tool_of(request)) and problems_with(tool, answer.args)
        if problems := problems or await conversation.store.problems_with(answer):
            raise HTTPException(
                400, f"The edited arguments are invalid, so the request stays open. {problems}"
            )
