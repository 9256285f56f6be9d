"""Requests of Bedrock's Converse protocol, which is one shape with other rules for each family of models."""

import re
from copy import copy
from functools import cached_property
from itertools import count
from typing import Any, Self, Unpack
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from ..._base.ids import new_id
from ..._base.json import to_json
from ..._base.limits import MB
from .._errors import ProviderError
from .._history.repair import Round, Rules
from .._http.framing import AwsEvents
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import (
    MEDIA_TYPES,
    AssistantMessage,
    File,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    VendorBlock,
)
from .._outlet import Outlet
from .._reply.assembly import Reply
from .._request import Completion, Options, Request, ResponseFormat, ToolSpec
from .._schemas.vendors import anthropic_schema, schema_prompt, tool_schema
from .._tools import asked_in_prompt, vendor_tools, with_usable_choice
from .anthropic import Messages
from .common import AFTER_RESULTS, NO_ANSWER, CamelCase, Said, nonblank_text
from .converse_decoder import ConverseDecoder
from .models import NOT_CLAUDE, claude_version

_FORMATS = {
    MEDIA_TYPES[name]: (kind, {"m4a": "mp4"}.get(name, name))
    for kind, names in {
        "image": "png jpeg gif webp",
        "document": "pdf csv doc docx xls xlsx html txt md",
        "video": "mp4 mpeg webm mov",
        "audio": "mp3 wav aac flac ogg m4a",
    }.items()
    for name in names.split()
}
_CACHE_POINT = {"cachePoint": {"type": "default"}}
_NUMBER = new_id().encode()  # stands for a document's number until the body is whole, and is never sent
_NO_TOOL = ToolSpec("no_tool", "Does nothing. No tools are available now, so do not call any.", {})
_NOVA_TOOLS = {
    "web_search": {"systemTool": {"name": "nova_grounding"}},
    "code_execution": {"systemTool": {"name": "nova_code_interpreter"}},
}
_TAKES_FORMAT = (
    r"gemma-3-(12|27)b|minimax-m2|mistral-large-3|ministral-3|magistral|voxtral|nemotron|qwen3|glm-|kimi"
)
_THINKS_ACROSS_CALLS = "gpt-oss|minimax|kimi"  # others refuse unsigned thinking, or ignore it
_THREE_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class _Family(Struct, frozen=True):
    """What Bedrock lets these models have. The defaults suit any model."""

    files: tuple[str, ...] = tuple(_FORMATS)
    in_results: tuple[str, ...] = ()
    beside_results: tuple[str, ...] = ()
    """The kinds of content inside a tool's result, and in the same message as one."""
    has_status: bool = False
    can_force: bool = False


_CLAUDE = _Family(
    tuple(type for type, (kind, _) in _FORMATS.items() if kind in ("image", "document")),
    in_results=("image", "document"),
    beside_results=("text", "image"),
    has_status=True,
    can_force=True,
)
_NOVA = _Family(
    in_results=("image",), beside_results=("text", "image", "document"), has_status=True, can_force=True
)


class Converse(HttpProvider):
    framing = AwsEvents
    id_header = "x-amzn-requestid"

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        super().__init__(model, host, **options)
        version = claude_version(model)
        self._claude = Messages(model, host, **options) if version != NOT_CLAUDE else None
        self._is_nova = "nova" in model
        # A profile of one's own does not tell its model, so it is offered what a refusal can take back.
        is_unknown = bool(re.search("application-inference-profile|provisioned-model|prompt-router", model))
        can_force = is_unknown or bool(re.search("glm-|kimi|mistral-large", model))
        self._family = _CLAUDE if self._claude else _NOVA if self._is_nova else _Family(can_force=can_force)
        self._caches = version >= (3, 7) or "3-5-haiku" in model or self._is_nova or is_unknown
        self._streams_tools = True
        self._calls_as_text = False
        self.rules = Rules(
            call_id=r"[a-zA-Z0-9_-]{1,64}",
            media_types=self._family.files,
            image_limit=(25 if self._is_nova else 5) * MB,
            file_limit=25 * MB,
            url_types=() if self._claude else ("",),
            url_schemes=("s3",),
        )

    def path(self) -> str:
        return f"/model/{quote(self.model, safe='')}/converse{'-stream' if self.streams else ''}"

    def supports_format(self, response_format: ResponseFormat) -> bool:
        takes = (4, 5) <= claude_version(self.model) <= (4, 6) or re.search(_TAKES_FORMAT, self.model)
        return bool(takes) and anthropic_schema(response_format.schema) is not None

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        """Converse cannot forbid calls, and refuses a history with calls unless there are tools."""
        provider = self
        if request.tool_choice == "none":
            provider, request = self._without_tools, asked_in_prompt(request)
        elif not (request.tools or "toolConfig" in (request.extra_body or ())) and _has_calls(request):
            request = replace(request, tools=[_NO_TOOL], tool_choice=None)
        if self._streams_tools or not request.tools:
            try:
                return await HttpProvider.send(provider, request, outlet)
            except ProviderError as error:
                if not (self.streams and "tool use in streaming mode" in error.message):
                    raise
                self._streams_tools = False
                await outlet.retry(error.issue)
        return await HttpProvider.send(self._whole, request, outlet)

    @cached_property
    def _without_tools(self) -> Self:
        twin = copy(self)
        twin._calls_as_text = True
        return twin

    @cached_property
    def _whole(self) -> Self:
        twin = copy(self)
        twin.streams = False
        vars(twin).pop("_endpoint", None)
        return twin

    def settings(self, options: Options) -> dict[str, Any]:
        config, fields, output = self._tuning(options)
        thinks = self._claude and fields.get("thinking", {}).get("type") not in (None, "disabled")
        options = with_usable_choice(options, can_force=self._family.can_force and not thinks)
        prompt, format, choice = options.system_prompt or "", options.response_format, options.tool_choice
        if format and self.supports_format(format):
            schema = {"name": format.name, "schema": to_json(anthropic_schema(format.schema))}
            output["textFormat"] = {"type": "json_schema", "structure": {"jsonSchema": schema}}
        elif format:
            prompt = schema_prompt(prompt, format.schema)
        system: list[dict[str, Any]] = [{"text": prompt}] if prompt.strip() else []
        tools = [*map(_tool, options.functions), *vendor_tools(options, _NOVA_TOOLS if self._is_nova else {})]
        # Another mark follows the conversation's end; this one lets conversations share their start.
        if self._wants_cache(options) and (shared := system or (tools if self._claude else None)):
            shared.append(_CACHE_POINT)
        tool_config: dict[str, Any] = {"tools": tools}
        if choice:
            tool_config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
        return {
            "system": system or None,
            "inferenceConfig": {key: value for key, value in config.items() if value is not None} or None,
            "additionalModelRequestFields": fields or None,
            "outputConfig": output or None,
            "toolConfig": tool_config if tools else None,
        }

    def _wants_cache(self, options: Options) -> bool:
        return self._caches and (options.extra_body or {}).get("cache_control", True) is not None

    def _tuning(self, options: Options) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """`inferenceConfig`, the model's own fields, and `outputConfig`."""
        config = {"maxTokens": options.max_output_tokens, "temperature": options.temperature}
        effort, extra = options.reasoning_effort, options.extra_body or {}
        if self._claude:
            given = extra.get("additionalModelRequestFields") or {}
            limit = (extra.get("inferenceConfig") or {}).get("maxTokens") or options.max_output_tokens
            plain = Options(
                temperature=options.temperature,
                max_output_tokens=limit,
                reasoning_effort=effort,
                extra_body=given,
            )
            own = self._claude.settings(plain)
            if claude_version(self.model) >= (3, 7):  # Bedrock's default would cut off long answers
                config["maxTokens"] = own["max_tokens"]
            (own["thinking"] or {}).pop("block_binding", None)
            own["thinking"] = (own["thinking"] or {}) | (given.get("thinking") or {})
            fields = {key: own[key] for key in ("thinking", "output_config") if own[key]}
            return config | {"temperature": own["temperature"]}, fields, {}
        level = _THREE_LEVELS.get(effort or "", effort)
        if not effort or (effort == "none" and "gpt-oss" not in self.model):
            return config, {}, {}
        if self._is_nova:
            reasoning = {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": level}}
            return {} if level == "high" else config, reasoning, {}  # "high" takes no other setting
        if "gpt-oss" in self.model:
            return config, {"reasoning_effort": level}, {}
        if "qwen" in self.model:
            return config, {"reasoning_config": "low" if level == "low" else "high"}, {}
        return config, {}, {"effort": "low" if effort == "minimal" else effort}

    def messages(self, round: Round) -> list[Any]:
        said = [Said("assistant", self._assistant_content(round))] if round.blocks else []
        content: list[object] = []
        parts: list[Text | File] = []
        for result in round.results:
            if self._calls_as_text:
                parts += Text(f"[{result.name} returned: {result.text}]"), *result.files
            else:
                content.append(self._result(result, parts))
        if not (parts or round.user):
            said.append(Said("user", content or [_Text("Continue.")]))
            return said
        parts += round.user
        if content and not set(map(_kind, parts)).issubset(self._family.beside_results):
            said += Said("user", content), Said("assistant", [_Text(AFTER_RESULTS)])
            content = []
        for part in parts:
            content.append(_Text(part.text) if type(part) is Text else _file(part))
        if type(part) is not Text and "document" in map(_kind, parts):
            # A document needs a text in its message, and a cache point cannot follow one.
            content.append(_Text("(End of the files.)"))
        said.append(Said("user", content))
        return said

    def _assistant_content(self, round: Round) -> list[object]:
        content: list[object] = []
        for block in round.blocks:
            if type(block) is Text:
                if block.text and not block.text.isspace():
                    content.append(_Text(block.text))
            elif type(block) is ToolCall:
                content.append(
                    _Text(f"[I called {block.name} with {to_json(block.args)}]")
                    if self._calls_as_text
                    else _Call(_ToolUse(block.id, block.name, block.args))
                )
            elif type(block) is VendorBlock:
                if not self._calls_as_text and _is_paired(block, round):
                    content.append(block.data)
            elif type(block) is Thinking:
                if block.extra and "redacted" in block.extra:
                    content.append(_Reasoning({"redactedContent": block.signature}))
                elif block.signature:
                    content.append(
                        _Reasoning({"reasoningText": {"text": block.thinking, "signature": block.signature}})
                    )
                elif round.results and block.thinking and re.search(_THINKS_ACROSS_CALLS, self.model):
                    content.append(_Reasoning({"reasoningText": {"text": block.thinking}}))
        while content and type(content[-1]) is _Reasoning:  # a message may not end in thinking
            content.pop()
        return content or [_Text(NO_ANSWER)]

    def _result(self, message: ToolResultMessage, following: list[Text | File]) -> object:
        """Files that this model does not take inside a result are added to `following`."""
        text, family = nonblank_text(message.result), self._family
        if not (message.files or message.is_error):
            return _Result(_ToolResult(message.call_id, [_Text(text)]))
        content: list[object] = [
            _Text(f"Error: {text}" if message.is_error and not family.has_status else text)
        ]
        others = []
        for file in message.files:
            if _kind(file) in family.in_results and not file.url:
                content.append(_file(file))
            else:
                others.append(file)
        if others:
            following += Text(f"Files returned by {message.name}:"), *others
        status = "error" if message.is_error and family.has_status else None
        return _Result(_ToolResult(message.call_id, content, status))

    def finish_body(self, pieces: list[bytes], request: Request) -> list[bytes]:
        numbers = count(1)  # no two documents of a request may have the same name
        for index, piece in enumerate(pieces):
            if _NUMBER in piece:
                pieces[index] = re.sub(_NUMBER, lambda _: b"%d" % next(numbers), piece)
        # Nova takes a cache point only after text, the one block that ends in a string.
        if self._wants_cache(request) and (not self._is_nova or pieces[-1].endswith(b'"}]}]}')):
            pieces[-1] = pieces[-1][:-4] + b',{"cachePoint":{"type":"default"}}]}]}'
        return pieces

    def decoder(self, reply: Reply) -> Decoder:
        return ConverseDecoder(reply)


class _Text(CamelCase):
    text: str


class _Reasoning(CamelCase):
    reasoning_content: dict[str, Any]


class _ToolUse(CamelCase):
    tool_use_id: str
    name: str
    input: dict[str, Any]


class _Call(CamelCase):
    tool_use: _ToolUse


class _ToolResult(CamelCase):
    tool_use_id: str
    content: list[object]
    status: str | None = None


class _Result(CamelCase):
    tool_result: _ToolResult


def _tool(tool: ToolSpec) -> dict[str, Any]:
    description = {"description": tool.description} if tool.description else {}
    return {
        "toolSpec": {"name": tool.name, **description, "inputSchema": {"json": tool_schema(tool.parameters)}}
    }


def _format(file: File) -> tuple[str, str]:
    """A type that only `media_types` has let in is named by its own words."""
    kind, _, format = file.media_type.partition("/")
    return _FORMATS.get(file.media_type) or (
        kind if kind in ("image", "video", "audio") else "document",
        format,
    )


def _kind(part: Text | File) -> str:
    return _format(part)[0] if isinstance(part, File) else "text"


def _file(file: File) -> dict[str, Any]:
    kind, format = _format(file)
    source = {"s3Location": {"uri": file.url}} if file.url else {"bytes": file.data}
    block: dict[str, Any] = {"format": format, "source": source}
    if kind == "document":
        name = " ".join(re.findall(r"[a-zA-Z0-9-]+", file.filename or ""))[:100].strip() or "document"
        block["name"] = f"{name} ({_NUMBER.decode()})"
    return {kind: block}


def _has_calls(request: Request) -> bool:
    return any(
        type(block) in (ToolCall, VendorBlock)
        for message in request.messages
        if type(message) is AssistantMessage
        for block in message.content
    )


def _is_paired(block: VendorBlock, round: Round) -> bool:
    """A use of the vendor's tool goes back only with its result."""

    def id_of(block: VendorBlock, key: str) -> object:
        return inner.get("toolUseId") if isinstance(inner := block.data.get(key), dict) else None

    own, other = ("toolUse", "toolResult") if "toolUse" in block.data else ("toolResult", "toolUse")
    ids = [id_of(each, other) for each in round.blocks if type(each) is VendorBlock]
    return id_of(block, own) is not None and id_of(block, own) in ids
