"""Conversations in one SQLite file, which the processes of one machine can share."""

import os
import sqlite3
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from .. import FORMAT_VERSION, SessionBusy, StoreError
from . import _locks
from ._database import Database, check_format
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
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS nessi_format (version INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS nessi_sessions (
    id TEXT PRIMARY KEY, length INTEGER NOT NULL, updated_at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS nessi_records (
    session TEXT NOT NULL, position INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (session, position)
);
INSERT OR IGNORE INTO nessi_format VALUES ({FORMAT_VERSION});
COMMIT;
"""
_LOAD = "SELECT body FROM nessi_records WHERE session = ? AND position >= ? ORDER BY position"
_BEGIN_SESSION = "INSERT OR IGNORE INTO nessi_sessions VALUES (?, 0, 0)"
_LENGTHEN = "UPDATE nessi_sessions SET length = length + ?, updated_at = ? WHERE id = ? AND length = ?"
_INSERT = "INSERT INTO nessi_records VALUES (?, ?, CAST(? AS TEXT))"
_LIST = """
SELECT id, updated_at FROM nessi_sessions WHERE id >= ? AND id < ? AND length > 0
ORDER BY updated_at DESC, id LIMIT ?
"""


class SQLite(Database):
    """The file is made on first use, unless `read_only`. It must be on a local disk.

    An operation waits up to `timeout` seconds while another connection has the file locked.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, read_only: bool = False, timeout: float = TIMEOUT
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLite needs the path of a file. Without one, use nessi.MemoryStore().")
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

    async def _load(self, name: str, after: int) -> Sequence[tuple[bytes]]:
        return await self._run(lambda connection: connection.execute(_LOAD, (name, after)).fetchall())

    async def _append(self, name: str, bodies: list[bytes], length: int, holder: str | None) -> bool:
        def append(connection: sqlite3.Connection) -> bool:
            if not length:
                connection.execute(_BEGIN_SESSION, (name,))
            if not connection.execute(_LENGTHEN, (len(bodies), time.time(), name, length)).rowcount:
                return False
            for position, body in enumerate(bodies, length):
                connection.execute(_INSERT, (name, position, body))
            return True

        return await self._run(append, writes=True)

    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float]]:
        return await self._run(
            lambda connection: connection.execute(_LIST, (first, beyond, limit)).fetchall()
        )

    async def _delete(self, name: str, holder: str | None) -> None:
        def delete(connection: _Connection) -> None:
            connection.execute("DELETE FROM nessi_records WHERE session = ?", (name,))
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
        self.has_deleted = False
        try:
            self._set_up(f"The SQLite file {path}", read_only)
        except BaseException:
            self.close()
            raise

    def _set_up(self, subject: str, read_only: bool) -> None:
        tables = self.execute("SELECT name FROM sqlite_master").fetchall()
        if (b"nessi_format",) in tables:
            [(version,)] = self.execute("SELECT coalesce(max(version), 0) FROM nessi_format")
            check_format(version, subject)
        elif tables:
            raise StoreError(f"{subject} is another program's database. Give nessi a file of its own.")
        elif read_only:
            raise StoreError(f"{subject} is empty.")
        self.executescript(_SETTINGS)
        if read_only:
            self.execute("PRAGMA query_only = ON")
            return
        self.execute("PRAGMA journal_mode = WAL").fetchall()
        if not tables:
            self.executescript(_TABLES)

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


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
