"""Anthropic's Messages protocol."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any, Unpack

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from ..._base.json import decode, to_json
from ..._base.limits import MB, too_deep
from .._errors import ProviderError, vendor_error
from .._history.repair import Round, Rules
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import (
    TEXTS,
    AssistantMessage,
    File,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
    VendorBlock,
    citation,
    is_text,
    service_tier,
    text_of,
)
from .._outlet import Outlet
from .._reply.arguments import parse_arguments
from .._reply.assembly import Draft, Reply
from .._request import Completion, Options, Request, ResponseFormat, VendorTool, result_text
from .._schemas.vendors import anthropic_schema, schema_prompt, tool_schema
from .._tools import vendor_tools, with_usable_choice
from .models import NOT_CLAUDE, claude_takes_temperature, claude_version

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_TOKEN_LIMITS = ("max_tokens", "model_context_window_exceeded")
_CHOICES = {"none": {"type": "none"}, "required": {"type": "any"}}
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 24_000, "max": 24_000}


class Messages(HttpProvider):
    rules = Rules(
        call_id=r"[a-zA-Z0-9_-]{1,64}",
        image_limit=10 * MB,
        file_limit=32 * MB,
        media_types=(*Rules().media_types, *TEXTS),
        url_types=("image/", "application/pdf"),
    )
    vendor_forms: Mapping[str, Mapping[str, Any]] = {
        "web_search": {"type": "web_search_20250305", "name": "web_search"},
        "code_execution": {"type": "code_execution_20250825", "name": "code_execution"},
    }

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        self._version = claude_version(model)
        self._always_thinks = self._version >= (5, 1) or bool(re.search("fable|mythos", model))
        # These models refuse thinking whose prefix has changed, as it does with compaction or a new tool.
        self._binds_thinking = self._version >= (5, 1) and not re.search(r"mythos-5[-.]1\b", model)
        headers = {name.lower(): value for name, value in (options.get("headers") or {}).items()}
        betas = (host.headers_from_environment() | headers).get("anthropic-beta", "")
        if self._binds_thinking and _BINDING_BETA not in betas:
            headers["anthropic-beta"] = f"{betas},{_BINDING_BETA}".lstrip(",")
        options["headers"] = {"anthropic-version": "2023-06-01"} | headers
        super().__init__(model, host, **options)
        self._lost_containers: deque[str] = deque(maxlen=1000)

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        """Code goes on running in the container that it last ran in, for as long as the vendor keeps that."""
        if (container := self._container(request)) and container not in self._lost_containers:
            extra = {"container": container, **(request.extra_body or {})}
            if isinstance(extra["container"], Mapping):
                extra["container"] = {"id": container, **extra["container"]}
            try:
                return await super().send(request.replace(extra_body=extra), outlet)
            except ProviderError as error:
                if error.status not in (400, 404) or "container" not in error.message.lower():
                    raise
                self._lost_containers.append(container)
                await outlet.retry(error.issue)
        return await super().send(request, outlet)

    def _container(self, request: Request) -> str | None:
        if "tools" in (request.extra_body or ()) or any(
            isinstance(each, VendorTool) for each in request.tools
        ):
            for message in reversed(request.messages):
                for block in message.content if isinstance(message, AssistantMessage) else ():
                    if block.type == "vendor" and block.name == "container":
                        return block.data.get("id") if block.origin == f"{self.name}:{self.model}" else None
        return None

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
        own_type = thinking and thinking["type"]
        given_type = (extra.get("thinking") or {}).get("type")
        if given_type not in (None, own_type) and (own_type, given_type) != ("adaptive", "enabled"):
            thinking = None  # it would not take the further keys
        thinks = (given_type or own_type) not in (None, "disabled") and extra.get(
            "thinking", True
        ) is not None
        options = with_usable_choice(options, can_force=not (thinks or self._always_thinks))
        prompt, format = options.system_prompt or "", options.response_format
        if format and self.supports_format(format):
            output_config["format"] = {"type": "json_schema", "schema": anthropic_schema(format.schema)}
        elif format:
            prompt = schema_prompt(prompt, format.schema)
        tools: list[dict[str, Any]] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool_schema(tool.parameters)}
            for tool in options.functions
        ]
        system: list[dict[str, Any]] = [{"type": "text", "text": prompt}] if prompt.strip() else []
        # The top-level mark follows the conversation's end; this one lets conversations share their start.
        cache_control = extra.get("cache_control", {"type": "ephemeral"})
        if cache_control and (shared := system or tools):
            shared[-1]["cache_control"] = cache_control
        takes_temperature = self._version == NOT_CLAUDE or claude_takes_temperature(self.model, thinks)
        return {
            "model": self.model,
            "stream": self.streams,
            "max_tokens": max_tokens,
            "temperature": options.temperature if takes_temperature else None,
            "thinking": thinking,
            "output_config": output_config or None,
            "cache_control": cache_control,
            "tools": tools + vendor_tools(options, self.vendor_forms) or None,
            "tool_choice": (choice := options.tool_choice)
            and _CHOICES.get(choice, {"type": "tool", "name": choice}),
            "system": system or None,
        }

    def _default_max_tokens(self) -> int:
        """The protocol demands a limit. This is one that every model of the generation allows."""
        return 32_000 if self._version >= (3, 7) else 4096 if self._version == (3, 0) else 8192

    def _thinking(self, effort: str | None, max_tokens: int) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """The request's `thinking` and `output_config`."""
        if effort == "none" and not self._always_thinks:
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
        if not (said := _assistant_content(round)):
            return [_Said("user", content or [_Text("Continue.")])]
        # A paused turn ends the request, and the model goes on with it.
        return [_Said("assistant", said), _Said("user", content)] if content else [_Said("assistant", said)]

    def decoder(self, reply: Reply) -> Decoder:
        return _Decoder(reply)


# What most of a long history is made of. Structs are made and encoded faster than dicts.


class _Said(Struct, gc=False):
    role: str
    content: list[object]


class _Text(Struct, tag="text", omit_defaults=True, gc=False):
    text: str
    citations: object = None


class _ToolUse(Struct, tag="tool_use", omit_defaults=True, gc=False):
    id: str
    name: str
    input: dict[str, Any]
    caller: object = None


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
                content.append(_Text(block.text, block.extra.get("citations") if block.extra else None))
        elif type(block) is ToolCall:
            caller = block.extra.get("caller") if block.extra and not round.user else None
            content.append(_ToolUse(block.id, block.name, block.args, caller))
        elif block.type == "vendor":
            # A use of the vendor's tool must have its result before the user speaks again.
            if round.user and _is_unanswered(block.data, round):
                has_gap = True
            elif block.name != "container":
                content.append(block.data)
        elif block.type == "thinking" and block.signature:
            extra = block.extra or {}
            has_gap = has_gap or "afterGap" in extra
            content.append(
                {"type": "redacted_thinking", "data": block.signature}
                if "redacted" in extra
                else {"type": "thinking", "thinking": block.thinking, "signature": block.signature}
            )
    if has_gap:  # with a block missing, the thinking would count as rearranged
        content = [block for block in content if not _is_thinking(block)]
    while (
        content and type(content[-1]) is dict and _is_thinking(content[-1])
    ):  # a message may not end in thinking
        content.pop()
    if not (round.results or round.user) and content and type(last := content[-1]) is _Text:
        last.text = last.text.rstrip()  # nor a request in blank space
    return content


def _is_thinking(block: object) -> bool:
    return type(block) is dict and block.get("type") in ("thinking", "redacted_thinking")


def _is_unanswered(use: dict[str, Any], round: Round) -> bool:
    vendors = (block.data for block in round.blocks if block.type == "vendor")
    return "input" in use and all(each.get("tool_use_id") != use.get("id") for each in vendors)


def _result(message: ToolResultMessage) -> _ToolResult:
    text = message.result if type(message.result) is str else result_text(message.result)
    if not text or text.isspace():  # blank text is refused
        text = to_json(text)
    content = [_Text(text), *map(_file, message.files)] if message.files else text
    return _ToolResult(message.call_id, content, message.is_error)


def _file(file: File) -> dict[str, Any]:
    if file.url:
        source = {"type": "url", "url": file.url}
    elif is_text(file.media_type):
        source = {"type": "text", "media_type": "text/plain", "data": text_of(file)}
        return {"type": "document", "source": source, "title": (file.filename or file.media_type)[:500]}
    else:
        source = {"type": "base64", "media_type": file.media_type, "data": file.data}
    return {"type": "image" if file.media_type.startswith("image/") else "document", "source": source}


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
    iterations: "list[_Usage] | None" = None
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
_FIELDS = json.Decoder(dict[str, Any])


class _Decoder(Decoder):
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
                    fields: dict[str, Any] = decode(data, _FIELDS)["delta"]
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
            is_cut = message.stop_reason in _TOKEN_LIMITS and index == len(blocks) - 1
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
            self._vendors[index] = reply.start("vendor", None, block.type), decode(data, _FIELDS), []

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
            draft = reply.current if reply.current and reply.current.kind == "text" else reply.start("text")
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
        elif reason in _TOKEN_LIMITS:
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
