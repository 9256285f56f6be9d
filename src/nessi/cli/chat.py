"""`nessi chat`."""

import math
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path

import click

import nessi

from ._chat import Chat
from ._input import attachment, piped_text
from ._load import load_deps, load_type
from ._setup import EXISTING_FILE, api_key_option, deps_option, entered, make_agent, mistakes, tools_in
from ._signals import unwind_when_ended
from ._terminal import Terminal


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("-m", "--model", metavar="PROVIDER:NAME", help="Such as ollama:llama3.1.  [default: local]")
@click.option("--base-url", metavar="URL", help="Where that model is served.")
@api_key_option
@click.option("-s", "--system", metavar="TEXT", help="The system prompt.")
@click.option("--temperature", type=float, metavar="NUMBER", help="How freely to sample.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="The most tokens in one reply.")
@click.option(
    "-f", "--file", "files", type=EXISTING_FILE, multiple=True, help="Attach an image, PDF or text."
)
@click.option(
    "--tools", "tool_files", type=EXISTING_FILE, multiple=True, help="Python with @nessi.tool functions."
)
@click.option(
    "--mcp", "mcp_files", type=EXISTING_FILE, multiple=True, help="JSON with mcpServers. Each call asks."
)
@click.option(
    "--allow", metavar="TOOL", multiple=True, help="Approve its calls without asking; * is a wildcard."
)
@click.option("--agent", "agent_spec", metavar="FILE:NAME", help="Your own Agent. Other options change it.")
@deps_option
@click.option("--output", metavar="FILE:TYPE", help="Answer with a value of that type, as JSON.")
@click.option("--session", type=click.Path(dir_okay=False, path_type=Path), help="Keep the chat in SQLite.")
@click.option("--conversation", metavar="ID", help="Which one in that file.  [default: chat]")
@click.option("--json", "as_json", is_flag=True, help="Write one event a line.")
def chat(
    prompt: Sequence[str],
    model: str | None,
    base_url: str | None,
    api_key: str | None,
    system: str | None,
    temperature: float | None,
    max_tokens: int | None,
    files: Sequence[Path],
    tool_files: Sequence[Path],
    mcp_files: Sequence[Path],
    allow: Sequence[str],
    agent_spec: str | None,
    deps_spec: str | None,
    output: str | None,
    session: Path | None,
    conversation: str | None,
    as_json: bool,
) -> None:
    """Answer PROMPT, or chat in the terminal.

    Piped input is put before the prompt. Only the answer goes to standard output. The exit status is 0 for
    an answer, 1 for a failure, 3 if a call waits for approval, and 130 after Ctrl-C.
    """
    if conversation is not None and not session:
        raise click.UsageError("--conversation needs --session FILE.")
    if temperature is not None and not 0 <= temperature < math.inf:  # click's range lets nan through
        raise click.UsageError("--temperature must be a number from 0 up.")
    unwind_when_ended()
    terminal = Terminal(as_json=as_json)
    with ExitStack() as stack:
        stack.enter_context(terminal.guarding())
        with mistakes():
            attachments = [attachment(path) for path in files]
            connection = {"base_url": base_url, "api_key": api_key}
            settings = {"system_prompt": system, "temperature": temperature, "max_output_tokens": max_tokens}
            agent = make_agent(agent_spec, model, connection, settings)
            deps = load_deps(deps_spec)
            if output is not None:
                agent = agent.replace(output=load_type(output))
            if tool_files:
                agent = agent.with_tools([each for path in tool_files for each in tools_in(path)])
            texts = [text for text in (piped_text(terminal), " ".join(prompt)) if text.strip()]
            if prompt and not texts and not attachments:
                raise click.UsageError("The prompt is empty.")
            is_interactive = terminal.can_ask and not prompt
            is_resuming = not (is_interactive or texts or attachments)
            if is_resuming and not (session and session.exists()):
                raise click.UsageError("There is no prompt, no piped text and no terminal to chat in.")
            agent, store = stack.enter_context(entered(_opened(agent, mcp_files, session, conversation)))
        runner = Chat(agent, store, deps, terminal, allow, as_json, is_kept=bool(session))
        if is_interactive:
            status = runner.converse(attachments)
        else:
            status = runner.resume() if is_resuming else runner.send([*attachments, *texts])
    sys.exit(status)


@asynccontextmanager
async def _opened(
    agent: nessi.Agent, mcp_files: Sequence[Path], session: Path | None, conversation: str | None
) -> AsyncIterator[tuple[nessi.Agent, nessi.Store]]:
    """The agent with all its MCP servers running, and the conversation's store."""
    async with nessi.opened(agent), AsyncExitStack() as stack:
        for path in mcp_files:
            from nessi.mcp import from_config

            agent = agent.with_tools(await stack.enter_async_context(from_config(path, needs_approval=True)))
        if session:
            from nessi.stores import SQLite

            database = await stack.enter_async_context(SQLite(session))
            yield agent, database.session(conversation or "chat")
        else:
            yield agent, nessi.MemoryStore()
