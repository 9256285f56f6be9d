"""The app and its routes."""

import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote, unquote

from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from nessi import (
    Agent,
    Answer,
    Credits,
    SessionBusy,
    Snapshot,
    Store,
    StoreError,
    ToolActionRequest,
    settled,
)
from nessi.ai import Part
from nessi.stores import Database

from . import _ag_ui, _ai_sdk, _approvals
from ._approvals import Action
from ._conversation import Conversation
from ._guard import (
    SecurityHeaders,
    json_body,
    json_response,
    read_body,
    refuse_cross_site,
    user_message,
)
from ._history import PAGE, read, read_live, version_of
from ._hub import Hub
from ._live import Followed, Live
from ._sse import attach, follow, stream

T = TypeVar("T")
PerRequest: TypeAlias = Callable[[Request, str], T | Awaitable[T]]
Handler: TypeAlias = Callable[[Request, str], Awaitable[Response]]

_PAGE = Path(__file__).with_name("page")
_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}")
_LARGEST_PAGE = 1000
_TITLE_CHARS = 80

logger = logging.getLogger("nessi.web")


class _Body(Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    loop_id: str | None = None


class _Again(_Body, kw_only=True):
    replaces: str | None = None


class _NewMessage(_Again, kw_only=True):
    input: str | list[Part]


class _Steering(_Body, kw_only=True):
    text: str
    id: str | None = None


class App:
    """An ASGI app that serves an agent. Where it is mounted, enter it with `async with` in the host's lifespan.

    `user(request)` names who is asking, or gives None to refuse. `deps`, `credits` and, if it is a function,
    `agent` get `(request, user)` whenever a loop starts or resumes. `may_answer(request, user, action)` says
    who may answer a request that has an `approver`; without it, nobody may. Each of these may be async.
    `origins` are the other sites, such as "https://app.example.com", whose pages may call the app.
    `max_per_user` limits both a user's running loops and their open requests.
    """

    def __init__(
        self,
        agent: Agent | PerRequest[Agent],
        database: Database,
        *,
        user: Callable[[Request], str | Awaitable[str | None] | None],
        deps: PerRequest[object] | None = None,
        credits: PerRequest[Credits | None] | None = None,
        may_answer: Callable[[Request, str, Action], bool | Awaitable[bool]] | None = None,
        origins: Collection[str] = (),
        prefix: str = "web/",
        max_body_bytes: int = 16 * 1024 * 1024,
        max_loops: int = 1000,
        max_per_user: int = 32,
        shutdown_grace: float = 5,
    ) -> None:
        if not (isinstance(agent, Agent) or callable(agent)):
            raise TypeError(f"Expected an Agent, or a function (request, user) -> Agent, not {agent!r}.")
        if not (may_answer is None or callable(may_answer)):
            raise TypeError("may_answer= takes a function (request, user, action) -> bool.")
        if not isinstance(database, Database):
            raise TypeError(f"Expected a database such as nessi.stores.SQLite(path), not {database!r}.")
        if not callable(user):
            raise TypeError("user= takes a function from the request to the user's id, or to None.")
        if not all(re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*A-Z\s]+", origin) for origin in origins):
            raise ValueError('origins= takes a list such as ["https://app.example.com"]: no path, no "*".')
        if not re.fullmatch(r"[^/]+/", prefix):  # so that no app's prefix begins with another's
            raise ValueError('prefix= takes one name and a slash, such as "support/".')
        self._agent, self._database, self._prefix = agent, database, prefix
        self._user, self._may_answer, self._origins = user, may_answer, frozenset(origins)
        self._options = {"deps": deps, "credits": credits}
        self._max_per_user, self._shutdown_grace = max_per_user, shutdown_grace
        self._hub = Hub(max_loops, max_per_user)
        self._open_requests = Counter[str]()
        cors = Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
        )
        self._app = Starlette(
            routes=self._routes(),
            middleware=[Middleware(SecurityHeaders), *([cors] if origins else [])],
            exception_handlers=dict.fromkeys((HTTPException, StoreError, ClientDisconnect), _refusal),
            lifespan=self._lifespan,
            max_body_size=max_body_bytes,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["nessi.send"] = send
        await self._app(scope, receive, send)

    def store(self, user: str, conversation_id: str) -> Store:
        """The store behind one of a user's conversations."""
        return self._database.session(self._key(user, conversation_id))

    async def aclose(self) -> None:
        """Pause every loop, and cancel those that take longer than `shutdown_grace`. All can be resumed."""
        await self._hub.close(self._shutdown_grace)

    async def __aenter__(self) -> Self:
        self._hub.closing = False
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async with self:
            yield

    def _routes(self) -> list[Route | Mount]:
        handlers = {
            "GET /conversations": self._list,
            "GET /conversations/{id}": self._history,
            "DELETE /conversations/{id}": self._delete,
            "GET /conversations/{id}/events": self._events,
            "GET /conversations/{id}/state": self._state,
            "POST /conversations/{id}/messages": self._send,
            "POST /conversations/{id}/regenerate": self._regenerate,
            "POST /conversations/{id}/answers": self._answer,
            "POST /conversations/{id}/resume": self._resume,
            "POST /conversations/{id}/steer": self._steer,
            "POST /conversations/{id}/abort": self._abort,
            "GET /approvals": self._approvals,
            "POST /approvals/{id}": self._approve,
            "POST /markdown": self._markdown,
            "POST /ag-ui": self._ag_ui,
            "POST /ai-sdk": self._ai_sdk,
            "GET /ai-sdk/{id}/stream": self._ai_sdk_stream,
            "GET /ai-sdk/{id}/messages": self._ai_sdk_messages,
        }
        return [
            Route("/", _page),
            Mount("/page", StaticFiles(directory=_PAGE)),
            *(
                Route(
                    route.split()[1], _Endpoint(self._serve, handler), methods=route.split()[:1], name=route
                )
                for route, handler in handlers.items()
            ),
        ]

    async def _serve(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        refuse_cross_site(request, self._origins)
        user = await settled(self._user(request))
        if not user:
            raise HTTPException(401, "Sign in first.", {"www-authenticate": "Bearer"})
        if not isinstance(user, str):
            raise TypeError(f"user= must return a string or None, not {type(user).__name__}.")
        if self._open_requests[user] >= self._max_per_user:
            raise HTTPException(429, f"A user can have at most {self._max_per_user} requests open.")
        self._open_requests[user] += 1
        followed = scope["nessi.followed"] = list[Followed]()

        def send_quickly(message: Message) -> Awaitable[None]:
            """None of the app's own middleware looks at a stream's chunks, and each layer costs as much as a delta."""
            chosen: Send = scope["nessi.send"] if "more_body" in message else send
            return chosen(message)

        try:
            await (await handler(request, user))(scope, receive, send_quickly)
        finally:
            for live in followed:
                live.task.cancel()
            self._open_requests[user] -= 1
            if not self._open_requests[user]:
                del self._open_requests[user]

    def _key(self, user: str, conversation_id: str) -> str:
        """The user is part of the name, so no id leads to another's conversation."""
        return f"{self._prefix}{quote(user, safe='')}/{conversation_id}"

    def _conversation(
        self, request: Request, user: str, id: str | None = None, owner: str | None = None
    ) -> Conversation:
        """The user's own, unless an approver's request names its `owner`."""
        id, whose = request.path_params["id"] if id is None else id, owner or user
        _check_id(id, "A conversation's")
        owners = request if whose == user else _approvals.without_credentials(request)

        async def agent() -> Agent:
            found = (
                self._agent if isinstance(self._agent, Agent) else await settled(self._agent(owners, whose))
            )
            if not isinstance(found, Agent):
                raise TypeError(f"The agent function must return an Agent, not {type(found).__name__}.")
            return found

        async def options() -> dict[str, Any]:
            return {name: await settled(get(owners, whose)) for name, get in self._options.items() if get}

        async def is_approver(asked: ToolActionRequest) -> bool:
            action = _approvals.action_of(asked, whose)
            return bool(self._may_answer and await settled(self._may_answer(request, user, action)))

        key, followed = self._key(whose, id), request.scope["nessi.followed"]
        store = self._database.session(key)
        return Conversation(self._hub, whose, user, key, store, agent, options, is_approver, followed)

    async def _list(self, request: Request, user: str) -> Response:
        prefix, before = self._key(user, ""), request.query_params.get("before")
        sessions = await self._database.sessions(prefix, None if before else _limit(request), titles=True)
        listed = [
            {
                "id": each.id.removeprefix(prefix),
                "title": (each.title or "")[:_TITLE_CHARS],
                "updatedAt": each.updated_at,
                "cursor": f"{each.updated_at.timestamp():.6f}_{each.id.removeprefix(prefix)}",
            }
            for each in sessions
        ]
        if before:  # the conversation that it names may have been written to or deleted since
            cursors = [str(each["cursor"]) for each in listed]
            del listed[: cursors.index(before) + 1 if before in cursors else sum(x > before for x in cursors)]
        return json_response(listed[: _limit(request)])

    async def _history(self, request: Request, user: str) -> Response:
        conversation, before = self._conversation(request, user), _before(request)
        await conversation.existing()
        live = await conversation.local()
        running = bool(live) or await conversation.store.is_claimed()
        if live and before is None:
            history = await read_live(live, _limit(request))
        else:
            history = await read(conversation.store, _limit(request), before)
        return json_response(await conversation.shown(history, running=running))

    async def _state(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        running = conversation.key in self._hub.running or await conversation.store.is_claimed()
        return json_response(
            {"version": version_of((await conversation.existing()).stored), "running": running}
        )

    async def _delete(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        await conversation.existing()
        async with conversation.lock:
            await conversation.abort()
            await self._database.delete(conversation.key)
            self._hub.forget(conversation.key)
        return Response(status_code=204)

    async def _events(self, request: Request, user: str) -> Response:
        last_event_id = request.headers.get("last-event-id", "")
        return await attach(self._conversation(request, user), last_event_id, _limit(request))

    async def _send(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        body: _NewMessage = await read_body(request, _NewMessage)
        input = user_message([body.input] if isinstance(body.input, str) else body.input)
        _check_id(body.loop_id, "A loop's")
        async with conversation.lock:
            if body.replaces is not None:
                await conversation.existing()
                live = await conversation.redo(body.replaces, input, body.loop_id, vets=True)
                return _events_of(conversation, live)
            return _events_of(conversation, await conversation.say(input, body.loop_id))

    async def _regenerate(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        body: _Again = await _optional_body(request, _Again)
        _check_id(body.loop_id, "A loop's")
        async with conversation.lock:
            latest = (await conversation.existing()).stored.loop_id or ""
            replaces = latest if body.replaces is None else body.replaces
            return _events_of(conversation, await conversation.redo(replaces, None, body.loop_id))

    async def _answer(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        answers: list[Answer] = await read_body(request, list[Answer])
        async with conversation.lock:
            stored = (await conversation.existing()).stored
            if not answers:
                raise HTTPException(400, "The list of answers is empty.")
            return stream(follow(conversation, *await conversation.answer(answers, stored)))

    async def _resume(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        body: _Body = await _optional_body(request, _Body)
        async with conversation.lock:
            stored = await _as_shown(conversation, body)
            return _events_of(conversation, await conversation.resume(stored.loop_id))

    async def _steer(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        body: _Steering = await read_body(request, _Steering)
        stored = await _as_shown(conversation, body)
        if not body.text.strip():
            raise HTTPException(400, "A steering message cannot be empty.")
        _check_id(body.id, "A steering message's")
        await conversation.steer(body.text, body.id, stored, body.loop_id)
        return Response(status_code=202)

    async def _abort(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        body: _Body = await _optional_body(request, _Body)
        if body.loop_id is not None or conversation.key not in self._hub.running:
            await _as_shown(conversation, body)
        await conversation.abort(body.loop_id)  # without the lock, whose holder may be waiting for this loop
        return Response(status_code=204)

    async def _approvals(self, request: Request, user: str) -> Response:
        limit, listed = _limit(request), list[object]()
        for waiting in await self._database.pending(self._prefix) if self._may_answer else ():
            name, _, id = waiting.session.removeprefix(self._prefix).partition("/")
            if (asked := waiting.request).approver is None or not _ID.fullmatch(id):
                continue
            conversation = self._conversation(request, user, id, owner := unquote(name))
            if await conversation.may_answer(asked):
                entry = {"id": _approvals.id_of(owner, id, asked), "owner": owner, "request": asked}
                listed.append(entry | {"tool": await conversation.tool_of(asked)})
                if len(listed) == limit:
                    break
        return json_response(listed)

    async def _approve(self, request: Request, user: str) -> Response:
        verdict = await read_body(request, _approvals.Verdict)
        owner, id = _approvals.place_of(request.path_params["id"])
        conversation = self._conversation(request, user, id, owner)
        await _approvals.answer(conversation, request.path_params["id"], verdict)
        return Response(status_code=204)

    async def _markdown(self, request: Request, user: str) -> Response:
        from ._markdown import trees  # only the page needs the parser

        texts = await read_body(request, list[str])
        async with self._hub.lock(self._key(user, "")):  # or one user could take all of the process's threads
            return json_response(await trees(texts))

    async def _ag_ui(self, request: Request, user: str) -> Response:
        run = _ag_ui.read(await json_body(request))
        return stream(await _ag_ui.serve(run, self._conversation(request, user, run.thread_id)))

    async def _ai_sdk(self, request: Request, user: str) -> Response:
        chat: _ai_sdk.Chat = await read_body(request, _ai_sdk.Chat)
        return await _ai_sdk.serve(chat, self._conversation(request, user, chat.id))

    async def _ai_sdk_stream(self, request: Request, user: str) -> Response:
        return await _ai_sdk.resume(self._conversation(request, user))

    async def _ai_sdk_messages(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        return json_response(await _ai_sdk.messages(conversation, _limit(request), _before(request)))


class _Endpoint:
    """An ASGI app rather than a function of the request, so that it spans the whole of a streamed response."""

    def __init__(
        self, serve: Callable[[Handler, Scope, Receive, Send], Awaitable[None]], handler: Handler
    ) -> None:
        self._serve, self._handler = serve, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(self._handler, scope, receive, send)


async def _page(request: Request) -> Response:
    return FileResponse(_PAGE / "index.html")


def _events_of(conversation: Conversation, live: Live) -> Response:
    return stream(follow(conversation, live, None if isinstance(live, Followed) else 0))


async def _as_shown(conversation: Conversation, body: _Body) -> Snapshot:
    """A button that names its loop acts on no other."""
    stored = (await conversation.existing()).stored
    if body.loop_id not in (None, stored.loop_id):
        raise HTTPException(409, "The conversation has moved on since this was shown.")
    return stored


async def _optional_body(request: Request, type: Any) -> Any:
    return await read_body(request, type) if await request.body() else type()


def _check_id(id: str | None, whose: str) -> None:
    if id is not None and not _ID.fullmatch(id):
        raise HTTPException(400, f"{whose} id is 1 to 128 letters, digits and _ . : -")


def _before(request: Request) -> int | None:
    if (before := request.query_params.get("before")) is not None and not re.fullmatch("[0-9]{1,15}", before):
        raise HTTPException(400, "before is the `earlier` of a page.")
    return None if before is None else int(before)


def _limit(request: Request) -> int:
    limit = request.query_params.get("limit", str(PAGE))
    if not (re.fullmatch("[0-9]{1,4}", limit) and 0 < int(limit) <= _LARGEST_PAGE):
        raise HTTPException(400, f"limit is a whole number from 1 to {_LARGEST_PAGE}.")
    return int(limit)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, SessionBusy):
        error = HTTPException(409, str(error))
    elif isinstance(error, ClientDisconnect):
        error = HTTPException(400, "The request was cut off.")
    elif not isinstance(error, HTTPException):
        logger.error("The store failed.", exc_info=error)
        error = HTTPException(503, "The store failed.")
    response = json_response({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response
