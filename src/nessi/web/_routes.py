"""The routes that need a signed-in user."""

from collections.abc import Awaitable, Callable

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from nessi import Answer, Snapshot
from nessi.ai import Part

from . import _answers, _approvals, _history, _input
from ._ag_ui import requests as ag_ui
from ._ai_sdk import requests as ai_sdk
from ._caller import Caller
from ._conversation import Conversation
from ._guard import before_of, check_id, json_response, limit_of, read_body, user_message
from ._live import Live, Running
from ._sse import attach, follow, stream

type Handler = Callable[[Caller], Awaitable[Response]]

_TITLE_CHARS = 80


class _Body(Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    loop_id: str | None = None


class _Again(_Body, kw_only=True):
    replaces: str | None = None


class _NewMessage(_Again, kw_only=True):
    input: str | list[Part]


class _Steering(_Body, kw_only=True):
    text: str
    id: str | None = None


async def _list(caller: Caller) -> Response:
    prefix, limit = caller.service.key(caller.user, ""), limit_of(caller.request)
    before = caller.request.query_params.get("before")
    listed = [
        {
            "id": each.id.removeprefix(prefix),
            "title": (each.title or "")[:_TITLE_CHARS],
            "updatedAt": each.updated_at,
            "cursor": f"{each.updated_at.timestamp():.6f}_{each.id.removeprefix(prefix)}",
        }
        for each in await caller.service.database.sessions(prefix, None if before else limit, titles=True)
    ]
    if before:  # the conversation that it names may have been written to or deleted since
        cursors = [str(each["cursor"]) for each in listed]
        del listed[: cursors.index(before) + 1 if before in cursors else sum(x > before for x in cursors)]
    return json_response(listed[:limit])


async def _read(caller: Caller) -> Response:
    conversation, limit, before = Conversation(caller), limit_of(caller.request), before_of(caller.request)
    await conversation.existing()
    live = await conversation.local()
    running = bool(live) or await conversation.store.is_claimed()
    if live and before is None:
        history = await _history.read_live(live, limit)
    else:
        history = await _history.read(conversation.store, limit, before)
    return json_response(await conversation.shown(history, running=running))


async def _state(caller: Caller) -> Response:
    conversation = Conversation(caller)
    running = conversation.key in conversation.hub.running or await conversation.store.is_claimed()
    return json_response(
        {"version": _history.version_of((await conversation.existing()).stored), "running": running}
    )


async def _delete(caller: Caller) -> Response:
    conversation = Conversation(caller)
    await conversation.existing()
    async with conversation.lock:
        await conversation.abort()
        await caller.service.database.delete(conversation.key)
        conversation.hub.forget(conversation.key)
    return Response(status_code=204)


async def _events(caller: Caller) -> Response:
    last_event_id = caller.request.headers.get("last-event-id", "")
    return await attach(Conversation(caller), last_event_id, limit_of(caller.request))


async def _send(caller: Caller) -> Response:
    conversation, body = Conversation(caller), await read_body(caller.request, _NewMessage)
    input = user_message([body.input] if isinstance(body.input, str) else body.input)
    check_id(body.loop_id, "A loop's")
    async with conversation.lock:
        if body.replaces is None:
            return _events_of(conversation, await _input.say(conversation, input, body.loop_id))
        await conversation.existing()
        live = await _input.redo(conversation, body.replaces, input, body.loop_id, vets=True)
        return _events_of(conversation, live)


async def _regenerate(caller: Caller) -> Response:
    conversation, body = Conversation(caller), await read_body(caller.request, _Again, optional=True)
    check_id(body.loop_id, "A loop's")
    async with conversation.lock:
        latest = (await conversation.existing()).stored.loop_id or ""
        replaces = latest if body.replaces is None else body.replaces
        return _events_of(conversation, await _input.redo(conversation, replaces, None, body.loop_id))


async def _answer(caller: Caller) -> Response:
    conversation = Conversation(caller)
    answers: list[Answer] = await read_body(caller.request, list[Answer])
    async with conversation.lock:
        stored = (await conversation.existing()).stored
        if not answers:
            raise HTTPException(400, "The list of answers is empty.")
        return stream(follow(conversation, *await _answers.answer(conversation, answers, stored)))


async def _resume(caller: Caller) -> Response:
    conversation, body = Conversation(caller), await read_body(caller.request, _Body, optional=True)
    async with conversation.lock:
        stored = await _as_shown(conversation, body)
        return _events_of(conversation, await conversation.resume(stored.loop_id))


async def _steer(caller: Caller) -> Response:
    conversation, body = Conversation(caller), await read_body(caller.request, _Steering)
    stored = await _as_shown(conversation, body)
    if not body.text.strip():
        raise HTTPException(400, "A steering message cannot be empty.")
    check_id(body.id, "A steering message's")
    await conversation.steer(body.text, body.id, stored, body.loop_id)
    return Response(status_code=202)


async def _abort(caller: Caller) -> Response:
    conversation, body = Conversation(caller), await read_body(caller.request, _Body, optional=True)
    if body.loop_id is not None or conversation.key not in conversation.hub.running:
        await _as_shown(conversation, body)
    await conversation.abort(body.loop_id)  # without the lock, whose holder may be waiting for this loop
    return Response(status_code=204)


async def _markdown(caller: Caller) -> Response:
    from ._markdown import trees  # only the page needs the parser

    service, texts = caller.service, await read_body(caller.request, list[str])
    async with service.hub.lock(service.key(caller.user, "")):  # or one user could take all threads
        return json_response(await trees(texts))


def _events_of(conversation: Conversation, live: Live) -> Response:
    return stream(follow(conversation, live, 0 if isinstance(live, Running) else None))


async def _as_shown(conversation: Conversation, body: _Body) -> Snapshot:
    """A button that names its loop acts on no other."""
    stored = (await conversation.existing()).stored
    if body.loop_id not in (None, stored.loop_id):
        raise HTTPException(409, _history.MOVED_ON)
    return stored


ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", "/conversations"): _list,
    ("GET", "/conversations/{id}"): _read,
    ("DELETE", "/conversations/{id}"): _delete,
    ("GET", "/conversations/{id}/events"): _events,
    ("GET", "/conversations/{id}/state"): _state,
    ("POST", "/conversations/{id}/messages"): _send,
    ("POST", "/conversations/{id}/regenerate"): _regenerate,
    ("POST", "/conversations/{id}/answers"): _answer,
    ("POST", "/conversations/{id}/resume"): _resume,
    ("POST", "/conversations/{id}/steer"): _steer,
    ("POST", "/conversations/{id}/abort"): _abort,
    ("GET", "/approvals"): _approvals.inbox,
    ("POST", "/approvals/{id}"): _approvals.approve,
    ("POST", "/markdown"): _markdown,
    ("POST", "/ag-ui"): ag_ui.serve,
    ("POST", "/ai-sdk"): ai_sdk.serve,
    ("GET", "/ai-sdk/{id}/stream"): ai_sdk.resume,
    ("GET", "/ai-sdk/{id}/messages"): ai_sdk.messages,
}
