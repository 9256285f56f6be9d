"""The two ways to reach a server."""

import asyncio
import os
import re
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TextIO, Unpack
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from ._connection import ConnectError, cause_of, logger
from ._limit import LIMITED_LINES, MESSAGE_BYTES, limit_body
from ._server import Server, ServerOptions

_LINE_CHARS = 2000

_client = partial(Client, cache=None, validate_tool_results=False)


def stdio(
    command: str | os.PathLike[str],
    *args: str | os.PathLike[str],
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    **options: Unpack[ServerOptions],
) -> Server:
    """An MCP server that runs as a child process. It starts when you open it with `async with`.

    Args:
        command: The program.
        args: Its arguments.
        env: Its environment. Of your own variables it gets only a few basics, such as `PATH` and `HOME`.
        cwd: Its working directory.
        options: See `ServerOptions`.
    """
    label = options.get("prefix") or os.path.basename(command)
    parameters = StdioServerParameters(
        command=os.fspath(command),
        args=[os.fspath(arg) for arg in args],
        env=dict(env or {}),
        cwd=None if cwd is None else os.fspath(cwd),
        encoding=LIMITED_LINES,
    )

    @asynccontextmanager
    async def opener(on_gone: Callable[[], None]) -> AsyncIterator[Client]:
        async with _logged_stderr(label) as stderr:
            yield _client(_watched_process(parameters, stderr, on_gone))

    return Server(label, opener, options)


@asynccontextmanager
async def _logged_stderr(label: str) -> AsyncIterator[TextIO]:
    """Log a server's stderr with escape codes made harmless, and add its last lines to a failure's message."""
    reading, writing = os.pipe()
    last_lines: deque[str] = deque(maxlen=10)

    def pass_on() -> None:
        with open(reading, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(_LINE_CHARS):
                last_lines.append(line)
                logger.warning("%s: %r", label, line.rstrip())

    reader = threading.Thread(target=pass_on, name="nessi-mcp-stderr", daemon=True)
    reader.start()
    try:
        with open(writing, "w") as stderr:
            yield stderr
    except Exception as error:
        await asyncio.to_thread(reader.join, 1)  # briefly, since the server's children may hold the pipe open
        if said := "".join(last_lines.copy()).strip():
            raise ConnectError(f"{cause_of(error)}. It last wrote {said!r}") from error
        raise


@asynccontextmanager
async def _watched_process(
    parameters: StdioServerParameters, stderr: TextIO, on_gone: Callable[[], None]
) -> AsyncIterator[Any]:
    """The SDK tells nobody that an idle server has ended, so its messages are relayed to see them end."""
    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def relay() -> None:
        with sender:
            async for message in read:
                await sender.send(message)
        on_gone()

    with sender, receiver:
        async with stdio_client(parameters, stderr) as (read, write), anyio.create_task_group() as tasks:
            tasks.start_soon(relay)
            yield receiver, write
            tasks.cancel_scope.cancel()


def http(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    auth: httpx2.Auth | None = None,
    **options: Unpack[ServerOptions],
) -> Server:
    """An MCP server that speaks Streamable HTTP. It connects when you open it with `async with`.

    Args:
        url: The server's MCP endpoint.
        headers: Sent with every request, such as `Authorization`.
        auth: Signs requests in, such as one of the MCP SDK's OAuth providers.
        options: See `ServerOptions`.
    """
    address = urlsplit(url := url.strip())
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError("The URL of an MCP server must start with http:// or https:// and a host.")
    trimmed = {name: value.strip() for name, value in (headers or {}).items()}
    for name, value in trimmed.items():
        if not re.fullmatch(r"[\t -~]*", value):  # checked here, since httpx's error would quote the value
            raise ValueError(f"The header {name!r} holds a line break or a character that is not ASCII.")

    @asynccontextmanager
    async def opener(on_gone: Callable[[], None]) -> AsyncIterator[Client]:
        refusal = None

        async def inspect(response: httpx2.Response) -> None:
            nonlocal refusal
            limit_body(response)
            if response.request.method == "POST":
                await _mark_lost_session(response)
                refusal = response.status_code if response.is_error else None

        timeout = httpx2.Timeout(30, read=None)  # calls have their own, and notifications can be rare
        limits = httpx2.Limits(max_connections=None)
        try:
            async with httpx2.AsyncClient(
                headers=trimmed,
                auth=auth,
                timeout=timeout,
                limits=limits,
                event_hooks={"response": [inspect]},
            ) as client:
                yield _client(
                    streamable_http_client(
                        url,
                        http_client=client,
                        max_sse_event_size=MESSAGE_BYTES,
                        keep_open_on_network_error=True,
                    )
                )
        except Exception as error:
            if refusal:  # the SDK's error leaves the status out
                raise ConnectError(f"it answered with HTTP status {refusal}") from error
            raise

    # Only the host is ever shown: the rest of a URL may hold a key.
    return Server(options.get("prefix") or address.netloc.rpartition("@")[2], opener, options)


async def _mark_lost_session(response: httpx2.Response) -> None:
    """The spec says 404 for an unknown session. server-everything, and servers modelled on it, say 400."""
    suspect = response.status_code == 400 and MCP_SESSION_ID in response.request.headers
    if suspect and b"session" in (await response.aread()).lower():
        response.status_code = 404
