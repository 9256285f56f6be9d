import base64

import pytest
from openai.types.chat import ChatCompletionMessage

import nessi
from nessi import ai
from nessi.testing import Scripted
from tests.support.server import Server, chat

PNG = base64.b64encode(b"\x89PNG...").decode()
PDF = base64.b64encode(b"%PDF-1.7").decode()


def calling(*calls):
    calls = [{"id": id, "type": "function", "function": {"name": n, "arguments": a}} for id, n, a in calls]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def user(*parts):
    return {"role": "user", "content": list(parts)}


HISTORY = [
    {"role": "user", "content": "Weather?"},
    calling(("a", "weather", '{"city":"Ulm"}'), ("b", "time", "{}")),
    {"role": "tool", "tool_call_id": "a", "content": "sunny"},
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "assistant", "content": "Sunny at noon."},
    {"role": "user", "content": "Thanks."},
]


async def test_a_history_goes_back_to_openai_as_it_came():
    async with Server(chat("Hi")) as server:
        await ai.vllm("m", base_url=server.url).complete(ai.from_openai(HISTORY))

    def said(messages):
        return [{key: value for key, value in each.items() if value} for each in messages]

    assert said(server.requests[0].json["messages"]) == said(HISTORY)


def test_the_sdks_objects_read_as_dicts_do():
    mixed = [ChatCompletionMessage(**each) if each["role"] == "assistant" else each for each in HISTORY]
    assert ai.from_openai(iter(mixed)) == ai.from_openai(HISTORY)


def test_instructions_and_the_names_of_several_speakers_are_kept():
    messages = ai.from_openai(
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "name": "Ada", "content": "Hi"},
            {"role": "developer", "content": [{"type": "text", "text": "Speak French."}]},
            {"role": "user", "name": "Bo", "content": "Ho"},
        ]
    )
    texts = ["[System message]\nBe brief.", "Ada: Hi", "[System message]\nSpeak French.", "Bo: Ho"]
    assert messages == [ai.UserMessage(text) for text in texts]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("image_url", {"url": f"data:image/jpeg;base64,{PNG}"}, ai.File(PNG, "image/png")),
        ("image_url", "https://x.test/a.png?s=1", ai.File.from_url("https://x.test/a.png?s=1", "image/png")),
        ("image_url", {"url": "https://x.test/7"}, ai.File.from_url("https://x.test/7", "image/jpeg")),
        ("input_audio", {"data": "SUQz", "format": "mp3"}, ai.File("SUQz", "audio/mpeg")),
        ("file", {"file_data": PDF, "filename": "a.pdf"}, ai.File(PDF, "application/pdf", "a.pdf")),
        ("file", {"file_data": "data:text/csv,a%2Cb"}, ai.File("YSxi", "text/csv")),
        ("file", {"file_id": "f-1"}, ai.Text("[A file is left out here: it was uploaded to OpenAI as f-1.]")),
    ],
)
def test_files_are_kept(kind, value, expected):
    assert ai.from_openai([user({"type": kind, kind: value})]) == [ai.UserMessage([expected])]


@pytest.mark.parametrize(
    ("arguments", "args"),
    [
        ("", {}),
        (None, {}),
        ({"a": 1}, {"a": 1}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ('{"a": ', {"invalid_arguments": '{"a":'}),
        ("[1]", {"invalid_arguments": "[1]"}),
    ],
)
def test_any_arguments_are_kept(arguments, args):
    assert ai.from_openai([calling(("c", "f", arguments))])[0].content == [ai.ToolCall("c", "f", args)]


def test_legacy_calls_are_paired_with_their_results():
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    first, one, second, two = ai.from_openai([call, {"role": "function", "name": "f", "content": "1"}] * 2)
    assert first.tool_calls[0].id == one.call_id != two.call_id == second.tool_calls[0].id


def test_a_result_may_be_parts_or_plain_data():
    parts = [{"type": "text", "text": "See:"}, {"type": "image_url", "image_url": f"data:;base64,{PNG}"}]
    results = [{"role": "tool", "tool_call_id": "c", "content": each} for each in (parts, [{"id": 1}])]
    shown, data = ai.from_openai(results)
    assert (shown.result, shown.files, data.result) == ("See:", [ai.File(PNG, "image/png")], [{"id": 1}])


def test_refusals_reasoning_transcripts_and_sources_are_kept():
    source = {"type": "url_citation", "url_citation": {"url": "https://x.test", "title": "X"}}
    fields = [
        {"refusal": "No."},
        {"audio": {"id": "a", "transcript": "Hello."}},
        {"content": "Yes.", "reasoning_content": "Hm.", "annotations": [source]},
    ]
    assert [each.content for each in ai.from_openai({"role": "assistant"} | each for each in fields)] == [
        [ai.Text("No.")],
        [ai.Text("Hello.")],
        [ai.Thinking("Hm."), ai.Text("Yes.", [ai.Citation("https://x.test", "X")])],
    ]


async def test_a_conversation_goes_on_from_it_and_its_unanswered_call_never_runs():
    ran = []

    def pay() -> None:
        """Pay."""
        ran.append(True)

    store = nessi.MemoryStore(ai.from_openai([HISTORY[2], *HISTORY, calling(("a", "pay", "{}"))]))
    assert (await nessi.Agent(Scripted("Hi"), tools=[pay]).run("And now?", store=store)).text == "Hi"
    assert not ran


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "robot"}, "'robot'"),
        ("Hi", "role"),
        (user({"type": "hologram"}), "'hologram'"),
        (user({"type": "text", "text": 5}), "must be a string"),
        (user({"type": "image_url", "image_url": "data:image/png;base64,?!"}), "base64"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "no function"),
    ],
)
def test_what_cannot_be_read_is_named(message, words):
    with pytest.raises(ValueError, match=rf"messages\[1\].*{words}"):
        ai.from_openai([HISTORY[0], message])


def test_a_whole_request_is_not_taken_for_its_messages():
    with pytest.raises(TypeError, match="list of messages"):
        ai.from_openai({"messages": HISTORY})
