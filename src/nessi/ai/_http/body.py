"""A request as bytes. Each finished round is encoded once, which also keeps the prefix stable for caches."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..._base.json import encode
from .._history.repair import Repairer, Round, Rules
from .._messages import Message
from .._outlet import origin_of
from .._request import Request, VendorTool
from .._tools import no_such_tool

if TYPE_CHECKING:
    from .provider import HttpProvider

_PIECE_BYTES = 256 * 1024  # each piece costs a system call, and each request copies the unfinished one
_ROUNDS_AT_ONCE = 32  # few enough that their objects are gone before the garbage collector looks


class BodyEncoder:
    """Encodes the requests of one conversation, and starts again when their old messages have changed."""

    def __init__(self, provider: HttpProvider, rules: Rules) -> None:
        self._provider = provider
        self._rules = rules
        self._options: Request | None = None
        self._head = b""
        self._start_again()

    def _start_again(self) -> None:
        self._repairer = Repairer(self._rules, origin_of(self._provider))
        self._settled: list[Message] = []
        self._pieces: list[bytes] = []  # of finished rounds, as is the piece that is being filled
        self._filling = bytearray()

    def encode(self, request: Request) -> list[bytes]:
        """The body in pieces, so that a long history is not copied whole for each request."""
        provider = self._provider
        options = replace(request, messages=(), new_messages=0)
        if options != self._options:
            body = _merge(self._settings(options), options.extra_body or {})
            preamble = body.pop(provider.messages_key, [])
            head = encode(body | {provider.messages_key: preamble})[:-2] + (b"," if preamble else b"")
            known = provider._last_head  # an agent's conversations share one copy of its prompt and tools
            self._head = provider._last_head = known if head == known else head
            self._options = options
        history = request.messages if type(request.messages) is list else list(request.messages)
        self._settled += history[len(self._settled) :]
        if self._settled != history:  # quick, since a list compares identities first
            self._start_again()
            self._settled = history.copy()
        try:
            last = self._add_finished(self._repairer.advance(history, request.new_from))
        except BaseException:
            self._start_again()
            raise
        del self._settled[self._repairer.settled :]
        end = self._filling, memoryview(encode(provider.messages(last)))[1:], b"}"
        return [self._head, *self._pieces, b"".join(end)] if self._pieces else [b"".join((self._head, *end))]

    def _add_finished(self, rounds: Iterator[Round]) -> Round:
        """Encodes all rounds but the last, which can still grow and is returned."""
        last, messages_of = next(rounds), self._provider.messages
        while some := list(islice(rounds, _ROUNDS_AT_ONCE)):
            messages: list[Any] = []
            for following in some:
                messages += messages_of(last)
                last = following
            self._filling += memoryview(encode(messages))[1:-1]
            self._filling += b","
            if len(self._filling) >= _PIECE_BYTES:
                self._pieces.append(bytes(self._filling))
                self._filling.clear()
        return last

    def _settings(self, options: Request) -> dict[str, Any]:
        try:
            return self._provider.settings(options)
        except AttributeError as error:  # an adapter that takes every tool for a function
            if isinstance(error.obj, VendorTool):
                raise no_such_tool(error.obj) from error
            raise


def _merge(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged, lists of tools joined, other values replaced, and None removes a key."""
    merged = dict(body)
    for key, value in extra.items():
        both_objects = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        if key == "tools" and isinstance(value, list | tuple) and merged.get(key):
            given = [_identity(tool) for tool in value]
            value = [*(tool for tool in merged[key] if _identity(tool) not in given), *value]
        merged[key] = _merge(merged[key], value) if both_objects else value
    return {key: value for key, value in merged.items() if value is not None}


def _identity(tool: Any) -> object:
    """A tool that `extra_body` defines again is sent once, since vendors refuse a name that comes twice."""
    if not isinstance(tool, Mapping):
        return tool
    if functions := tool.get("functionDeclarations"):
        return [_identity(each) for each in functions]
    return (tool.get("function") or tool.get("toolSpec") or tool).get("name") or tool.get("type") or tool
