"""What Ctrl-C, `kill` and a closed window do to a chat."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import nessi


def unwind_when_ended() -> None:
    """Turn `kill` and a closed window into `SystemExit`, so that the reply is stored and MCP servers stop."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


def ctrl_c_aborts(loop: nessi.Loop) -> AbstractContextManager[None]:
    """Another Ctrl-C, a second or more later, kills the process, in case a tool does not stop."""
    presses: list[float] = []

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        presses.append(time.monotonic())
        if presses[-1] - presses[0] > 1:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        loop.abort()

    return _on_ctrl_c(on_interrupt)


def ctrl_c_raises() -> AbstractContextManager[None]:
    """Only a `KeyboardInterrupt` ends the wait for the keyboard."""
    return _on_ctrl_c(signal.default_int_handler)


@contextmanager
def _on_ctrl_c(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
