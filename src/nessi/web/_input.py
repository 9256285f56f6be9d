"""What a user's message does, in any protocol: it begins a loop, waits as steering, or replaces an earlier one."""

from contextlib import suppress
from typing import NamedTuple

from starlette.exceptions import HTTPException

from nessi import File, Message, SessionBusy, Snapshot, StoredLoop, UserMessage
from nessi.records import LoopStarted, Steered

from . import _history
from ._conversation import Conversation, Refused
from ._history import loop_id_again, message_id
from ._live import Live, call_of

_GONE = "That message is no longer in this conversation."


class Steering(NamedTuple):
    """A message that was added to a loop, and did not begin one."""

    id: str
    loop_id: str | None
    text: str


async def say(
    conversation: Conversation, input: UserMessage, loop_id: str | None, *, interrupts: bool = False
) -> Live:
    """Begin a loop. While an approver is awaited, the text waits as steering, so that it cancels nothing.

    With `interrupts`, a running loop is aborted. Without, it raises `SessionBusy`.
    """

    def is_steering(stored: Snapshot) -> bool:
        return loop_id in stored.steering_ids or (awaits_approver(stored) and loop_id != stored.loop_id)

    async def check() -> None:
        if is_steering((await conversation.latest()).stored):
            raise SessionBusy

    try:
        if loop_id is None:  # the loop can tell that no call is open, which saves a read
            with suppress(Refused):
                return await conversation.start(input, None, if_pending="raise")
        return await conversation.start(input, loop_id, check)
    except SessionBusy:
        stored = (await conversation.latest()).stored
        is_new = loop_id != stored.loop_id
        if is_steering(stored) or (interrupts and is_new and _runs_for_approver(stored)):
            await _leave_as_steering(conversation, input, loop_id, stored)
        elif loop_id is None or is_new:  # else it was sent twice
            if not interrupts:
                raise
            await conversation.abort()
            return await conversation.start(input, loop_id, check)
        return await conversation.go_on(stored.loop_id)


async def _leave_as_steering(
    conversation: Conversation, input: UserMessage, id: str | None, stored: Snapshot
) -> None:
    if any(isinstance(part, File) for part in input.content):
        raise HTTPException(409, "Files cannot be sent while a request waits for approval.")
    if id in stored.steering_ids:
        return
    if stored.loops[-1].reason not in (
        None,
        "paused",
        "aborted",
    ):  # a failed loop takes none until it is resumed
        live = await conversation.go_on(stored.loop_id)
        await live.feed.until(lambda: live.has_calls)
        if live.end and live.end.error:
            raise HTTPException(503, f"The message was not taken. {live.end.error.message}")
    await conversation.steer(input.text, id, stored)


def awaits_approver(stored: Snapshot) -> bool:
    return any(request.approver is not None for request in stored.pending)


def _runs_for_approver(stored: Snapshot) -> bool:
    """Whether a call that an approver has answered has no result yet."""
    calls = {call.call_id for call in stored.calls}
    answered = (each.request.call_id for each in stored.approvals if each.request.approver is not None)
    return any(id in calls or call_of(id) in calls for id in answered)


async def redo(
    conversation: Conversation,
    replaces: str,
    input: UserMessage | None,
    loop_id: str | None,
    *,
    vets: bool = False,
) -> Live:
    """Rewind to before a loop, and begin another: with new input, or with that loop's.

    With `vets`, middleware gets to refuse the input before anything is lost.
    """
    store = conversation.store
    if loop_id not in (None, replaces) and loop_id == (await conversation.latest()).stored.loop_id:
        return await conversation.go_on(loop_id)  # it was sent twice
    history = await _history.read_until(store, lambda each: each.loop(replaces))
    if loop_id and any(type(x) is LoopStarted and x.loop_id == loop_id for x in await store.load(0)):
        raise HTTPException(409, "This loop's id has been used. Give the new loop another.")
    if not (loop := history.loop(replaces)):
        raise HTTPException(409, _GONE)
    first = input or next(iter(loop.messages), None)
    if not isinstance(first, UserMessage):
        raise HTTPException(409, "This loop has no message to send again.")
    await conversation.prepare()
    if vets:
        await is_edit(conversation, loop, first)
    try:
        await store.rewind(replaces)
    except ValueError:
        raise HTTPException(409, _GONE) from None
    return await conversation.start(first, loop_id)


async def is_edit(conversation: Conversation, loop: StoredLoop, input: UserMessage) -> bool:
    """Whether a client's copy of a loop's message differs from the stored one. 400 if middleware refuses it."""
    if _is_input_of(loop, input):
        return False
    if not await conversation.has_input_middleware():
        return True
    try:  # only a loop can tell what the middleware makes of it
        live = await conversation.run_without_model(input, loop.loop_id)
    except SessionBusy:
        return False
    except Refused as refusal:
        if "other input" not in refusal.detail:
            raise
        return True
    if (end := live.end) and end.error and end.error != loop.error and not live.first_turn:
        raise HTTPException(400, end.error.message)
    return False


async def has_begun(conversation: Conversation, loop: StoredLoop, input: UserMessage) -> bool:
    """Whether a running loop began with this message, which middleware may have changed."""
    return _is_input_of(loop, input) or _is_input_of(loop, await conversation.as_stored(input))


def _is_input_of(loop: StoredLoop, input: Message) -> bool:
    return _contents(input) == _contents(loop.messages[0])


def _contents(message: Message) -> object:
    if not isinstance(message, UserMessage):
        return None
    return message.text, [part.data for part in message.content if isinstance(part, File)]


async def find_steering(conversation: Conversation, id: str) -> Steering | None:
    """The latest wording of the client's message with this id, whether the model has it or it still waits."""
    stored = await conversation.store.snapshot()
    loop_ids, loop_id, sent = {loop.loop_id for loop in stored.loops}, None, []
    for record in await conversation.store.load(0):
        if type(record) is LoopStarted and record.loop_id in loop_ids:
            loop_id = record.loop_id
        elif type(record) is Steered and record.id and record.id in stored.steering_ids:
            sent.append(Steering(record.id, loop_id, record.text))
    sent += [Steering(each.id or "", stored.loop_id, each.text) for each in stored.steering]
    return next((each for each in reversed(sent) if message_id(each.id) == id), None)


async def edit_steering(
    conversation: Conversation,
    steering: Steering,
    input: UserMessage,
    *,
    interrupts: bool = False,
    regenerates: bool = False,
) -> Live:
    """Send the new wording as a further message, in place of any later loops.

    Only a whole loop can be rewound, and that would drop what came before the steering, such as an approval.
    With `regenerates`, the same wording is sent too, unless the model has yet to read it.
    """
    history = await _history.read_until(conversation.store, lambda each: each.loop(steering.loop_id))
    new_id = loop_id_again(message_id(steering.id), f"{steering.id} {input.text}")
    asks_again = regenerates and all(each.id != steering.id for each in history.stored.steering)
    if (_contents(input) == (steering.text, []) and not asks_again) or new_id == history.stored.loop_id:
        return await conversation.go_on(history.stored.loop_id)
    loop = history.loop(steering.loop_id)
    if not (later := history.loops[history.loops.index(loop) + 1 :] if loop else []):
        return await say(conversation, input, new_id, interrupts=interrupts)
    if interrupts and await conversation.store.is_claimed():
        await conversation.abort()
    return await redo(conversation, later[0].loop_id, input, new_id, vets=True)
