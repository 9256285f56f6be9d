"""A Postgres statement is under way, and its caller is blocked, cancelled, kept waiting or forked."""

import asyncio
import gc
import os
import weakref
from contextlib import contextmanager

import psycopg
import pytest

import nessi
from nessi.stores import Postgres
from nessi.testing import Scripted
from tests.stores.support import chat, notes, python, sql, until

pytestmark = pytest.mark.postgres
BACKENDS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND "


@pytest.fixture
def place(url):
    return url


@pytest.fixture(autouse=True)
def _no_help_from_idle_threads(monkeypatch):
    monkeypatch.setattr("nessi.stores._workers._SURPLUS_SECONDS", 600)


async def texts(store):
    return [record.text for record in await store.load(0)]


async def under_way(store, text, length):
    task = asyncio.create_task(store.append(notes(text), length))
    await asyncio.sleep(0)
    return task


@contextmanager
def locked(place):
    with psycopg.connect(place) as rival:
        rival.execute("SELECT FROM nessi_sessions FOR UPDATE")
        yield


async def waits(place):
    await until(lambda: asyncio.to_thread(sql, place, BACKENDS + "wait_event_type = 'Lock'"))


async def test_an_event_loop_that_blocks_does_not_keep_the_only_connection(place):
    async with Postgres(place, connections=1, timeout=20) as db:
        await db.session("a").append(notes("first"), 0)
        appending = await under_way(db.session("a"), "second", 1)
        assert nessi.wait(texts(db.session("a"))) == ["first", "second"]
        await appending


async def test_a_statement_that_waits_for_a_lock_holds_up_no_other(place):
    async with Postgres(place, connections=2, timeout=20) as db:
        await db.session("a").append(notes("first"), 0)
        with locked(place):
            appending = await under_way(db.session("a"), "second", 1)
            await waits(place)
            assert await texts(db.session("a")) == ["first"]
            assert (await chat(db.session("b"))).text == "Hello"
        await appending
        assert await texts(db.session("a")) == ["first", "second"]


@pytest.mark.parametrize("connections", [1, 4])
async def test_the_answer_to_a_cancelled_caller_goes_to_nobody_else(place, connections):
    async with Postgres(place, connections=connections, timeout=20) as db:
        store = db.session("a")
        await store.append(notes("first"), 0)
        await asyncio.gather(*(db.query("SELECT 1 FROM pg_sleep(0.1)") for _ in range(connections)))
        with locked(place):
            appending = await under_way(store, "second", 1)
            await waits(place)
            appending.cancel()
            await asyncio.wait([appending])
        await until(lambda: db.query("SELECT FROM nessi_sessions WHERE length = 2"))
        with pytest.raises(nessi.StoreConflict):
            await store.append(notes("late"), 1)
        assert await texts(store) == ["first", "second"]


async def test_each_statement_that_gets_no_answer_ends_at_its_own_limit(place):
    async with Postgres(place, timeout=600) as patient, Postgres(place, timeout=1) as hasty:
        await patient.session("a").append(notes("first"), 0)
        await hasty.session("b").append(notes("first"), 0)
        with locked(place):
            appending = await under_way(patient.session("a"), "second", 1)
            early = await under_way(hasty.session("b"), "second", 1)
            await asyncio.sleep(0.3)
            for late in (await under_way(hasty.session("b"), "second", 1), early):
                with pytest.raises(nessi.StoreTimeout, match="has not answered within 1 seconds"):
                    await asyncio.wait_for(late, 30)
            assert not appending.done()
        await appending


async def test_a_commit_that_fails_after_its_rows_were_sent_is_an_error(db, place):
    store = db.session("a")
    await store.append(notes("first"), 0)
    sql(
        place,
        """
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not today''; END';
        CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON nessi_records INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION refuse()
        """,
    )
    with pytest.raises(nessi.StoreError, match="not today"):
        await store.append(notes("second"), 1)
    assert await texts(store) == ["first"]


async def test_an_event_loop_that_blocks_while_it_claims_holds_no_lock(place):
    async with Postgres(place, timeout=20, cache_bytes=2**30) as db:
        large, store = "é" * 5_000_000, db.session("a")
        await nessi.Agent(Scripted(f'{{"value": "{large}"}}'), output=str).run("Hi", store=store)
        assert len(nessi.to_json((await store.load(0))[-1])) > len(large)
        entering = asyncio.create_task((claim := store.claim()).__aenter__())
        await asyncio.sleep(0)
        while not sql(place, "SELECT FROM nessi_sessions WHERE holder IS NOT NULL"):
            assert not sql(place, BACKENDS + "wait_event = 'ClientWrite'")
        await entering
        await claim.__aexit__(None, None, None)
        assert (await chat(store)).text == "Hello"


async def test_one_connection_keeps_the_order_even_of_callers_that_have_left(place):
    async with Postgres(place, connections=1) as db:
        store = db.session("a")
        await store.append(notes("first"), 0)
        for length in range(1, 61, 3):
            large = await under_way(store, "large" * 10_000, length)
            large.cancel()
            await asyncio.wait([large])
            await asyncio.gather(*(store.append(notes("small"), length + step) for step in (1, 2)))
        for length in range(61, 121, 3):
            await asyncio.gather(*(store.append(notes("small"), length + step) for step in range(3)))
        assert len(await texts(store)) == 121


def test_a_closed_event_loop_is_not_kept(place):
    async def use():
        async with Postgres(place) as db:
            await db.session("a").append(notes("first"), 0)
        return weakref.ref(asyncio.get_running_loop())

    event_loop = asyncio.run(use())
    gc.collect()
    assert event_loop() is None


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in Linux's /proc")
async def test_no_descriptor_is_left_over(place):
    async with Postgres(place, connections=1) as db:
        store = db.session("a")
        await store.append(notes("first"), 0)
        before = len(os.listdir("/proc/self/fd"))
        for length in range(1, 41):
            appending = await under_way(store, "more", length)
            if length % 2:
                appending.cancel()
            await asyncio.wait([appending])
        assert len(await texts(store)) == 41
        assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
async def test_a_fork_lets_the_statement_finish_and_both_go_on(place):
    program = """
    from nessi.records import Steered

    async def main():
        db = connect(timeout=20)
        await db.session("a").append([Steered("first")], 0)
        appending = asyncio.create_task(db.session("a").append([Steered("second")], 1))
        await asyncio.sleep(0)
        if not os.fork():
            say(len(nessi.wait(db.session("a").load(0))))
            os._exit(0)
        os.wait()
        await appending
        await db.session("a").append([Steered("third")], 2)
        say(len(await db.session("a").load(0)))

    asyncio.run(main())
    """
    async with python(program, place) as child:
        assert await child.rest() == ["2", "3"]
