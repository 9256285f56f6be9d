"""Answers what a loop's tool calls wait for: by `--allow`, or by asking the person at the terminal."""

import getpass
import json
import shutil
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import click

import nessi

from . import _words
from ._plain import visible
from ._signals import ctrl_c_raises
from ._terminal import Terminal


class Answerer:
    """Use one for each loop. Once a request gets no answer, the loop is ending, and nothing more is asked."""

    def __init__(self, loop: nessi.Loop, terminal: Terminal, allowed: Sequence[str], *, quiet: bool) -> None:
        self._loop = loop
        self._terminal = terminal
        self._allowed = allowed
        self._quiet = quiet
        self._is_ending = False
        self._edited: dict[str | None, _Question] = {}  # by call id, in case the tool refuses the edit

    def answer(self, request: nessi.ToolActionRequest) -> None:
        # After a refused edit the loop may repeat the request, which `ask_again` has dealt with.
        if self._is_ending or (request.kind == "approval" and request.call_id in self._edited):
            return
        pattern = next((each for each in self._allowed if fnmatchcase(request.name, each)), None)
        if request.kind != "client_tool" and pattern is not None:
            answer = nessi.ApprovalResponse(request.call_id, True, by=f"--allow {pattern}")
            if not self._quiet:
                self._terminal.brief("  " * len(request.via) + _words.verdict(request.name, answer))
            self._is_ending = not self._loop.push(answer)
        elif self._terminal.can_ask:
            self._ask(_Question(self._terminal, request))
        else:
            self._is_ending = True
            self._loop.pause()

    def ask_again(self, issue: nessi.Issue) -> None:
        """Call this for each issue. It asks again if the tool refused the arguments that were edited here."""
        if question := self._edited.get(issue.call_id):
            if issue.reason == "invalid_edit" and not self._is_ending:
                self._ask(question)
            elif issue.reason == "unmatched_answer":  # somebody else was first, so a repeat is news
                del self._edited[issue.call_id]

    def _ask(self, question: _Question) -> None:
        try:
            with ctrl_c_raises():
                answer = question.ask()
        except KeyboardInterrupt:
            self._is_ending = True
            self._loop.abort()
        except EOFError:
            self._is_ending = True
            self._loop.pause()
        else:
            if isinstance(answer, nessi.ApprovalResponse) and answer.args is not None:
                self._edited[answer.call_id] = question
            self._is_ending = not self._loop.push(answer)


class _Question:
    """A yes always approves the arguments that were shown last."""

    def __init__(self, terminal: Terminal, request: nessi.ToolActionRequest) -> None:
        self._terminal = terminal
        self._request = request
        self._draft = ""  # what the editor saved last, so that a mistake does not lose the work

    def ask(self) -> nessi.Answer:
        """Raises `EOFError` if the person leaves the question open."""
        terminal, request = self._terminal, self._request
        self._show(None)
        if request.kind == "client_tool":
            return nessi.ToolResult(request.call_id, _value(terminal.ask("Result, as JSON or text: ")))
        can_edit, edited = request.kind == "approval", None
        while True:
            typed = terminal.ask(f"Allow {visible(request.name)}? [y/N{'/edit' * can_edit}] ")
            reply, _, reason = typed.strip().partition(" ")
            if reply.lower() in ("y", "yes") and not reason:
                return nessi.ApprovalResponse(request.call_id, True, args=edited, by=_user())
            if reply.lower().rstrip(",") in ("", "n", "no"):
                return nessi.ApprovalResponse(request.call_id, False, reason.strip() or None, by=_user())
            if reply.lower() in ("e", "edit") and can_edit:
                edited = self._edit(edited)
                self._show(edited)
            else:
                terminal.note(
                    f"Type y, {'e to edit the arguments, ' * can_edit}or n and any reason for the model. "
                    "Ctrl-D leaves the question open."
                )

    def _edit(self, previous: dict[str, Any] | None) -> dict[str, Any] | None:
        """The arguments from the person's editor: None if they are the model's, `previous` after a mistake."""
        original = _as_json(self._request.args)
        latest = original if previous is None else _as_json(previous)
        try:
            text = self._draft if self._draft.strip() else latest
            self._draft = click.edit(text, require_save=False, extension=".json") or ""
            args: dict[str, Any] = nessi.from_json(self._draft, dict[str, Any])
        except (ValueError, click.ClickException) as error:
            self._terminal.note(f"The edit was not taken. {error}", "red")
            return previous
        return None if _as_json(args) == original else args

    def _show(self, edited: dict[str, Any] | None) -> None:
        from rich.cells import cell_len

        terminal, request = self._terminal, self._request
        is_named = request.via or request.agent_id not in (None, "main")
        asker = f", called by {request.agent_id}," if is_named else ""
        need = "its result from you" if request.kind == "client_tool" else "your approval"
        role = f" as {request.approver}" if request.approver else ""
        version = "" if edited is None else ", with your edit"
        terminal.note(visible(f"{request.name}{asker} needs {need}{role}{version}:"), "bold yellow")
        shown = _as_json(request.args if edited is None else edited)
        if request.message:
            shown += f"\nIt asks: {visible(request.message)}"
        terminal.note(shown, "")
        columns, rows = shutil.get_terminal_size()
        if (height := sum(cell_len(line) // columns + 1 for line in shown.split("\n"))) > rows - 2:
            terminal.note(f"The arguments take about {height:,} lines: scroll up to read them all.", "yellow")
        _drop_typed_ahead()


def _as_json(args: dict[str, Any]) -> str:
    return "\n".join(map(visible, json.dumps(args, ensure_ascii=False, indent=2).split("\n")))


def _user() -> str | None:
    try:
        return getpass.getuser()
    except KeyError, OSError, ImportError:  # an account without a name, as in many containers
        return None


def _value(text: str) -> object:
    try:
        return nessi.from_json(text, object)
    except ValueError:
        return text


def _drop_typed_ahead() -> None:
    """What was typed or pasted before the question appeared is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
