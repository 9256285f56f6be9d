"""What a request leaves out of a history, because the vendor has refused it.

Each message keeps its place and each call its result, with a note where something is missing.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from ..._base.json import Data, to_json
from .._events import Issue
from .._messages import AssistantMessage, Block, File, Message, Text, ToolCall, ToolResultMessage, UserMessage
from .repair import with_notes

_NOTE = "[This is left out, because the provider refused it.]"


type Omitted = Literal["documents", "files", "thinking", "middle", "content"]
"""What is left out. "thinking" also covers signatures and the blocks of the vendor's own tools."""


class Omission(Data, frozen=True):
    """A part of some messages that requests leave out, because the vendor refused it."""

    what: Omitted
    messages: Sequence[int]
    """The indexes of the messages that it applies to."""
    chars: int = 0
    """For "middle": how many characters of each text stay."""

    def applied_to(self, message: Message) -> Message:
        """A copy of the message, with this part left out."""
        if self.what == "content":
            return blanked(message)
        if isinstance(message, AssistantMessage):
            if self.what in ("documents", "files"):
                return replace(message, content=[self._without_file(block) for block in message.content])
            if self.what != "thinking":
                return message
            return replace(message, content=[replace(block, origin=None) for block in message.content])
        if self.what == "middle":
            return shortened(message, self.chars)
        return message if self.what == "thinking" else with_notes(message, self._why_left_out)

    def _without_file(self, block: Block) -> Block:
        return Text(_NOTE) if isinstance(block, File) and self._why_left_out(block) else block

    def _why_left_out(self, file: File) -> str | None:
        if self.what == "documents" and file.media_type.startswith("image/"):
            return None
        return f"a file of type {file.media_type}, after the provider's refusal"


def notice_of(omissions: Sequence[Omission], messages: Sequence[Message]) -> Issue:
    """An issue that says which parts of which messages are left out, without quoting them."""

    def named(message: Message) -> str:
        if isinstance(message, ToolResultMessage):
            return f"the result of {message.name} ({message.call_id})"
        return f"an earlier {message.role} message"

    parts = []
    for each in omissions:
        what = f"all but {each.chars:,} characters" if each.what == "middle" else f"the {each.what}"
        where = named(messages[each.messages[0]]) if len(each.messages) == 1 else None
        parts.append(f"{what} of {where or f'{len(each.messages)} earlier messages'}")
    text = f"The provider refused the conversation as it was. Requests now leave out {'; '.join(parts)}."
    return Issue("provider_error", text, reason="left_out")


def blanked(message: Message) -> Message:
    """The message with a note in place of all that it says. Its calls stay, so that results keep their place."""
    if isinstance(message, UserMessage):
        return UserMessage(_NOTE)
    if isinstance(message, ToolResultMessage):
        return ToolResultMessage(message.call_id, message.name, _NOTE, message.is_error)
    calls = [ToolCall(call.id, call.name, {}) for call in message.tool_calls]
    return replace(message, content=[Text(_NOTE), *calls])


def shortened(message: UserMessage | ToolResultMessage, limit: int) -> Message:
    if len(text := message.text) <= limit:
        return message
    if isinstance(message, ToolResultMessage):
        return replace(message, result=truncate(text, limit))
    return UserMessage([Text(truncate(text, limit)), *files_of(message)])


def truncate(text: str, limit: int) -> str:
    """At most `limit` characters: the start and the end, around a note."""
    if len(text) <= limit:
        return text
    note = f"\n[truncated from {len(text)} characters]\n"
    half = (limit - len(note)) // 2
    return text[:half] + note + text[-half:] if half > 0 else text[: limit - 1] + "…"


def files_of(message: Message) -> list[File]:
    parts = message.files if isinstance(message, ToolResultMessage) else message.content
    return [part for part in parts if isinstance(part, File)]


def length_of(message: Message) -> int:
    """In characters, without files."""
    return len(to_json(message.content) if isinstance(message, AssistantMessage) else message.text)
