"""Stand-ins for Bedrock and for the clouds' sign-in, from their documentation. It uses nothing of nessi."""

import hashlib
import hmac
import json
import os
import re
import struct
from urllib.parse import parse_qsl, quote, urlsplit
from zlib import crc32

from tests.support.protocols import halves
from tests.support.server import Response, document

USAGE = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}


def isolate(monkeypatch, folder):
    """No credentials but the test's own can be found, and no metadata service is asked for any."""
    for name in list(os.environ):
        if re.match("AWS_|GOOGLE_|GCLOUD_|GCE_|CLOUDSDK_|CLOUD_ML_|ANTHROPIC_|AZURE_|(?i:.*_proxy$)", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "GOOGLE_APPLICATION_CREDENTIALS",
    ):
        monkeypatch.setenv(name, str(folder / name))


def aws_message(headers, payload):
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    lengths = struct.pack(">II", len(head) + len(payload) + 16, len(head))
    start = lengths + crc32(lengths).to_bytes(4) + head + payload
    return start + crc32(start).to_bytes(4)


def aws_event(kind, **fields):
    return aws_message({":event-type": kind, ":message-type": "event"}, json.dumps(fields).encode())


def event_stream(*messages):
    return Response(messages, headers={"content-type": "application/vnd.amazon.eventstream"})


def _start_and_deltas(block):
    match block:
        case {"text": text}:
            return None, [{"text": half} for half in halves(text)]
        case {"reasoningContent": {"reasoningText": fields}}:
            return None, [{"reasoningContent": {key: value}} for key, value in fields.items()]
        case {"toolUse": {"input": input, **start}}:
            text = input if isinstance(input, str) else json.dumps(input) if input else ""
            return {"toolUse": start}, [{"toolUse": {"input": half}} for half in halves(text)]
        case {"toolResult": {"content": content, **start}}:
            return {"toolResult": start}, [{"toolResult": [each]} for each in content]
        case {"image": {"format": format, "source": source}}:
            return {"image": {"format": format}}, [{"image": {"source": source}}]
    return None, [block]


def converse_stream(*blocks, stop="end_turn", **metadata):
    messages = [aws_event("messageStart", role="assistant")]
    for index, block in enumerate(blocks):
        start, deltas = _start_and_deltas(block)
        if start:
            messages.append(aws_event("contentBlockStart", contentBlockIndex=index, start=start))
        messages += [aws_event("contentBlockDelta", contentBlockIndex=index, delta=each) for each in deltas]
        messages.append(aws_event("contentBlockStop", contentBlockIndex=index))
    end = aws_event("messageStop", stopReason=stop), aws_event("metadata", **{"usage": USAGE} | metadata)
    return event_stream(*messages, *end)


def converse_whole(*blocks, stop="end_turn", **metadata):
    message = {"role": "assistant", "content": blocks}
    return document({"output": {"message": message}, "stopReason": stop, "usage": USAGE} | metadata)


CONVERSE_TURN = (
    {"reasoningContent": {"reasoningText": {"text": "Two cities.", "signature": "sig1"}}},
    {"reasoningContent": {"redactedContent": "b3BhcXVl"}},
    {
        "toolUse": {
            "toolUseId": "s1",
            "name": "nova_grounding",
            "input": {"q": "x"},
            "type": "server_tool_use",
        }
    },
    {"toolResult": {"toolUseId": "s1", "content": [{"text": "x"}], "type": "nova_grounding_result"}},
    {"text": "Let me look."},
    {"toolUse": {"toolUseId": "t1", "name": "weather", "input": {"city": "Köln"}}},
    {"toolUse": {"toolUseId": "t2", "name": "weather", "input": {}}},
)


def signer_of(request, secrets):
    """The access key and the region of a request, after checking its Signature Version 4 as a server does."""
    key, day, region, names, signature = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=(\w+)/(\d{8})/([\w-]+)/bedrock/aws4_request, "
        r"SignedHeaders=([\w;-]+), Signature=(\w{64})",
        request.headers["authorization"],
    ).groups()
    signed, now, url = names.split(";"), request.headers["x-amz-date"], urlsplit(request.path)
    assert signed == sorted(signed) and now.startswith(day)
    assert {"host", *(name for name in request.headers if name.startswith("x-amz-"))} <= set(signed)
    query = sorted(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in parse_qsl(url.query))
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in signed)
    canonical = [
        "POST",
        quote(url.path),
        "&".join(query),
        headers,
        names,
        hashlib.sha256(request.body).hexdigest(),
    ]
    scope = day, region, "bedrock", "aws4_request"
    text = [
        "AWS4-HMAC-SHA256",
        now,
        "/".join(scope),
        hashlib.sha256("\n".join(canonical).encode()).hexdigest(),
    ]
    digest = f"AWS4{secrets[key]}".encode()
    for step in (*scope, "\n".join(text)):
        digest = hmac.digest(digest, step.encode(), "sha256")
    assert signature == digest.hex()
    return key, region
