"""Starts, shares and ends the worker processes.

A worker reads its `Settings` as a line on stdin and ends when stdin closes, so it goes with this process.
On stdout it writes one line that starts with `OUTCOME`: its `Endpoint`, or why it failed.
Any other line there is a complaint of llama.cpp's.
"""

import asyncio
import atexit
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

import msgspec

OUTCOME = b"outcome "


class Settings(msgspec.Struct, frozen=True):
    model: str
    """An absolute path, or else a repository."""
    context_window: int
    threads: int | None
    chat_template: str | None


class Endpoint(msgspec.Struct, frozen=True):
    url: str
    key: str
    context_window: int
    supports_tools: bool

    def __repr__(self) -> str:
        return f"<Endpoint {self.url}>"


_OUTCOME = msgspec.json.Decoder(Endpoint | str)


class _Worker:
    def __init__(self, settings: Settings) -> None:
        self.waiting = 0
        self.ended = False
        # Not asyncio's: any thread and any event loop may wait for it, and none of them may cancel it.
        self.endpoint: Future[Endpoint | str] = Future()
        self.endpoint.set_running_or_notify_cancel()
        self._parent = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}._worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # By default waiting threads spin, which starves the working ones as soon as one core is busy.
            env={
                "OMP_WAIT_POLICY": "PASSIVE",
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            },
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        threading.Thread(target=self._watch, args=[settings], name="nessi-local", daemon=True).start()
        atexit.register(self._end_at_exit)

    @property
    def is_alive(self) -> bool:
        return not self.ended and self._process.poll() is None

    def end(self) -> None:
        if not self.ended:  # a second signal would cut its cleaning up short
            self.ended = True
            self._process.terminate()

    def _end_at_exit(self) -> None:
        if os.getpid() == self._parent:
            self.end()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)  # time to remove a half-written file
            self._process.kill()

    def _watch(self, settings: Settings) -> None:
        failure = complaint = ""
        with suppress(OSError), self._process as process:
            assert process.stdin and process.stdout
            process.stdin.write(msgspec.json.encode(settings) + b"\n")
            process.stdin.flush()
            for line in process.stdout:
                if self.endpoint.done():
                    continue  # a full pipe would stop the server
                if not line.startswith(OUTCOME):
                    # The first complaint is the cause, and later ones its effects.
                    complaint = complaint or re.sub(r"^[\d.]+ E ", "", line.decode(errors="replace").strip())
                elif isinstance(outcome := _OUTCOME.decode(line.removeprefix(OUTCOME)), Endpoint):
                    self.endpoint.set_result(outcome)
                else:
                    failure = outcome
            self.ended = True  # before the wait for its status, so that no request is sent to it meanwhile
        self.ended = True
        atexit.unregister(self._end_at_exit)
        if not self.endpoint.done():
            failure = failure or f"the model's process ended with status {self._process.wait()}"
            self.endpoint.set_result(f"{failure} ({complaint})" if complaint else failure)


_lock = threading.Lock()
_workers: dict[tuple[int, Settings], _Worker] = {}


async def serve(settings: Settings) -> Endpoint:
    """Wait for the one server with these settings, or raise `ChildProcessError`.

    A server that has ended is started anew. Loading stops when nobody is left waiting for it.
    """
    key = os.getpid(), settings  # a forked process has its parent's table, but not the threads behind it
    with _lock:
        worker = _workers.get(key)
        if worker is None or not worker.is_alive:
            worker = _workers[key] = _Worker(settings)
        worker.waiting += 1
    try:
        outcome = await asyncio.wrap_future(worker.endpoint)
    finally:
        with _lock:
            worker.waiting -= 1
            if not (worker.waiting or worker.endpoint.done()):
                worker.end()
    if isinstance(outcome, str):
        raise ChildProcessError(outcome)
    return outcome
