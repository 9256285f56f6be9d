"""Turns command-line options into nessi's objects."""

import asyncio
import os
from collections.abc import Iterator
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


def lacks_tool(agent: nessi.Agent, name: str) -> bool:
    """False also where a resolver chooses the tools, since only a loop can ask it."""
    if callable(agent.tools):
        return False
    own = [entry for entry in agent.tools if not isinstance(entry, nessi.ai.VendorTool)]
    tools = [each for entry in own for each in ([entry] if callable(entry) else entry)]
    return all((each if isinstance(each, nessi.Tool) else nessi.Tool(each)).name != name for each in tools)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
