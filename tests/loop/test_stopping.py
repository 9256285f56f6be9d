"""However and whenever a loop is stopped, nothing is left behind and the conversation goes on."""

import asyncio
import contextvars
import signal
import subprocess
import sys
import threading

import pytest

import nessi
from nessi.ai import openai_compatible
from tests.support.loops import agent_of, assert_balanced, call, collect, results, story
from tests.support.server import HANG, Response, Server, chat, chat_call, chat_delta

WHOLE_STORY = [
    "loop_start", "turn_start", "block_start text", "delta Looking", "block_end", "block_start tool_call",
    "delta {}", "block_end", "usage tool_use", "start c1", "request approval", "progress 1", 'end c1 "ok"',
    "turn_end", "turn_start", "block_start text", "delta Done", "block_end", "usage stop", "turn_end",
    "loop_end stop",
]  # fmt: skip


def client_tasks():
    of_server = ("Server.serve", "_accept_connection2")
    return {task for task in asyncio.all_tasks() if not task.get_coro().__qualname__.endswith(of_server)}


@pytest.mark.parametrize("how", ["abort", "break", "break inside with", "cancel"])
@pytest.mark.parametrize("position", range(len(WHOLE_STORY)), ids=WHOLE_STORY)
async def test_stopping_at_every_event(how, position):
    store, events, reached, starts = nessi.MemoryStore(), [], asyncio.Event(), []
    at = WHOLE_STORY[position]

    @nessi.tool(needs_approval=True)
    async def look(ctx: nessi.ToolContext) -> str:
        starts.append(ctx.call_id)
        ctx.progress(1)
        if at == "progress 1":
            await asyncio.Event().wait()
        return "ok"

    def reply(request):
        """Hangs after the event to stop at, so that only the client can end the response."""
        last = request.json["messages"][-1]["content"]
        if last.endswith("Again"):
            return chat("Fine")
        if last == "Hi":
            chunks = [chat_delta(content="Looking"), chat_call("look", {})]
            return Response([*chunks[: position // 2], HANG]) if position < 7 else chat(*chunks)
        return Response([chat_delta(content="Done"), HANG]) if position < 17 else chat("Done")

    async def read(loop):
        async for event in loop:
            events.append(event)
            if len(events) == position + 1:
                reached.set()
                if how.startswith("break"):
                    break
                if how == "abort":
                    loop.abort()
                    continue
                asyncio.current_task().cancel()
                await asyncio.sleep(0)
            if event.type == "tool_action_request":
                loop.push(nessi.ApprovalResponse("c1", True))

    async with Server(reply) as server:
        agent = nessi.Agent(openai_compatible("m", base_url=server.url), tools=[look])
        loop = agent.run("Hi", store=store)
        if how == "break inside with":
            async with loop:
                await read(loop)
        else:
            await asyncio.wait([asyncio.create_task(read(loop))])
        if how in ("abort", "break inside with"):
            assert client_tasks() == {asyncio.current_task()}
        assert (await agent.run("Again", store=store)).text == "Fine"
        await server.idle()
        assert client_tasks() == {asyncio.current_task()}
    assert story(events)[: position + 1] == WHOLE_STORY[: position + 1]
    if how == "abort":
        assert_balanced(events)
        assert events[-1].reason == "aborted" or position >= 17
    messages = await store.messages()
    calls = [each.id for message in messages if message.role == "assistant" for each in message.tool_calls]
    assert list(await results(store)) == calls
    assert starts == (["c1"] if position >= WHOLE_STORY.index("progress 1") else [])
    assert (messages[0].text, position < 3 or messages[1].text) == ("Hi", position < 3 or "Looking")


async def test_a_cancelled_await_cleans_up_before_it_returns_however_often_it_is_cancelled():
    store, running, cleaned = nessi.MemoryStore(), asyncio.Event(), []

    async def slow() -> None:
        try:
            running.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(True)

    agent = agent_of([call("slow"), call("slow", "c2")], "Fine", tools=[slow])
    task = asyncio.create_task(agent.run("Hi", store=store).result())
    await running.wait()
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.001)
    assert task.cancelled() and cleaned == [True]
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await agent.run("Again", store=store)
    assert await results(store) == {"c1": "not_returned", "c2": "not_run"}


async def test_abort_from_a_thread_closes_running_and_unstarted_calls():
    store, seen = nessi.MemoryStore(), threading.Event()

    def block(ctx: nessi.ToolContext) -> None:
        loop.abort()
        if ctx.cancelled.wait(30):
            seen.set()
        threading.Event().wait(0.5)

    loop = agent_of([call("block"), call("block", "c2")], tools=[block]).run("Hi", store=store)
    assert (await loop).reason == "aborted"
    assert await results(store) == {"c1": "not_returned", "c2": "not_run"}
    assert await asyncio.to_thread(seen.wait, 30)


async def test_a_loop_claims_when_entered_and_runs_once():
    agent, store = agent_of("A", "B"), nessi.MemoryStore()
    async with agent.run("never run", store=store):
        assert (await store.state()).running
        with pytest.raises(nessi.SessionBusy):
            await agent.run("Second", store=store)
        with pytest.raises(nessi.SessionBusy):
            await collect(agent.run("Second", store=store))
    assert await store.messages() == []
    async with agent.run("Hi", store=store) as loop:
        assert (await loop).text == "A"
    with pytest.raises(RuntimeError, match="runs once"):
        await loop
    assert not loop.push(nessi.ApprovalResponse("c1", True))


async def test_context_variables_reach_tools_and_do_not_leak_back():
    user = contextvars.ContextVar("user")

    async def swap() -> str:
        before = user.get()
        user.set("tool")
        return before

    def read() -> str:
        return user.get()

    user.set("ada")
    store = nessi.MemoryStore()
    async for _ in agent_of([call("swap"), call("read", "c2")], "Done", tools=[swap, read]).run(
        "Hi", store=store
    ):
        assert user.get() == "ada"
    assert await results(store) == {"c1": "ada", "c2": "ada"}


def test_the_sync_api():
    agent, store = agent_of("One two", "Three four five", "Six"), nessi.MemoryStore()
    assert story(agent.run("Hi", store=store), blocks=False) == [
        "loop_start",
        "turn_start",
        "turn_end",
        "loop_end stop",
    ]
    for event in agent.run("More", store=store):
        with pytest.raises(nessi.SessionBusy):
            list(agent.run("Rival", store=store))
        if event.type == "block_delta":
            break
    assert nessi.wait(agent.run("Last", store=store)).text == "Six"


async def test_the_sync_api_works_under_a_running_event_loop_but_refuses_to_block_its_own(caplog):
    async def nested() -> str:
        return nessi.wait(agent_of("Inner").run("Hi")).text

    assert nessi.wait(agent_of(call("nested"), "Outer", tools=[nested]).run("Hi")).text == "Outer"
    assert "would freeze" in caplog.text


INTERRUPTED = """
import asyncio, nessi
from nessi.testing import Scripted

async def slow():
    try:
        print("running", flush=True)
        await asyncio.sleep(60)
    finally:
        print("cancelled")

store = nessi.MemoryStore()
agent = nessi.Agent(Scripted(Scripted.call("slow"), "Fine"), tools=[slow])
loop = agent.run("Hi", store=store)
try:
    %s
except KeyboardInterrupt:
    print(nessi.wait(agent.run("Again", store=store)).text)
"""


@pytest.mark.parametrize("way", ["nessi.wait(loop)", "list(loop)", "asyncio.run(loop.result())"])
def test_ctrl_c_cancels(way):
    command = [sys.executable, "-W", "error", "-c", INTERRUPTED % way]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("cancelled\nFine\n", "")


@pytest.mark.parametrize("moment", ["call", "return"])
def test_ctrl_c_while_the_work_is_handed_to_the_loop_thread_leaves_nothing_running(moment):
    running = threading.Event()

    async def slow():
        running.set()
        await asyncio.sleep(60)

    def interrupt(frame, event, _):
        if event == moment and frame.f_code.co_name == "call_soon_threadsafe":
            assert moment == "call" or running.wait(60)
            raise KeyboardInterrupt  # which also ends the profiling

    store = nessi.MemoryStore()
    loop = agent_of(call("slow"), tools=[slow]).run("Hi", store=store)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        nessi.wait(loop)
    assert nessi.wait(agent_of("Fine").run("Again", store=store)).text == "Fine"


def test_what_arrived_is_stored_when_the_program_ends_right_after_a_break():
    store = nessi.MemoryStore()

    async def main():
        async for event in agent_of("word " * 1000).run("Hi", store=store):
            if event.type == "block_delta":
                break

    asyncio.run(main())
    assert nessi.wait(store.messages())[-1].text.startswith("word")


async def test_the_next_loop_waits_after_a_break_out_of_a_generator_around_the_loop():
    agent, store = agent_of("word " * 1000, "Fine"), nessi.MemoryStore()
    async for event in nessi.coalesce(agent.run("Hi", store=store), max_chars=10):
        if event.type == "block_delta":
            break
    assert (await agent.run("Again", store=store)).text == "Fine"


async def test_abort_after_a_break_is_final():
    agent, store = agent_of("word " * 1000), nessi.MemoryStore()
    async with agent.run("Hi", store=store) as loop:
        async for _ in loop:
            break
        loop.abort()
    assert (await agent.run(store=store)).reason == "aborted"


async def test_a_credit_check_can_be_aborted():
    class Stuck:
        async def remaining(self):
            loop.abort()
            await asyncio.Event().wait()

    loop = agent_of().run("Hi", credits=Stuck())
    assert (await loop).reason == "aborted"


def test_an_exit_in_a_callback_reaches_the_sync_caller():
    with pytest.raises(SystemExit):
        nessi.wait(agent_of().run("Hi", steering=lambda ctx: sys.exit(1)))
    assert nessi.wait(agent_of("Fine").run("Hi")).text == "Fine"
