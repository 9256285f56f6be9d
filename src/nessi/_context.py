"""What tools and callbacks are given."""

import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

from ._base.callbacks import MaybeAwaitable
from ._errors import ToolError
from ._events import Answer, ApprovalResponse, LoopEnd, RequestKind, ToolResult
from .ai import Message, Provider

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from ._agent import Agent
    from ._loop.input import Input

# Not the syntax `class C[Deps]`: a checker infers that a frozen dataclass with its `__replace__` is invariant.
Deps = TypeVar("Deps", covariant=True, default=Any)
_NO_DEPS: Any = None


class Credits(Protocol):
    """A balance that a loop spends, given as `credits=`. No model request starts unless some remains."""

    def remaining(self) -> MaybeAwaitable[float]:
        """The credits that are left. It is asked before each model request."""

    def deduct(self, amount: float, request_id: str, /) -> MaybeAwaitable[object]:
        """Charge for one model request. Each has a `request_id` of its own, so a retried write can be skipped."""


class Budget:
    """`Credits` that are kept in memory. Loops in any thread may share one budget."""

    def __init__(self, credits: float) -> None:
        self._remaining = credits
        self._lock = threading.Lock()

    def remaining(self) -> float:
        """The credits that are left. The last request may take them below zero."""
        return self._remaining

    def deduct(self, amount: float, request_id: str = "") -> None:
        """Take `amount` off the balance."""
        with self._lock:
            self._remaining -= amount

    def __repr__(self) -> str:
        return f"Budget({self._remaining})"


class Cancelled(threading.Event):
    """Set when a call times out or its loop stops. Test it, or `wait` on it in place of sleeping."""

    def __bool__(self) -> bool:
        return self.is_set()


@dataclass(frozen=True)
class Question:
    """What a tool asked through its context. In a test, `ToolContext(on_question=...)` receives it."""

    kind: RequestKind
    message: str | None = None
    name: str | None = None
    args: Mapping[str, object] | None = None


async def _nobody(question: Question) -> Answer:
    raise RuntimeError("This ToolContext has no loop to ask. In a test, pass on_question=.")


async def _no_loop(agent: object, input: object, options: Mapping[str, object]) -> LoopEnd:
    raise RuntimeError("This ToolContext has no loop to run an agent in. In a test, pass on_run=.")


@dataclass(kw_only=True, slots=True)
class ToolContext(Generic[Deps]):
    """What a running tool knows about its call, and its way to talk to the application.

    A tool gets it in a parameter with this type, which the model does not see. Every field has a default, so a
    test can make one.
    """

    deps: Deps = _NO_DEPS
    """What was given to `run()` as `deps`."""
    call_id: str = "call"
    loop_id: str = "loop"
    idempotency_key: str = "key"
    """The same when a call runs again, and different for every other call in any conversation."""
    credits: Credits | None = None
    cancelled: Cancelled = field(default_factory=Cancelled)
    """True after a timeout or a stop. It is a `threading.Event`, so a sync tool can `wait` on it."""
    on_progress: Callable[[object], object] = field(default=lambda data: None, repr=False)
    """In a test, receives what `progress` is given."""
    on_question: Callable[[Question], Awaitable[Answer]] = field(default=_nobody, repr=False)
    """In a test, answers `request_approval` and `request_client_tool`."""
    on_run: Callable[[Any, Any, Mapping[str, object]], Awaitable[LoopEnd]] = field(
        default=_no_loop, repr=False
    )
    """In a test, stands in for `run`: `(agent, input, options) -> LoopEnd`."""

    @overload
    async def run[T](
        self,
        agent: Agent[Any, Any],
        input: Input,
        *,
        output: TypeForm[T],
        check: Callable[[LoopContext[Any], T], MaybeAwaitable[str | None]] | None = ...,
        output_retries: int = ...,
        tool_choice: str | None = ...,
    ) -> LoopEnd[T]: ...
    @overload
    async def run[T](
        self,
        agent: Agent[Any, T],
        input: Input,
        *,
        check: Callable[[LoopContext[Any], T], MaybeAwaitable[str | None]] | None = ...,
        output_retries: int = ...,
        tool_choice: str | None = ...,
    ) -> LoopEnd[T]: ...
    async def run(self, agent: object, input: object, **options: object) -> LoopEnd:
        """Run `agent` as a sub-agent to its end. Its steps are stored in this conversation.

        It takes `output`, `check`, `output_retries` and `tool_choice` as `Agent.run` does, and raises `LoopError`
        if the sub-agent ends without an answer.
        """
        return await self.on_run(agent, input, options)

    def progress(self, data: object) -> None:
        """Send a `tool_progress` event, from any thread. It is not stored."""
        self.on_progress(data)

    async def request_approval(self, message: str) -> bool:
        """Ask a person, and wait. Returns whether they approved.

        If the loop pauses first, an `idempotent` tool starts again later, and any other gets a `ToolError`.
        """
        answer = await self.on_question(Question("custom_approval", message))
        return isinstance(answer, ApprovalResponse) and answer.approved

    async def request_client_tool(self, name: str, args: Mapping[str, object]) -> Any:
        """Have the application run its tool `name`, and wait as `request_approval` does.

        Returns the result as JSON data. Raises `ToolError` if the application answers with an error.
        """
        answer = await self.on_question(Question("client_tool", name=name, args=args))
        assert isinstance(answer, ToolResult)
        if answer.is_error:
            raise ToolError(f"{name} failed: {answer.result}")
        return answer.result


@dataclass(frozen=True, kw_only=True)
class LoopContext(Generic[Deps]):
    """The state of a running loop, as middleware, a `check`, a prompt function and other callbacks get it."""

    agent_id: str
    loop_id: str
    turn_index: int
    deps: Deps
    credits: Credits | None
    provider: Provider
    messages: Sequence[Message]
    """What the model would be sent now: the latest summary, if any, and what follows it. Read only."""
    count_tokens: Callable[[], int] = field(repr=False)

    @property
    def tokens(self) -> int:
        """The context's size in tokens: the vendor's last count, plus an estimate for what came after it."""
        return self.count_tokens()
