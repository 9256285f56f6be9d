"""The events that a run leaves in Postgres for followers who come too late, kept small."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from itertools import groupby

from msgspec.structs import replace

from .. import BlockDelta, Event, LoopEnd, Store, ToolExecutionEnd, ToolResultMessage, from_json, to_json

# A run of so few events may be over before it notices its follower, so they are kept as they came.
_SHORT_RUN = 64
_LARGE, _IN_THE_STORE = 256 * 1024, {"nessi:stored": True}


async def recorded(store: Store, ended: asyncio.Event) -> list[Event]:
    """The events of the store's loop, without its end. A follower that waits has them condensed by the loop."""
    async with aclosing(store.follow()) as follower:
        events = [start] if (start := await anext(follower, None)) else []
        await ended.wait()
        events += [event async for event in follower if not isinstance(event, LoopEnd)]
    return list(_joined(events)) if len(events) > _SHORT_RUN else events


def packed(events: Sequence[Event]) -> str:
    """As JSON, without large results, since the store has those."""
    return to_json(_with_results(events, lambda _, it: _IN_THE_STORE if len(to_json(it)) > _LARGE else it))


async def unpacked(bodies: Sequence[bytes], store: Store) -> list[list[Event]]:
    found = [from_json(body, list[Event]) for body in bodies]
    if not any(to_json(_IN_THE_STORE).encode() in body for body in bodies):
        return found
    stored = {
        each.call_id: each.result for each in await store.messages() if isinstance(each, ToolResultMessage)
    }
    return [
        _with_results(events, lambda id, it: stored.get(id) if it == _IN_THE_STORE else it)
        for events in found
    ]


def _joined(events: list[Event]) -> Iterator[Event]:
    """With one delta for each stretch of a block."""
    for block_id, group in groupby(events, lambda event: type(event) is BlockDelta and event.block_id):
        if block_id:
            deltas = [each for each in group if type(each) is BlockDelta]
            yield replace(deltas[0], delta="".join(each.delta for each in deltas))
        else:
            yield from group


def _with_results(events: Sequence[Event], change: Callable[[str, object], object]) -> list[Event]:
    def changed(event: Event) -> Event:
        if isinstance(event, ToolExecutionEnd):
            return replace(event, result=change(event.call_id, event.result))
        if not isinstance(event, LoopEnd):
            return event
        turns = [
            replace(
                turn, tool_calls=[replace(it, result=change(it.call_id, it.result)) for it in turn.tool_calls]
            )
            for turn in event.aggregate.turns
        ]
        return replace(event, aggregate=replace(event.aggregate, turns=turns))

    return list(map(changed, events))
