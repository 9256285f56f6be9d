"""Reading no more of a log than is needed. Whatever shortcut is taken, the store has the last word."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._errors import StoreError
from ..records import Compacted, LoopStarted, Record, Rewound
from .checkpoints import restored
from .conversation import Conversation

if TYPE_CHECKING:
    from .store import Store


async def fold(store: Store, loop_id: str | None = None, *, resumes: bool = False) -> Conversation:
    """Fold the log, starting from a cached fold or a checkpoint if there is one. The caller owns the result.

    It has the loop `loop_id` in full if the log has it, or with `resumes` the latest one.
    """
    known = store._take_fold()
    if known and await read_on(store, known) is not None and known.suffices(loop_id, resumes=resumes):
        return known
    (checkpoint, records), checkpointed = await store._load_from_checkpoint(), 0
    if checkpoint:
        known = restored(checkpoint, records)
        if known and _extend(store, known, records):
            if known.suffices(loop_id, resumes=resumes):
                return known
            checkpointed = known.checkpointed
        records = await store.load(0)
    known = Conversation.of(records)
    known.size, known.checkpointed = store._last_size, checkpointed
    return known


async def read_on(store: Store, known: Conversation) -> Sequence[Record] | None:
    """Add the newer records to `known`, and give them. None means that `known` cannot be used any more."""
    # One record of overlap shows whether the conversation was deleted and begun again.
    records = await store._load_last_and_newer(known.length) if known.length else ()
    last = known.last_record
    if not (records and last and is_same(records[0], last) and records[0].at == last.at):
        return None
    if not (last.writer or records[0] == last):
        return None
    return records[1:] if _extend(store, known, records) else None


def _extend(store: Store, known: Conversation, records: Sequence[Record]) -> bool:
    if len(records) > 1 or not known.size:
        known.size += store._last_size
    try:
        for record in records[1:]:
            known.apply(record)
    except StoreError:  # such as a rewind to a loop that was forgotten
        return False
    return known.suffices()


def is_same(record: Record, other: Record) -> bool:
    return record.writer == other.writer and type(record) is type(other)


async def page(store: Store, count: int, before: int | None) -> tuple[Conversation, int | None]:
    """The last `count` loops in front of position `before`, and where they start if there is more history.

    A loop without input goes on with the turn before it, so it stays on one page with that turn.
    """
    span = 8 * count + 1
    start, records = await store._load_last(span, before)
    while (first := _start_of_page(records, count)) is None and start:
        span *= 2
        further, earlier = await store._load_last(span, start)
        if further + len(earlier) != start:  # it was deleted meanwhile
            return await page(store, count, before)
        start, records = further, [*earlier, *records]
    conversation = Conversation(length=start + (first or 0))
    for record in records[first:]:
        conversation.apply(record)
    return conversation, None if first is None else start + first


def _start_of_page(records: Sequence[Record], count: int) -> int | None:
    """The index where the last `count` loops begin. None unless there is more history in front of them."""
    first = rewound_to = None
    for index in range(len(records) - 1, -1, -1):
        record = records[index]
        if rewound_to is not None:
            if type(record) is LoopStarted and record.loop_id == rewound_to:
                rewound_to = None
        elif type(record) is Rewound:
            rewound_to = record.loop_id
        elif first is not None and type(record) is not Compacted:
            return first
        elif type(record) is LoopStarted and (count := count - 1) <= 0 and record.input:
            first = index
    return None
