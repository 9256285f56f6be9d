"""The stored format: a conversation is a list of these records. docs/stored-format.md describes it."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from ._events import Answer, ApprovalResponse, EndReason, ToolActionRequest, ToolResult
from .ai import (
    AssistantMessage,
    File,
    Issue,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from .ai._for_loops import Omission

FORMAT_VERSION = 2

Correction: TypeAlias = Literal["invalid", "missing", "afresh"]

__all__ = [
    "FORMAT_VERSION",
    "Answered",
    "Asked",
    "CallFinished",
    "CallStarted",
    "Compacted",
    "HandOver",
    "Imported",
    "LeftOut",
    "LoopEnded",
    "LoopStarted",
    "Nested",
    "Omission",
    "Record",
    "Replied",
    "Rewound",
    "Steered",
]


class _Record(Struct, kw_only=True, rename="camel", omit_defaults=True):
    v: int = field(default_factory=lambda: 1)
    """The lowest format that can read it."""
    at: float = 0
    """Seconds since 1970."""
    writer: str = ""
    """A random id for each run. After a failed write, the run uses it to check whether its record was saved."""
    issues: Sequence[Issue] = ()
    """Those reported since the record before."""


class Imported(_Record, tag="imported"):
    messages: Sequence[Message]


class LoopStarted(_Record, tag="loop_started"):
    loop_id: str
    input: UserMessage | None = None
    middleware: int = 0
    """How many `input` hooks its steering must pass."""


class LeftOut(Struct, frozen=True):
    """What requests to `model` leave out from now on. An index of -n names the nth summary."""

    model: str
    omissions: Sequence[Omission]


class Replied(_Record, tag="replied"):
    """One turn's model request, with its retries."""

    message: AssistantMessage | None = None
    usage: Usage | None = None
    generation_ms: float = 0
    left_out: LeftOut | None = None


class Asked(_Record, tag="asked"):
    call_id: str
    position: int
    """0 for what a call needs before it starts; a running tool's questions count from 1."""
    request: ToolActionRequest
    middleware: int = 0
    """How many hooks its answer must pass: `call` for a client's result, `input` for an approver's words."""
    parameters: dict[str, Any] | None = None
    """For an approval: the tool's JSON Schema, unless it is large. `store.push` checks edited arguments with it."""


class Answered(_Record, tag="answered"):
    call_id: str
    answer: Answer
    token: str | None = None
    """Set by `store.push`, which so tells its own answer from a rival's equal one."""


class CallStarted(_Record, tag="call_started"):
    call_id: str


class CallFinished(_Record, tag="call_finished"):
    message: ToolResultMessage
    ends_loop: bool = False


class Steered(_Record, tag="steered"):
    """Without text, it notes the id of a message that middleware has refused."""

    text: str
    id: str | None = None
    correction: Correction | None = None
    """Set if nessi wrote it, because of the output."""


class Compacted(_Record, tag="compacted"):
    """`summary` stands for the messages before index `end`. Without one, only the cost is recorded."""

    loop_id: str
    summary: str | None = None
    end: int = 0
    usage: Usage | None = None


class LoopEnded(_Record, tag="loop_ended"):
    reason: EndReason | Literal["cancelled"]
    undelivered: Sequence[str] = ()
    output: Any = None
    """As JSON data."""
    complaint: str | None = None
    """Against an output that the loop gave up on."""


class Rewound(_Record, tag="rewound"):
    loop_id: str


class HandOver(_Record, tag="hand_over"):
    to: str


class Nested(_Record, tag="nested"):
    """A record of the sub-agent that the open call `call_id` has started as its `position`th."""

    call_id: str
    position: int
    record: "Record"


Record: TypeAlias = (
    Imported
    | LoopStarted
    | Replied
    | Asked
    | Answered
    | CallStarted
    | CallFinished
    | Steered
    | Compacted
    | LoopEnded
    | Rewound
    | HandOver
    | Nested
)


_BLOCKS_OF_FORMAT_1 = frozenset({Text, Thinking, ToolCall})


def lowest_format(record: Record) -> int:
    """Format 1 passes over keys that it does not know, so 2 is also needed where that would change the meaning."""
    match record:
        case CallStarted() | LoopEnded() | Compacted() | Rewound():
            is_old = True
        case Replied(message=message) | LoopStarted(input=message):
            is_old = not message or _fits_format_1(message)
        case CallFinished():
            is_old = not record.ends_loop and _fits_format_1(record.message)
        case Imported():
            is_old = all(map(_fits_format_1, record.messages))
        case Asked():
            is_old = record.request.approver is None
        case Answered(answer=ApprovalResponse() as answer):
            is_old = answer.args is None and answer.by is None
        case Answered(answer=ToolResult() as result):
            is_old = not any(file.url for file in result.files)
        case Steered():
            is_old = bool(record.text) and not record.correction
        case _:
            is_old = False
    return 1 if is_old else 2


def _fits_format_1(message: Message) -> bool:
    if isinstance(message, AssistantMessage):
        return _BLOCKS_OF_FORMAT_1.issuperset(map(type, message.content))
    parts = message.files if isinstance(message, ToolResultMessage) else message.content
    return not (parts and any(type(part) is File and part.url for part in parts))
