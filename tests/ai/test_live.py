"""Against real servers. Their model is tiny, so these tests look at the shape of a reply, not its words."""

import re
import subprocess

import pytest

import nessi
from nessi import ai
from tests.support.outside import live_url, program
from tests.support.protocols import PNG, WEATHER

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

PROTOCOLS = {
    "native": ("ollama", ""),
    "chat": ("openai_compatible", "/v1"),
    "responses": ("openai", "/v1"),
    "messages": ("anthropic", ""),
}
ROUTES = [("ollama", "native")] + [
    (server, each) for server in ("ollama", "llama") for each in list(PROTOCOLS)[1:]
]


def connect(server, protocol, model="smollm2"):
    name, path = PROTOCOLS[protocol]
    if (server, protocol) == ("llama", "chat"):
        name = "llamacpp"
    return ai.provider(f"{name}:{model}", base_url=live_url(server) + path, api_key="none", retries=0)


def weather_agent(provider, cities):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "sunny, 21 degrees"

    return nessi.Agent(provider, tools=[get_weather], temperature=0, max_output_tokens=80, max_turns=4)


@pytest.mark.parametrize(("server", "protocol"), ROUTES)
async def test_a_tool_round(server, protocol):
    cities = []
    result = await weather_agent(connect(server, protocol), cities).run("What is the weather in Paris?")
    assert cities and "paris" in cities[0].lower()
    assert result.reason == "stop" and result.text.strip()
    first, *_, last = [turn.usage for turn in result.aggregate.turns]
    assert 0 < first.input < last.input and last.output > 0 and not result.aggregate.usage.estimated


async def test_a_conversation_changes_protocol_midway():
    cities, store = [], nessi.MemoryStore()
    agent = weather_agent(connect("llama", "chat"), cities)
    result = await agent.run("What is the weather in Paris?", store=store)
    assert cities
    for route in ("ollama", "messages"), ("llama", "responses"), ("ollama", "native"):
        agent = agent.replace(provider=connect(*route), tools=[], max_output_tokens=8)
        result = await agent.run("Say it again.", store=store)
        assert result.reason == "stop" and result.aggregate.usage.output > 0


@pytest.mark.parametrize("route", [("ollama", "native"), *(route for route in ROUTES if route[0] == "llama")])
async def test_an_overflow_is_reported_as_one(route):
    with pytest.raises(ai.ProviderError) as caught:
        await connect(*route).complete("word " * 5000, max_output_tokens=1)
    assert caught.value.context_overflow and not caught.value.retryable


@pytest.mark.parametrize("route", [("ollama", "native"), ("ollama", "chat"), ("llama", "chat")])
async def test_a_format_is_enforced(route):
    schema = {"type": "object", "properties": {"is_red": {"type": "boolean"}}, "required": ["is_red"]}
    format = ai.ResponseFormat(schema | {"additionalProperties": False})
    completion = await connect(*route).complete(
        "Is a tomato red?", response_format=format, temperature=0, max_output_tokens=30
    )
    assert ai.from_json(completion.text, dict[str, bool]).keys() == {"is_red"}


async def test_a_file_that_the_model_cannot_read_does_not_end_the_conversation():
    agent, store = nessi.Agent(connect("llama", "chat"), max_output_tokens=2), nessi.MemoryStore()
    with pytest.raises(nessi.LoopError, match="image input is not supported"):
        await agent.run(["What is this?", PNG], store=store)
    assert (await agent.run("Never mind. Say hi.", store=store)).reason == "stop"


async def test_ollama_sends_a_text_only_model_no_image_and_no_effort():
    agent = nessi.Agent(connect("ollama", "native"), max_output_tokens=2, reasoning_effort="low")
    store = nessi.MemoryStore()
    with pytest.raises(nessi.LoopError, match="cannot send a file of type image/png"):
        await agent.run(["What is this?", PNG], store=store)
    assert (await agent.run("Never mind. Say hi.", store=store)).reason == "stop"


async def test_a_wrong_model_is_named():
    with pytest.raises(ai.ProviderError, match=r"'no-such-model' not found") as caught:
        await connect("ollama", "native", "no-such-model").complete("Hi")
    assert caught.value.reason == "not_found"


async def test_speech_becomes_text(tmp_path):
    speech = ai.openai_compatible_transcription("whisper", base_url=live_url("whisper") + "/v1")
    path = tmp_path / "speech.wav"
    subprocess.run(
        [program("espeak-ng"), "-s", "140", "-w", path, "What is the weather in Paris today?"], check=True
    )
    result = await speech.transcribe(path, language="en")
    assert {"weather", "paris"} <= set(re.findall(r"\w+", result.text.lower()))
    with pytest.raises(ai.ProviderError):
        await speech.transcribe(b"not audio", filename="a.wav")


@pytest.mark.parametrize(("server", "protocol"), ROUTES)
async def test_a_tool_choice_is_taken_and_no_other_tool_is_called(server, protocol):
    tools = [WEATHER, ai.ToolSpec("time", "Tell the time.", {"type": "object", "properties": {}})]
    for choice, allowed in {"none": set(), "time": {"time"}}.items():
        answer = await connect(server, protocol).complete(
            "What is the weather in Paris?",
            tools=tools,
            tool_choice=choice,
            temperature=0,
            max_output_tokens=24,
        )
        assert {call.name for call in answer.message.tool_calls} <= allowed
