"""All that `nessi.stores` may use of the log beyond public names."""

from .conversation import Conversation, innermost
from .mailbox import INBOX, Ring, answer_id

__all__ = ["INBOX", "Conversation", "Ring", "answer_id", "innermost"]
