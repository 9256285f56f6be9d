"""The conversations that were used last, folded and encoded, within a limit of bytes.

A fold has one owner at a time: the cache, or whoever took it out. Whoever takes it checks it against the log.
"""

import threading
from collections import OrderedDict

from .._log.for_stores import Conversation

CACHE_BYTES = 64 * 2**20
_OVERHEAD, _RECORD_OVERHEAD, _MESSAGE_OVERHEAD, _ID_OVERHEAD = 6000, 500, 500, 150


class Folds:
    def __init__(self, limit: int) -> None:
        if not (isinstance(limit, int) and limit >= 0):
            raise ValueError(f"cache_bytes must be a whole number from 0 up, not {limit!r}.")
        self._limit, self._total = limit, 0
        self._kept = OrderedDict[str, tuple[Conversation, int]]()
        self._lock = threading.Lock()  # never waited for, since a fork can leave it held

    def length_of(self, name: str) -> int:
        kept = self._kept.get(name)
        return kept[0].length if kept else 0

    def take(self, name: str) -> Conversation | None:
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self._remove(name)
        finally:
            self._lock.release()

    def put(self, name: str, conversation: Conversation) -> None:
        weight = _weight_of(conversation)
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._remove(name)
            if conversation.length and weight <= self._limit:
                self._kept[name] = conversation, weight
                self._total += weight
            while self._total > self._limit:
                self._remove(next(iter(self._kept)))
        finally:
            self._lock.release()

    def _remove(self, name: str) -> Conversation | None:
        conversation, weight = self._kept.pop(name, (None, 0))
        self._total -= weight
        return conversation


def _weight_of(conversation: Conversation) -> int:
    """About the memory that it holds. Text counts once for each encoder, and thrice since Python may widen it."""
    ids = len(conversation.call_ids) + len(conversation.forgotten_loops) + len(conversation.steering_ids)
    return (
        _OVERHEAD
        + conversation.size * (3 + len(conversation.memo))
        + _RECORD_OVERHEAD * (conversation.length - conversation.first_position)
        + _MESSAGE_OVERHEAD * (len(conversation.messages) - conversation.forgotten)
        + _ID_OVERHEAD * ids
        + 8 * conversation.forgotten
    )
