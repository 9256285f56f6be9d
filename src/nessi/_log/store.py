"""A store holds one conversation, as an append-only log of records."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import get_args

from .._base.ids import new_id
from .._errors import StoreConflict
from ..ai import Message
from ..records import Imported, Record, Rewound, lowest_format
from .claims import Holder, is_held
from .conversation import Approval, Conversation
from .snapshot import Snapshot, State, StoredLoop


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

    async def snapshot(self) -> Snapshot:
        """The messages, loops, pending requests and open calls, from one read."""
        return Snapshot(Conversation(await self.load(0)))

    async def messages(self) -> list[Message]:
        """The whole history, compacted parts included."""
        return (await self.snapshot()).messages

    async def state(self) -> State:
        # Asked first: a loop that ended during the load would leave stale requests looking answerable.
        running = is_held(self.key) or await self.is_claimed()
        snapshot = await self.snapshot()
        return State(running, snapshot.pending, snapshot.loop_id, snapshot.agent_id)

    async def loops(self) -> list[StoredLoop]:
        """The history by loop, without imported messages."""
        return (await self.snapshot()).loops

    async def approvals(self) -> list[Approval]:
        """Every approval and denial in the order given, also those of sub-agents and of rewound loops."""
        return (await self.snapshot()).approvals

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


def _imported(messages: Iterable[Message]) -> list[Record]:
    messages = list(messages)
    for message in messages:
        if type(message) not in get_args(Message):
            raise TypeError(
                f"Expected a nessi message, not {type(message).__name__}. "
                "Read JSON with nessi.from_json(text, list[nessi.Message])."
            )
    record = Imported(messages, at=time.time(), writer=new_id())
    record.v = lowest_format(record)
    return [record] if messages else []
