"""Two uvicorn processes on one database. Each request goes to the one that does not run the loop."""

import asyncio
import os
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.support import postgres
from tests.support.outside import ROOT
from tests.web.harness import Stream, approval, eventually, text_of, worker

HI = {"input": "Hi"}


@pytest.fixture(
    scope="module",
    params=[
        "sqlite",
        *(pytest.param(name, marks=pytest.mark.postgres) for name in ("postgres", "pgbouncer")),
    ],
)
def url(request):
    with ExitStack() as stack:
        if request.param == "sqlite":
            yield lambda: "web.db"
            return
        server = stack.enter_context(postgres.Server())
        pool = (
            (lambda url: stack.enter_context(postgres.pooled(server, url)))
            if request.param == "pgbouncer"
            else str
        )
        yield lambda: pool(server.new_database())


@pytest.fixture
def workers(url, tmp_path):
    @asynccontextmanager
    async def workers(user="ada"):
        options = {"cwd": tmp_path, "env": os.environ | {"DATABASE": url()}, "headers": {"x-user": user}}
        app = "tests.web.workers_app:app"
        async with worker(app, ROOT, **options) as one, worker(app, ROOT, **options) as two:
            yield one, two

    (tmp_path / "hold").touch()
    return workers


async def test_a_loop_is_followed_steered_and_stopped_from_the_other_worker(workers, tmp_path):
    async with workers() as (one, two):
        own = await one.stream("messages", HI)
        seen = await own.until("block_delta")
        other = await two.stream("events", headers={"last-event-id": own.last_id})
        history = await other.next()
        assert (history["loops"], history["live"]["input"]["content"][0]["text"]) == ([], "Hi")
        assert await two.status("POST", "conversations/c/steer", {"text": "Again"}) == 202
        (tmp_path / "hold").unlink()
        seen += await own.rest()
        followed = history["live"]["events"] + await other.rest()
        assert text_of(followed) == text_of(seen)
        assert [x for x in followed if "delta" not in x] == [x for x in seen if "delta" not in x]
        assert (await two.said())[2:] == ["Again", "0 "]

        (tmp_path / "hold").touch()
        own = await two.stream("messages", HI)
        seen = await own.until("block_delta")
        assert await one.status("POST", "conversations/c/abort") == 204
        history = await one.history()
        seen += await own.rest()
        assert (history["running"], seen[-1]["reason"]) == (False, "aborted")
        assert (await one.said())[-1] == text_of(seen)


async def test_answers_count_on_either_worker(workers, tmp_path):
    async with workers("bob") as (one, two):
        own = await one.stream("messages", {"input": "Wipe"})
        question = (await own.until("tool_action_request"))[-1]
        await two.run("answers", [approval(question)])
        assert (await own.rest())[-1]["aggregate"]["turns"][0]["toolCalls"][0]["result"] is True

        for _ in range(3):  # two answers at once, so that one meets a loop that starts or pauses
            assert await two.status("DELETE", "conversations/c") == 204
            first, second = (await one.run("messages", HI))[-1]["pending"]
            await asyncio.gather(
                one.run("answers", [approval(first)]), two.run("answers", [approval(second)])
            )
            await eventually(one.is_idle)
            assert await two.said() == ["Hi", "Done."]
        assert (tmp_path / "refunds").read_text().split() == ["1", "2"] * 3


@pytest.mark.parametrize("route", ["answers", "ag-ui"])
async def test_an_approval_two_levels_down_is_edited_in_another_process(workers, tmp_path, route):
    async with workers("cyd") as (one, two):
        [request] = (await one.run("messages", HI))[-1]["pending"]
        if route == "answers":
            await two.run("answers", [approval(request) | {"args": {"order": 8}}])
        else:
            payload = {"approved": True, "editedArgs": {"order": 8}}
            resume = [{"interruptId": request["callId"], "status": "resolved", "payload": payload}]
            run = {"threadId": "c", "runId": "r", "messages": [], "resume": resume}
            await Stream(await two.open("POST", "ag-ui", run)).rest()
        assert (await two.said(), (tmp_path / "refunds").read_text()) == (["Hi", "Done."], "8\n")


async def test_steering_and_a_follower_outlive_a_killed_worker(workers, tmp_path):
    async with workers() as (one, two):
        own = await one.stream("messages", HI)
        await own.until("block_delta")
        other = await two.stream("events")
        await other.until("block_delta")
        assert await one.status("POST", "conversations/c/steer", {"text": "Again"}) == 202
        one.server.kill()
        own.drop()
        assert (await other.rest())[-1]["error"]["reason"] == "worker_lost"
        (tmp_path / "hold").unlink()
        await eventually(two.is_idle)
        await two.run("resume")
        assert await two.said() == ["Hi", "Again", "0 "]
