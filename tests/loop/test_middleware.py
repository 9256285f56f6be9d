"""What middleware takes out reaches no store, event, observer or model."""

import asyncio
from contextlib import contextmanager

import pytest

import nessi
from nessi import AssistantMessage, File, Text, UserMessage
from nessi.ai import ProviderError
from tests.support.loops import ListStore, agent_of, call, collect, results, story

SECRET = "4111-1111"


def clean(value):
    return nessi.from_json(nessi.to_json(value).replace(SECRET, "****"), type(value))


class Redact(nessi.Middleware):
    def input(self, ctx, message):
        return clean(message)

    async def reply(self, ctx, message):
        return clean(message)

    async def call(self, ctx, call, next):
        return clean(await next())


@pytest.fixture
def steps():
    seen = []

    @contextmanager
    def note(step):
        seen.append(repr(step))
        yield
        seen.append(repr(step))

    yield seen, (stop := nessi.observe(note))
    stop()


async def test_redaction(steps):
    @nessi.tool(historical=lambda args, output, id: output)
    async def card(note: str) -> dict[str, str]:
        return {"number": SECRET}

    async def broken() -> None:
        raise nessi.ToolError(f"No card {SECRET}")

    @nessi.client_tool
    def typed() -> str: ...

    calls = [f"It is {SECRET}.", call("card", "a", note=SECRET), call("broken", "b"), call("typed", "c")]
    agent, store, events = (
        agent_of(
            calls,
            [f"Again {SECRET}", ProviderError("Cut")],
            tools=[card, broken, typed],
            middleware=[Redact()],
        ),
        ListStore(),
        [],
    )
    loop = agent.run(f"My card is {SECRET}.", store=store, loop_id="job")
    loop.steer(f"Or {SECRET}?")
    async for event in loop:
        events.append(event)
        if event.type == "tool_action_request":
            loop.push(nessi.ToolResult("c", SECRET))
        elif event.type == "turn_start" and event.turn_index:
            loop.steer(f"Late {SECRET}")
    for everything in (store.rows, nessi.to_json(events), nessi.to_json(agent.provider.requests), steps[0]):
        assert SECRET not in str(everything) and "****" in str(everything)
    assert await results(store) == {"a": {"number": "****"}, "b": "tool_error", "c": "****"}
    assert (events[-1].text, events[-1].undelivered) == ("Again ****", ["Late ****"])
    assert (
        await agent_of("Fine.", middleware=[Redact()]).run(
            f"My card is {SECRET}.", store=store, loop_id="job"
        )
    ).text == "Fine."
    with pytest.raises(ValueError, match="other input"):
        await agent.run("Something else.", store=store, loop_id="job")


class Guard(nessi.Middleware):
    def input(self, ctx, message):
        if "rude" in message.text:
            raise nessi.Blocked("Please be polite.")
        return message

    def reply(self, ctx, message):
        if SECRET in message.text:
            raise nessi.Blocked("That answer is withheld.")
        return message


async def test_an_input_guardrail_stores_nothing_and_the_conversation_goes_on():
    agent, store = agent_of("Hello.", middleware=[Guard()]), ListStore()
    events = await collect(agent.run("A rude word.", store=store))
    assert story(events) == ["loop_start", "issue runtime_error blocked", "loop_end error"]
    assert (events[-1].error.message, store.rows) == ("Please be polite.", [])
    assert (await agent.run("Hi.", store=store)).text == "Hello."


async def test_blocked_steering_is_not_offered_again():
    agent, store = agent_of("Hello.", middleware=[Guard()]), ListStore()
    steering = lambda ctx: nessi.Steer("rude", "m1")  # noqa: E731
    end = (await collect(agent.run("Hi.", store=store, steering=steering)))[-1]
    assert (end.error.reason, end.undelivered) == ("blocked", [])
    assert (await agent.run(store=store, steering=steering)).text == "Hello." and "rude" not in str(
        store.rows
    )


async def test_an_output_guardrail_shows_nothing_runs_nothing_and_is_charged():
    async def pay() -> None:
        pytest.fail("It ran.")

    agent, store, budget = (
        agent_of([f"It is {SECRET}", call("pay")], "Sorry.", tools=[pay], middleware=[Guard()]),
        ListStore(),
        nessi.Budget(999),
    )
    events = await collect(agent.run("Tell me.", store=store, credits=budget))
    assert events[-1].error.reason == "blocked" and SECRET not in nessi.to_json(events) + str(store.rows)
    assert 999 - budget.remaining() == events[-1].aggregate.usage.total > 0
    assert (await agent.run("Then not.", store=store)).text == "Sorry."


async def test_hooks_nest_outermost_first_and_a_request_hook_leaves_the_store():
    order = []

    class Named(nessi.Middleware):
        def __init__(self, name):
            self.name = name

        def request(self, ctx, request):
            order.append(f"request {self.name}")
            return request.replace(messages=[*request.messages, UserMessage(self.name)])

        def reply(self, ctx, message):
            order.append(f"reply {self.name}")
            return AssistantMessage([Text(message.text + self.name)])

    agent, store = (
        agent_of("Summary", "!", middleware=[Named("a"), Named("b")], compact_at=lambda ctx: True),
        nessi.MemoryStore([UserMessage("Old " * 50), AssistantMessage([Text("Ok")])]),
    )
    end = await agent.run("Go", store=store)
    assert (end.text, order[2:]) == ("!ba", ["request a", "request b", "reply b", "reply a"])
    assert [[each.text for each in request.messages[-2:]] for request in agent.provider.requests] == [
        ["a", "b"]
    ] * 2
    assert len(await store.messages()) == 4 and end.aggregate.turns[0].message.stop_reason == "stop"


@pytest.mark.parametrize(
    ("behaviour", "result", "runs"),
    [("block", "denied", 0), ("cache", "cached", 0), ("twice", "exception", 1), ("raise", "exception", 1)],
)
async def test_a_call_hook_runs_the_tool_at_most_once(behaviour, result, runs):
    ran = []

    async def pay() -> str:
        ran.append(1)
        return SECRET

    class Around(nessi.Middleware):
        async def call(self, ctx, call, next):
            if behaviour == "block":
                raise nessi.Blocked("Not today.")
            if behaviour == "cache":
                return "cached"
            value = await next()
            return await next() if behaviour == "twice" else int(value)

    store = ListStore()
    await agent_of(call("pay"), "Done.", tools=[pay], middleware=[Around()]).run("Go", store=store)
    assert (await results(store), len(ran), SECRET in str(store.rows)) == ({"c1": result}, runs, False)


async def test_a_changed_result_keeps_only_the_files_that_it_still_names():
    async def scans() -> dict[str, File]:
        return {"passport": File("cGFzcw==", "image/png"), "map": File("bWFw", "image/png")}

    class NoPassports(nessi.Middleware):
        async def call(self, ctx, call, next):
            return {"map": (await next())["map"]}

    store = nessi.MemoryStore()
    await agent_of(call("scans"), "Done.", tools=[scans], middleware=[NoPassports()]).run("Go", store=store)
    assert [file.data for file in (await store.messages())[2].files] == ["bWFw"]


@pytest.mark.parametrize("hook", ["input", "request", "reply", "call"])
@pytest.mark.parametrize("trouble", ["hangs", "forgets"])
async def test_nothing_passes_a_hook_that_hangs_or_returns_nothing(hook, trouble):
    async def tell() -> str:
        return SECRET

    async def troubled(self, ctx, value, next=None):
        if next:
            await next()
        if trouble == "hangs":
            loop.abort()
            await asyncio.Event().wait()

    store, middleware = ListStore(), type("Troubled", (nessi.Middleware,), {hook: troubled})()
    agent = agent_of(
        SECRET if hook == "reply" else call("tell"), "Done.", tools=[tell], middleware=[middleware]
    )
    events = await collect(loop := agent.run(SECRET if hook == "input" else "Go", store=store))
    assert events[-1].reason == ("aborted" if trouble == "hangs" else "stop" if hook == "call" else "error")
    assert SECRET not in nessi.to_json(events) + str(store.rows)
