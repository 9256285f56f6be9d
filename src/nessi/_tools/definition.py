"""Declaring tools."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)
from weakref import WeakKeyDictionary

from .._base.callbacks import MaybeAwaitable, layers, resolve_hints, unresolved_signature
from .._base.checks import refuse_unknown
from .._context import LoopContext, ToolContext
from ..ai import ToolSpec, VendorTool

if TYPE_CHECKING:
    from .schema_check import SchemaCheck
    from .signature import Signature

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
S = TypeVar("S")

_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")  # what all vendors accept
_CONTEXT_NAME = re.compile(r"(\w*_)?(ctx|context)|_\w*|c|cx|loop")
_signatures: WeakKeyDictionary[object, dict[bool, "Signature"]] = WeakKeyDictionary()


class ClientToolOptions(TypedDict, total=False):
    name: str
    description: str
    timeout: float | None
    historical: Callable[[dict[str, Any], Any, str], object] | None
    """`(input, output, call_id) -> value`: what later loops send in place of the result. None keeps it."""
    parallel: bool
    ends_loop: bool
    """When it succeeds, the loop stops after that turn's calls, with its result as the output."""


class ToolOptions(ClientToolOptions, total=False):
    needs_approval: bool | Callable[[ToolContext[Any], dict[str, Any]], MaybeAwaitable[bool]]
    approver: str | None
    """A label on its requests, for who should answer them."""
    idempotent: bool
    """Running a call again does no harm, so it is run again after a crash."""


class Tool(Generic[P, R]):
    """A function that a model may call. It stays callable, and works as a method."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        refuse_unknown("A tool", options, ToolOptions.__optional_keys__)
        if not callable(function):
            raise TypeError(f"A tool must be a function, not {type(function).__name__}.")
        *outer, innermost = layers(function)
        # A decorator or partial around a tool must not shed its options, least of all its approval.
        inner = next((layer for layer in outer if isinstance(layer, Tool)), None)
        self._options: ToolOptions = inner._options | options if inner else options
        options = self._options
        named = next((layer for layer in (*outer, innermost) if hasattr(layer, "__name__")), type(innermost))
        self.name: str = options.get("name") or named.__name__
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                f"{self.name!r} cannot name a tool. Pass name= with up to 64 letters, digits, _ and -, "
                "not starting with a digit."
            )
        self.function = self.__wrapped__ = function
        self.__name__, self.__doc__ = self.name, function.__doc__
        self.needs_approval = options.get("needs_approval", False)
        self.timeout = options.get("timeout")
        self.historical = options.get("historical")
        self.parallel = options.get("parallel", False)
        self.idempotent = options.get("idempotent", False)
        self.ends_loop = options.get("ends_loop", False)
        self.approver = options.get("approver")
        self.hands_over_to: str | None = None
        self.result_type: object = inner.result_type if inner else None
        """A sub-agent's output, which its function's hints cannot name."""
        self.is_client: bool = inner is not None and inner.is_client
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._description = options.get("description")
        self._schema: dict[str, Any] | None = inner._schema if inner else None
        self._scope: Mapping[str, Any] | None = inner._scope if inner else None
        self._is_method = False
        self._unbound: Tool[..., R] | None = None

    @staticmethod
    def from_schema(
        parameters: Mapping[str, Any],
        function: Callable[[dict[str, Any], ToolContext[Any]], object] | None = None,
        **options: Unpack[ToolOptions],
    ) -> "Tool[[dict[str, Any], ToolContext[Any]], object]":
        """A tool from a JSON Schema. `function(args, ctx)` gets arguments that fit it; None makes a client tool."""
        if function is None and options.get("needs_approval"):
            raise TypeError("A client tool cannot need approval: the application runs it, and can ask first.")
        made = Tool(function or (lambda args, ctx: None), **options)
        made._schema, made.is_client = copy.deepcopy(dict(parameters)), function is None
        return made

    @cached_property
    def signature(self) -> "Signature | None":
        """None for a tool made from a schema."""
        if self._unbound:
            return self._unbound.signature
        if self._schema is not None:
            return None
        from .signature import Signature

        # Kept by function, so that agents and resolvers can name bare functions again and again.
        function = getattr(self.function, "__func__", self.function)
        is_method = self._is_method or inspect.ismethod(self.function)
        known = _signatures.setdefault(function, {}) if inspect.isfunction(function) else {}
        return known.get(is_method) or known.setdefault(
            is_method, Signature(function, is_method, self._scope)
        )

    @cached_property
    def schema_check(self) -> "SchemaCheck | None":
        """None for a tool whose arguments are checked in another way."""
        if not self._schema:
            return None
        from .schema_check import SchemaCheck

        # A client tool's schema may come from a browser, which must not be able to stall the process.
        return SchemaCheck(self._schema, is_bounded=self.is_client)

    @cached_property
    def spec(self) -> ToolSpec:
        if self._is_method:
            raise TypeError(
                f"The tool {self.name} is a method: take it from an instance, not from its class."
            )
        if signature := self.signature:
            return ToolSpec(self.name, self._description or signature.description, signature.parameters)
        return ToolSpec(
            self.name, self._description or inspect.getdoc(self.function) or "", self._schema or {}
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        # A tool that a class merely refers to is no method of it.
        is_own = getattr(self.function, "__qualname__", "").startswith(f"{owner.__qualname__}.")
        self._is_method = is_own and not isinstance(self.function, staticmethod)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self: "Tool[Concatenate[S, Q], R]", instance: S, owner: type) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type) -> Any:
        if isinstance(instance, type):  # under @classmethod, before Python 3.13
            return MethodType(self, instance)
        if instance is None or not self._is_method:
            return self
        bound = copy.copy(self)
        bound.function = bound.__wrapped__ = self.function.__get__(instance, owner)
        bound._is_method, bound._unbound = False, self
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


AnyTool: TypeAlias = Tool[..., object]
ToolLike: TypeAlias = Callable[..., object] | VendorTool | Iterable[Callable[..., object]]
"""A tool, a bare function, or a collection of them whose members may change from turn to turn."""
Resolver: TypeAlias = Callable[[LoopContext[Any]], MaybeAwaitable[Iterable[ToolLike]]]


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function. Its type hints and docstring give the schema."""
    declare = partial(_declare, is_client=False, options=options)
    return declare if function is None else declare(function, depth=2)


@overload
def client_tool(function: Callable[P, R], /, **options: Unpack[ClientToolOptions]) -> Tool[P, R]: ...
@overload
def client_tool(**options: Unpack[ClientToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def client_tool(function: Any = None, /, **options: Unpack[ClientToolOptions]) -> Any:
    """Declare a tool that the application answers with a `ToolResult`. The function's body never runs."""
    refuse_unknown("A client tool", options, ClientToolOptions.__optional_keys__)
    declare = partial(_declare, is_client=True, options=options)
    return declare if function is None else declare(function, depth=2)


def _declare(function: Callable[P, R], *, is_client: bool, options: Any, depth: int = 1) -> Tool[P, R]:
    made = Tool(function, **options)
    made.is_client |= is_client
    caller = inspect.currentframe()
    for _ in range(depth):
        caller = caller and caller.f_back
    if caller and caller.f_locals is not caller.f_globals:
        # Hints that are strings may name types which are local to where the tool is declared.
        signature = unresolved_signature(function)
        hints = [signature.return_annotation, *(each.annotation for each in signature.parameters.values())]
        names = re.findall(r"\w+", " ".join(hint for hint in hints if isinstance(hint, str)))
        found = {name: caller.f_locals[name] for name in names if name in caller.f_locals}
        made._scope = {**found, **(made._scope or {})}
    return made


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

    def plus(self, more: Sequence[AnyTool]) -> "Toolset":
        return Toolset([*self.by_name.values(), *self._vendors, *more]) if more else self


def hand_over(agent_id: str, description: str) -> AnyTool:
    async def transfer(args: object, ctx: object) -> str:
        return f"The agent {agent_id} has the conversation now."

    name = f"transfer_to_{agent_id}"
    if not _NAME.fullmatch(name):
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
    """Whether it asks for a loop's context. Any other function is a tool without its list, and must not run."""
    *outer, written = layers(function)
    if any(isinstance(layer, Tool) for layer in outer):
        return False
    try:
        signature = unresolved_signature(function)
        (name,) = signature.bind(None).arguments
    except (TypeError, ValueError):
        return False
    parameter = signature.parameters[name]
    takes, gives = (_resolved(hint, written) for hint in (parameter.annotation, signature.return_annotation))
    if re.match(r"(<class '|(typing\.)?(Optional|Annotated)\[)?[\w.]*\bLoopContext\b", str(takes)):
        return True
    is_vague = takes in (Any, object) or isinstance(takes, str) or Protocol in getattr(takes, "__bases__", ())
    if not is_vague or "ToolContext" in str(takes) or gives in (str, int, float, bool, dict, type(None)):
        return False
    # These two cannot be tools as they are, for want of a name.
    if getattr(written, "__name__", "") == "<lambda>" or parameter.kind is parameter.VAR_POSITIONAL:
        return True
    return _CONTEXT_NAME.fullmatch(name) is not None


def _resolved(hint: object, function: object) -> object:
    """Its text, if it names what only a type checker sees."""
    try:
        resolved = resolve_hints({"hint": hint}, function)["hint"]
    except Exception:
        return str(getattr(hint, "__forward_arg__", hint))
    return getattr(resolved, "__value__", resolved)  # what a `type` statement stands for


def is_collection(entry: object) -> bool:
    return not callable(entry) and isinstance(entry, Iterable) and not isinstance(entry, str | Mapping)
