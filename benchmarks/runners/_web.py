"""One message to the web app, called as an ASGI server calls it. Only the frames with the answer are parsed."""

import asyncio
import json

from ..workloads import PROMPT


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
        for line in message.get("body", b"").split(b"\n"):
            if line.startswith(b'data: {"type":"output_delta"'):
                updates += 1
            elif is_typed and line.startswith(b'data: {"type":"loop_end"'):
                on_text(json.dumps(_data(line)["output"], ensure_ascii=False, separators=(",", ":")))
            elif not is_typed and line.startswith(b'data: {"type":"block_delta"'):
                event = _data(line)
                if event["kind"] == "text":
                    on_text(event["delta"])

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    await app(scope, incoming.get, send)
    return updates


def _data(line):
    return json.loads(line.removeprefix(b"data: "))
