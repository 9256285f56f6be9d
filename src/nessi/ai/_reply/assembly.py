"""Block assembly: a vendor's deltas go in, and events and a message come out.

- Every block that starts also ends, however the request ends.
- Text or thinking ends when another block starts. A call ends then only if it has arguments and their
  JSON is whole, since vendors interleave calls; otherwise it ends with the reply.
- Every fragment of a call counts. A call that was cut off, is malformed, or changed after its end becomes
  an issue and stays out of the message. A call that was sent twice is in it once.
- An event shares nothing that can be changed with the message.
- The latest usage wins, and what was not reported is estimated.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from ..._base import limits
from ..._base.copies import detached
from ..._base.ids import new_id
from ..._base.json import scrub
from .._errors import ProviderError
from .._events import (
    REJECTED_CALL,
    BlockDelta,
    BlockEnd,
    BlockKind,
    BlockStart,
    Issue,
    IssueEvent,
    Scope,
    StreamEvent,
    UsageEvent,
)
from .._messages import (
    AssistantMessage,
    Block,
    Citation,
    File,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    Usage,
    VendorBlock,
)
from .._request import CHARS_PER_TOKEN, Rates, Request, estimate_tokens
from .arguments import as_meant, parse_arguments
from .fragments import readings
from .think_tags import ThinkTags

_CHANGED = "conflicting_fragments"
_WHOLE = ("vendor", "file")  # the kinds that have no deltas


class Draft:
    """A block that is being streamed. An adapter may set `signature` and `extra` until it ends."""

    def __init__(self, id: str, index: int, kind: BlockKind, call_id: str, name: str) -> None:
        self.id = id
        self.index = index
        self.kind = kind
        self.call_id = call_id
        self.name = name
        self.parts: list[str] = []
        self.joined = 0  # of its parts, those that are several deltas already
        self.signature: str | None = None
        self.extra: dict[str, Any] | None = None
        self.citations: dict[Citation, None] = {}  # some come after its end
        self.ended = False
        self.block: Block | None = None
        self.half = ""  # of a surrogate pair, which the next delta completes
        # Of calls only:
        self.wire_id: str | None = None
        self.args: dict[str, Any] | None = None  # as they were when it ended
        self.twins: Collection[Draft] = ()  # the calls with its id and name, itself among them
        self.announced_again = False  # so its fragments may be those of several calls
        self.has_late_parts = False

    @property
    def lacks_arguments(self) -> bool:
        """It has none so far, or a placeholder."""
        for part in self.parts:  # noqa: SIM110 (a generator that is left early costs more)
            if part.strip("{} \r\n\t") and part != "null":
                return False
        return True

    @property
    def has_whole_arguments(self) -> bool:
        """Its fragments so far make a JSON object."""
        if self.ended or not (self.parts and self.parts[-1].rstrip().endswith("}")):
            return self.ended
        return isinstance(parse_arguments("".join(self.parts)), dict)


class Events(list[StreamEvent]):
    """Those of one request that were not passed on yet, with what its attempts share."""

    __slots__ = ("blocks_started", "call_ids", "issues", "scope")

    def __init__(self, scope: Scope, call_ids: set[str]) -> None:
        self.scope = scope
        self.call_ids = call_ids
        self.issues: list[Issue] = []
        self.blocks_started = 0

    def report(self, issue: Issue) -> None:
        self.issues.append(issue)
        self.append(IssueEvent(issue, **self.scope))


class Reply:
    """One attempt at a model's reply. Only the provider that began it writes to it."""

    def __init__(self, request: Request, model: str, origin: str, events: Events) -> None:
        self.request = request
        self.model = model
        self.origin = origin
        self.events = events
        self._scope = scope = events.scope
        self._agent_id, self._loop_id = scope.get("agent_id"), scope.get("loop_id")
        self._turn_id, self._turn_index = scope.get("turn_id"), scope.get("turn_index")
        self._is_closed = False
        self.usage: Usage | None = None
        """As last reported by the vendor."""
        self.passes: Sequence[tuple[Usage, str | None]] = ()
        """The parts of `usage` that the vendor bills one by one, each with its model if that is another."""
        self.halves: dict[str, str] = {}
        """For `decode`, so that a surrogate pair which was cut between two deltas can be joined."""
        self.think_tags: ThinkTags | None = None
        self.finish_reason: StopReason | None = None
        self.refusal: str | None = None
        self.response_id: str | None = None
        self.response_model: str | None = None
        self.paused = False
        """The vendor has stopped a turn that it goes on with when asked again."""
        self.sent = False
        """The vendor may be working on the request, so it is not free."""
        self.done = False
        """The vendor has marked the end of its stream."""
        self.rejected_calls: list[Issue] = []
        self.current: Draft | None = None
        self._drafts: list[Draft] = []
        self._calls = 0
        self._announced: dict[Hashable, dict[Hashable, Draft]] = {}
        self._relayed: dict[Hashable, Draft] = {}

    # What adapters call

    def start(self, kind: BlockKind, call_id: str | None = None, name: str | None = None) -> Draft:
        """Start a new block, which becomes `current`."""
        if self.think_tags:
            self.think_tags.flush()
        if self.current:
            self.leave(self.current)
        self._calls += kind == "tool_call"
        if self._calls > limits.CALLS_PER_TURN or len(self._drafts) >= limits.BLOCKS_PER_TURN:
            raise ProviderError(
                f"the reply is past the limit of {limits.CALLS_PER_TURN} tool calls "
                f"or {limits.BLOCKS_PER_TURN} blocks",
                reason="too_large",
            )
        if kind == "tool_call":
            if not call_id or call_id in self.events.call_ids:
                call_id = f"call_{new_id()}"
            self.events.call_ids.add(call_id)
        block_id = f"{self._turn_id or 'block'}:{self.events.blocks_started}"
        self.events.blocks_started += 1
        self.current = draft = Draft(block_id, len(self._drafts), kind, call_id or "", name or "")
        self._drafts.append(draft)
        self.events.append(BlockStart(block_id, draft.index, kind, call_id, name, **self._scope))
        return draft

    def call(self, call_id: str | None, name: str | None, place: Hashable = None) -> Draft:
        """Start a call, unless one with this id and name was announced at this place of the stream before."""
        places = self._announced.setdefault((call_id, name), {}) if call_id else {}
        if draft := places.get(place):
            draft.announced_again = True
            return draft
        draft = places[place] = self.start("tool_call", call_id, name)
        draft.twins = places.values()
        return draft

    def write(self, target: BlockKind | Draft, delta: str) -> None:
        """Add to a given block, or to the current block of a kind, which is started if need be."""
        if not delta:
            return
        if isinstance(target, str):
            if self.think_tags and target == "text" and not (delta := self.think_tags.feed(delta)):
                return
            draft = self.current
            if draft is None or draft.kind != target:
                draft = self.start(target)
        else:
            draft = target
        if (self.halves or draft.half) and not (delta := self._join_halves(draft, delta)):
            return
        draft.parts.append(delta)
        if draft.ended:
            draft.has_late_parts = draft.args is not None
            return
        # Spelt out, because unpacking the scope would double the cost of a delta.
        self.events.append(
            BlockDelta(
                draft.id,
                draft.kind,
                delta,
                agent_id=self._agent_id,
                loop_id=self._loop_id,
                turn_id=self._turn_id,
                turn_index=self._turn_index,
            )
        )

    def add(self, block: VendorBlock | File, draft: Draft | None = None) -> None:
        """Add a block that has no deltas. `draft` is its own, if it was started before it was whole."""
        name = block.name if isinstance(block, VendorBlock) else None
        draft = draft or self.start(block.type, None, name)
        if not (draft.ended or limits.too_deep([block.extra, block.data])):
            self._close(draft, block)

    def cite(self, citations: Iterable[Citation], draft: Draft | None = None) -> None:
        """Attach sources to a text, by default the latest."""
        texts = (each for each in reversed(self._drafts) if each.kind == "text")
        draft = draft or next(texts, None)
        for each in citations:
            if each.url or each.title or each.quote:
                draft = draft or self.start("text")
                draft.citations[each] = None

    def identify(self, response_id: object, model: object) -> None:
        """Note the vendor's id of the response and its name of the model, where they are given."""
        if response_id and isinstance(response_id, str):
            self.response_id = response_id
        if model and isinstance(model, str):
            self.response_model = model

    def expect_think_tags(self) -> None:
        """Make a thinking block of `<think>…</think>` at the start of the text."""
        self.think_tags = ThinkTags(self)

    def leave(self, draft: Draft) -> None:
        """End a block, unless it is a call whose `{}` may be a placeholder for arguments yet to come."""
        if draft.kind != "tool_call" or not draft.lacks_arguments:
            self.end(draft)
        elif draft is self.current:
            self.current = None

    def end(self, draft: Draft) -> None:
        """End a block. A call whose arguments are not whole yet stays open until the reply ends."""
        if draft is self.current:
            self.current = None
        if draft.ended or draft.kind in _WHOLE:
            return
        if draft.half and draft.kind != "tool_call":
            draft.half = ""
            draft.parts.append("\ufffd")
            self.events.append(BlockDelta(draft.id, draft.kind, "\ufffd", **self._scope))
        text = "".join(draft.parts)
        if draft.kind == "text":
            self._close(draft, Text(text, list(draft.citations) or ()))
        elif draft.kind == "thinking":
            self._close(draft, Thinking(text))
        elif draft.name and isinstance(args := parse_arguments(text), dict):
            self._close_call(draft, args)

    def refuse(self, why: str) -> None:
        """The model or a safety filter declined to go on."""
        self.finish_reason, self.refusal = "error", why

    def relay(self, event: StreamEvent) -> None:
        """Take in an event of a provider that makes its own. Raises if it reports a failure."""
        match event:
            case BlockStart():
                self.current = None  # such a provider ends its blocks itself
                started = self._relayed[event.block_id] = self.start(event.kind, event.call_id, event.name)
                started.wire_id = event.call_id
            case BlockDelta():
                self.write(self._relayed.get(event.block_id, event.kind), event.delta)
            case BlockEnd(block=block):
                draft = self._relayed.pop(event.block_id, None)
                if block is None:
                    if draft:
                        self._close(draft, None)
                elif isinstance(block, ToolCall):
                    draft = draft or self.start("tool_call", block.id, block.name)
                    self._close(draft, replace(block, id=draft.call_id))
                else:
                    unannounced = self.current if self.current and self.current.kind == block.type else None
                    self._close(draft or unannounced or self.start(block.type), block)
            case UsageEvent():
                self.usage, self.finish_reason = event.usage, event.finish_reason
            case IssueEvent(issue=issue):
                if issue.kind not in REJECTED_CALL:
                    raise ProviderError(issue)
                for each in self._drafts:
                    if issue.reason == _CHANGED and each.wire_id == issue.call_id:
                        each.block = None
                self.rejected_calls.append(issue)
                self.events.report(issue)
            case _:
                raise TypeError(
                    f"stream() must yield nessi.ai.StreamEvents such as BlockDelta, not {event!r}."
                )

    @property
    def drafts(self) -> Sequence[Draft]:
        """Every block that was started, in order."""
        return self._drafts

    @property
    def has_output(self) -> bool:
        """Whether a block was started."""
        return bool(self._drafts)

    # What its outlet calls

    def join_deltas(self) -> None:
        """As a string of its own, a delta takes ten times the room of its text. A call's fragments stay apart."""
        draft = self.current
        if draft and len(draft.parts) > draft.joined and draft.kind != "tool_call":
            draft.parts[draft.joined :] = ["".join(draft.parts[draft.joined :])]
            draft.joined += 1

    @property
    def call_ids(self) -> list[str]:
        """The ids that this attempt has taken."""
        return [draft.call_id for draft in self._drafts]

    def close(self, cut_short: StopReason | None = None) -> AssistantMessage:
        """End it as the vendor did, or with a failure or an interruption. Its usage has no price yet."""
        reason = cut_short or self.finish_reason or "stop"
        if not self._is_closed:
            self._is_closed = True
            self._end_blocks(reason)
            self.think_tags = (
                None  # this and the twins refer back, which only the garbage collector would undo
            )
            for places in self._announced.values():
                places.clear()
            if (self.usage or self.sent) and not (self.usage and (self.finish_reason or not cut_short)):
                self.usage = self._estimate(self.usage or Usage())
        for draft in self._drafts:
            if draft.citations and type(draft.block) is Text:
                draft.block = replace(draft.block, citations=list(draft.citations))
        blocks = [draft.block for draft in self._drafts if draft.block]
        if reason in ("stop", "tool_use"):
            # Vendors' own word on this misleads in both directions.
            reason = "tool_use" if ToolCall in map(type, blocks) else "stop"
        return AssistantMessage(
            blocks,
            self.model,
            self.usage,
            reason,
            self.paused and not cut_short,
            self.response_id,
            self.response_model,
        )

    def _join_halves(self, draft: Draft, delta: str) -> str:
        text = draft.half + self.halves.get(delta, delta)
        draft.half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
        return scrub(text.removesuffix(draft.half))

    def _close_call(self, draft: Draft, args: dict[str, Any]) -> None:
        is_copy = any(twin.args == args or not (args or twin.lacks_arguments) for twin in draft.twins)
        draft.args = args
        self._close(draft, None if is_copy else ToolCall(draft.call_id, draft.name, args))

    def _close(self, draft: Draft, block: Block | None) -> None:
        if type(block) is ToolCall:
            block = as_meant(block, draft.parts, self.request.functions)
        if block and (
            draft.signature or draft.extra or (draft.kind in ("thinking", *_WHOLE) and not block.origin)
        ):
            signature, extra = draft.signature or block.signature, draft.extra or block.extra
            block = replace(block, signature=signature, extra=extra, origin=self.origin)
        if draft is self.current:
            self.current = None
        draft.ended, draft.block = True, block
        self.events.append(BlockEnd(draft.id, draft.index, block and detached(block), **self._scope))

    def _end_blocks(self, reason: StopReason) -> None:
        if self.think_tags:
            self.think_tags.flush()
        for draft in self._drafts.copy():
            self.leave(draft)
            if not draft.ended and draft.kind in _WHOLE:
                self._close(draft, None)
            elif not draft.ended or draft.has_late_parts:
                self._settle_call(draft, reason)

    def price(self, usage: Usage, rates: Rates) -> float:
        """What `usage` costs, with each of `passes` at its own model's rates."""
        if usage.estimated or not self.passes:
            return rates.price(usage)
        return sum((rates._of_model(model) if model else rates).price(each) for each, model in self.passes)

    def _settle_call(self, draft: Draft, reason: StopReason) -> None:
        """Judge a call by all its fragments, now that no more will come."""
        is_finished, found = reason in ("stop", "tool_use"), readings(draft.parts)
        has_room = (
            self._calls + len(found) <= limits.CALLS_PER_TURN
            and len(self._drafts) + len(found) <= limits.BLOCKS_PER_TURN
        )
        is_clear = len(found) == 1 or (bool(found) and draft.announced_again and is_finished and has_room)
        if draft.ended and not (is_clear and found[0][1] == draft.args):
            issue = Issue(
                "malformed_tool_call", "The call's arguments changed after their end.", reason=_CHANGED
            )
        elif not (draft.ended or is_finished):
            cause = "the output token limit" if reason == "max_tokens" else "the end of the request"
            issue = Issue("cancelled_tool_call", f"The call was cut off by {cause}.", reason=reason)
        elif not draft.name:
            issue = Issue("malformed_tool_call", "The call names no tool.", reason="missing_name")
        elif not is_clear:
            problem = parse_arguments("".join(draft.parts))
            issue = Issue(
                "malformed_tool_call", f"The call's arguments {problem}.", reason="invalid_arguments"
            )
        elif not (draft.ended or found[0][1]) and self._has_stray_arguments():
            issue = Issue("malformed_tool_call", "The call's arguments went astray.", reason=_CHANGED)
        else:
            (text, args), *further = found
            if not draft.ended:
                draft.parts = [text]
                self._close_call(draft, args)
            for text, _ in further:
                self.write(another := self.start("tool_call", None, draft.name), text)
                self.end(another)
            return
        if not draft.ended:
            self._close(draft, None)
        draft.block = None
        self.rejected_calls.append(replace(issue, call_id=draft.call_id, name=draft.name or None))
        self.events.report(self.rejected_calls[-1])

    def _has_stray_arguments(self) -> bool:
        """Whether some arguments have no call of their own, and so may be those that another call lacks."""
        return any(
            not draft.name or (not draft.announced_again and len(readings(draft.parts)) > 1)
            for draft in self._drafts
            if draft.kind == "tool_call" and not draft.lacks_arguments
        )

    def _estimate(self, known: Usage) -> Usage:
        chars = sum(len(part) for draft in self._drafts for part in draft.parts)
        return replace(
            known,
            input=(tokens_in := known.input or estimate_tokens(self.request.messages, self.request)),
            output=(tokens_out := max(known.output, -(-chars // CHARS_PER_TOKEN))),
            total=tokens_in + tokens_out,
            estimated=True,
        )
