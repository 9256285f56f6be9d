"""Runs the loops of a chat.

The main thread reads events and the keyboard, while the loop runs on nessi's own thread. So waiting for a
person, or for a slow reader of the output, does not block tools and MCP servers or cause their timeouts.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import click

import nessi
from nessi.ai import Part

from . import _words
from ._approval import Answerer
from ._display import Display, JsonDisplay
from ._plain import visible
from ._setup import lacking_tool, mistakes
from ._signals import ctrl_c_aborts
from ._terminal import Terminal

PAUSED, INTERRUPTED = 3, 130
_STATUS = {"stop": 0, "paused": PAUSED, "aborted": INTERRUPTED}


@dataclass
class Chat:
    agent: nessi.Agent
    store: nessi.Store
    deps: object
    terminal: Terminal
    allowed: Sequence[str]
    as_json: bool
    is_kept: bool
    """Whether the store outlives the command."""

    def send(self, parts: Sequence[Part]) -> int:
        """Answer one message, and return the exit status."""
        if self.is_kept and (pending := nessi.wait(self.store.state()).pending):
            self.terminal.brief(f"The new message drops what was waiting: {_names(pending)}.", "yellow")
        return self._run(self.agent.run(parts, store=self.store, deps=self.deps))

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
            deps: Any = (
                {} if self.deps is None else {"deps": self.deps}
            )  # so that a loop which had some says so
            return self._run(self.agent.run(store=self.store, **deps))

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
        _set_up_readline([message.text for message in history if isinstance(message, nessi.UserMessage)])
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
        answerer = Answerer(loop, self.terminal, self.allowed, quiet=self.as_json)
        status, broken_off = 1, None
        with ctrl_c_aborts(loop):
            for event in self._shown(loop, display):
                if event.type == "tool_action_request":
                    answerer.answer(event)
                elif event.type == "issue":
                    answerer.ask_again(event.issue)
                elif event.type == "retry" and not display.can_start_over:
                    broken_off = event.issue
                    loop.abort()
                elif event.type == "loop_end":
                    status = _STATUS.get(event.reason, 1)
                    if event.reason == "paused":
                        self._explain_pause(event.pending)
        if broken_off:
            self.terminal.note(
                f"Error: The reply broke off after part was written. {broken_off.message}", "red"
            )
        return 1 if broken_off else status

    def _shown(self, loop: nessi.Loop, display: Display) -> Iterator[nessi.Event]:
        """Show every event, and yield all but the deltas. Those that arrive together are shown in one step."""
        for batch in loop.batches():
            for kind, events in groupby(batch, type):
                if kind is nessi.BlockDelta:
                    display.show_deltas(cast("Iterator[nessi.BlockDelta]", events))
                    continue
                for event in events:
                    display.show(event)
                    yield event
            self.terminal.flush()

    def _explain_pause(self, pending: Sequence[nessi.ToolActionRequest]) -> None:
        advice = (
            "Run this command again without a prompt, in a terminal or with --allow TOOL."
            if self.is_kept
            else "Answer in a terminal, pass --allow TOOL, or keep the question for later with --session FILE."
        )
        self.terminal.note(f"Paused: no answer for {_names(pending) or 'a tool'}. {advice}", "yellow")


def _is_correction(message: nessi.Message) -> bool:
    return isinstance(message, nessi.UserMessage) and message.correction


def _names(requests: Sequence[nessi.ToolActionRequest]) -> str:
    return ", ".join(request.name for request in requests)


def _set_up_readline(earlier: Sequence[str]) -> None:
    with suppress(ImportError):  # Windows' console edits lines by itself
        import readline

        if readline.backend == "readline":
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
        for text in earlier:
            if text.isprintable():
                readline.add_history(text)
