"""A request as a recording holds it: all that the model is told, and nothing that changes from run to run."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from nessi.ai import Message, Request, VendorTool, to_json

_BOOKKEEPING = ("usage", "model", "responseId", "responseModel", "historicalResult")
_SECRET_NAME = re.compile("(authorization|api.?key|token|secret|password|cookie)$", re.I)
_MADE_UP_ID = re.compile(r"\b(call|rejected)_[0-9a-f]{24}\b")
_ABSENT = object()


def described(request: Request) -> dict[str, Any]:
    options = asdict(request)
    del options["conversation"], options["new_messages"], options["messages"]
    options["extra_body"] = _without_secrets(request.extra_body) or None
    options["tools"] = [
        _without_secrets(tool.definition) if isinstance(tool, VendorTool) else tool for tool in request.tools
    ] or None
    given = {name: value for name, value in options.items() if value is not None}
    text = to_json(given | {"messages": _messages(request.messages)})
    plain: dict[str, Any] = json.loads(_MADE_UP_ID.sub("call_", text))  # a text may quote such an id
    return plain


def _messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Replace call ids with numbers, and sort results by their calls, since parallel tools end in any order."""
    numbers: dict[str, int] = {}
    calls = 0
    plain: list[dict[str, Any]] = []
    for message in json.loads(to_json(list(messages))):
        for name in _BOOKKEEPING:
            message.pop(name, None)
        parts = message.get("content") or message.get("files") or []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                parts[index] = {"type": "text", "text": part}
            elif part["type"] == "tool_call":
                calls += 1
                numbers[part["id"]] = calls
                part["id"] = calls
            elif part["type"] == "file" and part.get("data"):
                part["data"] = f"sha256:{hashlib.sha256(part['data'].encode()).hexdigest()}"
        place = len(plain)
        if "callId" in message:
            message["callId"] = numbers.get(message["callId"], 0)
            while place and plain[place - 1].get("callId", 0) > message["callId"]:
                place -= 1
        plain.insert(place, message)
    return plain


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _without_secrets(each, str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(each) for each in value]
    return "***" if isinstance(value, str) and _SECRET_NAME.search(name) else value


def difference(candidates: Sequence[dict[str, Any]], request: dict[str, Any]) -> str:
    """Where the request first differs from the candidate that is most like it."""

    def distance(differences: list[tuple[str, str, str]]) -> tuple[int, int]:
        _, old, new = differences[0]
        return len(differences), -_shared(old, new) - _shared(old[::-1], new[::-1])

    (path, old, new), *others = min((list(_differences(each, request)) for each in candidates), key=distance)
    start = max(_shared(old, new) - 60, 0)
    old, new = (
        "…" * bool(start) + each[start:][:200] + "…" * bool(each[start + 200 :]) for each in (old, new)
    )
    more = f" (and in {len(others)} more)" if others else ""
    return f"at {path}{more}:\n  recorded: {old}\n  now:      {new}"


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list):
        for index in range(max(len(old), len(new))):
            before, after = (each[index] if index < len(each) else _ABSENT for each in (old, new))
            yield from _differences(before, after, f"{path}[{index}]")
    elif _shown(old) != _shown(new):
        yield path, _shown(old), _shown(new)


def _shared(old: str, new: str) -> int:
    """How many characters at their start are the same."""
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))


def _shown(value: Any) -> str:
    return "nothing" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
