"""Finding the JSON in what a model wrote. Where that would be a guess, nothing is found."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from .._base.json import decode

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}\[\]]', re.S)
_OPENING = re.compile(r"[{\[]")


def extract_json(text: str) -> tuple[object, str]:
    """The value and its text: the whole, else the one fenced block, else the one in the prose. Raises `ValueError`."""
    answer = text.rpartition("</think>")[2]
    fenced = (re.sub(r"(?i)^json", "", block) for block in answer.split("```")[1:-1:2])
    for candidates in ([text], [answer], fenced, _spans(answer)):
        if values := list(_parse_all(candidates)):
            if any(value != values[0][0] for value, _ in values):
                raise ValueError("it holds more than one JSON value")
            return values[0]
    raise ValueError("it holds no valid JSON")


def _parse_all(candidates: Iterable[str]) -> Iterator[tuple[object, str]]:
    for candidate in candidates:
        with suppress(ValueError):
            yield decode(candidate.strip()), candidate


def _spans(text: str) -> Iterator[str]:
    """Outermost brackets only, since a nested value could pass for the whole."""
    position = 0
    while opening := _OPENING.search(text, position):
        start, depth, position = opening.start(), 0, len(text)
        for token in _TOKEN.finditer(text, start):
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            if not depth:
                position = token.end()
                break
        if opening[0] == "{" or text[start - 1 : start] in ("", "\n"):  # "[1]" in a sentence is a citation
            yield text[start:position]
