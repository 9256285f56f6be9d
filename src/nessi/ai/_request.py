"""What a provider is asked, what it answers, and what it charges."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from .._base.json import encode
from ._events import Issue
from ._messages import (
    AssistantMessage,
    File,
    Message,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    VendorBlock,
    is_text,
)

CHARS_PER_TOKEN = 4
_TOKENS_PER_FILE = 1500


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class VendorTool(Struct, frozen=True):
    """A tool that the vendor runs. `definition` is added to the request's tools as it is written."""

    definition: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not (isinstance(self.definition, Mapping) and self.definition):
            raise TypeError("A VendorTool is made of the vendor's definition, which is a dict.")
        force_setattr(self, "definition", dict(self.definition))

    @property
    def name(self) -> str:
        """The name or the type in the definition, or else its first key."""
        given = self.definition
        return str(given.get("name") or given.get("type") or next(iter(given)))


class CommonTool(VendorTool, frozen=True):
    """A tool that several vendors have. Each adapter sends its own form of it."""


def web_search() -> VendorTool:
    """The vendor's own web search. The sources of an answer are its `citations`."""
    return CommonTool({"name": "web_search"})


def code_execution() -> VendorTool:
    """Lets the model run code in the vendor's sandbox."""
    return CommonTool({"name": "code_execution"})


class ResponseFormat(Struct, frozen=True):
    """Asks for an answer that fits a JSON Schema. `name` labels it for vendors that want a name."""

    schema: dict[str, Any]
    name: str = "output"


class RequestOptions(TypedDict, total=False):
    """The keywords of a provider's `stream()` and `complete()`. `Options` describes them."""

    system_prompt: str | None
    tools: Sequence[ToolSpec | VendorTool]
    response_format: ResponseFormat | None
    temperature: float | None
    max_output_tokens: int | None
    reasoning_effort: str | None
    extra_body: Mapping[str, Any] | None
    tool_choice: str | None


class Options(Struct, frozen=True):
    """The settings of a request. What is None is left to the adapter and the vendor."""

    system_prompt: str | None = None
    tools: Sequence[ToolSpec | VendorTool] = ()
    response_format: ResponseFormat | None = None
    temperature: float | None = None
    max_output_tokens: int | None = None
    reasoning_effort: str | None = None
    """"none", "minimal", "low", "medium", "high", "xhigh" or "max". Each adapter maps it to its vendor."""
    extra_body: Mapping[str, Any] | None = None
    """Merged into the request's JSON body. A value of None removes that key."""
    tool_choice: str | None = None
    """"auto", "required", "none" or a tool's name."""

    @property
    def functions(self) -> list[ToolSpec]:
        """The tools that the program runs."""
        return [tool for tool in self.tools if not isinstance(tool, VendorTool)]


class Request(Options, frozen=True, kw_only=True):
    """The messages and the options of one model request. It is immutable; use `replace` to change it."""

    messages: Sequence[Message]
    new_messages: int = 1
    """How many of the last messages are new input. Recovery from a refusal never leaves them out."""

    conversation: str | None = None
    """A random key that is the same in all requests of a conversation, for vendors' caches."""

    @property
    def new_from(self) -> int:
        """The index in `messages` at which the new input starts."""
        return max(len(self.messages) - self.new_messages, 0)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed. Old messages that stay the same are not encoded again."""
        return replace(self, **changes)


class Completion(Struct, frozen=True):
    """The outcome of a request: the model's message, what it used, and why it ended."""

    message: AssistantMessage
    usage: Usage
    """Retries included."""
    finish_reason: StopReason
    issues: Sequence[Issue] = ()
    """The calls that are not in the message, because they were cut off or malformed."""
    refusal: str | None = None
    """Why the model declined to answer, if it did. `finish_reason` is then "error"."""

    @property
    def text(self) -> str:
        """The text of `message`."""
        return self.message.text


class Rates(Struct, frozen=True):
    """Credits per token. Cached tokens cost as much as other input unless they have a rate of their own."""

    input: float = 1
    output: float = 1
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None

    def price(self, usage: Usage) -> float:
        """The credits that these tokens cost."""
        write = self.input if self.cache_write is None else self.cache_write
        return (
            max(usage.input - usage.cache_read - usage.cache_write, 0) * self.input
            + usage.cache_read * (self.input if self.cache_read is None else self.cache_read)
            + (usage.cache_write - usage.cache_write_1h) * write
            + usage.cache_write_1h * (write if self.cache_write_1h is None else self.cache_write_1h)
            + usage.output * self.output
        )

    def _of_model(self, model: str) -> Rates:
        """The rates for a part of a request that the vendor handed to another model."""
        return self


def has_file(messages: Sequence[Message], media_type: str) -> bool:
    """Whether any message has a file whose type starts with `media_type`."""
    for message in messages:
        for part in message.files if type(message) is ToolResultMessage else message.content:
            if type(part) is File and part.media_type.startswith(media_type):
                return True
    return False


def estimate_tokens(messages: Iterable[Message], options: Options | None = None) -> int:
    """A rough count of the tokens in these messages and options, at four characters a token."""
    chars = len(options.system_prompt or "") + len(encode(options.tools)) if options else 0
    files = 0
    for message in messages:
        chars += 4 * CHARS_PER_TOKEN  # role and separators
        if isinstance(message, ToolResultMessage):
            chars += len(message.text)
            files += len(message.files)
            continue
        for part in message.content:
            match part:
                case str(text) | Text(text=text) | Thinking(thinking=text):
                    chars += len(text)
                case ToolCall():
                    chars += len(part.name) + len(encode(part.args))
                case VendorBlock():
                    chars += len(encode(part.data)) // 4  # most of it is encrypted, or not for the model
                case File() if part.data and is_text(part.media_type):
                    chars += len(part.data) * 3 // 4
                case File():
                    files += 1
    return chars // CHARS_PER_TOKEN + files * _TOKENS_PER_FILE
