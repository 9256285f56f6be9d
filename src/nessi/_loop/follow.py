"""`store.follow()`. Followers of a loop elsewhere share one subscription in each event loop.

Whatever becomes of that loop's process, every start event gets its end, and `loop_end` comes last.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from .._aggregate import Aggregate
from .._base.ids import new_id
from .._base.json import encode, from_json
from .._base.sync import call_on, finished
from .._errors import StoreTimeout, logger
from .._events import (
    CompactionEnd,
    CompactionStart,
    Event,
    LoopEnd,
    LoopStart,
    SubAgentEvent,
    ToolExecutionEnd,
    ToolExecutionStart,
    TurnEnd,
    TurnStart,
)
from .._log.mailbox import INBOX, Order, emptied
from .._log.store import Store
from ..ai import BlockDelta, BlockEnd, BlockStart, Issue, Retry, Text, Thinking
from ..ai._for_loops import Scope
from .channel import Channel
from .publishing import Batch
from .remote import desk_of, desk_once_open, is_running, released

_LOST = Issue("runtime_error", "The loop's process was lost.", True, reason="worker_lost")
_LEAVING_SECONDS = 2
_REMOVE_SECONDS = 1.5

_subscriptions: dict[Hashable, _Subscription] = {}


async def follow(store: Store) -> AsyncGenerator[Event]:
    key, subscription = (store.key, store.keeps_events, asyncio.get_running_loop()), None
    if not (
        await desk_once_open(store) or key in _subscriptions or await is_running(store, store.mailbox(INBOX))
    ):
        return
    if desk := desk_of(store):
        source = desk.channel
    else:
        subscription = _subscriptions.get(key) or _Subscription(store, key)
        source = subscription.channel
    try:
        with source.followed() as channel:
            while events := await channel.next_batch():
                for event in events:
                    yield event
        if subscription and subscription.error:
            raise subscription.error
    finally:
        if subscription and not source.followers:
            await subscription.end()


class _Subscription:
    def __init__(self, store: Store, key: Hashable) -> None:
        self.channel = Channel()
        self.channel.allow_followers(whole=store.keeps_events)
        self.error: Exception | None = None
        self._store, self._key = store, key
        self._name = f"follower-{new_id()}"
        self._inbox, self._box = store.mailbox(INBOX), store.mailbox(self._name)
        self._open = _Open()
        self._letter: int | None = None
        self._is_leaving = self._has_asked_again = False
        self._task = asyncio.Task(self._run(), name="nessi-follower")
        _subscriptions[key] = self

    async def end(self) -> None:
        if not self._is_leaving:
            self._forget()
            self._task.cancel()
        await finished([self._task])

    def _forget(self) -> None:
        self._is_leaving = True
        if _subscriptions.get(self._key) is self:
            del _subscriptions[self._key]

    async def _run(self) -> None:
        rung, event_loop, last = asyncio.Event(), asyncio.get_running_loop(), list[Event]()
        unwatch = self._box.watch(lambda: call_on(event_loop, rung.set))
        try:
            last = await self._receive(rung)
        except Exception as error:
            self.error = error
        finally:
            unwatch()
            self._forget()
            self.channel.put(last, last=True)
            with suppress(Exception):  # the loop drops a follower that does not read
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self._leave(is_over=bool(last))

    async def _receive(self, rung: asyncio.Event) -> list[Event]:
        """Pass events on to the followers until the loop ends, and return the last ones."""
        await self._ask()
        taken, removed_at = list[int](), time.monotonic()
        after, is_over = 0, not await self._store.is_claimed()
        while True:
            has_rung = rung.is_set()
            rung.clear()
            try:
                letters = await self._box.read(after)
                for after, body in letters:  # noqa: B007
                    if last := await self._pass_on(from_json(body, Batch)):
                        return last
                taken += [each.number for each in letters]
                if taken and time.monotonic() - removed_at > _REMOVE_SECONDS:
                    await self._box.remove(taken)
                    taken, removed_at = [], time.monotonic()
                if is_over and not letters:
                    return await self._ending()
                if not (letters or is_over) and not await self._store.is_claimed():
                    is_over = True
            except StoreTimeout as error:  # the loop may outlast the outage
                logger.warning("Still waiting: %s", error)
                continue
            if not is_over:
                # A claim's end rings only once: perhaps along with a letter, or just before a brief claim.
                with suppress(TimeoutError):
                    await asyncio.wait_for(rung.wait(), 2 if has_rung or letters or taken else None)

    async def _pass_on(self, batch: Batch) -> list[Event] | None:
        if not batch.events:
            self._has_asked_again = True
            await self._ask()
        for event in batch.events:
            if type(event) is LoopStart and self._open.loop:
                if not self._has_asked_again or event.loop_id != self._open.loop.loop_id:
                    return await self._ending(is_lost=True)  # this is the next run
                self._has_asked_again = False
                self.channel.put(list(self._open.ends()))
            elif isinstance(event, LoopEnd):
                for loop in await self._store.loops() if batch.stored_turns else ():
                    if loop.loop_id == event.loop_id:
                        turns = loop.aggregate.turns[: batch.stored_turns]
                        event = replace(event, aggregate=replace(event.aggregate, turns=turns))
                await released(self._store)
                return [*self._open.ends(), event]
            else:
                self._open.note(event)
                self.channel.put((event,))
        return None

    async def _ending(self, *, is_lost: bool = False) -> list[Event]:
        """The last events, read from the store, of a loop that has died or ended before it noticed this follower."""
        stored, start = await self._store.snapshot(), self._open.loop
        if not (loop_id := start.loop_id if start else stored.loop_id):
            return []
        first = [] if start else [LoopStart(loop_id=loop_id)]
        ends = list(self._open.ends())
        if (end := stored.end_of(loop_id)) and not is_lost:
            return [*first, *ends, replace(end, agent_id=start.agent_id if start else None)]
        return [*first, *ends, _lost(start or first[0])]

    async def _ask(self) -> None:
        self._letter = await self._inbox.post(new_id(), encode(Order("follow", self._name)))

    async def _leave(self, *, is_over: bool) -> None:
        if not is_over or await self._store.is_claimed():
            number = await self._inbox.post(new_id(), encode(Order("unfollow", self._name)))
            if not await self._store.is_claimed():
                await self._inbox.remove([number or 0, self._letter or 0])
        else:
            await self._inbox.remove([self._letter or 0])
        await emptied(self._box)


class _Open:
    """The start events of a loop that have had no end yet."""

    def __init__(self) -> None:
        self.loop: LoopStart | None = None
        self._blocks: dict[str, tuple[BlockStart, list[str]]] = {}
        self._calls: dict[str, ToolExecutionStart] = {}
        self._inner: dict[tuple[str, str | None], tuple[SubAgentEvent, _Open]] = {}
        self._compaction: CompactionStart | None = None
        self._turn: TurnStart | None = None
        self._reply_is_stored = False

    def note(self, event: Event) -> None:
        match event:
            case BlockDelta() if event.block_id in self._blocks:
                self._blocks[event.block_id][1].append(event.delta)
            case BlockStart():
                self._blocks[event.block_id] = event, []
            case BlockEnd():
                self._blocks.pop(event.block_id, None)
            case ToolExecutionStart():
                self._calls[event.call_id], self._reply_is_stored = event, True
            case ToolExecutionEnd():
                self._calls.pop(event.call_id, None)
            case SubAgentEvent(event=inner):
                self._inner.setdefault((event.call_id, inner.loop_id), (event, _Open()))[1].note(inner)
            case TurnStart():
                self._turn, self._reply_is_stored = event, event.resumed
            case TurnEnd():
                self._turn, self._inner = None, {}
            case CompactionStart() | CompactionEnd():
                self._compaction = event if type(event) is CompactionStart else None
            case LoopStart() | LoopEnd():
                self.loop = event if type(event) is LoopStart else None

    def ends(self) -> Iterator[Event]:
        """The end events for all that is open, except the loop itself."""
        for start, deltas in self._blocks.values():
            text = "".join(deltas)
            block = (
                Text(text) if start.kind == "text" else Thinking(text) if start.kind == "thinking" else None
            )
            yield BlockEnd(start.block_id, start.index, block, **_scope(start))
        for wrapper, inner in self._inner.values():
            for event in (*inner.ends(), _lost(inner.loop)) if inner.loop else ():
                yield replace(wrapper, event=event)
        for call in self._calls.values():
            yield ToolExecutionEnd(call.call_id, call.name, paused=True, **_scope(call))
        if self._compaction:
            yield CompactionEnd(**_scope(self._compaction))
        if self._turn:
            if not self._reply_is_stored:
                yield Retry(1, 0, _LOST, **_scope(self._turn))
            yield TurnEnd(**_scope(self._turn))
        self._blocks, self._calls, self._inner, self._compaction, self._turn = {}, {}, {}, None, None


def _lost(start: LoopStart) -> LoopEnd:
    return LoopEnd("error", Aggregate(issues=[_LOST]), "", [], [], _LOST, **_scope(start))


def _scope(event: Event) -> Scope:
    return Scope(
        agent_id=event.agent_id, loop_id=event.loop_id, turn_id=event.turn_id, turn_index=event.turn_index
    )
