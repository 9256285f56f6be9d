"""The two ways to a PostgreSQL server: connections of our own for a URL, or the application's pool.

A statement waits for a working connection. Once it has left, it is sent again only if it is idempotent.
No statement is prepared: behind a pooler, its name could stand for another client's statement.
"""

import asyncio
import math
import os
import re
import select
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Hashable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import ReadOnlySqlTransaction, error_from_result
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, PoolClosed

from .. import StoreError
from ._conninfo import URL_FORM, Address
from ._exchange import Exchange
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
_TLS_MILLISECONDS = 50  # between two looks, since TLS can hold bytes that the socket no longer shows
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

    def send(self, statement: Statement, seconds: float) -> Coroutine[Any, Any, list[Any]]:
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

        return outlast(attempt, seconds, self.subject)

    @abstractmethod
    def _attempt(self, statement: Statement, limit: float) -> Awaitable[list[Any]]: ...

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

    def _attempt(self, statement: Statement, limit: float) -> Awaitable[list[Any]]:
        if statement.is_short and sys.platform != "win32":  # whose event loop cannot watch a descriptor
            short = _Short(statement)
            return self._workers.run(short.finish, limit, exchange=short)
        return self._workers.run(partial(_execute, statement), limit)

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

    def arguments(self, statement: Statement) -> tuple[Any, ...]:
        """For a call of libpq itself, which takes half the CPU of a cursor."""
        converter, values = self._converter, statement.values
        dumped = converter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        return statement.sql.encode(), dumped, converter.types, converter.formats, Format.BINARY

    def rows(self, result: PGresult) -> list[Any]:
        if result.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
            raise error_from_result(result)
        _check_is_primary(self)
        self._converter.set_pgresult(result)
        try:
            return self._converter.load_rows(0, result.ntuples, tuple)
        finally:
            self._converter.set_pgresult(None)


class _Short(Exchange[_Connection]):
    _is_sent = _is_over = _is_writing = False
    _result: PGresult | None = None
    _failure: psycopg.Error | None = None

    def __init__(self, statement: Statement) -> None:
        self._statement = statement

    def send(self, connection: _Connection) -> None:
        with suppress(Exception):  # the thread meets it again, and reports it
            arguments = connection.arguments(self._statement)
            self._statement.times_sent += 1
            connection.pgconn.send_query_params(*arguments)
            self._is_sent = True
            if not connection.pgconn.flush():
                self.descriptor = os.dup(connection.pgconn.socket)

    def is_answered(self, connection: _Connection) -> bool:
        pgconn = connection.pgconn
        try:
            if not self._is_over:
                pgconn.consume_input()
                self._is_writing = bool(pgconn.flush())
            while not (self._is_over or pgconn.is_busy()):
                result = pgconn.get_result()
                self._result, self._is_over = result or self._result, not result  # a failed commit comes last
        except psycopg.Error as error:
            self._failure, self._is_over = error, True
        return self._is_over

    def finish(self, connection: _Connection) -> list[Any]:
        """Does what is left, which may be everything."""
        if not self._is_sent:
            return _execute(self._statement, connection)
        try:
            while not self.is_answered(connection):  # get_result would wait too, but with the GIL held
                poll = select.poll()
                poll.register(connection.pgconn.socket, select.POLLIN | select.POLLOUT * self._is_writing)
                poll.poll(_TLS_MILLISECONDS)
            if self._failure or not self._result:
                raise self._failure or psycopg.OperationalError("the server gave no result")
            return connection.rows(self._result)
        except psycopg.Error as error:
            raise _translated(error, self._statement, connection) from error


def _execute(statement: Statement, connection: _Connection) -> list[Any]:
    try:
        if statement.is_own and statement.idempotent:
            statement.times_sent += 1
            return connection.rows(connection.pgconn.exec_params(*connection.arguments(statement)))
        if not statement.idempotent:  # find a dead connection while another can still be taken
            connection.execute(b"", prepare=False)
            _check_is_primary(connection)
        statement.times_sent += 1
        cursor = connection.execute(statement.sql.encode(), statement.values, prepare=False, binary=True)
        _check_outcome(statement, connection, cursor.statusmessage)
        return cursor.fetchall() if cursor.rownumber is not None else []
    except psycopg.Error as error:
        raise _translated(error, statement, connection) from error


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
            try:
                cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)
                if not statement.idempotent:
                    await cursor.execute(b"", prepare=False)
                    _check_is_primary(connection)
                statement.times_sent += 1
                await cursor.execute(statement.sql.encode(), statement.values, prepare=False, binary=True)
                _check_outcome(statement, connection, cursor.statusmessage)
                return await cursor.fetchall() if cursor.rownumber is not None else []
            except psycopg.Error as error:
                raise _translated(error, statement, connection) from error
        except TryAgain:
            await connection.close()  # which has the pool replace it
            raise
        finally:
            if connection.info.transaction_status == TransactionStatus.IDLE:
                await connection.set_autocommit(was_autocommit)

    def send_from_thread(self, statement: Statement, seconds: float) -> None:
        if self._event_loop and self._event_loop.is_running():
            asyncio.run_coroutine_threadsafe(self.send(statement, seconds), self._event_loop).result(seconds)


def _translated(
    error: psycopg.Error, statement: Statement, connection: psycopg.BaseConnection[Any]
) -> Exception:
    """Tell a failure of the server from a failure of the statement."""
    is_over_a_limit = (error.sqlstate or "").startswith("54")
    may_pass = isinstance(error, psycopg.OperationalError | ReadOnlySqlTransaction) and not is_over_a_limit
    if connection.closed or (may_pass and (statement.idempotent or not statement.times_sent)):
        return TryAgain(_cause(error))
    if isinstance(error, ReadOnlySqlTransaction):  # a new connection may reach the new primary
        connection.pgconn.finish()
    return StoreError(f"The SQL statement failed: {_cause(error)}")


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
