"""Vendors' tools, tool choice, files and cache keys, as each vendor gets them."""

import json
from functools import partial

import pytest

from nessi import ai
from tests.support import vendor_rules as rules
from tests.support.protocols import WEATHER, body_sent, connect, exchange
from tests.support.server import Server, chat
from tests.support.strict_vendor import refusal

HI = ai.UserMessage("Hi")

TIME = ai.ToolSpec("time", "Tell the time.", {"type": "object", "properties": {}})
CHAT = partial(ai.openai, api="chat")
VENDORS = {
    "anthropic": (ai.anthropic, "claude-sonnet-4-5", rules.fits_anthropic),
    "openai": (ai.openai, "gpt-5", rules.fits_openai_responses),
    "chat": (CHAT, "gpt-4o-audio-preview", rules.fits_openai_chat),
    "gemini": (ai.gemini, "gemini-3-flash", rules.fits_gemini),
    "mistral": (ai.mistral, "mistral-large", rules.mistral),
    "openrouter": (ai.openrouter, "a/b", None),
    "ollama": (ai.ollama, "llama3.1", rules.ollama),
    "compatible": (ai.openai_compatible, "model", rules.fits_openai_chat),
}


async def sent(vendor, messages="Hi", model=None, **options):
    factory, usual, check = VENDORS[vendor]
    async with Server(refusal("No.", 401)) as server:
        body = json.loads(
            await body_sent(connect(factory, server, model or usual), server, messages, **options)
        )
    if check:
        check(body)
    return body


async def refused(factory, messages="Hi", **options):
    async with Server(refusal("No.", 401)) as server:
        with pytest.raises(ai.ProviderError) as error:
            await connect(factory, server).complete(messages, **options)
    assert all(each.path == "/api/show" for each in server.requests)
    return error.value


@pytest.mark.parametrize(
    ("vendor", "search", "code"),
    [
        (
            "anthropic",
            {"type": "web_search_20250305", "name": "web_search"},
            {"type": "code_execution_20250825", "name": "code_execution"},
        ),
        ("openai", {"type": "web_search"}, {"type": "code_interpreter", "container": {"type": "auto"}}),
        ("gemini", {"googleSearch": {}}, {"codeExecution": {}}),
    ],
)
async def test_each_vendor_gets_its_form_of_the_common_tools(vendor, search, code):
    own, *others = (await sent(vendor, tools=[ai.web_search(), WEATHER, ai.code_execution()]))["tools"]
    assert others == [search, code] and "weather" in json.dumps(own)
    assert (await sent(vendor, tools=[ai.VendorTool(search)]))["tools"] == [search]
    assert (await sent(vendor, tools=[WEATHER], extra_body={"tools": [search]}))["tools"] == [own, search]
    assert (await sent(vendor, tools=[WEATHER], extra_body={"tools": [own]}))["tools"] == [own]


async def test_gemini_is_told_that_it_has_both_kinds_of_tool():
    body = await sent("gemini", tools=[WEATHER, ai.web_search()])
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


class OwnAdapter(ai.HttpProvider):
    def __init__(self, model, **options):
        super().__init__(model, ai.Host("own"), **options)

    def path(self):
        return "/"

    def settings(self, options):
        return {"tools": [tool.parameters for tool in options.tools]}

    messages = decoder = None


@pytest.mark.parametrize("factory", [ai.ollama, ai.mistral, ai.vllm, ai.openai_compatible, CHAT, OwnAdapter])
async def test_a_provider_without_web_search_says_so(factory):
    error = await refused(factory, tools=[ai.web_search()])
    assert error.reason == "unsupported_tool" and "web_search" in error.message


@pytest.mark.parametrize(
    ("vendor", "none", "required", "named"),
    [
        ("anthropic", {"type": "none"}, {"type": "any"}, {"type": "tool", "name": "time"}),
        ("openai", "none", "required", {"type": "function", "name": "time"}),
        ("chat", "none", "required", {"type": "function", "function": {"name": "time"}}),
        ("mistral", "none", "required", {"type": "function", "function": {"name": "time"}}),
        ("gemini", {"mode": "NONE"}, {"mode": "ANY"}, {"mode": "ANY", "allowedFunctionNames": ["time"]}),
    ],
)
async def test_tool_choice_has_the_vendors_form(vendor, none, required, named):
    for choice, form in {
        "none": none,
        "required": required,
        "time": named,
        "auto": None,
        "gone": None,
    }.items():
        body = await sent(vendor, tools=[WEATHER, TIME], tool_choice=choice)
        assert body.get("tool_choice", body.get("toolConfig", {}).get("functionCallingConfig")) == form
        assert await sent(vendor, tool_choice=choice) == await sent(vendor)


@pytest.mark.parametrize(
    ("vendor", "options", "choice"),
    [
        ("anthropic", {"reasoning_effort": "low"}, None),
        ("anthropic", {"model": "claude-opus-5-5"}, None),
        ("ollama", {}, None),
        ("compatible", {}, "required"),
    ],
)
async def test_a_model_that_cannot_be_forced_gets_only_that_tool_and_is_asked(vendor, options, choice):
    body = await sent(vendor, tools=[WEATHER, TIME], tool_choice="time", **options)
    assert body.get("tool_choice") == choice
    assert "weather" not in json.dumps(body) and "calling the tool time" in json.dumps(body)


async def test_a_refused_tool_choice_is_asked_for_in_the_prompt():
    responses = refusal("Thinking mode does not support this tool_choice"), chat("Yes.")
    answer, request = await exchange(ai.openrouter, "a/b", *responses, tools=[TIME], tool_choice="required")
    assert (
        answer.text == "Yes." and "tool_choice" not in request.json and b"one of your tools" in request.body
    )


CSV = ai.File.from_bytes("town\nKöln".encode("utf-16"), filename="towns.csv")
WORD = ai.File.from_bytes(b"PK word", filename="plan.DOCX")
SOUND = ai.File.from_bytes(b"ID3 sound", filename="call.mp3")
FILM = ai.File.from_bytes(b"film", filename="clip.mp4")
PHOTO = ai.File.from_url("https://files.test/cat.png?size=2")
PAPER = ai.File(url="https://files.test/1234", media_type="application/pdf")
TAKERS = {
    WORD: "openai mistral",
    SOUND: "chat gemini openrouter",
    FILM: "gemini openrouter",
    PHOTO: "anthropic openai chat gemini mistral openrouter compatible",
    PAPER: "anthropic openai gemini mistral openrouter",
}


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("file", TAKERS, ids=repr)
async def test_a_file_arrives_or_is_a_clear_error_and_never_blocks_a_conversation(vendor, file):
    call = ai.AssistantMessage([ai.ToolCall("a", "fetch", {})])
    new = [ai.UserMessage(["Look.", file])]
    takes = vendor in TAKERS[file].split()
    for messages in (
        [*new, ai.AssistantMessage([ai.Text("Yes.")]), HI],
        [HI, call, ai.ToolResultMessage("a", "fetch", files=[file])],
    ):
        body = json.dumps(await sent(vendor, messages))
        assert ((file.url or file.data) in body, "left out" in body) == (takes, not takes)
    if not takes:
        error = await refused(VENDORS[vendor][0], new)
        assert error.reason == "unsupported_file" and file.media_type in error.message


@pytest.mark.parametrize("vendor", VENDORS)
async def test_every_provider_reads_a_text_file(vendor):
    call = ai.AssistantMessage([ai.ToolCall("a", "fetch", {})])
    for messages in [ai.UserMessage([CSV])], [HI, call, ai.ToolResultMessage("a", "fetch", files=[CSV])]:
        body = json.dumps(await sent(vendor, messages), ensure_ascii=False)
        assert "Köln" in body or CSV.data in body


@pytest.mark.parametrize("url", ["file:///tmp/a.png", "cat.png", "https://files.test/1234"])
def test_a_url_must_be_one_for_a_vendor_and_have_a_type(url):
    with pytest.raises(ValueError, match="url"):
        ai.File.from_url(url)


@pytest.mark.parametrize("vendor", VENDORS)
async def test_the_cache_key_goes_to_the_vendors_that_take_one(vendor):
    factory, model, _ = VENDORS[vendor]
    async with Server(refusal("No.", 401)) as server:
        with pytest.raises(ai.ProviderError):
            await connect(factory, server, model).send(
                ai.Request(messages=[HI], conversation="k"), ai.Outlet()
            )
    expected = "k" if vendor in ("openai", "chat", "mistral") else None
    assert server.requests[0].json.get("prompt_cache_key") == expected
