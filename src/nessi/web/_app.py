"""The app and its routes."""

import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote

from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from nessi import (
    Agent,
    Answer,
    Credits,
    SessionBusy,
    Store,
    StoreError,
    UserMessage,
    from_json,
    settled,
    to_json,
)
from nessi.ai import Part
from nessi.stores import Database

from . import _ag_ui
from ._guard import SecurityHeaders, checked_answer, json_body, refuse_cross_site, user_message
from ._history import history_json
from ._hub import Conversation, Hub
from ._sse import attach, follow, history_of, stream

T = TypeVar("T")
PerRequest: TypeAlias = Callable[[Request, str], T | Awaitable[T]]
Handler: TypeAlias = Callable[[Request, str], Awaitable[Response]]

_PAGE = Path(__file__).with_name("page")
_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}")
_LISTED = 100
_TITLE_CHARS = 80
_CACHED_TITLES = 10_000

logger = logging.getLogger("nessi.web")


class _NewMessage(Struct, rename="camel", forbid_unknown_fields=True):
    input: str | list[Part]
    loop_id: str | None = None


class _Steering(Struct, forbid_unknown_fields=True):
    text: str


class App:
    """An ASGI app that serves one agent. Where it is mounted, enter it with `async with` in the host's lifespan.

    `user(request)` names who is asking, or gives None to refuse. `deps(request, user)` and
    `credits(request, user)` are called whenever a loop starts or resumes. All three may be async.
    `origins` are the other sites, such as "https://app.example.com", whose pages may call the app.
    `max_per_user` limits both a user's running loops and their open requests.
    """

    def __init__(
        self,
        agent: Agent,
        database: Database,
        *,
        user: Callable[[Request], str | Awaitable[str | None] | None],
        deps: PerRequest[object] | None = None,
        credits: PerRequest[Credits | None] | None = None,
        origins: Collection[str] = (),
        prefix: str = "web/",
        max_body_bytes: int = 16 * 1024 * 1024,
        max_loops: int = 1000,
        max_per_user: int = 32,
        shutdown_grace: float = 5,
    ) -> None:
        if not isinstance(database, Database):
            raise TypeError(f"Expected a database such as nessi.stores.SQLite(path), not {database!r}.")
        if not callable(user):
            raise TypeError("user= takes a function from the request to the user's id, or to None.")
        if not all(re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*A-Z\s]+", origin) for origin in origins):
            raise ValueError('origins= takes a list such as ["https://app.example.com"]: no path, no "*".')
        if not re.fullmatch(r"[^/]+/", prefix):  # so that no app's prefix begins with another's
            raise ValueError('prefix= takes one name and a slash, such as "support/".')
        self._agent, self._database, self._prefix = agent, database, prefix
        self._user, self._origins = user, frozenset(origins)
        self._options = {"deps": deps, "credits": credits}
        self._max_per_user, self._shutdown_grace = max_per_user, shutdown_grace
        self._hub = Hub(max_loops, max_per_user)
        self._open_requests = Counter[str]()
        self._titles: dict[str, tuple[datetime, str]] = {}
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
            "POST /conversations/{id}/messages": self._send,
            "POST /conversations/{id}/answers": self._answer,
            "POST /conversations/{id}/resume": self._resume,
            "POST /conversations/{id}/steer": self._steer,
            "POST /conversations/{id}/abort": self._abort,
            "POST /ag-ui": self._ag_ui,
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
        try:
            await (await handler(request, user))(scope, receive, send)
        finally:
            self._open_requests[user] -= 1
            if not self._open_requests[user]:
                del self._open_requests[user]

    def _key(self, user: str, conversation_id: str) -> str:
        """The user is part of the name, so no id leads to another's conversation."""
        return f"{self._prefix}{quote(user, safe='')}/{conversation_id}"

    def _conversation(self, request: Request, user: str, id: str | None = None) -> Conversation:
        id = request.path_params["id"] if id is None else id
        if not _ID.fullmatch(id):
            raise HTTPException(400, "A conversation's id is 1 to 128 letters, digits and _ . : -")

        async def options() -> dict[str, Any]:
            return {name: await settled(get(request, user)) for name, get in self._options.items() if get}

        return Conversation(self._hub, user, self._key(user, id), self.store(user, id), self._agent, options)

    async def _existing(self, request: Request, user: str) -> Conversation:
        conversation = self._conversation(request, user)
        await conversation.require()
        return conversation

    async def _list(self, request: Request, user: str) -> Response:
        prefix = self._key(user, "")
        listed = [
            {
                "id": each.id.removeprefix(prefix),
                "title": await self._title(each.id, each.updated_at),
                "updatedAt": each.updated_at,
            }
            for each in await self._database.sessions(prefix=prefix, limit=_LISTED)
        ]
        return _json(to_json(listed))

    async def _title(self, key: str, updated_at: datetime) -> str:
        """Kept only until the next write: another worker may have deleted the conversation, and reused its id."""
        read_at, title = self._titles.get(key, (None, ""))
        if read_at != updated_at:
            messages = await self._database.session(key).messages()
            text = next((message.text for message in messages if isinstance(message, UserMessage)), "")
            title = " ".join(text.strip()[:_TITLE_CHARS].split())
            self._titles[key] = updated_at, title
            if len(self._titles) > _CACHED_TITLES:
                del self._titles[next(iter(self._titles))]
        return title

    async def _history(self, request: Request, user: str) -> Response:
        conversation = await self._existing(request, user)
        if live := await conversation.live():
            return _json(history_of(live))
        running = (await conversation.store.state()).running
        return _json(history_json(await conversation.history(), running=running))

    async def _delete(self, request: Request, user: str) -> Response:
        conversation = await self._existing(request, user)
        async with conversation.lock:
            if live := await conversation.live():
                live.abort()
                await live.ended()
            await self._database.delete(conversation.key)
            self._hub.forget(conversation.key)
            self._titles.pop(conversation.key, None)
        return Response(status_code=204)

    async def _events(self, request: Request, user: str) -> Response:
        return await attach(self._conversation(request, user), request.headers.get("last-event-id", ""))

    async def _send(self, request: Request, user: str) -> Response:
        conversation = self._conversation(request, user)
        body: _NewMessage = await _read(request, _NewMessage)
        input = user_message([body.input] if isinstance(body.input, str) else body.input)
        if body.loop_id is not None and not _ID.fullmatch(body.loop_id):
            raise HTTPException(400, "A loop's id is 1 to 128 letters, digits and _ . : -")
        async with conversation.lock:
            live = await conversation.live()
            if not (live and live.loop.loop_id == body.loop_id and live.input == input):  # else sent twice
                live = await conversation.start(input, body.loop_id)
        return stream(follow(live, 0))

    async def _answer(self, request: Request, user: str) -> Response:
        conversation = await self._existing(request, user)
        answers = [checked_answer(each) for each in await _read(request, list[Answer])]
        if not answers:
            raise HTTPException(400, "The list of answers is empty.")
        async with conversation.lock:
            return stream(follow(*await conversation.answer(answers)))

    async def _resume(self, request: Request, user: str) -> Response:
        conversation = await self._existing(request, user)
        async with conversation.lock:
            return stream(follow(await conversation.start(), 0))

    async def _steer(self, request: Request, user: str) -> Response:
        conversation = await self._existing(request, user)
        body: _Steering = await _read(request, _Steering)
        if not body.text.strip():
            raise HTTPException(400, "A steering message cannot be empty.")
        if not (live := await conversation.live()):
            raise HTTPException(409, "No loop of this conversation runs here. Send the text as a message.")
        live.steer(body.text)
        return Response(status_code=202)

    async def _abort(self, request: Request, user: str) -> Response:
        conversation = await self._existing(request, user)
        if live := await conversation.live():
            live.abort()  # at once: whoever has the lock may be waiting for this loop
        async with conversation.lock:
            await conversation.abort()
        return Response(status_code=204)

    async def _ag_ui(self, request: Request, user: str) -> Response:
        run = _ag_ui.read(await json_body(request))
        return stream(await _ag_ui.serve(run, self._conversation(request, user, run.thread_id)))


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


async def _read(request: Request, type: Any) -> Any:
    try:
        return from_json(await json_body(request), type)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def _json(text: str, status: int = 200) -> Response:
    return Response(text, status, media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, SessionBusy):
        error = HTTPException(409, str(error))
    elif isinstance(error, ClientDisconnect):
        error = HTTPException(400, "The request was cut off.")
    elif not isinstance(error, HTTPException):
        logger.error("The store failed.", exc_info=error)
        error = HTTPException(503, "The store failed.")
    response = _json(to_json({"error": error.detail}), error.status_code)
    response.headers.update(error.headers or {})
    return response
