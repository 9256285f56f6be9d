"""Conversations in one SQLite file, which the processes of one machine can share."""

import os
import sqlite3
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any

from .. import SessionBusy, StoreError
from .._log.for_stores import INBOX
from . import _locks
from . import _sqlite_sql as sql
from ._database import Database
from ._folds import CACHE_BYTES
from ._index import Change, Waiting
from ._mail import UNREAD_SECONDS
from ._outages import TIMEOUT, TryAgain, checked_seconds, outlast
from ._session import NO_LIMIT, Claim
from ._sqlite_file import Connection, error_code
from ._workers import Workers


class SQLite(Database):
    """Conversations in one SQLite file, which the processes of one machine can share.

    Args:
        path: The file, which must be on a local disk. It is created on first use.
        read_only: Only read a file that exists, and never create or migrate it.
        timeout: Seconds that an operation waits while another connection has the file locked.
        cache_bytes: About how much memory to use for the conversations that were used last.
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
        self._workers = Workers(partial(Connection, self._path, read_only), 1, Connection.transaction)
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

    async def _load(self, name: str, after: int, before: int = NO_LIMIT) -> Sequence[tuple[bytes]]:
        return await self._rows(sql.LOAD, name, after, before)

    async def _load_last(self, name: str, count: int, before: int) -> Sequence[tuple[int, bytes]]:
        return await self._rows(sql.LOAD_LAST, name, before, count)

    async def _load_from_checkpoint(self, name: str) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
        def load(connection: Connection) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
            with connection:
                connection.execute("BEGIN")  # so that both are of one moment
                found = (
                    []
                    if connection.is_format_1
                    else connection.execute(sql.LOAD_CHECKPOINT, (name,)).fetchall()
                )
                start, checkpoint = found[0] if found else (0, None)
                return start, checkpoint, connection.execute(sql.LOAD, (name, start, NO_LIMIT)).fetchall()

        return await self._run(load)

    async def _save_checkpoint(self, name: str, length: int, body: bytes, holder: str | None) -> None:
        await self._write(sql.SAVE_CHECKPOINT, name, length, body)

    async def _append(
        self, name: str, bodies: list[bytes], length: int, holder: str | None, change: Change
    ) -> int | None:
        def append(connection: sqlite3.Connection) -> int | None:
            if not length:
                connection.execute(sql.BEGIN_SESSION, (name,))
            waiting = change.was_waiting if change.pending is None else None
            if not connection.execute(
                sql.LENGTHEN, (len(bodies), time.time(), name, length, waiting)
            ).rowcount:
                return None
            for position, body in enumerate(bodies, length):
                connection.execute(sql.INSERT, (name, position, body))
            if change.pending is not None:
                _replace_pending(connection, name, change.pending)
            if change.has_title:
                connection.execute(sql.RETITLE, (change.title, name, length + len(bodies)))
            [(posted,)] = connection.execute("SELECT posted FROM nessi_sessions WHERE id = ?", (name,))
            return int(posted)

        return await self._run(append, writes=True)

    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float, bytes | None]]:
        def listed(connection: Connection) -> list[Any]:
            title = "NULL" if connection.is_format_1 else "CASE WHEN indexed_length = length THEN title END"
            return connection.execute(sql.LIST.format(title=title), (first, beyond, limit)).fetchall()

        return await self._run(listed)

    async def _pending(
        self, first: str, beyond: str, approver: str | None, limit: int
    ) -> Sequence[tuple[bytes, float, float, bytes]]:
        where = "session >= :first AND session < :beyond" if first else "1"
        if approver is not None:  # the plus makes SQLite use the index of the sessions instead
            where += f" AND {'+' if first else ''}approver = :approver"
        values = {"first": first, "beyond": beyond, "approver": approver, "limit": limit}
        return await self._rows_of_format_2(sql.PENDING.format(where), values)

    async def _behind(self, first: str, beyond: str, *, only_asking: bool) -> Sequence[tuple[bytes, int]]:
        def behind(connection: Connection) -> list[Any]:
            if connection.is_format_1:
                source, asking = "WHERE id >= ?1 AND id < ?2", sql.HAS_ASKED
            else:
                source, asking = (
                    f"INDEXED BY nessi_unindexed WHERE {sql.BEHIND}",
                    f"(waiting OR {sql.HAS_ASKED})",
                )
            text = f"SELECT id, length FROM nessi_sessions {source} AND {asking if only_asking else 1} ORDER BY id"
            return connection.execute(text, (first, beyond)).fetchall()

        return await self._run(behind)

    async def _settle(self, first: str, last: str) -> None:
        await self._write(sql.SETTLE, first, last + " ")  # a space sorts before any other character of a name

    async def _can_index(self) -> bool:
        return not (self._read_only or await self._run(lambda connection: connection.is_format_1))

    async def _reindex(self, name: str, length: int, pending: Sequence[Waiting]) -> None:
        def reindex(connection: sqlite3.Connection) -> None:
            if connection.execute(sql.CATCH_UP, (name, length)).rowcount:
                _replace_pending(connection, name, pending)

        await self._run(reindex, writes=True)

    async def _retitle(self, name: str, length: int, title: str) -> None:
        await self._write(sql.RETITLE + " AND title IS NULL", title, name, length)

    async def _post(self, name: str, box: str, id: str, body: bytes) -> int | None:
        def post(connection: sqlite3.Connection) -> int | None:
            if box == INBOX:
                connection.execute("UPDATE nessi_sessions SET posted = posted + 1 WHERE id = ?", (name,))
            added = connection.execute(sql.POST, (name, box, id, time.time(), body))
            return added.lastrowid if added.rowcount else None

        return await self._run(post, writes=True)

    async def _letters(self, name: str, box: str, after: int) -> Sequence[tuple[int, bytes]]:
        return await self._rows_of_format_2(sql.LETTERS, (name, box, after))

    async def _remove(self, name: str, box: str, numbers: list[int]) -> None:
        rows = [(name, box, number) for number in numbers]
        await self._run(lambda connection: connection.executemany(sql.REMOVE, rows).rowcount, writes=True)

    async def _posted(self, cursor: int) -> tuple[int, Sequence[tuple[bytes, bytes, int]]]:
        rows = await self._rows_of_format_2(sql.POSTED, (cursor,))
        return rows[-1][2] if rows else cursor, rows

    async def _answers(self, first: str, beyond: str) -> Sequence[tuple[bytes, bytes]]:
        return await self._rows_of_format_2(sql.ANSWERS, (first, beyond))

    async def _sweep(self) -> None:
        await self._write(sql.SWEEP, time.time() - UNREAD_SECONDS)

    async def _claimed(self, names: list[str]) -> Collection[str]:
        return {name for name in names if self._lock(_locks.is_taken, name)}

    async def _rows_of_format_2(self, text: str, values: Sequence[object] | dict[str, Any]) -> list[Any]:
        """No rows, if this is a file of format 1 that cannot be written, and so lacks the table."""
        return await self._run(
            lambda connection: [] if connection.is_format_1 else connection.execute(text, values).fetchall()
        )

    def _rows(self, text: str, *values: object) -> Awaitable[list[Any]]:
        return self._run(lambda connection: connection.execute(text, values).fetchall())

    async def _write(self, text: str, *values: object) -> None:
        await self._run(lambda connection: connection.execute(text, values).rowcount, writes=True)

    async def _delete(self, name: str, holder: str | None) -> None:
        def delete(connection: Connection) -> None:
            connection.execute("DELETE FROM nessi_records WHERE session = ?", (name,))
            if connection.execute("DELETE FROM nessi_letters WHERE session = ?", (name,)).rowcount:
                connection.has_deleted = True
            if connection.execute("DELETE FROM nessi_sessions WHERE id = ?", (name,)).rowcount:
                connection.has_deleted = True

        await self._run(delete, writes=True)
        await self._run(Connection.empty_wal)

    @asynccontextmanager
    async def _claim(self, name: str, max_stall: float | None) -> AsyncIterator[Claim]:
        if self._read_only:
            raise StoreError(f"The SQLite file {self._path} was opened with read_only=True.")
        if not self._is_checked:  # so that no lock file is made beside a wrong path
            self._is_checked = await self._run(lambda connection: True)
        if not self._lock(_locks.take, name):
            raise SessionBusy
        try:
            yield Claim()
        finally:
            self._lock(_locks.drop, name)

    def _lock[T](self, action: Callable[[str, str], T], name: str) -> T:
        try:
            return action(self._claims, name)
        except OSError as error:
            raise self._failure(error) from error

    def _run[T](self, work: Callable[[Connection], T], *, writes: bool = False) -> Awaitable[T]:
        async def attempt(limit: float) -> T:
            try:
                return await self._workers.run(work, limit, writes=writes)
            except sqlite3.Error as error:
                if error_code(error) == sqlite3.SQLITE_BUSY:
                    raise TryAgain("another connection has kept it locked") from error
                raise self._failure(error) from error

        return outlast(attempt, self._timeout, f"The SQLite file {self._path}")

    def _failure(self, error: Exception) -> StoreError:
        cause = str(error)
        if os.path.isdir(self._path):
            cause = "it is a folder"
        elif not os.path.isdir(os.path.dirname(self._path)):
            cause = "its folder does not exist"
        elif self._read_only and not os.path.exists(self._path):
            cause = "it does not exist"
        elif error_code(error) == sqlite3.SQLITE_IOERR:
            cause += " (is the disk full, or a limit on file size reached?)"
        return StoreError(f"Cannot use the SQLite file {self._path}: {cause}")


def _replace_pending(connection: sqlite3.Connection, name: str, pending: Sequence[Waiting]) -> None:
    connection.execute("UPDATE nessi_sessions SET waiting = ? WHERE id = ?", (bool(pending), name))
    connection.execute("DELETE FROM nessi_pending WHERE session = ?", (name,))
    connection.executemany(
        "INSERT INTO nessi_pending VALUES (?, ?, ?, ?, ?, CAST(? AS TEXT))",
        [(name, number, *row) for number, row in enumerate(pending)],
    )
