"""`nessi serve` and the load benchmark, as processes."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import aiohttp

from tests.support.outside import ROOT
from tests.web.harness import Client, process

AGENT = """
import asyncio, os
import nessi
from nessi.testing import Scripted

async def reply(request):
    await asyncio.sleep(float(os.environ["DELAY"]))
    return request.system_prompt or "Hello."

class ToolServer:
    def __iter__(self):
        return iter(self.tools)

    async def __aenter__(self):
        self.tools = []

    async def __aexit__(self, *exception):
        open("closed", "w").close()

agent = nessi.Agent(Scripted(reply), tools=[ToolServer()], system_prompt=lambda ctx: ctx.deps)
greeting = "Moin."
"""


@asynccontextmanager
async def nessi_serve(folder, *options, delay=0):
    (folder / "bot.py").write_text(AGENT)
    command = (
        sys.executable,
        "-c",
        "from nessi.cli import main; main()",
        "serve",
        "bot.py:agent",
        "--port",
        "0",
        *options,
    )
    async with process(*command, cwd=folder, env=os.environ | {"DELAY": str(delay)}) as child:
        url, token = re.fullmatch(
            r"Open (http://127.0.0.1:\d+/)#token=(\S{40,})\n", (await child.stdout.readline()).decode()
        ).groups()
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {token}"}) as session:
            yield Client(session, url), child


async def test_serve_wants_its_token_its_host_and_its_origin(tmp_path):
    async with nessi_serve(tmp_path) as (client, _), aiohttp.ClientSession() as stranger:
        assert await Client(stranger, client.url).status("GET", "conversations") == 401
        assert await client.status("GET", "conversations", headers={"authorization": "Bearer wröng"}) == 401
        assert await client.status("GET", "conversations", headers={"host": "other.example"}) == 400
        assert await client.status("GET", "conversations", headers={"origin": "https://other.example"}) == 403
        assert (await client.run("messages", {"input": "Hi"}))[-1]["text"] == "Hello."


async def test_serve_gives_its_loops_the_deps(tmp_path):
    async with nessi_serve(tmp_path, "--deps", "bot.py:greeting") as (client, _):
        assert (await client.run("messages", {"input": "Hi"}))[-1]["text"] == "Moin."


async def test_a_signal_ends_serve_with_a_stream_open_and_the_loop_resumes(tmp_path):
    async with nessi_serve(tmp_path, delay=1000) as (client, child):
        stream = await client.stream("messages", {"input": "Hi"})
        await stream.until("turn_start")
        child.send_signal(signal.SIGINT)
        await stream.rest()
        assert await child.wait() == 130
        assert (tmp_path / "closed").exists()
    async with nessi_serve(tmp_path) as (client, _):
        assert (await client.run("resume"))[-1]["text"] == "Hello."


def test_a_short_load_run_loses_nothing():
    command = (
        sys.executable,
        ROOT / "benchmarks" / "web_load.py",
        "--deltas",
        "5",
        "--flood-mb",
        "100",
        "--json",
    )
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for run in (figures["alone"], figures["beside stalled clients"]):
        assert (run["streams open at once"], run["events lost"]) == (500, 0)
    assert figures["stalled clients"]["memory growth, MB"] < 40


WITH_DEPS = """
import nessi, nessi.stores, nessi.web
from nessi.testing import Scripted

agent = nessi.Agent(Scripted(lambda request: request.system_prompt), system_prompt=lambda ctx: ctx.deps)
nessi.web.serve(agent, nessi.stores.SQLite("chats.db"), deps="The kitchen shop.", port=0)
"""


async def test_serve_gives_each_loop_its_deps(tmp_path):
    async with process(sys.executable, "-c", WITH_DEPS, cwd=tmp_path) as child:
        url, token = (await child.stdout.readline()).decode().split()[1].split("#token=")
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {token}"}) as session:
            end = (await Client(session, url).run("messages", {"input": "Hi"}))[-1]
    assert end["text"] == "The kitchen shop."
