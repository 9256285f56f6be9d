"""Google's generateContent protocol."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Unpack
from urllib.parse import quote

from msgspec import Raw, Struct, json

from ..._base.json import decode, encode, to_json
from ..._base.limits import JSON_DEPTH, MB
from .._errors import ProviderError, vendor_error
from .._events import BlockKind
from .._history.repair import Round, Rules
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import (
    Citation,
    File,
    ToolResultMessage,
    Usage,
    VendorBlock,
    citation,
    media_types,
    service_tier,
)
from .._reply.assembly import Draft, Reply
from .._request import Options, ResponseFormat
from .._schemas.vendors import gemini_schema, is_recursive, tool_schema
from .._tools import vendor_tools, with_usable_choice
from .chat import NO_ANSWER, UNSIGNED

_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24_576}
_CHOICES = {"none": {"mode": "NONE"}, "required": {"mode": "ANY"}}
_VENDOR_FORMS: dict[str, dict[str, Any]] = {
    "web_search": {"googleSearch": {}},
    "code_execution": {"codeExecution": {}},
}
_IN_RESULTS = ("image/png", "image/jpeg", "image/webp", "application/pdf", "text/plain")
_GROUNDING = "groundingMetadata"
_HAS_MINIMAL_LEVEL = re.compile(r"gemini-3(\.[1-6])?-flash")


class GenerateContent(HttpProvider):
    messages_key = "contents"
    rules = Rules(
        call_id=r"[a-zA-Z0-9_-]{1,64}",
        media_types=(
            *_IN_RESULTS,
            "image/heic",
            "image/heif",
            "audio/mp3",
            *media_types("audio/", "video/"),
            "text/csv",
            "text/html",
        ),
        url_types=("",),
        url_schemes=("https", "http", "gs"),
        takes_own_files=True,
        file_limit=100 * MB,
    )

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        super().__init__(model, host, **options)
        self._before_gemini_3 = bool(re.search(r"gemini-[12]\b", model))

    def path(self) -> str:
        resource = quote(self.model if "/" in self.model else f"models/{self.model}")
        return f"/v1beta/{resource}:{'streamGenerateContent?alt=sse' if self.streams else 'generateContent'}"

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return not is_recursive(response_format.schema)  # a cycle is unrolled only a few times, or refused

    def settings(self, options: Options) -> dict[str, Any]:
        options = with_usable_choice(options)
        format, effort, prompt = options.response_format, options.reasoning_effort, options.system_prompt
        config = {
            "temperature": options.temperature,
            "maxOutputTokens": options.max_output_tokens,
            "thinkingConfig": self._thinking(effort) if effort else None,
            "responseMimeType": format and "application/json",
            "responseJsonSchema": format and gemini_schema(format.schema),
        }
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parametersJsonSchema": gemini_schema(tool_schema(tool.parameters)),
            }
            for tool in options.functions
        ]
        tools = vendor_tools(options, _VENDOR_FORMS)
        tool_config: dict[str, Any] = {}
        if options.tool_choice == "none":
            tools = []  # the mode governs only functions
        has_both = functions and (tools or (options.extra_body or {}).get("tools"))
        if has_both and not self._before_gemini_3 and self.name != "vertex":  # Vertex refuses the field
            tool_config["includeServerSideToolInvocations"] = True
        if functions and (choice := options.tool_choice):
            named = {"mode": "ANY", "allowedFunctionNames": [choice]}
            tool_config["functionCallingConfig"] = _CHOICES.get(choice, named)
        return {
            "generationConfig": {key: value for key, value in config.items() if value is not None} or None,
            "tools": [{"functionDeclarations": functions}, *tools] if functions else tools or None,
            "toolConfig": tool_config or None,
            "systemInstruction": {"parts": [{"text": prompt}]} if prompt else None,
        }

    def _thinking(self, effort: str) -> dict[str, Any]:
        effort = "high" if effort in ("xhigh", "max") else effort
        if effort not in _BUDGETS:
            raise ValueError(f"reasoning_effort must be {', '.join(_BUDGETS)}, xhigh or max; not {effort!r}.")
        if self._before_gemini_3:
            budget = max(_BUDGETS[effort], 128 if "-pro" in self.model else 0)  # these cannot stop thinking
            return {"thinkingBudget": budget, "includeThoughts": effort != "none"}
        least = "minimal" if _HAS_MINIMAL_LEVEL.search(self.model) else "low"
        level = least if effort in ("none", "minimal") else effort
        return {"thinkingLevel": level, "includeThoughts": effort != "none"}

    def messages(self, round: Round) -> list[Any]:
        contents = [{"role": "model", "parts": self._model_parts(round)}] if round.blocks else []
        user: list[dict[str, Any]] = []
        if round.results:
            # All results are one turn, which holds nothing else.
            contents.append({"role": "user", "parts": [self._result(item, user) for item in round.results]})
        for part in round.user:
            user.append({"text": part.text} if part.type == "text" else _file(part))
        if user:
            contents.append({"role": "user", "parts": user})
        return contents

    def _model_parts(self, round: Round) -> list[dict[str, Any]]:
        parts = []
        stand_in = None if self._before_gemini_3 else UNSIGNED
        for block in round.blocks:
            signature = block.signature
            part: dict[str, Any]
            if block.type == "text":
                part = {"text": block.text}
            elif block.type == "tool_call":
                part = {"functionCall": {"id": block.id, "name": block.name, "args": block.args}}
                signature, stand_in = signature or stand_in, None  # only the first call is signed
            elif block.type == "file":
                part = _file(block)
            elif block.type == "vendor" and block.name != _GROUNDING:
                part = dict(block.data)
            elif block.type == "thinking" and signature:
                part = {"text": block.thinking, "thought": True}
            else:
                continue
            if signature:
                part["thoughtSignature"] = signature
            parts.append(part)
        return parts or [{"text": NO_ANSWER}]

    def _result(self, message: ToolResultMessage, next_turn: list[dict[str, Any]]) -> dict[str, Any]:
        """Files that the model does not take inside a result are added to `next_turn`."""
        value = message.result
        if not isinstance(value, str) and b'"$ref"' in (text := encode(value)):
            value = text.decode()  # as a key, it would have to name an attached file
        response = {"error" if message.is_error else "output": value}
        result = {"id": message.call_id, "name": message.name, "response": response}
        if message.files and (
            self._before_gemini_3
            or any(each.url or each.media_type not in _IN_RESULTS for each in message.files)
        ):
            next_turn += {"text": f"Files returned by {message.name}:"}, *map(_file, message.files)
        elif message.files:
            return {"functionResponse": result | {"parts": [_file(file) for file in message.files]}}
        return {"functionResponse": result}

    def decoder(self, reply: Reply) -> Decoder:
        return _Decoder(reply)


def _file(file: File) -> dict[str, Any]:
    if file.url:
        return {"fileData": {"mimeType": file.media_type, "fileUri": file.url}}
    return {"inlineData": {"mimeType": file.media_type, "data": file.data}}


class _Wire(Struct, gc=False, rename="camel"):
    pass


class _PartialArgument(_Wire):
    json_path: str = ""
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None


class _Call(_Wire):
    id: str | None = None
    name: str | None = None
    args: Raw = Raw()
    partial_args: list[_PartialArgument] | None = None
    will_continue: bool | None = None


class _Part(_Wire):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(_Wire):
    parts: list[_Part] | None = None


class _Candidate(_Wire):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: dict[str, Any] | None = None
    citation_metadata: dict[str, Any] | None = None


class _Usage(_Wire):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    service_tier: Any = None
    traffic_type: Any = None  # Vertex


class _Feedback(_Wire):
    block_reason: str | None = None
    block_reason_message: str | None = None


class _Chunk(_Wire):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


class _Names(_Wire):
    response_id: Any = None
    model_version: Any = None


_NAMES = json.Decoder(_Names)
_FIELDS = json.Decoder(dict[str, Any])
_CHUNK = json.Decoder(_Chunk)
_CHUNKS = json.Decoder(list[Raw])
_ARGUMENTS = json.Decoder(dict[str, Any] | None)


class _Decoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        reply.expect_think_tags()
        self._call: Draft | None = None  # one whose arguments come in pieces
        self._named: tuple[str | None, str | None] = None, None
        self._latest: Draft | None = None
        self._arguments: dict[str, Any] = {}
        self._pieces: list[_PartialArgument] = []
        self._is_first = True
        self._grounding: dict[str, Any] = {}
        self._sources: list[Citation] = []  # those that wait for their text

    def whole(self, body: bytes) -> None:
        # A relay that loses `alt=sse` gets the stream as one array.
        for chunk in decode(body, _CHUNKS) if body.startswith(b"[") else [body]:
            self.frame(bytes(chunk))

    def frame(self, data: bytes) -> None:
        reply = self.reply
        if data == b"[DONE]":  # from gateways
            reply.done = True
            return
        chunk = decode(data, _CHUNK, reply.halves)
        if chunk.error:
            raise vendor_error(data)
        if self._is_first:
            self._is_first, names = False, decode(data, _NAMES)
            reply.identify(names.response_id, names.model_version)
        if (usage := chunk.usage_metadata) and (usage.prompt_token_count or usage.candidates_token_count):
            thoughts = usage.thoughts_token_count or 0
            reply.usage = Usage(
                (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
                (usage.candidates_token_count or 0) + thoughts,
                cache_read=usage.cached_content_token_count or 0,
                reasoning=thoughts,
                service_tier=service_tier(usage.service_tier or usage.traffic_type),
            )
        if (feedback := chunk.prompt_feedback) and feedback.block_reason:
            reply.refuse(feedback.block_reason_message or f"the prompt was blocked: {feedback.block_reason}")
        for candidate in chunk.candidates or ():
            if candidate.index:
                continue
            others = None
            for part in (candidate.content and candidate.content.parts) or ():
                if part.function_call:
                    self._function_call(part.function_call, part.thought_signature)
                elif part.text is not None and not part.thought_signature:
                    reply.write("thinking" if part.thought else "text", part.text)
                elif part.text is not None:
                    self._signed_text("thinking" if part.thought else "text", part)
                else:
                    others = others or _other_parts(data)
                    self._other(next(others))
            if candidate.grounding_metadata or candidate.citation_metadata:
                self._grounding |= candidate.grounding_metadata or {}
                self._sources += _sources(candidate)
            if self._sources and (
                candidate.finish_reason or (reply.current and reply.current.kind == "text")
            ):
                reply.cite(self._sources)
                self._sources = []
            if candidate.finish_reason:
                if self._grounding:  # its queries, and the suggestions that Google wants shown
                    reply.add(VendorBlock(_GROUNDING, self._grounding))
                    self._grounding = {}
                self._finish(candidate.finish_reason, candidate.finish_message)

    def _other(self, part: dict[str, Any]) -> None:
        names = [name for name, value in part.items() if isinstance(value, dict) and name != "partMetadata"]
        if "inlineData" in names and not part.get("thought"):
            given, signature = part["inlineData"], part.get("thoughtSignature")
            self.reply.add(File(given["data"], given["mimeType"], signature=signature))
        elif names:
            self.reply.add(VendorBlock(names[0], part))

    def _signed_text(self, kind: BlockKind, part: _Part) -> None:
        """A stream signs its text in a last, empty part. A block holds one signature."""
        draft = self.reply.current
        if draft is None or draft.kind != kind or draft.signature:
            draft = self.reply.start(kind)
        draft.signature = part.thought_signature
        self.reply.write(draft, part.text or "")

    def _function_call(self, call: _Call, signature: str | None) -> None:
        reply = self.reply
        draft = self._call
        if draft is None or (call.name and not (call.id and (call.id, call.name) == self._named)):
            if call.name or not self._latest:
                self._latest = reply.call(call.id, call.name)
            draft = self._latest
            self._call, self._named, self._arguments, self._pieces = None, (call.id, call.name), {}, []
        draft.signature = signature or draft.signature
        if self._call or call.will_continue or call.partial_args:
            if not self._call:
                reply.write(draft, "{")  # if it is cut off, it cannot pass for a call without arguments
            self._call = draft
            if call.args and (given := decode(bytes(call.args), _ARGUMENTS)):
                self._arguments |= given
            for piece in call.partial_args or ():
                if piece.string_value:  # encoding the arguments joins the halves of a surrogate pair
                    piece.string_value = reply.halves.get(piece.string_value, piece.string_value)
                self._pieces.append(piece)
            if call.will_continue:
                return
            for path, pieces in groupby(self._pieces, lambda piece: piece.json_path):
                _put(self._arguments, path, list(pieces))
            reply.write(draft, to_json(self._arguments)[1:])
        else:
            reply.write(draft, str(call.args, "utf-8", "replace") or "{}")
        self._call = None
        if not self._named[0]:  # without an id, the next call of this name is another
            reply.end(draft)

    def _finish(self, reason: str, message: str | None) -> None:
        if reason == "STOP":
            self.reply.finish_reason = "stop"
        elif reason in ("MAX_TOKENS", "CONTINUATION"):
            self.reply.finish_reason = "max_tokens"
        elif reason != "FINISH_REASON_UNSPECIFIED":
            why = f"the model stopped with {reason}" + (f": {message}" if message else "")
            self.reply.refuse(why)
            if reason in ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE"):
                raise ProviderError(why, retryable=True, reason=reason.lower())


def _other_parts(chunk: bytes) -> Iterator[dict[str, Any]]:
    """Those that are neither text nor a call, with all their fields."""
    for candidate in decode(chunk, _FIELDS)["candidates"]:
        if not candidate.get("index"):
            parts = (candidate.get("content") or {}).get("parts") or ()
            yield from (
                part for part in parts if part.get("text") is None and part.get("functionCall") is None
            )


def _sources(candidate: _Candidate) -> list[Citation]:
    chunks = (candidate.grounding_metadata or {}).get("groundingChunks") or ()
    recited = candidate.citation_metadata or {}
    sources = [each for chunk in chunks for each in chunk.values()]  # under "web", "maps" and so on
    sources += recited.get("citationSources") or recited.get("citations") or ()
    return [
        citation(each.get("uri") or each.get("sourceUri"), each.get("title"), each.get("text"))
        for each in sources
        if isinstance(each, dict)
    ]


def _put(arguments: dict[str, Any], json_path: str, pieces: list[_PartialArgument]) -> None:
    """Add a streamed value at a path such as `$.stops[0].city`. The pieces of a string are joined."""
    steps = re.findall(r"\[(\d{1,9})\]|\[['\"]([^'\"]*)['\"]\]|\.([^.\[]+)", json_path)
    path = [int(index) if index else quoted or name for index, quoted, name in steps]
    node: Any = arguments
    try:
        if not 0 < len(path) <= JSON_DEPTH:
            raise IndexError
        for step, following in zip(path, [*path[1:], None], strict=True):
            empty: Any = None if following is None else [] if isinstance(following, int) else {}
            if isinstance(step, str):
                node.setdefault(step, empty)
            elif step == len(node):
                node.append(empty)
            parent, node = node, node[step]
        if strings := [piece.string_value for piece in pieces if piece.string_value is not None]:
            parent[step] = (node or "") + "".join(strings)
        else:
            last = pieces[-1]
            parent[step] = last.bool_value if last.number_value is None else last.number_value
    except (LookupError, TypeError, AttributeError):
        raise ProviderError(
            f"cannot place a streamed argument at {json_path!r}", reason="invalid_response"
        ) from None
