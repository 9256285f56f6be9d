"""Hints as they are written since Python 3.14: without quotes, before their names exist, or as `type` aliases."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field

import nessi
from tests.support.loops import agent_of, call

if TYPE_CHECKING:
    from decimal import Decimal

    from nessi import LoopContext, ToolContext

type ShopContext = nessi.ToolContext[str]
type ContextOf[Deps] = nessi.ToolContext[Deps]
type Turn = nessi.LoopContext[str]
type Count = Annotated[int, Field(gt=0)]
type Maybe[T] = T | None
type Tools = list[nessi.Tool]


async def result_of(tools, **args):
    store = nessi.MemoryStore()
    agent = agent_of(lambda request: call(request.tools[0].name, **args), "Done", tools=tools)
    await agent.run("Hi", store=store, deps="shop")
    return (await store.messages())[2]


def unimported(c: ToolContext):
    return c.deps


def unimported_with_deps(c: ToolContext[Decimal]):
    return c.deps


def unimported_and_optional(c: ToolContext[Decimal] | None = None):
    return c.deps


def unimported_after_none(c: None | ToolContext = None):  # noqa: RUF036
    return c.deps


def inside_an_alias(c: Maybe[nessi.ToolContext]):
    return c.deps


def unimported_deps(c: nessi.ToolContext[Decimal]):
    return c.deps


def aliased(c: ShopContext):
    return c.deps


def aliased_with_deps(c: ContextOf[str]):
    return c.deps


def aliased_and_optional(c: ShopContext | None = None):
    return c.deps


type UnimportedDeps = nessi.ToolContext[Decimal]


def aliased_with_unimported_deps(c: UnimportedDeps):
    return c.deps


def unimported_result(c: nessi.ToolContext) -> Decimal:
    return c.deps


@pytest.mark.parametrize(
    "function",
    [
        unimported,
        unimported_with_deps,
        unimported_and_optional,
        unimported_after_none,
        inside_an_alias,
        unimported_deps,
        aliased,
        aliased_with_deps,
        aliased_and_optional,
        aliased_with_unimported_deps,
        unimported_result,
    ],
)
async def test_the_context_is_passed_and_not_asked_of_the_model(function):
    assert not nessi.tool(function).spec.parameters["properties"]
    assert (await result_of([function])).result == "shop"


async def test_a_type_may_be_defined_after_the_tool():
    def passing(function):
        return functools.wraps(function)(lambda **args: function(**args))

    @nessi.tool
    @passing
    def total(lines: list[Line], count: Count) -> Line:
        return Line(sum(line.cents for line in lines) * count)

    @dataclasses.dataclass
    class Line:
        cents: int

    assert (await result_of([total], lines=[{"cents": 2}, {"cents": 3}], count=2)).result == {"cents": 10}
    assert (await result_of([total], lines=[], count=0)).is_error


def test_an_argument_of_an_unimported_type_is_named():
    def pay(amount: Decimal): ...

    with pytest.raises(TypeError, match=r"pay.*Decimal"):
        _ = nessi.tool(pay).spec


def test_an_alias_of_the_wrong_context_is_explained():
    def look(c: Turn): ...

    with pytest.raises(TypeError, match=r"c: nessi\.ToolContext"):
        _ = nessi.tool(look).spec


def resolver_unimported(c: LoopContext[Decimal]) -> Iterable[Decimal]:
    return [aliased]


def resolver_aliased(c: Turn) -> Tools:
    return [aliased]


@pytest.mark.parametrize("resolver", [resolver_unimported, resolver_aliased])
async def test_a_resolver_is_known_by_its_hint(resolver):
    assert (await result_of(resolver)).result == "shop"


def test_a_lone_tool_is_not_taken_for_a_resolver():
    def look(ctx: ShopContext): ...

    with pytest.raises(TypeError, match="list"):
        agent_of("Done", tools=look)


async def test_an_output_may_be_an_alias():
    type Counts = list[Count]

    assert (await agent_of('{"value": [1, 2]}').structured("Count", output=Counts)).output == [1, 2]


class Cat(BaseModel):
    kittens: list[Cat] = []


class Dog(BaseModel):
    barks: int


def test_an_alias_does_not_let_a_union_take_a_value_for_another_member():
    type Feline = Cat

    with pytest.raises(ValueError, match="barks"):
        nessi.output_value(Feline | Dog, {"barks": "often"})


async def test_an_aliased_result_is_treated_as_what_it_stands_for():
    type AnyModel = BaseModel
    type Rows[T] = Iterable[T]

    def model() -> AnyModel:
        return Dog(barks=1)

    def rows() -> Rows[int]:
        return ["one"]

    assert (await result_of([model])).result == {"barks": 1}
    assert "0: int_parsing" in (await result_of([rows])).result["error"]


async def test_type_parameters_and_an_unpacked_alias_give_arguments():
    class Lamp(TypedDict):
        level: int

    type Settings = Lamp

    def dim[T: int](steps: "T", **settings: Unpack[Settings]) -> int:
        return settings["level"] - steps

    assert (await result_of([dim], steps=2, level=5)).result == 3
