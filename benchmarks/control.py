"""How long control takes to reach a loop in another process, and what idle loops and followers ask of Postgres.

    python benchmarks/control.py

Needs the `test` extra and PostgreSQL's and PgBouncer's programs. It starts servers of its own.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path

import nessi
from nessi.testing import Scripted

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

ROUNDS = 20


@nessi.tool(needs_approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


def connect(place):
    return nessi.stores.Postgres(place) if "://" in place else nessi.stores.SQLite(place)


async def hold(place, prefix, count):
    """Loops that each wait for one approval after another."""
    db, agent = connect(place), nessi.Agent(Scripted(Scripted.call("pay"), repeat=True), tools=[pay])
    loops = (agent.run("Hi", store=db.session(f"{prefix}{n}"), on_request="wait") for n in range(int(count)))
    await asyncio.gather(*(loop.result() for loop in loops))


@asynccontextmanager
async def held(db, place, prefix, count):
    child = await asyncio.create_subprocess_exec(sys.executable, __file__, place, prefix, str(count))
    try:
        while len(await db.pending(prefix)) < count:
            await asyncio.sleep(0.1)
        yield [db.session(f"{prefix}{n}") for n in range(count)]
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


async def until(events, type):
    while (event := await anext(events)).type != type:
        pass
    return event


async def delays(name, place):
    times = {"steer": [], "follow": [], "push": [], "pause": [], "abort": []}

    async def timed(what, *steps):
        await asyncio.sleep(os.urandom(1)[0] / 2560)  # anywhere in a tick
        began = time.perf_counter()
        results = [await step for step in steps]
        times[what].append((time.perf_counter() - began) * 1000)
        return results[0]

    async with connect(place) as db, held(db, place, name, 2 * ROUNDS) as stores:
        for store, other in zip(stores[::2], stores[1::2], strict=True):
            await timed("steer", store.steer("Quickly"))
            async with aclosing(store.follow()) as events:
                request = await timed("follow", until(events, "tool_action_request"))
                answer = nessi.ApprovalResponse(request.call_id, True)
                await timed("push", store.push(answer), until(events, "tool_execution_end"))
            await timed("pause", store.pause())
            await timed("abort", other.abort())
    print(f"{name:10}", *(f"{what} {statistics.median(ms):.0f}/{max(ms):.0f} " for what, ms in times.items()))


async def idle(server, count):
    url = server.url()
    async with connect(url) as db, held(db, url, "idle", count) as stores, AsyncExitStack() as stack:
        followers = [await stack.enter_async_context(aclosing(store.follow())) for store in stores]
        await asyncio.gather(*(until(each, "tool_action_request") for each in followers))
        await asyncio.sleep(3)
        before = server.log.count("LOG:")
        await asyncio.sleep(4)
        rate = (server.log.count("LOG:") - before) / 4
        print(f"{count} idle loops and followers: {rate:.0f} statements a second")


async def main():
    from tests.support import postgres

    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Median and worst of {ROUNDS}, in ms")
    with tempfile.TemporaryDirectory() as folder, postgres.Server() as server:
        await delays("SQLite", f"{folder}/chats.db")
        await delays("Postgres", server.url())
        with postgres.pooled(server, server.url()) as url:
            await delays("PgBouncer", url)
    for count in (1, 200):
        with postgres.Server(log_statement="all") as server:
            await idle(server, count)


if __name__ == "__main__":
    asyncio.run(hold(*sys.argv[1:]) if sys.argv[1:] else main())
