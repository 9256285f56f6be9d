"""The life of a tool call. Its records move it from state to state, and no other move is possible:

    new ──asked──▶ asked ──answered──▶ answered ──call_started──▶ started
     ├───answered, before it was asked───▶ │                         │ ▲  its own questions and answers,
     └───call_started, if it needs no answer ───────────────────────▶ └─┘  or a restart if it is idempotent

An approval whose edited arguments prove invalid is taken back by asking again.
`call_finished` ends it from any state, and for good. Two guarantees follow. There is no way from `asked` to
`started`, so a call that was put up for approval waits for it. And since the start is stored before the tool
runs, a call that is not `started` has certainly not run, and one that is may have.
"""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from .._base.json import scrub
from .._events import Answer, ApprovalResponse, ToolActionRequest, ToolResult
from ..ai import ToolCall, ToolResultMessage
from ..records import Answered, Asked, CallStarted

WITHHELD = "[withheld]"

type CallState = Literal["new", "asked", "answered", "started"]

_MOVES: dict[tuple[CallState, type], CallState] = {
    ("new", Asked): "asked",
    ("new", Answered): "answered",
    ("new", CallStarted): "started",
    ("asked", Answered): "answered",
    ("answered", Answered): "answered",  # the first answer counts
    ("answered", Asked): "asked",
    ("answered", CallStarted): "started",
    ("started", Asked): "started",
    ("started", Answered): "started",
    ("started", CallStarted): "started",
}


class OpenCall(Struct, eq=False):
    call: ToolCall
    idempotency_key: str
    state: CallState = "new"
    asked: dict[int, Asked] = {}
    """By position: 0 is what it needs before it starts."""
    answers: dict[str, Answer] = {}
    answer: Answer | None = None
    """To the call itself: its approval or denial, or a client tool's result."""
    edited_args: dict[str, Any] | None = None

    def apply(self, record: Asked | Answered | CallStarted) -> None:
        self.state = _MOVES[self.state, type(record)]
        if type(record) is CallStarted:
            return
        if type(record) is Asked:
            self.asked[record.position] = record
            if self.state == "asked":
                self.answers.clear()
        else:
            self.answers.setdefault(record.answer.call_id, record.answer)
        self.answer = answer = self.answers.get(self.call.id)
        approved_args = answer.args if isinstance(answer, ApprovalResponse) and answer.approved else None
        self.edited_args = None if approved_args == self.call.args else approved_args

    @property
    def to_run(self) -> ToolCall:
        return self.call if (args := self.edited_args) is None else replace(self.call, args=args)

    def with_approval(self, result: ToolResultMessage) -> ToolResultMessage:
        """The result of a call that has started, with its approver's edit and reason."""
        if not isinstance(self.answer, ApprovalResponse):
            return result
        reason = scrub(self.answer.reason or "").strip() or None
        return replace(result, edited_args=self.edited_args, approval_reason=reason)

    @property
    def is_denied(self) -> bool:
        return isinstance(answer := self.answer, ApprovalResponse) and not answer.approved

    @property
    def is_for_client(self) -> bool | None:
        """None until a request or an answer has settled it."""
        if self.answer:
            return isinstance(self.answer, ToolResult)
        return self.asked[0].request.kind == "client_tool" if 0 in self.asked else None

    @property
    def pending(self) -> list[ToolActionRequest]:
        return [asked.request for asked in self.asked.values() if asked.request.call_id not in self.answers]

    def takes(self, answer: Answer, tool_is_client: bool | None) -> bool:
        """`tool_is_client` is None for an unknown tool. An answer may come before the loop has asked for it."""
        is_result = isinstance(answer, ToolResult)
        for request in self.pending:
            if request.call_id == answer.call_id:
                if isinstance(answer, ApprovalResponse) and answer.approved and answer.args is not None:
                    return request.kind == "approval"  # a running tool's question has nothing to edit
                return is_result == (request.kind == "client_tool")
        return self.state == "new" and answer.call_id == self.call.id and is_result == tool_is_client


def hooks_needed(open_call: OpenCall, answer: Answer) -> int:
    """How many hooks must see this answer before it is stored, as noted when it was asked for."""
    if isinstance(answer, ApprovalResponse) and not (answer.reason or answer.args):
        return 0
    asked = open_call.asked.values()
    return max((each.middleware for each in asked if each.request.call_id == answer.call_id), default=0)


def withheld(answer: ApprovalResponse) -> ApprovalResponse | None:
    """What may be stored or shown of an answer that middleware has not seen."""
    if answer.approved and answer.args is not None:
        return None  # without its edit, it would approve something else
    return replace(answer, reason=answer.reason and WITHHELD, args=None)
