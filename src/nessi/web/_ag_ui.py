"""AG-UI requests. A client sends its whole history, of which only what is new to the store is taken:
the user's last words, results of pending front-end tools, and answers to open interrupts.
"""

from collections.abc import AsyncIterator, Iterable, Sequence

from ag_ui import core as ui
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from nessi import (
    Agent,
    Answer,
    ApprovalResponse,
    File,
    Retry,
    Snapshot,
    Store,
    Tool,
    ToolActionRequest,
    ToolResult,
    from_json,
)
from nessi.records import Answered

from ._ag_ui_events import Translator, messages_of
from ._guard import checked_answer, user_message
from ._history import unfinished_loop
from ._hub import Conversation
from ._live import Live
from ._sse import HEARTBEAT

_FRONT_END_TOOLS = 128
_ID_CHARS = 256  # a message's id becomes the loop's, which every event repeats


def read(body: bytes) -> ui.RunAgentInput:
    try:
        return ui.RunAgentInput.model_validate(from_json(body, object))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise HTTPException(400, f"This is no AG-UI run input. {where}: {first['msg']}") from None
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


async def serve(run: ui.RunAgentInput, conversation: Conversation) -> AsyncIterator[bytes]:
    conversation.agent = _with_tools(conversation.agent, run.tools or [])
    conversation.on_request = "pause"  # an AG-UI run ends where it needs an answer
    translator = Translator(run)
    async with conversation.lock:
        history = await conversation.history()
        live = await conversation.live()
        answers = [
            *_results(run, history.pending),
            *await _approvals(run, history.pending, conversation.store),
        ]
        if said := _new_user_messages(run, history, live):
            if not 0 < len(said[-1].id) <= _ID_CHARS:
                raise HTTPException(400, f"A message's id is 1 to {_ID_CHARS} characters.")
            input = user_message(part for message in said for part in _parts(message.content))
            has_run = bool(answers) and await _settle(conversation, answers)
            # Only a snapshot can bring the results of calls that ran before this loop.
            return _follow(translator, await conversation.start(input, said[-1].id), None if has_run else 0)
        if answers:
            live, position = await conversation.answer(answers)
            return _follow(translator, live, None if position else 0)
        # Nothing is new: the client has lost its line, or wants the history.
        if run.messages and not live and unfinished_loop(history) and not history.pending:
            live = await conversation.start()
        return _follow(translator, live, None) if live else _once(translator.idle(history))


async def _follow(translator: Translator, live: Live, position: int | None) -> AsyncIterator[bytes]:
    feed = live.feed
    yield translator.start(live)
    while True:
        events = feed.events_after(position) if position is not None and feed.holds(position) else None
        position = feed.length
        # AG-UI can take back a failed attempt's text only with a snapshot.
        if events is None or any(type(event) is Retry for event in events):
            yield translator.start_over(live)
        elif events:
            yield translator.translate(events)
        elif feed.closed:
            yield translator.cut_off()
            return
        else:
            await feed.news()
            if position == feed.length and not feed.closed:
                yield HEARTBEAT


async def _once(chunk: bytes) -> AsyncIterator[bytes]:
    yield chunk


async def _settle(conversation: Conversation, answers: list[Answer]) -> bool:
    """Store the answers without asking the model. True if one approved a call, which has then been run."""
    approves = any(isinstance(answer, ApprovalResponse) and answer.approved for answer in answers)

    def prepare(live: Live) -> None:
        live.answer(answers)
        if not approves:
            live.pause()

    def before_next_request(context: object) -> None:
        conversation.hub.running[conversation.key].pause()

    await (await conversation.start(prepare=prepare, steering=before_next_request)).ended()
    return approves


def _new_user_messages(run: ui.RunAgentInput, history: Snapshot, live: Live | None) -> list[ui.UserMessage]:
    """The last one's id becomes the loop's, so a request that is sent twice runs once."""
    known = {message.id for message in messages_of(history)} | {live and live.loop.loop_id}
    new: list[ui.UserMessage] = []
    for message in reversed(run.messages):
        if message.id in known or isinstance(message, ui.AssistantMessage | ui.ToolMessage):
            break
        if isinstance(message, ui.UserMessage):
            new.append(message)
    return new[::-1]


def _results(run: ui.RunAgentInput, pending: Sequence[ToolActionRequest]) -> list[Answer]:
    results = {each.tool_call_id: each for each in run.messages if isinstance(each, ui.ToolMessage)}
    return [
        checked_answer(_result(results[request.call_id]))
        for request in pending
        if request.kind == "client_tool" and request.call_id in results
    ]


async def _approvals(
    run: ui.RunAgentInput, pending: Sequence[ToolActionRequest], store: Store
) -> list[Answer]:
    """An entry for no open interrupt is refused, unless it only gives that up or repeats the stored answer."""
    interrupts = {request.call_id for request in pending if request.kind != "client_tool"}
    answers: list[Answer] = []
    late: list[Answer] = []
    for entry in run.resume or ():
        answer = _approval(entry)
        if entry.interrupt_id in interrupts:
            answers.append(answer)
        elif entry.status != "cancelled":
            late.append(answer)
    if late:
        stored = [record.answer for record in await store.load(0) if isinstance(record, Answered)]
        if any(answer not in stored for answer in late):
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
    """All of the entry is used, or none: a part such as `editedArgs` is a condition of the approval."""
    payload = {} if entry.payload is None else entry.payload
    if isinstance(payload, dict):
        if unknown := sorted({*(entry.model_extra or ()), *payload.keys() - {"approved", "reason"}}):
            raise HTTPException(
                400,
                f"An approval cannot have {unknown[0]!r}. Approve the call as it is, or deny it with a reason.",
            )
        is_cancelled = entry.status == "cancelled"
        approved, reason = payload.get("approved", False if is_cancelled else None), payload.get("reason")
        if isinstance(approved, bool) and isinstance(reason, str | None) and not (approved and is_cancelled):
            return ApprovalResponse(entry.interrupt_id, approved, reason)
    raise HTTPException(
        400,
        'The payload of an approval is {"approved": true or false}, with any "reason" as text. '
        "A cancelled one cannot approve.",
    )


def _parts(content: str | Sequence[ui.ContentPart]) -> Iterable[str | File]:
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str | ui.TextPart):
            yield part if isinstance(part, str) else part.text
        elif isinstance(part, ui.ImagePart | ui.DocumentPart) and isinstance(part.source, ui.DataSource):
            yield File(part.source.value, part.source.mime_type)
        else:
            raise HTTPException(400, "Content is text, or images and documents as data. No URL is fetched.")


def _with_tools(agent: Agent, declared: Sequence[ui.Tool]) -> Agent:
    if not declared:
        return agent
    if len(declared) > _FRONT_END_TOOLS:
        raise HTTPException(400, f"A run can have at most {_FRONT_END_TOOLS} front-end tools.")
    try:
        added = [
            Tool.from_schema(
                tool.parameters or {}, name=tool.name, description=tool.description, parallel=True
            )
            for tool in declared
        ]
        return agent.with_tools(added)
    except (TypeError, ValueError, RecursionError) as error:
        raise HTTPException(400, f"The front-end tools cannot be used. {error}") from None
