"""Requests in the Chat Completions protocol. What differs between its hosts is a `Dialect`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from msgspec import Struct
from msgspec.structs import replace

from ..._base.json import to_json
from .._history.repair import Round, Rules
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import Block, File, Text, Thinking, ToolCall, name_of, result_text
from .._reply.assembly import Reply
from .._request import Options, ResponseFormat, ToolSpec
from .._schemas.vendors import object_schema, schema_prompt, strict_schema, tool_schema
from .._tools import vendor_tools
from .chat_decoder import ChatDecoder
from .common import (
    AFTER_RESULTS,
    NO_ANSWER,
    UNSIGNED,
    Said,
    cache_key,
    data_url,
    files_after,
    format_name,
    is_object,
    openai_choice,
)
from .models import openai_model, sampling

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

# These rules come with a model's chat template, so they hold wherever the model runs.
MISTRAL_MODELS = "(?i)(mi[sx]|mini?s|magis|devs|codes|pix|vox|maths)tral"
MISTRAL_BRIDGE = {"role": "assistant", "content": AFTER_RESULTS}
"""Goes between a tool result and a user message, which Mistral's models refuse as neighbours."""
_AUDIO = {"audio/wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_MISTRAL_CALL_ID = "[a-zA-Z0-9]{9}"
_CALL_IDS = {
    "(?i)kimi": "[a-zA-Z0-9_.:-]{1,128}",  # it calls worse when its ids, "functions.name:0", are changed
    "(?i)gemini": "[a-zA-Z0-9_-]{1,128}",  # OpenRouter finds a call's thought signature by its id
}


class Dialect(Struct, frozen=True, kw_only=True):
    """How one host speaks Chat Completions. The defaults suit a server that nothing is known of."""

    max_tokens: str = "max_tokens"
    """The name of the output limit."""
    effort: Callable[[str], dict[str, Any]] = lambda effort: {"reasoning_effort": effort}
    maps_options: bool = False
    """The host itself turns the output limit and "max" effort into what a model takes."""
    asks_for_usage: bool = True
    media_types: tuple[str, ...] = (*IMAGES, "application/pdf")
    file_models: str = ""
    """A pattern for the models that take files."""
    audio_models: str | None = None
    """A pattern for those that also take WAV and MP3."""
    url_types: tuple[str, ...] = ("image/",)
    audio: Callable[[str, str], object] = lambda data, format: {"data": data, "format": format}
    pdf: Callable[[str, str], dict[str, Any]] = lambda name, url: {
        "type": "file",
        "file": {"filename": name, "file_data": url},
    }
    schema_models: str | None = ""
    """A pattern for the models that take a JSON Schema as their format; None if none does."""
    strict: bool = False
    """A format is only enforced if it is marked strict, and its root must be an object."""
    streams_formats: bool = True
    cache_control_models: str | None = None
    """A pattern for the models that cache a prompt only when asked to."""
    cache_key_models: str | None = None
    """A pattern for those that take `prompt_cache_key`."""
    wants_reasoning: bool = False
    """A message with calls is refused without `reasoning_content`, also one of another model."""
    mistral_rules: bool = False
    obeys_choice: bool = False
    """Other servers ignore `tool_choice`, or all of it but "required"."""
    vendor_forms: Mapping[str, Mapping[str, Any]] = {}
    """Its `web_search` and `code_execution`."""


class _ToolSaid(Struct, tag_field="role", tag="tool", gc=False):
    tool_call_id: str
    content: str


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _Call(Struct, omit_defaults=True, gc=False):
    id: str
    type: str
    function: _Function
    extra_content: object = None


class _Reply(Struct, tag_field="role", tag="assistant", omit_defaults=True, gc=False):
    content: object
    annotations: tuple[object, ...] = ()  # with them, OpenRouter does not parse and bill a PDF again
    tool_calls: tuple[_Call, ...] = ()
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Sequence[object] | None = None


class ChatCompletions(HttpProvider):
    def __init__(self, model: str, host: Host, dialect: Dialect, **options: Unpack[ProviderOptions]) -> None:
        super().__init__(model, host, **options)
        self._dialect = dialect
        self._mistral_rules = dialect.mistral_rules or self._is(MISTRAL_MODELS)
        self._signs_calls = self._is("^(models/|google/)?gemini-[3-9]") and host.name != "openrouter"
        call_id = next((ids for models, ids in _CALL_IDS.items() if self._is(models)), Rules().call_id)
        self.rules = Rules(
            call_id=_MISTRAL_CALL_ID if self._mistral_rules else call_id,
            media_types=(dialect.media_types if self._is(dialect.file_models) else ())
            + (tuple(_AUDIO) if self._is(dialect.audio_models) else ()),
            url_types=dialect.url_types,
        )

    def path(self) -> str:
        return "/chat/completions"

    def supports_format(self, response_format: ResponseFormat) -> bool:
        root_fits = not self._dialect.strict or is_object(response_format)
        return root_fits and self._is(self._dialect.schema_models)

    def settings(self, options: Options) -> dict[str, Any]:
        options, choice = openai_choice(options, is_obeyed=self._dialect.obeys_choice)
        dialect, format, system = self._dialect, options.response_format, options.system_prompt
        if format and not self.supports_format(format):
            system = schema_prompt(system, format.schema)
        streams = self.streams and (dialect.streams_formats or not format)
        temperature, effort = sampling(self.model, options, has_max=dialect.maps_options)
        known = None if dialect.maps_options else openai_model(self.model)
        max_tokens = "max_completion_tokens" if known and known.efforts else dialect.max_tokens
        return {
            "model": self.model,
            "stream": streams,
            "stream_options": {"include_usage": True} if streams and dialect.asks_for_usage else None,
            "temperature": temperature,
            max_tokens: options.max_output_tokens,
            **(dialect.effort(effort) if effort else {}),
            "cache_control": {"type": "ephemeral"} if self._is(dialect.cache_control_models) else None,
            "prompt_cache_key": cache_key(options) if self._is(dialect.cache_key_models) else None,
            "tools": function_tools(options.functions) + vendor_tools(options, dialect.vendor_forms) or None,
            "tool_choice": choice
            if choice in (None, "none", "required")
            else {"type": "function", "function": {"name": choice}},
            "response_format": format and self._format(format),
            "messages": [{"role": "system", "content": system}] if system else [],
        }

    def messages(self, round: Round) -> list[Any]:
        blocks, user = round.blocks, round.user
        messages: list[object]
        if len(blocks) == 1 and type(said := blocks[0]) is Text and said.text:
            messages = [Said("assistant", said.text)]
        else:
            messages = [self._assistant(blocks)] if blocks else []
        for result in round.results:
            value = result.result
            messages.append(_ToolSaid(result.call_id, value if type(value) is str else result_text(value)))
            if result.files and user is round.user:
                user = [*files_after(round.results), *user]
        if user:
            if round.results and self._mistral_rules:
                messages.append(MISTRAL_BRIDGE)
            only = user[0] if len(user) == 1 else None
            messages.append(Said("user", only.text if type(only) is Text else self._user_content(user)))
        return messages

    def decoder(self, reply: Reply) -> Decoder:
        return ChatDecoder(reply)

    def _is(self, models: str | None) -> bool:
        return models is not None and re.search(models, self.model) is not None

    def _format(self, format: ResponseFormat) -> dict[str, Any] | None:
        if not self.supports_format(format):
            return {"type": "json_object"} if is_object(format) else None
        name = format_name(format)
        if self._dialect.strict and (schema := strict_schema(format.schema)):
            return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, "strict": True}}
        return {"type": "json_schema", "json_schema": {"name": name, "schema": object_schema(format.schema)}}

    def _assistant(self, blocks: Sequence[Block]) -> object:
        message = _Reply("")
        text = ""
        thoughts: tuple[Thinking, ...] = ()
        for block in blocks:
            if type(block) is ToolCall:
                call = _Call(block.id, "function", _Function(block.name, to_json(block.args)))
                if block.signature or (self._signs_calls and not message.tool_calls):
                    call.extra_content = {"google": {"thought_signature": block.signature or UNSIGNED}}
                message.tool_calls += (call,)
            elif type(block) is Text:
                text += block.text
            elif block.type == "thinking":
                thoughts += (block,)
            elif block.type == "vendor" and block.name == "annotation":
                message.annotations += (block.data,)
        message.content = text or (None if message.tool_calls else NO_ANSWER)
        if message.tool_calls and self._dialect.wants_reasoning:
            message.reasoning_content = ""
        return replace(message, **_reasoning(thoughts, text)) if thoughts else message

    def _user_content(self, parts: list[Text | File]) -> Any:
        texts = [part.text for part in parts if isinstance(part, Text)]
        if len(texts) == len(parts):
            return "\n\n".join(texts)  # some servers take no list
        return [
            {"type": "text", "text": part.text} if isinstance(part, Text) else self._file(part)
            for part in parts
        ]

    def _file(self, file: File) -> dict[str, Any]:
        url = data_url(file)
        if file.media_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": url}}
        if file.media_type.startswith("video/"):
            return {"type": "video_url", "video_url": {"url": url}}
        if file.media_type.startswith("audio/"):
            format = _AUDIO.get(file.media_type, file.media_type.removeprefix("audio/"))
            return {"type": "input_audio", "input_audio": self._dialect.audio(file.data, format)}
        return self._dialect.pdf(name_of(file), url)


def function_tools(tools: Sequence[ToolSpec]) -> list[dict[str, Any]]:
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool_schema(tool.parameters)}
        for tool in tools
    ]
    return [{"type": "function", "function": function} for function in functions]


def _reasoning(thoughts: Sequence[Thinking], text: str) -> dict[str, Any]:
    """The fields that return reasoning the way it came; see `ChatDecoder`."""
    fields: dict[str, Any] = {}
    details: list[dict[str, Any]] = []
    chunks: list[dict[str, Any]] = []
    for block in thoughts:
        extra = block.extra or {}
        if (field := extra.get("field")) == "content":
            chunks.append({"type": "thinking", "thinking": [{"type": "text", "text": block.thinking}]})
            if block.signature:
                chunks[-1]["signature"] = block.signature
        elif field in ("reasoning_content", "reasoning"):
            fields[field] = fields.get(field, "") + block.thinking
        for detail in extra.get("details", ()):
            if details and detail.get("signature") and not detail.get("text") and _is_unsigned(details[-1]):
                # The signature came after its block's end.
                details[-1] = details[-1] | {"signature": detail["signature"]}
            else:
                details.append(detail)
    if details:
        fields.pop("reasoning", None)  # OpenRouter's digest of the details
        if usable := [detail for detail in details if not _is_unsigned(detail)]:
            fields["reasoning_details"] = usable
    if chunks:
        fields["content"] = [*chunks, {"type": "text", "text": text}] if text else chunks
    return fields


def _is_unsigned(detail: dict[str, Any]) -> bool:
    """Claude refuses its own thinking without the signature, as an abort leaves it."""
    is_claudes = detail.get("type") == "reasoning.text" and str(detail.get("format")).startswith("anthropic")
    return is_claudes and not detail.get("signature")
