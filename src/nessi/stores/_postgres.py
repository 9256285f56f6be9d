"""Conversations in PostgreSQL, which many machines can share.

Every operation is one statement that commits by itself, so a client that freezes holds no lock. Each of
nessi's own is also safe to send twice, so it can wait out a restart or a failover.
"""

import asyncio
import time
import weakref
from collections.abc import AsyncIterator, Collection, Hashable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from .. import SessionBusy, Store, StoreConflict, StoreError
from .._base.checks import needs_extra
from ..records import Imported
from . import _postgres_sql as sql
from ._database import Database
from ._folds import CACHE_BYTES
from ._index import Change, Waiting
from ._leases import Leases
from ._mail import Gathered
from ._outages import TIMEOUT, Statement, checked_seconds
from ._session import NO_LIMIT, Claim, Session, check_format, encoded

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool

_HEAD_START = 2  # seconds after an outage in which holders renew, before anyone takes their place
_CANCEL_SECONDS = 2

_SMALL = 32 * 1024  # larger values are slow in an array, and do not leave in one write


class Postgres(Database):
    """Conversations in a PostgreSQL database, which many machines can share. Needs the extra `postgres`.

    The tables are created on first use.

    Args:
        url: A libpq URL or connection string, or an open psycopg `AsyncConnectionPool`, which you close yourself.
        lease: Seconds after which a dead process's conversations are free for other loops.
        connections: The most connections to open for a URL.
        timeout: Seconds that an operation waits for a server that restarts, fails over or is full.
        cache_bytes: About how much memory to use for the conversations that were used last.
    """

    def __init__(
        self,
        url: "str | AsyncConnectionPool[Any]",
        *,
        lease: float = 12,
        connections: int = 8,
        timeout: float = TIMEOUT,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        with needs_extra("postgres"):
            from ._psycopg import link_to
        super().__init__(cache_bytes)
        self._lease = lease = checked_seconds("lease", lease)
        self._timeout = checked_seconds("timeout", timeout)
        if not (isinstance(connections, int) and connections > 0):
            raise ValueError(f"connections must be a whole number from 1 up, not {connections!r}.")
        link = self._link = link_to(url, connections)
        self._leases = Leases(
            lease / 4, lambda *held: link.send_from_thread(Statement(sql.RENEW, (*held, lease)), lease / 4)
        )
        self._is_ready = False
        self._post_events, self._read_events = Gathered(sql.POST_EVENTS, 0.02), Gathered(sql.READ_EVENTS, 0)
        self._missing: set[str] = set()  # what this role or server could not add to older tables
        weakref.finalize(self, link.stop).atexit = False

    def __repr__(self) -> str:
        return f"Postgres(<{self._link.label}>)"

    def session(self, id: str, *, max_stall: float | None = None) -> Store:
        """The store of one conversation, which exists from its first record on.

        With `max_stall`, a loop whose event loop is blocked for so many seconds stops renewing its lease, so that
        another process can take the conversation over.
        """
        return Session(self, id, None if max_stall is None else checked_seconds("max_stall", max_stall))

    async def query(self, sql: str, *values: object, idempotent: bool = False) -> list[tuple[Any, ...]]:
        """Run one SQL statement, with `$1`, `$2`... for the values, and give its rows. It is for your own tables.

        The statement commits by itself. If the connection fails, it is sent again only if it is `idempotent`.
        """
        return await self._send(Statement(sql, values, idempotent, is_own=False))

    async def aclose(self) -> None:
        self._leases.rest()
        await self._link.aclose()

    @property
    def _key(self) -> Hashable:
        return self._link.key

    async def _load(self, name: str, after: int, before: int = NO_LIMIT) -> Sequence[tuple[bytes]]:
        return await self._query(sql.LOAD, name, after, before)

    async def _load_last(self, name: str, count: int, before: int) -> Sequence[tuple[int, bytes]]:
        return await self._query(sql.LOAD_LAST, name, before, count)

    async def _load_from_checkpoint(self, name: str) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
        if not await self._has("nessi_checkpoints"):
            return 0, None, await self._load(name, 0)
        rows = await self._query(sql.LOAD_FROM_CHECKPOINT, name)
        if not (rows and rows[0][0][:1].isdigit()):
            return 0, None, rows
        length, _, checkpoint = rows[0][0].partition(b" ")
        return int(length) - 1, checkpoint, rows[1:]

    async def _save_checkpoint(self, name: str, length: int, body: bytes, holder: str | None) -> None:
        await self._query(sql.SAVE_CHECKPOINT, name, length, body, holder)

    async def _append(
        self, name: str, bodies: list[bytes], length: int, holder: str | None, change: Change
    ) -> int | None:
        await self._need_all_tables()
        if not (length or holder):  # a claim makes the row too
            await self._query(sql.BEGIN_SESSION, name)
        values = (
            name,
            length,
            len(bodies),
            holder,
            sql.SEPARATOR.join(bodies),
            change.has_title,
            change.title,
        )
        if change.pending is None:
            append = Statement(sql.APPEND, (*values, change.was_waiting))
        else:
            append = Statement(sql.APPEND_AND_INDEX, (*values, _joined(change.pending)))
        append.is_short = sum(map(len, bodies)) < _SMALL
        if rows := await self._send(append):
            return int(rows[0][0])
        if append.times_sent == 1:
            return None
        # The first may have committed and its reply been lost. A record names its writer, so no rival's is equal.
        stored = [body for (body,) in await self._load(name, length, length + len(bodies))]
        return -1 if stored == bodies else None

    async def _post(self, name: str, box: str, id: str, body: bytes) -> int | None:
        await self._need_all_tables()
        if box.startswith("follower-") and 0 < len(body) < _SMALL:
            rows = await self._post_events(self._query, name, box, id, body)
        else:
            rows = await self._query(sql.POST, name, box, id, body)
        return rows[0][0] if rows else None

    async def _letters(self, name: str, box: str, after: int) -> Sequence[tuple[int, bytes]]:
        if box.startswith("follower-"):
            return await self._read_events(self._query, name, box, after)
        return await self._from("nessi_letters", sql.LETTERS, name, box, after)

    async def _remove(self, name: str, box: str, numbers: list[int]) -> None:
        await self._query(sql.REMOVE, name, box, numbers)

    async def _posted(self, cursor: int) -> tuple[int, Sequence[tuple[bytes, bytes, int]]]:
        rows = await self._query(sql.POSTED, cursor)
        return rows[0][0], [row[1:] for row in rows if row[1] is not None]

    async def _answers(self, first: str, beyond: str) -> Sequence[tuple[bytes, bytes]]:
        return await self._from("nessi_letters", sql.ANSWERS, first, beyond)

    async def _sweep(self) -> None:
        await self._query(sql.SWEEP)

    async def _claimed(self, names: list[str]) -> Collection[str]:
        return {name.decode() for (name,) in await self._query(sql.CLAIMED, names)}

    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float, bytes | None]]:
        title = "CASE WHEN NOT is_behind THEN title END" if await self._has("nessi_pending") else "NULL"
        return await self._query(sql.LIST.format(title=title), first, beyond, limit)

    async def _pending(
        self, first: str, beyond: str, approver: str | None, limit: int
    ) -> Sequence[tuple[bytes, float, float, bytes]]:
        return await self._from("nessi_pending", sql.PENDING, first, beyond, approver, limit)

    async def _behind(self, first: str, beyond: str, *, only_asking: bool) -> Sequence[tuple[bytes, int]]:
        if await self._has("nessi_pending"):
            where = f"is_behind AND (waiting OR {sql.HAS_ASKED})" if only_asking else "is_behind"
        else:
            where = sql.HAS_ASKED if only_asking else "true"
        return await self._query(sql.BEHIND.format(where), first, beyond)

    async def _settle(self, first: str, last: str) -> None:
        await self._query(sql.SETTLE, first, last)

    async def _can_index(self) -> bool:
        return await self._has("nessi_pending") and bool((await self._query(sql.CAN_INDEX))[0][0])

    async def _reindex(self, name: str, length: int, pending: Sequence[Waiting]) -> None:
        await self._query(sql.CATCH_UP, name, length, _joined(pending))

    async def _retitle(self, name: str, length: int, title: str) -> None:
        await self._query(sql.RETITLE, name, length, title)

    async def _delete(self, name: str, holder: str | None) -> None:
        # Temporal's trigger ignores a row without records. This record makes it remove a queued first input too.
        await self._append(name, [encoded(Imported([]))], 0, holder, Change())
        if await self._query(sql.DELETE, name, holder):
            raise StoreConflict("Another loop has taken over this conversation, so it was not deleted.")

    @asynccontextmanager
    async def _claim(self, name: str, max_stall: float | None) -> AsyncIterator[Claim]:
        await self._need_all_tables()
        with self._leases.holding(name, max_stall) as holder:
            length = self._folds.length_of(name)
            event_loop = asyncio.get_running_loop()
            taking = asyncio.Task(self._take(name, holder, length), loop=event_loop, eager_start=True)
            try:
                await asyncio.wait([taking])  # which does not cancel it
            except asyncio.CancelledError:
                with suppress(StoreError, TimeoutError):  # the statement runs on, and would leave a claim
                    async with asyncio.timeout(_CANCEL_SECONDS):
                        await taking
                        await self._release(name, holder)
                raise
            if not (taken := taking.result()):
                raise SessionBusy
            try:
                yield Claim(holder, length, taken[0][0])
            finally:
                await self._release(name, holder)

    async def _take(self, name: str, holder: str, length: int) -> list[tuple[bytes | None]]:
        claim = (name, holder, self._lease, self._leases.owner)
        if taken := await self._send(Statement(sql.CLAIM, (*claim, False, length), is_short=True)):
            return taken
        # A lease that lapsed in an outage may belong to a live loop, with a result that waits to be written.
        await asyncio.sleep(max(0, self._link.failed_at + _HEAD_START - time.monotonic()))
        return await self._query(sql.CLAIM, *claim, True, length)

    async def _release(self, name: str, holder: str) -> None:
        """It waits no longer than a lease, since the claim has lapsed by then."""
        release = Statement(sql.RELEASE, (name, holder), is_short=True)
        await self._link.send(release, min(self._lease, self._timeout))

    async def _query(self, text: str, *values: object) -> list[Any]:
        return await self._send(Statement(text, values))

    async def _from(self, table: str, text: str, *values: object) -> list[Any]:
        """No rows, if this is a database of format 1 that lacks the table."""
        return await self._query(text, *values) if await self._has(table) else []

    async def _send(self, statement: Statement) -> list[Any]:
        if not self._is_ready:
            await self._prepare()
        return await self._link.send(statement, self._timeout)

    async def _has(self, table: str) -> bool:
        if not self._is_ready:
            await self._prepare()
        return table not in self._missing

    async def _need_all_tables(self) -> None:
        if self._missing or not self._is_ready:
            await self._prepare()
        if self._missing:
            raise StoreError(
                f"{self._link.subject} has tables of an earlier format, which this connection can only read. "
                "Open it once with this nessi on the primary, as the role that owns the tables."
            )

    async def _prepare(self) -> None:
        async def query(text: str, *values: object) -> list[Any]:
            return await self._link.send(Statement(text, values), self._timeout)

        [(absent, holds_any_text, may_alter)] = await query(sql.PROBE, list(sql.SCHEMA))
        if not holds_any_text:
            raise StoreError(f"{self._link.subject} cannot hold all text. Create it with ENCODING 'UTF8'.")
        missing = set(absent.decode().split())
        if "nessi_format" not in missing:
            [(version,)] = await query(sql.FORMAT)
            check_format(version, self._link.subject)
        if missing and may_alter is not False:  # the role may have no right to create tables
            await query(sql.TABLES)
            missing.clear()
        self._missing, self._is_ready = missing, True


def _joined(pending: Sequence[Waiting]) -> bytes:
    """As one value, since Postgres is many times slower with large values in an array."""
    return sql.SEPARATOR.join(
        f"{since!r}\x1f{at!r}\x1f{'' if approver is None else '=' + approver}\x1f".encode() + request
        for since, at, approver, request in pending
    )
