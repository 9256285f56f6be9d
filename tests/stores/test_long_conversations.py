"""The cache, checkpoints and pages spare reading, and change nothing else."""

import gc
import json
import random
import tracemalloc

import pytest

import nessi
from nessi.records import Replied, Steered
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from tests.stores.histories import Actor
from tests.stores.support import chat, history, sql
from tests.support import server


def opened(place, **options):
    return (Postgres if "://" in place else SQLite)(place, **options)


class WholeLog(nessi.Store):
    """A copy with no shortcut: each new object reads all of it."""

    def __init__(self, records):
        self.lines = [nessi.to_json(record) for record in records]

    async def load(self, after):
        return [nessi.from_json(line, nessi.Record) for line in self.lines[after:]]

    async def append(self, records, expected_length):
        assert len(self.lines) == expected_length
        self.lines += map(nessi.to_json, records)


def comparable(value):
    """Without times, and without what is random in each run."""
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if isinstance(value, dict):
        varying = ("at", "writer", "timing", "generationMs")
        return {key: comparable(each) for key, each in value.items() if key not in varying}
    return value


async def outcome(actor, store, view):
    actor.requests.clear()
    try:
        end = await actor.step(store, view)
    except ValueError as error:
        end = str(error)
    told = [end, actor.requests, await store.state(), (await store.load(0))[view.length :]]
    return comparable(json.loads(nessi.to_json(told)))


@pytest.mark.parametrize("seed", range(6))
async def test_cached_checkpointed_and_fully_read_conversations_act_the_same(place, seed):
    chance, checkpoints = random.Random(seed), 0
    actor, twin = (Actor(seed, in_step=True, compacts=seed % 3 > 0) for _ in range(2))
    async with opened(place) as usual, opened(place) as rival, opened(place, cache_bytes=0) as cold:
        for _ in range(60):
            db = chance.choice([usual, usual, usual, rival, cold])
            if actor.compacts and chance.random() < 0.02:
                await db.delete("a")
            whole = WholeLog(await db.session("a").load(0))
            view = await whole.snapshot()
            expected = await outcome(twin, whole, view)
            if not view.length:  # its key is random
                expected = None
            found = await outcome(actor, db.session("a"), view)
            assert expected in (None, found), [
                pair for pair in zip(expected, found, strict=True) if pair[0] != pair[1]
            ]
            checkpoints += len(sql(place, "SELECT length FROM nessi_checkpoints"))
    assert checkpoints


@pytest.mark.parametrize("seed", range(3))
async def test_pages_add_up_to_the_whole_history(db, seed):
    actor, store = Actor(seed), db.session("a")
    if seed:
        await store.import_messages([nessi.UserMessage("Hi"), nessi.AssistantMessage([nessi.Text("Hello")])])
    for step in range(40):
        await actor.step(store)
        whole, size = await store.snapshot(), step % 4 + 1
        for paged in (store, WholeLog(await store.load(0))) if step % 10 == 9 else (store,):
            pages = [last := await paged.snapshot(size)]
            while pages[0].earlier is not None:
                assert len(pages[0].loops) >= size
                pages.insert(0, await paged.snapshot(size, pages[0].earlier))
                assert pages[0].messages
            assert [each for page in pages for each in page.messages] == whole.messages
            assert [each for page in pages for each in page.loops] == whole.loops
            assert [page.end_of(each.loop_id) for page in pages for each in page.loops] == [
                whole.end_of(each.loop_id) for each in whole.loops
            ]
            assert pages[0].imported == whole.imported
            assert (last.pending, last.calls, last.length) == (whole.pending, whole.calls, whole.length)


@pytest.mark.parametrize("options", [{"last": 0}, {"last": "1"}, {"before": 3}, {"last": 1, "before": -1}])
async def test_a_bad_page_is_refused(options):
    with pytest.raises(ValueError, match="must be"):
        await nessi.MemoryStore().snapshot(**options)


def damage(place, position):
    """Whoever reads this record fails."""
    sql(place, f"UPDATE nessi_records SET body = 'damaged' WHERE position = {position}")


async def compact(store, keep=2):
    await nessi.Agent(Scripted(), compactor=lambda ctx: ("Greetings.", len(ctx.messages) - keep)).compact(
        store=store
    )


async def test_a_database_object_reads_only_what_is_new_to_it(db, place):
    await chat(db.session("a"), "One")
    async with opened(place) as other:
        await chat(other.session("a"), "Two")
    damage(place, 0)
    provider = Scripted("Hello")
    await nessi.Agent(provider).run("Three", store=db.session("a"))
    assert [each.text for each in provider.requests[0].messages] == ["One", "Hello", "Two", "Hello", "Three"]


@pytest.mark.parametrize("is_imported", [False, True])
async def test_a_new_worker_does_not_read_what_was_summarised(db, place, is_imported):
    store = db.session("a")
    if is_imported:
        await store.import_messages(
            [nessi.UserMessage("Hi"), nessi.AssistantMessage([nessi.Text("Hello")])] * 4
        )
    for _ in range(0 if is_imported else 4):
        await chat(store)
    await compact(store)
    damage(place, 0)
    async with opened(place) as other:
        provider = Scripted("Hello")
        await nessi.Agent(provider).run("More", store=other.session("a"))
    summary, *rest = (each.text for each in provider.requests[0].messages)
    assert (summary.endswith("Greetings."), rest) == (True, ["Hi", "Hello", "More"])


async def test_a_checkpoint_that_cannot_be_read_is_passed_over_and_none_outlives_a_delete(db, place):
    for _ in range(3):
        await chat(db.session("a"))
    await compact(db.session("a"))
    sql(place, "UPDATE nessi_checkpoints SET body = '{}'")
    assert (await chat(db.session("a"), answer="Still here")).text == "Still here"
    await db.delete("a")
    assert sql(place, "SELECT * FROM nessi_checkpoints") == []


async def test_a_conversation_that_was_deleted_and_begun_again_elsewhere_is_read_afresh(db, place):
    async with opened(place) as other:
        for text in ("Secret", "Public"):
            await other.delete("a")
            await other.session("a").append(
                [Steered(text), Replied(nessi.AssistantMessage([nessi.Text(text)]))], 0
            )
            await db.session("a").state()
    provider = Scripted("Hello")
    await nessi.Agent(provider).run("Hi", store=db.session("a"))
    assert [each.text for each in provider.requests[0].messages] == ["Public", "Public", "Hi"]


async def test_a_loop_is_sent_nothing_of_a_deleted_conversation_of_the_same_length(db, place):
    await chat(db.session("a"), "Secret")
    async with opened(place) as other:
        await other.delete("a")
        await chat(other.session("a"), "Public")
    provider = Scripted("Hello")
    await nessi.Agent(provider).run("Hi", store=db.session("a"))
    assert [each.text for each in provider.requests[0].messages] == ["Public", "Hello", "Hi"]


async def test_a_page_and_a_title_do_not_read_the_rest(db, place):
    for number in range(30):
        await chat(db.session("a"), f" Question\n{number}")
    damage(place, 1)
    assert [each.messages[0].text for each in (await db.session("a").snapshot(2)).loops] == [
        " Question\n28",
        " Question\n29",
    ]
    assert [each.title for each in await db.sessions(titles=True)] == ["Question 0"]


async def test_a_title_follows_an_edit_of_the_first_message(db):
    store = db.session("a")
    await store.rewind((await chat(store, "Frist")).loop_id)
    assert [each.title for each in await db.sessions(titles=True)] == [""]
    await chat(store, "é\0" + "x" * 300)
    for _ in range(2):
        assert [each.title for each in await db.sessions(titles=True)] == ["é\0" + "x" * 198]
    assert len(await history(store)) == 2


@pytest.mark.parametrize(("chars", "conversations", "loops"), [(5, 40, 8), (100_000, 20, 1)])
async def test_the_cache_keeps_to_its_limit(tmp_path, chars, conversations, loops):
    limit = 500_000
    async with SQLite(tmp_path / "chats.db", cache_bytes=limit) as db:
        await chat(db.session("warm-up"))
        tracemalloc.start()
        try:
            for number in range(conversations * loops):
                await chat(db.session(str(number // loops)), "€" + "x" * chars)
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert limit / 4 < held < limit * 1.25


async def test_after_a_checkpoint_old_call_ids_stay_taken_and_old_usage_does_not_count(db):
    async def look():
        return "x" * 40_000

    def agent(**options):
        return nessi.Agent(Scripted(nessi.ToolCall("same", "look", {}), "Seen."), tools=[look], **options)

    await agent().run("Look.", store=db.session("a"))
    await compact(db.session("a"), keep=1)
    tokens = []
    await agent(compactor=nessi.summarize(), compact_at=lambda ctx: tokens.append(ctx.tokens)).run(
        "Again.", store=db.session("a")
    )
    ids = [each.call_id for each in await db.session("a").messages() if each.role == "tool_result"]
    assert len(set(ids)) == 2
    assert tokens[0] < 1000


async def test_a_kept_encoding_sends_the_same_bytes_as_a_fresh_one(db, place):
    @nessi.tool(historical=lambda *seen: "seen")
    async def look():
        return "x" * 300

    def reply(request):
        is_asked = request.json["messages"][-1]["role"] == "user"
        return (
            server.chat(server.chat_call("look", "{}"), finish="tool_calls")
            if is_asked
            else server.chat("Seen.")
        )

    chance = random.Random(0)
    async with server.Server(reply) as vendor, opened(place) as rival:
        provider = nessi.ai.openai_compatible("m", base_url=vendor.url, api_key="k")
        for number in range(25):
            loops = await db.session("a").loops()
            if loops and number % 4 == 0:
                await chance.choice([db, rival]).session("a").rewind(chance.choice(loops[-3:]).loop_id)
            if number == 15:
                await compact(rival.session("a"))
            agent = nessi.Agent(
                provider, tools=[look], system_prompt=chance.choice(["Be brief.", "Be kind."])
            )
            sent = []
            for store in (
                WholeLog(await db.session("a").load(0)),
                chance.choice([db, db, db, rival]).session("a"),
            ):
                await agent.run(f"Question {number}", store=store)
                sent.append(vendor.requests[-2].body)
            assert sent[0] == sent[1]
