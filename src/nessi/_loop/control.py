"""What reaches a run from outside, from any thread: answers, steering, pause, abort and cancellation.

A run can be stopped only inside `with control.interruptible():`, where it waits for a model, a tool, a callback or its
reader. Writes to the store are outside, and so always finish.
"""

import asyncio
import threading
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Literal

from .._base.sync import call_on, next_round, resolve
from .._events import Answer, EndReason, Steer

if TYPE_CHECKING:
    from .desk import Desk
    from .speaker import Speaker

type Ending = EndReason | Literal["cancelled"]


class Ended(Exception):
    """Unwinds a run to where it writes its end."""

    def __init__(self, reason: Ending) -> None:
        self.reason = reason


class Refused(Ended):
    """Middleware has kept something from passing."""


class Control:
    def __init__(
        self,
        on_request: Literal["wait", "pause"] | None,
        outer: Control | None = None,
        *,
        follows_pause: bool = False,
    ) -> None:
        self._outer, self._follows_pause = outer, follows_pause
        self._inner: list[Control] = []
        if outer:
            outer._inner.append(self)
        self.on_request = on_request
        self.stopping: Literal["aborted", "cancelled"] | None = outer.stopping if outer else None
        self._pausing = False
        self.answers: list[tuple[Answer, bool]] = []
        """Each with whether its call was known when it came, so that none is kept for a later call."""
        self.held: list[Answer] = outer.held if outer else []
        """Answers that a sub-agent must look at first, until it has started again."""
        self.askers: dict[str, Speaker] = outer.askers if outer else {}
        """Who made each call of a sub-agent. These two are shared by the whole tree."""
        self.desk: Desk | None = outer.desk if outer else None
        self.known_calls: Container[str] | None = None
        self.is_held_up: Callable[[], bool] | None = None
        """While a sub-agent runs calls through hooks: whether none of them is at work in its tool."""
        self.steering: list[Steer] = []
        self._closed = False
        self._lock = threading.Lock()
        self._task: asyncio.Task[object] | None = None
        self._depth = 0  # of `interruptible` blocks
        self._interrupted = False
        self._has_news = False
        self._news: asyncio.Future[None] | None = None

    # From outside

    def push(self, answer: Answer) -> bool:
        with self._lock:
            if self._closed:
                return False
            self.answers.append((answer, self.known_calls is None or answer.call_id in self.known_calls))
        self.notify()
        return True

    def steer(self, message: Steer) -> bool:
        with self._lock:
            if not self._closed:
                self.steering.append(message)
            return not self._closed

    def pause(self) -> None:
        self._pausing = True
        self.notify_all()

    def stop(self, how: Literal["aborted", "cancelled"]) -> None:
        """Takes no lock, because a finaliser calls it."""
        self.stopping = "aborted" if self.stopping == "aborted" else how
        if self._task:
            call_on(self._task.get_loop(), self._interrupt)
        for each in self._inner.copy():  # at once, or a sub-agent could still start a call
            each.stop(how)

    def notify(self) -> None:
        self._has_news = True
        if news := self._news:
            call_on(news.get_loop(), lambda: resolve(news))

    def notify_all(self) -> None:
        """Sub-agents too."""
        self.notify()
        for each in self._inner.copy():
            each.notify_all()

    # From the run

    def notify_callers(self) -> None:
        if self._outer:
            self._outer.notify()
            self._outer.notify_callers()

    @property
    def is_closed(self) -> bool:
        return self._closed

    def is_stopping(self) -> bool:
        return self.stopping is not None

    @property
    def pausing(self) -> bool:
        return self._pausing or (self._follows_pause and self._outer is not None and self._outer.pausing)

    @property
    def would_pause(self) -> bool:
        """Rather than wait for an answer."""
        return self._outer.would_pause if self._outer else self._pausing or self.on_request == "pause"

    def detach(self) -> None:
        if self._outer and self in self._outer._inner:
            self._outer._inner.remove(self)

    def attach(self) -> None:
        self._task = asyncio.current_task()

    def close(self, *, unless_steering: bool = False) -> bool:
        """Accept nothing more."""
        with self._lock:
            self._closed = not (unless_steering and self.steering)
            return self._closed

    async def news(self) -> None:
        """Wait for a `notify`, unless one has come since the last wait."""
        with self.interruptible():
            await next_round()  # enough for a quick tool, and half the cost of a future
            if not self._has_news:
                self._news = asyncio.get_running_loop().create_future()
                if not self._has_news:  # another thread may have come in between
                    await self._news
        self._has_news, self._news = False, None

    def check(self) -> None:
        if self.stopping:
            raise Ended(self.stopping)

    def absorb_cancellation(self) -> None:
        """Turn a cancellation of the run's task into an orderly end."""
        self.stopping = self.stopping or "cancelled"
        while self._task and self._task.uncancel():
            pass

    def interruptible(self) -> Control:
        """For `with`. A stop cancels what the block awaits, and raises `Ended` from it."""
        if self.stopping:
            raise Ended(self.stopping)
        return self

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if error is None or self._depth:
            return  # between here and the outer block is the application's code, with its own cancel scopes
        if isinstance(error, asyncio.CancelledError) and asyncio.current_task() is self._task:
            if not (self.stopping or (self._task and self._task.cancelling())):
                raise RuntimeError("Something that it waited for was cancelled.") from error
            self.absorb_cancellation()
            self.check()

    def _interrupt(self) -> None:
        if self._task and self._depth and not self._interrupted:
            if asyncio.current_task() is self._task:  # a cancellation now might land after the block
                asyncio.get_running_loop().call_soon(self._interrupt)
            else:
                self._interrupted = True
                self._task.cancel()


CANNOT_WAIT = (
    "This tool, or its sub-agent, asked a question while the loop was to pause, and cannot be started again "
    "later. Ask before it starts with needs_approval=, allow a restart with idempotent=True, "
    'or run with on_request="wait".'
)
