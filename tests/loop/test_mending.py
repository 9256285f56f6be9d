"""A model's slip is mended if it has one meaning, and refused if it has none or several."""

from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, WithJsonSchema

import nessi
from nessi import ai
from nessi.stores import SQLite
from nessi.testing import Scripted


class Writes(ai.WritingProvider):
    """Makes one call with exactly this text, and then says that it is done."""

    name = model = "writes"

    def __init__(self, tool, text):
        self.tool, self.text = tool, text

    async def send(self, request, outlet):
        reply = outlet.begin(self, request)
        if len(request.messages) == 1:
            reply.write(reply.start("tool_call", "c1", self.tool), self.text)
        else:
            reply.write("text", "Done.")
        await outlet.flush()
        return outlet.finish()


class Boat(BaseModel):
    kind: Literal["boat"]
    size: int
    masts: int = 1


class Raft(BaseModel):
    kind: Literal["raft"]
    size: str


async def calls(name, text):
    seen = []

    def tide(
        ports: list[str],
        days: int = 3,
        note: str | None = "none given",
        unit: Literal["m", "ft"] = "m",
        exact: bool = False,
        craft: Boat | Raft | None = None,
        either: str | list[int] = "",
    ) -> str:
        given = {"days": days, "note": note, "unit": unit, "exact": exact, "craft": craft, "either": either}
        usual = dict(zip(given, tide.__defaults__, strict=True))
        seen.append({"ports": ports} | {key: value for key, value in given.items() if value != usual[key]})
        return "high"

    await nessi.Agent(Writes(name, text), tools=[tide]).run("When?")
    return seen


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (r'{"ports": "[\"Hull\"]"}', {}),
        (r'"{\"ports\": [\"Hull\"]}"', {}),
        (r'{"arguments": "{\"ports\": [\"Hull\"]}"}', {}),
        ('{"Ports": ["Hull"]}', {}),
        ('{"ports": ["Hull"], "days": null, "exact": "null"}', {}),
        ('{"ports": ["Hull"], "note": null}', {"note": None}),
        ('{"ports": ["Hull"], "note": "null", "either": "[1]"}', {"note": "null", "either": "[1]"}),
        ('{"ports": ["Hull"], "note": "a\nb"}', {"note": "a\nb"}),
        (
            '{"ports": ["Hull"], "unit": "FT ", "days": "5", "exact": "True"}',
            {"unit": "ft", "days": 5, "exact": True},
        ),
        ('{"ports": ["Hull"], "days": 12345678901234567891.0}', {"days": 12345678901234567891}),
        (
            r'{"ports": ["Hull"], "craft": "{\"kind\": \"boat\", \"size\": \"9\", \"masts\": null}"}',
            {"craft": Boat(kind="boat", size=9)},
        ),
        (
            '{"ports": ["Hull"], "craft": {"kind": "raft", "size": "9"}}',
            {"craft": Raft(kind="raft", size="9")},
        ),
    ],
)
async def test_arguments_with_one_meaning_reach_the_tool(text, meant):
    assert await calls("tide", text) == [{"ports": ["Hull"]} | meant]


@pytest.mark.parametrize(
    "text",
    [
        '{"ports": "Hull, Leith"}',
        r'{"ports": "[\"Hull\""}',
        '{"ports": null}',
        '{"ports": [null]}',
        '{"ports": [], "Ports": ["Hull"]}',
        '{"ports": [], "days": "1,000"}',
        '{"ports": [], "days": "NaN"}',
        '{"ports": [], "days": "1e999999999"}',
        '{"ports": [], "days": "2.5"}',
        '{"ports": [], "days": ""}',
        '{"ports": [], "unit": "feet"}',
        '{"ports": "' + "[" * 5000 + "]" * 5000 + '"}',
    ],
    ids=lambda text: text[:40],
)
async def test_unusable_arguments_are_not_guessed_at(text):
    assert await calls("tide", text) == []


@pytest.mark.parametrize(
    "name", ["functions.tide", "default_api:tide", " Tide\n", "functions.tide:0", "tide<|channel|>commentary"]
)
async def test_a_name_that_matches_one_tool_calls_it(name):
    assert await calls(name, '{"ports": []}') == [{"ports": []}]


@pytest.mark.parametrize("name", ["TIDE", "tides", "other.tide"])
async def test_a_name_that_matches_no_tool_or_two_stays(name):
    tools = [ai.ToolSpec("tide", "", {}), ai.ToolSpec("Tide", "", {})]
    reply = await Scripted(Scripted.call(name)).complete("When?", tools=tools)
    assert [call.name for call in reply.message.tool_calls] == [name]


Marked = Annotated[Decimal, WithJsonSchema({"type": "string", "format": "decimal"})]


async def test_digits_survive_an_approval_and_a_resume(tmp_path):
    paid = []

    @nessi.tool(needs_approval=True)
    def pay(amount: Decimal, fees: list[Decimal | None], tip: Marked, account: int, rate: float) -> str:
        paid.append((str(amount), fees, str(tip), account, rate))
        return "paid"

    long, account = "12345678901234567.89", 10**30 + 1
    text = f'{{"amount": {long}, "fees": [{long}, 0.1], "tip": 1.10, "account": {account}, "rate": {long}}}'
    agent = nessi.Agent(Writes("functions.pay", text), tools=[pay])
    async with SQLite(tmp_path / "db") as db:
        (request,) = (await agent.run("Pay.", store=db.session("a"))).pending
    assert (request.name, request.args["amount"], request.args["rate"]) == ("pay", long, float(long))
    async with SQLite(tmp_path / "db") as db:
        loop = agent.run(store=db.session("a"))
        loop.push(nessi.ApprovalResponse(request.call_id, approved=True))
        await loop
    assert paid == [(long, [Decimal(long), Decimal("0.1")], "1.10", account, float(long))]
