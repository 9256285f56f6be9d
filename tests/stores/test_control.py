"""`steer`, `push`, `pause`, `abort` and `follow` on a store: within the process, and for a loop in another."""

import asyncio
import random
import signal
import sqlite3
import threading
from contextlib import aclosing, asynccontextmanager, closing
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BeforeValidator

import nessi
from nessi import ApprovalResponse, ToolResult
from nessi.records import LoopStarted
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from tests.stores.support import lapsed, notes, python
from tests.support import postgres
from tests.support.loops import Gate, ListStore, agent_of, assert_balanced, call, echo, results, story

on_postgres = pytest.mark.postgres


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgres", marks=on_postgres),
        pytest.param("pgbouncer", marks=on_postgres),
    ]
)
def place(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "chats.db")
    elif request.param == "postgres":
        yield request.getfixturevalue("url")
    else:
        with postgres.pooled(request.getfixturevalue("server"), request.getfixturevalue("url")) as url:
            yield url


@pytest.fixture(params=["memory", "own", "sqlite", pytest.param("postgres", marks=on_postgres)])
async def store(request, tmp_path):
    if request.param in ("memory", "own"):
        yield nessi.MemoryStore() if request.param == "memory" else ListStore()
        return
    is_file = request.param == "sqlite"
    async with SQLite(tmp_path / "db") if is_file else Postgres(request.getfixturevalue("url")) as db:
        yield db.session("chat")


def rows(place, sql):
    if "://" in place:
        return postgres.sql(place, sql)
    with closing(sqlite3.connect(place)) as connection:
        return connection.execute(sql).fetchall()


def letters(place):
    return rows(place, "SELECT box, body FROM nessi_letters")


async def said(store):
    return [each.text for each in await store.messages() if isinstance(each, nessi.UserMessage)]


async def collect(events):
    return [event async for event in events]


async def until(events, type):
    seen = []
    while not seen or seen[-1].type != type:
        seen.append(await anext(events))
    return seen


def lucky(number):
    if number == 13:
        raise ValueError("unlucky")
    return number


@nessi.tool(needs_approval=True)
def pay(euros: Annotated[int, AfterValidator(lucky)] = 1) -> str:
    """Pay."""
    return f"paid {euros}"


@nessi.client_tool
def read() -> str:
    """Read."""


class Redact(nessi.Middleware):
    def input(self, ctx, message):
        return nessi.UserMessage(message.text.replace("secret", "***"))

    async def call(self, ctx, call, next):
        return (await next()).replace("secret", "***")


async def logged(store):
    return nessi.to_json(list(await store.load(0)))


async def running(agent, store, gate, **options):
    task = asyncio.create_task(agent.run("Hi", store=store, **options).result())
    await gate.reached.wait()
    return task


# Within the process


async def test_steering_reaches_the_next_request_once_for_each_id(store):
    gate = Gate()
    loop = await running(agent_of(call("wait"), echo, tools=[gate.wait]), store, gate)
    await asyncio.gather(*(store.steer("Be brief", id="s1") for _ in range(3)))
    assert (await store.snapshot()).steering == [nessi.Steer("Be brief", "s1")]
    gate.open.set()
    assert (await loop).text == "Re: Be brief"
    await store.steer("Be brief", id="s1")
    assert (await said(store), list(await store.mailbox("inbox").read())) == (["Hi", "Be brief"], [])


async def test_without_a_loop_there_is_nothing_to_control(store):
    for cause in ("has no loop", "has ended"):
        with pytest.raises(RuntimeError, match=cause):
            await store.steer("Hello?")
        assert not await store.push(ApprovalResponse("c1", True))
        before = await logged(store)
        await store.pause()
        await store.abort()
        assert (await collect(store.follow()), await logged(store)) == ([], before)
        await agent_of("Done").run("Hi", store=store)
    with pytest.raises(ValueError, match="empty"):
        await store.steer(" ")
    with pytest.raises(TypeError, match="strings"):
        await store.steer(5)
    with pytest.raises(TypeError, match="no valid"):
        await store.push("yes")


async def test_steering_waits_across_a_pause(store):
    gate = Gate()
    agent = agent_of([call("wait"), call("pay", "c2")], echo, tools=[gate.wait, pay])
    loop = await running(agent, store, gate)
    await store.steer("Before")
    gate.open.set()
    assert list((await loop).undelivered) == []
    await store.steer("During")
    assert await store.push(ApprovalResponse("c2", True))
    assert [each.reason for each in await store.loops()] == ["paused"]
    assert (await agent.run(store=store)).text == "Re: During"
    assert await said(store) == ["Hi", "Before", "During"]


@pytest.mark.parametrize("ending", ["abort", "new input"])
@pytest.mark.parametrize("middleware", [[], [Redact()]], ids=["plain", "redacted"])
async def test_a_paused_loop_that_ends_gives_its_steering_back(store, ending, middleware):
    agent = agent_of(call("pay"), echo, tools=[pay], middleware=middleware)
    await agent.run("Hi", store=store)
    await store.steer("A secret")
    if ending == "abort":
        await store.abort()
        assert (await agent.run(store=store)).reason == "aborted"
    assert (await agent.run("Next", store=store)).text == "Re: Next"
    expected = "A secret" if not middleware else "[withheld]" if ending == "abort" else "A ***"
    assert [list(each.undelivered) for each in await store.loops()] == [[expected], []]
    assert (await results(store), list(await store.mailbox("inbox").read())) == ({"c1": "not_run"}, [])


async def test_steering_that_races_the_end_lands_once_or_is_given_back(store):
    agent, chance, accepted, given_back = nessi.Agent(Scripted("Done", repeat=True)), random.Random(1), [], []
    for round in range(25):
        async with agent.run("Hi", store=store) as loop:
            task = asyncio.create_task(loop.result())
            with pytest.raises(RuntimeError, match="has ended"):
                for number in range(10_000):
                    await store.steer(text := f"note {round} {number}")
                    accepted.append(text)
                    await asyncio.sleep(chance.random() * 0.001 * number)
            given_back += (await task).undelivered
    assert sorted([*(each for each in await said(store) if each != "Hi"), *given_back]) == sorted(accepted)
    assert [text for each in await store.loops() for text in each.undelivered] == given_back


@pytest.mark.parametrize("on_request", ["wait", "pause"])
async def test_of_rival_answers_one_is_taken(store, on_request):
    agent = agent_of(call("pay"), "Done", tools=[pay])
    events = aiter(agent.run("Hi", store=store, on_request=on_request))
    await until(events, "tool_action_request" if on_request == "wait" else "loop_end")
    assert not await store.push(ToolResult("c1", "the wrong kind"))
    taken = await asyncio.gather(*(store.push(ApprovalResponse("c1", True)) for _ in range(6)))
    assert (sum(taken), list((await store.state()).pending)) == (1, [])
    assert (await collect(events if on_request == "wait" else agent.run(store=store)))[-1].text == "Done"
    assert (await results(store), len(await store.approvals())) == ({"c1": "paid 1"}, 1)


@pytest.mark.parametrize("args", [None, {"euros": 2}])
async def test_the_reason_for_an_approval_reaches_the_model_in_every_later_request(store, args):
    agent = agent_of(call("pay"), "Done", "Again", tools=[pay])
    await agent.run("Hi", store=store)
    assert await store.push(ApprovalResponse("c1", True, "Only this once.", args))
    await agent.run(store=store)
    await agent.run("Next", store=ListStore(map(nessi.to_json, await store.load(0))))
    told, later = (request.messages[2].result for request in agent.provider.requests[1:])
    paid = "paid 2" if args else "paid 1"
    assert (told["comment"], told.get("args"), told["result"]) == ("Only this once.", args, paid)
    assert (later, await results(store)) == (told, {"c1": paid})


@pytest.mark.parametrize("on_request", ["wait", "pause"])
@pytest.mark.parametrize(("args", "problem"), [({"euros": "many"}, "euros: must"), ({"euro": 2}, "'euro'")])
async def test_an_edit_that_breaks_the_schema_is_refused_with_a_reason(store, on_request, args, problem):
    agent = agent_of(call("pay"), "Done", tools=[pay])
    events = aiter(agent.run("Hi", store=store, on_request=on_request))
    await until(events, "tool_action_request" if on_request == "wait" else "loop_end")
    wrong, right = (ApprovalResponse("c1", True, args=each) for each in (args, {"euros": 2}))
    assert (await store.push(wrong), len((await store.state()).pending)) == (False, 1)
    assert problem in await store.problems_with(wrong)
    assert (await store.problems_with(right), await store.push(right)) == ("", True)
    await collect(events if on_request == "wait" else agent.run(store=store))
    assert await results(store) == {"c1": "paid 2"}


async def test_an_edit_may_keep_a_value_that_the_tool_took_from_the_model(store):
    @nessi.tool(needs_approval=True)
    def refund(
        order: Annotated[int, BeforeValidator(lambda text: text.lstrip("#"))], euros: int
    ) -> list[int]:
        return [order, euros]

    agent = agent_of(call("refund", order="#17", euros=500), "Done", tools=[refund])
    await agent.run("Hi", store=store)
    assert await store.push(ApprovalResponse("c1", True, args={"order": "#17", "euros": 120}))
    await agent.run(store=store)
    assert await results(store) == {"c1": [17, 120]}


async def test_a_large_schema_is_not_stored_and_the_loop_checks_the_edit(store):
    @nessi.tool(needs_approval=True)
    def ship(town: Literal[tuple(f"town {number}" for number in range(5000))]): ...

    agent = agent_of(call("ship", town="town 1"), tools=[ship])
    await agent.run("Hi", store=store)
    await store.push(ApprovalResponse("c1", True, args={"town": "Atlantis"}))
    assert "town 4999" not in await logged(store)
    assert [each.call_id for each in (await agent.run(store=store)).pending] == ["c1"]


async def test_an_edit_that_the_tools_validator_refuses_leaves_the_request_open(store):
    async for event in agent_of(call("pay"), "Done", tools=[pay]).run("Hi", store=store):
        if event.type == "tool_action_request":
            assert await store.push(ApprovalResponse("c1", True, args={"euros": 13}))
        elif event.type == "issue":
            assert event.issue.reason == "invalid_edit"
            assert await store.push(ApprovalResponse("c1", True, args={"euros": 2}))
    assert await results(store) == {"c1": "paid 2"}


@pytest.mark.parametrize("on_request", ["wait", "pause"])
async def test_a_request_two_levels_down_is_answered_with_an_edit(store, on_request):
    inner = agent_of(
        call("pay", "c3"), lambda r: r.messages[-1].result["result"], tools=[pay], agent_id="inner"
    )
    relay = lambda request: request.messages[-1].result  # noqa: E731
    middle = agent_of(call("inner", "c2", task="Pay"), relay, tools=[inner.as_tool()], agent_id="middle")
    agent = agent_of(call("middle", task="Pay"), relay, tools=[middle.as_tool()])
    events = aiter(agent.run("Hi", store=store, on_request=on_request))
    await until(events, "tool_action_request" if on_request == "wait" else "loop_end")
    [request] = (await store.state()).pending
    assert await store.push(ApprovalResponse(request.call_id, True, args={"euros": 7}))
    assert (await collect(events if on_request == "wait" else agent.run(store=store)))[-1].text == "paid 7"
    assert list(await store.mailbox("inbox").read()) == []


@pytest.mark.parametrize("input", [None, "Next"])
async def test_a_result_and_steering_pass_the_middleware_before_the_log(store, input):
    agent = agent_of(call("read"), "Done", tools=[read], middleware=[Redact()])
    await agent.run("Hi", store=store)
    assert await store.push(ToolResult("c1", "a secret"))
    assert not await store.push(ToolResult("c1", "another"))
    await store.steer("My secret")
    stored = await store.snapshot()
    assert (stored.pending, [(each.state, each.answer) for each in stored.calls]) == (
        [],
        [("answered", None)],
    )
    await agent.run(input, store=store)
    assert (await results(store), await said(store)) == ({"c1": "a ***"}, ["Hi", input or "My ***"])
    assert "secret" not in await logged(store)
    assert list(await store.mailbox("inbox").read()) == []


@pytest.mark.parametrize("on_request", ["wait", "pause"])
@pytest.mark.parametrize("middleware", [[], [Redact()]], ids=["plain", "redacted"])
async def test_an_abort_keeps_a_result_that_was_pushed_just_before(store, on_request, middleware):
    agent = agent_of(call("read"), tools=[read], middleware=middleware)
    async for event in agent.run("Hi", store=store, on_request=on_request):
        if event.type == ("tool_action_request" if on_request == "wait" else "loop_end"):
            assert await store.push(ToolResult("c1", "a secret"))
            await store.abort()
    expected = "a secret" if not middleware else "a ***" if on_request == "wait" else "[withheld]"
    assert (await results(store), list(await store.mailbox("inbox").read())) == ({"c1": expected}, [])
    assert ("secret" in await logged(store)) == (not middleware)


async def test_a_paused_loop_asks_again_after_an_invalid_edit(store):
    agent = agent_of(call("pay"), "Done", tools=[pay])
    await agent.run("Hi", store=store)
    assert await store.push(ApprovalResponse("c1", True, args={"euros": 13}))
    assert [each.call_id for each in (await agent.run(store=store)).pending] == ["c1"]
    assert await store.push(ApprovalResponse("c1", True, args={"euros": 2}))
    await agent.run(store=store)
    assert (await results(store), len(await store.approvals())) == ({"c1": "paid 2"}, 1)


async def test_a_loop_that_takes_over_gives_a_sub_agent_the_result_that_waits(store):
    relay = lambda request: request.messages[-1].result  # noqa: E731
    inner = agent_of(call("read", "c2"), relay, tools=[read], middleware=[Redact()], agent_id="inner")
    agent = agent_of(call("inner", task="Read"), relay, tools=[inner.as_tool()])
    [request] = (await agent.run("Hi", store=store)).pending
    assert await store.push(ToolResult(request.call_id, "a secret"))
    assert (await agent.run(store=store, loop_id="next")).text == "a ***"
    assert list(await store.mailbox("inbox").read()) == []


@pytest.mark.parametrize(("verb", "reason"), [("pause", "paused"), ("abort", "aborted")])
async def test_the_reader_and_a_tool_can_stop_their_own_loop(store, verb, reason):
    async def stop() -> str:
        """Stop."""
        await getattr(store, verb)()
        return "asked"

    assert (await agent_of(call("stop"), tools=[stop]).run("Hi", store=store)).reason == reason
    async for event in agent_of(call("pay", "c2"), tools=[pay]).run("Again", store=store):
        if event.type == "tool_action_request":
            await getattr(store, verb)()
            assert not (await store.state()).running
    assert event.reason == reason


async def test_a_late_follower_of_an_awaited_loop_catches_up_on_the_turn(store):
    gate = Gate()
    script = [call("echo", "c0"), ["Let me see", call("wait")], call("submit_result", "c2", value=5)]

    def agent():
        return agent_of(*script, tools=[gate.wait, nessi.tool(name="echo")(lambda: "echo")], output=int)

    loop = await running(agent(), store, gate)
    events = store.follow()
    seen = await until(events, "tool_execution_start")
    gate.open.set()
    seen += await collect(events)
    assert_balanced([each for each in seen if each.type != "output_delta"])
    assert seen[-1] == await loop
    whole = await collect(agent().run("Hi"))
    assert story(seen) == story([each for each in whole if each.turn_index != 0])
    assert (seen[-1].output, "output_delta" in [each.type for each in seen]) == (5, True)


async def test_a_follower_that_does_not_read_slows_nothing_and_loses_no_text(store):
    gate, text = Gate(), "word " * 20_000
    loop = await running(agent_of(call("wait"), text, tools=[gate.wait]), store, gate)
    events = store.follow()
    await anext(events)
    gate.open.set()
    await loop
    deltas = [
        each.delta
        for each in await collect(events)
        if getattr(each, "kind", "") == "text" and each.type == "block_delta"
    ]
    assert ("".join(deltas), len(deltas) < 10_000) == (text, True)


@pytest.mark.parametrize(("chars", "is_whole"), [(10, True), (100_000, False)])
async def test_a_follower_that_does_not_read_holds_all_small_progress_but_little_large(chars, is_whole):
    store, gate = nessi.MemoryStore(), Gate()

    async def count(ctx: nessi.ToolContext) -> None:
        await gate.wait()
        for number in range(500):
            ctx.progress([number, "x" * chars])
            await asyncio.sleep(0)

    loop = await running(agent_of(call("count"), "Done", tools=[count]), store, gate)
    events = store.follow()
    await anext(events)
    gate.open.set()
    await loop
    numbers = [each.data[0] for each in await collect(events) if each.type == "tool_progress"]
    assert (numbers[-1], numbers == list(range(500)), len(numbers) * chars < 10**7) == (499, is_whole, True)


@pytest.mark.parametrize("is_nested", [False, True])
async def test_few_progress_events_and_partial_outputs_are_kept_for_a_late_follower(is_nested):
    store, gate = nessi.MemoryStore(), Gate()

    async def count(ctx: nessi.ToolContext) -> str:
        """Count."""
        for number in range(500):
            ctx.progress(number)
            await asyncio.sleep(0)
        return "counted"

    async def check(ctx, value):
        await gate.wait()

    script = call("count", "c2"), call("submit_result", "c3", value="word " * 500)
    agent = agent_of(*script, tools=[count], output=str | int, check=check, agent_id="inner")
    if is_nested:
        agent = agent_of(call("inner", task="Count"), "Done", tools=[agent.as_tool()])
    store.keeps_events = True
    loop = await running(agent, store, gate)
    events = store.follow()
    await anext(events)
    gate.open.set()
    seen = [getattr(each, "event", each) for each in await collect(events)]
    await loop
    progress = [each.data for each in seen if each.type == "tool_progress"]
    partial = [each.partial for each in seen if each.type == "output_delta"]
    assert (progress[-1], partial[-1]) == (499, "word " * 500)
    assert len(progress) + len(partial) < 100


async def test_a_loop_of_the_sync_api_is_reached(store):
    asked, ends = threading.Event(), []

    def run():
        for event in agent_of(call("pay"), echo, tools=[pay]).run("Hi", store=store):
            if event.type == "tool_action_request":
                asked.set()
        ends.append(event)

    thread = asyncio.create_task(asyncio.to_thread(run))
    await asyncio.to_thread(asked.wait)
    events = store.follow()
    await anext(events)
    await store.steer("Quickly")
    assert await store.push(ApprovalResponse("c1", True))
    assert (await collect(events))[-1].text == "Re: Quickly"
    await thread


async def test_a_loop_id_keeps_control_from_any_other_loop(store):
    gate = Gate()
    loop = await running(agent_of(call("wait"), tools=[gate.wait]), store, gate, loop_id="this")
    with pytest.raises(RuntimeError, match="has ended"):
        await store.steer("Hello?", loop_id="other")
    await store.abort(loop_id="other")
    await store.abort(loop_id="other", wait=False)
    await store.pause(loop_id="this", wait=False)
    gate.open.set()
    assert ((await loop).reason, await results(store)) == ("paused", {"c1": "waited"})


@pytest.mark.parametrize(("verb", "reason"), [("pause", "paused"), ("abort", "aborted")])
async def test_a_stop_without_waiting_reaches_a_loop_that_still_reads_the_log(verb, reason):
    class SlowOnce(ListStore):
        gate = None

        async def load(self, after):
            gate, self.gate = self.gate, None
            if gate:
                await gate.wait()
            return await super().load(after)

    store, gate = SlowOnce(), Gate()
    await agent_of("Done").run("One", store=store)
    store.gate = gate
    loop = await running(agent_of(call("read"), tools=[read]), store, gate, on_request="wait")
    stopping = asyncio.create_task(getattr(store, verb)(wait=False))
    await asyncio.sleep(0)
    gate.open.set()
    await stopping
    async with asyncio.timeout(20):
        assert (await loop).reason == reason


async def test_a_rewind_takes_what_waits(store):
    agent = agent_of(call("pay"), echo, tools=[pay])
    end = await agent.run("Hi", store=store)
    await store.steer("Unheard")
    await store.rewind(end.loop_id)
    assert list(await store.mailbox("inbox").read()) == []


async def test_a_loop_elsewhere_on_a_store_without_a_mailbox_is_out_of_reach():
    class Claimed(ListStore):
        async def is_claimed(self):
            return True

    store = Claimed()
    for attempt in (store.steer("Hi"), store.push(ToolResult("c1")), store.pause(), store.abort()):
        with pytest.raises(nessi.SessionBusy, match="no `mailbox`"):
            await attempt


# In another process

LOOP = """
    async def wait() -> str:
        "Wait for the test."
        say("waiting")
        reader = asyncio.StreamReader()
        pipe = open(os.dup(0), "rb")
        protocol = lambda: asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(protocol, pipe)
        try:
            await reader.readline()
        finally:
            transport.close()
        return "waited"

    @nessi.tool(needs_approval=True)
    def pay() -> str:
        "Pay."
        return "paid"

    def fetch() -> str:
        "Fetch."
        return "x" * 2_000_000

    def call(name, id):
        return nessi.ToolCall(id, name, {})

    async def main():
        script = [["Let me see", call(name, f"c{n}")] for n, name in enumerate(sys.argv[2:], 1)]
        model = Scripted(*script, lambda request: f"Heard {getattr(request.messages[-1], 'text', 'nothing')}")
        async with connect(lease=1) as db:
            loop = nessi.Agent(model, tools=[wait, pay, fetch]).run("Hi", store=db.session("chat"), on_request="wait")
            end = await loop
            say(end.reason, end.text, *end.undelivered)

    asyncio.run(main())
"""


@asynccontextmanager
async def elsewhere(place, *calls):
    async with python(LOOP, place, "wait", *calls) as child:
        assert await child.line() == "waiting"
        yield child


async def test_steer_answer_and_follow_from_another_process(db, place):
    store = db.session("chat")
    async with elsewhere(place, "pay") as child:
        assert letters(place) == []
        first, second = store.follow(), store.follow()
        seen = await until(first, "tool_execution_start")
        assert await until(second, "tool_execution_start") == seen
        child.tell()
        seen += await until(first, "tool_action_request")
        await store.steer("Quickly")
        assert sum(await asyncio.gather(*(store.push(ApprovalResponse("c2", True)) for _ in range(4)))) == 1
        seen += await collect(first)
        assert not (await store.state()).running
        assert (await collect(second))[-1] == seen[-1]
        assert await child.rest() == ["stop Heard Quickly"]
    assert_balanced(seen)
    texts = [each.delta for each in seen if each.type == "block_delta" and each.kind == "text"]
    assert texts == ["Let", " me", " see"] * 2 + ["Heard", " Quickly"]
    assert (await results(store), letters(place)) == ({"c1": "waited", "c2": "paid"}, [])


async def test_steering_is_before_the_next_request_as_soon_as_it_has_returned(db, place):
    async with elsewhere(place) as child:
        await db.session("chat").steer("Quickly")
        child.tell()
        assert await child.rest() == ["stop Heard Quickly"]
    assert len(await db.session("chat").messages()) == 5


async def test_a_large_result_reaches_a_follower_whole(db, place):
    async with elsewhere(place, "fetch") as child:
        events = db.session("chat").follow()
        await anext(events)
        child.tell()
        seen = await collect(events)
    expected = ["waited", "x" * 2_000_000]
    assert [each.result for each in seen if each.type == "tool_execution_end"] == expected
    assert [each.result for turn in seen[-1].aggregate.turns for each in turn.tool_calls] == expected


async def test_a_follower_that_was_killed_is_dropped(db, place, monkeypatch):
    monkeypatch.setattr("nessi._loop.publishing._UNREAD_SECONDS", 0.2)
    started = asyncio.Event()

    async def count(ctx: nessi.ToolContext) -> str:
        """Count for ever."""
        started.set()
        while True:
            ctx.progress("more")
            await asyncio.sleep(0.01)

    follower = """
        async def main():
            async for event in connect().session("chat").follow():
                say(event.type)
        asyncio.run(main())
    """
    store = db.session("chat")
    loop = asyncio.create_task(agent_of(call("count"), tools=[count]).run("Hi", store=store).result())
    await started.wait()
    async with python(follower, place) as child:
        assert await child.line() == "loop_start"
    while await store.mailbox("inbox").read():
        await asyncio.sleep(0.05)
    await store.abort()
    assert ((await loop).reason, len(letters(place)) <= 1) == ("aborted", True)


async def test_abort_from_another_process(db, place):
    store = db.session("chat")
    async with elsewhere(place) as child:
        await store.steer("Unheard")
        await store.abort()
        [loop] = await store.loops()
        assert (loop.reason, loop.final, (await store.state()).running) == ("aborted", True, False)
        assert await child.rest() == ["aborted Let me see Unheard"]
    assert letters(place) == []


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("after_crash", [False, True])
async def test_abort_reaches_a_loop_that_has_not_stored_its_input_yet(db, place, wait, after_crash):
    program = """
        class Slow(nessi.Middleware):
            async def input(self, ctx, message):
                say("vetting")
                await asyncio.Event().wait()

        agent = nessi.Agent(Scripted(), middleware=[Slow()])
        say(nessi.wait(agent.run("Two", store=connect().session("chat"))).reason)
    """
    if after_crash:
        await db.session("chat").append([LoopStarted("crashed", nessi.UserMessage("One"))], 0)
        stale = b'{"kind": "pause", "token": "old", "loopId": "crashed", "sentAt": 1}'
        await db.session("chat").mailbox("inbox").post("old", stale)
    else:
        await agent_of("Done").run("One", store=db.session("chat"))
    async with python(program, place) as child:
        assert await child.line() == "vetting"
        async with asyncio.timeout(20):
            while letters(place):
                await asyncio.sleep(0.01)
            await db.session("chat").abort(wait=wait)
            assert await child.rest() == ["aborted"]
    assert (await said(db.session("chat")), letters(place)) == (["One"], [])


@pytest.mark.parametrize("kind", ["abort", "pause"])
async def test_a_stop_reaches_the_loop_after_a_crash_before_it_has_read_its_inbox(db, place, kind):
    program = """
        async def main():
            async with nessi.Agent(Scripted("Done")).run("Two", store=connect().session("chat")) as loop:
                say("claimed")
                await asyncio.to_thread(hear)
                say((await loop.result()).reason)
        asyncio.run(main())
    """
    store = db.session("chat")
    await store.append([LoopStarted("crashed", nessi.UserMessage("One"))], 0)
    async with python(program, place) as child:
        assert await child.line() == "claimed"
        await getattr(store, kind)(wait=False)
        child.tell()
        assert await child.rest() == ["aborted" if kind == "abort" else "paused"]


async def test_a_stop_for_a_loop_that_died_unaware_leaves_the_next_loop_alone(db, place):
    store = db.session("chat")
    async with elsewhere(place) as child:
        child.process.send_signal(signal.SIGSTOP)
        await store.abort(wait=False)
    await lapsed(store)
    assert ((await agent_of("Done").run("Next", store=store)).reason, letters(place)) == ("stop", [])


async def test_a_stop_that_no_loop_has_taken_leaves_the_next_loop_alone(db, place):
    program = """
        async def main():
            async with connect().session("chat").claim():
                say("claimed")
                hear()
        asyncio.run(main())
    """
    store = db.session("chat")
    await agent_of("Done").run("One", store=store)
    async with python(program, place) as child:
        assert await child.line() == "claimed"
        await store.abort(wait=False)
        child.tell()
        await child.rest()
    assert ((await agent_of("Done").run("Two", store=store)).reason, letters(place)) == ("stop", [])


async def test_pause_from_another_process_lets_the_call_finish(db, place):
    store = db.session("chat")
    async with elsewhere(place) as child:
        pausing = asyncio.create_task(store.pause())
        while not letters(place):
            await asyncio.sleep(0.01)
        assert not pausing.done()
        child.tell()
        await pausing
        assert (await results(store), (await store.state()).running) == ({"c1": "waited"}, False)
        assert (await agent_of("Resumed").run(store=store)).text == "Resumed"
        assert await child.rest() == ["paused Let me see"]


async def test_a_kill_loses_no_steering_and_ends_the_followers(db, place):
    store = db.session("chat")
    async with elsewhere(place) as child:
        events = store.follow()
        seen = await until(events, "tool_execution_start")
        await store.steer("Before")
        child.process.kill()
        await store.steer("After")
        seen += await collect(events)
    assert_balanced(seen)
    assert (seen[-1].reason, seen[-1].error.reason) == ("error", "worker_lost")
    await agent_of("Done").run(store=store)
    assert (await said(store), letters(place)) == (["Hi", "Before", "After"], [])


async def test_abort_ends_a_loop_that_was_killed(db, place):
    async with elsewhere(place) as child:
        child.process.kill()
        await db.session("chat").abort()
    assert (await results(db.session("chat")), letters(place)) == ({"c1": "not_returned"}, [])


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
async def test_a_follower_ends_although_a_brief_claim_came_just_after_the_kill(db, place):
    store, was_fooled = db.session("chat"), asyncio.Event()

    async def is_claimed():
        if not (is_held := await db.session("chat").is_claimed()) and not was_fooled.is_set():
            was_fooled.set()
            return True
        return is_held

    store.is_claimed = is_claimed
    async with elsewhere(place) as child:
        events = store.follow()
        await until(events, "tool_execution_start")
        await asyncio.sleep(2.5)  # until it has tidied its mailbox, and only waits
        child.process.kill()
        async with asyncio.timeout(20):
            assert (await collect(events))[-1].error.reason == "worker_lost"


async def test_the_first_append_tells_of_a_letter_that_came_before_it(db, connect):
    store, rings = db.session("chat"), []
    async with store.claim(), connect() as other:
        await other.session("chat").mailbox("inbox").post("id", b"body")
        unwatch = store.mailbox("inbox").watch(lambda: rings.append(None))
        await store.append(notes("Hi"), 0)
        unwatch()
    assert rings


async def test_events_stop_travelling_when_the_follower_leaves(db, place):
    store = db.session("chat")
    async with elsewhere(place, "wait") as child:
        async with aclosing(store.follow()) as events:
            await anext(events)
        while letters(place):
            await asyncio.sleep(0.02)
        child.tell()
        assert await child.line() == "waiting"
        await asyncio.sleep(0.1)
        assert letters(place) == []


async def test_delete_and_the_list_of_requests_know_what_waits(db, place):
    store = db.session("chat")
    await agent_of([call("read"), call("read", "c2")], tools=[read], middleware=[Redact()]).run(
        "Hi", store=store
    )
    await store.push(ToolResult("c1", "a secret"))
    await store.steer("My secret")
    assert [each.request.call_id for each in await db.pending(limit=1)] == ["c2"]
    assert len(letters(place)) == 2
    await db.delete("chat")
    assert letters(place) == []


@on_postgres
async def test_idle_loops_share_one_query_and_a_turn_makes_no_other(tmp_path):
    with postgres.Server(fsync="off", log_statement="all") as server:
        async with Postgres(server.url()) as db:
            gate, agent = Gate(), lambda: agent_of(call("wait"), "Done", tools=[gate.wait])
            loops = [await running(agent(), db.session(str(number)), gate) for number in range(20)]
            while server.log.count("txid_current_snapshot") < 3:
                await asyncio.sleep(0.05)
            gate.open.set()
            await asyncio.gather(*loops)
        statements = [each for each in server.log.split("LOG:") if "nessi_letters" in each]
    assert all("txid_current" in each or "to_regclass" in each for each in statements)
