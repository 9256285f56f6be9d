"""Loops inside a running tool. Each is an ordinary loop whose records go into its caller's log.

That makes it as durable as its caller. When the tool starts again, a run that had ended or failed is replayed, and
any other goes on. A run that pauses is "parked": it waits until an answer is stored, and meanwhile its caller may
pause too.
"""

import asyncio
import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from .._base.json import encode
from .._base.sync import finished, resolve
from .._errors import LoopError, ToolError, how_it_ended
from .._events import Event, LoopEnd, SubAgentEvent, ToolActionRequest
from .._log.conversation import Conversation
from .._log.journal import Journal
from ..ai import IssueEvent, ToolCall, UserMessage
from ..ai._for_loops import Scope
from .channel import Channel
from .control import CANNOT_WAIT, Control
from .hooks import Hooks
from .reporter import Reporter
from .settings import LoopOptions, Settings
from .speaker import Speaker

if TYPE_CHECKING:
    from .answering import Answering

MAX_DEPTH = 8


class Outer(NamedTuple):
    """What a loop takes over from the one that it runs in."""

    journal: Journal
    control: Control
    channel: Channel
    hooks: Hooks
    scope: Scope
    """Of the outermost turn, whose reader answers the requests."""
    via: Sequence[str]
    """The calls that it runs in, outermost first."""


class Relay(Channel):
    """Passes an inner loop's events to the outer reader, wrapped. Requests and refused answers pass as they are."""

    def __init__(self, call: ToolCall, reporter: Reporter, control: Control) -> None:
        self.closed = False
        self.has_reader = reporter.channel.has_reader
        self._call = call
        self._reporter = reporter
        self._control = control
        self._shown: set[str | None] = set()
        """A run that was parked repeats its open requests, which must not make a client run a tool twice."""

    def put(self, events: Iterable[Event], *, last: bool = False, may_gather: bool = False) -> bool:
        passed: list[Event] = []
        for event in () if self.closed else events:
            if type(event) is ToolActionRequest:
                self._control.notify()  # the tool's clock stops
                if event.call_id not in self._shown:
                    self._shown.add(event.call_id)
                    passed.append(event)
            elif type(event) is IssueEvent and event.issue.reason in ("invalid_edit", "unmatched_answer"):
                if event.issue.reason == "invalid_edit":
                    self._shown.discard(event.issue.call_id)
                self._reporter.report(event.issue)
            elif self.has_reader:
                if type(event) is LoopEnd:  # the tool gets this output too
                    event = replace(event, output=copy.deepcopy(event.output))
                passed.append(SubAgentEvent(self._call.id, self._call.name, event, **self._reporter.scope))
        return self._reporter.channel.put(passed, may_gather=may_gather)

    @property
    def backlog(self) -> int:
        return self._reporter.channel.backlog

    @property
    def is_read(self) -> bool:
        return self._reporter.channel.is_read

    def caught_up(self) -> asyncio.Future[None] | None:
        return self._reporter.channel.caught_up()


class SubAgents:
    """The sub-agents that one tool call runs."""

    def __init__(
        self,
        call: ToolCall,
        can_restart: bool,
        speaker: Speaker,
        journal: Journal,
        control: Control,
        reporter: Reporter,
    ) -> None:
        self.is_being_left = False
        """The call stays open, so a run that is stopped now must be able to go on."""
        self.relay = Relay(call, reporter, control)
        self._call = call
        self._can_restart = can_restart
        self._speaker = speaker
        self._journal = journal
        self._control = control
        self._reporter = reporter
        self._earlier: dict[str, list[int]] = {}
        """The positions of the runs from before the tool started again, by task."""
        runs = journal.conversation.inner.get(call.id, {})
        for position, run in sorted(runs.items()):
            if run.latest:
                self._earlier.setdefault(run.latest.id.rpartition("_")[2], []).append(position)
        self._last_position = max(runs, default=0)
        self._runs: set[asyncio.Task[LoopEnd]] = set()
        self._controls: set[Control] = set()
        self._parked: dict[asyncio.Future[None], Callable[[], bool]] = {}

    @property
    def are_parked(self) -> bool | None:
        """Whether all runs wait for an answer. None if there is no run."""
        return len(self._parked) == len(self._runs) if self._runs else None

    @property
    def are_held_up(self) -> bool:
        """Whether each run is parked, or has all its calls in the hooks."""
        in_hooks = sum(bool(each.is_held_up and each.is_held_up()) for each in self._controls)
        return 0 < in_hooks == len(self._runs) - len(self._parked)

    def wake_answered(self) -> None:
        for future, is_answered in list(self._parked.items()):
            if is_answered() and not self._control.pausing:
                del self._parked[future]
                resolve(future)

    async def run(self, agent: Settings, input: UserMessage, options: LoopOptions) -> LoopEnd:
        if len(self._reporter.via) >= MAX_DEPTH:
            raise ToolError(f"Sub-agents can be nested only {MAX_DEPTH} deep. Do this task yourself.")
        # Found by its task, since runs that go side by side may begin in another order after a restart.
        wording = fingerprint(agent.agent_id, input)
        if earlier := self._earlier.get(wording):
            position = earlier.pop(0)
        else:
            position = self._last_position = self._last_position + 1
        options = options | LoopOptions(loop_id=f"{self._call.id}_r{position}_{wording}")
        task = asyncio.Task(self._until_ended(agent, input, options, position))
        self._runs.add(task)
        task.add_done_callback(self._forget)
        return await task

    def _forget(self, task: asyncio.Task[LoopEnd]) -> None:
        self._runs.discard(task)
        if self._runs:  # the others may all be parked or held up, so that the caller can pause now
            self._control.notify()
            self._control.notify_callers()

    async def close(self) -> None:
        """No run outlives its tool."""
        for task in self._runs:
            task.cancel()
        await finished(self._runs.copy())

    async def _until_ended(
        self, agent: Settings, input: UserMessage, options: LoopOptions, position: int
    ) -> LoopEnd:
        from .answering import Answering

        outer, reporter = self._speaker.options, self._reporter
        shared = LoopOptions(deps=outer.get("deps"), credits=outer.get("credits"), store=outer.get("store"))
        options = shared | options
        while True:
            journal = self._journal.inside(self._call.id, position)
            _raise_if_failed(journal.conversation)
            answers = journal.conversation.answer_count
            control = Control(None, self._control, follows_pause=self._can_restart)
            via = [*reporter.via, self._call.id]
            life = Answering(
                agent,
                options,
                input,
                Outer(journal, control, self.relay, self._speaker.hooks, reporter.outermost, via),
            )
            end = await self._until_paused_or_ended(life)
            if self._control.stopping and end.reason != "stop":
                await asyncio.Event().wait()  # the tool is about to be cancelled, and must not see a failure
            if end.reason == "stop":
                return end
            if end.reason != "paused":
                raise life.failure()
            if not self._can_restart:
                raise ToolError(CANNOT_WAIT)
            await self._park(journal.conversation, answers)

    async def _until_paused_or_ended(self, life: Answering) -> LoopEnd:
        """In a task of its own, which is stopped and never cancelled, so that its writes finish."""
        task = asyncio.Task(life.inside_outer(), name="nessi-sub-agent")
        self._controls.add(life.control)
        try:
            await asyncio.shield(task)
        finally:
            self._controls.discard(life.control)
            if not task.done():
                life.control.stop("cancelled" if self.is_being_left else "aborted")
                await finished([task])
            life.control.detach()
        assert life.end
        return life.end

    async def _park(self, conversation: Conversation, answers: int) -> None:
        future = asyncio.get_running_loop().create_future()
        self._parked[future] = lambda: conversation.answer_count != answers
        self._control.notify()
        try:
            await future
        finally:
            self._parked.pop(future, None)


def fingerprint(*parts: object) -> str:
    """Part of an id, by which a restarted tool finds its earlier questions and runs."""
    return hashlib.sha256(encode(parts)).hexdigest()[:12]


def _raise_if_failed(conversation: Conversation) -> None:
    """A restarted tool gets a run's failure again, since it may have acted on it the first time."""
    if (loop := conversation.latest) and loop.reason in ("error", "context_overflow", "no_credits"):
        end = conversation.end_of(
            loop, loop.reason, [], Scope(agent_id=conversation.agent_id, loop_id=loop.id)
        )
        raise LoopError(how_it_ended(end), end)
