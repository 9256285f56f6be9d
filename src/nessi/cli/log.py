"""`nessi log`."""

from pathlib import Path

import click

import nessi

from ._plain import plain, visible
from ._setup import EXISTING_FILE, entered, mistakes
from ._terminal import Terminal, console
from ._transcript import transcript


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
            for text, style in [(title, "bold"), *transcript(snapshot, full)]:
                if screen:
                    screen.out(text, style=style)
                else:
                    terminal.print(text)
