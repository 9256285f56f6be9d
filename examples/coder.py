"""A small coding agent: steering, compaction, approvals, and a sub-agent that spends the same credits.

    python examples/coder.py ollama:qwen3 path/to/project "Make the tests pass."

Type a line while it works to steer it. Its file tools stay inside the folder and out of hidden files such as
.env and .git. A command can do anything that you can, so each one is shown and needs a "y". For Linux and macOS.
"""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import nessi

PROMPT = "You are a careful programmer. Read before you write, check your work, and answer briefly."
FILE_BYTES = 100_000
OUTPUT_BYTES = 10_000


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def locate(self, path: str) -> Path:
        found = (self.folder / path).resolve()  # follows links, so one cannot lead outside
        if not found.is_relative_to(self.folder):
            raise nessi.ToolError(f"{path} is outside the project.")
        if any(part.startswith(".") for part in found.relative_to(self.folder).parts):
            raise nessi.ToolError(f"{path} is hidden, and off limits.")
        return found

    @nessi.tool(parallel=True, idempotent=True)
    def list_files(self, path: str = ".") -> list[str]:
        """List one folder of the project. The names of folders end with a slash."""
        if not (folder := self.locate(path)).is_dir():
            raise nessi.ToolError(f"There is no folder {path}.")
        return sorted(item.name + "/" * item.is_dir() for item in folder.iterdir() if item.name[0] != ".")

    @nessi.tool(parallel=True, idempotent=True)
    def read_file(self, path: str) -> str:
        """Read a text file of the project."""
        if not (file := self.locate(path)).is_file():
            raise nessi.ToolError(f"There is no file {path}.")
        if file.stat().st_size > FILE_BYTES:
            raise nessi.ToolError(f"{path} is larger than the limit of {FILE_BYTES} bytes.")
        try:
            return file.read_bytes().decode()
        except UnicodeDecodeError:
            raise nessi.ToolError(f"{path} is not UTF-8 text.") from None

    @nessi.tool(idempotent=True)
    def write_file(self, path: str, content: str) -> str:
        """Create a file of the project, or replace all of its content."""
        file = self.locate(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode())
        return f"Wrote {path}."

    @nessi.tool(needs_approval=True, timeout=120)
    async def run_command(self, command: str) -> dict[str, int | str]:
        """Run a shell command in the project's folder. Gives the end of its output."""
        with tempfile.TemporaryFile() as output:
            process = await asyncio.create_subprocess_shell(
                command,
                cwd=self.folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                code = await process.wait()
            finally:  # a timeout or an abort also ends what the command has started
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
            return {"exit_code": code, "output": output.read().decode(errors="replace")}


def make_agent(provider: nessi.ai.Provider | str, workspace: Workspace) -> nessi.Agent:
    reader = nessi.Agent(
        provider,
        agent_id="explore",
        description="Reads through the project and answers one question, which keeps your context small.",
        system_prompt="Answer the question about the project's code, naming the files.",
        tools=[workspace.list_files, workspace.read_file],
        compactor=nessi.summarize(),
        # Some providers do not know their window.
        compact_at=lambda ctx: ctx.tokens > 0.8 * (ctx.provider.context_window or 32_000),
    )
    return reader.replace(
        agent_id="coder",
        system_prompt=PROMPT,
        tools=[
            workspace.list_files,
            workspace.read_file,
            workspace.write_file,
            workspace.run_command,
            reader.as_tool(parallel=True),
        ],
    )


class Keyboard:
    """A line answers the open question, if there is one, and otherwise steers. Without input, the answer is no."""

    def __init__(self, loop: nessi.Loop) -> None:
        self.loop = loop
        self.question: str | None = None
        self.closed = False
        self.lock = threading.Lock()

    def ask(self, call_id: str) -> None:
        with self.lock:
            self.question = call_id
            if self.closed:
                self.answer("")

    def answer(self, line: str) -> None:
        if self.question:
            approved = line.lower() in ("y", "yes")
            self.loop.push(
                nessi.ApprovalResponse(self.question, approved, None if approved else line or None)
            )
            self.question = None
        elif line:
            with suppress(RuntimeError):  # the loop has just ended
                self.loop.steer(line)

    def listen(self) -> None:
        # Unbuffered, since a thread that waits in `sys.stdin` holds a lock that Python needs to exit.
        with open(0, "rb", buffering=0, closefd=False) as lines:
            for line in lines:
                with self.lock:
                    self.answer(line.decode(errors="replace").strip())
        with self.lock:
            self.closed = True
            self.answer("")


def show(text: str, end: str = "\n") -> None:
    """A model's escape codes stay text."""
    print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), end=end, flush=True)


async def work(agent: nessi.Agent, task: str, budget: nessi.Budget) -> nessi.LoopEnd:
    async with agent.run(task, credits=budget) as loop:
        keyboard = Keyboard(loop)
        threading.Thread(target=keyboard.listen, daemon=True).start()
        async for event in loop:
            match event:
                case nessi.BlockDelta(kind="text"):
                    show(event.delta, end="")
                case nessi.ToolExecutionStart():
                    show(f"\n[{event.name} {event.args.get('path', '')}]")
                case nessi.SubAgentEvent(event=nessi.ToolExecutionStart() as inner):
                    show(f"[{event.name}: {inner.name} {inner.args.get('path', '')}]")
                case nessi.ToolActionRequest():
                    keyboard.ask(event.call_id)
                    show(f"Run {event.args['command']!r}? [y/N]")
                case nessi.SteerApplied():
                    show(f"\n[steered: {event.message}]")
                case nessi.CompactionEnd(summary=str()):
                    show("\n[compacted]")
                case nessi.IssueEvent():
                    show(f"\n[{event.issue.message}]")
                case nessi.LoopEnd():
                    end = event
    return end


def main() -> int:
    parser = argparse.ArgumentParser(description="A small coding agent.")
    parser.add_argument("model", help="such as ollama:qwen3")
    parser.add_argument("folder", type=Path)
    parser.add_argument("task")
    parser.add_argument("--credits", type=int, default=500_000, help="tokens, for the agent and its helper")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    budget = nessi.Budget(options.credits)
    end = asyncio.run(work(make_agent(options.model, Workspace(options.folder)), options.task, budget))
    show(f"\n[{end.reason}, {budget.remaining():.0f} credits left]")
    return 0 if end.reason == "stop" else 1


if __name__ == "__main__":
    sys.exit(main())
