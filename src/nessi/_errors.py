"""The loop's exceptions. `nessi.ai._errors` draws the whole tree."""

import logging
import os
from collections.abc import Sequence
from typing import Any, Literal

from ._aggregate import Aggregate
from ._events import LoopEnd
from .ai import File, NessiError

logger = logging.getLogger("nessi")

StructuredErrorCode = Literal[
    "invalid_output", "truncated", "unsupported_tool", "max_turns", "aborted", "loop_failed"
]


class LoopError(NessiError):
    """An awaited loop ended without an answer. `result` is its `LoopEnd`."""

    def __init__(self, message: str, result: LoopEnd[Any]) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class StructuredOutputError(NessiError):
    """`structured()` got no valid value.

    `code` says why, `text` is what the model last wrote, and `aggregate` is what the loop did and used.
    """

    def __init__(self, message: str, code: StructuredErrorCode, aggregate: Aggregate, text: str = "") -> None:
        super().__init__(message, code, aggregate, text)
        self.code = code
        self.aggregate = aggregate
        self.text = text

    def __str__(self) -> str:
        return str(self.args[0])


class ToolError(NessiError):
    """Raise it in a tool to tell the model what went wrong, with `files` such as a screenshot if they help.

    Of any other exception the model learns only the type, since its text may hold secrets.
    """

    def __init__(self, message: str, files: Sequence[File] = ()) -> None:
        super().__init__(message)
        self.files = list(files) or ()


class Blocked(NessiError):
    """Raise it in middleware to keep something from passing. Its text appears in events, so keep secrets out."""


class StoreError(NessiError):
    """A store could not read or write."""


class SessionBusy(StoreError):
    """Another loop is running on this conversation."""

    def __init__(self, message: str = "Another loop is running on this conversation.") -> None:
        super().__init__(message)


class StoreConflict(StoreError):
    """Another writer got there first: the log is longer than an append expected, or the claim was lost."""


class StoreTimeout(StoreError):
    """The database did not answer in time. The loop then does not try to check whether its write was saved."""


def how_it_ended(end: LoopEnd[Any], subject: str = "loop") -> str:
    return f"The {subject} ended with {end.reason}. {end.error.message if end.error else ''}".rstrip()


def safe_text(error: BaseException) -> str:
    """An exception in words for events, which may reach a browser. The application's own text may hold secrets."""
    if isinstance(error, NessiError):
        return str(error)
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
