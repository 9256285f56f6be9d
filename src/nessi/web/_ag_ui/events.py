"""nessi's events as AG-UI's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

import nessi
from nessi import from_json, to_json
from nessi.ai import result_text

from .._conversation import Conversation
from .._digest import innermost
from .._history import History, read, read_live, spoken
from .._hub import SHUTTING_DOWN
from .._live import Live
from .messages import as_data, extras_of, id_of, messages_of

_encode = EventEncoder().encode
_ANSWER = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
_APPROVAL = {
    "type": "object",
    "properties": _ANSWER,
    "required": ["approved"],
    "additionalProperties": False,
}
_EDITABLE = _APPROVAL | {"properties": {**_ANSWER, "editedArgs": {"type": "object"}}}


class Translator:
    def __init__(self, run: ui.RunAgentInput, conversation: Conversation, *, is_team: bool) -> None:
        self._run, self._conversation, self._is_team = run, conversation, is_team
        self._result_ids = {m.tool_call_id: m.id for m in run.messages if isinstance(m, ui.ToolMessage)}
        self._loop_id = self._message_id = ""
        self._is_resumed = False
        self._counts = Counter[str]()
        self._open: set[str] = set()
        self._started_calls: set[str] = set()
        self._know(run.messages)

    async def start(self, live: Live, is_new: bool | None) -> bytes:
        """`is_new` says whether this run began the loop. It is None if a snapshot follows."""
        self._loop_id, self._counts = live.loop_id, Counter(user=1)
        if is_new is False:
            self._count(await read_live(live, 1))
        return _frames([self._started()])

    def can_translate(self, events: Sequence[nessi.Event]) -> bool:
        """Only a snapshot can take back a failed attempt's text, or a message that middleware has refused."""
        return not any(
            type(x) is nessi.Retry or (type(x) is nessi.LoopEnd and x.error and x.error.reason == "blocked")
            for x in events
        )

    async def translate(self, events: Sequence[nessi.Event]) -> bytes:
        frames = _frames(each for event in events for each in self._events(event))
        return (
            frames + await self._end(events[-1]) if events and type(events[-1]) is nessi.LoopEnd else frames
        )

    async def catch_up(self, live: Live, position: int | None) -> bytes:
        history = await read_live(live, None)
        self._count(history)
        return self._snapshot(history) + await self.translate(history.events)

    async def idle(self) -> bytes:
        history = await read(self._conversation.store, None)
        pending = history.stored.pending
        head = _frames([self._started()]) + self._snapshot(history)
        return head + await self.translate(pending) + await self._finish(pending)

    async def stop(self, pending: Sequence[nessi.ToolActionRequest]) -> bytes:
        return await self._finish(pending) if pending else _frames([_SHUT_DOWN])

    def _snapshot(self, history: History) -> bytes:
        messages = list(messages_of(history, self._result_ids))
        self._know(messages)
        return _frames([*self._close(), ui.MessagesSnapshotEvent(messages=messages)])

    def _know(self, messages: Sequence[ui.Message]) -> None:
        """What the client holds already, and is not to be sent again."""
        assistant = [message for message in messages if isinstance(message, ui.AssistantMessage)]
        self._held = {message.id for message in messages}
        self._calls = {call.id for message in assistant for call in message.tool_calls or ()}
        self._results = {message.tool_call_id for message in messages if isinstance(message, ui.ToolMessage)}

    def _count(self, history: History) -> None:
        loop = history.loop(self._loop_id)
        self._counts = Counter(message.role for message in spoken(loop.messages if loop else ()))
        self._counts["user"] += bool(history.input)

    def _events(self, event: nessi.Event) -> Iterator[ui.BaseEvent]:
        id = self._message_id
        match event:
            case nessi.BlockDelta(kind="text") if event.delta:
                if "text" not in self._open:
                    yield from self._close()
                    self._open.add("text")
                    name = event.agent_id if self._is_team else None
                    yield ui.TextMessageStartEvent(message_id=id, role="assistant", name=name)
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
                self._is_resumed = event.resumed
                self._message_id = id_of(self._loop_id, "assistant", self._counts["assistant"])
            case nessi.TurnEnd():
                yield from self._close()
                self._counts["assistant"] += event.message is not None
                if not self._is_resumed and event.message and (extras := extras_of(event.message)):
                    yield ui.CustomEvent(name="message_metadata", value={"messageId": id, **extras})
            case nessi.ToolExecutionStart() | nessi.ToolActionRequest(kind="client_tool" | "approval"):
                yield from self._call(event)  # a sub-agent's call is first shown by its request
            case nessi.SubAgentEvent():
                yield ui.CustomEvent(name=event.type, value=as_data(event))
                if type(inner := innermost(event)) is nessi.ToolExecutionEnd and inner.call_id in self._calls:
                    yield from self._events(inner)
            case (
                nessi.OutputDelta()
                | nessi.HandedOver()
                | nessi.IssueEvent(issue=nessi.Issue(reason="invalid_edit"))
            ):
                yield ui.CustomEvent(name=event.type, value=as_data(event))
            case nessi.ToolExecutionEnd(paused=False) if event.call_id not in self._results:
                yield ui.ToolCallResultEvent(
                    message_id=f"{event.call_id}/result",
                    tool_call_id=event.call_id,
                    content=result_text(event.result),
                )
            case nessi.ToolProgress():
                yield ui.CustomEvent(name=event.type, value={"toolCallId": event.call_id, "data": event.data})
            case nessi.SteerApplied():
                id = id_of(self._loop_id, "user", self._counts["user"])
                self._counts["user"] += 1
                if event.id not in self._held:
                    yield ui.TextMessageStartEvent(message_id=id, role="user")
                    yield ui.TextMessageContentEvent(message_id=id, delta=event.message)
                    yield ui.TextMessageEndEvent(message_id=id)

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

    async def _end(self, end: nessi.LoopEnd) -> bytes:
        if end.reason == "aborted":
            return _frames([self._finished(ui.RunFinishedCancelledOutcome())])
        if end.reason == "stop":
            return _frames([self._finished(ui.RunFinishedSuccessOutcome(), as_data(end.output))])
        if end.reason == "paused":
            return await self.stop(end.pending)
        message = end.error.message if end.error else f"The loop ended with {end.reason}."
        return _frames([ui.RunErrorEvent(message=_encodable(message), code=end.reason)])

    async def _finish(self, pending: Sequence[nessi.ToolActionRequest]) -> bytes:
        """A client must address every interrupt, so a request that only an approver can answer is not one."""
        own = [request for request in pending if await self._conversation.may_answer(request)]
        waiting = [
            ui.CustomEvent(name="waiting_for_approver", value=as_data(x)) for x in pending if x not in own
        ]
        calls = [x.call_id for x in own if x.kind == "client_tool" and x.call_id in self._started_calls]
        outcome: ui.RunFinishedOutcome = ui.RunFinishedSuccessOutcome(pending_tool_call_ids=calls or None)
        if interrupts := [_interrupt(request) for request in own if request.kind != "client_tool"]:
            outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        return _frames([*self._close(), *waiting, self._finished(outcome)])

    def _started(self) -> ui.BaseEvent:
        run = self._run
        return ui.RunStartedEvent(
            thread_id=run.thread_id, run_id=run.run_id, protocol_version=ui.PROTOCOL_VERSION
        )

    def _finished(self, outcome: ui.RunFinishedOutcome, result: object = None) -> ui.BaseEvent:
        run = self._run
        return ui.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id, outcome=outcome, result=result)


_SHUT_DOWN = ui.RunErrorEvent(message=f"{SHUTTING_DOWN} Run again to go on.", code="shutdown")


def _interrupt(request: nessi.ToolActionRequest) -> ui.Interrupt:
    is_call = request.kind == "approval"
    return ui.Interrupt(
        id=request.call_id,
        reason="tool_call" if is_call else "confirmation",
        message=request.message or f"Allow {request.name}?",
        tool_call_id=request.call_id if is_call else None,
        response_schema=_EDITABLE if is_call else _APPROVAL,
    )


def _encodable(text: str) -> str:
    """pydantic refuses half a surrogate pair, which nessi's own JSON writes as U+FFFD."""
    return text if text.isascii() else from_json(to_json(text), str)


def _frames(events: Iterable[ui.BaseEvent]) -> bytes:
    return "".join(map(_encode, events)).encode()
