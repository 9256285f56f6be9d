"""Measure nessi beside its peers, and write the results to docs/performance.md.

Each suite's thresholds are printed only here. The exit status is 1 if a run failed or a threshold, other
than a goal, was not met.
"""

import argparse
import os
import resource
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean

from . import chart, mock, page
from .harness import Harness, Samples, WorkerFailed
from .suites import SUITES, Case
from .tables import SECTIONS, Results, number

_AT = " at "


def _options() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each entry (default: 3)")
    parser.add_argument(
        "--only", metavar="CASE/ENTRY", help="such as 'stream/*' or '*/nessi'; writes nothing"
    )
    parser.add_argument(
        "--against",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="also measure the nessi of another checkout, and print the ratios; writes nothing",
    )
    parser.add_argument(
        "--venvs", type=Path, default=cache / "nessi-benchmarks", help="where peers are installed"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for checkout in options.against:
        if not (checkout / "src" / "nessi").is_dir():
            parser.error(f"{checkout} is no checkout of nessi: it has no src/nessi")
    options.plan = {suite: cases for suite in options.suites or SUITES if (cases := _chosen(suite, options))}
    if not options.plan:
        parser.error(f"nothing matches {options.only!r}")
    return options


def _chosen(suite: str, options: argparse.Namespace) -> dict[str, Case]:
    chosen, pattern = {}, options.only or "*"
    for name, case in SUITES[suite].items():
        entries = {label: each for label, each in case.entries.items() if fnmatch(f"{name}/{label}", pattern)}
        entries |= {
            f"{label}{_AT}{checkout}": each._replace(checkout=checkout.resolve())
            for label, each in entries.items()
            for checkout in options.against
            if each.is_nessi
        }
        if entries:
            chosen[name] = case._replace(entries=entries)
    return chosen


def _report(case: Case, entries: dict[str, Samples]) -> None:
    width = max(map(len, entries))
    for label, samples in entries.items():
        each = " ".join(number(case.scaled(sample["cpu"])) for sample in samples)
        each += "   (on a slowed core)" * samples.is_disturbed
        print(f"  {label:{width}}{number(case.scaled(samples.median())):>8}   {each}", flush=True)
    for label, theirs in entries.items():
        if _AT in label:
            ours = entries[label.partition(_AT)[0]]
            figures = [name for name in ("cpu", "wall", "memory") if name in ours[0] and theirs.median(name)]
            ratios = ", ".join(f"{name} {ours.median(name) / theirs.median(name):.2f}" for name in figures)
            print(f"  this checkout ÷ {label}: {ratios}", flush=True)


def _run(suite: str, harness: Harness, options: argparse.Namespace) -> bool:
    results: Results = {}
    loads = []
    for name, case in options.plan[suite].items():
        results[name] = harness.compare(case.entries, options.rounds)
        loads.append(os.getloadavg()[0])
        print(f"\n{suite}, {name}: CPU in {case.unit}, median and samples")
        _report(case, results[name])
    if options.only or options.against:
        return True
    section = SECTIONS[suite](results, harness)
    markdown = (
        f"{section.markdown()}\n\n{page.provenance(suite, results, options.rounds, mean(loads), harness)}"
    )
    print(f"\n{markdown}\n\n{section.verdicts()}", flush=True)
    page.PAGE.write_text(page.with_section(page.PAGE.read_text("utf-8"), suite, markdown), "utf-8")
    if suite == "peers":
        page.CHART.write_text(chart.svg(results), "utf-8")
    return all(check.is_met or check.is_goal for check in section.checks)


def main() -> int:
    options, started, short = _options(), time.monotonic(), []
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for 2,000 sockets at each end
    with mock.running() as server, Harness(server, options.venvs.absolute()) as harness:
        cases = [case for suite in options.plan.values() for case in suite.values()]
        harness.install([entry for case in cases for entry in case.entries.values()])
        for suite in options.plan:
            try:
                if not _run(suite, harness, options):
                    short.append(f"{suite} (a threshold is not met)")
            except WorkerFailed as error:
                print(f"\n{suite} failed in {error}", file=sys.stderr)
                short.append(f"{suite} (failed, and its tables are unchanged)")
    print(
        f"\nTook {(time.monotonic() - started) / 60:.1f} minutes. Falling short: {', '.join(short) or 'nothing'}."
    )
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
