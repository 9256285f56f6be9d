"""Copies for the application, so that nothing it does to them changes a call or the history."""

from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .json import copy_json

_JSON_FIELDS = frozenset({"args", "data", "edited_args", "extra", "result", "value"})
_HOLD_STRUCTS = frozenset({"content", "files", "citations", "via", "historical_result", "answer", "request"})


def detached[T: Struct](value: T) -> T:
    """A message, a block or an event that shares no list or dict with the given one."""
    changes: dict[str, Any] = {}
    for name in _mutable_fields(type(value)):
        field = getattr(value, name)
        if field is None or field == ():
            continue
        if name in _JSON_FIELDS:
            changes[name] = copy_json(field)
        elif isinstance(field, (list, tuple)):
            changes[name] = [each if isinstance(each, str) else detached(each) for each in field]
        else:
            changes[name] = detached(field)
    return replace(value, **changes) if changes else value


@cache
def _mutable_fields(kind: type[Struct]) -> list[str]:
    return [name for name in kind.__struct_fields__ if name in _JSON_FIELDS | _HOLD_STRUCTS]
