"""Conversations in one SQLite file, which the processes of one machine can share."""

import os
import sqlite3
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from .. import FORMAT_VERSION, SessionBusy, StoreError
from .._log.for_stores import INBOX
from . import _locks
from ._database import _NO_LIMIT, Database, check_format
from ._folds import CACHE_BYTES
from ._index import Change, Waiting
from ._mail import UNREAD_SECONDS
from ._outages import TIMEOUT, TryAgain, checked_seconds, outlast
from ._workers import Workers

T = TypeVar("T")

_BUSY_SECONDS = 1  # of one attempt; reads get their turn between two
_WAL_BYTES = 4 * 2**20
# On macOS only fullfsync reaches the disk. Without secure_delete, deleted text stays in the file.
_SETTINGS = f"""
PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {_WAL_BYTES};
"""
# In order, by the name of what each makes. A file that lacks some gets them in one transaction.
# Two semicolons part statements, since a trigger has single ones inside.
_SCHEMA = {
    "nessi_format": "CREATE TABLE nessi_format (version INTEGER PRIMARY KEY)",
    "nessi_sessions": """
        CREATE TABLE nessi_sessions (
            id TEXT PRIMARY KEY, length INTEGER NOT NULL, updated_at REAL NOT NULL
        ) WITHOUT ROWID""",
    "nessi_records": """
        CREATE TABLE nessi_records (
            session TEXT NOT NULL, position INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (session, position)
        )""",
    "nessi_pending": """
        ALTER TABLE nessi_sessions ADD indexed_length INTEGER NOT NULL DEFAULT 0;;
        ALTER TABLE nessi_sessions ADD waiting INTEGER NOT NULL DEFAULT 0;;
        ALTER TABLE nessi_sessions ADD title TEXT;;
        CREATE INDEX nessi_unindexed ON nessi_sessions (id) WHERE indexed_length <> length;;
        CREATE TABLE nessi_pending (
            session TEXT NOT NULL, number INTEGER NOT NULL, since REAL NOT NULL, at REAL NOT NULL,
            approver TEXT, request TEXT NOT NULL, PRIMARY KEY (session, number)
        );;
        CREATE INDEX nessi_pending_order ON nessi_pending (since, session, number);;
        CREATE INDEX nessi_pending_approver ON nessi_pending (approver, since, session, number);;
        CREATE TRIGGER nessi_forget_pending AFTER DELETE ON nessi_sessions
        BEGIN DELETE FROM nessi_pending WHERE session = old.id; END""",
    "nessi_checkpoints": """
        CREATE TABLE nessi_checkpoints (session TEXT PRIMARY KEY, length INTEGER NOT NULL, body TEXT NOT NULL);;
        CREATE TRIGGER nessi_forget_checkpoint AFTER DELETE ON nessi_sessions
        BEGIN DELETE FROM nessi_checkpoints WHERE session = old.id; END""",
    "nessi_letters": """
        ALTER TABLE nessi_sessions ADD posted INTEGER NOT NULL DEFAULT 0;;
        CREATE TABLE nessi_letters (
            number INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, box TEXT NOT NULL, id TEXT NOT NULL,
            at REAL NOT NULL, body BLOB NOT NULL, UNIQUE (session, box, id)
        )""",
}
_LOAD = (
    "SELECT body FROM nessi_records WHERE session = ? AND position >= ? AND position < ? ORDER BY position"
)
_LOAD_LAST = """
SELECT position, body FROM nessi_records WHERE session = ? AND position < ? ORDER BY position DESC LIMIT ?
"""
_LOAD_CHECKPOINT = "SELECT length - 1, body FROM nessi_checkpoints WHERE session = ?"
_SAVE_CHECKPOINT = """
INSERT OR REPLACE INTO nessi_checkpoints SELECT id, ?2, CAST(?3 AS TEXT) FROM nessi_sessions WHERE id = ?1
"""
# A letter may come before the conversation's first record.
_BEGIN_SESSION = f"""
INSERT OR IGNORE INTO nessi_sessions (id, length, updated_at, posted)
SELECT ?1, 0, 0, count(*) FROM nessi_letters WHERE session = ?1 AND box = '{INBOX}'
"""
_LENGTHEN = """
UPDATE nessi_sessions SET length = length + ?1, indexed_length = indexed_length + ?1, updated_at = ?2
WHERE id = ?3 AND length = ?4 AND waiting = coalesce(?5, waiting)
"""
_INSERT = "INSERT INTO nessi_records VALUES (?, ?, CAST(? AS TEXT))"
_LIST = """
SELECT id, updated_at, {title} FROM nessi_sessions WHERE id >= ? AND id < ? AND length > 0
ORDER BY updated_at DESC, id LIMIT ?
"""
_RETITLE = "UPDATE nessi_sessions SET title = ? WHERE id = ? AND length = ?"
_PENDING = "SELECT session, since, at, request FROM nessi_pending WHERE {} ORDER BY since, session, number LIMIT :limit"
_BEHIND = "id >= ?1 AND id < ?2 AND indexed_length <> length"
_HAS_ASKED = """EXISTS (
    SELECT 1 FROM nessi_records WHERE session = id AND instr(body, '"asked"') AND position > coalesce((
        SELECT position FROM nessi_records WHERE session = id AND body GLOB '{"type":"replied","message":{*'
        ORDER BY position DESC LIMIT 1
    ), -1)
)"""
_SETTLE = f"""
UPDATE nessi_sessions SET indexed_length = length, title = NULL
WHERE {_BEHIND} AND NOT waiting AND NOT {_HAS_ASKED}
"""
_CATCH_UP = """
UPDATE nessi_sessions SET indexed_length = length, title = NULL WHERE id = ? AND length = ? AND indexed_length <> length
"""
_POST = "INSERT OR IGNORE INTO nessi_letters (session, box, id, at, body) VALUES (?, ?, ?, ?, ?)"
_LETTERS = (
    "SELECT number, body FROM nessi_letters WHERE session = ? AND box = ? AND number > ? ORDER BY number"
)
_REMOVE = "DELETE FROM nessi_letters WHERE session = ? AND box = ? AND number = ?"
_POSTED = "SELECT session, box, number FROM nessi_letters WHERE number > ? ORDER BY number"
_ANSWERS = f"""
SELECT session, id FROM nessi_letters WHERE session >= ? AND session < ? AND box = '{INBOX}' AND id GLOB 'answer-*'
"""
_BATCH = 2000  # conversations that are settled while other writers wait


class SQLite(Database):
    """The file is made on first use, unless `read_only`. It must be on a local disk.

    An operation waits up to `timeout` seconds while another connection has the file locked.
    The conversations that were used last stay in memory, up to about `cache_bytes`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        read_only: bool = False,
        timeout: float = TIMEOUT,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLite needs the path of a file. Without one, use nessi.MemoryStore().")
        super().__init__(cache_bytes)
        self._path = os.path.join(os.getcwd(), os.path.expanduser(path))
        self._read_only = read_only
        self._timeout = checked_seconds("timeout", timeout)
        self._is_checked = False
        self._workers = Workers(partial(_Connection, self._path, read_only), 1, _Connection.transaction)
        weakref.finalize(self, self._workers.stop).atexit = False

    def __repr__(self) -> str:
        return f"SQLite({self._path!r})"

    async def aclose(self) -> None:
        await self._workers.aclose()

    @property
    def _key(self) -> Hashable:
        return self._claims

    @cached_property
    def _claims(self) -> str:
        return os.path.realpath(self._path) + "-claims"

    async def _load(self, name: str, after: int, before: int = _NO_LIMIT) -> Sequence[tuple[bytes]]:
        return await self._rows(_LOAD, name, after, before)

    async def _load_last(self, name: str, count: int, before: int) -> Sequence[tuple[int, bytes]]:
        return await self._rows(_LOAD_LAST, name, before, count)

    async def _load_from_checkpoint(self, name: str) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
        def load(connection: _Connection) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
            with connection:
                connection.execute("BEGIN")  # so that both are of one moment
                found = (
                    [] if connection.is_format_1 else connection.execute(_LOAD_CHECKPOINT, (name,)).fetchall()
                )
                start, checkpoint = found[0] if found else (0, None)
                return start, checkpoint, connection.execute(_LOAD, (name, start, _NO_LIMIT)).fetchall()

        return await self._run(load)

    async def _save_checkpoint(self, name: str, length: int, body: bytes, holder: str | None) -> None:
        await self._write(_SAVE_CHECKPOINT, name, length, body)

    async def _append(
        self, name: str, bodies: list[bytes], length: int, holder: str | None, change: Change
    ) -> int | None:
        def append(connection: sqlite3.Connection) -> int | None:
            if not length:
                connection.execute(_BEGIN_SESSION, (name,))
            waiting = change.was_waiting if change.pending is None else None
            if not connection.execute(_LENGTHEN, (len(bodies), time.time(), name, length, waiting)).rowcount:
                return None
            for position, body in enumerate(bodies, length):
                connection.execute(_INSERT, (name, position, body))
            if change.pending is not None:
                _replace_pending(connection, name, change.pending)
            if change.has_title:
                connection.execute(_RETITLE, (change.title, name, length + len(bodies)))
            [(posted,)] = connection.execute("SELECT posted FROM nessi_sessions WHERE id = ?", (name,))
            return int(posted)

        return await self._run(append, writes=True)

    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float, bytes | None]]:
        def listed(connection: _Connection) -> list[Any]:
            title = "NULL" if connection.is_format_1 else "CASE WHEN indexed_length = length THEN title END"
            return connection.execute(_LIST.format(title=title), (first, beyond, limit)).fetchall()

        return await self._run(listed)

    async def _pending(
        self, first: str, beyond: str, approver: str | None, limit: int
    ) -> Sequence[tuple[bytes, float, float, bytes]]:
        where = "session >= :first AND session < :beyond" if first else "1"
        if approver is not None:  # the plus has a prefix choose the index
            where += f" AND {'+' if first else ''}approver = :approver"
        values = {"first": first, "beyond": beyond, "approver": approver, "limit": limit}
        return await self._run(
            lambda connection: (
                []
                if connection.is_format_1
                else connection.execute(_PENDING.format(where), values).fetchall()
            )
        )

    async def _unindexed(self, first: str, beyond: str) -> Sequence[tuple[bytes, int]]:
        select = "SELECT id, length FROM nessi_sessions"

        def behind(connection: _Connection) -> list[Any]:
            sql = f"{select} INDEXED BY nessi_unindexed WHERE {_BEHIND}"
            if connection.is_format_1:
                sql = f"{select} WHERE id >= ?1 AND id < ?2 AND {_HAS_ASKED}"
            elif self._read_only:
                sql += f" AND (waiting OR {_HAS_ASKED})"
            return connection.execute(sql + " ORDER BY id", (first, beyond)).fetchall()

        rows = await self._run(behind)
        if not (rows and await self._can_index()):
            return rows
        for start in range(0, len(rows), _BATCH):
            some = rows[start : start + _BATCH]
            await self._write(_SETTLE, some[0][0].decode(), some[-1][0].decode() + " ")
        return await self._run(behind)

    async def _can_index(self) -> bool:
        return not (self._read_only or await self._run(lambda connection: connection.is_format_1))

    async def _reindex(self, name: str, length: int, pending: Sequence[Waiting]) -> None:
        def reindex(connection: sqlite3.Connection) -> None:
            if connection.execute(_CATCH_UP, (name, length)).rowcount:
                _replace_pending(connection, name, pending)

        await self._run(reindex, writes=True)

    async def _retitle(self, name: str, length: int, title: str) -> None:
        await self._write(_RETITLE + " AND title IS NULL", title, name, length)

    async def _post(self, name: str, box: str, id: str, body: bytes) -> int | None:
        def post(connection: sqlite3.Connection) -> int | None:
            if box == INBOX:
                connection.execute("UPDATE nessi_sessions SET posted = posted + 1 WHERE id = ?", (name,))
            added = connection.execute(_POST, (name, box, id, time.time(), body))
            return added.lastrowid if added.rowcount else None

        return await self._run(post, writes=True)

    async def _letters(self, name: str, box: str, after: int) -> Sequence[tuple[int, bytes]]:
        return await self._from_letters(_LETTERS, name, box, after)

    async def _remove(self, name: str, box: str, numbers: list[int]) -> None:
        rows = [(name, box, number) for number in numbers]
        await self._run(lambda connection: connection.executemany(_REMOVE, rows).rowcount, writes=True)

    async def _posted(self, cursor: int) -> tuple[int, Sequence[tuple[bytes, bytes, int]]]:
        rows = await self._from_letters(_POSTED, cursor)
        return rows[-1][2] if rows else cursor, rows

    async def _answers(self, first: str, beyond: str) -> Sequence[tuple[bytes, bytes]]:
        return await self._from_letters(_ANSWERS, first, beyond)

    async def _sweep(self) -> None:
        sql = "DELETE FROM nessi_letters WHERE box GLOB 'follower-*' AND at < ?"
        await self._write(sql, time.time() - UNREAD_SECONDS)

    async def _claimed(self, names: list[str]) -> Collection[str]:
        return {name for name in names if self._lock(_locks.is_taken, name)}

    async def _from_letters(self, sql: str, *values: object) -> list[Any]:
        return await self._run(
            lambda connection: [] if connection.is_format_1 else connection.execute(sql, values).fetchall()
        )

    async def _rows(self, sql: str, *values: object) -> list[Any]:
        return await self._run(lambda connection: connection.execute(sql, values).fetchall())

    async def _write(self, sql: str, *values: object) -> None:
        await self._run(lambda connection: connection.execute(sql, values).rowcount, writes=True)

    async def _delete(self, name: str, holder: str | None) -> None:
        def delete(connection: _Connection) -> None:
            connection.execute("DELETE FROM nessi_records WHERE session = ?", (name,))
            if connection.execute("DELETE FROM nessi_letters WHERE session = ?", (name,)).rowcount:
                connection.has_deleted = True
            if connection.execute("DELETE FROM nessi_sessions WHERE id = ?", (name,)).rowcount:
                connection.has_deleted = True

        await self._run(delete, writes=True)
        await self._run(_Connection.empty_wal)

    @asynccontextmanager
    async def _claim(self, name: str, max_stall: float | None) -> AsyncIterator[None]:
        if self._read_only:
            raise StoreError(f"The SQLite file {self._path} was opened with read_only=True.")
        if not self._is_checked:  # so that no lock file is made beside a wrong path
            self._is_checked = await self._run(lambda connection: True)
        if not self._lock(_locks.take, name):
            raise SessionBusy
        try:
            yield
        finally:
            self._lock(_locks.drop, name)

    async def _is_claimed(self, name: str) -> bool:
        return self._lock(_locks.is_taken, name)

    def _lock(self, action: Callable[[str, str], T], name: str) -> T:
        try:
            return action(self._claims, name)
        except OSError as error:
            raise self._failure(error) from error

    async def _run(self, work: Callable[["_Connection"], T], *, writes: bool = False) -> T:
        async def attempt(limit: float) -> T:
            try:
                return await self._workers.run(work, limit, writes=writes)
            except sqlite3.Error as error:
                if _code(error) == sqlite3.SQLITE_BUSY:
                    raise TryAgain("another connection has kept it locked") from error
                raise self._failure(error) from error

        return await outlast(attempt, self._timeout, f"The SQLite file {self._path}")

    def _failure(self, error: Exception) -> StoreError:
        cause = str(error)
        if os.path.isdir(self._path):
            cause = "it is a folder"
        elif not os.path.isdir(os.path.dirname(self._path)):
            cause = "its folder does not exist"
        elif self._read_only and not os.path.exists(self._path):
            cause = "it does not exist"
        elif _code(error) == sqlite3.SQLITE_IOERR:
            cause += " (is the disk full, or a limit on file size reached?)"
        return StoreError(f"Cannot use the SQLite file {self._path}: {cause}")


class _Connection(sqlite3.Connection):
    closed = False  # only its thread closes it, and then forgets it

    def __init__(self, path: str, read_only: bool) -> None:
        self._path = os.path.realpath(path)
        # Not mode=ro, which leaves the -wal and -shm files behind.
        uri = Path(self._path).as_uri() + ("?mode=rw" if read_only else "")
        super().__init__(uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        self.text_factory = bytes
        self.has_deleted = self.is_format_1 = False
        try:
            self._set_up(f"The SQLite file {path}", read_only)
        except BaseException:
            self.close()
            raise

    def _set_up(self, subject: str, read_only: bool) -> None:
        names = self._names(subject)
        if read_only and not names:
            raise StoreError(f"{subject} is empty.")
        self.executescript(_SETTINGS)
        self.is_format_1 = "nessi_pending" not in names
        if read_only:
            self.execute("PRAGMA query_only = ON")
            return
        self.execute("PRAGMA journal_mode = WAL").fetchall()
        if _SCHEMA.keys() - names:
            try:
                self._complete_schema(subject)
            except sqlite3.OperationalError as error:  # a file that cannot be written is read as it is
                if not (names and _code(error) == sqlite3.SQLITE_READONLY):
                    raise

    def _names(self, subject: str) -> set[str]:
        names = {name.decode() for (name,) in self.execute("SELECT name FROM sqlite_master")}
        if "nessi_format" in names:
            [(version,)] = self.execute("SELECT coalesce(max(version), 0) FROM nessi_format")
            check_format(version, subject)
        elif names:
            raise StoreError(f"{subject} is another program's database. Give nessi a file of its own.")
        return names

    def _complete_schema(self, subject: str) -> None:
        with self.transaction():
            names = self._names(subject)  # a rival may have come first
            for name, script in _SCHEMA.items():
                for statement in () if name in names else script.split(";;"):
                    self.execute(statement)
            self.execute("INSERT OR IGNORE INTO nessi_format VALUES (?)", (FORMAT_VERSION,))
        self.is_format_1 = False

    def transaction(self, wal_bytes: int = _WAL_BYTES) -> sqlite3.Connection:
        """Begin one. Leaving the connection's `with` commits it or rolls it back."""
        self.execute("BEGIN IMMEDIATE")
        with suppress(OSError, sqlite3.OperationalError):  # on a full disk, a delete may still succeed
            if os.path.getsize(self._path + "-wal") > wal_bytes:
                self._checkpoint()
        if not self.in_transaction:
            self.execute("BEGIN IMMEDIATE")
        return self

    def empty_wal(self) -> None:
        """It still holds the pages of deleted text. A reader of an older state or a full disk puts this off."""
        if not self.has_deleted:  # deletes that wait at the same time share this
            return
        self.execute("PRAGMA journal_size_limit = 0")
        try:
            with self.transaction(wal_bytes=0):
                self.execute("PRAGMA user_version = 0")  # the first write after a checkpoint cuts the file
        except sqlite3.OperationalError as error:
            if _code(error) == sqlite3.SQLITE_BUSY:
                raise
        finally:
            self.executescript(_SETTINGS)
        self.has_deleted = False

    def _checkpoint(self) -> None:
        """Move the WAL into the file while this connection keeps all writers out.

        Before SQLite 3.51.3, an automatic checkpoint that meets another process's write can lose commits.
        """
        with closing(sqlite3.connect(self._path)) as other:
            other.executescript(_SETTINGS + "PRAGMA wal_checkpoint(PASSIVE)")
        self.rollback()  # only a transaction that begins after it starts the WAL again


def _replace_pending(connection: sqlite3.Connection, name: str, pending: Sequence[Waiting]) -> None:
    connection.execute("UPDATE nessi_sessions SET waiting = ? WHERE id = ?", (bool(pending), name))
    connection.execute("DELETE FROM nessi_pending WHERE session = ?", (name,))
    connection.executemany(
        "INSERT INTO nessi_pending VALUES (?, ?, ?, ?, ?, CAST(? AS TEXT))",
        [(name, number, *row) for number, row in enumerate(pending)],
    )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
