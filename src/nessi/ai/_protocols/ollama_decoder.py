"""Responses of Ollama's own API: one JSON object a line."""

import re
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder as JsonDecoder

from ..._base.json import decode
from .._errors import truncated, vendor_error
from .._http.provider import Decoder
from .._messages import Usage
from .._reply.assembly import Reply
from .common import arguments_text


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    id: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Struct, gc=False):
    message: _Message | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    eval_count: int | None = None
    error: Any = None


class _Named(Struct):
    model: Any = None


_NAMED = JsonDecoder(_Named)
_LINE = JsonDecoder(_Line)


class OllamaDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        reply.expect_think_tags()

    def whole(self, body: bytes) -> None:
        for line in re.split(rb"(?<=\})\s*\n(?=\{)", body):  # a gateway may label a stream as JSON
            self.frame(line)
        if not self.reply.done and decode(line, _LINE).done is False:
            raise truncated("it ended without a finish reason")

    def frame(self, data: bytes) -> None:
        reply = self.reply
        line = decode(data, _LINE, reply.halves)
        if line.error:
            raise vendor_error(data)
        if message := line.message:
            if message.thinking:
                reply.write("thinking", message.thinking)
            if message.content:
                reply.write("text", message.content)
            for call in message.tool_calls or ():
                function = call.function or _Function()
                reply.write(reply.call(call.id, function.name), arguments_text(function.arguments or {}))
        if line.done:
            reply.done = True
            reply.identify(None, decode(data, _NAMED).model)
            reply.finish_reason = "max_tokens" if line.done_reason == "length" else "stop"
            if line.prompt_eval_count or line.eval_count:
                cached = line.prompt_eval_cached_count or 0
                reply.usage = Usage(line.prompt_eval_count or 0, line.eval_count or 0, cache_read=cached)
