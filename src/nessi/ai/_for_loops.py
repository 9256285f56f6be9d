"""All that a loop may use of `nessi.ai` beyond its public names."""

from ._errors import is_refusal, may_hide_size_limit
from ._events import REJECTED_CALL, Scope
from ._history.omissions import Omission, notice_of, shortened, truncate
from ._history.recovery import Search, declined
from ._messages import UNFINISHED
from ._outlet import Memo, Send, origin_of
from ._prices import Purse
from ._reply.arguments import as_meant

__all__ = [
    "REJECTED_CALL",
    "UNFINISHED",
    "Memo",
    "Omission",
    "Purse",
    "Scope",
    "Search",
    "Send",
    "as_meant",
    "declined",
    "is_refusal",
    "may_hide_size_limit",
    "notice_of",
    "origin_of",
    "shortened",
    "truncate",
]
