"""Takes samples: a fresh process each, in the client's own environment, in interleaved rounds."""

import json
import os
import subprocess
import sys
import time
import tomllib
from collections.abc import Collection
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from . import cores
from .mock import ROOT, Mock
from .workloads import Workload

PACKAGES = tomllib.loads((ROOT / "benchmarks" / "environments.toml").read_text())
_SHARED_ENVIRONMENTS = {
    "responses_sdk": "openai_sdk",
    "openai_agents_stores": "openai_agents",
    "openai_agents_teams": "openai_agents",
    "pydantic_ai_agents": "pydantic_ai",
}
# A worker gets no other variables: no keys and no proxies, and nothing that reports to anyone.
_VARIABLES = {
    "PATH": os.defpath,
    "PYTHONUTF8": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "MISTRAL_SDK_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
_SECONDS_PER_ENTRY = 4
"""Times the rounds: an entry that has taken as long gets no further sample, unless it has only disturbed ones."""
_PATIENCE = 4
"""Times that: then it gets none at all."""
_WATCHES = 50  # the cores at the start, so many times as long as a worker repeats its loop


class Entry(NamedTuple):
    runner: str
    """A module of `runners`, with `:variant` if it takes one."""
    workload: Workload
    needs: str = ""
    """`tls` or `postgres`."""
    checkout: Path = ROOT
    """The clone whose nessi is measured."""

    @property
    def is_nessi(self) -> bool:
        return environment_of(self.runner) == "nessi_checkout"


class Samples(list[dict[str, float]]):
    is_disturbed = False
    """No sample had a core at full speed."""

    def median(self, figure: str = "cpu") -> float:
        return median(sample[figure] for sample in self)


class WorkerFailed(Exception):
    pass


def environment_of(runner: str) -> str:
    module = runner.partition(":")[0]
    return "nessi_checkout" if module.startswith("nessi") else _SHARED_ENVIRONMENTS.get(module, module)


class Harness(ExitStack):
    """Without `venvs`, every runner uses this interpreter. A warm worker repeats its loop for `seconds`."""

    def __init__(self, mock: Mock, venvs: Path | None, seconds: float = 0.6) -> None:
        super().__init__()
        self._mock, self._venvs, self._seconds = mock, venvs, seconds
        self._full_speed = cores.wait_for(0, _WATCHES * seconds)
        """The best reading of any core in this run."""

    def install(self, entries: Collection[Entry]) -> None:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        for name in sorted({environment_of(entry.runner) for entry in entries}):
            venv = self._venvs / name
            if not venv.exists():
                print(f"Installing {name} in {venv}", flush=True)
                subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
            install = ["pip", "install", "--compile-bytecode", "--python", venv, *PACKAGES[name]]
            subprocess.run([*uv, *install], cwd=ROOT, check=True)
        # As an installer would, so that no cold start pays for it.
        sources = {ROOT / "benchmarks", *(entry.checkout / "src" for entry in entries)}
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sources], check=True)

    @cached_property
    def postgres(self):
        import pytest

        from tests.support.postgres import Server

        try:
            return self.enter_context(Server(autovacuum="off"))  # whose transactions would be counted
        except pytest.skip.Exception as missing:
            raise WorkerFailed(f"This suite {missing}.") from None

    def python(self, runner: str, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        python = self._venvs / environment_of(runner) / "bin" / "python" if self._venvs else sys.executable
        try:
            return subprocess.run(
                [python, *arguments],
                cwd=ROOT,
                env=_VARIABLES | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=600,
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            raise WorkerFailed(f"{runner}: {type(error).__name__}\n{(error.stderr or '')[-2000:]}") from None

    def sample(self, entry: Entry) -> dict[str, float]:
        with TemporaryDirectory(prefix="nessi-benchmark-") as folder:
            trust = {"SSL_CERT_FILE": self._mock.ca_file} if entry.needs == "tls" else {}
            job = {
                "runner": entry.runner,
                "workload": entry.workload,
                "url": self._mock.tls_url if trust else self._mock.url,
                "folder": folder,
                "postgres": self.postgres.new_database() if entry.needs == "postgres" else "",
                "seconds": self._seconds,
                "full_speed": self._full_speed,
                "started": time.monotonic(),
            }
            source = {"PYTHONPATH": str(entry.checkout / "src")} if entry.is_nessi else {}
            worker = ("-m", "benchmarks.worker", json.dumps(job))
            done = self.python(entry.runner, *worker, HOME=folder, **trust, **source)
        return json.loads(done.stdout.splitlines()[-1])

    def compare(self, entries: dict[str, Entry], rounds: int) -> dict[str, Samples]:
        """Every other round runs backwards, so that a drift in the machine's speed favours nobody.

        A sample on a slowed core is taken again in a further round.
        """
        taken: dict[str, list[dict[str, float]]] = {label: [] for label in entries}
        spent, order = dict.fromkeys(entries, 0.0), list(entries)
        is_cold = any(entry.workload.method == "cold" for entry in entries.values())
        wanted = 2 * rounds - 1 if is_cold else rounds  # a cold sample is a single reading

        def good(label: str) -> list[dict[str, float]]:
            samples = taken[label]
            return (
                samples if entries[label].workload.is_paced else cores.undisturbed(samples, self._full_speed)
            )

        def needs_more(label: str) -> bool:
            count = len(good(label))
            return count < wanted and spent[label] < _SECONDS_PER_ENTRY * rounds * (1 if count else _PATIENCE)

        while due := list(filter(needs_more, order)):
            for label in due:
                started = time.monotonic()
                taken[label].append(self.sample(entries[label]))
                spent[label] += time.monotonic() - started
                self._full_speed = min(self._full_speed, taken[label][-1]["core"])
            order.reverse()
        kept = {label: Samples(good(label) or cores.least_disturbed(taken[label])) for label in entries}
        for label, samples in kept.items():
            samples.is_disturbed = not good(label)
        return kept
