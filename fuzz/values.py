"""Checks and seeds for what a model or another program wrote: outputs, arguments, schemas and histories."""

import asyncio
import contextlib
import json

import nessi
from nessi import ai
from nessi._output.extract import extract_json
from nessi.testing import Scripted

OUTPUT = list[dict[str, int | str]]


def lines(*values):
    return "\n".join(map(json.dumps, values)).encode()


def check_extraction(data):
    """Whatever a model wrote gives a value or a `ValueError`."""
    with contextlib.suppress(ValueError):
        assert isinstance(nessi.output_value(OUTPUT, extract_json(data.decode("utf-8", "replace"))[0]), list)


def check_partial_output(data):
    """A typed answer, word by word: each partial value can be sent on as JSON, and nessi itself never fails."""
    model = Scripted(data.decode("utf-8", "replace"), repeat=True, native_formats=True)

    async def run():
        async for event in nessi.Agent(model, output=OUTPUT).run("Hi"):
            nessi.to_json(event)
            assert event.type != "issue" or event.issue.reason != "exception", event

    asyncio.run(run())


def output_seeds():
    return [
        b'{"value": [{"a": 1, "b": "two words \\ud83d\\ude00"}, {"c": -1.5e3}]}',
        b'<think>{}</think>So [1]:\n```json\n[{"a": "\\"]"}]\n```',
        b"It is [{}].",
    ]


def check_schema(providers, data):
    """The first line is a JSON Schema, which every adapter sends as a tool and as a format.

    The other lines are the fragments of a call to that tool, whose arguments are mended to fit.
    """
    first, *fragments = data.decode("utf-8", "replace").split("\n")
    try:
        schema = ai.from_json(first, dict)
    except ValueError:
        return
    request = ai.Request(
        messages=[], tools=[ai.ToolSpec("tool", "", schema)], response_format=ai.ResponseFormat(schema)
    )
    for provider in providers:
        ai.to_json(provider.settings(request))
    outlet = ai.Outlet()
    reply = outlet.begin(providers[0], request)
    call = reply.call("c1", "functions.Tool")
    for fragment in fragments:
        reply.write(call, fragment)
    reply.finish_reason = "stop"
    ai.from_json(ai.to_json(outlet.finish().message), ai.Message)


def schema_seeds():
    stop = {"type": "object", "properties": {"city": {"type": "string"}, "next": {"$ref": "#/$defs/Stop"}}}
    plain = {
        "days": {"type": "integer", "minimum": 1, "default": 1},
        "unit": {"enum": ["metric", "imperial"]},
        "price": {"anyOf": [{"type": "string", "format": "decimal"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]+$"}, "maxItems": 3},
    }
    knotted = {
        "first stop": {"$ref": "#/$defs/Stop"},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": 1}]},
        "both": {"allOf": [{"type": "object", "required": ["a"]}, {"oneOf": [stop, {"not": {}}]}]},
    }
    return [
        lines(
            {"type": "object", "properties": plain, "required": ["unit"], "additionalProperties": False},
            {"arguments": {"Days": "2", "unit": "Metric", "price": 1.10, "tags": '["a"]'}},
        ),
        lines(
            {"type": "object", "properties": knotted, "$defs": {"Stop": stop}},
            {},
            {"first_stop": {"city": "Ulm", "next": None}, "pair": ["true", 1], "both": {"a": 1}},
        ),
    ]


def check_from_openai(data):
    """A message a line: a `ValueError` names the one at fault, or the history can be stored and sent."""
    try:
        given = [json.loads(line) for line in data.splitlines() if line]
    except ValueError, RecursionError:
        return
    try:
        messages = ai.from_openai(given)
    except ValueError as error:
        assert "messages[" in str(error)
    else:
        stored = ai.from_json(ai.to_json(messages), list[ai.Message])
        ai.to_json(ai.repair([*stored, ai.UserMessage("Hi")]))


def openai_seeds():
    parts = [
        {"type": "text", "text": "Look."},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}},
        {"type": "image_url", "image_url": "https://example.com/a"},
        {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}},
        {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain,Hi", "file_id": "f"}},
    ]
    function = {"name": "weather", "arguments": '{"city": "Ulm"}'}
    calls = [{"id": "a", "function": function}, {"id": "b", "custom": {"name": "sql", "input": "select"}}]
    cited = [{"url_citation": {"url": "https://example.com", "title": "A"}}]
    return [
        lines(
            {"role": "system", "content": "Be brief."},
            {"role": "user", "name": "ada", "content": parts},
            {"role": "assistant", "reasoning": "Hm.", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": parts[:2]},
            {"role": "assistant", "content": "Sun.", "annotations": cited, "function_call": function},
            {"role": "function", "name": "weather", "content": {"sky": "clear"}},
        )
    ]
