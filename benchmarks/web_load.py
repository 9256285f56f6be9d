"""Many open streams in one server process, and clients that stop reading. For Linux and macOS.

    python benchmarks/web_load.py [--streams 500] [--deltas 300] [--rate 30] [--flood-mb 500] [--json]

The server is a child process: nessi.web on uvicorn and SQLite, with a model that writes at a fixed rate once
all streams are open. Each delta holds its number and its time, so the client sees any loss and delay.
"""

import argparse
import asyncio
import json
import resource
import socket
import subprocess
import sys
import tempfile
import time

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import nessi
from nessi.ai import Usage, WritingProvider
from nessi.stores import SQLite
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
        else:
            draft = reply.start("text")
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


def run_server(options):
    async def flood(ctx: nessi.ToolContext) -> None:
        """Progress is not stored, so whatever memory it takes is held for a reader."""
        for number in range(options.flood_mb * 100 // STALLED):
            ctx.progress(f"{number:10000}")
            await asyncio.sleep(0)

    async def usage(request):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if sys.platform == "linux":  # where ru_maxrss starts at the parent's size
            with open("/proc/self/status") as status:
                peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
        return JSONResponse({"cpu": time.process_time(), "mb": peak / 1e6})

    async def without_web(request):
        async def drain(number):
            async for _ in agent.run("talk", store=database.session(f"bare/{number}")):
                pass

        await asyncio.gather(*map(drain, range(options.streams)))
        return JSONResponse(None)

    agent, database = nessi.Agent(Paced(options), tools=[flood]), SQLite(options.database)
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


async def measure(url, options):
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"--streams": 500, "--deltas": 300, "--rate": 30, "--flood-mb": 500}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--listener", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--database", help=argparse.SUPPRESS)
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * options.streams), hard))
    if options.listener:
        return run_server(options)
    with (
        socket.create_server(("127.0.0.1", 0), backlog=2048) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        own = ["--listener", str(listener.fileno()), "--database", f"{folder}/load.db"]
        with subprocess.Popen([sys.executable, *sys.argv, *own], pass_fds=[listener.fileno()]) as server:
            try:
                figures = asyncio.run(measure(f"http://127.0.0.1:{listener.getsockname()[1]}", options))
            finally:
                server.kill()
    if options.json:
        return print(json.dumps(figures))
    for title, rows in figures.items():
        print(title, *(f"  {name:28}{round(value, 1):>10,}" for name, value in rows.items()), sep="\n")
    return None


if __name__ == "__main__":
    main()
