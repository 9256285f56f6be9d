"""What a model wrote, where the fragments of a call do not simply add up to one JSON object.

Gateways send `{}` before or after the real arguments, everything so far in each fragment, or a call twice.
A fragment is only ever passed over if another one holds all that it says.
"""

import json
from collections.abc import Sequence
from typing import Any

from .arguments import parse_arguments

Reading = tuple[str, dict[str, Any]]
"""Arguments as text, and parsed."""


def readings(fragments: Sequence[str]) -> list[Reading]:
    """The different arguments that the fragments spell out. Empty if any part of them is unreadable."""
    objects = _objects("".join(fragments)) or _objects(_without_snapshots(fragments))
    found = objects[:1]
    for text, args in objects[1:]:
        if not args or any(args == earlier for _, earlier in found):
            continue
        if _grows_into(found[-1][1], args):
            found.pop()
        found.append((text, args))
    return found


def _objects(text: str) -> list[Reading]:
    """A text that is nothing but JSON objects, taken apart. No text and `null` stand for no arguments."""
    objects: list[Reading] = []
    text = text.strip() or "null"
    at, scan = 0, json.JSONDecoder(strict=False).raw_decode
    while at < len(text):
        try:
            _, end = scan(text, at)
        except ValueError, RecursionError:
            return []
        piece = "{}" if text[at:end] == "null" else text[at:end]
        if isinstance(args := parse_arguments(piece), str):
            return []
        objects.append((piece, args))
        at = end
        while text[at : at + 1].isspace():
            at += 1
    return objects


def _without_snapshots(fragments: Sequence[str]) -> str:
    earlier, text = [], ""
    for fragment in fragments:
        if fragment.startswith(text):
            text = fragment
        elif text.endswith("}") and fragment.startswith("{"):
            earlier.append(text)
            text = fragment
        else:
            text += fragment
    return "".join(earlier) + text


def _grows_into(old: Any, new: Any) -> bool:
    """Whether `old` is an unfinished `new` whose brackets and quotes somebody has closed."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _grows_into(value, new[key]) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) <= len(new) and all(map(_grows_into, old, new, strict=False))
    return old is None or str(new).startswith(str(old))
