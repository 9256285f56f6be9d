"""For type checkers only. The lines that are marked as wrong must be reported, and no other may be."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, assert_type

from pydantic import BaseModel

import nessi
from nessi import AssistantMessage, ToolCall, UserMessage
from nessi.ai import Request


class Shop:
    async def has(self, order: str) -> bool:
        return bool(order)


class Outlet(Shop): ...


class Receipt(BaseModel):
    order: str


@dataclass
class NothingFound:
    why: str


def save(receipt: Receipt) -> None: ...


def show(data: object) -> None: ...


@nessi.tool(needs_approval=True, approver="manager", ends_loop=True)
async def refund(order: str, ctx: nessi.ToolContext[Shop]) -> bool:
    return await ctx.deps.has(order)


async def known_order(ctx: nessi.LoopContext[Shop], receipt: Receipt) -> str | None:
    return None if await ctx.deps.has(receipt.order) else f"There is no order {receipt.order}."


def prompt(ctx: nessi.LoopContext[Shop]) -> str:
    return ctx.agent_id


model, store, shop = "ollama:m", nessi.MemoryStore(), Shop()
agent = nessi.Agent(model, tools=[refund], output=Receipt, check=known_order)
plain = nessi.Agent[Shop](model, system_prompt=prompt, tool_choice="refund")
declared: nessi.Agent[Shop] = nessi.Agent(model, tools=[refund])
typed: nessi.Agent[Shop, Receipt] = nessi.Agent(model, output=Receipt)
loose: nessi.Agent[Shop] = nessi.Agent(model, output=Receipt)
assert_type(agent, nessi.Agent[Shop, Receipt])
nessi.Agent(model, output=NothingFound, check=known_order)  # wrong
nessi.Agent(model, max_turns="many")  # wrong
nessi.Agent(model, max_turn=3)  # wrong


async def deps() -> None:
    await agent.run("Hi", deps=Outlet())
    await plain.run("Hi", deps=shop)
    await nessi.Agent(model).run("Hi", deps=1)
    await agent.run("Hi", deps="shop")  # wrong
    await plain.run("Hi", deps="shop")  # wrong
    await declared.run("Hi", deps=1, output=Receipt)  # wrong
    await typed.structured("Hi", deps="shop")  # wrong
    await plain.replace(max_turns=2).with_tools([refund]).run("Hi", deps="shop")  # wrong
    await plain.compact(store, deps="shop")  # wrong


async def awaited() -> None:
    end = await agent.run("Hi", deps=shop)
    assert_type(end, nessi.LoopEnd[Receipt])
    save(end.output)
    show(end.output.total)  # wrong
    assert_type(await plain.run("Hi", output=Receipt, check=known_order), nessi.LoopEnd[Receipt])
    assert_type(await agent.run("Hi", output=list[Receipt]), nessi.LoopEnd[list[Receipt]])
    assert_type(await plain.replace(output=Receipt).run("Hi"), nessi.LoopEnd[Receipt])
    assert_type(await agent.replace(max_turns=2).run("Hi"), nessi.LoopEnd[Receipt])
    assert_type(await plain.run("Hi"), nessi.LoopEnd[Any])
    assert_type(await nessi.Agent(model).run("Hi"), nessi.LoopEnd[Any])
    assert_type(await agent.run("Hi", output=nessi.output_format(Receipt)), nessi.LoopEnd[Any])
    show((await agent.run("Hi", output=None)).text)


async def iterated() -> None:
    async for event in agent.run("Refund my kettle.", store=store, deps=shop):
        match event:
            case nessi.OutputDelta():
                show(event.partial)
            case nessi.LoopEnd(reason="stop"):
                save(event.output)
                show(event.output.total)  # wrong
            case nessi.SubAgentEvent(event=nessi.HandedOver(to=member)):
                assert_type(member, str)
            case _:
                pass


def synchronous() -> None:
    assert_type(nessi.wait(agent.run("Hi")), nessi.LoopEnd[Receipt])
    assert_type(nessi.wait(agent.structured("Hi")).output, Receipt)
    for event in agent.run("Hi"):
        if event.type == "loop_end":
            assert_type(event, nessi.LoopEnd[Receipt])
    for batch in agent.run("Hi").batches():
        show(batch)


async def structured() -> None:
    assert_type((await agent.structured("Hi", deps=shop)).output, Receipt)
    assert_type((await plain.structured("Hi", output=Receipt, check=known_order)).output, Receipt)
    assert_type((await agent.structured("Hi", output=list[int], output_retries=2)).output, list[int])


async def unions() -> None:
    either = nessi.Agent(model, output=Receipt | NothingFound)
    assert_type((await either.structured("Hi")).output, Receipt | NothingFound)
    assert_type((await plain.structured("Hi", output=Receipt | None)).output, Receipt | None)
    end = await plain.run("Hi", output=Receipt | NothingFound)
    save(end.output)  # wrong
    if isinstance(end.output, Receipt):
        save(end.output)


async def inside_a_tool(ctx: nessi.ToolContext[Shop]) -> None:
    assert_type(await ctx.run(agent, "Hi"), nessi.LoopEnd[Receipt])
    assert_type(await ctx.run(agent, "Hi", check=known_order, output_retries=2), nessi.LoopEnd[Receipt])
    assert_type(await ctx.run(plain, "Hi", output=list[str]), nessi.LoopEnd[list[str]])
    assert_type(await ctx.run(plain, "Hi"), nessi.LoopEnd[Any])
    await ctx.run(model, "Hi")  # wrong


class Sync(nessi.Middleware):
    def input(self, ctx: nessi.LoopContext, message: UserMessage) -> UserMessage:
        raise nessi.Blocked("No.")

    def request(self, context: nessi.LoopContext[Shop], sent: Request) -> Request:
        return sent.replace(temperature=0)

    def reply(self, _: object, said: AssistantMessage) -> AssistantMessage:
        return said

    def call(self, ctx: nessi.LoopContext[Shop], call: ToolCall, next: Any) -> str:
        return "cached"


class Async(nessi.Middleware[Shop]):
    async def input(self, ctx: nessi.LoopContext[Shop], message: UserMessage) -> UserMessage:
        return UserMessage(message.text)

    async def request(self, c: nessi.LoopContext[Shop], r: Request) -> Request:
        return r

    async def reply(self, ctx: nessi.LoopContext[Shop], message: AssistantMessage) -> AssistantMessage:
        return await nessi.settled(super().reply(ctx, message))

    async def call(
        self, ctx: nessi.LoopContext[Shop], made: ToolCall, run: Callable[[], Awaitable[object]]
    ) -> object:
        return await run()


class Forgetful(nessi.Middleware):
    def input(self, ctx: nessi.LoopContext, message: UserMessage) -> None: ...  # wrong


researcher = nessi.Agent(
    model, agent_id="researcher", description="Looks into an order's past.", tools=[refund]
)
billing = nessi.Agent(model, agent_id="billing", tools=[researcher.as_tool(parallel=True), refund])
triage = nessi.Agent(model, agent_id="triage", team=[billing, agent], middleware=[Sync(), Async()])
nessi.Agent(model, middleware=[Sync])  # wrong


async def approvals() -> None:
    triage.run(store=store).push(nessi.ApprovalResponse("c1", True, args={"order": "A7"}, by="kim"))
    for each in await store.approvals():
        show((each.request.approver, each.answer.by, each.at))
    assert_type((await store.state()).agent_id, str | None)
