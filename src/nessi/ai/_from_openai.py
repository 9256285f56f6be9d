"""Reads a Chat Completions history. What a message says is kept, or the error names that message."""

import base64
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from .._base.json import copy_json
from ._messages import (
    MEDIA_TYPES,
    AssistantMessage,
    Block,
    Citation,
    File,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    result_text,
)
from ._reply.arguments import parse_arguments

_PART_TYPES = ("text", "refusal", "image_url", "input_audio", "file")


def from_openai(messages: Iterable[Any]) -> list[Message]:
    """Convert a Chat Completions history, given as dicts or as the SDK's objects, to nessi's messages.

    A system or developer message stays in its place, as a user message that starts with "[System message]".
    A message that cannot be read raises a `ValueError` that names it.
    """
    if isinstance(messages, str | bytes | Mapping) or hasattr(messages, "role"):
        raise TypeError('from_openai takes a list of messages, such as the "messages" of a request.')
    given = list(messages)
    speakers = {str(_get(each, "name")) for each in given if _get(each, "role") == "user"} - {"None"}
    history: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, message in enumerate(given):
        try:
            match role := _get(message, "role"):
                case "system" | "developer":
                    history.append(UserMessage(_labelled("[System message]\n", message)))
                case "user":
                    name = len(speakers) > 1 and _get(message, "name")
                    history.append(UserMessage(_labelled(f"{name}: " if name else "", message)))
                case "assistant":
                    history.append(reply := _reply(message, index))
                    unanswered = reply.tool_calls
                case "tool" | "function":
                    history.append(_result(message, unanswered))
                case _:
                    raise ValueError(
                        f"its role is {role!r}, and not system, developer, user, assistant, tool or function"
                    )
        except (ValueError, TypeError) as error:
            raise ValueError(f"Cannot read messages[{index}]: {error}") from None
    return history


def _get(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _string(value: Any, name: str) -> str:
    found = _get(value, name)
    if not isinstance(found, str | None):
        raise ValueError(f"{name} must be a string, and not {type(found).__name__}")
    return found or ""


def _labelled(label: str, message: Any) -> list[Text | File]:
    parts = _parts(_get(message, "content"))
    if parts and isinstance(parts[0], Text):
        return [Text(label + parts[0].text), *parts[1:]]
    return [Text(label), *parts] if label and parts else parts


def _reply(message: Any, index: int) -> AssistantMessage:
    blocks: list[Block] = []
    thinking = _get(message, "reasoning_content") or _get(message, "reasoning")  # DeepSeek's and vLLM's
    if thinking and isinstance(thinking, str):
        blocks.append(Thinking(thinking))
    blocks += _parts(_get(message, "content"))
    blocks += _parts(_string(message, "refusal") or _string(_get(message, "audio"), "transcript"))
    sources = filter(None, (_get(each, "url_citation") for each in _get(message, "annotations") or ()))
    citations = [Citation(_string(each, "url") or None, _string(each, "title") or None) for each in sources]
    if citations and blocks and isinstance(last := blocks[-1], Text):
        blocks[-1] = Text(last.text, citations)
    calls = list(_get(message, "tool_calls") or ())
    if not calls and (legacy := _get(message, "function_call")):
        calls = [{"function": legacy}]
    blocks += [_call(call, f"call_{index}_{position}") for position, call in enumerate(calls)]
    return AssistantMessage(blocks)


def _call(call: Any, spare_id: str) -> ToolCall:
    id = _string(call, "id") or spare_id
    if custom := _get(call, "custom"):
        return ToolCall(id, _string(custom, "name") or "unknown", {"input": _string(custom, "input")})
    if (function := _get(call, "function")) is None:
        raise ValueError("one of its tool_calls has no function")
    text = result_text(_get(function, "arguments")).strip()
    args = {} if text in ("", "null") else parse_arguments(text)
    name = _string(function, "name") or "unknown"
    return ToolCall(id, name, args if isinstance(args, dict) else {"invalid_arguments": text})


def _result(message: Any, unanswered: list[ToolCall]) -> ToolResultMessage:
    """A legacy result has no id, and belongs to the first call of its name."""
    id, name, content = _string(message, "tool_call_id"), _string(message, "name"), _get(message, "content")
    for call in unanswered:
        if call.id == id or (not id and name in ("", call.name)):
            unanswered.remove(call)
            id, name = call.id, call.name
            break
    id, name = id or "unknown", name or "unknown"
    if not isinstance(content, str | Mapping) and isinstance(content, Iterable):
        content = list(content)
        if content and all(_get(part, "type") in _PART_TYPES for part in content):
            parts = _parts(content)
            text = "\n".join(part.text for part in parts if isinstance(part, Text))
            return ToolResultMessage(id, name, text, files=[part for part in parts if isinstance(part, File)])
    return ToolResultMessage(id, name, copy_json(content))


def _parts(content: Any) -> list[Text | File]:
    if content is None:
        return []
    if isinstance(content, str | Mapping) or not isinstance(content, Iterable):
        content = [content]
    return [part for part in map(_part, content) if isinstance(part, File) or part.text]


def _part(part: Any) -> Text | File:
    if isinstance(part, str):
        return Text(part)
    match kind := _get(part, "type"):
        case "text" | "refusal":
            return Text(_string(part, kind))
        case "image_url":
            image = _get(part, kind)
            url = image if isinstance(image, str) else _string(image, "url")
            if url.startswith("data:"):
                return _file(url, "image/jpeg")
            with suppress(ValueError):
                if (file := File.from_url(url)).media_type.startswith("image/"):
                    return file
            return File.from_url(url, "image/jpeg")  # a guess: the vendor will see for itself
        case "input_audio":
            audio = _get(part, kind)
            form = _string(audio, "format") or "wav"
            return _file(_string(audio, "data"), MEDIA_TYPES.get(form, f"audio/{form}"))
        case "file":
            held = _get(part, kind)
            name, data, id = (_string(held, key) for key in ("filename", "file_data", "file_id"))
            if id and not data:
                return Text(f"[A file is left out here: {name or 'it'} was uploaded to OpenAI as {id}.]")
            media_type = MEDIA_TYPES.get(name.rpartition(".")[2].lower(), "application/pdf")
            if data.startswith(("https://", "http://")):  # OpenRouter takes an address here
                return File.from_url(data, media_type, name or None)
            return _file(data, media_type, name or None)
    raise ValueError(f"a part of its content has the type {kind!r}, and not one of {', '.join(_PART_TYPES)}")


def _file(data: str, media_type: str, filename: str | None = None) -> File:
    """`data` is base64, or a data URL."""
    head = ";base64"
    if data.startswith("data:"):
        head, _, data = data.removeprefix("data:").partition(",")
        media_type = head.partition(";")[0].lower().replace("image/jpg", "image/jpeg") or media_type
    content = unquote_to_bytes(data)
    if head.endswith(";base64"):
        try:
            digits = b"".join(content.split()).rstrip(b"=")
            content = base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
        except ValueError:
            raise ValueError("one of its files is not valid base64") from None
    with suppress(ValueError):  # this corrects a wrong label
        return File.from_bytes(content, media_type, filename)
    return File(base64.b64encode(content).decode(), media_type, filename)
