"""Checks and seeds for the web app's request bodies. The app is called directly, with no socket."""

import asyncio
import json
import logging
import tempfile

import nessi
from fuzz.values import lines
from nessi.stores import SQLite
from nessi.testing import Scripted
from nessi.web import App
from nessi.web._markdown import trees


class Unexpected(logging.Handler):
    """Collects the exceptions that nessi logs instead of raising."""

    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])


@nessi.tool(needs_approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return "Refunded."


def reply_to(request):
    """Asks for an approval first, and for the client's own tool if it has one."""
    if len(request.messages) > 1:
        return "Done."
    calls = [nessi.ToolCall("c1", "refund", {"order": 7}), nessi.ToolCall("c2", "locate", {})]
    return calls[: len(request.tools)]


async def post(app, path, body):
    """The response's status. The client hangs up after a moment, as a stream may wait for an answer."""
    headers = [(b"content-type", b"application/json"), (b"host", b"localhost")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    if path.endswith("/answers"):  # it takes a list, and only objects are mutated as JSON
        body = b"[%s]" % body
    unread, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return unread.pop() if unread else await asyncio.sleep(0.1, {"type": "http.disconnect"})

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    return sent[0]["status"]


async def statuses(paths, data):
    """Posts each line to the next of `paths`, and starts over after the last."""
    agent = nessi.Agent(Scripted(reply_to, repeat=True), tools=[refund])
    bodies = [line for line in data.splitlines() if line][:6]
    with tempfile.TemporaryDirectory() as folder:
        database = SQLite(f"{folder}/chat.db")
        async with database, App(agent, database, user=lambda request: "ada", shutdown_grace=0) as app:
            return [await post(app, paths[at % len(paths)], body) for at, body in enumerate(bodies)]


def check_requests(paths, data):
    """Whatever a client sends is served, or refused as the client's fault."""
    logger, unexpected = logging.getLogger("nessi"), Unexpected()
    logger.addHandler(unexpected)
    try:
        assert all(status < 500 for status in asyncio.run(statuses(paths, data)))
    finally:
        logger.removeHandler(unexpected)
    if unexpected.errors:
        raise unexpected.errors[0]


OWN_PATHS = [f"/conversations/c/{action}" for action in ("messages", "steer", "answers", "regenerate")]
PNG = "iVBORw0KGgo="


def own_seeds():
    parts = ["Refund it.", {"type": "file", "data": PNG, "mediaType": "image/png", "filename": "a.png"}]
    answer = {"type": "approval_response", "callId": "c1", "approved": True, "args": {"order": 8}}
    return [
        lines({"input": parts, "loopId": "u1"}, {"text": "Be quick.", "id": "s1"}, answer, {"loopId": "u2"})
    ]


def ai_sdk_seeds():
    image = {"type": "file", "url": f"data:image/png;base64,{PNG}", "mediaType": "image/png"}
    asked = {"id": "u1", "role": "user", "parts": [{"type": "text", "text": "Refund it."}, image]}
    approval = {"id": "c1", "approved": True, "reason": "Fine."}
    call = {"type": "tool-refund", "toolCallId": "c1", "state": "approval-responded", "approval": approval}
    reply = {"id": "u1/assistant", "role": "assistant", "parts": [call]}
    return [
        lines(
            {"id": "c", "messages": [asked]},
            {"id": "c", "messages": [asked, reply], "trigger": "submit-message", "messageId": reply["id"]},
            {"id": "c", "messages": [asked], "trigger": "regenerate-message"},
        )
    ]


def ag_ui_seeds():
    image = {"type": "image", "source": {"type": "data", "value": PNG, "mimeType": "image/png"}}
    asked = {"id": "u1", "role": "user", "content": [{"type": "text", "text": "Refund it."}, image]}
    schema = {"type": "object", "properties": {"exact": {"type": "boolean"}}}
    tools = [{"name": "locate", "description": "Find the user.", "parameters": schema}]
    run = {"threadId": "c", "runId": "r", "state": {}, "context": [], "tools": tools, "forwardedProps": {}}
    result = {"id": "t1", "role": "tool", "toolCallId": "c2", "content": "Ulm"}
    payload = {"approved": True, "reason": "Fine.", "editedArgs": {"order": 8}}
    resume = [{"interruptId": "c1", "status": "resolved", "payload": payload}]
    return [
        lines(
            run | {"messages": [asked]},
            run | {"messages": [asked, result], "resume": resume},
            run | {"messages": [asked], "forwardedProps": {"rewind": True}},
        )
    ]


def check_markdown(data):
    """Any text gives a tree of plain data, or none. No link in it can run code."""
    [tree] = asyncio.run(trees([data.decode("utf-8", "replace")]))
    nodes = list(json.loads(json.dumps(tree))["blocks"]) if tree else []
    for node in nodes:
        if isinstance(node, list):
            tag, properties, *children = node
            assert tag not in ("script", "img", "iframe")
            address = properties.get("href", "").lower()
            assert not address or address.startswith(("http://", "https://", "mailto:")), address
            nodes += children


def markdown_seeds():
    return [
        b"# Title\n\n- [x] *a* **b** `c` __init__ 2*3*4\n  1. [d](https://example.com) ![e](http://example.com/f)\n",
        b"| a | b |\n|:-|-:|\n| $x$ | www.example.com |\n\n> [g]\n\n[g]: mailto:ada@example.com\n[h](javascript:i)",
        b"$$\n- 3x\n=\n$$\n\\[ y \\]\n\\begin{align}\nz\n\\end{align}\n\n```python\nprint(1)\n",
    ]
