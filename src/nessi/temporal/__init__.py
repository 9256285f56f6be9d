"""An unchanged agent across machines: Temporal schedules its loops, and Postgres keeps its conversations."""

from ..ai import needs_extra

with needs_extra("temporal"):
    from ._client import RemoteAgent
    from ._handle import RemoteLoop
    from ._worker import Worker
    from ._workflow import ConversationWorkflow

__all__ = ["ConversationWorkflow", "RemoteAgent", "RemoteLoop", "Worker"]
