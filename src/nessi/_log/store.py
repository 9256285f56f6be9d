"""A store holds one conversation, as an append-only log of records."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, get_args

from .._base.ids import new_id
from .._errors import StoreConflict
from .._events import Answer, Event
from ..ai import Message
from ..records import Imported, Record, Rewound, lowest_format
from .claims import Holder, holder_of
from .conversation import Approval, Conversation
from .mailbox import INBOX, Letter, LocalMailbox, Mailbox, emptied, orders_in
from .reading import fold, page
from .snapshot import Snapshot, State, StoredLoop

if TYPE_CHECKING:
    from .._loop.remote import Sender

_MESSAGE_TYPES = get_args(Message)


_NO_CLAIM = nullcontext()


class Store(ABC):
    """One conversation: its history, and the means to control its loop from anywhere.

    Use a `MemoryStore`, or `db.session(id)` of a database in `nessi.stores`. A store of your own needs only `load`
    and `append`, whose check of the length is what keeps a call from starting twice. Test it with
    `nessi.testing.check_store`.
    """

    id: str | None = None
    """The conversation's name, where it has one."""
    keeps_events = False
    """Set it on the loop's store and the follower's, and a late follower gets the whole run, not only the turn."""
    _keeps_checkpoints = False
    _last_size = 0  # in bytes, of the records that were loaded or appended last

    @abstractmethod
    async def load(self, after: int) -> Sequence[Record]:
        """The records that follow the first `after`, in order."""

    @abstractmethod
    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        """Add all of `records` or none. Raise if the log does not hold exactly `expected_length`."""

    def claim(self) -> AbstractAsyncContextManager[object]:
        """Keep other processes' loops out while entered, or raise `SessionBusy`."""
        return _NO_CLAIM

    async def is_claimed(self) -> bool:
        """Whether some process is inside `claim`."""
        return False

    def mailbox(self, name: str) -> Mailbox:
        """The conversation's mailbox of that name, which by default is in this process's memory.

        Return one that all processes share, and `steer`, `push`, `pause`, `abort` and `follow` reach loops anywhere.
        """
        own: dict[Hashable, dict[str, Letter]] | None = None
        if (key := self.key) == id(self):
            own = vars(self).setdefault("_letters", {})
        return LocalMailbox((key, name), own)

    @property
    def key(self) -> Hashable:
        """Equal for store objects that stand for the same conversation."""
        return id(self)

    async def steer(self, text: str, id: str | None = None, *, loop_id: str | None = None) -> None:
        """Add a user message before the loop's next model request, also after a pause or a crash.

        A message is added once for each `id`, so the call can be repeated. Raises `RuntimeError` if the loop has
        ended, or is not the one that `loop_id` names.
        """
        with _sender(self, loop_id) as sender:
            await sender.steer(text, id)

    async def push(self, answer: Answer) -> bool:
        """Answer an open request. A running loop goes on, and a paused one uses the answer when it is resumed.

        Gives False if the answer fits no open request, or its edited `args` break the tool's schema.
        """
        with _sender(self) as sender:
            return await sender.push(answer)

    async def problems_with(self, answer: Answer) -> str:
        """Why `push` would refuse an approval's edited `args`, or "" if they satisfy the tool's schema."""
        with _sender(self) as sender:
            return await sender.problems_with(answer)

    async def pause(self, *, loop_id: str | None = None, wait: bool = True) -> None:
        """Have the running loop start nothing new, and wait until its calls have finished and it has ended.

        With `loop_id`, any other loop is left alone. With `wait=False`, it only tells the loop.
        """
        with _sender(self, loop_id) as sender:
            await sender.stop("pause", wait)

    async def abort(self, *, loop_id: str | None = None, wait: bool = True) -> None:
        """End the loop for good, whether it runs or could be resumed, and wait until that is stored.

        With `loop_id`, any other loop is left alone. With `wait=False`, it only tells a running loop.
        """
        with _sender(self, loop_id) as sender:
            await sender.stop("abort", wait)

    def follow(self) -> AsyncGenerator[Event]:
        """The running loop's `loop_start`, its turn so far, and then its events up to `loop_end`.

        It is empty if no loop runs. To stop early, use it in `contextlib.aclosing`.
        """
        from .._loop.follow import follow

        return follow(self)

    async def snapshot(self, last: int | None = None, before: int | None = None) -> Snapshot:
        """The messages, loops, pending requests and open calls, from one read.

        With `last`, it is a page with only that many loops. For the previous page, pass its `earlier` as `before`.
        """
        if not (last is None or (isinstance(last, int) and 0 < last < 2**31)):
            raise ValueError(f"last must be None or a whole number from 1 up, not {last!r}.")
        if not (before is None or (last and isinstance(before, int) and 0 <= before < 2**63)):
            raise ValueError(f"before must be the `earlier` of a page, and needs `last`. It is {before!r}.")
        if last and before is not None:
            conversation, earlier = await page(self, last, before)
            return Snapshot(conversation, earlier=earlier, is_past=True)
        orders = await orders_in(self.mailbox(INBOX))  # first, since a letter goes once the log has it
        conversation, earlier = (
            await page(self, last, None) if last else (Conversation.of(await self.load(0)), None)
        )
        return Snapshot(conversation, orders.values(), earlier)

    async def messages(self) -> list[Message]:
        """The whole history, compacted parts included."""
        return (await self.snapshot()).messages

    async def state(self) -> State:
        """Whether a loop runs, and which requests wait. It reads less than `snapshot`."""
        # Asked first: a loop that ended during the load would leave stale requests looking answerable.
        running = holder_of(self.key) is not None or await self.is_claimed()
        orders, conversation = await orders_in(self.mailbox(INBOX)), await fold(self)
        snapshot = Snapshot(conversation, orders.values())
        state = State(running, snapshot.pending, snapshot.loop_id, snapshot.agent_id)
        self._leave_fold(conversation)
        return state

    async def loops(self) -> list[StoredLoop]:
        """The history by loop, without imported messages."""
        return (await self.snapshot()).loops

    async def approvals(self) -> list[Approval]:
        """Every approval and denial in the order given, also those of sub-agents and of rewound loops."""
        return (await self.snapshot()).approvals

    async def rewind(self, loop_id: str) -> None:
        """Take the conversation back to before that loop. What its tools did is not undone."""
        async with self._alone():
            conversation = await fold(self, loop_id)
            if conversation.loops.get(loop_id) not in conversation.lineage:
                raise ValueError(f"This conversation's history has no loop {loop_id!r}.")
            await self.append([Rewound(loop_id, at=time.time(), writer=new_id())], conversation.length)
            self._leave_fold(conversation)
            await emptied(self.mailbox(INBOX))

    async def import_messages(self, messages: Iterable[Message]) -> None:
        """Start an empty conversation from messages that were kept elsewhere."""
        async with self._alone():
            if await self.load(0):
                raise ValueError("Messages can be imported only into an empty conversation.")
            await self.append(_imported(messages), 0)

    # The databases override these, to read less.

    def _take_fold(self) -> Conversation | None:
        known: Conversation | None = vars(self).pop("_folded", None)
        return known

    def _leave_fold(self, conversation: Conversation) -> None:
        vars(self)["_folded"] = conversation

    async def _load_from_checkpoint(self) -> tuple[bytes | None, Sequence[Record]]:
        """A checkpoint and the records from the last one that it stands for, or else all records."""
        return None, await self.load(0)

    async def _load_last_and_newer(self, length: int) -> Sequence[Record]:
        """The last of the first `length` records, and all that follow."""
        return await self.load(length - 1)

    async def _save_checkpoint(self, length: int, body: bytes) -> None:
        raise NotImplementedError

    async def _load_last(self, count: int, before: int | None) -> tuple[int, Sequence[Record]]:
        """The position of the first, and at least the last `count` records in front of `before`, or all of them."""
        return 0, (await self.load(0))[:before]

    @asynccontextmanager
    async def _alone(self, *, briefly: bool = False) -> AsyncIterator[None]:
        """Hold the conversation as a loop does. With `briefly`, a loop in this process waits rather than fails."""
        holder = Holder(self.key, is_leaving=lambda: briefly)
        await holder.acquire()
        try:
            async with self.claim():
                yield
        finally:
            holder.release()


class MemoryStore(Store):
    """A conversation in this process's memory, which may start with `messages` that were kept elsewhere."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._records = _imported(messages)
        if self._records:
            self._leave_fold(Conversation.of(self._records))
        self._appending = threading.Lock()

    async def load(self, after: int) -> Sequence[Record]:
        return self._records[after:]

    async def append(self, records: Sequence[Record], expected_length: int) -> None:
        with self._appending:
            if len(self._records) != expected_length:
                raise StoreConflict(f"The log holds {len(self._records)} records, not {expected_length}.")
            self._records += records


def _sender(store: Store, loop_id: str | None = None) -> Sender:
    """Control acts in a loop's place, so it lives with the loop, and is imported on first use."""
    from .._loop.remote import Sender

    return Sender(store, loop_id)


def _imported(messages: Iterable[Message]) -> list[Record]:
    if not (messages := list(messages)):
        return []
    for message in messages:
        if type(message) not in _MESSAGE_TYPES:
            raise TypeError(
                f"Expected a nessi message, not {type(message).__name__}. "
                "Read JSON with nessi.from_json(text, list[nessi.Message])."
            )
    record = Imported(messages, at=time.time(), writer=new_id())
    record.v = lowest_format(record)
    return [record]
