"""What nessi takes from a server or a user before it refuses. docs/limits.md lists the same."""

from typing import Any

MB = 1024 * 1024

FRAME_BYTES = 64 * MB
RESPONSE_BYTES = 256 * MB
ERROR_BODY_BYTES = 64 * 1024
ARGUMENT_CHARS = 16 * MB
CALLS_PER_TURN = 512
BLOCKS_PER_TURN = 16_384
FILE_BYTES = 100 * MB
JSON_DEPTH = 100


def too_deep(value: Any) -> bool:
    """Whether parsed JSON nests deeper than can safely be stored and encoded again."""
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return False
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    return True
