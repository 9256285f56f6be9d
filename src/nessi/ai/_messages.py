"""The messages of a conversation. Their JSON has camelCase keys and leaves absent values out."""

import base64
import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self, final

from msgspec import field
from msgspec.structs import force_setattr

from .._base.json import Data, encode
from .._base.limits import FILE_BYTES, MB

StopReason = Literal["stop", "tool_use", "max_tokens", "interrupted", "error"]
"""Why a reply ended. `"interrupted"` means that your side stopped it, and `"error"` includes refusals."""
UNFINISHED = frozenset({"interrupted", "error"})
"""The stop reasons of a reply that did not reach its end."""


class Usage(Data, frozen=True, gc=False):
    """The tokens of one or more requests. Add them with `+`."""

    input: int = field(default_factory=int)
    """All tokens of the prompt, cached ones included."""
    output: int = field(default_factory=int)
    """All tokens of the reply, reasoning included."""
    total: int = field(default_factory=int)
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    credits_used: float | None = None
    """What they cost at the provider's `Rates`. None if they were not priced."""
    estimated: bool = False
    """True if the vendor gave no counts, so that they were estimated from the text's length."""
    cache_write_1h: int = field(default=0, name="cacheWrite1h")
    """The part of `cache_write` that is kept for an hour."""
    service_tier: str | None = None
    """Such as "flex", "priority" or "fast". None for the standard one."""
    context: int = 0
    """The size of the last prompt, where `input` adds up several passes within one request."""

    def __post_init__(self) -> None:
        if not self.total:
            force_setattr(self, "total", self.input + self.output)

    def __add__(self, other: Usage) -> Usage:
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


# With gc=False, the garbage collector skips the messages of the conversations in memory. They hold only plain data.
class _Block(Data, frozen=True, gc=False, kw_only=True):
    # A vendor's own data, which goes back unchanged to `origin` and to nobody else.
    signature: str | None = None
    extra: dict[str, Any] | None = None
    origin: str | None = None


@final
class Citation(Data, frozen=True, gc=False):
    """A source that the vendor has attached to a text. A document has no `url`."""

    url: str | None = None
    title: str | None = None
    quote: str | None = None
    """The words of the source, where the vendor gives them."""


@final
class Text(_Block, frozen=True, tag="text"):
    """Text in a message, with the sources that the vendor cites for it."""

    type: ClassVar[Literal["text"]] = "text"
    text: str
    citations: Sequence[Citation] = ()


@final
class Thinking(_Block, frozen=True, tag="thinking"):
    """The model's reasoning, or the vendor's summary of it. It is sent back only to the model that wrote it."""

    type: ClassVar[Literal["thinking"]] = "thinking"
    thinking: str


@final
class ToolCall(_Block, frozen=True, tag="tool_call"):
    """The model asks for the tool `name` to be run with `args`. The result refers to `id`."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    id: str
    name: str
    args: dict[str, Any]


@final
class VendorBlock(_Block, frozen=True, tag="vendor"):
    """A step that the vendor took itself, such as a search, its result or a compaction."""

    type: ClassVar[Literal["vendor"]] = "vendor"
    name: str
    """The vendor's word for this kind of block, such as "web_search_call"."""
    data: dict[str, Any]
    """The block as the vendor sent it."""


_MARKS = {
    "image/png": (0, b"\x89PNG"),
    "image/jpeg": (0, b"\xff\xd8\xff"),
    "image/gif": (0, b"GIF8"),
    "image/webp": (8, b"WEBP"),
    "application/pdf": (0, b"%PDF-"),
}
_OFFICE = "application/vnd.openxmlformats-officedocument."
# Not `mimetypes`, whose answers differ from one machine to the next.
MEDIA_TYPES = {
    **{name: f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "heic", "heif")},
    **{name: f"audio/{name}" for name in ("wav", "aac", "ogg", "flac", "aiff")},
    **{name: f"video/{name}" for name in ("mp4", "mpeg", "webm")},
    **{name: f"text/{name}" for name in ("csv", "html", "xml")},
    **{name: f"application/{name}" for name in ("pdf", "json", "rtf")},
    "jpg": "image/jpeg",
    "mp3": "audio/mpeg",
    "m4a": "audio/mp4",
    "mov": "video/quicktime",
    "txt": "text/plain",
    "md": "text/markdown",
    "tsv": "text/tab-separated-values",
    "doc": "application/msword",
    "xls": "application/vnd.ms-excel",
    "ppt": "application/vnd.ms-powerpoint",
    "docx": f"{_OFFICE}wordprocessingml.document",
    "xlsx": f"{_OFFICE}spreadsheetml.sheet",
    "pptx": f"{_OFFICE}presentationml.presentation",
}
"""By the ending of a file's name."""


def media_types(*starts: str) -> tuple[str, ...]:
    """The known types that start with any of these."""
    return tuple(kind for kind in dict.fromkeys(MEDIA_TYPES.values()) if kind.startswith(starts))


TEXTS = media_types("text/", "application/json")
OFFICE = media_types("application/vnd.", "application/msword", "application/rtf")


def _type_of(name: str | None) -> str | None:
    return MEDIA_TYPES.get(os.path.splitext(name or "")[1][1:].lower())


class File(_Block, frozen=True, tag="file"):
    """A file for the model, or one that it made. It has base64 `data`, or a `url` that nessi never fetches."""

    type: ClassVar[Literal["file"]] = "file"
    data: str = field(default_factory=str)
    media_type: str = field(default_factory=str)
    filename: str | None = None
    url: str | None = None

    def __post_init__(self) -> None:
        texts = self.data, self.media_type, self.filename or "", self.url or ""
        if not all(isinstance(each, str) for each in texts):
            raise TypeError("A File is made of strings. For bytes, use File.from_bytes().")
        if self.url is None:
            if not self.media_type:
                raise ValueError("A File needs data and its media_type, or a url.")
        elif self.data or not self.url.lower().startswith(("https://", "http://", "gs://", "s3://")):
            raise ValueError("A File's url stands in place of its data, and is https, http, gs or s3.")
        elif not self.media_type:
            found = _type_of(self.filename) or _type_of(re.split("[?#]", self.url)[0])
            if not found:
                raise ValueError("The url does not tell what kind of file it is. Pass media_type=.")
            force_setattr(self, "media_type", found)

    @classmethod
    def from_url(cls, url: str, media_type: str | None = None, filename: str | None = None) -> Self:
        """Refer to a file that the vendor fetches. Without `media_type`, the ending of its name gives the type."""
        return cls("", media_type or "", filename, url)

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str | None = None, filename: str | None = None) -> Self:
        """Make a file from its content. Raises `ValueError` if it is empty, too large or of no known type.

        An image or a PDF is recognised by its first bytes, which overrule `media_type`, because vendors refuse
        a mislabelled file. Any other file needs `media_type`, or a `filename` with a known ending.
        """
        name = filename or "The file"
        if not content:
            raise ValueError(f"{name} is empty.")
        if len(content) > FILE_BYTES:
            raise ValueError(f"{name} is larger than the limit of {FILE_BYTES // MB} MB.")
        label = None if media_type in _MARKS else media_type
        found = next((kind for kind, (at, mark) in _MARKS.items() if content.startswith(mark, at)), label)
        if not found and _type_of(filename) not in _MARKS:
            found = _type_of(filename)
        if not found:
            raise ValueError(
                f"{name} is not a PNG, JPEG, GIF, WebP or PDF file, nor named like text, Office, audio or video. "
                "Pass text as a string, or name another type with media_type=."
            )
        return cls(base64.b64encode(content).decode(), found, filename)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file from disk. Its type is found as in `from_bytes`."""
        with open(path, "rb") as file:
            return cls.from_bytes(file.read(FILE_BYTES + 1), media_type, os.path.basename(path))

    def __repr__(self) -> str:
        if self.url:
            return f"File({self.url!r}, {self.media_type!r}, {self.filename!r})"
        return f"File(<{len(self.data) * 3 // 4} bytes>, {self.media_type!r}, {self.filename!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        return {"type": "is-instance", "cls": cls}


def is_text(media_type: str) -> bool:
    return media_type.startswith(("text/", "application/json", "application/xml"))


def text_of(file: File) -> str:
    """The content of a text file. Windows programs also write UTF-16 and code page 1252."""
    try:
        content = base64.b64decode(file.data)
    except ValueError:
        return "[This file is damaged.]"
    try:
        return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeError:
        return content.decode("cp1252", "replace")


def name_of(file: File) -> str:
    """A name whose ending fits the file's type. Some vendors need a name, and read the type from it."""
    ending = next((ending for ending, kind in MEDIA_TYPES.items() if kind == file.media_type), None)
    name = file.filename or "document"
    return name if not ending or _type_of(name) == file.media_type else f"{name}.{ending}"


def citation(url: object = None, title: object = None, quote: object = None) -> Citation:
    """A citation from whatever a vendor has sent. Anything but a string with content becomes None."""
    return Citation(*(each if each and isinstance(each, str) else None for each in (url, title, quote)))


Block = Text | Thinking | ToolCall | VendorBlock | File
"""Any part of an `AssistantMessage`."""
Part = str | Text | File
"""Any part of a `UserMessage`. A string counts as `Text`."""


@final
class UserMessage(Data, frozen=True, gc=False, tag_field="role", tag="user"):
    """What the user says: `UserMessage("Hi")`, or a list of strings, `Text`s and `File`s."""

    role: ClassVar[Literal["user"]] = "user"
    content: Sequence[Part]
    correction: bool = False
    """True if nessi wrote it, to ask the model to correct an invalid output. It is not the user's words."""

    def __post_init__(self) -> None:
        if type(self.content) is not list:
            parts = [Text(self.content)] if isinstance(self.content, str) else list(self.content)
            force_setattr(self, "content", parts)

    @property
    def text(self) -> str:
        """Its texts, joined by blank lines."""
        texts = (part for part in self.content if not isinstance(part, File))
        return "\n\n".join(part if isinstance(part, str) else part.text for part in texts)


@final
class AssistantMessage(Data, frozen=True, gc=False, tag_field="role", tag="assistant"):
    """One reply of the model: text, thinking, tool calls and files, in the order that it wrote them."""

    role: ClassVar[Literal["assistant"]] = "assistant"
    content: Sequence[Block]
    model: str | None = None
    usage: Usage | None = None
    stop_reason: StopReason | None = None
    paused: bool = False
    """The vendor stopped in the middle of its turn, which goes on with the next request."""
    response_id: str | None = None
    """The vendor's id of the response."""
    response_model: str | None = None
    """The model that really answered, as the vendor names it. `model` is the one that was asked for."""
    agent_id: str | None = None
    """The agent that wrote it, in a team or a sub-agent."""

    @property
    def text(self) -> str:
        """The answer. Commentary that a model writes while it works is returned only if there is no other text."""
        answer: list[str] = []
        remarks: list[str] = []
        is_parted = False  # by a step of the vendor's
        for block in self.content:
            if type(block) is Text and block.text:
                texts = remarks if block.extra and block.extra.get("phase") == "commentary" else answer
                if is_parted and texts and not (texts[-1][-1].isspace() or block.text[0].isspace()):
                    texts.append("\n\n")
                texts.append(block.text)
                is_parted = False
            elif type(block) is VendorBlock:
                is_parted = True
        return "".join(answer or remarks)

    @property
    def citations(self) -> list[Citation]:
        """The sources that its texts cite, each once."""
        texts = (block for block in self.content if isinstance(block, Text))
        return list(dict.fromkeys(citation for text in texts for citation in text.citations))

    @property
    def files(self) -> list[File]:
        """The files that the model made."""
        return [block for block in self.content if isinstance(block, File)]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model asks for."""
        return [block for block in self.content if isinstance(block, ToolCall)]


class HistoricalResult(Data, frozen=True):
    """A stand-in for a result. The model sees `value` in every loop but the one that made the call."""

    origin_loop_id: str
    value: Any


@final
class ToolResultMessage(Data, frozen=True, gc=False, tag_field="role", tag="tool_result"):
    """The result of the call `call_id`. `result` is plain JSON data, and any files are in `files`."""

    role: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str
    result: Any = field(default_factory=lambda: None)
    is_error: bool = field(default_factory=bool)
    historical_result: HistoricalResult | None = None
    files: Sequence[File] = ()
    edited_args: dict[str, Any] | None = None
    """What the tool was really given, if its approver changed the arguments."""
    approval_reason: str | None = None
    """What the approver said when approving the call. The model is told this beside the result."""

    @property
    def text(self) -> str:
        """The result as text: a string as it is, and anything else as JSON."""
        return result_text(self.result)


def result_text(result: Any) -> str:
    """A tool's result as the model reads it: a string as it is, and anything else as JSON."""
    return result if isinstance(result, str) else encode(result).decode()


Message = UserMessage | AssistantMessage | ToolResultMessage
"""Any message of a conversation. Tell them apart with `isinstance`, or by `role`."""
