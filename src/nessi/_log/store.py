"""A store holds one conversation, as an append-only log of records."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from importlib import import_module
from typing import Any, get_args

from .._base.ids import new_id
from .._errors import StoreConflict
from .._events import Answer, Event
from ..ai import Message
from ..records import Imported, Record, Rewound, lowest_format
from .claims import Holder, holder_of
from .conversation import Approval, Conversation
from .mailbox import INBOX, Letter, LocalMailbox, Mailbox, orders_in
from .snapshot import Snapshot, State, StoredLoop


class Store(ABC):
    """A subclass implements `load` and `append`. The conditional append alone keeps calls from starting twice."""

    id: str | None = None
    """The conversation's name, where it has one."""
    keeps_events = False
    """Set it where a loop runs, and a late follower catches up on the whole run and not only on the turn."""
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

    def mailbox(self, name: str) -> Mailbox:
        """One that all processes share lets `steer`, `push`, `pause`, `abort` and `follow` reach loops elsewhere."""
        own: dict[Hashable, dict[str, Letter]] | None = None
        if (key := self.key) == id(self):
            own = vars(self).setdefault("_letters", {})
        return LocalMailbox((key, name), own)

    @property
    def key(self) -> Hashable:
        """Equal for store objects that stand for the same conversation."""
        return id(self)

    async def steer(self, text: str, id: str | None = None) -> None:
        """Add a user message before the loop's next model request, also after a pause or a crash.

        Raises `RuntimeError` if the loop has ended.
        """
        await _above("remote").Sender(self).steer(text, id)

    async def push(self, answer: Answer) -> bool:
        """Answer an open request, or give False. A running loop goes on, and a paused one uses it when resumed."""
        return bool(await _above("remote").Sender(self).push(answer))

    async def pause(self) -> None:
        """Have the running loop start nothing new, and wait until it has ended."""
        await _above("remote").Sender(self).stop("pause")

    async def abort(self) -> None:
        """End the loop for good, whether it runs or could be resumed, and wait until that is stored."""
        await _above("remote").Sender(self).stop("abort")

    def follow(self) -> AsyncGenerator[Event, None]:
        """The running loop's `loop_start`, its turn so far, and then its events up to `loop_end`."""
        events: AsyncGenerator[Event, None] = _above("follow").follow(self)
        return events

    async def snapshot(self) -> Snapshot:
        """The messages, loops, pending requests and open calls, from one read."""
        orders = await orders_in(self.mailbox(INBOX))  # first, since a letter goes once the log has it
        return Snapshot(Conversation(await self.load(0)), orders.values())

    async def messages(self) -> list[Message]:
        """The whole history, compacted parts included."""
        return (await self.snapshot()).messages

    async def state(self) -> State:
        # Asked first: a loop that ended during the load would leave stale requests looking answerable.
        running = holder_of(self.key) is not None or await self.is_claimed()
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
            if letters := await (inbox := self.mailbox(INBOX)).read():
                await inbox.remove([each.number for each in letters])

    async def import_messages(self, messages: Iterable[Message]) -> None:
        """Start an empty conversation from messages that were kept elsewhere."""
        async with self._alone():
            if await self.load(0):
                raise ValueError("Messages can be imported only into an empty conversation.")
            await self.append(_imported(messages), 0)

    @asynccontextmanager
    async def _alone(self, *, briefly: bool = False) -> AsyncIterator[None]:
        holder = Holder(self.key, is_leaving=lambda: briefly)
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


def _above(name: str) -> Any:
    """Control acts in a loop's place, so it lives with the loop, and is imported on first use."""
    return import_module(f"nessi._loop.{name}")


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
