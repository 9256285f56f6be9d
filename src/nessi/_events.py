"""The events that a loop adds to those of a model request, and the answers that it takes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

from msgspec import field

from ._aggregate import Aggregate
from ._base.json import Data
from .ai import AssistantMessage, BaseEvent, File, Issue, StreamEvent

if TYPE_CHECKING:
    import typing_extensions

    Output = typing_extensions.TypeVar("Output", covariant=True, default=Any)
else:
    Output = TypeVar("Output", covariant=True)

_MaybeNone: TypeAlias = Any  # type checkers cannot tell from `reason="stop"` that there is an output

EndReason: TypeAlias = Literal[
    "stop", "paused", "aborted", "max_turns", "no_credits", "context_overflow", "error"
]
RequestKind: TypeAlias = Literal["approval", "client_tool", "custom_approval"]


class LoopStart(BaseEvent, frozen=True, tag="loop_start"):
    type: ClassVar[Literal["loop_start"]] = "loop_start"


class TurnStart(BaseEvent, frozen=True, tag="turn_start"):
    """A `resumed` turn makes no model request: it finishes the calls that were left open."""

    type: ClassVar[Literal["turn_start"]] = "turn_start"
    resumed: bool = False


class ToolExecutionStart(BaseEvent, frozen=True, tag="tool_execution_start"):
    """The loop has come to this call. Its arguments are not checked yet, nor is it approved."""

    type: ClassVar[Literal["tool_execution_start"]] = "tool_execution_start"
    call_id: str
    name: str
    args: dict[str, Any]


class ToolActionRequest(BaseEvent, frozen=True, tag="tool_action_request"):
    """Answer `client_tool` with a `ToolResult`, and the others with an `ApprovalResponse`."""

    type: ClassVar[Literal["tool_action_request"]] = "tool_action_request"
    kind: RequestKind
    call_id: str
    name: str
    args: dict[str, Any]
    message: str | None = None
    approver: str | None = None
    """The tool's label for who should answer."""
    via: Sequence[str] = ()
    """For a sub-agent's request: the calls that it runs in, outermost first."""


class ToolProgress(BaseEvent, frozen=True, tag="tool_progress"):
    type: ClassVar[Literal["tool_progress"]] = "tool_progress"
    call_id: str
    name: str
    data: Any


class ToolExecutionEnd(BaseEvent, frozen=True, tag="tool_execution_end"):
    """A `paused` call is left open, without a result."""

    type: ClassVar[Literal["tool_execution_end"]] = "tool_execution_end"
    call_id: str
    name: str
    result: Any = None
    is_error: bool = field(default_factory=bool)
    paused: bool = False
    files: Sequence[File] = ()


class TurnEnd(BaseEvent, frozen=True, tag="turn_end"):
    type: ClassVar[Literal["turn_end"]] = "turn_end"
    message: AssistantMessage | None = None


class SteerApplied(BaseEvent, frozen=True, tag="steer_applied"):
    type: ClassVar[Literal["steer_applied"]] = "steer_applied"
    message: str
    id: str | None = None


class CompactionStart(BaseEvent, frozen=True, tag="compaction_start"):
    type: ClassVar[Literal["compaction_start"]] = "compaction_start"


class CompactionEnd(BaseEvent, frozen=True, tag="compaction_end"):
    """`summary` is None where the history stays as it was."""

    type: ClassVar[Literal["compaction_end"]] = "compaction_end"
    summary: str | None = None


class OutputDelta(BaseEvent, frozen=True, tag="output_delta"):
    """`partial` is the output's JSON data so far, not validated. Each replaces the one before."""

    type: ClassVar[Literal["output_delta"]] = "output_delta"
    partial: Any


class HandedOver(BaseEvent, frozen=True, tag="handed_over"):
    """The agent with the id `to` has the conversation from the next turn on."""

    type: ClassVar[Literal["handed_over"]] = "handed_over"
    to: str


class SubAgentEvent(BaseEvent, frozen=True, tag="sub_agent_event"):
    """An event of a loop that runs inside the call `call_id` to the tool `name`."""

    type: ClassVar[Literal["sub_agent_event"]] = "sub_agent_event"
    call_id: str
    name: str
    event: "Event"


class LoopEnd(BaseEvent, Generic[Output], frozen=True, tag="loop_end"):
    type: ClassVar[Literal["loop_end"]] = "loop_end"
    reason: EndReason
    aggregate: Aggregate
    text: str
    pending: Sequence[ToolActionRequest]
    undelivered: Sequence[str]
    error: Issue | None = None
    """The issue that ended the loop, if one did."""
    output: Output | _MaybeNone = None
    """After a `stop`: the typed answer, or the result of a tool that has `ends_loop`. Otherwise None."""


EarlierEvent: TypeAlias = (
    StreamEvent
    | LoopStart
    | TurnStart
    | ToolExecutionStart
    | ToolActionRequest
    | ToolProgress
    | ToolExecutionEnd
    | TurnEnd
    | SteerApplied
    | CompactionStart
    | CompactionEnd
    | OutputDelta
    | HandedOver
    | SubAgentEvent
)
Event: TypeAlias = EarlierEvent | LoopEnd


class ApprovalResponse(Data, frozen=True, tag="approval_response", forbid_unknown_fields=True):
    """`args` replace the call's arguments, and `by` says who answered.

    Unknown keys in its JSON are refused, since one may be a condition of the approval.
    """

    type: ClassVar[Literal["approval_response"]] = "approval_response"
    call_id: str
    approved: bool
    reason: str | None = None
    args: dict[str, Any] | None = None
    by: str | None = None


class ToolResult(Data, frozen=True, tag="tool_result", forbid_unknown_fields=True):
    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    result: Any = field(default_factory=lambda: None)
    is_error: bool = False
    files: Sequence[File] = ()


Answer: TypeAlias = ApprovalResponse | ToolResult


class Steer(Data, frozen=True):
    """A steering message. One whose `id` is in the conversation already is skipped."""

    text: str
    id: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.id, str | None):
            raise TypeError("The text and the id of a steering message are strings.")
