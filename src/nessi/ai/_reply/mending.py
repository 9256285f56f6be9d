"""Arguments in their tool's own terms.

A slip is mended only if the tool's schema rules out what was written and leaves one reading of it.
Anything else stays as it came, for validation to refuse.
"""

import json
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ..._base.json import decode
from .._schemas.portable import from_text
from .._schemas.shapes import TYPES, Reader, Shape, TooLarge, type_of

_ENVELOPES = ("arguments", "parameters", "args", "input", "properties")
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # how its pattern starts, in the versions that have one
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class DigitsNeeded(Exception):
    """A float stands where digits count, so the arguments have to be read again from their text."""


class _Place:
    """What a schema allows at one place in the arguments. The places below are worked out on first use."""

    def __init__(self, reader: Reader, shapes: list[Shape]) -> None:
        self._reader = reader
        self._shapes = shapes
        self._below: dict[object, _Place] = {}
        self._types = {name for shape in shapes for name in shape.types}
        self._is_free = any(shape.types == TYPES and not shape.keywords for shape in shapes)
        self._objects = [shape for shape in shapes if "object" in shape.types]
        self._arrays = [shape for shape in shapes if "array" in shape.types]
        self._names = {name for shape in self._objects for name in shape.keywords.get("properties", ())}
        self._required = {name for shape in self._objects for name in shape.keywords.get("required", ())}
        self._prefix = max((len(shape.keywords.get("prefixItems", ())) for shape in self._arrays), default=0)
        strings = [shape.keywords for shape in shapes if "string" in shape.types]
        self._choices: list[str] | None = None
        if strings and all("enum" in each for each in strings):
            self._choices = [value for each in strings for value in each["enum"] if isinstance(value, str)]
        self._is_decimal = any(
            each.get("format") == "decimal" or str(each.get("pattern")).startswith(_PYDANTIC_DECIMAL)
            for each in strings
        )

    def mend(self, value: Any) -> Any:
        """The value itself, and no copy, if there is nothing to mend."""
        if self._is_free:
            return value
        if isinstance(value, str):
            is_valid = value in self._choices if self._choices else "string" in self._types
            return value if is_valid else self._mend_string(value)
        if isinstance(value, dict):
            return self._narrowed(value)._mend_object(value) if self._objects else value
        if isinstance(value, list) and self._arrays:
            places = [self._item(index) for index in range(self._prefix + 1)]
            items = [places[min(index, self._prefix)].mend(item) for index, item in enumerate(value)]
            return value if all(map(operator.is_, items, value, strict=False)) else items
        return self._mend_number(value) if isinstance(value, (float, Decimal)) else value

    def _mend_string(self, text: str) -> Any:
        if self._choices and (choice := only_match(text, self._choices, _letters)) is not None:
            return choice
        try:
            value = _WORDS[word] if len(text) < 10 and (word := _letters(text)) in _WORDS else exactly(text)
        except ValueError, ArithmeticError:
            return text
        if value is None and _letters(text) == "none":  # it may mean nothing, rather than the default
            return None if "null" in self._types and not self._choices else text
        value = self.mend(value)
        return value if value is None or type_of(value) in self._types else text

    def _mend_number(self, number: float | Decimal) -> Any:
        is_integer = "integer" in self._types and "number" not in self._types
        if not (self._is_decimal or is_integer):
            return number
        if isinstance(number, float):
            if is_integer and abs(number) < 2**53:
                return number
            raise DigitsNeeded
        if is_integer:
            return int(number) if number.adjusted() < 309 and number == number.to_integral() else number
        kept = Decimal(repr(float(number)))
        is_kept = "number" in self._types and kept.as_tuple() == number.as_tuple()
        return number if is_kept else format(number, "f" if abs(number.adjusted()) < 309 else "")

    def _mend_object(self, value: dict[str, Any]) -> dict[str, Any]:
        mended, is_changed = {}, False
        for written, member in value.items():
            name = written if written in self._names else self._name_meant(written, value)
            place = self._member(name)
            new = place.mend(member)
            if name != written and name in mended:
                return value
            is_unset = new is None and "null" not in place._types
            if is_unset and name in self._names and name not in self._required:
                is_changed = True
                continue
            mended[name] = member if is_unset else new
            is_changed = is_changed or name != written or mended[name] is not member
        return mended if is_changed else value

    def _name_meant(self, written: str, value: dict[str, Any]) -> str:
        name = None if self._member(written)._types else only_match(written, list(self._names), spelling)
        return written if name is None or name in value else name

    def _narrowed(self, value: dict[str, Any]) -> _Place:
        """Without the alternatives that the object cannot be meant as."""
        if len(self._objects) == 1:
            return self
        options = self._options()
        fitting = [option for option in options if option._may_mean(value)]
        if len(fitting) in (0, len(options)):
            return self
        return (
            fitting[0] if len(fitting) == 1 else _Place(self._reader, [each._shapes[0] for each in fitting])
        )

    def _options(self) -> list[_Place]:
        return [self._place(("option", at), shapes=[shape]) for at, shape in enumerate(self._objects)]

    def _may_mean(self, value: dict[str, Any]) -> bool:
        for name in self._required:
            if name not in value or (value[name] is None and "null" not in self._member(name)._types):
                return False
        for name, member in value.items():
            place = self._member(name)
            is_tag = place._choices and isinstance(member, str) and place._types == {"string"}
            if not place._types or (is_tag and _letters(member) not in map(_letters, place._choices or ())):
                return False
        return True

    def _member(self, name: str) -> _Place:
        key = name if name in self._names else None
        return self._below.get(key) or self._place(key, [shape.member(name) for shape in self._objects])

    def _item(self, index: int) -> _Place:
        return self._below.get(index) or self._place(index, [shape.item(index) for shape in self._arrays])

    def _place(self, key: object, nodes: Sequence[Any] = (), shapes: list[Shape] | None = None) -> _Place:
        if key not in self._below:
            self._below[key] = _Place(self._reader, shapes or _read(self._reader, nodes))
        return self._below[key]


class _Parameters(_Place):
    def __init__(self, schema: bytes) -> None:
        reader = Reader(decode(schema))
        super().__init__(reader, _read(reader, [reader.root]))
        self._original_names = from_text(schema, "tool").original_names

    def mend_arguments(self, args: dict[str, Any]) -> Any:
        if len(args) == 1 and (name := next(iter(args))) in _ENVELOPES and name not in self._names:
            is_ruled_out = not any(option._may_mean(args) for option in self._options())
            with suppress(ValueError, ArithmeticError):
                inner = exactly(args[name]) if isinstance(args[name], str) else args[name]
                if is_ruled_out and isinstance(inner, dict) and name not in self._original_names:
                    args = inner
        if names := {sent: name for sent, name in self._original_names.items() if name not in args}:
            args = {names.get(name, name): value for name, value in args.items()}
        return self.mend(args)


parameters_of = lru_cache(maxsize=1024)(_Parameters)


def _read(reader: Reader, nodes: Sequence[Any]) -> list[Shape]:
    reader.steps_left = 10_000
    try:
        return [shape for node in nodes for shape in reader.shapes(node)]
    except TooLarge:
        return [Shape(TYPES, {})]


def exactly(text: str) -> Any:
    """JSON, however often it was encoded, with Decimals in place of floats."""
    value = json.loads(text, strict=False, parse_float=Decimal, parse_constant=_refuse)
    return exactly(value) if isinstance(value, str) else value


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _letters(value: str) -> str:
    return value.strip().casefold()


def only_match(written: str, names: Sequence[str], fold: Callable[[str], str]) -> str | None:
    matches = {name for name in names if fold(name) == fold(written)}
    return matches.pop() if len(matches) == 1 else None
