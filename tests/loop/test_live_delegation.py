"""A real model delegates. It is tiny, so only the shape of what happens is checked, never its words."""

import pytest

import nessi
from tests.ai.test_live import connect

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


def example(city):
    """With two of these before it, the model makes the call even when it samples."""
    return [
        nessi.UserMessage(f"What is the weather in {city}?"),
        nessi.AssistantMessage([nessi.ToolCall(city, "get_weather", {"task": f"Weather in {city}"})]),
        nessi.ToolResultMessage(city, "get_weather", "Sunny."),
        nessi.AssistantMessage([nessi.Text("It is sunny.")]),
    ]


@pytest.mark.parametrize(  # Ollama cannot force a call
    ("route", "choice"), [(("ollama", "native"), None), (("llama", "chat"), "required")]
)
async def test_a_real_model_delegates_to_a_sub_agent(route, choice):
    provider, store = connect(*route), nessi.MemoryStore(example("Rome") + example("Oslo"))
    forecaster = nessi.Agent(
        provider,
        agent_id="get_weather",
        description="Get the current weather in a city.",
        temperature=0,
        max_output_tokens=12,
    )

    tool = forecaster.as_tool(ends_loop=True)  # whatever the model would make of the result
    desk = nessi.Agent(provider, tools=[tool], tool_choice=choice, temperature=0, max_output_tokens=80)
    events = [event async for event in desk.run("What is the weather in Paris?", store=store)]
    end, wrapped = events[-1], [each.event for each in events if isinstance(each, nessi.SubAgentEvent)]
    inner_ends = [each for each in wrapped if isinstance(each, nessi.LoopEnd)]
    call = end.aggregate.turns[0].tool_calls[0]
    (inner,) = (await store.snapshot()).sub_agents(call.call_id)
    assert (end.reason, end.output) == ("stop", call.result)
    assert [message.text for message in inner.messages] == [call.args["task"], call.result]
    assert call.result == inner_ends[0].text != ""
    own = sum(turn.usage.total for turn in end.aggregate.turns)
    assert end.aggregate.usage.total == own + sum(each.aggregate.usage.total for each in inner_ends) > own
