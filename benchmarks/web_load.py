"""The web app under load: many streams, stalled clients, two workers and long conversations. For Linux and macOS.

    python benchmarks/web_load.py [--streams 500] [--deltas 300] [--rate 30] [--flood-mb 500] [--json]
    python benchmarks/web_load.py --workers [--database postgresql://...]
    python benchmarks/web_load.py --history [--database postgresql://...]

The server is a child process: nessi.web on uvicorn and SQLite, with a model that writes at a fixed rate once
all streams are open. Each delta holds its number and its time, so the client sees any loss and delay.
--workers times control that reaches the worker which does not run the loop. --history measures what long
conversations and large files cost. Both want an empty database, and use a new SQLite file by default.
"""

import argparse
import asyncio
import base64
import gc
import json
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import nessi
from nessi.ai import Usage, WritingProvider
from nessi.stores import Postgres, SQLite
from nessi.web import App

STALLED = 5
OTHER_EVENTS = 7  # the starts and ends of loop, turn and block, and the usage


class Paced(WritingProvider):
    name = model = "paced"

    def __init__(self, options):
        self.options = options
        self.all_open = asyncio.Barrier(options.streams)

    async def send(self, request, outlet):
        reply = outlet.begin(self, request)
        last = request.messages[-1]
        if last.role == "user" and last.text == "flood":
            draft = reply.start("tool_call", "", "flood")
        elif last.role == "user" and last.text == "ask":
            draft = reply.start("tool_call", "", "ask")
        else:
            draft = reply.start("text")
            if last.role != "user" or last.text != "talk":
                reply.write(draft, "Yes, that is so. " * 10)
        while last.role == "user" and last.text == "go on":
            reply.write(draft, f"0@{time.time():.4f} ")
            await outlet.flush()
            await asyncio.sleep(1 / self.options.rate)
        if last.role == "user" and last.text == "talk":
            offset = await self.all_open.wait() / self.options.streams
            start = time.monotonic()
            for number in range(self.options.deltas):
                await asyncio.sleep(start + (number + offset) / self.options.rate - time.monotonic())
                reply.write(draft, f"{number}@{time.time():.4f} ")
                await outlet.flush()
        reply.end(draft)
        reply.usage, reply.finish_reason = Usage(1, 1), "stop"
        return outlet.finish()


def open_database(url):
    return Postgres(url) if "://" in url else SQLite(url)


def run_server(options):
    async def ask(ctx: nessi.ToolContext) -> float:
        await ctx.request_approval("Really?")
        return time.time()

    async def flood(ctx: nessi.ToolContext) -> None:
        """Progress is not stored, so whatever memory it takes is held for a reader."""
        for number in range(options.flood_mb * 100 // STALLED):
            ctx.progress(f"{number:10000}")
            await asyncio.sleep(0)

    async def usage(request):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if "collect" in request.query_params:
            gc.collect()
        now = peak
        if sys.platform == "linux":  # where ru_maxrss starts at the parent's size
            with open("/proc/self/status") as status:
                peak, now = (
                    int(line.split()[1]) * 1024 for line in status if line.startswith(("VmHWM", "VmRSS"))
                )
        return JSONResponse({"cpu": time.process_time(), "mb": peak / 1e6, "mb now": now / 1e6})

    async def without_web(request):
        async def drain(number):
            async for _ in agent.run("talk", store=database.session(f"bare/{number}")):
                pass

        await asyncio.gather(*map(drain, range(options.streams)))
        return JSONResponse(None)

    agent, database = nessi.Agent(Paced(options), tools=[flood, ask]), open_database(options.database)
    app = App(agent, database, user=lambda request: request.headers["x-user"])
    host = Starlette(routes=[Route("/usage", usage), Route("/without-web", without_web), Mount("/", app)])
    uvicorn.Server(uvicorn.Config(host, log_level="warning")).run([socket.socket(fileno=options.listener)])


async def get(session, path, user=""):
    async with session.get(path, headers={"x-user": user}) as response:
        return await response.json()


def send(session, user, text):
    return session.post("/conversations/c/messages", json={"input": text}, headers={"x-user": user})


async def talk(session, options, name):
    open_now = most_open = 0
    chunks_of = [[] for _ in range(options.streams)]

    async def listen(number):
        nonlocal open_now, most_open
        async with send(session, f"{name}{number}", "talk") as response:
            open_now += 1
            most_open = max(most_open, open_now)
            async for chunk in response.content.iter_any():
                chunks_of[number].append((time.time(), chunk))
            open_now -= 1

    before = await get(session, "/usage")
    await asyncio.gather(*map(listen, range(options.streams)))
    after = await get(session, "/usage")
    delays, received = [], 0
    for chunks in chunks_of:
        numbers = []
        for arrived, event in events_in(chunks):
            received += event["type"] != "history"
            if event["type"] == "block_delta":
                number, written = event["delta"].split("@")
                numbers.append(int(number))
                delays.append(1000 * (arrived - float(written)))
        if numbers != list(range(options.deltas)):
            sys.exit("A stream's deltas were missing, doubled or out of order.")
    delays.sort()
    return {
        "streams open at once": most_open,
        "events": received,
        "events lost": options.streams * (options.deltas + OTHER_EVENTS) - received,
        "median delay, ms": delays[len(delays) // 2],
        "99th percentile, ms": delays[len(delays) * 99 // 100],
        "server CPU per event, µs": (after["cpu"] - before["cpu"]) * 1e6 / received,
        "server's peak memory, MB": after["mb"],
    }


def events_in(chunks):
    rest = b""
    for arrived, chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from ((arrived, json.loads(line[6:])) for line in lines if line.startswith(b"data: "))


async def stall(session, options):
    """Clients that ask for a flood and read none of it. Their connections stay open."""
    before = await get(session, "/usage")
    responses = [await send(session, f"stalled{number}", "flood") for number in range(STALLED)]
    for number in range(STALLED):
        while (history := await get(session, "/conversations/c", f"stalled{number}"))["running"]:
            await asyncio.sleep(0.1)
        if history["loops"][0]["messages"][2]["isError"]:
            sys.exit("The flood failed.")
    growth = (await get(session, "/usage"))["mb"] - before["mb"]
    return responses, {"clients": STALLED, "events unread, MB": options.flood_mb, "memory growth, MB": growth}


async def until(response, type):
    async for line in response.content:
        if line.startswith(b"data: ") and (event := json.loads(line[6:]))["type"] == type:
            return event
    sys.exit(f"A stream ended without {type}.")


async def control(one, two, options):
    """The loop runs in `one`, and each order goes to `two`."""
    took = {name: [] for name in ("reattach", "a delta, model to client", "steer", "stop", "answer")}

    def order(user, action, body=None):
        return two.post(f"/conversations/c/{action}", json=body, headers={"x-user": user})

    for user in (f"w{number}" for number in range(21)):
        async with send(one, user, "go on") as own:
            await until(own, "block_delta")
            start = time.time()
            async with two.get("/conversations/c/events", headers={"x-user": user}) as other:
                await until(other, "history")
                took["reattach"].append(time.time() - start)
                for _ in range(5):
                    written = float((await until(other, "block_delta"))["delta"].split("@")[-1])
                took["a delta, model to client"].append(time.time() - written)
                start = time.time()
                async with order(user, "steer", {"text": "Shorter"}):
                    took["steer"].append(time.time() - start)
                start = time.time()
                async with order(user, "abort"):
                    if (await until(own, "loop_end"))["undelivered"] != ["Shorter"]:
                        sys.exit("The steering was lost.")
                    took["stop"].append(time.time() - start)
        async with send(one, user, "ask") as own:
            call_id, start = (await until(own, "tool_action_request"))["callId"], time.time()
            async with order(
                user, "answers", [{"type": "approval_response", "callId": call_id, "approved": True}]
            ):
                took["answer"].append((await until(own, "tool_execution_end"))["result"] - start)
    return {
        name: {"median, ms": 1000 * statistics.median(times[1:]), "slowest of 20, ms": 1000 * max(times[1:])}
        for name, times in took.items()  # the first opens connections
    }


async def history(session, options):
    async def cpu_ms(request):
        before = await get(session, "/usage")
        async with request as response:
            response.raise_for_status()
            await response.read()
        return 1000 * ((await get(session, "/usage"))["cpu"] - before["cpu"])

    async def costs(request):
        first, *later = [await cpu_ms(request()) for _ in range(11)]
        return {"first, ms of CPU": first, "later, ms of CPU": statistics.median(later)}

    def getting(path, user):
        return lambda: session.get(path, headers={"x-user": user})

    model = Paced(options)
    agent = nessi.Agent(model, compactor=lambda ctx: ("They agreed.", len(ctx.messages)))
    async with open_database(options.database) as database:
        store = nessi.MemoryStore()
        for count in range(2, 10_001, 2):
            await agent.run("Is that really so? " * 5, store=store)
            users = {100: ["100/c", "warm/c"], 1000: [f"many/c{n}" for n in range(100)], 10_000: ["10000/c"]}
            for name in users.get(count, ()):
                await database.session(f"web/{name}").append(await store.load(0), 0)
        for name in ("100/c", "10000/c"):
            await agent.compact(database.session(f"web/{name}"))
    await cpu_ms(send(session, "warm", "Hi"))
    figures = {
        f"POST after {n:,} compacted messages": await costs(lambda n=n: send(session, str(n), "Hi"))
        for n in (100, 10_000)
    }
    for count in (100, 10_000):
        figures[f"50 loops of the history of {count:,}"] = await costs(
            getting("/conversations/c?limit=50", str(count))
        )
    figures["the list of 100 conversations of 1,000"] = await costs(getting("/conversations", "many"))
    image = {
        "type": "file",
        "mediaType": "image/png",
        "data": base64.b64encode(b"\x89PNG" + bytes(5_000_000)).decode(),
    }
    before = await get(session, "/usage?collect")
    for number in range(20):
        for _ in range(2):
            await cpu_ms(send(session, f"images{number}", [image, image]))
    growth = (await get(session, "/usage?collect"))["mb now"] - before["mb now"]
    return figures | {"20 ended conversations with 20 MB of images each": {"memory growth, MB": growth}}


async def measure(urls, options):
    async with AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(client(url)) for url in urls]
        return await (control if options.workers else history if options.history else load)(
            *sessions, options
        )


def client(url):
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
    return aiohttp.ClientSession(url, connector=connector, timeout=timeout)


async def load(session, options):
    # The flood comes first, so that no earlier peak of memory hides it.
    responses, stalled = await stall(session, options)
    figures = {"stalled clients": stalled, "beside stalled clients": await talk(session, options, "a")}
    for response in responses:
        response.close()
    figures["alone"] = await talk(session, options, "b")
    before = await get(session, "/usage")
    await get(session, "/without-web")
    cpu = (await get(session, "/usage"))["cpu"] - before["cpu"]
    figures["the same loops without nessi.web"] = {
        "CPU per event, µs": cpu * 1e6 / figures["alone"]["events"]
    }
    return figures


@contextmanager
def server(database):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        own = ["--listener", str(listener.fileno()), "--database", database]
        with subprocess.Popen([sys.executable, *sys.argv, *own], pass_fds=[listener.fileno()]) as child:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                child.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"--streams": 500, "--deltas": 300, "--rate": 30, "--flood-mb": 500}.items():
        parser.add_argument(name, type=int, default=default)
    for name in ("--workers", "--history", "--json"):
        parser.add_argument(name, action="store_true")
    parser.add_argument("--listener", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--database")
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * options.streams), hard))
    if options.listener:
        return run_server(options)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        options.database = options.database or f"{folder}/load.db"
        urls = [stack.enter_context(server(options.database)) for _ in range(1 + options.workers)]
        figures = asyncio.run(measure(urls, options))
    if options.json:
        return print(json.dumps(figures))
    for title, rows in figures.items():
        print(title, *(f"  {name:28}{round(value, 1):>10,}" for name, value in rows.items()), sep="\n")
    return None


if __name__ == "__main__":
    main()
