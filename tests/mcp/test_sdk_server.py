"""Against the Python SDK's server: the protocol without sessions, and the older one's 404."""

import sys

import pytest

import nessi.mcp

from .servers import HERE, HttpProcess, call, finish, loop_calling, until

COMMAND = (sys.executable, str(HERE / "sdk_server.py"))


@pytest.fixture
async def server(request):
    if request.param == "stdio":
        async with nessi.mcp.stdio(*COMMAND, "stdio") as server:
            yield server
    else:
        async with HttpProcess(*COMMAND, request.param) as process, nessi.mcp.http(process.url) as server:
            yield server


def has_grown(server):
    return "grown" in [tool.name for tool in server]


@pytest.mark.parametrize("server", ["stdio", "http"], indirect=True)
async def test_a_subscription_brings_new_tools(server):
    await call(server, "grow")
    await until(lambda: has_grown(server))
    assert (await call(server, "grown")).result == "new"


@pytest.mark.parametrize("server", ["stdio", "http", "http-sessions"], indirect=True)
async def test_an_abort_cancels_the_work_on_the_server(server):
    loop = loop_calling(server, "hang")

    async def abort():
        loop.abort()

    async def is_cancelled():
        return (await call(server, "count", name="cancelled")).result == {"result": 1}

    assert (await finish(loop, abort)).result["reason"] == "not_returned"
    await until(is_cancelled)


@pytest.mark.parametrize("server", ["http-sessions"], indirect=True)
async def test_a_result_of_several_megabytes_arrives(server):
    assert (await call(server, "long_text", size=5_000_000)).result == {"result": "x" * 5_000_000}


async def test_after_a_404_the_call_runs_once_in_a_new_session():
    async with HttpProcess(*COMMAND, "http-sessions") as process, nessi.mcp.http(process.url) as server:
        await process.kill()
        await process.start()
        assert (await call(server, "count", name="calls")).result == {"result": 1}


async def test_the_list_is_followed_across_a_restart():
    async with HttpProcess(*COMMAND, "http") as process, nessi.mcp.http(process.url) as server:
        await call(server, "grow")
        await until(lambda: has_grown(server))
        await process.kill()
        await process.start()
        await until(lambda: not has_grown(server))
        assert (await call(server, "count", name="calls")).result == {"result": 1}


@pytest.mark.parametrize("server", ["http"], indirect=True)
async def test_instructions_come_with_discovery(server):
    assert server.instructions == "Count first."
