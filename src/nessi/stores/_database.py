"""What SQLite and Postgres share: ids, the records' encoding, the format check and the public methods."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Self

import msgspec

from .. import FORMAT_VERSION, Mailbox, Record, Store, StoreConflict, StoreError, ToolActionRequest
from .._base.json import Data, encode, scrub
from .._log.for_stores import INBOX, Conversation, answer_id
from ._folds import Folds
from ._index import (
    Change,
    LastTurn,
    Waiting,
    approver_key,
    asks,
    change_of,
    closes_all_calls,
    escaped,
    title_of,
)
from ._mail import Mail

_MAX_NAME = 2000  # an entry of a Postgres index holds about 2,700 bytes
_NO_LIMIT = 2**63 - 1
_AT_ONCE = 32  # conversations whose index is made again


class SessionInfo(Data, frozen=True):
    id: str
    updated_at: datetime
    title: str | None = None
    """If titles were asked for: the beginning of the first user message that has text, or ""."""


class PendingRequest(Data, frozen=True):
    session: str
    """The conversation's id."""
    request: ToolActionRequest
    at: float
    """When it was made, in seconds since 1970."""


class Database(Mail):
    """Many conversations. It connects on first use, from any thread or event loop, and need not be closed.

    The private methods take a `name`, which is an id as the tables hold it.
    """

    def __init__(self, cache_bytes: int) -> None:
        super().__init__()
        self._folds = Folds(cache_bytes)

    def session(self, id: str) -> Store:
        """The store of one conversation, which exists from its first record on."""
        return _Session(self, id)

    async def sessions(
        self, prefix: str = "", limit: int | None = None, *, titles: bool = False
    ) -> list[SessionInfo]:
        """The conversations whose id starts with `prefix`, the latest to be written first."""
        first, found = _name_of(prefix), []
        for name, at, stored in await self._list(first, first + "\x7f", _most(limit)):
            id = name.decode("unicode_escape")
            title = await self._title(id, stored) if titles else None
            found.append(SessionInfo(id, datetime.fromtimestamp(at, UTC), title))
        return found

    async def pending(
        self, prefix: str = "", approver: str | None = None, limit: int | None = None
    ) -> list[PendingRequest]:
        """The open requests of the conversations whose id starts with `prefix`: all, or one approver's.

        The conversation that has waited longest comes first, with its requests as in `state().pending`.
        """
        if not (approver is None or isinstance(approver, str)):
            raise TypeError(f"approver must be a string or None, not {type(approver).__name__}.")
        first, most, approver = _name_of(prefix), _most(limit), approver and scrub(approver)
        key, beyond = approver and approver_key(approver), first + "\x7f"
        unsaved: dict[bytes, Sequence[Waiting]] = {}
        if behind := await self._unindexed(first, beyond):
            can_index = await self._can_index()
            for start in range(0, len(behind), _AT_ONCE):
                some = behind[start : start + _AT_ONCE]
                made = await asyncio.gather(*(self._caught_up(*each, can_index) for each in some))
                unsaved.update(zip((name for name, _ in some), made, strict=True))
        answered = {(name, id.decode()) for name, id in await self._answers(first, beyond)}
        room = _NO_LIMIT if unsaved else min(most + len(answered), _NO_LIMIT)
        rows = list(await self._pending(first, beyond, key, room))
        if unsaved:
            rows = [row for row in rows if row[0] not in unsaved]
            rows += [(name, each.since, each.at, each.request) for name in unsaved for each in unsaved[name]]
            rows.sort(key=lambda row: (row[1], row[0]))
        found = (
            PendingRequest(name.decode("unicode_escape"), request, at)
            for name, at, request in ((name, at, _requests.decode(body)) for name, _, at, body in rows)
            if not answered or (name, answer_id(request.call_id)) not in answered
        )
        return [each for each in found if approver in (None, each.request.approver)][:most]

    async def delete(self, id: str) -> None:
        """Remove a conversation, if it exists. Raises `SessionBusy` while a loop runs on it."""
        session = _Session(self, id)
        async with session._alone():
            self._folds.take(session.name)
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

    async def _title(self, id: str, stored: bytes | None) -> str:
        if stored is not None:
            return stored.decode("unicode_escape")
        session = _Session(self, id)
        records = await session._readable()
        try:
            title = title_of(Conversation.of(records).messages)
        except StoreError:
            title = None
        if title and await self._can_index():
            await self._reindex(session.name, len(records), LastTurn(records, 0).rows)
            await self._retitle(session.name, len(records), escaped(title))
        return title or ""

    async def _caught_up(self, name: bytes, length: int, can_index: bool) -> Sequence[Waiting]:
        """The open requests of a conversation that the index does not cover."""
        session = _Session(self, name.decode("unicode_escape"))
        try:
            turn = await session._last_turn(length)
        except _Unreadable as error:
            logging.getLogger("nessi").warning("%s Its requests are not listed.", error)
            return ()
        if can_index:
            await self._reindex(session.name, turn.length, turn.rows)
        return turn.rows

    @abstractmethod
    async def _load(self, name: str, after: int, before: int = _NO_LIMIT) -> Sequence[tuple[bytes]]: ...

    @abstractmethod
    async def _load_last(self, name: str, count: int, before: int) -> Sequence[tuple[int, bytes]]:
        """Positions and bodies, the last first."""

    @abstractmethod
    async def _load_from_checkpoint(self, name: str) -> tuple[int, bytes | None, Sequence[tuple[bytes]]]:
        """The position of the first record, the checkpoint and the records."""

    @abstractmethod
    async def _save_checkpoint(self, name: str, length: int, body: bytes, holder: str | None) -> None: ...

    @abstractmethod
    async def _append(
        self, name: str, bodies: list[bytes], length: int, holder: str | None, change: Change
    ) -> int | None:
        """Gives how many letters the inbox has ever had, or -1 if that is not known.

        None if the log is not `length` long, `holder` has lost the claim, or `change` does not apply.
        """

    @abstractmethod
    async def _list(self, first: str, beyond: str, limit: int) -> Sequence[tuple[bytes, float, bytes | None]]:
        """The names from `first` up to `beyond`, each with the time of its last append and its title, if known."""

    @abstractmethod
    async def _pending(
        self, first: str, beyond: str, approver: str | None, limit: int
    ) -> Sequence[tuple[bytes, float, float, bytes]]:
        """From the index: name, `since`, `at` and request."""

    @abstractmethod
    async def _unindexed(self, first: str, beyond: str) -> Sequence[tuple[bytes, int]]:
        """Names and lengths, where the index is behind and there may be open requests. It settles the others."""

    @abstractmethod
    async def _can_index(self) -> bool: ...

    @abstractmethod
    async def _reindex(self, name: str, length: int, pending: Sequence[Waiting]) -> None:
        """Only if the index is behind, and the log is still `length` long."""

    @abstractmethod
    async def _retitle(self, name: str, length: int, title: str) -> None: ...

    @abstractmethod
    async def _delete(self, name: str, holder: str | None) -> None: ...

    @abstractmethod
    def _claim(self, name: str, max_stall: float | None) -> AbstractAsyncContextManager[str | None]:
        """Gives the holder's token, where a claim can be taken from a process that is still alive."""

    @abstractmethod
    async def _is_claimed(self, name: str) -> bool: ...


class _Session(Store):
    _keeps_checkpoints = True

    def __init__(self, database: Database, id: str, max_stall: float | None = None) -> None:
        self.id, self.name = id, _name_of(id)
        if not id:
            raise ValueError("A session id cannot be empty.")
        self.holder: str | None = None
        self._database, self._max_stall = database, max_stall
        self._is_held = False
        self._posted = 0
        self._last: LastTurn | None = None  # kept under a claim, while requests are open

    def __repr__(self) -> str:
        return f"{self._database!r}.session({self.id!r})"

    @property
    def key(self) -> Hashable:
        return self._database._key, self.id

    async def load(self, after: int) -> Sequence[Record]:
        return await self._between(after, _NO_LIMIT)

    async def _between(self, after: int, before: int) -> Sequence[Record]:
        return self._decoded(await self._database._load(self.name, after, before), after)

    async def _load_last(self, count: int, before: int | None) -> tuple[int, Sequence[Record]]:
        rows = await self._database._load_last(self.name, count, _NO_LIMIT if before is None else before)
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
        except (ValueError, RecursionError):
            return [self._decode(body, position) for position, body in enumerate(bodies, start)]

    async def _readable(self) -> Sequence[Record]:
        """Nothing, if a record cannot be read. One such conversation must not keep the others from being listed."""
        try:
            return await self.load(0)
        except _Unreadable:
            return ()

    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        bodies = [_encode(record) for record in records]
        await self._append_and_index(records, bodies, expected_length)
        self._last_size = sum(map(len, bodies))

    async def _append_and_index(
        self, records: Sequence[Record], bodies: list[bytes], expected_length: int
    ) -> None:
        change = change_of(records, expected_length)
        append = partial(self._append, bodies, expected_length)
        turn, self._last = self._last, None
        if turn is None or turn.length != expected_length:
            if not any(map(asks, records)) and await append(change):
                return
            turn = await self._last_turn(expected_length)
        if turn.length == expected_length:
            before = turn.asked
            turn.extend(records)
            is_unchanged = bool(before) and turn.asked == before
            if (is_unchanged and await append(change._replace(was_waiting=True))) or await append(
                change._replace(pending=turn.rows)
            ):
                self._last = turn if self._is_held and turn.asked else None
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

    async def _last_turn(self, length: int) -> LastTurn:
        """Of the log up to `length`. Its own length is another if the log is shorter."""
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
        async with self._database._claim(self.name, self._max_stall) as self.holder:
            self._is_held = True
            try:
                yield
            finally:
                self.holder, self._is_held, self._last = None, False, None

    async def is_claimed(self) -> bool:
        return await self._database._is_claimed(self.name)

    def _decode(self, body: bytes, position: int) -> Record:
        try:
            return _records.decode(body)
        except (ValueError, RecursionError) as error:
            check_format(_version_of(body), f"The conversation {self.id!r}", _Unreadable)
            raise _Unreadable(
                f"Record {position} of the conversation {self.id!r} is damaged: {error}"
            ) from None


class _Unreadable(StoreError):
    pass


class _Versioned(msgspec.Struct):
    v: int


_records: "msgspec.json.Decoder[Record]" = msgspec.json.Decoder(Record)
_requests = msgspec.json.Decoder(ToolActionRequest)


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


def check_format(version: int, subject: str, error: type[StoreError] = StoreError) -> None:
    if version > FORMAT_VERSION:
        raise error(
            f"{subject} is in format {version}, and this nessi reads up to {FORMAT_VERSION}. Upgrade nessi."
        )


def _most(limit: int | None) -> int:
    if limit is not None and not (isinstance(limit, int) and 0 <= limit <= _NO_LIMIT):
        raise ValueError(f"limit must be None or a whole number from 0 up, not {limit!r}.")
    return _NO_LIMIT if limit is None else limit


def _name_of(id: str) -> str:
    """Printable ASCII, so that any text fits any database. A prefix of an id gives a prefix of its name."""
    if not isinstance(id, str):
        raise TypeError(f"A session id is a string, not {type(id).__name__}.")
    name = escaped(id[: _MAX_NAME + 1])
    if len(name) > _MAX_NAME:
        raise ValueError(
            f"A session id may have {_MAX_NAME} characters, of which one outside ASCII counts for up to 10."
        )
    return name
