"""Declaring tools."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Self,
    TypedDict,
    Unpack,
    overload,
)
from weakref import WeakKeyDictionary

from .._base.callbacks import MaybeAwaitable, layers, unresolved_signature
from .._base.checks import refuse_unknown
from .._context import ToolContext
from ..ai import ToolSpec, VendorTool

if TYPE_CHECKING:
    from .schema_check import SchemaCheck
    from .signature import Signature


TOOL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")  # what all vendors accept
_signatures: WeakKeyDictionary[object, dict[bool, Signature]] = WeakKeyDictionary()


class ClientToolOptions(TypedDict, total=False):
    name: str
    description: str
    timeout: float | None
    historical: Callable[[dict[str, Any], Any, str], object] | None
    parallel: bool
    ends_loop: bool


class ToolOptions(ClientToolOptions, total=False):
    needs_approval: bool | Callable[[ToolContext[Any], dict[str, Any]], MaybeAwaitable[bool]]
    approver: str | None
    idempotent: bool


class Tool[**P, R]:
    """A function that a model may call, as `tool` makes it. You can still call it yourself, and it can be a method."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        refuse_unknown("A tool", options, ToolOptions.__optional_keys__)
        if not callable(function):
            advice = " For a sub-agent, pass agent.as_tool()." if hasattr(function, "as_tool") else ""
            raise TypeError(f"A tool must be a function, not {type(function).__name__}.{advice}")
        *outer, innermost = layers(function)
        # A decorator or partial around a tool must not shed its options, least of all its approval.
        inner = next((layer for layer in outer if isinstance(layer, Tool)), None)
        self._options: ToolOptions = inner._options | options if inner else options
        options = self._options
        named = next((layer for layer in (*outer, innermost) if hasattr(layer, "__name__")), type(innermost))
        self.name: str = options.get("name") or named.__name__
        if not TOOL_NAME.fullmatch(self.name):
            raise ValueError(
                f"{self.name!r} cannot name a tool. Pass name= with up to 64 letters, digits, _ and -, "
                "not starting with a digit."
            )
        self.function = self.__wrapped__ = function
        self.__name__, self.__doc__ = self.name, function.__doc__
        self.needs_approval = options.get("needs_approval", False)
        self.timeout = options.get("timeout")
        if not isinstance(self.timeout, int | float | None):
            raise TypeError(f"timeout is a number of seconds, not {self.timeout!r}.")
        self.historical = options.get("historical")
        self.parallel = options.get("parallel", False)
        self.idempotent = options.get("idempotent", False)
        self.ends_loop = options.get("ends_loop", False)
        self.approver = options.get("approver")
        if self.approver is not None and "needs_approval" not in options:
            raise TypeError(
                f"The tool {self.name} has an approver, but would run without asking. Add needs_approval=True, "
                "or needs_approval=False if it asks by itself with ctx.request_approval()."
            )
        self.hands_over_to: str | None = None
        # A sub-agent's output type, which its function's hints cannot name.
        self.result_type: object = inner.result_type if inner else None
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
    ) -> Tool[[dict[str, Any], ToolContext[Any]], object]:
        """Make a tool from a JSON Schema. It takes the options of `tool`.

        Args:
            parameters: The schema of the arguments. Calls that do not fit it are refused.
            function: Is called as `function(args, ctx)`. Without one, the tool is a client tool.
        """
        if function is None and options.get("needs_approval"):
            raise TypeError("A client tool cannot need approval: the application runs it, and can ask first.")
        made = Tool(function or (lambda args, ctx: None), **options)
        made._schema, made.is_client = copy.deepcopy(dict(parameters)), function is None
        return made

    @cached_property
    def signature(self) -> Signature | None:
        """Validates the arguments and the result by the function's hints. None for a tool made from a schema."""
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
    def schema_check(self) -> SchemaCheck | None:
        """Checks the arguments of a tool that was made from a schema. None for any other."""
        if not self._schema:
            return None
        from .schema_check import SchemaCheck

        # A client tool's schema may come from a browser, which must not be able to stall the process.
        return SchemaCheck(self._schema, is_bounded=self.is_client)

    @cached_property
    def spec(self) -> ToolSpec:
        """The name, description and schema that the model is given."""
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
    def __get__[S, **Q](self: Tool[Concatenate[S, Q], R], instance: S, owner: type) -> Tool[Q, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None or not self._is_method:
            return self
        bound = copy.copy(self)
        bound.function = bound.__wrapped__ = self.function.__get__(instance, owner)
        bound._is_method, bound._unbound = False, self
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


type AnyTool = Tool[..., object]
ToolLike = Callable[..., object] | VendorTool | Iterable[Callable[..., object]]
"""An entry of `tools=[...]`: a tool, a plain function, a vendor's tool, or a collection that is read each turn."""


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, as `@tool` or `@tool(...)`. Its type hints and docstring give the schema.

    The options are:

    - `name`: The name that the model calls it by. The default is the function's.
    - `description`: What the model is told about it. The default is the docstring.
    - `needs_approval`: True, or a function `(ctx, args) -> bool`, to make calls wait for a person.
    - `approver`: A label on its requests for approval, such as "manager". Set `needs_approval` with it.
    - `timeout`: Seconds after which a call fails. Waiting for a person does not count.
    - `parallel`: Lets neighbouring calls of such tools run together.
    - `idempotent`: Says that running a call again does no harm, so that it is run again after a crash.
    - `ends_loop`: When it succeeds, the loop stops after that turn's calls, with its result as the output.
    - `historical`: `(args, result, call_id) -> value` gives what later loops send in place of the result.
    """
    declare = partial(_declare, is_client=False, options=options)
    return declare if function is None else declare(function, depth=2)


@overload
def client_tool[**P, R](function: Callable[P, R], /, **options: Unpack[ClientToolOptions]) -> Tool[P, R]: ...
@overload
def client_tool[**P, R](**options: Unpack[ClientToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def client_tool(function: Any = None, /, **options: Unpack[ClientToolOptions]) -> Any:
    """Declare a tool that the application runs, and answers with a `ToolResult`. The function's body never runs.

    It takes the options of `tool`, except `needs_approval`, `approver` and `idempotent`. Its `timeout` is the time
    allowed for the answer.
    """
    refuse_unknown("A client tool", options, ClientToolOptions.__optional_keys__)
    declare = partial(_declare, is_client=True, options=options)
    return declare if function is None else declare(function, depth=2)


def _declare[**P, R](
    function: Callable[P, R], *, is_client: bool, options: Any, depth: int = 1
) -> Tool[P, R]:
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
