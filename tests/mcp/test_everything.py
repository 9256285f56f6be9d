"""Against the MCP project's reference server, over both transports."""

import asyncio
import base64
import os
import signal
from contextlib import AsyncExitStack
from functools import partial

import pytest

import nessi
import nessi.mcp
from nessi.testing import Scripted

from .servers import HERE, HttpProcess, call, everything_script, finish, loop_calling

pytestmark = pytest.mark.node

SLOW = "trigger-long-running-operation"


class Child:
    """The server over stdio, where nessi itself starts it again."""

    def __init__(self, pid_file):
        self.pid_file = pid_file
        command = ("sh", "-c", 'echo $$ > "$0"; exec node "$1" stdio', pid_file, everything_script())
        self.server = partial(nessi.mcp.stdio, *command)

    async def kill(self):
        os.kill(int(self.pid_file.read_text()), signal.SIGKILL)

    async def start(self):
        pass


def over_http():
    return HttpProcess("node", "--require", str(HERE / "loopback.cjs"), everything_script(), "streamableHttp")


@pytest.fixture(params=["stdio", "http"])
async def everything(request, tmp_path):
    async with AsyncExitStack() as stack:
        if request.param == "stdio":
            yield Child(tmp_path / "pid")
        else:
            process = await stack.enter_async_context(over_http())
            process.server = partial(nessi.mcp.http, process.url)
            yield process


async def test_its_tools_stand_beside_local_ones(everything):
    def local() -> str:
        """A local tool."""
        return "here"

    provider = Scripted([Scripted.call("get-sum", a=2, b=3), Scripted.call("local")], "Done.")
    async with everything.server() as server:
        await nessi.Agent(provider, tools=[server, local]).run("Go.")
    specs = {spec.name: spec for spec in provider.requests[0].tools}
    assert specs["get-sum"].description == "Returns the sum of two numbers"
    assert specs["get-sum"].parameters["required"] == ["a", "b"]
    assert "simulate-research-query" not in specs  # runs only as an MCP task
    assert [message.result for message in provider.requests[1].messages[2:]] == [
        "The sum of 2 and 3 is 5.",
        "here",
    ]


async def test_each_kind_of_content_comes_through(everything):
    async with everything.server() as server:
        image = await call(server, "get-tiny-image")
        weather = await call(server, "get-structured-content", location="Chicago")
        links = await call(server, "get-resource-links", count=1)
        embedded = await call(server, "get-resource-reference", resourceType="Blob", resourceId=2)
        error = await call(server, "get-sum", a="two", b=3)
    assert base64.b64decode(image.files[0].data).startswith(b"\x89PNG")
    assert image.result[1] == {"type": "file", "mediaType": "image/png", "attachment": 1}
    assert weather.result == {"temperature": 36, "conditions": "Light rain / drizzle", "humidity": 82}
    assert links.result[1]["type"] == "resource_link"
    assert links.result[1]["uri"].startswith("demo://resource/")
    assert embedded.result[1]["content"].startswith("Resource 2:")
    assert (error.is_error, error.result["reason"]) == (True, "invalid_arguments")
    assert "number" in error.result["error"].lower()


async def test_progress_becomes_events(everything):
    async with everything.server() as server:
        loop = loop_calling(server, SLOW, duration=0.3, steps=3)
        progress = [event.data async for event in loop if event.type == "tool_progress"]
    assert progress == [{"progress": step, "total": 3, "message": None} for step in (1, 2, 3)]


async def test_a_timeout_ends_the_call_and_keeps_the_session(everything):
    async with everything.server(timeout=2) as server:
        assert (await call(server, "toggle-subscriber-updates")).result.startswith("Started")
        assert (await call(server, SLOW, duration=600, steps=1)).result["reason"] == "timeout"
        assert (await call(server, "toggle-subscriber-updates")).result.startswith("Stopped")


async def test_aborting_one_loop_leaves_the_others_their_connection(everything):
    async with everything.server() as server:
        other = asyncio.create_task(call(server, SLOW, duration=1, steps=1))
        loop = loop_calling(server, SLOW, duration=600, steps=6000)

        async def abort():
            loop.abort()

        assert (await finish(loop, abort)).result["reason"] == "not_returned"
        assert "completed" in (await other).result


async def test_a_server_that_dies_mid_call_fails_that_call_and_serves_the_next(everything):
    async def die_and_come_back():
        await everything.kill()
        await everything.start()

    async with everything.server() as server:
        for _ in range(2):
            # Sent again, this call would outlast the test.
            end = await finish(loop_calling(server, SLOW, duration=600, steps=6000), die_and_come_back)
            assert end.result["error"].endswith("The call may have run.")
            assert (await call(server, "echo", message="back")).result == "Echo: back"


async def test_calls_that_meet_a_forgotten_session_all_succeed():
    async with over_http() as process, nessi.mcp.http(process.url) as server:
        await process.kill()
        assert (await call(server, "echo", message="down")).is_error
        await process.start()
        ends = await asyncio.gather(*(call(server, "echo", message=str(n)) for n in range(20)))
    assert [end.result for end in ends] == [f"Echo: {n}" for n in range(20)]


async def test_hints_count_only_when_trusted(everything):
    def flags(server, name):
        tool = next(tool for tool in server if tool.name == name)
        return tool.needs_approval, tool.idempotent, tool.parallel

    async with everything.server(needs_approval=True) as server:
        assert flags(server, "echo") == (True, False, False)
        end = await loop_calling(server, "echo", message="hi")
        assert (end.reason, [request.kind for request in end.pending]) == ("paused", ["approval"])
    async with everything.server(needs_approval=True, trust_hints=True) as server:
        assert flags(server, "echo") == (False, True, True)
        assert flags(server, "toggle-simulated-logging") == (True, False, False)
        assert (await loop_calling(server, "echo", message="hi")).reason == "stop"


async def test_a_rule_of_ones_own_outranks_trusted_hints(everything):
    def rule(name, args):
        return (name, args) == ("echo", {"message": "secret"})

    async with everything.server(prefix="demo", needs_approval=rule, trust_hints=True) as server:
        assert (await loop_calling(server, "demo__echo", message="secret")).reason == "paused"
        assert (await loop_calling(server, "demo__echo", message="hi")).reason == "stop"
