"""Servers that restart, fail over, are full or lose a reply, and files that are locked."""

import asyncio
import sqlite3
import threading
import traceback
from contextlib import asynccontextmanager, closing

import pytest

import nessi
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from tests.stores.support import both_ways, chat, history, opened, sql, until
from tests.support.postgres import PASSWORD, Server

postgres = pytest.mark.postgres
PAID = ["Pay.", "", "receipt", "Done."]


@pytest.fixture(scope="module")
def shaky_server():
    with Server(fsync="off") as server:
        yield server


def payer(pay):
    return nessi.Agent(Scripted(Scripted.call("pay"), "Done."), tools=[nessi.tool(name="pay")(pay)])


async def start_soon(server, seconds=0.5):
    await asyncio.sleep(seconds)
    await asyncio.to_thread(server.start)


class Relay:
    """Passes bytes on, but cuts the connection in place of the reply to the first message with `marker`."""

    def __init__(self, server):
        self.server, self.marker, self.lost, self.tasks = server, None, [], []

    @asynccontextmanager
    async def before(self, url):
        start = lambda *client: self.tasks.append(asyncio.create_task(self.serve(*client)))  # noqa: E731
        async with await asyncio.start_server(start, self.server.host, 0) as proxy:
            yield url.replace(f":{self.server.port}/", f":{proxy.sockets[0].getsockname()[1]}/")
            await asyncio.gather(*self.tasks)

    async def serve(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(self.server.host, self.server.port)
        is_doomed = False

        async def pump(reader, writer):
            nonlocal is_doomed
            while data := await reader.read(65536):
                if is_doomed and writer is client_writer:
                    self.lost.append(data)
                    break
                if self.marker and self.marker in data:
                    is_doomed, self.marker = True, None
                writer.write(data)
            writer.close()

        await asyncio.gather(pump(client_reader, server_writer), pump(server_reader, client_writer))


@postgres
@both_ways
async def test_a_result_waits_out_a_restart_that_outlasts_its_lease(shaky_server, way):
    restarts = []

    async def pay():
        shaky_server.stop(crash=True)
        restarts.append(asyncio.create_task(start_soon(shaky_server, 1)))
        return "receipt"

    async with opened(way, shaky_server.new_database(), lease=0.5) as db:
        try:
            await payer(pay).run("Pay.", store=db.session("a"))
        finally:
            await restarts[0]
        assert await history(db.session("a")) == PAID


@postgres
@pytest.mark.parametrize("step", ["first use", "claim", "load", "release"])
async def test_every_step_waits_out_a_restart(shaky_server, step):
    url = shaky_server.new_database()
    async with Postgres(url, lease=600) as db, asyncio.TaskGroup() as restart:
        store = db.session("a")

        def outage_before(this):
            if this == step:
                shaky_server.stop()
                restart.create_task(start_soon(shaky_server, 0.3))

        outage_before("first use")
        await chat(store)
        outage_before("claim")
        async with store.claim():
            outage_before("load")
            assert await history(store) == ["Hi", "Hello"]
            outage_before("release")
    assert sql(url, "SELECT holder FROM nessi_sessions") == [(None,)]


@postgres
async def test_a_rival_that_waited_out_the_same_outage_does_not_displace_the_holder(shaky_server):
    url = shaky_server.new_database()
    async with Postgres(url, lease=1) as db, Postgres(url) as rival, db.session("a").claim():
        await rival.sessions()
        shaky_server.stop()
        restart = asyncio.create_task(start_soon(shaky_server, 1))
        try:
            with pytest.raises(nessi.SessionBusy):
                await chat(rival.session("a"))
        finally:
            await restart


@postgres
async def test_a_longer_outage_gives_a_clear_error_and_the_conversation_resumes_at_once(shaky_server, caplog):
    paid = []

    def pay():
        paid.append(True)
        shaky_server.stop(crash=True)

    agent = payer(pay)
    async with Postgres(shaky_server.new_database(), lease=600, timeout=0.3) as db:
        try:
            with pytest.raises(nessi.LoopError, match=r"Postgres.*0.3 seconds.*Connection refused") as caught:
                await agent.run("Pay.", store=db.session("a"))
        finally:
            shaky_server.start()
        await agent.run(store=db.session("a"))
        assert await history(db.session("a")) == ["Pay.", "", "not_returned", "Done."]
    assert paid == [True]
    assert PASSWORD not in caplog.text + "".join(traceback.format_exception(caught.value))


@postgres
@both_ways
@pytest.mark.parametrize("then", ["loop", "read", "own statement"])
async def test_when_the_first_host_turns_read_only_the_second_takes_over(
    shaky_server, server, url, way, then
):
    name = url.rpartition("/")[2]
    sql(shaky_server.url(), f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
    sql(shaky_server.url(), f"CREATE DATABASE {name}")
    first = shaky_server.url(name)
    for each, text in ((first, "old"), (url, "new")):
        async with Postgres(each) as db:
            await chat(db.session("a"), text)
    both = first.replace(f"/{name}", f",{server.host}:{server.port}/{name}?target_session_attrs=read-write")
    async with opened(way, both) as db:
        assert await history(db.session("a")) == ["old", "Hello"]
        try:
            sql(first, "ALTER SYSTEM SET default_transaction_read_only = on")
            sql(first, "SELECT pg_reload_conf()")
            await until(
                lambda: asyncio.to_thread(
                    sql, first, "SELECT WHERE current_setting('transaction_read_only')::bool"
                )
            )
            if then == "loop":
                await chat(db.session("a"))
            elif then == "own statement":
                await db.query("CREATE TABLE mine ()")
            assert (await history(db.session("a")))[0] == "new"
        finally:
            sql(first, "ALTER SYSTEM RESET default_transaction_read_only")
            shaky_server.stop()
            shaky_server.start()


@pytest.fixture
def limited(server, url):
    """The URL of a role that may have two connections."""
    name = url.rpartition("/")[2]
    sql(url, f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 2")
    sql(url, f"GRANT ALL ON SCHEMA public TO {name}")
    return url.replace("//nessi:", f"//{name}:")


@postgres
async def test_under_a_connection_limit_no_result_and_no_lease_is_lost(limited):
    everyone = asyncio.Barrier(40)

    async def pay():
        await everyone.wait()
        return "receipt"

    async with Postgres(limited, lease=1) as db, asyncio.timeout(60):
        await asyncio.gather(*(payer(pay).run("Pay.", store=db.session(str(id))) for id in range(40)))
        assert [await history(db.session(str(id))) for id in range(40)] == [PAID] * 40
        async with db.session("0").claim():
            [(end,)] = await db.query("SELECT max(held_until) FROM nessi_sessions")
            await until(lambda: db.query("SELECT FROM nessi_sessions WHERE held_until > $1", end))


@postgres
async def test_a_newcomer_gets_a_connection_that_another_no_longer_needs(limited, monkeypatch):
    monkeypatch.setattr("nessi.stores._workers._SURPLUS_SECONDS", 0.3)
    async with Postgres(limited, connections=2) as db, Postgres(limited) as newcomer:
        await db.sessions()
        await asyncio.gather(*(db.query("SELECT pg_sleep(0.1)") for _ in range(4)))
        assert (await chat(newcomer.session("a"))).text == "Hello"


@postgres
@pytest.mark.parametrize(
    "marker", [b"call_started", b"call_finished", b"excluded.holder", b"holder = NULL", b"rewound"]
)
async def test_a_commit_whose_reply_is_lost_counts_once(server, url, marker):
    relay = Relay(server)
    async with relay.before(url) as relayed, Postgres(relayed) as db:
        relay.marker, store = marker, db.session("a")
        await payer(lambda: "receipt").run("Pay.", store=store)
        await store.rewind((await chat(store)).loop_id)
        assert await history(store) == PAID
        assert not await store.is_claimed()
    assert len(relay.lost) == 1
    assert sql(url, "SELECT count(*) FROM nessi_records WHERE body LIKE '%call_started%'") == [(1,)]


@postgres
@both_ways
async def test_a_statement_of_ones_own_is_sent_once_unless_it_is_idempotent(server, url, way):
    relay = Relay(server)
    async with relay.before(url) as relayed, opened(way, relayed) as db:
        await db.query("CREATE TABLE payments (euros int)")
        relay.marker = b"INTO payments"
        with pytest.raises(nessi.StoreError, match="may or may not have run"):
            await db.query("INSERT INTO payments VALUES (5)")
        relay.marker = b"FROM payments"
        assert await db.query("SELECT * FROM payments", idempotent=True) == [(5,)]
    assert len(relay.lost) == 2


@postgres
@both_ways
async def test_a_statement_of_ones_own_is_not_spent_on_a_connection_that_died_while_idle(url, way):
    async with opened(way, url) as db:
        await db.query("CREATE TABLE payments (euros int)")
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        sql(url, f"SELECT pg_terminate_backend(pid, 5000) {others}")
        await db.query("INSERT INTO payments VALUES (5)")
    assert sql(url, "SELECT * FROM payments") == [(5,)]


async def test_a_result_waits_for_a_locked_file_while_reads_go_on(tmp_path):
    path, locked = tmp_path / "chats.db", threading.Event()
    with closing(sqlite3.connect(path, check_same_thread=False)) as other:

        def pay():
            other.execute("BEGIN IMMEDIATE")
            locked.set()
            return "receipt"

        async with SQLite(path) as db, SQLite(path, timeout=0.1) as hasty:
            loop = asyncio.create_task(payer(pay).run("Pay.", store=db.session("a")).result())
            await asyncio.to_thread(locked.wait)
            with pytest.raises(nessi.LoopError, match=r"0\.1 seconds.*locked"):
                await chat(hasty.session("b"))
            assert await history(db.session("a")) == ["Pay.", ""]
            other.rollback()
            await loop
            assert await history(db.session("a")) == PAID
