"""Turns a suite's samples into Markdown, and holds them against the thresholds."""

from collections.abc import Iterable
from typing import NamedTuple

from .harness import Harness, Samples
from .suites import (
    COMPACTED,
    FLOOR,
    IN_MEMORY,
    INTERFACES,
    NESSI,
    NEW_WORKER,
    PEERS,
    PLAIN,
    SUITES,
    VENDORS,
)

Results = dict[str, dict[str, Samples]]
"""By case, then by entry."""

KB, MB = 1024, 1024**2
TIMES = "\N{MULTIPLICATION SIGN}"
_MUST_AND_GOAL = {"stream": (6, 10), "tools": (4, 8), "history": (5, 10), "cold": (2, 3), "fanout": (1.5, 2)}
_HEAVY_MODULES = {"aiohttp", "pydantic", "pydantic_core", "rich", "psycopg", "psycopg_pool"}


class Section(NamedTuple):
    tables: list[str]
    checks: list["Check"]

    def markdown(self) -> str:
        rows = [
            (each.what, each.limit, each.found, "met" if each.is_met else "**not met**")
            for each in self.checks
        ]
        return "\n\n".join([*self.tables, table(("Threshold", "Limit", "Measured", ""), rows)])


class Check(NamedTuple):
    what: str
    limit: str
    found: str
    is_met: bool
    is_goal: bool = False


def at_least(what: str, ratio: float, limit: float, is_goal: bool = False) -> Check:
    return Check(what, f"at least {limit}{TIMES}", f"{ratio:.2f}{TIMES}", ratio >= limit, is_goal)


def at_most(what: str, ratio: float, limit: float) -> Check:
    return Check(what, f"at most {limit}{TIMES}", f"{ratio:.2f}{TIMES}", ratio <= limit)


def number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def times(ratio: float) -> str:
    return f"{ratio:.1f}{TIMES}"


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = list(head)
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def lead(entries: dict[str, Samples], figure: str = "cpu") -> float:
    """The best peer's figure over nessi's."""
    peers = [samples.median(figure) for label, samples in entries.items() if label not in (NESSI, FLOOR)]
    return min(peers) / entries[NESSI].median(figure)


def pacing(case: str) -> str:
    return "paced" if case in ("paced", "fanout") else "burst"


def peers(results: Results, harness: Harness) -> Section:
    cases, labels = SUITES["peers"], [NESSI, *PEERS, FLOOR]

    def columns(corner: str, figures: list[tuple[str, str, str, float]]) -> str:
        rows = [
            [
                label,
                *(number(results[case][label].median(figure) * scale) for _, case, figure, scale in figures),
            ]
            for label in labels
        ]
        leads = (f"**{times(lead(results[case], figure))}**" for _, case, figure, _ in figures)
        return table([corner, *(head for head, *_ in figures)], [*rows, ["**best peer ÷ nessi**", *leads]])

    cpu = [
        (f"`{name}` ({pacing(name)}), {case.unit}", name, "cpu", case.scaled(1))
        for name, case in cases.items()
    ]
    others = [
        ("`cold` wall, ms", "cold", "wall", 1e3),
        ("`cold` peak memory, MB", "cold", "memory", 1 / MB),
        ("`fanout` wall, s", "fanout", "wall", 1),
        ("`fanout` memory, KB a loop", "fanout", "memory", 1 / KB),
    ]
    checks = []
    for name, (must, goal) in _MUST_AND_GOAL.items():
        checks.append(at_least(f"`{name}` CPU", lead(results[name]), must))
        checks.append(at_least(f"`{name}` CPU, goal", lead(results[name]), goal, is_goal=True))
    checks.append(at_least("`cold` wall", lead(results["cold"], "wall"), 2))
    checks += [at_least(f"`{name}` memory", lead(results[name], "memory"), 1) for name in ("cold", "fanout")]
    return Section([columns("CPU", cpu), columns("Wall time and memory", others)], checks)


def vendors(results: Results, harness: Harness) -> Section:
    def cells(name: str) -> list[str]:
        return [
            number(SUITES["vendors"][name].scaled(results[name][label].median())) for label in (NESSI, "SDK")
        ]

    head = ["CPU (burst)", "`stream`: nessi, µs a delta", "SDK", "`history`: nessi, ms", "SDK"]
    rows = [[vendor, *cells(f"{vendor} stream"), *cells(f"{vendor} history")] for vendor in VENDORS]
    return Section(
        [table(head, rows)], [at_least(name, lead(entries), 3) for name, entries in results.items()]
    )


def interfaces(results: Results, harness: Harness) -> Section:
    cases, rows, checks = SUITES["interfaces"], [], []
    for label in results["stream"]:
        cpu = {name: entries[label].median() for name, entries in results.items() if label in entries}
        rows.append(
            [label, *(number(case.scaled(cpu[name])) if name in cpu else "" for name, case in cases.items())]
        )
        if label != PLAIN:
            ratio, name = max(
                (seconds / results[name][PLAIN].median(), name) for name, seconds in cpu.items()
            )
            checks.append(at_most(f"{label}, at its worst (`{name}`)", ratio, 2))
    checks.append(light_imports(harness, "import nessi", "-c", "import nessi"))
    checks.append(light_imports(harness, "nessi --help", "-m", "nessi", "--help"))
    return Section(
        [table(["CPU (burst)", *(f"`{name}`, {case.unit}" for name, case in cases.items())], rows)], checks
    )


def light_imports(harness: Harness, what: str, *arguments: str) -> Check:
    """An extra that the environment lacks cannot be imported unnoticed: the command would fail."""
    log = harness.python("nessi", "-X", "importtime", *arguments).stderr
    heavy = _HEAVY_MODULES & {line.rpartition("|")[2].strip() for line in log.splitlines()}
    return Check(
        f"`{what}` imports aiohttp, pydantic or an extra",
        "none",
        ", ".join(sorted(heavy)) or "none",
        not heavy,
    )


def agents(results: Results, harness: Harness) -> Section:
    cases, rows, growths, checks = SUITES["agents"], [], [], []
    labels = [*INTERFACES, "no middleware", "OpenAI Agents", "Pydantic AI"]
    for name, entries in results.items():
        cpu = {label: samples.median() for label, samples in entries.items()}
        if "full" in cpu:
            growths.append([name, number(cpu["a tenth"] * 1e3), number(cpu["full"] * 1e3)])
            checks.append(at_most(f"{name}, against a tenth", cpu["full"] / cpu["a tenth"], 12))
            continue
        if "middleware" in name:
            cpu["no middleware"] = entries[NESSI].median("plain")
        cells = (number(cases[name].scaled(cpu[label])) if label in cpu else "" for label in labels)
        rows.append([f"`{name}`, {cases[name].unit}", *cells])
        if "middleware" in name:
            checks.append(at_most(f"`{name}`, against none", entries[NESSI].median("ratio"), 1.2))
            continue
        ratio = min(seconds for label, seconds in cpu.items() if label in PEERS) / cpu[NESSI]
        if "value" not in name:
            checks.append(at_least(f"`{name}` CPU", ratio, 4))
            continue
        is_goal = name == "paced value"  # where waking up is most of the cost
        checks.append(at_least(f"`{name}` CPU{', goal' * is_goal}", ratio, 5, is_goal))
        ours, theirs = (entries[label].median("updates") for label in (NESSI, "Pydantic AI"))
        checks.append(Check(f"`{name}` updates", f"at least {theirs:.0f}", f"{ours:.0f}", ours >= theirs))
    for label in list(INTERFACES)[1:]:
        ratio, name = max(
            (entries[label].median() / entries[NESSI].median(), name)
            for name, entries in results.items()
            if label in entries
        )
        checks.append(at_most(f"{label}, at its worst (`{name}`)", ratio, 2))
    growth_head = ["CPU (burst)", "A tenth of the size, ms", "Full size, ms"]
    return Section([table(["CPU", *labels], rows), table(growth_head, growths)], checks)


def stores(results: Results, harness: Harness) -> Section:
    rows, checks = [], []
    for name, entries in results.items():
        for label, samples in entries.items():
            costs = (
                number(SUITES["stores"][name].scaled(samples.median(figure))) for figure in ("cpu", "wall")
            )
            rows.append([name, label, *costs, f"{samples.median('commits'):.1f}"])
        checks += [
            at_least(f"{name} CPU", lead(entries), 2),
            at_least(f"{name} wall", lead(entries, "wall"), 2),
        ]
    head = ["`tools` (burst)", "Client", "CPU, ms a turn", "Wall, ms a turn", "Commits a tool turn"]
    return Section([table(head, rows)], checks)


def reopening(results: Results, harness: Harness) -> Section:
    columns = [(name, figure) for name in results for figure in ("cpu", "wall")]
    rows = [
        [label, *(number(results[name][label].median(figure) * 1e3) for name, figure in columns)]
        for label in results["SQLite"]
    ]
    checks = []
    for name, entries in results.items():
        for label, must, goal in ((NESSI, 6, 10), (NEW_WORKER, 2, 3)):
            ratio = entries[IN_MEMORY].median() / entries[label].median()
            checks.append(at_least(f"{name}: bare SDK ÷ {label}", ratio, must))
            checks.append(at_least(f"{name}: bare SDK ÷ {label}, goal", ratio, goal, is_goal=True))
        short, long = (entries[label].median() for label in COMPACTED)
        checks.append(at_most(f"{name}: compacted, 10,000 old messages against 100", long / short, 2))
    head = [f"{name} {'CPU' if figure == 'cpu' else figure}, ms" for name, figure in columns]
    return Section([table(["One more message (burst)", *head], rows)], checks)


def growth(results: Results, harness: Harness) -> Section:
    pairs = {
        name: (entries["a tenth"].median(), entries["full"].median())
        for name, entries in results.items()
        if "full" in entries
    }
    rows = [[name, number(tenth * 1e3), number(full * 1e3)] for name, (tenth, full) in pairs.items()]
    checks = [at_most(f"{name}, against a tenth", full / tenth, 12) for name, (tenth, full) in pairs.items()]
    early, late = (results["long loop"][NESSI].median(figure) for figure in ("early", "late"))
    checks.append(at_most("A late turn of 500, against an early one", late / early, 2))
    crowd = results["crowd"][NESSI]
    # One that does not finish with its exact text fails the suite before it comes here.
    checks.append(Check("2,000 paced loops at once", "all finish", f"in {crowd.median('wall'):.1f} s", True))
    notes = (
        f"In a loop of 500 turns (burst), one of the first 50 costs {number(early * 1e3)} ms and one of the last 50 "
        f"{number(late * 1e3)} ms.\n2,000 loops at once (paced: 40 deltas each, 100 ms apart) cost "
        f"{number(SUITES['growth']['crowd'].scaled(crowd.median()))} µs a delta and "
        f"{number(crowd.median('memory') / KB)} KB a loop."
    )
    return Section([table(["CPU (burst)", "A tenth of the size, ms", "Full size, ms"], rows), notes], checks)


SECTIONS = {
    section.__name__: section for section in (peers, vendors, interfaces, agents, stores, reopening, growth)
}
