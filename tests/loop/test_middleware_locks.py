"""A `call` hook may hold a lock while its tool waits for an answer, and another call may wait for that lock."""

import asyncio

import pytest

import nessi
from tests.support.loops import Gate, ListStore, agent_of, assert_balanced, call, results

pytestmark = pytest.mark.timeout(20)


class OneAtATime(nessi.Middleware):
    def __init__(self):
        self.lock, self.entered, self.is_contended = asyncio.Lock(), [], asyncio.Event()

    async def call(self, ctx, call, next):
        self.entered.append(call.name)
        if self.lock.locked():
            self.is_contended.set()
        async with self.lock:
            return await next()


@nessi.tool(parallel=True, idempotent=True)
async def ask(ctx: nessi.ToolContext) -> bool:
    return await ctx.request_approval("Sure?")


@nessi.client_tool(parallel=True)
def where() -> str: ...


@nessi.tool(parallel=True)
async def plain() -> str:
    return "Oslo"


def agent_with(hook, *tools):
    calls = [call(each.name, each.name) for each in tools]
    return agent_of(calls, "Done.", tools=tools, middleware=[hook])


async def test_a_question_is_answered_while_a_clients_result_waits_for_the_lock():
    hook, store, events = OneAtATime(), ListStore(), []
    loop = agent_with(hook, ask, where).run("Go", store=store)
    async for event in loop:
        events.append(event)
        if event.type == "tool_action_request" and event.name == "ask":
            loop.push(nessi.ToolResult("where", "Oslo"))
            await hook.is_contended.wait()
            loop.push(nessi.ToolResult("where", "Too late"))
            loop.push(nessi.ApprovalResponse(event.call_id, True))
    assert_balanced(events)
    assert (await results(store), hook.entered) == ({"ask": True, "where": "Oslo"}, ["ask", "where"])


@pytest.mark.parametrize("other", [where, plain])
async def test_a_loop_pauses_though_the_tool_that_asks_holds_the_lock(other, monkeypatch):
    monkeypatch.setattr("nessi._loop.calls._SECONDS_IN_HOOKS", 0.01, raising=False)
    hook, store, events = OneAtATime(), ListStore(), []
    agent = agent_with(hook, ask, other)
    loop = agent.run("Go", store=store, on_request="pause")
    async for event in loop:
        events.append(event)
        if event.type == "tool_action_request" and event.name == "ask" and other is where:
            loop.push(nessi.ToolResult("where", "Oslo"))
    assert_balanced(events)
    (question,) = events[-1].pending
    assert (events[-1].reason, hook.entered) == ("paused", ["ask", other.name])
    await store.push(nessi.ApprovalResponse(question.call_id, True))
    assert (await agent.run(store=store)).text == "Done."
    assert await results(store) == {"ask": True, other.name: "Oslo"}


async def test_an_abort_keeps_a_clients_result_that_waits_for_the_lock():
    hook, store, gate = OneAtATime(), ListStore(), Gate()
    loop = agent_with(hook, nessi.tool(gate.wait, parallel=True), where).run("Go", store=store)
    async for event in loop:
        if event.type == "tool_action_request":
            await gate.reached.wait()
            loop.push(nessi.ToolResult("where", "Oslo"))
            await hook.is_contended.wait()
            loop.abort()
    assert await results(store) == {"wait": "not_returned", "where": "Oslo"}
    assert not hook.lock.locked()


async def test_the_wait_for_the_lock_does_not_count_against_a_clients_timeout():
    @nessi.client_tool(parallel=True, timeout=2)
    def soon() -> str: ...

    hook, store, gate = OneAtATime(), ListStore(), Gate()
    loop = agent_with(hook, nessi.tool(gate.wait, parallel=True), soon).run("Go", store=store)
    async for event in loop:
        if event.type == "tool_action_request":
            loop.push(nessi.ToolResult("soon", "Oslo"))
            await asyncio.sleep(2.1)
            gate.open.set()
    assert await results(store) == {"wait": "waited", "soon": "Oslo"}


def helper_that_runs(agent):
    @nessi.tool(parallel=True, idempotent=True)
    async def helper(ctx: nessi.ToolContext) -> str:
        return (await ctx.run(agent, "Go")).text

    return helper


class AllButHelpers(OneAtATime):
    async def call(self, ctx, call, next):
        if call.name == "helper":
            return await next()
        async with self.lock:
            return await next()


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_loop_pauses_though_a_sub_agents_call_waits_for_the_lock(depth, monkeypatch):
    monkeypatch.setattr("nessi._loop.calls._SECONDS_IN_HOOKS", 0.01)
    other, store = plain, ListStore()
    for level in range(depth):
        other = helper_that_runs(agent_of(call(other.name, f"inner{level}"), "Found.", tools=[other]))
    agent = agent_with(AllButHelpers(), ask, other)
    (question,) = (await agent.run("Go", store=store)).pending
    await store.push(nessi.ApprovalResponse(question.call_id, True))
    assert (await agent.run(store=store)).text == "Done."
    assert await results(store) == {"ask": True, "helper": "Found."}


async def test_a_slow_hook_on_a_sub_agents_client_result_does_not_pause_the_loop(monkeypatch):
    class Slow(nessi.Middleware):
        async def call(self, ctx, call, next):
            await asyncio.sleep(0.2 if call.name == "where" else 0)
            return await next()

    monkeypatch.setattr("nessi._loop.calls._SECONDS_IN_HOOKS", 0.01)
    helper = helper_that_runs(agent_of(call("where"), "Found.", tools=[where]))
    loop = agent_with(Slow(), helper).run("Go", on_request="pause")
    async for event in loop:
        if event.type == "tool_action_request":
            loop.push(nessi.ToolResult(event.call_id, "Oslo"))
    assert event.reason == "stop"


async def test_a_tool_that_was_stopped_early_goes_on_if_its_answer_comes_before_the_pause(monkeypatch):
    class Slow(nessi.Middleware):
        async def call(self, ctx, call, next):
            if call.name == "plain":
                await gate.wait()
            return await next()

    monkeypatch.setattr("nessi._loop.calls._SECONDS_IN_HOOKS", 0.01)
    gate, store, events = Gate(), ListStore(), []
    loop = agent_with(Slow(), ask, plain).run("Go", store=store, on_request="pause")
    async for event in loop:
        events.append(event)
        if event.type == "tool_action_request":
            question = event
        elif event.type == "tool_execution_end" and event.paused:
            loop.push(nessi.ApprovalResponse(question.call_id, True))
            gate.open.set()
    assert_balanced(events)
    assert (event.reason, await results(store)) == ("stop", {"ask": True, "plain": "Oslo"})
