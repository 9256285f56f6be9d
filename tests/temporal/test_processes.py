"""Workers in processes of their own, which are killed, frozen and replaced."""

import asyncio
import signal

import pytest

import nessi
from nessi.temporal import RemoteAgent
from tests.support.loops import assert_balanced, results, story
from tests.support.temporal import Fleet

pytestmark = pytest.mark.temporal
APP = "tests/temporal/app.py"


@pytest.fixture
def fleet(address, url, name, tmp_path):
    # The lease outlasts the heartbeat, so that the next worker first finds the conversation busy.
    options = f"--name {name} --deps {APP}:deps --heartbeat-timeout 3 --lease 5".split()
    with Fleet(f"{APP}:agent", address, url, *options, SCENE=str(tmp_path)) as fleet:
        yield fleet


@pytest.fixture
def agent(name, client, db):
    return RemoteAgent(name, client=client, db=db)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


class Scene:
    def __init__(self, folder):
        self.folder = folder
        (folder / "notes").touch()

    @property
    def notes(self):
        return (self.folder / "notes").read_text().split()

    def release(self, what):
        (self.folder / f"{what}-may-end").touch()


class Follower:
    def __init__(self, loop):
        self.events, self._stream = [], aiter(loop)

    async def until(self, type):
        async for event in self._stream:
            self.events.append(event)
            if event.type == type:
                return event
        raise AssertionError(f"no {type} in {story(self.events)}")

    async def rest(self):
        self.events += [event async for event in self._stream]
        assert_balanced(self.events)
        return story(self.events)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def texts(store):
    return [
        message.text for message in await store.messages() if not isinstance(message, nessi.ToolResultMessage)
    ]


async def test_kill_during_a_stream(fleet, agent, scene, db, name):
    first = await fleet.start()
    follower = Follower(await agent.start("stream", session=name))
    await follower.until("block_delta")
    first.kill()
    scene.release("stream")
    fleet.spawn()
    assert await follower.rest() == [
        "loop_start",
        *("turn_start", "block_start text", "delta Half", "block_end", "retry", "turn_end None"),
        *(
            "turn_start",
            "block_start text",
            "delta Half",
            "delta  and half",
            "block_end",
            "usage stop",
            "turn_end",
        ),
        "loop_end stop",
    ]
    assert follower.events[5].issue.reason == "worker_lost"
    assert await texts(db.session(name)) == ["stream", "Half and half"]


async def test_kill_during_an_approved_tool_starts_it_once(fleet, agent, scene, db, name):
    first = await fleet.start()
    loop = await agent.start("pay", session=name)
    follower = Follower(loop)
    request = await follower.until("tool_action_request")
    await loop.push(nessi.ApprovalResponse(request.call_id, True))
    await until(lambda: scene.notes)
    first.kill()
    fleet.spawn()
    assert "retry" not in await follower.rest()
    assert scene.notes == ["tool"]
    assert await results(db.session(name)) == {"c1": "not_returned"}
    end = await loop
    assert (end.text, [issue.reason for issue in end.aggregate.issues]) == ("Half and half", ["not_returned"])


async def test_steering_lands_once_across_a_kill(fleet, agent, scene, db, name):
    first = await fleet.start()
    loop = await agent.start("stream", session=name)
    await until(lambda: scene.notes)
    await loop.steer("before")
    first.kill()
    await loop.steer("between")
    second = await fleet.start()
    await until(lambda: len(scene.notes) == 2)
    assert await texts(db.session(name)) == ["stream", "before", "between"]
    second.kill()
    scene.release("stream")
    fleet.spawn()
    assert list((await loop).undelivered) == []
    assert await texts(db.session(name)) == ["stream", "before", "between", "Half and half"]


async def test_shutdown_lets_a_call_finish_and_hands_the_loop_over(fleet, agent, scene, db, name):
    first = await fleet.start()
    loop = await agent.start("work", session=name)
    await until(lambda: scene.notes)
    first.terminate()
    await until(lambda: "Handing" in first.log)
    await asyncio.sleep(0.5)  # a wrong worker would cancel the call now
    scene.release("tool")
    assert await first.exit_code() == 0
    assert "Traceback" not in first.log
    assert await results(db.session(name)) == {"c1": f"worked for {name}"}
    fleet.spawn()
    assert (await Follower(loop).rest())[-1] == "loop_end stop"
    assert scene.notes == ["tool"]


async def test_shutdown_past_its_grace_leaves_the_loop_resumable(fleet, agent, scene, db, name):
    first = await fleet.start("--grace", "0")
    loop = await agent.start("work", session=name)
    await until(lambda: scene.notes)
    first.terminate()
    assert await first.exit_code() == 0
    assert not (await db.session(name).state()).running
    fleet.spawn()
    assert (await Follower(loop).rest())[-1] == "loop_end stop"
    assert (scene.notes, await results(db.session(name))) == (["tool"], {"c1": "not_returned"})


async def test_approval_after_every_worker_was_replaced(fleet, agent, scene, client, db, name):
    scene.release("tool")
    workers = await asyncio.gather(fleet.start(), fleet.start())
    paused = await (await agent.start("pay", session=name))
    assert (paused.reason, scene.notes) == ("paused", [])
    await client.get_workflow_handle(f"nessi:{name}").result()  # nothing is left on Temporal
    for worker in workers:
        worker.kill()
    await fleet.start()
    loop = await RemoteAgent(name, client=client, db=db).attach(name)
    assert await loop.push(nessi.ApprovalResponse(paused.pending[0].call_id, True))
    assert (await loop).reason == "stop"
    assert (scene.notes, await results(db.session(name))) == (["tool"], {"c1": f"worked for {name}"})


async def test_an_approval_two_levels_down_is_answered_for_a_new_worker(
    fleet, agent, scene, client, db, name
):
    scene.release("tool")
    first = await fleet.start()
    [request] = (await (await agent.start("delegate", session=name))).pending
    assert (request.name, request.agent_id, len(request.via), scene.notes) == ("pay", "inner", 2, [])
    first.kill()
    loop = await RemoteAgent(name, client=client, db=db).attach(name)
    assert await loop.push(nessi.ApprovalResponse(request.call_id, True, by="ann"))
    fleet.spawn()
    assert (await loop).reason == "stop"
    assert (scene.notes, await results(db.session(name))) == (["tool"], {"c1": "Done"})
    assert [each.answer.by for each in await db.session(name).approvals()] == ["ann"]


async def test_the_store_alone_controls_a_loop_on_a_worker(fleet, agent, scene, db, name):
    await fleet.start()
    loop = await agent.start("work", session=name)
    await until(lambda: scene.notes)
    await db.session(name).steer("unheard")
    await db.session(name).abort()
    end = await loop
    assert (end.reason, list(end.undelivered)) == ("aborted", ["unheard"])


async def test_a_pause_that_has_returned_comes_before_the_next_request(fleet, agent, scene, name):
    await fleet.start()
    loop = await agent.start("work", session=name)
    await until(lambda: scene.notes)
    await loop.pause()
    scene.release("tool")
    assert (await loop).reason == "paused"
    assert (await (await agent.start(session=name))).reason == "stop"


async def test_a_frozen_worker_that_wakes_changes_nothing(fleet, agent, scene, db, name):
    first = await fleet.start()
    loop = await agent.start("stream", session=name)
    await until(lambda: scene.notes)
    first.popen.send_signal(signal.SIGSTOP)
    scene.release("stream")
    fleet.spawn()
    end = await loop
    first.popen.send_signal(signal.SIGCONT)
    first.terminate()
    assert await first.exit_code() == 0
    assert await texts(db.session(name)) == ["stream", "Half and half"]
    follower = Follower(loop)
    await follower.rest()
    assert follower.events[-1] == end


async def test_a_worker_whose_event_loop_is_blocked_is_replaced(fleet, agent, scene, db, name):
    scene.release("block")
    await fleet.start("--lease", "1")
    loop = await agent.start("block", session=name)
    await until(lambda: scene.notes)
    fleet.spawn()
    assert (await asyncio.wait_for(loop.result(), 60)).reason == "stop"
    assert (scene.notes, await results(db.session(name))) == (["block"], {"c1": "not_returned"})


async def test_abort_outlives_the_worker_that_should_have_heard_it(fleet, agent, scene, db, name):
    first = await fleet.start()
    loop = await agent.start("work", session=name)
    await until(lambda: scene.notes)
    first.kill()
    await loop.abort()
    fleet.spawn()
    assert (await loop).reason == "aborted"
    assert (scene.notes, await results(db.session(name))) == (["tool"], {"c1": "not_returned"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--deps", f"{APP}:agent"], "not a function"),
        (["--name", "a\tb"], "printable"),
        (["--grace", "inf"], "grace from 0 to a day"),
    ],
)
async def test_the_command_names_a_mistake_in_one_line(fleet, options, cause):
    worker = fleet.spawn(*options)
    assert await worker.exit_code() == 1
    assert cause in worker.log
    assert len(worker.log.splitlines()) == 1
