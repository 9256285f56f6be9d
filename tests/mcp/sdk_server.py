"""A server on the Python SDK, which speaks protocol 2026-07-28. Argument: stdio, http or http-sessions."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

server = MCPServer("test", instructions="Count first.", log_level="ERROR")
counts = {"calls": 0, "cancelled": 0}


@server.tool()
async def count(name: str) -> int:
    counts["calls"] += 1
    return counts[name]


@server.tool()
async def long_text(size: int) -> str:
    return "x" * size


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="grown")
    await ctx.notify_tools_changed()
    return "done"


@server.tool()
async def hang(ctx: Context) -> str:
    try:
        await ctx.report_progress(0)
        await asyncio.Event().wait()
    finally:
        counts["cancelled"] += 1


async def with_sessions(scope, receive, send):
    """Refusing discovery makes the client fall back to the older protocol, which has sessions."""
    is_probe = (b"mcp-method", b"server/discover") in scope.get("headers", ())
    await (Response(status_code=400) if is_probe else app)(scope, receive, send)


if sys.argv[1] == "stdio":
    server.run()
else:
    app = server.streamable_http_app()
    listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
    print("port", listener.getsockname()[1], flush=True)
    config = uvicorn.Config(with_sessions if sys.argv[1] == "http-sessions" else app, log_level="error")
    uvicorn.Server(config).run([listener])
