from functools import partial

import pytest

from nessi.ai import (
    AssistantMessage,
    ProviderError,
    ResponseFormat,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    openai,
)
from tests.support.protocols import (
    OPENAI_TURN,
    PDF,
    PNG,
    WEATHER,
    exchange,
    openai_call,
    openai_events,
    openai_reasoning,
    openai_stream,
    openai_text,
    openai_whole,
    stream,
)
from tests.support.server import Response, sse

ask = partial(exchange, openai, "gpt-5.2")
OK = openai_stream(openai_text("Hello."))
HI = UserMessage("Hi")
HELLO = {"type": "message", "role": "assistant", "content": "Hello."}
AT_LIMIT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
both_forms = pytest.mark.parametrize("respond", [openai_stream, openai_whole])


async def replayed(response, model="gpt-5.2"):
    """The items in which a reply goes back."""
    answer, _ = await ask(response)
    _, request = await exchange(openai, model, OK, messages=[HI, answer.message, HI])
    return [item for item in request.json["input"][1:-1] if item["type"] != "function_call_output"]


async def test_a_plain_request_stores_nothing_and_asks_for_encrypted_reasoning():
    answer, request = await ask(OK, system_prompt="Be brief.", tools=[WEATHER], reasoning_effort="low")
    assert (answer.message.content, answer.finish_reason) == ([Text("Hello.")], "stop")
    assert (request.path, request.headers["authorization"]) == ("/responses", "Bearer test-key")
    function = {"name": "weather", "description": "Tell the weather.", "parameters": WEATHER.parameters}
    assert request.json == {
        "model": "gpt-5.2",
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low", "summary": "auto"},
        "tools": [{"type": "function", "strict": False} | function],
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": "Hi"}],
    }


@pytest.mark.parametrize(
    ("model", "effort", "keys"),
    [
        ("gpt-4.1-mini", None, {"temperature"}),
        ("gpt-5-nano", None, {"include"}),
        ("gpt-5.2", "none", {"include", "temperature"}),
        ("gpt-5.2", "high", {"include"}),
        ("gpt-oss:20b", "high", {"include", "temperature"}),
    ],
)
async def test_a_model_is_not_sent_what_it_refuses(model, effort, keys):
    _, request = await exchange(openai, model, OK, temperature=0, reasoning_effort=effort)
    assert request.json.keys() & {"include", "temperature"} == keys


async def test_a_server_that_may_ignore_the_format_is_also_told_in_words():
    _, request = await exchange(openai, "smollm2", OK, response_format=ResponseFormat(WEATHER.parameters))
    assert request.json["text"]["format"]["strict"] and '"city"' in request.json["instructions"]


@both_forms
async def test_a_turn_goes_back_unchanged_to_its_model_and_bare_to_another(respond):
    assert await replayed(respond(*OPENAI_TURN)) == list(OPENAI_TURN)
    bare = await replayed(respond(*OPENAI_TURN), "gpt-5.4")
    assert [item["type"] for item in bare] == ["message", "function_call", "function_call"]
    assert not any("id" in item for item in bare)


@both_forms
async def test_reasoning_is_dropped_together_with_its_follower(respond):
    text, reasoning = openai_text("Hello."), openai_reasoning(1, "Hm.")
    assert await replayed(respond(text, reasoning, openai_call(1, '{"ci'), **AT_LIMIT)) == [HELLO]
    assert await replayed(respond(reasoning, **AT_LIMIT)) == []
    failed = {"type": "image_generation_call", "id": "ig_1", "status": "failed"}
    assert await replayed(respond(reasoning, failed, text)) == [HELLO]


@both_forms
async def test_reasoning_never_goes_back_by_its_id_alone(respond):
    summary = openai_reasoning(1, "Hm.") | {"encrypted_content": None}
    assert await replayed(respond(summary, openai_text("Hello."))) == [HELLO]
    raw = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm"}],
    }
    assert await replayed(respond(raw, openai_call(1, "{}"))) == [raw, openai_call(1, "{}")]


def without_deltas(events):
    return [event for event in events if "delta" not in event]


def only_the_end(events):
    return events[-1:]


def without_added(events):
    return [event for event in events if "added" not in event["type"]]


def without_final_output(events):
    return [*events[:-1], {"type": "response.completed", "response": {"output": []}}, "[DONE]"]


def items_done_last(events):
    return [*sorted(events[:-1], key=lambda event: event["type"].endswith(".done")), events[-1]]


def like_llama_cpp(events):
    return [{k: v for k, v in event.items() if k != "output_index"} for event in items_done_last(events)]


def with_changing_ids(events):
    return [e | {"item": e["item"] | {"id": "other"}} if "added" in e["type"] else e for e in events]


@pytest.mark.parametrize(
    "change",
    [
        without_deltas,
        only_the_end,
        without_added,
        without_final_output,
        items_done_last,
        like_llama_cpp,
        with_changing_ids,
    ],
)
async def test_other_hosts_streams_give_the_same_reply(change):
    response = stream(change(list(openai_events(*OPENAI_TURN))))
    answer, _ = await ask(response)
    first, second, text, *calls = answer.message.content
    assert (first.thinking, second.thinking, text.text) == ("Two cities.", "Both at once.", "Let me look.")
    assert [(call.id, call.args) for call in calls] == [("call_1", {"city": "Köln"}), ("call_2", {})]
    assert (await replayed(response))[0] == OPENAI_TURN[0]


async def test_files_go_into_the_result():
    calls = AssistantMessage([ToolCall("c1", "weather", {})])
    result = ToolResultMessage("c1", "weather", "Look.", files=[PNG, PDF])
    _, request = await ask(OK, messages=[UserMessage(["Look.", PNG, PDF]), calls, result])
    user, _, output = request.json["input"]
    assert (
        user["content"]
        == output["output"]
        == [
            {"type": "input_text", "text": "Look."},
            {"type": "input_image", "image_url": f"data:image/png;base64,{PNG.data}", "detail": "auto"},
            {
                "type": "input_file",
                "filename": "report.pdf",
                "file_data": f"data:application/pdf;base64,{PDF.data}",
            },
        ]
    )


async def test_other_servers_get_a_tools_files_in_a_user_message():
    calls = AssistantMessage([ToolCall("c1", "weather", {})])
    result = ToolResultMessage("c1", "weather", "Look.", files=[PNG])
    _, request = await exchange(openai, "smollm2", OK, messages=[HI, calls, result, HI])
    *_, output, user = request.json["input"]
    assert output["output"] == "Look."
    assert [part["type"] for part in user["content"]] == ["input_text", "input_image", "input_text"]


@both_forms
@pytest.mark.parametrize("output_tokens", [30, 10])  # with and without the reasoning
async def test_usage(respond, output_tokens):
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 7},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 20},
        "total_tokens": 130,
    }
    answer, _ = await ask(respond(openai_text("Hello."), usage=usage))
    assert answer.usage == Usage(100, 30, cache_read=60, cache_write=7, reasoning=20)


@both_forms
@pytest.mark.parametrize("arguments", ["", '{"city":"K'])
async def test_a_call_cut_off_by_the_limit_is_not_made(respond, arguments):
    # The second says so only in its usage, as Ollama and llama.cpp do.
    for fields, limit in (AT_LIMIT, None), ({}, 5):
        answer, _ = await exchange(
            openai, "smollm2", respond(openai_call(1, arguments), **fields), max_output_tokens=limit
        )
        assert (answer.finish_reason, answer.message.content) == ("max_tokens", [])
        assert answer.issues[0].kind == "cancelled_tool_call"


async def test_openai_is_believed_when_an_answer_ends_right_at_the_limit():
    answer, _ = await ask(OK, max_output_tokens=5)
    assert answer.finish_reason == "stop"


@both_forms
async def test_a_refusal_and_a_filter_finish_with_an_error(respond):
    answer, _ = await ask(respond(openai_text("", content=[{"type": "refusal", "refusal": "I cannot."}])))
    assert (answer.finish_reason, answer.text) == ("error", "I cannot.")
    answer, _ = await ask(respond(status="incomplete", incomplete_details={"reason": "content_filter"}))
    assert answer.finish_reason == "error"


ERROR = {"code": "server_error", "message": "It broke."}


@pytest.mark.parametrize(
    "response",
    [
        openai_stream(status="failed", error=ERROR),
        openai_whole(status="failed", error=ERROR),
        stream([{"type": "error"} | ERROR]),
        stream([{"type": "error", "error": ERROR}]),
        stream([{"error": ERROR}]),
    ],
)
async def test_an_error_in_a_200_response_is_a_failure(response):
    with pytest.raises(ProviderError, match="It broke") as error:
        await ask(response)
    assert error.value.retryable


async def test_a_stream_without_its_last_event_is_cut_short():
    with pytest.raises(ProviderError) as error:
        await ask(stream(list(openai_events(*OPENAI_TURN))[:-1]))
    assert error.value.reason == "truncated"


@pytest.mark.parametrize("type", ["response.error", "response.failed"])
async def test_an_error_event_without_a_response_fails_the_reply(type):
    delta = {"type": "response.output_text.delta", "output_index": 0, "delta": "Half"}
    failure = {"type": type, "error": {"code": "rate_limit_exceeded", "message": "Slow down."}}
    with pytest.raises(ProviderError, match="Slow down") as caught:
        await ask(Response([sse(delta), sse(failure), b"data: [DONE]\n\n"]))
    assert caught.value.retryable


@pytest.mark.parametrize("kept", [("delta", "done", "completed"), ("done", "completed")])
@pytest.mark.parametrize("ids", [("msg_1", "msg_2"), (None, None)])
async def test_two_messages_without_an_index_both_arrive_once(kept, ids):
    items = openai_text("One.", id=ids[0]), openai_text("Two.", id=ids[1])
    events = [
        {key: value for key, value in event.items() if key != "output_index"}
        for event in openai_events(*items)
        if event["type"].endswith(kept)
    ]
    last_done_again = [*events[:-1], *events[-2:]]
    for each in events, last_done_again:
        answer, _ = await ask(stream(each))
        assert [block.text for block in answer.message.content] == ["One.", "Two."]


async def test_reasoning_goes_back_if_only_the_whole_response_has_its_encrypted_content():
    events = list(openai_events(*OPENAI_TURN))
    for event in events:
        if "item" in event:
            event["item"] = {key: value for key, value in event["item"].items() if key != "encrypted_content"}
    assert await replayed(stream(events)) == list(OPENAI_TURN)


@pytest.mark.parametrize("kept", [("added", "delta", "done", "completed"), ("done", "completed")])
async def test_an_empty_second_message_without_an_index_does_not_repeat_the_first(kept):
    events = [
        {key: value for key, value in event.items() if key != "output_index"}
        for event in openai_events(openai_text("One."), openai_text("", id="msg_2", content=[]))
        if event["type"].endswith(kept)
    ]
    answer, _ = await ask(stream(events))
    assert answer.text == "One."
