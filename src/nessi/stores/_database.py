"""The public methods that SQLite and Postgres share, and the operations on tables that each must supply.

The private methods take a `name`, which is a conversation's id as the tables hold it.
"""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import Self

import msgspec

from .. import Store, StoreError, ToolActionRequest
from .._base.json import Data, scrub
from .._log.for_stores import Conversation, answer_id
from ._folds import Folds
from ._index import (
    Change,
    LastTurn,
    Waiting,
    approver_key,
    escaped,
    title_of,
)
from ._mail import Mail
from ._session import NO_LIMIT, Claim, Session, Unreadable, name_of

_AT_ONCE = 32  # conversations whose index is made again
_BATCH = 2000  # conversations that one statement settles, while other writers may wait
_requests = msgspec.json.Decoder(ToolActionRequest)


class SessionInfo(Data, frozen=True):
    """An entry of `db.sessions()`."""

    id: str
    updated_at: datetime
    """When its last record was written."""
    title: str | None = None
    """If titles were asked for: the beginning of the first user message that has text, or ""."""


class PendingRequest(Data, frozen=True):
    """An entry of `db.pending()`: a request that waits for its answer."""

    session: str
    """The conversation's id."""
    request: ToolActionRequest
    at: float
    """When it was made, in seconds since 1970."""


class Database(Mail):
    """Many conversations, each under an id. This is the base of `SQLite` and `Postgres`.

    Make one and share it between tasks, threads and event loops. It connects on first use. Closing it, with
    `aclose` or by leaving `async with`, is optional.
    """

    def __init__(self, cache_bytes: int) -> None:
        super().__init__()
        self._folds = Folds(cache_bytes)

    def session(self, id: str) -> Store:
        """The store of one conversation, which exists from its first record on."""
        return Session(self, id)

    async def sessions(
        self, prefix: str = "", limit: int | None = None, *, titles: bool = False
    ) -> list[SessionInfo]:
        """The conversations whose id starts with `prefix`, the most recently written first.

        With `titles`, each has the beginning of its first user message as its `title`.
        """
        first, found = name_of(prefix), []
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
        first, most, approver = name_of(prefix), _most(limit), approver and scrub(approver)
        key, beyond = approver and approver_key(approver), first + "\x7f"
        unsaved = await self._catch_up(first, beyond)
        answered = {(name, id.decode()) for name, id in await self._answers(first, beyond)}
        room = NO_LIMIT if unsaved else min(most + len(answered), NO_LIMIT)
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
        session = Session(self, id)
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
        session = Session(self, id)
        try:
            records = await session.load(0)
        except Unreadable:  # which must not keep the other conversations from being listed
            return ""
        try:
            title = title_of(Conversation.of(records).messages)
        except StoreError:
            return ""
        if title and await self._can_index():
            await self._reindex(session.name, len(records), LastTurn(records, 0).rows)
            await self._retitle(session.name, len(records), escaped(title))
        return title or ""

    async def _catch_up(self, first: str, beyond: str) -> dict[bytes, Sequence[Waiting]]:
        """The open requests that the index does not cover. It is brought up to date, if it can be written."""
        if not (behind := await self._behind(first, beyond, only_asking=False)):
            return {}
        can_index, found = await self._can_index(), dict[bytes, Sequence[Waiting]]()
        for some in _chunks(behind, _BATCH) if can_index else ():
            await self._settle(some[0][0].decode(), some[-1][0].decode())
        for some in _chunks(await self._behind(first, beyond, only_asking=True), _AT_ONCE):
            made = await asyncio.gather(*(self._requests_of(*each, can_index) for each in some))
            found.update(zip((name for name, _ in some), made, strict=True))
        return found

    async def _requests_of(self, name: bytes, length: int, can_index: bool) -> Sequence[Waiting]:
        session = Session(self, name.decode("unicode_escape"))
        try:
            turn = await session.last_turn(length)
        except Unreadable as error:
            logging.getLogger("nessi").warning("%s Its requests are not listed.", error)
            return ()
        if can_index:
            await self._reindex(session.name, turn.length, turn.rows)
        return turn.rows

    @abstractmethod
    async def _load(self, name: str, after: int, before: int = NO_LIMIT) -> Sequence[tuple[bytes]]: ...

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
    async def _behind(self, first: str, beyond: str, *, only_asking: bool) -> Sequence[tuple[bytes, int]]:
        """The names and lengths where the index is behind: all, or only those that may have open requests."""

    @abstractmethod
    async def _settle(self, first: str, last: str) -> None:
        """Mark the index as current, from `first` to `last`, wherever there can be no open request."""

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
    def _claim(self, name: str, max_stall: float | None) -> AbstractAsyncContextManager[Claim]: ...


def _chunks[T](rows: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _most(limit: int | None) -> int:
    if limit is not None and not (isinstance(limit, int) and 0 <= limit <= NO_LIMIT):
        raise ValueError(f"limit must be None or a whole number from 0 up, not {limit!r}.")
    return NO_LIMIT if limit is None else limit
