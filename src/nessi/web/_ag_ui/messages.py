"""Stored messages as AG-UI's. A message has the same id in a snapshot as when it was streamed."""

from collections import Counter
from collections.abc import Iterator, Mapping

from ag_ui import core as ui

import nessi
from nessi import from_json, to_json
from nessi.ai import result_text

from .._history import History, message_id, spoken


def messages_of(history: History, result_ids: Mapping[str, str] = {}) -> Iterator[ui.Message]:
    """`result_ids` are the ids that the client has given to its own tools' results."""
    for loop_id, messages in [
        ("imported", history.stored.imported),
        *((x.loop_id, x.messages) for x in history.loops),
        *([(history.live.loop_id, [history.input])] if history.live and history.input else ()),
    ]:
        counts = Counter[str]()
        for message in spoken(messages):
            id = id_of(loop_id, message.role, counts[message.role])
            counts[message.role] += 1
            match message:
                case nessi.UserMessage():
                    yield _user_message(id, message)
                case nessi.AssistantMessage():
                    yield from _assistant_messages(id, message)
                case nessi.ToolResultMessage(call_id=call_id):
                    yield _tool_message(result_ids.get(call_id, f"{call_id}/result"), message)


def id_of(loop_id: str, role: str, number: int) -> str:
    return message_id(loop_id) if (role, number) == ("user", 0) else f"{loop_id}/{role}/{number}"


def _user_message(id: str, message: nessi.UserMessage) -> ui.UserMessage:
    files: list[ui.ContentPart] = [
        (ui.ImagePart if part.media_type.startswith("image/") else ui.DocumentPart)(
            source=(ui.UrlSource if part.url else ui.DataSource)(
                value=part.url or part.data, mime_type=part.media_type
            )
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
    if (extras := extras_of(message)) or message.text or calls:
        yield ui.AssistantMessage(
            id=id,
            name=message.agent_id,
            content=message.text or None,
            tool_calls=calls or None,
            metadata=extras or None,
        )


def extras_of(message: nessi.AssistantMessage) -> dict[str, object]:
    """What an assistant's message has no field for."""
    steps = [block for block in message.content if isinstance(block, nessi.VendorBlock)]
    extras = {"citations": message.citations, "files": message.files, "vendorBlocks": steps}
    return {name: as_data(value) for name, value in extras.items() if value}


def as_data(value: object) -> object:
    return from_json(to_json(value), object)
