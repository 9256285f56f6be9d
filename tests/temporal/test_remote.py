"""The client's side, against workers in this process."""

import asyncio
import json
import os
import random
from contextlib import AsyncExitStack
from pathlib import Path

import pydantic
import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

import nessi
from nessi.ai import ProviderError
from nessi.stores import Postgres, SQLite
from nessi.temporal import ConversationWorkflow, RemoteAgent, Worker
from nessi.testing import Scripted
from tests.support.loops import Gate, agent_of, assert_balanced, call, collect, echo, results, story

pytestmark = pytest.mark.temporal
RECORDED = Path(__file__).with_name("history.json")


@pytest.fixture
async def serve(name, client, db):
    async with AsyncExitStack() as workers:

        async def serve(agent, name=name, **options):
            await workers.enter_async_context(
                Worker(agent, name=name, client=client, db=db, grace=0, **options)
            )
            return RemoteAgent(name, client=client, db=db)

        yield serve


@nessi.tool(needs_approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


async def said(db, session):
    return [each.text for each in await db.session(session).messages() if isinstance(each, nessi.UserMessage)]


async def last(events):
    return [event async for event in events][-1]


async def _until_call(events):
    while (event := await anext(events)).type != "tool_execution_start":
        yield event
    yield event


def texts(events):
    return "".join(event.delta for event in events if event.type == "block_delta")


async def history_of(client, session):
    handle = client.get_workflow_handle(f"nessi:{session}")
    await handle.result()
    return await handle.fetch_history()


async def expire(db, name, client):
    """Let ten minutes pass, and a worker sweep."""
    await db.query("UPDATE nessi_temporal_tickets SET expires_at = now() WHERE expires_at IS NOT NULL")
    async with Worker(agent_of(), name=f"{name}-sweeper", client=client, db=db):
        while await db.query("SELECT true FROM nessi_temporal_events"):
            await asyncio.sleep(0.02)


async def test_early_and_late_followers_see_the_events_of_a_local_loop(serve, name):
    gate = Gate()
    script = (["Let me see", call("wait")], "It is done \0 now")
    agent = await serve(agent_of(*script, tools=[gate.wait]))
    early = asyncio.create_task(collect(await agent.start("Hi", session=name)))
    await gate.reached.wait()
    late = aiter(await agent.attach(name))
    seen = [event async for event in _until_call(late)]
    gate.open.set()
    seen += [event async for event in late]
    assert story(seen) == story(await collect(agent_of(*script, tools=[gate.wait]).run("Hi")))
    for events in (await early, await collect(await agent.attach(name))):
        assert (texts(events), story(events, blocks=False)) == (texts(seen), story(seen, blocks=False))


async def test_a_follower_answers_each_request_once(serve, name, db):
    agent = await serve(agent_of([call("pay"), call("pay", "c2")], "Done", tools=[pay]))
    loop, events = await agent.start("Hi", session=name), []
    async for event in loop:
        events.append(event)
        if event.type == "tool_action_request":
            assert await loop.push(nessi.ApprovalResponse(event.call_id, event.call_id == "c1"))
    assert_balanced(events)
    assert story(events).count("request approval") == 2
    assert await results(db.session(name)) == {"c1": "paid", "c2": "denied"}
    assert not await loop.push(nessi.ApprovalResponse("c1", True))


async def test_a_paused_loop_holds_no_slot(serve, name):
    agent = await serve(agent_of(call("pay"), "Other", tools=[pay]), max_loops=1)
    waiting = await agent.start("Hi", session=name)
    assert story(await collect(waiting.events(on_request="pause")))[-1] == "loop_end paused"
    assert (await (await agent.start("Hi", session=f"{name}-2"))).text == "Other"


async def test_content_of_any_size_stays_out_of_the_history(serve, name, client, db):
    class Page(pydantic.BaseModel):
        text: str

    @nessi.client_tool
    def read() -> Page:
        """Read."""

    big = "confidential" * 450_000  # above both the 2 MB of a payload and the 4 MB of a message
    agent = await serve(agent_of(call("read"), big, tools=[read]))
    loop = await agent.start([big, nessi.File.from_bytes(b"%PDF-" + bytes(3_000_000))], session=name)
    assert (await loop).reason == "paused"
    await loop.steer(big)
    await loop.push(nessi.ToolResult("c1", Page(text=big)))
    assert (await loop).text == big
    assert await said(db, name) == [big, big]
    assert (await loop).aggregate.turns[0].tool_calls[0].result == {"text": big}
    assert [each.result async for each in loop if each.type == "tool_execution_end"] == [{"text": big}]
    assert await results(db.session(name)) == {"c1": {"text": big}}
    stored = b"".join(event.SerializeToString() for event in (await history_of(client, name)).events)
    assert len(stored) < 10_000
    assert b"confidential" not in stored


async def test_a_run_keeps_little_large_progress_for_late_followers(serve, name):
    async def count(ctx: nessi.ToolContext) -> None:
        for number in range(300):
            ctx.progress([number, "x" * 100_000])
            await asyncio.sleep(0)

    loop = await (await serve(agent_of(call("count"), "Done", tools=[count]))).start("Hi", session=name)
    await loop
    events = await collect(loop)
    numbers = [each.data[0] for each in events if each.type == "tool_progress"]
    assert (numbers[-1], len(numbers) < 100, texts(events).endswith("Done")) == (299, True, True)


async def test_inputs_run_in_order_and_histories_stay_short(serve, name, client, db):
    gate = Gate()
    agent = await serve(agent_of(call("wait"), "Waited", *[echo] * 55, tools=[gate.wait]))
    await agent.start("first", session=name)
    loops = [await agent.start(str(number), session=name) for number in range(55)]
    gate.open.set()
    assert [(await loop).text for loop in loops] == [f"Re: {number}" for number in range(55)]
    assert await said(db, name) == ["first", *map(str, range(55))]
    history = await history_of(client, name)
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert len(history.events) < 50


async def test_steering_that_races_the_end_lands_once_or_is_given_back(serve, name, db):
    agent = await serve(nessi.Agent(Scripted("Done", repeat=True)))
    chance = random.Random(1)

    async def converse(session):
        loop, accepted = await agent.start("Hi", session=session), []
        with pytest.raises(RuntimeError, match="has ended"):
            while True:
                await loop.steer(text := f"note {len(accepted)}")
                accepted.append(text)
                await asyncio.sleep(chance.random() * 0.01 * len(accepted))
        end = await loop
        assert [*await said(db, session), *end.undelivered] == ["Hi", *accepted]

    await asyncio.gather(*(converse(f"{name}-{number}") for number in range(12)))


async def test_steering_after_the_last_answer_is_given_back(serve, name, db):
    """A loop pays for a turn after storing it, and the failure of that leaves no step to steer."""
    gate = Gate()

    class Credits(nessi.Budget):
        async def deduct(self, amount, request_id):
            await gate.wait()
            raise OSError

    loop = await (await serve(agent_of("Done"), credits=lambda session: Credits(9))).start("Hi", session=name)
    await gate.reached.wait()
    await loop.steer("late")
    gate.open.set()
    with pytest.raises(nessi.LoopError) as raised:
        await loop
    assert (list(raised.value.result.undelivered), await said(db, name)) == (["late"], ["Hi"])


async def test_steering_may_be_repeated_under_one_id(serve, name, db):
    gate = Gate()
    loop = await (await serve(agent_of(call("wait"), echo, tools=[gate.wait]))).start("Hi", session=name)
    await gate.reached.wait()
    await asyncio.gather(*(loop.steer("Be brief", id="s1") for _ in range(3)))
    gate.open.set()
    assert (await loop).text == "Re: Be brief"
    await loop.steer("Be brief", id="s1")
    assert await said(db, name) == ["Hi", "Be brief"]


async def test_abort_of_a_running_and_of_a_queued_loop(serve, name, db):
    gate = Gate()
    agent = await serve(local := agent_of(call("wait"), tools=[gate.wait]))
    running, queued = await agent.start("One", session=name), await agent.start("Two", session=name)
    await gate.reached.wait()
    await running.steer("unheard")
    await queued.abort()
    await running.abort()
    end = (await collect(running))[-1]
    assert (end.reason, list(end.undelivered), (await queued).reason) == ("aborted", ["unheard"], "aborted")
    assert (await results(db.session(name)), len(local.provider.requests)) == ({"c1": "not_returned"}, 1)


async def test_abort_of_a_paused_loop(serve, name, db):
    loop = await (await serve(agent_of(call("pay"), tools=[pay]))).start("Hi", session=name)
    assert (await loop).reason == "paused"
    await loop.abort()
    assert (await loop).reason == "aborted"
    assert not await loop.push(nessi.ApprovalResponse("c1", True))
    assert await results(db.session(name)) == {"c1": "not_run"}


async def test_pause_and_resume(serve, name):
    gate = Gate()
    agent = await serve(agent_of(call("wait"), call("pay", "c2"), "Done", tools=[gate.wait, pay]))
    loop = await agent.start("Hi", session=name)
    await gate.reached.wait()
    await loop.pause()
    gate.open.set()
    end = (await collect(loop))[-1]
    assert (end.reason, list(end.pending)) == ("paused", [])
    resumed = await agent.start(session=name)
    assert (resumed.loop_id, len((await resumed).pending)) == (loop.loop_id, 1)


async def test_new_input_supersedes_a_paused_loop_unless_told_to_raise(serve, name, db):
    agent = await serve(agent_of(call("pay"), echo, tools=[pay]))
    old = await agent.start("One", session=name)
    follower = asyncio.create_task(collect(old))
    await old
    await old.steer("unheard")
    with pytest.raises(nessi.LoopError, match="Calls are pending"):
        await (await agent.start("Two", session=name, if_pending="raise"))
    assert (await (await agent.start("Three", session=name))).text == "Re: Three"
    end = (await follower)[-1]
    assert (end.reason, list(end.undelivered)) == ("aborted", ["unheard"])
    assert await said(db, name) == ["One", "Three"]


async def test_a_loop_id_names_one_loop(serve, name, client, db):
    agent = await serve(agent_of("Once"))
    loops = await asyncio.gather(*(agent.start("Hi", session=name, loop_id="job") for _ in range(3)))
    assert [(await loop).text for loop in loops] == ["Once"] * 3
    with pytest.raises(ValueError, match="other input"):
        await agent.start("Ho", session=name, loop_id="job")
    await history_of(client, name)
    await expire(db, name, client)
    with pytest.raises(nessi.LoopError, match="other input"):
        await (await agent.start("Ho", session=name, loop_id="job"))
    assert (await (await agent.start("Hi", session=name, loop_id="job"))).text == "Once"
    assert await said(db, name) == ["Hi"]


async def test_repeating_a_start_makes_up_for_a_terminated_workflow(serve, name, client, db):
    agent = await serve(agent_of(echo))
    async with db.session(name).claim():
        loop = await agent.start("Hi", session=name, loop_id="job")
        await client.get_workflow_handle(f"nessi:{name}").terminate()
    await agent.start("Hi", session=name, loop_id="job")
    assert ((await loop).text, await said(db, name)) == ("Re: Hi", ["Hi"])


async def test_temporal_does_not_retry_a_provider_error(serve, name, client):
    agent = await serve(local := agent_of(ProviderError("Overloaded", retryable=True), "Better"))
    with pytest.raises(nessi.LoopError, match="Overloaded"):
        await (await agent.start("Hi", session=name))
    await history_of(client, name)
    assert len(local.provider.requests) == 1
    assert (await (await agent.start(session=name))).text == "Better"


async def test_deps_and_credits_are_made_on_the_worker(serve, name, client, db):
    budget, failures = nessi.Budget(1), [OSError("password")]

    async def deps(session):
        if failures:
            raise failures.pop()
        return f"owner of {session}"

    def who(ctx: nessi.ToolContext) -> str:
        """Tell whose conversation this is."""
        return ctx.deps

    agent = await serve(agent_of(call("who"), tools=[who]), deps=deps, credits=lambda session: budget)
    with pytest.raises(nessi.LoopError, match="no_credits"):
        await (await agent.start("Hi", session=name))
    assert await results(db.session(name)) == {"c1": f"owner of {name}"}
    history = (await history_of(client, name)).to_json()
    assert "OSError" in history
    assert "password" not in history


async def test_a_loop_that_keeps_losing_its_worker_is_given_up(serve, name, client, db):
    gate = Gate()
    local = nessi.Agent(Scripted(lambda request: gate.wait(), repeat=True))
    async with Worker(local, name=name, client=client, db=db, grace=0):
        loop = await RemoteAgent(name, client=client, db=db).start("Hi", session=name)
        await gate.reached.wait()
    await db.query(
        """UPDATE nessi_temporal_tickets SET ticket = replace(ticket, '"tries":1', '"tries":10')"""
    )
    agent = await serve(local)
    with pytest.raises(nessi.LoopError, match="10 times"):
        await loop
    gate.open.set()
    assert (await (await agent.start(session=name))).text == "waited"


async def test_a_restart_of_postgres_loses_nothing(serve, name, db, postgres_server):
    gate = Gate()
    agent = await serve(agent_of(call("wait"), "Done", tools=[gate.wait]))
    follower = asyncio.create_task(collect(await agent.start("Hi", session=name)))
    await gate.reached.wait()
    await asyncio.to_thread(postgres_server.stop)
    try:
        gate.open.set()
        await asyncio.sleep(0.5)
    finally:
        await asyncio.to_thread(postgres_server.start)
    assert (await follower)[-1].text == "Done"
    assert await results(db.session(name)) == {"c1": "waited"}


async def test_a_loop_goes_on_after_an_outage_that_outlasts_the_timeout(
    name, client, url, postgres_server, caplog
):
    gate = Gate()
    local = agent_of(call("wait"), "Done", tools=[gate.wait])
    async with Postgres(url, timeout=0.2) as db, Worker(local, name=name, client=client, db=db, grace=0):
        loop = await RemoteAgent(name, client=client, db=db).start("Hi", session=name)
        await gate.reached.wait()
        await asyncio.to_thread(postgres_server.stop)
        try:
            gate.open.set()
            while "tried again" not in caplog.text:
                await asyncio.sleep(0.05)
        finally:
            await asyncio.to_thread(postgres_server.start)
        assert (await loop).text == "Done"
        assert await results(db.session(name)) == {"c1": "not_returned"}


async def test_after_the_sweep_only_the_store_remains_and_answers(serve, name, client, db):
    agent = await serve(agent_of("Secret one", call("pay"), "Done", tools=[pay]))
    first = await (await agent.start("Secret", session=name))
    await (await agent.start("Secret too", session=name))
    await expire(db, name, client)
    left = await db.query("SELECT t::text FROM nessi_temporal_tickets t")
    assert len(left) == 1
    assert "Secret" not in left[0][0]
    again = await (await agent.attach(name, first.loop_id))
    assert (again.reason, again.text, again.aggregate) == ("stop", first.text, first.aggregate)
    loop = await agent.attach(name)
    async for event in loop:
        if event.type == "tool_action_request":
            await loop.push(nessi.ApprovalResponse(event.call_id, True))
    assert event.text == "Done"


async def test_a_loop_that_paused_elsewhere_goes_on_here(serve, name, db):
    local = agent_of(call("pay"), "Done", tools=[pay])
    await local.run("Hi", store=db.session(name))
    loop = await (await serve(local)).attach(name)
    await loop.steer("Quickly")
    assert (await loop).reason == "paused"
    assert await loop.push(nessi.ApprovalResponse("c1", True))
    assert ((await loop).text, await said(db, name)) == ("Done", ["Hi", "Quickly"])


async def test_a_paused_loop_that_was_rewound_ends_with_the_next_input(serve, name, db):
    agent = await serve(agent_of(call("pay"), "Done", tools=[pay]))
    old = await agent.start("One", session=name)
    await old
    await db.session(name).rewind(old.loop_id)
    await (await agent.start("Two", session=name))
    assert (await collect(old))[-1].reason == "aborted"
    assert not await old.push(nessi.ApprovalResponse("c1", True))


async def test_a_busy_conversation_is_waited_for(serve, name, client, db):
    agent = await serve(agent_of(echo))
    async with db.session(name).claim():
        loop = await agent.start("Hi", session=name)
        handle = client.get_workflow_handle(f"nessi:{name}")
        while "Another loop is running" not in str(
            (await handle.describe()).raw_description.pending_activities
        ):
            await asyncio.sleep(0.05)
    assert (await loop).text == "Re: Hi"


async def test_agents_on_different_workers_share_a_conversation(serve, name, db):
    one, two = await serve(agent_of("One")), await serve(agent_of("Two"), name=f"{name}-2")
    loops = [await one.start("a", session=name), await two.start("b", session=name)]
    assert [(await loop).text for loop in loops] == ["One", "Two"]
    assert await said(db, name) == ["a", "b"]


async def test_mistakes_are_named(serve, name, client, db, tmp_path):
    with pytest.raises(LookupError, match="Known agents: none"):
        await RemoteAgent(name, client=client, db=db).start("Hi", session=name)
    with pytest.raises(TypeError, match="not a SQLite"):
        RemoteAgent(name, client=client, db=SQLite(tmp_path / "db"))
    with pytest.raises(TypeError, match="function of the conversation"):
        await serve(agent_of(), credits=nessi.Budget(1))
    agent = await serve(agent_of())
    with pytest.raises(ValueError, match="empty"):
        await agent.start(" ", session=name)
    for session in ("", "a\0b", "\ud800", "x" * 901, None):
        with pytest.raises(ValueError, match="session must be"):
            await agent.start("Hi", session=session)
    with pytest.raises(LookupError, match="no loop"):
        await agent.attach(name)
    with pytest.raises(LookupError, match="no loop 'typo'"):
        await agent.attach(name, "typo")
    with pytest.raises(nessi.LoopError, match="nothing to resume"):
        await (await agent.start(session=name))
    assert await db.sessions() == []


async def test_the_longest_ids_work(serve, name):
    session = name + "'%$1\\" + os.urandom(431).hex()
    loop = await (await serve(agent_of("Fine"))).start("Hi", session=session, loop_id=os.urandom(450).hex())
    assert (await loop).text == "Fine"


async def test_histories_replay(serve, client):
    """A new history, and the recorded one. To record it again, delete its file."""
    gate = Gate()
    agent = await serve(
        agent_of(call("wait"), "One", call("pay", "c2"), tools=[gate.wait, pay]), name="recorded"
    )
    await agent.start("a", session="recorded", loop_id="a")
    await gate.reached.wait()
    for _ in range(2):
        await agent.start("b", session="recorded", loop_id="b")
    gate.open.set()
    new = await history_of(client, "recorded")
    if not RECORDED.exists():
        RECORDED.write_text(json.dumps(new.to_json_dict(), indent=1) + "\n")
        pytest.fail("Recorded a new history. Check it in.")
    for history in (new, WorkflowHistory.from_json("nessi:recorded", RECORDED.read_text())):
        assert (
            sum(event.HasField("activity_task_completed_event_attributes") for event in history.events) == 2
        )
        await Replayer(workflows=[ConversationWorkflow]).replay_workflow(history)


async def test_an_answer_is_never_kept_for_a_later_call(serve, name, db):
    gate = Gate()
    agent = await serve(agent_of(call("wait"), call("pay", "c2"), "Done", tools=[gate.wait, pay]))
    loop = await agent.start("Hi", session=name)
    await gate.reached.wait()
    accepted = await loop.push(nessi.ApprovalResponse("c2", True))
    gate.open.set()
    end = await loop
    assert (end.reason, await results(db.session(name)), accepted) == ("paused", {"c1": "waited"}, False)


async def test_an_answer_that_waits_for_middleware_may_be_repeated_but_not_changed(serve, name, db):
    class Plain(nessi.Middleware):
        def input(self, ctx, message):
            return message

    agent = await serve(agent_of(call("pay"), "Done", tools=[pay], middleware=[Plain()]))
    loop = await agent.start("Hi", session=name)
    await loop
    answer = nessi.ApprovalResponse("c1", True, "Fine.")
    assert await db.session(name).push(answer)
    assert not await loop.push(nessi.ApprovalResponse("c1", True, "Other words."))
    assert await loop.push(answer)
    assert (await loop).text == "Done"


async def test_steering_under_an_id_that_was_rewound_is_not_lost(serve, name, db):
    local = agent_of("Done", call("pay"), tools=[pay])
    first = await local.run("Hi", store=db.session(name), steering=lambda ctx: nessi.Steer("Quickly", "s1"))
    await db.session(name).rewind(first.loop_id)
    loop = await (await serve(local)).start("Hi", session=name)
    await loop
    await loop.steer("Quickly", id="s1")
    await loop.abort()
    end = await loop
    assert [*await said(db, name), *end.undelivered] == ["Hi", "Quickly"]


async def test_a_call_can_be_answered_before_it_has_asked(serve, name, db):
    gate = Gate()
    agent = await serve(agent_of([call("wait"), call("pay", "c2")], "Done", tools=[gate.wait, pay]))
    loop = await agent.start("Hi", session=name)
    await gate.reached.wait()
    assert await loop.push(nessi.ApprovalResponse("c2", True))
    gate.open.set()
    assert ((await loop).text, await results(db.session(name))) == ("Done", {"c1": "waited", "c2": "paid"})


async def test_workers_create_the_tables_at_once(serve, name):
    agents = await asyncio.gather(*(serve(agent_of(echo), name=f"{name}-{number}") for number in range(4)))
    assert (await (await agents[0].start("Hi", session=name))).text == "Re: Hi"


async def test_delete_takes_all_that_is_on_its_way(serve, name, db):
    agent, session = await serve(agent_of("Kept", "Secret", call("pay"), tools=[pay])), f"{name}\\é"
    await (await agent.start("Hi", session=name))
    ended = await agent.start("Secret", session=session)
    waiting = await agent.start("Secret too", session=session)
    await waiting
    await waiting.steer("Secret note")
    await db.delete(session)
    for table in ("tickets", "events"):
        assert await db.query(f"SELECT DISTINCT session FROM nessi_temporal_{table}") == [(name,)]
    with pytest.raises(LookupError, match="no loop"):
        await ended


async def test_delete_takes_a_first_input_that_is_still_queued(serve, name, client, db):
    local = agent_of("Hello")
    async with Worker(local, name=name, client=client, db=db):
        pass
    await RemoteAgent(name, client=client, db=db).start("Secret", session=name)
    await db.delete(name)
    assert await db.query("SELECT input FROM nessi_temporal_tickets") == []
    await serve(local)
    await history_of(client, name)
    assert (await db.sessions(), local.provider.requests) == ([], [])


async def test_a_deleted_conversation_is_not_begun_again_by_its_cut_loop(serve, name, client, db):
    gate = Gate()
    local = agent_of(call("wait"), call("wait"), "Done", tools=[gate.wait])
    async with Worker(local, name=name, client=client, db=db, grace=0):
        await RemoteAgent(name, client=client, db=db).start("Hi", session=name)
        await gate.reached.wait()
    await db.delete(name)
    gate.open.set()
    await serve(local)
    await history_of(client, name)
    assert (await db.sessions(), len(local.provider.requests)) == ([], 1)


async def test_a_loop_that_was_given_up_before_it_began_resumes_with_its_input(serve, name, db, monkeypatch):
    monkeypatch.setattr("nessi.temporal._run._MAX_TRIES", 2)
    failures = [OSError(), OSError()]

    def deps(session):
        if failures:
            raise failures.pop()

    await agent_of("Earlier").run("One", store=db.session(name))
    agent = await serve(agent_of(echo), deps=deps)
    loop = await agent.start("Two", session=name)
    with pytest.raises(nessi.LoopError, match="deps or credits"):
        await loop
    assert (await (await agent.start(session=name, loop_id=loop.loop_id))).text == "Re: Two"


async def test_a_follower_outlasts_an_outage(serve, name, db, postgres_server, monkeypatch, caplog):
    monkeypatch.setattr(db, "_timeout", 0.2)
    monkeypatch.setattr("nessi.temporal._handle._RECHECK", 0.5)
    loop = await (await serve(agent_of(call("pay"), "Done", tools=[pay]))).start("Hi", session=name)
    await loop
    events = aiter(loop)
    await anext(events)
    rest = asyncio.create_task(last(events))
    await asyncio.to_thread(postgres_server.stop)
    try:
        while caplog.text.count("Still waiting") < 3 and not rest.done():
            await asyncio.sleep(0.05)
    finally:
        await asyncio.to_thread(postgres_server.start)
    await loop.push(nessi.ApprovalResponse("c1", True))
    assert (await rest).text == "Done"


async def test_odd_values_hold_up_no_loop(serve, name, db):
    def report(ctx: nessi.ToolContext) -> str:
        """Report."""
        ctx.progress({"nan": float("nan"), "text": "\ud800", 1: {2}, "big": 10**30})
        ctx.progress(object())
        return "reported"

    agent = await serve(agent_of([call("report"), call("pay", "c2")], "Done", tools=[report, pay]))
    loop = await agent.start("Hi", session=name)
    await loop
    for text, id in (("Quickly", 5), (None, None)):
        with pytest.raises(TypeError, match="are strings"):
            await loop.steer(text, id=id)
    await loop.push(nessi.ApprovalResponse("c2", True))
    assert (await collect(loop))[-1].text == "Done"


class Receipt(pydantic.BaseModel):
    order: int

    @pydantic.field_validator("order")
    @classmethod
    def is_not_zero(cls, order):
        assert order, "must not be zero"
        return order


async def test_a_typed_output_streams_and_passes_the_check_of_the_workers_agent(serve, name):
    def known(ctx, receipt):
        return None if receipt.order == 17 else "There is no such order."

    replies = ('{"order": 0}', '{"order": 5}', '{"order": 17}')
    agent = await serve(agent_of(*replies, output=Receipt, check=known, output_retries=2))
    events = [event async for event in await agent.start("Hi", session=name, output=Receipt)]
    assert events[-1].output == Receipt(order=17)
    assert [each.partial for each in events if each.type == "output_delta"][-1] == {"order": 17}
    assert (await (await agent.attach(name))).output == {"order": 17}
    assert (await (await agent.attach(name, output=Receipt))).output == Receipt(order=17)


async def test_structured_gives_a_value_or_says_why_not(serve, name):
    model = Scripted(
        '{"order": 17}', "No.", '{"order": 4}', "No.", "No!", '{"order": 0}', native_formats=True
    )
    agent = await serve(nessi.Agent(model))
    for order, mode in ((17, "native"), (4, "repair")):
        result = await agent.structured("Hi", session=name, output=Receipt, output_name="receipt")
        assert (result.output, result.meta.mode) == (Receipt(order=order), mode)
    assert model.requests[0].response_format.name == "receipt"
    for cause in ("invalid", "must not be zero"):
        with pytest.raises(nessi.StructuredOutputError, match=cause) as raised:
            await agent.structured("Hi", session=name, output=Receipt)
        assert raised.value.code == "invalid_output"


async def test_a_loop_keeps_its_output_across_a_long_pause(serve, name, client, db):
    agent = await serve(agent_of(call("pay"), call("submit_result", "c2", order=17), tools=[pay]))
    loop = await agent.start("Hi", session=name, output=Receipt)
    await loop
    await loop.pause()
    await loop
    await expire(db, name, client)
    assert await (await agent.attach(name)).push(nessi.ApprovalResponse("c1", True))
    assert (await loop).output == Receipt(order=17)


async def test_steering_waits_across_a_pause_and_for_a_queued_loop(serve, name, db):
    gate = Gate()
    agent = await serve(agent_of(call("wait"), echo, echo, tools=[gate.wait]))
    first = await agent.start("One", session=name)
    await gate.reached.wait()
    await first.steer("Before")
    await first.pause()
    gate.open.set()
    assert list((await first).undelivered) == []
    await first.steer("During")
    async with db.session(name).claim():
        await agent.start(session=name)
        second = await agent.start("Two", session=name)
        await second.steer("Queued")
    assert (await second).text == "Re: Queued"
    assert await said(db, name) == ["One", "Before", "During", "Two", "Queued"]


async def test_a_waiting_loop_that_the_store_has_aborted_reads_as_aborted(serve, name, db):
    loop = await (await serve(agent_of(call("pay"), tools=[pay]))).start("Hi", session=name)
    await loop
    await db.session(name).abort()
    assert (await loop).reason == "aborted"


async def test_what_the_first_release_left_in_its_tables_goes_on(serve, name, db):
    local = agent_of(call("pay"), echo, tools=[pay])
    await local.run("Hi", store=db.session(name), loop_id="old")
    agent = await serve(local)
    ticket = {
        "state": "open",
        "version": 5,
        "since": 5,
        "run": 2,
        "tries": 0,
        "input_hash": None,
        "answers": [{"type": "approval_response", "callId": "c1", "approved": True}],
        "steering": [{"text": "Quickly", "id": "s1"}],
        "if_pending": "close",
        "pause": False,
        "abort": False,
    }
    await db.query(
        "INSERT INTO nessi_temporal_tickets (session, loop_id, version, state, ticket, stored_as) "
        "VALUES ($1::text, 'old', 5, 'open', $2, $1)",
        name,
        json.dumps(ticket),
    )
    assert (await (await agent.start(session=name))).text == "Re: Quickly"
    assert await results(db.session(name)) == {"c1": "paid"}
