"""The loop's exceptions. `nessi.ai._errors` draws the whole tree."""

import logging
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ._aggregate import Aggregate
from ._events import LoopEnd
from .ai import File, NessiError

logger = logging.getLogger("nessi")

StructuredErrorCode: TypeAlias = Literal[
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
    """`text` is what the model last wrote."""

    def __init__(self, message: str, code: StructuredErrorCode, aggregate: Aggregate, text: str = "") -> None:
        super().__init__(message, code, aggregate, text)
        self.code = code
        self.aggregate = aggregate
        self.text = text

    def __str__(self) -> str:
        return str(self.args[0])


class ToolError(NessiError):
    """Raise it in a tool to tell the model what went wrong. Other exceptions' text is kept from it."""

    def __init__(self, message: str, files: Sequence[File] = ()) -> None:
        super().__init__(message)
        self.files = list(files) or ()


class Blocked(NessiError):
    """Raise it in middleware to keep something from passing. Its text is shown."""


class StoreError(NessiError):
    pass


class SessionBusy(StoreError):
    """Another loop holds the conversation."""

    def __init__(self, message: str = "Another loop is running on this conversation.") -> None:
        super().__init__(message)


class StoreConflict(StoreError):
    """An append found the log at another length than expected, or its writer has lost the claim."""


class StoreTimeout(StoreError):
    """The store has waited for its database as long as it will, so the loop does not try to read back."""


def safe_text(error: BaseException) -> str:
    """For events, which may reach a browser: the text of the application's exceptions may hold secrets."""
    if isinstance(error, NessiError):
        return str(error)
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
