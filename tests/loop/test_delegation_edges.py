"""Where sub-agents, teams, output and middleware meet each other, pauses and restarts."""

import asyncio
import copy
from typing import Annotated

import pytest
from pydantic import AfterValidator

import nessi
from nessi import AssistantMessage, File, Text, ai
from nessi.testing import Scripted
from tests.loop.test_middleware import SECRET, Redact
from tests.loop.test_teams import Count, acting, answered, refunding, two_levels
from tests.support.loops import ListStore, agent_of, call, collect, results
from tests.support.server import Server, chat, chat_call, chat_delta


@nessi.client_tool(parallel=True)
def typed() -> str: ...


def asking_the_client(*calls, **options):
    inner = acting(*calls, agent_id="inner", tools=[typed], **options)
    return acting(call("inner", "outer", task="Go"), tools=[inner.as_tool()])


@pytest.mark.parametrize("how", ["at once", "on resuming", "through the store"])
async def test_a_sub_agents_own_middleware_sees_a_clients_result(how):
    agent, store = asking_the_client(call("typed"), middleware=[Redact()]), ListStore()
    answer = nessi.ToolResult("c1", SECRET)
    async for event in (
        loop := agent.run("Go", store=store, on_request="wait" if how == "at once" else "pause")
    ):
        if event.type == "tool_action_request" and how == "at once":
            loop.push(answer)
    if how == "through the store":
        assert await store.push(answer)
    end = await answered(agent, store, *[answer] * (how == "on resuming"))
    assert end.text == "Got Got ****" and SECRET not in str(store.rows)


async def test_a_result_that_its_middleware_never_saw_is_not_stored():
    agent, store = asking_the_client(call("typed"), middleware=[Redact()]), ListStore()
    await agent.run("Go", store=store)
    loop = agent.run(store=store)
    loop.push(nessi.ToolResult("c1", SECRET))
    loop.pause()
    end = await loop
    assert [each.call_id for each in end.pending] == ["c1"] and SECRET not in str(store.rows)
    assert "Push it again" in end.aggregate.issues[-1].message


@pytest.mark.parametrize("pushed", ["on the loop", "through the store"])
async def test_an_invalid_edit_does_not_displace_the_valid_one_after_it(pushed):
    paid, store = [], ListStore()

    def positive(euros):  # not in the schema, so that only the loop can refuse the edit
        if euros <= 0:
            raise ValueError("Too little.")
        return euros

    @nessi.tool(needs_approval=True)
    async def refund(euros: Annotated[int, AfterValidator(positive)]) -> None:
        paid.append(euros)

    agent = two_levels(refund)[0]
    (request,) = (await agent.run("Go", store=store)).pending
    edits = [nessi.ApprovalResponse(request.call_id, True, args={"euros": each}) for each in (-1, 7)]
    if pushed == "through the store":
        assert await store.push(edits.pop(0))
    end = await answered(agent, store, *edits)
    assert (paid, [each.reason for each in end.aggregate.issues]) == ([7], ["invalid_edit"])
    assert [each.answer.args for each in await store.approvals()] == [{"euros": 7}]


async def test_a_sub_agent_that_is_woken_does_not_repeat_its_other_requests():
    shown = []
    async for event in (
        loop := asking_the_client(call("typed", "a"), call("typed", "b")).run("Go", on_request="pause")
    ):
        if event.type == "tool_action_request":
            shown.append(event.call_id)
        elif event.type == "sub_agent_event" and event.event.type == "loop_end":
            loop.push(nessi.ToolResult("a", "A"))
    assert (shown, [each.call_id for each in event.pending]) == (["a", "b"], ["b"])


async def test_runs_are_found_again_in_any_order_and_a_failed_one_fails_again():
    (refund, paid), store = refunding(), ListStore()
    agents = {
        "fails": agent_of(ai.ProviderError("Down")),
        "counts": agent_of("3"),
        "pays": two_levels(refund)[2],
    }

    async def one(ctx, task):
        try:
            return (await ctx.run(agents[task], task)).text
        except nessi.LoopError as error:
            return error.result.error.message

    @nessi.tool(idempotent=True)
    async def everything(ctx: nessi.ToolContext) -> list[str]:
        return sorted(await asyncio.gather(*(one(ctx, task) for task in order)))

    agent, order = acting(call("everything"), tools=[everything]), list(agents)
    (request,) = (await agent.run("Go", store=store)).pending
    order.reverse()
    await answered(agent, store, nessi.ApprovalResponse(request.call_id, True))
    assert await results(store) == {"c1": ["3", "Down", "Got 500"]}
    assert ([len(each.provider.requests) for each in agents.values()], len(paid)) == ([1, 1, 2], 1)


async def test_a_loop_pauses_when_the_last_busy_sub_agent_ends():
    async def slowly(request):
        await asked.wait()
        for _ in range(100):
            await asyncio.sleep(0)
        return "Late."

    @nessi.tool(idempotent=True)
    async def two(ctx: nessi.ToolContext) -> None:
        await asyncio.gather(
            ctx.run(two_levels(refunding()[0])[2], "Pay."), ctx.run(agent_of(slowly), "Wait.")
        )

    asked = asyncio.Event()
    async with asyncio.timeout(20):
        async for event in acting(call("two"), tools=[two]).run("Go", on_request="pause"):
            if event.type == "tool_action_request":
                asked.set()
    assert event.reason == "paused"


async def test_no_call_of_a_sub_agent_starts_after_an_abort():
    refund, paid = refunding()
    async for event in (loop := two_levels(nessi.tool(refund, needs_approval=False))[0].run("Go")):
        while event.type == "sub_agent_event":
            event = event.event
        if event.type == "usage" and event.agent_id == "clerk":
            loop.abort()
    assert (event.reason, paid) == ("aborted", [])


async def test_a_replay_belongs_to_the_member_that_answered():
    counter = agent_of(call("submit_result", n=3), agent_id="counter", output=Count)
    agent, store = agent_of("Hello.", call("transfer_to_counter"), team=[counter]), ListStore()
    await agent.run("Hi", store=store, loop_id="first")
    await agent.run("Count", store=store, loop_id="second")
    ends = [await agent.run(store=store, loop_id=id) for id in ("first", "second")]
    assert [(end.reason, end.output) for end in ends] == [("stop", None), ("stop", Count(n=3))]


async def test_steering_that_a_cancelled_loop_kept_reaches_the_model_before_the_end():
    (refund, _), store = refunding(), ListStore()
    agent = agent_of(
        [call("refund", euros=1), call("submit_result", "s", n=1)],
        call("submit_result", n=2),
        tools=[refund],
        output=Count,
    )
    async with agent.run("Go", store=store) as loop:
        async for event in loop:
            if event.type == "tool_action_request":
                loop.steer("Make it two.")
                break
    assert (await answered(agent, store, nessi.ApprovalResponse("c1", True))).output == Count(n=2)


@pytest.mark.parametrize(
    "taken",
    [
        list,
        reversed,
        copy.copy,
        lambda each: each[:],
        lambda each: [each[0], each[-1]],
        lambda each: [] + each,  # noqa: RUF005
    ],
)
async def test_a_request_hook_that_edits_in_place_changes_only_that_request(taken):
    class Edit(nessi.Middleware):
        def request(self, ctx, request):
            for message in taken(request.messages):
                if message.role == "user":
                    message.content.append(Text("!"))
                elif message.role == "tool_result":
                    message.result.clear()
            return request

    def look() -> dict[str, int]:
        return {"n": 1}

    agent, store = agent_of(call("look"), "Done.", tools=[look], middleware=[Edit()]), nessi.MemoryStore()
    await agent.run("Go", store=store)
    stored, sent = await store.messages(), agent.provider.requests[1].messages
    assert (len(stored[0].content), stored[2].result) == (1, {"n": 1})
    assert (len(sent[0].content), sent[2].result) == (2, {})


async def test_a_reply_hook_is_not_bypassed_by_a_malformed_call_or_a_refusal():
    broken, refusal = chat(chat_call(SECRET, f'{{"a": {SECRET}')), chat(chat_delta(refusal=f"Not {SECRET}"))
    async with Server(broken, refusal) as server:
        provider, store = ai.openai_compatible("m", base_url=server.url, retries=0), ListStore()
        events = await collect(nessi.Agent(provider, middleware=[Redact()]).run("Go", store=store))
    assert (events[-1].aggregate.tool_malformed_count, events[-1].error.reason) == (1, "refusal")
    assert SECRET not in nessi.to_json(events) + str(store.rows) + str(server.requests)


async def test_a_call_hook_that_is_cancelled_says_whether_the_tool_ran():
    class Cancelled(nessi.Middleware):
        async def call(self, ctx, call, next):
            await next()
            raise asyncio.CancelledError

    refund = nessi.tool(refunding()[0], needs_approval=False)
    assert (
        "The tool ran"
        in (await acting(call("refund", euros=1), tools=[refund], middleware=[Cancelled()]).run("Go")).text
    )


async def test_the_files_of_a_changed_result_are_numbered_as_they_are_sent():
    async def scans() -> list[File]:
        return [File("cGFzcw==", "image/png"), File("bWFw", "image/png")]

    class Last(nessi.Middleware):
        async def call(self, ctx, call, next):
            return [(await next())[1], File("bmV3", "image/png")]

    store = nessi.MemoryStore()
    await agent_of(call("scans"), "Done.", tools=[scans], middleware=[Last()]).run("Go", store=store)
    message = (await store.messages())[2]
    assert [message.files[each["attachment"] - 1].data for each in message.result] == ["bWFw", "bmV3"]


async def test_a_reader_that_edits_what_it_is_given_changes_nothing():
    inner = agent_of('{"value": [1, 2, 3] }', agent_id="inner", output=list[int])
    agent, store, partials = (
        acting(call("inner", task="Go"), tools=[inner.as_tool()]),
        nessi.MemoryStore(),
        [],
    )
    async for event in agent.run("Go", store=store):
        match event:
            case nessi.SubAgentEvent(event=nessi.OutputDelta(partial=partial)):
                partials.append(partial.copy())
                partial.clear()
            case nessi.SubAgentEvent(event=nessi.LoopEnd(output=output)):
                output.clear()
    assert (partials, await results(store)) == ([[1], [1, 2], [1, 2, 3]], {"c1": [1, 2, 3]})


@pytest.mark.parametrize("choice", ["refund", "refnud"])
async def test_a_tool_choice_is_checked_against_a_resolvers_tools(choice):
    agent = agent_of("Fine.", tools=lambda ctx: [refunding()[0]], tool_choice=choice)
    end = (await collect(agent.run("Go")))[-1]
    if choice == "refund":
        assert agent.provider.requests[0].tool_choice == "refund"
    else:
        assert (end.error.reason, agent.provider.requests) == ("tool_choice", [])
        assert "the tools are: refund" in end.error.message


async def test_a_tool_that_a_request_hook_took_out_does_not_run():
    class NoRefunds(nessi.Middleware):
        def request(self, ctx, request):
            return request.replace(tools=[tool for tool in request.tools if tool.name != "refund"])

    store, tools = ListStore(), [refunding()[0], nessi.tool(lambda: 1, name="look")]
    agent = acting(call("refund", euros=1), call("look", "c2"), tools=tools, middleware=[NoRefunds()])
    assert (await collect(agent.run("Go", store=store)))[-1].reason == "stop"
    assert await results(store) == {"c1": "unknown_tool", "c2": 1}


async def test_a_sub_agent_that_ends_the_loop_gives_its_typed_output():
    counter, store = agent_of('{"n": 3}', agent_id="counter", output=Count), ListStore()
    agent = acting(call("counter", task="Count."), tools=[counter.as_tool(ends_loop=True)])
    assert (await agent.run("Go", store=store)).output == (await agent.run(store=store)).output == Count(n=3)


async def test_a_value_streams_after_a_bracket_in_the_prose():
    events = [event async for event in agent_of('As in [a], it is {"n": 3}', output=Count).run("Go")]
    assert [event.partial for event in events if event.type == "output_delta"] == [{"n": 3}]


def test_it_all_works_without_async():
    def pay(euros: int) -> int:
        return euros

    def delegate(ctx: nessi.ToolContext) -> int:
        return nessi.wait(ctx.run(clerk, "Pay.", output=Count)).output.n

    class Noted(nessi.Middleware):
        def reply(self, ctx, message):
            authors.append(ctx.agent_id)
            return AssistantMessage(message.content)

        def call(self, ctx, call, next):
            return next()

    authors, store = [], ListStore()
    clerk = agent_of(
        call("pay", euros=5),
        Scripted.call("submit_result", n=4),
        agent_id="clerk",
        tools=[nessi.tool(pay, needs_approval=True)],
    )
    submits = [Scripted.call("submit_result", n=n) for n in (0, 4)]
    billing = agent_of(Scripted.call("delegate"), *submits, agent_id="billing", tools=[delegate])
    agent = agent_of(
        Scripted.call("transfer_to_billing"),
        team=[billing],
        middleware=[Noted()],
        output=Count,
        check=lambda ctx, count: None if count.n else "Too few.",
    )
    for event in (loop := agent.run("Go", store=store)):
        if event.type == "tool_action_request":
            loop.push(nessi.ApprovalResponse(event.call_id, True, args={"euros": 4}, by="kim"))
    assert (event.output, authors) == (
        Count(n=4),
        ["main", "billing", "clerk", "clerk", "billing", "billing"],
    )
    assert [each.answer.by for each in nessi.wait(store.approvals())] == ["kim"]
    assert nessi.wait(agent.structured(store=store)).output == Count(n=4)
