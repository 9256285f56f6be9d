"""`db.pending()` says what each conversation's `state().pending` says."""

import asyncio
import random
from contextlib import nullcontext

import pytest

import nessi
from nessi.records import Answered
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from tests.stores.histories import Actor
from tests.stores.support import chat, put_sample, python, sql
from tests.stores.test_processes import race

SAMPLE = "sample/é"


async def ask(store, approver=None, **args):
    @nessi.tool(needs_approval=True, approver=approver)
    def pay(note: str = ""):
        return "paid"

    agent = nessi.Agent(Scripted(Scripted.call("pay", **args), "Done."), tools=[pay])
    return agent, (await agent.run("Pay.", store=store)).pending


async def listed(db, **options):
    return [(each.session, each.request) for each in await db.pending(**options)]


async def test_requests_are_listed_oldest_first_by_prefix_and_approver(db):
    odd, long = "é\0\x1f=\\", "x" * 5000
    approvers = {"b/1": "boss", "a/é": odd, "a/2": None, "a/3": "boss", "c": "", "d": long}
    asked = {id: (await ask(db.session(id), who, note=odd))[1][0] for id, who in approvers.items()}
    await chat(db.session("a/4"))
    assert await listed(db) == list(asked.items())
    for options, ids in [
        ({"prefix": "a/"}, ["a/é", "a/2", "a/3"]),
        ({"approver": "boss"}, ["b/1", "a/3"]),
        ({"approver": "boss", "prefix": "a"}, ["a/3"]),
        ({"approver": odd, "limit": 1}, ["a/é"]),
        ({"approver": ""}, ["c"]),
        ({"approver": long}, ["d"]),
        ({"approver": long + "y"}, []),
        ({"limit": 2}, ["b/1", "a/é"]),
        ({"limit": 0}, []),
    ]:
        assert await listed(db, **options) == [(id, asked[id]) for id in ids]
    await db.delete("b/1")
    assert [id for id, _ in await listed(db, approver="boss")] == ["a/3"]


@pytest.mark.parametrize("options", [{"limit": -1}, {"limit": "5"}, {"approver": 5}, {"prefix": None}])
async def test_bad_options_are_refused(db, options):
    with pytest.raises((TypeError, ValueError), match=r"limit|approver|string"):
        await db.pending(**options)


@pytest.mark.parametrize("seed", range(3))
async def test_it_agrees_with_the_conversation_after_any_loop(db, seed):
    actor, seen = Actor(seed), 0
    for _ in range(40):
        await actor.step(db.session("a"))
        pending = (await db.session("a").state()).pending
        assert await listed(db) == [("a", each) for each in pending]
        seen += len(pending)
    assert seen


@pytest.mark.parametrize("seed", range(4))
async def test_it_agrees_after_any_append_by_any_writer(db, place, seed):
    actor, source, chance = Actor(seed), nessi.MemoryStore(), random.Random(seed)
    for _ in range(25):
        await actor.step(source)
    records, copy, store, length = await source.load(0), nessi.MemoryStore(), db.session("a"), 0
    async with store.claim() if seed % 2 else nullcontext():
        while some := records[length : length + chance.choice([1, 1, 1, 2, 5])]:
            await copy.append(some, length)
            if length and chance.random() < 0.15:
                append_as_0_1(place, "a", some, length)
            else:
                await chance.choice([store, store, store, db.session("a")]).append(some, length)
            length += len(some)
            if chance.random() < 0.7:
                assert await listed(db) == [("a", each) for each in (await copy.state()).pending]


def append_as_0_1(place, id, records, length):
    for position, record in enumerate(records, length):
        body = nessi.to_json(record).replace("'", "''")
        sql(place, f"INSERT INTO nessi_records VALUES ('{id}', {position}, '{body}')")
    sql(place, f"UPDATE nessi_sessions SET length = length + {len(records)} WHERE id = '{id}'")


async def test_a_refused_append_changes_nothing(db):
    store = db.session("a")
    _, [request] = await ask(store)
    answer = Answered(request.call_id, nessi.ApprovalResponse(request.call_id, True))
    length = len(await store.load(0))
    for wrong in (0, length - 1, length + 1):
        with pytest.raises(nessi.StoreConflict):
            await store.append([answer], wrong)
    assert await listed(db) == [("a", request)]


async def test_processes_migrate_format_1_at_once_and_list_its_requests(db, place):
    put_sample(place, 1)
    program = """
        db = connect()
        say("ready"), hear()
        say([each.request.args for each in nessi.wait(db.pending())])
    """
    assert await race(program, place) == ["[{'amount': 7}]"] * 8
    assert sql(place, "SELECT count(*) FROM nessi_pending") == [(1,)]
    assert sql(place, "SELECT max(version) FROM nessi_format") == [(2,)]
    assert [each.title for each in await db.sessions(titles=True)] == ["Hi"]


async def test_a_damaged_conversation_does_not_hide_the_others(db, place, caplog):
    _, [request] = await ask(db.session("a"))
    await ask(db.session("b"))
    sql(place, "UPDATE nessi_records SET body = '\"asked\"' WHERE session = 'b' AND position = 3")
    sql(place, "UPDATE nessi_sessions SET indexed_length = 0")
    assert await listed(db) == [("a", request)]
    assert "Record 3 of the conversation 'b' is damaged" in caplog.text
    assert [each.title for each in await db.sessions(titles=True)] == ["", "Pay."]


async def test_a_read_only_file_of_format_1_is_read_as_it_is(tmp_path):
    put_sample(str(path := tmp_path / "chats.db"), 1)
    before = path.read_bytes()
    async with SQLite(path, read_only=True) as db:
        assert await listed(db) == [(SAMPLE, *(await db.session(SAMPLE).state()).pending)]
        assert await listed(db, approver="boss") == []
        assert [each.title for each in await db.sessions(titles=True)] == ["Hi"]
    assert path.read_bytes() == before


@pytest.mark.postgres
async def test_a_role_that_cannot_migrate_reads_and_writes_once_the_owner_has_connected(url):
    put_sample(url, 1)
    sql(url, "CREATE ROLE clerk LOGIN PASSWORD 'p'; GRANT ALL ON ALL TABLES IN SCHEMA public TO clerk")
    async with Postgres(f"{url}?user=clerk&password=p") as db, Postgres(url) as owner:
        assert await listed(db) == [(SAMPLE, *(await db.session(SAMPLE).state()).pending)]
        assert [each.title for each in await db.sessions(titles=True)] == ["Hi"]
        with pytest.raises(nessi.LoopError, match="role that owns the tables"):
            await chat(db.session("a"))
        await owner.sessions()
        await ask(db.session("a"))
        assert [id for id, _ in await listed(db)] == [SAMPLE, "a"]


async def test_listing_while_loops_answer_leaves_the_index_right(db, place):
    agents = {id: await ask(db.session(id)) for id in map(str, range(20))}
    sql(place, "UPDATE nessi_sessions SET indexed_length = 0")

    async def answer(id, agent, pending):
        loop = agent.run(store=db.session(id))
        loop.push(nessi.ApprovalResponse(pending[0].call_id, True))
        await loop

    await asyncio.gather(*(step for id in agents for step in (answer(id, *agents[id]), db.pending(id))))
    assert await db.pending() == []


TWO_LEVELS = """
    class Lines(nessi.Store):
        async def load(self, after):
            with open(place) as file:
                return [nessi.from_json(line, nessi.Record) for line in file][after:]

        async def append(self, records, expected_length):
            if len(await self.load(0)) != expected_length:
                raise nessi.StoreConflict("The log has another length.")
            with open(place, "a") as file:
                file.writelines(nessi.to_json(record) + "\\n" for record in records)

    @nessi.tool(needs_approval=True, approver="manager")
    def refund(euros: int):
        say("paid", euros)

    def agent(id, tool, **args):
        def model(request):
            say("request by", id)
            return "Done." if len(request.messages) > 1 else Scripted.call(tool.name, **args)

        return nessi.Agent(Scripted(model, repeat=True), agent_id=id, tools=[tool])

    async def main():
        clerk = agent("clerk", refund, euros=500)
        desk = agent("desk", agent("billing", clerk.as_tool(), task="Pay.").as_tool(), task="Refund.")
        is_file = place.endswith(".jsonl")
        store = Lines() if is_file else connect().session("a")
        if not await store.load(0):
            return say((await desk.run("My kettle broke.", store=store)).reason)
        [request] = (await store.state()).pending
        if not is_file:
            assert [each.request for each in await connect().pending(approver="manager")] == [request]
        loop = desk.run(store=store)
        loop.push(nessi.ApprovalResponse(request.call_id, True, args={"euros": 120}, by="kim"))
        say((await loop).reason, len(request.via), *[each.answer.by for each in await store.approvals()])

    asyncio.run(main())
"""


async def answer_two_levels_down(place):
    async with python(TWO_LEVELS, place) as first:
        assert await first.rest() == ["request by desk", "request by billing", "request by clerk", "paused"]
    async with python(TWO_LEVELS, place) as second:
        return await second.rest()


RESUMED = ["paid 120", "request by clerk", "request by billing", "request by desk", "stop 2 kim"]


async def test_an_approval_two_levels_down_is_answered_from_a_new_process(db, place):
    assert await answer_two_levels_down(place) == RESUMED
    assert await db.pending() == []


async def test_it_is_also_answered_on_a_store_with_two_methods(tmp_path):
    (path := tmp_path / "log.jsonl").touch()
    assert await answer_two_levels_down(str(path)) == RESUMED
