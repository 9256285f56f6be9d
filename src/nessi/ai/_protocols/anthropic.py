"""Requests in Anthropic's Messages protocol."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any, Unpack

from msgspec import Struct

from ..._base.limits import MB
from .._errors import ProviderError
from .._history.repair import Round, Rules
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import TEXTS, AssistantMessage, File, Text, ToolCall, is_text, text_of
from .._outlet import Outlet
from .._reply.assembly import Reply
from .._request import Completion, Options, Request, ResponseFormat
from .._schemas.vendors import anthropic_schema, schema_prompt, tool_schema
from .._tools import vendor_tools, with_usable_choice
from .anthropic_decoder import MessagesDecoder
from .common import Said, nonblank_text
from .models import NOT_CLAUDE, claude_takes_temperature, claude_version

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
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
        if "tools" in (request.extra_body or ()) or len(request.functions) < len(request.tools):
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
        is_removed = extra.get("thinking", True) is None
        thinks = (given_type or own_type) not in (None, "disabled") and not is_removed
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
            text = nonblank_text(result.result)
            parts = [_Text(text), *map(_file, result.files)] if result.files else text
            content.append(_ToolResult(result.call_id, parts, result.is_error))
        for part in round.user:
            content.append(_Text(part.text) if type(part) is Text else _file(part))
        if content and len(round.blocks) == 1:  # as in most rounds
            only = round.blocks[0]
            if type(only) is Text and not only.origin:
                return [Said("assistant", [_Text(only.text)]), Said("user", content)]
            if type(only) is ToolCall and not only.origin:
                return [Said("assistant", [_ToolUse(only.id, only.name, only.args)]), Said("user", content)]
        if not (said := _assistant_content(round)):
            return [Said("user", content or [_Text("Continue.")])]
        # A paused turn ends the request, and the model goes on with it.
        return [Said("assistant", said), Said("user", content)] if content else [Said("assistant", said)]

    def decoder(self, reply: Reply) -> Decoder:
        return MessagesDecoder(reply)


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
    # A message may not end in thinking, nor a request in blank space.
    while content and type(content[-1]) is dict and _is_thinking(content[-1]):
        content.pop()
    if not (round.results or round.user) and content and type(last := content[-1]) is _Text:
        last.text = last.text.rstrip()
    return content


def _is_thinking(block: object) -> bool:
    return type(block) is dict and block.get("type") in ("thinking", "redacted_thinking")


def _is_unanswered(use: dict[str, Any], round: Round) -> bool:
    vendors = (block.data for block in round.blocks if block.type == "vendor")
    return "input" in use and all(each.get("tool_use_id") != use.get("id") for each in vendors)


def _file(file: File) -> dict[str, Any]:
    if file.url:
        source = {"type": "url", "url": file.url}
    elif is_text(file.media_type):
        source = {"type": "text", "media_type": "text/plain", "data": text_of(file)}
        return {"type": "document", "source": source, "title": (file.filename or file.media_type)[:500]}
    else:
        source = {"type": "base64", "media_type": file.media_type, "data": file.data}
    return {"type": "image" if file.media_type.startswith("image/") else "document", "source": source}
