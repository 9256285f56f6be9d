"""Ordinary use that must not run a tool wrongly, or pass a wrong answer or figure as right."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest

import nessi
from nessi import ai
from nessi.testing import Scripted
from tests.support.loops import agent_of, call, collect, results, story
from tests.support.protocols import gemini_stream, openai_stream, openai_text
from tests.support.server import HANG, Response, Server, chat, chat_call, chat_delta, sse
from tests.support.strict_vendor import refusal


def paying():
    paid = []

    @nessi.tool(needs_approval=True)
    async def pay(euros: list[int]) -> dict[str, list[int]]:
        paid.append(euros)
        return {"paid": euros}

    return pay, paid


def vandalise(value):
    if isinstance(value, dict | list):
        for each in list(value.values() if isinstance(value, dict) else value):
            vandalise(each)
        value.clear()
    for name in getattr(value, "__struct_fields__", ()):
        vandalise(getattr(value, name))


async def test_nothing_that_a_reader_edits_changes_a_call_or_the_history():
    async def converse(edit):
        (pay, paid), store = paying(), nessi.MemoryStore()
        agent = agent_of(call("pay", euros=[5]), "Done.", "Yes.", tools=[pay])
        loop = agent.run("Pay.", store=store)
        async for event in loop:
            edit(event)
            if event.type == "tool_action_request":
                edit([(await store.state()), await store.messages(), await store.loops()])
                loop.push(nessi.ApprovalResponse("c1", True))
        edit([await store.messages(), await store.loops()])
        await agent.run("Paid?", store=store)
        return (
            paid,
            nessi.to_json([each.messages for each in agent.provider.requests]),
            nessi.to_json(await store.messages()),
        )

    assert await converse(vandalise) == await converse(lambda value: None)


@pytest.mark.parametrize(("name", "has_tool"), [("triage", False), ("triage", True), ("billing", False)])
async def test_another_agent_cannot_take_up_an_approval(name, has_tool):
    (pay, paid), store = paying(), nessi.MemoryStore()
    billing = agent_of(call("pay", euros=[5]), "Done.", tools=[pay], agent_id="billing")
    await billing.run("Pay.", store=store)
    before = list(await store.load(0))
    for agent in agent_of(agent_id=name, tools=[pay] * has_tool), billing:
        loop = agent.run(store=store)
        loop.push(nessi.ApprovalResponse("c1", True))
        if agent is not billing:
            with pytest.raises(ValueError, match="'billing' has an open call to its tool pay"):
                await loop
            assert await store.load(0) == before
    assert ((await loop).text, paid) == ("Done.", [[5]])


@pytest.mark.parametrize("is_delegated", [False, True])
async def test_an_approval_is_not_spent_by_a_resume_that_forgets_its_deps(is_delegated):
    @nessi.tool(needs_approval=True)
    def pay(euros: int, ctx: nessi.ToolContext) -> None:
        ctx.deps.append(euros)

    paid, store = [], nessi.MemoryStore()
    agent = agent_of(call("pay", euros=5), "Done.", tools=[pay], agent_id="billing")
    if is_delegated:
        agent = agent_of(call("billing", task="Pay."), "Done.", tools=[agent.as_tool()])
    [request] = (await agent.run("Pay.", store=store, deps=paid)).pending
    assert await store.push(nessi.ApprovalResponse(request.call_id, True))
    with pytest.raises(ValueError, match="started with deps"):
        await agent.run(store=store)
    assert ((await agent.run(store=store, deps=paid)).text, paid) == ("Done.", [5])


async def test_an_approval_inside_a_tool_cannot_vanish():
    pay, paid = paying()
    inner = agent_of(["I will pay.", call("pay", euros=[5])], tools=[pay])

    async def delegate() -> str:
        return (await inner.run("Pay.")).text

    end = await agent_of(call("delegate"), "Sorry.", tools=[delegate]).run("Go")
    (made,) = end.aggregate.turns[0].tool_calls
    assert made.is_error and "needs an answer for its call to pay" in made.result["error"] and not paid


async def test_a_denial_keeps_its_reason_when_new_input_closes_the_call():
    (pay, paid), store = paying(), nessi.MemoryStore()
    agent = agent_of([call("pay", "a", euros=[1]), call("pay", "b", euros=[2])], "Fine.", tools=[pay])
    await agent.run("Pay.", store=store)
    loop = agent.run(store=store)
    loop.push(nessi.ApprovalResponse("b", False, "Too much."))
    await loop
    await agent.run("Never mind.", store=store)
    assert (await results(store), paid) == ({"a": "not_run", "b": "denied"}, [])
    assert "Too much." in (await store.messages())[3].result["error"]


GROQ = {"code": "tool_use_failed", "message": "parameters for tool tide did not match schema"}


@pytest.mark.parametrize(
    "failure",
    [
        refusal(**GROQ),
        Response([chat_call("tide", ""), sse({"error": GROQ})]),
        refusal("error parsing tool call: raw='{'", 500),
    ],
)
async def test_a_call_that_the_vendor_rejects_is_tried_again_by_the_model(failure):
    ran = []

    async def tide(port: str = "every port") -> None:
        ran.append(port)

    async with Server(failure, chat(chat_call("tide", {"port": "Kiel"})), chat("High.")) as server:
        end = await nessi.Agent(ai.provider("groq:m", base_url=server.url, api_key="k"), tools=[tide]).run(
            "?"
        )
    assert (end.text, ran, end.aggregate.tool_malformed_count) == ("High.", ["Kiel"], 1)
    assert b"malformed_call" in server.requests[1].body


@pytest.mark.parametrize(
    ("options", "error", "key"),
    [
        ({"temperature": 0.2}, refusal("Unsupported parameter: 'temperature'"), "temperature"),
        ({"reasoning_effort": "none"}, refusal("'none' is unsupported.", param="reasoning_effort"), "reasoning_effort"),
        ({"reasoning_effort": "none"}, refusal("Reasoning is mandatory for this endpoint."), "reasoning_effort"),
        ({"reasoning_effort": "low"}, refusal("Unrecognized request argument supplied: reasoning"), "reasoning_effort"),
        ({}, refusal("Unknown field: stream_options", 422), "stream_options"),
        ({"max_output_tokens": 9}, refusal("Use 'max_completion_tokens' instead."), "max_tokens"),
    ],
)  # fmt: skip
async def test_a_parameter_that_a_new_model_refuses_is_left_out_from_then_on(options, error, key):
    async with Server(lambda request: error if key in request.json else chat("Hi")) as server:
        agent = nessi.Agent(ai.openai_compatible("next", base_url=server.url, retries=0), **options)
        assert [(await agent.run("Go")).text for _ in range(2)] == ["Hi", "Hi"]
    assert [key in request.json for request in server.requests] == [True, False, False]
    assert server.requests[-1].json.get("max_completion_tokens") == options.get("max_output_tokens")


@pytest.mark.parametrize("nothing", [[], [nessi.Thinking("Hm.")], ["\n\n"]])
async def test_an_empty_reply_is_asked_for_again_and_then_reported(nothing):
    assert (await agent_of(nothing, nothing, "Here.").run("Go")).text == "Here."
    agent, store = agent_of(nothing, nothing, nothing, "Here."), nessi.MemoryStore()
    events = await collect(agent.run("Go", store=store))
    assert story(events)[-1] == "loop_end error" and "issue provider_error empty_reply" in story(events)
    assert (await agent.run(store=store)).text == "Here."


async def test_an_empty_reply_goes_to_the_fallback():
    async with Server(gemini_stream()) as server:
        silent = ai.gemini("gemini-2.5-flash", base_url=server.url, api_key="key")
        assert (await nessi.Agent(ai.fallback(silent, Scripted("Here."))).run("Go")).text == "Here."


def priced(server, model="gpt-4o-mini", **options):
    return ai.openai(model, api="chat", base_url=server.url, api_key="key", retries=0, **options)


CENT_OR_LESS = pytest.approx(0.005, abs=0.00499)


@pytest.mark.parametrize("rates", ["dollars", ai.Rates(1e-6, 4e-6)])
@pytest.mark.parametrize("priced_first", [True, False])
async def test_a_fallback_without_rates_is_not_charged_a_dollar_a_token(rates, priced_first):
    async with Server(refusal("Down", 503)) as down, Server(chat("Hi", tokens=(1000, 100))) as up:
        members = [priced(down, rates=rates), ai.openai_compatible("m", base_url=up.url)]
        model, budget = ai.fallback(*(members if priced_first else members[::-1])), nessi.Budget(1)
        await nessi.Agent(model).run("Go", credits=budget)
        assert (1 - budget.remaining(), (await model.complete("Go")).usage.credits_used) == (
            CENT_OR_LESS,
        ) * 2


async def test_an_inner_agent_without_rates_costs_its_list_price():
    replies = chat(chat_call("ask", {}), tokens=(1000, 0)), chat("Hi", tokens=(1000, 0))
    async with Server(*replies) as server:

        async def ask(ctx: nessi.ToolContext) -> str:
            return (await nessi.Agent(priced(server, "gpt-4o")).run("Go", credits=ctx.credits)).text

        budget = nessi.Budget(1)
        await nessi.Agent(priced(server, rates="dollars"), tools=[ask]).run("Go", credits=budget)
    assert 1 - budget.remaining() == pytest.approx(2 * 0.00015 + 0.0025)


async def test_a_stop_behind_a_wrapper_is_charged_in_dollars():
    class Logged(ai.Provider):
        async def stream(self, messages, **options):
            async with priced(server, rates="dollars").stream(messages, **options) as events:
                async for event in events:
                    yield event

    async with Server(Response([chat_delta(content="Well"), HANG])) as server:
        loop = nessi.Agent(Logged()).run("word " * 1000, credits=(budget := nessi.Budget(1)))
        async for event in loop:
            if event.type == "block_delta":
                loop.abort()
    assert 1 - budget.remaining() == CENT_OR_LESS


async def test_a_rewound_loop_gives_no_text():
    agent, store = agent_of("Secret."), nessi.MemoryStore()
    await agent.run("Go", store=store, loop_id="a")
    await store.rewind("a")
    end = await agent.run("Go", store=store, loop_id="a")
    assert end.reason == "aborted" and "Secret" not in nessi.to_json(end)


async def hang(request):
    await asyncio.Event().wait()


@pytest.mark.parametrize("scope", ["timeout", "wait_for", "task"])
async def test_a_compactors_own_cancel_scopes_work(scope):
    async def compactor(ctx):
        request = ctx.request(Scripted(hang), ai.Request(messages=ctx.messages))
        with pytest.raises(TimeoutError):
            if scope == "timeout":
                async with asyncio.timeout(0.01):
                    await request
            await asyncio.wait_for(asyncio.ensure_future(request) if scope == "task" else request, 0.01)

    assert (
        await agent_of("Done.", compactor=compactor, compact_at=lambda ctx: True).run("Go")
    ).text == "Done."


async def test_a_callback_that_awaits_something_cancelled_fails_and_is_no_abort():
    async def steering(ctx):
        (future := asyncio.Future()).cancel()
        await future

    events = await collect(agent_of().run("Go", steering=steering))
    assert story(events) == ["loop_start", "issue runtime_error steering", "loop_end error"]


async def test_nothing_follows_the_end_when_a_tool_outlives_its_cancellation(monkeypatch):
    monkeypatch.setattr("nessi._loop.calls._CANCEL_GRACE", 0.001)
    release, reported = asyncio.Event(), asyncio.Event()

    async def stubborn(ctx: nessi.ToolContext) -> None:
        loop.abort()
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()
        ctx.progress("late")
        reported.set()

    loop, events = agent_of(call("stubborn"), tools=[stubborn]).run("Go"), []
    async with asyncio.timeout(20):
        async for event in loop:
            events.append(event)
            if event.type == "loop_end":
                release.set()
                await reported.wait()
    assert story(events)[-1] == "loop_end aborted"


async def test_max_turns_none_is_no_limit():
    async def tick() -> None: ...

    agent = agent_of(*[Scripted.call("tick")] * 60, "Done.", tools=[tick], max_turns=None)
    assert (await agent.run("Go")).text == "Done."


@pytest.mark.parametrize(
    "option", [{"max_turns": "5"}, {"max_turns": 2.5}, {"temperature": "0"}, {"compactor": True}]
)
def test_an_option_of_the_wrong_type_is_refused_at_once(option):
    with pytest.raises(TypeError, match=next(iter(option))):
        agent_of(**option)


async def test_a_spent_limit_is_a_quota_and_is_not_retried():
    details = {"error_code": "enforced_spend_limit_reached"}
    spent = refusal("Limit reached.", 429, type="rate_limit_error", details=details)
    async with Server(spent) as server:
        with pytest.raises(ai.ProviderError) as caught:
            await ai.anthropic("claude-haiku-4-5", base_url=server.url, api_key="key").complete("Hi")
    assert (caught.value.reason, len(server.requests)) == ("quota", 1)


@pytest.mark.parametrize(
    "spent",
    [
        refusal("Rate limit exceeded: free-models-per-day", 429),
        refusal("Suspended.", 429, type="exceeded_current_quota_error"),
    ],
)
async def test_a_quota_that_comes_as_a_rate_limit_is_not_retried(spent):
    async with Server(spent) as server:
        with pytest.raises(ai.ProviderError) as caught:
            await ai.openai_compatible("m", base_url=server.url).complete("Hi")
    assert (caught.value.reason, len(server.requests)) == ("quota", 1)


@dataclass
class Flight:
    day: str


async def test_typed_output_is_the_final_answer_and_not_the_commentary():
    aside = openai_text('Perhaps {"day": "Monday"}', phase="commentary")
    async with Server(openai_stream(aside, openai_text('{"day": "Friday"}', phase="final_answer"))) as server:
        agent = nessi.Agent(ai.openai("gpt-5.5", base_url=server.url, api_key="key"))
        assert (await agent.structured("When?", output=Flight)).output == Flight("Friday")
