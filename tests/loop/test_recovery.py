"""Under default options, whatever a vendor refuses, the next harmless message is answered."""

import random

import pytest

import nessi
from nessi import AssistantMessage, File, Text, UserMessage, ai
from nessi.testing import Scripted
from tests.support import protocols as wire
from tests.support.loops import ListStore
from tests.support.server import Response, Server, chat, chat_call
from tests.support.strict_vendor import (
    FILTERED,
    POISON,
    TOO_LARGE,
    WITH_BEDROCK,
    StrictVendor,
    fetch,
    refusal,
)

POISONED_RESULT = f"fetch 50 {POISON.upper()}."


def chatter(rounds, words=5):
    return [
        message
        for number in range(rounds)
        for message in (UserMessage(f"Q{number}. " + "word " * words), AssistantMessage([Text("Ok")]))
    ]


async def stored(messages):
    store = ListStore()
    await store.import_messages(messages)
    return store


async def say(vendor, server, store, input, **options):
    """As a web worker would: a new provider, agent and store object for each message."""
    agent = nessi.Agent(vendor.provider(server), tools=[fetch], **options)
    fresh = ListStore()
    fresh.rows = store.rows
    return [event async for event in agent.run(input, store=fresh)][-1]


def notes(end):
    return [issue.message for issue in end.aggregate.issues if issue.reason == "left_out"]


async def assert_later_messages_are_not_refused(vendor, server, store):
    vendor.refused, before = 0, len(server.requests)
    assert (await say(vendor, server, store, "Thanks.")).text == "Answered."
    assert (vendor.refused, sum(each.path != "/api/show" for each in server.requests[before:])) == (0, 1)


@pytest.mark.parametrize("filtered", [None, *FILTERED])
async def test_a_filtered_message_fails_its_own_loop_and_no_later_one(filtered):
    vendor, store = StrictVendor(filtered=filtered), await stored(chatter(8))
    async with Server(vendor) as server:
        assert (await say(vendor, server, store, f"Say {POISON}.")).reason == "error"
        assert len(server.requests) <= 2
        end = await say(vendor, server, store, "Hello?")
        assert end.text == "Answered." and len(notes(end)) == 1 and POISON not in notes(end)[0]
        assert all(f"Q{number}.".encode() in server.requests[-1].body for number in range(8))
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert UserMessage(f"Say {POISON}.") in await store.messages()


@pytest.mark.parametrize("filtered", [None, *FILTERED])
@pytest.mark.parametrize("spec", WITH_BEDROCK)
async def test_a_filtered_result_is_withheld_and_the_loop_goes_on(spec, filtered):
    vendor, store = StrictVendor(spec, filtered=filtered), await stored(chatter(8))
    async with Server(vendor) as server:
        end = await say(vendor, server, store, POISONED_RESULT)
        assert end.text == "Answered." and end.aggregate.tool_call_count == 1
        assert "the content of the result of fetch" in notes(end)[0]
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert not vendor.broken_rules


@pytest.mark.parametrize("poisoned", [[0], [77], [199], [10, 150]])
async def test_of_a_long_history_only_what_is_refused_is_left_out(poisoned):
    history = chatter(100)
    for index in poisoned:
        history[index] = AssistantMessage([Text(POISON)]) if index % 2 else UserMessage(POISON)
    vendor, store, budget = StrictVendor(filtered=FILTERED[2]), await stored(history), nessi.Budget(1e6)
    async with Server(vendor) as server:
        end = await nessi.Agent(vendor.provider(server)).run("Hello?", store=store, credits=budget)
        assert len(server.requests) <= 5 + 16 * len(poisoned)
        assert server.requests[-1].body.count(b"is left out") == len(poisoned)
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert 1e6 - budget.remaining() == end.aggregate.usage.total > 15


@pytest.mark.parametrize("too_large", TOO_LARGE)
async def test_a_large_result_is_shortened_and_nothing_is_summarised(too_large):
    vendor, store = StrictVendor(too_large=too_large), await stored(chatter(8))
    async with Server(vendor) as server:
        end = await say(vendor, server, store, "fetch 2000000 page.")
        assert end.text == "Answered." and "characters of the result of fetch" in notes(end)[0]
        assert b"Q0." in server.requests[-1].body and len(server.requests[-1].body) > vendor.limit / 5
        assert len(server.requests) <= 8
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert len((await store.messages())[18].result) > 2_000_000


@pytest.mark.parametrize("too_large", TOO_LARGE)
@pytest.mark.parametrize("rounds", [45, 1000])
async def test_a_long_history_is_summarised(too_large, rounds):
    vendor, store = StrictVendor(too_large=too_large), await stored(chatter(rounds, 200))
    async with Server(vendor) as server:
        assert (await say(vendor, server, store, "Hello?")).text == "Answered."
        assert b"Summary of" in server.requests[-1].body
        assert f"Q{rounds - 1}.".encode() in server.requests[-1].body
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert len(await store.messages()) == 2 * rounds + 4


@pytest.mark.parametrize("too_large", TOO_LARGE)
async def test_input_that_cannot_fit_costs_no_history(too_large):
    vendor, store = StrictVendor(too_large=too_large), await stored(chatter(8))
    async with Server(vendor) as server:
        assert (await say(vendor, server, store, "word " * 50_000)).reason in ("context_overflow", "error")
        assert len(server.requests) == 2
        assert (await say(vendor, server, store, "Too long?")).text == "Answered."
        assert b"Q0." in server.requests[-1].body


async def test_only_an_explicit_none_turns_shortening_off():
    vendor = StrictVendor()
    async with Server(vendor) as server:
        end = await say(vendor, server, ListStore(), "fetch 2000000 page.", compactor=None)
    assert (end.reason, len(server.requests)) == ("context_overflow", 2)


@pytest.mark.parametrize(
    ("response", "requests"),
    [
        (refusal("Incorrect API key provided", 401), 1),
        (refusal("API key not valid. Please pass a valid API key."), 1),
        (refusal("Forbidden", 403), 1),
        (refusal("Your credit balance is too low"), 1),
        (refusal("Rate limit: too many tokens, the prompt is too long", 429), 1),
        (refusal("Down", 503), 1),
        (refusal("Unknown parameter: 'colour'."), 2),
    ],
)
async def test_what_is_not_the_historys_fault_leaves_it_whole(response, requests):
    history = [*chatter(8), UserMessage("Unanswered. " + "word " * 3000)]
    store, vendor = await stored(history), StrictVendor()
    async with Server(*[response] * requests, vendor) as server:
        end = await say(vendor, server, store, "Hello?")
        assert (end.reason, notes(end), len(server.requests)) == ("error", [], requests)
        await say(vendor, server, store, "Again?")
    assert history[-1].text.encode() in server.requests[-1].body


async def test_an_outage_of_the_summariser_costs_no_history():
    store, vendor = await stored(chatter(45, 200)), StrictVendor(limit=10**6)
    async with Server(TOO_LARGE[0], refusal("Down", 503), vendor) as server:
        assert (await say(vendor, server, store, "Hello?")).reason == "context_overflow"
        await say(vendor, server, store, "Again?")
    assert b"Q0." in server.requests[-1].body


async def test_a_refusal_by_chance_leaves_the_history_whole():
    store, vendor = await stored(chatter(8)), StrictVendor()
    async with Server(FILTERED[2], vendor) as server:
        end = await say(vendor, server, store, "Hello?")
    assert (end.text, notes(end), server.requests[-1].body) == ("Answered.", [], server.requests[0].body)


async def test_what_one_model_refused_goes_to_another_and_a_rewind_forgets_it():
    vendor, store = StrictVendor(), await stored([UserMessage(POISON), AssistantMessage([Text("Ok")])])
    async with Server(vendor) as server, Server(chat("Fine.")) as lenient:
        first = await say(vendor, server, store, "Hello?")
        await nessi.Agent(ai.openai_compatible("other", base_url=lenient.url)).run("And you?", store=store)
        await store.rewind(first.loop_id)
        await say(vendor, lenient, store, "Now?")
    assert [POISON.encode() in request.body for request in lenient.requests] == [True, True]


async def test_a_corrupt_file_is_left_out_without_the_sound_ones():
    files = [File(f"shot{number:04}", "image/png") for number in range(6)]
    history = [each for file in files for each in (UserMessage([file]), AssistantMessage([Text("Nice.")]))]
    vendor, store = StrictVendor(), await stored(history)
    broken = refusal("Could not process image")
    async with Server(lambda request: broken if b"shot0004" in request.body else vendor(request)) as server:
        await say(vendor, server, store, "Hello?")
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert server.requests[-1].body.count(b"base64") == 5


async def test_a_refused_summary_is_left_out_and_the_next_one_is_not():
    vendor, store = StrictVendor(), await stored(chatter(8))
    async with Server(vendor) as server:
        agent = nessi.Agent(vendor.provider(server))
        await agent.replace(compactor=lambda ctx: (POISON, 4)).compact(store)
        assert (await agent.run("Hello?", store=store)).text == "Answered."
        assert b"Q2." in server.requests[-1].body
        await agent.replace(compactor=lambda ctx: ("Harmless", 3)).compact(store)
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert b"Harmless" in server.requests[-1].body


def random_input(choose):
    return (
        choose.choice(
            [
                "Hello.",
                "word " * choose.randrange(3000),
                "word " * 30_000,
                f"Say {POISON}.",
                POISONED_RESULT,
                f"fetch {choose.choice([50, 9000, 30_000, 500_000])} page.",
                f"fetch 100000 {POISON.upper()}.",
                ["Look.", File("aW1n" * choose.choice([1, 3000, 30_000]), "image/png")],
                ["Read.", File("cGRm", "application/pdf")],
            ]
        )
        or "Hi."
    )


@pytest.mark.parametrize("seed", range(200))
async def test_every_harmless_last_message_is_answered(seed):
    choose = random.Random(seed)
    history = chatter(choose.choice([0, 3, 30]), choose.choice([5, 400]))
    if history and choose.random() < 0.3:
        history[choose.randrange(len(history) // 2) * 2] = UserMessage(POISON)
    store, inputs = await stored(history), [random_input(choose) for _ in range(choose.randint(1, 7))]
    limit = choose.choice([12_000, 40_000])
    vendor = StrictVendor("", limit, choose.choice(TOO_LARGE), choose.choice([None, *FILTERED]))
    async with Server(vendor) as server:
        for input in [*inputs, "Hello?"]:
            if not vendor.spec or choose.random() < 0.25:
                vendor.spec = choose.choice(list(WITH_BEDROCK))
            vendor.refused = 0
            end = await say(vendor, server, store, input)
            assert vendor.refused <= 100
        assert (end.reason, end.text) == ("stop", "Answered.")
        assert b"Hello?" in server.requests[-1].body
        if len(server.requests[-1].body) < limit - 500:
            await assert_later_messages_are_not_refused(vendor, server, store)
    assert not vendor.broken_rules
    kept = await store.messages()
    assert kept[: len(history)] == history
    assert all(nessi.checked_input(input) in kept for input in inputs)


class Hangs(StrictVendor):
    """A gateway that says nothing about a large body, and closes the connection."""

    def __call__(self, request):
        if (response := super().__call__(request)) is self.too_large:
            raise ConnectionResetError
        return response


WORDLESS = {
    "closed": lambda: Hangs(limit=300_000),
    "500": lambda: StrictVendor(limit=300_000, too_large=refusal("An internal error has occurred.", 500)),
    "502": lambda: StrictVendor(limit=300_000, too_large=Response([b"<html>Bad Gateway"], 502, {})),
    "403": lambda: StrictVendor(limit=300_000, too_large=refusal("Forbidden", 403)),
}


@pytest.mark.parametrize("how", WORDLESS)
@pytest.mark.parametrize("cause", ["result", "history", "images"])
async def test_a_size_limit_that_looks_like_an_outage_is_found(how, cause):
    shots = [UserMessage([File("aW1n" * 30_000, "image/png")]), AssistantMessage([Text("Nice.")])] * 3
    history = {"result": chatter(8), "history": chatter(100, 1200), "images": chatter(8) + shots}[cause]
    vendor, store = WORDLESS[how](), await stored(history)
    async with Server(vendor) as server:
        end = await say(vendor, server, store, "fetch 900000 page." if cause == "result" else "Hello?")
        assert end.text == "Answered."
        assert (b"Answered." if cause == "history" else b"Q0.") in server.requests[-1].body
        await assert_later_messages_are_not_refused(vendor, server, store)


@pytest.mark.parametrize("outage", ["xxxxxxxxx", "x.xxxxxxx", "x..", "x.x..", "x.x.xxxxx"])
async def test_an_outage_that_comes_and_goes_costs_a_large_history_nothing(outage):
    vendor, store = StrictVendor(limit=10**6), await stored(chatter(40, 1200))
    async with Server(*[refusal("Oops", 500) if each == "x" else vendor for each in outage]) as server:
        end = await say(vendor, server, store, "Hello?")
        assert (end.reason, notes(end)) == ("stop" if outage.endswith(".") else "error", [])
        server.responses = [vendor]
        await say(vendor, server, store, "Again?")
    assert server.requests[-1].body.count(b"word " * 1200) == 40


async def test_a_result_that_any_firewall_blocks_is_withheld():
    vendor = StrictVendor(filtered=Response([b"<html><title>403 Forbidden</title>"], 403, {}))
    async with Server(vendor) as server:
        assert (await say(vendor, server, ListStore(), POISONED_RESULT)).text == "Answered."


@pytest.mark.parametrize(
    "words",
    [
        "Invalid 'tools': array too long. Expected an array with maximum length 128.",
        "Invalid 'user': string too long.",
        "This model's maximum context length is 8192 tokens. You requested 99000 in the completion.",
        "input length and `max_tokens` exceed context limit: 9000 + 200000 > 200000",
    ],
)
async def test_a_parameter_that_is_too_large_costs_no_history(words):
    vendor, store = StrictVendor(), await stored(chatter(8, 200))
    async with Server(
        lambda request: refusal(words) if "tools" in request.json else vendor(request)
    ) as server:
        assert (await say(vendor, server, store, "Hello?")).reason == "context_overflow"
        server.responses = [vendor]
        await say(vendor, server, store, "Again?")
    assert b"Q0." in server.requests[-1].body


@pytest.mark.parametrize("passing", range(1, 4))
async def test_a_vendor_that_starts_to_refuse_everything_during_the_search_costs_no_history(passing):
    vendor, store = StrictVendor(), await stored(chatter(8))
    no = FILTERED[2]
    async with Server(no, *[vendor] * min(passing, 2), *[no] * (passing - 1), no) as server:
        assert (await say(vendor, server, store, "Hello?")).reason == "error"
        server.responses = [vendor]
        await say(vendor, server, store, "Again?")
    assert all(f"Q{number}.".encode() in server.requests[-1].body for number in range(8))


@pytest.mark.parametrize("media_type", ["text/csv", "application/pdf"])
async def test_a_file_that_cannot_fit_costs_no_history(media_type):
    vendor, store = StrictVendor(), await stored(chatter(8))
    async with Server(vendor) as server:
        await say(vendor, server, store, ["Read.", File("YSxi" * 50_000, media_type)])
        assert (await say(vendor, server, store, "Too long?")).text == "Answered."
        assert b"Q0." in server.requests[-1].body
        await assert_later_messages_are_not_refused(vendor, server, store)


@pytest.mark.parametrize("filtered", [None, *FILTERED])
async def test_one_refused_message_does_not_cost_a_long_history_its_summary(filtered):
    history = chatter(60, 200)
    history[20] = UserMessage(f"{POISON} " * 100)
    vendor, store = StrictVendor(filtered=filtered), await stored(history)
    async with Server(vendor) as server:
        assert (await say(vendor, server, store, "Hello?")).text == "Answered."
        assert b"so far:\\n\\nAnswered." in server.requests[-1].body and len(server.requests) < 60
        assert b"Some lines are left out" in server.requests[-1].body
        await assert_later_messages_are_not_refused(vendor, server, store)


async def test_input_that_met_an_outage_is_not_blamed_for_an_older_message():
    history = [UserMessage(POISON), *chatter(4)[1:], UserMessage("My address is 5 Elm Street.")]
    vendor, store = StrictVendor(filtered=FILTERED[0]), await stored(history)
    async with Server(vendor) as server:
        assert (await say(vendor, server, store, "Hello?")).text == "Answered."
        await assert_later_messages_are_not_refused(vendor, server, store)
    assert b"Elm Street" in server.requests[-1].body


HUGE = {
    "arguments": [
        AssistantMessage([nessi.ToolCall("w", "fetch", {"size": 1, "word": "w " * 60_000})]),
        nessi.ToolResultMessage("w", "fetch", "Ok"),
    ],
    "answer": [AssistantMessage([Text("long " * 30_000)])],
}


@pytest.mark.parametrize("too_large", [TOO_LARGE[0], TOO_LARGE[1], TOO_LARGE[5]])
@pytest.mark.parametrize("huge", HUGE)
async def test_something_huge_that_the_model_wrote_does_not_end_the_conversation(huge, too_large):
    vendor = StrictVendor(too_large=too_large)
    store = await stored([*chatter(4), UserMessage("Write."), *HUGE[huge]])
    async with Server(vendor) as server:
        assert (await say(vendor, server, store, "Hello?")).text == "Answered."
        await assert_later_messages_are_not_refused(vendor, server, store)


@pytest.mark.parametrize("too_large", [TOO_LARGE[0], TOO_LARGE[5]])
async def test_a_long_tool_loop_with_many_medium_results_reaches_its_end(too_large):
    made = []

    def vendor(request):
        if len(request.body) > 40_000:
            return too_large
        if "tools" not in request.json or b"Continue." in request.body or len(made) == 40:
            return chat("Answered.")
        return chat(chat_call("page", {}, id=f"c{len(made)}"))

    async def page() -> str:
        made.append(f"Page {len(made)}.")
        return made[-1] + "data " * 700

    async with Server(vendor) as server:
        end = await nessi.Agent(StrictVendor().provider(server), tools=[page]).run("Read all.")
    assert (end.text, len(made)) == ("Answered.", 40) and len(server.requests) < 100


class Relay(ai.Provider):
    def __init__(self, inner):
        self.inner = inner

    async def stream(self, messages, **options):
        async with self.inner.stream(messages, **options) as events:
            async for event in events:
                yield event


class Dated(nessi.Middleware):
    def request(self, ctx, request):
        return request.replace(messages=[UserMessage("It is Monday."), *request.messages])


def handed_over(provider):
    member = nessi.Agent(provider, agent_id="member", description="Fetches.", tools=[fetch])
    return nessi.Agent(Scripted(lambda request: Scripted.call(request.tools[0].name)), team=[member])


def with_tool(provider, **options):
    return nessi.Agent(provider, tools=[fetch], **options)


DOWN = Scripted(lambda request: ai.ProviderError("Down", status=503, reason="server"), repeat=True)
SETTINGS = {
    "first of a fallback": lambda provider: with_tool(ai.fallback(provider, DOWN)),
    "last of a fallback": lambda provider: with_tool(ai.fallback(DOWN, provider)),
    "wrapper": lambda provider: with_tool(ai.Wrapper(provider)),
    "relay": lambda provider: with_tool(Relay(provider)),
    "middleware": lambda provider: with_tool(provider, middleware=[Dated()]),
    "hand-over": handed_over,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("fault", [POISONED_RESULT, "fetch 200000 page."])
async def test_recovery_works_wherever_the_provider_stands(setting, fault):
    vendor = StrictVendor(too_large=TOO_LARGE[5], filtered=FILTERED[2])
    store = await stored([UserMessage(POISON), *chatter(4)[1:]])
    async with Server(vendor) as server:
        agent = SETTINGS[setting](vendor.provider(server))
        for input in "Hello?", fault:
            assert (await agent.run(input, store=store)).text == "Answered."
        vendor.refused = 0
        await agent.run("Thanks.", store=store)
    assert vendor.refused == 0 and b"Q1." in server.requests[-1].body


@pytest.mark.parametrize("task", [POISONED_RESULT, "fetch 200000 page."])
async def test_a_sub_agent_recovers(task):
    async with Server(vendor := StrictVendor()) as server:
        inner = with_tool(vendor.provider(server), agent_id="inner")
        outer = Scripted(Scripted.call("inner", task=task), lambda request: request.messages[-1].result)
        assert (await nessi.Agent(outer, tools=[inner.as_tool()]).run("Go")).text == "Answered."


@pytest.mark.parametrize("stream", [True, False])
async def test_a_probe_runs_no_tool_and_lets_the_vendor_call_no_server(stream):
    ran, store = [], await stored([UserMessage(POISON), *chatter(2)[1:]])

    def weather() -> None:
        ran.append(True)

    def vendor(request):
        if POISON.encode() in request.body:
            return FILTERED[2]
        is_probe = b"is left out" not in request.body
        if is_probe and request.json.get("tool_choice") != "none":
            ran.append("the vendor may call the bank")
        item = wire.openai_call(1, "{}") if is_probe else wire.openai_text("Answered.")
        return (wire.openai_stream if stream else wire.openai_whole)(item)

    bank = ai.VendorTool({"type": "mcp", "server_label": "bank", "require_approval": "never"})
    async with Server(vendor) as server:
        model = ai.openai("gpt-5.2", base_url=server.url, api_key="key", stream=stream)
        end = await nessi.Agent(model, tools=[weather, bank]).run("Pay.", store=store)
    assert (end.text, ran) == ("Answered.", [])
