"""Conversations on Temporal while workers are killed, and what a loop costs at each step of docs/scaling.md.

    python benchmarks/temporal_chaos.py [chaos] [cost] [large]

Needs the `test` extra, Linux, and Temporal's and PostgreSQL's programs. It starts servers of its own, and
exits with 1 if a conversation did not finish, a call started twice or a message was lost.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import nessi
from nessi.ai import WritingProvider

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

WORDS, WORDS_PER_SECOND = 100, 50


class Model(WritingProvider):
    """For the input "TOOL WORDS DELAY" it writes and calls the tool, and after the result writes again."""

    name = model = "model"

    async def send(self, request, outlet):
        reply = outlet.begin(self, request)
        for message in request.messages:
            if isinstance(message, nessi.ToolResultMessage):
                tool = None
            elif isinstance(message, nessi.UserMessage) and not message.text.startswith("Note"):
                tool, words, delay = message.text.split()
        reply.sent, draft = True, reply.start("text")
        for _ in range(int(words)):
            reply.write(draft, " word")
            await outlet.flush()
            await asyncio.sleep(float(delay))
        reply.end(draft)
        if tool:
            reply.write(draft := reply.start("tool_call", "", tool), "{}")
            reply.end(draft)
        reply.finish_reason = "stop"
        return outlet.finish()


async def work(ctx: nessi.ToolContext) -> str:
    """Leave a trace outside the store, and take a while."""
    with open(os.environ["STARTS"], "a") as starts:
        # Lines of 128 bytes never cross a page, where a kill could cut the write and hide the next start.
        starts.write(f"{ctx.deps} {ctx.loop_id}".ljust(127) + "\n")
    await asyncio.sleep(0.5)
    return "done"


async def look() -> str:
    """Return at once."""
    return "done"


async def fetch() -> str:
    """Return 20 MB."""
    return os.urandom(10_000_000).hex()


def deps(session):
    return session


agent = nessi.Agent(Model(), tools=[work, look, fetch, nessi.tool(name="pay", needs_approval=True)(work)])


async def converse(remote, db, session, tally):
    """Three inputs sent at once, with one steering message and one approval."""
    inputs = ["work 20 0.02", "work 21 0.02", "pay 22 0.02"]
    loops = [await remote.start(text, session=session) for text in inputs]
    try:
        await loops[1].steer("Note this")
        steering = ["Note this"]
    except RuntimeError:
        steering = []
    ends = []
    for loop in loops:
        async for event in loop:
            tally["streams cut"] += event.type == "retry"
            if event.type == "tool_action_request":
                await loop.push(nessi.ApprovalResponse(event.call_id, True))
        ends.append(event)

    messages = await db.session(session).messages()
    said = [each.text for each in messages if isinstance(each, nessi.UserMessage)]
    results = [each for each in messages if isinstance(each, nessi.ToolResultMessage)]
    answers = [each.text for each in messages if isinstance(each, nessi.AssistantMessage)]
    expected = Counter([*inputs, *steering, *["result"] * 3, *(" word" * n for n in (20, 21, 22) * 2)])
    found = Counter([*said, *ends[1].undelivered, *["result"] * len(results), *answers])
    tally["finished"] += all(end.reason == "stop" for end in ends)
    tally["lost messages"] += (expected - found).total()
    tally["repeated messages"] += sum(said.count(text) > 1 for text in set(said)) + max(len(results) - 3, 0)
    tally["out of order"] += [text for text in said if text in inputs] != inputs
    tally["calls cut"] += sum(result.is_error for result in results)


async def chaos(fleet, remote, db, starts, options):
    workers = await asyncio.gather(*(fleet.start() for _ in range(options.workers)))
    tally, began = Counter(), time.monotonic()

    async def kill():
        for victim in itertools.cycle(range(len(workers))):
            await workers[victim].ready()  # on a busy machine none might else live to do any work
            await asyncio.sleep(options.kill_every)
            workers[victim].kill()
            workers[victim] = fleet.spawn()
            tally["kills"] += 1
            print(f"{time.monotonic() - began:4.0f} s: {tally['finished']} finished", file=sys.stderr)

    async def arrive(number):
        await asyncio.sleep(number / options.arrivals)
        await converse(remote, db, f"chaos-{number}", tally)

    killer = asyncio.create_task(kill())
    async with asyncio.timeout(1800):
        await asyncio.gather(*map(arrive, range(options.conversations)))
    killer.cancel()
    for worker in workers:
        worker.kill()
    started = Counter(starts.read_text().splitlines())
    tally["calls started"], tally["double starts"] = len(started), started.total() - len(started)
    print(f"{options.conversations} conversations in {time.monotonic() - began:.0f} s")
    for name, count in sorted(tally.items()):
        print(f"  {name:18} {count}")
    faults = ("double starts", "lost messages", "repeated messages", "out of order")
    return tally["finished"] == options.conversations and not any(tally[name] for name in faults)


def cpu_seconds(pid):
    """With its children, which for Postgres do the work."""
    try:
        times = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if pid != os.getpid() else []
    except FileNotFoundError:
        return 0
    own = times[:2] if pid == os.getpid() else times
    return sum(map(int, own)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


async def cost(fleet, remote, db, folder, servers):
    worker, numbers = await fleet.start(), itertools.count()
    sqlite = nessi.stores.SQLite(folder / "cost.db")

    def here(store_of):
        async def run(text):
            return [event async for event in agent.run(text, store=store_of(f"cost-{next(numbers)}"))]

        return run

    async def there(text):
        return [event async for event in await remote.start(text, session=f"cost-{next(numbers)}")]

    steps = {
        "memory": here(lambda session: None),
        "SQLite": here(sqlite.session),
        "Postgres": here(db.session),
        "Temporal": there,
    }
    print("A loop of two turns and one call with an instant model, 200 one after another (ms)")
    for name, run in steps.items():
        times = []
        for _ in range(210):
            began = time.perf_counter()
            assert (await run("look 20 0"))[-1].reason == "stop"
            times.append((time.perf_counter() - began) * 1000)
        cuts = statistics.quantiles(times[10:], n=20)
        print(f"  {name:9} median {cuts[9]:7.1f}   95% {cuts[18]:7.1f}")

    processes = {"application": os.getpid(), "worker": worker.popen.pid, **servers}

    async def counters():
        [(commits, log)] = await db.query(
            "SELECT txid_current(), (pg_current_wal_insert_lsn() - '0/0')::int8"
        )
        cpu = {f"CPU ms, {name}": cpu_seconds(pid) * 1000 for name, pid in processes.items()}
        return {"commits that write": commits, "kB of write-ahead log": log / 1000, **cpu}

    print(
        f"The same with {WORDS} words a turn at {WORDS_PER_SECOND} a second, 5 times 100 at once (per turn)"
    )
    for name in ("Postgres", "Temporal"):
        before = await counters()
        for _ in range(5):
            await asyncio.gather(*(steps[name](f"look {WORDS} {1 / WORDS_PER_SECOND}") for _ in range(100)))
        print(f"  {name}")
        for what, value in (await counters()).items():
            print(f"    {what:24} {(value - before[what]) / 1000:7.2f}")
    await sqlite.aclose()


async def large(fleet, remote, db, servers):
    worker, numbers = await fleet.start(), itertools.count()
    processes = [os.getpid(), worker.popen.pid, *servers.values()]

    async def here():
        return agent.run("fetch 1 0", store=db.session(f"large-{next(numbers)}"))

    async def there():
        return await remote.start("fetch 1 0", session=f"large-{next(numbers)}")

    print("A loop whose tool returns 20 MB, the median of 5 (s)")
    for way, (name, start) in itertools.product(
        ("awaited", "iterated"), {"Postgres": here, "Temporal": there}.items()
    ):
        times = []
        for _ in range(5):
            began, cpu = time.perf_counter(), sum(map(cpu_seconds, processes))
            loop = await start()
            end = await loop if way == "awaited" else [event async for event in loop][-1]
            times.append((time.perf_counter() - began, sum(map(cpu_seconds, processes)) - cpu))
            assert len(end.aggregate.turns[0].tool_calls[0].result) == 20_000_000
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(f"  {name:9} {way:9} wall {wall:5.2f}   CPU of all processes {cpu:5.2f}")
    peak = Path(f"/proc/{worker.popen.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"  the worker's peak memory: {int(peak) // 1000} MB")


async def main(options):
    from temporalio.client import Client

    from tests.support import postgres, temporal

    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder, postgres.Server() as pg, temporal.Server() as server:
        starts, passed = Path(folder, "starts"), True
        spec = (f"{__file__}:agent", server.address, pg.url(), "--deps", f"{__file__}:deps")
        with temporal.Fleet(*spec, STARTS=str(starts)) as fleet:
            async with nessi.stores.Postgres(pg.url()) as db:
                remote = nessi.temporal.RemoteAgent(
                    "agent", client=await Client.connect(server.address), db=db
                )
                servers = {"Postgres": pg.process.pid, "Temporal": server.popen.pid}
                if "large" in options.parts:
                    await large(fleet, remote, db, servers)
                    fleet.close()
                if "cost" in options.parts:
                    await cost(fleet, remote, db, Path(folder), servers)
                    fleet.close()
                if "chaos" in options.parts:
                    passed = await chaos(fleet, remote, db, starts, options)
    print(f"load {os.getloadavg()[0]:.1f}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["large", "cost", "chaos"], metavar="chaos|cost|large")
    parser.add_argument("--conversations", type=int, default=500)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--kill-every", type=float, default=3, metavar="SECONDS")
    parser.add_argument("--arrivals", type=float, default=10, help="new conversations a second")
    options = parser.parse_args()
    if set(options.parts) - {"chaos", "cost", "large"}:
        parser.error("the parts are chaos, cost and large")
    sys.exit(not asyncio.run(main(options)))
