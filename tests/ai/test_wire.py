"""Every recorded response of ../shared/wire and of vendors' tools, over a socket: whole, and cut at random bytes."""

import json
import random
import re
from itertools import pairwise

import pytest

from nessi import ai
from tests.support.outside import shared
from tests.support.server import Response, Server

FACTORIES = {
    "openai-chat": ai.openai_compatible,
    "mistral": ai.mistral,
    "openai-responses": ai.openai,
    "anthropic": ai.anthropic,
    "gemini": ai.gemini,
    "ollama": ai.ollama,
}
RECORDED = {
    f"{path.parent.name}/{path.stem}": json.loads(path.read_bytes())
    for path in sorted([*shared("wire").glob("*/*.json"), *shared("wire-more").glob("vendor-tools/*.json")])
}
# Transcription is never asked for as a stream.
CASES = {
    name: case for name, case in RECORDED.items() if case["protocol"] in FACTORIES or not case["streaming"]
}


def cut(body, seed):
    """Pieces with a pause after each, so that the client reads them one by one."""
    places = random.Random(seed).sample(range(len(body) + 1), min(len(body), 60))
    edges = [0, *sorted(places), len(body)]
    return [chunk for start, end in pairwise(edges) for chunk in (body[start:end], 0, 0)]


async def transcribed(url):
    try:
        speech = ai.openai_compatible_transcription("model", base_url=url)
        return {"text": (await speech.transcribe(b"audio")).text}
    except ai.ProviderError as error:
        return {"failure": error.issue}


async def streamed(url, case):
    factory = FACTORIES[case["protocol"]]
    provider = factory("model", base_url=url, api_key="test-key-1234", retries=0, stream=case["streaming"])
    events = [event async for event in provider.stream("Hi")]
    ends = sorted((event for event in events if event.type == "block_end"), key=lambda end: end.index)
    assert [event.block_id for event in events if event.type == "block_start"] == [
        end.block_id for end in ends
    ]
    blocks = [end.block for end in ends if end.block]
    found = {
        "text": "".join(block.text for block in blocks if block.type == "text"),
        "thinking": "".join(block.thinking for block in blocks if block.type == "thinking"),
        "tool_calls": [
            {"name": block.name, "args": block.args} for block in blocks if block.type == "tool_call"
        ],
    }
    found["cited_urls"] = {each.url for each in ai.AssistantMessage(blocks).citations}
    for kind in ("text", "thinking"):
        assert found[kind] == "".join(e.delta for e in events if e.type == "block_delta" and e.kind == kind)
    for event in events:
        if event.type == "usage":
            usage, found["finish"] = event.usage, event.finish_reason
            found |= {
                "input_tokens": usage.input,
                "output_tokens": usage.output,
                "cache_read_tokens": usage.cache_read,
            }
        elif event.type == "issue" and event.issue.kind in ("provider_error", "timeout"):
            found["failure"] = event.issue
    return found


@pytest.mark.parametrize("in_pieces", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("name", CASES)
async def test_recorded_response(name, in_pieces):
    case = CASES[name]
    body, expected = case["body"].encode(), dict(case["expected"])
    async with Server(
        Response(cut(body, name) if in_pieces else [body], case["status"], case["headers"])
    ) as server:
        found = await (
            streamed(server.url, case) if case["protocol"] in FACTORIES else transcribed(server.url)
        )

    if error := expected.pop("error", None):
        assert found["failure"].status == error["status"]
        assert error["message"] in found["failure"].message
    elif message := expected.pop("error_message", None):
        assert message in found["failure"].message
    elif expected.get("finish") != "error":
        assert "failure" not in found
    if case["protocol"] == "transcription" and not error:
        expected = {"text": expected["text"]}  # a transcript has no usage
    if "raw_text" in expected:
        expected["text"] = raw = expected.pop("raw_text")
        if raw.startswith("<think>"):
            thinking, _, text = raw.removeprefix("<think>").partition("</think>")
            expected |= {"thinking": thinking, "text": text.lstrip()}
    if "cited_urls" in expected:
        assert found["cited_urls"] >= set(expected.pop("cited_urls"))
    if "thinking_parts" in expected:
        parts = expected.pop("thinking_parts")
        assert "".join(found["thinking"].split()) == "".join("".join(parts).split())
    assert {field: found.get(field) for field in expected} == expected


ODD_VALUES = [
    "null",
    "0",
    "-1",
    "1.5",
    "1e99",
    '""',
    '"x"',
    "true",
    "[]",
    "[null]",
    "[[]]",
    "{}",
    '{"type":1}',
]
VALUE = re.compile(r'(?<=":) ?("(?:[^"\\]|\\.)*"|[\w.]+|\[[^\[\]]*\]|\{[^{}]*\})')


@pytest.mark.parametrize("protocol", FACTORIES)
async def test_a_value_of_the_wrong_type_gives_an_answer_or_a_provider_error(protocol):
    rng = random.Random(protocol)
    cases = [case for case in CASES.values() if case["protocol"] == protocol and len(case["body"]) < 20_000]
    responses = []
    for case in rng.choices(cases, k=300):
        body = case["body"]
        start, end = rng.choice([match.span() for match in VALUE.finditer(body)])
        changed = body[:start] + rng.choice(ODD_VALUES) + body[end:]
        responses.append(Response([changed.encode()], case["status"], case["headers"]))
    async with Server(*responses) as server:
        provider = FACTORIES[protocol]("model", base_url=server.url, api_key="test-key-1234", retries=0)
        for _ in responses:
            events = [event async for event in provider.stream("Hi")]
            assert events[-1].type in ("usage", "issue")
            # What was read can be stored, and read back.
            assert ai.from_json(ai.to_json(events), list[ai.StreamEvent]) == events
