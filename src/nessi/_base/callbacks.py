"""Calling, and looking into, the application's functions."""

import inspect
import re
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Annotated, Any, TypeAliasType, Union, cast, get_args, get_origin, get_type_hints

type MaybeAwaitable[T] = T | Awaitable[T]


async def settled[T](value: MaybeAwaitable[T]) -> T:
    """The result of a callback that may be sync or async."""
    return cast(T, await value if inspect.isawaitable(value) else value)


def layers(function: Any) -> Iterator[Any]:
    """A callable, then what it decorates, binds or partly applies, down to the function that was written."""
    while function is not None:
        yield function
        if isinstance(function, partial):
            function = function.func
        else:
            function = (
                function.__func__ if inspect.ismethod(function) else getattr(function, "__wrapped__", None)
            )


def unresolved_signature(function: Callable[..., object]) -> inspect.Signature:
    """Its hints may name what exists only later, or only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def unaliased(hint: object) -> Any:
    """What a `type` statement stands for, or the text of a hint that names what does not exist at run time."""
    if isinstance(alias := get_origin(hint) or hint, TypeAliasType):
        value: Any = call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)
        given = dict(zip(alias.__type_params__, get_args(hint), strict=False))
        if given and get_origin(value) and (open_ones := value.__parameters__):
            value = value[tuple(given.get(each, Any) for each in open_ones)]
        return unaliased(value)
    return hint.__forward_arg__ if isinstance(hint, ForwardRef) else hint


def hints_at(hint: object, wanted: type) -> bool:
    """Whether a hint is that class, perhaps optional. It or its type arguments may be known only to type checkers."""
    hint = unaliased(hint)
    if isinstance(hint, str):
        optional = r"(None \| |(typing\.)?(Optional|Annotated)\[)?"
        return re.match(rf"{optional}(\w+\.)*{wanted.__name__}\b", hint) is not None
    origin = get_origin(hint)
    if origin in (Annotated, Union):
        return any(hints_at(each, wanted) for each in get_args(hint)[: 1 if origin is Annotated else None])
    return (origin or hint) is wanted


def resolve_hints(
    hints: dict[str, Any], function: object, scope: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Some of a function's hints as types, so that one which cannot be resolved need not spoil the rest."""

    def holder() -> None: ...

    holder.__annotations__ = {
        name: Any if hint is inspect.Parameter.empty else hint for name, hint in hints.items()
    }
    body = function if inspect.isroutine(function) else type(function).__call__
    holder.__type_params__ = getattr(body, "__type_params__", ())
    return get_type_hints(holder, getattr(body, "__globals__", {}), scope, include_extras=True)
