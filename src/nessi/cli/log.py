"""`nessi log`."""

from collections.abc import Iterator
from pathlib import Path

import click

import nessi

from . import _words
from ._plain import lines, plain, shortened, visible
from ._setup import EXISTING_FILE, entered, mistakes
from ._terminal import Terminal, console

_UNFINISHED = {None: "running or cut off", "paused": "paused", "aborted": "stopped"}


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--conversation", metavar="ID", help="Show only this one.")
@click.option("--full", is_flag=True, help="Show thinking, and calls and results at full length.")
@click.option("--json", "as_json", is_flag=True, help="Write one loop a line.")
def log(file: Path, conversation: str | None, full: bool, as_json: bool) -> None:
    """Show stored conversations, with tokens and timing."""
    from nessi.stores import SQLite

    terminal = Terminal(as_json=as_json)
    with mistakes(), entered(SQLite(file, read_only=True)) as database:
        sessions = sorted(nessi.wait(database.sessions()), key=lambda each: each.updated_at)
        chosen = [each for each in sessions if conversation in (None, each.id)]
        if conversation is not None and not chosen:
            latest = ", ".join(repr(each.id) for each in sessions[-10:]) or "none"
            raise click.ClickException(f"{file} has no conversation {conversation!r}. The latest: {latest}.")
        if not chosen:
            terminal.note(f"{file} holds no conversations.")
        screen = console() if terminal.shows_output else None
        for session in chosen:
            snapshot = nessi.wait(database.session(session.id).snapshot())
            if as_json:
                for loop in snapshot.loops:
                    terminal.print(plain(nessi.to_json({"conversation": session.id, "loop": loop})))
                continue
            title = f"== {visible(session.id)} ({session.updated_at.astimezone():%Y-%m-%d %H:%M})"
            for text, style in [(title, "bold"), *_conversation(snapshot, full)]:
                if screen:
                    screen.out(text, style=style)
                else:
                    terminal.print(text)


def _conversation(snapshot: nessi.Snapshot, full: bool) -> Iterator[tuple[str, str]]:
    """Lines with their styles."""
    loops = snapshot.loops
    for message in snapshot.imported:
        yield from _message(message, full)
    for loop in loops:
        for message in loop.messages:
            yield from _message(message, full)
        for issue in loop.aggregate.issues:
            if issue.reason == "left_out":
                yield f".. {visible(issue.message)}", "yellow"
            elif not issue.call_id:
                yield f"!! {visible(issue.message)}", "red"
        ending = "" if loop.reason == "stop" else f" | {_UNFINISHED.get(loop.reason, loop.reason)}"
        yield f"{_words.totals(loop.aggregate)}{ending}\n", "dim"
    if len(loops) > 1:
        yield f"In all: {_words.totals(sum((each.aggregate for each in loops), nessi.Aggregate()))}\n", "bold"


def _message(message: nessi.Message, full: bool) -> Iterator[tuple[str, str]]:
    if isinstance(message, nessi.ToolResultMessage):
        result = _words.result(message.name, message.result, message.is_error)
        yield _line(result, full), "red" if message.is_error else "dim"
        return
    for part in message.content:
        match part:
            case str(text) | nessi.Text(text=text):
                yield _spoken(message.role, text), "green" if message.role == "user" else ""
            case nessi.File():
                yield _line(f"user: [{part.filename or 'file'}, {part.media_type}]", full), "green"
            case nessi.Thinking() if full:
                yield _spoken("thinking", part.thinking), "dim"
            case nessi.ToolCall():
                yield _line(_words.call(part.name, part.args), full), "cyan"


def _spoken(speaker: str, text: str) -> str:
    """Further lines are indented, so that none can pass for another speaker's."""
    return f"{speaker}: " + lines(text).rstrip("\n").replace("\n", "\n  ")


def _line(text: str, full: bool) -> str:
    return visible(text) if full else shortened(text)
