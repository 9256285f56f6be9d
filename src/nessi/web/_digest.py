"""All events of a run in little room, for a reader who is new or far behind."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from nessi import (
    BlockDelta,
    CompactionStart,
    Event,
    OutputDelta,
    Retry,
    SubAgentEvent,
    ToolProgress,
    TurnStart,
)


class Digest:
    """It joins each block's deltas, leaves out failed attempts, and keeps only the last progress and output."""

    def __init__(self) -> None:
        self.length = 0
        self._events: dict[int, Event] = {}
        self._texts: dict[int, bytearray] = {}
        self._attempts = defaultdict[str | None, dict[str | int, int]](dict)
        """For the loop and for each sub-agent: the positions of the events of its present attempt."""

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            self.length += 1
            inner = event if type(event) is BlockDelta else innermost(event)
            if type(inner) is not BlockDelta:
                self._add(event, inner)
                continue
            attempt = self._attempts[inner.loop_id]
            if (place := attempt.get(inner.block_id)) is None:
                place = attempt[inner.block_id] = self.length
                self._events[place], self._texts[place] = event, bytearray()
            self._texts[place] += inner.delta.encode("utf-8", "replace")

    def _add(self, event: Event, inner: Event) -> None:
        position, attempt = self.length, self._attempts[inner.loop_id]
        if isinstance(inner, Retry | TurnStart | CompactionStart):
            for place in attempt.values() if type(inner) is Retry else ():
                del self._events[place]
                self._texts.pop(place, None)
            attempt.clear()
        elif type(inner) is ToolProgress:
            position = attempt.setdefault(inner.call_id, position)
        elif type(inner) is OutputDelta:
            position = attempt.setdefault("", position)
        else:
            attempt[position] = position
        self._events[position] = event

    def events(self, after: int) -> list[Event]:
        """Joined deltas, and the output, come from their beginning even if that was before `after`."""
        return [
            _with_delta(event, self._texts[place].decode()) if place in self._texts else event
            for place, event in self._events.items()
            if place > after or type(event) in (BlockDelta, OutputDelta)
        ]


def innermost(event: Event) -> Event:
    """The event itself, or the one that it wraps if it comes from a sub-agent."""
    while type(event) is SubAgentEvent:
        event = event.event
    return event


def _with_delta(event: Event, text: str) -> Event:
    if type(event) is SubAgentEvent:
        return replace(event, event=_with_delta(event.event, text))
    return replace(event, delta=text)
