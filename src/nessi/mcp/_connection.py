"""One session with a server.

The SDK's client must be closed by the task that opened it, so each session runs in a task of its own.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

import anyio
from mcp import Client, types
from mcp.client.subscriptions import ListenNotSupportedError

from nessi import NessiError

type Opener = Callable[[Callable[[], None]], AbstractAsyncContextManager[Client]]
"""Makes a client that is not yet entered. Its argument is a function to call when the server has ended."""

_MAX_PAGES = 1000
_RELISTEN_DELAY = 1
_LONGEST_RELISTEN_DELAY = 30
_LIST_PATIENCE = 2

logger = logging.getLogger("nessi.mcp")


class ConnectError(NessiError):
    """A server could not be started or reached, or did not list its tools."""


class Connection:
    def __init__(
        self, label: str, opener: Opener, timeout: float, on_tools: Callable[[Client, list[types.Tool]], None]
    ) -> None:
        self.usable = True
        self._label = label
        self._timeout = timeout
        self._on_tools = on_tools
        self._client: Client | None = None
        self._failure = "it was closed"
        self._calls = 0
        self._settled = asyncio.Event()
        self._list_changed = asyncio.Event()
        self._list_current = asyncio.Event()
        self._scope = anyio.CancelScope()
        # An empty context keeps the session out of the trace of whichever call happened to start it.
        self.task = asyncio.Task(self._hold(opener), name="nessi-mcp", context=contextvars.Context())

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise ConnectError(f"Cannot connect to the MCP server {self._label}: {self._failure}.")
        return self._client

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self.usable:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and close after the running ones, so that each gets its own result or error."""
        self.usable = False
        if not self._calls:
            self.close()

    def close(self) -> None:
        self.usable = False
        self._scope.cancel()

    async def catch_up(self) -> None:
        """Wait briefly if the list of tools is being fetched, so that the next turn has those that a call added."""
        await asyncio.sleep(0)  # the SDK hands on each notification in a new task
        with anyio.move_on_after(_LIST_PATIENCE):
            await self._list_current.wait()

    async def _hold(self, opener: Opener) -> None:
        self._scope.deadline = anyio.current_time() + self._timeout
        try:
            with self._scope:
                async with opener(self._on_gone) as client:
                    client.message_handler = self._on_message
                    async with client:
                        await self._serve(client)
            if anyio.current_time() >= self._scope.deadline:
                self._failure = f"it did not answer within {self._timeout} s"
        except Exception as error:
            self._failure = cause_of(error)
            if self._client:
                logger.warning("Lost the MCP server %s: %s.", self._label, self._failure)
        finally:
            self.usable = False
            self._settled.set()
            self._list_current.set()

    async def _serve(self, client: Client) -> None:
        async with anyio.create_task_group() as tasks:
            offer = client.server_capabilities.tools
            if offer and offer.list_changed:
                subscribed = asyncio.Event()
                tasks.start_soon(self._listen, client, subscribed)
                await subscribed.wait()
            self._list_changed.clear()
            self._on_tools(client, await _all_tools(client) if offer else [])
            self._client, self._scope.deadline = client, float("inf")
            self._settled.set()
            await self._follow_list(client)

    async def _follow_list(self, client: Client) -> None:
        while True:
            if not self._list_changed.is_set():
                self._list_current.set()
            await self._list_changed.wait()
            self._list_changed.clear()
            try:
                with anyio.fail_after(self._timeout):
                    self._on_tools(client, await _all_tools(client))
            except Exception as error:
                logger.warning("The MCP server %s keeps its old tools: %s.", self._label, cause_of(error))

    async def _listen(self, client: Client, subscribed: asyncio.Event) -> None:
        """Since protocol 2026-07-28 a server reports changes only to subscribers. Older ones do so unasked."""
        delay = _RELISTEN_DELAY
        while True:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    subscribed.set()
                    delay = _RELISTEN_DELAY
                    self._note_change()  # changes between two subscriptions are not replayed
                    async for _ in changes:
                        self._note_change()
            except ListenNotSupportedError:
                return
            except Exception as error:
                logger.debug("Lost the subscription to %s: %s.", self._label, cause_of(error))
            finally:
                subscribed.set()
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_RELISTEN_DELAY)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._note_change()

    def _note_change(self) -> None:
        self._list_current.clear()
        self._list_changed.set()

    def _on_gone(self) -> None:
        self.usable = False
        if self._client:  # before that, the handshake fails and says why
            self.retire()


async def _all_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if (cursor := page.next_cursor) is None:
            return tools
    raise ConnectError(f"its list of tools is past the limit of {_MAX_PAGES} pages")


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") or type(error).__name__
