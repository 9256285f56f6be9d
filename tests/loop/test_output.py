"""Typed output on an ordinary loop, with prompts, tool choice and tools that end a loop."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

import nessi
from nessi import ai
from nessi.stores import SQLite
from nessi.testing import Scripted
from tests.support.loops import ListStore, agent_of, call, story
from tests.support.outside import live_url

submit = lambda **args: Scripted.call("submit_result", **args)  # noqa: E731


class Receipt(BaseModel):
    order: str
    euros: Decimal


async def look() -> str:
    return "A7"


async def events_of(loop):
    return [event async for event in loop]


def partials(events):
    return [event.partial for event in events if event.type == "output_delta"]


async def test_a_typed_answer_waits_for_approval_across_a_restart_fails_its_check_and_arrives_corrected(
    tmp_path,
):
    paid, checked = [], []

    @nessi.tool(needs_approval=True)
    async def refund(order: str) -> None:
        paid.append(order)

    async def known_order(ctx, receipt):
        checked.append(receipt.order)
        return None if receipt.order in ctx.deps else f"There is no order {receipt.order}."

    def shop(*replies):
        return agent_of(*replies, tools=[refund], output=Receipt, check=known_order)

    async with SQLite(tmp_path / "db") as db:
        paused = (
            await events_of(
                shop(call("refund", order="A7")).run("Refund.", store=db.session("s"), on_request="pause")
            )
        )[-1]
    assert (paused.reason, paused.output, paid) == ("paused", None, [])
    async with SQLite(tmp_path / "db") as db:
        agent, store = shop(submit(order="B 9", euros=5), submit(order="A7", euros=5)), db.session("s")
        (loop := agent.run(store=store, deps={"A7"})).push(nessi.ApprovalResponse("c1", True))
        events = await events_of(loop)
        replayed, messages = await shop().run(store=store), await store.messages()
    assert events[-1].output == replayed.output == Receipt(order="A7", euros=5)
    assert partials(events) == [{"order": "B"}, {"order": "B 9", "euros": 5}, {"order": "A7", "euros": 5}]
    assert (paid, checked, events[-1].error) == (["A7"], ["B 9", "A7"], None)
    assert "There is no order B 9" in agent.provider.requests[1].messages[-1].text
    assert [each.correction for each in messages if each.role == "user"] == [False, True]
    assert "steer_applied" not in [event.type for event in events]
    assert nessi.from_json(nessi.to_json(events[-1]), nessi.Event).output == {"order": "A7", "euros": "5"}


async def test_sql_is_checked_against_a_database_and_sent_back():
    @dataclass
    class Query:
        sql: str

    def runs(ctx, query):
        try:
            ctx.deps.execute(f"EXPLAIN {query.sql}")
        except sqlite3.Error as error:
            return str(error)

    agent = agent_of('{"sql": "SELECT nme FROM boats"}', '{"sql": "SELECT name FROM boats"}')
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE boats (name)")
        result = await agent.structured("All names.", output=Query, check=runs, deps=db)
    assert (result.output.sql, result.meta.mode) == ("SELECT name FROM boats", "repair")
    assert "no such column: nme" in agent.provider.requests[1].messages[-1].text


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("form", ['{"value": %s}', "Here:\n```json\n%s\n```\nEnjoy."])
async def test_a_list_is_shown_row_by_row(native, form):
    rows = [{"name": name} for name in ("Orca", "Sei", "Fin")]
    text = form % ", ".join(map(nessi.to_json, rows)).join("[]")
    events = await events_of(
        nessi.Agent(Scripted(text, native_formats=native)).run("?", output=list[dict[str, str]])
    )
    assert [each for each in partials(events) if each] == [rows[:1], rows[:2], rows] and events[
        -1
    ].output == rows


async def test_the_updates_of_a_long_value_hold_a_bounded_multiple_of_it():
    rows = list(range(20_000))
    events = await events_of(agent_of(str(rows), output=list[int]).run("?"))
    sizes = [len(each) for each in partials(events)]
    assert len(sizes) > 100 and sizes[-1] == len(rows) and sum(sizes) < 200 * len(rows)


class Flight(BaseModel):
    number: str
    day: date


class NoFlightFound(BaseModel):
    pass


@dataclass
class Nothing:
    why: str = "none"


class Empty(TypedDict):
    pass


class Trip(BaseModel):
    legs: list[Flight | NoFlightFound] = Field(alias="Legs")


GOOD, BAD = '{"number": "X1", "day": "2027-02-03"}', '{"number": "X1", "day": "soon"}'
FLIGHT = Flight(number="X1", day=date(2027, 2, 3))


@pytest.mark.parametrize(
    ("output", "form", "value"),
    [
        *[(Flight | other, '{"value": %s}', FLIGHT) for other in (NoFlightFound, Nothing, Empty)],
        (Trip, '{"Legs": [{}, %s]}', Trip(Legs=[NoFlightFound(), FLIGHT])),
    ],
)
async def test_a_faulty_value_does_not_pass_as_nothing_found(output, form, value):
    agent = agent_of(form % BAD, form % GOOD, output=output)
    assert (await agent.run("?")).output == value
    assert "day" in agent.provider.requests[1].messages[-1].text


async def test_nothing_found_is_a_value():
    assert (await agent_of('{"value": {}}').run("?", output=Flight | NoFlightFound)).output == NoFlightFound()


@pytest.mark.parametrize("retries", [0, 1, 3])
@pytest.mark.parametrize("tools", [[], [look]])
async def test_invalid_output_ends_after_its_corrections_and_the_same_id_tries_afresh(retries, tools):
    checked, store = [], ListStore()
    say = (
        (lambda order: submit(order=order, euros=1))
        if tools
        else lambda order: f'{{"order": "{order}", "euros": 1}}'
    )

    def check(ctx, receipt):
        checked.append(receipt.order)
        return None if receipt.order == "A7" else "No."

    replies = [*[say("B9")] * (2 * retries + 1), say("A7")]
    agent = agent_of(*replies, tools=tools, output=Receipt, check=check, output_retries=retries)
    with pytest.raises(nessi.LoopError) as raised:
        await agent.run("Go", store=store, loop_id="job")
    assert (raised.value.result.error.reason, len(agent.provider.requests)) == ("invalid_output", retries + 1)
    assert (await agent.run("Go", store=store, loop_id="job")).output.order == "A7"
    assert len(checked) == len(replies)


async def test_a_correction_does_not_restart_max_turns():
    agent = agent_of(*["No"] * 3, output=Receipt, output_retries=9, max_turns=3)
    assert (await events_of(agent.run("Go")))[-1].reason == "max_turns"


async def test_a_check_that_raises_runs_again_on_resume_without_a_request():
    verdicts, store = [None, False], nessi.MemoryStore()
    agent = agent_of("[1]", output=list[int], check=lambda ctx, value: verdicts.pop())
    error = (await events_of(agent.run("Go", store=store)))[-1].error
    assert (error.kind, error.reason) == ("runtime_error", "check")
    assert (await agent.run(store=store)).output == [1]


async def test_a_replay_with_another_type_is_an_error():
    agent, store = agent_of("[1]"), nessi.MemoryStore()
    await agent.run("Go", store=store, output=list[int])
    assert (await agent.run(store=store)).output == [1] == (await store.loops())[0].output
    with pytest.raises(nessi.LoopError, match="does not fit"):
        await agent.run(store=store, output=Receipt)


async def test_a_decimal_keeps_its_digits():
    end = await agent_of('{"order": "A", "euros": 12345678901234567.89}').run("?", output=Receipt)
    assert end.output.euros == Decimal("12345678901234567.89")


async def test_a_type_can_travel_as_a_schema():
    format = nessi.from_json(nessi.to_json(nessi.output_format(list[Flight])), ai.ResponseFormat)
    end = await agent_of('[{"number": 1}]', f"[{GOOD}]").run("?", output=format)
    assert nessi.output_value(list[Flight], end.output) == [FLIGHT]


async def test_a_forced_first_tool_and_a_prompt_that_names_the_user():
    agent = agent_of(
        call("look"),
        "Done.",
        tools=[look],
        tool_choice="look",
        system_prompt=lambda ctx: f"{ctx.deps} {ctx.turn_index}",
    )
    await agent.run("Go", deps="Ada")
    sent = [(each.tool_choice, each.system_prompt) for each in agent.provider.requests]
    assert sent == [("look", "Ada 0"), (None, "Ada 1")]
    with pytest.raises(ValueError, match="the tools are: look"):
        agent.run("Go", tool_choice="lok")


async def test_a_tool_ends_the_loop_after_its_turn_if_it_succeeds():
    @nessi.tool(ends_loop=True)
    async def settle(order: str) -> Receipt:
        return Receipt(order=order, euros=2)

    agent, store = (
        agent_of(call("settle"), [call("settle", "a", order="A7"), call("look", "b")], tools=[settle, look]),
        ListStore(),
    )
    events = await events_of(agent.run("Go", store=store))
    assert story(events)[-3:] == ['end b "A7"', "turn_end", "loop_end stop"]
    assert events[-1].output == (await agent.run(store=store)).output == Receipt(order="A7", euros=2)


class Person(BaseModel):
    name: str
    city: Literal["Paris", "Rome"]


@pytest.mark.live
@pytest.mark.timeout(600)
@pytest.mark.parametrize("server", ["llama", "ollama"])
async def test_native_output_streams_from_a_real_server(server):
    url = live_url(server)
    provider = (
        ai.ollama("smollm2", base_url=url)
        if server == "ollama"
        else ai.openai_compatible("smollm2", base_url=f"{url}/v1")
    )
    events = await events_of(
        nessi.Agent(provider, max_output_tokens=80, temperature=0, output=Person).run("Ada lives in Rome.")
    )
    assert len(partials(events)) > 1 and Person(**partials(events)[-1]) == events[-1].output
