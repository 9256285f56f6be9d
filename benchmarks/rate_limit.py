"""Start many calls at once against a stand-in with a rate limit, and count what fails.

python benchmarks/rate_limit.py --calls 5000 --per-second 400
"""

import argparse
import asyncio
import math
import multiprocessing
import resource
import socket
import sys
import time
from collections import Counter

import aiohttp
from aiohttp import web

from nessi import ai

ANSWER = {
    "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 5, "completion_tokens": 1},
}


def serve(listener, options):
    """Allows so many requests in each second of its clock."""
    seconds, statuses = Counter(), Counter()

    async def complete(request):
        await request.read()
        second = math.floor(time.monotonic())
        seconds[second] += 1
        if seconds[second] > options.per_second:
            statuses["refused"] += 1
            headers = {} if options.no_retry_after else {"retry-after": "1"}
            return web.json_response({"error": {"message": "Slow down."}}, status=429, headers=headers)
        await asyncio.sleep(options.latency)
        return web.json_response(ANSWER)

    async def refused(request):
        return web.json_response(statuses["refused"])

    allow_open_files(options.calls + 100)
    app = web.Application()
    app.add_routes([web.post("/chat/completions", complete), web.get("/refused", refused)])
    web.run_app(app, sock=listener, backlog=options.calls, print=None, access_log=None, shutdown_timeout=0.1)


def allow_open_files(count):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


async def batch(name, url, options):
    model = ai.vllm("m", base_url=url, proxy="")
    if name == "limited":
        model = ai.limited(model, requests_per_minute=options.per_second * 60)
    started, cpu = time.monotonic(), time.process_time()
    results = await asyncio.gather(
        *(model.complete("Hi") for _ in range(options.calls)), return_exceptions=True
    )
    seconds, cpu = time.monotonic() - started, time.process_time() - cpu
    await ai.aclose()
    async with aiohttp.ClientSession() as session, session.get(f"{url}/refused") as response:
        refused = await response.json()
    failures = [result for result in results if isinstance(result, BaseException)]
    print(f"{name}: {len(failures)} failed, {refused} got a 429, {seconds:.1f} s, {cpu:.1f} s of CPU")
    for message, count in Counter(map(str, failures)).most_common(3):
        print(f"  {count}: {message}")
    return len(failures)


def measure(name, options):
    with socket.create_server(("127.0.0.1", 0), backlog=options.calls) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, options))
        server.start()
        try:
            time.sleep(2)  # requests that piled up while it starts would reach it as one burst
            allow_open_files(options.open_files or options.calls + 100)
            return asyncio.run(batch(name, f"http://127.0.0.1:{listener.getsockname()[1]}", options))
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--per-second", type=int, default=400)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds that an answer takes")
    parser.add_argument("--no-retry-after", action="store_true")
    parser.add_argument("--open-files", type=int, help="the client's limit; by default enough for all calls")
    parser.add_argument("--only", choices=["defaults", "limited"])
    options = parser.parse_args()
    names = [options.only] if options.only else ["defaults", "limited"]
    sys.exit(sum(measure(name, options) for name in names) > 0)
