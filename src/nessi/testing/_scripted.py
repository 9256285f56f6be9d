import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from nessi import settled
from nessi.ai import (
    AssistantMessage,
    Block,
    Completion,
    File,
    Outlet,
    ProviderError,
    Request,
    ResponseFormat,
    Text,
    ToolCall,
    Usage,
    VendorBlock,
    WritingProvider,
    estimate_tokens,
    to_json,
)

Piece: TypeAlias = str | Block | Exception
Script: TypeAlias = Piece | Sequence[Piece] | AssistantMessage


class Scripted(WritingProvider):
    """A provider that gives these replies in turn, word by word, and keeps the `requests` that it got.

    A reply is a string, a block, an exception to raise, a list of those, an `AssistantMessage` (for its
    usage and stop reason), or a function from the request to one of these. A request too many is an
    error, unless `repeat` starts the replies again.
    """

    name = model = "scripted"

    def __init__(
        self,
        *replies: Script | Callable[[Request], Script | Awaitable[Script]],
        repeat: bool = False,
        context_window: int | None = None,
        native_formats: bool = False,
    ) -> None:
        self.requests: list[Request] = []
        self.unused = deque(replies)
        self.context_window = context_window
        self._repeat = repeat
        self._native_formats = native_formats

    @staticmethod
    def call(name: str, /, **args: object) -> ToolCall:
        """A call whose id nessi makes up."""
        return ToolCall("", name, args)

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return self._native_formats

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        reply = outlet.begin(self, request)
        script = await self._next_script(request)
        message = script if isinstance(script, AssistantMessage) else AssistantMessage([])
        pieces = script.content if isinstance(script, AssistantMessage) else script
        written = 0
        for piece in pieces if isinstance(pieces, Sequence) and not isinstance(pieces, str) else [pieces]:
            if isinstance(piece, Exception):
                raise piece
            reply.sent = True
            block = Text(piece) if isinstance(piece, str) else piece
            if isinstance(block, VendorBlock | File):
                reply.add(block)
                await outlet.flush()
                continue
            if isinstance(block, ToolCall):
                draft, text = reply.start("tool_call", block.id, block.name), to_json(block.args)
            else:
                draft, text = (
                    reply.start(block.type),
                    block.text if isinstance(block, Text) else block.thinking,
                )
            draft.signature, draft.extra = block.signature, block.extra
            draft.citations = block.citations if isinstance(block, Text) else ()
            for word in re.findall(r"\s*\S+|\s+", text):
                reply.write(draft, word)
                written += 1
                await outlet.flush()
                await asyncio.sleep(0)
            reply.end(draft)
        reply.usage = message.usage or Usage(estimate_tokens(request.messages, request), written)
        reply.finish_reason = message.stop_reason or "stop"
        reply.paused = message.paused
        reply.response_id, reply.response_model = message.response_id, message.response_model
        return outlet.finish()

    async def _next_script(self, request: Request) -> Script:
        self.requests.append(replace(request, messages=list(request.messages)))
        if not self.unused:
            raise ProviderError(
                f"Scripted has no reply left for request {len(self.requests)}.", reason="script"
            )
        entry = self.unused.popleft()
        if self._repeat:
            self.unused.append(entry)
        script = entry(request) if callable(entry) else entry
        return await settled(script)
