"""A pool of blocking connections, each with a thread of its own. It belongs to no event loop.

It grows with the work as far as the server lets it, and soon gives back what it no longer needs.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from msgspec import Struct

from .. import StoreError
from .._base.sync import green_threads_problem
from . import _forks
from ._deadlines import deadlines_of
from ._exchange import Exchange
from ._outages import TIMEOUT, TryAgain

_IDLE_SECONDS = 60  # for the last connection
_SURPLUS_SECONDS = 5  # for the others, which another process may be waiting for
_REFUSED_SECONDS = 1
_NO_TRANSACTION = nullcontext()


class _Closable(Protocol):
    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


class _Job(Struct, eq=False):
    work: Callable[[Any], object]
    writes: bool
    future: asyncio.Future[Any]


type _Outcome = tuple[list[object], Exception | None]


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
        _forks.pools.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # `stop` can be called by the garbage collector
        self._jobs = SimpleQueue[_Job | Worker | None]()
        """A thread in it is a call for that one to take over its exchange. None ends a thread."""
        self._unstarted: set[_Job] = set()
        self._threads: list[Worker] = []
        self._callers = 0
        self._all_busy_at = self._grows_from = 0.0

    async def run[T](
        self,
        work: Callable[[C], T],
        seconds: float,
        *,
        writes: bool = False,
        exchange: Exchange[C] | None = None,
    ) -> T:
        """The work is done even if its caller is cancelled, or gets a `TimeoutError`. It may finish an `exchange`."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        job, lender, deadlines = _Job(work, writes, future), None, deadlines_of(loop)
        with self._lock:
            if self._callers + 1 >= (count := len(self._threads)):
                self._all_busy_at = now = time.monotonic()
                if count <= min(self._callers, self._size - 1) and (not count or now >= self._grows_from):
                    self._threads.append(Worker(self))
            self._callers += 1
            deadlines.add(future, seconds)
            if exchange and not self._unstarted:  # so it passes none
                lender = self._begin(job, exchange)
            if not lender:
                self._unstarted.add(job)
                self._jobs.put(job)  # last, or the thread wakes only to wait for the GIL
        try:
            if lender and exchange and not exchange.watch(loop, partial(lender.collect, job, exchange)):
                lender.call_to_finish(job)
            return await future
        finally:
            deadlines.pop(future, None)
            with self._lock:
                self._callers -= 1
            if lender and exchange:
                exchange.stop_watching(loop)
                lender.call_to_finish(job)

    def _begin(self, job: _Job, exchange: Exchange[C]) -> Worker | None:
        for thread in self._threads:
            if thread.begin(job, exchange):
                return thread
        return None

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

    def _may_retire(self, thread: Worker) -> bool:
        unneeded = time.monotonic() - self._all_busy_at
        if unneeded < _SURPLUS_SECONDS:
            return False
        with self._lock:
            is_spare = len(self._threads) > 1 or unneeded >= _IDLE_SECONDS
            if retires := is_spare and thread in self._threads and self._jobs.empty():
                self._threads.remove(thread)
            return retires

    def _pass_on(self, thread: Worker, jobs: list[_Job]) -> bool:
        """False if there is nobody else to do them."""
        with self._lock:
            if has_others := thread in self._threads and len(self._threads) > 1:
                self._unstarted.update(jobs)
                for job in jobs:
                    self._jobs.put(job)
            return has_others

    def _hand_over(self, thread: Worker, jobs: list[_Job]) -> bool:
        """A thread that gets no connection leaves its work to those that have one, and retires."""
        with self._lock:
            if retires := any(each.connection for each in self._threads) and self._pass_on(thread, jobs):
                self._threads.remove(thread)
                self._grows_from = time.monotonic() + _REFUSED_SECONDS
            return retires


class Worker:
    def __init__(self, pool: Workers[Any]) -> None:
        if problem := green_threads_problem("A database"):
            raise StoreError(problem)
        self.jobs = pool._jobs
        self.using = threading.Lock()
        self.ended = Future[None]()
        self.ended.set_running_or_notify_cancel()
        self._pool = pool
        self._has_retired = self._is_finishing = False
        self._begun: _Job | None = None
        """An exchange that is under way on the connection, and must be finished before any other use of it."""
        self.connection: _Closable | None = None
        threading.Thread(target=self._serve, name="nessi-store", daemon=True).start()

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()

    def seize(self, patience: float) -> bool:
        """Acquire `using`, with nothing begun."""
        deadline = time.monotonic() + patience
        while (left := deadline - time.monotonic()) > 0 and self.using.acquire(timeout=left):
            if not (job := self._begun):
                return True
            self.using.release()
            self.call_to_finish(job)
            time.sleep(0.001)
        return False

    # On the caller's event loop, which never waits for `using`

    def begin(self, job: _Job, exchange: Exchange[Any]) -> bool:
        if not self.using.acquire(blocking=False):
            return False
        try:
            if is_free := self.connection is not None and self._begun is None:
                self._begun = job
                exchange.send(self.connection)
            return is_free
        finally:
            self.using.release()

    def collect(self, job: _Job, exchange: Exchange[Any]) -> None:
        exchange.stop_watching(job.future.get_loop())
        if self.using.acquire(blocking=False):
            try:
                if self._begun is job and exchange.is_answered(self.connection):
                    results, failure = self._attempt([job])
                    self._begun = None
                    _settle(job.future, results[0], failure)
            finally:
                self.using.release()
        self.call_to_finish(job)

    def call_to_finish(self, job: _Job) -> None:
        if self._begun is job and not self._is_finishing:
            self.jobs.put(self)

    # In its own thread

    def _serve(self) -> None:
        with _forks.not_forking:
            _forks.running.add(self)
        try:
            while self._serve_waiting():
                pass
            with self.using:
                self._finish_begun()
                self.disconnect()
        finally:
            _forks.running.discard(self)
            self.ended.set_result(None)

    def _serve_waiting(self) -> bool:
        try:
            waiting = [self.jobs.get(timeout=_SURPLUS_SECONDS)]
        except Empty:
            waiting = [self]  # an event loop that is blocked must not keep the connection for good
        while self._pool._transaction and not self.jobs.empty():
            waiting.append(self.jobs.get())
        # Writes go first: a read must see every write that was handed in before it.
        if writes := [job for job in waiting if type(job) is _Job and job.writes]:
            self._do(writes)
        for job in waiting:
            if isinstance(job, Worker):
                self._heed(job)
            elif job and not job.writes:
                self._do([job])
        return not (waiting[-1] is None or self._has_retired or self._pool._may_retire(self))

    def _heed(self, called: Worker) -> None:
        if called is self:
            with self.using:
                self._finish_begun()
        elif begun := called._begun:
            called.call_to_finish(begun)
            time.sleep(0.001)  # or this thread would take it again before that one has the GIL

    def _finish_begun(self) -> None:
        if job := self._begun:
            self._is_finishing = True
            outcome = self._attempt([job])
            self._begun, self._is_finishing = None, False
            _report([job], *outcome)

    def _do(self, jobs: list[_Job]) -> None:
        with self.using:
            self._pool._unstarted.difference_update(jobs)
            is_passed_on = self._begun and self._pool._pass_on(self, jobs)  # it may wait for a lock for long
            self._finish_begun()
            if is_passed_on:
                return
            try:
                self.connection = self.connection or self._pool._connect()
            except Exception as error:
                if self._pool._hand_over(self, jobs):
                    self._has_retired = True
                    return
                outcome: _Outcome = [None] * len(jobs), error
            else:
                outcome = self._attempt(jobs)
        _report(jobs, *outcome)

    def _attempt(self, jobs: list[_Job]) -> _Outcome:
        transaction = jobs[0].writes and self._pool._transaction
        try:
            with transaction(self.connection) if transaction else _NO_TRANSACTION:
                return [job.work(self.connection) for job in jobs], None
        except Exception as error:
            if isinstance(error, TryAgain) or (self.connection and self.connection.closed):
                self.disconnect()
            return [None] * len(jobs), error


def _report(jobs: list[_Job], results: list[object], failure: Exception | None) -> None:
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
