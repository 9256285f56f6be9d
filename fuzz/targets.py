"""What is fuzzed. To add a parser, add a `Target` to `TARGETS`."""

import base64
import contextlib
import json
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

import nessi
from nessi import ai
from nessi._output.extract import extract_json
from nessi.ai import Lines, ServerSentEvents
from nessi.ai._http.framing import AwsEvents
from tests.support import clouds, protocols, server
from tests.support.outside import ROOT

NOWHERE = "http://127.0.0.1:1"  # providers are only asked for their decoders
OUTPUT = list[dict[str, int | str]]


@dataclass
class Target:
    run: Callable[[bytes], None]
    """Raises for a finding."""
    seeds: Callable[[], list[bytes]]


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
        except (ai.ProviderError, msgspec.DecodeError):  # the transport turns the second into the first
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


def check_extraction(data):
    """Whatever a model wrote gives a value or a `ValueError`."""
    with contextlib.suppress(ValueError):
        assert isinstance(nessi.output_value(OUTPUT, extract_json(data.decode("utf-8", "replace"))[0]), list)


def check_records(data):
    """A damaged log gives nessi's own error, and any other can be shown and sent."""
    try:
        records = [nessi.from_json(line, nessi.Record) for line in data.splitlines() if line]
    except ValueError:
        return
    store = nessi.MemoryStore()

    async def read():
        await store.append(records, 0)
        with contextlib.suppress(nessi.NessiError):
            nessi.to_json([await store.state(), await store.loops(), ai.repair(await store.messages())])

    with contextlib.suppress(StopIteration):
        read().send(None)  # a store in memory never waits


def record_seeds():
    with contextlib.closing(sqlite3.connect(":memory:")) as sample:
        sample.executescript((ROOT / "tests/stores/format-1.sql").read_text("utf-8"))
        rows = [
            body.encode() for (body,) in sample.execute("SELECT body FROM nessi_records ORDER BY position")
        ]
    return [b"\n".join(rows[:count]) for count in range(2, len(rows) + 1)]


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


def converse_target():
    provider = ai.bedrock("us.amazon.nova-2-lite-v1:0", base_url=NOWHERE)
    provider.framing = Lines
    return Target(partial(check_decoder, provider), converse_seeds)


def decoder_target(factory, seeds, model="model"):
    return Target(partial(check_decoder, factory(model, base_url=NOWHERE)), seeds)


TARGETS = {
    "sse": Target(
        partial(check_framing, ServerSentEvents),
        lambda: [b": ping\r\nevent: error\rdata: a\ndata: b\n\n", *gemini_seeds()],
    ),
    "ndjson": Target(partial(check_framing, Lines), ollama_seeds),
    "chat": decoder_target(ai.openai_compatible, chat_seeds),
    "responses": decoder_target(ai.openai, responses_seeds),
    "anthropic": decoder_target(ai.anthropic, anthropic_seeds),
    "gemini": decoder_target(ai.gemini, gemini_seeds),
    "aws_events": Target(partial(check_framing, AwsEvents), aws_event_seeds),
    "converse": converse_target(),
    "vertex_gemini": decoder_target(ai.vertex, gemini_seeds, "gemini-3.5-flash"),
    "vertex_claude": decoder_target(ai.vertex, anthropic_seeds, "claude-opus-4-6"),
    "ollama": decoder_target(ai.ollama, ollama_seeds),
    "extraction": Target(
        check_extraction,
        lambda: [
            b'{"value": [{"a": 1}]}',
            b'<think>{}</think>So [1]:\n```json\n[{"a": "\\"]"}]\n```',
            b"It is [{}].",
        ],
    ),
    "records": Target(check_records, record_seeds),
}
