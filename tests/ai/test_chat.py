"""Chat Completions: what its hosts stream, and what each of them is sent."""

import json

import pytest
from mistralai.client.models import ChatCompletionStreamRequest
from msgspec.structs import replace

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
from tests.support.protocols import PDF, PNG, WEATHER, exchange
from tests.support.server import Response, chat, chat_call, chat_delta, document, sse
from tests.support.vendor_rules import fits_openai_chat

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL_ROUND = [
    UserMessage("Hi"),
    AssistantMessage([ToolCall("functions.weather:0", "weather", {})]),
    ToolResultMessage("functions.weather:0", "weather", "sunny"),
]


def named(spec, **given):
    return lambda _, **options: ai.provider(spec, **given, **options)


async def answer(response):
    return (await exchange(ai.openai_compatible, "m", response))[0]


async def sent(spec, messages="Hi", **options):
    return (await exchange(named(spec), "", chat("Hi"), messages=messages, **options))[1].json


async def returned(response, spec="openai_compatible:m", to=None):
    """A response's message, as it is sent again after being stored."""
    message = (await exchange(named(spec), "", response))[0].message
    stored = ai.from_json(ai.to_json(message), ai.Message)
    return (await sent(to or spec, [UserMessage("Hi"), stored, UserMessage("And?")]))["messages"][1]


def fragment(arguments=None, name=None, **fields):
    return chat_delta(tool_calls=[{"function": {"name": name, "arguments": arguments}} | fields])


A, B = ("a", {"x": 1}), ("b", {"y": 2})
X, Y = '{"x":1}', '{"y":2}'
CALLS = {
    "all at index 0": ([fragment(X, "a", index=0, id="1"), fragment(Y, "b", index=0, id="2")], [A, B]),
    "no index": ([fragment('{"x"', "a", id="1"), fragment(":1}"), fragment(Y, "b", id="2")], [A, B]),
    "index only at first": ([fragment("", "a", index=0, id="1"), fragment(X)], [A]),
    "empty ids": ([fragment(X, "a", index=0, id=""), fragment(Y, "b", index=1, id="")], [A, B]),
    "neither id nor index": ([fragment(X, "a"), fragment(X, "a"), fragment(Y, "b")], [A, A, B]),
    "one id twice": ([fragment(X, "a", index=0, id="1"), fragment(Y, "b", index=1, id="1")], [A, B]),
    "one id, index and name twice": (
        [fragment(X, "a", index=0, id="1"), fragment(Y, "a", index=0, id="1")],
        [A, ("a", {"y": 2})],
    ),
    "interleaved by index": (
        [fragment("{", "a", index=0, id="1"), fragment(Y, "b", index=1, id="2"), fragment('"x":1}', index=0)],
        [A, B],
    ),
    "interleaved by id": (
        [
            fragment("{", "a", index=0, id="1"),
            fragment(Y, "b", index=0, id="2"),
            fragment('"x":1}', index=0, id="1"),
        ],
        [A, B],
    ),
    "name on each fragment": ([fragment('{"x"', "a", index=0, id="1"), fragment(":1}", "a", index=0)], [A]),
    "new id on each fragment": (
        [fragment('{"x"', "a", index=0, id="1"), fragment(":1}", index=0, id="2")],
        [A],
    ),
    "name last": ([fragment(X, index=0, id="1"), fragment("", "a", index=0)], [A]),
    "name in pieces": ([fragment("", "a", index=0, id="1"), fragment(X, "b", index=0)], [("ab", {"x": 1})]),
    "sent twice": ([fragment(X, "a", index=0, id="1")] * 2, [A]),
    "arguments as an object": ([fragment({"x": 1}, "a", index=0, id=7)], [A]),
    "no arguments": (
        [fragment("", "a", index=0, id="1"), fragment(None, "b", index=1, id="2")],
        [("a", {}), ("b", {})],
    ),
    "empty entries": ([chat_delta(tool_calls=[None, {"index": 3}]), fragment(X, "a", id="1")], [A]),
    "a vendor's own tool": (
        [chat_delta(tool_calls=[{"id": "0", "type": "web_search"}]), fragment(X, "a")],
        [A],
    ),
}


@pytest.mark.parametrize("name", CALLS)
async def test_calls_are_told_apart(name):
    chunks, expected = CALLS[name]
    completion = await answer(chat(*chunks, finish="stop"))
    calls = completion.message.tool_calls
    assert [(call.name, call.args) for call in calls] == expected
    assert len({call.id for call in calls if call.id}) == len(expected)
    assert (completion.finish_reason, completion.issues) == ("tool_use", [])


@pytest.mark.parametrize(
    ("arguments", "finish", "kind", "reason"),
    [
        ('{"city": "Ro', "length", "cancelled_tool_call", "max_tokens"),
        ("", "length", "cancelled_tool_call", "max_tokens"),
        ("{city: Rome}", "tool_calls", "malformed_tool_call", "stop"),
        ("[1]", "tool_calls", "malformed_tool_call", "stop"),
    ],
)
async def test_a_broken_call_is_an_issue_and_never_goes_back_to_the_server(arguments, finish, kind, reason):
    response = chat("Wait.", chat_call("weather", arguments), finish=finish)
    completion = await answer(response)
    assert ([issue.kind for issue in completion.issues], completion.finish_reason) == ([kind], reason)
    assert await returned(response) == {"role": "assistant", "content": "Wait."}


async def test_empty_arguments_go_back_as_an_object():
    message = await returned(chat(chat_call("now", "")))
    assert message["tool_calls"] == [
        {"id": "c1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    ]


async def test_chunks_that_say_nothing_are_skipped():
    odd = [{"choices": []}, {"choices": None}, {"choices": [None, {"delta": None}]}, {"type": "ping"}, None]
    odd.append({"choices": [{"index": 1, "delta": {"content": "a second answer"}}], "error": None})
    parts = chat_delta(content=[{"type": "reference", "reference_ids": [1]}, {"type": "text", "text": "!"}])
    completion = await answer(chat(b": keep-alive\n\n", *map(sse, odd), "Hi", parts))
    assert (completion.text, completion.usage) == ("Hi!", Usage(10, 5))


def counts(prompt=100, completion=20, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion} | more


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([{"usage": counts(100, 1)}, {"usage": counts()}, {"usage": counts(0, 0)}], Usage(100, 20)),
        ([{"x_groq": {"usage": counts()}}], Usage(100, 20)),
        ([{"choices": [{"usage": counts(cached_tokens=60)}]}], Usage(100, 20, cache_read=60)),
        (
            [{"usage": counts(prompt_cache_hit_tokens=60, prompt_tokens_details=None)}],
            Usage(100, 20, cache_read=60),
        ),
        (
            [{"usage": counts(prompt_tokens_details={"cached_tokens": 60, "cache_write_tokens": 30})}],
            Usage(100, 20, cache_read=60, cache_write=30),
        ),
        (
            [{"usage": counts(total_tokens=120, completion_tokens_details={"reasoning_tokens": 15})}],
            Usage(100, 20, reasoning=15),
        ),
        (
            [{"usage": counts(total_tokens=170, completion_tokens_details={"reasoning_tokens": 50})}],
            Usage(100, 70, reasoning=50),
        ),
        ([{"usage": counts(total_tokens=170, prompt_tokens_details={"audio_tokens": 50})}], Usage(150, 20)),
        ([{"usage": counts(100.0, None)}], Usage(100, 0)),
    ],
)
async def test_usage_means_the_same_for_every_host(chunks, expected):
    response = Response([chat_delta(content="Hi"), *map(sse, chunks), sse("[DONE]")])
    assert (await answer(response)).usage == expected


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (chat("Hi", finish="model_length"), "max_tokens"),
        (chat("Hi", finish="content_filter"), "error"),
        (chat(chat_delta(refusal="No.")), "error"),
        (chat("Hi", finish="eos"), "stop"),
        (chat("Hi", finish="tool_calls"), "stop"),
    ],
)
async def test_finish_reasons(response, reason):
    assert (await answer(response)).finish_reason == reason


async def test_a_whole_reply_to_a_stream_request_is_read():
    calls = [{"id": "1", "function": {"name": "a", "arguments": X}}] * 2
    message = {"content": "Hi", "reasoning": "Hm.", "tool_calls": calls}
    completion = await answer(document({"choices": [{"message": message, "delta": {"content": ""}}]}))
    assert [block.type for block in completion.message.content] == [
        "thinking",
        "text",
        "tool_call",
        "tool_call",
    ]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_thinking_goes_back_under_its_own_name_and_only_to_its_model(field):
    response = chat(chat_delta(**{field: "Let me "}), chat_delta(**{field: "see."}), "Hi")
    assert await returned(response) == {"role": "assistant", "content": "Hi", field: "Let me see."}
    assert await returned(response, to="openai_compatible:other") == {"role": "assistant", "content": "Hi"}


async def test_thinking_under_both_names_counts_once():
    completion = await answer(chat(chat_delta(reasoning="Hm.", reasoning_content="Hm."), "Hi"))
    assert completion.message.content[0].thinking == "Hm."


CLAUDE = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
THOUGHTS = [
    chat_delta(reasoning=text, reasoning_details=[CLAUDE | {"text": text}]) for text in ("Let me ", "see.")
]
SIGNATURE = chat_delta(reasoning_details=[CLAUDE | {"signature": "sig"}])
SIGNED = CLAUDE | {"text": "Let me see.", "signature": "sig"}
SECRETS = [{"type": "reasoning.encrypted", "data": data, "id": f"rs_{data}", "index": 0} for data in "ab"]


@pytest.mark.parametrize(
    ("chunks", "details"),
    [
        ([*THOUGHTS, SIGNATURE, "Hi"], [SIGNED]),
        ([*THOUGHTS, "Hi", SIGNATURE], [SIGNED]),
        ([*THOUGHTS, SIGNATURE, *THOUGHTS, SIGNATURE, "Hi"], [SIGNED, SIGNED]),
        ([*(chat_delta(reasoning_details=[secret]) for secret in SECRETS), "Hi"], SECRETS),
        ([*THOUGHTS, "Hi"], None),
    ],
)
async def test_reasoning_details_go_back_whole_and_signed(chunks, details):
    message = await returned(chat(*chunks), "openrouter:anthropic/claude-sonnet-4.5")
    assert message == {"role": "assistant", "content": "Hi"} | (
        {"reasoning_details": details} if details else {}
    )


async def test_geminis_calls_keep_their_signature_and_foreign_ones_get_the_placeholder():
    signed = {"google": {"thought_signature": "sig"}}
    response = chat(fragment(X, "a", id="1", extra_content=signed), fragment(Y, "b", id="2"))
    placeholder = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    for model, first in ("gemini-3-pro", signed), ("gemini-3-flash", placeholder), ("qwen3", None):
        message = await returned(response, "openai_compatible:gemini-3-pro", f"openai_compatible:{model}")
        assert [call.get("extra_content") for call in message["tool_calls"]] == [first, None]


async def test_deepseek_gets_reasoning_content_with_every_call():
    assert (await sent("deepseek:deepseek-v4-pro", TOOL_ROUND))["messages"][1]["reasoning_content"] == ""
    message = await returned(
        chat(chat_delta(reasoning_content="Hm."), chat_call("a", X)), "deepseek:deepseek-v4-pro"
    )
    assert message["reasoning_content"] == "Hm."


async def test_mistrals_thinking_goes_back_as_content():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "sig"}
    message = await returned(chat(chat_delta(content=[thought]), "Hi"), "mistral:magistral-small")
    assert message["content"] == [thought, {"type": "text", "text": "Hi"}]


@pytest.mark.parametrize(
    ("spec", "bridged"),
    [
        ("mistral:ft:my-own", True),
        ("vllm:mistralai/Devstral-Small", True),
        ("openrouter:mistralai/ministral-8b", True),
        ("llamacpp:Mixtral-8x7B", True),
        ("vllm:Qwen/Qwen3-8B", False),
    ],
)
async def test_mistrals_models_get_their_rules_wherever_they_run(spec, bridged):
    messages = (await sent(spec, [*TOOL_ROUND, UserMessage("Stop.")]))["messages"]
    assert [message["role"] for message in messages[2:]] == ["tool", *["assistant"] * bridged, "user"]
    assert messages[1]["tool_calls"][0]["id"] == messages[2]["tool_call_id"]
    assert not bridged or len(messages[2]["tool_call_id"]) == 9


async def test_kimi_keeps_its_own_call_ids():
    assert (await sent("openrouter:moonshotai/kimi-k2", TOOL_ROUND))["messages"][2][
        "tool_call_id"
    ] == TOOL_ROUND[2].call_id


async def test_files_of_a_tool_follow_all_results_in_a_user_message():
    calls = AssistantMessage([ToolCall("c1", "shot", {}), ToolCall("c2", "now", {})])
    results = (
        ToolResultMessage("c1", "shot", "taken", files=[PNG, PDF]),
        ToolResultMessage("c2", "now", {"h": 9}),
    )
    messages = (await sent("openai_compatible:m", [UserMessage("Hi"), calls, *results, UserMessage("So?")]))[
        "messages"
    ]
    assert [message["content"] for message in messages[2:]] == [
        "taken",
        '{"h":9}',
        [
            {"type": "text", "text": "Files from shot (call c1):"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1hZ2U="}},
            {
                "type": "file",
                "file": {"filename": "report.pdf", "file_data": "data:application/pdf;base64,cGRm"},
            },
            {"type": "text", "text": "So?"},
        ],
    ]


@pytest.mark.parametrize("factory", [named("vllm:m"), named("openai_compatible:m", media_types=[])])
async def test_a_new_file_that_cannot_be_sent_is_an_error(factory):
    with pytest.raises(ai.ProviderError, match="cannot send a file of type application/pdf"):
        await exchange(factory, "", chat("Hi"), messages=[UserMessage(["Read.", PDF])])


@pytest.mark.parametrize(
    ("spec", "kind", "taken"), [("lmstudio:m", "image/webp", False), ("gemini:m", "image/heic", True)]
)
async def test_hosts_differ_in_the_images_that_they_take(spec, kind, taken):
    messages = [UserMessage([ai.File(PNG.data, kind)])]
    with pytest.raises(ai.ProviderError, match="Sent" if taken else "cannot send"):
        await exchange(named(spec), "", document({"error": "Sent"}, 400), messages=messages)


@pytest.mark.parametrize(("model", "sees"), [("deepseek-flash", True), ("deepseek-v4-pro", False)])
async def test_only_some_of_deepseeks_models_see_images(model, sees):
    body = await sent(
        f"deepseek:{model}", [UserMessage([PNG]), AssistantMessage([Text("Hm.")]), UserMessage("So?")]
    )
    assert (PNG.data in str(body)) == sees


@pytest.mark.parametrize("number", ["NaN", "-Infinity"])
async def test_a_number_that_json_lacks_does_not_reach_the_tool_as_null(number):
    completion = await answer(chat(chat_call("pay", f'{{"limit": {number}}}')))
    assert not completion.message.tool_calls
    assert [issue.kind for issue in completion.issues] == ["malformed_tool_call"]


async def test_an_empty_whole_answer_needs_no_finish_reason():
    completion = await answer(document({"choices": [{"message": {"content": ""}, "finish_reason": ""}]}))
    assert (completion.text, completion.finish_reason) == ("", "stop")


async def test_a_fragment_with_a_made_up_id_starts_no_call_unless_it_opens_an_object():
    fragments = [chat_call(None, text, id=f"new{number}") for number, text in enumerate(["}", '"}', "\n"])]
    completion = await answer(chat(chat_call("write", '{"code": "{'), *fragments))
    assert [call.args for call in completion.message.tool_calls] == [{"code": "{}"}] and not completion.issues


async def test_lone_surrogates_are_replaced_in_both_directions():
    messages = [*TOOL_ROUND[:2], replace(TOOL_ROUND[2], result={"text": "a\ud83d"})]
    completion, request = await exchange(ai.vllm, "m", chat("b\ud83d"), messages=messages)
    assert json.loads(request.json["messages"][2]["content"]) == {"text": "a\ufffd"}
    assert completion.text == "b\ufffd"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("vllm:m", {"max_tokens": 9, "reasoning_effort": "low", "cache_control": None}),
        ("groq:m", {"max_completion_tokens": 9, "max_tokens": None}),
        ("azure:my-deployment", {"max_completion_tokens": 9, "model": "my-deployment"}),
        ("xai:m", {"max_completion_tokens": 9}),
        ("lmstudio:m", {"max_tokens": 9, "stream_options": {"include_usage": True}}),
        ("deepseek:m", {"thinking": {"type": "enabled"}, "reasoning_effort": "low"}),
        ("mistral:m", {"stream_options": None, "reasoning_effort": "low"}),
        (
            "openrouter:qwen/qwen3-8b",
            {"reasoning": {"effort": "low"}, "reasoning_effort": None, "cache_control": None},
        ),
        ("openrouter:anthropic/claude-sonnet-4.5", {"cache_control": {"type": "ephemeral"}}),
    ],
)
async def test_each_host_gets_its_own_fields(spec, expected):
    body = await sent(spec, max_output_tokens=9, reasoning_effort="low", temperature=0)
    assert {name: body.get(name) for name in expected} == expected
    assert body.get("temperature") == (None if "claude" in spec else 0)


async def test_extra_body_merges_and_removes():
    extra = {"reasoning": {"exclude": True}, "stream_options": None, "seed": 1}
    body = await sent("openrouter:m", reasoning_effort="low", extra_body=extra)
    assert (body["reasoning"], body["seed"]) == ({"effort": "low", "exclude": True}, 1)
    assert "stream_options" not in body


async def test_a_format_is_strict_plain_or_asked_for_in_words():
    format = ResponseFormat(SCHEMA, "my answer")
    strict, plain, words = [
        await sent(f"{name}:m", response_format=format) for name in ("mistral", "vllm", "deepseek")
    ]
    closed = SCHEMA | {"additionalProperties": False}
    assert strict["response_format"]["json_schema"] == {"name": "my_answer", "schema": closed, "strict": True}
    assert plain["response_format"]["json_schema"] == {"name": "my_answer", "schema": SCHEMA}
    assert words["response_format"] == {"type": "json_object"}
    assert ai.to_json(SCHEMA) in words["messages"][0]["content"]
    assert not ai.provider("deepseek:m").supports_format(format)


async def test_groq_is_asked_for_a_format_without_a_stream():
    body = await sent("groq:openai/gpt-oss-20b", response_format=ResponseFormat(SCHEMA))
    assert (body["stream"], body["response_format"]["type"]) == (False, "json_schema")
    assert "stream_options" not in body


EVERYTHING = {
    "messages": [
        UserMessage(["Look.", PNG, PDF]),
        AssistantMessage(
            [
                Thinking("Hm.", extra={"field": "content"}, origin="mistral:m", signature="sig"),
                Text("Yes."),
                ToolCall("c1", "weather", {}),
            ]
        ),
        ToolResultMessage("c1", "weather", "no", True, files=[PNG, PDF]),
    ],
    "system_prompt": "Be brief.",
    "tools": [WEATHER],
    "response_format": ResponseFormat(SCHEMA),
    "temperature": 0.5,
    "max_output_tokens": 9,
    "reasoning_effort": "high",
}


async def test_requests_fit_openais_sdk():
    fits_openai_chat(await sent("openai_compatible:m", **EVERYTHING))


async def test_requests_fit_mistrals_sdk():
    def pruned(value, like):
        if isinstance(like, dict):
            return {key: pruned(value[key], inner) for key, inner in like.items()}
        return list(map(pruned, value, like, strict=False)) if isinstance(like, list) else value

    body = await sent("mistral:m", **EVERYTHING)
    # The SDK drops keys that it does not know, and adds its defaults.
    assert pruned(ChatCompletionStreamRequest.model_validate(body).model_dump(by_alias=True), body) == body
