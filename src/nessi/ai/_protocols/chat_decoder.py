"""Responses in the Chat Completions protocol, as its many hosts write them.

A thinking block's `extra` says how it came: `field` names the message field, and `details` holds the
`reasoning_details`, with their fragments joined.
"""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder as JsonDecoder

from ..._base.json import decode, encode, scrub
from .._errors import ProviderError, vendor_error
from .._http.provider import Decoder
from .._messages import Citation, Usage, VendorBlock, citation, service_tier
from .._reply.assembly import Draft, Reply
from .common import TOKEN_LIMITS, arguments_text, made_file, objects_in, open_block

_TOKEN_LIMITS = ("length", "model_length", *TOKEN_LIMITS)
_REFUSALS = ("content_filter", "refusal", "sensitive", "safety", "guardrail_intervened")
_FAILURES = ("error", "abort", "insufficient_system_resource", "network_error")
_COUNTS = frozenset({"prompt_tokens", "completion_tokens", "input_tokens"})
_CACHE_READS = ("prompt_cache_hit_tokens", "cache_read_input_tokens", "cached_tokens", "num_cached_tokens")
_DETAIL_TEXTS = ("text", "summary")


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    index: int | str | None = None
    id: str | int | None = None
    type: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct, gc=False):
    content: Any = None
    tool_calls: list[_Call | None] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    refusal: Any = None
    annotations: Any = None
    images: Any = None  # OpenRouter
    executed_tools: Any = None  # Groq


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: Any = None
    usage: Any = None  # Moonshot
    error: Any = None  # OpenRouter


class _Chunk(Struct, gc=False):
    choices: list[_Choice | None] | None = None
    usage: Any = None
    x_groq: Any = None
    citations: Any = None  # Perplexity and xAI
    search_results: Any = None
    error: Any = None


class _Tier(Struct, gc=False):
    service_tier: Any = None  # in every chunk, but read only from those with usage


class _Names(Struct, gc=False):
    id: Any = None
    model: Any = None


_NAMES = JsonDecoder(_Names)
_CHUNK = JsonDecoder(_Chunk)
_TIER = JsonDecoder(_Tier)


class ChatDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        reply.expect_think_tags()
        self._is_whole = False
        self._at_index: dict[object, tuple[str, Draft]] = {}
        self._with_id: dict[str, Draft] = {}
        self._latest: Draft | None = None
        self._details: list[dict[str, Any]] = []
        self._refusal: list[str] = []
        self._tries_for_names = 2  # Azure's first chunk has none
        self._sources: list[Citation] = []  # they may come before their text
        self._listed: _Chunk | None = None  # the latest that lists all sources

    def whole(self, body: bytes) -> None:
        self._is_whole = True
        self.frame(body)
        self._finish(None)

    def frame(self, data: bytes) -> None:
        if data[0] != 0x7B and data.rstrip() in (b"[DONE]", b"null"):  # not "{"
            self.reply.done = data.startswith(b"[")
            self._finish(None)
            return
        chunk = decode(data, _CHUNK, self.reply.halves)
        if self._tries_for_names:
            names = decode(data, _NAMES)
            self.reply.identify(names.id, names.model)
            self._tries_for_names = 0 if names.id else self._tries_for_names - 1
        if chunk.citations or chunk.search_results:
            self._listed = chunk
        if chunk.x_groq:
            self._usage(_at(chunk.x_groq, "usage"), data)
            if why := _at(chunk.x_groq, "error"):
                raise vendor_error(encode({"error": why}))
        if chunk.usage:
            self._usage(chunk.usage, data)
        if chunk.error or (chunk.choices is None and _is_bare_error(data)):
            raise vendor_error(data)
        for choice in chunk.choices or ():
            if choice is None or choice.index:  # only the first of several answers counts
                continue
            delta = choice.delta
            # Perplexity sends both: an empty delta beside a whole answer, and the sum so far beside a delta.
            if choice.message and (self._is_whole or not (delta or self.reply.has_output)):
                delta = choice.message
                if self._is_whole:
                    self.reply.finish_reason = "stop"  # Snowflake names no reason, even for an empty answer
            elif (
                choice.message
                and choice.message.tool_calls
                and not (self._latest or (delta and delta.tool_calls))
            ):
                self._delta(_Delta(tool_calls=choice.message.tool_calls))  # calls that no delta has told of
            if delta:
                self._delta(delta)
            if choice.usage:
                self._usage(choice.usage, data)
            if choice.error:
                raise vendor_error(encode(choice.error))
            if choice.finish_reason:
                self._finish(str(choice.finish_reason).lower())
        if self._listed and self.reply.finish_reason:
            self._cite()

    def _delta(self, delta: _Delta) -> None:
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            self._reasoning(delta)
        if delta.executed_tools:
            for step in objects_in(delta.executed_tools):
                if step.get("output") is not None:  # it is told once more when it starts
                    self.reply.add(VendorBlock("executed_tool", step))
        if content := delta.content:
            if self._details:
                self._keep_details()
            if type(content) is str:
                self.reply.write("text", content)
            else:
                self._parts(content)
        if delta.refusal and isinstance(delta.refusal, str):
            self._refusal.append(delta.refusal)
            self.reply.write("text", delta.refusal)
        if delta.annotations or delta.images:
            self._attachments(delta)
        if delta.tool_calls:
            if self._details:
                self._keep_details()
            for call in delta.tool_calls:
                if call and (call.function or call.type in (None, "", "function")):
                    self._call(call)

    def _attachments(self, delta: _Delta) -> None:
        reply = self.reply
        self._keep_details()
        for note in objects_in(delta.annotations):
            if _at(note, "type") == "file":
                self._cite()
                reply.add(VendorBlock("annotation", note))
            else:
                source = _at(note, "url_citation") or note
                self._sources.append(citation(*(_at(source, key) for key in ("url", "title", "content"))))
        if reply.finish_reason or (reply.current and reply.current.kind == "text"):
            self._cite()
        for image in objects_in(delta.images):
            url = _text_of(_at(image, "image_url", "url"))
            if url.startswith("data:"):
                label, _, data = url.removeprefix("data:").partition(";base64,")
                reply.add(made_file(data, label))
            elif url:
                reply.add(made_file("", "image/png", url=url))

    def _cite(self) -> None:
        if listed := self._listed:
            # In the order of `citations`, since the text refers to them by number.
            found = {_text_of(each.get("url")): each for each in objects_in(listed.search_results)}
            for url in listed.citations if listed.citations and isinstance(listed.citations, list) else found:
                each = found.get(url) or {"url": url} if isinstance(url, str) else url
                self._sources.append(citation(*(_at(each, key) for key in ("url", "title", "snippet"))))
        if self._sources:
            self.reply.cite(self._sources)
        self._sources, self._listed = [], None

    def _finish(self, reason: str | None) -> None:
        if self._details:
            self._keep_details()
        if self._listed or self._sources:
            self._cite()
        if reason in _FAILURES:
            raise ProviderError(
                f"the server gave up on the answer ({reason})", retryable=True, reason="server"
            )
        if self._refusal:
            self.reply.refuse(f"The model refused: {''.join(self._refusal)}")
        elif reason and reason.startswith(_REFUSALS):
            self.reply.refuse(f"A safety filter stopped the answer ({reason}).")
        elif reason in _TOKEN_LIMITS:
            self.reply.finish_reason = "max_tokens"
        elif reason:
            self.reply.finish_reason = self.reply.finish_reason or "stop"

    def _parts(self, content: Any) -> None:
        """Content as a list, in which Mistral also puts its thinking."""
        for part in content if isinstance(content, list) else [content]:
            if _at(part, "type") != "thinking":
                self.reply.write("text", _text_of(part))
                continue
            text, signature = _text_of(part.get("thinking")), _text_of(part.get("signature"))
            if text or signature:
                draft = self._thinking("content")
                self.reply.write(draft, text)
                draft.signature = signature or draft.signature

    def _reasoning(self, delta: _Delta) -> None:
        field = "reasoning_content" if delta.reasoning_content else "reasoning" if delta.reasoning else None
        text = _text_of(delta.reasoning_content or delta.reasoning)
        if isinstance(delta.reasoning_details, list):
            shown = "".join(
                [self._detail(each) for each in delta.reasoning_details if isinstance(each, dict)]
            )
            text = text or shown
        if text:
            self.reply.write(self._thinking(field), text)

    def _thinking(self, field: str | None) -> Draft:
        draft = open_block(self.reply, "thinking")
        if field and not draft.extra:
            draft.extra = {"field": field}
        return draft

    def _detail(self, fragment: dict[str, Any]) -> str:
        """Join a fragment to the detail that it continues, and return its readable text."""
        last = self._details[-1] if self._details else {}
        continues = (
            last.get("type") == fragment.get("type") != "reasoning.encrypted"
            and last.get("index") == fragment.get("index")
            and not (last.get("signature") and fragment.get("text"))
        )
        if self._is_whole or not (last and continues):
            self._details.append(last := {})
        for key, value in fragment.items():
            if key in _DETAIL_TEXTS:
                text = _text_of(value)
                last.setdefault(key, []).append(self.reply.halves.get(text, text))
            elif isinstance(value, str | int) and value != "":
                last[key] = value
        return _text_of(fragment.get("text") or fragment.get("summary"))

    def _keep_details(self) -> None:
        """Put the details on their block, which is about to end."""
        details = [
            {key: scrub("".join(value)) if key in _DETAIL_TEXTS else value for key, value in detail.items()}
            for detail in self._details
            # The others only repeat the reasoning field.
            if detail.get("signature") or detail.get("data") or detail.get("format", "unknown") != "unknown"
        ]
        self._details = []
        if details:
            draft = self._thinking(None)
            draft.extra = draft.extra or {}
            draft.extra.setdefault("details", []).extend(details)

    def _call(self, call: _Call) -> None:
        function = call.function or _Function()
        wire_id, name, arguments = str(call.id or ""), function.name or "", arguments_text(function.arguments)
        draft = None if self._is_whole else self._continued(call.index, wire_id, name, arguments)
        if draft is None:
            if not (wire_id or name or arguments):
                return
            if self._is_whole:
                draft = self.reply.start("tool_call", wire_id, name)
            else:
                draft = self.reply.call(wire_id, name, call.index)
            self._at_index[call.index] = wire_id, draft
            self._with_id[wire_id] = self._latest = draft
        elif name and name != draft.name:  # a name may come late, or in pieces
            draft.name = name if name.startswith(draft.name) else draft.name + name
        elif name:
            draft.announced_again = True
        self.reply.write(draft, arguments)
        if call.extra_content:
            signature = _at(call.extra_content, "google", "thought_signature")
            draft.signature = _text_of(signature) or draft.signature

    def _continued(self, index: object, wire_id: str, name: str, arguments: str) -> Draft | None:
        """The call that a fragment belongs to. Servers leave out, repeat and reuse both ids and indexes."""
        known_id, draft = self._at_index.get(index, ("", None))
        if wire_id and wire_id != known_id:
            if (earlier := self._with_id.get(wire_id)) and (
                not name or (index is None and name == earlier.name)
            ):
                return earlier
            if draft is None or earlier or name not in ("", draft.name):
                return None
            # A new call, unless the id has come late or the server makes one up for each fragment.
            if draft.lacks_arguments and not (name and known_id):
                return draft if arguments or not known_id else None
            return draft if arguments and not _opens_another(draft, arguments, name) else None
        if draft is None:
            return self._latest if index is None and not name else None
        if not (name and draft.name):
            return draft
        if name != draft.name:
            return draft if known_id and not (wire_id or draft.parts) else None
        # The name again: on every fragment of one call, or at the start of another to the same tool.
        if known_id or index is not None:
            return draft  # the reply tells which, once it has all fragments
        if draft.lacks_arguments:
            return draft if arguments.strip("{} ") or not draft.has_whole_arguments else None
        return None if _opens_another(draft, arguments or "{", "") else draft

    def _usage(self, usage: Any, chunk: bytes) -> None:
        if not isinstance(usage, dict) or _COUNTS.isdisjoint(usage):
            return
        input = _count(usage, "prompt_tokens", "input_tokens")
        output = _count(usage, "completion_tokens", "output_tokens")
        if self.reply.usage and not (input or output):
            return
        of_input, of_output = usage.get("prompt_tokens_details"), usage.get("completion_tokens_details")
        # Only the total has Mistral's audio input, and xAI's and Gemini's reasoning.
        uncounted = max(_count(usage, "total_tokens") - input - output, 0)
        reasoning = _count(of_output, "reasoning_tokens") or _count(usage, "reasoning_tokens")
        if uncounted == _count(of_input, "audio_tokens"):
            input += uncounted
        else:
            output, reasoning = output + uncounted, reasoning or uncounted
        cache_read = _count(of_input, "cached_tokens") or _count(usage, *_CACHE_READS)
        cache_write = _count(of_input, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
        if cache_read > input:  # Grok on Azure counts them apart
            input += cache_read
        lifetimes = _at(of_input, "cache_creation_token_details") or usage.get("cache_creation")
        self.reply.usage = Usage(
            input,
            output,
            cache_read=cache_read,
            cache_write=cache_write,
            reasoning=min(reasoning, output),
            cache_write_1h=min(_count(lifetimes, "ephemeral_1h_input_tokens"), cache_write),
            service_tier=service_tier(decode(chunk, _TIER).service_tier),
        )


def _opens_another(draft: Draft, arguments: str, name: str) -> bool:
    return arguments.startswith("{") and bool(name or draft.has_whole_arguments)


def _count(counts: Any, *names: str) -> int:
    """The first of these that is above zero."""
    if isinstance(counts, dict):
        for name in names:
            if name in counts and isinstance(value := counts[name], (int, float)) and value > 0:
                return int(value)
    return 0


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text_of(value: Any) -> str:
    """The text in a string, a part or a list of parts. Citations and the like have none."""
    if isinstance(value, list):
        return "".join(map(_text_of, value))
    text = value.get("text") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""


def _is_bare_error(data: bytes) -> bool:
    """vLLM and Mistral write errors without an `error` around them."""
    value: dict[str, Any] = decode(data)
    return "error" in (value.get("object"), value.get("type"))
