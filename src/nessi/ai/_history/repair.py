"""History repair: whatever was stored, a request is made of rounds that every vendor accepts.

A round is an assistant message and what answers it. After repair:
- the first round has no assistant message, and each round ends with results or a user message,
  but for a turn that this model has paused: that ends the history, and is one message with its continuation;
- each call has one result, in the order of the calls, and no result lacks its call;
- call ids are unique, and ids and names fit the vendor's pattern;
- no message is empty, nor is any text but one with a vendor's data, and neighbouring user messages are one;
- a file that the vendor would refuse is a note that says so, or in new input an error;
- a text file that the vendor does not take is text, and a file that a model made is shown to it by the user;
- a vendor's own data (thinking, signatures, its tools' blocks) is there only for the model that it came from;
- thinking that came between tags is text again;
- an unfinished answer that nobody replied to is left out, so that the model starts it again.

The stored messages are never changed, and repairing twice changes nothing.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..._base.json import to_json
from ..._base.limits import MB
from .._errors import ProviderError
from .._messages import (
    UNFINISHED,
    AssistantMessage,
    Block,
    File,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    is_text,
    text_of,
)
from .._reply.think_tags import as_written

_NO_RESULT = {"error": "The call was interrupted, and has no result.", "reason": "interrupted"}
_NOT_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class Rules(Struct, frozen=True, kw_only=True):
    """What a vendor accepts in a history. nessi repairs the messages to fit before it sends them."""

    call_id: str = r"[a-zA-Z0-9_-]{1,40}"
    """A pattern for call ids. Ids that do not fit become nine hex digits, so it must admit those."""
    media_types: tuple[str, ...] = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
    """The types of file that the vendor takes."""
    image_limit: int | None = None
    """The most characters of base64 in one image."""
    file_limit: int | None = None
    """The most characters of base64 in any other file, and in an image if there is no `image_limit`."""
    url_types: tuple[str, ...] = ()
    """Prefixes of the media types that the vendor fetches by URL, such as "image/"."""
    url_schemes: tuple[str, ...] = ("https", "http")
    takes_own_files: bool = False
    """Whether a file that the model made goes back in the model's message. Otherwise the user shows it."""


class Round(Struct, gc=False):
    """An assistant message and what answers it, repaired. An adapter encodes a history one round at a time."""

    blocks: Sequence[Block]
    """The blocks of the assistant's message. Only the first round has none."""
    results: list[ToolResultMessage]
    """One result for each call in `blocks`, in the same order."""
    user: list[Text | File]
    """What the user says next."""


class Repairer:
    """Repairs a growing history, looking at each finished round once."""

    def __init__(self, rules: Rules, origin: str) -> None:
        self._rules = rules
        self._origin = origin
        self._id_fits: Callable[[str], Any] = re.compile(rules.call_id).fullmatch
        if not self._id_fits("0123abcde"):
            raise ValueError(f"Rules.call_id must admit nine hex digits, and {rules.call_id!r} does not.")
        self._used_ids: set[str] = set()
        self._names: dict[str, str] = {}
        # The last round, which can still grow: its blocks, and where the messages that answer them start.
        self._blocks: Sequence[Block] = []
        self._start = 0
        self._is_paused = False

    @property
    def settled(self) -> int:
        """How many messages it will not look at again."""
        return self._start

    def advance(self, messages: Sequence[Message], new_from: int) -> Iterator[Round]:
        """Yields the rounds that have finished since the last call, and then the open one. Read it to its end."""
        self._refuse_new_files(messages[new_from:])
        blocks, start, is_paused = self._blocks, self._start, self._is_paused
        results: list[ToolResultMessage] = []
        user: list[Text | File] = []
        # `type(...) is` here and below, since it is far cheaper than isinstance; these classes are final.
        for after, message in enumerate(messages[start:], start + 1):
            if type(message) is AssistantMessage:
                usable = message.content
                for block in usable:  # plain text and calls, as most messages have, need no repair
                    # A line for each class, since Python speeds up an attribute only where its class stays the same.
                    if type(block) is Text:
                        is_plain = not (block.origin or block.signature or block.extra or block.citations)
                        if is_plain and block.text and not block.text.isspace():
                            continue
                    elif type(block) is ToolCall and not (block.origin or block.signature or block.extra):
                        continue
                    usable = self._usable_blocks(message)
                    break
                if not usable or (
                    message.stop_reason in UNFINISHED and _is_abandoned(message, messages, after)
                ):
                    continue
                if is_paused and not (results or user):
                    usable = [*blocks, *usable]
                elif user and not results and len(blocks) == 1 and type(blocks[0]) is Text:  # nothing to pair
                    yield Round(blocks, results, user)
                else:
                    yield self._round(blocks, results, user)
                blocks, start = usable, after
                results, user = [], []
                is_paused = message.paused and any(block.origin for block in usable)
            elif type(message) is ToolResultMessage:
                results.append(message)
            elif type(message) is UserMessage:
                for part in message.content:
                    if type(part) is Text and part.text and not part.text.isspace():
                        user.append(part)
                    else:
                        user += self._usable_part(part)
        last = self._round(blocks, results, user)
        if is_paused and not user:
            last.user = []
        self._blocks, self._start, self._is_paused = blocks, start, is_paused
        for result in last.results:
            self._used_ids.discard(result.call_id)
        yield last

    def _usable_part(self, part: Part) -> list[Text | File]:
        if isinstance(part, File):
            if self._goes_as_text(part):
                return [Text(_as_text(part))]
            return [Text(_left_out(why)) if (why := self._why_refused(part)) else part]
        text = part if isinstance(part, str) else part.text
        return [Text(text)] if text.strip() else []

    def _usable_blocks(self, message: AssistantMessage) -> list[Block]:
        """The blocks that may go back to this model. Empty if the message says nothing."""
        blocks: list[Block] = []
        says_something = has_tags = has_seams = False
        for block in message.content:
            if type(block) is Text:
                if block.text and not block.text.isspace():
                    says_something = True
                    if block.citations:
                        has_seams = True
                elif not (has_seams or (block.signature and block.origin == self._origin)):
                    continue
            elif type(block) is ToolCall or block.type == "file":
                says_something = True
            elif block.origin != self._origin:
                if block.type == "vendor":
                    blocks.append(Text("\n\n"))
                    has_seams = True
                continue
            elif block.type == "vendor":
                says_something = says_something or message.stop_reason not in UNFINISHED
            elif block.extra and "tags" in block.extra:
                has_tags = True
            if (block.origin or block.signature or block.extra) and block.origin != self._origin:
                block = replace(block, signature=None, extra=None, origin=None)
            blocks.append(block)
        if has_seams:
            blocks = _joined(blocks)
        return [] if not says_something else as_written(blocks) if has_tags else blocks

    def _round(
        self, blocks: Sequence[Block], stored: list[ToolResultMessage], user: list[Text | File]
    ) -> Round:
        """Pairs each call with its result, and gives both an id and a name that the vendor takes."""
        used_ids = self._used_ids
        if len(blocks) == 1 == len(stored) and type(call := blocks[0]) is ToolCall:  # most need no change
            call_id, name, result = call.id, call.name, stored[0]
            is_paired = call_id == result.call_id and name == result.name == self._names.get(name)
            if is_paired and not (result.files or call_id in used_ids) and self._id_fits(call_id):
                used_ids.add(call_id)
                return Round(blocks, stored, user)
        repaired, results = [], []
        made: tuple[Text | File, ...] = ()
        for block in blocks:
            if type(block) is ToolCall:
                call_id = block.id
                result = (
                    stored.pop(0) if stored and stored[0].call_id == call_id else _take_result(block, stored)
                )
                if call_id in used_ids or not self._id_fits(call_id):
                    call_id = self._wire_id(call_id)
                used_ids.add(call_id)
                name = self._names.get(block.name) or self._wire_name(block.name)
                if call_id != block.id or name != block.name:
                    block = replace(block, id=call_id, name=name)
                if call_id != result.call_id or name != result.name:
                    result = replace(result, call_id=call_id, name=name)
                results.append(self._with_usable_files(result) if result.files else result)
            elif type(block) is File and not (block.origin and self._rules.takes_own_files):
                made += Text("The file that you made:"), *self._usable_part(block)
                block = Text(f"[I made a file of type {block.media_type} here.]")
            repaired.append(block)
        user = user if user or results else [Text("Continue.")]
        return Round(repaired, results, [*made, *user] if made else user)

    def _with_usable_files(self, result: ToolResultMessage) -> ToolResultMessage:
        if texts := [_as_text(file) for file in result.files if self._goes_as_text(file)]:
            others = [file for file in result.files if not self._goes_as_text(file)]
            result = replace(result, result={"result": result.result, "files": texts}, files=others)
        return with_notes(result, self._why_refused)

    def _goes_as_text(self, file: File) -> bool:
        return bool(file.data) and is_text(file.media_type) and file.media_type not in self._rules.media_types

    def _wire_id(self, call_id: str) -> str:
        """An unused id that fits. It is derived, not random, so that every request has the same one."""
        while call_id in self._used_ids or not self._id_fits(call_id):
            call_id = hashlib.sha256(ascii((call_id, len(self._used_ids))).encode()).hexdigest()[:9]
        return call_id

    def _wire_name(self, name: str) -> str:
        return self._names.setdefault(name, _NOT_IN_NAME.sub("_", name)[:64] or "_")

    def _why_refused(self, file: File) -> str | None:
        rules, kind = self._rules, file.media_type
        if self._goes_as_text(file):
            return None
        if file.url and not (kind.startswith(rules.url_types) and kind in rules.media_types):
            return f"a file of type {kind} by URL; this provider does not fetch those, and nor does nessi"
        if file.url:
            scheme = file.url.partition(":")[0].lower()
            return (
                None
                if scheme in rules.url_schemes
                else f"a {scheme}:// URL, which this provider cannot fetch"
            )
        if kind not in rules.media_types:
            return f"a file of type {kind}; this provider takes {', '.join(rules.media_types) or 'no files'}"
        limit = (rules.image_limit if kind.startswith("image/") else None) or rules.file_limit
        if limit and len(file.data) > limit:
            return f"a file of type {kind} that is larger than this provider's {limit * 0.75 / MB:.3g} MB"
        return None if file.data else f"an empty file of type {kind}"

    def _refuse_new_files(self, messages: Sequence[Message]) -> None:
        """Only the newest input is refused: an older file would make every later request fail."""
        for message in messages:
            for part in message.content if isinstance(message, UserMessage) else ():
                if isinstance(part, File) and (why := self._why_refused(part)):
                    raise ProviderError(f"cannot send {why}", reason="unsupported_file")


def _joined(blocks: list[Block]) -> list[Block]:
    """Text that citations or a vendor's steps have split is one again, unless it has data to take back."""
    joined: list[Block] = []
    blank = ""
    for block in blocks:
        last = joined[-1] if joined else None
        if type(block) is Text and not block.origin:
            block = Text(block.text)
        if type(block) is not Text:
            joined.append(block)
        elif not (block.text.strip() or block.signature):
            blank = block.text or blank
            continue
        elif type(last) is not Text:
            joined.append(block)
        elif last.origin or block.origin:
            joined.append(replace(block, text=blank + block.text))
        else:
            joined[-1] = Text(last.text + blank + block.text)
        blank = ""
    return joined


def _as_text(file: File) -> str:
    return f"<file name={to_json(file.filename or file.media_type)}>\n{text_of(file)}\n</file>"


def _take_result(call: ToolCall, stored: list[ToolResultMessage]) -> ToolResultMessage:
    """Where calls ran in parallel, or one has no result."""
    for position, result in enumerate(stored):
        if result.call_id == call.id:
            return stored.pop(position)
    return ToolResultMessage(call.id, call.name, _NO_RESULT, True)


def _is_abandoned(message: AssistantMessage, messages: Sequence[Message], after: int) -> bool:
    is_unanswered = after == len(messages) or isinstance(messages[after], AssistantMessage)
    return is_unanswered and not message.tool_calls


def with_notes[M: UserMessage | ToolResultMessage](
    message: M, why_refused: Callable[[File], str | None]
) -> M:
    """The message with a note in place of each file that is refused."""
    if isinstance(message, UserMessage):
        content = [
            Text(_left_out(why)) if isinstance(part, File) and (why := why_refused(part)) else part
            for part in message.content
        ]
        return replace(message, content=content)
    notes = [_left_out(why) for file in message.files if (why := why_refused(file))]
    if not notes:
        return message
    files = [file for file in message.files if not why_refused(file)]
    return replace(message, result={"result": message.result, "notes": notes}, files=files)


def _left_out(why: str) -> str:
    return f"[A file is left out here: {why}.]"


def repair(messages: Sequence[Message], rules: Rules = Rules(), origin: str = "") -> list[Message]:  # noqa: B008
    """A copy of `messages` that a vendor accepts. Use it in a provider that is not an `HttpProvider`.

    Args:
        messages: The history. A file in the last message that the vendor cannot take raises `ProviderError`.
        rules: What the vendor accepts.
        origin: The "name:model" that is asked. Only its own thinking and signatures are kept.
    """
    return list(_flatten(Repairer(rules, origin).advance(messages, len(messages) - 1)))


def _flatten(rounds: Iterable[Round]) -> Iterator[Message]:
    for round in rounds:
        if round.blocks:
            yield AssistantMessage(round.blocks, paused=not (round.results or round.user))
        yield from round.results
        if round.user:
            yield UserMessage(round.user)
