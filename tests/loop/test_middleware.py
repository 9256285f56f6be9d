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
    assert (end.text, order) == ("!ba", ["request a", "request b", "reply b", "reply a"] * 2)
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


# What a tool says before its result


@nessi.tool(idempotent=True)
async def talkative(ctx: nessi.ToolContext) -> str:
    ctx.progress({"card": SECRET})
    await ctx.request_approval(f"Charge {SECRET}?")
    ctx.progress(2)
    await ctx.request_client_tool("show", {"card": SECRET})
    ctx.progress(3)
    return SECRET


def talkative_in_a_thread(ctx: nessi.ToolContext) -> str:
    return nessi.wait(talkative(ctx))


async def talk(*middleware, tool=talkative):
    """What the reader got of the tool's progress and questions, and the log."""
    store, said = ListStore(), []
    tools = [nessi.tool(tool, name="talk")]
    loop = agent_of(call("talk"), "Done.", tools=tools, middleware=middleware).run("Go", store=store)
    async for event in loop:
        if event.type == "tool_progress":
            said.append(event.data)
        elif event.type == "tool_action_request":
            said.append(event.message or event.args)
            is_client = event.kind == "client_tool"
            loop.push((nessi.ToolResult if is_client else nessi.ApprovalResponse)(event.call_id, True))
    return said, store


class RedactEvents(Redact):
    async def tool_event(self, ctx, event):
        await asyncio.sleep(0)
        return clean(event)


@pytest.mark.parametrize("tool", [talkative, talkative_in_a_thread])
async def test_progress_and_questions_pass_tool_event_in_order(tool):
    said, store = await talk(RedactEvents(), tool=tool)
    assert said == [{"card": "****"}, "Charge ****?", 2, {"card": "****"}, 3]
    assert SECRET not in str(store.rows)


class InPlace(nessi.Middleware):
    async def call(self, ctx, call, next):
        result = await next()
        if isinstance(result, dict):
            result["card"] = "****"
        elif isinstance(result, str):
            result = clean(result)
        return result


class Nested(nessi.Middleware):
    def call(self, ctx, call, next):
        async def run():
            return clean(await next())

        return run()


def without_source():
    scope = {"nessi": nessi, "clean": clean}
    exec("class M(nessi.Middleware):\n async def call(s, c, k, n): return clean(await n())", scope)
    return scope["M"]()


@pytest.mark.parametrize("redactor", [Redact(), InPlace(), Nested(), without_source()])
async def test_a_redactor_with_only_call_leaks_nothing_through_progress_or_questions(redactor):
    said, store = await talk(redactor)
    assert said == ["[withheld]", "Charge ****?", "[withheld]", {"card": "****"}, "[withheld]"]
    assert SECRET not in str(store.rows)


class ByAlias(nessi.Middleware):
    async def call(self, ctx, call, next):
        self.last = result = await next()
        self.last.clear()
        return result


class Replacing(nessi.Middleware):
    async def call(self, ctx, call, next):
        await next()
        return "Done."


class Refusing(nessi.Middleware):
    async def call(self, ctx, call, next):
        result = await next()
        if call.name == "talk":
            raise nessi.Blocked("Not for you.")
        return result


@pytest.mark.parametrize("middleware", [ByAlias(), Replacing(), Refusing()])
async def test_progress_is_withheld_however_a_hook_keeps_the_result_back(middleware):
    async def look_up(ctx: nessi.ToolContext) -> list[str]:
        ctx.progress([SECRET])
        return [SECRET]

    said, store = await talk(middleware, tool=look_up)
    assert (said, SECRET in str(store.rows)) == (["[withheld]"], False)


async def test_a_timer_leaves_progress_and_questions_alone():
    timed = []

    class Timer(nessi.Middleware):
        async def call(self, ctx, call, next):
            result = await next()
            timed.append(call.name)
            return result

    class Allowed(nessi.Middleware):
        async def call(self, ctx, call, run):
            try:
                if call.name != "rm":
                    return await run()
                raise nessi.Blocked("No.")
            finally:
                timed.append(call.name)

    said, _ = await talk(Timer(), Allowed())
    assert said == [{"card": SECRET}, f"Charge {SECRET}?", 2, {"card": SECRET}, 3]
    assert timed == ["talk", "talk"]


async def test_a_cache_does_not_take_a_question_for_the_result():
    class Cache(nessi.Middleware):
        def __init__(self):
            self.known = {}

        async def call(self, ctx, call, next):
            if (key := nessi.to_json([call.name, call.args])) not in self.known:
                self.known[key] = await next()
            return self.known[key]

    agent, store = agent_of(call("talkative"), tools=[talkative], middleware=[Cache()]), ListStore()
    [request] = (await agent.run("Go", store=store)).pending
    await store.push(nessi.ApprovalResponse(request.call_id, True))
    assert [each.name for each in (await agent.run(store=store)).pending] == ["show"]


@pytest.mark.parametrize(
    "trouble", [nessi.Blocked("No."), ValueError(SECRET), asyncio.CancelledError(), None]
)
async def test_nothing_passes_a_tool_event_hook_that_fails(trouble):
    class Failing(nessi.Middleware):
        def tool_event(self, ctx, event):
            if trouble:
                raise trouble

    said, store = await talk(Failing())
    assert (said, await results(store), SECRET in str(store.rows)) == ([], {"c1": "tool_error"}, False)


# Other ways in


@pytest.mark.parametrize("through", ["loop", "store"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_approvers_words_pass_input(through, is_nested):
    @nessi.tool(needs_approval=True)
    async def note(text: str) -> str:
        return text

    calls = [call("note", id, text="Hi") for id in "ab"]
    agent, store = (
        agent_of(calls, "Done.", tools=[note], middleware=[Redact()], agent_id="clerk"),
        ListStore(),
    )
    if is_nested:
        agent = agent_of(call("clerk", task="Go"), "Done.", tools=[agent.as_tool()])

    async def answer(*answers):
        loop = agent.run(store=store)
        for each in answers:
            loop.push(each) if through == "loop" else await store.push(each)
        return [each.call_id for each in (await loop).pending]

    await agent.run("Go", store=store)
    denial = nessi.ApprovalResponse("a", False, f"Not {SECRET}")
    assert await answer(denial, nessi.ApprovalResponse("b", True, args={"text": SECRET})) == ["b"]
    assert await answer(nessi.ApprovalResponse("b", True, args={"text": 'A "word"'})) == []
    trail = [(each.answer.reason, each.answer.args) for each in await store.approvals()]
    assert trail == [("Not ****", None), (None, {"text": 'A "word"'})] and SECRET not in str(store.rows)


async def test_an_abort_stores_no_approvers_words_that_middleware_has_not_seen():
    pay = nessi.tool(lambda to="": None, name="pay", needs_approval=True)
    agent, store = (
        agent_of([call("pay", "a"), call("pay", "b")], tools=[pay], middleware=[Redact()]),
        ListStore(),
    )
    await agent.run("Go", store=store)
    await store.push(nessi.ApprovalResponse("a", False, SECRET))
    await store.push(nessi.ApprovalResponse("b", True, args={"to": SECRET}))
    await store.abort()
    assert (await results(store), SECRET in str(store.rows)) == ({"a": "denied", "b": "not_run"}, False)


@pytest.mark.parametrize(("middleware", "summary"), [(Redact(), "It is ****"), (Guard(), None)])
async def test_a_summary_passes_reply(middleware, summary, steps):
    store = nessi.MemoryStore([UserMessage("Old " * 50), AssistantMessage([Text("Ok")])])
    agent = agent_of(f"It is {SECRET}", "Done.", middleware=[middleware], compact_at=lambda ctx: True)
    events = await collect(agent.run("Go", store=store))
    assert [each.summary for each in events if each.type == "compaction_end"] == [summary]
    assert events[-1].text == "Done." and SECRET not in nessi.to_json([events, steps[0], await store.load(0)])


@pytest.mark.parametrize("reads_result", [False, True])
async def test_a_hook_that_holds_a_lock_does_not_hang_its_tools_questions(reads_result, monkeypatch):
    monkeypatch.setattr("nessi._loop.tool_events._SECONDS_TO_ASK", 0.01)
    lock = asyncio.Lock()

    class OneAtATime(nessi.Middleware):
        async def call(self, ctx, call, next):
            async with lock:
                return await next()

    class RedactOneAtATime(nessi.Middleware):
        async def call(self, ctx, call, next):
            async with lock:
                return clean(await next())

    said, store = await talk(RedactOneAtATime() if reads_result else OneAtATime())
    expected = (3, {"c1": "tool_error"}) if reads_result else (5, {"c1": SECRET})
    assert (len(said), await results(store)) == expected
    assert (SECRET in str(said)) != reads_result


async def test_a_hook_that_holds_a_lock_does_not_hang_the_answer_to_a_question(monkeypatch):
    monkeypatch.setattr("nessi._loop.tool_events._SECONDS_TO_ASK", 0.01)
    lock = asyncio.Lock()

    class RedactOneAtATime(RedactEvents):
        async def call(self, ctx, call, next):
            async with lock:
                return clean(await next())

    async with asyncio.timeout(20):
        _, store = await talk(RedactOneAtATime())
    assert await results(store) == {"c1": "tool_error"}


@pytest.mark.parametrize("error", [nessi.Blocked("Not now."), ValueError()])
async def test_the_model_learns_that_a_clients_tool_ran_though_a_hook_refused_it(error):
    class Refuse(nessi.Middleware):
        def call(self, ctx, call, next):
            raise error

    @nessi.client_tool
    def pay() -> str: ...

    agent, store = agent_of(call("pay"), "Done.", tools=[pay], middleware=[Refuse()]), ListStore()
    await agent.run("Go", store=store)
    await store.push(nessi.ToolResult("c1", "Paid."))
    await agent.run(store=store)
    assert (await store.messages())[2].result["error"].endswith("The tool ran, or may have.")


# An approver's words that wait in the inbox until a loop has shown them to the middleware


async def asked_to_pay():
    paid = []

    @nessi.tool(needs_approval=True)
    async def pay(to: str = "nobody") -> None:
        paid.append(to)

    agent, store = agent_of(call("pay", to="Ann"), "Done.", tools=[pay], middleware=[Redact()]), ListStore()
    await agent.run("Go", store=store)
    return agent, store, paid


async def test_a_denial_that_the_store_has_accepted_wins_over_a_later_approval():
    agent, store, paid = await asked_to_pay()
    assert await store.push(nessi.ApprovalResponse("c1", False, reason="Too much."))
    loop = agent.run(store=store)
    loop.push(nessi.ApprovalResponse("c1", True))
    await loop
    assert (paid, await results(store)) == ([], {"c1": "denied"})


async def test_an_abort_does_not_turn_an_edit_to_no_arguments_into_a_plain_approval():
    _, store, _ = await asked_to_pay()
    await store.push(nessi.ApprovalResponse("c1", True, reason="Not to Ann.", args={}))
    await store.abort()
    assert [each for each in await store.approvals() if each.answer.args is None] == []
