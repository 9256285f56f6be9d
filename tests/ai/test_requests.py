"""Whatever was stored, each adapter sends what its vendor accepts."""

import base64
import contextlib
import copy
import json
import random
import re
from functools import partial

import pytest
from pydantic import BaseModel

from nessi import ai
from nessi.ai import (
    AssistantMessage,
    File,
    ResponseFormat,
    Rules,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    ToolSpec,
    UserMessage,
    repair,
)
from tests.support import vendor_rules as rules
from tests.support.clouds import CONVERSE_TURN, converse_stream
from tests.support.protocols import PDF, PNG, WEATHER, body_sent, exchange
from tests.support.server import Server, document

# The provider, its further options, its vendor's rules, and the check against its vendor's SDK.
TARGETS = {
    "responses": ("openai:gpt-5.2", {}, rules.responses, rules.fits_openai_responses),
    "chat": ("openai:gpt-5.2", {"api": "chat"}, rules.chat, rules.fits_openai_chat),
    "claude-4.5": ("anthropic:claude-haiku-4-5", {}, rules.anthropic, rules.fits_anthropic),
    "claude-5.5": ("anthropic:claude-opus-5-5", {}, rules.anthropic, rules.fits_anthropic),
    "gemini-2.5": ("gemini:gemini-2.5-flash", {}, partial(rules.gemini, version=2), rules.fits_gemini),
    "gemini-3": ("gemini:gemini-3.5-flash", {}, rules.gemini, rules.fits_gemini),
    "mistral": ("mistral:magistral-medium", {}, rules.mistral, None),
    "mistral-on-vllm": ("vllm:mistralai/Devstral-Small", {}, rules.mistral, None),
    "vllm": ("vllm:Qwen/Qwen3-8B", {}, rules.chat, None),
    "openrouter": ("openrouter:openai/gpt-5.2", {}, rules.chat, None),
    "deepseek": ("deepseek:deepseek-v4-flash", {}, rules.deepseek, None),
    "compatible": ("openai_compatible:any", {}, rules.chat, None),
    "ollama": ("ollama:qwen3", {}, rules.ollama, None),
    "vertex-gemini": ("vertex:gemini-3.5-flash", {}, rules.vertex_gemini, rules.fits_gemini),
    "vertex-claude": ("vertex:claude-opus-4-6", {}, rules.vertex_claude, rules.fits_vertex_claude),
    **{
        f"bedrock-{family}": (
            f"bedrock:{model}",
            {},
            partial(rules.converse, family=family),
            rules.fits_converse,
        )
        for family, model in {
            "claude": "us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "nova": "us.amazon.nova-2-lite-v1:0",
            "llama": "us.meta.llama4-maverick-17b-instruct-v1:0",
            "gpt-oss": "openai.gpt-oss-120b-1:0",
        }.items()
    },
}
MARK_AT_THE_END = rb',({"cachePoint":{"type":"default"}}|"cache_control":{"type":"ephemeral"})(?=}?]}]}$)'
ORIGINS = sorted({origin for origin, *_ in TARGETS.values()})
IDS = ["c1", "c1", "c2", "", "functions.weather:0", "functions_weather_0", "x" * 90, "abcDEF123", "ü"]
TEXTS = ["", " \n", "Hello", "Köln \u2028", "lone \ud83d"]
FILES = [PNG, PDF, File("Z2lm", "image/gif"), File("d2F2", "audio/wav"), File("", "image/png")]
FILES += [File("YSxi", "text/csv", "a.csv"), File("bXA0", "video/mp4"), File.from_url("s3://shop/a.pdf")]
RESULTS = [None, "", "sunny", {"$ref": "#/a"}, [1, 2], {"ok": True}]


def signature_of(origin):
    return base64.b64encode(origin.ljust(48).encode()).decode()


def random_assistant(rng, likely_origin):
    origin = rng.choice([likely_origin, rng.choice(ORIGINS), None])
    blocks = []
    for _ in range(rng.randrange(5)):
        signature = rng.choice([None, signature_of(origin or "nobody")])
        own = {"origin": origin, "signature": signature}
        if origin == "openai:gpt-5.2":
            own["extra"] = {"id": f"item_{rng.getrandbits(64)}"}
        plain = own if origin and "gemini" in origin else own | {"signature": None}
        name = rng.choice(["weather", "files.read", ""])
        thinking, text = Thinking(rng.choice(TEXTS), **own), Text(rng.choice(TEXTS), **plain)
        call = ToolCall(rng.choice(IDS), name, rng.choice([{}, {"city": "Rome"}]), **plain)
        blocks.append(rng.choice([thinking, text, call]))
    stop_reason = rng.choice([None, "stop", "tool_use", "max_tokens", "interrupted", "error"])
    return AssistantMessage(blocks, stop_reason=stop_reason)


def random_history(seed, likely_origin):
    rng, messages = random.Random(seed), []

    def result(call_id):
        files = rng.sample(FILES, rng.choice([0, 0, 2]))
        return ToolResultMessage(call_id, "weather", rng.choice(RESULTS), rng.random() < 0.3, files=files)

    for _ in range(rng.randrange(10)):
        kind = rng.random()
        if kind < 0.3:
            parts = rng.choices([*TEXTS, *map(Text, TEXTS), *FILES], k=rng.randrange(3))
            messages.append(UserMessage(parts))
            if any(isinstance(part, File) for part in parts):
                messages.append(UserMessage(rng.choice(TEXTS)))
        elif kind < 0.4:
            messages.append(result(rng.choice(IDS)))
        else:
            messages.append(message := random_assistant(rng, likely_origin))
            calls = message.tool_calls
            answered = rng.sample(calls, rng.choice([len(calls), rng.randint(0, len(calls))]))
            messages += [result(call.id) for call in answered]
    return messages


def has_new_file(messages):
    return (
        messages and messages[-1].role == "user" and any(type(part) is File for part in messages[-1].content)
    )


@pytest.fixture
async def server():
    async with Server(document({"error": "seen"}, 400)) as server:
        yield server


def connect(target, server):
    origin, options, *_ = TARGETS[target]
    factory = partial(ai.openai, "gpt-5.2") if options else partial(ai.provider, origin)
    if origin.startswith("vertex"):
        factory, options = partial(ai.vertex, origin.partition(":")[2]), {"project": "shop"}
    return factory(base_url=server.url, api_key="test-key", **options)


@pytest.mark.parametrize("target", TARGETS)
async def test_any_history_makes_a_request_that_the_vendor_accepts(target, server):
    origin, _, accepts, fits_sdk = TARGETS[target]
    provider = connect(target, server)
    for seed in range(150):
        messages = random_history(seed, origin)
        stored = copy.deepcopy(messages)
        sent = (await body_sent(provider, server, messages, tools=[WEATHER])).decode()
        accepts(json.loads(sent))
        if fits_sdk and seed < 40:
            fits_sdk(json.loads(sent))
        assert not any(signature_of(other) in sent for other in [*ORIGINS, "nobody"] if other != origin)
        assert "\\ud83d" not in sent
        assert messages == stored


@pytest.mark.parametrize("target", TARGETS)
async def test_a_growing_history_gives_the_bytes_of_a_fresh_one(target, server):
    provider = connect(target, server)
    for seed in range(25):
        history, rng, memo = [], random.Random(seed), {}
        for message in random_history(seed, TARGETS[target][0]):
            history.append(message)
            if rng.random() < 0.7 and not has_new_file(history):
                options = {"system_prompt": rng.choice([None, "Be brief."])}
                if rng.random() < 0.2:  # as middleware might
                    history[rng.randrange(len(history))] = UserMessage("Edited.")
                with contextlib.suppress(ai.ProviderError):
                    await provider.send(ai.Request(messages=history, **options), ai.Outlet(memo=memo))
                grown = server.requests[-1].body
                assert grown == await body_sent(provider, server, list(history), **options)


@pytest.mark.parametrize("target", TARGETS)
async def test_each_request_starts_with_the_bytes_of_the_one_before(target, server):
    provider, messages, before = connect(target, server), [UserMessage("Hi")], b""
    for _ in range(4):
        sent = await body_sent(provider, server, messages, tools=[WEATHER], system_prompt="Be brief.")
        sent = re.sub(MARK_AT_THE_END, b"", sent)
        assert sent.startswith(before.removesuffix(b"]}"))
        before = sent
        messages += AssistantMessage([ToolCall("a.b", "weather", {})]), ToolResultMessage("a.b", "weather", 1)


@pytest.mark.parametrize("call_id", [Rules().call_id, "[a-zA-Z0-9]{9}"])
def test_repairing_twice_changes_nothing(call_id):
    for seed in range(1000):
        origin = ORIGINS[seed % len(ORIGINS)]
        once = repair(random_history(seed, origin), Rules(call_id=call_id), origin)
        assert repair(once, Rules(call_id=call_id), origin) == once, seed


def test_repair_loses_no_call_and_nothing_that_the_user_said():
    def contents(messages):
        parts = [part for message in messages if message.role == "user" for part in message.content]
        texts = [getattr(part, "text", part) for part in parts if not isinstance(part, File)]
        calls = [call for message in messages if message.role == "assistant" for call in message.tool_calls]
        return [text for text in texts if text in TEXTS and text.strip()], [call.args for call in calls]

    for seed in range(500):
        messages = random_history(seed, ORIGINS[0])
        assert contents(repair(messages)) == contents(messages), seed


@pytest.mark.parametrize("target", TARGETS)
async def test_a_turn_with_novas_own_blocks_moves_to_any_provider(target, server):
    image = {"image": {"format": "png", "source": {"bytes": PNG.data}}}
    completion, _ = await exchange(
        ai.bedrock, "us.amazon.nova-pro-v1:0", converse_stream(image, *CONVERSE_TURN)
    )
    sent = await body_sent(connect(target, server), server, [UserMessage("Hi"), completion.message])
    TARGETS[target][2](json.loads(sent))
    assert b"Let me look." in sent and b"nova_grounding" not in sent and b"sig1" not in sent


class Address(BaseModel):
    city: str
    floor: int | None = None


class Person(BaseModel):
    home: Address
    tags: list[str] = []


@pytest.mark.parametrize("effort", [None, "none", "minimal", "low", "medium", "high", "xhigh", "max"])
@pytest.mark.parametrize("target", [name for name, row in TARGETS.items() if row[3]])
async def test_every_option_fits_the_vendors_sdk(target, effort, server):
    *_, accepts, fits_sdk = TARGETS[target]
    schema = Person.model_json_schema() | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    messages = [
        UserMessage(["Look.", PNG, PDF]),
        AssistantMessage([Text("Yes."), ToolCall("c1", "weather", {})]),
        ToolResultMessage("c1", "weather", "no", True, files=[PNG, PDF]),
    ]
    sent = await body_sent(
        connect(target, server),
        server,
        messages,
        system_prompt="Be brief.",
        tools=[WEATHER, ToolSpec("save", "", schema), ToolSpec("ping", "", {})],
        response_format=ResponseFormat(schema),
        temperature=0.5,
        max_output_tokens=3000,
        reasoning_effort=effort,
    )
    accepts(json.loads(sent))
    fits_sdk(json.loads(sent))


@pytest.mark.parametrize("target", [name for name, row in TARGETS.items() if row[3]])
async def test_the_sdk_check_finds_an_unknown_key_deep_in_a_list(target, server):
    body = json.loads(await body_sent(connect(target, server), server, [UserMessage(["Look.", PNG])]))
    message = (body.get("input") or body.get("messages") or body["contents"])[0]
    (message.get("content") or message["parts"])[1]["surprise"] = 1
    with pytest.raises((AssertionError, ValueError)):
        TARGETS[target][3](body)


@pytest.mark.parametrize("target", TARGETS)
async def test_the_vendors_rules_find_a_missing_result(target, server):
    messages = [UserMessage("Hi"), AssistantMessage([ToolCall("c1", "weather", {})])]
    body = json.loads(await body_sent(connect(target, server), server, messages))
    sent = body.get("input") or body.get("messages") or body["contents"]
    sent[-1] = sent[0]
    with pytest.raises(AssertionError):
        TARGETS[target][2](body)
