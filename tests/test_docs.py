"""Each page's examples run, and its links lead somewhere.

The README and the tutorial have whole files, whose commands must print what the page shows. All other
`python` blocks of a page run in order, in one namespace.
"""

import ast
import asyncio
import inspect
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import nessi
from tests.support.ollama import weather_model
from tests.support.outside import ROOT
from tests.support.pages import CONSOLE, FILE, save_files, type_commands
from tests.support.server import Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
RELEASED = sorted((ROOT / "tests" / "released").glob("*/*.md"))
WITH_FILES = [ROOT / "README.md", ROOT / "docs" / "tutorial.md"]


def snippets(page):
    blocks = BLOCK.finditer(page.read_text())
    return [block for block in blocks if not (page in WITH_FILES and FILE.match(block[0]))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES + RELEASED if snippets(page)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
async def test_examples_run(page, tmp_path, monkeypatch):
    module, text = types.ModuleType("example"), page.read_text()
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)

    async def run_blocks():
        for block in snippets(page):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            result = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
            if inspect.iscoroutine(result):
                await result

    async with Server(weather_model) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        await asyncio.to_thread(asyncio.run, run_blocks())  # sync examples would block the server


@pytest.mark.parametrize("page", WITH_FILES, ids=lambda page: page.name)
def test_commands_print_what_the_page_shows(page, tmp_path):
    text = page.read_text()
    sessions = list(CONSOLE.finditer(text))
    assert sessions
    for session in sessions:
        save_files(text[: session.start()], tmp_path)  # only those that the reader has come to
        assert type_commands(session[1], tmp_path) == session[1]


def test_the_pages_files_pass_mypy(tmp_path):
    pytest.importorskip("mypy")
    for page in WITH_FILES:
        save_files(page.read_text(), tmp_path)
    source = str(Path(nessi.__file__).parents[1])
    env = os.environ | ({} if "site-packages" in source else {"MYPYPATH": source})
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *tmp_path.glob("*.py")]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*bin/pytest$", PAGES[0].read_text(), re.M)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
