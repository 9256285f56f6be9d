"""The app behind a real server on loopback, a client for it, and an agent that a test can hold up."""

import asyncio
import json
import re
import socket
import sys
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import nessi
from nessi.ai import Usage
from nessi.testing import Scripted
from nessi.web import App


class Dictated(Scripted):
    """Once its replies are used up, it writes what the test says, piece by piece."""

    def __init__(self, *replies):
        super().__init__(*replies)
        self.pieces = asyncio.Queue()

    def say(self, *pieces, end=False):
        for piece in (*pieces, None) if end else pieces:
            self.pieces.put_nowait(piece)

    async def send(self, request, outlet):
        if self.unused:
            return await super().send(request, outlet)
        reply = outlet.begin(self, request)
        self.requests.append(request)
        reply.sent = True
        draft = reply.start("text")
        while (piece := await self.pieces.get()) is not None:
            reply.write(draft, piece)
            await outlet.flush()
            await asyncio.sleep(0)
        reply.end(draft)
        reply.usage, reply.finish_reason = Usage(10, 5), "stop"
        return outlet.finish()


class Redact(nessi.Middleware):
    def input(self, ctx, message):
        if "forbidden" in message.text:
            raise nessi.Blocked("That is not allowed.")
        return nessi.UserMessage(message.text.replace("4111", "[card]"))


class Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


def by_header(request):
    return request.headers.get("x-user")


@asynccontextmanager
async def served(agent, database, port=0, **options):
    """A client, signed in as ada, of the app mounted at /chat."""
    app = App(agent, database, **{"user": by_header, "shutdown_grace": 0.05} | options)
    host = Starlette(routes=[Mount("/chat", app)])
    server = Server(
        uvicorn.Config(host, log_config=None, ws="none", lifespan="off", timeout_graceful_shutdown=5)
    )
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat/"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with app, aiohttp.ClientSession(headers={"x-user": "ada"}) as session:
                yield Client(session, url, app, server)
        finally:
            server.should_exit = True
            await task


class Client:
    def __init__(self, session, url, app=None, server=None):
        self.session, self.url, self.app, self.server = session, url, app, server

    async def open(self, method, path, body=None, **options):
        return await self.session.request(method, self.url + path, json=body, **options)

    async def status(self, method, path, body=None, **options):
        async with await self.open(method, path, body, **options) as response:
            await response.read()
            return response.status

    async def stream(self, action, body=None, **options):
        method = "GET" if action == "events" else "POST"
        response = await self.open(method, f"conversations/c/{action}", body, **options)
        assert response.status == 200, await response.text()
        return Stream(response)

    async def run(self, action, body=None, **options):
        return await (await self.stream(action, body, **options)).rest()

    async def get(self, path, **options):
        async with await self.open("GET", path, **options) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def history(self):
        return await self.get("conversations/c")

    async def is_idle(self):
        return not (await self.get("conversations/c/state"))["running"]

    async def said(self):
        loops = (await self.history())["loops"]
        messages = [message for loop in loops for message in loop["messages"] if "content" in message]
        return [part["text"] for message in messages for part in message["content"] if "text" in part]

    def drop_connections(self):
        for connection in list(self.server.server_state.connections):
            connection.transport.abort()


class Stream:
    def __init__(self, response):
        self.response, self.last_id, self._buffer = response, None, b""

    async def next(self):
        while b"\n\n" not in self._buffer:
            if not (chunk := await self.response.content.readany()):
                return None
            self._buffer += chunk
        frame, self._buffer = self._buffer.split(b"\n\n", 1)
        fields = dict(line.split(": ", 1) for line in frame.decode().split("\n"))
        self.last_id = fields.get("id", self.last_id)
        return json.loads(fields["data"]) if "data" in fields else await self.next()

    async def until(self, type):
        events = [await self.next()]
        while events[-1]["type"] != type:
            events.append(await self.next())
        return events

    async def rest(self):
        events = []
        while event := await self.next():
            events.append(event)
        return events

    def drop(self):
        self.response.close()


def text_of(events):
    return "".join(event["delta"] for event in events if event["type"] == "block_delta")


def approval(request, approved=True):
    return {"type": "approval_response", "callId": request["callId"], "approved": approved}


async def eventually(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def process(*command, **options):
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, **options)
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()


@asynccontextmanager
async def worker(app, app_dir, *, path="/", headers=None, **options):
    """A client of `app` in a uvicorn process, which is killed at the end."""
    command = sys.executable, "-m", "uvicorn", "--app-dir", app_dir, app, "--port", "0", "--no-access-log"
    async with process(*command, stderr=asyncio.subprocess.STDOUT, **options) as child:
        log = (await child.stdout.readuntil(b"CTRL+C")).decode()
        async with aiohttp.ClientSession(headers=headers or {"x-user": "ada"}) as session:
            yield Client(session, re.search(r"http://\S+", log)[0] + path, server=child)
