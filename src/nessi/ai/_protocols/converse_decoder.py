"""Responses of Bedrock's Converse protocol. An event is known by its keys, so its headers need no parsing."""

import base64
from typing import Any

from msgspec import Raw, json

from ..._base.json import decode
from .._errors import ProviderError, unreadable, vendor_error
from .._http.provider import Decoder
from .._messages import Citation, File, Usage, VendorBlock, service_tier
from .._reply.arguments import parse_arguments
from .._reply.assembly import Draft, Reply
from .common import TOKEN_LIMITS, CamelCase, open_block


class _Words(CamelCase):
    text: str | None = None
    signature: str | None = None


class _Reasoning(_Words):
    reasoning_text: _Words | None = None
    redacted_content: str | None = None


class _ToolUse(CamelCase):
    tool_use_id: str | None = None
    name: str | None = None
    type: str | None = None
    input: Raw = Raw()


class _Web(CamelCase):
    url: str | None = None
    domain: str | None = None


class _Location(CamelCase):
    web: _Web | None = None


class _Citation(CamelCase):
    title: str | None = None
    source: str | None = None
    source_content: list[_Words] | None = None
    location: _Location | None = None


class _Cited(CamelCase):
    content: list[_Words] | None = None
    citations: list[_Citation] | None = None


class _Source(CamelCase):
    bytes: str | None = None


class _Image(CamelCase):
    format: str | None = None
    source: _Source | None = None


class _Block(CamelCase):
    """A whole block, or the start of one."""

    text: str | None = None
    reasoning_content: _Reasoning | None = None
    tool_use: _ToolUse | None = None
    tool_result: dict[str, Any] | None = None
    citations_content: _Cited | None = None
    image: _Image | None = None


class _Input(CamelCase):
    input: str | None = None


class _Delta(CamelCase):
    text: str | None = None
    reasoning_content: _Reasoning | None = None
    tool_use: _Input | None = None
    tool_result: list[Any] | None = None
    citation: _Citation | None = None
    image: _Image | None = None


class _Cached(CamelCase):
    ttl: str | None = None
    input_tokens: int | None = None


class _Usage(CamelCase):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    cache_details: list[_Cached] | None = None


class _Tier(CamelCase):
    type: str | None = None


class _Router(CamelCase):
    invoked_model_id: str | None = None


class _Trace(CamelCase):
    prompt_router: _Router | None = None


class _Message(CamelCase):
    content: list[_Block] | None = None


class _Output(CamelCase):
    message: _Message | None = None


class _Event(CamelCase):
    """Any event of a stream, or a whole response."""

    content_block_index: int | None = None
    delta: _Delta | None = None
    start: _Block | None = None
    output: _Output | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    service_tier: _Tier | None = None
    trace: _Trace | None = None
    error: Any = None


_EVENT = json.Decoder(_Event)


class ConverseDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        reply.expect_think_tags()
        self._open: dict[int | None, Draft] = {}  # thinking and calls
        self._gathering: dict[int | None, tuple[Draft, _Block, list[Any]]] = {}  # blocks without deltas

    def frame(self, data: bytes) -> None:
        reply = self.reply
        event = decode(data, _EVENT, reply.halves)
        index = event.content_block_index
        if delta := event.delta:
            if delta.text:
                reply.write("text", delta.text)  # text that citations have split is one block again
            else:
                self._add(index, delta)
        elif event.error:
            raise vendor_error(data)
        elif event.start:
            self._start(index, event.start)
        elif index is not None:
            self._stop(index)
        else:
            self._end(event)

    def whole(self, body: bytes) -> None:
        event = decode(body, _EVENT)
        if event.error:
            raise vendor_error(body)
        blocks = (event.output and event.output.message and event.output.message.content) or []
        for index, block in enumerate(blocks):
            self._start(index, block)
            # A call that was cut off comes as valid JSON that lacks the rest.
            is_cut = event.stop_reason in TOKEN_LIMITS and index == len(blocks) - 1
            if block.tool_use and not is_cut:
                self._add(index, _Delta(tool_use=_Input(str(block.tool_use.input, "utf-8", "replace"))))
            self._stop(index)
        self._end(event)

    def _start(self, index: int | None, block: _Block) -> None:
        reply, use = self.reply, block.tool_use
        self._open.pop(index, None)
        self._gathering.pop(index, None)
        if use and use.type != "server_tool_use":
            self._open[index] = reply.call(use.tool_use_id, use.name, index)
        elif use or block.tool_result:
            self._gathering[index] = reply.start("vendor", None, _name_of(block)), block, []
        elif block.image:
            self._gathering[index] = reply.start("file"), block, []
            self._add(index, _Delta(image=block.image))
        elif cited := block.citations_content:
            for words in cited.content or ():
                reply.write("text", words.text or "")
            for citation in cited.citations or ():
                self._cite(citation)
        elif block.reasoning_content:
            self._think(index, block.reasoning_content)
        else:
            reply.write("text", block.text or "")

    def _add(self, index: int | None, delta: _Delta) -> None:
        reply = self.reply
        if delta.reasoning_content:
            self._think(index, delta.reasoning_content)
        elif delta.citation:
            self._cite(delta.citation)
        elif index in self._gathering:
            _, block, pieces = self._gathering[index]
            if block.tool_use:
                text = (delta.tool_use and delta.tool_use.input) or ""
                pieces.append(reply.halves.get(text, text))
            elif block.tool_result:
                pieces += delta.tool_result or ()
            elif delta.image and delta.image.source and delta.image.source.bytes:
                pieces.append(delta.image.source.bytes)
        elif delta.tool_use and delta.tool_use.input:
            draft = self._open.get(index)
            if draft is None or draft.kind != "tool_call":  # a call that was never announced
                draft = self._open[index] = reply.call(None, None)
            reply.write(draft, delta.tool_use.input)

    def _think(self, index: int | None, reasoning: _Reasoning) -> None:
        draft, words = self._open.get(index), reasoning.reasoning_text or reasoning
        if draft is None or draft.kind != "thinking" or draft.ended or draft.extra:
            draft = self._open[index] = self.reply.start("thinking")
        self.reply.write(draft, words.text or "")
        if reasoning.redacted_content:
            draft.signature, draft.extra = reasoning.redacted_content, {"redacted": True}
        elif words.signature:
            draft.signature = (draft.signature or "") + words.signature

    def _cite(self, citation: _Citation) -> None:
        """Claude cites before the text that it backs, and Nova after it."""
        reply, web = self.reply, (citation.location and citation.location.web) or _Web()
        source = citation.source or ""
        url = web.url or (source if "://" in source else None)
        quote = "\n".join(words.text for words in citation.source_content or () if words.text)
        draft = open_block(reply, "text")
        reply.cite([Citation(url, citation.title or web.domain or source or None, quote or None)], draft)

    def _stop(self, index: int | None) -> None:
        if draft := self._open.get(index):
            self.reply.leave(draft)
        elif index in self._gathering:
            draft, block, pieces = self._gathering.pop(index)
            if use := block.tool_use:
                input = parse_arguments("".join(pieces) or "{}")
                if isinstance(input, dict):
                    fields = {
                        "toolUseId": use.tool_use_id,
                        "name": use.name,
                        "input": input,
                        "type": use.type,
                    }
                    self.reply.add(VendorBlock(_name_of(block), {"toolUse": fields}), draft)
            elif block.tool_result:
                result = {"content": pieces} | block.tool_result
                self.reply.add(VendorBlock(_name_of(block), {"toolResult": result}), draft)
            elif block.image and pieces:
                try:
                    image = b"".join(map(base64.b64decode, pieces))
                except ValueError:
                    raise unreadable(pieces[0].encode()[:100], "an image is not base64") from None
                self.reply.add(File(base64.b64encode(image).decode(), f"image/{block.image.format}"), draft)

    def _end(self, event: _Event) -> None:
        reply, reason = self.reply, event.stop_reason
        if usage := event.usage:
            read, written = usage.cache_read_input_tokens or 0, usage.cache_write_input_tokens or 0
            for_an_hour = sum(
                each.input_tokens or 0 for each in usage.cache_details or () if each.ttl == "1h"
            )
            reply.usage = Usage(
                (usage.input_tokens or 0) + read + written,
                usage.output_tokens or 0,
                cache_read=read,
                cache_write=written,
                cache_write_1h=min(for_an_hour, written),
                service_tier=service_tier(event.service_tier and event.service_tier.type),
            )
        if event.trace and event.trace.prompt_router:
            reply.response_model = event.trace.prompt_router.invoked_model_id
        if reason in TOKEN_LIMITS:
            reply.finish_reason = "max_tokens"
        elif reason in ("guardrail_intervened", "content_filtered", "refusal"):
            reply.refuse(f"the model stopped with {reason}")
        elif reason in ("malformed_model_output", "malformed_tool_use"):
            reply.refuse(why := f"the model stopped with {reason}")
            raise ProviderError(why, retryable=True, reason=reason)
        elif reason:
            reply.finish_reason = "stop"
        reply.done = bool(reply.finish_reason and usage)


def _name_of(block: _Block) -> str:
    name = block.tool_use.name if block.tool_use else (block.tool_result or {}).get("type")
    return name if name and isinstance(name, str) else "toolResult"
