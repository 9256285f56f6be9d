"""nessi's own events as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response, StreamingResponse

from nessi import TurnEnd

from ._history import history_json
from ._hub import Conversation
from ._live import Live

HEARTBEAT = b": waiting\n\n"
_IDLE = "idle"
_POLL_SECONDS = 1


def stream(chunks: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(chunks, media_type="text/event-stream", headers={"x-accel-buffering": "no"})


async def attach(conversation: Conversation, last_event_id: str) -> Response:
    """Go on after the event that the client saw last, or else begin with the history."""
    latest = conversation.hub.latest(conversation.key)
    if latest and (position := latest.feed.position_of(last_event_id)) is not None:
        if latest.feed.closed and position == latest.feed.length:
            return Response(status_code=204)  # tells an EventSource not to come back
        if not latest.feed.closed or await _is_still_stored(latest, conversation):
            return stream(follow(latest, position))
    if last_event_id == _IDLE and not (await conversation.store.state()).running:
        return Response(status_code=204)
    await conversation.require()
    return stream(_watch(conversation))


async def _is_still_stored(ended: Live, conversation: Conversation) -> bool:
    """Another worker may have deleted or rewound the loop whose events are kept here, and reused the ids."""
    replies = [event.message for event in ended.feed.digest() if isinstance(event, TurnEnd)]
    return any(
        loop.loop_id == ended.loop.loop_id
        and all(message in loop.messages for message in (ended.input, *replies) if message)
        for loop in await conversation.store.loops()
    )


async def follow(live: Live, position: int | None) -> AsyncIterator[bytes]:
    feed = live.feed
    while True:
        if position is None or not feed.holds(position):
            position = feed.length
            yield _frame(f"{feed.name}-{position}", history_of(live))
        elif position < feed.length:
            chunk, position = b"".join(feed.frames_after(position)), feed.length
            yield chunk
        elif feed.closed:
            return
        else:
            await feed.news()
            if position == feed.length and not feed.closed:
                yield HEARTBEAT


def history_of(live: Live) -> str:
    since = {
        "loopId": live.loop.loop_id,
        "input": live.input,
        "events": live.feed.digest(),
        "steering": live.steering,
    }
    return history_json(live.before, running=True, live=since, pending=list(live.pending.values()))


async def _watch(conversation: Conversation) -> AsyncIterator[bytes]:
    """Of a loop in another process, only what it stores can be shown."""
    shown = ""
    while not (live := await conversation.live()):
        running = (await conversation.store.state()).running
        history = history_json(await conversation.history(), running=running)
        yield HEARTBEAT if history == shown else _frame("elsewhere" if running else _IDLE, history)
        if not running or conversation.hub.closing:
            return
        shown = history
        if not await conversation.live():
            await asyncio.sleep(_POLL_SECONDS)
    async for chunk in follow(live, None):
        yield chunk


def _frame(id: str, history: str) -> bytes:
    return f"id: {id}\nevent: history\ndata: {history}\n\n".encode()
