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

from .. import FORMAT_VERSION, SessionBusy, Store, StoreConflict, StoreError
from .._base.checks import needs_extra
from .._log.for_stores import INBOX
from ..records import Imported
from ._database import _NO_LIMIT, Database, _encode, _Session, check_format
from ._folds import CACHE_BYTES
from ._index import Change, Waiting
from ._leases import Leases
from ._mail import UNREAD_SECONDS, Gathered
from ._outages import TIMEOUT, Statement, checked_seconds

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool

_HEAD_START = 2  # seconds after an outage in which holders renew, before anyone takes their place
_CANCEL_SECONDS = 2

# In order, by the name of what each makes. A database that lacks some gets them in one transaction.
_SCHEMA = {
    "nessi_format": "CREATE TABLE nessi_format (version integer PRIMARY KEY)",
    "nessi_sessions": """
        CREATE TABLE nessi_sessions (
            id text COLLATE "C" PRIMARY KEY,
            length bigint NOT NULL DEFAULT 0,
            updated_at timestamptz NOT NULL DEFAULT now(),
            holder text COLLATE "C",
            held_until timestamptz
        )""",
    "nessi_records": """
        CREATE TABLE nessi_records (
            session text COLLATE "C" REFERENCES nessi_sessions ON DELETE CASCADE,
            position bigint,
            body text NOT NULL,
            PRIMARY KEY (session, position)
        )""",
    # An index that named `length` itself would have to be written with every append.
    "nessi_pending": """
        ALTER TABLE nessi_sessions
            ADD indexed_length bigint NOT NULL DEFAULT 0,
            ADD is_behind boolean GENERATED ALWAYS AS (indexed_length <> length) STORED,
            ADD waiting boolean NOT NULL DEFAULT false,
            ADD title text;
        CREATE INDEX nessi_unindexed ON nessi_sessions (id) WHERE is_behind;
        CREATE TABLE nessi_pending (
            session text COLLATE "C" NOT NULL REFERENCES nessi_sessions ON DELETE CASCADE,
            number bigint NOT NULL,
            since float8 NOT NULL,
            at float8 NOT NULL,
            approver text COLLATE "C",
            request text NOT NULL,
            id uuid PRIMARY KEY DEFAULT gen_random_uuid()
        );
        CREATE INDEX nessi_pending_session ON nessi_pending (session);
        CREATE INDEX nessi_pending_order ON nessi_pending (since, session, number);
        CREATE INDEX nessi_pending_approver ON nessi_pending (approver, since, session, number)""",
    "nessi_checkpoints": """
        CREATE TABLE nessi_checkpoints (
            session text COLLATE "C" PRIMARY KEY REFERENCES nessi_sessions ON DELETE CASCADE,
            length bigint NOT NULL,
            body text NOT NULL
        )""",
    # No foreign key, since a letter may come before the conversation's first record.
    "nessi_letters": """
        ALTER TABLE nessi_sessions ADD posted bigint NOT NULL DEFAULT 0;
        CREATE TABLE nessi_letters (
            session text COLLATE "C",
            box text COLLATE "C",
            id text COLLATE "C",
            number bigint GENERATED ALWAYS AS IDENTITY,
            posted_by bigint NOT NULL DEFAULT txid_current(),
            at timestamptz NOT NULL DEFAULT now(),
            body bytea NOT NULL,
            PRIMARY KEY (session, box, id)
        );
        CREATE INDEX nessi_letters_posted ON nessi_letters (posted_by)""",
}
_IS_WRITABLE = "current_setting('transaction_read_only') = 'off'"
_PROBE = f"""
SELECT convert_to(array_to_string(array(SELECT n FROM unnest($1::text[]) n WHERE to_regclass(n) IS NULL), ' '), 'UTF8'),
    getdatabaseencoding() IN ('UTF8', 'SQL_ASCII'),
    (SELECT {_IS_WRITABLE} AND pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE')
     FROM pg_class WHERE oid = to_regclass('nessi_sessions'))
"""
# A new table goes beside the others, and is granted to those who may use them.
_STEP = """
    IF NOT EXISTS (SELECT FROM pg_class WHERE relname = '{name}' AND relnamespace = home) THEN
        {sql};
        FOR grant_ IN SELECT a.* FROM pg_class c, aclexplode(coalesce(relacl, acldefault('r', relowner))) a
            WHERE relname = 'nessi_sessions' AND relnamespace = home AND EXISTS (
                SELECT FROM pg_class WHERE relname = '{name}' AND relnamespace = home AND relkind = 'r'
                AND relowner <> a.grantee AND relname <> 'nessi_sessions'
            )
        LOOP
            EXECUTE format('GRANT %s ON {name} TO %s', grant_.privilege_type,
                CASE grant_.grantee WHEN 0 THEN 'PUBLIC' ELSE grant_.grantee::regrole::text END);
        END LOOP;
    END IF;"""
# The lock keeps out a rival that does the same. Its number spells "nessi".
_TABLES = f"""
DO $$ DECLARE home oid; grant_ record; BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"nessi")});
    home := coalesce(
        (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('nessi_format')),
        (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
    );
    IF home IS NOT NULL THEN PERFORM set_config('search_path', home::regnamespace::text, true); END IF;
    {"".join(_STEP.format(name=name, sql=sql) for name, sql in _SCHEMA.items())}
    INSERT INTO nessi_format VALUES ({FORMAT_VERSION}) ON CONFLICT DO NOTHING;
END $$
"""
_LOAD = """
SELECT convert_to(body, 'UTF8') FROM nessi_records WHERE session = $1 AND position >= $2 AND position < $3
ORDER BY position
"""
_LOAD_LAST = """
SELECT position, convert_to(body, 'UTF8') FROM nessi_records WHERE session = $1 AND position < $2
ORDER BY position DESC LIMIT $3
"""
# The checkpoint comes first, if there is one, after its length and a space. No record begins with a digit.
_LOAD_FROM_CHECKPOINT = """
SELECT convert_to(body, 'UTF8') FROM (
    SELECT -1 AS position, length || ' ' || body AS body FROM nessi_checkpoints WHERE session = $1
    UNION ALL SELECT position, body FROM nessi_records
    WHERE session = $1 AND position >= coalesce((SELECT length - 1 FROM nessi_checkpoints WHERE session = $1), 0)
) both_ ORDER BY position
"""
_SAVE_CHECKPOINT = """
INSERT INTO nessi_checkpoints SELECT id, $2, convert_from($3, 'UTF8') FROM nessi_sessions WHERE id = $1 AND holder = $4
FOR KEY SHARE ON CONFLICT (session) DO UPDATE SET length = excluded.length, body = excluded.body
"""
_BEGIN_SESSION = "INSERT INTO nessi_sessions (id) VALUES ($1) ON CONFLICT DO NOTHING"
_SEPARATOR = b"\x1e"  # which JSON cannot hold unescaped
_SPLIT = "unnest(string_to_array(convert_from({}, 'UTF8'), chr(30))) WITH ORDINALITY AS b (body, number)"
_ADD = f"""
added AS (INSERT INTO nessi_records SELECT id, $2 + number - 1, body FROM changed, {_SPLIT.format("$5")})
"""
_REPLACE_PENDING = f"""
cleared AS (DELETE FROM nessi_pending WHERE session = $1 AND EXISTS (SELECT FROM changed)), listed AS (
    INSERT INTO nessi_pending SELECT id, number - 1, split_part(body, chr(31), 1)::float8,
        split_part(body, chr(31), 2)::float8, substr(nullif(split_part(body, chr(31), 3), ''), 2),
        split_part(body, chr(31), 4)
    FROM changed, {_SPLIT.format("{rows}")}
)
"""
_LENGTHEN = "length = length + $3, updated_at = now(), title = CASE WHEN $6 THEN $7 ELSE title END"
_IS_AS_EXPECTED = "id = $1 AND length = $2 AND ($4::text IS NULL OR holder = $4)"
_APPEND = f"""
WITH changed AS (
    UPDATE nessi_sessions SET {_LENGTHEN}, indexed_length = indexed_length + $3
    WHERE {_IS_AS_EXPECTED} AND waiting = $8 RETURNING id, posted
), {_ADD} SELECT posted FROM changed
"""
# This statement would not see the rows of a rival that catches the index up meanwhile, so it then leaves it behind.
_APPEND_AND_INDEX = f"""
WITH changed AS (
    UPDATE nessi_sessions SET {_LENGTHEN},
        waiting = $8::bytea <> '' OR (SELECT is_behind FROM nessi_sessions WHERE id = $1),
        indexed_length = (SELECT indexed_length FROM nessi_sessions WHERE id = $1) + $3
    WHERE {_IS_AS_EXPECTED} RETURNING id, posted
), {_ADD}, {_REPLACE_PENDING.format(rows="$8")} SELECT posted FROM changed
"""
_CATCH_UP = f"""
WITH changed AS (
    UPDATE nessi_sessions SET indexed_length = length, waiting = $3::bytea <> '', title = NULL
    WHERE id = $1 AND length = $2 AND is_behind RETURNING id
), {_REPLACE_PENDING.format(rows="$3")} SELECT
"""
_LIST = """
SELECT convert_to(id, 'UTF8'), extract(epoch FROM updated_at)::float8, convert_to({title}, 'UTF8') FROM nessi_sessions
WHERE id >= $1 AND id < $2 AND length > 0 ORDER BY updated_at DESC, id LIMIT $3
"""
_RETITLE = "UPDATE nessi_sessions SET title = $3 WHERE id = $1 AND length = $2 AND title IS NULL"
_PENDING = """
SELECT convert_to(session, 'UTF8'), since, at, convert_to(request, 'UTF8') FROM nessi_pending
WHERE session >= $1 AND session < $2 AND ($3::text IS NULL OR approver = $3) ORDER BY since, session, number LIMIT $4
"""
_UNINDEXED = (
    "SELECT convert_to(id, 'UTF8'), length FROM nessi_sessions WHERE id >= $1 AND id < $2 AND {} ORDER BY id"
)
_HAS_ASKED = """(
    SELECT true FROM nessi_records WHERE session = id AND strpos(body, '"asked"') > 0 AND position > coalesce((
        SELECT position FROM nessi_records WHERE session = id AND starts_with(body, '{"type":"replied","message":{')
        ORDER BY position DESC LIMIT 1
    ), -1) LIMIT 1
) IS TRUE"""
_SETTLE = f"""
UPDATE nessi_sessions s SET indexed_length = s.length, title = NULL FROM (
    SELECT id, length FROM nessi_sessions
    WHERE id >= $1 AND id <= $2 AND is_behind AND NOT waiting AND NOT {_HAS_ASKED} OFFSET 0
) clear WHERE s.id = clear.id AND s.length = clear.length AND s.id >= $1 AND s.id <= $2 AND s.is_behind
"""
_CAN_INDEX = f"""
SELECT {_IS_WRITABLE} AND has_table_privilege('nessi_sessions', 'UPDATE')
    AND has_table_privilege('nessi_pending', 'INSERT')
"""
_BATCH = 2000  # conversations that one statement settles
_DELETE = """
WITH deleted AS (DELETE FROM nessi_sessions WHERE id = $1 AND holder = $2 RETURNING id),
unsent AS (DELETE FROM nessi_letters WHERE session = $1 AND EXISTS (SELECT FROM deleted))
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
_CLAIMED = (
    "SELECT convert_to(id, 'UTF8') FROM nessi_sessions WHERE id = ANY($1::text[]) AND held_until >= now()"
)
# Counting locks the conversation's row, which puts the post before or after each append. Events need no flush.
# A letter that meets its own body was sent twice.
_POST = f"""
WITH counted AS (UPDATE nessi_sessions SET posted = posted + 1 WHERE id = $1 AND $2 = '{INBOX}' RETURNING id)
INSERT INTO nessi_letters AS l (session, box, id, body) SELECT $1, $2, $3, $4 FROM (SELECT count(*) FROM counted) c
WHERE CASE WHEN starts_with($2, 'follower-') THEN set_config('synchronous_commit', 'off', true) = 'off' ELSE true END
ON CONFLICT (session, box, id) DO UPDATE SET at = l.at WHERE l.body = excluded.body RETURNING number
"""
_LETTERS = (
    "SELECT number, body FROM nessi_letters WHERE session = $1 AND box = $2 AND number > $3 ORDER BY number"
)
_SMALL = 32 * 1024  # large values are slow in an array
_POST_EVENTS = """
WITH w AS (SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::bytea[]) WITH ORDINALITY w (s, b, i, body, n)),
added AS (
    INSERT INTO nessi_letters AS l (session, box, id, body) SELECT DISTINCT ON (s, b, i) s, b, i, body FROM w
    WHERE set_config('synchronous_commit', 'off', true) = 'off' ORDER BY s, b, i, n
    ON CONFLICT (session, box, id) DO UPDATE SET at = l.at WHERE l.body = excluded.body RETURNING *
) SELECT n, number FROM w JOIN added a ON (a.session, a.box, a.id, a.body) = (s, b, i, w.body)
"""
_READ_EVENTS = """
SELECT n, l.* FROM unnest($1::text[], $2::text[], $3::bigint[]) WITH ORDINALITY w (s, b, after, n),
LATERAL (SELECT number, body FROM nessi_letters WHERE session = s AND box = b AND number > after ORDER BY number) l
ORDER BY n, number
"""
_REMOVE = "DELETE FROM nessi_letters WHERE session = $1 AND box = $2 AND number = ANY($3::bigint[])"
# Numbers can commit out of order, so the cursor is the oldest transaction that was still open.
_POSTED = """
SELECT txid_snapshot_xmin(txid_current_snapshot()), convert_to(session, 'UTF8'), convert_to(box, 'UTF8'), number
FROM (SELECT) once LEFT JOIN nessi_letters ON posted_by >= $1::bigint
"""
_ANSWERS = f"""
SELECT convert_to(session, 'UTF8'), convert_to(id, 'UTF8') FROM nessi_letters
WHERE session >= $1 AND session < $2 AND box = '{INBOX}' AND starts_with(id, 'answer-')
"""
_SWEEP = f"DELETE FROM nessi_letters WHERE starts_with(box, 'follower-') AND at < now() - interval '{UNREAD_SECONDS} s'"


class Postgres(Database):
    """Takes a libpq URL or connection string, or an open pool, which stays its owner's to close.

    A dead process's claim lapses after `lease` seconds. `connections` limits those opened for a URL.
    An operation waits up to `timeout` seconds for a server that restarts, fails over or is full.
    The conversations that were used last stay in memory, up to about `cache_bytes`.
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
            lease / 4, lambda *held: link.send_from_thread(Statement(_RENEW, (*held, lease)), lease / 4)
        )
        self._is_ready = False
        self._post_events, self._read_events = Gathered(_POST_EVENTS, 0.02), Gathered(_READ_EVENTS, 0)
        self._missing: set[str] = set()  # what this role or server could not add to older tables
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
        return await self._send(Statement(sql, values, idempotent, is_own=False))

    async def aclose(self) -> None:
        self._leases.rest()
        await self._link.aclose()

    @property
    def _key(self) -> Hashable:
        return self._link.key

    async def _load(self, name: str, after: int, before: int = _NO_LIMIT) -> Sequence[tuple[bytes]]:
        return await self._query(_LOAD, name, after, before)

    async def _load_last(self, name: str, count: int, before: int) -> Sequence[tuple[int, bytes]]:
        return await self._query(_LOAD_LAST, name, before, count)

    async def _load_from_checkpoint(self, name: str) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
        if not await self._has("nessi_checkpoints"):
            return 0, None, await self._load(name, 0)
        rows = await self._query(_LOAD_FROM_CHECKPOINT, name)
        if not (rows and rows[0][0][:1].isdigit()):
            return 0, None, rows
        length, _, checkpoint = rows[0][0].partition(b" ")
        return int(length) - 1, checkpoint, rows[1:]

    async def _save_checkpoint(self, name: str, length: int, body: bytes, holder: str | None) -> None:
        await self._query(_SAVE_CHECKPOINT, name, length, body, holder)

    async def _append(
        self, name: str, bodies: list[bytes], length: int, holder: str | None, change: Change
    ) -> int | None:
        await self._need_all_tables()
        if not (length or holder):  # a claim makes the row too
            await self._query(_BEGIN_SESSION, name)
        values = (name, length, len(bodies), holder, _SEPARATOR.join(bodies), change.has_title, change.title)
        if change.pending is None:
            append = Statement(_APPEND, (*values, change.was_waiting))
        else:
            append = Statement(_APPEND_AND_INDEX, (*values, _joined(change.pending)))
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
            rows = await self._query(_POST, name, box, id, body)
        return rows[0][0] if rows else None

    async def _letters(self, name: str, box: str, after: int) -> Sequence[tuple[int, bytes]]:
        if box.startswith("follower-"):
            return await self._read_events(self._query, name, box, after)
        return await self._query(_LETTERS, name, box, after) if await self._has("nessi_letters") else ()

    async def _remove(self, name: str, box: str, numbers: list[int]) -> None:
        await self._query(_REMOVE, name, box, numbers)

    async def _posted(self, cursor: int) -> tuple[int, Sequence[tuple[bytes, bytes, int]]]:
        rows = await self._query(_POSTED, cursor)
        return rows[0][0], [row[1:] for row in rows if row[1] is not None]

    async def _answers(self, first: str, beyond: str) -> Sequence[tuple[bytes, bytes]]:
        return await self._query(_ANSWERS, first, beyond) if await self._has("nessi_letters") else ()

    async def _sweep(self) -> None:
        await self._query(_SWEEP)

    async def _claimed(self, names: list[str]) -> Collection[str]:
        return {name.decode() for (name,) in await self._query(_CLAIMED, names)}

    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float, bytes | None]]:
        title = "CASE WHEN NOT is_behind THEN title END" if await self._has("nessi_pending") else "NULL"
        return await self._query(_LIST.format(title=title), first, beyond, limit)

    async def _pending(
        self, first: str, beyond: str, approver: str | None, limit: int
    ) -> Sequence[tuple[bytes, float, float, bytes]]:
        return (
            await self._query(_PENDING, first, beyond, approver, limit)
            if await self._has("nessi_pending")
            else ()
        )

    async def _unindexed(self, first: str, beyond: str) -> Sequence[tuple[bytes, int]]:
        if not await self._has("nessi_pending"):
            return await self._query(_UNINDEXED.format(_HAS_ASKED), first, beyond)
        if not (rows := await self._query(_UNINDEXED.format("is_behind"), first, beyond)):
            return ()
        for start in range(0, len(rows), _BATCH) if await self._can_index() else ():
            some = rows[start : start + _BATCH]
            await self._query(_SETTLE, some[0][0].decode(), some[-1][0].decode())
        return await self._query(_UNINDEXED.format(f"is_behind AND (waiting OR {_HAS_ASKED})"), first, beyond)

    async def _can_index(self) -> bool:
        return await self._has("nessi_pending") and bool((await self._query(_CAN_INDEX))[0][0])

    async def _reindex(self, name: str, length: int, pending: Sequence[Waiting]) -> None:
        await self._query(_CATCH_UP, name, length, _joined(pending))

    async def _retitle(self, name: str, length: int, title: str) -> None:
        await self._query(_RETITLE, name, length, title)

    async def _delete(self, name: str, holder: str | None) -> None:
        # Triggers take a row without records for a claim that ends, and would keep input that is queued for it.
        await self._append(name, [_encode(Imported([]))], 0, holder, Change())
        if await self._query(_DELETE, name, holder):
            raise StoreConflict("Another loop has taken over this conversation, so it was not deleted.")

    @asynccontextmanager
    async def _claim(self, name: str, max_stall: float | None) -> AsyncIterator[str]:
        await self._need_all_tables()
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
        async def query(sql: str, *values: object) -> list[Any]:
            return await self._link.send(Statement(sql, values), self._timeout)

        [(absent, holds_any_text, may_alter)] = await query(_PROBE, list(_SCHEMA))
        if not holds_any_text:
            raise StoreError(f"{self._link.subject} cannot hold all text. Create it with ENCODING 'UTF8'.")
        missing = set(absent.decode().split())
        if "nessi_format" not in missing:
            [(version,)] = await query("SELECT coalesce(max(version), 0) FROM nessi_format")
            check_format(version, self._link.subject)
        if missing and may_alter is not False:  # and only then, since the role may have no right to create
            await query(_TABLES)
            missing.clear()
        self._missing, self._is_ready = missing, True


def _joined(pending: Sequence[Waiting]) -> bytes:
    """One value, since Postgres takes many times as long over large values in an array."""
    return _SEPARATOR.join(
        f"{since!r}\x1f{at!r}\x1f{'' if approver is None else '=' + approver}\x1f".encode() + request
        for since, at, approver, request in pending
    )
