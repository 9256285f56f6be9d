"""Tools as people write them: odd signatures, docstrings, schemas and results."""

import asyncio
import collections
import dataclasses
import datetime
import functools
import http.server
import ipaddress
import itertools
import json
import random
import sqlite3
import subprocess
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypedDict, Unpack

import numpy
import pandas
import pytest
from pydantic import AfterValidator, BaseModel, Field, field_serializer

import nessi
from nessi.testing import Scripted
from tests.support.loops import agent_of, call, collect

if TYPE_CHECKING:
    from decimal import Decimal

URL = "postgres://app:hunter2@db/app"
Context = nessi.LoopContext[None]


async def events_of(tool, **args):
    agent = agent_of(lambda request: call(request.tools[0].name, **args), "Done", tools=[tool])
    events = await collect(agent.run("Hi"))
    assert events[-1].reason == "stop"
    return events


async def result_of(tool, **args):
    return next(e for e in await events_of(tool, **args) if isinstance(e, nessi.ToolExecutionEnd)).result


def function(parameter="", hint=None, returns=None):
    made = eval(f"lambda {parameter}: []")
    made.__name__ = "f"
    made.__annotations__ = {k: v for k, v in {parameter: hint, "return": returns}.items() if v}
    return made


def returning(value, hint=Any, **options):
    def give() -> hint:
        return value

    return nessi.tool(give, **options)


@pytest.mark.parametrize(
    "tool",
    [
        function("recipients", list[str]),
        function("recipients", "list[str]"),
        function("recipients"),
        function("recipients=()"),
        function("payload", Any),
        function("amount", "Decimal"),
        function("context", dict[str, str]),
        function("context", returns=str),
        function("ctx", nessi.ToolContext),
        function("ctx", "nessi.ToolContext[Unknown]"),
        functools.partial(function("sender, recipients"), "me"),
        functools.partial(nessi.tool(function("ctx"))),
    ],
)
def test_a_tool_without_its_list_is_not_taken_for_a_resolver(tool):
    with pytest.raises(TypeError, match="takes a list"):
        agent_of(tools=tool)


@pytest.mark.parametrize(
    "resolver",
    [
        lambda anything: [],
        function("ctx"),
        function("_"),
        function("ctx", Any, list),
        function("ctx", "Unknown"),
        function("turn", nessi.LoopContext),
        function("turn", Context | None),
        function("turn", "Context"),
        function("turn", "nessi.LoopContext[Unknown]"),
    ],
)
async def test_each_way_to_write_a_resolver(resolver):
    assert (await agent_of("Done", tools=resolver).run("Hi")).text == "Done"


def schema_tool(rule, **root):
    schema = {"type": "object", "properties": {"x": rule, "n": {"type": "integer", "maximum": 5}}, **root}
    return nessi.Tool.from_schema(schema, lambda args, ctx: "ran", name="f")


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("rule", "root", "good", "bad", "text"),
    [
        ({"maximum": 5}, {}, 5, 500, 'x: must satisfy "maximum": 5'),
        ({"items": {"enum": ["a"]}}, {}, ["a"], ["a", "hunter2"], 'x.1: must satisfy "enum": ["a"]'),
        ({"required": ["id"]}, {}, {"id": 1}, {}, "x: 'id' is a required"),
        ({"anyOf": [{"maxLength": 2, "type": "string"}, {"type": "null"}]}, {}, None, "hunter2", "maxLength"),
        ({"$ref": "#/$defs/n"}, {"$defs": {"n": {"type": "integer"}}}, 1, True, "integer"),
        ({"$ref": "#"}, DRAFT_4, {"n": 1}, {"n": 6}, "x.n: "),
        ({"maximum": 5, "exclusiveMaximum": True}, DRAFT_4, 4, 5, "maximum"),
        ({"items": [{"type": "string"}]}, {}, ["a"], [1], "x.0: "),
        ({"multipleOf": 0.01}, {}, 19.99, 19.995, "multipleOf"),
        ({"pattern": r"^\p{L}+$"}, {}, "Åse", "hunter2", "pattern"),
        ({"pattern": r"^(?!\.)"}, {}, "a", ".a", "pattern"),
        ({"pattern": "^(a+)+$"}, {}, "aa", "a" * 99 + "!", "pattern"),
        ({"type": "string", "nullable": True}, {}, None, 1, "string"),
        ({"properties": {"no": False}}, {}, {}, {"no": "hunter2"}, "not allowed"),
    ],
)
async def test_arguments_are_checked_against_a_schema(rule, root, good, bad, text):
    assert await result_of(schema_tool(rule, **root), x=good) == "ran"
    refusal = await result_of(schema_tool(rule, **root), x=bad)
    assert refusal["reason"] == "invalid_arguments"
    assert text in refusal["error"] and "hunter2" not in refusal["error"]


@pytest.mark.parametrize(
    ("rule", "root", "value"),
    [
        ("string", {}, "a"),
        (None, {"additionalProperties": False}, "a"),
        ({"type": "int"}, {}, 1),
        ({"required": True}, {}, {}),
        ({"required": "name"}, {}, {"name": 1}),
        ({"enum": "ab"}, {}, "ab"),
        ({"maximum": "5"}, {}, 1),
        ({"exclusiveMinimum": True, "type": "float"}, {}, 0.5),
        ({"pattern": "(["}, {}, "a"),
        ({"patternProperties": {r"\p{L}": {}}, "additionalProperties": False}, {}, {"a": 1}),
        ({"oneOf": [{"pattern": "(["}, {"pattern": "a"}]}, {}, "a"),
        ({"not": {"$ref": "#/nowhere"}}, {}, 1),
        ({"allOf": [{"$ref": "#/properties/x"}] * 2}, {}, 1),
        ({}, {"$schema": ["what"]}, 1),
        ({}, {"$id": 7}, 1),
    ],
)
async def test_a_faulty_rule_refuses_nothing_and_the_others_hold(rule, root, value):
    assert await result_of(schema_tool(rule, **root), x=value) == "ran"
    assert (await result_of(schema_tool(rule, **root), x=value, n=6))["reason"] == "invalid_arguments"


async def test_a_remote_reference_is_never_fetched():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            result = await result_of(schema_tool({"$ref": f"http://127.0.0.1:{server.server_port}/s"}), x=1)
        finally:
            server.shutdown()
    assert (result, asked) == ("ran", [])


async def test_a_client_is_not_asked_with_invalid_arguments():
    tool = nessi.Tool.from_schema({"required": ["city"]}, name="f")
    end = await agent_of(call("f"), "Done", tools=[tool]).run("Hi")
    assert [issue.reason for issue in end.aggregate.issues] == ["invalid_arguments"]


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"pattern": "^(?=a)(a+)+$"}},
        {"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False},
        {
            "$ref": "#/$defs/0",
            "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)},
        },
    ],
)
async def test_a_client_tools_schema_cannot_stall_the_loop(schema):
    text, tool = "a" * 60 + "!", nessi.Tool.from_schema(schema, name="f")
    end = await agent_of(call("f", **{text: text}), tools=[tool]).run("Hi", store=nessi.MemoryStore())
    assert end.reason == "paused"


FRAME = pandas.DataFrame({"n": [1, 2], "at": pandas.to_datetime(["2030-01-01", None])}, index=["a", "b"])
TABLE = {"columns": ["n", "at"], "index": ["a", "b"], "data": [[1, "2030-01-01T00:00:00"], [2, None]]}


class Count(BaseModel):
    n: Any


@dataclasses.dataclass
class Priced:
    price: "Decimal"


@pytest.mark.parametrize(
    ("value", "hint", "expected"),
    [
        (b"\xff\x00", bytes, "data:application/octet-stream;base64,/wA="),
        ({"text": b"abc"}, Any, {"text": "abc"}),
        ([pandas.NaT, pandas.NA, float("inf")], Any, [None, None, None]),
        ({"at": pandas.NaT}, dict[str, Any], {"at": None}),
        (FRAME, pandas.DataFrame, TABLE),
        (FRAME["n"], pandas.Series, {"a": 1, "b": 2}),
        (numpy.eye(2), numpy.ndarray, [[1, 0], [0, 1]]),
        ({numpy.int64(1): {numpy.float32(0.5)}, "b": numpy.True_}, Any, {"1": [0.5], "b": True}),
        (numpy.int64(2**60 + 1), int, 2**60 + 1),
        (numpy.array([2**60 + 1]), list[int], [2**60 + 1]),
        (numpy.int64(3), int | str, 3),
        (numpy.True_, bool, True),
        (numpy.array(["2030-01-01", "NaT"], "M8[ns]"), Any, ["2030-01-01T00:00:00.000000000", None]),
        (Count(n=numpy.int32(1)), Count, {"n": 1}),
        (10**30, int, 10**30),
        ([range(2), {"a": 1}.keys(), collections.deque([1])], Any, [[0, 1], ["a"], [1]]),
        (types.MappingProxyType({"a": 1}), Any, {"a": 1}),
        (iter([1]), Iterator[int], [1]),
        (iter([1]), Iterable[int], [1]),
        (1, "Decimal", 1),
        ([1], "list[Decimal]", [1]),
        (Priced(1), Priced, {"price": 1}),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_results_and_return_hints_of_any_library(value, hint, expected):
    result = await result_of(returning(value, hint))
    assert result == expected and isinstance(result, type(expected))


def leak(_):
    raise ValueError(URL)


def crash(_):
    raise ConnectionError(URL)


class Unwritable(BaseModel):
    n: int = 1
    _write = field_serializer("n")(lambda self, n: crash(n))


class Row(BaseModel, extra="forbid"):
    dsn: Annotated[str, AfterValidator(leak)] = ""


class Dated(BaseModel):
    at: datetime.datetime


def cycle():
    value = {}
    value["a"] = value["b"] = value
    return value


@pytest.mark.parametrize(
    ("value", "hint", "text"),
    [
        (cycle(), Any, "contains itself"),
        (Count(n=cycle()), Count, "JSON"),
        (10**5000, int, "JSON"),
        (itertools.count(), Any, "1,000,000 items"),
        (Unwritable(), Any, "JSON"),
        (Dated.model_construct(at=pandas.NaT), Any, "JSON"),
        ([{"dsn": "x"}], list[Row], "0.dsn: value_error"),
        (iter(["x"]), Iterator[int], "0: int_parsing"),
        ({URL: 1}, Row, "*: extra_forbidden"),
        ({URL: "x"}, dict[str, int], "*: int_parsing"),
        ("x", Annotated[str, AfterValidator(crash)], "ConnectionError"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_an_unusable_result_says_that_the_tool_ran_and_quotes_nothing(value, hint, text):
    events = await events_of(returning(value, hint))
    (issue,) = events[-1].aggregate.issues
    assert issue.reason == "invalid_output" and issue.message.startswith("The tool ran")
    assert text in issue.message and "hunter2" not in nessi.to_json(events)


def in_the_future(_):
    raise ValueError("Pick a later day")


@pytest.mark.parametrize(
    ("validator", "text"),
    [
        (crash, "ConnectionError"),
        (lambda _: ipaddress.ip_address(URL), "ValueError"),
        (in_the_future, "Pick a later day"),
    ],
)
async def test_only_an_argument_validators_own_complaint_is_shown(validator, text):
    events = await events_of(function("x", Annotated[str, AfterValidator(validator)]), x="a")
    (issue,) = events[-1].aggregate.issues
    assert issue.reason == "invalid_arguments" and text in issue.message
    assert "hunter2" not in nessi.to_json(events)


@pytest.mark.parametrize(
    "historical", [lambda *_: leak(_), lambda *_: sys.exit(URL), lambda *_: Unwritable()]
)
async def test_a_failing_historical_function_quotes_nothing(historical):
    tool = returning("full", historical=historical)
    assert await result_of(tool) == "full"
    assert "hunter2" not in nessi.to_json(await events_of(tool))


async def test_odd_progress_does_not_stop_a_tool():
    async def work(ctx: nessi.ToolContext) -> str:
        ctx.progress(numpy.int64(1))
        ctx.progress(object())
        await asyncio.sleep(0)
        return "done"

    first, second = (e.data for e in await events_of(work) if isinstance(e, nessi.ToolProgress))
    assert first == 1 and "cannot be shown" in second
    assert await result_of(work) == "done"


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"rows": rows}])
async def test_a_slow_generator_is_read_in_the_tools_thread_until_its_timeout(wrap):
    release, closed, read = threading.Event(), threading.Event(), []

    def rows():
        try:
            for n in range(3):
                release.wait(5)
                read.append(n)
                yield n
        finally:
            closed.set()

    result = await result_of(nessi.tool(lambda: wrap(rows()), name="f", timeout=0.05))
    release.set()
    assert result["reason"] == "timeout"
    assert closed.wait(30) and read == [0]


async def test_a_cursor_is_read_in_the_thread_that_opened_it():
    def query():
        database = sqlite3.connect(":memory:")
        return itertools.chain(database.execute("SELECT 1, 2"), iter(database.close, None))

    assert await result_of(query) == [[1, 2]]


async def test_an_async_tools_generators_are_read_within_its_timeout():
    async def rows(wait):
        yield 1
        await asyncio.sleep(wait)

    async def stream(wait: float):
        return rows(wait)

    async def endless():
        return itertools.count()

    assert await result_of(stream, wait=0) == [1]
    assert (await result_of(nessi.tool(stream, timeout=0.01), wait=60))["reason"] == "timeout"
    assert (await result_of(nessi.tool(endless, timeout=0.01)))["reason"] == "timeout"


class Lamp(TypedDict):
    on: bool
    level: "NotRequired[Annotated[int, Field(le=10)]]"


async def test_the_keys_of_unpacked_keywords_are_arguments():
    def light(room: str, **settings: Unpack[Lamp]):
        """Set a lamp.

        Keyword Args:
            level: How bright.
        """
        return [room, settings]

    schema = nessi.tool(light).spec.parameters
    assert schema["required"] == ["room", "on"]
    assert schema["properties"]["level"] == {"type": "integer", "maximum": 10, "description": "How bright."}
    assert await result_of(light, room="hall", on=True) == ["hall", {"on": True}]
    assert await result_of(light, room="hall", on=True, level=3) == ["hall", {"on": True, "level": 3}]
    assert (await result_of(light, room="hall", on=True, level=11))["reason"] == "invalid_arguments"


async def test_a_default_of_none_allows_null():
    def find(x: str = None, y: Annotated[int, Field(gt=0)] = None):  # noqa: RUF013
        return [x, y]

    assert await result_of(find, x=None, y=None) == [None, None]


def documented(text):
    def search(q: str, n: Annotated[int, Field(description="Capped.")] = 1, raw=None): ...

    search.__doc__ = text
    return nessi.tool(search).spec


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    q (str): What to\n        find.\n    n: How many.",
        "Args:\n    q - What to find.\n    n (int) -- How many.",
        "Arguments:\n  - q: What to find.\n\n  - n: How many.",
        "Parameters\n----------\nq : str\n    What to\n    find.\nn : int, optional\n    How many.",
        ":param str q: What to\n    find.\n:param n: How many.",
        "@param q: What to find.\n@param n: How many.",
    ],
)
def test_notes_on_parameters_in_each_style(section):
    spec = documented(f"Search.\n\n{section}")
    notes = [each.get("description") for each in spec.parameters["properties"].values()]
    assert (spec.description, notes) == ("Search.", ["What to find.", "Capped.\nHow many.", None])


def test_other_sections_stay_in_the_description():
    spec = documented("Search.\n\nArgs:\n    raw (bytes): As is.\n\nRaises:\n    When it rains.")
    assert spec.description == "Search.\n\nRaises:\n    When it rains."
    assert spec.parameters["properties"]["raw"]["description"] == "(bytes) As is."


LINES = [
    *["", "", "Args:", "Args:", "Returns:", "Raises:", "Parameters\n----------", "Notes\n-----", "::", ": :"],
    *[
        "W W",
        "W:",
        "N: W W",
        "N: W: W",
        "N (W): W",
        "N (W, W) - W",
        "N - W",
        "- N: W",
        "N : W",
        "N",
        "N W",
        "N:",
    ],
    *[
        ":param N: W",
        ":param W N: W",
        ":param W W N: W",
        ":type N: W",
        ":returns: W",
        ":W",
        "@param N: W",
        "@W",
    ],
    *["N : W\n    W", "N, N : W\n    W", "**N: W", ">>> W(W)", ".. deprecated:: W", "@type N: W"],
]


def test_no_word_of_any_docstring_is_lost():
    rng = random.Random(1)
    for _ in range(600):
        lines = [rng.choice(["", "", "    ", "    ", "        ", "\t"]) + rng.choice(LINES) for _ in range(9)]
        text, words = "\n".join(lines), []
        while "W" in text:
            words.append(f"w{len(words)}x")
            text = text.replace("W", words[-1], 1)
        while "N" in text.replace("Notes", ""):
            text = text.replace("Notes", "\0").replace("N", rng.choice(["q", "n", "raw", "gone"]), 1)
        spec = documented(text.replace("\0", "Notes"))
        sent = spec.description + json.dumps(spec.parameters)
        assert [word for word in words if sent.count(word) != 1] == [], text


def test_a_plain_tool_imports_no_parser():
    program = (
        "import sys, nessi\n"
        "def f(x: int):\n    'Add one: quickly.'\n"
        "nessi.tool(f).spec, nessi.Tool.from_schema({'type': 'object'}, name='g').spec\n"
        "assert not {'docstring_parser', 'jsonschema'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


async def plain(text: str, count: int, share: float = 1, is_on: bool = False, note: str = None) -> str:  # noqa: RUF013
    return repr((text, count, share, is_on, note))


async def annotated(
    text: Annotated[str, ""],
    count: int,
    share: float = 1,
    is_on: bool = False,
    note: str = None,  # noqa: RUF013
) -> Annotated[str, ""]:
    return repr((text, count, share, is_on, note))


@pytest.mark.parametrize("name", ["text", "count", "share", "is_on", "note", "other"])
async def test_plain_hints_are_checked_as_pydantic_checks_them(name):
    assert nessi.to_json(nessi.tool(plain).spec.parameters) == nessi.to_json(
        nessi.tool(annotated).spec.parameters
    )
    for value in (..., None, "", "7", "é", "\ud800", 1, 2**53 + 1, 10**400, 2.0, 2.5, True, [], {}):
        args = {key: each for key, each in {"text": "a", "count": 1, name: value}.items() if each is not ...}
        outcomes = []
        for function in (plain, annotated):
            model = Scripted(nessi.ToolCall("c1", "f", args), "Done.")
            await nessi.Agent(model, tools=[nessi.tool(function, name="f")]).run("Go")
            outcomes.append(model.requests[-1].messages[-1].result)
        assert outcomes[0] == outcomes[1]


def test_a_plain_tool_runs_without_importing_pydantic():
    program = """if True:
        import sys, nessi
        from nessi.testing import Scripted

        def weather(city: str, days: float = 3) -> str:
            return f"{days} days of rain in {city}"

        model = Scripted(Scripted.call("weather", city="Oslo", days=2), lambda sent: sent.messages[-1].result)
        print(nessi.wait(nessi.Agent(model, tools=[weather]).run("Go")).text, "pydantic" in sys.modules)
    """
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert printed == "2.0 days of rain in Oslo False\n"


def test_a_timeout_that_is_no_number_is_refused_where_the_tool_is_declared():
    with pytest.raises(TypeError, match="timeout is a number of seconds, not '30'"):
        nessi.tool(plain, timeout="30")
