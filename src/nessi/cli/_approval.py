"""Asks the person at the terminal what a tool call waits for."""

import getpass
import json
import shutil
import sys

import nessi

from ._plain import visible
from ._terminal import Terminal


def ask(terminal: Terminal, request: nessi.ToolActionRequest) -> nessi.Answer:
    """Raises `EOFError` if the person leaves the question open."""
    name, is_client = visible(request.name), request.kind == "client_tool"
    shown = [visible(line) for line in json.dumps(request.args, ensure_ascii=False, indent=2).split("\n")]
    if request.message:
        shown.append(f"It asks: {visible(request.message)}")
    asker = (
        f", called by {request.agent_id}," if request.via or request.agent_id not in (None, "main") else ""
    )
    need = "its result from you" if is_client else "your approval"
    role = f" as {request.approver}" if request.approver else ""
    terminal.note(f"{name}{visible(asker)} needs {need}{visible(role)}:", "bold yellow")
    terminal.note("\n".join(shown), "")
    columns, rows = shutil.get_terminal_size()
    if (height := sum(_width(line) // columns + 1 for line in shown)) > rows - 2:
        terminal.note(f"The arguments take about {height:,} lines: scroll up to read them all.", "yellow")
    _drop_typed_ahead()
    if is_client:
        return nessi.ToolResult(request.call_id, _value(terminal.ask("Result, as JSON or text: ")))
    while True:
        reply, _, reason = terminal.ask(f"Allow {name}? [y/N] ").strip().partition(" ")
        if reply.lower() in ("y", "yes") and not reason:
            return nessi.ApprovalResponse(request.call_id, True, by=_user())
        if reply.lower().rstrip(",") in ("", "n", "no"):
            return nessi.ApprovalResponse(request.call_id, False, reason.strip() or None, by=_user())
        terminal.note("Type y, or n and any reason for the model. Ctrl-D leaves the question open.")


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):  # an account without a name, as in many containers
        return None


def _width(line: str) -> int:
    from rich.cells import cell_len

    return cell_len(line)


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
