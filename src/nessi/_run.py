"""What the steps of one run share: its log, its reader, its controls, and how it reports trouble."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._callbacks import settled
from ._channel import Channel
from ._context import LoopContext
from ._control import Control, Ended
from ._conversation import Conversation
from ._credits import purse_of
from ._errors import StoreError
from ._events import Event
from ._journal import Journal, describe
from ._settings import RunOptions, Settings
from ._store import MemoryStore, new_id
from ._tools import Toolset
from ._view import View
from .ai import Issue, IssueEvent, NessiError, Options, Usage
from .ai._reply import Scope

logger = logging.getLogger("nessi")
_NO_TOOLS = Toolset(())


class Run:
    """One stretch of a loop in one process, from its claim to its end or pause."""

    def __init__(self, agent: Settings, options: RunOptions) -> None:
        self.agent = agent
        self.options = options
        store = options.get("store")
        self.store = MemoryStore() if store is None else store
        self.deps = options.get("deps")
        self.credits = options.get("credits")
        self.purse = None if self.credits is None else purse_of(self.credits)
        if self.purse:
            self.purse.note(agent.provider.rates)
        self.loop_id = options.get("loop_id") or new_id()
        self.on_request = options.get("on_request")
        self.control = Control()
        self.channel = Channel()
        self.journal = Journal(self.store, self.control.absorb_cancellation)
        self.tools = agent.fixed_tools or _NO_TOOLS
        self.cause: BaseException | None = None
        """The exception behind a `runtime_error`."""
        self._unpaid: list[tuple[float, str]] = []
        self._requests = 0
        self.settle_in()

    def settle_in(self) -> None:
        """Take up the conversation as read, and the loop's id as it is now known."""
        self.conversation: Conversation = self.journal.conversation
        model = f"{self.agent.provider.name}:{self.agent.provider.model}"
        self.view = View(self.conversation, self.loop_id, model, self.agent.max_tool_result_chars)
        self.call_ids = self.conversation.call_ids.copy()
        self.leave_turn()

    def enter_turn(self, index: int) -> None:
        self.scope: Scope = self.scope | Scope(turn_id=f"{self.loop_id}:{index}", turn_index=index)

    def leave_turn(self) -> None:
        self.scope = Scope(agent_id=self.agent.agent_id, loop_id=self.loop_id)

    @property
    def would_pause(self) -> bool:
        return self.control.pausing or self.on_request == "pause"

    def emit(self, event: Event) -> None:
        self.channel.put((event,))

    async def catch_up(self) -> None:
        """Wait until the reader has seen everything, so that what it does in reply comes before the next step."""
        if not self.channel.is_read:
            with self.control.interruptible():
                await asyncio.sleep(0)  # enough for a quick reader, and half the cost of a future
                if caught_up := self.channel.caught_up():
                    await caught_up
        self.control.check()

    def report(self, issue: Issue) -> None:
        self.journal.unsaved_issues.append(issue)
        self.emit(IssueEvent(issue, **self.scope))

    def fail(self, error: BaseException, source: str = "loop") -> Ended:
        """Report an exception that ends the loop."""
        source = "store" if isinstance(error, StoreError) else source
        cause = error.__cause__ or error if isinstance(error, NessiError) else error
        if not isinstance(cause, NessiError):
            logger.error("The %s failed.", source, exc_info=cause)
        self.cause = self.cause or cause
        text = str(error) if isinstance(error, StoreError) else f"The {source} failed: {describe(error)}"
        self.report(
            Issue("runtime_error", text, retryable=source == "store", reason=source.replace(" ", "_"))
        )
        return Ended("error")

    @contextmanager
    def calling(self, source: str) -> Iterator[None]:
        """Around the application's code, whose failure ends the loop."""
        try:
            yield
        except Ended:
            raise
        except Exception as error:
            raise self.fail(error, source) from None

    def context(self) -> LoopContext[Any]:
        loop = self.conversation.loops.get(self.loop_id)
        return LoopContext(
            agent_id=self.agent.agent_id,
            loop_id=self.loop_id,
            turn_index=len(loop.turns) if loop else 0,
            deps=self.deps,
            credits=self.credits,
            provider=self.agent.provider,
            messages=self.view.messages(),
            count_tokens=lambda: self.view.tokens(Options(self.agent.system_prompt, self.tools.specs)),
        )

    async def resolve_tools(self) -> None:
        if self.agent.fixed_tools is None:
            tools = self.agent.tools
            with self.calling("resolver"), self.control.interruptible():
                members = await settled(tools(self.context())) if callable(tools) else tools
                try:
                    self.tools = Toolset(members)
                except (TypeError, ValueError) as error:  # nessi's own words, which are safe to show
                    raise NessiError(str(error)) from error

    async def require_credits(self) -> None:
        if self.credits is not None:
            await self.pay()
            with self.calling("credits"), self.control.interruptible():
                if await settled(self.credits.remaining()) <= 0:
                    raise Ended("no_credits")

    def owe(self, usage: Usage | None) -> None:
        if usage and self.credits is not None:
            self._requests += 1
            self._unpaid.append((usage.credits_used or 0, f"{self.journal.writer}-{self._requests}"))

    async def pay(self) -> None:
        while self._unpaid and self.credits is not None:
            with self.calling("credits"):
                await settled(self.credits.deduct(*self._unpaid.pop(0)))
