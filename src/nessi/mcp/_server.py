"""An MCP server as a collection of tools. It reconnects when a call finds the connection gone."""

import asyncio
import hashlib
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, Self, TypedDict

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from nessi import Tool, ToolContext, ToolError

from ._connection import ConnectError, Connection, Opener, logger
from ._content import output_of


class ServerOptions(TypedDict, total=False):
    """The options that `stdio`, `http` and `from_config` take."""

    prefix: str
    """Names the tools `prefix__name`, to keep those of several servers apart."""
    needs_approval: bool | Callable[[str, dict[str, Any]], bool | Awaitable[bool]]
    """True for all tools, or a function `(name, args) -> bool` that gets the tool's name without a prefix."""
    trust_hints: bool
    """Believe the server about which of its tools only read, and which are idempotent."""
    timeout: float | None
    """Seconds for one call, 300 by default. None means no limit."""
    connect_timeout: float | None
    """Seconds to start the server and list its tools, 60 by default. None means no limit."""


class Server:
    """An MCP server, as `stdio` and `http` make it. Put it in an agent's `tools`, and open it with `async with`.

    While it is open, iterating it gives its current tools. All loops on the same event loop can share it.
    """

    instructions: str | None = None
    """What the server says about using its tools, for a system prompt. It is set when the server is opened."""

    def __init__(self, label: str, opener: Opener, options: ServerOptions) -> None:
        if unknown := options.keys() - ServerOptions.__optional_keys__:
            raise TypeError(f"An MCP server has no option {', '.join(sorted(unknown))}.")
        for name in ("timeout", "connect_timeout"):
            seconds = options.get(name)
            if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
                raise ValueError(f"{name} must be a number of seconds above 0, or None, not {seconds!r}.")
        self._label = label
        self._opener = opener
        self._options = options
        self._tools: dict[str, Tool[..., object]] = {}
        self._connection: Connection | None = None
        self._connections: set[Connection] = set()  # also earlier ones that are still closing

    async def __aenter__(self) -> Self:
        if self._connection:
            raise RuntimeError(f"The MCP server {self._label} is open already. Loops can share it.")
        try:
            await self._connect().client()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._connection = None
        for connection in self._connections:
            connection.close()
        if self._connections:
            await asyncio.wait([connection.task for connection in self._connections])

    def __iter__(self) -> Iterator[Tool[..., object]]:
        if not self._connection:
            raise RuntimeError(f"The MCP server {self._label} is not open. Use it inside `async with`.")
        return iter(self._tools.values())

    def __repr__(self) -> str:
        return f"<MCP server {self._label}>"

    def _connect(self) -> Connection:
        timeout = self._options.get("connect_timeout", 60) or math.inf
        self._connection = connection = Connection(self._label, self._opener, timeout, self._set_tools)
        self._connections.add(connection)
        connection.task.add_done_callback(lambda _: self._connections.discard(connection))
        return connection

    def _live_connection(self) -> Connection:
        if not self._connection:
            raise ToolError(f"The MCP server {self._label} has been closed. The call was not run.")
        if self._connection.task.get_loop() is not asyncio.get_running_loop():
            raise ToolError(f"The MCP server {self._label} works only in the event loop that opened it.")
        return self._connection if self._connection.usable else self._connect()

    def _set_tools(self, client: Client, listed: list[types.Tool]) -> None:
        self.instructions = client.instructions
        self._tools = {tool.name: tool for tool in map(self._tool, filter(_is_for_model, listed))}

    def _tool(self, listed: types.Tool) -> Tool[..., object]:
        options, name = self._options, listed.name
        hints = (options.get("trust_hints") and listed.annotations) or types.ToolAnnotations()
        only_reads, rule = bool(hints.read_only_hint), options.get("needs_approval", False)

        async def call(args: dict[str, Any], ctx: ToolContext[Any]) -> object:
            return output_of(await self._call(name, args, ctx), ctx.progress)

        asks = (lambda ctx, args: rule(name, args)) if callable(rule) else rule and not only_reads
        title = listed.title or (listed.annotations and listed.annotations.title)
        return Tool.from_schema(
            listed.input_schema,
            call,
            name=_safe_name(options.get("prefix", ""), name),
            description=listed.description or title or name,
            needs_approval=asks,
            idempotent=only_reads or bool(hints.idempotent_hint),
            parallel=only_reads,
            timeout=options.get("timeout", 300),
        )

    async def _call(self, name: str, args: dict[str, Any], ctx: ToolContext[Any]) -> types.CallToolResult:
        try:
            # A server that does not know the session has run nothing. Only then is a call sent again.
            with suppress(SessionNotFoundError):
                return await self._send(name, args, ctx)
            return await self._send(name, args, ctx)
        except ConnectError as error:
            logger.warning("%s", error)  # the cause may quote the server's stderr, which is not for the model
            raise ToolError(
                f"Cannot connect to the MCP server {self._label}. The call was not run."
            ) from error
        except ConnectionClosedError as error:
            text = f"The connection to the MCP server {self._label} failed. The call may have run."
            raise ToolError(text) from error
        except MCPError as error:
            raise ToolError(f"MCP error {error.code}: {error.message}") from error
        except ValidationError as error:
            raise ToolError("The tool ran, but its result does not follow the protocol.") from error

    async def _send(self, name: str, args: dict[str, Any], ctx: ToolContext[Any]) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress({"progress": progress, "total": total, "message": message})

        connection = self._live_connection()
        with connection.in_use():
            client = await connection.client()
            try:
                result = await client.call_tool(name, args, progress_callback=report)
            except SessionNotFoundError:
                connection.retire()
                raise
            await _check_output(client, name, result)
        await connection.catch_up()
        return result


def _is_for_model(tool: types.Tool) -> bool:
    """A server lists the tools behind its user interface too, and leaves it to the client to hide them."""
    match tool.meta:
        case {"ui": {"visibility": list(audience) | str(audience)}} if "model" not in audience:  # MCP Apps
            return False
        case {"openai/visibility": "private"}:  # OpenAI's Apps SDK
            return False
    # A tool that must be run as an MCP task refuses every plain call.
    return not (tool.execution and tool.execution.task_support == "required")


async def _check_output(client: Client, name: str, result: types.CallToolResult) -> None:
    """The check may make a request of its own. If that fails, the call has run and must not be sent again."""
    try:
        if not result.is_error:
            await client.session.validate_tool_result(name, result)
    except (RuntimeError, MCPError) as error:
        summary = str(error).partition("\n")[0]
        raise ToolError(f"The tool ran, but its output failed the check: {summary}") from error


def _safe_name(prefix: str, name: str) -> str:
    """A name that all vendors take. It depends on no other tool, so that a stored approval keeps its meaning."""
    joined = f"{prefix}__{name}" if prefix else name
    safe = re.sub(r"[^a-zA-Z0-9_-]|^(?![a-zA-Z_])", "_", joined)
    if safe == joined and len(safe) <= 64 and "__" not in f"{prefix}_":
        return safe
    return f"{safe[:55]}_{hashlib.sha256(json.dumps([prefix, name]).encode()).hexdigest()[:8]}"
