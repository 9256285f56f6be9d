"""Mailboxes in a database. One query a tick asks what was posted since the last, however many mailboxes are watched.

It is polled, because LISTEN does not pass a pooler in transaction mode and SQLite has nothing like it.
"""

import asyncio
import contextvars
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from .. import Letter, Mailbox
from .._log.for_stores import INBOX, Ring
from ._index import escaped

_LOOPS_TICK, _FOLLOWERS_TICK = 0.1, 0.03
_CLAIMS_SECONDS = 1
_SWEEP_SECONDS = 60
UNREAD_SECONDS = 600
"""After so long, unread events are swept away. There are some only if a follower and its loop have both died."""

Address = tuple[str, str]
"""The names of a conversation and of a mailbox."""

logger = logging.getLogger("nessi")


class Mail(ABC):
    """The letters of one database."""

    def __init__(self) -> None:
        self._pollers: dict[asyncio.AbstractEventLoop, _Poller] = {}
        self._swept_at = -float(_SWEEP_SECONDS)
        self._cursor = 0

    def _mailbox(self, name: str, box: str) -> Mailbox:
        return _Mailbox(self, (name, box))

    def _ring(self, address: Address) -> None:
        for poller in list(self._pollers.values()):
            poller.ring(address)

    @abstractmethod
    async def _post(self, name: str, box: str, id: str, body: bytes) -> int | None:
        """A post to the inbox also raises a count in the conversation's row, so that the next append notices it."""

    @abstractmethod
    async def _letters(self, name: str, box: str, after: int) -> Sequence[tuple[int, bytes]]: ...

    @abstractmethod
    async def _remove(self, name: str, box: str, numbers: list[int]) -> None: ...

    @abstractmethod
    async def _posted(self, cursor: int) -> tuple[int, Sequence[tuple[bytes, bytes, int]]]:
        """The next cursor, and the name, mailbox and number of each letter since this one. Some may come again."""

    @abstractmethod
    async def _answers(self, first: str, beyond: str) -> Sequence[tuple[bytes, bytes]]:
        """The name and id of each answer that waits in an inbox."""

    @abstractmethod
    async def _sweep(self) -> None: ...

    @abstractmethod
    async def _claimed(self, names: list[str]) -> Collection[str]:
        """Those of these conversations that some process has claimed."""


class Gathered:
    """Calls that come within `seconds` share one statement, which takes an array for each of their arguments.

    Each of its rows starts with the ordinal of the call that it is for.
    """

    def __init__(self, sql: str, seconds: float) -> None:
        self._sql, self._seconds = sql, seconds
        self._waiting: dict[
            asyncio.AbstractEventLoop, dict[asyncio.Future[list[Any]], tuple[object, ...]]
        ] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, query: Callable[..., Awaitable[list[Any]]], *values: object) -> list[Any]:
        event_loop = asyncio.get_running_loop()
        if event_loop not in self._waiting:
            self._waiting[event_loop] = {}
            self._tasks.add(task := asyncio.Task(self._send(query), loop=event_loop, name="nessi-mail"))
            task.add_done_callback(self._tasks.discard)
        rows: asyncio.Future[list[Any]] = event_loop.create_future()
        self._waiting[event_loop][rows] = values
        return await rows

    async def _send(self, query: Callable[..., Awaitable[list[Any]]]) -> None:
        try:
            await asyncio.sleep(self._seconds)
        finally:
            waiting = self._waiting.pop(asyncio.get_running_loop())
        calls = {rows: values for rows, values in waiting.items() if not rows.done()}
        found: list[list[Any]] = [[] for _ in calls]
        failure = None
        try:
            for row in await query(self._sql, *map(list, zip(*calls.values(), strict=True))) if calls else ():
                found[row[0] - 1].append(row[1:])
        except Exception as error:
            failure = error
        for rows, own in zip(calls, found, strict=True):
            if not rows.done():
                rows.set_exception(failure) if failure else rows.set_result(own)


class _Mailbox(Mailbox):
    def __init__(self, mail: Mail, address: Address) -> None:
        self._mail, self._address = mail, address

    async def post(self, id: str, body: bytes) -> int | None:
        mail = self._mail
        number = await mail._post(*self._address, escaped(id), body)
        mail._ring(self._address)
        if self._address[1] != INBOX and time.monotonic() - mail._swept_at > _SWEEP_SECONDS:
            mail._swept_at = time.monotonic()
            await mail._sweep()
        return number

    async def read(self, after: int = 0) -> Sequence[Letter]:
        return [Letter(*row) for row in await self._mail._letters(*self._address, after)]

    async def remove(self, numbers: Collection[int]) -> None:
        if numbers:
            await self._mail._remove(*self._address, list(numbers))

    def watch(self, ring: Ring) -> Callable[[], object]:
        mail, event_loop = self._mail, asyncio.get_running_loop()
        poller = mail._pollers.get(event_loop) or _Poller(mail, event_loop)
        poller.add(self._address, ring)
        return lambda: poller.discard(self._address, ring)


class _Poller:
    """Polls for one event loop, while that watches any mailbox. A loop that ends within a tick costs only a timer."""

    def __init__(self, mail: Mail, event_loop: asyncio.AbstractEventLoop) -> None:
        self._mail, self._event_loop = mail, event_loop
        self._rings: dict[Address, tuple[Ring, ...]] = {}
        self._followed: set[Address] = set()
        self._told_of_release: set[Address] = set()
        self._claims_due = 0.0
        self._cursor = mail._cursor
        self._seen: set[int] = set()
        self._next: asyncio.TimerHandle | asyncio.Task[None]
        self._wait(_LOOPS_TICK)
        mail._pollers[event_loop] = self

    def add(self, address: Address, ring: Ring) -> None:
        self._rings[address] = (*self._rings.get(address, ()), ring)
        if address[1] != INBOX:
            self._followed.add(address)

    def discard(self, address: Address, ring: Ring) -> None:
        if others := tuple(each for each in self._rings.pop(address) if each is not ring):
            self._rings[address] = others
            return
        self._followed.discard(address)
        self._told_of_release.discard(address)
        if not self._rings:
            self._next.cancel()
            self._mail._cursor = self._cursor
            del self._mail._pollers[self._event_loop]

    def ring(self, address: Address) -> None:
        for ring in self._rings.get(address, ()):
            ring()

    def _wait(self, seconds: float) -> None:
        # Without a context, which would keep the first watcher's loop in memory.
        self._next = self._event_loop.call_later(seconds, self._start, context=contextvars.Context())

    def _start(self) -> None:
        self._next = asyncio.Task(self._tick(), loop=self._event_loop, name="nessi-mail")

    async def _tick(self) -> None:
        try:
            await self._poll()
            seconds = _FOLLOWERS_TICK if self._followed else _LOOPS_TICK
        except Exception as error:
            logger.warning("Still waiting: %s", error)
            seconds = 1
        if self._rings:
            self._wait(seconds)

    async def _poll(self) -> None:
        self._cursor, rows = await self._mail._posted(self._cursor)
        for address in {
            (name.decode(), box.decode()) for name, box, number in rows if number not in self._seen
        }:
            self.ring(address)
        self._seen = {number for _, _, number in rows}
        if self._followed and time.monotonic() >= self._claims_due:
            self._claims_due, asked = time.monotonic() + _CLAIMS_SECONDS, self._followed.copy()
            claimed = await self._mail._claimed(list({name for name, _ in asked}))
            released = {address for address in asked if address[0] not in claimed}
            for address in released - self._told_of_release:
                self.ring(address)
            self._told_of_release = released
