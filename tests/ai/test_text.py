"""What counts as a reply's text: surrogate pairs, thinking between tags, and commentary."""

import json

import pytest

import nessi
from nessi import ai
from tests.support.protocols import (
    claude_events,
    exchange,
    gemini_stream,
    openai_call,
    openai_events,
    openai_stream,
    openai_text,
    openai_whole,
    stream,
)
from tests.support.server import Response, Server, chat, chat_call, chat_delta


def responses(*deltas):
    events = [{"type": "response.output_text.delta", "output_index": 0, "delta": each} for each in deltas]
    return stream([*events, *list(openai_events(openai_text("".join(deltas))))[-2:]])


def messages(*deltas):
    start, *end = claude_events()
    return stream(
        [start, *({"type": "content_block_delta", "delta": {"text": each}} for each in deltas), *end]
    )


def ollama(*deltas):
    lines = [*({"message": {"content": each}} for each in deltas), {"done": True}]
    return Response([json.dumps(line).encode() + b"\n" for line in lines], headers={})


STREAMS = {
    ai.openai_compatible: chat,
    ai.openai: responses,
    ai.anthropic: messages,
    ai.gemini: lambda *deltas: gemini_stream(*({"text": each} for each in deltas)),
    ai.ollama: ollama,
}
every_protocol = pytest.mark.parametrize("factory", STREAMS)


async def said(factory, response):
    """The thinking and the text, which the deltas and the blocks must agree on."""
    async with Server(response) as server:
        events = [event async for event in factory("m", base_url=server.url, api_key="k").stream("Hi")]
    blocks = [event.block for event in events if event.type == "block_end"]
    found = ["".join(getattr(block, kind, "") for block in blocks) for kind in ("thinking", "text")]
    deltas = [event for event in events if event.type == "block_delta"]
    assert found == [
        "".join(each.delta for each in deltas if each.kind == kind) for kind in ("thinking", "text")
    ]
    return found


@every_protocol
@pytest.mark.parametrize(
    ("deltas", "thinking", "text"),
    [
        (["Ahoy \ud83d", "\udea2!"], "", "Ahoy 🚢!"),
        (["\ud83d", "\udea2\ud83d", "\ude00"], "", "🚢😀"),
        (["a\ud83d", "b", "\udea2c\ud83d"], "", "a\ufffdb\ufffdc\ufffd"),
        (["<think>\ud83d", "\udea2</think>\ud83d", "\ude00"], "🚢", "😀"),
        (["<", "b>Use <think>x</think>"], "", "<b>Use <think>x</think>"),
        (["\n", "<thi"], "", "\n<thi"),
        (["<think>Hm </thi"], "Hm </thi", ""),
    ],
)
async def test_deltas_may_be_cut_anywhere(factory, deltas, thinking, text):
    assert await said(factory, STREAMS[factory](*deltas)) == [thinking, text]


async def test_pairs_are_joined_in_thinking_and_in_interleaved_calls():
    chunks = [chat_delta(reasoning=half) for half in ("\ud83d", "\udea2")]
    chunks += [chat_call("a", '{"x": "\ud83d'), chat_call("b", '{"x": "\ud83c', "c2", 1)]
    chunks += [chat_call(None, '\udea2"}'), chat_call(None, '\udf89"}', "c2", 1)]
    answer, _ = await exchange(ai.vllm, "m", chat(*chunks))
    thinking, first, second = answer.message.content
    assert (thinking.thinking, first.args, second.args) == ("🚢", {"x": "🚢"}, {"x": "🎉"})


async def test_pairs_are_joined_in_geminis_streamed_arguments():
    pieces = [
        {"partialArgs": [{"jsonPath": "$.x", "stringValue": half}], "willContinue": True}
        for half in "\ud83d\udea2"
    ]
    calls = {"name": "a", "willContinue": True}, *pieces, {}
    answer, _ = await exchange(ai.gemini, "m", gemini_stream(*({"functionCall": call} for call in calls)))
    assert answer.message.tool_calls[0].args == {"x": "🚢"}


TAGGED = "\n<think>\nIs 1 < 2?\n</think>\n\nYes."


@every_protocol
async def test_thinking_between_tags_is_a_block_that_goes_back_as_it_came(factory):
    respond = STREAMS[factory]
    for size in 1, 2, 3, 5, 11, len(TAGGED):
        deltas = [TAGGED[at : at + size] for at in range(0, len(TAGGED), size)]
        assert await said(factory, respond(*deltas)) == ["\nIs 1 < 2?\n", "Yes."]
    answer, _ = await exchange(factory, "m", respond(*TAGGED))
    history = [
        ai.UserMessage("Hi"),
        ai.from_json(ai.to_json(answer.message), ai.Message),
        ai.UserMessage("So?"),
    ]
    _, own = await exchange(factory, "m", respond("Ok"), messages=history)
    _, other = await exchange(factory, "other", respond("Ok"), messages=history)
    assert json.dumps(TAGGED).encode() in own.body
    assert b'"Yes."' in other.body and b"Is 1" not in other.body


async def test_thinking_between_tags_goes_back_with_its_call():
    answer, _ = await exchange(ai.vllm, "m", chat("<think>Hm.</think>", "\n", chat_call("a", {"x": 1})))
    assert [block.type for block in answer.message.content] == ["thinking", "tool_call"]
    _, request = await exchange(ai.vllm, "m", chat("Ok"), messages=[ai.UserMessage("Hi"), answer.message])
    assert request.json["messages"][1]["content"] == "<think>Hm.</think>\n"


def phase_told_late(*items):
    events = list(openai_events(*items))
    for event in events:
        if event["type"].endswith("added"):
            del event["item"]["phase"]
    return stream(events)


@pytest.mark.parametrize("respond", [openai_stream, openai_whole, phase_told_late])
async def test_commentary_is_a_block_but_no_part_of_the_answer(respond):
    items = openai_text("Counting.", phase="commentary"), openai_text('{"n": 3}', phase="final_answer")
    async with Server(respond(*items)) as server:
        model = ai.openai("gpt-5.4", base_url=server.url, api_key="k")
        message = (await model.complete("Hi")).message
        assert [block.text for block in message.content] == ["Counting.", '{"n": 3}']
        assert message.text == (await nessi.Agent(model).run("Hi")).text == '{"n": 3}'


async def test_commentary_is_the_text_of_a_message_that_has_no_other():
    response = openai_stream(openai_text("Looking.", phase="commentary"), openai_call(1, "{}"))
    assert (await exchange(ai.openai, "gpt-5.4", response))[0].text == "Looking."


FAILED = {"message": "The call is invalid.", "type": "invalid_request_error", "code": "tool_use_failed"}


@every_protocol
async def test_a_call_that_the_vendor_rejects_inside_a_stream_has_a_reason_of_its_own(factory):
    frame = {"type": "error", "error": FAILED}
    response = (
        Response([json.dumps(frame).encode() + b"\n"], headers={})
        if factory is ai.ollama
        else stream([frame])
    )
    with pytest.raises(ai.ProviderError) as caught:
        await exchange(factory, "m", response)
    assert caught.value.reason == "tool_use_failed"


def test_every_message_has_a_text():
    messages = [
        ai.UserMessage("Weather?"),
        ai.AssistantMessage([ai.Text("Looking."), ai.ToolCall("c1", "weather", {})]),
        ai.ToolResultMessage("c1", "weather", {"sky": "grå"}),
        ai.ToolResultMessage("c1", "weather", "Sun"),
    ]
    assert [message.text for message in messages] == ["Weather?", "Looking.", '{"sky":"grå"}', "Sun"]
