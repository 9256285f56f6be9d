"""The one way to look at or change what passes through a loop.

Observers are entered at the same places, around the middleware, and see only what it has let through.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic

from ._base.callbacks import MaybeAwaitable
from ._context import Deps, LoopContext
from ._events import ToolActionRequest, ToolProgress
from .ai import AssistantMessage, Request, ToolCall, UserMessage


class Middleware(Generic[Deps]):  # noqa: UP046 (see Deps)
    """Looks at or changes what passes through a loop. List your subclasses' objects in `Agent(middleware=[...])`.

    Override any of the methods, as sync or async. What a method takes out reaches no store, event, span or
    model. Raise `Blocked` to keep the whole thing from passing.
    """

    def input(self, ctx: LoopContext[Deps], message: UserMessage, /) -> MaybeAwaitable[UserMessage]:
        """Runs before a person's words are stored: input, steering, or the text in an approver's answer.

        It also gets a check's complaint, and a summary that is not just a model's reply.
        Returns the message to store.
        """
        return message

    def request(self, ctx: LoopContext[Deps], request: Request, /) -> MaybeAwaitable[Request]:
        """Runs before each model request. Returns the request to send; the store is not changed."""
        return request

    def reply(self, ctx: LoopContext[Deps], message: AssistantMessage, /) -> MaybeAwaitable[AssistantMessage]:
        """Runs before a reply is stored or shown, and before its calls run. Returns the message to keep."""
        return message

    def call(self, ctx: LoopContext[Deps], call: ToolCall, next: Callable[[], Awaitable[Any]], /) -> Any:
        """Runs around a tool, after its approval. Returns the result to store.

        `await next()` runs the tool and gives its result as JSON data. It works only once.
        """
        return next()

    def tool_event(
        self, ctx: LoopContext[Deps], event: ToolProgress | ToolActionRequest, /
    ) -> MaybeAwaitable[ToolProgress | ToolActionRequest]:
        """Runs before a running tool's progress or question is shown or stored. Returns the event to use.

        Only its `data`, `message` and `args` can be changed. If you override `call` in a way that reads the
        result, and leave this method alone, progress is withheld and questions pass through your `call`.
        """
        return event
