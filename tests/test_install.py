"""Installed outside the checkout, from a wheel and from git, nessi runs with no extra and with each one alone.

The git source is the last commit, without uncommitted changes.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import aiohttp
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import clouds, postgres, temporal
from tests.support.ollama import weather_model
from tests.support.outside import ROOT, program
from tests.support.server import Response, Server, document

pytestmark = pytest.mark.timeout(900)

FIRST_USE = '''
import asyncio
import nessi
from nessi.ai import ollama

@nessi.tool
async def weather(city: str) -> dict[str, str]:
    """Tell today's weather in a city."""
    return {"city": city, "forecast": "sunny"}

agent = nessi.Agent(ollama("llama3.1"), system_prompt="You are concise.", tools=[weather])
store = nessi.MemoryStore()

async def main():
    async for event in agent.run("How is the weather in Berlin?", store=store):
        match event:
            case nessi.BlockDelta(kind="text"):
                print(event.delta)
            case nessi.LoopEnd():
                print(event.aggregate.usage.total, event.aggregate.tool_call_count)
    print((await agent.run("And in Paris?", store=store)).reason)

asyncio.run(main())
print(nessi.wait(agent.run("And in Rome?", store=store)).text)
'''
BOT = """
import nessi
from nessi import ai
from nessi.testing import Scripted

agent = nessi.Agent(Scripted("**Hello.**"))
"""
MCP_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("math")
server.add_tool(lambda: 5, name="five")
server.run()
"""


def uv(*arguments):
    done = subprocess.run([sys.executable, "-m", "uv", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that one is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, ROOT)
    (path,) = folder.glob("nessi-*.whl")
    return path


class Installed:
    def __init__(self, folder, requirement):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        uv("venv", "--python", sys.executable, folder / "venv")
        uv("pip", "install", "--python", folder / "venv", requirement)
        (folder / "bot.py").write_text(BOT)

    async def run(self, name, *arguments, **environment):
        command, options = [self.bin / name, *arguments], {"capture_output": True, "text": True}
        return await asyncio.to_thread(
            subprocess.run, command, cwd=self.folder, env=os.environ | environment, **options
        )

    async def output(self, name, *arguments, **environment):
        done = await self.run(name, *arguments, **environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    async def prints(self, code):
        """`code` may await, and has the names of `BOT`."""
        body = "".join(f"    {line}\n" for line in code.splitlines())
        main = f"import asyncio\nasync def main():\n{body}asyncio.run(main())"
        return await self.output("python", "-c", BOT + main)


@pytest.fixture(params=["wheel", "git"])
def install(request, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if request.param == "wheel":
        url = request.getfixturevalue("wheel").as_uri()
    elif program("git") and (ROOT / ".git").exists():
        url = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git clone of nessi")
    return lambda extra="": Installed(tmp_path, f"nessi[{extra}] @ {url}")


def test_the_wheel_holds_every_file(wheel):
    files = (path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts)
    expected = {str(path.relative_to(ROOT / "src")) for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {"nessi/py.typed", "nessi/web/page/index.html"} <= expected <= set(archive.namelist())


async def test_no_extra(install, tmp_path, monkeypatch):
    nessi = install()
    clouds.isolate(monkeypatch, tmp_path)
    async with Server(weather_model) as server:
        done = await nessi.run("python", "-W", "error", "-c", FIRST_USE, OLLAMA_HOST=server.url)
        assert (done.stdout, done.stderr) == ("It is sunny.\n24 1\nstop\nIt is sunny.\n", "")
        assert 'pip install ".[cli]"' in (await nessi.run("nessi", "--help")).stderr
        request = f"base_url='{server.url}').complete('Hi'))"
        for extra, code in {
            "bedrock": f"ai.wait(ai.bedrock('model', region='us-east-1', {request}",
            "vertex": f"ai.wait(ai.vertex('model', project='shop', {request}",
            "prices": "ai.dollar_rates('openai:gpt-4o-mini')",
            "local": "ai.local()",
            "postgres": f"ai.wait(nessi.stores.Postgres('postgresql://{server.url[7:]}/db').sessions())",
            **{extra: f"nessi.{extra}" for extra in ("mcp", "otel", "web", "temporal")},
        }.items():
            assert f'pip install ".[{extra}]"' in (await nessi.run("python", "-c", BOT + code)).stderr
    stored = "print((await agent.run('Hi', store=nessi.stores.SQLite('nessi.db').session('a'))).text)"
    assert await nessi.prints(stored) == "**Hello.**"


async def test_cli(install):
    nessi = install("cli")
    assert "serve" in await nessi.output("nessi", "--help")
    assert await nessi.output("nessi", "chat", "--agent", "bot.py:agent", "Hi") == "**Hello.**"


@pytest.mark.local
async def test_local(install):
    if find_spec("xllamacpp") is None:
        pytest.skip('downloads a model, so it runs only with the local extra: pip install ".[local]"')
    nessi = install("local")
    await nessi.prints("from nessi.ai.providers.local import _convert")  # which a cached model does not need
    model = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    ask = f"ai.provider({model!r}).complete('What is the capital of France?', max_output_tokens=12, temperature=0)"
    assert "Paris" in await nessi.prints(f"print((await {ask}).text)")
    assert "chat" in await nessi.output("nessi", "--help")


async def test_prices(install):
    code = "print(ai.dollar_rates('openai:gpt-4o-mini').price(ai.Usage(input=1000)))"
    assert float(await install("prices").prints(code)) > 0


async def test_bedrock(install, tmp_path, monkeypatch):
    nessi = install("bedrock")
    clouds.isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "not-a-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-secret")
    async with Server(clouds.converse_stream({"text": "Hello."})) as server:
        model = f"ai.bedrock('model', region='us-east-1', base_url='{server.url}')"
        assert await nessi.prints(f"print((await {model}.complete('Hi')).text)") == "Hello."
    assert server.requests[0].headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=not-a-key/")


async def test_vertex(install, tmp_path, monkeypatch):
    nessi = install("vertex")
    clouds.isolate(monkeypatch, tmp_path)
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@example.com", "private_key": key.decode()}
    frame = {"candidates": [{"content": {"parts": [{"text": "Hello."}]}, "finishReason": "STOP"}]}
    reply = Response([f"data: {json.dumps(frame)}\n\n".encode()])
    async with Server(document({"access_token": "not-a-token", "expires_in": 3600}), reply) as server:
        account |= {"project_id": "shop", "token_uri": server.url}
        (tmp_path / "GOOGLE_APPLICATION_CREDENTIALS").write_text(json.dumps(account))
        model = f"ai.vertex('gemini-2.5-flash', project='shop', base_url='{server.url}')"
        assert await nessi.prints(f"print((await {model}.complete('Hi')).text)") == "Hello."
    assert server.requests[1].headers["authorization"] == "Bearer not-a-token"


@pytest.mark.postgres
async def test_postgres(install):
    with postgres.Server(fsync="off") as server:
        code = f"""
async with nessi.stores.Postgres({server.url()!r}) as db:
    await agent.run("Hi", store=db.session("a"))
    print(len(await db.session("a").messages()))
"""
        assert await install("postgres").prints(code) == "2"


async def test_mcp(install, tmp_path):
    nessi = install("mcp")
    entry = {"command": str(nessi.bin / "python"), "args": ["-c", MCP_SERVER], "envFile": ".env"}
    (tmp_path / ".env").write_text("COLOUR=teal\n")
    (tmp_path / "mcp.json").write_text("// A comment.\n" + json.dumps({"mcpServers": {"math": entry}}))
    code = """
async with nessi.mcp.from_config("mcp.json") as servers:
    end = await nessi.Agent(Scripted(Scripted.call("math__five"), "Done."), tools=servers).run("Hi")
    print(end.aggregate.turns[0].tool_calls[0].result)
"""
    assert await nessi.prints(code) == "5"


async def test_otel(install):
    code = "nessi.otel.instrument()\nprint((await agent.run('Hi')).text)"
    assert await install("otel").prints(code) == "**Hello.**"


async def test_web(install, tmp_path):
    nessi = install("web")
    options = [f"{tmp_path}/bot.py:agent", "--port", "0", "--session", tmp_path / "nessi.db"]
    with temporal.Process([nessi.bin / "nessi", "serve", *options]) as server:
        while not (link := re.search(r"(http\S+)#token=(\S+)\n", server.log)):
            assert server.popen.poll() is None, server.log
            await asyncio.sleep(0.05)
        headers = {"authorization": f"Bearer {link[2]}"}
        async with aiohttp.ClientSession(link[1], headers=headers, raise_for_status=True) as client:
            for file in ("", *(f"page/{each.name}" for each in (ROOT / "src/nessi/web/page").glob("*.*"))):
                assert await (await client.get(file)).read()
            events = await client.post("conversations/a/messages", json={"input": "Hi"})
            assert '"reason":"stop"' in await events.text()
            assert "strong" in await (await client.post("markdown", json=["**Hello.**"])).text()


@pytest.mark.temporal
async def test_temporal(install, tmp_path):
    with temporal.Server() as server, postgres.Server(fsync="off") as database:
        nessi = install("temporal")
        command = [nessi.bin / "nessi", "worker", f"{tmp_path}/bot.py:agent", "--temporal", server.address]
        code = f"""
from temporalio.client import Client
async with nessi.stores.Postgres({database.url()!r}) as db:
    remote = nessi.temporal.RemoteAgent("agent", client=await Client.connect({server.address!r}), db=db)
    print((await (await remote.start("Hi", session="a"))).text)
"""
        with temporal.WorkerProcess(command, NESSI_POSTGRES=database.url()) as worker:
            await worker.ready()
            assert await nessi.prints(code) == "**Hello.**"
