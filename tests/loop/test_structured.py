from typing import Literal

import pytest
from pydantic import BaseModel

import nessi
from nessi.ai import ProviderError, ollama, openai_compatible, openrouter
from nessi.testing import Scripted
from tests.support.loops import agent_of, call
from tests.support.outside import live_url
from tests.support.server import Server, chat


class Card(BaseModel):
    title: str
    due: str | None
    priority: Literal["low", "medium", "high"]


class Tree(BaseModel):
    children: list[Tree] = []


CARD = Card(title="Ship", due=None, priority="high")
JSON = CARD.model_dump_json()


async def look() -> str:
    return "Ship"


async def test_a_task_card_goes_native():
    async with Server(chat(JSON)) as server:
        agent = nessi.Agent(
            openrouter("openai/gpt-4.1-mini", base_url=server.url, api_key="key"), temperature=0
        )
        result = await agent.structured("Extract a card.", output=Card, output_name="task_card")
    assert (result.output, result.meta, result.aggregate.usage.total) == (
        CARD,
        nessi.StructuredMeta("native", 1),
        15,
    )
    assert server.requests[0].json["response_format"]["json_schema"]["name"] == "task_card"


@pytest.mark.parametrize(
    "text",
    [
        JSON,
        f"Sure [1]:\n```JSON\n{JSON}\n```\nEnjoy {{it}}",
        f"<think>{{}}</think>{JSON}",
        f'As "asked": {JSON}.',
    ],
)
async def test_the_fallback_finds_the_json(text):
    agent = agent_of(text, system_prompt="Be exact.")
    result = await agent.structured("Go", output=Card)
    assert (result.output, result.meta.mode) == (CARD, "fallback")
    request = agent.provider.requests[0]
    assert request.response_format is None
    assert request.system_prompt.startswith("Be exact.") and "priority" in request.system_prompt


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (list[Card], f'{{"value": [{JSON}]}}', [CARD]),
        (list[int], "[1, 2]", [1, 2]),
        (Card | int, '{"value": 3}', 3),
        (Tree, '{"children": [{}]}', Tree(children=[Tree()])),
        (dict[str, int], '{"value": 1}', {"value": 1}),
    ],
)
async def test_any_type_has_an_object_at_its_root(output, text, value):
    provider = Scripted(text, native_formats=True)
    assert (await nessi.Agent(provider).structured("Go", output=output)).output == value
    assert provider.requests[0].response_format.schema["type"] == "object"


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (dict[str, int], 'For example {"a": 100}. The answer: {"a": 1}', {"a": 2}),
        (dict[str, int], 'maybe {"a": 100}</think>{"a": 1}', {"a": 1}),
        (list[int], "I found no figures in the report [1].", [2]),
        (list[int], "The figures:\n[1]", [1]),
    ],
)
async def test_what_would_be_a_guess_goes_to_the_repair(output, text, value):
    assert (await agent_of(text, nessi.to_json(value)).structured("Go", output=output)).output == value


@pytest.mark.parametrize("native", [False, True])
async def test_invalid_output_gets_one_repair_and_a_replay_asks_nothing(native):
    agent, store = nessi.Agent(Scripted('{"title": 1}', JSON, native_formats=native)), nessi.MemoryStore()
    for _ in range(2):
        result = await agent.structured("Go", output=Card, store=store, loop_id="job")
        assert (result.output, result.meta) == (CARD, nessi.StructuredMeta("repair", 2))
    assert "priority: Field required" in agent.provider.requests[1].messages[-1].text


async def test_tools_run_unconstrained_until_a_valid_submission():
    replies = (
        call("look"),
        Scripted.call("submit_result", title=1),
        "It is Ship.",
        Scripted.call("submit_result", **dict(CARD)),
    )
    provider = Scripted(*replies, native_formats=True)
    result = await nessi.Agent(provider, tools=[look]).structured("Go", output=Card)
    assert (result.output, result.meta) == (CARD, nessi.StructuredMeta("tool_loop", 4))
    assert {request.response_format for request in provider.requests} == {None}


async def test_an_empty_resolver_selects_the_tool_loop():
    agent = agent_of(call("submit_result", value=[1]), tools=lambda ctx: [])
    result = await agent.structured("Go", output=list[int])
    assert (result.output, result.meta.mode) == ([1], "tool_loop")


@pytest.mark.parametrize(
    ("agent", "code", "text"),
    [
        (agent_of("No", "Still no"), "invalid_output", "Still no"),
        (agent_of(*[f'{{"broken: {JSON}'] * 2), "invalid_output", f'{{"broken: {JSON}'),
        (agent_of(*["[" * 200_000] * 2), "invalid_output", "[" * 200_000),
        (agent_of("No", "No", tools=[look]), "invalid_output", "No"),
        (
            agent_of(nessi.AssistantMessage([nessi.Text('{"ti')], stop_reason="max_tokens")),
            "truncated",
            '{"ti',
        ),
        (agent_of(nessi.AssistantMessage([], stop_reason="max_tokens")), "truncated", ""),
        (agent_of(call("look"), tools=[look], max_turns=1), "max_turns", ""),
        (agent_of(ProviderError("Down")), "loop_failed", ""),
        (agent_of(tools=[nessi.client_tool(look)]), "unsupported_tool", ""),
        (agent_of(tools=[nessi.tool(look, name="submit_result")]), "unsupported_tool", ""),
        (agent_of(tools=lambda ctx: [nessi.tool(look, needs_approval=True)]), "unsupported_tool", ""),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
async def test_each_failure_has_its_code(agent, code, text):
    with pytest.raises(nessi.StructuredOutputError) as raised:
        await agent.structured("Go", output=Card)
    assert (raised.value.code, raised.value.text) == (code, text)


async def test_a_superseded_extraction_is_aborted():
    agent, store = agent_of(ProviderError("Down"), "Hello"), nessi.MemoryStore()
    with pytest.raises(nessi.StructuredOutputError, match="Down"):
        await agent.structured("Go", output=Card, store=store, loop_id="job")
    await agent.run("Hi", store=store)
    with pytest.raises(nessi.StructuredOutputError) as raised:
        await agent.structured("Go", output=Card, store=store, loop_id="job")
    assert raised.value.code == "aborted"


class Address(BaseModel):
    city: Literal["Paris", "Rome"]


class Person(BaseModel):
    name: str
    address: Address


@pytest.mark.live
@pytest.mark.timeout(600)
@pytest.mark.parametrize("server", ["llama", "ollama"])
async def test_a_nested_model_from_a_real_server(server):
    url = live_url(server)
    provider = (
        ollama("smollm2", base_url=url)
        if server == "ollama"
        else openai_compatible("smollm2", base_url=f"{url}/v1")
    )
    result = await nessi.Agent(provider, max_output_tokens=80).structured("Ada lives in Rome.", output=Person)
    assert isinstance(result.output.address, Address)
    assert result.meta == nessi.StructuredMeta("native", 1)
