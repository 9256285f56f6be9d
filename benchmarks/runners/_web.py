"""One message to the web app, called as an ASGI server calls it. Only the frames with the answer are parsed."""

import asyncio
import json
import re

from ..workloads import PROMPT

_TEXT = re.compile(rb'\ndata: \{"type":"(block_delta)",(.*)')
_VALUE = re.compile(rb'\ndata: \{"type":"(output_delta|loop_end)",(.*)')


async def post(app, conversation, is_typed, on_text):
    """Returns the number of partial values."""
    path, updates = f"/conversations/{conversation}/messages", 0
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps({"input": PROMPT}).encode()})

    async def send(message):
        nonlocal updates
        if message.get("status", 200) != 200:
            raise RuntimeError(f"The web app answered with {message['status']}.")
        body = message.get("body", b"")
        for kind, data in (_VALUE if is_typed else _TEXT).findall(body):
            if kind == b"output_delta":
                updates += 1
                continue
            event = json.loads(b"{" + data)
            if is_typed:
                on_text(json.dumps(event["output"], ensure_ascii=False, separators=(",", ":")))
            elif event["kind"] == "text":
                on_text(event["delta"])

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    await app(scope, incoming.get, send)
    return updates
