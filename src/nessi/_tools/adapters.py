"""pydantic's validators and schemas for type hints, and its errors in words for a model.

pydantic takes long to import, so import this module only where it is needed.
"""

import inspect
import traceback
import typing
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from inspect import Parameter
from types import GenericAlias
from typing import Annotated, Any, NotRequired, ReadOnly, Required, cast, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails
from typing_extensions import is_typeddict

from .._base.callbacks import unaliased

_ABSENT = object()


class _Untitled(GenerateJsonSchema):
    """A field's title only repeats its name, and costs tokens in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Marked, so that its digits are kept where those of a float need not be."""
        marked = super().decimal_schema(schema)
        marked.get("anyOf", [marked])[-1]["format"] = "decimal"
        return marked


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_Untitled)


def explain(error: ValidationError) -> str:
    """What is wrong with what a model wrote, and where, without the values, which may be secret."""
    problems = error.errors(include_url=False, include_input=False)
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'value'}: {_complaint(each)}" for each in problems[:10]
    )


def _complaint(problem: ErrorDetails) -> str:
    """A validator's own words are for the model. Those of a library that it called may hold secrets."""
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, Exception):
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        own = [package for package in packages if package != "pydantic"]
        if own and own[0] != own[-1]:
            return f"Refused with {type(cause).__name__}"
    return "Field required" if problem["type"] == "missing_keyword_only_argument" else problem["msg"]


def explain_output(error: ValidationError, adapter: TypeAdapter[Any]) -> str:
    """Only declared fields and the types of error: messages and a dict's keys can quote the tool's data."""
    declared = set(_words(adapter.core_schema))

    def shown(step: str | int) -> str:
        is_index = isinstance(step, int) and "keys_schema" not in declared
        return str(step) if is_index or step in declared else "*"

    problems = error.errors(include_url=False, include_input=False)
    return "; ".join(
        f"{'.'.join(map(shown, each['loc'])) or 'value'}: {each['type']}" for each in problems[:10]
    )


def _words(schema: object) -> Iterator[str]:
    if isinstance(schema, str):
        yield schema
    elif isinstance(schema, dict):
        yield from _words([*schema, *(value for key, value in schema.items() if key != "default")])
    elif isinstance(schema, list | tuple):
        for part in schema:
            yield from _words(part)


def arguments_adapter(parameters: list[Parameter]) -> TypeAdapter[dict[str, Any]]:
    """pydantic validates a function's arguments by calling it, so it gets one that returns them."""

    def arguments(**validated: object) -> object:
        return {name: value for name, value in validated.items() if value is not _ABSENT}

    arguments.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(arguments)["__signature__"] = inspect.Signature(parameters)
    return TypeAdapter(cast(Any, arguments))


def output_adapter(hint: Any) -> TypeAdapter[Any] | None:
    """None where the hint gives pydantic nothing to check. The model never sees it, so that is no mistake."""
    try:
        meant = unaliased(hint)
        # A bare BaseModel has no fields, so writing a result by it would give {}.
        if getattr(meant, "__module__", "") == "pydantic.main":
            return None
        if get_origin(meant) in (Iterable, Iterator, AsyncIterable, AsyncIterator) and get_args(meant):
            hint = GenericAlias(list, get_args(meant))  # it has been read by the time it is checked
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        adapter.rebuild()  # raises if a field's type is unknown
    except PydanticUserError as error:
        if error.code in ("schema-for-unknown-type", "class-not-fully-defined"):
            return None
        raise TypeError(str(error)) from error  # a mistake in a validator, which must not go unnoticed
    except NameError, AttributeError, SyntaxError, TypeError:
        return None
    return adapter


def unpacked(parameter: Parameter, hint: Any, scope: Mapping[str, Any] | None) -> list[Parameter]:
    """For `**settings: Unpack[Lamp]`, a parameter for each key."""
    keys = unaliased(get_args(hint)[0]) if get_origin(hint) is typing.Unpack else None
    if keys is None or not is_typeddict(keys):
        raise TypeError(f"a model passes arguments by name, so {parameter} needs Unpack[a TypedDict].")
    parameters = []
    for name, inner in get_type_hints(keys, localns=scope, include_extras=True).items():
        inner, marks = _unmarked(inner)
        is_required = Required in marks or (name in keys.__required_keys__ and NotRequired not in marks)
        default = Parameter.empty if is_required else Field(default_factory=lambda: _ABSENT)
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=inner))
    return parameters


def _unmarked(hint: Any) -> tuple[Any, list[object]]:
    """A TypedDict's hint without `Required` and its like, and those marks."""
    origin, args = get_origin(hint), get_args(hint)
    if origin not in (Required, NotRequired, ReadOnly, Annotated):
        return hint, []
    inner, marks = _unmarked(args[0])
    return (Annotated[inner, *args[1:]], marks) if origin is Annotated else (inner, [*marks, origin])
