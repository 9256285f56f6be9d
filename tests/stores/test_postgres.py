import asyncio
import socket
import traceback

import psycopg
import pytest

import nessi
from nessi.stores import Postgres
from nessi.testing import Scripted
from tests.stores.support import both_ways, chat, history, notes, opened, python, sql, until
from tests.support.postgres import PASSWORD

pytestmark = pytest.mark.postgres


@pytest.fixture
def place(url):
    return url


async def test_many_running_loops_share_one_connection(place):
    everyone = asyncio.Barrier(50)

    async def answer(request):
        await everyone.wait()
        return "Hello"

    async with Postgres(place, connections=1) as db:
        ends = await asyncio.gather(*(chat(db.session(str(id)), answer=answer) for id in range(50)))
        assert {end.text for end in ends} == {"Hello"}
        assert len(sql(place, "SELECT FROM pg_stat_activity WHERE datname = current_database()")) <= 3


async def test_a_lease_lasts_under_fifteen_seconds(db):
    async with db.session("a").claim():
        [(left,)] = await db.query("SELECT held_until - now() FROM nessi_sessions")
    assert 0 < left.total_seconds() < 15


@both_ways
async def test_a_lease_is_renewed(place, way):
    async with opened(way, place, lease=1) as db, db.session("a").claim():
        [(end,)] = await db.query("SELECT held_until FROM nessi_sessions")
        await until(lambda: db.query("SELECT FROM nessi_sessions WHERE held_until > $1", end))


async def test_a_caller_that_is_cancelled_while_it_claims_leaves_no_claim(place):
    async with Postgres(place, connections=1, lease=600) as db:
        await chat(db.session("a"))
        deleting = asyncio.create_task(db.delete("a"))
        await asyncio.sleep(0)
        deleting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await deleting
        assert not await db.session("a").is_claimed()


async def test_a_claim_that_waits_for_a_rival_does_not_trust_the_cache(db, place):
    await chat(db.session("a"), "Secret")
    provider = Scripted("Hello")
    with psycopg.connect(place) as rival:  # it makes another conversation of the same length
        rival.execute("UPDATE nessi_sessions SET updated_at = now()")
        for change in (("Secret", "Public"), ('"writer":"', '"writer":"x')):
            rival.execute("UPDATE nessi_records SET body = replace(body, %s, %s)", change)
        loop = asyncio.ensure_future(nessi.Agent(provider).run("Hi", store=db.session("a")))
        waiting = (
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        await until(lambda: db.query(waiting))
    await loop
    assert [each.text for each in provider.requests[0].messages] == ["Public", "Hello", "Hi"]


async def test_a_holder_whose_lease_ran_out_goes_on_if_nobody_took_over(db):
    store = db.session("a")
    async with store.claim():
        await db.query("UPDATE nessi_sessions SET held_until = now() - interval '1 hour'")
        await store.append(notes("x"), 0)
    assert await history(store) == ["x"]


@both_ways
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (["SELEC 1"], 'syntax error at or near "SELEC"'),
        (["SELECT * FROM absent"], '"absent" does not exist'),
        (["INSERT INTO nessi_format VALUES (2)"], "duplicate key"),
        (["SELECT $1", object()], "cannot adapt type 'object'"),
        (["SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(5)"], "canceling statement"),
        (["BEGIN"], "BEGIN and SET cannot be used"),
        (["SET search_path = elsewhere"], "BEGIN and SET cannot be used"),
    ],
)
async def test_a_wrong_statement_gives_its_own_error_and_harms_no_loop(server, place, way, statement, cause):
    async with opened(way, place) as db:
        with pytest.raises(nessi.StoreError, match=cause) as caught:
            await db.query(*statement)
        await chat(db.session("a"))
        assert sql(place, "SELECT length FROM nessi_sessions") == [(3,)]
    assert server.host not in str(caught.value)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql:///app@eu?user=worker@project.iam&password=a@b&host={host}&port={port}",
        "postgres://{host}:{port}/app@eu?user=worker@project.iam&password=a@b",
        "postgresql://worker%40project.iam:a%40b@{host}:{port},{host}:{port}/app%40eu?application_name=me@here",
        "host={host} port={port} dbname=app@eu user=worker@project.iam password='a@b'",
    ],
)
async def test_whatever_libpq_takes_is_taken(server, form):
    if not sql(server.url(), "SELECT FROM pg_database WHERE datname = 'app@eu'"):
        sql(server.url(), """CREATE ROLE "worker@project.iam" LOGIN PASSWORD 'a@b'""")
        sql(server.url(), 'CREATE DATABASE "app@eu" OWNER "worker@project.iam"')
    async with Postgres(form.format(host=server.host, port=server.port)) as db:
        assert await db.query("SELECT current_user::text") == [("worker@project.iam",)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://nessi:sesame@{address}/postgres", "password authentication failed"),
        ("postgresql://nessi:{password}@{address}/absent", '"absent" does not exist'),
        ("postgresql://nessi:sesame@127.0.0.1:{closed}/postgres", "Connection refused"),
        ("host=127.0.0.1 port={closed} password=sesame", "Connection refused"),
        ("postgresql://nessi:open@sesame@{address}/postgres", "%40 for @"),
        ("postgresql://nessi:sesame/sesame@{address}/postgres", "%2F for /"),
        ("postgresql://127.0.0.1:{closed}/sesame@{address}/postgres", "%2F for /"),
        ("postgresql://nessi:sesame%zz@{address}/postgres", "%25 for %"),
        ("postgresql+psycopg://nessi:sesame@{address}/postgres", "Its form is postgresql://"),
        ("host=127.0.0.1 password=open sesame", "Its form is"),
    ],
)
async def test_errors_name_the_cause_and_never_the_password(server, url, cause, monkeypatch):
    monkeypatch.setattr("nessi.stores._psycopg._FIRST_CONTACT_SECONDS", 0.1)
    with socket.socket() as closed:
        closed.bind((server.host, 0))
        url = url.format(
            address=f"{server.host}:{server.port}", password=PASSWORD, closed=closed.getsockname()[1]
        )
        shown = ""
        with pytest.raises(nessi.StoreError, match=cause) as caught:
            async with Postgres(url) as db:
                shown = f"{db.session('a')!r} {db.session('a').key}"
                await db.sessions()
    shown += "".join(traceback.format_exception(caught.value))
    assert "sesame" not in shown
    assert PASSWORD not in shown


async def test_a_url_read_from_a_file_works(place):
    async with Postgres(f"\ufeff{place}\r\n") as db:
        assert await db.sessions() == []


async def test_a_database_that_cannot_hold_all_text_is_refused(server):
    async with Postgres(server.new_database("ENCODING 'LATIN1' TEMPLATE template0")) as db:
        with pytest.raises(nessi.StoreError, match="ENCODING 'UTF8'"):
            await db.sessions()


async def test_once_the_tables_exist_a_role_needs_no_right_to_create(db, place):
    sql(place, f"REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
    async with Postgres(place.replace("//nessi:", "//app:")) as modest:
        with pytest.raises(nessi.StoreError, match="permission denied for schema"):
            await modest.sessions()
        await db.sessions()
        sql(place, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app")
        assert (await chat(modest.session("a"))).text == "Hello"


async def test_schemas_keep_conversations_apart_and_a_pool_meets_its_url(db, place):
    sql(place, "CREATE SCHEMA tenant")
    async with Postgres(place + "?options=-csearch_path%3Dtenant") as tenant, opened("pool", place) as pooled:
        async with db.session("a").claim():
            await chat(tenant.session("a"))
            with pytest.raises(nessi.SessionBusy):
                await chat(pooled.session("a"))
        assert db.session("a").key != tenant.session("a").key
        assert await db.sessions() == []


async def test_without_the_extra_the_error_says_what_to_install():
    program = """
        sys.modules["psycopg"] = None
        try:
            connect()
        except ModuleNotFoundError as error:
            say(error)
    """
    async with python(program, "postgresql://127.0.0.1:1/none") as child:
        assert 'pip install ".[postgres]"' in await child.line()


def test_bad_arguments_are_refused(place):
    with pytest.raises(TypeError, match="URL or a psycopg AsyncConnectionPool, not NoneType"):
        Postgres(None)
    with pytest.raises(ValueError, match="lease"):
        Postgres(place, lease=0)
    with pytest.raises(ValueError, match="timeout"):
        Postgres(place, timeout=None)
    with pytest.raises(ValueError, match="connections"):
        Postgres(place, connections=0)
