"""Real processes that race, die, fork and freeze."""

import signal
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

import nessi
from nessi.stores import Postgres
from nessi.testing import Scripted
from tests.stores.support import chat, history, lapsed, python, sql, until
from tests.support.outside import ROOT


async def race(program, *arguments):
    """What eight processes say after they were let go at once."""
    async with AsyncExitStack() as stack:
        children = [await stack.enter_async_context(python(program, *arguments)) for _ in range(8)]
        assert [await child.line() for child in children] == ["ready"] * 8
        for child in children:
            child.tell()
        return [line for child in children for line in await child.rest()]


async def test_processes_create_the_tables_at_once(db, place):
    program = """
        store, agent = connect().session(str(os.getpid())), nessi.Agent(Scripted("Hello"))
        say("ready"), hear()
        say(nessi.wait(agent.run("Hi", store=store)).text)
    """
    assert await race(program, place) == ["Hello"] * 8
    assert len(await db.sessions()) == 8
    assert sql(place, "SELECT * FROM nessi_format") == [(2,)]


@pytest.mark.parametrize("claims", ["with claims", "by the conditional append alone"])
async def test_processes_racing_to_approve_a_call_run_it_once(db, place, claims):
    @nessi.tool(needs_approval=True)
    def pay():
        raise AssertionError("It was not approved.")

    await nessi.Agent(Scripted(Scripted.call("pay")), tools=[pay]).run("Pay.", store=db.session("a"))
    program = """
        import contextlib, logging
        logging.disable()

        @nessi.tool(needs_approval=True)
        def pay():
            say("paid")
            return "receipt"

        store = connect().session("a")
        if sys.argv[2] != "with claims":
            store.claim = contextlib.nullcontext
        loop = nessi.Agent(Scripted("Done."), tools=[pay]).run(store=store)
        loop.push(nessi.ApprovalResponse(nessi.wait(store.state()).pending[0].call_id, True))
        say("ready"), hear()
        try:
            say(nessi.wait(loop).text)
        except (nessi.SessionBusy, nessi.LoopError) as error:
            say("lost" if "Another" in str(error) else error)
    """
    said = await race(program, place, claims)
    assert set(said) <= {"paid", "Done.", "lost"}
    assert "Done." in said
    assert said.count("paid") == 1
    if claims == "with claims":
        assert await history(db.session("a")) == ["Pay.", "", "receipt", "Done."]
    else:  # a rival takes the running call for one that crashed
        assert (await history(db.session("a")))[2] in ("receipt", "not_returned")


HOLDER = """
    import logging
    logging.disable()

    def ship():
        say("shipping")
        return "shipped"

    @nessi.tool(idempotent="idempotent" in sys.argv)
    async def pay(ctx: nessi.ToolContext):
        if "fork" in sys.argv and not os.fork():
            say(ctx.idempotency_key), hear()
            os._exit(0)
        if "fork" in sys.argv:
            await asyncio.Event().wait()
        say(ctx.idempotency_key), hear()  # which blocks the event loop
        return "receipt"

    agent = nessi.Agent(Scripted([Scripted.call("pay"), Scripted.call("ship")], "Done."), tools=[pay, ship])
    store = connect(lease=float(sys.argv[2])).session("a")
    try:
        say(asyncio.run(agent.run("Pay.", store=store).result()).text)
    except nessi.LoopError as error:
        say(error)
"""


async def resume(store, idempotent=False):
    """Returns the idempotency keys with which `pay` ran."""
    keys = []

    @nessi.tool(idempotent=idempotent)
    def pay(ctx: nessi.ToolContext):
        keys.append(ctx.idempotency_key)
        return "second receipt"

    def ship():
        return "shipped"

    await nessi.Agent(Scripted("Resumed."), tools=[pay, ship]).run(store=store)
    return keys


@pytest.mark.parametrize("how", ["plain", "idempotent", "fork"])
async def test_after_a_kill_a_started_call_runs_again_only_if_idempotent(db, place, how):
    store = db.session("a")
    async with python(HOLDER, place, "1", how) as holder:
        key = await holder.line()
        holder.process.kill()

        async def has_died():
            return holder.process.returncode is not None

        await until(has_died)
        if isinstance(db, Postgres):
            await lapsed(store)
        # The holder's child, if it has one, lives until this block ends.
        assert await resume(store, how == "idempotent") == ([key] if how == "idempotent" else [])
    result = "second receipt" if how == "idempotent" else "not_returned"
    assert await history(store) == ["Pay.", "", result, "shipped", "Resumed."]


async def test_a_live_holder_is_not_displaced_though_its_event_loop_is_blocked(db, place):
    store = db.session("a")
    async with python(HOLDER, place, "3") as holder:
        await holder.line()
        if isinstance(db, Postgres):
            [(first_end,)] = await db.query("SELECT held_until FROM nessi_sessions")
            await until(lambda: db.query("SELECT WHERE now() > $1", first_end))
        assert (await store.state()).running
        with pytest.raises(nessi.SessionBusy):
            await chat(store)
        with pytest.raises(nessi.SessionBusy):
            await db.delete("a")
        await chat(db.session("b"))
        holder.tell()
        assert await holder.rest() == ["shipping", "Done."]
    assert await history(store) == ["Pay.", "", "receipt", "shipped", "Done."]


@pytest.mark.postgres
@pytest.mark.parametrize("successor", ["has finished", "has only claimed", "has claimed and left"])
async def test_a_frozen_holder_that_was_replaced_writes_and_starts_nothing(server, successor):
    url = server.new_database()
    async with Postgres(url) as db, python(HOLDER, url, "1") as holder, AsyncExitStack() as claim:
        store = db.session("a")
        await holder.line()
        holder.process.send_signal(signal.SIGSTOP)
        await lapsed(store)
        if successor == "has finished":
            assert await resume(store) == []
        else:
            await claim.enter_async_context(store.claim())
        if successor == "has claimed and left":
            await claim.aclose()
        before = await store.load(0)
        holder.process.send_signal(signal.SIGCONT)
        holder.tell()
        [complaint] = await holder.rest()
        assert "Another" in complaint
        assert await store.load(0) == before
        assert await store.is_claimed() == (successor == "has only claimed")


async def test_a_forked_child_and_its_parent_both_go_on_with_one_object(db, place):
    program = """
        db, agent = connect(), nessi.Agent(Scripted("Hello", repeat=True))
        def chat(id):
            asyncio.run(agent.run("Hi", store=db.session(id)).result())

        chat("parent")
        (child_spoke, speak), (parent_closed, close) = os.pipe(), os.pipe()
        if not os.fork():
            chat("child"), os.write(speak, b"x"), os.read(parent_closed, 1), chat("child")
            os._exit(0)
        os.read(child_spoke, 1), chat("parent"), asyncio.run(db.aclose()), os.write(close, b"x")
        say(os.wait()[1])
    """
    async with python(program, place) as child:
        assert await child.rest() == ["0"]
    assert await history(db.session("parent")) == await history(db.session("child")) == ["Hi", "Hello"] * 2


def crash(*options):
    command = [sys.executable, ROOT / "benchmarks/crash.py", "--kills", "25", *options]
    run = subprocess.run(command, capture_output=True, text=True)
    lines = (line.strip().split(": ") for line in run.stdout.splitlines()[1:])
    return run, {name: int(count) for name, count in lines}


def test_kills_at_random_moments_start_nothing_twice_and_lose_nothing(place):
    run, figures = crash("--store", "postgres" if "://" in place else "sqlite")
    assert run.returncode == 0, run.stdout + run.stderr
    assert figures["loops cut off"] >= 25
    assert figures["calls closed as not_returned"] > 0


def test_kills_in_a_team_start_nothing_twice_or_unapproved_and_lose_nothing(place):
    run, figures = crash("--team", "--store", "postgres" if "://" in place else "sqlite")
    assert run.returncode == 0, run.stdout + run.stderr
    assert figures["loops cut off"] >= 25
    assert figures["approvals"] > 0


@pytest.mark.parametrize("mode", [[], ["--team"]])
def test_the_crash_check_notices_a_double_start(mode):
    run, figures = crash("--store", "sqlite", "--sabotage", *mode)
    assert run.returncode == 1
    assert figures["double starts"] > 0
