"""Messages for a `request` hook. It gets copies, so that nothing it does to them changes the history.

A message is copied only when the hook takes it from the list, and a copy that comes back unchanged is swapped for its
original. So a hook pays for what it reads, and the provider still knows the messages that it has encoded.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._base.copies import detached
from ..ai import Message


class Loans:
    def __init__(self) -> None:
        self._originals: Sequence[Message] = ()
        self._ids: set[int] | None = None
        self._pairs: dict[int, tuple[Message, Message]] = {}
        """Each original with its copy, by the original's id. Unchanged copies serve again."""

    def lend(self, messages: Sequence[Message]) -> list[Message]:
        self._take_stock()  # a hook that raised may have changed some
        self._originals, self._ids = messages, None
        lent = _Lent(messages)
        lent.copy_of = self._copy_of
        return lent

    def take_back(self, messages: Sequence[Message]) -> list[Message]:
        plain = list.copy(messages) if isinstance(messages, list) else list(messages)
        originals = self._take_stock()
        return [originals.get(id(each), each) for each in plain] if originals else plain

    def _take_stock(self) -> dict[int, Message]:
        """Forgets the copies that were changed, and gives the originals of the others."""
        if self._ids is None:
            return {}
        self._ids = None
        self._pairs = {key: pair for key, pair in self._pairs.items() if pair[0] == pair[1]}
        return {id(copy): original for original, copy in self._pairs.values()}

    def _copy_of(self, message: Message) -> Message:
        self._ids = self._ids or set(map(id, self._originals))
        if (key := id(message)) not in self._ids:  # the hook's own
            return message
        if key not in self._pairs:
            self._pairs[key] = message, detached(message)
        return self._pairs[key][1]


class _Lent(list[Message]):
    copy_of: Any

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        self[index] = list(map(self.copy_of, found)) if isinstance(found, list) else self.copy_of(found)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Message]:
        self.copy()
        return super().__iter__()

    def __reversed__(self) -> Iterator[Message]:
        return (self[index] for index in reversed(range(len(self))))

    def __add__(self, other: Any) -> Any:
        return self.copy() + other

    def __radd__(self, other: Iterable[Message]) -> list[Message]:
        return [*other, *self]

    def __reduce__(self) -> Any:
        return list, (self.copy(),)

    def copy(self) -> list[Message]:
        return list(self[:])

    def pop(self, index: Any = -1) -> Any:
        return self.copy_of(super().pop(index))
