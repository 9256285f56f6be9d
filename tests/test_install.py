"""Installed outside the checkout with nothing but its core dependencies, nessi runs and says what it lacks."""

import asyncio
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.ollama import weather_model
from tests.support.outside import ROOT, program
from tests.support.server import Server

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
CLOUDS = {"bedrock": "bedrock('model', region='us-east-1'", "vertex": "vertex('model', project='shop'"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_first_use(source, tmp_path):
    def run(*command, check=True, **environment):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT)
        (target,) = tmp_path.glob("nessi-*.whl")
        with zipfile.ZipFile(target) as wheel:
            files = (path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts)
            assert {str(path.relative_to(ROOT / "src")) for path in files} <= set(wheel.namelist())
    else:
        if not (program("git") and (ROOT / ".git").exists()):
            pytest.skip("needs a git clone of nessi")
        target = f"git+{ROOT.as_uri()}"
    run(python, "-m", "pip", "install", target)
    async with Server(weather_model) as server:
        done = await asyncio.to_thread(run, python, "-W", "error", "-c", FIRST_USE, OLLAMA_HOST=server.url)
    assert (done.stdout, done.stderr) == ("It is sunny.\n24 1\nstop\nIt is sunny.\n", "")
    assert 'pip install ".[cli]"' in run(python.with_name("nessi"), "--help", check=False).stderr
    for extra, call in CLOUDS.items():
        code = f"from nessi import ai; ai.wait(ai.{call}, base_url='http://127.0.0.1:1').complete('Hi'))"
        assert f'pip install ".[{extra}]"' in run(python, "-c", code, check=False).stderr
    for extra in ("mcp", "otel", "web", "temporal"):
        assert f'pip install ".[{extra}]"' in run(python, "-c", f"import nessi.{extra}", check=False).stderr
