"""The stored format: a conversation is a list of these records. docs/stored-format.md describes it."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct, field

from ._events import Answer, EndReason, ToolActionRequest
from .ai import AssistantMessage, Issue, Message, ToolResultMessage, Usage, UserMessage
from .ai._for_loops import Omission

FORMAT_VERSION = 1

__all__ = [
    "FORMAT_VERSION",
    "Answered",
    "Asked",
    "CallFinished",
    "CallStarted",
    "Compacted",
    "Imported",
    "LeftOut",
    "LoopEnded",
    "LoopStarted",
    "Omission",
    "Record",
    "Replied",
    "Rewound",
    "Steered",
]


class _Record(Struct, kw_only=True, rename="camel", omit_defaults=True):
    v: int = field(default_factory=lambda: FORMAT_VERSION)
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


class Answered(_Record, tag="answered"):
    call_id: str
    answer: Answer


class CallStarted(_Record, tag="call_started"):
    call_id: str


class CallFinished(_Record, tag="call_finished"):
    message: ToolResultMessage


class Steered(_Record, tag="steered"):
    text: str
    id: str | None = None


class Compacted(_Record, tag="compacted"):
    """`summary` stands for the messages before index `end`. Without one, only the cost is recorded."""

    loop_id: str
    summary: str | None = None
    end: int = 0
    usage: Usage | None = None


class LoopEnded(_Record, tag="loop_ended"):
    reason: EndReason | Literal["cancelled"]
    undelivered: Sequence[str] = ()


class Rewound(_Record, tag="rewound"):
    loop_id: str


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
)
