"""A checkpoint stands for the start of a log, with only the messages that are still sent.

A fold that goes on from one gives the same state and the same requests as a fold of the whole log, for as long as
`Conversation.suffices` says so. It is only a shortcut: any checkpoint can be ignored or deleted.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from .._base.json import Data
from ..ai import Message, UserMessage
from ..records import Compacted, LeftOut, LoopEnded, Record
from .conversation import Conversation
from .loops import LoopState

_VERSION = 1  # raise it when the fold needs more, and older checkpoints are passed over
_FORGOTTEN = UserMessage("")
_MANY_RECORDS = 256
_GROWTH = 1.2  # from one checkpoint to the next, so that all of them together cost linear time
_SMALL_BYTES = 1500  # for each record or message
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**7)]  # a damaged one must not size a list


class Checkpoint(Data, frozen=True, omit_defaults=False):
    version: int
    length: int
    """How many records it stands for."""
    key: str | None
    forgotten: _Count
    """How many messages came before `messages`."""
    messages: list[Message]
    summary_count: _Count
    summary: Compacted | None
    left_out: list[LeftOut]
    measured_from: int
    has_reworded_results: bool
    agent_id: str | None
    call_ids: set[str]
    loop_ids: set[str]
    steering_ids: dict[str, int]
    ended: tuple[str, LoopEnded] | None
    """The latest loop, unless its records follow."""


_checkpoints = msgspec.json.Decoder(Checkpoint)


def due_checkpoint(conversation: Conversation) -> Checkpoint | None:
    """One is due after a compaction or once the log has grown by much.

    It ends where the latest loop starts, so that this loop can go on. One that has ended for good is left behind
    too, if it is long or partly summarised.
    """
    if not conversation.summaries and conversation.length < _MANY_RECORDS:
        return None
    end = conversation.summaries[-1].end if conversation.summaries else 0
    cut, ended = conversation.latest, None
    if cut and cut.final and not conversation.open_calls:
        is_long = conversation.length - (cut.position or 0) >= _MANY_RECORDS
        if is_long or cut.messages_before < end:
            ended, cut = (cut.id, cut.final), None
    cut = cut or conversation.next_loop("")
    forgotten = max(min(end, cut.messages_before - 1), 0)  # the fold looks at the last message
    if not cut.position or forgotten < conversation.forgotten:
        return None
    if not (forgotten > conversation.forgotten or _has_grown(conversation, cut.position)):
        return None
    return Checkpoint(
        _VERSION,
        cut.position,
        conversation.key,
        forgotten,
        conversation.messages[forgotten : cut.messages_before],
        cut.summaries_before,
        conversation.summaries[cut.summaries_before - 1] if cut.summaries_before else None,
        conversation.left_out[: cut.left_out_before],
        conversation.measured_from,
        conversation.has_reworded_results,
        cut.agent_before,
        conversation.call_ids,
        {*conversation.forgotten_loops, *conversation.loops},
        {id: index for id, index in conversation.steering_ids.items() if index < cut.messages_before},
        ended,
    )


def _has_grown(conversation: Conversation, length: int) -> bool:
    """Messages are read faster than their records are folded, but large ones are not worth a second copy."""
    before, items = conversation.checkpointed, conversation.length - conversation.first_position
    items += len(conversation.messages) - conversation.forgotten
    return (
        length >= max(before + _MANY_RECORDS, before * _GROWTH) and conversation.size < _SMALL_BYTES * items
    )


def restored(body: bytes, records: Sequence[Record]) -> Conversation | None:
    """The fold up to `records[0]`, which is the last record that the checkpoint stands for."""
    try:
        checkpoint = _checkpoints.decode(body)
    except ValueError, RecursionError:
        return None
    if checkpoint.version != _VERSION or not records:
        return None
    conversation = Conversation(
        length=checkpoint.length,
        key=checkpoint.key,
        last_record=records[0],
        messages=[_FORGOTTEN] * checkpoint.forgotten,  # so that indexes keep their meaning
        left_out=checkpoint.left_out,
        measured_from=checkpoint.measured_from,
        has_reworded_results=checkpoint.has_reworded_results,
        agent_id=checkpoint.agent_id,
        steering_ids=checkpoint.steering_ids,
        call_ids=checkpoint.call_ids,
        first_position=checkpoint.length,
        forgotten=checkpoint.forgotten,
        forgotten_loops=checkpoint.loop_ids,
        checkpointed=checkpoint.length,
    )
    conversation.messages += checkpoint.messages
    if checkpoint.summary:
        conversation.summaries = [Compacted("")] * (checkpoint.summary_count - 1) + [checkpoint.summary]
    if checkpoint.ended:
        id, final = checkpoint.ended
        assert final.reason != "cancelled"
        conversation.lineage.append(LoopState(id, final=final, reason=final.reason))
    return conversation
