"""Writes a suite's section of docs/performance.md, with what it takes to repeat the run."""

import os
import platform
import re
import sqlite3
import subprocess
from datetime import date

from .harness import PACKAGES, Harness, environment_of
from .mock import ROOT
from .suites import SUITES
from .tables import Results

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")


def with_section(page: str, suite: str, markdown: str) -> str:
    before, start, rest = page.partition(f"<!-- {suite}: generated -->\n")
    _, end, after = rest.partition(f"<!-- {suite}: end -->")
    if not end:
        raise ValueError(f"{PAGE} has lost the markers around the tables of {suite}.")
    return f"{before}{start}\n{markdown}\n\n{end}{after}"


def provenance(suite: str, results: Results, rounds: int, load: float, harness: Harness) -> str:
    runners = {entry.runner for case in SUITES[suite].values() for entry in case.entries.values()}
    pins = {pin for runner in runners for pin in PACKAGES[environment_of(runner)] if "==" in pin}
    versions = sorted({re.sub(r"(\[.*\])?==", " ", pin) for pin in pins})
    if suite in ("stores", "reopening"):
        server = _output(harness.postgres.programs / "postgres", "--version").split()[2]
        versions += [f"SQLite {sqlite3.sqlite_version}", f"PostgreSQL {server}"]
    sizes = [len(samples) for entries in results.values() for samples in entries.values()]
    counts = " to ".join(map(str, sorted({min(sizes), max(sizes)})))
    disturbed = [
        f"{label} on `{name}`"
        for name, entries in results.items()
        for label, samples in entries.items()
        if samples.is_disturbed
    ]
    if disturbed:
        counts += f". Too high, since they had only a slowed core: {', '.join(disturbed)}"
    commit = _output("git", "describe", "--always") or "an unknown commit"
    return (
        f"Measured on {date.today()} by `python -m benchmarks {suite} --rounds {rounds}`, on {_hardware()}, "
        f"with a load average of {load:.1f}. Samples of each entry: {counts}.\n"
        f"Python {platform.python_version()}, nessi at {commit}, {', '.join(versions)}."
    )


def _hardware() -> str:
    with open("/proc/cpuinfo") as info:
        model = re.search(r"model name\s*: (.*)", info.read())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1024**3
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else platform.machine()} with {memory:.0f} GB under Linux"


def _output(*command: object) -> str:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
