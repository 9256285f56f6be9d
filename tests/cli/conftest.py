import asyncio
import os
import re
import shlex
import sys
from dataclasses import dataclass

import pytest

TOOLS = '''\
from __future__ import annotations

import asyncio
from pathlib import Path

import nessi


@nessi.tool
def echo(text: str) -> str:
    """Say it again."""
    print("printed", text)
    return text


@nessi.tool(needs_approval=True)
def save(text: str) -> str:
    with Path("saved.txt").open("a") as file:
        file.write(text)
    return "saved"


@nessi.tool
def crash(text: str) -> str:
    raise RuntimeError(text)


@nessi.tool
async def linger(ctx: nessi.ToolContext) -> str:
    ctx.progress("lingering")
    await asyncio.Event().wait()


@nessi.tool
async def confirm(text: str, ctx: nessi.ToolContext) -> str:
    return f"confirmed: {bool(await ctx.request_approval(text))}"


@nessi.client_tool
def pick(options: list[str]) -> int: ...
'''

# Keeps what it was opened with, and saves the next prepared text. Without one, it fails.
EDITOR = """
import pathlib, sys
file, number = pathlib.Path(sys.argv[1]), len(list(pathlib.Path().glob("opened-*")))
pathlib.Path(f"opened-{number}").write_bytes(file.read_bytes())
saved = pathlib.Path(f"edit-{number}")
file.write_bytes(saved.read_bytes()) if saved.exists() else sys.exit(1)
"""

# The terminal must be the child's own for Ctrl-C to reach it.
IN_TERMINAL = "import os, sys; os.login_tty(os.dup(0)); os.execv('/bin/sh', ['sh', '-c', *sys.argv[1:]])"


@dataclass
class Result:
    status: int
    out: str
    err: str


class Screen:
    """The far side of a pseudo-terminal."""

    def __init__(self, process, fd):
        self.process, self.fd, self.raw, self.seen = process, fd, b"", 0
        self.closed = asyncio.Event()
        asyncio.get_running_loop().add_reader(fd, self.read)

    def read(self):
        try:
            data = os.read(self.fd, 65536)
        except OSError:
            data = b""
        self.raw += data
        if not data:
            asyncio.get_running_loop().remove_reader(self.fd)
            self.closed.set()

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", self.raw.decode(errors="replace"))

    async def expect(self, text):
        try:
            async with asyncio.timeout(60):
                while text not in self.text[self.seen :]:
                    assert not self.closed.is_set(), f"No {text!r} in:\n{self.text}"
                    await asyncio.sleep(0.01)
        except TimeoutError:
            pytest.fail(f"No {text!r} in:\n{self.text}")
        self.seen = self.text.index(text, self.seen) + len(text)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    async def answer(self, prompt, keys):
        await self.expect(prompt)
        self.type(keys)

    async def status(self):
        async with asyncio.timeout(60):
            await self.closed.wait()
            assert "Traceback" not in self.text
            return await self.process.wait()


class Cli:
    """Runs `nessi` in a folder that holds tools.py."""

    def __init__(self, folder):
        self.folder, self.processes, self.screens = folder, [], []
        self.env = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30", "INPUTRC": os.devnull}
        self.env.pop("PYTHONUNBUFFERED", None)  # it would hide a missing flush

    async def spawn(self, *command, **streams):
        process = await asyncio.create_subprocess_exec(
            sys.executable, *command, cwd=self.folder, env=self.env, **streams
        )
        self.processes.append(process)
        return process

    async def start(self, *args):
        pipe = asyncio.subprocess.PIPE
        return await self.spawn("-m", "nessi", *args, stdin=pipe, stdout=pipe, stderr=pipe)

    async def __call__(self, *args, input=b""):
        process = await self.start(*args)
        process.stdin.write(input)
        process.stdin.close()
        return await self.finish(process)

    async def finish(self, process):
        out, err = await process.communicate()
        assert b"Traceback" not in err, err.decode()
        return Result(process.returncode, out.decode(), err.decode())

    async def terminal(self, *args, redirect=""):
        if not hasattr(os, "login_tty"):
            pytest.skip("This system has no pseudo-terminals.")
        ours, theirs = os.openpty()
        command = f'exec "$0" -m nessi "$@" {redirect}', sys.executable, *args
        process = await self.spawn("-c", IN_TERMINAL, *command, stdin=theirs)
        os.close(theirs)
        self.screens.append(Screen(process, ours))
        return self.screens[-1]

    def will_edit(self, *contents):
        (self.folder / "editor.py").write_text(EDITOR)
        self.env["VISUAL"] = shlex.join([sys.executable, "editor.py"])
        for number, content in enumerate(contents):
            (self.folder / f"edit-{number}").write_bytes(content)

    def chat(self, server, *args):
        return "chat", "--model", "openai_compatible:m", "--base-url", f"{server.url}/v1", *args


@pytest.fixture
async def cli(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    runner = Cli(tmp_path)
    yield runner
    for process in runner.processes:
        if process.returncode is None:
            process.kill()
            await process.communicate()
    for screen in runner.screens:
        asyncio.get_running_loop().remove_reader(screen.fd)
        os.close(screen.fd)
