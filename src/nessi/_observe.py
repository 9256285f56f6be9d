"""A hook around each loop, model request and running tool, for tracing and metrics."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from ._events import LoopEnd
from .ai import (
    AssistantMessage,
    Issue,
    Provider,
    Request,
    ToolCall,
    ToolResultMessage,
    ToolSpec,
    Usage,
    UserMessage,
)


@dataclass(slots=True)
class LoopStep:
    """A loop, or the part of one between a resume and the next end. `end` is set before the observer is left."""

    agent_id: str
    loop_id: str
    conversation_id: str | None
    provider: Provider
    input: UserMessage | None
    end: LoopEnd | None = None


@dataclass(slots=True)
class RequestStep:
    """A model request with its retries. `origin` is the "name:model" that answered, as after a fallback."""

    provider: Provider
    request: Request
    message: AssistantMessage | None = None
    usage: Usage | None = None
    failure: Issue | None = None
    origin: str | None = None


@dataclass(slots=True)
class ToolStep:
    """A running tool. `result` and `issue` are set before the observer is left, unless the tool is cancelled."""

    tool: ToolSpec
    call: ToolCall
    result: ToolResultMessage | None = None
    issue: Issue | None = None


Step = LoopStep | RequestStep | ToolStep
"""What an observer is given."""
Observer = Callable[[Step], AbstractContextManager[object]]

observers: list[Observer] = []
_unobserved = nullcontext()


def observe(observer: Observer) -> Callable[[], None]:
    """Enter the context manager `observer(step)` around every loop, model request and tool in this process.

    It is entered and left in the task that does the step, and the step's outcome is filled in before it is left.
    It must not raise, and must not swallow exceptions.

    Returns:
        A function that stops the observing.
    """
    observers.append(observer)
    return lambda: observers.remove(observer)


def observed(step: Step) -> AbstractContextManager[None]:
    return _observed(step) if observers else _unobserved


@contextmanager
def _observed(step: Step) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in observers.copy():
            stack.enter_context(observer(step))
        yield
