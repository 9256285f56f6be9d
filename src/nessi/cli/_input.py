"""A user's message, from the prompt, standard input and attached files."""

import sys
import threading
from pathlib import Path
from typing import BinaryIO

import click

import nessi

from ._terminal import Terminal

_LIMIT_MB = 100


def attachment(path: Path) -> str | nessi.File:
    with path.open("rb") as file:
        text = _read_text(file, str(path))
    if text is None or text.startswith("%PDF-"):
        try:
            return nessi.File.from_path(path)
        except ValueError:
            raise click.ClickException(
                f"{path} is not a PNG, JPEG, GIF, WebP or PDF file, nor text in UTF-8. Save text as UTF-8."
            ) from None
    if not text:
        raise click.ClickException(f"{path} is empty.")
    return f"<file name={nessi.to_json(path.name)}>\n{text}\n</file>"


def piped_text(terminal: Terminal) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    reminder = threading.Timer(3, terminal.note, ["Waiting for the end of standard input."])
    if not sys.stdin.seekable():  # only a pipe can keep us waiting
        reminder.start()
    try:
        text = _read_text(sys.stdin.buffer, "Standard input")
    finally:
        reminder.cancel()
    if text is None:
        raise click.ClickException("Standard input is not text in UTF-8. Attach an image or PDF with --file.")
    return text


def _read_text(file: BinaryIO, name: str) -> str | None:
    """None for anything but UTF-8. NUL gives away UTF-16 and binary files that happen to decode."""
    content = file.read(_LIMIT_MB * 2**20 + 1)
    if len(content) > _LIMIT_MB * 2**20:
        raise click.ClickException(f"{name} is larger than the limit of {_LIMIT_MB} MB.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
