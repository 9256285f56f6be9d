"""The benchmarks work. Nothing is timed here, and only nessi's runners are used."""

import re
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from benchmarks import chart, mock, page, tables
from benchmarks.harness import PACKAGES, Entry, Harness, Samples, WorkerFailed, environment_of
from benchmarks.suites import FLOOR, NESSI, SUITES
from benchmarks.workloads import Role, Script, Workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read Linux's /proc")

ENTRIES = [entry for cases in SUITES.values() for case in cases.values() for entry in case.entries.values()]


def shrunk(entry):
    workload, script = entry.workload, entry.workload.script
    script = script._replace(deltas=12, gap_ms=min(script.gap_ms, 1), calls=min(script.calls, 3))
    sizes = {
        "tools": min(workload.tools, 10),
        "history": min(workload.history, 8),
        "loops": min(workload.loops, 3),
    }
    script = script._replace(
        argument_chars=min(script.argument_chars, 100),
        value_chars=min(script.value_chars, 500),
        width=min(script.width, 3),
    )
    return entry._replace(workload=workload._replace(script=script, result_chars=100, **sizes))


def feature(script):
    return "value" if script.value_chars else Role(script.role).name.lower() if script.role else ""


# For each runner, method and feature, the entry that asks the most of it.
SMOKE = {
    f"{entry.runner} {entry.workload.method} {entry.needs or feature(entry.workload.script)}".strip(): shrunk(
        entry
    )
    for entry in sorted(ENTRIES, key=lambda entry: (entry.workload.script.calls, entry.workload.history))
    if entry.runner.startswith("nessi")
}


@pytest.fixture(scope="module")
def harness():
    with mock.running() as server, Harness(server, None, seconds=0) as harness:
        yield harness


@pytest.mark.parametrize("name", [name for name in SMOKE if "stored" not in name and "postgres" not in name])
def test_runner_gives_the_exact_text_and_calls(harness, name):
    assert harness.sample(SMOKE[name])["cpu"] > 0


@pytest.mark.parametrize("needs", ["", pytest.param("postgres", marks=pytest.mark.postgres)])
def test_commits_are_counted(harness, needs):
    if needs:
        pytest.importorskip("tests.support.postgres").programs()
    assert harness.sample(SMOKE[f"nessi_stores stored {needs}".strip()])["commits"] in (2, 3)


@pytest.mark.postgres
def test_a_conversation_is_reopened_on_postgres(harness):
    pytest.importorskip("tests.support.postgres").programs()
    assert harness.sample(SMOKE["nessi_reopened:compacted reopened postgres"])["cpu"] > 0


def test_a_client_that_drops_the_history_fails(harness):
    with pytest.raises(WorkerFailed, match=r"Wrong text: .*\(0, 0\).*\(8, 0\)"):
        harness.sample(Entry("nessi_complete", Workload(history=8)))


def test_a_client_that_makes_no_call_fails(harness):
    with pytest.raises(WorkerFailed, match="Wrong text"):
        harness.sample(Entry("nessi_complete", Workload(Script(calls=1))))


def test_a_client_that_does_not_hand_over_fails(harness):
    with pytest.raises(WorkerFailed, match="The wrong agent"):
        harness.sample(Entry("nessi", Workload(Script(calls=2, role=Role.FIRST))))


@pytest.mark.parametrize("runner", ["nessi_agents", "nessi_agents: web"])
def test_partial_values_are_counted(harness, runner):
    assert harness.sample(SMOKE[f"{runner} warm value"])["updates"] > 1


def test_another_checkout_brings_its_own_nessi(harness, tmp_path):
    (tmp_path / "src" / "nessi").mkdir(parents=True)
    (tmp_path / "src" / "nessi" / "__init__.py").write_text("raise ImportError('the other one')")
    with pytest.raises(WorkerFailed, match="the other one"):
        harness.sample(Entry("nessi", Workload(), checkout=tmp_path))


def compared(samples, gap_ms=0):
    """Each entry's samples are given, as CPU and the slowness of the core. Its last one repeats."""

    class Given(Harness):
        def sample(self, entry):
            time.sleep(0.001)
            left = samples[entry.runner]
            cpu, slowness = left.pop(0) if len(left) > 1 else left[0]
            return {"cpu": cpu, "core": slowness * 1e-9}

    return Given(None, None, seconds=0).compare(
        {name: Entry(name, Workload(Script(gap_ms=gap_ms))) for name in samples}, 3
    )


def test_a_sample_on_a_slowed_core_is_taken_again_whoever_it_favours():
    found = compared({"ours": [(2, 2), (9, 1), (8, 1.1), (7, 1)], "peer": [(40, 2), (41, 2), (20, 1)]})
    assert [[each["cpu"] for each in samples] for samples in found.values()] == [[9, 8, 7], [20, 20, 20]]
    assert not any(samples.is_disturbed for samples in found.values())


def test_every_sample_of_a_paced_reply_counts():
    found = compared({"ours": [(1, 1), (3, 2), (4, 2)]}, gap_ms=5)
    assert (found["ours"].median(), found["ours"].is_disturbed) == (3, False)


def test_an_entry_that_had_only_a_slowed_core_is_named(monkeypatch, harness):
    monkeypatch.setattr("benchmarks.harness._SECONDS_PER_ENTRY", 0.01)
    found = compared({"ours": [(2, 1)], "peer": [(40, 2)]})
    assert found["peer"].median() == 40
    assert "slowed core: peer on `history`." in page.provenance("peers", {"history": found}, 3, 1, harness)


def test_heavy_imports_are_noticed(harness):
    assert tables.light_imports(harness, "nessi", "-c", "import nessi").is_met
    assert tables.light_imports(harness, "both", "-c", "import nessi, aiohttp").found == "aiohttp"


def test_every_runner_has_an_environment():
    assert {environment_of(entry.runner) for entry in ENTRIES} == PACKAGES.keys()


def made_up(suite):
    """Every peer costs five times what nessi does, or more."""

    def samples(label):
        cost = {NESSI: 2, FLOOR: 1, "Agno": 10}.get(label, 12)
        figures = ("cpu", "wall", "memory", "commits", "early", "late", "updates", "plain", "ratio")
        return Samples(dict.fromkeys(figures, cost * noise) for noise in (9, 1, 0.9))

    return {name: {label: samples(label) for label in case.entries} for name, case in SUITES[suite].items()}


def test_thresholds_are_held_against_the_fastest_peer(harness):
    verdicts = tables.peers(made_up("peers"), harness).verdicts().replace(tables.TIMES, "x").splitlines()
    assert "  NOT MET  `stream` CPU: 5.00x (limit: at least 6x)" in verdicts
    assert "  met      `history` CPU: 5.00x (limit: at least 5x)" in verdicts


@pytest.mark.parametrize(
    ("suite", "row"),
    [
        ("peers", "| **best peer ÷ nessi** | **5.0x** |"),
        ("vendors", "| **6.0x** |"),
        ("interfaces", "| 1.0x |"),
        ("agents", "| **with ÷ without middleware** |  |  | **2.0x** | **2.0x** |  |  |"),
        ("agents", "| 1.0x nessi on SQLite |"),
        ("stores", "| SQLite | **best peer ÷ nessi** | **6.0x** | **6.0x** |  |"),
        ("reopening", "| **bare SDK ÷ nessi** | **6.0x** |"),
        ("growth", "| 12,000 | 12,000 | 1.0x |"),
    ],
)
def test_the_page_has_ratios_but_no_thresholds(harness, suite, row):
    markdown = tables.SECTIONS[suite](made_up(suite), harness).markdown().replace(tables.TIMES, "x")
    assert row in markdown
    assert not re.search(r"\bmet\b|at least|at most|threshold", markdown, re.I)


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_replaces_only_its_own_section(harness, suite):
    before = page.PAGE.read_text("utf-8")
    markdown = tables.SECTIONS[suite](made_up(suite), harness).markdown()
    after = page.with_section(before, suite, markdown)
    assert markdown in after
    assert page.with_section(after, suite, "") == page.with_section(before, suite, "")
    assert after.count("<!--") == 2 * len(SUITES)


def test_bars_are_to_scale():
    panel = ElementTree.fromstring(chart.svg(made_up("peers"))).find("{*}g")
    floor, nessi, agno, *_ = (float(bar.get("width")) for bar in panel.findall("{*}rect"))
    assert (nessi / floor, agno / nessi) == (2, 5)


def soak(*options):
    command = [sys.executable, "-m", "benchmarks.soak", *options]
    return subprocess.run(command, cwd=mock.ROOT, env={}, capture_output=True, text=True)


def test_a_short_soak_leaks_nothing():
    done = soak("--loops", "1000")
    assert (done.returncode, done.stdout.splitlines()[-1], done.stderr) == (0, "Nothing leaked.", "")


def test_the_soak_notices_every_kind_of_leak():
    done = soak("--loops", "10", "--sabotage")
    leaks = {line.split()[1].strip(":") for line in done.stdout.splitlines() if line.startswith("Leak: ")}
    assert (done.returncode, leaks) == (1, {"memory", "sockets", "tasks", "threads"})
