"""What is fuzzed. To add a parser, add a `Target` to `TARGETS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fuzz import replies, stored, values, web
from nessi import ai
from nessi.ai._http.framing import AwsEvents

NOWHERE = "http://127.0.0.1:1"  # providers are only asked to encode and decode


@dataclass
class Target:
    run: Callable[[bytes], None]
    """Raises for a finding."""
    seeds: Callable[[], list[bytes]]
    tries: int = 300
    """How many mutations the tests try."""


def framing(framer, seeds):
    return Target(partial(replies.check_framing, framer), seeds)


def decoder(factory, seeds, model="model", framer=None):
    provider = factory(model, base_url=NOWHERE)
    provider.framing = framer or provider.framing
    return Target(partial(replies.check_decoder, provider), seeds)


def requests(paths, seeds):
    return Target(partial(web.check_requests, paths), seeds, tries=40)


ADAPTERS = [
    ai.openai("gpt-5", base_url=NOWHERE),
    ai.anthropic("claude-opus-4-6", base_url=NOWHERE),
    ai.gemini("gemini-3.5-flash", base_url=NOWHERE),
    ai.ollama("model", base_url=NOWHERE),
]

TARGETS = {
    "sse": framing(
        ai.ServerSentEvents,
        lambda: [b": ping\r\nevent: error\rdata: a\ndata: b\n\n", *replies.gemini_seeds()],
    ),
    "ndjson": framing(ai.Lines, replies.ollama_seeds),
    "aws_events": framing(AwsEvents, replies.aws_event_seeds),
    "chat": decoder(ai.openai_compatible, replies.chat_seeds),
    "responses": decoder(ai.openai, replies.responses_seeds),
    "anthropic": decoder(ai.anthropic, replies.anthropic_seeds),
    "gemini": decoder(ai.gemini, replies.gemini_seeds),
    "converse": decoder(ai.bedrock, replies.converse_seeds, "us.amazon.nova-2-lite-v1:0", ai.Lines),
    "vertex_gemini": decoder(ai.vertex, replies.gemini_seeds, "gemini-3.5-flash"),
    "vertex_claude": decoder(ai.vertex, replies.anthropic_seeds, "claude-opus-4-6"),
    "ollama": decoder(ai.ollama, replies.ollama_seeds),
    "errors": Target(replies.check_error, replies.error_seeds),
    "extraction": Target(values.check_extraction, values.output_seeds),
    "partial_output": Target(values.check_partial_output, values.output_seeds),
    "schemas": Target(partial(values.check_schema, ADAPTERS), values.schema_seeds),
    "from_openai": Target(values.check_from_openai, values.openai_seeds),
    "records_1": Target(stored.check_records, partial(stored.record_seeds, 1)),
    "records_2": Target(stored.check_records, partial(stored.record_seeds, 2)),
    "checkpoint": Target(stored.check_checkpoint, stored.checkpoint_seeds),
    "web": requests(web.OWN_PATHS, web.own_seeds),
    "ai_sdk": requests(["/ai-sdk"], web.ai_sdk_seeds),
    "ag_ui": requests(["/ag-ui"], web.ag_ui_seeds),
    "markdown": Target(web.check_markdown, web.markdown_seeds),
}
