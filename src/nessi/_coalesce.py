"""Fewer, larger deltas, for a reader that pays for each event."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable
from typing import cast

from msgspec.structs import replace

from .ai import BlockDelta


async def coalesce[E](
    events: AsyncIterable[E], *, max_delay: float = 0.05, max_chars: int = 512
) -> AsyncGenerator[E]:
    """Merge neighbouring deltas of one block, for a reader that pays for each event. Other events pass unchanged.

    Args:
        events: A loop, or any other stream of events.
        max_delay: The most seconds that a delta is held back.
        max_chars: A merged delta is sent as soon as it has this many characters.
    """
    source, clock = aiter(events), asyncio.get_running_loop().time
    upcoming: asyncio.Future[E | None] | None = None
    first: BlockDelta | None = None
    parts: list[str] = []
    size, due = 0, 0.0

    def merged() -> E:
        nonlocal first
        assert first
        event, first = replace(first, delta="".join(parts)), None
        return cast(E, event)

    try:
        while True:
            if first:
                # In a task, because a timeout around the read itself would cancel the source.
                upcoming = asyncio.ensure_future(anext(source, None))
                await asyncio.wait([upcoming], timeout=max(due - clock(), 0))
                if not upcoming.done() or upcoming.exception():
                    yield merged()
            event = await (upcoming or anext(source, None))
            upcoming = None
            if first and not (isinstance(event, BlockDelta) and event.block_id == first.block_id):
                yield merged()
            if event is None:
                return
            if not isinstance(event, BlockDelta):
                yield event
                continue
            if not first:
                first, parts, size, due = event, [], 0, clock() + max_delay
            parts.append(event.delta)
            size += len(event.delta)
            if size >= max_chars or clock() >= due:
                yield merged()
    finally:
        if upcoming:
            upcoming.cancel()
            await asyncio.wait([upcoming])
        if close := getattr(source, "aclose", None):
            await close()
