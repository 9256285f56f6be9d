"""Records a provider's replies, and replays them.

A reply is looked up by its request, so loops may run in any order. While recording, each reply is first saved
and then replayed, so that the first run of a test sees exactly what later runs will.
"""

import asyncio
import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import format as indented
from msgspec.structs import replace

from nessi.ai import (
    AssistantMessage,
    BlockDelta,
    BlockEnd,
    BlockStart,
    Completion,
    Issue,
    IssueEvent,
    Outlet,
    Provider,
    ProviderError,
    Request,
    ResponseFormat,
    ToolCall,
    Wrapper,
    WritingProvider,
    from_json,
    to_json,
)

from ._comparison import described, difference
from ._words import words


class _Exchange(Struct, omit_defaults=True):
    request: dict[str, Any]
    reply: AssistantMessage | None = None
    rejected_calls: Sequence[Issue] = ()
    refusal: str | None = None
    error: Issue | None = None


class _Recording(Struct):
    format: Literal[1]
    name: str
    model: str
    context_window: int | None
    native_formats: dict[str, bool]
    """What `supports_format` said, by the digest of each schema."""
    exchanges: list[_Exchange]


class Recorded(WritingProvider):
    """A provider that records a real model's replies once, and replays them afterwards without a key.

    A request that is not in the recording raises a `ProviderError` that shows where it differs.

    Args:
        path: The JSON file of the recording. Delete it to record again.
        provider: The model to ask if there is no recording yet. Without it, a missing file is an error.
    """

    def __init__(self, path: str | os.PathLike[str], provider: Provider | str | None = None) -> None:
        self._path = Path(path).absolute()
        self._lock = threading.Lock()
        self._source: Provider | None = None
        content = self._path.read_bytes() if self._path.exists() else b""
        if content.strip():
            try:
                recording = from_json(content, _Recording)
            except ValueError as error:
                raise ValueError(f"{self._path} is not a recording. {error}") from None
        elif provider is None:
            raise FileNotFoundError(f"There is no recording at {self._path}. Pass a provider, to make it.")
        else:
            self._source = source = Wrapper(provider)
            recording = _Recording(1, source.name, source.model, source.context_window, {}, [])
        self._recording = recording
        self.name, self.model, self.context_window = recording.name, recording.model, recording.context_window
        self._unused: dict[str, deque[_Exchange]] = {}
        for exchange in recording.exchanges:
            self._unused.setdefault(_digest(exchange.request), deque()).append(exchange)

    def supports_format(self, response_format: ResponseFormat) -> bool:
        known, key = self._recording.native_formats, _digest(response_format.schema)
        if self._source:
            known[key] = self._source.supports_format(response_format)
        # For an unknown schema, answer as for the others, so that the request differs only in its schema.
        return known.get(key, any(known.values()))

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        exchange = await self._record(self._source, request) if self._source else self._find(request)
        reply, message = outlet.begin(self, request), exchange.reply
        if message is None:
            raise ProviderError(exchange.error or f"An exchange in {self._path} has no reply.")
        reply.sent, reply.model = True, message.model or self.model
        for index, block in enumerate(message.content):
            call_id, name = block.id if isinstance(block, ToolCall) else None, getattr(block, "name", None)
            reply.relay(BlockStart("block", index, block.type, call_id, name))
            for word in words(block):
                reply.relay(BlockDelta("block", block.type, word))
                await outlet.flush()
                await asyncio.sleep(0)
            reply.relay(BlockEnd("block", index, block))
        for issue in exchange.rejected_calls:
            reply.relay(BlockStart("block", 0, "tool_call", issue.call_id, issue.name))
            call_id = reply.call_ids[-1]  # another one, if the conversation has used this id
            reply.relay(BlockEnd("block", 0))
            reply.relay(IssueEvent(replace(issue, call_id=call_id)))
        reply.usage, reply.finish_reason, reply.paused = message.usage, message.stop_reason, message.paused
        reply.response_id, reply.response_model = message.response_id, message.response_model
        reply.refusal = exchange.refusal
        return outlet.finish()

    async def _record(self, source: Provider, request: Request) -> _Exchange:
        exchange = _Exchange(described(request))
        try:
            completion = await source.send(request, Outlet())
        except ProviderError as error:
            if error.reason in ("auth", "connection", "connect"):  # about this machine, not the model
                raise
            exchange.error = error.issue
        else:
            exchange.reply, exchange.refusal = completion.message, completion.refusal
            exchange.rejected_calls = completion.issues
        with self._lock:
            self._recording.exchanges.append(exchange)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_name(f"{self._path.name}.{os.getpid()}.tmp")
            draft.write_text(indented(to_json(self._recording)) + "\n", "utf-8", newline="\n")
            draft.replace(self._path)
        return from_json(to_json(exchange), _Exchange)

    def _find(self, request: Request) -> _Exchange:
        asked = described(request)
        with self._lock:
            same = self._unused.get(_digest(asked))
            if same:
                return same.popleft()
            unused = [each.request for exchanges in self._unused.values() for each in exchanges]
        if same is not None or not self._unused:
            problem = f"This request was made more often than {self._path} has it."
        else:
            candidates = unused or [each.request for each in self._recording.exchanges]
            problem = f"This request differs from the nearest in {self._path} {difference(candidates, asked)}"
        raise ProviderError(f"{problem}\nTo record anew, delete the file.", reason="recording")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
