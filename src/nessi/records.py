"""The stored format: a conversation is a list of these records. docs/stored-format.md describes it."""

from collections.abc import Sequence
from typing import Any, Literal, final

from msgspec import Struct, field

from ._events import Answer, EndReason, ToolActionRequest, ToolResult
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
"""The newest stored format that this version of nessi can read."""

Correction = Literal["invalid", "missing", "afresh"]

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


class _Record(Struct, kw_only=True, gc=False, rename="camel", omit_defaults=True):
    v: int = field(default_factory=lambda: 1)
    """The lowest format that can read it."""
    at: float = 0
    """When it was written, in seconds since 1970."""
    writer: str = ""
    """A random id for each run. After a failed write, the run uses it to check whether its record was saved."""
    issues: Sequence[Issue] = ()
    """The issues that were reported since the previous record."""


@final
class Imported(_Record, tag="imported"):
    """History that was kept elsewhere. It can only be a conversation's first record."""

    messages: Sequence[Message]


@final
class LoopStarted(_Record, tag="loop_started"):
    """A loop begins, and supersedes the one before. Resuming a loop writes no such record."""

    loop_id: str
    input: UserMessage | None = None
    middleware: int = 0
    """How many `input` hooks its steering must pass."""
    has_deps: bool = False
    """It was given `deps`, which are not stored."""


class LeftOut(Struct, frozen=True):
    """What requests to `model` leave out from now on. An index of -n names the nth summary."""

    model: str
    omissions: Sequence[Omission]


@final
class Replied(_Record, tag="replied"):
    """The outcome of one turn's model request, with its retries. It opens the calls in `message`."""

    message: AssistantMessage | None = None
    usage: Usage | None = None
    generation_ms: float = 0
    left_out: LeftOut | None = None


@final
class Asked(_Record, tag="asked"):
    """A call waits for an answer to `request`."""

    call_id: str
    position: int
    """0 for what a call needs before it starts; a running tool's questions count from 1."""
    request: ToolActionRequest
    middleware: int = 0
    """How many hooks its answer must pass: `call` for a client's result, `input` for an approver's words."""
    parameters: dict[str, Any] | None = None
    """For an approval: the tool's JSON Schema, unless it is large. `store.push` checks edited arguments with it."""


@final
class Answered(_Record, tag="answered"):
    """The answer to a request of the call `call_id`. The first answer counts."""

    call_id: str
    answer: Answer
    token: str | None = None
    """A random id from `store.push`, which uses it to check whether its own answer was the one stored."""


@final
class CallStarted(_Record, tag="call_started"):
    """Written before a tool runs. If no `CallFinished` follows, the tool may have run."""

    call_id: str


@final
class CallFinished(_Record, tag="call_finished"):
    """A call's result, which closes the call for good."""

    message: ToolResultMessage
    ends_loop: bool = False
    """The result is the loop's output, and the loop stops after this turn."""


@final
class Steered(_Record, tag="steered"):
    """A user message in the middle of a loop. Without text, it notes the id of one that middleware refused."""

    text: str
    id: str | None = None
    correction: Correction | None = None
    """Set if nessi wrote the message, to ask the model for a valid output."""


@final
class Compacted(_Record, tag="compacted"):
    """`summary` stands for the messages before index `end`. Without one, only the cost is recorded."""

    loop_id: str
    summary: str | None = None
    end: int = 0
    usage: Usage | None = None


@final
class LoopEnded(_Record, tag="loop_ended"):
    """A loop has ended. It can be resumed unless `reason` is `stop`, `max_turns` or `aborted`."""

    reason: EndReason | Literal["cancelled"]
    undelivered: Sequence[str] = ()
    """Steering that the loop did not apply."""
    output: Any = None
    """The typed output, as JSON data."""
    complaint: str | None = None
    """What was wrong with an output that the loop gave up on."""


@final
class Rewound(_Record, tag="rewound"):
    """The loop `loop_id` and all later ones leave the history. Their records stay in the log."""

    loop_id: str


@final
class HandOver(_Record, tag="hand_over"):
    """The team member whose `agent_id` is `to` takes over the conversation."""

    to: str


@final
class Nested(_Record, tag="nested"):
    """A record of the sub-agent that the open call `call_id` has started as its `position`th."""

    call_id: str
    position: int
    record: Record


Record = (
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
"""One entry of a conversation's log. Read and write it with `nessi.from_json` and `nessi.to_json`."""


_BLOCKS_OF_FORMAT_1 = frozenset({Text, Thinking, ToolCall})


def lowest_format(record: Record) -> int:
    """Format 1 ignores keys that it does not know, so a record also needs 2 if that would change its meaning."""
    # Comparing types with `is` costs a fraction of a `match` on these classes.
    if type(record) is Replied:
        is_old = not record.message or _fits_format_1(record.message)
    elif type(record) is CallFinished:
        is_old = not record.ends_loop and _fits_format_1(record.message)
    elif type(record) in (CallStarted, LoopEnded, Compacted, Rewound):
        is_old = True
    elif type(record) is LoopStarted:
        is_old = not record.input or _fits_format_1(record.input)
    elif type(record) is Imported:
        is_old = all(map(_fits_format_1, record.messages))
    elif type(record) is Asked:
        is_old = record.request.approver is None
    elif type(record) is Answered:
        answer = record.answer
        if isinstance(answer, ToolResult):
            is_old = not _has_url(answer.files)
        else:
            is_old = answer.args is None and answer.by is None
    else:
        is_old = type(record) is Steered and bool(record.text) and not record.correction
    return 1 if is_old else 2


def _fits_format_1(message: Message) -> bool:
    if message.role == "assistant":
        return _BLOCKS_OF_FORMAT_1.issuperset(map(type, message.content))
    parts = message.files if message.role == "tool_result" else message.content
    return not (parts and _has_url(parts))


def _has_url(parts: Sequence[object]) -> bool:
    return any(type(part) is File and part.url for part in parts)
