"""Checking a call's arguments against a tool's JSON Schema. Imports jsonschema.

Schemas come from servers and browsers, so they may be wrong. A rule that cannot be applied refuses nothing,
and the schema's other rules still hold. No `$ref` is ever fetched.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from .._base.json import encode, to_json

_DEPTH = 120  # of rules within rules, well inside Python's recursion limit
_NEGATING = ("not", "if", "oneOf", "contains")  # here a rule that is passed over could refuse a call
_UNBOUNDED = ("patternProperties", "unevaluatedProperties", "unevaluatedItems")
_NAMING = ("required", "additionalProperties", "unevaluatedProperties", "dependentRequired", "dependencies")


@dataclass
class _Pass:
    """One check of one call."""

    is_bounded: bool
    steps_left: int
    under_way: set[tuple[str, int, int]] = field(default_factory=set)
    passed_over: int = 0


_pass: ContextVar[_Pass] = ContextVar("pass")


class SchemaCheck:
    def __init__(self, schema: dict[str, Any], *, is_bounded: bool) -> None:
        """With `is_bounded`, a rule that could take any length of time is passed over."""
        self._is_bounded = is_bounded
        self._validator: Any = None
        # With `$schema`, a reference to the root would go back to jsonschema's own class.
        rules = {key: value for key, value in schema.items() if key != "$schema"}
        with suppress(Exception):
            self._validator = _tolerant(_draft_of(schema))(rules, registry=Registry())

    def problems(self, args: object) -> str:
        """Each field and the rule that it breaks, without the values, which may be secret. Empty if none does."""
        if self._validator is None:
            return ""
        token = _pass.set(_Pass(self._is_bounded, min(10_000 + 100 * len(encode(args)), 100_000)))
        try:
            errors = list(self._validator.iter_errors(args))
        finally:
            _pass.reset(token)
        return "; ".join(dict.fromkeys(map(_describe, errors[:10])))


def _draft_of(schema: dict[str, Any]) -> Any:
    """The draft that it names, or else the newest in which it is valid."""
    none: Any = None
    if isinstance(schema.get("$schema"), str) and (named := validators.validator_for(schema, none)):
        return named
    drafts: list[Any] = [Draft202012Validator, Draft7Validator, Draft4Validator]
    return next((draft for draft in drafts if draft(draft.META_SCHEMA).is_valid(schema)), drafts[0])


@cache
def _tolerant(draft: Any) -> Any:
    rules = {**draft.VALIDATORS, "pattern": _pattern, "multipleOf": _multiple_of}
    meta = draft(draft.META_SCHEMA)
    tolerant = {keyword: partial(_apply, meta, keyword, rule) for keyword, rule in rules.items()}

    def properties(validator: Any, value: Any, instance: Any, schema: Any) -> Iterator[ValidationError]:
        """One by one, so that a property without a proper schema does not spoil its neighbours."""
        if isinstance(value, dict) and isinstance(instance, dict):
            for name, inner in value.items():
                if name in instance or draft is validators.Draft3Validator:  # which has `required` in there
                    yield from tolerant["properties"](validator, {name: inner}, instance, schema)

    extend: Any = validators.extend
    return extend(draft, {**tolerant, "properties": properties})


def _apply(
    meta: Any, keyword: str, rule: Callable[..., Any], validator: Any, value: Any, instance: Any, schema: Any
) -> list[ValidationError]:
    if instance is None and schema.get("nullable") is True:  # OpenAPI's way to allow null
        return []
    state = _pass.get()
    passed_over = state.passed_over
    step = keyword, id(schema), id(instance)
    state.steps_left -= 1
    # The rule for additional properties matches these patterns too.
    has_patterns = keyword == "additionalProperties" and "patternProperties" in schema
    is_costly = state.is_bounded and (state.steps_left < 0 or keyword in _UNBOUNDED or has_patterns)
    if is_costly or step in state.under_way or len(state.under_way) > _DEPTH:  # references can go in circles
        state.passed_over += 1
        return []
    state.under_way.add(step)
    try:
        errors = list(rule(validator, value, instance, schema) or ())
        is_own = any(not error.schema_path and not error.context for error in errors)
        if is_own and not meta.is_valid({keyword: value}):
            raise ValueError  # such as `"required": "name"`, which would ask for n, a, m and e
    except Exception:
        state.passed_over += 1
        return []
    finally:
        state.under_way.remove(step)
    if keyword in _NEGATING and state.passed_over > passed_over:
        return [error for error in errors if keyword == "oneOf" and error.context]  # no choice fits
    return errors


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _matcher(pattern, _pass.get().is_bounded)(instance):
        yield ValidationError("")


@lru_cache(maxsize=256)
def _matcher(pattern: str, is_bounded: bool) -> Callable[[str], object]:
    r"""pydantic's engine takes linear time and knows `\p{L}`, but cannot look ahead or behind."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        if is_bounded:
            raise
        return re.compile(pattern).search


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimals, since in floats 19.99 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("")


def _describe(error: ValidationError) -> str:
    if error.context:
        return " or ".join(dict.fromkeys(map(_describe, error.context[:10])))[:2000]
    where = ".".join(map(str, error.absolute_path)) or "arguments"
    if error.validator in _NAMING:
        return f"{where}: {error.message[:500]}"
    if error.validator is None:  # the schema `false`
        return f"{where}: holds a value that is not allowed"
    return f'{where}: must satisfy "{error.validator}": {to_json(error.validator_value)[:500]}'
