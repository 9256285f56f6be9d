"""Runs the loops of a chat.

The main thread reads events and the keyboard, while the loop runs on nessi's own thread. So a prompt
holds up no tool or MCP server, and a slow reader of the output trips no timeout.
"""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FrameType

import click

import nessi
from nessi.ai import Part

from . import _approval, _words
from ._display import Display, JsonDisplay
from ._plain import visible
from ._setup import lacking_tool, mistakes
from ._terminal import Terminal

PAUSED, INTERRUPTED = 3, 130
_STATUS = {"stop": 0, "paused": PAUSED, "aborted": INTERRUPTED}


@dataclass
class Chat:
    agent: nessi.Agent
    store: nessi.Store
    terminal: Terminal
    allowed: Sequence[str]
    as_json: bool
    is_kept: bool

    def send(self, parts: Sequence[Part]) -> int:
        """Answer one message, and return the exit status."""
        if pending := nessi.wait(self.store.state()).pending:
            self.terminal.brief(f"The new message drops what was waiting: {_names(pending)}.", "yellow")
        return self._run(self.agent.run(parts, store=self.store))

    def resume(self) -> int:
        """Finish the latest loop, and return the exit status."""
        snapshot = nessi.wait(self.store.snapshot())
        if not snapshot.loops or snapshot.loops[-1].final:
            raise click.UsageError("There is no prompt, and nothing in this conversation is left to finish.")
        self._require_tools(snapshot)
        for call in () if self.as_json else snapshot.calls:  # answered elsewhere
            if isinstance(call.answer, nessi.ApprovalResponse):
                self.terminal.note(visible(_words.verdict(call.name, call.answer)), "yellow")
        with mistakes():  # such as another agent than the one whose call is open
            return self._run(self.agent.run(store=self.store))

    def _require_tools(self, snapshot: nessi.Snapshot) -> None:
        """Without its tool, a call that waits for a person or has their answer would be closed as a failure."""
        names = {call.call_id: call.name for call in snapshot.calls}
        for call in snapshot.calls:
            path = [*(names[id] for id in call.via), call.name]
            if call.state in ("asked", "answered") and (name := lacking_tool(self.agent, path)):
                raise click.ClickException(
                    f"A call of {name} is waiting, but there is no such tool now. "
                    "Pass the same --tools, --agent or --mcp as before."
                )

    def converse(self, attachments: Sequence[Part]) -> int:
        """Take messages from the keyboard until Ctrl-D. The attachments go with the first."""
        history = [each for each in nessi.wait(self.store.messages()) if not _is_correction(each)]
        _edit_lines([message.text for message in history if isinstance(message, nessi.UserMessage)])
        provider = self.agent.provider
        self.terminal.note(f"{provider.name}:{provider.model}. Ctrl-C stops a reply, Ctrl-D leaves.")
        if history:
            self._recall(history)
        status = self.resume() if nessi.wait(self.store.state()).pending else 0
        while status != PAUSED and (text := self._next_message()):
            try:
                status, attachments = self.send([*attachments, text]), ()
            except nessi.SessionBusy as error:
                self.terminal.note(f"Error: {error} Your message was not sent.", "red")
        return PAUSED if status == PAUSED else 0

    def _recall(self, history: Sequence[nessi.Message]) -> None:
        self.terminal.note(f"Continuing after {_words.count(len(history), 'message')}.")
        spoken = [each for each in history if not isinstance(each, nessi.ToolResultMessage) and each.text]
        for message in spoken[-2:]:
            self.terminal.brief(f"{_words.speaker(message)}: {' '.join(message.text.split())}")

    def _next_message(self) -> str | None:
        while True:
            try:
                text = self.terminal.ask("> ")
            except KeyboardInterrupt:
                continue
            except EOFError:
                return None
            if text.strip():
                return None if text.strip() in ("/exit", "/quit") else text

    def _run(self, loop: nessi.Loop) -> int:
        display = (JsonDisplay if self.as_json else Display)(self.terminal, self.agent)
        status, is_pausing, broken_off = 1, False, None
        with _ctrl_c_aborts(loop):
            for event in _flushing(loop, self.terminal):
                display.show(event)
                if isinstance(event, nessi.ToolActionRequest) and not is_pausing:
                    is_pausing = not self._answer(loop, event)
                elif isinstance(event, nessi.Retry) and not display.can_start_over:
                    broken_off = event.issue
                    loop.abort()
                elif isinstance(event, nessi.LoopEnd):
                    status = _STATUS.get(event.reason, 1)
                    if event.reason == "paused":
                        self._explain_pause(event.pending)
        if broken_off:
            self.terminal.note(
                f"Error: The reply broke off after part was written. {broken_off.message}", "red"
            )
        return 1 if broken_off else status

    def _answer(self, loop: nessi.Loop, request: nessi.ToolActionRequest) -> bool:
        """False if the request stays open, and the loop is to end."""
        pattern = next((each for each in self.allowed if fnmatchcase(request.name, each)), None)
        if request.kind != "client_tool" and pattern is not None:
            answer = nessi.ApprovalResponse(request.call_id, True, by=f"--allow {pattern}")
            if not self.as_json:
                self.terminal.brief("  " * len(request.via) + _words.verdict(request.name, answer))
            return loop.push(answer)
        if self.terminal.can_ask:
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                return loop.push(_approval.ask(self.terminal, request))
            except KeyboardInterrupt:
                loop.abort()
                return False
            except EOFError:
                pass
            finally:
                signal.signal(signal.SIGINT, previous)
        loop.pause()
        return False

    def _explain_pause(self, pending: Sequence[nessi.ToolActionRequest]) -> None:
        way_on = (
            "Run this command again without a prompt, in a terminal or with --allow TOOL."
            if self.is_kept
            else "Answer in a terminal, pass --allow TOOL, or keep the question for later with --session FILE."
        )
        self.terminal.note(f"Paused: no answer for {_names(pending) or 'a tool'}. {way_on}", "yellow")


def _flushing(loop: nessi.Loop, terminal: Terminal) -> Iterator[nessi.Event]:
    for batch in loop.batches():
        yield from batch
        terminal.flush()


def _is_correction(message: nessi.Message) -> bool:
    return isinstance(message, nessi.UserMessage) and message.correction


def _names(requests: Sequence[nessi.ToolActionRequest]) -> str:
    return ", ".join(request.name for request in requests)


@contextmanager
def _ctrl_c_aborts(loop: nessi.Loop) -> Iterator[None]:
    """Another Ctrl-C, a second or more later, kills a process whose tool will not let go."""
    presses: list[float] = []

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        presses.append(time.monotonic())
        if presses[-1] - presses[0] > 1:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        loop.abort()

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _edit_lines(earlier: Sequence[str]) -> None:
    with suppress(ImportError):  # Windows' console edits lines by itself
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
        for text in earlier:
            if text.isprintable():
                readline.add_history(text)
