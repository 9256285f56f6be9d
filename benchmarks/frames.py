"""Replies as each vendor streams them, with the envelope that the vendor repeats in every frame."""

import json
import struct
from collections.abc import Iterator
from zlib import crc32

_MODEL = "mock-model-1"
_FRAGMENT_CHARS = 6
_CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}


def _line(value: dict) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def data(value: dict) -> bytes:
    return b"data: " + _line(value) + b"\n"


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


def _chat(deltas: list[dict], finish_reason: str, turn: int) -> Iterator[bytes]:
    envelope = {
        "id": f"chatcmpl-{turn:029}",
        "object": "chat.completion.chunk",
        "created": 1767225600,
        "model": _MODEL,
        "system_fingerprint": "fp_5d1c0a77e2",
    }
    for delta in [*deltas, {}]:
        choice = {
            "index": 0,
            "delta": delta,
            "logprobs": None,
            "finish_reason": None if delta else finish_reason,
        }
        yield data(envelope | {"choices": [choice], "usage": None})
    yield data(envelope | {"choices": [], "usage": _CHAT_USAGE})
    yield b"data: [DONE]\n\n"


def chat(tokens: list[str], turn: int = 0) -> Iterator[bytes]:
    return _chat(
        [{"role": "assistant", "content": ""}, *({"content": each} for each in tokens)], "stop", turn
    )


def chat_whole(text: str) -> bytes:
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    envelope = {
        "id": f"chatcmpl-{0:029}",
        "object": "chat.completion",
        "created": 1767225600,
        "model": _MODEL,
    }
    return _line(envelope | {"choices": [choice], "usage": _CHAT_USAGE})


def chat_call(name: str, args: dict, turn: int, times: int = 1) -> Iterator[bytes]:
    text, deltas = json.dumps(args), []
    for index in range(times):
        function = {"name": name, "arguments": ""}
        call = {"index": index, "id": f"call_{turn + index:024}", "type": "function", "function": function}
        deltas.append({"role": "assistant", "content": None, "tool_calls": [call]})
        for at in range(0, len(text), _FRAGMENT_CHARS):
            fragment = {"index": index, "function": {"arguments": text[at : at + _FRAGMENT_CHARS]}}
            deltas.append({"tool_calls": [fragment]})
    return _chat(deltas, "tool_calls", turn)


def mistral(tokens: list[str]) -> Iterator[bytes]:
    envelope = {"id": "7c" * 16, "object": "chat.completion.chunk", "created": 1767225600, "model": _MODEL}

    def chunk(delta: dict, finish_reason: str | None = None, **rest: object) -> bytes:
        return data(
            envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], **rest}
        )

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"content": token}) for token in tokens)
    yield chunk({"content": ""}, "stop", usage=_CHAT_USAGE)
    yield b"data: [DONE]\n\n"


def responses(tokens: list[str]) -> Iterator[bytes]:
    empty = {"type": "output_text", "annotations": [], "logprobs": [], "text": ""}
    part = empty | {"text": "".join(tokens)}
    opened = {"id": "msg_" + "4e" * 25, "type": "message", "role": "assistant", "status": "in_progress"}
    item = opened | {"status": "completed", "content": [part]}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    response = {
        "id": "resp_" + "4e" * 25,
        "object": "response",
        "created_at": 1767225600,
        "status": "in_progress",
        "model": _MODEL,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": 50,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 150,
    }
    extras = {"logprobs": [], "obfuscation": "q7XbT0mWc3Lz"}
    events = [
        ("created", {"response": response}),
        ("in_progress", {"response": response}),
        ("output_item.added", {"output_index": 0, "item": opened | {"content": []}}),
        ("content_part.added", place | {"part": empty}),
        *(("output_text.delta", place | {"delta": token} | extras) for token in tokens),
        ("output_text.done", place | {"text": part["text"], "logprobs": []}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": response | {"status": "completed", "output": [item], "usage": usage}}),
    ]
    for number, (kind, fields) in enumerate(events):
        yield _event(f"response.{kind}", sequence_number=number, **fields)


def anthropic(tokens: list[str]) -> Iterator[bytes]:
    usage = {
        "input_tokens": 100,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "output_tokens": 1,
    }
    message = {
        "id": "msg_" + "4e" * 12,
        "type": "message",
        "role": "assistant",
        "model": _MODEL,
        "content": [],
    }
    yield _event(
        "message_start", message=message | {"stop_reason": None, "stop_sequence": None, "usage": usage}
    )
    yield _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    yield _event("ping")
    for token in tokens:
        yield _event("content_block_delta", index=0, delta={"type": "text_delta", "text": token})
    yield _event("content_block_stop", index=0)
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage=usage | {"output_tokens": 50})
    yield _event("message_stop")


def gemini(tokens: list[str]) -> Iterator[bytes]:
    for count, token in enumerate(tokens, 1):
        candidate = {"content": {"parts": [{"text": token}], "role": "model"}, "index": 0}
        if count == len(tokens):
            candidate["finishReason"] = "STOP"
        usage = {
            "promptTokenCount": 100,
            "candidatesTokenCount": count,
            "totalTokenCount": 100 + count,
            "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 100}],
        }
        chunk = {
            "candidates": [candidate],
            "usageMetadata": usage,
            "modelVersion": _MODEL,
            "responseId": "4e" * 11,
        }
        yield data(chunk).replace(b"\n", b"\r\n")


def bedrock(tokens: list[str]) -> Iterator[bytes]:
    def message(kind: str, **fields: object) -> bytes:
        named = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
        headers = b"".join(
            b"%c%b\x07\0%c%b" % (len(name), name.encode(), len(value), value.encode())
            for name, value in named.items()
        )
        payload = _line(fields | {"p": "abcdefghijklmnopqrstuvwxyzABCD"})[:-1]
        lengths = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        start = lengths + crc32(lengths).to_bytes(4) + headers + payload
        return start + crc32(start).to_bytes(4)

    yield message("messageStart", role="assistant")
    yield from (message("contentBlockDelta", contentBlockIndex=0, delta={"text": each}) for each in tokens)
    yield message("contentBlockStop", contentBlockIndex=0)
    yield message("messageStop", stopReason="end_turn")
    usage = {"inputTokens": 100, "outputTokens": 50, "totalTokens": 150}
    yield message("metadata", metrics={"latencyMs": 1000}, usage=usage)


def ollama(tokens: list[str]) -> Iterator[bytes]:
    def line(content: str, **rest: object) -> bytes:
        message = {"role": "assistant", "content": content}
        return _line(
            {"model": _MODEL, "created_at": "2026-01-01T00:00:00.123456789Z", "message": message, **rest}
        )

    yield from (line(token, done=False) for token in tokens)
    yield line("", done=True, done_reason="stop", total_duration=10**9, prompt_eval_count=100, eval_count=50)
