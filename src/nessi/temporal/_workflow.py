"""One workflow for each busy conversation. It sees only names and ids, and ends when no loop is left to run.

Workers replay the histories of running workflows, so the commands that this file issues must not change
without `workflow.patched`.
"""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "nessi.loop"
SIGNAL = "add"

_LOOPS_PER_RUN = 50
# Only for lost workers, claims and databases. A loop that ends in an error completes its activity.
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=5))


@dataclass(frozen=True)
class Job:
    agent: str
    session: str
    loop_id: str
    heartbeat_timeout: float


# The sandbox would import all of nessi again for each run.
@workflow.defn(name="nessi.conversation", sandboxed=False)
class ConversationWorkflow:
    """Runs a conversation's loops in the order of their signals. Public for `temporalio.worker.Replayer`."""

    @workflow.init
    def __init__(self, waiting: list[Job]) -> None:
        self._waiting = waiting

    @workflow.signal(name=SIGNAL)
    def add(self, job: Job) -> None:
        """The signal that queues a loop. `RemoteAgent` sends it."""
        if job not in self._waiting:
            self._waiting.append(job)

    @workflow.run
    async def run(self, waiting: list[Job]) -> None:
        """Run one activity for each queued loop, until none is left."""
        done = 0
        while self._waiting:
            if done == _LOOPS_PER_RUN or (done and workflow.info().is_continue_as_new_suggested()):
                workflow.continue_as_new(self._waiting)
            job = self._waiting.pop(0)
            await workflow.execute_activity(
                ACTIVITY,
                job,
                task_queue=job.agent,
                start_to_close_timeout=timedelta(days=365),  # required, though the heartbeat does its work
                heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
                retry_policy=_RETRIES,
            )
            done += 1
