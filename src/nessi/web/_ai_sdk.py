"""Requests of the Vercel AI SDK's chat client. It sends its whole history, of which only what is new to the
store is taken: the user's last message, and the last reply's results and approvals for open requests.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from nessi import Answer, ApprovalResponse, File, Snapshot, ToolResult, UserMessage
from nessi.ai import Part

from . import _history
from ._ai_sdk_chunks import Translator, UIMessage, UIPart, ui_messages
from ._conversation import Conversation
from ._guard import checked_message_id, user_message
from ._history import History, loop_id_again
from ._live import Live
from ._sse import relay, stream


class Chat(Struct, rename="camel"):
    """Further keys are the application's own, from the transport's `body`."""

    id: str
    messages: list[UIMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


async def serve(chat: Chat, conversation: Conversation) -> Response:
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
            raise HTTPException(409, "The conversation has moved on since this was shown.")
        if answers := _answers(reply.parts, history.stored):
            live, _ = await conversation.answer(answers, history.stored)
        else:
            live = await conversation.go_on(history.stored.loop_id)
        return _response(Translator(conversation, chat.messages, reply), conversation, live)


async def resume(conversation: Conversation) -> Response:
    if live := await conversation.live():
        return _response(Translator(conversation), conversation, live)
    return Response(status_code=204)


async def messages(conversation: Conversation, limit: int, before: int | None) -> list[dict[str, object]]:
    found = await ui_messages(
        history := await _history.read(conversation.store, limit, before),
        conversation,
        is_latest=before is None,
    )
    if found and history.more:
        found[0]["metadata"] = {"earlier": history.stored.earlier}
    return found


def _response(translator: Translator, conversation: Conversation, live: Live) -> Response:
    chunks = relay(translator, conversation, live, None, translator.start(live.loop_id))
    response = stream(chunks)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


async def _send(chat: Chat, conversation: Conversation, history: History) -> Live:
    """The client's `stop()` only hangs up, so a loop that still runs gives way."""
    regenerates = chat.trigger == "regenerate-message"
    said = [message for message in chat.messages if message.role == "user"]
    if redoes := bool(said) and (regenerates or chat.message_id == said[-1].id):
        history = await _history.read_until(conversation.store, lambda each: each.begun_by(said[-1].id))
    while regenerates and said and said[-1].id in history.steering_ids:
        said.pop()
    if not said:
        raise HTTPException(400, "There is no message of the user.")
    id, input = checked_message_id(said[-1].id), _input(said[-1].parts)
    if not (loop := history.begun_by(id)):
        if answers := _answers([part for x in chat.messages[-2:-1] for part in x.parts], history.stored):
            await conversation.settle(answers, history.stored)
        return await conversation.say(input, id, interrupts=True)
    if redoes and await conversation.store.is_claimed():
        await conversation.abort()
    if regenerates or (redoes and (await conversation.is_edit(loop, input) or loop is not history.loops[-1])):
        return await conversation.redo(loop.loop_id, None if regenerates else input, loop_id_again(id))
    return await conversation.go_on(loop.loop_id)  # it was sent twice


def _input(parts: Sequence[UIPart]) -> UserMessage:
    return user_message(_part(part) for part in parts if part.type in ("text", "file"))


def _part(part: UIPart) -> Part:
    if part.type == "text":
        return part.text
    head, _, data = part.url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise HTTPException(400, "A file comes as a base64 data URL. No other URL is fetched.")
    return File(
        data, part.media_type or head[5:].partition(";")[0] or "application/octet-stream", part.filename
    )


def _answers(parts: Sequence[UIPart], stored: Snapshot) -> list[Answer]:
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
