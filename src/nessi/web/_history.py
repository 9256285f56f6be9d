"""A conversation as a client is shown it. It comes from the store, and from nowhere else."""

from collections.abc import Sequence

from nessi import Snapshot, StoredLoop, ToolActionRequest, to_json


def unfinished_loop(history: Snapshot) -> StoredLoop | None:
    """The latest loop, if it can go on."""
    return history.loops[-1] if history.loops and not history.loops[-1].final else None


def history_json(
    history: Snapshot,
    *,
    running: bool,
    live: object = None,
    pending: Sequence[ToolActionRequest] | None = None,
) -> str:
    loops = [
        {
            "loopId": loop.loop_id,
            "messages": loop.messages,
            "reason": loop.reason,
            "final": loop.final,
            "undelivered": loop.undelivered,
            "usage": loop.aggregate.usage,
            "timing": loop.aggregate.timing,
            "error": loop.error,
            "issues": loop.aggregate.issues,
        }
        for loop in history.loops
    ]
    stored = {
        "imported": history.imported,
        "loops": loops,
        "pending": history.pending if pending is None else pending,
    }
    return to_json({"type": "history", **stored, "running": running, "live": live})
