"""A server for the one person at this machine."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack

import uvicorn
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request

from nessi import Agent, opened
from nessi.stores import Database

from ._app import App


def serve(
    agent: Agent,
    database: Database,
    *,
    deps: object = None,
    port: int = 8000,
    origins: Collection[str] = (),
    on_ready: Callable[[str, str], object] = lambda url, token: print(
        f"Open {url}#token={token}", flush=True
    ),
) -> None:
    """Serve an agent and its chat page to the one person at this machine, until the process gets a signal.

    This is what `nessi serve` runs. It listens on loopback only, and every request needs a token that is new
    at each start. To serve several users, use `App`.

    Args:
        agent: The agent. Its MCP servers are started and stopped with the server.
        database: Where the conversations are kept.
        deps: The `deps` of every loop.
        port: The port, or 0 for any free one.
        origins: Other sites whose pages may call the app, such as `"http://localhost:3000"`.
        on_ready: Gets the URL and the token before the first request is served. By default it prints a link.
    """
    token = secrets.token_urlsafe(32)

    def user(request: Request) -> str:
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise HTTPException(
                401, "Open the link that nessi serve printed.", {"www-authenticate": "Bearer"}
            )
        return "local"

    app = App(agent, database, user=user, deps=lambda *_: deps, may_answer=lambda *_: True, origins=origins)

    resources = AsyncExitStack()

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await app.aclose()  # first, because uvicorn waits for the streams, which end with their loops
            await super().shutdown(sockets)
            await resources.aclose()  # here, because uvicorn raises the signal again as it returns

    async def main(listener: socket.socket) -> None:
        async with resources:
            await resources.enter_async_context(database)
            await database.sessions(limit=0)  # an unusable file fails now, not at the first request
            await resources.enter_async_context(opened(agent))
            on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/", token)
            # Another Host is a foreign site whose name has been pointed at this machine.
            guarded = TrustedHostMiddleware(app, allowed_hosts=["127.0.0.1", "localhost"])
            config = uvicorn.Config(
                guarded, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=2
            )
            await Server(config).serve([listener])

    with socket.create_server(("127.0.0.1", port)) as listener:
        asyncio.run(main(listener))
