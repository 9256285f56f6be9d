"""SQLite's claims: a lock on one byte of an empty file, at a place that the conversation's name decides.

The system drops such a lock when its process dies, and a forked child does not inherit it. It also
drops all of a process's locks on a file when any descriptor of it is closed: hence one per file.
"""

import hashlib
import os
import sys
import threading
from functools import lru_cache
from typing import Self

if sys.platform == "win32":
    import msvcrt

    _lock, _TAKE, _DROP = msvcrt.locking, msvcrt.LK_NBLCK, msvcrt.LK_UNLCK
    _TEST = (_TAKE, _DROP)
else:
    _lock, _TAKE, _DROP = os.lockf, os.F_TLOCK, os.F_ULOCK
    _TEST = (os.F_TEST,)


class _LockFile:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.held: set[int] = set()
        self._path = path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.held:
            os.close(_files.pop(self._path).descriptor)

    def attempt(self, place: int, *commands: int) -> bool:
        os.lseek(self.descriptor, place, os.SEEK_SET)
        try:
            for command in commands:
                _lock(self.descriptor, command, 1)
        except BlockingIOError, PermissionError:
            return False
        return True


_files: dict[str, _LockFile] = {}
_guard = threading.RLock()


def take(path: str, name: str) -> bool:
    place = _place_of(name)
    with _guard, _opened(path) as file:
        if taken := place not in file.held and file.attempt(place, _TAKE):
            file.held.add(place)
        return taken


def drop(path: str, name: str) -> None:
    place = _place_of(name)
    with _guard, _opened(path) as file:
        file.held.discard(place)
        file.attempt(place, _DROP)


def is_taken(path: str, name: str) -> bool:
    if not os.path.exists(path):
        return False
    place = _place_of(name)
    with _guard, _opened(path) as file:
        return place in file.held or not file.attempt(place, *_TEST)


@lru_cache(maxsize=1024)
def _place_of(name: str) -> int:
    """Below a terabyte, since a file system refuses to seek past its largest file."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:5])


def _opened(path: str) -> _LockFile:
    return _files.get(path) or _files.setdefault(path, _LockFile(path))


def _forget_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    while _files:
        os.close(_files.popitem()[1].descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
