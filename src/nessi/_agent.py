"""The agent: options that loops are started from."""

from collections.abc import Callable, Coroutine, Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from . import ai
from ._base.callbacks import MaybeAwaitable, settled
from ._base.checks import refuse_unknown
from ._context import Credits, LoopContext, ToolContext
from ._errors import ToolError
from ._log.store import Store
from ._loop.answering import Answering
from ._loop.handle import Loop
from ._loop.input import Input, checked_input
from ._loop.lifecycle import Compacting
from ._loop.settings import AgentOptions, LoopOptions, RunOptions, Settings, checked_options
from ._loop.summarize import WHEN_REFUSED, summarize
from ._structured import Structured, structured
from ._tools.definition import Tool, ToolLike, ToolOptions
from .ai import Provider, ResponseFormat, UserMessage

if TYPE_CHECKING:
    from typing_extensions import TypeForm

type CheckOf[D, T] = Callable[[LoopContext[D], T], MaybeAwaitable[str | None]]


class Agent[Deps = Any, Output = Any](Settings):
    """A provider with a prompt, tools and limits. Immutable, cheap to make, and free to share between tasks.

    On an `Agent[Shop, Receipt]`, `deps` must be a `Shop`, and a loop's `output` is a `Receipt`.
    """

    # A `TypeForm` has an overload to itself throughout: in a union, mypy does not read `A | B` as one.
    @overload
    def __init__(
        self,
        provider: Provider | str,
        *,
        output: ResponseFormat | None = ...,
        check: CheckOf[Deps, Any] | None = ...,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        provider: Provider | str,
        *,
        output: TypeForm[Output],
        check: CheckOf[Deps, Output] | None = ...,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    def __init__(
        self, provider: Provider | str, *, output: object = None, check: Any = None, **options: Any
    ) -> None:
        refuse_unknown("Agent()", options, AgentOptions.__optional_keys__)
        if cast(object, options.get("compactor")) is summarize:
            raise TypeError("summarize makes the compactor, so call it: compactor=nessi.summarize().")
        options.setdefault("compactor", WHEN_REFUSED)
        provider = ai.provider(provider) if isinstance(provider, str) else provider
        super().__init__(provider=provider, output=output, check=check, **options)

    @overload
    def replace(
        self,
        *,
        output: ResponseFormat | None,
        check: CheckOf[Deps, Any] | None = ...,
        provider: Provider | str = ...,
        **options: Unpack[AgentOptions],
    ) -> Agent[Deps, Any]: ...
    @overload
    def replace[T](
        self,
        *,
        output: TypeForm[T],
        check: CheckOf[Deps, T] | None = ...,
        provider: Provider | str = ...,
        **options: Unpack[AgentOptions],
    ) -> Agent[Deps, T]: ...
    @overload
    def replace(
        self,
        *,
        check: CheckOf[Deps, Output] | None = ...,
        provider: Provider | str | None = ...,
        **options: Unpack[AgentOptions],
    ) -> Self: ...
    def replace(self, *, provider: Provider | str | None = None, **options: Any) -> Any:
        """A variant with these options changed. Another `output` does not keep the agent's `check`."""
        if options.get("output", self.output) != self.output:
            options.setdefault("check", None)
        own: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        own.update(options, provider=provider or self.provider)
        return type(self)(**own)

    def with_tools(self, more: Iterable[ToolLike]) -> Self:
        """A variant that has these tools too, whether its own are a list or come from a resolver."""
        own, added = self.tools, list(more)

        def joined(tools: Iterable[ToolLike]) -> list[ToolLike]:
            return list({id(each): each for each in (*tools, *added)}.values())

        if not callable(own):
            return self.replace(tools=joined(own))

        async def resolve(ctx: LoopContext[Any]) -> list[ToolLike]:
            return joined(await settled(own(ctx)))

        return self.replace(tools=resolve)

    def as_tool(
        self, **options: Unpack[ToolOptions]
    ) -> Tool[[str, ToolContext[Any]], Coroutine[Any, Any, Any]]:
        """A tool that gives this agent a `task`, in a context of its own, and returns its text or its output."""
        description = self.description or f"Gives a task to the agent {self.agent_id}."
        made = Tool(
            self._work_on,
            **ToolOptions(name=self.agent_id, description=description, idempotent=True) | options,
        )
        made.result_type = self.output
        return made

    async def _work_on(self, task: str, ctx: ToolContext[Any]) -> Any:
        """:param task: What to do, with all that is needed for it. The agent sees nothing else."""
        if not task.strip():
            raise ToolError("The task is empty.")
        end = await ctx.run(self, task)
        return end.text if self.output is None and end.output is None else end.output

    @overload
    def run(
        self,
        input: Input | None = None,
        *,
        output: ResponseFormat | None,
        check: CheckOf[Deps, Any] | None = ...,
        deps: Deps = ...,
        **options: Unpack[RunOptions],
    ) -> Loop[Any]: ...
    @overload
    def run[T](
        self,
        input: Input | None = None,
        *,
        output: TypeForm[T],
        check: CheckOf[Deps, T] | None = ...,
        deps: Deps = ...,
        **options: Unpack[RunOptions],
    ) -> Loop[T]: ...
    @overload
    def run(
        self,
        input: Input | None = None,
        *,
        check: CheckOf[Deps, Output] | None = ...,
        deps: Deps = ...,
        **options: Unpack[RunOptions],
    ) -> Loop[Output]: ...
    def run(self, input: Input | None = None, **options: Any) -> Loop[Any]:
        """A loop that answers `input`, or without input resumes the conversation. Iterate or await it."""
        return Loop(Answering(self, checked_options(self, options), _message(input)))

    @overload
    async def structured(
        self,
        input: Input | None = None,
        *,
        output: ResponseFormat,
        output_name: str = ...,
        check: CheckOf[Deps, Any] | None = ...,
        deps: Deps = ...,
        **options: Unpack[RunOptions],
    ) -> Structured[Any]: ...
    @overload
    async def structured[T](
        self,
        input: Input | None = None,
        *,
        output: TypeForm[T],
        output_name: str = ...,
        check: CheckOf[Deps, T] | None = ...,
        deps: Deps = ...,
        **options: Unpack[RunOptions],
    ) -> Structured[T]: ...
    @overload
    async def structured(
        self,
        input: Input | None = None,
        *,
        output_name: str = ...,
        check: CheckOf[Deps, Output] | None = ...,
        deps: Deps = ...,
        **options: Unpack[RunOptions],
    ) -> Structured[Output]: ...
    async def structured(
        self, input: Input | None = None, *, output_name: str = "", **options: Any
    ) -> Structured[Any]:
        """A valid value of the type `output`, or a `StructuredOutputError`."""
        named = checked_options(self, options) | LoopOptions(output_name=output_name)
        return await structured(self, _message(input), named)

    def compact(
        self,
        store: Store,
        *,
        loop_id: str | None = None,
        deps: Deps | None = None,
        credits: Credits | None = None,
    ) -> Loop[None]:
        """A loop that only runs the compactor, or `summarize()` if the agent has none."""
        options = {"store": store, "loop_id": loop_id, "deps": deps, "credits": credits}
        return Loop(Compacting(self, checked_options(self, options)))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"An Agent is immutable. Use agent.replace({name}=...).")


def _message(input: Input | None) -> UserMessage | None:
    return None if input is None else checked_input(input)
