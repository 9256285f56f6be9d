"""nessi's events as the AI SDK's UI message stream. A loop is one assistant message, and a turn is a step.

Stored messages are turned back into events, so a resumed stream and a live one give the same parts. The client
appends a response to the reply that it has, so whatever it holds already is left out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import nessi
from nessi import Snapshot, to_json
from nessi.ai import result_text

from .._conversation import Conversation
from .._digest import innermost
from .._history import call_ids, message_id, read_live, spoken
from .._hub import SHUTTING_DOWN
from .._live import Live, call_of
from .types import Approval, UIMessage

type Chunk = dict[str, Any]

_DONE = b"data: [DONE]\n\n"
_PARTS = {"text": "text", "thinking": "reasoning"}
_FINAL = ("output-available", "output-error", "output-denied")


class Translator:
    def __init__(
        self, conversation: Conversation, messages: Sequence[UIMessage] = (), reply: UIMessage | None = None
    ) -> None:
        self._parts = parts = reply.parts if reply else []
        self._conversation = conversation
        self._message_ids = {message.id for message in messages}
        self._held = Counter(part.type for part in parts)
        self._shown = {part.tool_call_id for part in parts if part.tool_call_id}
        self._finished = {
            x.tool_call_id for x in parts if x.state in _FINAL and x.provider_executed and not x.preliminary
        }
        self._approvals = {part.approval.id: part.approval for part in parts if part.approval}
        self._clients = {x.tool_call_id for x in parts if x.tool_call_id and not x.provider_executed}
        self._edits: dict[str, object] = {}
        self._written: dict[str, int | None] = {}
        """For each open block, how many characters were sent. None if the client has it."""
        self._sources: set[nessi.Citation] = set()
        self._step_calls: set[str] = set()
        self._is_in_step = self._is_resumed = False
        self._is_step_due = False
        self._metadata: dict[str, object] = {}
        self._finish_reason = "stop"

    def start(self, loop_id: str) -> bytes:
        self._metadata["loopId"] = loop_id
        start = {"type": "start", "messageId": f"{loop_id}/assistant", "messageMetadata": self._metadata}
        # A result that waits behind an approval has no event yet, and the client would send it again and again.
        taken = [
            _output(x.tool_call_id, "error", errorText=x.error_text or "")
            if x.state == "output-error"
            else _output(x.tool_call_id, "available", output=x.output)
            for x in self._parts
            if x.state in _FINAL and not x.provider_executed
        ]
        return _frames([start, *taken])

    def can_translate(self, events: Sequence[nessi.Event]) -> bool:
        return True

    async def translate(self, events: Sequence[nessi.Event]) -> bytes:
        frames = _frames(await self.chunks(events))
        return frames + _DONE if events and type(events[-1]) is nessi.LoopEnd else frames

    async def catch_up(self, live: Live, position: int | None) -> bytes:
        if position is not None:
            return await self.translate(
                [x for each in live.feed.digest(position) for x in self._unsent(each)]
            )
        history = await read_live(live, 1)
        loop = history.loop(live.loop_id)
        replayed = self.replayed(history.stored, loop.messages if loop else ())
        return await self.translate([*replayed, *history.events])

    async def stop(self, pending: Sequence[nessi.ToolActionRequest]) -> bytes:
        chunks = await self.chunks(pending)
        return _frames([*chunks, *self._end("paused", pending, None)]) + _DONE

    def _unsent(self, event: nessi.Event) -> Iterator[nessi.Event]:
        if type(event) is not nessi.BlockDelta:
            yield event
        elif (written := self._written.get(event.block_id, 0)) is not None:
            yield nessi.BlockDelta(event.block_id, event.kind, event.delta[written:])

    def replayed(self, stored: Snapshot, messages: Sequence[nessi.Message]) -> Iterator[nessi.Event]:
        """The events that a loop's stored messages stand for."""
        self._edits = {x.answer.call_id: x.answer.args for x in stored.approvals if x.answer.approved}
        calls: dict[str, nessi.ToolCall] = {}
        for number, message in enumerate(spoken(messages)):
            if isinstance(message, nessi.AssistantMessage):
                calls = {call.id: call for call in message.tool_calls}
                yield nessi.TurnStart(agent_id=message.agent_id)
                for index, block in enumerate(message.content):
                    id = f"stored:{number}:{index}"
                    yield nessi.BlockStart(id, index, block.type)
                    if isinstance(block, nessi.Text | nessi.Thinking):
                        yield nessi.BlockDelta(
                            id, block.type, block.text if block.type == "text" else block.thinking
                        )
                    yield nessi.BlockEnd(id, index, block)
                yield nessi.TurnEnd(message)
            elif isinstance(message, nessi.UserMessage):
                yield from [nessi.SteerApplied(message.text, f"steering-{number}")] if number else ()
            elif call := calls.get(message.call_id):
                yield nessi.ToolExecutionStart(call.id, call.name, call.args)
                for result in (*_results_inside(stored, [call.id]), message):
                    yield nessi.ToolExecutionEnd(result.call_id, result.name, result.result, result.is_error)

    async def chunks(self, events: Iterable[nessi.Event]) -> list[Chunk]:
        chunks: list[Chunk] = []
        for event in events:
            if type(event) is nessi.ToolActionRequest:
                chunks += self._request(event, is_own=await self._conversation.may_answer(event))
            else:
                chunks += self._chunks(event)
        return chunks

    def _chunks(self, event: nessi.Event) -> Iterator[Chunk]:
        match event:
            case nessi.BlockDelta() if event.delta and event.kind in _PARTS:
                if (written := self._written.get(event.block_id)) is None:
                    return
                type = _PARTS[event.kind]
                if not written:
                    if not (opening := self._part({"type": f"{type}-start", "id": event.block_id}, type)):
                        self._written[event.block_id] = None
                        return
                    yield from opening
                self._written[event.block_id] = written + len(event.delta)
                yield {"type": f"{type}-delta", "id": event.block_id, "delta": event.delta}
            case nessi.BlockStart():
                self._written[event.block_id] = 0
            case nessi.BlockEnd(block=block):
                if self._written.pop(event.block_id, 0):
                    type = "reasoning" if isinstance(block, nessi.Thinking) else "text"
                    yield {"type": f"{type}-end", "id": event.block_id}
                elif isinstance(block, nessi.File):
                    yield from self._part(file_part(block))
                elif isinstance(block, nessi.VendorBlock):
                    yield from self._part(
                        {"type": "data-vendor", "data": {"name": block.name, "data": block.data}}
                    )
            case nessi.TurnStart():
                self._is_resumed, self._is_step_due = event.resumed, self._is_step_due or not event.resumed
                if event.agent_id and event.agent_id != self._metadata.get("agentId"):
                    self._metadata["agentId"] = event.agent_id
                    yield {"type": "message-metadata", "messageMetadata": {"agentId": event.agent_id}}
            case nessi.TurnEnd(message=nessi.AssistantMessage() as message) if not self._is_resumed:
                self._finish_reason = "length" if message.stop_reason == "max_tokens" else "stop"
                for citation in message.citations:
                    if citation not in self._sources:
                        self._sources.add(citation)
                        yield from self._part(_source(citation, f"source-{len(self._sources)}"))
            case nessi.Retry():
                self._written.clear()
                if self._is_in_step and not self._is_step_due:
                    yield {"type": "reset-step"}
            case nessi.ToolExecutionStart():
                yield from self._call(event)
            case nessi.ToolProgress():
                yield _output(event.call_id, "available", output=event.data, preliminary=True)
            case nessi.ToolExecutionEnd(paused=False):
                yield from self._result(event.call_id, event.result, is_error=event.is_error)
            case nessi.SubAgentEvent():
                yield {"type": "data-subAgent", "data": event, "transient": True}
                if isinstance(inner := innermost(event), nessi.ToolExecutionEnd):
                    yield from self._chunks(inner)
            case nessi.OutputDelta():
                yield {"type": "data-output", "id": "output", "data": event.partial}
            case nessi.SteerApplied() if message_id(event.id or "") not in self._message_ids:
                parts = [{"type": "text", "text": event.message}]
                yield from self._part({"type": "steering-message", "id": event.id or "", "parts": parts})
            case nessi.LoopEnd():
                for call in (call for turn in event.aggregate.turns for call in turn.tool_calls):
                    if call.is_error is not None:  # closed without an event, as by an abort
                        yield from self._result(call.call_id, call.result, is_error=call.is_error)
                if event.output is not None:
                    yield {"type": "data-output", "id": "output", "data": event.output}
                yield from self._end(event.reason, event.pending, event.error)

    def _part(self, chunk: Chunk, type: str | None = None) -> list[Chunk]:
        """A chunk that adds a part, in its step. Nothing if the client has that part."""
        type, is_step_due, self._is_step_due = type or chunk["type"], self._is_step_due, False
        if self._held[type] > 0:
            self._held[type] -= 1
            return []
        if not is_step_due:
            return [chunk]
        steps = ["finish-step", "start-step"] if self._is_in_step else ["start-step"]
        self._is_in_step, self._step_calls = True, set()
        return [*({"type": each} for each in steps), chunk]

    def _call(self, event: nessi.ToolExecutionStart | nessi.ToolActionRequest) -> Iterator[Chunk]:
        """`providerExecuted` keeps the client from running it, and from sending its result back."""
        if event.call_id in self._shown:
            self._is_step_due = False
        else:
            self._shown.add(event.call_id)
            yield from self._part(self._input(event) | {"providerExecuted": True})
            self._step_calls.add(event.call_id)

    def _input(self, event: nessi.ToolExecutionStart | nessi.ToolActionRequest) -> Chunk:
        args = event.args if (edited := self._edits.get(event.call_id)) is None else edited
        return {
            "type": "tool-input-available",
            "toolCallId": event.call_id,
            "toolName": event.name,
            "input": args,
        }

    def _request(self, request: nessi.ToolActionRequest, *, is_own: bool) -> Iterator[Chunk]:
        id = call_id = request.call_id
        if id in self._approvals or id in self._clients:
            return
        if request.kind == "custom_approval" and not request.via:
            call_id = call_of(id)
        elif id not in self._shown:
            # The client sends answers once every call of the last step has one, which a running tool never has.
            running = {*request.via, call_of(id)}
            self._is_step_due |= bool(running & self._step_calls) or not self._step_calls
            yield from self._call(request)
        if request.kind == "client_tool":
            self._clients.add(id)
            yield self._input(request) | {"providerExecuted": False}
        elif is_own:
            self._approvals[id] = Approval(id)
            yield without_nulls(
                {
                    "type": "tool-approval-request",
                    "approvalId": id,
                    "toolCallId": call_id,
                    "reason": request.message,
                }
            )

    def _result(self, call_id: str, result: Any, *, is_error: bool) -> Iterator[Chunk]:
        for id in self._shown - self._finished:
            if call_of(id) == call_id:  # one of its questions
                self._finished.add(id)
                yield _output(id, "available", output=None)
        if call_id not in self._shown or call_id in self._finished:
            return
        self._finished.add(call_id)
        failure = result if isinstance(result, dict) else {}
        if not is_error:
            yield _output(call_id, "available", output=result)
        elif (
            failure.get("reason") == "denied" and self._approvals.get(call_id, Approval("")).approved is False
        ):
            yield {"type": "tool-output-denied", "toolCallId": call_id}
        else:
            yield _output(call_id, "error", errorText=result_text(failure.get("error", result)))

    def _end(
        self, reason: str, pending: Sequence[nessi.ToolActionRequest], error: nessi.Issue | None
    ) -> Iterator[Chunk]:
        if self._is_in_step:
            yield {"type": "finish-step"}
        yield {"type": "message-metadata", "messageMetadata": self.outcome(reason, pending)}
        if reason == "aborted":
            yield {"type": "abort"}
        elif reason == "stop" or (reason == "paused" and pending):
            yield {"type": "finish", "finishReason": "tool-calls" if pending else self._finish_reason}
        else:
            text = SHUTTING_DOWN if reason == "paused" else f"The loop ended with {reason}."
            yield {"type": "error", "errorText": error.message if error else text}

    def outcome(self, reason: str | None, pending: Sequence[nessi.ToolActionRequest]) -> dict[str, object]:
        waiting = [x.approver for x in pending if x.approver is not None and x.call_id not in self._approvals]
        return self._metadata | {"reason": reason, "waitingFor": waiting}


def _results_inside(stored: Snapshot, ids: Iterable[str]) -> Iterator[nessi.ToolResultMessage]:
    for run in (run for id in ids for run in stored.sub_agents(id)):
        yield from _results_inside(run, call_ids(run.messages))
        yield from (message for message in run.messages if isinstance(message, nessi.ToolResultMessage))


def _output(call_id: str, state: str, **fields: object) -> Chunk:
    return {"type": f"tool-output-{state}", "toolCallId": call_id, "providerExecuted": True, **fields}


def file_part(file: nessi.File) -> Chunk:
    url = file.url or f"data:{file.media_type};base64,{file.data}"
    return without_nulls(
        {"type": "file", "mediaType": file.media_type, "url": url, "filename": file.filename}
    )


def _source(citation: nessi.Citation, id: str) -> Chunk:
    if citation.url:
        return without_nulls(
            {"type": "source-url", "sourceId": id, "url": citation.url, "title": citation.title}
        )
    return {
        "type": "source-document",
        "sourceId": id,
        "mediaType": "text/plain",
        "title": citation.title or "",
    }


def without_nulls(chunk: Chunk) -> Chunk:
    """The client takes no null for a key that is optional."""
    return {key: value for key, value in chunk.items() if value is not None}


def _frames(chunks: Iterable[Chunk]) -> bytes:
    return "".join(f"data: {to_json(chunk)}\n\n" for chunk in chunks).encode()
