"""Requests of the Vercel AI SDK's chat client. It sends its whole history, of which only what is new to the
store is taken: the user's last message, and the last reply's results and approvals for open requests.
"""

from collections.abc import Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from nessi import Answer, ApprovalResponse, File, Snapshot, ToolResult
from nessi.ai import Part

from .. import _answers, _history, _input
from .._caller import Caller
from .._conversation import Conversation
from .._guard import before_of, checked_message_id, json_response, limit_of, read_body, user_message
from .._history import History, loop_id_again
from .._live import Live
from .._sse import relay, stream
from .chunks import Translator
from .messages import IMPORTED, ui_messages
from .types import Chat, UIPart


async def serve(caller: Caller) -> Response:
    chat = await read_body(caller.request, Chat)
    conversation = Conversation(caller, chat.id)
    if not chat.messages:
        raise HTTPException(400, "The list of messages is empty.")
    last = chat.messages[-1]
    reply = next((x for x in chat.messages if x.id == chat.message_id and x.role == "assistant"), last)
    goes_on = reply.role == "assistant" and chat.trigger == "submit-message"
    async with conversation.lock:
        history = await conversation.latest()
        if not goes_on:
            live = await _send(chat, conversation, history)
            return _response(Translator(conversation, chat.messages), conversation, live)
        if not reply.id.startswith(f"{history.stored.loop_id}/"):
            raise HTTPException(409, _history.MOVED_ON)
        if answers := _answers_in(reply.parts, history.stored):
            live, _ = await _answers.answer(conversation, answers, history.stored)
        else:
            live = await conversation.go_on(history.stored.loop_id)
        return _response(Translator(conversation, chat.messages, reply), conversation, live)


async def resume(caller: Caller) -> Response:
    conversation = Conversation(caller)
    if live := await conversation.live():
        return _response(Translator(conversation), conversation, live)
    return Response(status_code=204)


async def messages(caller: Caller) -> Response:
    conversation, before = Conversation(caller), before_of(caller.request)
    history = await _history.read(conversation.store, limit_of(caller.request), before)
    found = await ui_messages(history, conversation, is_latest=before is None)
    if found and history.more:
        found[0]["metadata"] = {"earlier": history.stored.earlier}
    return json_response(found)


def _response(translator: Translator, conversation: Conversation, live: Live) -> Response:
    chunks = relay(translator, conversation, live, None, translator.start(live.loop_id))
    response = stream(chunks)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


async def _send(chat: Chat, conversation: Conversation, history: History) -> Live:
    """The client's `stop()` only closes the connection, so a new message aborts a loop that still runs."""
    regenerates = chat.trigger == "regenerate-message"
    said = [message for message in chat.messages if message.role == "user"]
    if redoes := bool(said) and (regenerates or chat.message_id == said[-1].id):
        history = await _history.read_until(conversation.store, lambda each: each.begun_by(said[-1].id))
    if not said:
        raise HTTPException(400, "There is no message of the user.")
    id = checked_message_id(said[-1].id)
    input = user_message(_part(part) for part in said[-1].parts if part.type in ("text", "file"))
    if not (loop := history.begun_by(id)):
        if (
            redoes
            and id in history.steering_ids
            and (steering := await _input.find_steering(conversation, id))
        ):
            return await _input.edit_steering(
                conversation, steering, input, interrupts=True, regenerates=regenerates
            )
        if redoes and history.stored.imported and id.startswith(IMPORTED):
            raise HTTPException(
                409, "An imported message cannot be edited or answered again. Send a new one."
            )
        answers = _answers_in([part for x in chat.messages[-2:-1] for part in x.parts], history.stored)
        await _answers.settle(conversation, answers, history.stored)
        return await _input.say(conversation, input, id, interrupts=True)
    if redoes and await conversation.store.is_claimed():
        may_be_repeat = not regenerates and loop is history.loops[-1]
        if may_be_repeat and await _input.has_begun(conversation, loop, input):
            return await conversation.go_on(loop.loop_id)
        await conversation.abort()
    if regenerates or (
        redoes and (await _input.is_edit(conversation, loop, input) or loop is not history.loops[-1])
    ):
        return await _input.redo(
            conversation, loop.loop_id, None if regenerates else input, loop_id_again(id)
        )
    return await conversation.go_on(loop.loop_id)  # it was sent twice


def _part(part: UIPart) -> Part:
    if part.type == "text":
        return part.text
    head, _, data = part.url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise HTTPException(400, "A file comes as a base64 data URL. No other URL is fetched.")
    return File(
        data, part.media_type or head[5:].partition(";")[0] or "application/octet-stream", part.filename
    )


def _answers_in(parts: Sequence[UIPart], stored: Snapshot) -> list[Answer]:
    kinds = {request.call_id: request.kind for request in stored.pending}
    answers: list[Answer] = []
    for part in parts:
        if part.state == "approval-responded" and (given := part.approval) and given.approved is not None:
            if given.id in kinds:
                answers.append(ApprovalResponse(given.id, given.approved, given.reason))
        elif kinds.get(part.tool_call_id) == "client_tool" and part.state in (
            "output-available",
            "output-error",
        ):
            is_error = part.state == "output-error"
            result: Any = part.error_text if is_error else part.output
            answers.append(ToolResult(part.tool_call_id, result, is_error))
    return answers
