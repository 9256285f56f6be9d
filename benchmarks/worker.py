"""One sample: a runner on a workload in a fresh process. Takes a job as JSON, and prints its figures as JSON.

Every loop, warm-up included, is checked for its exact text and calls. Times are in seconds, sizes in bytes.
"""

import asyncio
import gc
import importlib
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

from . import cores
from .workloads import Script, Setup, Workload, exchanges, make_tool, prose

Figures = dict[str, float]
_MOST_REPEATS = 15
_WINDOW = 50
_WAITS = 10  # for a core at full speed, so many times as long as the repeats take


def memory(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


class Bench:
    def __init__(self, job: dict) -> None:
        script, *rest = job["workload"]
        self.workload = Workload(Script(*script), *rest)
        self.job = job
        module, _, self.variant = job["runner"].partition(":")
        self.runner_class = importlib.import_module(f"benchmarks.runners.{module}").Runner
        self.calls: list[tuple[str, dict]] = []
        self.probe: Callable[[], None] | None = None
        """Called inside every tool call."""
        self._is_threaded = False
        """Other threads do much of the work."""

    async def runner(self, script: Script):
        padding = prose(self.workload.result_chars)
        tools = [make_tool(f"tool_{index}", self._called, padding) for index in range(self.workload.tools)]
        job = self.job
        runner = self.runner_class(
            Setup(job["url"], script.model, tools, self.variant, job["folder"], job["postgres"])
        )
        if hasattr(runner, "open"):
            await runner.open()
        return runner

    def _called(self, name: str, args: dict) -> None:
        self.calls.append((name, args))
        if self.probe:
            self.probe()

    async def run(self, runner, script: Script, history: int = 0, loops: int = 1, stored: int = 0) -> Figures:
        conversations = [(runner.prepare(list(exchanges(history))), []) for _ in range(loops)]
        self.calls.clear()
        if self.workload.method not in ("cold", "define"):  # which count all of their time
            gc.collect()
        own, cpu, wall = time.thread_time(), time.process_time(), time.monotonic()
        await asyncio.gather(*(runner.run(state, deltas.append) for state, deltas in conversations))
        figures = {"cpu": time.process_time() - cpu, "wall": time.monotonic() - wall}
        self._is_threaded = time.thread_time() - own < 0.6 * figures["cpu"]
        expected = "".join(script.answer(history + stored, script.calls * script.width))
        for _, deltas in conversations:
            if (text := "".join(deltas)) != expected:
                raise AssertionError(
                    f"Wrong text: it ends {text[-100:]!r}, and should end {expected[-100:]!r}."
                )
        if self.calls != [script.call(turn) for turn in range(0 if script.role else script.calls)]:
            raise AssertionError(f"Wrong calls: {self.calls!r:.500}")
        return figures | {"updates": getattr(runner, "updates", 0)}

    async def warmed_up(self):
        script = self.workload.script
        runner = await self.runner(script)
        await self.run(runner, script, min(self.workload.history, 100))
        return runner

    async def median(self, measure: Callable[[], Awaitable[Figures]]) -> Figures:
        """The repeat with the median CPU, of those that had the fastest core from start to end."""
        is_paced = self.workload.is_paced
        wait = partial(cores.wait_for, self.job["full_speed"], everywhere=self._is_threaded)
        read = cores.slowest if self._is_threaded else cores.reading
        wait(0 if is_paced else _WAITS * self.job["seconds"])
        deadline, repeats = time.monotonic() + self.job["seconds"], []
        while not repeats or (len(repeats) < _MOST_REPEATS and time.monotonic() < deadline):
            before = wait(0)
            repeats.append(figures := await measure())
            figures["core"] = max(before, read())
        repeats = repeats if is_paced else cores.least_disturbed(repeats)
        return sorted(repeats, key=lambda each: each["cpu"])[(len(repeats) - 1) // 2]


async def warm(bench: Bench) -> Figures:
    runner = await bench.warmed_up()
    return await bench.median(lambda: bench.run(runner, bench.workload.script, bench.workload.history))


async def paired(bench: Bench) -> Figures:
    """Like `warm`, taking turns with the runner's plain variant. Two processes can differ by more than these do."""
    runner, workload = await bench.warmed_up(), bench.workload
    bench.variant = ""
    plain, pairs = await bench.warmed_up(), []

    async def measure() -> Figures:
        order = (runner, plain) if len(pairs) % 2 else (plain, runner)
        cpu = {each: (await bench.run(each, workload.script, workload.history))["cpu"] for each in order}
        pairs.append({"cpu": cpu[runner], "plain": cpu[plain], "ratio": cpu[runner] / cpu[plain]})
        return pairs[-1]

    for _ in range(3):
        await bench.median(measure)
    kept = cores.least_disturbed(pairs)
    return {name: sorted(each[name] for each in kept)[len(kept) // 2] for name in kept[0]}


async def cold(bench: Bench) -> Figures:
    """From the start of the process to the end of its first reply."""
    script = bench.workload.script
    await bench.run(await bench.runner(script), script)
    return {
        "cpu": time.process_time(),
        "wall": time.monotonic() - bench.job["started"],
        "memory": memory("VmHWM"),
    }


async def fanout(bench: Bench) -> Figures:
    """Loops at once. `memory` is the peak's rise for each of them."""
    script, loops = bench.workload.script, bench.workload.loops
    runner = await bench.runner(script)
    await bench.run(await bench.runner(Script()), Script())
    before = memory("VmRSS")
    figures = await bench.run(runner, script, loops=loops)
    return figures | {"memory": (memory("VmHWM") - before) / loops}


async def define(bench: Bench) -> Figures:
    """Making the tools and the agent, and their first reply."""

    async def measure() -> Figures:
        gc.collect()
        before = time.process_time()
        await bench.warmed_up()
        return {"cpu": time.process_time() - before}

    await measure()
    return await bench.median(measure)


async def drift(bench: Bench) -> Figures:
    """The median CPU from one tool call to the next, at the start and at the end of a long loop."""
    from statistics import median

    runner, clock = await bench.warmed_up(), []
    bench.probe = lambda: clock.append(time.process_time())
    figures = await bench.run(runner, bench.workload.script)
    turns = [clock[index] - clock[index - 1] for index in range(1, len(clock))]
    return figures | {"early": median(turns[:_WINDOW]), "late": median(turns[-_WINDOW:])}


async def stored(bench: Bench) -> Figures:
    """Like `warm`. One more loop, untimed, counts the commits from one tool call to the next."""
    from .durability import commit_counter

    runner, script, counts = await bench.warmed_up(), bench.workload.script, []
    figures = await bench.median(lambda: bench.run(runner, script))
    count = commit_counter(bench.job["folder"], bench.job["postgres"])
    bench.probe = lambda: counts.append(count())
    await bench.run(runner, script)
    return figures | {"commits": (counts[-1] - counts[0]) / (len(counts) - 1)}


async def reopened(bench: Bench) -> Figures:
    """One more message in a stored conversation, which is opened for each request as a server opens it."""
    script, history = bench.workload.script, bench.workload.history
    runner = await bench.runner(script)
    sent = await runner.store(list(exchanges(history))) or history
    await bench.run(runner, script, stored=sent)
    return await bench.median(lambda: bench.run(runner, script, stored=sent))


async def _main(job: dict) -> None:
    bench = Bench(job)
    figures = await globals()[bench.workload.method](bench)
    print(json.dumps({"core": cores.reading()} | figures), flush=True)
    os._exit(0)  # shutting down is not measured, so no runner has to


if __name__ == "__main__":
    asyncio.run(_main(json.loads(sys.argv[1])))
