"""Conversations in PostgreSQL, which many machines can share.

Every operation is one statement that commits by itself, so a client that freezes holds no lock. Each of
nessi's own is also safe to send twice, so it can wait out a restart or a failover.
"""

import asyncio
import time
import weakref
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from .. import FORMAT_VERSION, SessionBusy, Store, StoreConflict, StoreError
from .._base.checks import needs_extra
from ..records import Imported
from ._database import Database, _encode, _Session, check_format
from ._leases import Leases
from ._outages import TIMEOUT, Statement, checked_seconds

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool

_HEAD_START = 2  # seconds after an outage in which holders renew, before anyone takes their place
_CANCEL_SECONDS = 2

_PROBE = "SELECT to_regclass('nessi_format') IS NULL, getdatabaseencoding() IN ('UTF8', 'SQL_ASCII')"
# IF NOT EXISTS alone fails when two clients come at once. The lock's number spells "nessi".
_TABLES = f"""
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"nessi")});
    CREATE TABLE IF NOT EXISTS nessi_format (version integer PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS nessi_sessions (
        id text COLLATE "C" PRIMARY KEY,
        length bigint NOT NULL DEFAULT 0,
        updated_at timestamptz NOT NULL DEFAULT now(),
        holder text COLLATE "C",
        held_until timestamptz
    );
    CREATE TABLE IF NOT EXISTS nessi_records (
        session text COLLATE "C" REFERENCES nessi_sessions ON DELETE CASCADE,
        position bigint,
        body text NOT NULL,
        PRIMARY KEY (session, position)
    );
    INSERT INTO nessi_format VALUES ({FORMAT_VERSION}) ON CONFLICT DO NOTHING;
END $$
"""
_LOAD = """
SELECT convert_to(body, 'UTF8') FROM nessi_records WHERE session = $1 AND position >= $2 ORDER BY position
"""
_BEGIN_SESSION = "INSERT INTO nessi_sessions (id) VALUES ($1) ON CONFLICT DO NOTHING"
_SEPARATOR = b"\x1e"  # which JSON cannot hold unescaped
_APPEND = r"""
WITH lengthened AS (
    UPDATE nessi_sessions SET length = length + $3, updated_at = now()
    WHERE id = $1 AND length = $2 AND ($4::text IS NULL OR holder = $4) RETURNING id
), added AS (
    INSERT INTO nessi_records SELECT id, $2 + number - 1, body
    FROM lengthened, unnest(string_to_array(convert_from($5, 'UTF8'), chr(30))) WITH ORDINALITY AS b (body, number)
)
SELECT true FROM lengthened
"""
_LIST = """
SELECT convert_to(id, 'UTF8'), extract(epoch FROM updated_at)::float8 FROM nessi_sessions
WHERE id >= $1 AND id < $2 AND length > 0 ORDER BY updated_at DESC, id LIMIT $3
"""
_DELETE = """
WITH deleted AS (DELETE FROM nessi_sessions WHERE id = $1 AND holder = $2)
SELECT true FROM nessi_sessions WHERE id = $1 AND holder IS DISTINCT FROM $2
"""
# An earlier token of the same owner is a claim that an outage kept it from giving up.
_CLAIM = """
INSERT INTO nessi_sessions AS s (id, holder, held_until) VALUES ($1, $2, now() + make_interval(secs => $3))
ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until
WHERE s.holder IS NULL OR ($5 AND s.held_until < now()) OR s.holder BETWEEN $4 AND excluded.holder RETURNING true
"""
_RENEW = """
UPDATE nessi_sessions SET held_until = now() + make_interval(secs => $3)
WHERE id = ANY($1::text[]) AND holder = ANY($2::text[])
"""
_RELEASE = """
WITH unused AS (DELETE FROM nessi_sessions WHERE id = $1 AND holder = $2 AND length = 0)
UPDATE nessi_sessions SET holder = NULL, held_until = NULL WHERE id = $1 AND holder = $2 AND length > 0
"""
_IS_CLAIMED = "SELECT true FROM nessi_sessions WHERE id = $1 AND held_until >= now()"


class Postgres(Database):
    """Takes a libpq URL or connection string, or an open pool, which stays its owner's to close.

    A dead process's claim lapses after `lease` seconds. `connections` limits those opened for a URL.
    An operation waits up to `timeout` seconds for a server that restarts, fails over or is full.
    """

    def __init__(
        self,
        url: "str | AsyncConnectionPool[Any]",
        *,
        lease: float = 12,
        connections: int = 8,
        timeout: float = TIMEOUT,
    ) -> None:
        with needs_extra("postgres"):
            from ._psycopg import link_to
        self._lease = lease = checked_seconds("lease", lease)
        self._timeout = checked_seconds("timeout", timeout)
        if not (isinstance(connections, int) and connections > 0):
            raise ValueError(f"connections must be a whole number from 1 up, not {connections!r}.")
        link = self._link = link_to(url, connections)
        self._leases = Leases(
            lease / 4, lambda *held: link.send_from_thread(Statement(_RENEW, (*held, lease)), lease / 4)
        )
        self._is_ready = False
        weakref.finalize(self, link.stop).atexit = False

    def __repr__(self) -> str:
        return f"Postgres(<{self._link.label}>)"

    def session(self, id: str, *, max_stall: float | None = None) -> Store:
        """With `max_stall`, a claim is no longer renewed once its event loop was blocked for so many seconds."""
        return _Session(self, id, None if max_stall is None else checked_seconds("max_stall", max_stall))

    async def query(self, sql: str, *values: object, idempotent: bool = False) -> list[tuple[Any, ...]]:
        """The rows of one statement with `$1`, `$2`..., for tables of one's own beside nessi's.

        It commits by itself. It is sent once, unless it is `idempotent` and its connection or server fails.
        """
        return await self._send(Statement(sql, values, idempotent))

    async def aclose(self) -> None:
        self._leases.rest()
        await self._link.aclose()

    @property
    def _key(self) -> Hashable:
        return self._link.key

    async def _load(self, name: str, after: int) -> Sequence[tuple[bytes]]:
        return await self._query(_LOAD, name, after)

    async def _append(self, name: str, bodies: list[bytes], length: int, holder: str | None) -> bool:
        if not (length or holder):  # a claim makes the row too
            await self._query(_BEGIN_SESSION, name)
        append = Statement(_APPEND, (name, length, len(bodies), holder, _SEPARATOR.join(bodies)))
        if await self._send(append):
            return True
        if append.times_sent == 1:
            return False
        # The first may have committed and its reply been lost. A record names its writer, so no rival's is equal.
        return [body for (body,) in await self._load(name, length)][: len(bodies)] == bodies

    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float]]:
        return await self._query(_LIST, first, beyond, limit)

    async def _delete(self, name: str, holder: str | None) -> None:
        # Triggers take a row without records for a claim that ends, and would keep input that is queued for it.
        await self._append(name, [_encode(Imported([]))], 0, holder)
        if await self._query(_DELETE, name, holder):
            raise StoreConflict("Another loop has taken over this conversation, so it was not deleted.")

    @asynccontextmanager
    async def _claim(self, name: str, max_stall: float | None) -> AsyncIterator[str]:
        with self._leases.holding(name, max_stall) as holder:
            taking = asyncio.create_task(self._take(name, holder))
            try:
                if not await asyncio.shield(taking):
                    raise SessionBusy
            except asyncio.CancelledError:
                with suppress(StoreError, TimeoutError):  # the statement runs on, and would leave a claim
                    async with asyncio.timeout(_CANCEL_SECONDS):
                        await taking
                        await self._release(name, holder)
                raise
            try:
                yield holder
            finally:
                await self._release(name, holder)

    async def _take(self, name: str, holder: str) -> bool:
        claim = (name, holder, self._lease, self._leases.owner)
        if await self._query(_CLAIM, *claim, False):
            return True
        # A lease that lapsed in an outage may belong to a live loop, with a result that waits to be written.
        await asyncio.sleep(max(0, self._link.failed_at + _HEAD_START - time.monotonic()))
        return bool(await self._query(_CLAIM, *claim, True))

    async def _release(self, name: str, holder: str) -> None:
        """Past a lease there is nothing left to wait for."""
        await self._link.send(Statement(_RELEASE, (name, holder)), min(self._lease, self._timeout))

    async def _is_claimed(self, name: str) -> bool:
        return bool(await self._query(_IS_CLAIMED, name))

    async def _query(self, sql: str, *values: object) -> list[Any]:
        return await self._send(Statement(sql, values))

    async def _send(self, statement: Statement) -> list[Any]:
        if not self._is_ready:
            await self._prepare()
        return await self._link.send(statement, self._timeout)

    async def _prepare(self) -> None:
        async def query(sql: str) -> list[Any]:
            return await self._link.send(Statement(sql, ()), self._timeout)

        [(is_new, holds_any_text)] = await query(_PROBE)
        if not holds_any_text:
            raise StoreError(f"{self._link.subject} cannot hold all text. Create it with ENCODING 'UTF8'.")
        if is_new:  # and only then, since the role may have no right to create tables
            await query(_TABLES)
        [(version,)] = await query("SELECT coalesce(max(version), 0) FROM nessi_format")
        check_format(version, self._link.subject)
        self._is_ready = True
