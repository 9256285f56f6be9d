"""The tools of an agent: a list that may hold collections, or a resolver function that gives one for each turn."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from .._base.callbacks import MaybeAwaitable, hints_at, layers, resolve_hints, unaliased, unresolved_signature
from .._context import LoopContext
from ..ai import ToolSpec, VendorTool
from .definition import TOOL_NAME, AnyTool, Tool, ToolLike

type Resolver = Callable[[LoopContext[Any]], MaybeAwaitable[Iterable[ToolLike]]]

_CONTEXT_NAME = re.compile(r"(\w*_)?(ctx|context)|_\w*|c|cx|loop")


class Toolset:
    """One turn's tools: the same snapshot gives the model its schemas and runs its calls."""

    def __init__(self, tools: Iterable[ToolLike]) -> None:
        self.by_name: dict[str, AnyTool] = {}
        self._vendors: list[VendorTool] = []
        for entry in tools:
            for member in entry if is_collection(entry) else (entry,):  # type: ignore[union-attr]
                if isinstance(member, VendorTool):
                    self._vendors.append(member)
                    continue
                made = member if isinstance(member, Tool) else Tool(member)  # type: ignore[arg-type]
                if made.name in self.by_name:
                    raise ValueError(f"Two tools are named {made.name!r}. Give one another name with name=.")
                self.by_name[made.name] = made
        self.specs: list[ToolSpec | VendorTool] = [
            *(made.spec for made in self.by_name.values()),
            *self._vendors,
        ]

    def plus(self, more: Sequence[AnyTool]) -> Toolset:
        return Toolset([*self.by_name.values(), *self._vendors, *more]) if more else self


def hand_over(agent_id: str, description: str) -> AnyTool:
    async def transfer(args: object, ctx: object) -> str:
        return f"The agent {agent_id} has the conversation now."

    name = f"transfer_to_{agent_id}"
    if not TOOL_NAME.fullmatch(name):
        raise ValueError(
            f"In a team, an agent_id has up to 52 letters, digits, _ and -; {agent_id!r} does not fit."
        )
    told = f"Hands the conversation over to the agent {agent_id}. {description}".rstrip()
    made = Tool.from_schema(
        {"type": "object", "properties": {}}, transfer, name=name, description=told, idempotent=True
    )
    made.hands_over_to, made.schema_check = agent_id, None
    return made


def can_resolve(function: Callable[..., object]) -> bool:
    """Whether it takes a loop's context. Any other function is a tool that lacks its list, and must not be run."""
    *outer, written = layers(function)
    if any(isinstance(layer, Tool) for layer in outer):
        return False
    try:
        signature = unresolved_signature(function)
        (name,) = signature.bind(None).arguments
    except TypeError, ValueError:
        return False
    parameter = signature.parameters[name]
    takes, gives = (_resolved(hint, written) for hint in (parameter.annotation, signature.return_annotation))
    if hints_at(takes, LoopContext):
        return True
    is_vague = takes in (Any, object) or isinstance(takes, str) or Protocol in getattr(takes, "__bases__", ())
    if not is_vague or "ToolContext" in str(takes) or gives in (str, int, float, bool, dict, type(None)):
        return False
    # These two cannot be tools as they are, for want of a name.
    if getattr(written, "__name__", "") == "<lambda>" or parameter.kind is parameter.VAR_POSITIONAL:
        return True
    return _CONTEXT_NAME.fullmatch(name) is not None


def _resolved(hint: object, function: object) -> object:
    """The hint as a type, or as text if it names what only a type checker sees."""
    with suppress(Exception):
        hint = resolve_hints({"hint": hint}, function)["hint"]
    return unaliased(hint)


def is_collection(entry: object) -> bool:
    return not callable(entry) and isinstance(entry, Iterable) and not isinstance(entry, str | Mapping)
