"""A request as bytes. Each finished round is encoded once, which also keeps the prefix stable for caches."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ._json import encode
from ._repair import Repairer, Rules
from ._request import Request

if TYPE_CHECKING:
    from ._http import HttpProvider

_PIECE_BYTES = 64 * 1024
_ROUNDS_AT_ONCE = 32  # few enough that their objects are gone before the garbage collector looks


class BodyEncoder:
    """Encodes the requests of one growing history."""

    def __init__(self, provider: "HttpProvider", rules: Rules) -> None:
        self._provider = provider
        self._options: Request | None = None
        self._head = b""
        self._repairer = Repairer(rules, f"{provider.name}:{provider.model}")
        self._pieces: list[bytes] = []  # of finished rounds, as is the piece that is being filled
        self._filling = bytearray()

    def encode(self, request: Request) -> list[bytes]:
        """The body in pieces, so that a long history is not copied whole for each request."""
        provider = self._provider
        options = replace(request, messages=())
        if options != self._options:
            body = _merge(provider.settings(options), options.extra_body or {})
            preamble = body.pop(provider.messages_key, [])
            self._head = encode(body | {provider.messages_key: preamble})[:-2] + (b"," if preamble else b"")
            self._options = options
        *finished, last = self._repairer.advance(request.messages)
        for start in range(0, len(finished), _ROUNDS_AT_ONCE):
            messages: list[Any] = []
            for round in finished[start : start + _ROUNDS_AT_ONCE]:
                messages += provider.messages(round)
            self._filling += memoryview(encode(messages))[1:-1]
            self._filling += b","
            if len(self._filling) >= _PIECE_BYTES:
                self._pieces.append(bytes(self._filling))
                self._filling.clear()
        end = b"".join((self._filling, memoryview(encode(provider.messages(last)))[1:], b"}"))
        return [self._head, *self._pieces, end] if self._pieces else [self._head + end]


def _merge(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged, other values replaced, and None removes a key."""
    merged = dict(body)
    for key, value in extra.items():
        both_objects = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value) if both_objects else value
    return {key: value for key, value in merged.items() if value is not None}
