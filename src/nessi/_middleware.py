"""The one way to look at or change what passes through a loop.

Observers are entered at the same places, around the middleware, and see only what it has let through.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic

from ._base.callbacks import MaybeAwaitable
from ._context import Deps, LoopContext
from .ai import AssistantMessage, Request, ToolCall, UserMessage


class Middleware(Generic[Deps]):
    """Override any of the four methods, as sync or async. Raise `Blocked` to keep the thing from passing."""

    def input(self, ctx: LoopContext[Deps], message: UserMessage, /) -> MaybeAwaitable[UserMessage]:
        """Before input or steering is stored. Returns the message to store."""
        return message

    def request(self, ctx: LoopContext[Deps], request: Request, /) -> MaybeAwaitable[Request]:
        """Before each model request. Returns the request to send; the store is not changed."""
        return request

    def reply(self, ctx: LoopContext[Deps], message: AssistantMessage, /) -> MaybeAwaitable[AssistantMessage]:
        """Before a reply is stored or shown, and before its calls run. Returns the message to keep."""
        return message

    def call(self, ctx: LoopContext[Deps], call: ToolCall, next: Callable[[], Awaitable[Any]], /) -> Any:
        """Around a tool. `await next()` runs it, once, and gives JSON data. Returns the result to store."""
        return next()
