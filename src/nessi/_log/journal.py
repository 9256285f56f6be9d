"""A run's one way to its store: it reads what is new, and writes each record once or not at all."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Self

from msgspec import Struct

from .._base.ids import new_id
from .._base.json import encode
from .._errors import StoreConflict, StoreError, StoreTimeout, logger, safe_text
from ..ai import Issue
from ..records import Answered, Nested, Record, lowest_format
from .checkpoints import due_checkpoint
from .conversation import Conversation, Path, nested
from .reading import fold, is_same, read_on
from .store import Store


class CallEnded(StoreError):
    """Nothing was written, because the call that the record is for has its result."""


class Journal(Struct, eq=False):
    """One loop's part of the log. A sub-agent's is nested in its caller's, and they take turns to write."""

    _log: _Log
    conversation: Conversation
    _path: Path = ()
    unsaved_issues: list[Issue] = []
    """They go into the next record."""
    on_cancel: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(_Log(store), Conversation())

    @property
    def usable(self) -> bool:
        """False after a failed write: the loop no longer knows the log, and must not add to it."""
        return self._log.usable

    @property
    def writer(self) -> str:
        return self._log.writer

    @property
    def taken_ids(self) -> set[str]:
        """The call ids in the log, and those of replies that are still streaming."""
        return self._log.taken_ids

    async def read(self, loop_id: str | None = None, *, resumes: bool = False) -> None:
        """Of the loops that were summarised, it knows only the ids, but for the one that is asked for."""
        self.conversation = await self._log.read(loop_id, resumes)

    async def read_on(self) -> Sequence[Record]:
        """Read again. Gives the records that have come since the last time."""
        was_usable, self._log.usable = self.usable, False
        records = await read_on(self._log.store, self.conversation) if was_usable else None
        if records is None:
            await self.read()
        self._log.usable = True
        return records or ()

    def leave_for_next_loop(self) -> None:
        if self.usable:
            self._log.store._leave_fold(self.conversation)

    async def close(self) -> None:
        """Under the claim. After a compaction the next loop starts from the checkpoint, and so holds less."""
        store, conversation = self._log.store, self.conversation
        if self.usable and store._keeps_checkpoints and (due := due_checkpoint(conversation)):
            try:
                await store._save_checkpoint(due.length, encode(due))
            except StoreError as error:
                logger.warning("Could not save a checkpoint; the next loop will try again. %s", error)
            else:
                conversation.checkpointed = due.length
                if due.forgotten > conversation.forgotten:
                    return
        self.leave_for_next_loop()

    def inside(self, call_id: str, position: int) -> Journal:
        return Journal(
            self._log, self.conversation.inside(call_id, position), (*self._path, (call_id, position))
        )

    async def write(self, *records: Record) -> None:
        """Append atomically, or raise `StoreError`."""
        saved = len(self.unsaved_issues)
        if saved:
            records[0].issues = self.unsaved_issues.copy()
        log = self._log
        await log.turn.acquire()  # half the cost of `async with`
        try:
            wrapped = [nested(self._path, each) for each in records] if self._path else records
            if type(wrapped[0]) in (Nested, Answered) and not log.conversation.takes(wrapped[0]):
                raise CallEnded("The call that this loop runs in has ended.")
            await log.write(wrapped, self.on_cancel)
        finally:
            log.turn.release()
        del self.unsaved_issues[:saved]


class _Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.writer = new_id()
        self.usable = False
        self.taken_ids: set[str] = set()
        self.turn = asyncio.Lock()

    async def read(self, loop_id: str | None, resumes: bool) -> Conversation:
        known = await fold(self.store, loop_id, resumes=resumes)
        self.conversation, self.usable, self.taken_ids = known, True, known.call_ids.copy()
        return known

    async def write(self, records: Sequence[Record], on_cancel: Callable[[], None]) -> None:
        if not self.usable:
            raise StoreError("Could not write to the store, since an earlier write has failed.")
        now = time.time()
        for record in records:
            while True:
                record.v, record.at, record.writer = lowest_format(record), now, self.writer
                if type(record) is not Nested:
                    break
                record = record.record
        try:
            try:
                await self._append(records)
            except asyncio.CancelledError:
                # Only the event loop's shutdown gets here, and it waits for this task.
                on_cancel()
                if not await self._has_landed(records[0]):
                    await self._append(records)
            self.conversation.size += self.store._last_size
            for record in records:
                self.conversation.apply(record)
        except BaseException:
            self.usable = False
            raise

    async def _append(self, records: Sequence[Record]) -> None:
        try:
            await self.store.append(list(records), self.conversation.length)
        except Exception as error:
            # A commit can succeed and its reply be lost.
            if isinstance(error, StoreTimeout) or not await self._has_landed(records[0]):
                raise StoreError(f"Could not write to the store: {safe_text(error)}") from error

    async def _has_landed(self, first: Record) -> bool:
        try:
            found = await self.store.load(self.conversation.length)
        except Exception:
            return False
        if found and not is_same(found[0], first):
            raise StoreConflict("Another loop has written to this conversation, so this one stops.")
        return bool(found)
