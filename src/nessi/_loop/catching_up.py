"""What a late or slow follower is given to catch up on, kept small however long a turn streams."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby
from typing import cast

from msgspec.structs import replace

from .._base.json import encode
from .._events import Event, LoopStart, OutputDelta, SubAgentEvent, ToolProgress
from ..ai import BlockDelta

KEPT_EVENTS = 8192
"""Beyond so many, they are condensed."""
KEPT_BYTES = 8 * 2**20
"""The same for the progress and partial outputs that a follower has not read."""
_DELTAS_TO_JOIN = 8
_OTHER_EVENTS = 16
_BURST = 64
_MAY_BE_LARGE = (ToolProgress, OutputDelta, SubAgentEvent)
_LARGE_EVENT = 128  # counts as this many, so that few of them are kept
_JOINED_CHARS = 256


class TurnSoFar(list[Event]):
    """The loop's start and its current turn, or with `whole` all of its turns."""

    __slots__ = ("_condense_at", "_has_turn", "_is_whole", "_tidied", "tidy_at")

    def __init__(self, *, whole: bool) -> None:
        self._is_whole = whole
        self._has_turn = False
        self._condense_at = KEPT_EVENTS
        self._tidied = 0
        self.tidy_at = _OTHER_EVENTS
        """Whoever adds events calls `tidy` at this length."""

    def begin_turn(self) -> None:
        if self._has_turn and not self._is_whole:
            del self[1 if type(self[0]) is LoopStart else 0 :]
            self._condense_at, self._tidied, self.tidy_at = KEPT_EVENTS, 0, _OTHER_EVENTS
        self._has_turn = True

    def tidy(self) -> None:
        is_burst = len(self) - self._tidied > _BURST  # which is over too soon to be worth joining
        for event in self[-_BURST if is_burst else self._tidied :]:
            if type(event) in _MAY_BE_LARGE and _series(event):
                self._condense_at -= _LARGE_EVENT
        if len(self) > self._condense_at:
            self._condense_at = condense(self)
        elif not (self._is_whole or is_burst):
            self._join_last_deltas()
        self._tidied = len(self)
        self.tidy_at = len(self) + (_DELTAS_TO_JOIN if type(self[-1]) is BlockDelta else _OTHER_EVENTS)

    def _join_last_deltas(self) -> None:
        """As events, deltas take many times the room of their text."""
        texts: list[str] = []
        if type(last := self[-1]) is not BlockDelta:
            return
        for event in reversed(self):
            if type(event) is not BlockDelta or event.block_id != last.block_id:
                break
            if len(event.delta) >= _JOINED_CHARS:
                break
            texts.append(event.delta)
        if texts:
            self[-len(texts) :] = [replace(last, delta="".join(reversed(texts)))]


def condense(events: list[Event]) -> int:
    """Join neighbouring deltas, and keep only the last of each call's progress and of the partial outputs.

    Returns the length at which that is worth doing again.
    """
    events[:] = _condensed(events)
    return max(KEPT_EVENTS, 2 * len(events))


def replaceable_bytes(events: Iterable[Event]) -> int:
    """The size of those that `condense` drops once a later one has come."""
    replaceable = [event for event in events if type(event) is not BlockDelta and _series(event)]
    return len(encode(replaceable)) if replaceable else 0


def _condensed(events: list[Event]) -> Iterator[Event]:
    kinds = [_series(event) for event in events]
    last = {kind: place for place, kind in enumerate(kinds)}
    kept = (event for place, event in enumerate(events) if not kinds[place] or last[kinds[place]] == place)
    for block_id, group in groupby(kept, lambda event: type(event) is BlockDelta and event.block_id):
        if block_id:
            deltas = cast(list[BlockDelta], list(group))
            yield replace(deltas[0], delta="".join(each.delta for each in deltas))
        else:
            yield from group


def _series(event: Event) -> Hashable:
    """Equal for events of which each replaces the one before, also in a sub-agent. None for any other."""
    while type(event) is SubAgentEvent:
        event = event.event
    if type(event) is ToolProgress:
        return event.loop_id, event.call_id
    return (event.loop_id, None) if type(event) is OutputDelta else None
