"""Copies for the application, so that nothing it does to them changes a call or the history."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from .json import copy_json

T = TypeVar("T", bound=Struct)

_JSON_FIELDS = frozenset({"args", "data", "edited_args", "extra", "result", "value"})


def detached(value: T) -> T:
    """A message, a block or an event that shares no list or dict with the given one."""
    changes: dict[str, Any] = {}
    for name in value.__struct_fields__:
        field = getattr(value, name)
        if name in _JSON_FIELDS:
            if field is not None:
                changes[name] = copy_json(field)
        elif type(field) is list:
            changes[name] = [detached(each) if isinstance(each, Struct) else each for each in field]
        elif name in ("historical_result", "answer", "request") and field:
            changes[name] = detached(field)
    return replace(value, **changes) if changes else value
