"""Reads the files that configure servers. A bad one raises `ValueError`, which never quotes a value."""

import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from nessi.ai import needs_extra

_FILE_BYTES = 16 * 1024 * 1024
_COMMENTED_CHARS = 256 * 1024  # json5 is far slower than json
_COMMENT_OR_STRING = re.compile(r"""//[^\r\n]*|/\*.*?\*/|((["'])(?:\\.|[^\\])*?\2)""", re.DOTALL)


def read_json(path: Path) -> Any:
    """JSON, with comments and trailing commas. Numbers, as in `["--port", 8080]`, stay as they were typed."""
    text = _text(path)
    hooks: dict[str, Any] = {"parse_int": str, "parse_float": str, "object_pairs_hook": _without_repeats}
    try:
        try:
            return json.loads(text, **hooks)
        except json.JSONDecodeError as error:
            if len(text) > _COMMENTED_CHARS:
                hint = f"A file of more than {_COMMENTED_CHARS >> 10} KB can have no comments or trailing commas."
                raise _invalid(text, error.pos, hint) from None
        return _commented_json(text, hooks)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply.") from None


def read_env(path: Path) -> dict[str, str | None]:
    with needs_extra("mcp"):
        from dotenv import dotenv_values
    try:
        # As in VS Code, a `$` in such a file is part of the value.
        return dotenv_values(stream=io.StringIO(_text(path), newline=None), interpolate=False)
    except OSError as error:
        raise ValueError(f"cannot read the envFile {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"cannot read the envFile {path}: {error}") from None


def _text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_FILE_BYTES + 1)
    if len(content) > _FILE_BYTES:
        raise ValueError(f"the file is larger than the limit of {_FILE_BYTES >> 20} MB.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError("the file is not in UTF-8. Save it again with that encoding.") from None


def _commented_json(text: str, hooks: dict[str, Any]) -> Any:
    with needs_extra("mcp"):
        import json5
    document, error, position = json5.parse(text, **hooks)
    if error and text and not error.startswith("<string>"):  # not the parser's, but a hook's
        raise ValueError(error)
    if error:
        raise _invalid(text, position, "Look for a missing comma, quote or bracket, or a single backslash.")
    # JSON5 drops a backslash that escapes nothing, and so would read C:\Users as C:Users.
    for token in _COMMENT_OR_STRING.finditer(text):
        for escape in re.finditer(r"\\(.)", token[1] or "", re.DOTALL):
            if escape[1] not in "\"'\\/bfnrtu":
                raise _invalid(text, token.start() + escape.start(), "A backslash is written twice.")
    return document


def _invalid(text: str, position: int, hint: str) -> ValueError:
    place = json.JSONDecodeError("", text, position)
    met = repr(text[position]) if text[position:] else "the end of the file"
    return ValueError(f"not valid JSON at line {place.lineno}, column {place.colno}, at {met}. {hint}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice in one object.")
    return dict(pairs)
