"""Ollama's own API."""

import json

import ollama._types as sdk
import pytest

from nessi import ai
from nessi.ai import (
    AssistantMessage,
    ResponseFormat,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from tests.support.protocols import PNG, WEATHER, exchange
from tests.support.server import Response, Server, document

DONE = {
    "done": True,
    "done_reason": "stop",
    "prompt_eval_count": 10,
    "prompt_eval_cached_count": 4,
    "eval_count": 5,
}
CALL = {"function": {"name": "weather", "arguments": {"city": "Köln"}}}


def lines(*values, content_type="application/x-ndjson"):
    return Response(
        [json.dumps(value).encode() + b"\n" for value in values], 200, {"content-type": content_type}
    )


@pytest.mark.parametrize("content_type", ["application/x-ndjson", "application/json"])
async def test_thinking_text_and_calls(content_type):
    messages = {"thinking": "Hm."}, {"content": "Wait."}, {"tool_calls": [CALL, CALL]}
    response = lines(*({"message": message} for message in messages), DONE, content_type=content_type)
    completion, _ = await exchange(ai.ollama, "m", response)
    thinking, text, first, second = completion.message.content
    assert (thinking.thinking, text.text, first.args, second.name) == (
        "Hm.",
        "Wait.",
        {"city": "Köln"},
        "weather",
    )
    assert first.id != second.id
    assert (completion.finish_reason, completion.usage) == ("tool_use", Usage(10, 5, cache_read=4))


async def test_the_token_limit_is_reported():
    completion, _ = await exchange(ai.ollama, "m", lines(DONE | {"done_reason": "length"}))
    assert completion.finish_reason == "max_tokens"


@pytest.mark.parametrize(
    ("last", "reason"), [({"error": "runner crashed"}, "server"), ({"done": False}, "truncated")]
)
async def test_half_an_answer_is_a_failure(last, reason):
    with pytest.raises(ai.ProviderError) as caught:
        await exchange(ai.ollama, "m", lines({"message": {"content": "Hi"}}, last))
    assert (caught.value.reason, caught.value.retryable) == (reason, True)


@pytest.mark.parametrize("option", ["num_ctx", "context_window"])
async def test_a_long_prompt_is_an_overflow_and_never_cut(option):
    async with Server(document({"error": "the input length exceeds the context length"}, 400)) as server:
        provider = ai.ollama("m", base_url=server.url, **{option: 8192})
        with pytest.raises(ai.ProviderError) as caught:
            await provider.complete("Hi")
    [request] = server.requests
    assert (request.path, request.json["truncate"], request.json["shift"]) == ("/api/chat", False, False)
    assert request.json["options"]["num_ctx"] == provider.context_window == 8192
    assert caught.value.context_overflow


@pytest.mark.parametrize(("effort", "think"), [("none", False), ("minimal", "low"), ("high", "high")])
async def test_requests_fit_ollamas_sdk(effort, think):
    blocks = Thinking("Hm.", origin="ollama:m"), Text("Yes."), ToolCall("c1", "weather", {"city": "Rome"})
    messages = [
        UserMessage("Hi"),
        AssistantMessage(blocks),
        ToolResultMessage("c1", "weather", {"c": 9}, files=[PNG]),
    ]
    options = {
        "system_prompt": "Be brief.",
        "temperature": 0,
        "max_output_tokens": 9,
        "reasoning_effort": effort,
    }
    format = ResponseFormat(WEATHER.parameters)
    _, request = await exchange(
        ai.ollama, "m", lines(DONE), messages=messages, tools=[WEATHER], response_format=format, **options
    )
    body = request.json
    call = {"id": "c1", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
    assert body["messages"][2:] == [
        {"role": "assistant", "content": "Yes.", "thinking": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_name": "weather", "tool_call_id": "c1", "content": '{"c":9}'},
        {"role": "user", "content": "Files from weather (call c1):", "images": [PNG.data]},
    ]
    assert (body["think"], body["format"]) == (think, format.schema)
    assert sdk.Options(**body["options"]).model_dump(exclude_none=True) == {
        "temperature": 0,
        "num_predict": 9,
    }
    # The server knows these two; the SDK does not yet.
    assert body.keys() - sdk.ChatRequest.model_fields.keys() <= {"truncate", "shift"}
    sdk.ChatRequest.model_validate(body)
    for message in body["messages"]:
        sdk.Message.model_validate(
            message | {"images": [{"value": data} for data in message.get("images", ())]}
        )


@pytest.mark.parametrize(
    ("variable", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":11500", "http://127.0.0.1:11500"),
        ("[::1]:11500", "http://[::1]:11500"),
        ("gpu-box", "http://gpu-box:11434"),
        ("https://gpu-box/ollama/", "https://gpu-box/ollama"),
    ],
)
def test_ollama_host_gives_the_default_address(variable, address, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", variable)
    assert ai.ollama("m").base_url == address


@pytest.mark.parametrize("count", [1, 2])
async def test_an_unfinished_answer_that_is_labelled_as_json_is_cut_short(count):
    unfinished = [{"message": {"content": "Half"}, "done": False}] * count
    with pytest.raises(ai.ProviderError) as caught:
        await exchange(ai.ollama, "m", lines(*unfinished, content_type="application/json"))
    assert (caught.value.reason, caught.value.retryable) == ("truncated", True)
