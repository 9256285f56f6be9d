"""An output type with its schema. Vendors want an object at the root, so anything else is wrapped in one."""

from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, cast

from .._base.json import copy_json, encode, to_json
from ..ai import ResponseFormat

if TYPE_CHECKING:
    from typing_extensions import TypeForm

WRAPPER = "value"


class OutputType:
    """Schema and validation for a type that pydantic validates, or for a `ResponseFormat`'s JSON data."""

    def __init__(self, annotation: Any) -> None:
        self._adapter: Any = None
        if isinstance(annotation, ResponseFormat):
            from .._tools.schema_check import SchemaCheck

            self.own_schema, self._check = annotation.schema, SchemaCheck(annotation.schema, is_bounded=False)
        else:
            from pydantic import PydanticUserError, TypeAdapter

            from .._tools.adapters import schema_of

            try:
                self._adapter = TypeAdapter(annotation)
                self.own_schema = schema_of(self._adapter)
            except PydanticUserError as error:
                raise TypeError(f"output= takes a type that pydantic validates: {error}") from None
        schema = dict(self.own_schema)
        definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        schema = self._resolved(schema)  # a recursive model has only a reference at its root
        self.is_wrapped = schema.get("type") != "object"
        if self.is_wrapped:
            schema = {"type": "object", "properties": {WRAPPER: schema}, "required": [WRAPPER]}
        self.schema: dict[str, Any] = schema | definitions
        self.schema_text = to_json(self.schema)
        self._has_unions = '"anyOf"' in self.schema_text

    def unwrapped(self, data: Any) -> Any:
        return (
            data[WRAPPER] if self.is_wrapped and isinstance(data, dict) and data.keys() == {WRAPPER} else data
        )

    def validate(self, data: object) -> Any:
        """Raises `ValueError`, saying what is wrong."""
        if self._adapter is None:
            if problems := self._check.problems(data):
                raise ValueError(problems)
            return copy_json(data)
        from pydantic import ValidationError

        from .._tools.adapters import explain

        try:
            value = self._adapter.validate_json(text := encode(data))
            if self._has_unions and self._ignored_all_keys(self.own_schema, data, lambda: self._dump(value)):
                self._adapter.validate_json(text, extra="forbid")  # which says what is wrong for each member
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return value

    def _dump(self, value: object) -> Any:
        return self._adapter.dump_python(value, by_alias=True, warnings=False)

    def _ignored_all_keys(self, schema: dict[str, Any], data: object, dump: Callable[[], Any]) -> bool:
        """Whether some object was taken for a member of a union that ignores all of its keys."""
        suspects = list(self._unrelated_members(schema, data, ()))
        dumped: Any = dump() if suspects else None
        for path, names in suspects:
            with suppress(LookupError, TypeError):
                if isinstance(taken := reduce(getitem, path, dumped), dict) and taken.keys() <= names:
                    return True
        return False

    def _unrelated_members(
        self, schema: object, data: object, path: tuple[Any, ...]
    ) -> Iterator[tuple[Any, Set[str]]]:
        """Each place in `data` with the fields of a member that shares no key with what stands there."""
        if not (isinstance(schema, dict) and isinstance(data, dict | list) and data):
            return
        schema = self._resolved(schema)
        members = [self._resolved(each) for each in schema.get("anyOf", ())]
        for member in members:
            is_closed = "properties" in member and not member.get("additionalProperties")
            if isinstance(data, dict) and is_closed and member["properties"].keys().isdisjoint(data):
                yield path, member["properties"].keys()
            else:
                yield from self._unrelated_members(member, data, path)
        for key, item in () if members else data.items() if isinstance(data, dict) else enumerate(data):
            if isinstance(item, dict | list):
                inner = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
                by_position = dict(enumerate(schema.get("prefixItems", ())))
                yield from self._unrelated_members(
                    inner or by_position.get(key) or schema.get("items"), item, (*path, key)
                )

    def _resolved(self, schema: dict[str, Any]) -> dict[str, Any]:
        definitions = self.own_schema.get("$defs", {})
        for _ in definitions:  # an alias refers to another definition, and a chain can pass each only once
            if (name := schema.get("$ref", "").removeprefix("#/$defs/")) not in definitions:
                break
            schema = definitions[name]
        return schema


_cached = lru_cache(maxsize=256)(OutputType)


def output_type(annotation: Any) -> OutputType:
    try:
        hash(annotation)
    except TypeError:
        return OutputType(annotation)
    return _cached(annotation)


def output_format(output: object, name: str = "output") -> ResponseFormat:
    """An output type as JSON data, which `output=` takes in place of the type.

    Use it for a loop that runs in another process. That loop's output is JSON data too; see `output_value`.
    """
    return ResponseFormat(output_type(output).own_schema, name)


def output_value[T](output: "TypeForm[T]", data: object) -> T:
    """Validate the JSON data from a loop that had an `output_format`, and make the value. Raises `ValueError`."""
    return cast(T, output_type(output).validate(data))
