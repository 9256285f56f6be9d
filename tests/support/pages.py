"""Follows a page as its reader would: saves its files, and types its commands."""

import re
import shlex
import signal
import subprocess
import sys

FILE = re.compile(r"^```python\n(# (\w+\.py)\n.*?)^```", re.S | re.M)
CONSOLE = re.compile(r"^```console\n(.*?)^```", re.S | re.M)


def save_files(text, folder):
    """A `python` block whose first line is `# NAME.py` is a file."""
    for source, name in FILE.findall(text):
        (folder / name).write_text(source, "utf-8")


def type_commands(session, folder):
    """What a terminal shows for the `$ python ...` lines of a `console` block."""
    shown = ""
    for command in re.findall(r"^\$ (.*)", session, re.M):
        program, *arguments = shlex.split(command)
        assert program.endswith("python")
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        shown += f"$ {command}\n{done.stdout}{done.stderr}" + ("Killed\n" if done.returncode else "")
    return shown
