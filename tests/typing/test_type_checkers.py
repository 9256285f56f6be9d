"""mypy and pyright report the marked lines of program.py, and no others."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import nessi
from tests.support.outside import program

PROGRAM = Path(__file__).with_name("program.py")
WRONG = {
    number for number, line in enumerate(PROGRAM.read_text().splitlines(), 1) if line.endswith("# wrong")
}
SOURCE = str(Path(nessi.__file__).parents[1])


def output_of(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def test_mypy_knows_deps_and_output():
    pytest.importorskip("mypy")
    found = {} if "site-packages" in SOURCE else {"MYPYPATH": SOURCE}
    report = output_of(sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", PROGRAM, **found)
    assert {int(line) for line in re.findall(r"program\.py:(\d+): error", report)} == WRONG, report


def test_pyright_knows_deps_and_output():
    # Its own launcher may download Node.js or a newer version, so the bundled script is run directly.
    spec = find_spec("pyright")
    script = spec and Path(spec.origin).with_name("dist") / "index.js"
    if not (script and script.exists()):
        pytest.skip("needs pyright: run `pip install pyright`")
    report = output_of(program("node"), script, "--outputjson", "--pythonpath", sys.executable, PROGRAM)
    errors = [each for each in json.loads(report)["generalDiagnostics"] if each["severity"] == "error"]
    assert {each["range"]["start"]["line"] + 1 for each in errors} == WRONG, report
