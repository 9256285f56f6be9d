"""A conversation as a client is shown it. What was said comes from the store, so it has passed the middleware.

Of a running loop, the store gives the part before its feed's first turn, and the feed the rest.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from nessi import (
    AssistantMessage,
    Event,
    Message,
    Snapshot,
    SteerApplied,
    Store,
    StoredLoop,
    ToolResultMessage,
    TurnStart,
    UserMessage,
)
from nessi.records import LoopStarted, Replied

from ._live import Live

MOVED_ON = "The conversation has moved on since this was shown."


@dataclass
class History:
    stored: Snapshot
    loops: list[StoredLoop]
    live: Live | None = None
    input: UserMessage | None = None
    """Of the live loop, unless that is in `loops`."""
    events: Sequence[Event] = ()

    @property
    def more(self) -> bool:
        return self.stored.earlier is not None

    @property
    def unfinished(self) -> StoredLoop | None:
        """The latest loop, if it can go on."""
        return self.loops[-1] if self.loops and not self.loops[-1].final else None

    def begun_by(self, id: str) -> StoredLoop | None:
        return next((loop for loop in self.loops if loop.messages and message_id(loop.loop_id) == id), None)

    @property
    def steering_ids(self) -> set[str | None]:
        return {*self.stored.steering_ids, *(each.id for each in self.stored.steering)}

    def loop(self, loop_id: str | None) -> StoredLoop | None:
        return next((loop for loop in self.loops if loop.loop_id == loop_id), None)


async def read(store: Store, limit: int | None, before: int | None = None) -> History:
    stored = await store.snapshot(limit, before)
    return History(stored, stored.loops.copy())


async def read_until(store: Store, is_enough: Callable[[History], object]) -> History:
    """As many of the latest loops as it takes."""
    limit = 1
    while not is_enough(history := await read(store, limit)) and history.more:
        limit *= 8
    return history


async def read_live(live: Live, limit: int | None) -> History:
    """Its events are those that the feed has when this is called."""
    events = live.feed.digest()
    history = await read(live.store, limit)
    if live.first_turn and not history.loop(live.loop_id):  # it has ended, and the next has begun
        history = await read_until(live.store, lambda each: each.loop(live.loop_id))
    first = next((n for n, event in enumerate(events) if type(event) is TurnStart), len(events))
    history.live = live
    history.events = [x for n, x in enumerate(events) if n > first or type(x) is not SteerApplied]
    if (turn := live.first_turn) and (loop := history.loop(live.loop_id)):
        messages = _before(
            turn, loop.messages, await _replies_before(turn, live.store, history.stored.length)
        )
        del history.loops[history.loops.index(loop) :]
        if not turn.turn_index and len(messages) == 1 and isinstance(messages[0], UserMessage):
            history.input = messages[0]
        else:
            history.loops.append(replace(loop, messages=messages, reason=None, final=False, error=None))
    return history


async def _replies_before(turn: TurnStart, store: Store, length: int) -> int:
    """How many replies the loop had before this turn. A failed turn may have none, so it is not the index."""
    after, span = length, 16
    while turn.turn_index and after:
        after, span = max(length - span, 0), span * 4
        for start, record in enumerate(records := await store.load(after)):
            if type(record) is LoopStarted and record.loop_id == turn.loop_id:
                replies = [each for each in records[start:] if type(each) is Replied]
                return sum(reply.message is not None for reply in replies[: turn.turn_index])
    return 0


def _before(turn: TurnStart, messages: Sequence[Message], replies: int) -> Sequence[Message]:
    """The messages that the feed does not tell. These include a resumed turn's reply and earlier results."""
    places = [n for n, message in enumerate(messages) if isinstance(message, AssistantMessage)]
    end = places[replies] if replies < len(places) else len(messages)
    if turn.resumed:
        end += 1
        while end < len(messages) and isinstance(messages[end], ToolResultMessage):
            end += 1
    return messages[:end]


def loop_id_again(message_id: str, seed: str | None = None) -> str:
    """A new id for the loop of an edited message, since the message keeps its own and a loop's is used once."""
    return f"{message_id}~{hashlib.sha256(seed.encode()).hexdigest()[:12] if seed else secrets.token_hex(6)}"


def message_id(loop_id: str) -> str:
    """The id under which a client knows the message that began a loop."""
    return re.sub(r"~[0-9a-f]{12}$", "", loop_id)


def spoken(messages: Iterable[Message]) -> list[Message]:
    """Without the corrections that nessi writes for an invalid output."""
    return [message for message in messages if not (isinstance(message, UserMessage) and message.correction)]


def call_ids(messages: Iterable[Message]) -> list[str]:
    replies = (message for message in messages if isinstance(message, AssistantMessage))
    return [call.id for reply in replies for call in reply.tool_calls]


def version_of(stored: Snapshot) -> str:
    return f"{stored.length}.{len(stored.pending)}.{len(stored.steering)}.{stored.loop_id}"


def as_json(history: History, steering: Sequence[str]) -> dict[str, object]:
    stored, live = history.stored, history.live
    waiting = {} if live else {stored.loop_id: steering}
    loops = [
        {
            "loopId": loop.loop_id,
            "messages": spoken(loop.messages),
            "reason": loop.reason,
            "final": loop.final,
            "undelivered": [*loop.undelivered, *waiting.get(loop.loop_id, ())],
            "usage": loop.aggregate.usage,
            "timing": loop.aggregate.timing,
            "error": loop.error,
            "issues": loop.aggregate.issues,
            "output": loop.output,
            "subAgents": _sub_agents(stored, loop.messages),
        }
        for loop in history.loops
    ]
    shown = {live and live.loop_id, *(loop.loop_id for loop in history.loops)}
    since = {"input": history.input, "events": history.events, "steering": steering}
    return {
        "type": "history",
        "version": version_of(stored),
        "agentId": stored.agent_id,
        "more": history.more,
        "earlier": stored.earlier,
        "imported": spoken(stored.imported),
        "loops": loops,
        "pending": stored.pending,
        "steering": steering,
        "calls": stored.calls,
        "approvals": [each for each in stored.approvals if each.request.loop_id in shown],
        "live": live and {"loopId": live.loop_id, **since},
    }


def _sub_agents(stored: Snapshot, messages: Iterable[Message]) -> dict[str, object]:
    return {
        call_id: [
            {
                "agentId": run.agent_id,
                "messages": spoken(run.messages),
                "output": run.loops[-1].output if run.loops else None,
                "subAgents": _sub_agents(run, run.messages),
            }
            for run in runs
        ]
        for call_id in call_ids(messages)
        if (runs := stored.sub_agents(call_id))
    }
