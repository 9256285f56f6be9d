"""How calls, results and totals are worded, both live and in the log."""

from collections.abc import Iterable

from .. import (
    Aggregate,
    ApprovalResponse,
    AssistantMessage,
    Citation,
    File,
    ToolActionRequest,
    UserMessage,
    VendorBlock,
    to_json,
)
from ..ai import result_text

TRANSFER = "transfer_to_"


def call(name: str, args: dict[str, object]) -> str:
    return f"-> {name}({_arguments(args)})"


def _arguments(args: dict[str, object]) -> str:
    return ", ".join(f"{key}={to_json(value)}" for key, value in args.items())


def speaker(message: UserMessage | AssistantMessage) -> str:
    if isinstance(message, UserMessage):
        return "correction" if message.correction else "user"
    return f"assistant ({message.agent_id})" if message.agent_id else "assistant"


def hand_over(giver: str | None, taker: str) -> str:
    return f"=> {giver} hands over to {taker}"


def verdict(name: str, answer: ApprovalResponse) -> str:
    text = f"ok {name} approved" if answer.approved else f"no {name} denied"
    if answer.by:
        text += f" by {answer.by}"
    if answer.approved and answer.args is not None:
        text += f", edited to ({_arguments(answer.args)})"
    return f"{text}: {answer.reason}" if answer.reason else text


def waiting(request: ToolActionRequest) -> str:
    what = "its result" if request.kind == "client_tool" else "approval"
    text = f"?? {request.name} waits for {what}{f' by {request.approver}' if request.approver else ''}"
    return f"{text}: {request.message}" if request.message else text


def sources(citations: Iterable[Citation]) -> list[str]:
    """A numbered line for each source, however many of its passages were quoted."""
    distinct = {each.url or each.title or each.quote: each for each in citations}
    names = (" ".join(filter(None, (each.title, each.url))) or each.quote for each in distinct.values())
    return [f"[{number}] {name or 'unnamed'}" for number, name in enumerate(names, 1)]


def vendor_step(block: VendorBlock) -> str:
    """The step's name, and its query or code. The rest of its data is long, and mostly encrypted."""
    places = [block.data, *(each for each in block.data.values() if isinstance(each, dict))]
    hints = (place.get(key) for key in ("query", "queries", "url", "code", "command") for place in places)
    hint = next(filter(None, hints), None)
    return f".. {block.name}: {result_text(hint)}" if hint else f".. {block.name}"


def file(file: File) -> str:
    return f"[{', '.join(filter(None, (file.filename or 'file', file.media_type, file.url)))}]"


def result(name: str, value: object, is_error: bool) -> str:
    if is_error and isinstance(value, dict):
        value = value.get("error", value)
    return f"<- {name}{' failed' * is_error}: {result_text(value)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def totals(aggregate: Aggregate) -> str:
    usage, timing = aggregate.usage, aggregate.timing
    cached = f" ({usage.cache_read:,} cached)" if usage.cache_read else ""
    parts = [f"{'about ' * usage.estimated}{count(usage.input, 'token')} in{cached}, {usage.output:,} out"]
    if aggregate.tool_call_count:
        parts.append(count(aggregate.tool_call_count, "tool call"))
    parts.append(f"{max(timing.wall_ms - timing.action_wait_ms, 0) / 1000:.1f} s")
    if timing.output_tokens_per_second:
        parts.append(f"{timing.output_tokens_per_second:,.1f} tokens/s")
    return " | ".join(parts)
