"""The messages of a conversation. Their JSON has camelCase keys and leaves absent values out."""

import base64
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias, final

from msgspec import field
from msgspec.structs import force_setattr

from .._base.json import Data
from .._base.limits import FILE_BYTES, MB

StopReason: TypeAlias = Literal["stop", "tool_use", "max_tokens", "interrupted", "error"]
UNFINISHED = ("interrupted", "error")
"""The stop reasons of a reply that did not reach its end."""


class Usage(Data, frozen=True):
    """Token counts. `input` includes cached tokens, and `output` includes reasoning."""

    input: int = field(default_factory=int)
    output: int = field(default_factory=int)
    total: int = field(default_factory=int)
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    credits_used: float | None = None
    estimated: bool = False
    cache_write_1h: int = field(default=0, name="cacheWrite1h")
    """The part of `cache_write` that is kept for an hour."""
    service_tier: str | None = None
    """Such as "flex", "priority" or "fast". None for the standard one."""
    context: int = 0
    """The size of the last prompt, where `input` adds up several passes within one request."""

    def __post_init__(self) -> None:
        if not self.total:
            force_setattr(self, "total", self.input + self.output)

    def __add__(self, other: "Usage") -> "Usage":
        unpriced = self.credits_used is None and other.credits_used is None
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.total + other.total,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.reasoning + other.reasoning,
            None if unpriced else (self.credits_used or 0) + (other.credits_used or 0),
            self.estimated or other.estimated,
            self.cache_write_1h + other.cache_write_1h,
            self.service_tier if self.service_tier == other.service_tier else None,
        )


def service_tier(name: object) -> str | None:
    """A vendor's word for a tier as `Usage` holds it."""
    tier = name.lower().removeprefix("on_demand").lstrip("_") if isinstance(name, str) else ""
    return None if tier in ("", "auto", "default", "standard") or "unspecified" in tier else tier


class _Block(Data, frozen=True, kw_only=True):
    # A vendor's own data, which goes back unchanged to `origin` and to nobody else.
    signature: str | None = None
    extra: dict[str, Any] | None = None
    origin: str | None = None


@final
class Text(_Block, frozen=True, tag="text"):
    type: ClassVar[Literal["text"]] = "text"
    text: str


@final
class Thinking(_Block, frozen=True, tag="thinking"):
    type: ClassVar[Literal["thinking"]] = "thinking"
    thinking: str


@final
class ToolCall(_Block, frozen=True, tag="tool_call"):
    type: ClassVar[Literal["tool_call"]] = "tool_call"
    id: str
    name: str
    args: dict[str, Any]


Block: TypeAlias = Text | Thinking | ToolCall


_MARKS = {
    "image/png": (0, b"\x89PNG"),
    "image/jpeg": (0, b"\xff\xd8\xff"),
    "image/gif": (0, b"GIF8"),
    "image/webp": (8, b"WEBP"),
    "application/pdf": (0, b"%PDF-"),
}


class File(Data, frozen=True, tag="file"):
    """An image or a PDF. `data` is base64."""

    type: ClassVar[Literal["file"]] = "file"
    data: str
    media_type: str
    filename: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) for each in (self.data, self.media_type, self.filename or "")):
            raise TypeError("A File is made of strings. For bytes, use File.from_bytes().")

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str | None = None, filename: str | None = None) -> Self:
        """The first bytes of an image or PDF overrule `media_type`, since vendors refuse a mislabelled file."""
        name = filename or "The file"
        if not content:
            raise ValueError(f"{name} is empty.")
        if len(content) > FILE_BYTES:
            raise ValueError(f"{name} is larger than the limit of {FILE_BYTES // MB} MB.")
        label = None if media_type in _MARKS else media_type
        found = next((kind for kind, (at, mark) in _MARKS.items() if content.startswith(mark, at)), label)
        if not found:
            raise ValueError(
                f"{name} is not a PNG, JPEG, GIF, WebP or PDF file. "
                "Pass text as a string, or name another type with media_type=."
            )
        return cls(base64.b64encode(content).decode(), found, filename)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        with open(path, "rb") as file:
            return cls.from_bytes(file.read(FILE_BYTES + 1), media_type, os.path.basename(path))

    def __repr__(self) -> str:
        return f"File(<{len(self.data) * 3 // 4} bytes>, {self.media_type!r}, {self.filename!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        return {"type": "is-instance", "cls": cls}


Part: TypeAlias = str | Text | File


@final
class UserMessage(Data, frozen=True, tag_field="role", tag="user"):
    role: ClassVar[Literal["user"]] = "user"
    content: Sequence[Part]

    def __post_init__(self) -> None:
        if type(self.content) is not list:
            parts = [Text(self.content)] if isinstance(self.content, str) else list(self.content)
            force_setattr(self, "content", parts)

    @property
    def text(self) -> str:
        texts = (part for part in self.content if not isinstance(part, File))
        return "\n\n".join(part if isinstance(part, str) else part.text for part in texts)


@final
class AssistantMessage(Data, frozen=True, tag_field="role", tag="assistant"):
    role: ClassVar[Literal["assistant"]] = "assistant"
    content: Sequence[Block]
    model: str | None = None
    usage: Usage | None = None
    stop_reason: StopReason | None = None
    paused: bool = False
    """The vendor stopped in the middle of its turn, which goes on with the next request."""

    @property
    def text(self) -> str:
        """The answer. Commentary, a model's remarks on its way, counts only where there is nothing else."""
        texts = [block for block in self.content if isinstance(block, Text)]
        answer = [
            block.text for block in texts if not (block.extra and block.extra.get("phase") == "commentary")
        ]
        return "".join(answer or [block.text for block in texts])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]


class HistoricalResult(Data, frozen=True):
    """What the model sees of a result in every loop but the one that made it."""

    origin_loop_id: str
    value: Any


@final
class ToolResultMessage(Data, frozen=True, tag_field="role", tag="tool_result"):
    """`result` is plain JSON data. Files that the tool returned are in `files`."""

    role: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str
    result: Any = field(default_factory=lambda: None)
    is_error: bool = field(default_factory=bool)
    historical_result: HistoricalResult | None = None
    files: Sequence[File] = ()


Message: TypeAlias = UserMessage | AssistantMessage | ToolResultMessage
