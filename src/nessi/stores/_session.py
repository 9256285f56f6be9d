"""The store of one conversation in a database. It encodes the records, and keeps the index in step with them."""

from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from .. import FORMAT_VERSION, Mailbox, Record, Store, StoreConflict, StoreError
from .._base.json import encode
from .._log.for_stores import INBOX, Conversation
from ._index import Change, LastTurn, asks, change_of, closes_all_calls, escaped

if TYPE_CHECKING:
    from ._database import Database

NO_LIMIT = 2**63 - 1
_MAX_NAME = 2000  # an entry of a Postgres index holds about 2,700 bytes


class Claim(msgspec.Struct):
    holder: str | None = None
    """A token, where a claim can be taken from a process that is still alive."""
    length: int = 0
    last_record: bytes | None = None
    """Given if the log was `length` long, so that a cached fold is checked without a second round trip."""


class Session(Store):
    _keeps_checkpoints = True

    def __init__(self, database: Database, id: str, max_stall: float | None = None) -> None:
        self.id, self.name = id, name_of(id)
        if not id:
            raise ValueError("A session id cannot be empty.")
        self.holder: str | None = None
        self._database, self._max_stall = database, max_stall
        self._claim: Claim | None = None
        self._posted = 0
        self._last: LastTurn | None = None  # kept under a claim, while requests are open

    def __repr__(self) -> str:
        return f"{self._database!r}.session({self.id!r})"

    @property
    def key(self) -> Hashable:
        return self._database._key, self.id

    async def load(self, after: int) -> Sequence[Record]:
        return await self._between(after, NO_LIMIT)

    async def _load_last_and_newer(self, length: int) -> Sequence[Record]:
        if (claim := self._claim) and (body := claim.last_record):
            claim.last_record = None
            if claim.length == length:
                return self._decoded([(body,)], length - 1)
        return await self.load(length - 1)

    async def _between(self, after: int, before: int) -> Sequence[Record]:
        return self._decoded(await self._database._load(self.name, after, before), after)

    async def _load_last(self, count: int, before: int | None) -> tuple[int, Sequence[Record]]:
        rows = await self._database._load_last(self.name, count, NO_LIMIT if before is None else before)
        start = rows[-1][0] if rows else 0
        return start, self._decoded([row[1:] for row in reversed(rows)], start)

    async def _load_from_checkpoint(self) -> tuple[bytes | None, Sequence[Record]]:
        start, checkpoint, rows = await self._database._load_from_checkpoint(self.name)
        records = self._decoded(rows, start)
        self._last_size += len(checkpoint or b"")
        return checkpoint, records

    async def _save_checkpoint(self, length: int, body: bytes) -> None:
        await self._database._save_checkpoint(self.name, length, body, self.holder)

    def _take_fold(self) -> Conversation | None:
        return self._database._folds.take(self.name)

    def _leave_fold(self, conversation: Conversation) -> None:
        self._database._folds.put(self.name, conversation)

    def _decoded(self, rows: Sequence[tuple[bytes]], start: int) -> list[Record]:
        bodies = [body for (body,) in rows]
        self._last_size = sum(map(len, bodies))
        try:
            return list(map(_records.decode, bodies))
        except ValueError, RecursionError:
            return [self._decode(body, position) for position, body in enumerate(bodies, start)]

    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        bodies = [encoded(record) for record in records]
        if self._claim:
            self._claim.last_record = None
        await self._append_and_index(records, bodies, expected_length)
        self._last_size = sum(map(len, bodies))

    async def _append_and_index(
        self, records: Sequence[Record], bodies: list[bytes], expected_length: int
    ) -> None:
        """Most appends leave the open requests as they are. Only the others need the fold of the last turn."""
        change = change_of(records, expected_length)
        append = partial(self._append, bodies, expected_length)
        turn, self._last = self._last, None
        if turn is None or turn.length != expected_length:
            if not any(map(asks, records)) and await append(change):
                return
            turn = await self.last_turn(expected_length)
        if turn.length == expected_length:
            before = turn.asked
            turn.extend(records)
            is_unchanged = bool(before) and turn.asked == before
            if (is_unchanged and await append(change._replace(was_waiting=True))) or await append(
                change._replace(pending=turn.rows)
            ):
                self._last = turn if self._claim and turn.asked else None
                return
        raise StoreConflict(
            f"Another writer has changed or taken over the conversation {self.id!r}, "
            f"which was expected to hold {expected_length} records."
        )

    async def _append(self, bodies: list[bytes], length: int, change: Change) -> bool:
        posted = await self._database._append(self.name, bodies, length, self.holder, change)
        if posted is not None and (posted != self._posted or posted < 0):
            self._posted = posted
            self._database._ring((self.name, INBOX))
        return posted is not None

    def mailbox(self, name: str) -> Mailbox:
        return self._database._mailbox(self.name, escaped(name))

    async def last_turn(self, length: int) -> LastTurn:
        """The last turn of the first `length` records. If the log is shorter, the turn's `length` is -1."""
        start, span = length, 4
        records: list[Record] = []
        while start > 0 and not any(map(closes_all_calls, records)):
            end, start, span = start, max(start - span, 0), span * 4
            records[:0] = await self._between(start, end)
            if start + len(records) != length:
                return LastTurn((), -1)
        first = max((index for index, each in enumerate(records) if closes_all_calls(each)), default=0)
        return LastTurn(records[first:], start + first)

    @asynccontextmanager
    async def claim(self) -> AsyncIterator[None]:
        async with self._database._claim(self.name, self._max_stall) as claim:
            self._claim, self.holder = claim, claim.holder
            try:
                yield
            finally:
                self.holder = self._claim = self._last = None

    async def is_claimed(self) -> bool:
        return bool(await self._database._claimed([self.name]))

    def _decode(self, body: bytes, position: int) -> Record:
        try:
            return _records.decode(body)
        except (ValueError, RecursionError) as error:
            check_format(_version_of(body), f"The conversation {self.id!r}", Unreadable)
            raise Unreadable(
                f"Record {position} of the conversation {self.id!r} is damaged: {error}"
            ) from None


class Unreadable(StoreError):
    pass


class _Versioned(msgspec.Struct):
    v: int


_records: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


def encoded(record: Record) -> bytes:
    """Only decoding checks types. Without a trial, one wrong value could make a conversation unreadable for good."""
    try:
        body = encode(record)
        _records.decode(body)
    except (ValueError, TypeError, RecursionError) as error:
        raise StoreError(f"This {type(record).__name__} record could not be read back: {error}") from None
    return body


def _version_of(body: bytes) -> int:
    try:
        return msgspec.json.decode(body, type=_Versioned).v
    except ValueError, RecursionError:
        return FORMAT_VERSION


def check_format(version: int, subject: str, error: type[StoreError] = StoreError) -> None:
    if version > FORMAT_VERSION:
        raise error(
            f"{subject} is in format {version}, and this nessi reads up to {FORMAT_VERSION}. Upgrade nessi."
        )


def name_of(id: str) -> str:
    """An id as the tables hold it: printable ASCII, which any database takes. Prefixes stay prefixes."""
    if not isinstance(id, str):
        raise TypeError(f"A session id is a string, not {type(id).__name__}.")
    name = escaped(id[: _MAX_NAME + 1])
    if len(name) > _MAX_NAME:
        raise ValueError(
            f"A session id may have {_MAX_NAME} characters, of which one outside ASCII counts for up to 10."
        )
    return name
