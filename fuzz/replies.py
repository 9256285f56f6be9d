"""Checks and seeds for what a provider sends: frames, replies and errors."""

import base64
import json

import msgspec

from nessi import ai
from nessi.ai._http.framing import AwsEvents
from tests.support import clouds, protocols, server
from tests.support.outside import ROOT


def check_framing(framing, data):
    """The frames do not depend on where the network cut the bytes."""

    def frames(size):
        framer = framing()
        found = [frame for at in range(0, len(data), size) for frame in framer.feed(data[at : at + size])]
        return found + framer.flush()

    assert frames(len(data) + 1) == frames(1 if len(data) < 200 else 2 + len(data) % 61)


def check_decoder(provider, data):
    """As a stream and as a whole body: only expected errors, and a reply that can be stored and sent back."""
    for is_whole in False, True:
        outlet = ai.Outlet()
        reply = outlet.begin(provider, ai.Request(messages=[]))
        decoder = provider.decoder(reply)
        try:
            if is_whole:
                decoder.whole(data or b"{}")
            else:
                framer = provider.framing()
                for frame in framer.feed(data) + framer.flush():
                    decoder.frame(frame)
        except ai.ProviderError, msgspec.DecodeError:  # the transport turns the second into the first
            message = outlet.close(None)
        else:
            message = outlet.close(outlet.finish())
        starts, ends = (
            sorted(event.block_id for event in reply.events if event.type == type)
            for type in ("block_start", "block_end")
        )
        assert starts == ends
        if message:
            stored = ai.from_json(ai.to_json(message), ai.Message)
            _, *rest = ai.repair([ai.UserMessage("Hi"), stored], provider.rules, outlet.origin)
            if rest:
                ai.to_json(provider.messages(ai.Round(rest[0].content, [], [ai.Text("Hi")])))


def check_error(data):
    """Any body of a failed response becomes an issue that can be stored."""
    for status in None, 400, 429, 500:
        issue = ai.vendor_error(data, status).issue
        assert ai.from_json(ai.to_json(issue), ai.Issue).reason == issue.reason


def error_seeds():
    return [
        b'{"error": {"message": "Too long", "code": "context_length_exceeded", "param": "messages"}}',
        b'{"error": {"code": 429, "details": [{"quotaId": "RequestsPerDay"}, {"retryDelay": "1.5s"}]}}',
        b'{"error": {"message": "Provider returned error", "metadata": {"raw": "overloaded"}}}',
        b'{"message": {"detail": [{"msg": "Extra inputs are not permitted", "loc": ["body", "a"]}]}}',
        b"<html><title>502 Bad Gateway</title></html>",
    ]


def bodies(*responses):
    return [b"".join(response.chunks) for response in responses]


def recordings(*folders):
    """Recorded traffic, where it is kept beside the project."""
    paths = [path for folder in folders for path in sorted(ROOT.parent.glob(f"shared/wire/{folder}/*.json"))]
    return [json.loads(path.read_bytes())["body"].encode() for path in paths]


def chat_seeds():
    stream = server.chat(
        server.chat_delta(reasoning="Hm."), "Hi", server.chat_call("weather", {"city": "Rome"})
    )
    return bodies(stream) + recordings("openai-chat", "mistral")


def responses_seeds():
    forms = protocols.openai_stream, protocols.openai_whole
    return bodies(*(form(*protocols.OPENAI_TURN) for form in forms)) + recordings("openai-responses")


def anthropic_seeds():
    forms = protocols.claude_stream, protocols.claude_whole
    return bodies(*(form(*protocols.CLAUDE_TURN) for form in forms)) + recordings("anthropic")


def gemini_seeds():
    piece = {
        "name": "trip",
        "partialArgs": [{"jsonPath": "$.a[0].b", "stringValue": "x"}],
        "willContinue": True,
    }
    parts = *protocols.GEMINI_TURN, {"functionCall": piece}, {"functionCall": {}}
    return bodies(protocols.gemini_stream(*parts), protocols.gemini_whole(*parts)) + recordings("gemini")


def ollama_seeds():
    message = {
        "content": "Hi",
        "thinking": "Hm.",
        "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
    }
    lines = {"message": message}, {"done": True, "done_reason": "stop", "eval_count": 1}
    return ["\n".join(map(json.dumps, lines)).encode(), *recordings("ollama")]


def recorded_on_bedrock():
    paths = sorted(ROOT.parent.glob("shared/wire-more/bedrock/*.json"))
    cases = [json.loads(path.read_bytes()) for path in paths]
    return [base64.b64decode(case.get("body_base64") or "") or case["body"].encode() for case in cases]


def aws_event_seeds():
    failure = clouds.aws_message(
        {":message-type": "exception", ":exception-type": "throttlingException"}, b"{}"
    )
    streams = [body for body in recorded_on_bedrock() if body.startswith(b"\0")]
    return [*bodies(clouds.converse_stream(*clouds.CONVERSE_TURN)), failure, *streams]


def converse_seeds():
    """An event a line, since a mutated message of the real framing would only fail its checksum."""
    streams = [b"\n".join(AwsEvents().feed(body)) for body in aws_event_seeds()]
    wholes = [body for body in recorded_on_bedrock() if body.startswith(b"{")]
    return [*streams, *bodies(clouds.converse_whole(*clouds.CONVERSE_TURN)), *wholes]
