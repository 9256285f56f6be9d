"""A checkpoint stands for the start of a log, without the messages that a summary has replaced.

A fold that goes on from one gives the same state and the same requests as a fold of the whole log, for as long as
`Conversation.suffices` says so. It is only a shortcut: any checkpoint can be ignored or deleted.
"""

from collections.abc import Sequence

import msgspec

from .._base.json import Data, encode
from ..ai import Message, UserMessage
from ..records import Compacted, LeftOut, LoopEnded, Record
from .conversation import Conversation, LoopState

_VERSION = 1  # raise it when the fold needs more, and older checkpoints are passed over
_FORGOTTEN = UserMessage("")


class Checkpoint(Data, frozen=True, omit_defaults=False):
    version: int
    length: int
    """How many records it stands for."""
    key: str | None
    forgotten: int
    """How many messages came before `messages`."""
    messages: list[Message]
    summary_count: int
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


def due_checkpoint(conversation: Conversation) -> tuple[int, bytes] | None:
    """Its length and its JSON, if it would spare a reader more messages than the one that the fold began with.

    It ends where the latest loop starts, so that this loop can go on. One that has ended for good and is partly
    summarised is left behind too.
    """
    if not conversation.summaries:
        return None
    end, latest, ended = conversation.summaries[-1].end, conversation.latest, None
    if latest and not (latest.final and latest.messages_before < end and not conversation.open_calls):
        cut = latest
    else:
        ended = (latest.id, latest.final) if latest and latest.final else None
        cut = conversation.next_loop("")
    forgotten = min(end, cut.messages_before - 1)  # the fold looks at the last message
    if forgotten <= conversation.forgotten or not cut.position:
        return None
    checkpoint = Checkpoint(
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
        conversation.forgotten_loops | conversation.loops.keys(),
        {id: index for id, index in conversation.steering_ids.items() if index < cut.messages_before},
        ended,
    )
    return cut.position, encode(checkpoint)


def restored(body: bytes, records: Sequence[Record]) -> Conversation | None:
    """The fold up to `records[0]`, which is the last record that the checkpoint stands for."""
    try:
        checkpoint = _checkpoints.decode(body)
    except (ValueError, RecursionError):
        return None
    if checkpoint.version != _VERSION or not records:
        return None
    conversation = Conversation()
    conversation.length, conversation.last_record = checkpoint.length, records[0]
    conversation.first_position = checkpoint.length
    conversation.key, conversation.agent_id = checkpoint.key, checkpoint.agent_id
    conversation.forgotten, conversation.forgotten_loops = checkpoint.forgotten, checkpoint.loop_ids
    conversation.messages = [_FORGOTTEN] * checkpoint.forgotten  # so that indexes keep their meaning
    conversation.messages += checkpoint.messages
    if checkpoint.summary:
        conversation.summaries = [Compacted("")] * (checkpoint.summary_count - 1) + [checkpoint.summary]
    conversation.left_out, conversation.measured_from = checkpoint.left_out, checkpoint.measured_from
    conversation.has_reworded_results = checkpoint.has_reworded_results
    conversation.call_ids, conversation.steering_ids = checkpoint.call_ids, checkpoint.steering_ids
    if checkpoint.ended:
        id, final = checkpoint.ended
        assert final.reason != "cancelled"
        conversation.lineage.append(LoopState(id, final=final, reason=final.reason))
    return conversation
