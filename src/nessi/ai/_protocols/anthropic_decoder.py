"""Responses in Anthropic's Messages protocol."""

from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from ..._base.json import decode
from ..._base.limits import too_deep
from .._errors import ProviderError, vendor_error
from .._http.provider import Decoder
from .._messages import Usage, VendorBlock, citation, service_tier
from .._reply.arguments import parse_arguments
from .._reply.assembly import Draft, Reply
from .common import FIELDS, TOKEN_LIMITS, open_block


class _Block(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Raw = Raw()
    citations: list[dict[str, Any]] | None = None
    caller: dict[str, Any] | None = None


class _OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _Lifetimes(Struct, gc=False):
    ephemeral_1h_input_tokens: int | None = None


class _Usage(Struct, gc=False):
    type: str | None = None
    model: str | None = None
    iterations: list[_Usage] | None = None
    service_tier: str | None = None
    speed: str | None = None
    cache_creation: _Lifetimes | None = None
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _StopDetails(Struct, gc=False):
    explanation: str | None = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: dict[str, Any] | None = None
    container: dict[str, Any] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Message(Struct, gc=False):
    id: Any = None
    model: Any = None
    container: dict[str, Any] | None = None
    content: list[Raw] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: Raw = Raw()
    message: _Message | str | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = json.Decoder(_Event)
_MESSAGE = json.Decoder(_Message)
_BLOCK = json.Decoder(_Block)


class MessagesDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        reply.expect_think_tags()
        self._open: dict[int | None, Draft] = {}  # thinking and calls
        self._vendors: dict[int | None, tuple[Draft, dict[str, Any], list[str]]] = {}  # each with its input
        self._container: dict[str, Any] | None = None
        self._usage = Usage()  # without the passes that only `iterations` tells of

    def frame(self, data: bytes) -> None:
        reply = self.reply
        if data == b"[DONE]":  # from gateways
            reply.done = True
            return
        event = decode(data, _EVENT, reply.halves)
        if event.type == "content_block_delta" and (delta := event.delta):
            if delta.text:
                reply.write("text", delta.text)
            elif delta.citation:
                self._cite([delta.citation])
            elif draft := self._open.get(event.index):
                reply.write(draft, delta.thinking or delta.partial_json or "")
                if delta.signature:
                    draft.signature = delta.signature
            elif event.index in self._vendors:
                _, block, input = self._vendors[event.index]
                if delta.partial_json is not None:
                    input.append(reply.halves.get(delta.partial_json, delta.partial_json))
                else:
                    fields: dict[str, Any] = decode(data, FIELDS)["delta"]
                    block |= {key: value for key, value in fields.items() if value and key != "type"}
            elif delta.partial_json:  # of a call that was never announced
                self._open[event.index] = draft = reply.call(None, None)
                reply.write(draft, delta.partial_json)
        elif event.error or event.type == "error":
            raise vendor_error(data)
        elif event.content_block and bytes(event.content_block) != b"null":
            self._start(event.index, bytes(event.content_block))
        elif event.type == "content_block_stop":
            self._stop(event.index)
        elif isinstance(event.message, _Message):
            self._message(event.message)
        elif event.type == "message_delta":
            self._count(event.usage)
            self._finish(event.delta or _Delta())
        elif event.type == "message_stop":
            reply.done = True

    def whole(self, body: bytes) -> None:
        message = decode(body, _MESSAGE)
        if message.error:
            raise vendor_error(body)
        self._message(message)

    def _message(self, message: _Message) -> None:
        self.reply.identify(message.id, message.model)
        self._count(message.usage)
        blocks = message.content or []
        for index, block in enumerate(blocks):
            # A call that was cut off comes as valid JSON that lacks the rest.
            is_cut = message.stop_reason in TOKEN_LIMITS and index == len(blocks) - 1
            self._start(index, bytes(block), is_cut)
            self._stop(index)
        self._finish(message)

    def _start(self, index: int | None, data: bytes, is_cut: bool = False) -> None:
        reply, block = self.reply, decode(data, _BLOCK, self.reply.halves)
        self._open.pop(index, None)
        self._vendors.pop(index, None)
        if block.type == "text":
            if block.citations is not None or (reply.current and reply.current.citations):
                reply.start("text")  # a citation stays with the words that it backs
            self._cite(block.citations or [])
            reply.write("text", block.text or "")
        elif block.type == "tool_use":
            self._open[index] = draft = reply.call(block.id, block.name, index)
            if block.caller and block.caller.get("type") != "direct":  # the vendor's code has called it
                draft.extra = {"caller": block.caller}
            if (arguments := str(block.input, "utf-8", "replace")) != "{}" and not is_cut:
                reply.write(draft, arguments)
        elif block.type in ("thinking", "redacted_thinking"):
            self._open[index] = draft = reply.start("thinking")
            reply.write(draft, block.thinking or "")
            redacted = isinstance(block.data, str)
            draft.signature = block.data if redacted else block.signature or None
            draft.extra = {"redacted": True} if redacted else None
        elif block.type:
            reply.think_tags = None
            self._vendors[index] = reply.start("vendor", None, block.type), decode(data, FIELDS), []

    def _stop(self, index: int | None) -> None:
        if draft := self._open.get(index):
            self.reply.leave(draft)
        elif index in self._vendors:
            draft, block, input = self._vendors.pop(index)
            if text := "".join(input):
                block["input"] = parse_arguments(text)
            if not isinstance(block.get("input"), str):
                self.reply.add(VendorBlock(draft.name, block), draft)

    def _cite(self, given: list[dict[str, Any]]) -> None:
        reply = self.reply
        for each in given:
            draft = open_block(reply, "text")
            source = each.get("source")  # of a search result, and not always an address
            url = each.get("url") or (source if "://" in str(source) else None)
            title = each.get("title") or each.get("document_title") or source
            reply.cite([citation(url, title, each.get("cited_text"))], draft)
            # The others count the request's documents, which a summary would renumber.
            if "encrypted_index" in each and not too_deep(each):
                draft.extra = draft.extra or {}
                draft.extra.setdefault("citations", []).append(each)

    def _finish(self, source: _Message | _Delta) -> None:
        reason = source.stop_reason
        if reason in ("refusal", "schema_enforcement_failed"):
            details = source.stop_details or _StopDetails()
            self.reply.refuse(details.explanation or f"the model stopped with {reason}")
        elif reason in TOKEN_LIMITS:
            self.reply.finish_reason = "max_tokens"
        elif reason == "server_timeout":
            raise ProviderError("the server ran out of time for the answer", retryable=True, reason="server")
        elif reason:
            self.reply.finish_reason = "stop"
            if reason in ("pause_turn", "compaction"):
                self.reply.paused = True
                if (draft := self.reply.current) and draft.kind == "text":
                    draft.extra = draft.extra or {"paused": True}  # so that the message has an origin
        self._container = source.container or self._container
        if reason and self._container and isinstance(self._container.get("id"), str):
            self.reply.add(VendorBlock("container", self._container))

    def _count(self, new: _Usage | None) -> None:
        if new is None:
            return
        reply = self.reply
        reply.usage = self._usage = total = _updated(self._usage, new)
        reply.passes = ()
        if not new.iterations:
            return
        passes = [(_updated(Usage(service_tier=total.service_tier), each), each) for each in new.iterations]
        # The counts at the top leave out compaction, advisors and models that declined.
        own = [usage for usage, each in passes if each.type in ("message", "fallback_message")]
        reply.passes = [(usage, each.model) for usage, each in passes]
        if sum(usage.input for usage in own) < total.input:
            apart = [(usage, each.model) for usage, each in passes if usage not in own]
            reply.passes = [*apart, (total, None)]
        summed = sum((usage for usage, _ in reply.passes), Usage(service_tier=total.service_tier))
        context = (own[-1] if own else total).input
        reply.usage = replace(
            summed, reasoning=total.reasoning, context=0 if context == summed.input else context
        )


def _updated(old: Usage, new: _Usage) -> Usage:
    """Counts are running totals, and a later report may leave some out. Cached tokens stand apart."""
    counts = old.input - old.cache_read - old.cache_write, old.cache_read, old.cache_write
    reported = new.input_tokens, new.cache_read_input_tokens, new.cache_creation_input_tokens
    fresh, read, written = (
        was if now is None or not any(reported) else now for was, now in zip(counts, reported, strict=True)
    )
    for_an_hour = (new.cache_creation or _Lifetimes()).ephemeral_1h_input_tokens or old.cache_write_1h
    return Usage(
        fresh + read + written,
        new.output_tokens or old.output,
        cache_read=read,
        cache_write=written,
        reasoning=(new.output_tokens_details or _OutputDetails()).thinking_tokens or old.reasoning,
        cache_write_1h=min(for_an_hour, written),
        service_tier=service_tier(new.speed) or service_tier(new.service_tier) or old.service_tier,
    )
