"""The agent: options that loops are started from."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

from . import ai
from ._base.callbacks import settled
from ._base.checks import refuse_unknown
from ._base.json import scrub
from ._context import Credits, LoopContext
from ._log.store import Store
from ._loop.handle import Loop
from ._loop.input import Input, checked_input
from ._loop.lifecycle import Answering, Compacting
from ._loop.settings import AgentOptions, RunOptions, Settings
from ._loop.summarize import WHEN_REFUSED, summarize
from ._loop.turns import Goal
from ._structured import Extraction, Structured
from ._tools.definition import ToolLike
from .ai import Provider, UserMessage

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

_AN_ANSWER = Goal()


class Agent(Settings):
    """A provider with a prompt, tools and limits. Immutable, cheap to make, and free to share between tasks."""

    def __init__(self, provider: Provider | str, **options: Unpack[AgentOptions]) -> None:
        refuse_unknown("Agent()", options, AgentOptions.__optional_keys__)
        if cast(object, options.get("compactor")) is summarize:
            raise TypeError("summarize makes the compactor, so call it: compactor=nessi.summarize().")
        options.setdefault("compactor", WHEN_REFUSED)
        super().__init__(provider=ai.provider(provider) if isinstance(provider, str) else provider, **options)

    def replace(self, *, provider: Provider | str | None = None, **options: Unpack[AgentOptions]) -> Self:
        """A variant with these options changed."""
        return type(self)(**self.options_with(provider=provider or self.provider, **options))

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

    def run(self, input: Input | None = None, **options: Unpack[RunOptions]) -> Loop:
        """A loop that answers `input`, or without input resumes the conversation. Iterate or await it."""
        return Loop(Answering(self, _checked(options), _message(input), _AN_ANSWER))

    async def structured(
        self,
        input: Input | None = None,
        *,
        output: "TypeForm[T]",
        output_name: str = "output",
        **options: Unpack[RunOptions],
    ) -> Structured[T]:
        """A valid value of the type `output`, or a `StructuredOutputError`."""
        return await Extraction(self, output, output_name, _checked(options)).result(_message(input))

    def compact(
        self, store: Store, *, loop_id: str | None = None, deps: object = None, credits: Credits | None = None
    ) -> Loop:
        """A loop that only runs the compactor, or `summarize()` if the agent has none."""
        options = RunOptions(store=store, loop_id=loop_id, deps=deps, credits=credits)
        return Loop(Compacting(self, _checked(options)))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"An Agent is immutable. Use agent.replace({name}=...).")


def _message(input: Input | None) -> UserMessage | None:
    return None if input is None else checked_input(input)


def _checked(options: RunOptions) -> RunOptions:
    refuse_unknown("A loop", options, RunOptions.__optional_keys__)
    store, loop_id = options.get("store"), options.get("loop_id")
    if not isinstance(store, Store | None):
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
    return options
