"""A scripted HTTP server on loopback, which sends exactly the bytes that a test gives it."""

import asyncio
import json
from dataclasses import dataclass, field

HANG = object()  # as a chunk: say no more until the client hangs up
DROP = object()  # as a chunk: close the connection in the middle of the body


@dataclass
class Response:
    """`chunks` holds bytes, seconds to wait, `HANG` or `DROP`."""

    chunks: object
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    """Answers with `responses` in turn, then with the last again. One may be a function of the request."""

    def __init__(self, *responses, ssl=None):
        self.responses, self.requests, self.ssl = responses, [], ssl
        self.connections = 0
        self.answering = 0
        self.tasks = set()

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.serve, "127.0.0.1", 0, ssl=self.ssl, backlog=1024)
        self.url = f"{'https' if self.ssl else 'http'}://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self.server.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks)

    async def idle(self):
        """Wait until every response has ended, or lost its client."""
        async with asyncio.timeout(10):
            while self.answering:
                await asyncio.sleep(0.002)

    async def serve(self, reader, writer):
        self.connections += 1
        self.tasks.add(asyncio.current_task())
        try:
            while await self.answer(await self.read(reader), reader, writer):
                pass
        except asyncio.IncompleteReadError, OSError, asyncio.CancelledError:
            pass
        finally:
            writer.transport.abort()
            self.tasks.discard(asyncio.current_task())

    async def read(self, reader):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return Request(
            first.split()[1], headers, await reader.readexactly(int(headers.get("content-length", 0)))
        )

    async def answer(self, request, reader, writer):
        response = self.responses[min(len(self.requests), len(self.responses) - 1)]
        self.requests.append(request)
        self.answering += 1
        try:
            response = response(request) if callable(response) else response
            if response is HANG:
                return await reader.read()
            head = "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
            writer.write(f"HTTP/1.1 {response.status} X\r\n{head}transfer-encoding: chunked\r\n\r\n".encode())
            for chunk in response.chunks:
                if chunk is HANG:
                    return await reader.read()
                if chunk is DROP:
                    return False
                if not isinstance(chunk, bytes):
                    await asyncio.sleep(chunk)
                elif chunk:
                    writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                    await writer.drain()
            writer.write(b"0\r\n\r\n")
            return True
        finally:
            self.answering -= 1


def document(value, status=200, headers=None):
    return Response(
        [json.dumps(value).encode()], status, {"content-type": "application/json"} | (headers or {})
    )


def sse(value):
    return f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n".encode()


def chat_delta(**delta):
    return sse({"choices": [{"index": 0, "delta": delta}]})


def chat_call(name, arguments, id="c1", index=0):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return chat_delta(
        tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]
    )


def chat(*chunks, finish="stop", tokens=(10, 5)):
    """A whole Chat Completions stream. A string is a text delta."""
    chunks = [chat_delta(content=chunk) if isinstance(chunk, str) else chunk for chunk in chunks]
    end = sse({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    usage = sse({"choices": [], "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}})
    return Response([*chunks, end + usage + sse("[DONE]")])
