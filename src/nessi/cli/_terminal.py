"""The standard streams. Results go to standard output, and everything else to standard error."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..ai import needs_extra
from ._load import describe
from ._plain import lines, plain, shortened

if TYPE_CHECKING:
    from rich.console import Console


class Terminal:
    """Writes output, notes (whole lines on standard error) and asides (streamed text there) from any thread."""

    def __init__(self, *, as_json: bool = False) -> None:
        self._out = sys.stdout
        if isinstance(self._out, io.TextIOWrapper):
            self._out.reconfigure(encoding="utf-8" if as_json else None, errors="backslashreplace")
        self.shows_output = self._out.isatty()
        self.shows_notes = sys.stderr.isatty()
        self.can_ask = self.shows_notes and sys.stdin is not None and sys.stdin.isatty()
        self._aside_is_open = self._output_is_open = False  # a line has been begun
        self._lock = threading.RLock()  # tools print and log from their own threads

    def print(self, line: str) -> None:
        self.write(line + "\n")
        self.flush()

    def print_json(self, text: str) -> None:
        """A pipe gets UTF-8, since Python's escapes for a narrower encoding are not valid JSON."""
        if not self.shows_output and isinstance(self._out, io.TextIOWrapper):
            self._out.reconfigure(encoding="utf-8", errors="backslashreplace")
        self.print(plain(text))

    def write(self, text: str) -> None:
        """Write text whose control characters are escaped already. It appears at the next `flush` or note."""
        if text:
            with self._lock:
                self._end_aside()
                self._out.write(text)
                self._output_is_open = text[-1] != "\n"

    def flush(self) -> None:
        with self._lock:
            self._out.flush()

    def end_line(self) -> None:
        if self._output_is_open:
            self.write("\n")

    def aside(self, text: str) -> None:
        """Stream text, faintly, to standard error."""
        if text:
            with self._lock:
                self._end_shown_output()
                self._style(lines(text), "dim")
                self._aside_is_open = text[-1] != "\n"

    def note(self, text: str, style: str = "dim") -> None:
        with self._lock:
            self._end_shown_output()
            self._end_aside()
            self._style(lines(text) + "\n", style)

    def brief(self, text: str, style: str = "dim") -> None:
        """A note that is cut to one line."""
        line = shortened(text)
        if self.shows_notes:
            width = self._console.width
            from rich.cells import cell_len, set_cell_size

            line = line if cell_len(line) <= width else set_cell_size(line, width - 3) + "..."
        self.note(line, style)

    def ask(self, prompt: str) -> str:
        """A line from the keyboard. Raises `EOFError` for Ctrl-D."""
        with self._lock:
            self._end_shown_output()
            self._end_aside()
        try:
            # Python edits lines only if standard output is the terminal, and else prompts on `sys.stdout`.
            with redirect_stdout(self._out if self.shows_output else sys.stderr):
                return input(prompt)
        except EOFError, KeyboardInterrupt:
            self.note("")
            raise

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Keep what tools print and log out of the results, and its control characters off the screen."""
        with ExitStack() as stack:
            stack.callback(self._end_aside)
            stack.callback(setattr, logging, "lastResort", logging.lastResort)
            logging.lastResort = _Notes(self)  # used only if the user sets up no logging
            if not self.shows_output:  # a program that a tool starts inherits the descriptor
                own = open(os.dup(1), "w", encoding=self._out.encoding, errors=self._out.errors)  # noqa: SIM115
                self._out = stack.enter_context(own)
                stack.callback(os.dup2, own.fileno(), 1)
                os.dup2(2, 1)
            asides = io.TextIOWrapper(_Asides(self), "utf-8", "backslashreplace", line_buffering=True)
            stack.callback(asides.flush)
            stack.enter_context(redirect_stdout(asides))
            yield

    @cached_property
    def _console(self) -> Console:
        return console(stderr=True)

    def _style(self, text: str, style: str) -> None:
        if self.shows_notes:
            self._console.out(text, style=style, end="")
        else:
            sys.stderr.write(text)
            sys.stderr.flush()

    def _end_shown_output(self) -> None:
        if self.shows_output:
            self.end_line()
        self._out.flush()

    def _end_aside(self) -> None:
        if self._aside_is_open:
            self._aside_is_open = False
            self._style("\n", "")


def console(*, stderr: bool = False) -> Console:
    with needs_extra("cli"):
        from rich.console import Console
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _Asides(io.BytesIO):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def write(self, data: Any) -> int:
        self._terminal.aside(str(data, "utf-8", "replace"))
        return len(data)

    def fileno(self) -> int:
        return sys.stderr.fileno()


class _Notes(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        self._terminal.note(record.getMessage() + (f" {describe(error)}" if error else ""), "yellow")
