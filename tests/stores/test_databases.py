"""What SQLite and Postgres both do."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import nessi
from nessi.testing import Scripted
from tests.stores.support import chat, history, notes, python, sql, until


async def ids(db, *arguments, **options):
    return [info.id for info in await db.sessions(*arguments, **options)]


async def test_sessions_come_newest_first(db):
    assert await db.sessions() == []
    for id in ("b", "a", "c", "a"):
        await chat(db.session(id))
    assert await ids(db) == ["a", "c", "b"]
    assert await ids(db, limit=2) == ["a", "c"]
    assert await ids(db, limit=0) == []
    assert abs((await db.sessions())[0].updated_at - datetime.now(UTC)) < timedelta(minutes=5)


async def test_a_prefix_is_literal_text(db):
    every = [
        "a",
        "ab",
        "A",
        "a%",
        "a_b",
        "a*",
        "a\\",
        "a\\x00",
        "a\0",
        "a~",
        "a\x7f",
        "é",
        "é😀",
        "\ud800",
        "b",
    ]
    for id in every:
        await db.session(id).append(notes("x"), 0)
    for prefix in ["", "%", "\\", *every]:
        assert sorted(await ids(db, prefix)) == sorted(id for id in every if id.startswith(prefix))


async def test_reading_or_claiming_leaves_no_conversation(db, place):
    store = db.session("a")
    assert await store.messages() == []
    async with store.claim():
        assert await db.sessions() == []
    assert sql(place, "SELECT count(*) FROM nessi_sessions") == [(0,)]


async def test_delete_removes_one_conversation_whose_id_is_then_free(db, place):
    store = db.session("a")
    await chat(store, "old")
    await chat(db.session("ab"), "other")
    await db.delete("a")
    await db.delete("never there")
    assert await ids(db) == ["ab"]
    assert sql(place, "SELECT DISTINCT session FROM nessi_records") == [("ab",)]
    await chat(db.session("a"), "new")
    provider = Scripted("Hello")
    await nessi.Agent(provider).run("again", store=store)
    assert [message.text for message in provider.requests[0].messages] == ["new", "Hello", "again"]


async def test_delete_is_refused_while_a_loop_runs(db, connect):
    async with connect() as other, nessi.Agent(Scripted("Hello")).run("Hi", store=db.session("a")) as loop:
        with pytest.raises(nessi.SessionBusy):
            await other.delete("a")
        await loop
    assert await history(db.session("a")) == ["Hi", "Hello"]


def test_a_store_has_an_id_and_a_key(connect):
    store = connect().session("é\0")
    assert store.id == "é\0"
    assert store.key == connect().session("é\0").key != connect().session("é").key


async def test_the_longest_id_works_and_bad_arguments_are_refused(db):
    longest = "".join(chr(0x10000 + number * 4999) for number in range(200))
    await chat(db.session(longest))
    assert await ids(db) == [longest]
    with pytest.raises(ValueError, match="2000 characters"):
        db.session(longest + "x")
    with pytest.raises(ValueError, match="empty"):
        db.session("")
    with pytest.raises(TypeError, match="string, not int"):
        db.session(7)
    with pytest.raises(ValueError, match="limit"):
        await db.sessions(limit=-1)


async def test_a_record_with_a_lone_surrogate_is_stored(db):
    await db.session("a").append(notes("\0\ud800"), 0)
    assert await db.session("a").load(0) == notes("\0\ufffd")


async def test_a_record_that_could_not_be_read_back_is_not_written(db):
    with pytest.raises(nessi.StoreError, match=r"Steered.*Expected `str`, got `int`.*text"):
        await db.session("a").append(notes("fine", 7), 0)
    assert await db.session("a").load(0) == []


async def test_newer_tables_are_refused(db, connect, place):
    await chat(db.session("a"))
    sql(place, "UPDATE nessi_format SET version = 3")
    async with connect() as later:
        with pytest.raises(nessi.StoreError, match=r"format 3.*Upgrade nessi"):
            await later.sessions()
        with pytest.raises(nessi.LoopError, match=r"format 3.*Upgrade nessi"):
            await chat(later.session("a"))
    assert sql(place, "SELECT count(*) FROM nessi_records") == [(3,)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"type":"of_the_future","v":3}', "format 3.*Upgrade nessi"),
        ('{"type":"steered","text":"x","v":3}', "format 3.*Upgrade nessi"),
        ('{"type":"steered"}', "Record 1 of the conversation 'a' is damaged.*text"),
        ('{"type":"stee', "Record 1 of the conversation 'a' is damaged"),
    ],
)
async def test_an_unreadable_record_is_named_and_its_conversation_can_be_deleted(db, place, body, message):
    await chat(db.session("a"))
    sql(place, f"UPDATE nessi_records SET body = '{body}' WHERE position = 1")
    with pytest.raises(nessi.StoreError, match=message):
        await db.session("a").messages()
    await db.delete("a")
    assert await db.sessions() == []


async def test_a_loop_ends_while_asyncios_threads_are_all_taken(db):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    free = threading.Event()
    blocked = asyncio.create_task(asyncio.to_thread(free.wait))
    try:
        assert (await chat(db.session("a"))).text == "Hello"
    finally:
        free.set()
        await blocked


async def test_threads_with_event_loops_of_their_own_share_one_object(db):
    await asyncio.gather(*(asyncio.to_thread(asyncio.run, chat(db.session(id), id)) for id in "abcdef"))
    assert [await history(db.session(id)) for id in "abcdef"] == [[id, "Hello"] for id in "abcdef"]


@pytest.mark.parametrize("closed", [True, False])
async def test_no_thread_outlives_a_database(connect, closed):
    before = set(threading.enumerate())
    db = connect()
    await asyncio.gather(*(chat(db.session(id)) for id in "abcd"))
    if closed:
        await db.aclose()
        assert await history(db.session("a")) == ["Hi", "Hello"]
        await db.aclose()
    else:
        del db

    async def have_ended():
        gc.collect()
        return not [each for each in set(threading.enumerate()) - before if each.name.startswith("nessi-")]

    await until(have_ended)


async def test_a_database_that_is_never_closed_serves_several_event_loops_in_silence(place):
    program = """
        store = connect().session("a")
        agent = nessi.Agent(Scripted("Hello", repeat=True))
        for run in (asyncio.run, asyncio.run, nessi.wait, asyncio.run, nessi.wait):
            run(agent.run("Hi", store=store).result())
        say(len(asyncio.run(connect().session("a").messages())))
    """
    async with python(program, place) as child:
        assert await child.rest() == ["10"]


@pytest.mark.parametrize(
    "ending",
    ["asyncio.run(leave())", "nessi.wait(asyncio.sleep(0)); nessi.wait(leave())"],
    ids=["run", "wait"],
)
async def test_a_loop_that_is_left_running_at_exit_stores_its_end_and_frees_the_claim(db, place, ending):
    program = f"""
        started, tasks = asyncio.Event(), []

        async def slow():
            started.set()
            await asyncio.Event().wait()

        async def leave():
            agent = nessi.Agent(Scripted(Scripted.call("slow")), tools=[slow])
            tasks.append(asyncio.create_task(agent.run("Hi", store=connect().session("a")).result()))
            await started.wait()

        {ending}
    """
    async with python(program, place) as child:
        await child.rest()
    assert not await db.session("a").is_claimed()
    assert (await db.session("a").load(0))[-1].reason == "cancelled"
