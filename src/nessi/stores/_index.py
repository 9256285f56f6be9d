"""What a database keeps beside each log, so that it can list conversations without reading them.

The open requests are worked out by the same fold that a loop uses, and are written in the append's own commit.
`nessi_sessions.indexed_length` says how many records the index covers. A writer that does not know the index leaves it
behind `length`, so that it is made again before it is used.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .. import Message, Record, StoreError, ToolActionRequest
from .._base.json import encode
from .._log.for_stores import Conversation, innermost
from ..records import Asked, Imported, LoopStarted, Replied, Rewound

TITLE_CHARS = 200
_APPROVER_CHARS = 200  # so that it fits an index when it is escaped


class Waiting(NamedTuple):
    """A row of `nessi_pending`."""

    since: float
    """When the oldest open request of its conversation was made."""
    at: float
    approver: str | None
    request: bytes


class Change(NamedTuple):
    """What an append does to the index."""

    was_waiting: bool = False
    """Whether the writer believes that there are open requests. Without `pending`, the append fails if it is wrong."""
    pending: Sequence[Waiting] | None = None
    """The rows that replace the conversation's. None leaves them as they are."""
    has_title: bool = False
    title: str | None = None
    """With `has_title`, None clears the title, so that it is worked out when it is next needed."""


class LastTurn:
    """The fold of the records from the last reply on. Only that reply's calls can be open."""

    def __init__(self, records: Iterable[Record], length: int) -> None:
        self.length = length
        self._fold: Conversation | None = Conversation()
        self.extend(records)

    def extend(self, records: Iterable[Record]) -> None:
        for record in records:
            self.length += 1
            if closes_all_calls(record):
                self._fold = Conversation()
            try:
                if self._fold and type(record) is not Rewound:
                    self._fold.apply(record)
            except StoreError:  # no loop can read this conversation either
                self._fold = None

    @property
    def asked(self) -> list[Asked]:
        return [
            asked
            for _, call in (self._fold.all_open_calls() if self._fold else ())
            for asked in call.asked.values()
            if asked.request.call_id not in call.answers
        ]

    @property
    def rows(self) -> list[Waiting]:
        asked = self.asked
        since = min((each.at for each in asked), default=0)
        return [Waiting(since, each.at, _approver_of(each.request), encode(each.request)) for each in asked]


def closes_all_calls(record: Record) -> bool:
    return type(record) is Rewound or (type(record) is Replied and record.message is not None)


def asks(record: Record) -> bool:
    return type(innermost(record)) is Asked


def approver_key(approver: str) -> str:
    return escaped(approver[:_APPROVER_CHARS])


def _approver_of(request: ToolActionRequest) -> str | None:
    return None if request.approver is None else approver_key(request.approver)


def escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


def title_of(messages: Iterable[Message]) -> str | None:
    """The beginning of the first user message that has text, on one line."""
    texts = (message.text.strip() for message in messages if message.role == "user")
    return next((" ".join(text[:TITLE_CHARS].split()) for text in texts if text), None)


def change_of(records: Sequence[Record], length: int) -> Change:
    """Only a conversation's first append and a rewind touch its title."""
    if Rewound in map(type, records):
        return Change(has_title=True)
    if length or not records:
        return Change()
    match records[0]:
        case Imported(messages=messages):
            title = title_of(messages)
        case LoopStarted(input=input) if input:
            title = title_of([input])
        case _:
            title = None
    return Change(has_title=True, title=title and escaped(title))
