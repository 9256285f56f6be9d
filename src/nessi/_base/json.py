"""JSON in and out. msgspec refuses lone surrogates in both directions; here they become U+FFFD."""

import json
from typing import TYPE_CHECKING, Any, cast

import msgspec
from msgspec import Struct

if TYPE_CHECKING:
    from typing_extensions import TypeForm


_encode = msgspec.json.Encoder().encode
_untyped = msgspec.json.Decoder()
_SCALARS = frozenset({str, int, bool, type(None)})


def scrub(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return scrub(text).encode()


def decode[T](
    data: bytes | str,
    decoder: msgspec.json.Decoder[T] = _untyped,
    halves: dict[str, str] | None = None,
    *,
    exact: bool = False,
) -> T:
    """Parse JSON, or raise `msgspec.DecodeError`, which is a `ValueError`. NaN is null, unless `exact`.

    Strings with lone surrogates are added to `halves`, each under the form that it has in the result.
    """
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError, UnicodeError, RecursionError:
        pass
    try:
        lenient = json.loads(data if isinstance(data, str) else data.decode("utf-8", "replace"))
        if exact:
            json.dumps(lenient, allow_nan=False)
        if halves is not None:
            halves.clear()
            _note_halves(lenient, halves)
        return decoder.decode(encode(lenient))
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None
    except ValueError as error:
        raise msgspec.DecodeError(str(error)) from None


def _note_halves(value: object, halves: dict[str, str]) -> None:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _note_halves(each, halves)
    elif isinstance(value, str) and (scrubbed := scrub(value)) != value:
        halves[scrubbed] = value if halves.get(scrubbed, value) == value else scrubbed  # never a guess


def copy_json[T](value: T) -> T:
    """A copy of plain JSON data, far cheaper than `copy.deepcopy`."""
    if not isinstance(value, (dict, list)):
        return value
    flat: Any = value
    if type(flat) is dict and _SCALARS.issuperset(map(type, flat.values())):  # as most arguments are
        return cast(T, flat.copy())
    try:
        copied: T = _untyped.decode(_encode(value))
    except ValueError, RecursionError:
        copied = decode(encode(value))
    return copied


def to_json(value: object) -> str:
    """Write an event, message, answer or record, or a list of them."""
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:
        return encode(value).decode()
    except TypeError:  # a loop's typed output
        return encode(msgspec.to_builtins(value, enc_hook=_by_pydantic)).decode()


def _by_pydantic(value: object) -> object:
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        return to_jsonable_python(value)
    except PydanticSerializationError as error:
        raise TypeError(str(error)) from None


def from_json[T](text: str | bytes, type: "TypeForm[T]") -> T:
    """Read a `Message`, `Event`, `Answer` or `Record`, or a list of them. Raises `ValueError`."""
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text))
    try:
        return cast(T, decode(text.removeprefix("\ufeff"), msgspec.json.Decoder(cast(Any, type))))
    except msgspec.DecodeError as error:
        raise ValueError(f"Cannot read this JSON: {error}") from None


class Data(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of everything that nessi writes as JSON.

    A default is left out of the JSON, unless it comes from a factory such as `bool`.
    """
