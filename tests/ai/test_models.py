"""What a model, a host and the environment decide about a request, and what it costs."""

import json
import os

import pytest

from nessi import ai
from nessi.ai import AssistantMessage, Text, UserMessage
from tests.support.protocols import (
    PDF,
    PNG,
    claude_stream,
    exchange,
    gemini_chunk,
    openai_stream,
    openai_text,
    stream,
)
from tests.support.server import Response, Server, chat, chat_delta, document, sse

NO = document({"error": "No"}, 401)
HI = {"type": "text", "text": "Hi"}


@pytest.fixture(autouse=True)
def no_vendor_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "AZURE_OPENAI_", "GOOGLE_", "GEMINI_", "GROQ_")):
            monkeypatch.delenv(name)


async def sent(spec, **options):
    async with Server(NO) as server:
        with pytest.raises(ai.ProviderError):
            await ai.provider(spec, base_url=server.url, api_key="k").complete("Hi", **options)
    return server.requests[0].json


@pytest.mark.parametrize(
    "host", ["openai:{}", "azure:Prod-{}", "openrouter:openai/{}", "openai_compatible:ft:{}:acme"]
)
@pytest.mark.parametrize(
    ("model", "effort", "sent_effort", "has_temperature"),
    [
        ("gpt-4.1", "high", None, True),
        ("gpt-5-chat-latest", None, None, True),
        ("o4-mini", "none", "low", False),
        ("gpt-5-2025-08-07", "none", "minimal", False),
        ("gpt-5-pro", "low", "high", False),
        ("gpt-5.1", "xhigh", "high", False),
        ("gpt-5.2", None, None, True),
        ("gpt-5.2", "minimal", "low", False),
        ("gpt-5.2-pro", None, None, False),
        ("gpt-5.3-codex", "none", "low", False),
        ("gpt-5.5", None, None, False),
        ("gpt-5.5", "none", "none", True),
        ("gpt-5.6-sol", None, None, False),
        ("gpt-6-astra", "none", "low", False),
        ("gpt-7", None, None, False),
        ("gpt-oss-120b", "high", "high", True),
    ],
)
async def test_openais_models_get_what_they_take(host, model, effort, sent_effort, has_temperature):
    body = await sent(host.format(model), temperature=0.2, reasoning_effort=effort)
    assert body.get("reasoning", {}).get("effort", body.get("reasoning_effort")) == sent_effort
    assert ("temperature" in body) is has_temperature


THINKING = {"thinking": {"type": "enabled", "budget_tokens": 2000}}


@pytest.mark.parametrize(
    ("spec", "extra", "has_temperature"),
    [
        ("openai:gpt-5.2", {"reasoning": {"effort": "high"}}, False),
        ("openai:gpt-5.5", {"reasoning": {"effort": "none"}}, True),
        ("openai_compatible:gpt-5.2", {"reasoning_effort": "low"}, False),
        ("anthropic:claude-sonnet-4-5", THINKING, False),
        ("anthropic:claude-sonnet-4-6", {"thinking": {"type": "adaptive"}}, False),
        ("anthropic:claude-sonnet-4-5", {"thinking": {"type": "disabled"}}, True),
        ("anthropic:Claude_Opus_4_7", None, False),
        ("openrouter:anthropic/claude-sonnet-4.5", {"reasoning": {"max_tokens": 2000}}, False),
        ("openai_compatible:claude-sonnet-4@20250514", THINKING, False),
        ("openai_compatible:claude-sonnet-4@20250514", None, True),
        ("openai_compatible:us.anthropic.claude-opus-4-7-v1:0", None, False),
    ],
)
async def test_temperature_is_left_out_while_a_model_thinks(spec, extra, has_temperature):
    assert ("temperature" in await sent(spec, temperature=0.2, extra_body=extra)) is has_temperature


async def test_a_reasoning_model_behind_a_gateway_gets_its_own_name_for_the_limit():
    body = await sent("openai_compatible:gpt-6-astra", max_output_tokens=9, reasoning_effort="max")
    assert (body["max_completion_tokens"], body["reasoning_effort"]) == (9, "xhigh")


def later(file):
    return [UserMessage([file]), AssistantMessage([Text("Hm.")]), UserMessage("So?")]


@pytest.mark.parametrize("deployment", ["gpt-4.1", "ours"])
async def test_azure_gets_a_pdf_over_responses(deployment):
    def azure(request):
        return openai_stream(openai_text("Read.")) if request.path == "/responses" else chat("Chat.")

    async with Server(azure) as server:
        model = ai.provider(f"azure:{deployment}", base_url=server.url, api_key="k")
        answers = [(await model.complete(each)).text for each in ("Hi", [UserMessage([PDF])], later(PDF))]
    assert answers == ["Chat.", "Read.", "Read."]
    assert all(PDF.data.encode() in request.body for request in server.requests[1:])


async def test_an_azure_model_without_responses_refuses_a_new_pdf_and_gets_a_note_for_an_old_one():
    def azure(request):
        return (
            document({"error": "Not for this model"}, 400) if request.path == "/responses" else chat("Chat.")
        )

    async with Server(azure) as server:
        model = ai.provider("azure:llama", base_url=server.url, api_key="k")
        with pytest.raises(ai.ProviderError, match="Not for this model"):
            await model.complete([UserMessage([PDF])])
        assert (await model.complete(later(PDF))).text == "Chat."
    assert b"A file is left out" in server.requests[-1].body


def ollama(shown):
    def answer(request):
        if request.path == "/api/show":
            return shown
        if request.json.get("think"):
            return document({"error": '"m" does not support thinking'}, 400)
        return Response([json.dumps({"message": {"content": "Hi"}, "done": True}).encode()], headers={})

    return Server(answer)


async def test_ollama_is_asked_once_whether_a_model_sees_and_only_for_an_image():
    async with ollama(document({"capabilities": ["completion"]})) as server:
        model = ai.ollama("m", base_url=server.url)
        await model.complete("Hi")
        with pytest.raises(ai.ProviderError) as caught:
            await model.complete([UserMessage([PNG])])
        await model.complete(later(PNG))
    assert caught.value.reason == "unsupported_file"
    assert [request.path for request in server.requests] == ["/api/chat", "/api/show", "/api/chat"]
    assert b"A file is left out" in server.requests[-1].body and b"images" not in server.requests[-1].body


@pytest.mark.parametrize(
    "shown", [document({"capabilities": ["vision"]}), document({}), document("None", 404)]
)
async def test_ollama_gets_images_unless_it_says_that_the_model_is_blind(shown):
    async with ollama(shown) as server:
        await ai.ollama("m", base_url=server.url).complete([UserMessage([PNG])])
    assert server.requests[-1].json["messages"][0]["images"] == [PNG.data]


async def test_an_ollama_model_that_cannot_think_answers_without():
    async with ollama(NO) as server:
        model = ai.ollama("m", base_url=server.url)
        assert [(await model.complete("Hi", reasoning_effort="low")).text for _ in range(2)] == ["Hi", "Hi"]
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("openai", "OPENAI_BASE_URL", "/responses"),
        ("anthropic", "ANTHROPIC_BASE_URL", "/v1/messages"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", "/v1beta/models/m:streamGenerateContent?alt=sse"),
        ("groq", "GROQ_BASE_URL", "/openai/v1/chat/completions"),
    ],
)
async def test_a_gateway_in_the_environment_is_used_unless_an_address_is_given(
    name, variable, path, monkeypatch
):
    async with Server(NO) as gateway, Server(NO) as given:
        monkeypatch.setenv(variable, given.url)
        early = ai.provider(f"{name}:m", api_key="k")
        assert early.base_url.startswith(given.url)
        monkeypatch.setenv(variable, gateway.url + "/")
        for model in (
            early,
            ai.provider(f"{name}:m", api_key="k"),
            ai.provider(f"{name}:m", api_key="k", base_url=given.url),
        ):
            with pytest.raises(ai.ProviderError):
                await model.complete("Hi")
    assert ([request.path for request in gateway.requests], len(given.requests)) == ([path, path], 1)


async def test_anthropics_token_is_a_bearer_token_that_yields_to_a_key(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "gateway-token")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: red\nX-Route: a:b")
    async with Server(document({"error": "gateway-token is wrong"}, 401), claude_stream(HI)) as server:
        with pytest.raises(ai.ProviderError, match=r"\*\*\* is wrong"):
            await ai.anthropic("m", base_url=server.url).complete("Hi")
        await ai.anthropic("m", base_url=server.url, api_key="key").complete("Hi")
    names = "authorization", "x-api-key", "x-route"
    assert [[request.headers.get(name) for name in names] for request in server.requests] == [
        ["Bearer gateway-token", None, "a:b"],
        [None, "key", "a:b"],
    ]


async def test_openais_variables_hold_for_transcription_too(monkeypatch):
    async with Server(openai_stream(openai_text("Hi")), document({"text": "Hi"})) as server:
        for name, value in {"BASE_URL": server.url, "API_KEY": "k", "PROJECT_ID": "p", "ORG_ID": "o"}.items():
            monkeypatch.setenv(f"OPENAI_{name}", value)
        speech, model = ai.openai_compatible_transcription("m"), ai.openai("m")
        assert model.base_url == server.url
        await model.complete("Hi")
        await speech.transcribe(b"audio")
    for request in server.requests:
        found = [request.headers[name] for name in ("authorization", "openai-project", "openai-organization")]
        assert found == ["Bearer k", "p", "o"]


async def billed(spec, response):
    def factory(_, **options):
        return ai.provider(spec, rates="dollars", **options)

    return (await exchange(factory, "", response))[0].usage


async def test_cache_writes_for_an_hour_cost_twice_the_input():
    counts = {"cache_creation_input_tokens": 100_000, "input_tokens": 0}
    first = counts | {"cache_creation": {"ephemeral_1h_input_tokens": 100_000}}
    usage = await billed(
        "anthropic:claude-sonnet-4-5", claude_stream(HI, first_usage=first, last_usage=counts)
    )
    assert usage.credits_used == pytest.approx(0.60)
    assert ai.Rates(cache_write=2, cache_write_1h=3).price(usage) == 300_000


async def test_every_iteration_is_counted_at_the_price_of_its_model():
    iterations = [
        {"type": "compaction", "input_tokens": 55_196, "output_tokens": 100},
        {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 1000, "output_tokens": 10},
        {"type": "message", "input_tokens": 229, "output_tokens": 5},
    ]
    last = {"input_tokens": 229, "output_tokens": 5, "iterations": iterations}
    usage = await billed("anthropic:claude-sonnet-4-6", claude_stream(HI, last_usage=last))
    assert (usage.input, usage.output) == (56_425, 115)
    assert usage.credits_used == pytest.approx((55_425 * 3 + 105 * 15 + 1000 * 5 + 10 * 25) / 1e6)


def chat_tier(tier):
    counts = {"prompt_tokens": 10, "completion_tokens": 5}
    return Response([chat_delta(content="Hi"), sse({"usage": counts, "service_tier": tier}), sse("[DONE]")])


def gemini_tier(tier):
    return stream(
        [gemini_chunk({"text": "Hi"}, finish="STOP", usage={"promptTokenCount": 9, "serviceTier": tier})]
    )


@pytest.mark.parametrize(
    ("spec", "respond", "tier", "factor"),
    [
        ("openai:gpt-5.4", lambda tier: openai_stream(openai_text("Hi"), service_tier=tier), "flex", 0.5),
        ("openai:gpt-5.4", lambda tier: openai_stream(openai_text("Hi"), service_tier=tier), "priority", 2),
        ("gemini:gemini-3.8-flash-lite-tts", gemini_tier, "flex", 0.5),
        ("anthropic:claude-opus-4-8", lambda tier: claude_stream(HI, last_usage={"speed": tier}), "fast", 2),
        (
            "anthropic:claude-opus-4-8",
            lambda tier: claude_stream(HI, last_usage={"service_tier": tier}),
            "batch",
            0.5,
        ),
    ],
)
async def test_a_service_tier_has_its_own_price(spec, respond, tier, factor):
    standard, other = await billed(spec, respond("standard")), await billed(spec, respond(tier))
    assert (standard.service_tier, other.service_tier) == (None, tier)
    assert other.credits_used == pytest.approx(standard.credits_used * factor)


async def test_chat_completions_tells_its_tier_too():
    assert (await exchange(ai.vllm, "m", chat_tier("flex")))[0].usage.service_tier == "flex"
