"""A pool of blocking connections, each with a thread of its own. It belongs to no event loop.

It grows with the work as far as the server lets it, and soon gives back what it no longer needs.
No connection is open while the process forks. SQLite's locks would be wrong in the child, which
can lose commits, and a Postgres socket would have two readers.
"""

import asyncio
import atexit
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

from .. import StoreError
from .._base.sync import green_threads_problem
from ._outages import TIMEOUT, TryAgain

_IDLE_SECONDS = 60  # for the last connection
_SURPLUS_SECONDS = 5  # for the others, which another process may be waiting for
_REFUSED_SECONDS = 1
_EXIT_SECONDS = 2
_NO_CONTEXT = contextvars.Context()  # a cancelled timer keeps its context, and with that a whole conversation


class _Closable(Protocol):
    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


class _Job(NamedTuple):
    work: Callable[[Any], object]
    writes: bool
    future: asyncio.Future[Any]


class Workers[C: _Closable]:
    """Given a `transaction`, the writes that are waiting share one, and so one flush to the disk."""

    def __init__(
        self,
        connect: Callable[[], C],
        size: int,
        transaction: Callable[[C], AbstractContextManager[object]] | None = None,
    ) -> None:
        self._connect, self._size, self._transaction = connect, size, transaction
        self._start_afresh()
        _pools.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # `stop` can be called by the garbage collector
        self._jobs = SimpleQueue[_Job | None]()
        self._threads: list[_Thread] = []
        self._callers = 0
        self._all_busy_at = self._grows_from = 0.0

    async def run[T](self, work: Callable[[C], T], seconds: float, *, writes: bool = False) -> T:
        """The work is done even if its caller is cancelled, or gets a `TimeoutError`."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        with self._lock:
            if self._callers + 1 >= (count := len(self._threads)):
                self._all_busy_at = now = time.monotonic()
                if count <= min(self._callers, self._size - 1) and (not count or now >= self._grows_from):
                    self._threads.append(_Thread(self))
            self._callers += 1
            timer = loop.call_later(seconds, _time_out, future, context=_NO_CONTEXT.copy())
            self._jobs.put(_Job(work, writes, future))  # last, or the thread wakes only to wait for the GIL
        try:
            return await future
        finally:
            timer.cancel()
            with self._lock:
                self._callers -= 1

    def stop(self) -> list[Future[None]]:
        """Let the threads end after the work that is waiting."""
        with self._lock:
            threads, self._threads, self._jobs = self._threads, [], SimpleQueue()
        for thread in threads:
            thread.jobs.put(None)
        return [thread.ended for thread in threads]

    async def aclose(self) -> None:
        if ending := [asyncio.wrap_future(ended) for ended in self.stop()]:
            await asyncio.wait(ending, timeout=TIMEOUT)

    def _may_retire(self, thread: _Thread) -> bool:
        unneeded = time.monotonic() - self._all_busy_at
        if unneeded < _SURPLUS_SECONDS:
            return False
        with self._lock:
            is_spare = len(self._threads) > 1 or unneeded >= _IDLE_SECONDS
            if retires := is_spare and thread in self._threads and self._jobs.empty():
                self._threads.remove(thread)
            return retires

    def _hand_over(self, thread: _Thread, jobs: list[_Job]) -> bool:
        """A thread that gets no connection leaves its work to those that have one, and retires."""
        with self._lock:
            if retires := thread in self._threads and any(each.connection for each in self._threads):
                self._threads.remove(thread)
                self._grows_from = time.monotonic() + _REFUSED_SECONDS
                for job in jobs:
                    self._jobs.put(job)
            return retires


class _Thread:
    def __init__(self, pool: Workers[Any]) -> None:
        if problem := green_threads_problem("A database"):
            raise StoreError(problem)
        self.jobs = pool._jobs
        self.using = threading.Lock()
        self.ended = Future[None]()
        self.ended.set_running_or_notify_cancel()
        self._pool = pool
        self._has_retired = False
        self.connection: _Closable | None = None
        threading.Thread(target=self._serve, name="nessi-store", daemon=True).start()

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()

    def _serve(self) -> None:
        with _not_forking:
            _running.add(self)
        try:
            while self._serve_waiting():
                pass
            with self.using:
                self.disconnect()
        finally:
            _running.discard(self)
            self.ended.set_result(None)

    def _serve_waiting(self) -> bool:
        try:
            waiting = [self.jobs.get(timeout=_SURPLUS_SECONDS)]
        except Empty:
            return not self._pool._may_retire(self)
        while self._pool._transaction and not self.jobs.empty():
            waiting.append(self.jobs.get())
        # Writes go first: a read must see every write that was handed in before it.
        if writes := [job for job in waiting if job and job.writes]:
            self._do(writes)
        for job in waiting:
            if job and not job.writes:
                self._do([job])
        return not (waiting[-1] is None or self._has_retired or self._pool._may_retire(self))

    def _do(self, jobs: list[_Job]) -> None:
        results: list[object] = [None] * len(jobs)
        failure, transaction = None, jobs[0].writes and self._pool._transaction
        with self.using:
            try:
                if self.connection is None:
                    self.connection = self._pool._connect()
                with transaction(self.connection) if transaction else nullcontext():
                    results = [job.work(self.connection) for job in jobs]
            except Exception as error:
                failure = error
                if self.connection is None:
                    if self._pool._hand_over(self, jobs):
                        self._has_retired = True
                        return
                elif isinstance(error, TryAgain) or self.connection.closed:
                    self.disconnect()
        for job, result in zip(jobs, results, strict=True):
            with suppress(RuntimeError):  # the caller's event loop has closed
                job.future.get_loop().call_soon_threadsafe(_settle, job.future, result, failure)


def _settle(future: asyncio.Future[Any], result: object, failure: Exception | None) -> None:
    if future.done():
        return
    if failure:
        future.set_exception(failure)
    else:
        future.set_result(result)


def _time_out(future: asyncio.Future[Any]) -> None:
    _settle(future, None, TimeoutError())


_pools: weakref.WeakSet[Workers[Any]] = weakref.WeakSet()
_running: set[_Thread] = set()
_not_forking = threading.Lock()
_paused: list[_Thread] = []


def _pause(patience: float = TIMEOUT) -> None:
    _not_forking.acquire()
    for thread in _running.copy():
        if thread.using.acquire(timeout=patience):
            _paused.append(thread)
            thread.disconnect()


def _resume() -> None:
    while _paused:
        _paused.pop().using.release()
    _not_forking.release()


def _resume_in_child() -> None:
    _resume()
    _running.clear()
    for pool in _pools:
        pool._start_afresh()


@atexit.register
def _disconnect_all() -> None:
    """The threads stay, because a loop that a later exit handler cancels still writes its end."""
    _pause(_EXIT_SECONDS)
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
