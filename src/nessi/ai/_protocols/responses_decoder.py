"""Responses in OpenAI's Responses protocol, as its hosts write them."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from ..._base.json import decode, encode
from .._errors import ProviderError, vendor_error
from .._events import BlockKind
from .._http.provider import Decoder
from .._messages import Block, Citation, Text, Usage, VendorBlock, citation, service_tier
from .._reply.assembly import Draft, Reply
from .common import FIELDS, arguments_text, made_file
from .models import is_named_by_openai

_FOR_THE_CLIENT = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call", "custom_tool_call")
_IMAGE = "image_generation_call"


class _Typed(Struct, gc=False):
    type: str = ""


class _Part(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Item(Struct, gc=False):
    type: str
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    content: list[_Part] | str | None = None
    summary: list[_Part | str] | None = None
    encrypted_content: str | None = None
    phase: str | None = None
    namespace: str | None = None
    caller: dict[str, str | None] | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Struct, gc=False):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[Raw] | None = None
    usage: _Usage | None = None
    service_tier: Any = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    summary_index: int | None = None
    item: Raw = Raw()
    response: Raw = Raw()
    error: Any = None


class _Arguments(Struct, gc=False):
    """Apart from `_Event`, so that deltas of text do not pay for these fields."""

    delta: Any = None
    output_index: int | None = None
    item_id: Any = None
    arguments: Any = None


_ARGUMENTS = json.Decoder(_Arguments)
_EVENT = json.Decoder(_Event)
_RESPONSE = json.Decoder(_Response)
_TYPED = json.Decoder(_Typed)
_ITEM = json.Decoder(_Item)
_KINDS: dict[str, BlockKind] = {"message": "text", "reasoning": "thinking", "function_call": "tool_call"}
_DELTAS = {  # the type of the item, and its field
    "response.output_text.delta": ("message", "content"),
    "response.refusal.delta": ("message", "refusal"),
    "response.reasoning_summary_text.delta": ("reasoning", "summary"),
    "response.reasoning_text.delta": ("reasoning", "content"),
    "response.reasoning.delta": ("reasoning", "content"),
}
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_FAILURES = ("", "response.error", "response.failed")  # some hosts put the error in the event itself


class _Output(Struct):
    """An item that is being read."""

    item: _Item
    draft: Draft | None = None
    part: tuple[str, int | None] | None = None  # the field and index that `draft` holds
    fields: set[str] = set()  # those that have been written
    extras: list[dict[str, Any]] = []  # of its thinking blocks
    is_done: bool = False


class ResponsesDecoder(Decoder):
    """Items are told apart by type and index, since some hosts change an item's id with every event.

    Calls are also found by their ids, since other hosts reuse an index or leave it out.
    """

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._outputs: dict[tuple[str, int | None], _Output] = {}
        self._written: set[str] = set()  # the types of items whose place another has taken
        self._calls: dict[tuple[object, ...], _Output] = {}  # by an id, with and without the index
        self._strays: dict[int | None, list[str]] = {}  # the arguments of calls that are not announced yet
        reply.expect_think_tags()
        self._after_reasoning = False
        self._refusal: list[str] = []
        self._vendors: dict[tuple[str, int | None], Draft] = {}  # the items of its own tools
        self._has_citations = False

    def frame(self, data: bytes) -> None:
        if data == b"[DONE]":
            self._report_strays()
            self.reply.done = True
            return
        event = decode(data, _EVENT, self.reply.halves)
        if (target := _DELTAS.get(event.type)) and isinstance(event.delta, str):
            type, field = target
            output = self._outputs.get((type, event.output_index))
            if not output or (output.is_done and event.output_index is None):
                output = self._add(_Item(type), event.output_index)
            self._write(output, field, event.summary_index, event.delta)
        elif event.type.startswith("response.function_call_arguments."):
            self._arguments(decode(data, _ARGUMENTS))
        elif event.type == "error" or (event.error and event.type in _FAILURES and not event.response):
            raise vendor_error(data)
        elif event.type == "response.output_item.added":
            if item := self._known(event.item):
                self._add(item, event.output_index)
            else:
                self._start_vendors(decode(bytes(event.item), _TYPED).type, event.output_index)
        elif event.type == "response.output_text.annotation.added":
            self._cite(
                [decode(data, FIELDS).get("annotation")], self._outputs.get(("message", event.output_index))
            )
        elif event.type == "response.created" and event.response:
            fields = decode(bytes(event.response), FIELDS)
            self.reply.identify(fields.get("id"), fields.get("model"))
        elif event.type == "response.output_item.done":
            if item := self._known(event.item):
                self._complete(
                    self._find(item, event.output_index) or self._add(item, event.output_index), item
                )
            else:
                self._keep_vendors(event.item, event.output_index)
        elif event.type in _ENDS:
            response = decode(bytes(event.response), _RESPONSE)
            status = event.type.removeprefix("response.")
            self._end(response, status if status in ("failed", "incomplete") else response.status or status)
            self.reply.done = True

    def whole(self, body: bytes) -> None:
        response = decode(body, _RESPONSE)
        self._end(response, response.status)

    def _known(self, raw: Raw) -> _Item | None:
        """None for the vendor's own items."""
        data = bytes(raw)
        return decode(data, _ITEM) if decode(data, _TYPED).type in _KINDS else None

    def _start_vendors(self, type: str, index: int | None) -> Draft:
        reply = self.reply
        if type == _IMAGE:  # only a stored one can go back as an item, and its reasoning not without it
            self._after_reasoning = False
            if reply.current and reply.current.kind == "thinking":
                reply.current.extra = None
        draft = reply.start("file") if type == _IMAGE else reply.start("vendor", None, type)
        self._vendors[type, index] = draft
        return draft

    def _keep_vendors(self, raw: Raw, index: int | None) -> None:
        item = decode(bytes(raw), FIELDS)
        if not (type := item.get("type")):
            return
        draft = self._vendors.get((type, index))
        if draft is None or draft.ended:
            draft = self._start_vendors(type, index)
        if type != _IMAGE:
            self.reply.add(VendorBlock(type, item), draft)
        elif image := item.pop("result", None):
            self.reply.add(made_file(image, f"image/{item.get('output_format') or 'png'}", extra=item), draft)

    def _cite(self, annotations: Any, output: _Output | None) -> None:
        if annotations and isinstance(annotations, list):
            self._has_citations = True
            self.reply.cite(map(_citation, annotations), output.draft if output else None)

    def _find(self, item: _Item, index: int | None) -> _Output | None:
        output = self._outputs.get((item.type, index))
        if item.type != "function_call":
            if output and output.is_done and index is None:  # it may be the one before
                return output if (item.id == output.item.id if item.id else item == output.item) else None
            return output
        id = item.call_id or item.id
        if known := self._calls.get((id, index)) or self._calls.get((id,)):
            if item.name and known.is_done and index is not None and (id, index) not in self._calls:
                return None  # the reply tells a copy from another call with this id
            output = known
        elif output and output.is_done and item.call_id != output.item.call_id and item.name:
            return None
        is_another = item.name and output and output.item.name not in (None, "", item.name)
        return None if is_another else output

    def _add(self, item: _Item, index: int | None) -> _Output:
        if (before := self._outputs.get((item.type, index))) and before.fields:
            self._written.add(item.type)
        output = self._outputs[item.type, index] = _Output(item)
        if item.type == "function_call":
            for id in filter(None, (item.id, item.call_id)):
                self._calls[id, index] = self._calls[id,] = output
            draft = self._start(output, ("arguments", index))
            for fragment in arguments_text(item.arguments), *self._strays.pop(index, ()):
                self.reply.write(draft, fragment)
        return output

    def _arguments(self, event: _Arguments) -> None:
        output = self._find(_Item("function_call", str(event.item_id)), event.output_index)
        if not (output and output.draft):
            self._strays.setdefault(event.output_index, []).append(
                arguments_text(event.delta or event.arguments)
            )
        elif event.delta is not None:
            self.reply.write(output.draft, arguments_text(event.delta))
        else:
            self._restate(output.draft, arguments_text(event.arguments))

    def _restate(self, draft: Draft, whole: str) -> None:
        """The finished arguments overrule their deltas, unless they are a placeholder."""
        draft.half = ""
        if whole.startswith(so_far := "".join(draft.parts)):
            self.reply.write(draft, whole[len(so_far) :])
        elif draft.ended or draft.announced_again:
            self.reply.write(draft, whole)
        elif whole.strip("{} "):
            draft.parts = [whole]

    def _report_strays(self) -> None:
        while self._strays:
            self.reply.write(self.reply.call(None, None), "".join(self._strays.popitem()[1]))

    def _start(self, output: _Output, part: tuple[str, int | None]) -> Draft:
        item, reply = output.item, self.reply
        is_call = item.type == "function_call"
        draft = reply.call(item.call_id, item.name, part[1]) if is_call else reply.start(_KINDS[item.type])
        extra: dict[str, Any] = {}
        if item.type == "reasoning":
            extra = {"id": item.id, "raw": True} if part[0] == "content" else {"id": item.id}
            output.extras.append(extra)
            self._after_reasoning = True
        elif item.id and self._after_reasoning and not output.draft:
            extra["id"] = item.id
        if item.phase and item.type == "message":
            extra["phase"] = item.phase
        extra |= _addressing(item)
        draft.extra = extra or None
        output.draft, output.part = draft, part
        output.fields.add(part[0])
        return draft

    def _write(self, output: _Output, field: str, index: int | None, text: str) -> None:
        if (tags := self.reply.think_tags) and text and output.item.type == "message":
            output.fields.add(field)
            text = tags.feed(text)
        if not text:
            return
        draft = output.draft
        if draft is None or draft.ended or output.part != (field, index):
            draft = self._start(output, (field, index))
        if field == "refusal":
            self._refusal.append(text)
        self.reply.write(draft, text)

    def _complete(self, output: _Output, item: _Item) -> None:
        """Take from the finished item what did not come as deltas."""
        output.item, output.is_done = item, True
        for extra in output.extras:  # encrypted content is tied to the id that came with it
            extra["id"] = item.id or extra["id"]
        if item.type == "function_call":
            assert output.draft
            self._restate(output.draft, arguments_text(item.arguments))
            output.draft.name = output.draft.name or item.name or ""
            output.draft.extra = (output.draft.extra or {}) | _addressing(item) or None
        elif not output.fields:
            content = [_Part(item.content)] if isinstance(item.content, str) else item.content or ()
            for part in content:
                self._write(output, "content", None, part.text or "")
                self._write(output, "refusal", None, part.refusal or "")
            for index, summary in enumerate(item.summary or ()):
                self._write(
                    output, "summary", index, summary if isinstance(summary, str) else summary.text or ""
                )
        if item.type == "message" and isinstance(item.content, list):
            for part in item.content:
                self._cite(part.annotations, output)
        if item.phase and item.type == "message" and (draft := output.draft):  # it may be told only now
            draft.extra = (draft.extra or {}) | {"phase": item.phase}
            if draft.block:
                draft.block = replace(draft.block, extra=draft.extra, origin=self.reply.origin)
        if item.type != "reasoning":
            if output.draft:
                self.reply.leave(output.draft)
        elif item.encrypted_content:  # the block stays open, since what follows decides if it can go back
            draft = output.draft or self._start(output, ("summary", None))
            draft.signature = item.encrypted_content
            if draft.block:  # some hosts finish reasoning after the answer
                draft.block = replace(draft.block, signature=draft.signature)

    def _complete_calls(self, calls: list[tuple[int, _Item]]) -> None:
        """The calls as the whole response lists them. An unknown id is new only if no id has changed."""
        listed = {item.call_id for _, item in calls}
        keeps_ids = bool(self._calls) and all(each.item.call_id in listed for each in self._calls.values())
        for index, item in calls:
            if output := self._calls.get((item.call_id, index)) or self._calls.get((item.call_id,)):
                if sum(other.call_id == item.call_id for _, other in calls) == 1:
                    self._complete(output, item)
            elif keeps_ids and item.call_id:
                self._complete(self._add(item, index), item)
            elif (output := self._outputs.get((item.type, index))) and not output.is_done:
                self._complete(output, item)

    def _end(self, response: _Response, status: str | None) -> None:
        reply = self.reply
        reply.identify(response.id, response.model)
        if response.usage:
            reply.usage = _usage(response.usage, response.service_tier)
        if response.error or status in ("failed", "cancelled"):
            raise vendor_error(encode({"error": response.error or f"the response has the status {status}"}))
        streamed = {type for (type, _), output in self._outputs.items() if output.fields}
        streamed.update(self._written, (type for type, _ in self._vendors))
        calls, is_cited = [], self._has_citations
        for index, raw in enumerate(response.output or ()):
            if (item := self._known(raw)) is None:
                draft = self._vendors.get((type := decode(bytes(raw), _TYPED).type, index))
                if type not in streamed or (draft and not draft.ended):
                    self._keep_vendors(raw, index)
            elif streamed and item.type == "reasoning":
                output = self._outputs.get((item.type, index))
                if output and output.draft and item.encrypted_content and not output.draft.signature:
                    self._complete(output, item)  # some hosts give the encrypted content only here
            elif item.type not in streamed:
                self._complete(self._add(item, index), item)
            elif item.type == "message" and not is_cited and isinstance(item.content, list):
                for part in item.content:
                    self._cite(part.annotations, self._outputs.get((item.type, index)))
            elif item.type == "function_call":
                calls.append((index, item))
        self._complete_calls(calls)
        self._report_strays()
        reason = (response.incomplete_details or _Details()).reason
        # Ollama and llama.cpp call a response complete that they ended at the limit.
        is_openai = is_named_by_openai(reply.model or "")
        at_limit = not is_openai and reply.usage and reply.usage.output == reply.request.max_output_tokens
        if self._refusal or reason == "content_filter":
            reply.refuse("".join(self._refusal) or "the model stopped with content_filter")
        elif status == "incomplete" or at_limit:
            reply.finish_reason = "max_tokens"
        elif status in ("completed", "done"):
            self._refuse_open_steps()
            reply.finish_reason = "stop"

    def _refuse_open_steps(self) -> None:
        """The vendor waits for something that nessi cannot give, so this reply is no answer."""
        drafts = self.reply.drafts if self._vendors else []
        for draft in drafts:
            if type(step := draft.block) is not VendorBlock:
                continue
            later = (
                each.block or Text("")
                for each in drafts[draft.index + 1 :]
                if each.block or each.kind == "text"
            )
            if not awaits_answer(step.data, later):
                continue
            if step.name == "mcp_approval_request":
                raise ProviderError(
                    f"the vendor asks for approval to call {step.data.get('name')} on the MCP server "
                    f"{step.data.get('server_label')}, and nessi cannot give it. Connect that server with "
                    'nessi.mcp, which has approvals, or set "require_approval": "never" in the tool.',
                    reason="vendor_approval",
                )
            raise ProviderError(
                f"the vendor leaves a {step.name} for the program to run. Offer that as a tool of your own.",
                reason="unsupported_tool",
            )


def awaits_answer(item: dict[str, Any], later: Iterable[Block]) -> bool:
    """Whether the vendor has left this step to the client. The item cannot go back without an answer."""
    if item.get("type") == "mcp_approval_request":
        return True
    return (item.get("type") in _FOR_THE_CLIENT or item.get("execution") == "client") and not any(
        block.type == "text"
        or (
            block.type == "vendor"
            and block.name.endswith("_output")
            and block.data.get("call_id") == item.get("call_id")
        )
        for block in later
    )


def _addressing(item: _Item) -> dict[str, Any]:
    """What a call that tool search has found, or the vendor's code has made, must take back."""
    return {key: value for key, value in (("namespace", item.namespace), ("caller", item.caller)) if value}


def _citation(note: Any) -> Citation:
    if not isinstance(note, dict):
        return Citation()
    return citation(note.get("url"), note.get("title") or note.get("filename"), note.get("content"))


def _usage(usage: _Usage, tier: object) -> Usage:
    tokens_in, tokens_out = usage.input_tokens or 0, usage.output_tokens or 0
    cache = usage.input_tokens_details or _Details()
    reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens or 0
    if usage.total_tokens == tokens_in + tokens_out + reasoning:  # some hosts count reasoning apart
        tokens_out += reasoning
    return Usage(
        tokens_in,
        tokens_out,
        cache_read=cache.cached_tokens or 0,
        cache_write=cache.cache_write_tokens or 0,
        reasoning=reasoning,
        service_tier=service_tier(tier),
    )
