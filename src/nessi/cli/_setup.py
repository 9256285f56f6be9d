"""Turns command-line options into nessi's objects."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

import nessi

from ._load import load_agent, load_module

T = TypeVar("T")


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


@contextmanager
def mistakes() -> Iterator[None]:
    """Around calls that raise for a wrong option or file, with a message that says so."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise click.ClickException(str(error)) from error


@contextmanager
def entered(manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """`async with` for sync code. One task enters and leaves, as MCP's connections require."""
    value: Future[T] = Future()
    leave = asyncio.Event()

    async def hold() -> None:
        async with manager as held:
            value.set_result(held)
            await leave.wait()

    async def enter() -> asyncio.Task[None]:
        task = asyncio.create_task(hold())
        outcomes: list[asyncio.Future[Any]] = [task, asyncio.wrap_future(value)]
        try:
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
            await task
        if task.done():
            task.result()
        return task

    async def finish(task: asyncio.Task[None]) -> None:
        leave.set()
        await task

    task = nessi.wait(enter())
    try:
        yield value.result()
    finally:
        nessi.wait(finish(task))


def make_agent(
    spec: str | None, model: str | None, connection: dict[str, Any], settings: dict[str, Any]
) -> nessi.Agent:
    """Options that are None were not given."""
    connection, settings = _given(connection), _given(settings)
    if connection and (model or "local").partition(":")[0].strip().lower() == "local":
        raise click.UsageError(
            "--base-url and --api-key-env need the --model that is served there, such as openai_compatible:NAME."
        )
    if spec and not model:
        return load_agent(spec).replace(**settings)
    provider = nessi.ai.provider(model or "local", **connection)
    return (
        load_agent(spec).replace(provider=provider, **settings) if spec else nessi.Agent(provider, **settings)
    )


def tools_in(path: Path) -> list[nessi.ToolLike]:
    found: list[nessi.ToolLike] = [
        each for each in vars(load_module(path)).values() if isinstance(each, nessi.Tool)
    ]
    if not found:
        raise click.ClickException(f"{path} defines no tools. Mark its functions with @nessi.tool.")
    return found


def lacking_tool(agent: nessi.Agent, names: Sequence[str]) -> str | None:
    """Of the calls that lead to a request, outermost first, the first for which no agent there has a tool.

    None also where that cannot be known: behind a resolver, or a tool that starts agents with `ctx.run`.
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
