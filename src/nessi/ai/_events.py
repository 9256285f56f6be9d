"""The events of one model request. A loop passes them on with its own fields filled in."""

from typing import ClassVar, Literal, TypedDict

from msgspec import field

from .._base.json import Data
from ._messages import Block, StopReason, Usage

BlockKind = Literal["text", "thinking", "tool_call", "vendor", "file"]
"""The kind of a block in a reply."""
IssueKind = Literal[
    "provider_error",
    "timeout",
    "malformed_tool_call",
    "cancelled_tool_call",
    "tool_execution_error",
    "tool_historical_result_error",
    "runtime_error",
]
"""The broad class of an `Issue`. Its `reason` says more."""
REJECTED_CALL = ("malformed_tool_call", "cancelled_tool_call")
"""The kinds of issue that stand for a call which never runs."""


class Issue(Data, frozen=True):
    """Something that went wrong during a run. `message` is for people; programs match on `kind` and `reason`."""

    kind: IssueKind
    message: str
    retryable: bool = field(default_factory=bool)
    """Whether the same request may pass later."""
    reason: str | None = None
    status: int | None = None
    """The HTTP status, if there was one."""
    context_overflow: bool = False
    """Whether the request was too long for the model."""
    scope: Literal["connect", "first_byte", "silence", "progress", "tool"] | None = None
    """For a timeout: which limit ran out."""
    call_id: str | None = None
    name: str | None = None
    """The name of the tool whose call it concerns."""


class BaseEvent(Data, frozen=True, kw_only=True):
    """The fields that say which agent, loop and turn an event belongs to. Outside a loop they are None."""

    agent_id: str | None = None
    loop_id: str | None = None
    turn_id: str | None = None
    turn_index: int | None = None


class BlockStart(BaseEvent, frozen=True, tag="block_start"):
    """The model begins a block of its reply. For a tool call, `call_id` and `name` say which."""

    type: ClassVar[Literal["block_start"]] = "block_start"
    block_id: str
    index: int
    """The block's position in the reply."""
    kind: BlockKind
    call_id: str | None = None
    name: str | None = None


# It holds only text and numbers, and a stream of them need not wake the garbage collector.
class BlockDelta(BaseEvent, frozen=True, tag="block_delta", gc=False):
    """More of a block: a piece of text, of thinking, or of the JSON of a call's arguments."""

    type: ClassVar[Literal["block_delta"]] = "block_delta"
    block_id: str
    kind: BlockKind
    delta: str


class BlockEnd(BaseEvent, frozen=True, tag="block_end"):
    """A block is complete. `block` is None for a call or a vendor's block that was cut off or malformed."""

    type: ClassVar[Literal["block_end"]] = "block_end"
    block_id: str
    index: int
    block: Block | None = None


class UsageEvent(BaseEvent, frozen=True, tag="usage"):
    """The tokens that a request used, its retries included, and why its reply ended."""

    type: ClassVar[Literal["usage"]] = "usage"
    usage: Usage
    finish_reason: StopReason | None = None


class Retry(BaseEvent, frozen=True, tag="retry"):
    """Attempt number `attempt` failed, and another follows in `delay` seconds. Discard its blocks."""

    type: ClassVar[Literal["retry"]] = "retry"
    attempt: int
    delay: float
    issue: Issue


class IssueEvent(BaseEvent, frozen=True, tag="issue"):
    """Reports an `Issue`."""

    type: ClassVar[Literal["issue"]] = "issue"
    issue: Issue


StreamEvent = BlockStart | BlockDelta | BlockEnd | UsageEvent | Retry | IssueEvent
"""Any event of a provider's stream."""


class Scope(TypedDict, total=False):
    """The fields that say which loop and turn an event belongs to."""

    agent_id: str | None
    loop_id: str | None
    turn_id: str | None
    turn_index: int | None
