"""The events that a loop adds to those of a model request, and the answers that it takes."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

from msgspec import field

from ._aggregate import Aggregate
from ._base.json import Data
from .ai import AssistantMessage, BaseEvent, File, Issue, StreamEvent

Output = TypeVar("Output", covariant=True, default=Any)

# Type checkers cannot tell from `reason="stop"` that there is an output, so `| None` would demand a needless
# check. A union with `Any` still reports a wrong use of the output itself.
type _MaybeNone = Any

EndReason = Literal["stop", "paused", "aborted", "max_turns", "no_credits", "context_overflow", "error"]
"""Why a loop ended. Only `stop` means that the model has given its answer."""
RequestKind = Literal["approval", "client_tool", "custom_approval"]


class LoopStart(BaseEvent, frozen=True, tag="loop_start"):
    """The first event of every loop, also of one that is resumed."""

    type: ClassVar[Literal["loop_start"]] = "loop_start"


class TurnStart(BaseEvent, frozen=True, tag="turn_start"):
    """A turn begins: one model request, and then the tool calls in its reply.

    A `resumed` turn makes no request. It finishes the calls that a pause or a crash left open.
    """

    type: ClassVar[Literal["turn_start"]] = "turn_start"
    resumed: bool = False


class ToolExecutionStart(BaseEvent, frozen=True, tag="tool_execution_start"):
    """The loop has come to this call. Its arguments have not been checked yet, and it has not been approved."""

    type: ClassVar[Literal["tool_execution_start"]] = "tool_execution_start"
    call_id: str
    name: str
    args: dict[str, Any]


class ToolActionRequest(BaseEvent, frozen=True, tag="tool_action_request"):
    """A call waits for the application. Answer with `loop.push()` or `store.push()`, giving this `call_id`.

    Answer the kind `client_tool` with a `ToolResult`. Answer `approval` (before a tool starts) and
    `custom_approval` (a running tool's question) with an `ApprovalResponse`.
    """

    type: ClassVar[Literal["tool_action_request"]] = "tool_action_request"
    kind: RequestKind
    call_id: str
    name: str
    args: dict[str, Any]
    message: str | None = None
    """The question of a `custom_approval`."""
    approver: str | None = None
    """The tool's label for who should answer."""
    via: Sequence[str] = ()
    """For a sub-agent's request: the calls that it runs in, outermost first."""


class ToolProgress(BaseEvent, frozen=True, tag="tool_progress"):
    """A running tool has called `ctx.progress(data)`. Progress is not stored."""

    type: ClassVar[Literal["tool_progress"]] = "tool_progress"
    call_id: str
    name: str
    data: Any


class ToolExecutionEnd(BaseEvent, frozen=True, tag="tool_execution_end"):
    """A call has ended, and its result is stored. If `paused` is true, the call stays open and has no result yet."""

    type: ClassVar[Literal["tool_execution_end"]] = "tool_execution_end"
    call_id: str
    name: str
    result: Any = None
    is_error: bool = field(default_factory=bool)
    paused: bool = False
    files: Sequence[File] = ()


class TurnEnd(BaseEvent, frozen=True, tag="turn_end"):
    """A turn has ended. `message` is the model's stored reply, or None if there was none."""

    type: ClassVar[Literal["turn_end"]] = "turn_end"
    message: AssistantMessage | None = None


class SteerApplied(BaseEvent, frozen=True, tag="steer_applied"):
    """A steering message has been added to the history, so the model's next request has it."""

    type: ClassVar[Literal["steer_applied"]] = "steer_applied"
    message: str
    id: str | None = None


class CompactionStart(BaseEvent, frozen=True, tag="compaction_start"):
    """The compactor has begun to summarise the older messages."""

    type: ClassVar[Literal["compaction_start"]] = "compaction_start"


class CompactionEnd(BaseEvent, frozen=True, tag="compaction_end"):
    """The compactor has finished. `summary` is None if the history stays as it was."""

    type: ClassVar[Literal["compaction_end"]] = "compaction_end"
    summary: str | None = None


class OutputDelta(BaseEvent, frozen=True, tag="output_delta"):
    """More of the typed output has arrived. `partial` is all its JSON data so far, and is not validated."""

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
    event: Event


class LoopEnd(BaseEvent, Generic[Output], frozen=True, tag="loop_end"):
    """The last event of every loop, and what awaiting a loop gives. Look at `reason` first."""

    type: ClassVar[Literal["loop_end"]] = "loop_end"
    reason: EndReason
    aggregate: Aggregate
    """What the loop did and used, including the parts before a pause."""
    text: str
    """The text of the model's last reply."""
    pending: Sequence[ToolActionRequest]
    """The requests that wait for an answer."""
    undelivered: Sequence[str]
    """Steering messages that came too late to reach the model."""
    error: Issue | None = None
    """The issue that ended the loop, if one did."""
    output: Output | _MaybeNone = None
    """After a `stop`: the typed answer, or the result of a tool that has `ends_loop`. Otherwise None."""


EarlierEvent = (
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
Event = EarlierEvent | LoopEnd
"""Any event of a loop. Tell them apart with `match`, `isinstance` or their `type`."""


class ApprovalResponse(Data, frozen=True, tag="approval_response", forbid_unknown_fields=True):
    """The answer to a request for approval.

    Unknown keys in its JSON are refused, because one of them might be a condition of the approval.
    """

    type: ClassVar[Literal["approval_response"]] = "approval_response"
    call_id: str
    approved: bool
    reason: str | None = None
    """A comment for the model, with an approval or a denial."""
    args: dict[str, Any] | None = None
    """Arguments that replace all of the model's."""
    by: str | None = None
    """Who answered, for the audit trail."""


class ToolResult(Data, frozen=True, tag="tool_result", forbid_unknown_fields=True):
    """The application's answer to a call of a client tool. With `is_error`, the model is told that it failed."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    result: Any = field(default_factory=lambda: None)
    is_error: bool = False
    files: Sequence[File] = ()


Answer = ApprovalResponse | ToolResult
"""What answers a `ToolActionRequest`."""


class Steer(Data, frozen=True):
    """A message for a running loop. If the conversation already has one with this `id`, it is skipped."""

    text: str
    id: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.id, str | None):
            raise TypeError("The text and the id of a steering message are strings.")
