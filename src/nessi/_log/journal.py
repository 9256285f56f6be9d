"""A run's one way to its store: it reads what is new, and writes each record once or not at all."""

import asyncio
import time
from collections.abc import Callable

from .._base.ids import new_id
from .._errors import StoreConflict, StoreError, StoreTimeout, safe_text
from ..ai import Issue
from ..records import Record
from .conversation import Conversation
from .store import Store


class Journal:
    def __init__(self, store: Store, on_cancel: Callable[[], None]) -> None:
        self.conversation = Conversation()
        self.writer = new_id()
        self.unsaved_issues: list[Issue] = []
        """They go into the next record."""
        self.usable = False
        """False after a failed write: the run no longer knows the log, and must not add to it."""
        self._store = store
        self._on_cancel = on_cancel

    async def read(self) -> None:
        known, self._store._folded = self._store._folded, None
        if known and known.length:
            # One record of overlap shows whether the conversation was deleted and begun again.
            records = await self._store.load(known.length - 1)
            if records and _is_same(records[0], known.last_record):
                for record in records[1:]:
                    known.apply(record)
                self.conversation, self.usable = known, True
                return
        self.conversation, self.usable = Conversation(await self._store.load(0)), True

    def leave_for_next_loop(self) -> None:
        if self.usable:
            self._store._folded = self.conversation

    async def write(self, *records: Record) -> None:
        """Append atomically, or raise `StoreError`."""
        now = time.time()
        for record in records:
            record.at, record.writer = now, self.writer
        if self.unsaved_issues:
            records[0].issues = self.unsaved_issues.copy()
        self.usable = False
        try:
            await self._append(records)
        except asyncio.CancelledError:
            # Only the event loop's shutdown gets here, and it waits for this task.
            self._on_cancel()
            if not await self._has_landed(records[0]):
                await self._append(records)
        self.usable = True
        self.unsaved_issues.clear()
        for record in records:
            self.conversation.apply(record)

    async def _append(self, records: tuple[Record, ...]) -> None:
        try:
            await self._store.append(list(records), self.conversation.length)
        except Exception as error:
            # A commit can succeed and its reply be lost.
            if isinstance(error, StoreTimeout) or not await self._has_landed(records[0]):
                raise StoreError(f"Could not write to the store: {safe_text(error)}") from error

    async def _has_landed(self, first: Record) -> bool:
        try:
            found = await self._store.load(self.conversation.length)
        except Exception:
            return False
        if found and not _is_same(found[0], first):
            raise StoreConflict("Another loop has written to this conversation, so this one stops.")
        return bool(found)


def _is_same(record: Record, other: Record | None) -> bool:
    return other is not None and record.writer == other.writer and type(record) is type(other)
