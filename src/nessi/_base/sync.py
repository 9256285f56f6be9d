"""The sync API: the async one, run on an event loop in a thread of its own."""

import asyncio
import atexit
import os
import sys
import threading
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any


class _LoopThread:
    def __init__(self) -> None:
        made = Future[asyncio.AbstractEventLoop]()  # in its thread, since gevent's selector serves only one
        self.thread = threading.Thread(target=self._run, args=[made], name="nessi-loop", daemon=True)
        self.thread.start()
        self.loop = made.result()
        atexit.register(self._stop)

    def _run(self, made: Future[asyncio.AbstractEventLoop]) -> None:
        try:
            loop = asyncio.new_event_loop()
        except Exception as error:
            made.set_exception(error)
            return
        made.set_result(loop)
        # The runner's exit cancels what is left and closes the connections.
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    def _stop(self) -> None:
        if self.thread.is_alive():
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join(5)


_threads: dict[int, _LoopThread] = {}  # by process id, because a thread does not survive a fork
_starting = threading.Lock()


def green_threads_problem(subject: str) -> str | None:
    """Greenlets share one thread, so all would see our event loop as theirs, and none runs while another blocks."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and (gevent.is_module_patched("threading") or gevent.is_module_patched("queue")):
        library, patch = "gevent", "patch_all(thread=False, queue=False)"
    elif eventlet and eventlet.is_monkey_patched("thread"):
        library, patch = "eventlet", "monkey_patch(thread=False)"
    else:
        return None
    return (
        f"{subject} needs real threads, and {library} has patched them. Use threaded workers, such as "
        f"gunicorn's `--worker-class gthread` or Celery's `--pool threads`, or call `{patch}`."
    )


def background_loop() -> asyncio.AbstractEventLoop:
    """The event loop for a caller that is about to block on it."""
    if problem := green_threads_problem("nessi's sync API"):
        raise RuntimeError(problem)
    with _starting:
        running = _threads.get(os.getpid()) or _threads.setdefault(os.getpid(), _LoopThread())
    if running.thread is threading.current_thread():
        raise RuntimeError("Blocking here would freeze nessi's event loop: use `await` or `async for`.")
    return running.loop


def can_block() -> bool:
    """False where waiting for the loop thread would never end, as a finaliser may find."""
    running = _threads.get(os.getpid())
    return bool(running and running.thread.is_alive() and running.thread is not threading.current_thread())


def wait[T](awaitable: Awaitable[T]) -> T:
    """Await from sync code, also in Jupyter. Ctrl-C cancels the work and waits for its clean-up."""
    loop = background_loop()
    outcome: Future[asyncio.Future[T]] = Future()
    exits: list[BaseException] = []
    tasks: list[asyncio.Future[T]] = []

    async def run() -> T:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # in a task, these would end the event loop
            exits.append(error)
            raise asyncio.CancelledError from None

    def start() -> None:
        tasks.append(loop.create_task(run()))
        tasks[0].add_done_callback(outcome.set_result)

    def cancel() -> None:
        if not tasks:  # the interrupt came before `start` was handed over
            start()
        tasks[0].cancel()

    try:
        loop.call_soon_threadsafe(start)  # the work can be running before this returns
        task = outcome.result()
    except BaseException:
        loop.call_soon_threadsafe(cancel)
        outcome.result()
        raise
    if exits:
        raise exits[0]
    return task.result()


def iterate[T](batches: AsyncGenerator[list[T]]) -> Generator[T]:
    try:
        while (batch := wait(anext(batches, None))) is not None:
            yield from batch
    finally:
        if can_block():
            wait(batches.aclose())


@types.coroutine
def next_round() -> Generator[None]:
    """`asyncio.sleep(0)`, with one frame less."""
    yield


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def resolve_all(futures: Iterable[asyncio.Future[None]]) -> None:
    """From any thread."""
    for future in futures:
        call_on(future.get_loop(), partial(resolve, future))


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """Call at once on the loop's own thread, and soon from any other."""
    try:
        is_here = asyncio.get_running_loop() is loop
    except RuntimeError:
        is_here = False
    if is_here:
        function()
    elif not loop.is_closed():
        loop.call_soon_threadsafe(function)


async def finished(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Wait for them however often the caller is cancelled meanwhile, and then let that through."""
    cancellation = None
    while not all(task.done() for task in tasks):
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation
