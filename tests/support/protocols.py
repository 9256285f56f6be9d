"""Responses of the Messages, generateContent and Responses protocols, built from their parts."""

import json

from nessi.ai import File, ToolSpec
from tests.support.server import Response, Server, document, sse

PNG = File("aW1hZ2U=", "image/png")
PDF = File("cGRm", "application/pdf", "report.pdf")
WEATHER = ToolSpec(
    "weather", "Tell the weather.", {"type": "object", "properties": {"city": {"type": "string"}}}
)


def stream(events):
    return Response([sse(event) for event in events])


def connect(factory, server, model="model", **options):
    return factory(model, base_url=server.url, api_key="test-key-1234", retries=0, **options)


async def exchange(factory, model, *responses, messages="Hi", retries=0, **options):
    """Ask once, and return the completion and the last request."""
    async with Server(*responses) as server:
        provider = factory(model, base_url=server.url, api_key="test-key", retries=retries)
        return await provider.complete(messages, **options), server.requests[-1]


async def body_sent(provider, server, messages, **options):
    """The bytes of a request, whatever the server makes of it."""
    before = len(server.requests)
    events = [event async for event in provider.stream(messages, **options)]
    assert sum(not each.path.endswith("/api/show") for each in server.requests[before:]) == 1, events
    return server.requests[-1].body


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def claude_events(*blocks, stop="end_turn", first_usage=None, last_usage=None):
    first_usage = first_usage or {"input_tokens": 10, "output_tokens": 1}
    yield {"type": "message_start", "message": {"content": [], "usage": first_usage}}
    for index, block in enumerate(blocks):
        start, deltas = dict(block), []
        for field in ("text", "thinking"):
            if field in block:
                start[field] = ""
                deltas += [{"type": f"{field}_delta", field: half} for half in halves(block[field])]
        if "signature" in block:
            start["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        if "input" in block:
            start["input"], given = {}, block["input"]
            text = given if isinstance(given, str) else json.dumps(given) if given else ""
            deltas += [{"type": "input_json_delta", "partial_json": half} for half in halves(text)]
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "ping"}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": stop},
        "usage": last_usage or {"output_tokens": 5},
    }
    yield {"type": "message_stop"}


def claude_stream(*blocks, **options):
    return stream(claude_events(*blocks, **options))


def claude_whole(*blocks, stop="end_turn"):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return document({"type": "message", "content": blocks, "stop_reason": stop, "usage": usage})


def gemini_chunk(*parts, finish=None, usage=None):
    candidate = {"content": {"role": "model", "parts": parts}} if parts else {}
    chunk = {"candidates": [candidate | ({"finishReason": finish} if finish else {})]}
    return chunk | {"usageMetadata": usage or {"promptTokenCount": 10, "candidatesTokenCount": 5}}


def gemini_stream(*parts, finish="STOP"):
    return stream([*map(gemini_chunk, parts), gemini_chunk(finish=finish)])


def gemini_whole(*parts, finish="STOP"):
    return document(gemini_chunk(*parts, finish=finish))


def openai_response(*items, **fields):
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    return {"status": "completed", "output": items, "usage": usage, "error": None} | fields


def openai_events(*items, **fields):
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    for index, item in enumerate(items):
        at = {"output_index": index}
        empty = {"content": [], "summary": [], "arguments": "", "encrypted_content": "unfinished"}
        start = {key: empty.get(key, value) for key, value in item.items()}
        yield {"type": "response.output_item.added", "item": start} | at
        texts = (
            [("function_call_arguments", item["arguments"], {})] if item["type"] == "function_call" else []
        )
        for number, part in enumerate(item.get("summary", ())):
            texts.append(("reasoning_summary_text", part["text"], {"summary_index": number}))
        texts += [(part["type"], part.get("text") or part["refusal"], {}) for part in item.get("content", ())]
        for kind, text, more in texts:
            yield from (
                {"type": f"response.{kind}.delta", "delta": half} | at | more for half in halves(text)
            )
        yield {"type": "response.output_item.done", "item": item} | at
    response = openai_response(*items, **fields)
    yield {"type": f"response.{response['status']}", "response": response}


def openai_stream(*items, **fields):
    return stream(openai_events(*items, **fields))


def openai_whole(*items, **fields):
    return document(openai_response(*items, **fields))


def openai_text(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return message | {"content": content} | fields


def openai_call(number, arguments):
    ids = {"id": f"fc_{number}", "call_id": f"call_{number}"}
    return {"type": "function_call", "name": "weather", "arguments": arguments} | ids


def openai_reasoning(number, *summaries):
    summary = [{"type": "summary_text", "text": text} for text in summaries]
    return {
        "type": "reasoning",
        "id": f"rs_{number}",
        "summary": summary,
        "encrypted_content": f"enc{number}",
    }


# One turn in each protocol, with thinking, text and two calls.
CLAUDE_TURN = (
    {"type": "thinking", "thinking": "Two cities.", "signature": "sig1"},
    {"type": "redacted_thinking", "data": "opaque"},
    {"type": "thinking", "thinking": "", "signature": "sig2"},
    {"type": "text", "text": "Let me look."},
    {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Köln"}},
    {"type": "tool_use", "id": "toolu_2", "name": "weather", "input": {}},
)
GEMINI_TURN = (
    {"text": "Two cities.", "thought": True},
    {"text": "Let me look."},
    {"functionCall": {"id": "a", "name": "weather", "args": {"city": "Köln"}}, "thoughtSignature": "c2ln"},
    {"functionCall": {"id": "b", "name": "weather", "args": {}}},
)
OPENAI_TURN = (
    openai_reasoning(1, "Two cities.", "Both at once."),
    openai_text("Let me look.", phase="commentary"),
    openai_call(1, '{"city":"Köln"}'),
    openai_call(2, "{}"),
)
