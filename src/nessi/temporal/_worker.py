"""A process's share of the work: Temporal's worker, with one activity that runs a loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import temporalio.worker
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from .. import Agent, Credits, Loop, SessionBusy, output_format, settled
from ..stores import Postgres
from ._client import check_setup
from ._run import Run, TryAgain
from ._tickets import Key, Tickets, logger
from ._workflow import ACTIVITY, ConversationWorkflow, Job

_SWEEP_EVERY = 60
_DAY = 86_400


class Worker:
    """Runs an agent's loops for `RemoteAgent`s, while it is entered with `async with`.

    Leaving hands the loops to other workers, once their running requests and calls are done.

    Args:
        agent: The agent to run.
        name: What clients ask for, and the name of Temporal's task queue.
        client: A connected Temporal client.
        db: The database, which all workers of this name must share.
        deps: Makes a loop's `deps` from the conversation's id, whenever it starts or resumes. It may be async.
        credits: The same for its `credits`.
        max_loops: How many loops run at once.
        heartbeat_timeout: Seconds until a silent worker counts as lost.
        grace: Seconds that leaving waits for running requests and calls, before it cancels them.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        name: str,
        client: Client,
        db: Postgres,
        deps: Callable[[str], object] | None = None,
        credits: Callable[[str], Credits | Awaitable[Credits | None] | None] | None = None,
        max_loops: int = 100,
        heartbeat_timeout: float = 15,
        grace: float = 25,
    ) -> None:
        check_setup(name, db)
        if not (deps is None or callable(deps)) or not (credits is None or callable(credits)):
            raise TypeError("A worker's deps= and credits= take a function of the conversation's id.")
        if max_loops < 1:
            raise ValueError("max_loops must be at least 1.")
        if not (1 <= heartbeat_timeout <= _DAY and 0 <= grace <= _DAY):
            raise ValueError("heartbeat_timeout must be from 1 second to a day, and grace from 0 to a day.")
        self.name = name
        self._agent = agent
        self._client = client
        self._deps = deps
        self._credits = credits
        self._max_loops = max_loops
        self._heartbeat_timeout = heartbeat_timeout
        self._grace = grace
        self._tickets = Tickets(db)

    async def __aenter__(self) -> Self:
        await self._tickets.register(self.name, self._heartbeat_timeout)
        worker = temporalio.worker.Worker(
            self._client,
            task_queue=self.name,
            workflows=[ConversationWorkflow],
            activities=[self._run_loop],
            max_concurrent_activities=self._max_loops,
            graceful_shutdown_timeout=timedelta(seconds=self._grace),
            # The SDK would hold a heartbeat back for 80% of the timeout, which leaves a busy machine little room.
            max_heartbeat_throttle_interval=timedelta(seconds=self._heartbeat_timeout / 3),
            # How long a cached workflow waits for its worker, if that has died.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        )
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(_every(_SWEEP_EVERY, self._tickets.sweep))
            await stack.enter_async_context(worker)
            self._running = stack.pop_all()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._running.__aexit__(kind, error, traceback)

    @activity.defn(name=ACTIVITY)
    async def _run_loop(self, job: Job) -> None:
        key = Key(job.session, job.loop_id)
        # When Temporal counts this worker as lost, its claim must end too.
        store = self._tickets.db.session(job.session, max_stall=job.heartbeat_timeout)
        store.keeps_events = True
        try:
            async with _every(job.heartbeat_timeout / 6, activity.heartbeat):
                while work := await self._tickets.read_work(key):
                    if activity.is_worker_shutdown():
                        raise TryAgain("The worker is shutting down.")
                    await Run(self._tickets, key, store, *work).play(self._make_loop)
        except (TryAgain, SessionBusy) as error:
            raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
        except Exception as error:
            # A database's error may quote the conversation, so the history gets only its type.
            logger.exception("The loop %r will be tried again.", job.loop_id)
            raise ApplicationError(type(error).__name__, category=ApplicationErrorCategory.BENIGN) from None

    async def _make_loop(self, run: Run) -> Loop:
        session, loop_id = run.key
        agent, asked = self._agent, run.ticket.output
        own = None if agent.output is None else output_format(agent.output)
        # The agent's own type has validators that no schema holds, and its check expects values of it.
        other: dict[str, Any] = {"output": asked} if asked and asked.schema != (own and own.schema) else {}
        run.is_native = (wanted := asked or own) is not None and agent.provider.supports_format(wanted)
        return agent.run(
            run.input,
            store=run.store,
            loop_id=loop_id,
            deps=await _called(self._deps, session),
            credits=await _called(self._credits, session),
            on_request="pause",
            if_pending=run.ticket.if_pending,
            **other,
        )


async def _called(function: Callable[[str], object] | None, session: str) -> Any:
    return await settled(function(session)) if function else None


@asynccontextmanager
async def _every(seconds: float, chore: Callable[[], object]) -> AsyncIterator[None]:
    async def repeat() -> None:
        while True:
            try:
                await settled(chore())
            except Exception as error:
                logger.warning("A worker's %s failed: %s", chore.__name__, error)
            await asyncio.sleep(seconds)

    task = asyncio.Task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
