"""From a function's type hints and docstring to its schema and validators. Imports pydantic."""

import inspect
import re
import traceback
import typing
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from inspect import Parameter
from types import GenericAlias, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, cast, get_args, get_origin

import typing_extensions
from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

from .._base.callbacks import layers, resolve_hints, unresolved_signature
from .._base.json import encode
from .._context import ToolContext
from .docstrings import read_docstring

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
    return problem["msg"]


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


class Signature:
    """Holds no reference to its function, so that a cache of them can be weak."""

    def __init__(
        self, function: Callable[..., object], is_method: bool, scope: Mapping[str, Any] | None
    ) -> None:
        *_, written = layers(function)
        try:
            if inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written):
                raise TypeError(
                    "a tool returns its result. Report steps with ctx.progress() instead of yield."
                )
            signature = unresolved_signature(function)
            parameters = list(signature.parameters.values())[is_method:]
            self.context_parameter = next(
                (each.name for each in parameters if _is_context(each.annotation)), None
            )
            hidden = {self.context_parameter, *(function.keywords if isinstance(function, partial) else ())}
            parameters = [each for each in parameters if each.name not in hidden]
            hints = resolve_hints({each.name: each.annotation for each in parameters}, written, scope)
            if aliased := next((name for name, hint in hints.items() if _is_context(hint)), None):
                self.context_parameter = aliased
                hidden.add(aliased)
            offered = {
                each.name: each
                for parameter in reversed(parameters)  # a named parameter wins over a key of **kwargs
                for each in reversed(_by_name(parameter, hints[parameter.name], scope))
                if each.name not in hidden
            }
            self._arguments = _arguments_adapter(list(reversed(offered.values())))
            self.parameters = schema_of(self._arguments)
            self.output = _output_adapter(signature.return_annotation, written, scope)
        except (NameError, PydanticUserError, TypeError) as error:
            raise TypeError(
                f"Cannot make a tool of {getattr(written, '__name__', written)}: {error}"
            ) from error
        self._none_by_default = {name for name, each in offered.items() if each.default is None}
        properties = self.parameters["properties"]
        typed = [name for name, each in offered.items() if each.annotation is not Any]
        names = [*properties, *filter(None, hidden)]
        self.description, notes = read_docstring(_docstring(written), names, typed)
        for name in properties.keys() & notes.keys():
            texts = dict.fromkeys([properties[name].get("description"), notes[name]])
            properties[name]["description"] = "\n".join(filter(None, texts))

    def validate(self, args: Mapping[str, object]) -> dict[str, Any]:
        """As JSON, so that strict types work and the tool gets a copy of its own."""
        if self._none_by_default:  # `x: str = None` takes null, whatever its hint says
            args = {k: v for k, v in args.items() if v is not None or k not in self._none_by_default}
        return self._arguments.validate_json(encode(args))


def _docstring(written: object) -> str:
    """A callable object may have one on its class, and one on `__call__`."""
    call = type(written).__call__
    texts = [inspect.getdoc(written), inspect.isfunction(call) and inspect.cleandoc(call.__doc__ or "")]
    return "\n\n".join(text for text in texts if text)


def _output_adapter(
    hint: object, written: object, scope: Mapping[str, Any] | None
) -> TypeAdapter[Any] | None:
    """None where the hint gives pydantic nothing to check. The model never sees it, so that is no mistake."""
    try:
        resolved = resolve_hints({"return": hint}, written, scope)["return"]
        # A bare BaseModel has no fields, so writing a result by it would give {}.
        if resolved is Any or getattr(resolved, "__module__", "") == "pydantic.main":
            return None
        if get_origin(resolved) in (Iterable, Iterator, AsyncIterable, AsyncIterator) and get_args(resolved):
            resolved = GenericAlias(list, get_args(resolved))  # it has been read by the time it is checked
        adapter: TypeAdapter[Any] = TypeAdapter(resolved)
        adapter.rebuild()  # raises if a field's type is unknown
    except PydanticUserError as error:
        if error.code in ("schema-for-unknown-type", "typed-dict-version", "class-not-fully-defined"):
            return None
        raise  # a mistake in a validator, which must not go unnoticed
    except (NameError, AttributeError, SyntaxError, TypeError):
        return None
    return adapter


def _by_name(parameter: Parameter, hint: Any, scope: Mapping[str, Any] | None) -> list[Parameter]:
    """The parameter with its resolved hint, or for `**settings: Unpack[Lamp]` one for each key."""
    if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        return [parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint)]
    if parameter.kind is not parameter.VAR_KEYWORD:
        raise TypeError(f"a model passes arguments by name, which {parameter} does not allow.")
    keys = get_args(hint)[0] if get_origin(hint) in (typing.Unpack, typing_extensions.Unpack) else None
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


def _arguments_adapter(parameters: list[Parameter]) -> TypeAdapter[dict[str, Any]]:
    """pydantic validates a function's arguments by calling it, so it gets one that returns them."""

    def arguments(**validated: object) -> object:
        return {name: value for name, value in validated.items() if value is not _ABSENT}

    arguments.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(arguments)["__signature__"] = inspect.Signature(parameters)
    return TypeAdapter(cast(Any, arguments))


def _is_context(hint: object) -> bool:
    if isinstance(hint, str):  # left unresolved, since its deps type is often imported only for type checkers
        return re.match(r"(\w+\.)*ToolContext\b", hint) is not None
    origin = get_origin(hint)
    if origin in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(hint)))
    return (origin or hint) is ToolContext
