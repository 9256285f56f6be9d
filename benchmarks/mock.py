"""A model server on loopback, in a process of its own, so that its CPU is not the client's.

The path chooses the protocol, and the model's name is a `Script`. Tool calls exist for Chat Completions only.
"""

import asyncio
import json
import re
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from . import frames
from .workloads import OLD_MARK, PROMPT, RESULT_MARK, Role, Script

ROOT = Path(__file__).resolve().parent.parent
_VENDORS = {
    b"/mistral/": frames.mistral,
    b"/responses": frames.responses,
    b"/messages": frames.anthropic,
    b":streamGenerateContent": frames.gemini,
    b"/api/chat": frames.ollama,
    b"/converse-stream": frames.bedrock,
    b":streamRawPredict": frames.anthropic,
}
_CONTENT_TYPES = {
    b"/api/chat": b"application/x-ndjson",
    b"/converse-stream": b"application/vnd.amazon.eventstream",
}
_SCRIPT = re.compile(rb"script((?:-\d+){%d})" % len(Script()))
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_STREAM = re.compile(rb'"stream": *true')
_LAST_CHUNK = b"0\r\n\r\n"


class Fault(IntEnum):
    NONE = 0
    OVERLOADED = 1
    HANGS_UP = 2
    ERROR_FRAME = 3
    STALLS = 4


class Mock(NamedTuple):
    url: str
    tls_url: str
    ca_file: str


@contextmanager
def running() -> Iterator[Mock]:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.mock", ca_file := f"{folder}/ca.pem"]
        with subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            yield Mock(*process.stdout.readline().split(), ca_file)


def _refusal(status: str, message: str) -> bytes:
    body = json.dumps({"error": {"message": message}})
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\nretry-after: 0\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def _frames(vendor: bytes | None, script: Script, old_messages: int, results: int) -> Iterator[bytes]:
    tokens = script.answer(old_messages, results)
    if vendor:
        return _VENDORS[vendor](tokens)
    if script.role in (Role.FIRST, Role.SECOND):
        if results % 2 != (script.role == Role.SECOND):
            return frames.chat(["The wrong agent was asked."])
        if results < script.calls:
            return frames.chat_call(f"transfer_to_{'first' if results % 2 else 'second'}", {}, results)
    elif script.role and results < script.calls * script.width:
        key = "task" if script.role == Role.DELEGATES else "input"
        return frames.chat_call("helper", {key: PROMPT}, results, script.width)
    if results < script.calls:
        return frames.chat_call(*script.call(results), results)
    if script.as_json and script.calls:
        return frames.chat_call("submit_result", {"text": "".join(tokens)}, results)
    if script.as_json:
        tokens = ['{"text":"', *(json.dumps(token, ensure_ascii=False)[1:-1] for token in tokens), '"}']
    return frames.chat(tokens, results)


@lru_cache(maxsize=2048)
def _writes(vendor: bytes | None, script: Script, old_messages: int, results: int) -> list[bytes]:
    if script.fault == Fault.OVERLOADED:
        return [_refusal("503 Service Unavailable", "Overloaded.")]
    reply = list(_frames(vendor, script, old_messages, results))
    if script.fault:
        reply[3:] = (
            [frames.data({"error": {"message": "Broke down."}})] if script.fault == Fault.ERROR_FRAME else []
        )
    kind = _CONTENT_TYPES.get(vendor, b"text/event-stream")
    writes = [b"%x\r\n%b\r\n" % (len(frame), frame) for frame in reply]
    writes[0] = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n%b" % (
        kind,
        writes[0],
    )
    if script.fault not in (Fault.HANGS_UP, Fault.STALLS):
        writes[-1] += _LAST_CHUNK
    if not script.gap_ms:
        return [b"".join(writes)]
    return [*writes[: script.deltas + 1], b"".join(writes[script.deltas + 1 :])]


class _Connection(asyncio.Protocol):
    """Not aiohttp's server: on two cores, the mock must pace 10,000 writes a second and leave the client alone."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._request = bytearray()

    def data_received(self, data: bytes) -> None:
        request = self._request
        request += data
        if (head := request.find(b"\r\n\r\n")) < 0:
            return
        length = _LENGTH.search(request, 0, head)
        if len(request) >= head + 4 + (int(length[1]) if length else 0):
            self._request = bytearray()
            self._answer(request)

    def _answer(self, request: bytearray) -> None:
        if not (found := _SCRIPT.search(request)):
            self._transport.write(_refusal("404 Not Found", "The model's name is no script."))
            return
        script = Script.of(found[0].decode())
        if script.role == Role.HELPER and not _STREAM.search(request):
            body = frames.chat_whole("".join(script.answer(0, 0)))
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
            self._transport.write(head % len(body) + body)
            return
        first_line = request[: request.find(b"\r\n")]
        vendor = next((path for path in _VENDORS if path in first_line), None)
        # A hand-over's result is in the client's own words.
        mark = '"tool_call_id"' if script.role in (Role.FIRST, Role.SECOND) else RESULT_MARK
        writes = _writes(vendor, script, request.count(OLD_MARK.encode()), request.count(mark.encode()))
        self._send(script, writes, 0)

    def _send(self, script: Script, writes: list[bytes], index: int) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(writes[index])
        if index + 1 < len(writes):
            asyncio.get_running_loop().call_later(script.gap_ms / 1000, self._send, script, writes, index + 1)
        elif script.fault == Fault.HANGS_UP:
            self._transport.close()


async def _serve(ca_file: str) -> None:
    import trustme

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    urls = []
    for scheme, tls in (("http", None), ("https", context)):
        server = await asyncio.get_running_loop().create_server(
            _Connection, "127.0.0.1", 0, ssl=tls, backlog=4096
        )
        urls.append(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    print(*urls, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the parent leaves, however it does


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
