"""Server-sent events: nessi's own, and the relay that feeds the other protocols."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from starlette.responses import Response, StreamingResponse

from nessi import Event, ToolActionRequest, to_json

from ._conversation import Conversation
from ._guard import PAGE
from ._history import read, read_live
from ._live import Live

_HEARTBEAT = b": waiting\n\n"
_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}
_IDLE = "idle"
_SILENT_SECONDS = 1


def stream(chunks: AsyncIterator[bytes] | bytes) -> Response:
    if isinstance(chunks, bytes):
        return Response(chunks, headers=_HEADERS)
    return StreamingResponse(chunks, headers=_HEADERS)


async def attach(conversation: Conversation, last_event_id: str, limit: int) -> Response:
    """Go on after the event that the client saw last, or else begin with the history."""
    live = conversation.hub.running.get(conversation.key)
    if live and (position := live.feed.frames.position_of(last_event_id)) is not None:
        return stream(follow(conversation, live, position, limit))
    loops = (await conversation.existing()).loops
    ended = conversation.hub.ended.get(conversation.key)
    # Any worker may since have gone on with that loop, or deleted it and used its id again.
    is_current = ended and [(x.loop_id, x.aggregate.timing) for x in loops] == [(ended.loop_id, ended.timing)]
    if ended and is_current and (position := ended.frames.position_of(last_event_id)) is not None:
        rest = ended.frames.after(position)
        return stream(rest) if rest else Response(status_code=204)  # an EventSource does not come back
    if last_event_id == _IDLE and not await conversation.store.is_claimed():
        return Response(status_code=204)
    return stream(_watch(conversation, limit))


async def follow(
    conversation: Conversation, live: Live, position: int | None, limit: int = PAGE
) -> AsyncIterator[bytes]:
    feed, frames = live.feed, live.feed.frames
    while True:
        if position is None or not frames.holds(position):
            position = frames.length
            history = await conversation.shown(await read_live(live, limit), running=True)
            yield _frame(f"{frames.name}-{position}", history)
        elif position < frames.length:
            chunk, position = frames.after(position), frames.length
            yield chunk
        elif feed.closed:
            return
        elif not await feed.news(position):
            yield _HEARTBEAT


async def _watch(conversation: Conversation, limit: int) -> AsyncIterator[bytes]:
    async def stored(*, running: bool) -> bytes:
        history = await conversation.shown(await read(conversation.store, limit), running=running)
        return _frame("elsewhere" if running else _IDLE, history)

    finding = asyncio.Task(conversation.live())
    try:
        if not (await asyncio.wait([finding], timeout=_SILENT_SECONDS))[0]:  # its worker may have died
            yield await stored(running=True)
        live = await finding
    finally:
        finding.cancel()
    if not live:
        yield await stored(running=await conversation.store.is_claimed())
        return
    async for chunk in follow(conversation, live, None, limit):
        yield chunk


def _frame(id: str, history: object) -> bytes:
    return f"id: {id}\nevent: history\ndata: {to_json(history)}\n\n".encode()


class Translator(Protocol):
    """Turns events into another protocol, whose response ends where the loop needs an answer."""

    async def translate(self, events: Sequence[Event]) -> bytes: ...

    async def catch_up(self, live: Live, position: int | None) -> bytes:
        """Bring a client from `position`, or from nothing, to where the feed is when this is called."""

    async def stop(self, pending: Sequence[ToolActionRequest]) -> bytes:
        """End without a `loop_end`: the loop waits for these requests or, with none, the server shuts down."""

    def can_translate(self, events: Sequence[Event]) -> bool: ...


async def relay(
    translator: Translator, conversation: Conversation, live: Live, position: int | None, head: bytes = b""
) -> AsyncIterator[bytes]:
    feed = live.feed
    if head:
        yield head
    while True:
        since, position = position, feed.length
        events = feed.events_after(since) if since is not None and feed.frames.holds(since) else None
        has_ended = live.end is not None
        if events is None or not translator.can_translate(events):
            yield await translator.catch_up(live, since)
        elif events or has_ended:
            yield await translator.translate(events)
        elif feed.closed:
            yield await translator.stop(())
            return
        elif (pending := await live.waits_for()) and not live.can_pause(await conversation.agent()):
            if position == feed.length:
                yield await translator.stop(pending)
                return
        elif not await feed.news(position):
            yield _HEARTBEAT
        if has_ended:
            return
