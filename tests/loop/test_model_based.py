"""Random conversations under answers, steering, pauses, aborts, failing stores and crashes.

After each conversation, a crash is simulated at every prefix of its log: a new store gets the prefix, and
the world keeps every effect that had happened before the next record was written.
"""

import asyncio
import random
from dataclasses import dataclass, field

import pytest

import nessi
from nessi.ai import ProviderError
from nessi.testing import Scripted
from tests.support.loops import assert_balanced
from tests.support.worlds import BaseWorld, Unreliable, effect

TOOLS = ["plain", "side_by_side", "guarded", "safe", "client", "failing", "unknown"]


@dataclass
class World(BaseWorld):
    approved: set = field(default_factory=set)


async def guarded(ctx: nessi.ToolContext[World]) -> str:
    if ctx.call_id not in ctx.deps.approved:
        ctx.deps.faults.append(f"{ctx.call_id} started without approval")
    return await effect(ctx)


async def safe(ctx: nessi.ToolContext[World]) -> bool:
    return await ctx.request_approval("Go on?")


async def failing(ctx: nessi.ToolContext[World]) -> None:
    raise nessi.ToolError(await effect(ctx))


def agent_for(world):
    def reply(request):
        open_calls = set()
        for message in request.messages:
            if message.role == "tool_result":
                open_calls ^= {message.call_id}
            elif message.role == "assistant":
                if open_calls:
                    break
                open_calls = {call.id for call in message.tool_calls}
        if open_calls:
            world.faults.append(f"calls and results do not match: {open_calls}")
        names = world.random.choices(TOOLS, k=world.random.choice([0, 0, 1, 2, 4]))
        pieces = ["Some words", *(nessi.ToolCall("same_id", name, {}) for name in names)]
        return [*pieces, ProviderError("Down")] if world.unlucky() else pieces

    tools = [
        nessi.tool(effect, name="plain"),
        nessi.tool(effect, name="side_by_side", parallel=True),
        nessi.tool(guarded, needs_approval=True, parallel=True),
        nessi.tool(safe, idempotent=True, parallel=True),
        nessi.client_tool(effect, name="client"),
        failing,
    ]
    return nessi.Agent(
        Scripted(reply, repeat=True),
        tools=tools,
        compactor=lambda ctx: ("Summary", world.random.randint(0, len(ctx.messages))),
        compact_at=lambda ctx: world.unlucky(),
    )


def answer(world, request):
    if request.kind == "client_tool":
        return nessi.ToolResult(request.call_id, "from the client")
    if approved := world.random.random() < 0.7:
        world.approved.add(request.call_id)
    return nessi.ApprovalResponse(request.call_id, approved)


async def run_once(world, agent, store, input, loop_id):
    before, events, steered = await store.messages(), [], []
    on_request = world.random.choice(["wait", "pause"])
    async with agent.run(input, store=store, loop_id=loop_id, deps=world, on_request=on_request) as loop:
        for request in (await store.state()).pending:
            if world.random.random() < 0.8:
                loop.push(answer(world, request))
        async for event in loop:
            events.append(event)
            if event.type == "tool_action_request" and on_request == "wait":
                loop.push(answer(world, event))
            if world.random.random() < world.chaos / 2:
                action = world.random.choice(["steer", "steer", "pause", "abort", "break"])
                if action == "break":
                    break
                try:
                    text = f"steer {next(world.numbers)}"
                    loop.steer(text) if action == "steer" else getattr(loop, action)()
                    steered += [text] * (action == "steer")
                except RuntimeError:
                    pass
    after = await store.messages()
    assert not world.faults
    assert after[: len(before)] == before
    assert asyncio.all_tasks() == {asyncio.current_task()}
    if events[-1].type != "loop_end":
        return None
    assert_balanced(events)
    issues = [
        event.issue for event in events if event.type == "issue" and event.issue.kind == "runtime_error"
    ]
    assert all("commit" in issue.message for issue in issues), issues
    texts = [message.text for message in after if message.role == "user"] + list(events[-1].undelivered)
    assert [texts.count(text) for text in steered] == [1] * len(steered)
    stored = {message.call_id: message.result for message in after if message.role == "tool_result"}
    for event in events:
        if event.type == "tool_execution_end" and not event.paused:
            assert stored[event.call_id] == event.result
        if event.type == "turn_end" and event.message:
            assert event.message in after
    return events[-1].reason


async def finish(world, input, loop_id):
    agent, store = agent_for(world), Unreliable(world)
    for _ in range(200):
        if await run_once(world, agent, store, input, loop_id) in ("stop", "aborted"):
            return await store.messages()
    raise AssertionError("the loop never finished")


@pytest.mark.parametrize("seed", range(40))
async def test_the_guarantees_hold(seed):
    world = World(random.Random(seed), chaos=0.06)
    for number in range(3):
        if world.unlucky():  # input that the next one supersedes
            await run_once(world, agent_for(world), Unreliable(world), "Stale", f"stale {number}")
        await finish(world, f"Input {number}", f"loop {number}")
    for length in range(len(world.rows) + 1):
        starts = [start for start in world.starts if start[1] <= length]
        crashed = World(
            random.Random(length), 0, world.rows[:length], starts=starts, approved=world.approved.copy()
        )
        latest = (await Unreliable(crashed).state()).loop_id
        messages = await finish(crashed, None if latest else "Input", latest)
        calls = [
            call.id for message in messages if message.role == "assistant" for call in message.tool_calls
        ]
        assert sorted(calls) == sorted(
            message.call_id for message in messages if message.role == "tool_result"
        )
