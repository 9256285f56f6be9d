"""Turns a suite's samples into tables for the docs, and into checks of its thresholds for the terminal."""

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
    ON_SQLITE,
    PEERS,
    PLAIN,
    SUITES,
    VENDORS,
    WEB,
)

Results = dict[str, dict[str, Samples]]
"""By case, then by entry."""

KB, MB = 1024, 1024**2
TIMES = "\N{MULTIPLICATION SIGN}"
_MUST_AND_GOAL = {"stream": (6, 10), "tools": (4, 8), "history": (5, 10), "cold": (2, 3), "fanout": (1.5, 2)}
_HEAVY_MODULES = {"aiohttp", "pydantic", "pydantic_core", "rich", "psycopg", "psycopg_pool"}


class Section(NamedTuple):
    tables: list[str]
    checks: list[Check]

    def markdown(self) -> str:
        return "\n\n".join(self.tables)

    def verdicts(self) -> str:
        return "\n".join(
            f"  {'met' if each.is_met else 'NOT MET':9}{each.what}: {each.found} (limit: {each.limit})"
            for each in self.checks
        )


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


def ratio_row(label: str, ratios: Iterable[float | None]) -> list[str]:
    return [f"**{label}**", *(f"**{times(ratio)}**" if ratio else "" for ratio in ratios)]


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
        leads = ratio_row(
            "best peer ÷ nessi", (lead(results[case], figure) for _, case, figure, _ in figures)
        )
        return table([corner, *(head for head, *_ in figures)], [*rows, leads])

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
        case, entries = SUITES["vendors"][name], results[name]
        costs = (number(case.scaled(entries[label].median())) for label in (NESSI, "SDK"))
        return [*costs, f"**{times(lead(entries))}**"]

    theirs = ("SDK", "SDK ÷ nessi")
    head = ["CPU (burst)", "`stream`: nessi, µs a delta", *theirs, "`history`: nessi, ms", *theirs]
    rows = [[vendor, *cells(f"{vendor} stream"), *cells(f"{vendor} history")] for vendor in VENDORS]
    return Section(
        [table(head, rows)], [at_least(name, lead(entries), 3) for name, entries in results.items()]
    )


def interfaces(results: Results, harness: Harness) -> Section:
    cases, rows, checks = SUITES["interfaces"], [], []
    for label in results["stream"]:
        cpu = {name: entries[label].median() for name, entries in results.items() if label in entries}
        cells = (number(case.scaled(cpu[name])) if name in cpu else "" for name, case in cases.items())
        ratio, worst = _at_its_worst(results, label, PLAIN)
        rows.append([label, *cells, times(ratio) if label != PLAIN else ""])
        if label != PLAIN:
            checks.append(at_most(f"{label}, at its worst (`{worst}`)", ratio, 2))
    checks.append(light_imports(harness, "import nessi", "-c", "import nessi"))
    checks.append(light_imports(harness, "nessi --help", "-m", "nessi", "--help"))
    head = [f"`{name}`, {case.unit}" for name, case in cases.items()]
    return Section([table(["CPU (burst)", *head, f"÷ {PLAIN}, at worst"], rows)], checks)


def _at_its_worst(results: Results, label: str, base: str) -> tuple[float, str]:
    """The highest ratio of one entry's CPU to another's, and the case that has it."""
    return max(
        (entries[label].median() / entries[base].median(), name)
        for name, entries in results.items()
        if label in entries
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
    features = {name: entries for name, entries in results.items() if NESSI in entries}
    leads, overheads, notes, checks = {}, {}, [], []
    for name, entries in features.items():
        if "middleware" in name:
            overheads[name] = entries[NESSI].median("ratio")
            checks.append(at_most(f"`{name}`, against none", overheads[name], 1.2))
            continue
        leads[name] = lead({label: entries[label] for label in entries if label == NESSI or label in PEERS})
        if "value" not in name:
            checks.append(at_least(f"`{name}` CPU", leads[name], 4))
            continue
        is_goal = name == "paced value"  # where waking up is most of the cost
        checks.append(at_least(f"`{name}` CPU{', goal' * is_goal}", leads[name], 5, is_goal))
        ours, theirs = (entries[label].median("updates") for label in (NESSI, "Pydantic AI"))
        checks.append(Check(f"`{name}` updates", f"at least {theirs:.0f}", f"{ours:.0f}", ours >= theirs))
        notes.append(f"On `{name}`, nessi gave {ours:.0f} partial values and Pydantic AI {theirs:.0f}.")

    def row(label: str, figure: str = "cpu") -> list[str]:
        return [
            number(SUITES["agents"][name].scaled(entries[label].median(figure)))
            if label in entries and figure in entries[label][0]
            else ""
            for name, entries in features.items()
        ]

    head = ["CPU", *(f"`{name}`, {SUITES['agents'][name].unit}" for name in features)]
    clients = [
        *([label, *row(label)] for label in (NESSI, "OpenAI Agents", "Pydantic AI")),
        ["nessi without middleware", *row(NESSI, "plain")],
        ratio_row("best peer ÷ nessi", map(leads.get, features)),
        ratio_row("with ÷ without middleware", map(overheads.get, features)),
    ]
    ways = []
    for label in (label for label in INTERFACES if label in features["value"]):
        if label in (NESSI, ON_SQLITE):
            ways.append([label, *row(label), ""])
            continue
        base = ON_SQLITE if label == WEB else NESSI
        ratio, worst = _at_its_worst(features, label, base)
        ways.append([label, *row(label), f"{times(ratio)} {base}"])
        checks.append(at_most(f"{label}, at its worst (`{worst}`)", ratio, 2))
    sizes, size_checks = _tenfold(results)
    tables = [table(head, clients), "\n".join(notes), table([*head, "At worst"], ways), sizes]
    return Section(tables, checks + size_checks)


def _tenfold(results: Results) -> tuple[str, list[Check]]:
    rows, checks = [], []
    for name, entries in results.items():
        if "full" in entries:
            tenth, full = entries["a tenth"].median(), entries["full"].median()
            rows.append([name, number(tenth * 1e3), number(full * 1e3), times(full / tenth)])
            checks.append(at_most(f"{name}, against a tenth", full / tenth, 12))
    return table(["CPU (burst)", "A tenth of the size, ms", "Full size, ms", "Full ÷ a tenth"], rows), checks


def stores(results: Results, harness: Harness) -> Section:
    rows, checks = [], []
    for name, entries in results.items():
        for label, samples in entries.items():
            costs = (
                number(SUITES["stores"][name].scaled(samples.median(figure))) for figure in ("cpu", "wall")
            )
            rows.append([name, label, *costs, f"{samples.median('commits'):.1f}"])
        rows.append([name, *ratio_row("best peer ÷ nessi", [lead(entries), lead(entries, "wall"), None])])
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

    def ratio(name: str, over: str, under: str, figure: str = "cpu") -> float:
        return results[name][over].median(figure) / results[name][under].median(figure)

    short, long = COMPACTED
    for label, over, under in (
        (f"bare SDK ÷ {NESSI}", IN_MEMORY, NESSI),
        (f"bare SDK ÷ {NEW_WORKER}", IN_MEMORY, NEW_WORKER),
        (f"{long} ÷ 100", long, short),
    ):
        rows.append(ratio_row(label, (ratio(name, over, under, figure) for name, figure in columns)))
    checks = []
    for name in results:
        for label, must, goal in ((NESSI, 6, 10), (NEW_WORKER, 2, 3)):
            what, found = f"{name}: bare SDK ÷ {label}", ratio(name, IN_MEMORY, label)
            checks += [at_least(what, found, must), at_least(f"{what}, goal", found, goal, is_goal=True)]
        checks.append(at_most(f"{name}: {long} ÷ 100", ratio(name, long, short), 2))
    head = [f"{name} {'CPU' if figure == 'cpu' else figure}, ms" for name, figure in columns]
    return Section([table(["One more message (burst)", *head], rows)], checks)


def growth(results: Results, harness: Harness) -> Section:
    sizes, checks = _tenfold(results)
    early, late = (results["long loop"][NESSI].median(figure) for figure in ("early", "late"))
    checks.append(at_most("A late turn of 500, against an early one", late / early, 2))
    crowd = results["crowd"][NESSI]
    notes = (
        f"In a loop of 500 turns (burst), one of the first 50 costs {number(early * 1e3)} ms and one of the last 50 "
        f"costs {number(late * 1e3)} ms.\n2,000 loops at once (paced: 40 deltas each, 100 ms apart) all finish in "
        f"{crowd.median('wall'):.1f} s. They cost {number(SUITES['growth']['crowd'].scaled(crowd.median()))} µs a "
        f"delta\nand {number(crowd.median('memory') / KB)} KB a loop."
    )
    return Section([sizes, notes], checks)


SECTIONS = {
    section.__name__: section for section in (peers, vendors, interfaces, agents, stores, reopening, growth)
}
