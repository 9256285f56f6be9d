"""How a loop speaks to its application: events to the reader, issues to both reader and log, and callbacks."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, overload

from msgspec import Struct

from .._base.callbacks import MaybeAwaitable, settled
from .._base.json import scrub
from .._base.sync import next_round
from .._errors import Blocked, StoreError, logger, safe_text
from .._events import Event, RequestKind, ToolActionRequest
from .._log.journal import Journal
from ..ai import Issue, IssueEvent, NessiError
from ..ai._for_loops import Scope
from .channel import Channel
from .control import Control, Ended, Refused
from .hooks import within_grace


class Reporter:
    def __init__(
        self, channel: Channel, control: Control, journal: Journal, agent_id: str, loop_id: str
    ) -> None:
        self.channel = channel
        self.loop_id = loop_id
        self.scope = Scope(agent_id=agent_id, loop_id=loop_id)
        """The fields that each event gets."""
        self.via: Sequence[str] = ()
        self.outer_scope: Scope | None = None
        """For a sub-agent: the calls that it runs in, and the scope of the outermost turn."""
        self.cause: BaseException | None = None
        """The exception behind a `runtime_error`."""
        self._control = control
        self._journal = journal

    def enter_turn(self, agent_id: str, index: int) -> None:
        turn_id = f"{self.loop_id}:{index}"
        self.scope = {"agent_id": agent_id, "loop_id": self.loop_id, "turn_id": turn_id, "turn_index": index}

    def leave_turn(self, agent_id: str) -> None:
        self.scope = {"agent_id": agent_id, "loop_id": self.loop_id}

    @property
    def outermost(self) -> Scope:
        return self.outer_scope or self.scope

    def request(
        self,
        kind: RequestKind,
        call_id: str,
        name: str,
        args: dict[str, Any],
        message: str | None,
        approver: str | None,
    ) -> ToolActionRequest:
        """It belongs to the outermost loop, where it is answered, and names the agent that asks."""
        scope = self.outermost | Scope(agent_id=self.scope.get("agent_id"))
        return ToolActionRequest(kind, call_id, name, args, message, approver, self.via, **scope)

    def emit(self, event: Event) -> None:
        self.channel.put((event,), may_gather=True)

    async def catch_up(self) -> None:
        """Wait until the reader has seen everything, so that what it does in reply comes before the next step."""
        if not self.channel.is_read:
            with self._control.interruptible():
                await next_round()  # enough for a quick reader, and half the cost of a future
                if not self.channel.is_read and (caught_up := self.channel.caught_up()):
                    await caught_up
        self._control.check()

    def report(self, issue: Issue) -> None:
        self._journal.unsaved_issues.append(issue)
        self.emit(IssueEvent(issue, **self.scope))

    def fail(self, error: BaseException, source: str = "loop") -> Ended:
        """Report an exception that ends the loop."""
        if isinstance(error, Blocked):
            self.cause = self.cause or error
            self.report(Issue("runtime_error", scrub(str(error)) or "Blocked.", reason="blocked"))
            return Refused("error")
        source = "store" if isinstance(error, StoreError) else source
        cause = error.__cause__ or error if isinstance(error, NessiError) else error
        if not isinstance(cause, NessiError):
            logger.error("The %s failed.", source, exc_info=cause)
        self.cause = self.cause or cause
        text = str(error) if isinstance(error, StoreError) else f"The {source} failed: {safe_text(error)}"
        self.report(Issue("runtime_error", text, retryable=source == "store", reason=source))
        return Refused("error") if source == "middleware" else Ended("error")

    def calling(self, source: str) -> _Calling:
        """Around code whose failure ends the loop, with `source` as the reason."""
        return _Calling(self, source)

    @overload
    async def consult[T](
        self, source: str, callback: Callable[..., Coroutine[Any, Any, T]], *args: object
    ) -> T: ...
    @overload
    async def consult[T](
        self, source: str, callback: Callable[..., MaybeAwaitable[T]], *args: object
    ) -> T: ...
    async def consult(self, source: str, callback: Callable[..., Any], *args: object) -> Any:
        """The result of one of the application's callbacks, which a stop interrupts."""
        with self.calling(source), self._control.interruptible():
            return await settled(callback(*args))

    async def consult_hooks[T](self, hooks: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
        """Like `consult`, but what a loop keeps while it stops must pass the middleware too."""
        if not self._control.stopping:
            return await self.consult("middleware", hooks, *args)
        with self.calling("middleware"):
            return await within_grace(hooks, *args)


class _Calling(Struct):
    reporter: Reporter
    source: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, Exception) and not isinstance(error, Ended):
            raise self.reporter.fail(error, self.source) from None
