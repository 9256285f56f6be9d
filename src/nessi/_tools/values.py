"""From any Python value to plain JSON data, or else to a `NotJson` that quotes nothing of the value."""

import base64
import sys
from collections.abc import (
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MappingView,
    Sequence,
    Set,
    Sized,
)
from typing import TYPE_CHECKING, Any

import msgspec

from .._base.json import decode, encode, scrub
from .._base.limits import JSON_DEPTH, too_deep
from ..ai import File

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_LAZY_ITEMS = 1_000_000
_SCALARS = frozenset({str, int, float, bool, type(None)})
_TOO_DEEP = f"the value contains itself, or nests deeper than the limit of {JSON_DEPTH} levels"
_TO_LIST = ("tolist", "to_dicts", "to_list", "to_pylist")  # of NumPy, array, Polars and Arrow


class NotJson(ValueError):
    """Its text is safe to show."""


def is_plain(value: object) -> bool:
    """Whether it is a single JSON value that needs no converting."""
    return type(value) in (str, bool) or value is None or (type(value) is int and abs(value) < 2**63)


def normalise(value: object, adapter: TypeAdapter[Any] | None = None) -> tuple[Any, Sequence[File]]:
    """A value as JSON data of its own, and the files that it held, each leaving a note in its place."""
    if is_plain(value):
        return scrub(value) if type(value) is str else value, ()
    from pydantic_core import to_jsonable_python

    files: list[File] = []
    misfits: list[NotJson] = []

    def fallback(unknown: object) -> object:
        if isinstance(unknown, File):
            files.append(unknown)
            return {"type": "file", "mediaType": unknown.media_type, "attachment": len(files)}
        try:
            return _replaced(_as_builtin(unknown), _mended)
        except NotJson as error:
            misfits.append(error)  # pydantic would wrap it
            return None

    try:
        value = _replaced(value, _mended)
        if adapter:
            plain = adapter.dump_python(value, mode="json", by_alias=True, fallback=fallback, warnings=False)
        else:
            plain = to_jsonable_python(value, fallback=fallback)
        if misfits:
            raise misfits[0]
        if too_deep(plain):
            raise NotJson(_TOO_DEEP)
        return decode(encode(plain)), files or ()
    except NotJson:
        raise
    except Exception as error:
        raise NotJson(f"writing the value as JSON raised {type(error).__name__}") from error


def drained(value: object, is_wanted: Callable[[], bool]) -> object:
    """The value with a list in place of each generator or other iterator."""
    return _replaced(value, lambda part: _listed(part, is_wanted) if isinstance(part, Iterator) else part)


def with_exact_integers(value: object) -> object:
    """pydantic would read NumPy's integers by way of a float, and lose digits."""
    numpy = sys.modules.get("numpy")

    def exact(part: Any) -> object:
        is_numpy = numpy and isinstance(part, numpy.ndarray | numpy.generic)
        return part.tolist() if is_numpy and part.dtype.kind in "iu" else part

    return _replaced(value, exact) if numpy else value


def check_length(items: Sized) -> None:
    if len(items) > _LAZY_ITEMS:
        raise NotJson(f"it yields more than the limit of {_LAZY_ITEMS:,} items")


def _listed(iterable: Iterable[object], is_wanted: Callable[[], bool] = lambda: True) -> list[object]:
    items = []
    for item in iterable:
        items.append(item)
        check_length(items)
        if not is_wanted():
            if isinstance(iterable, Generator):
                iterable.close()  # so that its `finally` runs now, and in this thread
            raise NotJson("its call has ended")
    return items


def _replaced(value: Any, replace: Callable[[Any], Any], depth: int = 0) -> Any:
    """Applies `replace` throughout dicts, lists and tuples. What it leaves alone stays the same object."""
    if type(value) in _SCALARS:
        return value
    if depth > JSON_DEPTH:
        raise NotJson(_TOO_DEEP)
    value = replace(value)
    if not isinstance(value, dict | list | tuple):
        return value
    old = value.values() if isinstance(value, dict) else value
    if _SCALARS.issuperset(map(type, old)):
        return value
    new = [_replaced(item, replace, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return tuple(new) if isinstance(value, tuple) else new


def _mended(value: Any) -> Any:
    """A stand-in for what pydantic takes for a type that it knows, and then cannot write."""
    if isinstance(value, dict):
        if all(type(key) is str and key.isascii() for key in value):
            return value
        return {scrub(key) if isinstance(key, str) else _mended(key): item for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        try:
            value.decode()
        except UnicodeDecodeError:
            return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    pandas = sys.modules.get("pandas")
    return None if value is getattr(pandas, "NaT", None) else value


def _as_builtin(value: Any) -> object:
    """For a type that pydantic does not know."""
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=_as_builtin)
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA:
            return None
        if isinstance(value, pandas.Period | pandas.Interval):
            return str(value)
        if isinstance(value, pandas.Series):
            return value.to_dict() if value.index.is_unique else _as_builtin(value.to_frame())
        if isinstance(value, pandas.DataFrame):
            rows = list(value.itertuples(index=False, name=None))
            return {"columns": value.columns.tolist(), "index": value.index.tolist(), "data": rows}
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "mM":
        # As they are, times in nanoseconds would become bare numbers.
        return numpy.where(numpy.isnat(value), None, value.astype(str)).tolist()
    if method := next((name for name in _TO_LIST if hasattr(type(value), name)), None):
        return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | MappingView) and isinstance(value, Iterable):
        return _listed(value)
    raise NotJson(f"JSON cannot hold a value of type {type(value).__name__}")
