"""An application may have its tasks start at once, inside the call that makes them."""

import asyncio

import pytest

import nessi
from tests.support.loops import agent_of, call


@pytest.fixture(autouse=True)
async def eager_tasks():
    event_loop = asyncio.get_running_loop()
    event_loop.set_task_factory(asyncio.eager_task_factory)
    yield
    event_loop.set_task_factory(None)


async def test_a_tool_reports_asks_and_runs_a_sub_agent():
    async def reports(ctx: nessi.ToolContext) -> str:
        ctx.progress("Half")
        return "Reported"

    async def asks(ctx: nessi.ToolContext) -> bool:
        return bool(await ctx.request_approval("Go on?"))

    async def delegates(ctx: nessi.ToolContext) -> str:
        return (await ctx.run(agent_of("Helped"), "Help")).text

    tools = [reports, asks, delegates]
    loop = agent_of(*(call(tool.__name__) for tool in tools), "Done", tools=tools).run("Hi")
    progress, results = [], []
    async for event in loop:
        if isinstance(event, nessi.ToolProgress):
            progress.append(event.data)
        elif isinstance(event, nessi.ToolActionRequest):
            loop.push(nessi.ApprovalResponse(event.call_id, True))
        elif isinstance(event, nessi.ToolExecutionEnd):
            results.append(event.result)
    assert (progress, results) == (["Half"], ["Reported", True, "Helped"])
