"""Conversations that were stored in earlier releases keep opening whole."""

import json
from typing import get_args

import pytest

import nessi
from nessi.records import HandOver, Nested
from nessi.testing import Scripted
from tests.stores.support import history, put_sample
from tests.support.outside import ROOT

ID = "sample/é"


@pytest.mark.parametrize(("version", "later_kinds"), [(1, {HandOver, Nested}), (2, set())])
async def test_every_kind_of_record_is_read_with_all_its_fields_and_is_documented(
    db, place, version, later_kinds
):
    bodies = put_sample(place, version)
    records = await db.session(ID).load(0)
    inner = [record.record for record in records if isinstance(record, Nested)]
    kinds = {type(record) for record in [*records, *inner]}
    assert kinds == set(get_args(nessi.Record)) - later_kinds
    assert json.loads(nessi.to_json(records)) == bodies
    page = (ROOT / "docs/stored-format.md").read_text("utf-8")
    assert [word for body in bodies for word in (body["type"], *body) if f"`{word}`" not in page] == []


async def test_a_team_of_format_2_reads_the_same_and_goes_on(db, place):
    put_sample(place, 2)
    store = db.session(ID)
    [waiting] = await db.pending(approver="manager")
    assert (waiting.session, waiting.request.agent_id, waiting.request.args) == (ID, "clerk", {"euros": 7})
    assert (await store.state()).agent_id == "billing"
    [given] = await store.approvals()
    assert (given.request.args, given.answer.args, given.answer.by) == ({"euros": 500}, {"euros": 120}, "kim")
    assert [(loop.loop_id, loop.output) for loop in await store.loops()] == [
        ("first", "closed"),
        ("second", {"euros": 120}),
        ("fourth", None),
    ]
    paid = []

    @nessi.tool(needs_approval=True)
    def refund(euros: int):
        paid.append(euros)

    clerk, provider = nessi.Agent(Scripted("Paid."), agent_id="clerk", tools=[refund]), Scripted("Done.")
    billing = nessi.Agent(provider, agent_id="billing", tools=[clerk.as_tool()])
    loop = nessi.Agent(Scripted(), agent_id="triage", team=[billing]).run(store=store)
    loop.push(nessi.ApprovalResponse(waiting.request.call_id, True))
    assert ((await loop).text, paid, await db.pending()) == ("Done.", [7], [])
    assert "They met." in provider.requests[0].messages[0].text


async def test_a_conversation_of_format_1_reads_the_same_and_goes_on(db, place):
    put_sample(place, 1)
    store = db.session(ID)
    assert [info.id for info in await db.sessions()] == [ID]
    receipt = {"receipt": "r\0é", "scan": {"type": "file", "mediaType": "application/pdf", "attachment": 1}}
    before = [
        "Hi",
        "Hello",
        "Pay.",
        "",
        receipt,
        "Berlin",
        "unknown_tool",
        "Be brief.",
        "Paid.",
        "Again.",
        "",
    ]
    assert await history(store) == before
    assert [(loop.loop_id, loop.reason) for loop in await store.loops()] == [
        ("first", "stop"),
        ("third", "paused"),
    ]

    @nessi.tool(needs_approval=True)
    def pay(amount: int):
        return f"paid {amount}"

    provider = Scripted("Done.")
    loop = nessi.Agent(provider, tools=[pay]).run(store=store)
    loop.push(nessi.ApprovalResponse((await store.state()).pending[0].call_id, True))
    await loop
    assert await history(store) == [*before, "paid 7", "Done."]
    assert "They met." in provider.requests[0].messages[0].text
