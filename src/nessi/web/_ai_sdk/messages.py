"""Stored loops as the client's messages. They go through the stream's translator, so both give the same parts."""

from collections.abc import Iterable, Iterator, Sequence

import nessi

from .._conversation import Conversation
from .._history import History, message_id
from .chunks import Chunk, Translator, file_part, without_nulls

IMPORTED = "imported-"


async def ui_messages(
    history: History, conversation: Conversation, *, is_latest: bool
) -> list[dict[str, object]]:
    found: list[dict[str, object]] = []
    stored = history.stored
    for id, messages, loop in [
        *_imported(stored.imported),
        *((x.loop_id, x.messages, x) for x in history.loops),
    ]:
        if messages and isinstance(input := messages[0], nessi.UserMessage):
            said = [
                file_part(x)
                if isinstance(x, nessi.File)
                else {"type": "text", "text": x if isinstance(x, str) else x.text}
                for x in input.content
            ]
            found.append({"id": message_id(id), "role": "user", "parts": said})
        translator = Translator(conversation)
        translator.start(id)
        pending, calls = (stored.pending, stored.calls) if is_latest and id == stored.loop_id else ([], [])
        begun = [
            nessi.ToolExecutionStart(x.call_id, x.name, x.args)
            for x in calls
            if x.state != "new" and not x.via
        ]
        output = [nessi.OutputDelta(loop.output)] if loop and loop.output is not None else []
        if parts := _parts_of(
            await translator.chunks([*translator.replayed(stored, messages), *begun, *pending, *output])
        ):
            metadata = translator.outcome(loop.reason if loop else "stop", pending)
            found.append({"id": f"{id}/assistant", "role": "assistant", "metadata": metadata, "parts": parts})
    return found


def _imported(messages: Sequence[nessi.Message]) -> Iterator[tuple[str, Sequence[nessi.Message], None]]:
    starts = [n for n, message in enumerate(messages) if not n or isinstance(message, nessi.UserMessage)]
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        yield f"{IMPORTED}{start}", messages[start:end], None


def _parts_of(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The parts that the client would make of these chunks."""
    parts: dict[object, Chunk] = {}
    for number, chunk in enumerate(chunks):
        type, call = chunk.pop("type"), chunk.get("toolCallId")
        if type == "start-step":
            parts[number] = {"type": "step-start"}
        elif type in ("text-delta", "reasoning-delta"):
            parts[number] = {"type": type.removesuffix("-delta"), "text": chunk["delta"], "state": "done"}
        elif type == "tool-input-available":
            parts[call] = {"type": f"tool-{chunk.pop('toolName')}", "state": "input-available", **chunk}
        elif type == "tool-approval-request":
            approval = without_nulls({"id": chunk["approvalId"], "requestReason": chunk.get("reason")})
            parts[call] |= {"state": "approval-requested", "approval": approval}
        elif call:
            parts[call] |= {"state": type.removeprefix("tool-"), **chunk}
        elif type.startswith(("file", "source-", "data-", "steering-")):
            parts[number] = {"type": type, **chunk}
    return list(parts.values())
