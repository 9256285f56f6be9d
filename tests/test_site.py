"""Each check of the docs site can fail. `.ci/run` builds the real site; this builds a damaged copy."""

import shutil
import subprocess
import sys

import pytest

from tests.support.outside import ROOT

pytest.importorskip("zensical", reason='needs the docs extra: pip install ".[docs]"')

DAMAGE = {
    "README.md": """
[a](docs/nowhere.md) [b](docs/loop.md#nowhere) [c](pyproject.toml) ![d](https://example.com/badge.svg)
""",
    "docs/stray.md": "# Stray\n",
    "src/nessi/otel.py": '''
__all__ += ["Half", "Bare"]

Bare = int


class _Base:
    def inherited(self): ...


class Half(_Base):
    """Only the class has one."""

    def method(self): ...

    @property
    def size(self): ...

    def linked(self):
        """See [nowhere](#no-such-heading)."""
''',
    "src/nessi/__init__.py": '''
__all__ += ["unlisted", "Listed"]


def unlisted():
    """It has a docstring."""


class Listed:
    """So has this."""

    def hidden(self):
        """And this."""
''',
    "docs/reference/errors.md": "::: nessi.Listed\n    options: {members: no}\n",
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    copy = tmp_path_factory.mktemp("clone")
    for name in (".ci", "docs", "src"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("README.md", "CHANGELOG.md", "zensical.toml", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    for name, text in DAMAGE.items():
        with (copy / name).open("a", encoding="utf-8") as file:
            file.write(text)
    return subprocess.run([sys.executable, copy / ".ci" / "docs.py"], capture_output=True, text=True)


@pytest.mark.parametrize(
    "fault",
    [
        "the link docs/nowhere.html leads to nothing",
        "the link pyproject.toml leads to nothing",
        "the anchor of docs/loop.html#nowhere does not exist",
        "no-such-heading does not exist",
        "loads https://example.com/badge.svg from another host",
        "docs/stray.md: is not in the nav",
        "nessi.otel.Bare has no docstring",
        "Half.method has no docstring",
        "Half.size has no docstring",
        "_Base.inherited has no docstring",
        "nessi.unlisted is missing from docs/reference",
        "nessi.Listed.hidden is missing from docs/reference",
    ],
)
def test_the_build_fails_on(build, fault):
    assert build.returncode == 1
    assert fault in build.stdout
