"""A finished loop leaves nothing of its conversation in the event loop."""

import asyncio
import gc
import weakref

import pytest

import nessi
from nessi import ai
from tests.support.server import Server, chat


class Arguments(dict):
    """Unlike a message, it can be referred to weakly."""


@pytest.fixture
def no_garbage_collector():
    """It looks at long-lived objects seldom, and a conversation may hold large files."""
    gc.disable()
    yield
    gc.enable()


async def test_a_conversation_is_freed_when_its_loop_has_ended(no_garbage_collector):
    # asyncio keeps cancelled timers, and aiohttp idle connections, each with the context that it was made in.
    asyncio.get_running_loop().call_later(60, print)  # as in any server: not all timers are cancelled ones
    args = Arguments(city="Rome")
    call, result = nessi.ToolCall("c1", "weather", args), nessi.ToolResultMessage("c1", "weather", "Sun")
    history = [nessi.AssistantMessage([call]), result, nessi.AssistantMessage([nessi.Text("Sunny.")])]
    store = nessi.MemoryStore([nessi.UserMessage("Weather?"), *history])
    left = weakref.ref(store), weakref.ref(args)
    async with Server(chat("Hi")) as server:
        agent = nessi.Agent(ai.vllm("m", base_url=server.url))
        assert (await agent.run("Hello", store=store)).text == "Hi"
        del store, args, call, history
        await asyncio.sleep(0)
        assert [each() for each in left] == [None, None]
