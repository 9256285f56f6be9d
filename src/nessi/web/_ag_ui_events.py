"""nessi's events and messages as AG-UI's. A message has the same id when streamed as in a snapshot."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

import nessi
from nessi import Snapshot, from_json, to_json
from nessi.ai import result_text

from ._live import Live

_encode = EventEncoder().encode
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


class Translator:
    def __init__(self, run: ui.RunAgentInput) -> None:
        self._run = run
        self._result_ids = {m.tool_call_id: m.id for m in run.messages if isinstance(m, ui.ToolMessage)}
        self._loop_id = self._message_id = ""
        self._counts = Counter[str]()
        self._open: set[str] = set()
        self._started_calls: set[str] = set()
        self._finished = False
        self._know(run.messages)

    def start(self, live: Live) -> bytes:
        self._count(live)
        return _frames([self._started()])

    def translate(self, events: Iterable[nessi.Event]) -> bytes:
        return _frames(each for event in events for each in self._events(event))

    def start_over(self, live: Live) -> bytes:
        messages = list(messages_of(live.before, self._result_ids))
        if live.input:
            messages.append(_user_message(live.loop.loop_id, live.input))
        head = _frames([*self._close(), ui.MessagesSnapshotEvent(messages=messages)])
        self._know(messages)
        self._count(live)
        return head + self.translate(live.feed.digest())

    def idle(self, history: Snapshot) -> bytes:
        messages = list(messages_of(history, self._result_ids))
        self._know(messages)
        asked = [event for request in history.pending for event in self._events(request)]
        snapshot = ui.MessagesSnapshotEvent(messages=messages)
        return _frames([self._started(), snapshot, *asked, self._finish(self._outcome(history.pending))])

    def cut_off(self) -> bytes:
        return b"" if self._finished else _frames([_SHUT_DOWN])

    def _know(self, messages: Sequence[ui.Message]) -> None:
        """What the client holds already, and is not to be sent again."""
        assistant = [message for message in messages if isinstance(message, ui.AssistantMessage)]
        self._calls = {call.id for message in assistant for call in message.tool_calls or ()}
        self._results = {message.tool_call_id for message in messages if isinstance(message, ui.ToolMessage)}

    def _count(self, live: Live) -> None:
        self._loop_id = live.loop.loop_id
        stored = next((loop.messages for loop in live.before.loops if loop.loop_id == self._loop_id), ())
        self._counts = Counter(message.role for message in stored)
        self._counts["user"] += bool(live.input)

    def _events(self, event: nessi.Event) -> Iterator[ui.BaseEvent]:
        id = self._message_id
        match event:
            case nessi.BlockDelta(kind="text") if event.delta:
                if "text" not in self._open:
                    yield from self._close()
                    self._open.add("text")
                    yield ui.TextMessageStartEvent(message_id=id, role="assistant")
                yield ui.TextMessageContentEvent(message_id=id, delta=_encodable(event.delta))
            case nessi.BlockDelta(kind="thinking") if event.delta:
                if "thinking" not in self._open:
                    yield from self._close()
                    self._open.add("thinking")
                    yield ui.ReasoningStartEvent(message_id=f"{id}/thinking")
                    yield ui.ReasoningMessageStartEvent(message_id=f"{id}/thinking")
                yield ui.ReasoningMessageContentEvent(
                    message_id=f"{id}/thinking", delta=_encodable(event.delta)
                )
            case nessi.TurnStart():
                self._counts["assistant"] -= event.resumed
                self._message_id = _id(self._loop_id, "assistant", self._counts["assistant"])
            case nessi.TurnEnd():
                yield from self._close()
                self._counts["assistant"] += event.message is not None
            case nessi.ToolExecutionStart() | nessi.ToolActionRequest(kind="client_tool"):
                yield from self._call(event)
            case nessi.ToolExecutionEnd(paused=False) if event.call_id not in self._results:
                yield ui.ToolCallResultEvent(
                    message_id=f"{event.call_id}/result",
                    tool_call_id=event.call_id,
                    content=result_text(event.result),
                )
            case nessi.ToolProgress():
                yield ui.CustomEvent(name=event.type, value={"toolCallId": event.call_id, "data": event.data})
            case nessi.SteerApplied():
                id = _id(self._loop_id, "user", self._counts["user"])
                self._counts["user"] += 1
                yield ui.TextMessageStartEvent(message_id=id, role="user")
                yield ui.TextMessageContentEvent(message_id=id, delta=event.message)
                yield ui.TextMessageEndEvent(message_id=id)
            case nessi.LoopEnd():
                self._finished = True
                yield self._end(event)

    def _call(self, event: nessi.ToolExecutionStart | nessi.ToolActionRequest) -> Iterator[ui.BaseEvent]:
        """A front end runs the calls that it is shown, so it is shown only whole and stored ones."""
        if (id := event.call_id) not in self._calls:
            self._calls.add(id)
            self._started_calls.add(id)
            yield from self._close()
            parent = self._message_id or None
            yield ui.ToolCallStartEvent(tool_call_id=id, tool_call_name=event.name, parent_message_id=parent)
            yield ui.ToolCallArgsEvent(tool_call_id=id, delta=to_json(event.args))
            yield ui.ToolCallEndEvent(tool_call_id=id)

    def _close(self) -> Iterator[ui.BaseEvent]:
        if "text" in self._open:
            yield ui.TextMessageEndEvent(message_id=self._message_id)
        if "thinking" in self._open:
            yield ui.ReasoningMessageEndEvent(message_id=f"{self._message_id}/thinking")
            yield ui.ReasoningEndEvent(message_id=f"{self._message_id}/thinking")
        self._open.clear()

    def _end(self, end: nessi.LoopEnd) -> ui.BaseEvent:
        if end.reason == "aborted":
            return self._finish(ui.RunFinishedCancelledOutcome())
        if end.reason == "stop" or (end.reason == "paused" and end.pending):
            return self._finish(self._outcome(end.pending))
        if end.reason == "paused":
            return _SHUT_DOWN
        message = end.error.message if end.error else f"The loop ended with {end.reason}."
        return ui.RunErrorEvent(message=message, code=end.reason)

    def _outcome(self, pending: Sequence[nessi.ToolActionRequest]) -> ui.RunFinishedOutcome:
        if interrupts := [_interrupt(request) for request in pending if request.kind != "client_tool"]:
            return ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        calls = [request.call_id for request in pending if request.call_id in self._started_calls]
        return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=calls or None)

    def _started(self) -> ui.BaseEvent:
        run = self._run
        return ui.RunStartedEvent(
            thread_id=run.thread_id, run_id=run.run_id, protocol_version=ui.PROTOCOL_VERSION
        )

    def _finish(self, outcome: ui.RunFinishedOutcome) -> ui.BaseEvent:
        return ui.RunFinishedEvent(thread_id=self._run.thread_id, run_id=self._run.run_id, outcome=outcome)


_SHUT_DOWN = ui.RunErrorEvent(message="The server is shutting down. Run again to go on.", code="shutdown")


def messages_of(history: Snapshot, result_ids: Mapping[str, str] = {}) -> Iterator[ui.Message]:
    """`result_ids` are the ids that the client has given to its own tools' results."""
    for loop_id, messages in [
        ("imported", history.imported),
        *((x.loop_id, x.messages) for x in history.loops),
    ]:
        counts = Counter[str]()
        for message in messages:
            id = _id(loop_id, message.role, counts[message.role])
            counts[message.role] += 1
            match message:
                case nessi.UserMessage():
                    yield _user_message(id, message)
                case nessi.AssistantMessage():
                    yield from _assistant_messages(id, message)
                case nessi.ToolResultMessage(call_id=call_id):
                    yield _tool_message(result_ids.get(call_id, f"{call_id}/result"), message)


def _id(loop_id: str, role: str, number: int) -> str:
    return loop_id if (role, number) == ("user", 0) else f"{loop_id}/{role}/{number}"


def _user_message(id: str, message: nessi.UserMessage) -> ui.UserMessage:
    files: list[ui.ContentPart] = [
        (ui.ImagePart if part.media_type.startswith("image/") else ui.DocumentPart)(
            source=ui.DataSource(value=part.data, mime_type=part.media_type)
        )
        for part in message.content
        if isinstance(part, nessi.File)
    ]
    return ui.UserMessage(id=id, content=[ui.TextPart(text=message.text), *files] if files else message.text)


def _tool_message(id: str, message: nessi.ToolResultMessage) -> ui.ToolMessage:
    result, error = message.result, None
    if message.is_error:
        cause = result.get("error", result) if isinstance(result, dict) else result
        error = result_text(cause) if cause else "The tool failed."
    return ui.ToolMessage(id=id, tool_call_id=message.call_id, content=result_text(result), error=error)


def _assistant_messages(id: str, message: nessi.AssistantMessage) -> Iterator[ui.Message]:
    if thinking := "".join(block.thinking for block in message.content if isinstance(block, nessi.Thinking)):
        yield ui.ReasoningMessage(id=f"{id}/thinking", content=thinking)
    calls = [
        ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.name, arguments=to_json(call.args)))
        for call in message.tool_calls
    ]
    if message.text or calls:
        yield ui.AssistantMessage(id=id, content=message.text or None, tool_calls=calls or None)


def _interrupt(request: nessi.ToolActionRequest) -> ui.Interrupt:
    is_call = request.kind == "approval"
    return ui.Interrupt(
        id=request.call_id,
        reason="tool_call" if is_call else "confirmation",
        message=request.message or f"Allow {request.name}?",
        tool_call_id=request.call_id if is_call else None,
        response_schema=_APPROVAL,
    )


def _encodable(delta: str) -> str:
    """pydantic refuses half a surrogate pair, which nessi's own JSON writes as U+FFFD."""
    return delta if delta.isascii() else from_json(to_json(delta), str)


def _frames(events: Iterable[ui.BaseEvent]) -> bytes:
    return "".join(map(_encode, events)).encode()
