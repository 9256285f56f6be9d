"""The sender's side of `store.steer`, `push`, `pause` and `abort`.

A sender posts its letter first, and reads the log afterwards. The inbox rings at the loop's next write, so either the
loop sees the letter before it has ended, or the sender sees the end and takes the letter back.
"""

import asyncio
import hashlib
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal, Self

from .._base.ids import new_id
from .._base.json import encode, scrub
from .._errors import SessionBusy, StoreConflict
from .._events import Answer, ApprovalResponse, Steer, ToolResult
from .._log.calls import WITHHELD, OpenCall, hooks_needed, withheld
from .._log.claims import holder_of
from .._log.conversation import Conversation, innermost, nested
from .._log.journal import Journal
from .._log.loops import LoopState
from .._log.mailbox import INBOX, LocalMailbox, Mailbox, Order, answer_id, orders_in
from .._log.store import Store
from ..records import Answered, LoopEnded
from .desk import Desk, serving
from .inbox import closing_records
from .input import checked_answer

type _Stop = Literal["pause", "abort"]

_MOMENT = 1  # seconds in which a live loop elsewhere has surely made its next step
_NO_LOOP = "This conversation has no loop. Check its id, or send the message as the input of a new one."
_ENDED = "This loop has ended. Send the message as the input of a new one."


class Sender:
    def __init__(self, store: Store, only: str | None = None) -> None:
        self._store = store
        self._only = only
        """The id of the loop that is meant. None means whichever runs."""
        self._inbox = store.mailbox(INBOX)
        self._journal = Journal.of(store)
        self._tokens: set[str | None] = set()
        """The tokens of the answers that have reached the log since the first read."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The conversation's next loop can start from the fold that was read here."""
        if not holder_of(self._store.key):
            self._journal.leave_for_next_loop()

    async def steer(self, text: str, id: str | None) -> None:
        Steer(text, id)  # which checks the types
        if not text.strip():
            raise ValueError("A steering message cannot be empty.")
        message = Steer(scrub(text), new_id() if id is None else scrub(id))
        while loop_id := await self._loop_to_steer(message):
            order = Order("steer", new_id(), loop_id, steer=message)
            number = await self._post(hashlib.sha256(encode((loop_id, message.id))).hexdigest(), order)
            if number is None or await self._will_be_taken(number, loop_id):
                return
            await self._inbox.remove([number])

    async def push(self, answer: Answer) -> bool:
        answer = checked_answer(answer)
        await self._is_running()  # which raises if the loop is out of reach
        conversation = await self._read()
        found = conversation.request_for(answer)
        if not (conversation.latest and found) or _problems_with_edit(found[1], answer):
            return False
        order = Order("answer", new_id(), conversation.latest.id, answer=answer)
        number = await self._post(answer_id(answer.call_id), order)
        return number is not None and await self._deliver(number, order, answer)

    async def problems_with(self, answer: Answer) -> str:
        answer = checked_answer(answer)
        found = (await self._read()).request_for(answer)
        return _problems_with_edit(found[1], answer) if found else ""

    async def stop(self, kind: _Stop, wait: bool) -> None:
        if not wait:
            return await self._ask_to_stop(kind)
        for pause in _pauses():
            with suppress(SessionBusy, StoreConflict):
                loop_id = await self._stop_running(kind)
                if kind == "abort" and loop_id and self._is_meant(loop_id):
                    await self._abort_stored(loop_id)
                break
            await self._is_running()  # which raises again if the loop is out of reach
            await asyncio.sleep(pause)
        return None

    def _is_meant(self, loop_id: str | None) -> bool:
        return self._only in (None, loop_id)

    async def _ask_to_stop(self, kind: _Stop) -> None:
        if desk := await desk_once_open(self._store):
            if self._is_meant(desk.loop_id):
                desk.stop(kind)
        elif await self._is_running():
            async with self._stop_letter(kind) as (number, _):
                for pause in _pauses(_MOMENT):
                    if await self._unended_id() or not await self._holds(number):
                        return
                    if not await self._is_running():  # it came too late, and must not stop the next run
                        await self._inbox.remove([number])
                    await asyncio.sleep(pause)
                if not self._only:  # a live loop has read it by now
                    await self._inbox.remove([number])

    @asynccontextmanager
    async def _stop_letter(self, kind: _Stop) -> AsyncIterator[tuple[int, str | None]]:
        """Post one, and give its number and its loop. It names none if the holder has yet to store its input."""
        loop_id = self._only or await self._unended_id()
        order = Order(kind, new_id(), loop_id, sent_at=None if self._only else time.time())
        number = await self._post(new_id(), order) or 0
        try:
            yield number, loop_id
        except asyncio.CancelledError:
            if not loop_id:  # or it could stop a later loop
                await self._inbox.remove([number])
            raise

    async def _loop_to_steer(self, message: Steer) -> str | None:
        """The id of the loop that will take the message, or None if it is in the history already."""
        for pause in _pauses(_MOMENT):
            is_running, conversation = await self._is_running(), await self._read()
            latest, desk = conversation.latest, self._desk
            if message.id in conversation.steering_ids:
                return None
            if desk and desk.takes_input and self._is_meant(desk.loop_id) and not desk.control.is_closed:
                known = conversation.loops.get(desk.loop_id)
                if not known or (known is latest and not known.final):
                    return desk.loop_id
            may_have_resumed = is_running and not desk and not self._only
            if (
                latest
                and self._is_meant(latest.id)
                and (_goes_on(latest) or (may_have_resumed and not latest.final))
            ):
                return latest.id
            if not may_have_resumed:
                break
            await asyncio.sleep(pause)  # a loop has the claim, and may be about to store its input
        raise RuntimeError(_ENDED if latest else _NO_LOOP)

    async def _will_be_taken(self, number: int, loop_id: str) -> bool:
        """Whether the loop will still see the letter that was just posted, or has ended too soon for that."""
        for pause in _pauses():
            is_running, conversation, desk = await self._is_running(), await self._read(), self._desk
            loop = conversation.loops.get(loop_id)
            if desk and desk.loop_id == loop_id and not desk.control.is_closed:
                return True
            if loop and loop is conversation.latest and _goes_on(loop):
                return True
            if not await self._holds(number):
                return True
            if not is_running or (loop and loop is not conversation.latest):
                break
            if loop and not loop.final and pause >= 0.1:  # it has resumed after an error, and not written yet
                return True
            await asyncio.sleep(pause)
        return False

    async def _deliver(self, number: int, order: Order, answer: Answer) -> bool:
        """Wait until a running loop has the answer. If none runs, store it, unless middleware must see it first."""
        for pause in _pauses(_MOMENT):
            is_running, is_waiting = await self._is_running(), await self._holds(number)
            conversation, desk = await self._read(), self._desk
            if order.token in self._tokens:
                return True
            if not (found := conversation.request_for(answer)):
                await self._inbox.remove([number])
                return False
            if desk and not desk.control.is_closed:
                return True
            if not is_waiting:  # the loop has refused the edit
                return False
            if not is_running:
                if hooks_needed(found[1], answer):
                    return True
                with suppress(SessionBusy, StoreConflict):
                    async with self._store._alone(briefly=True):
                        await self._read()
                        await self._store_answer(order)
                        await self._inbox.remove([number])
                    return order.token in self._tokens
            await asyncio.sleep(pause)
        return True

    async def _store_answer(self, order: Order) -> None:
        """Of an answer that middleware has not seen, the log learns only that it came."""
        conversation, answer = self._journal.conversation, order.answer
        if answer and (found := conversation.request_for(answer)):
            if hooks_needed(found[1], answer):
                if isinstance(answer, ToolResult):
                    answer = ToolResult(answer.call_id, WITHHELD, answer.is_error)
                elif not (answer := withheld(answer)):
                    return
            # Any record makes a loop count as running, so its end is repeated.
            was = conversation.latest.reason if conversation.latest else None
            ends = [LoopEnded("cancelled" if was == "aborted" else was)] if was else []
            await self._journal.write(
                nested(found[0], Answered(found[1].call.id, answer, order.token)), *ends
            )
            self._tokens.add(order.token)

    async def _stop_running(self, kind: _Stop) -> str | None:
        """Gives the loop that is left to end, if any."""
        desk, holder = await desk_once_open(self._store), holder_of(self._store.key)
        if desk and holder:
            if not self._is_meant(desk.loop_id):
                return None
            desk.stop(kind)
            if serving.get() == weakref.ref(desk) or desk.is_only_entered:
                return None
            await holder.released()
            return desk.loop_id if desk.takes_input else await self._latest_id()
        if await self._is_running():
            return await self._stop_elsewhere(kind)
        return await self._latest_id() if kind == "abort" else None

    async def _stop_elsewhere(self, kind: _Stop) -> str | None:
        async with self._stop_letter(kind) as (number, loop_id):
            for pause in _pauses():
                await asyncio.sleep(pause)
                if not (await self._is_running() and await self._holds(number)):
                    break
        await self._inbox.remove([number])
        await released(self._store)
        return loop_id or await self._latest_id()

    async def _abort_stored(self, loop_id: str) -> None:
        def unfinished(conversation: Conversation) -> LoopState | None:
            loop = conversation.latest
            return loop if loop and loop.id == loop_id and not loop.final else None

        if not unfinished(await self._read()):
            return
        async with self._store._alone(briefly=True):
            conversation = await self._read()
            if not (loop := unfinished(conversation)):
                return
            orders = await orders_in(self._inbox)
            for order in orders.values():
                await self._store_answer(order)
            await self._journal.write(
                *closing_records(conversation), LoopEnded("aborted", self._given_back(loop, orders))
            )
            late = {n: each for n, each in (await orders_in(self._inbox)).items() if n not in orders}
            if any(each.steer for each in late.values()):
                await self._journal.write(LoopEnded("aborted", self._given_back(loop, late)))
            await self._inbox.remove([*orders, *late])

    def _given_back(self, loop: LoopState, orders: dict[int, Order]) -> Sequence[str]:
        """There is no agent here, so text that its middleware has not seen stays out of the log."""
        stored = self._journal.conversation.steering_ids
        waiting = [each.steer for each in orders.values() if each.steer and each.steer.id not in stored]
        texts = [WITHHELD if loop.middleware else each.text for each in waiting]
        return [*loop.undelivered, *texts] if texts else ()

    @property
    def _desk(self) -> Desk | None:
        return desk_of(self._store)

    async def _is_running(self) -> bool:
        return await is_running(self._store, self._inbox)

    async def _read(self) -> Conversation:
        for record in map(innermost, await self._journal.read_on()):
            if isinstance(record, Answered):
                self._tokens.add(record.token)
        return self._journal.conversation

    async def _latest_id(self) -> str | None:
        return latest.id if (latest := (await self._read()).latest) else None

    async def _unended_id(self) -> str | None:
        """The id of the loop that the log shows as running."""
        latest = (await self._read()).latest
        return latest.id if latest and latest.reason is None else None

    async def _post(self, id: str, order: Order) -> int | None:
        number = await self._inbox.post(id, encode(order))
        if desk := self._desk:
            desk.ring()
        return number

    async def _holds(self, number: int) -> bool:
        return any(each.number == number for each in await self._inbox.read(number - 1))


def desk_of(store: Store) -> Desk | None:
    holder = holder_of(store.key)
    return holder.desk if holder and isinstance(holder.desk, Desk) else None


async def desk_once_open(store: Store) -> Desk | None:
    """The local loop's desk, if any. One that has just taken the conversation must read the log first."""
    while holder_of(store.key) and not desk_of(store):
        await asyncio.sleep(0.001)
    return desk_of(store)


async def is_running(store: Store, inbox: Mailbox) -> bool:
    if holder_of(store.key):
        return True
    is_claimed = await store.is_claimed()
    if is_claimed and isinstance(inbox, LocalMailbox) and not holder_of(store.key):
        raise SessionBusy("The loop runs in another process, and this store has no `mailbox` to reach it.")
    return is_claimed


async def released(store: Store) -> None:
    """Wait briefly for a loop that has ended to give up its claim. A claim that lasts is the next loop's."""
    for pause in _pauses(_MOMENT / 5):
        if not await store.is_claimed():
            return
        await asyncio.sleep(pause)


def _goes_on(loop: LoopState) -> bool:
    """Whether the loop runs, or was paused, cancelled or cut off."""
    return not loop.final and loop.reason in (None, "paused", "aborted")


def _problems_with_edit(call: OpenCall, answer: Answer) -> str:
    """Only the schema is known here. The loop applies the tool's own validators, and asks again if they refuse."""
    if not (isinstance(answer, ApprovalResponse) and answer.approved and answer.args is not None):
        return ""
    if not (schema := call.asked[0].parameters if 0 in call.asked else None):
        return ""
    from .._tools.schema_check import SchemaCheck  # jsonschema is slow to import

    check = SchemaCheck(schema, is_bounded=True)
    # The tool has taken the model's arguments. If its schema does not, the tool is more lenient than that.
    return "" if check.problems(call.call.args) else check.problems(answer.args)


def _pauses(seconds: float = float("inf")) -> Iterator[float]:
    pause, deadline = 0.004, time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.25, 0.1)
