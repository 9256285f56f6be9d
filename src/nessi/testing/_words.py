"""Cuts a finished block into the deltas that the test providers stream."""

import re

from nessi.ai import Block, Text, Thinking, ToolCall, to_json


def words(block: Block) -> list[str]:
    match block:
        case Text(text=text) | Thinking(thinking=text):
            pass
        case ToolCall():
            text = to_json(block.args)
        case _:
            return []
    return re.findall(r"\s*\S+|\s+", text)
