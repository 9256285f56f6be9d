"""The app: its options, its lifespan, and the sign-in and limits in front of every route."""

import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from nessi import Agent, Credits, SessionBusy, Store, StoreError, settled
from nessi.stores import Database

from ._caller import Action, Caller, PerRequest, Service
from ._guard import SecurityHeaders, json_response, refuse_cross_site
from ._hub import Hub
from ._routes import ROUTES, Handler

_PAGE = Path(__file__).with_name("page")

logger = logging.getLogger("nessi.web")


class App:
    """An ASGI app that serves an agent, with a chat page, JSON routes, AG-UI and the AI SDK's stream.

    Run it by itself, or mount it and enter it with `async with` in the host's lifespan. Each function that it
    takes may be async.

    Args:
        agent: The agent, or a function `(request, user)` that gives one.
        database: Where the conversations are kept. Workers that share it serve the same conversations.
        user: Gives the id of the user who sends a request, or None to refuse it with 401.
        deps: Gives a loop's `deps` from `(request, user)`, whenever the loop starts or resumes.
        credits: Gives a loop's `credits` in the same way.
        may_answer: Says from `(request, user, action)` whether the user may answer a request that has an
            `approver`. Without it, nobody may.
        origins: Other sites whose pages may call the app, such as `"https://app.example.com"`.
        prefix: The start of the app's session ids, which is one name and a slash.
        max_body_bytes: The size of the largest request.
        max_loops: How many loops may run in this process.
        max_per_user: How many running loops, and how many open requests, one user may have in this process.
        shutdown_grace: The seconds that running loops get to pause when the app closes.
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
        run_options = {"deps": deps, "credits": credits}
        for name, given in run_options.items():
            if not (given is None or callable(given)):
                raise TypeError(f"{name}= takes a function, as in {name}=lambda request, user: ...")
        self._service = Service(
            agent, database, prefix, run_options, may_answer, Hub(max_loops, max_per_user)
        )
        self._user, self._origins = user, frozenset(origins)
        self._max_per_user, self._shutdown_grace = max_per_user, shutdown_grace
        self._open_requests = Counter[str]()
        routes = (
            Route(path, _Endpoint(self, handler), methods=[method], name=f"{method} {path}")
            for (method, path), handler in ROUTES.items()
        )
        cors = Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
        )
        self._app = Starlette(
            routes=[Route("/", _page), Mount("/page", StaticFiles(directory=_PAGE)), *routes],
            middleware=[Middleware(SecurityHeaders), *([cors] if origins else [])],
            exception_handlers=dict.fromkeys((HTTPException, StoreError, ClientDisconnect), _refusal),
            lifespan=self._lifespan,
            max_body_size=max_body_bytes,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["nessi.send"] = send
        await self._app(scope, receive, send)

    def store(self, user: str, conversation_id: str) -> Store:
        """The store of one of a user's conversations, for reading or controlling it from your own code."""
        return self._service.database.session(self._service.key(user, conversation_id))

    async def aclose(self) -> None:
        """Pause every loop, and cancel those that take longer than `shutdown_grace`. All can be resumed."""
        await self._service.hub.close(self._shutdown_grace)

    async def __aenter__(self) -> Self:
        self._service.hub.closing = False
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async with self:
            yield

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
        caller = Caller(self._service, request, user)
        send_directly: Send = scope["nessi.send"]

        def send_quickly(message: Message) -> Awaitable[None]:
            """A stream's chunks skip the app's own middleware, which ignores them but costs as much as a delta."""
            return send_directly(message) if "more_body" in message else send(message)

        try:
            await (await handler(caller))(scope, receive, send_quickly)
        finally:
            for live in caller.followed:
                live.task.cancel()
            self._open_requests[user] -= 1
            if not self._open_requests[user]:
                del self._open_requests[user]


@dataclass
class _Endpoint:
    """An ASGI app rather than a function of the request, so that it spans the whole of a streamed response."""

    app: App
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app._serve(self.handler, scope, receive, send)


async def _page(request: Request) -> Response:
    return FileResponse(_PAGE / "index.html")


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
