"""Many tasks wait for rows, and one query a tick serves them all."""

import asyncio
import logging
from typing import Any

from .. import StoreError
from ..stores import Postgres

logger = logging.getLogger("nessi.temporal")
Rows = list[tuple[Any, ...]]


class Poller:
    """`query` takes an array for each parameter of `wait`, and starts each row with its waiter's ordinal."""

    def __init__(self, db: Postgres, query: str, interval: float) -> None:
        self._db = db
        self._query = query
        self._interval = interval
        self._waiters: dict[asyncio.Future[Rows], tuple[object, ...]] = {}
        self._task: asyncio.Task[None] | None = None

    async def wait(self, *parameters: object) -> Rows:
        rows: asyncio.Future[Rows] = asyncio.get_running_loop().create_future()
        self._waiters[rows] = parameters
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._poll(), name="nessi-poller")
        try:
            return await rows
        finally:
            del self._waiters[rows]

    async def _poll(self) -> None:
        while waiters := self._waiters.copy():
            try:
                await self._serve(waiters)
            except StoreError as error:
                logger.warning("Still waiting: %s", error)
                await asyncio.sleep(1)
            await asyncio.sleep(self._interval)

    async def _serve(self, waiters: dict[asyncio.Future[Rows], tuple[object, ...]]) -> None:
        columns = [list(column) for column in zip(*waiters.values(), strict=True)]
        found: dict[int, Rows] = {}
        for row in await self._db.query(self._query, *columns, idempotent=True):
            found.setdefault(row[0], []).append(row[1:])
        for ordinal, rows in enumerate(waiters, 1):
            if ordinal in found and not rows.done():
                rows.set_result(found[ordinal])
