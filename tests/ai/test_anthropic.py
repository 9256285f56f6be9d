import json
from functools import partial

import pytest

import nessi
from nessi.ai import (
    AssistantMessage,
    ProviderError,
    ResponseFormat,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    anthropic,
)
from tests.support.protocols import (
    CLAUDE_TURN,
    PDF,
    PNG,
    WEATHER,
    claude_events,
    claude_stream,
    claude_whole,
    exchange,
    stream,
)
from tests.support.server import Server, document

ask = partial(exchange, anthropic, "claude-sonnet-4-6")
TEXT = {"type": "text", "text": "Hello."}
OK = claude_stream(TEXT)
HI = UserMessage("Hi")
CACHED = {"cache_control": {"type": "ephemeral"}}
both_forms = pytest.mark.parametrize("respond", [claude_stream, claude_whole])


async def test_a_plain_request_asks_for_caching():
    answer, request = await ask(OK, system_prompt="Be brief.", tools=[WEATHER], temperature=0)
    assert (answer.text, answer.finish_reason, answer.usage) == ("Hello.", "stop", Usage(10, 5))
    assert request.path == "/v1/messages"
    assert (request.headers["x-api-key"], request.headers["anthropic-version"]) == ("test-key", "2023-06-01")
    assert request.json == CACHED | {
        "model": "claude-sonnet-4-6",
        "stream": True,
        "max_tokens": 32_000,
        "temperature": 0,
        "tools": [
            {"name": "weather", "description": "Tell the weather.", "input_schema": WEATHER.parameters}
        ],
        "system": [{"type": "text", "text": "Be brief."} | CACHED],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
    }


async def test_extra_body_sets_both_cache_marks():
    hour = {"type": "ephemeral", "ttl": "1h"}
    _, request = await ask(OK, tools=[WEATHER], extra_body={"cache_control": hour})
    assert request.json["cache_control"] == request.json["tools"][0]["cache_control"] == hour
    _, request = await ask(OK, system_prompt="Be brief.", extra_body={"cache_control": None})
    assert b"cache_control" not in request.body


@both_forms
async def test_a_turn_goes_back_unchanged_to_its_model_and_without_thinking_to_another(respond):
    answer, _ = await ask(respond(*CLAUDE_TURN, stop="tool_use"))
    assert answer.finish_reason == "tool_use"
    _, request = await ask(OK, messages=[HI, answer.message])
    assert request.json["messages"][1]["content"] == list(CLAUDE_TURN)
    _, request = await exchange(anthropic, "claude-opus-4-8", OK, messages=[HI, answer.message])
    assert request.json["messages"][1]["content"] == list(CLAUDE_TURN[3:])


async def test_unsigned_and_trailing_thinking_and_empty_text_are_left_out():
    own = {"origin": "anthropic:claude-sonnet-4-6"}
    blocks = [Thinking("Hm", **own), Text(""), Text("Hello."), Thinking("So", signature="s", **own)]
    _, request = await ask(OK, messages=[HI, AssistantMessage(blocks), HI])
    assert request.json["messages"][1]["content"] == [TEXT]


@pytest.mark.parametrize("effort", [None, "none", "high"])
@pytest.mark.parametrize("model", ["claude-fable-5-1", "claude-opus-5-5", "anthropic/claude-sonnet-5.5"])
async def test_thinking_that_is_bound_to_a_changed_prefix_does_not_block_the_conversation(model, effort):
    def vendor(request):
        """Its signature is the system prompt under which it thought."""
        prompt = request.json["system"][0]["text"]
        blocks = [block for message in request.json["messages"] for block in message["content"]]
        binding = request.json.get("thinking", {}).get("block_binding")
        has_beta = "thinking-binding-controls-2026-08-01" in request.headers["anthropic-beta"].split(",")
        drops = has_beta and binding == {"prefix_mismatch_behavior": "drop_block"}
        if any(block.get("signature", prompt) != prompt for block in blocks) and not drops:
            return document({"error": {"message": "The block is bound to a different conversation"}}, 400)
        return claude_stream({"type": "thinking", "thinking": "", "signature": prompt}, TEXT)

    async with Server(vendor) as server:
        claude = anthropic(model, base_url=server.url, api_key="k", headers={"Anthropic-Beta": "mine"})
        first = await claude.complete([HI], system_prompt="One", reasoning_effort=effort)
        second = await claude.complete([HI, first.message, HI], system_prompt="Two", reasoning_effort=effort)
    assert second.text == "Hello."
    assert b'"signature":"One"' in server.requests[1].body
    assert server.requests[1].headers["anthropic-beta"].startswith("mine,")


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("model", "effort", "limit", "thinking", "sent_effort", "has_temperature"),
    [
        ("claude-haiku-4-5", "medium", None, {"type": "enabled", "budget_tokens": 8192}, None, False),
        ("claude-sonnet-4-20250514", "high", 2000, {"type": "enabled", "budget_tokens": 1500}, None, False),
        ("claude-haiku-4-5", "high", 1024, None, None, True),
        ("claude-haiku-4-5", "none", None, None, None, True),
        ("claude-sonnet-4-6", "xhigh", None, ADAPTIVE, "high", False),
        ("claude-opus-4-8", "minimal", None, ADAPTIVE, "low", False),
        ("claude-opus-4-8", None, None, None, None, False),
        ("claude-opus-5", "none", None, {"type": "disabled"}, None, False),
        ("claude-fable-5", "none", None, ADAPTIVE, "low", False),
        ("claude-mythos-5-1", None, None, None, None, False),
        ("qwen3", "none", None, {"type": "disabled"}, None, True),
    ],
)
async def test_effort_takes_the_form_of_the_model(
    model, effort, limit, thinking, sent_effort, has_temperature
):
    options = {"reasoning_effort": effort, "max_output_tokens": limit, "temperature": 0.5}
    _, request = await exchange(anthropic, model, OK, **options)
    assert request.json.get("thinking") == thinking
    assert request.json.get("output_config", {}).get("effort") == sent_effort
    assert ("temperature" in request.json) is has_temperature
    assert "anthropic-beta" not in request.headers


async def test_another_type_of_thinking_in_extra_body_replaces_the_default():
    extra = {"thinking": {"type": "between_tools"}}
    _, request = await exchange(anthropic, "claude-sonnet-5-5", OK, extra_body=extra)
    assert request.json["thinking"] == extra["thinking"]


@pytest.mark.parametrize("model", ["claude-sonnet-4-20250514", "claude-3-5-haiku-latest", "smollm2"])
def test_formats_are_not_promised_where_they_are_not_enforced(model):
    provider = anthropic(model, base_url="http://127.0.0.1:1")
    assert not provider.supports_format(ResponseFormat(WEATHER.parameters))


async def test_files_go_into_the_result_and_steering_after_it():
    calls = AssistantMessage([ToolCall("c1", "weather", {})])
    result = ToolResultMessage("c1", "weather", "", True, files=[PNG, PDF])
    _, request = await ask(OK, messages=[HI, calls, result, UserMessage("Hello.")])
    content = [
        {"type": "text", "text": '""'},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG.data}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF.data}},
    ]
    expected = {"type": "tool_result", "tool_use_id": "c1", "content": content, "is_error": True}
    assert request.json["messages"][2]["content"] == [expected, TEXT]


@pytest.mark.parametrize("repeated", [{}, {"input_tokens": 10}, {"input_tokens": 0}])
async def test_cached_tokens_are_added_to_the_input_and_running_totals_are_not_summed(repeated):
    first = {"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 7}
    last = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 4}} | repeated
    answer, _ = await ask(claude_stream(TEXT, first_usage=first | {"output_tokens": 2}, last_usage=last))
    assert answer.usage == Usage(117, 9, cache_read=100, cache_write=7, reasoning=4)


@pytest.mark.parametrize(
    ("respond", "input"), [(claude_stream, '{"city": "K'), (claude_stream, {}), (claude_whole, {"days": 1})]
)
async def test_a_call_cut_off_by_the_limit_is_not_made(respond, input):
    answer, _ = await ask(respond(CLAUDE_TURN[4], CLAUDE_TURN[5] | {"input": input}, stop="max_tokens"))
    assert [call.id for call in answer.message.tool_calls] == ["toolu_1"]
    assert (answer.finish_reason, answer.issues[0].kind) == ("max_tokens", "cancelled_tool_call")


@pytest.mark.parametrize(("start", "args"), [({"input": {"city": "Rome"}}, {"city": "Rome"}), ({}, {})])
async def test_a_call_without_deltas_has_the_input_that_it_started_with(start, args):
    block = {"type": "tool_use", "id": "t", "name": "weather"} | start
    events = list(claude_events(stop="tool_use"))
    events[1:1] = [
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
    ]
    answer, _ = await ask(stream(events))
    assert answer.message.content == [ToolCall("t", "weather", args)]


@both_forms
@pytest.mark.parametrize(
    ("stop", "finish"),
    [
        ("stop_sequence", "stop"),
        ("model_context_window_exceeded", "max_tokens"),
        ("refusal", "error"),
        ("schema_enforcement_failed", "error"),
    ],
)
async def test_stop_reasons(respond, stop, finish):
    answer, _ = await ask(respond(TEXT, stop=stop))
    assert answer.finish_reason == finish


async def test_an_error_or_an_early_end_in_the_stream_is_a_retryable_failure():
    start = list(claude_events(TEXT))[:3]
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    for response, cause in (stream([*start, overloaded]), "Overloaded"), (stream(start), "cut short"):
        with pytest.raises(ProviderError, match=cause) as error:
            await ask(response)
        assert error.value.retryable


async def test_a_lone_surrogate_in_a_whole_call_is_replaced():
    answer, _ = await ask(claude_whole(CLAUDE_TURN[4] | {"input": json.loads('{"city": "\\ud83d"}')}))
    assert answer.message.tool_calls[0].args == {"city": "\ufffd"}


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"title": "x"}]}
SEARCHING = {"type": "text", "text": "Let me search."}


@both_forms
async def test_the_vendors_own_blocks_go_back_to_their_model_only(respond):
    turn = [CLAUDE_TURN[0], SEARCH, FOUND, CLAUDE_TURN[2], TEXT]
    answer, _ = await ask(respond(*turn))
    assert (answer.text, answer.message.tool_calls) == ("Hello.", [])
    _, request = await ask(OK, messages=[HI, answer.message, HI])
    assert request.json["messages"][1]["content"] == turn
    _, request = await exchange(anthropic, "claude-opus-4-8", OK, messages=[HI, answer.message, HI])
    assert request.json["messages"][1]["content"] == [TEXT]


@both_forms
@pytest.mark.parametrize("paused", [[SEARCHING, SEARCH], [SEARCH], [SEARCHING]])
async def test_a_paused_turn_goes_on_from_where_it_stopped(respond, paused):
    rest = [FOUND, TEXT] if SEARCH in paused else [TEXT]
    async with Server(respond(*paused, stop="pause_turn"), respond(*rest), OK) as server:
        agent, store = nessi.Agent(anthropic("m", base_url=server.url, api_key="k")), nessi.MemoryStore()
        assert (await agent.run("Hi", store=store)).text == "Hello."
        await agent.run("Thanks.", store=store)
    _, second, third = (request.json["messages"] for request in server.requests)
    assert second[1:] == [{"role": "assistant", "content": paused}]
    assert [message["content"] for message in third[1:-1]] == [paused + rest]


async def test_a_streamed_compaction_goes_back_whole():
    summary = {"type": "compaction", "content": "So far.", "encrypted_content": "opaque"}
    events = list(claude_events({"type": "compaction", "content": None}, stop="compaction"))
    events.insert(
        2, {"type": "content_block_delta", "index": 0, "delta": summary | {"type": "compaction_delta"}}
    )
    async with Server(stream(events), OK) as server:
        assert (
            await nessi.Agent(anthropic("m", base_url=server.url, api_key="k")).run("Hi")
        ).text == "Hello."
    assert server.requests[1].json["messages"][1:] == [{"role": "assistant", "content": [summary]}]


@pytest.mark.parametrize(
    ("paused", "kept"), [([CLAUDE_TURN[0], SEARCHING, SEARCH], [[SEARCHING]]), ([SEARCH], [])]
)
async def test_a_paused_turn_that_the_user_interrupts_leaves_no_open_use_of_a_tool(paused, kept):
    answer, _ = await ask(claude_stream(*paused, stop="pause_turn"))
    _, request = await ask(OK, messages=[HI, answer.message, HI])
    assert [each["content"] for each in request.json["messages"] if each["role"] == "assistant"] == kept


async def test_another_model_is_asked_to_continue_a_paused_turn():
    answer, _ = await ask(claude_stream(SEARCHING, SEARCH, stop="pause_turn"))
    _, request = await exchange(anthropic, "claude-opus-4-8", OK, messages=[HI, answer.message])
    assert [each["content"][0]["text"] for each in request.json["messages"]] == [
        "Hi",
        "Let me search.",
        "Continue.",
    ]
