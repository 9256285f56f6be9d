"""A stored conversation as lines with their styles. No message can fake another speaker's line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import nessi

from . import _words
from ._plain import lines, shortened, visible

type Lines = Iterator[tuple[str, str]]

_UNFINISHED = {None: "running or cut off", "paused": "paused", "aborted": "stopped"}


def transcript(snapshot: nessi.Snapshot, full: bool) -> Lines:
    writer, loops = _Writer(snapshot, full), snapshot.loops
    yield from writer.messages(snapshot, snapshot.imported)
    for loop in loops:
        yield from writer.loop(snapshot, loop)
        ending = "" if loop.reason == "stop" else f" | {_UNFINISHED.get(loop.reason, loop.reason)}"
        yield f"{_words.totals(loop.aggregate)}{ending}\n", "dim"
    if len(loops) > 1:
        yield f"In all: {_words.totals(sum((each.aggregate for each in loops), nessi.Aggregate()))}\n", "bold"


class _Writer:
    def __init__(self, outermost: nessi.Snapshot, full: bool) -> None:
        self._full = full
        self._exchanges: dict[str, list[str]] = defaultdict(list)
        for approval in outermost.approvals:
            self._add_exchange(approval.request, _words.verdict(approval.request.name, approval.answer))
        for request in outermost.pending:
            self._add_exchange(request, _words.waiting(request))

    def _add_exchange(self, request: nessi.ToolActionRequest, text: str) -> None:
        self._exchanges[request.call_id].append(text)
        if (asking_call := request.call_id.rpartition("_q")[0]) and request.kind != "approval":
            self._exchanges[asking_call].append(text)  # a question's id begins with that of its call

    def loop(self, snapshot: nessi.Snapshot, loop: nessi.StoredLoop, asker: str = "") -> Lines:
        yield from self.messages(snapshot, loop.messages, asker)
        for call in snapshot.calls if loop.loop_id == snapshot.loop_id else ():
            if not call.via:
                yield from self._during(snapshot, call.call_id)
        for issue in loop.aggregate.issues:
            if issue.reason == "left_out":
                yield f".. {visible(issue.message)}", "yellow"
            elif not issue.call_id and issue.reason != "corrected":
                yield f"!! {visible(issue.message)}", "red"

    def messages(self, snapshot: nessi.Snapshot, messages: Sequence[nessi.Message], asker: str = "") -> Lines:
        """`asker` stands for the user, in a sub-agent's conversation."""
        replies = [each for each in messages if isinstance(each, nessi.AssistantMessage)]
        agents = {snapshot.agent_id, *(each.agent_id for each in replies)}
        hand_overs = {_words.TRANSFER + id: id for id in agents if id}
        caller = None
        for message in messages:
            if isinstance(message, nessi.ToolResultMessage):
                yield from self._during(snapshot, message.call_id)
                if message.name in hand_overs and not message.is_error:
                    yield visible(_words.hand_over(caller, hand_overs[message.name])), "magenta"
                else:
                    result = _words.result(message.name, message.result, message.is_error)
                    yield self._line(result), "red" if message.is_error else "dim"
                continue
            speaker = visible(_words.speaker(message))
            if isinstance(message, nessi.AssistantMessage):
                caller = message.agent_id
                yield from self._parts(speaker, "", _joined(message.content), hand_overs)
                yield from ((visible(each), "dim") for each in _words.sources(message.citations))
            elif message.correction:
                yield from self._parts(speaker, "yellow", message.content, hand_overs)
            else:
                yield from self._parts(asker or speaker, "green", message.content, hand_overs)

    def _parts(
        self, speaker: str, style: str, parts: Sequence[str | nessi.Block], hand_overs: dict[str, str]
    ) -> Lines:
        for part in parts:
            match part:
                case str(text) | nessi.Text(text=text):
                    yield _spoken(speaker, text), style
                case nessi.File():
                    yield self._line(f"{speaker}: {_words.file(part)}"), style
                case nessi.Thinking() if self._full:
                    yield _spoken("thinking", part.thinking), "dim"
                case nessi.ToolCall() if part.args or part.name not in hand_overs:
                    yield self._line(_words.call(part.name, part.args)), "cyan"
                case nessi.VendorBlock():
                    yield self._line(_words.vendor_step(part)), "dim"

    def _during(self, snapshot: nessi.Snapshot, call_id: str) -> Lines:
        """What happened between a call and its result. An edit is never shortened, since it is what ran."""
        yield from ((visible(text), "yellow") for text in self._exchanges.get(call_id, ()))
        for inner in snapshot.sub_agents(call_id):
            for loop in inner.loops:
                for text, style in self.loop(inner, loop, "task"):
                    yield "| " + text.replace("\n", "\n| "), style

    def _line(self, text: str) -> str:
        return visible(text) if self._full else shortened(text)


def _joined(blocks: Sequence[nessi.Block]) -> list[nessi.Block]:
    """Vendors cut a sentence into blocks where a citation begins or ends."""
    joined: list[nessi.Block] = []
    for block in blocks:
        last = joined[-1] if joined else None
        if isinstance(block, nessi.Text) and isinstance(last, nessi.Text):
            joined[-1] = nessi.Text(last.text + block.text)
        else:
            joined.append(block)
    return joined


def _spoken(speaker: str, text: str) -> str:
    """Further lines are indented, so that none can look like the start of a message."""
    return f"{speaker}: " + lines(text).rstrip("\n").replace("\n", "\n  ")
