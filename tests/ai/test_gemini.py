from functools import partial

import pytest

from nessi.ai import (
    AssistantMessage,
    ProviderError,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    gemini,
)
from tests.support.protocols import (
    GEMINI_TURN,
    PDF,
    PNG,
    exchange,
    gemini_chunk,
    gemini_stream,
    gemini_whole,
    stream,
)
from tests.support.server import Server, document

ask = partial(exchange, gemini, "gemini-3.5-flash")
OK = gemini_stream({"text": "Hel"}, {"text": "lo."})
HI = UserMessage("Hi")
CALLS = AssistantMessage([ToolCall("a", "weather", {}), ToolCall("b", "weather", {})])
both_forms = pytest.mark.parametrize("respond", [gemini_stream, gemini_whole])


async def test_a_plain_request():
    extra = {"generationConfig": {"seed": 1}}
    answer, request = await ask(OK, system_prompt="Be brief.", temperature=0, extra_body=extra)
    assert (answer.message.content, answer.finish_reason) == ([Text("Hello.")], "stop")
    assert request.path == "/v1beta/models/gemini-3.5-flash:streamGenerateContent?alt=sse"
    assert request.headers["x-goog-api-key"] == "test-key"
    assert request.json == {
        "generationConfig": {"temperature": 0, "seed": 1},
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
    }


async def test_a_whole_reply_has_a_path_of_its_own():
    _, request = await exchange(partial(gemini, stream=False), "models/m?x", gemini_whole({"text": "Hi"}))
    assert request.path == "/v1beta/models/m%3Fx:generateContent"


async def test_a_stream_that_comes_as_one_array_is_read():
    answer, _ = await ask(document([gemini_chunk({"text": "A"}), gemini_chunk({"text": "B"}, finish="STOP")]))
    assert answer.text == "AB"


@both_forms
async def test_a_signature_goes_back_on_its_part(respond):
    answer, _ = await ask(respond(*GEMINI_TURN))
    assert (answer.finish_reason, answer.message.content[0].thinking) == ("tool_use", "Two cities.")
    _, request = await ask(OK, messages=[HI, answer.message])
    assert request.json["contents"][1] == {"role": "model", "parts": list(GEMINI_TURN[1:])}


@pytest.mark.parametrize("empty", [{"text": ""}, {}])
async def test_a_signature_in_an_empty_last_part_belongs_to_the_text(empty):
    answer, _ = await ask(gemini_stream({"text": "Hello."}, empty | {"thoughtSignature": "c2ln"}))
    _, request = await ask(OK, messages=[HI, answer.message, HI])
    assert request.json["contents"][1]["parts"] == [{"text": "Hello.", "thoughtSignature": "c2ln"}]


@pytest.mark.parametrize(
    ("model", "first"),
    [
        ("gemini-3.5-flash", "skip_thought_signature_validator"),
        ("gemini-flash-latest", "skip_thought_signature_validator"),
        ("gemini-2.5-pro", None),
    ],
)
async def test_only_the_first_foreign_call_gets_the_stand_in_signature(model, first):
    _, request = await exchange(gemini, model, OK, messages=[HI, CALLS])
    assert [part.get("thoughtSignature") for part in request.json["contents"][1]["parts"]] == [first, None]


async def test_parallel_results_are_one_turn_and_steering_is_the_next():
    results = ToolResultMessage("b", "weather", "no", True), ToolResultMessage("a", "weather", {"c": 20})
    _, request = await ask(OK, messages=[HI, CALLS, *results, HI])
    first, _, answers, steering = request.json["contents"]
    assert steering == first
    assert answers["parts"] == [
        {"functionResponse": {"id": "a", "name": "weather", "response": {"output": {"c": 20}}}},
        {"functionResponse": {"id": "b", "name": "weather", "response": {"error": "no"}}},
    ]


async def test_a_tools_files_go_inside_its_result_or_for_older_models_after_it():
    messages = [HI, CALLS, ToolResultMessage("a", "weather", "map", files=[PNG, PDF])]
    files = [{"inlineData": {"mimeType": file.media_type, "data": file.data}} for file in (PNG, PDF)]
    _, request = await ask(OK, messages=messages)
    assert request.json["contents"][2]["parts"][0]["functionResponse"]["parts"] == files
    _, request = await exchange(gemini, "gemini-2.5-flash", OK, messages=messages)
    assert request.json["contents"][3]["parts"][1:] == files


@pytest.mark.parametrize(
    ("model", "effort", "config"),
    [
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}),
        ("gemini-2.5-pro", "none", {"thinkingBudget": 128}),
        ("gemini-2.5-pro", "medium", {"thinkingBudget": 8192}),
        ("gemini-3-flash-preview", "none", {"thinkingLevel": "minimal"}),
        ("gemini-3.7-flash", "minimal", {"thinkingLevel": "low"}),
        ("gemini-3.1-pro-preview", "none", {"thinkingLevel": "low"}),
        ("gemini-3.1-pro-preview", "max", {"thinkingLevel": "high"}),
    ],
)
async def test_effort_takes_the_form_of_the_model(model, effort, config):
    _, request = await exchange(gemini, model, OK, reasoning_effort=effort)
    assert request.json["generationConfig"]["thinkingConfig"] == config | {
        "includeThoughts": effort != "none"
    }


async def test_the_last_usage_wins_with_cached_tokens_inside_and_thoughts_added():
    early = {"promptTokenCount": 100, "candidatesTokenCount": 1}
    late = early | {"candidatesTokenCount": 5, "thoughtsTokenCount": 20, "cachedContentTokenCount": 80}
    chunks = [gemini_chunk({"text": "A"}, usage=usage) for usage in (early, late)]
    answer, _ = await ask(stream([*chunks, gemini_chunk(finish="STOP", usage={"trafficType": "ON_DEMAND"})]))
    assert answer.usage == Usage(100, 25, cache_read=80, reasoning=20)


async def test_a_malformed_call_without_content_is_retried_and_then_named():
    malformed = gemini_stream(finish="MALFORMED_FUNCTION_CALL")
    answer, _ = await ask(malformed, OK, retries=1)
    assert (answer.text, answer.usage.input) == ("Hello.", 20)
    async with Server(malformed) as server:
        with pytest.raises(ProviderError, match="MALFORMED_FUNCTION_CALL") as error:
            await gemini("m", base_url=server.url, api_key="k", retries=1).complete("Hi")
    assert (error.value.reason, len(server.requests)) == ("malformed_function_call", 2)


@both_forms
@pytest.mark.parametrize(
    ("reason", "finish"), [("MAX_TOKENS", "max_tokens"), ("SAFETY", "error"), ("SOMETHING_NEW", "error")]
)
async def test_finish_reasons_without_content(respond, reason, finish):
    answer, _ = await ask(respond(finish=reason))
    assert (answer.finish_reason, answer.text) == (finish, "")


async def test_a_blocked_prompt_is_no_empty_success():
    answer, _ = await ask(stream([{"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}]))
    assert answer.finish_reason == "error"


async def test_an_error_in_the_stream_is_a_failure():
    with pytest.raises(ProviderError, match="overloaded"):
        await ask(stream([gemini_chunk({"text": "A"}), {"error": {"code": 503, "message": "overloaded"}}]))


async def test_the_vendors_tools_are_kept_also_after_a_first_finish_reason():
    code = {"executableCode": {"code": "1 + 1"}, "thoughtSignature": "c2ln"}
    chunks = [gemini_chunk(code, finish="STOP"), gemini_chunk({"codeExecutionResult": {"output": "2"}})]
    answer, _ = await ask(stream([*chunks, gemini_chunk({"text": "Two."}, finish="STOP")]))
    assert [block.type for block in answer.message.content] == ["vendor", "vendor", "text"]
    assert answer.text == "Two."


async def test_calls_without_ids_or_arguments_get_them():
    answer, _ = await ask(gemini_stream(*[{"functionCall": {"name": "roll"}}] * 2))
    first, second = answer.message.tool_calls
    assert first.id != second.id and first.args == second.args == {}


def pieces(*arguments):
    yield {"functionCall": {"name": "trip", "willContinue": True}}
    for path, value in arguments:
        yield {"functionCall": {"partialArgs": [{"jsonPath": path} | value], "willContinue": True}}


async def test_arguments_that_come_in_pieces_are_assembled():
    parts = pieces(
        ("$.stops[0].city", {"stringValue": "Ro"}),
        ("$.stops[0].city", {"stringValue": "me"}),
        ("$.stops[1].days", {"numberValue": 0}),
        ("$['by train']", {"boolValue": False}),
        ("$.note", {"nullValue": None}),
    )
    answer, _ = await ask(gemini_stream(*parts, {"functionCall": {}}))
    (call,) = answer.message.tool_calls
    assert call.args == {"stops": [{"city": "Rome"}, {"days": 0}], "by train": False, "note": None}


@pytest.mark.parametrize(
    ("selector", "key"),
    [
        ("""["it's"]""", "it's"),
        (r"['it\'s']", "it's"),
        ("""['a "b".c']""", 'a "b".c'),
        (r'["a \"b\""]', 'a "b"'),
        (r"['C:\\K\u00f6ln']", "C:\\Köln"),
    ],
)
async def test_a_piece_keeps_a_key_with_quotes_or_escapes(selector, key):
    parts = pieces((f"$.notes{selector}", {"stringValue": "x"}))
    answer, _ = await ask(gemini_stream(*parts, {"functionCall": {}}))
    assert answer.message.tool_calls[0].args == {"notes": {key: "x"}}


async def test_arguments_whose_last_piece_is_missing_make_no_call():
    answer, _ = await ask(gemini_stream(*pieces(("$.city", {"stringValue": "Ro"}))))
    assert not answer.message.tool_calls and answer.issues[0].kind == "malformed_tool_call"


@pytest.mark.parametrize(
    "path", ["", "$[0]", "$.a[999999999]", "$" + ".a" * 5000, "$.a[-1]", "$.a['b", r"$['\x']"]
)
async def test_a_piece_that_fits_nowhere_is_a_failure(path):
    with pytest.raises(ProviderError, match="cannot place"):
        await ask(gemini_stream(*pieces((path, {"stringValue": "x"})), {"functionCall": {}}))
