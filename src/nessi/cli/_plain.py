"""Escapes control characters, so that text from a model or a tool cannot control the terminal.

Each character is judged alone, so it does not matter where a stream cuts an escape sequence.
"""

import json
import re

# C0 but tab and line feed, DEL, C1, the bidi controls, and surrogates, which no encoding takes.
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Letters and marks that Python calls printable, but that leave no trace on a screen.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile("[^ -~]")
_SHORT = 200


def plain(text: str) -> str:
    """`text` with each control character written as its JSON escape. JSON thus keeps its meaning."""
    return _CONTROL.sub(_escaped, text)


def lines(text: str) -> str:
    """Like `plain`, for prose, whose lines may end as on Windows."""
    return plain(text.replace("\r\n", "\n"))


def visible(line: str) -> str:
    """One line in which every character can be seen."""
    return _UNUSUAL.sub(
        lambda found: found[0] if found[0].isprintable() and not _BLANK.match(found[0]) else _escaped(found),
        line,
    )


def shortened(line: str) -> str:
    return visible(line if len(line) <= _SHORT else line[:_SHORT] + "...")


def _escaped(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1]
