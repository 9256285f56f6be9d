"""An MCP tool's result as the output of a nessi tool."""

import base64
import json
from collections.abc import Callable
from typing import assert_never

from mcp import types

from nessi import File, ToolError
from nessi.ai import result_text


def output_of(result: types.CallToolResult, show_user: Callable[[object], object]) -> object:
    """Content that is marked as the user's alone goes to `show_user`, and not to the model."""
    parts = [_part(block) for block in result.content if not _is_for_user(block)]
    if shown := [block for block in result.content if _is_for_user(block)]:
        show_user(
            {"content": [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in shown]}
        )
        if not parts and result.structured_content is None:
            parts = ["[The content is for the user only, and is left out.]"]
    if not result.is_error:
        return _merged(parts, result.structured_content)
    files = [part for part in parts if isinstance(part, File)]
    rest = _merged([part for part in parts if not isinstance(part, File)], result.structured_content)
    raise ToolError(result_text(rest) or "The tool reported an error.", files)


def _is_for_user(block: types.ContentBlock) -> bool:
    audience = block.annotations and block.annotations.audience
    return bool(audience and "assistant" not in audience)


def _merged(parts: list[object], structured: object) -> object:
    texts = [part for part in parts if isinstance(part, str)]
    if structured is None:
        return "\n".join(texts) if len(texts) == len(parts) else parts
    if _only_repeat(texts, structured):
        parts = [part for part in parts if not isinstance(part, str)]
    return {"structuredContent": structured, "content": parts} if parts else structured


def _only_repeat(texts: list[str], structured: object) -> bool:
    """Whether the texts only repeat the structured content, as the spec recommends to servers.

    SDKs wrap a plain value or a list in an object with one key, and leave that wrapper out of the text.
    """
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    readings: list[object] = [texts, [_parsed(text) for text in texts]]
    return any(value in readings or [value] in readings for value in (structured, *wrapped))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


def _part(block: types.ContentBlock) -> object:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _file(block.data, block.mime_type)
        case types.EmbeddedResource():
            resource = block.resource
            content: File | str
            if isinstance(resource, types.TextResourceContents):
                content = resource.text
            else:
                content = _file(resource.blob, resource.mime_type or "application/octet-stream")
            if isinstance(content, File):
                return content
            return {"type": "resource", "uri": resource.uri, "content": content}
        case types.ResourceLink():
            shown = {"type", "uri", "name", "description", "mime_type"}
            return block.model_dump(mode="json", by_alias=True, exclude_none=True, include=shown)
        case _:
            assert_never(block)


def _file(data: str, media_type: str) -> File | str:
    """Decoded and checked, since a vendor would refuse every later request for one broken file."""
    try:
        content = base64.b64decode("".join(data.split()), validate=True)
        if media_type.startswith("text/"):
            return content.decode(errors="replace")
        return File.from_bytes(content, media_type)
    except ValueError:
        return f"[A file of type {media_type} is left out: it is broken or too large.]"
