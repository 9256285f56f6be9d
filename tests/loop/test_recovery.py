"""Under default options, whatever a vendor refuses, the next harmless message is answered."""

import random

import pytest

import nessi
from nessi import AssistantMessage, File, Text, UserMessage, ai
from tests.support.loops import ListStore
from tests.support.server import Server, chat
from tests.support.strict_vendor import FILTERED, POISON, TOO_LARGE, VENDORS, StrictVendor, fetch, refusal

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
@pytest.mark.parametrize("spec", VENDORS)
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
        assert len(server.requests) <= 4 + 16 * len(poisoned)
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
                vendor.spec = choose.choice(list(VENDORS))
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
