"""Sub-agents, hand-overs, and approvals with an approver, an edit and a trail."""

import asyncio

import pytest
from pydantic import BaseModel

import nessi
from nessi.ai import ProviderError
from nessi.testing import Scripted
from tests.loop.test_middleware import SECRET, Redact
from tests.support.loops import ListStore, agent_of, call, collect, results, story


def acting(*calls, **options):
    """Makes these calls for each task, and then says their results. It holds no state, as a new process would not."""

    def reply(request):
        last = request.messages[-1]
        return list(calls) if calls and last.role == "user" else f"Got {getattr(last, 'result', 'it')}"

    return nessi.Agent(Scripted(reply, repeat=True), **options)


def refunding(**options):
    paid = []

    @nessi.tool(needs_approval=True, approver="manager", **options)
    async def refund(euros: int, ctx: nessi.ToolContext) -> int:
        paid.append((euros, ctx.idempotency_key))
        return euros

    return refund, paid


def two_levels(refund, times=1, **options):
    clerk = acting(call("refund", euros=500), agent_id="clerk", tools=[refund])
    billing = acting(
        *[call("clerk", task="Pay.")] * times, agent_id="billing", tools=[clerk.as_tool(**options)]
    )
    return acting(call("billing", task="Refund."), tools=[billing.as_tool()]), billing, clerk


async def answered(agent, store, *answers):
    loop = agent.run(store=ListStore() if store is None else store)
    for answer in answers:
        loop.push(answer)
    return await loop


async def test_an_approval_two_levels_down_is_answered_after_a_restart_with_an_edit():
    (refund, paid), store, budget = refunding(), ListStore(), nessi.Budget(10**6)
    agents = two_levels(refund)
    paused = await agents[0].run("Go", store=store, credits=budget)
    (request,) = paused.pending
    assert (request.name, request.args, request.agent_id, request.approver) == (
        "refund",
        {"euros": 500},
        "clerk",
        "manager",
    )
    assert (request.loop_id, len(request.via), (await store.state()).pending) == (
        paused.loop_id,
        2,
        [request],
    )

    store, again = ListStore(store.rows), two_levels(refund)
    loop = again[0].run(store=store, credits=budget)
    loop.push(answer := nessi.ApprovalResponse(request.call_id, True, args={"euros": 120}, by="Kim"))
    end = await loop
    assert [euros for euros, _ in paid] == [120] and "'args': {'euros': 120}" in end.text
    assert [len(each.provider.requests) for each in (*agents, *again)] == [1] * 6
    assert (
        10**6 - budget.remaining()
        == end.aggregate.usage.total
        > 2 * sum(t.usage.total for t in end.aggregate.turns)
    )
    assert [(each.request, each.answer) for each in await store.approvals()] == [(request, answer)]
    assert len(await store.messages()) == 4
    (inner,) = (await store.snapshot()).sub_agents("c1")
    assert (inner.agent_id, inner.messages[0].text) == ("billing", "Refund.")


async def test_a_reader_sees_one_loop_and_the_request_unwrapped():
    refund, paid = refunding()
    loop, events = two_levels(refund)[0].run("Go"), []
    async for event in loop:
        events.append(event)
        if event.type == "tool_action_request":
            loop.push(nessi.ApprovalResponse(event.call_id, True))
    assert nessi.from_json(nessi.to_json(events), list[nessi.Event]) == events
    own = story([event for event in events if event.type != "sub_agent_event"], blocks=False)
    assert own[:5] == ["loop_start", "turn_start", "start c1", "request approval", 'end c1 "Got Got 500"']
    deepest = [e.event.event for e in events if e.type == "sub_agent_event" == e.event.type]
    assert ("".join(e.delta for e in deepest if e.type == "block_delta" and e.kind == "text"), len(paid)) == (
        "Got 500",
        1,
    )


@pytest.mark.parametrize("parallel", [False, True])
async def test_one_answer_covers_one_call(parallel):
    (refund, paid), store = refunding(), ListStore()
    agent = two_levels(refund, times=3, parallel=parallel)[0]
    end = await agent.run("Go", store=store)
    for done in range(3):
        assert (len(paid), len(end.pending)) == (done, 3 - done if parallel else 1)
        end = await answered(agent, store, *[nessi.ApprovalResponse(end.pending[-1].call_id, True)] * 2)
    assert (end.reason, len({key for _, key in paid}), len(paid)) == ("stop", 3, 3)


@pytest.mark.parametrize("nested", [False, True])
async def test_an_invalid_edit_leaves_the_request_open(nested):
    (refund, paid), store = refunding(), ListStore()
    agent = two_levels(refund)[0 if nested else 2]
    (request,) = (await agent.run("Go", store=store)).pending
    end = await answered(agent, store, nessi.ApprovalResponse(request.call_id, True, args={"euros": "lots"}))
    assert ([each.call_id for each in end.pending], paid, await store.approvals()) == (
        [request.call_id],
        [],
        [],
    )
    end = await answered(agent, store, nessi.ApprovalResponse(request.call_id, True, args={"euros": 1}))
    assert (end.reason, paid[0][0]) == ("stop", 1)
    assert nested or end.aggregate.turns[0].tool_calls[0].args == {"euros": 1}


async def test_the_trail_outlasts_a_rewind_and_a_rewind_closes_inner_requests():
    (refund, _), store = refunding(), ListStore()
    agent = two_levels(refund, times=2)[0]
    end = await agent.run("Go", store=store)
    await answered(agent, store, nessi.ApprovalResponse(end.pending[0].call_id, False, "No.", by="Kim"))
    await store.rewind(end.loop_id)
    assert ([each.answer.by for each in await store.approvals()], (await store.state()).pending) == (
        ["Kim"],
        [],
    )


class Count(BaseModel):
    n: int


@pytest.mark.parametrize("sync", [False, True])
async def test_a_tool_that_starts_again_replays_its_finished_runs(sync):
    (refund, paid), store = refunding(), ListStore()
    counter, clerk = agent_of('{"n": 3}'), two_levels(refund)[2]

    async def both(ctx: nessi.ToolContext) -> str:
        count = (await ctx.run(counter, "Count.", output=Count)).output
        return f"{count.n} {(await ctx.run(clerk, 'Pay.')).text}"

    def in_a_thread(ctx: nessi.ToolContext) -> str:
        return nessi.wait(both(ctx))

    agent = acting(
        call("both"), tools=[nessi.tool(in_a_thread if sync else both, name="both", idempotent=True)]
    )
    (request,) = (await agent.run("Go", store=store)).pending
    assert (
        await answered(agent, store, nessi.ApprovalResponse(request.call_id, True))
    ).text == "Got 3 Got 500"
    assert (len(counter.provider.requests), len(paid)) == (1, 1)


async def test_a_tool_that_cannot_start_again_cannot_wait_for_its_sub_agent():
    refund, paid = refunding()
    end = await two_levels(refund, idempotent=False)[0].run("Go")
    assert (end.pending, paid) == ([], []) and "idempotent=True" in end.text


async def test_a_failure_is_an_error_result_and_depth_has_a_limit():
    failing, store = agent_of(ProviderError("Down"), agent_id="inner"), ListStore()
    await acting(call("inner", task="Go"), tools=[failing.as_tool()]).run("Go", store=store)
    assert await results(store) == {"c1": "tool_error"} and "Down" in store.rows[-3]
    endless = acting(call("me", task="Again."), agent_id="me", tools=lambda ctx: [endless.as_tool()])
    assert "only 8 deep" in (await endless.run("Go")).text and len(endless.provider.requests) == 18


@pytest.mark.parametrize(("how", "reason"), [("abort", "aborted"), ("pause", "paused")])
async def test_abort_and_pause_reach_a_sub_agent(how, reason):
    ran, store = [], ListStore()

    async def step() -> None:
        ran.append(1)
        if len(ran) == 1:
            getattr(loop, how)()
            await asyncio.sleep(0 if how == "pause" else 999)

    inner = acting(call("step", "a"), call("step", "b"), agent_id="inner", tools=[step])
    agent = acting(call("inner", task="Go"), tools=[inner.as_tool()])
    events = await collect(loop := agent.run("Go", store=store))
    assert (events[-1].reason, len(ran), asyncio.all_tasks()) == (reason, 1, {asyncio.current_task()})
    await agent.run(store=store)
    assert len(ran) == (2 if how == "pause" else 1)


async def test_waiting_for_a_person_does_not_use_up_a_sub_agents_timeout():
    refund, paid = refunding()
    async for event in (loop := two_levels(refund, timeout=1)[0].run("Go")):
        if event.type == "tool_action_request":
            await asyncio.sleep(1.2)
            loop.push(nessi.ApprovalResponse(event.call_id, True))
    assert len(paid) == 1


async def test_delegating_and_handing_over_stay_inside_the_first_agents_middleware():
    inner = agent_of(f"Inner {SECRET}", agent_id="inner")
    member = agent_of(
        call("inner", task="Go"), f"Member {SECRET}", agent_id="member", tools=[inner.as_tool()]
    )
    agent, store = agent_of(call("transfer_to_member"), team=[member], middleware=[Redact()]), ListStore()
    events = await collect(agent.run("Go", store=store))
    assert events[-1].text == "Member ****" and SECRET not in nessi.to_json(events) + str(store.rows)


def team(*billing_replies, triage_calls=(), **options):
    billing = agent_of(*billing_replies, agent_id="billing", description="Invoices.", system_prompt="Bill.")
    calls = [Scripted.call("transfer_to_billing"), *triage_calls]
    return acting(*calls, agent_id="triage", team=[billing, agent_of(agent_id="tech")], **options), billing


async def test_a_member_takes_the_conversation_over_and_keeps_it():
    (triage, billing), store = team("Billed.", triage_calls=[call("transfer_to_tech")]), ListStore()
    events = await collect(triage.run("Hi", store=store))
    assert [(event.agent_id, event.to) for event in events if event.type == "handed_over"] == [
        ("triage", "billing")
    ]
    assert (events[-1].agent_id, events[-1].text, (await results(store))["c1"]) == (
        "billing",
        "Billed.",
        "not_run",
    )
    (request,) = billing.provider.requests
    assert (request.system_prompt, [tool.name for tool in request.tools]) == (
        "Bill.",
        ["transfer_to_triage", "transfer_to_tech"],
    )
    assert "Invoices." in triage.provider.requests[0].tools[0].description

    store = ListStore(store.rows)
    assert (await store.state()).agent_id == "billing"
    assert (await team("Still me.")[0].run("And?", store=store)).text == "Still me."
    assert [each.agent_id for each in await store.messages() if each.role == "assistant"] == [
        "triage",
        "billing",
        "billing",
    ]
    await store.rewind(events[-1].loop_id)
    assert (await store.state()).agent_id is None


async def test_a_call_beside_a_hand_over_stays_with_the_agent_that_made_it():
    (refund, paid), store = refunding(), ListStore()
    triage, _ = team("Billed.", triage_calls=[call("refund", euros=5)], tools=[refund])
    await triage.run("Hi", store=store)
    assert ((await answered(triage, store, nessi.ApprovalResponse("c1", True))).text, len(paid)) == (
        "Billed.",
        1,
    )


async def test_hand_overs_count_towards_max_turns():
    other = nessi.Agent(Scripted(Scripted.call("transfer_to_main"), repeat=True), agent_id="other")
    agent = nessi.Agent(Scripted(Scripted.call("transfer_to_other"), repeat=True), team=[other], max_turns=4)
    assert (await collect(agent.run("Go")))[-1].reason == "max_turns" and len(other.provider.requests) == 2


def test_members_need_ids_of_their_own():
    with pytest.raises(ValueError, match="Two agents"):
        agent_of(team=[agent_of()])
