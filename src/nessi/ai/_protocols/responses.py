"""Requests in OpenAI's Responses protocol. Nothing is stored at the vendor: each holds the whole history."""

from collections.abc import Sequence
from typing import Any, Unpack

from msgspec import Struct
from msgspec.structs import replace

from ..._base.json import to_json
from ..._base.limits import MB
from .._history.repair import Round, Rules
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import OFFICE, TEXTS, Block, File, Text, Thinking, ToolCall, name_of, result_text
from .._reply.assembly import Reply
from .._request import Options, ResponseFormat
from .._schemas.vendors import object_schema, schema_prompt, strict_schema, tool_schema
from .._tools import vendor_tools
from .common import Said, cache_key, data_url, files_after, format_name, is_object, openai_choice
from .models import is_named_by_openai, openai_model, sampling
from .responses_decoder import ResponsesDecoder, awaits_answer


class Responses(HttpProvider):
    messages_key = "input"
    rules = Rules(call_id=r"[a-zA-Z0-9_-]{1,64}", file_limit=50 * MB * 4 // 3, url_types=("",))

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        super().__init__(model, host, **options)
        self._is_openai = is_named_by_openai(model)
        if openai_model(model):
            self.rules = replace(self.rules, media_types=(*self.rules.media_types, *TEXTS, *OFFICE))

    def path(self) -> str:
        return "/responses"

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return is_object(response_format)

    def settings(self, options: Options) -> dict[str, Any]:
        options, choice = openai_choice(options, is_obeyed=self._is_openai)  # not by Ollama and llama.cpp
        model, format, known = self.model, options.response_format, openai_model(self.model)
        temperature, effort = sampling(model, options)
        thinks, is_plain = effort not in (None, "none"), known and not known.efforts
        prompt, is_native = options.system_prompt, format and self.supports_format(format)
        if format and not (is_native and self._is_openai):  # llama.cpp ignores the format
            prompt = schema_prompt(prompt, format.schema)
        own_tools = vendor_tools(options, self._vendor_forms())
        include = [] if is_plain else ["reasoning.encrypted_content"]
        if known and any(tool.get("type") == "code_interpreter" for tool in own_tools):
            include.append("code_interpreter_call.outputs")  # or the model would not see them again
        return {
            "model": model,
            "stream": self.streams,
            "store": False,
            "include": include or None,
            "prompt_cache_key": cache_key(options) if known else None,
            "temperature": temperature,
            "max_output_tokens": options.max_output_tokens,
            "reasoning": {"effort": effort} | ({"summary": "auto"} if thinks else {}) if effort else None,
            "text": {"format": _format(format)} if format and is_native else None,
            "tools": [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool_schema(tool.parameters),
                    "strict": False,  # left out, it makes every optional parameter required
                }
                for tool in options.functions
            ]
            + own_tools
            or None,
            "tool_choice": choice
            if choice in (None, "none", "required")
            else {"type": "function", "name": choice},
            "instructions": prompt or None,
        }

    def _vendor_forms(self) -> dict[str, dict[str, Any]]:
        container = {} if "grok" in self.model else {"container": {"type": "auto"}}
        return {
            "web_search": {"type": "web_search"},
            "code_execution": {"type": "code_interpreter"} | container,
        }

    def messages(self, round: Round) -> list[Any]:
        items, user = _assistant_items(round.blocks), round.user
        callers = _callers(round.blocks) if round.results else {}
        for result in round.results:
            output: Any = result_text(result.result)
            if result.files and self._is_openai:
                output = [_part(Text(output)), *map(_part, result.files)]
            elif result.files:  # llama.cpp refuses them in a result
                user = files_after(round.results) + round.user
            items.append(_Result(result.call_id, output, callers.get(result.call_id)))
        if user:
            only = user[0] if len(user) == 1 else None
            items.append(Said("user", only.text if type(only) is Text else list(map(_part, user))))
        return items

    def decoder(self, reply: Reply) -> Decoder:
        return ResponsesDecoder(reply)


class _Item(Struct, omit_defaults=True, kw_only=True, gc=False):
    """What the model has written. These fields go back as they came."""

    id: str | None = None
    phase: str | None = None
    namespace: str | None = None
    caller: object = None


class _Message(_Item, tag="message"):
    role: str
    content: object
    status: str | None = None


class _Call(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _Result(Struct, tag="function_call_output", omit_defaults=True, gc=False):
    call_id: str
    output: object
    caller: object = None


def _format(format: ResponseFormat) -> dict[str, Any]:
    strict = strict_schema(format.schema)
    return {
        "type": "json_schema",
        "name": format_name(format),
        "schema": strict or object_schema(format.schema),
        "strict": strict is not None,
    }


def _part(part: Text | File) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "input_text", "text": part.text}
    url = data_url(part)
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "filename": name_of(part), "file_data": url}


def _callers(blocks: Sequence[Block]) -> dict[str, object]:
    """By the call's id: the vendor's code that made it, which its result must name too."""
    callers = {}
    for block in blocks:
        if block.extra and type(block) is ToolCall:
            callers[block.id] = block.extra.get("caller")
    return callers


def _assistant_items(blocks: Sequence[Block]) -> list[object]:
    """Reasoning goes back only with an item after it, and an item has its id only after its reasoning."""
    items: list[object] = []
    thoughts: tuple[Thinking, ...] = ()
    reasoned = False
    for index, block in enumerate(blocks):
        item: _Item | dict[str, Any]
        if type(block) is Text:
            item = _Message("assistant", block.text)
        elif type(block) is ToolCall:
            item = _Call(block.id, block.name, to_json(block.args))
        elif block.type == "vendor" and not awaits_answer(block.data, blocks[index + 1 :]):
            item = block.data
        else:
            thoughts = (*thoughts, block) if block.type == "thinking" else ()
            continue
        if thoughts:
            reasoning = _reasoning_items(thoughts)
            items += reasoning
            reasoned, thoughts = bool(reasoning), ()
        if (extra := block.extra) and isinstance(item, _Item):
            item.id = extra.get("id") or None if reasoned else None
            item.phase, item.namespace, item.caller = map(extra.get, ("phase", "namespace", "caller"))
            if item.id and type(item) is _Message:
                item.content = [{"type": "output_text", "text": item.content, "annotations": []}]
                item.status = "completed"
        items.append(item)
    return items


def _reasoning_items(thoughts: Sequence[Thinking]) -> list[dict[str, Any]]:
    """Each part of an item is a block. An item that holds only summaries would be looked up by its id."""
    items: dict[str, dict[str, Any]] = {}
    for block in thoughts:
        if block.extra and (item_id := block.extra.get("id")):
            item = items.setdefault(item_id, {"type": "reasoning", "id": item_id, "summary": []})
            if block.thinking and "raw" in block.extra:
                item.setdefault("content", []).append({"type": "reasoning_text", "text": block.thinking})
            elif block.thinking:
                item["summary"].append({"type": "summary_text", "text": block.thinking})
            if block.signature:
                item["encrypted_content"] = block.signature
    return [item for item in items.values() if "encrypted_content" in item or "content" in item]
