"""The events of a reply that is held back until the `reply` middleware has seen it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from .._base.copies import detached
from .._base.json import to_json
from .._tools.toolset import Toolset
from ..ai import (
    AssistantMessage,
    BlockDelta,
    BlockEnd,
    BlockStart,
    Issue,
    IssueEvent,
    Retry,
    StreamEvent,
    ToolCall,
)
from ..ai._for_loops import REJECTED_CALL, Scope


def without_reply(events: Iterable[StreamEvent], tools: Toolset) -> list[StreamEvent]:
    """The events of a request that may be shown before `reply` has returned."""
    return [
        replace(event, issue=unquoted(event.issue, tools)) if isinstance(event, IssueEvent | Retry) else event
        for event in events
        if not isinstance(event, BlockStart | BlockDelta | BlockEnd)
    ]


def unquoted(issue: Issue, tools: Toolset) -> Issue:
    """The issue without the model's words. `reply` never sees those of a refusal or a malformed call."""
    if issue.reason == "refusal":
        return replace(issue, message="The model declined to answer.")
    if issue.kind not in REJECTED_CALL:
        return issue
    text = "The call's arguments are invalid." if issue.reason == "invalid_arguments" else issue.message
    return replace(issue, message=text, name=issue.name if issue.name in tools.by_name else None)


def block_events(message: AssistantMessage, scope: Scope) -> Iterator[StreamEvent]:
    """The events that streaming this message would have sent."""
    for index, block in enumerate(message.content):
        block_id = f"{scope.get('turn_id')}:{index}"
        if type(block) is ToolCall:
            yield BlockStart(block_id, index, block.type, block.id, block.name, **scope)
            text = to_json(block.args)
        else:
            yield BlockStart(block_id, index, block.type, None, getattr(block, "name", None), **scope)
            text = getattr(block, block.type, "")  # only text and thinking have deltas
        if text:
            yield BlockDelta(block_id, block.type, text, **scope)
        yield BlockEnd(block_id, index, detached(block), **scope)
