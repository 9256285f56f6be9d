"""A store holds one conversation, as an append-only log of records."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import get_args

from ._aggregate import Aggregate
from ._claims import Holder, is_held
from ._conversation import Conversation
from ._copies import detached
from ._errors import StoreConflict
from ._events import EndReason, ToolActionRequest
from .ai import Message
from .ai._messages import Data
from .records import Imported, Record, Rewound


class State(Data, frozen=True):
    running: bool
    pending: Sequence[ToolActionRequest]
    loop_id: str | None = None


class StoredLoop(Data, frozen=True):
    """A loop of the history. `reason` is None unless it has ended and not been resumed since."""

    loop_id: str
    messages: Sequence[Message]
    aggregate: Aggregate
    reason: EndReason | None = None
    final: bool = False
    """It has ended for good. A cancelled loop also reads `aborted`, but can be resumed."""
    undelivered: Sequence[str] = ()
    """Steering that one of its ends left over, and that was not applied since."""


class Store(ABC):
    """A subclass implements `load` and `append`. The conditional append alone keeps calls from starting twice."""

    id: str | None = None
    """The conversation's name, where it has one."""
    _folded: Conversation | None = None  # left here by one loop for the next

    @abstractmethod
    async def load(self, after: int) -> Sequence[Record]:
        """The records that follow the first `after`, in order."""

    @abstractmethod
    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        """Add all of `records` or none. Raise if the log does not hold exactly `expected_length`."""

    def claim(self) -> AbstractAsyncContextManager[object]:
        """Keep other processes' loops out while entered, or raise `SessionBusy`."""
        return nullcontext()

    async def is_claimed(self) -> bool:
        """Whether some process is inside `claim`."""
        return False

    @property
    def key(self) -> Hashable:
        """Equal for store objects that stand for the same conversation."""
        return id(self)

    async def messages(self) -> list[Message]:
        """The whole history, compacted parts included."""
        return list(map(detached, Conversation(await self.load(0)).messages))

    async def state(self) -> State:
        # Asked first: a loop that ended during the load would leave stale requests looking answerable.
        running = is_held(self.key) or await self.is_claimed()
        conversation = Conversation(await self.load(0))
        latest = conversation.latest
        return State(running, conversation.pending, latest.id if latest else None)

    async def loops(self) -> list[StoredLoop]:
        """The history by loop, without imported messages."""
        conversation = Conversation(await self.load(0))
        ends = [*(loop.messages_before for loop in conversation.lineage), None][1:]
        return [
            StoredLoop(
                loop.id,
                list(map(detached, conversation.messages[loop.messages_before : end])),
                loop.aggregate(),
                loop.reason,
                loop.final is not None,
                loop.undelivered or (),
            )
            for loop, end in zip(conversation.lineage, ends, strict=True)
        ]

    async def rewind(self, loop_id: str) -> None:
        """Take the conversation back to before that loop. What its tools did is not undone."""
        async with self._alone():
            conversation = Conversation(await self.load(0))
            if not any(loop.id == loop_id for loop in conversation.lineage):
                raise ValueError(f"This conversation's history has no loop {loop_id!r}.")
            await self.append([Rewound(loop_id, at=time.time(), writer=new_id())], conversation.length)

    async def import_messages(self, messages: Iterable[Message]) -> None:
        """Start an empty conversation from messages that were kept elsewhere."""
        async with self._alone():
            if await self.load(0):
                raise ValueError("Messages can be imported only into an empty conversation.")
            await self.append(_imported(messages), 0)

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        holder = Holder(self.key, is_leaving=lambda: False)
        await holder.acquire()
        try:
            async with self.claim():
                yield
        finally:
            holder.release()


class MemoryStore(Store):
    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._records = _imported(messages)
        self._folded = Conversation(self._records)
        self._appending = threading.Lock()

    async def load(self, after: int) -> Sequence[Record]:
        return self._records[after:]

    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        with self._appending:
            if len(self._records) != expected_length:
                raise StoreConflict(f"The log holds {len(self._records)} records, not {expected_length}.")
            self._records += records


def new_id() -> str:
    return os.urandom(12).hex()


def _imported(messages: Iterable[Message]) -> list[Record]:
    messages = list(messages)
    for message in messages:
        if type(message) not in get_args(Message):
            raise TypeError(
                f"Expected a nessi message, not {type(message).__name__}. "
                "Read JSON with nessi.from_json(text, list[nessi.Message])."
            )
    return [Imported(messages, at=time.time(), writer=new_id())] if messages else []
