"""No connection is open while the process forks, or after it exits.

SQLite's locks would be wrong in the child, which can lose commits, and a Postgres socket would have two readers.
"""

import atexit
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from ._outages import TIMEOUT

if TYPE_CHECKING:
    from ._workers import Worker, Workers

_EXIT_SECONDS = 2

pools: weakref.WeakSet[Workers[Any]] = weakref.WeakSet()
running: set[Worker] = set()
not_forking = threading.Lock()
_paused: list[Worker] = []


def _pause(patience: float = TIMEOUT) -> None:
    not_forking.acquire()
    for thread in running.copy():
        if thread.seize(patience):
            _paused.append(thread)
            thread.disconnect()


def _resume() -> None:
    while _paused:
        _paused.pop().using.release()
    not_forking.release()


def _resume_in_child() -> None:
    _resume()
    running.clear()
    for pool in pools:
        pool._start_afresh()


@atexit.register
def _disconnect_all() -> None:
    """The threads stay, because a loop that a later exit handler cancels still writes its end."""
    _pause(_EXIT_SECONDS)
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
