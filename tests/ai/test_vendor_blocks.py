"""What vendors' own tools leave in a reply: it is kept, goes back to its origin, and to nobody else."""

import json
import random

import pytest

import nessi
from nessi import ai
from tests.ai.test_wire import CASES, FACTORIES, cut
from tests.support import protocols as wire
from tests.support import vendor_rules
from tests.support.clouds import isolate
from tests.support.protocols import connect
from tests.support.server import Response, Server, chat, chat_delta, document
from tests.support.strict_vendor import refusal

RECORDED = {name: case for name, case in CASES.items() if name.startswith("vendor-tools/")}
HI, MORE = ai.UserMessage("Hi"), ai.UserMessage("Go on.")


def claude_on_bedrock(model, **options):
    return ai.bedrock(f"us.anthropic.claude-{model}", **options)


def gemini_on_vertex(model, **options):
    return ai.vertex(model, project="p", **options)


def claude_on_vertex(model, **options):
    return ai.vertex(f"claude-{model}", project="p", **options)


OTHERS = [
    (ai.anthropic, vendor_rules.anthropic),
    (ai.gemini, vendor_rules.gemini),
    (ai.openai, vendor_rules.responses),
    (ai.openai_compatible, vendor_rules.chat),
    (ai.mistral, vendor_rules.mistral),
    (ai.ollama, vendor_rules.ollama),
    (ai.bedrock, lambda body: vendor_rules.converse(body, "other")),
    (claude_on_bedrock, lambda body: vendor_rules.converse(body, "claude")),
    (gemini_on_vertex, vendor_rules.vertex_gemini),
    (claude_on_vertex, vendor_rules.vertex_claude),
]
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "x"}}


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


def after(message):
    """The conversation that goes on from a reply, which has been through a store."""
    stored = ai.from_json(ai.to_json(message), ai.Message)
    assert stored == message
    results = [ai.ToolResultMessage(call.id, call.name, "Done.") for call in message.tool_calls]
    return [HI, stored, *(results or [MORE])]


def frames(case):
    if not case["streaming"]:
        return [json.loads(case["body"])]
    lines = (line[5:].strip() for line in case["body"].split("\n") if line.startswith("data:"))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def claudes_blocks(case):
    blocks, inputs = [], {}
    for frame in frames(case):
        blocks += frame.get("message", frame).get("content", [])
        if "content_block" in frame:
            blocks.append(frame["content_block"])
        elif frame["type"] == "content_block_delta" and "partial_json" in frame["delta"]:
            inputs[len(blocks) - 1] = inputs.get(len(blocks) - 1, "") + frame["delta"]["partial_json"]
        elif frame.get("delta", {}).get("type") == "compaction_delta":
            blocks[-1]["content"] = frame["delta"]["content"]
    return [
        each | {"input": json.loads(inputs[at])} if inputs.get(at) else each for at, each in enumerate(blocks)
    ]


def vendors_own(items):
    ours = ("text", "thinking", "tool_use", "message", "reasoning", "function_call", "function_call_output")
    return [
        item
        for item in items
        if item.get("type") not in ours and item.keys().isdisjoint({"text", "functionCall", "role"})
    ]


def received_and_sent(case, body):
    """Read from the recording and from the request by plain code."""
    if case["protocol"] == "anthropic":
        received = claudes_blocks(case)
        if "tool_use" not in [each["type"] for each in received]:  # a use that was cut off cannot go back
            answered = {each.get("tool_use_id") for each in received}
            received = [each for each in received if "input" not in each or each["id"] in answered]
        return received, body["messages"][1]["content"]
    if case["protocol"] == "gemini":
        candidates = [each for frame in frames(case) for each in frame.get("candidates", ())]
        parts = [part for each in candidates for part in each.get("content", {}).get("parts", ())]
        return parts, body["contents"][1]["parts"]
    if case["protocol"] == "openai-responses":
        *events, last = frames(case)
        done = {each["output_index"]: each["item"] for each in events if each["type"].endswith("item.done")}
        listed = dict(enumerate(last.get("response", last)["output"]))  # a stream may not finish each item
        return list((listed | done).values()), body["input"]
    notes = frames(case)[0]["choices"][0].get("message", {}).get("annotations") or ()
    return [note for note in notes if note["type"] == "file"], body["messages"][1].get("annotations", [])


@pytest.mark.parametrize("in_pieces", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("name", RECORDED)
async def test_recorded_blocks_go_back_unchanged(name, in_pieces):
    case = RECORDED[name]
    body = case["body"].encode()
    first = Response(cut(body, name) if in_pieces else [body], 200, case["headers"])
    async with Server(first, refusal("No.", 401)) as server:
        provider = connect(FACTORIES[case["protocol"]], server)
        message = (await provider.complete("Hi")).message
        request = json.loads(await wire.body_sent(provider, server, after(message)))

    received, sent = received_and_sent(case, request)
    assert vendors_own(sent) == vendors_own(received)
    for key in ("namespace", "caller"):
        given = [each[key] for each in received if each.get(key) not in (None, {"type": "direct"})]
        assert all(value in [each.get(key) for each in sent] for value in given)
    assert f'"{message.response_id}"' in case["body"] and f'"{message.response_model}"' in case["body"]


@pytest.mark.parametrize("name", RECORDED)
async def test_a_conversation_with_recorded_blocks_moves_to_every_other_provider(name):
    case = RECORDED[name]
    async with Server(Response([case["body"].encode()], 200, case["headers"]), refusal("No.", 401)) as server:
        message = (await connect(FACTORIES[case["protocol"]], server).complete("Hi")).message
        for factory, check in OTHERS:
            body = await wire.body_sent(connect(factory, server, "other"), server, after(message))
            check(json.loads(body))
            for block in message.content:
                assert block.type != "vendor" or ai.to_json(block.data).encode() not in body


def steps_in(body):
    """The ids of a request's vendor steps and calls, in order, each with the type of its block."""
    items = body.get("input") or [
        part
        for message in body.get("messages") or body["contents"]
        for part in message.get("content") or message.get("parts") or ()
    ]
    steps = []
    for item in items:
        if isinstance(item, dict):
            inner = item.get("toolCall") or item.get("toolResponse") or item
            id = inner.get("tool_use_id") or inner.get("call_id") or inner.get("id")
            steps += [(item.get("type"), id)] if id and item.get("type") != "message" else []
    return steps


@pytest.mark.parametrize("name", [name for name, case in RECORDED.items() if case.get("next_request")])
async def test_each_step_that_a_vendor_took_back_in_a_recording_goes_back_in_that_order(name):
    case = RECORDED[name]
    async with Server(Response([case["body"].encode()], 200, case["headers"]), refusal("No.", 401)) as server:
        provider = connect(FACTORIES[case["protocol"]], server)
        message = (await provider.complete("Hi")).message
        ours = steps_in(json.loads(await wire.body_sent(provider, server, after(message))))
    accepted = [step for step in steps_in(case["next_request"]) if f'"{step[1]}"' in case["body"]]
    assert [step for step in ours if step in accepted] == accepted


def claude_search(*more):
    source = {"type": "web_search_result_location", "url": "https://a.test/", "title": "A", "cited_text": "4"}
    return [
        {"type": "text", "text": "I will look."},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "text", "text": "It is 4.", "citations": [source | {"encrypted_index": "E"}]},
        *more,
    ]


async def test_a_citation_stays_with_its_words_and_goes_back():
    blocks = claude_search({"type": "text", "text": " Surely."})
    answer, _ = await wire.exchange(ai.anthropic, "claude", wire.claude_stream(*blocks))
    assert answer.text == "I will look.\n\nIt is 4. Surely."
    source = ai.Citation("https://a.test/", "A", "4")
    texts = [block for block in answer.message.content if block.type == "text"]
    assert [list(each.citations) for each in texts] == [[], [source], []]
    _, request = await wire.exchange(
        ai.anthropic, "claude", wire.claude_stream(), messages=after(answer.message)
    )
    assert request.json["messages"][1]["content"] == blocks


async def test_another_provider_reads_a_cited_answer_as_one_text():
    blocks = claude_search({"type": "text", "text": " "}, claude_search()[-1])
    answer, _ = await wire.exchange(ai.anthropic, "claude", wire.claude_whole(*blocks))
    _, request = await wire.exchange(ai.openai, "gpt-5", wire.openai_stream(), messages=after(answer.message))
    assert [each["content"] for each in request.json["input"]] == [
        "Hi",
        "I will look.\n\nIt is 4. It is 4.",
        "Go on.",
    ]


async def test_a_step_is_announced_and_ends_without_a_block_if_it_is_cut_off():
    events = list(wire.openai_events(SEARCH))[:2]
    async with Server(wire.stream(events)) as server:
        start, end, *_ = [event async for event in connect(ai.openai, server).stream("Hi")]
    assert (start.kind, start.name, end.block) == ("vendor", "web_search_call", None)


IMAGES = {
    ai.gemini: wire.gemini_stream(
        {"inlineData": {"mimeType": "image/png", "data": wire.PNG.data}, "thoughtSignature": "c2ln"}
    ),
    ai.openai: wire.openai_stream(
        wire.openai_reasoning(1), {"type": "image_generation_call", "id": "ig_1", "result": wire.PNG.data}
    ),
    ai.openrouter: chat(
        chat_delta(images=[{"image_url": {"url": f"data:image/png;base64,{wire.PNG.data}"}}])
    ),
}


@pytest.mark.parametrize("factory", IMAGES)
async def test_a_generated_image_is_an_answer_and_every_model_sees_it_later(factory):
    store = nessi.MemoryStore()
    async with Server(IMAGES[factory], refusal("No.", 401)) as server:
        end = await nessi.Agent(connect(factory, server)).run("Draw.", store=store)
        assert (end.reason, len(server.requests)) == ("stop", 1)
        message = (await store.messages())[-1]
        assert [(file.data, file.media_type) for file in message.files] == [(wire.PNG.data, "image/png")]
        for other, check in OTHERS:
            body = await wire.body_sent(connect(other, server), server, after(message))
            check(json.loads(body))
            assert wire.PNG.data.encode() in body and b"ig_1" not in body and b"rs_1" not in body
            assert (b"c2ln" in body) == (other is factory is ai.gemini)


async def test_a_generated_image_that_a_vendor_refuses_is_left_out():
    made = ai.AssistantMessage([wire.PNG])
    responses = refusal("Could not process image"), wire.claude_stream({"type": "text", "text": "Yes."})
    answer, request = await wire.exchange(ai.anthropic, "claude", *responses, messages=after(made))
    assert answer.text == "Yes." and wire.PNG.data.encode() not in request.body


@pytest.mark.parametrize(
    "refused",
    [
        refusal("Item with id 'ws_1' not found.", 404),
        refusal("Container is expired."),
        refusal("Bad input[2]."),
    ],
)
async def test_blocks_that_their_vendor_refuses_are_left_out_and_the_text_stays(refused):
    def vendor(request):
        return refused if b"ws_1" in request.body else wire.openai_stream(wire.openai_text("Fine."))

    store = nessi.MemoryStore()
    async with Server(wire.openai_stream(SEARCH, wire.openai_text("Found it.")), vendor) as server:
        agent = nessi.Agent(connect(ai.openai, server))
        await agent.run("Look.", store=store)
        end = await agent.run("And?", store=store)
    assert end.text == "Fine." and b"Found it." in server.requests[-1].body


@pytest.mark.parametrize("respond", [wire.openai_stream, wire.openai_whole])
@pytest.mark.parametrize(
    ("item", "reason"),
    [
        (
            {"type": "mcp_approval_request", "id": "open_1", "name": "pay", "server_label": "bank"},
            "vendor_approval",
        ),
        ({"type": "computer_call", "id": "open_1", "call_id": "c"}, "unsupported_tool"),
    ],
)
async def test_a_step_that_waits_for_the_client_is_an_error_and_the_conversation_goes_on(
    respond, item, reason
):
    store = nessi.MemoryStore()
    waits = respond(wire.openai_text("One moment."), wire.openai_reasoning(1), item)
    async with Server(waits, respond(wire.openai_text("Fine."))) as server:
        agent = nessi.Agent(connect(ai.openai, server))
        events = [event async for event in agent.run("Pay.", store=store)]
        assert events[-1].reason == "error"
        assert [event.issue.reason for event in events if event.type == "issue"] == [reason]
        assert (await agent.run("Never mind.", store=store)).text == "Fine."
    assert b"open_1" not in server.requests[-1].body and b"rs_1" not in server.requests[-1].body


async def test_an_old_file_whose_url_has_expired_is_left_out():
    file = ai.File.from_url("https://files.test/a.pdf")
    messages = [ai.UserMessage(["Read.", file]), ai.AssistantMessage([ai.Text("Done.")]), MORE]
    responses = refusal("No permission to access the File a", 403), wire.gemini_stream({"text": "Yes."})
    answer, request = await wire.exchange(ai.gemini, "model", *responses, messages=messages)
    assert answer.text == "Yes." and b"files.test" not in request.body


async def test_claudes_code_goes_on_in_its_container_until_that_is_gone():
    done = wire.claude_whole({"type": "text", "text": "Done."})
    first = document(json.loads(done.chunks[0]) | {"container": {"id": "box_1"}})
    tools = [ai.code_execution()]
    async with Server(first, done, refusal("Container not found", 404), done) as server:
        claude = connect(ai.anthropic, server)
        messages = after((await claude.complete("Hi", tools=tools)).message)
        for _ in range(3):
            assert (await claude.complete(messages, tools=tools)).text == "Done."
    assert [each.json.get("container") for each in server.requests] == [None, "box_1", "box_1", None, None]
    assert server.requests[1].json["messages"][1]["content"] == [{"type": "text", "text": "Done."}]


async def test_sources_that_are_listed_beside_the_text_keep_their_order():
    listed = {
        "citations": ["https://b.test", "https://a.test"],
        "search_results": [{"url": "https://a.test", "title": "A"}],
    }
    response = wire.stream(
        [listed | {"choices": [{"delta": {"content": "Yes [2]."}, "finish_reason": "stop"}]}]
    )
    answer, _ = await wire.exchange(ai.openai_compatible, "sonar", response)
    assert answer.message.citations == [ai.Citation("https://b.test"), ai.Citation("https://a.test", "A")]


@pytest.mark.parametrize("odd", ["x", 1, ["x"], [[]], [{"url": {}}]])
async def test_sources_of_an_unknown_shape_do_not_cost_the_answer(odd):
    delta = {"content": "Yes.", "images": odd, "executed_tools": odd}
    chunk = {"citations": odd, "search_results": odd, "choices": [{"delta": delta, "finish_reason": "stop"}]}
    answer, _ = await wire.exchange(ai.openai_compatible, "sonar", wire.stream([chunk]))
    assert answer.text == "Yes."

    chunk = wire.gemini_chunk({"text": "Yes."}, finish="STOP")
    sources = {"groundingMetadata": {"groundingChunks": odd}, "citationMetadata": {"citations": odd}}
    chunk["candidates"][0] |= sources
    answer, _ = await wire.exchange(ai.gemini, "gemini-2.5-flash", wire.stream([chunk]))
    assert answer.text == "Yes."


def random_message(rng, origin):
    text = ai.Text(rng.choice(["Yes.", " ", ""]), rng.choice([(), [ai.Citation("https://a.test")]]))
    if rng.random() < 0.3:
        return rng.choice([HI, ai.ToolResultMessage("a", "weather", "Sunny.")])
    step = ai.VendorBlock("step", {"type": "step"}, origin="elsewhere:1")
    image = ai.File(wire.PNG.data, "image/png", origin=rng.choice([origin, None]))
    kinds = [text, ai.Text("\n"), ai.Text("No."), step, image, ai.ToolCall("a", "weather", {})]
    stop = rng.choice(["stop", "interrupted", "max_tokens"])
    return ai.AssistantMessage(rng.choices(kinds, k=rng.randint(1, 5)), stop_reason=stop)


@pytest.mark.parametrize(("factory", "check"), OTHERS)
async def test_any_mix_of_the_new_blocks_is_sendable(factory, check):
    rng = random.Random(factory.__name__)
    async with Server(refusal("No.", 401)) as server:
        provider = connect(factory, server)
        for _ in range(150):
            messages = [
                random_message(rng, f"{provider.name}:{provider.model}") for _ in range(rng.randint(1, 6))
            ]
            check(json.loads(await wire.body_sent(provider, server, messages)))
            assert ai.repair(once := ai.repair(messages)) == once


async def test_an_agent_offers_a_vendors_tool_beside_its_own_and_keeps_its_cache_key():
    def weather() -> str:
        """Tell the weather."""
        return "Sunny."

    replies = (
        wire.openai_stream(SEARCH, wire.openai_call(1, "{}")),
        wire.openai_stream(wire.openai_text("Sunny.")),
    )
    async with Server(*replies) as server:
        end = await nessi.Agent(connect(ai.openai, server, "gpt-5"), tools=[ai.web_search(), weather]).run(
            "Hi"
        )
    first, second = (each.json for each in server.requests)
    assert end.text == "Sunny." and SEARCH in second["input"]
    assert [tool["type"] for tool in second["tools"]] == ["function", "web_search"]
    assert first["prompt_cache_key"] == second["prompt_cache_key"]


async def test_a_cache_key_that_a_gateway_refuses_is_left_out_from_then_on():
    def gateway(request):
        if "prompt_cache_key" in request.json:
            return refusal("Unrecognized request argument supplied: prompt_cache_key")
        return wire.openai_stream(wire.openai_text("Fine."))

    async with Server(gateway) as server:
        agent = nessi.Agent(connect(ai.openai, server, "gpt-5"))
        assert [(await agent.run("Hi")).text for _ in range(2)] == ["Fine.", "Fine."]
    assert len(server.requests) == 3


async def test_an_azure_deployment_gets_a_vendors_tool_over_responses():
    def azure(request):
        return (
            wire.openai_stream(SEARCH, wire.openai_text("Found."))
            if request.path == "/responses"
            else chat("Chat.")
        )

    async with Server(azure) as server:
        model = ai.provider("azure:ours", base_url=server.url, api_key="k")
        answers = [
            (await model.complete("Hi", tools=[tool])).text for tool in (wire.WEATHER, ai.web_search())
        ]
    assert answers == ["Chat.", "Found."] and server.requests[1].json["tools"] == [{"type": "web_search"}]


async def test_an_azure_deployment_with_a_vendors_tool_recovers_from_a_refused_step():
    def azure(request):
        is_stale = b"ws_1" in request.body
        return refusal("Container is expired.") if is_stale else wire.openai_stream(wire.openai_text("Fine."))

    store = nessi.MemoryStore()
    async with Server(wire.openai_stream(SEARCH, wire.openai_text("Found.")), azure) as server:
        agent = nessi.Agent(
            ai.provider("azure:ours", base_url=server.url, api_key="k"), tools=[ai.web_search()]
        )
        assert [(await agent.run("Look.", store=store)).text for _ in range(2)] == ["Found.", "Fine."]
