"""`OutputDelta`s for a value that is being written. Each needs all the text so far parsed again.

So that a long value costs linear time, the next one waits until the text has grown by an eighth. A slow
stream also gets one every 80 ms, unless parsing would then take more than a fiftieth of the time.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress

from .._base.json import encode
from .._events import Event, OutputDelta
from ..ai import BlockDelta, BlockEnd, BlockStart, StreamEvent
from ..ai._for_loops import Scope
from .goal import SUBMIT
from .types import OutputType

_SHORT = 2048
_LEAST_SECONDS = 0.08
_OPENING = re.compile(r"\{|^[ \t]*\[", re.M)  # "[1]" in a sentence is a citation


class PartialOutput:
    def __init__(self, type: OutputType, scope: Scope, *, with_tools: bool) -> None:
        self._type = type
        self._scope = scope
        self._with_tools = with_tools
        self._begin(None)

    def _begin(self, block_id: str | None) -> None:
        self._block_id = block_id
        self._parts: list[str] = []
        self._size = self._parsed_size = self._due_size = 0
        self._due_time = 0.0
        self._last = b""  # as JSON, since the reader may change what it was given

    def among(self, events: Iterable[StreamEvent]) -> list[Event]:
        """The events, with ours in their places."""
        joined: list[Event] = []
        is_due = time.perf_counter() >= self._due_time
        for event in events:
            if type(event) is BlockDelta:
                joined.append(event)
                if event.block_id == self._block_id:
                    self._parts.append(event.delta)
                    self._size += len(event.delta)
                    if is_due or self._size >= self._due_size:
                        joined += self._update()
                        is_due = False
                continue
            if (
                type(event) is BlockEnd
                and event.block_id == self._block_id
                and self._size > self._parsed_size
            ):
                joined += self._update()
            elif type(event) is BlockStart and (
                event.name == SUBMIT if self._with_tools else event.kind == "text"
            ):
                self._begin(event.block_id)
            joined.append(event)
        return joined

    def _update(self) -> list[OutputDelta]:
        from pydantic_core import from_json

        started, text, partial = time.perf_counter(), "".join(self._parts), None
        self._parts, self._parsed_size = [text], self._size
        self._due_size = self._size + (self._size - _SHORT) // 8
        if opening := _OPENING.search(text):
            with suppress(ValueError):
                partial = from_json(
                    text[opening.start() :], allow_partial="trailing-strings", allow_inf_nan=False
                )
        now = time.perf_counter()
        self._due_time = now + max(_LEAST_SECONDS, 50 * (now - started))
        partial = self._type.unwrapped(partial)
        if partial in (None, {}) or (written := encode(partial)) == self._last:
            return []
        self._last = written
        return [OutputDelta(partial, **self._scope)]
