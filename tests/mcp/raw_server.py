"""A stdio server that says what a test tells it to. Its arguments name further tools, listed two to a page."""

import json
import os
import sys

names = ["reply", "relist", "crash", "about", "typed", *sys.argv[1:]]
TYPED = {"outputSchema": {"type": "object", "required": ["n"]}}
EXTRA = {"typed": TYPED, **json.loads(os.environ.get("EXTRA", "{}"))}  # further fields, by a tool's name


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method, params):
    match method, params.get("name"):
        case "initialize", _:
            offer = {
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "raw", "version": "1"},
                "instructions": f"I am process {os.getpid()}.",
            }
            return {"result": {"protocolVersion": "2025-11-25", **offer}}
        case "tools/list", _:
            start = int(params.get("cursor", 0))
            tools = [
                {"name": name, "inputSchema": {"type": "object"}, **EXTRA.get(name, {})}
                for name in names[start : start + 2]
            ]
            return {
                "result": {"tools": tools, **({"nextCursor": str(start + 2)} if names[start + 2 :] else {})}
            }
        case "tools/call", "reply" | "typed":
            return params["arguments"]
        case "tools/call", "relist":
            names[:] = params["arguments"]["names"]
            send(method="notifications/tools/list_changed")
            return {"result": {"content": []}}
        case "tools/call", "crash":
            with open(params["arguments"]["log"], "a") as log:
                log.write("ran\n")
            os._exit(1)
        case "tools/call", "flood":
            while True:
                sys.stdout.write("x" * 65536)
        case "tools/call", name:
            about = {
                "name": name,
                "pid": os.getpid(),
                "args": sys.argv[1:],
                "env": dict(os.environ),
                "cwd": os.getcwd(),
            }
            return {"result": {"content": [], "structuredContent": about}}
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" in request:
        send(id=request["id"], **answer(request["method"], request.get("params") or {}))
