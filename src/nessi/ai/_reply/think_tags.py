"""Thinking that a model writes between `<think>` tags at the start of its text.

It becomes a thinking block, wherever the deltas cut the tags. The block's `extra["tags"]` holds the two tags
with the blank space outside them, so that the text can go back exactly as it came.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from .._messages import Block, Text, Thinking

if TYPE_CHECKING:
    from .assembly import Draft, Reply

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Reads the start of a reply's text, and takes itself out of the way once the answer begins."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._held = ""  # what may yet turn out to be a tag
        self._draft: Draft | None = None
        self._tags = ["", ""]

    def feed(self, delta: str) -> str:
        """The part of a delta that is the answer."""
        reply = self._reply
        text, self._held = self._held + reply.halves.get(delta, delta), ""
        if self._draft is None:
            start = text.lstrip()
            if not start.startswith(_OPEN):
                if _OPEN.startswith(start):
                    self._held = text
                    return ""
                reply.think_tags = None
                return text
            blank, _, text = text.partition(_OPEN)
            self._tags[0] = blank + _OPEN
            self._draft = reply.start("thinking")
            self._draft.extra = {"tags": self._tags}
        if not self._tags[1]:
            thought, self._tags[1], text = text.partition(_CLOSE)
            if not self._tags[1] and (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            reply.write(self._draft, thought)
        answer = text.lstrip()
        self._tags[1] += text[: len(text) - len(answer)]
        if answer:
            reply.think_tags = None
        return answer

    def flush(self) -> None:
        """Another block starts, or the reply ends."""
        if self._held or self._draft:
            self._reply.think_tags = None
            self._reply.write(self._draft or "text", self._held)


def as_written(blocks: Sequence[Block]) -> list[Block]:
    """The blocks, with thinking that came between tags put back into the text."""
    written: list[Block] = []
    follows_tags = False
    for block in blocks:
        if follows_tags and type(block) is Text and type(thought := written[-1]) is Text:
            written[-1], follows_tags = replace(block, text=thought.text + block.text), False
        elif type(block) is Thinking and block.extra and "tags" in block.extra:
            written.append(Text(block.thinking.join(block.extra["tags"])))
            follows_tags = True
        else:
            written.append(block)
    return written
