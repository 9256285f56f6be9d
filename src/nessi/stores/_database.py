"""What SQLite and Postgres share: ids, the records' encoding, the format check and the public methods."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import UTC, datetime
from typing import Self

import msgspec

from .. import FORMAT_VERSION, Record, Store, StoreConflict, StoreError
from .._base.json import Data, encode

_MAX_NAME = 2000  # an entry of a Postgres index holds about 2,700 bytes
_NO_LIMIT = 2**63 - 1


class SessionInfo(Data, frozen=True):
    id: str
    updated_at: datetime


class Database(ABC):
    """Many conversations. It connects on first use, from any thread or event loop, and need not be closed.

    The private methods take a `name`, which is an id as the tables hold it.
    """

    def session(self, id: str) -> Store:
        """The store of one conversation, which exists from its first record on."""
        return _Session(self, id)

    async def sessions(self, prefix: str = "", limit: int | None = None) -> list[SessionInfo]:
        """The conversations whose id starts with `prefix`, the latest to be written first."""
        if limit is not None and not (isinstance(limit, int) and 0 <= limit <= _NO_LIMIT):
            raise ValueError(f"limit must be None or a whole number from 0 up, not {limit!r}.")
        first = _name_of(prefix)
        rows = await self._list(first, first + "\x7f", _NO_LIMIT if limit is None else limit)
        return [
            SessionInfo(name.decode("unicode_escape"), datetime.fromtimestamp(at, UTC)) for name, at in rows
        ]

    async def delete(self, id: str) -> None:
        """Remove a conversation, if it exists. Raises `SessionBusy` while a loop runs on it."""
        session = _Session(self, id)
        async with session._alone():
            await self._delete(session.name, session.holder)

    @abstractmethod
    async def aclose(self) -> None:
        """Close the connections. A later use opens them again."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    @abstractmethod
    def _key(self) -> Hashable:
        """Equal for objects that stand for the same tables."""

    @abstractmethod
    async def _load(self, name: str, after: int) -> Sequence[tuple[bytes]]: ...

    @abstractmethod
    async def _append(self, name: str, bodies: list[bytes], length: int, holder: str | None) -> bool:
        """False if the log is not `length` long, or `holder` has lost the claim."""

    @abstractmethod
    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float]]:
        """The names from `first` up to `beyond`, each with the time of its last append."""

    @abstractmethod
    async def _delete(self, name: str, holder: str | None) -> None: ...

    @abstractmethod
    def _claim(self, name: str, max_stall: float | None) -> AbstractAsyncContextManager[str | None]:
        """Gives the holder's token, where a claim can be taken from a process that is still alive."""

    @abstractmethod
    async def _is_claimed(self, name: str) -> bool: ...


class _Session(Store):
    def __init__(self, database: Database, id: str, max_stall: float | None = None) -> None:
        self.id, self.name = id, _name_of(id)
        if not id:
            raise ValueError("A session id cannot be empty.")
        self.holder: str | None = None
        self._database, self._max_stall = database, max_stall

    def __repr__(self) -> str:
        return f"{self._database!r}.session({self.id!r})"

    @property
    def key(self) -> Hashable:
        return self._database._key, self.id

    async def load(self, after: int) -> Sequence[Record]:
        rows = await self._database._load(self.name, after)
        return [self._decode(body, position) for position, (body,) in enumerate(rows, after)]

    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        bodies = [_encode(record) for record in records]
        if not await self._database._append(self.name, bodies, expected_length, self.holder):
            raise StoreConflict(
                f"Another writer has changed or taken over the conversation {self.id!r}, "
                f"which was expected to hold {expected_length} records."
            )

    @asynccontextmanager
    async def claim(self) -> AsyncIterator[None]:
        async with self._database._claim(self.name, self._max_stall) as self.holder:
            try:
                yield
            finally:
                self.holder = None

    async def is_claimed(self) -> bool:
        return await self._database._is_claimed(self.name)

    def _decode(self, body: bytes, position: int) -> Record:
        try:
            return _records.decode(body)
        except (ValueError, RecursionError) as error:
            check_format(_version_of(body), f"The conversation {self.id!r}")
            raise StoreError(
                f"Record {position} of the conversation {self.id!r} is damaged: {error}"
            ) from None


class _Versioned(msgspec.Struct):
    v: int


_records: "msgspec.json.Decoder[Record]" = msgspec.json.Decoder(Record)


def _encode(record: Record) -> bytes:
    """Writing checks no types and reading does, so one wrong value could seal a conversation for good."""
    try:
        body = encode(record)
        _records.decode(body)
    except (ValueError, TypeError, RecursionError) as error:
        raise StoreError(f"This {type(record).__name__} record could not be read back: {error}") from None
    return body


def _version_of(body: bytes) -> int:
    try:
        return msgspec.json.decode(body, type=_Versioned).v
    except (ValueError, RecursionError):
        return FORMAT_VERSION


def check_format(version: int, subject: str) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{subject} is in format {version}, and this nessi reads up to {FORMAT_VERSION}. Upgrade nessi."
        )


def _name_of(id: str) -> str:
    """Printable ASCII, so that any text fits any database. A prefix of an id gives a prefix of its name."""
    if not isinstance(id, str):
        raise TypeError(f"A session id is a string, not {type(id).__name__}.")
    name = id[: _MAX_NAME + 1].encode("unicode_escape").decode()
    if len(name) > _MAX_NAME:
        raise ValueError(
            f"A session id may have {_MAX_NAME} characters, of which one outside ASCII counts for up to 10."
        )
    return name
