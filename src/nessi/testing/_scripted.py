"""A provider whose replies the test writes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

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
)

from ._words import words

type Piece = str | Block | Exception
type Script = Piece | Sequence[Piece] | AssistantMessage


class Scripted(WritingProvider):
    """A provider for tests. It answers each request with the next of your replies, streamed word by word.

    Args:
        replies: Each is a string, a block, an exception to raise, a list of those, an `AssistantMessage`
            (to set the usage and the stop reason), or a function from the request to any of these.
        repeat: Start over after the last reply. Otherwise a further request fails.
        context_window: The model's window, in tokens.
        native_formats: Act as a model that takes a JSON Schema for typed output.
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
        """The requests so far, in order."""
        self.unused = deque(replies)
        """The replies that have not been given yet."""
        self.context_window = context_window
        self._repeat = repeat
        self._native_formats = native_formats

    @staticmethod
    def call(name: str, /, **args: object) -> ToolCall:
        """A reply, or a block of one, that calls the tool `name` with these arguments."""
        if not isinstance(name, str):
            raise TypeError(f"Scripted.call takes the tool's name as a string, not {name!r}.")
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
            if not isinstance(block, Block):
                raise ProviderError(
                    f"Scripted cannot reply with a value of the type {type(block).__name__}. Write a typed output "
                    'as JSON text, or as Scripted.call("submit_result", ...) if the agent has tools or a team.',
                    reason="script",
                )
            if isinstance(block, VendorBlock | File):
                reply.add(block)
                await outlet.flush()
                continue
            call = (block.id, block.name) if isinstance(block, ToolCall) else ()
            draft = reply.start(block.type, *call)
            draft.signature, draft.extra = block.signature, block.extra
            draft.citations = dict.fromkeys(block.citations if isinstance(block, Text) else ())
            for word in words(block):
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
