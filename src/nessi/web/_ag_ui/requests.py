"""AG-UI requests. A client sends its whole history, of which only what is new to the store is taken:
the user's last words, results of pending front-end tools, and answers to open interrupts.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ag_ui import core as ui
from msgspec.structs import replace
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from nessi import (
    Answer,
    ApprovalResponse,
    File,
    Snapshot,
    StoredLoop,
    Tool,
    ToolActionRequest,
    ToolResult,
    UserMessage,
)

from .. import _answers, _history, _input
from .._caller import Caller
from .._conversation import Conversation
from .._guard import bad_request, checked_message_id, read_body, user_message
from .._history import History, loop_id_again, message_id
from .._live import Live, Running
from .._sse import relay, stream
from .events import Translator
from .messages import messages_of

_FRONT_END_TOOLS = 128


class _Found(NamedTuple):
    """The loop that a run is to follow, from a position in its feed or else from a snapshot."""

    live: Live
    position: int | None = None
    is_new: bool = False


async def serve(caller: Caller) -> Response:
    try:
        run = ui.RunAgentInput.model_validate(await read_body(caller.request, object))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise HTTPException(400, f"This is no AG-UI run input. {where}: {first['msg']}") from None
    conversation = Conversation(caller, run.thread_id)
    conversation.front_end_tools = _front_end_tools(run.tools or [])
    translator = Translator(run, conversation, is_team=bool((await conversation.agent()).members))
    async with conversation.lock:
        if not (found := await _carry_out(run, conversation)):
            return stream(await translator.idle())
        head = await translator.start(found.live, None if found.position is None else found.is_new)
        return stream(relay(translator, conversation, found.live, found.position, head))


async def _carry_out(run: ui.RunAgentInput, conversation: Conversation) -> _Found | None:
    history = await _enough_history(run, conversation)
    said, stored = _last_user_messages(run, history), history.stored
    id = checked_message_id(said[-1].id) if said else ""
    loop = history.begun_by(id)
    said, steered = ([], said) if not loop and id in history.steering_ids else (said, [])
    if said and _asks_to_rewind(run):
        input = _message(said)
        new_id = loop_id_again(id, f"{run.run_id} {input.text}")
        if replaced := loop or _loop_after(run, history):
            if replaced.loop_id == new_id:  # it was sent twice
                return _Found(await conversation.go_on(new_id))
            live = await _input.redo(conversation, replaced.loop_id, input, new_id, vets=True)
            return _Found(live, 0, True)
        if not _input.awaits_approver(stored):  # steering keeps the client's id
            id = new_id  # or this run, sent again, would look like a regenerate
    if loop and await _input.is_edit(conversation, loop, input := _message(said)):
        return _Found(await _input.redo(conversation, loop.loop_id, input, loop_id_again(id)), 0, True)
    answers = [*_results(run, stored.pending), *_approvals(run, stored)]
    if said and not loop:
        input = _message(said)
        await _answers.settle(conversation, answers, stored)
        live = await _input.say(conversation, input, id)
        # Only a snapshot can bring the results of calls that ran before this loop.
        has_run = any(isinstance(answer, ApprovalResponse) and answer.approved for answer in answers)
        return _Found(live, 0 if isinstance(live, Running) and not has_run else None, live.loop_id == id)
    if answers:
        live, position = await _answers.answer(conversation, answers, stored)
        return _Found(live, 0 if position == 0 else None)
    if not said and (edit := await _edited_steering(run, conversation, history, steered)):
        return _Found(await _input.edit_steering(conversation, *edit))
    # Nothing is new: the client has lost its connection, or wants the history.
    running = await conversation.live()
    if run.messages and not running and history.unfinished and not stored.pending:
        running = await conversation.go_on(stored.loop_id)
    return _Found(running) if running else None


async def _edited_steering(
    run: ui.RunAgentInput, conversation: Conversation, history: History, steered: Sequence[ui.UserMessage]
) -> tuple[_input.Steering, UserMessage] | None:
    """The client's last message, if it is steering with other words than the stored ones."""
    if not (run.messages and isinstance(last := run.messages[-1], ui.UserMessage)):
        return None
    if last.id in history.steering_ids:
        if await conversation.has_input_middleware() and not _asks_to_rewind(run):
            return None  # the difference may be the middleware's
        steering = await _input.find_steering(conversation, last.id)
    else:  # a snapshot has given it its id. The new wording needs another, as both will be shown.
        shown = next((x.content for x in messages_of(history) if x.id == last.id), None)
        loop = history.loop(last.id.rpartition("/user/")[0])
        if not (loop and isinstance(shown, str)):
            return None
        steering = _input.Steering(f"{last.id}/edited", loop.loop_id, shown)
    return (steering, _message(steered or [last])) if steering and last.content != steering.text else None


async def _enough_history(run: ui.RunAgentInput, conversation: Conversation) -> History:
    """Back to the client's last reply, which for one that is up to date is in the latest loop."""
    reply = next((each.id for each in reversed(run.messages) if isinstance(each, ui.AssistantMessage)), "")
    return await _history.read_until(
        conversation.store, lambda each: each.loop(reply.rpartition("/assistant/")[0])
    )


def _last_user_messages(run: ui.RunAgentInput, history: History) -> list[ui.UserMessage]:
    """Those that make one input or steering message. The last one's id names it, so a repeat runs once."""
    steering_ids = history.steering_ids
    known = {message.id for message in messages_of(history)} | steering_ids
    found: list[ui.UserMessage] = []
    for message in reversed(run.messages):
        if isinstance(message, ui.AssistantMessage | ui.ToolMessage):
            break
        if message.id in known and (
            found or not (history.begun_by(message.id) or message.id in steering_ids)
        ):
            break
        if isinstance(message, ui.UserMessage):
            found.append(message)
    return found[::-1]


def _message(said: Sequence[ui.UserMessage]) -> UserMessage:
    return user_message(part for message in said for part in _parts(message.content))


def _asks_to_rewind(run: ui.RunAgentInput) -> bool:
    """A client must ask for it, since a history that was cut looks like that of a tab which is behind."""
    return isinstance(run.forwarded_props, dict) and run.forwarded_props.get("rewind") is True


def _loop_after(run: ui.RunAgentInput, history: History) -> StoredLoop | None:
    """The first loop after the last one whose message the client holds."""
    held, first = {message.id for message in run.messages}, None
    for loop in reversed(history.loops):
        if message_id(loop.loop_id) in held:
            break
        first = loop
    return first


def _results(run: ui.RunAgentInput, pending: Sequence[ToolActionRequest]) -> list[Answer]:
    results = {each.tool_call_id: each for each in run.messages if isinstance(each, ui.ToolMessage)}
    return [
        _result(results[request.call_id])
        for request in pending
        if request.kind == "client_tool" and request.call_id in results
    ]


def _approvals(run: ui.RunAgentInput, stored: Snapshot) -> list[Answer]:
    """An entry for no open interrupt is refused, unless it only gives that up or repeats the stored answer."""
    interrupts = {request.call_id for request in stored.pending if request.kind != "client_tool"}
    answers: list[Answer] = []
    late: list[Answer] = []
    for entry in run.resume or ():
        answer = _approval(entry)
        if entry.interrupt_id in interrupts:
            answers.append(answer)
        elif entry.status != "cancelled":
            late.append(answer)
    if late:
        given = [*(each.answer for each in stored.approvals), *stored.answers]
        unsigned = [replace(each, by=None) for each in given if isinstance(each, ApprovalResponse)]
        if any(answer not in unsigned for answer in late):
            raise HTTPException(
                409, 'An interrupt in `resume` is not open. Leave it out, or make it "cancelled".'
            )
    return answers


def _result(message: ui.ToolMessage) -> ToolResult:
    parts = [message.error, *_parts(message.content)]
    files = [part for part in parts if isinstance(part, File)]
    text = "\n\n".join(part for part in parts if part and isinstance(part, str))
    return ToolResult(message.tool_call_id, text, bool(message.error), files)


def _approval(entry: ui.ResumeEntry) -> ApprovalResponse:
    """All of the entry is used, or none: an unknown part may be a condition of the approval."""
    payload = {} if entry.payload is None else entry.payload
    if isinstance(payload, dict):
        if unknown := sorted(
            {*(entry.model_extra or ()), *payload.keys() - {"approved", "reason", "editedArgs"}}
        ):
            raise HTTPException(
                400,
                f"An approval cannot have {unknown[0]!r} there. Its payload has approved, reason and editedArgs.",
            )
        is_cancelled = entry.status == "cancelled"
        approved, reason = payload.get("approved", False if is_cancelled else None), payload.get("reason")
        args = payload.get("editedArgs")
        fits = isinstance(reason, str | None) and isinstance(args, dict | None)
        if fits and isinstance(approved, bool) and not (approved and is_cancelled):
            return ApprovalResponse(entry.interrupt_id, approved, reason, args)
    raise HTTPException(
        400,
        'The payload of an approval is {"approved": true or false}, with any "reason" as text and any '
        '"editedArgs" as an object. A cancelled one cannot approve.',
    )


def _parts(content: str | Sequence[ui.ContentPart]) -> Iterable[str | File]:
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str | ui.TextPart):
            yield part if isinstance(part, str) else part.text
        elif isinstance(part, ui.ImagePart | ui.DocumentPart) and isinstance(part.source, ui.DataSource):
            yield File(part.source.value, part.source.mime_type)
        else:
            raise HTTPException(400, "Content is text, or images and documents as data. No URL is fetched.")


def _front_end_tools(declared: Sequence[ui.Tool]) -> list[Tool[..., object]]:
    if len(declared) > _FRONT_END_TOOLS:
        raise HTTPException(400, f"A run can have at most {_FRONT_END_TOOLS} front-end tools.")
    with bad_request("The front-end tools cannot be used. ", TypeError, RecursionError):
        return [
            Tool.from_schema(
                tool.parameters or {}, name=tool.name, description=tool.description, parallel=True
            )
            for tool in declared
        ]
