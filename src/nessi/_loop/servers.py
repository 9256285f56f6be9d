"""Opens the tool servers of an agent, its team and its sub-agents. One that they share is opened once."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from .._base.callbacks import layers
from .settings import Settings


@asynccontextmanager
async def opened(agent: Settings) -> AsyncIterator[None]:
    """Enter each async context manager, such as an MCP server, that is listed among these agents' tools.

    What a resolver returns, and what a tool starts with `ctx.run`, cannot be known beforehand and is left to them.
    """
    servers = {id(each): each for each in _tools_within(agent, set())}.values()
    async with AsyncExitStack() as stack:
        for each in servers:
            if isinstance(each, AbstractAsyncContextManager):
                await stack.enter_async_context(each)
        yield


def _tools_within(leader: Settings, seen: set[Settings]) -> Iterator[Any]:
    for agent in (leader, *leader.members.values()):
        if agent in seen or callable(agent.tools):
            continue
        seen.add(agent)
        for entry in agent.tools:
            for tool in entry if isinstance(entry, list | tuple) else (entry,):
                yield tool
                for layer in layers(tool) if callable(tool) else ():
                    if isinstance(owner := getattr(layer, "__self__", None), Settings):  # from as_tool()
                        yield from _tools_within(owner, seen)
