"""AG-UI requests. A client sends its whole history, of which only what is new to the store is taken:
the user's last words, results of pending front-end tools, and answers to open interrupts.
"""

from collections.abc import AsyncIterator, Iterable, Sequence

from ag_ui import core as ui
from msgspec.structs import replace
from pydantic import ValidationError
from starlette.exceptions import HTTPException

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
    from_json,
)

from . import _history
from ._ag_ui_events import Translator, messages_of
from ._conversation import Conversation
from ._guard import checked_message_id, user_message
from ._history import History, loop_id_again, message_id
from ._live import Live, Running
from ._sse import relay

_FRONT_END_TOOLS = 128


def read(body: bytes) -> ui.RunAgentInput:
    try:
        return ui.RunAgentInput.model_validate(from_json(body, object))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise HTTPException(400, f"This is no AG-UI run input. {where}: {first['msg']}") from None
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


async def serve(run: ui.RunAgentInput, conversation: Conversation) -> AsyncIterator[bytes] | bytes:
    conversation.more_tools = _front_end_tools(run.tools or [])
    translator = Translator(run, conversation, is_team=bool((await conversation.agent()).members))

    async def follow(live: Live, position: int | None, *, is_new: bool = False) -> AsyncIterator[bytes]:
        head = await translator.start(live, None if position is None else is_new)
        return relay(translator, conversation, live, position, head)

    async with conversation.lock:
        history = await _enough_history(run, conversation)
        said, stored = _last_user_messages(run, history), history.stored
        id = checked_message_id(said[-1].id) if said else ""
        loop = history.begun_by(id)
        if said and _asks_to_rewind(run) and (replaced := loop or _loop_after(run, history)):
            input = _input(said)
            new_id = loop_id_again(id, f"{run.run_id} {input.text}")
            if replaced.loop_id == new_id:  # it was sent twice
                return await follow(await conversation.go_on(new_id), None)
            live = await conversation.redo(replaced.loop_id, input, new_id, vets=True)
            return await follow(live, 0, is_new=True)
        if loop and await conversation.is_edit(loop, input := _input(said)):
            return await follow(
                await conversation.redo(loop.loop_id, input, loop_id_again(id)), 0, is_new=True
            )
        answers = [*_results(run, stored.pending), *_approvals(run, stored)]
        if said and not loop:
            input = _input(said)
            if answers:
                await conversation.settle(answers, stored)
            live = await conversation.say(input, id)
            # Only a snapshot can bring the results of calls that ran before this loop.
            has_run = any(isinstance(answer, ApprovalResponse) and answer.approved for answer in answers)
            position = 0 if isinstance(live, Running) and not has_run else None
            return await follow(live, position, is_new=live.loop_id == id)
        if answers:
            live, position = await conversation.answer(answers, stored)
            return await follow(live, 0 if position == 0 else None)
        # Nothing is new: the client has lost its line, or wants the history.
        running = await conversation.live()
        if run.messages and not running and history.unfinished and not stored.pending:
            running = await conversation.go_on(stored.loop_id)
        return await follow(running, None) if running else await translator.idle()


async def _enough_history(run: ui.RunAgentInput, conversation: Conversation) -> History:
    """Back to the client's last reply, which for one that is up to date is in the latest loop."""
    reply = next((each.id for each in reversed(run.messages) if isinstance(each, ui.AssistantMessage)), "")
    return await _history.read_until(
        conversation.store, lambda each: each.loop(reply.rpartition("/assistant/")[0])
    )


def _last_user_messages(run: ui.RunAgentInput, history: History) -> list[ui.UserMessage]:
    """Those that make one loop's input. The last one's id names that loop, so a request sent twice runs once."""
    known = {message.id for message in messages_of(history)} | history.steering_ids
    found: list[ui.UserMessage] = []
    for message in reversed(run.messages):
        if isinstance(message, ui.AssistantMessage | ui.ToolMessage):
            break
        if message.id in known and (found or not history.begun_by(message.id)):
            break
        if isinstance(message, ui.UserMessage):
            found.append(message)
    return found[::-1]


def _input(said: Sequence[ui.UserMessage]) -> UserMessage:
    return user_message(part for message in said for part in _parts(message.content))


def _asks_to_rewind(run: ui.RunAgentInput) -> bool:
    """It must ask, since a history that was cut looks like that of a tab which is behind."""
    return isinstance(run.forwarded_props, dict) and run.forwarded_props.get("rewind") is True


def _loop_after(run: ui.RunAgentInput, history: History) -> StoredLoop | None:
    """The first of those at the end that the client does not hold."""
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
        given = [*(each.answer for each in stored.approvals), *(each.answer for each in stored.calls)]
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
    try:
        return [
            Tool.from_schema(
                tool.parameters or {}, name=tool.name, description=tool.description, parallel=True
            )
            for tool in declared
        ]
    except (TypeError, ValueError, RecursionError) as error:
        raise HTTPException(400, f"The front-end tools cannot be used. {error}") from None
