"""Anthropic's Messages protocol."""

import re
from typing import Any, Unpack

from msgspec import Raw, Struct, json

from .._errors import vendor_error
from .._http import Decoder, Host, HttpProvider, ProviderOptions
from .._json import decode, to_json
from .._limits import MB
from .._messages import File, Text, ToolCall, ToolResultMessage, Usage
from .._repair import Round, Rules
from .._reply import Draft, Reply
from .._request import Options, ResponseFormat, result_text
from .._schema import anthropic_schema, schema_prompt, tool_schema

_HOST = Host("anthropic", "https://api.anthropic.com", ("ANTHROPIC_API_KEY",))
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 24_000, "max": 24_000}
_NOT_CLAUDE = (0, 0)


def anthropic(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """Claude, or any server that speaks Messages. `base_url` is the bare host. Reads ANTHROPIC_API_KEY."""
    return Messages(model, _HOST, **options)


class Messages(HttpProvider):
    rules = Rules(call_id=r"[a-zA-Z0-9_-]{1,64}", image_limit=10 * MB, file_limit=32 * MB)

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        self._version = _claude_version(model)
        # These models refuse thinking whose prefix has changed, as it does with compaction or a new tool.
        self._binds_thinking = self._version >= (5, 1) and not re.search(r"mythos-5[-.]1\b", model)
        headers = {name.lower(): value for name, value in (options.get("headers") or {}).items()}
        if self._binds_thinking and _BINDING_BETA not in (betas := headers.get("anthropic-beta", "")):
            headers["anthropic-beta"] = f"{betas},{_BINDING_BETA}".lstrip(",")
        options["headers"] = {"anthropic-version": "2023-06-01"} | headers
        super().__init__(model, host, **options)

    def path(self) -> str:
        return "/v1/messages"

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key}

    def supports_format(self, response_format: ResponseFormat) -> bool:
        # Other servers of this protocol take a format and ignore it.
        return self._version >= (4, 5) and anthropic_schema(response_format.schema) is not None

    def settings(self, options: Options) -> dict[str, Any]:
        extra = options.extra_body or {}
        max_tokens = extra.get("max_tokens") or options.max_output_tokens or self._default_max_tokens()
        thinking, output_config = self._thinking(options.reasoning_effort, max_tokens)
        if (extra.get("thinking") or {}).get("type") not in (None, "adaptive", "enabled"):
            thinking = None  # the other types take no further keys
        prompt, format = options.system_prompt or "", options.response_format
        if format and self.supports_format(format):
            output_config["format"] = {"type": "json_schema", "schema": anthropic_schema(format.schema)}
        elif format:
            prompt = schema_prompt(prompt, format.schema)
        tools: list[dict[str, Any]] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool_schema(tool.parameters)}
            for tool in options.tools
        ]
        system: list[dict[str, Any]] = [{"type": "text", "text": prompt}] if prompt.strip() else []
        # The top-level mark follows the conversation's end; this one lets conversations share their start.
        cache_control = extra.get("cache_control", {"type": "ephemeral"})
        if cache_control and (shared := system or tools):
            shared[-1]["cache_control"] = cache_control
        takes_temperature = self._version == _NOT_CLAUDE or (self._version < (4, 7) and not thinking)
        return {
            "model": self.model,
            "stream": self.streams,
            "max_tokens": max_tokens,
            "temperature": options.temperature if takes_temperature else None,
            "thinking": thinking,
            "output_config": output_config or None,
            "cache_control": cache_control,
            "tools": tools or None,
            "system": system or None,
        }

    def _default_max_tokens(self) -> int:
        """The protocol demands a limit. This is one that every model of the generation allows."""
        return 32_000 if self._version >= (3, 7) else 4096 if self._version == (3, 0) else 8192

    def _thinking(self, effort: str | None, max_tokens: int) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """The request's `thinking` and `output_config`."""
        always_thinks = self._version >= (5, 1) or re.search("fable|mythos", self.model)
        if effort == "none" and not always_thinks:
            return {"type": "disabled"} if self._version >= (5, 0) or not self._version[0] else None, {}
        if self._version < (4, 6):
            if effort and effort not in _BUDGETS:
                raise ValueError(f"reasoning_effort must be none, {', '.join(_BUDGETS)}; not {effort!r}.")
            if not effort or max_tokens <= 1024:  # the least budget, which must be below the limit
                return None, {}
            budget = max(1024, min(_BUDGETS[effort], max_tokens * 3 // 4))
            return {"type": "enabled", "budget_tokens": budget}, {}
        thinking: dict[str, Any] = {"type": "adaptive"}
        if self._binds_thinking:
            thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
        if not effort:
            return thinking if self._binds_thinking else None, {}
        nearest = {"none": "low", "minimal": "low", "xhigh": "high" if self._version < (4, 7) else "xhigh"}
        return thinking | {"display": "summarized"}, {"effort": nearest.get(effort, effort)}

    def messages(self, round: Round) -> list[Any]:
        content: list[object] = []
        for result in round.results:
            content.append(_result(result))
        for part in round.user:
            content.append(_Text(part.text) if type(part) is Text else _file(part))
        user = _Said("user", content)
        return [_Said("assistant", _assistant_content(round)), user] if round.blocks else [user]

    def decoder(self, reply: Reply) -> Decoder:
        return _Decoder(reply)


def _claude_version(model: str) -> tuple[int, int]:
    """(4, 5) for claude-sonnet-4-5-20250929, (3, 5) for claude-3-5-haiku and (4, 6) if it has no number."""
    if found := re.search(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)", model):
        return int(found[1]), int(found[2] or 0)
    return (4, 6) if "claude" in model else _NOT_CLAUDE


# What most of a long history is made of. Structs are made and encoded faster than dicts.


class _Said(Struct, gc=False):
    role: str
    content: list[object]


class _Text(Struct, tag="text", gc=False):
    text: str


class _ToolUse(Struct, tag="tool_use", gc=False):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result", omit_defaults=True, gc=False):
    tool_use_id: str
    content: object
    is_error: bool = False


def _assistant_content(round: Round) -> list[object]:
    content: list[object] = []
    has_gap = False
    for block in round.blocks:
        if type(block) is Text:
            if block.text and not block.text.isspace():
                content.append(_Text(block.text))
        elif type(block) is ToolCall:
            content.append(_ToolUse(block.id, block.name, block.args))
        elif block.signature:
            extra = block.extra or {}
            has_gap = has_gap or "afterGap" in extra
            content.append(
                {"type": "redacted_thinking", "data": block.signature}
                if "redacted" in extra
                else {"type": "thinking", "thinking": block.thinking, "signature": block.signature}
            )
    if has_gap:  # without the vendor's own tool blocks, the thinking would count as rearranged
        return [block for block in content if type(block) is not dict]
    while type(content[-1]) is dict:  # a message may not end in thinking
        content.pop()
    return content


def _result(message: ToolResultMessage) -> _ToolResult:
    text = result_text(message.result)
    if not text or text.isspace():  # blank text is refused
        text = to_json(text)
    content = [_Text(text), *map(_file, message.files)] if message.files else text
    return _ToolResult(message.call_id, content, message.is_error)


def _file(file: File) -> dict[str, Any]:
    return {
        "type": "image" if file.media_type.startswith("image/") else "document",
        "source": {"type": "base64", "media_type": file.media_type, "data": file.data},
    }


class _Block(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Raw = Raw()


class _OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _Usage(Struct, gc=False):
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
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Message(Struct, gc=False):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = json.Decoder(_Event)
_MESSAGE = json.Decoder(_Message)


class _Decoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._open: dict[
            int | None, Draft | None
        ] = {}  # thinking and calls; None for the vendor's own blocks
        self._has_gap = False

    def frame(self, data: bytes) -> None:
        reply = self.reply
        if data == b"[DONE]":  # from gateways
            reply.done = True
            return
        event = decode(data, _EVENT)
        if event.type == "content_block_delta" and (delta := event.delta):
            if delta.text:
                reply.write("text", delta.text)
            elif draft := self._open.get(event.index):
                reply.write(draft, delta.thinking or delta.partial_json or "")
                if delta.signature:
                    draft.signature = delta.signature
            elif delta.partial_json and event.index not in self._open:  # of a call that was never announced
                self._open[event.index] = draft = reply.call(None, None)
                reply.write(draft, delta.partial_json)
        elif event.error or event.type == "error":
            raise vendor_error(data)
        elif event.content_block:
            self._start(event.index, event.content_block)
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
        self._count(message.usage)
        self._finish(message)
        blocks = message.content or []
        if blocks and self.reply.finish_reason == "max_tokens":
            blocks[-1].input = Raw()  # a call that was cut off comes as valid JSON that lacks the rest
        for index, block in enumerate(blocks):
            self._start(index, block)
            self._stop(index)

    def _start(self, index: int | None, block: _Block) -> None:
        reply = self.reply
        self._open.pop(index, None)
        if block.type == "text":
            reply.write("text", block.text or "")  # text that citations have split is one block again
        elif block.type == "tool_use":
            self._open[index] = draft = reply.call(block.id, block.name, index)
            if (arguments := str(block.input, "utf-8", "replace")) != "{}":
                reply.write(draft, arguments)
        elif block.type in ("thinking", "redacted_thinking"):
            self._open[index] = draft = reply.start("thinking")
            reply.write(draft, block.thinking or "")
            redacted = isinstance(block.data, str)
            draft.signature = block.data if redacted else block.signature or None
            marks = {"redacted": redacted, "afterGap": self._has_gap}
            draft.extra = {mark: True for mark, applies in marks.items() if applies} or None
        else:
            self._has_gap, self._open[index] = True, None
            if reply.current:
                reply.leave(reply.current)

    def _stop(self, index: int | None) -> None:
        if draft := self._open.get(index):
            self.reply.leave(draft)

    def _finish(self, source: _Message | _Delta) -> None:
        reason = source.stop_reason
        if reason in ("refusal", "schema_enforcement_failed"):
            details = source.stop_details or _StopDetails()
            self.reply.refuse(details.explanation or f"the model stopped with {reason}")
        elif reason in ("max_tokens", "model_context_window_exceeded"):
            self.reply.finish_reason = "max_tokens"
        elif reason:
            self.reply.finish_reason = "stop"

    def _count(self, new: _Usage | None) -> None:
        """Counts are running totals, and a later report may leave some out. Cached tokens stand apart."""
        if new is None:
            return
        old = self.reply.usage or Usage()
        counts = old.input - old.cache_read - old.cache_write, old.cache_read, old.cache_write
        reported = new.input_tokens, new.cache_read_input_tokens, new.cache_creation_input_tokens
        fresh, read, written = (
            was if now is None or not any(reported) else now
            for was, now in zip(counts, reported, strict=True)
        )
        details = new.output_tokens_details or _OutputDetails()
        self.reply.usage = Usage(
            fresh + read + written,
            new.output_tokens or old.output,
            cache_read=read,
            cache_write=written,
            reasoning=details.thinking_tokens or old.reasoning,
        )
