"""Bedrock's Converse protocol, on recorded responses and on a stand-in."""

import base64
import json
import random
from itertools import pairwise
from urllib.parse import unquote

import pytest
from botocore.eventstream import EventStreamBuffer

import nessi
from nessi import ai
from nessi.ai import AssistantMessage, File, ToolCall, ToolResultMessage, UserMessage
from tests.support import vendor_rules as rules
from tests.support.clouds import (
    CONVERSE_TURN,
    aws_event,
    aws_message,
    converse_stream,
    converse_whole,
    event_stream,
    isolate,
)
from tests.support.outside import shared
from tests.support.protocols import PDF, PNG, WEATHER, exchange
from tests.support.server import Response, Server, document

CLAUDE, NOVA = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "us.amazon.nova-2-lite-v1:0"
LLAMA = "us.meta.llama3-3-70b-instruct-v1:0"
PROFILE = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"
CASES = {
    path.stem: json.loads(path.read_bytes()) for path in sorted(shared("wire-more").glob("bedrock/*.json"))
}
OK = converse_stream({"text": "OK"})
CACHE_POINT = {"cachePoint": {"type": "default"}}
CALLED = [
    UserMessage("Hi"),
    AssistantMessage([ToolCall("t1", "weather", {"city": "Rome"})]),
    ToolResultMessage("t1", "weather", "sunny"),
]
FORMS = pytest.mark.parametrize("form", [converse_stream, converse_whole])


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


async def sent(model, messages="Hi", **options):
    _, request = await exchange(ai.bedrock, model, OK, messages=messages, **options)
    rules.fits_converse(request.json)
    return request.json


def recorded_parts(case, body):
    """The response's JSON objects at any depth, as botocore reads them."""
    values = [body]
    if case["streaming"] and case["status"] == 200:
        (buffer := EventStreamBuffer()).add_data(body)
        values = [message.payload for message in buffer]
    found = []
    for value in values:
        json.loads(value, object_hook=lambda each: found.append(each) or each)
    return found


@pytest.mark.parametrize("in_pieces", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("name", CASES)
async def test_recorded_response(name, in_pieces):
    case = CASES[name]
    body = base64.b64decode(case["body_base64"]) if case.get("body_base64") else case["body"].encode()
    places = random.Random(name).sample(range(len(body)), min(len(body), 60) * in_pieces)
    chunks = [each for a, b in pairwise([0, *sorted(places), len(body)]) for each in (body[a:b], 0, 0)]
    model, expected = unquote(case["endpoint"].split("/")[2]), case["expected"]
    async with Server(Response(chunks, case["status"], case["headers"]), OK) as server:
        provider = ai.bedrock(model, base_url=server.url, api_key="key", retries=0, stream=case["streaming"])
        if error := expected.get("error"):
            with pytest.raises(ai.ProviderError) as caught:
                await provider.complete("Hi")
            assert caught.value.status == error["status"] and error["message"] in caught.value.message
            return
        completion = await provider.complete("Hi")
        message, usage = completion.message, completion.usage
        results = [ToolResultMessage(call.id, call.name, "done") for call in message.tool_calls]
        await provider.complete([UserMessage("Hi"), message, *(results or [UserMessage("More.")])])

    assert unquote(server.requests[0].path) == unquote(case["endpoint"])
    found = {
        "text": message.text,
        "thinking_parts": [block.thinking for block in message.content if block.type == "thinking"],
        "tool_calls": [{"name": call.name, "args": call.args} for call in message.tool_calls],
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "cache_read_tokens": usage.cache_read,
        "finish": completion.finish_reason,
    }
    assert found == {key: value for key, value in expected.items() if key != "cited_urls"}
    parts, back = recorded_parts(case, body), server.requests[1]
    urls = {part[key] for part in parts for key in ("url", "source") if isinstance(part.get(key), str)}
    assert {citation.url for citation in message.citations if citation.url} == urls
    assert bool(message.citations) == any("location" in part for part in parts)
    for key in ("signature", "redactedContent", "toolUseId"):
        assert all(f'"{key}":"{part[key]}"'.encode() in back.body for part in parts if part.get(key))
    rules.fits_converse(back.json)
    rules.converse(back.json, next((each for each in ("claude", "nova") if each in model), "other"))


@FORMS
async def test_a_turn_goes_back_as_it_came(form):
    completion, _ = await exchange(ai.bedrock, NOVA, form(*CONVERSE_TURN, stop="tool_use"))
    kinds = ["thinking", "thinking", "vendor", "vendor", "text", "tool_call", "tool_call"]
    assert [block.type for block in completion.message.content] == kinds
    history = [UserMessage("Hi"), completion.message]
    assert (await sent(NOVA, history, tools=[WEATHER]))["messages"][1]["content"] == list(CONVERSE_TURN)
    assert (await sent(CLAUDE, history, tools=[WEATHER]))["messages"][1]["content"] == list(CONVERSE_TURN[4:])


async def test_a_use_of_novas_tool_without_its_result_stays_behind():
    completion, _ = await exchange(ai.bedrock, NOVA, converse_stream({"text": "So"}, CONVERSE_TURN[2]))
    body = await sent(NOVA, [UserMessage("Hi"), completion.message, UserMessage("And?")])
    assert body["messages"][1]["content"] == [{"text": "So"}]


@FORMS
async def test_what_a_response_tells_of_itself(form):
    usage = {"inputTokens": 3, "outputTokens": 5, "cacheReadInputTokens": 100, "cacheWriteInputTokens": 20}
    response = form(
        {"image": {"format": "png", "source": {"bytes": PNG.data}}},
        usage=usage | {"cacheDetails": [{"ttl": "1h", "inputTokens": 15}]},
        serviceTier={"type": "flex"},
        trace={"promptRouter": {"invokedModelId": NOVA}},
    )
    response.headers["x-amzn-RequestId"] = "request-1"
    message = (await exchange(ai.bedrock, PROFILE, response))[0].message
    assert (message.response_id, message.response_model) == ("request-1", NOVA)
    assert [(file.data, file.media_type) for file in message.files] == [(PNG.data, "image/png")]
    usage = message.usage
    assert (usage.input, usage.cache_read, usage.cache_write, usage.cache_write_1h) == (123, 100, 20, 15)
    assert usage.service_tier == "flex"


async def test_an_agent_calls_a_tool_and_answers():
    @nessi.tool
    def weather(city: str) -> str:
        """Tell the weather."""
        return f"sunny in {city}"

    async with Server(converse_stream(CONVERSE_TURN[5], stop="tool_use"), OK) as server:
        provider = ai.provider(f"bedrock:{CLAUDE}", base_url=server.url, api_key="key")
        assert (await nessi.Agent(provider, tools=[weather]).run("Hi")).text == "OK"
    result = {"toolResult": {"toolUseId": "t1", "content": [{"text": "sunny in Köln"}]}}
    assert server.requests[1].json["messages"][2] == {"role": "user", "content": [result, CACHE_POINT]}


@pytest.mark.parametrize("model", [CLAUDE, NOVA, PROFILE])
async def test_cache_points_follow_the_system_prompt_and_the_conversation(model):
    body = await sent(model, system_prompt="Be brief.")
    assert body["system"] == [{"text": "Be brief."}, CACHE_POINT]
    assert body["messages"] == [{"role": "user", "content": [{"text": "Hi"}, CACHE_POINT]}]
    assert "cache" not in json.dumps(
        await sent(model, system_prompt="So.", extra_body={"cache_control": None})
    )


async def test_cache_points_that_a_model_refuses_are_left_out_from_then_on():
    words = "You invoked an unsupported model or your request did not allow prompt caching."
    async with Server(document({"message": words}, 403), OK) as server:
        provider = ai.bedrock(PROFILE, base_url=server.url, api_key="key", retries=0)
        assert [(await provider.complete("Hi")).text for _ in range(2)] == ["OK", "OK"]
    assert [b"cachePoint" in request.body for request in server.requests] == [True, False, False]


async def test_a_model_that_cannot_stream_with_tools_is_asked_for_whole_replies():
    refusal = document({"message": "This model doesn't support tool use in streaming mode."}, 400)
    async with Server(refusal, converse_whole({"text": "OK"})) as server:
        provider = ai.bedrock(LLAMA, base_url=server.url, api_key="key", retries=0)
        for tools in [WEATHER], [WEATHER], []:
            assert (await provider.complete("Hi", tools=tools)).text == "OK"
    paths = [request.path.rpartition("/")[2] for request in server.requests]
    assert paths == ["converse-stream", "converse", "converse", "converse-stream"]


@pytest.mark.parametrize(
    ("choice", "wire"),
    [("auto", None), ("required", {"any": {}}), ("weather", {"tool": {"name": "weather"}})],
)
async def test_tool_choice(choice, wire):
    assert (await sent(CLAUDE, tools=[WEATHER], tool_choice=choice))["toolConfig"].get("toolChoice") == wire


@pytest.mark.parametrize(("model", "effort"), [(CLAUDE, "low"), (LLAMA, None)])
async def test_a_model_that_cannot_be_forced_is_asked(model, effort):
    body = await sent(model, tools=[WEATHER], tool_choice="weather", reasoning_effort=effort)
    assert "toolChoice" not in body["toolConfig"] and "weather" in body["system"][0]["text"]


async def test_with_calls_forbidden_no_tool_is_offered_and_old_calls_are_text():
    body = await sent(CLAUDE, CALLED, tools=[WEATHER], tool_choice="none")
    text = json.dumps(body)
    assert "toolConfig" not in body and "toolUse" not in text and "Rome" in text and "sunny" in text
    rules.converse(body, "claude")


async def test_a_history_with_calls_can_be_sent_without_tools():
    rules.converse(await sent(CLAUDE, CALLED), "claude")
    assert "toolConfig" not in await sent(CLAUDE)


async def test_nova_has_tools_of_its_own_and_claude_says_that_it_has_none():
    tools = (await sent(NOVA, tools=[ai.web_search(), ai.code_execution()]))["toolConfig"]["tools"]
    assert tools == [{"systemTool": {"name": name}} for name in ("nova_grounding", "nova_code_interpreter")]
    with pytest.raises(ai.ProviderError, match="has no web_search"):
        await sent(CLAUDE, tools=[ai.web_search()])


async def test_tools_in_extra_body_join_the_others():
    own = {"systemTool": {"name": "nova_grounding"}}
    tools = (await sent(NOVA, tools=[WEATHER], extra_body={"toolConfig": {"tools": [own]}}))["toolConfig"][
        "tools"
    ]
    assert own in tools and len(tools) == 2


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (CLAUDE, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        (
            "global.anthropic.claude-opus-4-7",
            {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "low"}},
        ),
        (NOVA, {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"}}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "low"}),
        ("qwen.qwen3-32b-v1:0", {"reasoning_config": "low"}),
    ],
)
async def test_each_family_is_asked_to_think_in_its_own_words(model, fields):
    assert (await sent(model, reasoning_effort="low"))["additionalModelRequestFields"] == fields


async def test_a_format_is_enforced_where_the_model_takes_one_and_asked_for_elsewhere():
    format = ai.ResponseFormat({"type": "object", "properties": {"city": {"type": "string"}}})
    structure = (await sent(CLAUDE, response_format=format))["outputConfig"]["textFormat"]["structure"]
    assert json.loads(structure["jsonSchema"]["schema"]) == format.schema | {"additionalProperties": False}
    body = await sent(NOVA, response_format=format)
    assert "outputConfig" not in body and "city" in body["system"][0]["text"]


async def test_documents_get_names_that_bedrock_takes_each_its_own():
    table = File.from_bytes(b"a,b", filename="Q3  übersicht_.csv")
    turn = [UserMessage([table, table, PDF]), AssistantMessage([ai.Text("Yes.")])]
    body = await sent(CLAUDE, [*turn * 40, UserMessage([table])])
    rules.converse(body, "claude")
    blocks = [
        each["document"] for message in body["messages"] for each in message["content"] if "document" in each
    ]
    assert [each["format"] for each in blocks] == ["csv", "csv", "pdf"] * 40 + ["csv"]


async def test_a_file_in_s3_is_named_and_one_on_the_web_is_an_error():
    body = await sent(NOVA, [UserMessage([File.from_url("s3://shop/a.png")])])
    source = {"s3Location": {"uri": "s3://shop/a.png"}}
    assert body["messages"][0]["content"] == [{"image": {"format": "png", "source": source}}]
    for model, url in (NOVA, "https://example.com/a.png"), (CLAUDE, "s3://shop/a.png"):
        with pytest.raises(ai.ProviderError, match="URL"):
            await sent(model, [UserMessage([File.from_url(url)])])


async def test_video_goes_to_nova_and_is_an_error_for_claude():
    message = [UserMessage(["Look.", File("dmlkZW8=", "video/quicktime")])]
    video = (await sent(NOVA, message))["messages"][0]["content"][1]
    assert video == {"video": {"format": "mov", "source": {"bytes": "dmlkZW8="}}}
    with pytest.raises(ai.ProviderError, match="video/quicktime"):
        await sent(CLAUDE, message)


@pytest.mark.parametrize(
    ("status", "words", "reason", "retryable"),
    [
        (400, "Input is too long for requested model.", "context_overflow", False),
        (400, "The model returned the following errors: Input Tokens Exceeded", "context_overflow", False),
        (400, "The provided model identifier is invalid.", "not_found", False),
        (400, "This model doesn't support documents.", "unsupported_file", False),
        (403, "You don't have access to the model with the specified model ID.", "auth", False),
        (424, "Model produced invalid sequence as part of ToolUse.", "server", True),
        (429, "Too many tokens, please wait before trying again.", "rate_limit", True),
        (429, "Too many tokens per day, please wait before trying again.", "quota", False),
        (503, "Bedrock is unable to process your request.", "server", True),
    ],
)
@pytest.mark.parametrize("key", ["message", "Message"])
async def test_errors_are_classified(status, words, reason, retryable, key):
    with pytest.raises(ai.ProviderError) as caught:
        await exchange(ai.bedrock, LLAMA, document({key: words}, status))
    assert (caught.value.reason, caught.value.retryable) == (reason, retryable)
    assert f"HTTP {status}: {words}" in caught.value.message


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("throttlingException", "rate_limit"),
        ("validationException", "bad_request"),
        ("modelStreamErrorException", "server"),
        ("serviceUnavailableException", "server"),
    ],
)
@pytest.mark.parametrize("kind", ["exception", "error"])
async def test_an_error_inside_a_stream(name, reason, kind):
    failure = {
        "exception": aws_message(
            {":exception-type": name, ":message-type": kind}, b'{"message": "It broke."}'
        ),
        "error": aws_message(
            {":error-code": name, ":error-message": "It broke.", ":message-type": kind}, b""
        ),
    }[kind]
    with pytest.raises(ai.ProviderError, match=r": It broke\.$") as caught:
        await exchange(ai.bedrock, NOVA, event_stream(*OK.chunks[:2], failure))
    assert caught.value.reason == reason


async def test_no_damaged_or_shortened_stream_passes_for_an_answer():
    whole = b"".join(OK.chunks[:-1])
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(1, len(whole), 7)]
    bodies = [*damaged, *(whole[:at] for at in range(0, len(whole), 7))]
    async with Server(*map(event_stream, bodies)) as server:
        provider = ai.bedrock(NOVA, base_url=server.url, api_key="key", retries=0)
        for _ in bodies:
            with pytest.raises(ai.ProviderError) as caught:
                await provider.complete("Hi")
            assert caught.value.retryable


@FORMS
async def test_a_call_that_the_token_limit_cut_off_is_not_made(form):
    call = {"toolUseId": "t1", "name": "weather", "input": '{"city": "Ro' if form is converse_stream else {}}
    completion, _ = await exchange(ai.bedrock, CLAUDE, form({"toolUse": call}, stop="max_tokens"))
    assert (completion.finish_reason, completion.message.tool_calls) == ("max_tokens", [])


@FORMS
async def test_a_guardrail_is_a_refusal(form):
    completion, _ = await exchange(ai.bedrock, NOVA, form({"text": "Sorry."}, stop="guardrail_intervened"))
    assert completion.finish_reason == "error" and "guardrail" in completion.refusal


async def test_a_malformed_call_is_asked_for_again():
    malformed = event_stream(aws_event("messageStop", stopReason="malformed_tool_use"))
    assert (await exchange(ai.bedrock, NOVA, malformed, OK, retries=1))[0].text == "OK"


def test_the_address_follows_the_region(monkeypatch, tmp_path):
    def region(model=NOVA, **options):
        url = ai.bedrock(model, **options).base_url
        return url.removeprefix("https://bedrock-runtime.").removesuffix(".amazonaws.com")

    with pytest.raises(ValueError, match="needs a region"):
        region()
    (tmp_path / "AWS_CONFIG_FILE").write_text("[default]\nregion = eu-north-1\n")
    assert region() == "eu-north-1"
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert (region(), region(PROFILE), region(region="ca-central-1")) == (
        "us-west-2",
        "eu-west-1",
        "ca-central-1",
    )
    with pytest.raises(ValueError, match="region must be"):
        region(region="example.com/")
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "http://127.0.0.1:1")
    assert region() == "http://127.0.0.1:1"


def test_list_prices_and_windows():
    provider = ai.bedrock("amazon.nova-pro-v1:0", region="us-east-1", rates="dollars")
    assert provider.rates.price(ai.Usage(1_000_000, 0)) == pytest.approx(0.8)
    assert provider.context_window == 300_000
    assert ai.dollar_rates("vertex:claude-haiku-4-5@20251001").price(ai.Usage(100_000, 0)) == pytest.approx(
        0.1
    )
