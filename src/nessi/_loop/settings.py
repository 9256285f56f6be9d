"""An agent's options."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from .._base.callbacks import MaybeAwaitable
from .._context import Credits, Deps, LoopContext
from .._events import Steer
from .._log.store import Store
from .._tools.definition import Resolver, ToolLike, Toolset, can_resolve, is_collection
from ..ai import Completion, Provider, Request


class Summary(NamedTuple):
    text: str
    end: int
    """It stands for `ctx.messages[:end]`. An end between a call and its result is moved back."""


@dataclass(frozen=True, kw_only=True)
class CompactionContext(LoopContext[Deps]):
    overflowed: bool
    """The provider has just refused the context as too long."""
    new_from: int
    """`messages[new_from:]` is input that the model has not seen yet."""
    request: Callable[[Provider, Request], Awaitable[Completion]] = field(repr=False)
    """Makes a model request that is charged and counted with the loop. Raises `ProviderError`."""


Compactor: TypeAlias = Callable[[CompactionContext[Any]], MaybeAwaitable[tuple[str, int] | None]]
Steering: TypeAlias = Callable[[LoopContext[Any]], MaybeAwaitable[str | Steer | Sequence[str | Steer] | None]]


class AgentOptions(TypedDict, total=False):
    system_prompt: str | None
    tools: Iterable[ToolLike] | Resolver
    agent_id: str
    max_turns: int | None
    temperature: float | None
    max_output_tokens: int | None
    reasoning_effort: str | None
    extra_body: Mapping[str, Any] | None
    compactor: Compactor | None
    compact_at: float | Callable[[LoopContext[Any]], MaybeAwaitable[bool]] | None
    max_tool_result_chars: int | None
    max_parallel_tools: int | None


class RunOptions(TypedDict, total=False):
    store: Store | None
    loop_id: str | None
    deps: object
    steering: Steering | None
    credits: Credits | None
    on_request: Literal["wait", "pause"] | None
    if_pending: Literal["close", "raise"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    provider: Provider
    system_prompt: str | None = None
    tools: Iterable[ToolLike] | Resolver = ()
    agent_id: str = "main"
    max_turns: int | None = 50
    temperature: float | None = None
    max_output_tokens: int | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    compactor: Compactor | None = None
    compact_at: float | Callable[[LoopContext[Any]], MaybeAwaitable[bool]] | None = None
    max_tool_result_chars: int | None = None
    max_parallel_tools: int | None = None
    fixed_tools: Toolset | None = field(default=None, init=False, repr=False)
    """None where the tools can change from turn to turn."""

    def __post_init__(self) -> None:
        if not isinstance(self.provider, Provider):
            raise TypeError(
                f'Expected a provider or a string such as "ollama:llama3.1", not {self.provider!r}.'
            )
        if not isinstance(self.agent_id, str) or not isinstance(self.system_prompt, str | None):
            raise TypeError("agent_id and system_prompt are strings.")
        for name in ("max_turns", "max_output_tokens", "max_tool_result_chars", "max_parallel_tools"):
            if not isinstance(value := getattr(self, name), int | None):
                raise TypeError(f"{name} must be a whole number or None, not {value!r}.")
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if not isinstance(self.temperature, int | float | None):
            raise TypeError(f"temperature must be a number, not {self.temperature!r}.")
        if not isinstance(self.reasoning_effort, str | None):
            raise TypeError(
                f'reasoning_effort must be a string such as "low", not {self.reasoning_effort!r}.'
            )
        if self.compactor is not None and not callable(self.compactor):
            raise TypeError(
                f"compactor must be a function such as nessi.summarize(), not {self.compactor!r}."
            )
        if self.compact_at is not None and not callable(self.compact_at) and not 0 < self.compact_at <= 1:
            raise ValueError(
                f"compact_at must be a function or a ratio above 0 and up to 1, not {self.compact_at}."
            )
        if callable(self.tools) and not can_resolve(self.tools):
            name = getattr(self.tools, "__name__", "tool")
            raise TypeError(f"tools= takes a list, as in tools=[{name}], or a function (ctx) -> tools.")
        if not callable(self.tools):
            is_live = not isinstance(self.tools, Sequence | Set | ValuesView | Iterator)
            tools: tuple[Any, ...] = (self.tools,) if is_live else tuple(self.tools)
            # A collection is first read in a turn: an MCP server, for one, may not be connected yet.
            fixed = Toolset(entry for entry in tools if not is_collection(entry))
            vars(self).update(tools=tools, fixed_tools=fixed if len(fixed.specs) == len(tools) else None)
        if self.extra_body:
            vars(self).update(extra_body=dict(self.extra_body))

    def options_with(self, **changes: object) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "fixed_tools"} | changes
