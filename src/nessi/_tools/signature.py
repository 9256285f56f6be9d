"""From a function's type hints and docstring to its schema and validators.

Importing pydantic is a third of a program's start. So where every hint is `str`, `int`, `float` or `bool`, the
schema is written here, and values of exactly those types are taken as they are. pydantic decides on all else.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from inspect import Parameter
from types import NoneType
from typing import TYPE_CHECKING, Any

from .._base.callbacks import hints_at, layers, resolve_hints, unresolved_signature
from .._base.json import encode, scrub
from .._context import LoopContext, ToolContext
from .._errors import logger
from .docstrings import read_docstring

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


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
                (each.name for each in parameters if hints_at(each.annotation, ToolContext)), None
            )
            hidden = {self.context_parameter, *(function.keywords if isinstance(function, partial) else ())}
            parameters = [each for each in parameters if each.name not in hidden]
            hints = resolve_hints({each.name: each.annotation for each in parameters}, written, scope)
            if aliased := next((name for name, hint in hints.items() if hints_at(hint, ToolContext)), None):
                self.context_parameter = aliased
                hidden.add(aliased)
            for each in parameters:
                _refuse_mistaken_context(each, hints[each.name])
            offered = {
                each.name: each
                for parameter in reversed(parameters)  # a named parameter wins over a key of **kwargs
                for each in reversed(_by_name(parameter, hints[parameter.name], scope))
                if each.name not in hidden
            }
            self._offered = list(reversed(offered.values()))
            self._plain: list[tuple[str, type, Any]] | None = None
            if all(map(_is_plain, self._offered)):
                self._plain = [(each.name, each.annotation, each.default) for each in self._offered]
            self.parameters = self._schema()
            self.returns = _return_type(signature.return_annotation, written, scope)
            if self.returns not in (NoneType, *_JSON_TYPES):
                _ = self.output  # now, so that a mistake in it is raised where the tool is declared
        except (NameError, TypeError) as error:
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

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments to call the function with, in a copy of its own. Raises pydantic's `ValidationError`."""
        if self._none_by_default:  # `x: str = None` takes null, whatever its hint says
            args = {k: v for k, v in args.items() if v is not None or k not in self._none_by_default}
        if self._plain is not None and (taken := _taken_as_they_are(self._plain, args)) is not None:
            return taken
        return self._arguments.validate_json(encode(args))  # as JSON, so that strict types work

    @staticmethod
    def explain(error: BaseException, tool_name: str) -> str:
        """Why `validate` raised this, in words that hold no secret. A validator's crash is logged."""
        from pydantic import ValidationError

        from .adapters import explain

        if isinstance(error, ValidationError):
            return explain(error)
        logger.error("Checking the arguments of %s failed.", tool_name, exc_info=error)
        return f"checking them raised {type(error).__name__}. The call was not run."

    @cached_property
    def output(self) -> TypeAdapter[Any] | None:
        """Validates a result. None if there is nothing to check."""
        if self.returns is Any:
            return None
        from .adapters import output_adapter

        return output_adapter(self.returns)

    @cached_property
    def _arguments(self) -> TypeAdapter[dict[str, Any]]:
        from .adapters import arguments_adapter

        return arguments_adapter(self._offered)

    def _schema(self) -> dict[str, Any]:
        if self._plain is None:
            from pydantic import PydanticUserError

            from .adapters import schema_of

            try:
                return schema_of(self._arguments)
            except PydanticUserError as error:
                raise TypeError(str(error)) from error
        properties = {
            name: ({} if default is Parameter.empty else {"default": default}) | {"type": _JSON_TYPES[kind]}
            for name, kind, default in self._plain
        }
        required = [name for name, schema in properties.items() if "default" not in schema]
        schema = {
            "additionalProperties": False,
            "properties": properties,
            "required": required,
            "type": "object",
        }
        return {key: value for key, value in schema.items() if value != []}


def _taken_as_they_are(plain: list[tuple[str, type, Any]], args: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments with their defaults, or None if pydantic has to look at them."""
    taken = {}
    for name, kind, default in plain:
        value = args.get(name, default)
        if name not in args:
            if default is Parameter.empty:
                return None
        elif kind is float and type(value) is int and abs(value) < 2**53:
            value = float(value)
        elif kind is not type(value) or (type(value) is float and not math.isfinite(value)):
            return None
        elif type(value) is str:
            value = scrub(value)
        taken[name] = value
    return taken if args.keys() <= taken.keys() else None


def _is_plain(parameter: Parameter) -> bool:
    hint, default = parameter.annotation, parameter.default
    if type(hint) is not type or hint not in _JSON_TYPES:
        return False
    if type(default) is float:
        return math.isfinite(default)
    return default is Parameter.empty or type(default) in (str, int, bool, NoneType)


def _return_type(hint: object, written: object, scope: Mapping[str, Any] | None) -> Any:
    """`Any` for a hint that cannot be resolved. The model never sees it, so that is no mistake."""
    try:
        return resolve_hints({"return": hint}, written, scope)["return"]
    except NameError, AttributeError, SyntaxError, TypeError:
        return Any


def _docstring(written: object) -> str:
    """A callable object may have one on its class, and one on `__call__`."""
    call = type(written).__call__
    texts = [inspect.getdoc(written), inspect.isfunction(call) and inspect.cleandoc(call.__doc__ or "")]
    return "\n\n".join(text for text in texts if text)


def _by_name(parameter: Parameter, hint: Any, scope: Mapping[str, Any] | None) -> list[Parameter]:
    """The parameter with its resolved hint, or for `**settings: Unpack[Lamp]` one for each key."""
    if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        return [parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint)]
    if parameter.kind is not parameter.VAR_KEYWORD:
        raise TypeError(f"a model passes arguments by name, which {parameter} does not allow.")
    from .adapters import unpacked

    return unpacked(parameter, hint, scope)


def _refuse_mistaken_context(parameter: Parameter, hint: object) -> None:
    """Otherwise the model would be asked to fill it in."""
    is_bare = parameter.name == "ctx" and parameter.annotation is Parameter.empty
    if is_bare or hints_at(hint, LoopContext):
        raise TypeError(f"to get the tool's context, write `{parameter.name}: nessi.ToolContext`.")
