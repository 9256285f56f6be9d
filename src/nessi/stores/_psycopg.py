"""The two ways to a PostgreSQL server: connections of our own for a URL, or the application's pool.

A statement waits for a working connection. Once it has left, it is sent again only if it is idempotent.
No statement is prepared: behind a pooler, its name could stand for another client's statement.
"""

import asyncio
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import ReadOnlySqlTransaction, error_from_result
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, PoolClosed

from .. import StoreError
from ._conninfo import URL_FORM, Address
from ._outages import Statement, TryAgain, outlast
from ._workers import Workers

# libpq alone waits for many minutes on a server that has gone without a word.
_DEFAULTS = {
    "tcp_user_timeout": 20_000,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "fallback_application_name": "nessi",
}
_CONNECT_SECONDS = 10
_FIRST_CONTACT_SECONDS = 3
# libpq gives no SQLSTATE for a connection that failed.
_NOT_NOW = re.compile(
    r"the database system is|not currently accepting|too many|connection slots|no more connections|read-only|standby"
)
_REFUSED = re.compile(r"FATAL|password|invalid")


class Link(ABC):
    def __init__(self, key: Hashable, label: str) -> None:
        self.key, self.label = key, label
        self.subject = f"The Postgres database ({label})"
        self.failed_at = -math.inf

    async def send(self, statement: Statement, seconds: float) -> list[Any]:
        async def attempt(limit: float) -> list[Any]:
            try:
                return await self._attempt(statement, limit)
            except TryAgain as again:
                self.failed_at = time.monotonic()
                if statement.times_sent and not statement.idempotent:
                    raise StoreError(
                        f"{self.subject} failed during the statement, which may or may not have run: {again}"
                    ) from None
                raise

        return await outlast(attempt, seconds, self.subject)

    @abstractmethod
    async def _attempt(self, statement: Statement, limit: float) -> list[Any]: ...

    @abstractmethod
    def send_from_thread(self, statement: Statement, seconds: float) -> None: ...

    def stop(self) -> None:  # noqa: B027
        """Let go of what was opened here, without waiting."""

    async def aclose(self) -> None:  # noqa: B027
        """The same, and wait."""


class _Own(Link):
    def __init__(self, address: Address, size: int) -> None:
        super().__init__(address.key, address.label)
        connect = _Connector(address)
        self._workers = Workers(connect, size)
        self._spare = Workers(connect, 1)  # so that renewals do not queue behind other work

    async def _attempt(self, statement: Statement, limit: float) -> list[Any]:
        return await self._workers.run(partial(_execute, statement), limit)

    def send_from_thread(self, statement: Statement, seconds: float) -> None:
        async def send() -> None:
            try:
                await self._spare.run(partial(_execute, statement), seconds)
            except TryAgain, TimeoutError:  # the others may have all the connections that the server allows
                await self.send(statement, seconds)

        asyncio.run(send())

    def stop(self) -> None:
        self._workers.stop()
        self._spare.stop()

    async def aclose(self) -> None:
        await self._workers.aclose()
        await self._spare.aclose()


class _Connector:
    """An address that has worked is waited for. One that never has is more likely a mistake."""

    def __init__(self, address: Address) -> None:
        patience = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_SECONDS)}
        self._settings: dict[str, Any] = _DEFAULTS | patience | address.settings | {"client_encoding": "UTF8"}
        self._address = address
        self._has_connected = False
        self._doubt_at = math.inf

    def __call__(self) -> _Connection:
        self._doubt_at = min(self._doubt_at, time.monotonic() + _FIRST_CONTACT_SECONDS)
        try:
            connection = _Connection.connect(
                autocommit=True, cursor_factory=psycopg.RawCursor, **self._settings
            )
        except psycopg.Error as error:
            cause = _cause(error)
        else:
            self._has_connected = True
            return connection
        is_early = time.monotonic() < self._doubt_at
        may_pass = self._has_connected or _NOT_NOW.search(cause) or (is_early and not _REFUSED.search(cause))
        if self._address.may_hold_password:
            cause = f"the connection failed. Check the URL. {URL_FORM}"
        if may_pass:
            raise TryAgain(cause)
        raise StoreError(f"Cannot use the Postgres database ({self._address.label}): {cause}")


class _Connection(psycopg.Connection[Any]):
    @cached_property
    def _converter(self) -> abc.Transformer:
        return Transformer(self)

    def rows(self, sql: str, values: Sequence[object]) -> list[Any]:
        """Waits inside libpq, at half the cost of a cursor, which waits in Python so that it can be interrupted."""
        converter = self._converter
        dumped = converter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        result = self.pgconn.exec_params(
            sql.encode(), dumped, converter.types, converter.formats, Format.BINARY
        )
        if result.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
            raise error_from_result(result)
        converter.set_pgresult(result)
        try:
            return converter.load_rows(0, result.ntuples, tuple)
        finally:
            converter.set_pgresult(None)


def _execute(statement: Statement, connection: _Connection) -> list[Any]:
    with _translated(statement, connection):
        if statement.is_own and statement.idempotent:
            statement.times_sent += 1
            rows = connection.rows(statement.sql, statement.values)
            _check_is_primary(connection)
            return rows
        if not statement.idempotent:  # find a dead connection while another can still be taken
            connection.execute(b"", prepare=False)
            _check_is_primary(connection)
        statement.times_sent += 1
        cursor = connection.execute(statement.sql.encode(), statement.values, prepare=False, binary=True)
        _check_outcome(statement, connection, cursor.statusmessage)
        return cursor.fetchall() if cursor.rownumber is not None else []


class _Borrowed(Link):
    _event_loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        # The pool is the key, because its callbacks may choose any server or schema.
        super().__init__(pool, f"pool {pool.name}")
        self._pool = pool

    async def _attempt(self, statement: Statement, limit: float) -> list[Any]:
        self._event_loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(limit), self._pool.connection() as connection:
                return await self._execute(statement, connection)
        except PoolClosed as error:
            raise StoreError(f"Cannot use the Postgres database: {error}") from error
        except psycopg.Error as error:
            raise TryAgain(_cause(error)) from error

    async def _execute(self, statement: Statement, connection: psycopg.AsyncConnection[Any]) -> list[Any]:
        was_autocommit = connection.autocommit
        await connection.set_autocommit(True)
        try:
            with _translated(statement, connection):
                cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)
                if not statement.idempotent:
                    await cursor.execute(b"", prepare=False)
                    _check_is_primary(connection)
                statement.times_sent += 1
                await cursor.execute(statement.sql.encode(), statement.values, prepare=False, binary=True)
                _check_outcome(statement, connection, cursor.statusmessage)
                return await cursor.fetchall() if cursor.rownumber is not None else []
        except TryAgain:
            await connection.close()  # which has the pool replace it
            raise
        finally:
            if connection.info.transaction_status == TransactionStatus.IDLE:
                await connection.set_autocommit(was_autocommit)

    def send_from_thread(self, statement: Statement, seconds: float) -> None:
        if self._event_loop and self._event_loop.is_running():
            asyncio.run_coroutine_threadsafe(self.send(statement, seconds), self._event_loop).result(seconds)


@contextmanager
def _translated(statement: Statement, connection: psycopg.BaseConnection[Any]) -> Iterator[None]:
    """Tell a failure of the server from a failure of the statement."""
    try:
        yield
    except psycopg.Error as error:
        is_over_a_limit = (error.sqlstate or "").startswith("54")
        may_pass = (
            isinstance(error, psycopg.OperationalError | ReadOnlySqlTransaction) and not is_over_a_limit
        )
        if connection.closed or (may_pass and (statement.idempotent or not statement.times_sent)):
            raise TryAgain(_cause(error)) from error
        if isinstance(error, ReadOnlySqlTransaction):  # a new connection may reach the new primary
            connection.pgconn.finish()
        raise StoreError(f"The SQL statement failed: {_cause(error)}") from error


def _check_outcome(statement: Statement, connection: psycopg.BaseConnection[Any], tag: str | None) -> None:
    if tag == "SET" or connection.info.transaction_status != TransactionStatus.IDLE:
        connection.pgconn.finish()  # or later appends would land in that schema, or never commit
        raise StoreError("Statements share their connections, so BEGIN and SET cannot be used in query().")
    if statement.idempotent:
        _check_is_primary(connection)


def _check_is_primary(connection: psycopg.BaseConnection[Any]) -> None:
    """libpq checks only as it connects, and a former primary would go on giving old rows."""
    if (
        connection.pgconn.parameter_status(b"default_transaction_read_only") == b"on"
        and connection.info.get_parameters().get("target_session_attrs") == "read-write"
    ):
        raise TryAgain("the server has become read-only")


def _cause(error: psycopg.Error) -> str:
    return error.diag.message_primary or " ".join(str(error).split())


def link_to(target: object, connections: int) -> Link:
    if isinstance(target, str):
        return _Own(Address(target), connections)
    if isinstance(target, AsyncConnectionPool):
        return _Borrowed(target)
    raise TypeError(f"Postgres takes a URL or a psycopg AsyncConnectionPool, not {type(target).__name__}.")
