"""Responses in Google's generateContent protocol."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec import Raw, json

from ..._base.json import decode, to_json
from ..._base.limits import JSON_DEPTH
from .._errors import ProviderError, vendor_error
from .._events import BlockKind
from .._http.provider import Decoder
from .._messages import Citation, Usage, VendorBlock, citation, service_tier
from .._reply.assembly import Draft, Reply
from .common import FIELDS, CamelCase, made_file, objects_in

GROUNDING = "groundingMetadata"


class _PartialArgument(CamelCase):
    json_path: str = ""
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None


class _Call(CamelCase):
    id: str | None = None
    name: str | None = None
    args: Raw = Raw()
    partial_args: list[_PartialArgument] | None = None
    will_continue: bool | None = None


class _Part(CamelCase):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(CamelCase):
    parts: list[_Part] | None = None


class _Candidate(CamelCase):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: dict[str, Any] | None = None
    citation_metadata: dict[str, Any] | None = None


class _Usage(CamelCase):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    service_tier: Any = None
    traffic_type: Any = None  # Vertex


class _Feedback(CamelCase):
    block_reason: str | None = None
    block_reason_message: str | None = None


class _Chunk(CamelCase):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


class _Names(CamelCase):
    response_id: Any = None
    model_version: Any = None


_NAMES = json.Decoder(_Names)
_CHUNK = json.Decoder(_Chunk)
_CHUNKS = json.Decoder(list[Raw])
_ARGUMENTS = json.Decoder(dict[str, Any] | None)
_STEP = re.compile(r"""\[(\d{1,9})\]|\.([^.\[]+)|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]""")
_QUOTES_IN_JSON = {"\\'": "'", '"': '\\"'}


class GeminiDecoder(Decoder):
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
                    self._signed_text(part.text, part.thought_signature, part.thought)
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
                    reply.add(VendorBlock(GROUNDING, self._grounding))
                    self._grounding = {}
                self._finish(candidate.finish_reason, candidate.finish_message)

    def _other(self, part: dict[str, Any]) -> None:
        names = [name for name, value in part.items() if isinstance(value, dict) and name != "partMetadata"]
        if "inlineData" in names and not part.get("thought"):
            given, signature = part["inlineData"], part.get("thoughtSignature")
            self.reply.add(made_file(given.get("data"), given.get("mimeType"), signature=signature))
        elif names:
            self.reply.add(VendorBlock(names[0], part))
        elif signature := part.get("thoughtSignature"):
            self._signed_text("", signature, part.get("thought"))

    def _signed_text(self, text: str, signature: str | None, is_thought: bool | None) -> None:
        """A stream signs its text in a last, empty part. A block holds one signature."""
        kind: BlockKind = "thinking" if is_thought else "text"
        draft = self.reply.current
        if draft is None or draft.kind != kind or draft.signature:
            draft = self.reply.start(kind)
        draft.signature = signature
        self.reply.write(draft, text)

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
    for candidate in decode(chunk, FIELDS)["candidates"]:
        if not candidate.get("index"):
            parts = (candidate.get("content") or {}).get("parts") or ()
            yield from (
                part for part in parts if part.get("text") is None and part.get("functionCall") is None
            )


def _sources(candidate: _Candidate) -> list[Citation]:
    chunks = objects_in((candidate.grounding_metadata or {}).get("groundingChunks"))
    recited = candidate.citation_metadata or {}
    sources = [each for chunk in chunks for each in chunk.values()]  # under "web", "maps" and so on
    sources += objects_in(recited.get("citationSources") or recited.get("citations"))
    return [
        citation(each.get("uri") or each.get("sourceUri"), each.get("title"), each.get("text"))
        for each in objects_in(sources)
    ]


def _steps(json_path: str) -> Iterator[int | str]:
    """Raises `ValueError` at a step that it cannot read, since without it the value would land elsewhere."""
    position = int(json_path.startswith("$"))
    while position < len(json_path):
        if not (step := _STEP.match(json_path, position)):
            raise ValueError
        (index, name, quoted), position = step.groups(), step.end()
        if quoted:
            escaped = re.sub(r'\\.|"', lambda found: _QUOTES_IN_JSON.get(found[0], found[0]), quoted[1:-1])
            name = decode(f'"{escaped}"')
        yield int(index) if index else name


def _put(arguments: dict[str, Any], json_path: str, pieces: list[_PartialArgument]) -> None:
    """Add a streamed value at a path such as `$.stops[0].city`. The pieces of a string are joined."""
    node: Any = arguments
    try:
        path = list(_steps(json_path))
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
    except LookupError, TypeError, AttributeError, ValueError:
        raise ProviderError(
            f"cannot place a streamed argument at {json_path!r}", reason="invalid_response"
        ) from None
