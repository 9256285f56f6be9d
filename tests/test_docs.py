"""The `python` blocks of each page run in order, in one namespace, and its links lead somewhere."""

import ast
import asyncio
import inspect
import re
import sys
import types

import pytest

from tests.support.ollama import weather_model
from tests.support.outside import ROOT
from tests.support.server import Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


RELEASED = sorted((ROOT / "tests" / "released").glob("*/*.md"))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES + RELEASED if BLOCK.search(page.read_text())],
    ids=lambda page: str(page.relative_to(ROOT)),
)
async def test_examples_run(page, tmp_path, monkeypatch):
    module, text = types.ModuleType("example"), page.read_text()
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)

    async def run_blocks():
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            result = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
            if inspect.iscoroutine(result):
                await result

    async with Server(weather_model) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        await asyncio.to_thread(asyncio.run, run_blocks())  # sync examples would block the server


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
