"""An agent's options."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict, cast

from .._base.callbacks import MaybeAwaitable
from .._base.checks import refuse_unknown
from .._base.json import scrub
from .._context import Credits, Deps, LoopContext
from .._events import Steer
from .._log.store import Store
from .._middleware import Middleware
from .._output.goal import SUBMIT, Check
from .._output.types import output_type
from .._tools.definition import AnyTool, ToolLike
from .._tools.toolset import Resolver, Toolset, can_resolve, hand_over, is_collection
from ..ai import Completion, Provider, Request
from .hooks import NO_HOOKS, Hooks, require_a_hook


class Summary(NamedTuple):
    """What a compactor returns: a text that takes the place of the oldest messages."""

    text: str
    end: int
    """It stands for `ctx.messages[:end]`. An end between a call and its result is moved back."""


@dataclass(frozen=True, kw_only=True)
class CompactionContext(LoopContext[Deps]):
    """What a compactor is called with: the loop's context, and a way to ask a model for the summary."""

    overflowed: bool
    """The provider has just refused the context as too long."""
    new_from: int
    """`messages[new_from:]` is input that the model has not seen yet."""
    request: Callable[[Provider, Request], Awaitable[Completion]] = field(repr=False)
    """Makes a model request that is charged and counted with the loop. Raises `ProviderError`."""


type Compactor = Callable[[CompactionContext[Any]], MaybeAwaitable[tuple[str, int] | None]]
type Steering = Callable[[LoopContext[Any]], MaybeAwaitable[str | Steer | Sequence[str | Steer] | None]]
type Prompt = Callable[[LoopContext[Any]], MaybeAwaitable[str | None]]


class AgentOptions(TypedDict, total=False):
    system_prompt: str | Prompt | None
    description: str
    team: Iterable[Settings]
    middleware: Iterable[Middleware[Any]]
    tool_choice: str | None
    output_retries: int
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
    tool_choice: str | None
    output_retries: int
    steering: Steering | None
    credits: Credits | None
    on_request: Literal["wait", "pause"] | None
    if_pending: Literal["close", "raise"]


class LoopOptions(RunOptions, total=False):
    """With those whose types depend on the agent's."""

    deps: object
    output: object
    check: Check | None
    output_name: str
    """Only `structured()` sets it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    provider: Provider
    """The model. `Agent()` also takes a string such as `"ollama:llama3.1"`."""
    system_prompt: str | Prompt | None = None
    """A text, or a function that writes it before each request."""
    description: str = ""
    """What other agents are told of this one, as a sub-agent or a member of their team."""
    team: Iterable[Settings] = ()
    """The agents that it can hand the conversation over to."""
    middleware: Iterable[Middleware[Any]] = ()
    """What guards all that passes through its loops, outermost first."""
    tool_choice: str | None = None
    """For a loop's first request: "auto", "required", "none" or the name of a tool."""
    output: object = None
    """The type of the answer. None for text."""
    check: Check | None = None
    """Looks at a valid output, and returns a complaint for the model or None."""
    output_retries: int = 1
    """How often the model may correct an output that is invalid or fails the check."""
    tools: Iterable[ToolLike] | Resolver = ()
    """Its tools, or a function that returns them for each turn."""
    agent_id: str = "main"
    """Its name, in events and among other agents."""
    max_turns: int | None = 50
    """The most turns after the input or the latest steering."""
    temperature: float | None = None
    """Passed to the model."""
    max_output_tokens: int | None = None
    """The most tokens of one reply."""
    reasoning_effort: str | None = None
    """How much the model thinks, such as "low"."""
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    """Merged into the body of each request."""
    compactor: Compactor | None = None
    """Writes the summary of a history that is too long. `Agent()` has one unless you pass None."""
    compact_at: float | Callable[[LoopContext[Any]], MaybeAwaitable[bool]] | None = None
    """When to summarise ahead of time: a share of the context window, or a function that says so."""
    max_tool_result_chars: int | None = None
    """The model sees only the start and the end of a longer result."""
    max_parallel_tools: int | None = None
    """How many calls of `parallel` tools run at once."""
    fixed_tools: Toolset | None = field(default=None, init=False, repr=False)
    """None where the tools can change from turn to turn."""
    hooks: Hooks = field(init=False, repr=False)
    members: Mapping[str, Settings] = field(init=False, repr=False)
    """Its team by id, with the members' own teams and without itself."""
    hand_overs: Mapping[str, AnyTool] = field(init=False, repr=False)
    """The tool that hands over to each of them, and to itself."""

    def __post_init__(self) -> None:
        if not isinstance(self.provider, Provider):
            raise TypeError(
                f'Expected a provider or a string such as "ollama:llama3.1", not {self.provider!r}.'
            )
        if not isinstance(self.agent_id, str) or not isinstance(self.description, str):
            raise TypeError("agent_id and description are strings.")
        if not (isinstance(self.system_prompt, str | None) or callable(self.system_prompt)):
            raise TypeError("system_prompt is a string, or a function (ctx) -> str.")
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

        _check_output(self.output, self.check, self.output_retries)
        middleware = tuple(self.middleware) if isinstance(self.middleware, Iterable) else (None,)
        if not all(isinstance(each, Middleware) for each in middleware):
            raise TypeError(
                "middleware= takes a list of nessi.Middleware objects, as in middleware=[Redact()]."
            )
        for each in middleware:
            require_a_hook(each)
        vars(self).update(middleware=middleware, hooks=Hooks(middleware) if middleware else NO_HOOKS)
        self._gather_team()
        _check_tool_choice(self, self.tool_choice)

    def _gather_team(self) -> None:
        team = tuple(self.team) if isinstance(self.team, Iterable) else (None,)
        everyone = {self.agent_id: self}
        for member in team:
            if not isinstance(member, Settings):
                raise TypeError("team= takes a list of agents.")
            for each in (member, *member.members.values()):
                if everyone.setdefault(each.agent_id, each) is not each:
                    raise ValueError(
                        f"Two agents of this team have the id {each.agent_id!r}. Set agent_id= on each."
                    )
        hand_overs = {id: hand_over(id, each.description) for id, each in everyone.items()} if team else {}
        del everyone[self.agent_id]
        vars(self).update(team=team, members=everyone, hand_overs=hand_overs)


def _check_output(output: object, check: object, retries: object) -> None:
    if not (isinstance(retries, int) and retries >= 0):
        raise ValueError(f"output_retries must be a whole number from 0 up, not {retries!r}.")
    if check is not None and (output is None or not callable(check)):
        raise TypeError("check= takes a function (ctx, output) -> complaint or None, and needs an output=.")
    if output is not None:
        output_type(output)


def _check_tool_choice(agent: Settings, choice: object) -> None:
    if not (choice is None or isinstance(choice, str)):
        raise TypeError('tool_choice is "auto", "required", "none" or the name of a tool.')
    if choice not in (None, "auto", "required", "none") and agent.fixed_tools and not agent.team:
        names = [*(spec.name for spec in agent.fixed_tools.specs), SUBMIT]
        if choice not in names and not str(choice).startswith("transfer_to_"):
            raise ValueError(
                f"tool_choice names {choice!r}, but the tools are: {', '.join(names[:-1]) or 'none'}."
            )


def checked_options(agent: Settings, given: Mapping[str, Any]) -> LoopOptions:
    refuse_unknown("A loop", given, LoopOptions.__optional_keys__ - {"output_name"})
    options = cast(LoopOptions, given)
    store, loop_id = options.get("store"), options.get("loop_id")
    if not (store is None or isinstance(store, Store)):
        raise TypeError(
            f"store= takes one conversation, such as db.session(id), not a {type(store).__name__}."
        )
    if (credits := options.get("credits")) is not None and not hasattr(credits, "remaining"):
        raise TypeError("credits= takes an object with remaining() and deduct(), such as nessi.Budget(1000).")
    if (steering := options.get("steering")) is not None and not callable(steering):
        raise TypeError("steering= takes a function (ctx) -> messages. For one message, use loop.steer().")
    if loop_id is not None and not (isinstance(loop_id, str) and loop_id and scrub(loop_id) == loop_id):
        raise ValueError(f"loop_id must be text that is not empty, not {loop_id!r}.")
    if options.get("on_request") not in (None, "wait", "pause"):
        raise ValueError('on_request must be "wait" or "pause".')
    if options.get("if_pending", "close") not in ("close", "raise"):
        raise ValueError('if_pending must be "close" or "raise".')
    if not given.keys().isdisjoint(("output", "check", "output_retries")):
        _check_output(
            options.get("output", agent.output), options.get("check"), options.get("output_retries", 0)
        )
    _check_tool_choice(agent, options.get("tool_choice"))
    return options
