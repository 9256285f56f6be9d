"""Turns command-line options into nessi's objects."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any

import click

import nessi

from ._load import load_agent, load_module

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _key_from(ctx: click.Context, option: click.Parameter, variable: str | None) -> str | None:
    if variable and not os.environ.get(variable):  # not named: it may be the key itself, given by mistake
        raise click.BadParameter("That environment variable is not set. Give its name, not its value.")
    return os.environ[variable] if variable else None


api_key_option = click.option(
    "--api-key-env",
    "api_key",
    metavar="NAME",
    callback=_key_from,
    help="The variable that holds the API key.",
)


deps_option = click.option(
    "--deps", "deps_spec", metavar="FILE:NAME", help="The object that tools and callbacks get as ctx.deps."
)


@contextmanager
def mistakes() -> Iterator[None]:
    """Report a `ValueError` or `TypeError` as a mistake in an option or a file, without a traceback."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise click.ClickException(str(error)) from error


@contextmanager
def entered[T](manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """`async with` for sync code. The same task enters and leaves, which anyio's cancel scopes require."""
    leave = asyncio.Event()

    async def hold(value: asyncio.Future[T]) -> None:
        async with manager as held:
            value.set_result(held)
            await leave.wait()

    async def enter() -> tuple[asyncio.Task[None], T]:
        value = asyncio.Future[T]()
        task = asyncio.Task(hold(value))
        outcomes: list[asyncio.Future[Any]] = [task, value]
        try:
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
        if task.done() or task.cancelling():
            await task  # raises
        return task, value.result()

    async def finish() -> None:
        leave.set()
        await task

    task, value = nessi.wait(enter())
    try:
        yield value
    finally:
        nessi.wait(finish())


def make_agent(
    spec: str | None, model: str | None, connection: dict[str, Any], settings: dict[str, Any]
) -> nessi.Agent:
    """The agent that `spec` names, or a new one. Options that are None were not given."""
    connection, settings = _given(connection), _given(settings)
    if connection and (model or "local").partition(":")[0].strip().lower() == "local":
        raise click.UsageError(
            "--base-url and --api-key-env need the --model that is served there, such as openai_compatible:NAME."
        )
    if model or not spec:
        settings["provider"] = nessi.ai.provider(model or "local", **connection)
    if not spec:
        return nessi.Agent(**settings)
    return load_agent(spec).replace(**settings) if settings else load_agent(spec)


def tools_in(path: Path) -> list[nessi.ToolLike]:
    found: list[nessi.ToolLike] = [
        each for each in vars(load_module(path)).values() if isinstance(each, nessi.Tool)
    ]
    if not found:
        raise click.ClickException(f"{path} defines no tools. Mark its functions with @nessi.tool.")
    return found


def lacking_tool(agent: nessi.Agent, names: Sequence[str]) -> str | None:
    """The name of a tool that a waiting call needs and the agent no longer has.

    `names` are the tools that lead to the call through sub-agents, outermost first. The result is also None
    where we cannot tell: behind a tool resolver, or a tool that starts agents with `ctx.run`.
    """
    team = [agent, *agent.members.values()]
    if not names or any(callable(each.tools) for each in team):
        return None
    entries: list[Any] = [entry for each in team if not callable(each.tools) for entry in each.tools]
    own = [entry for entry in entries if not isinstance(entry, nessi.ai.VendorTool)]
    functions = [each for entry in own for each in ([entry] if callable(entry) else entry)]
    tools = [
        each if isinstance(each, nessi.Tool) else nessi.Tool(each) for each in functions if callable(each)
    ]
    owners = [getattr(tool.function, "__self__", None) for tool in tools if tool.name == names[0]]
    lacks = [lacking_tool(each, names[1:]) if isinstance(each, nessi.Agent) else None for each in owners]
    return (lacks[0] if all(lacks) else None) if lacks else names[0]


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
