"""Mailboxes hold what is on its way to or from a running loop, beside the log. The default ones stay in the process."""

import hashlib
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Literal, NamedTuple

import msgspec

from .._base.json import Data, encode
from .._events import Answer, Steer

INBOX = "inbox"
Ring = Callable[[], object]


class Letter(NamedTuple):
    """What a `Mailbox` holds: an opaque body, and a number that gives the order."""

    number: int
    body: bytes


class Mailbox(ABC):
    """One named queue of a conversation. Implement it to control a store's loops from other processes."""

    @abstractmethod
    async def post(self, id: str, body: bytes) -> int | None:
        """Add a letter and give its number, which is above all earlier ones. None if another one waits under `id`."""

    @abstractmethod
    async def read(self, after: int = 0) -> Sequence[Letter]:
        """The waiting letters whose number is above `after`, in order."""

    @abstractmethod
    async def remove(self, numbers: Collection[int]) -> None:
        """Delete these letters. Numbers that are not there are ignored."""

    @abstractmethod
    def watch(self, ring: Ring) -> Callable[[], object]:
        """Call `ring`, from any thread, soon after each post, and once the conversation is no longer claimed.

        The mailbox "inbox" also rings before an append returns, if there was a post before it.
        Returns a function that ends the watch.
        """


class Order(Data, frozen=True):
    """The body of a letter in the inbox."""

    kind: Literal["steer", "answer", "pause", "abort", "follow", "unfollow"]
    token: str
    """Random. A follower's is the name of the mailbox that it reads."""
    loop_id: str | None = None
    steer: Steer | None = None
    answer: Answer | None = None
    sent_at: float | None = None
    """Set on a stop for whichever loop runs. Its `loop_id` is a guess from the log, and wrong after a crash."""


_orders = msgspec.json.Decoder(Order)


def answer_id(call_id: str) -> str:
    """A letter's id. There is one for each request, so that the first answer wins."""
    return "answer-" + hashlib.sha256(encode(call_id)).hexdigest()


async def orders_in(inbox: Mailbox) -> dict[int, Order]:
    return {number: _orders.decode(body) for number, body in await inbox.read()}


async def emptied(box: Mailbox) -> None:
    if letters := await box.read():
        await box.remove([each.number for each in letters])


class LocalMailbox(Mailbox):
    def __init__(self, key: Hashable, letters: dict[Hashable, dict[str, Letter]] | None) -> None:
        """A store whose key is its `id()` passes `letters` of its own, since a later object may get the same key."""
        self._key = key
        self._letters = _letters if letters is None else letters

    async def post(self, id: str, body: bytes) -> int | None:
        with _lock:
            letters = self._letters.setdefault(self._key, {})
            if id in letters:
                return None
            letter = letters[id] = Letter(next(_numbers), body)
        for ring in _rings.get(self._key, ()):
            ring()
        return letter.number

    async def read(self, after: int = 0) -> Sequence[Letter]:
        with _lock:
            return [each for each in self._letters.get(self._key, {}).values() if each.number > after]

    async def remove(self, numbers: Collection[int]) -> None:
        with _lock:
            letters = self._letters.pop(self._key, {})
            if kept := {id: each for id, each in letters.items() if each.number not in numbers}:
                self._letters[self._key] = kept

    def watch(self, ring: Ring) -> Callable[[], object]:
        def unwatch() -> None:
            with _lock:
                if others := tuple(each for each in _rings.pop(self._key, ()) if each is not ring):
                    _rings[self._key] = others

        with _lock:
            _rings[self._key] = (*_rings.get(self._key, ()), ring)
        if self._key in self._letters:
            ring()
        return unwatch


_lock = threading.RLock()
_numbers = itertools.count(1)
_letters: dict[Hashable, dict[str, Letter]] = {}
_rings: dict[Hashable, tuple[Ring, ...]] = {}


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _rings.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
