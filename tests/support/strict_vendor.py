"""A stand-in that speaks each protocol, and refuses by size, by content and by that vendor's rules."""

import json
import re
from dataclasses import dataclass, field

from nessi import ai
from tests.support import vendor_rules
from tests.support.clouds import converse_stream
from tests.support.protocols import claude_stream, gemini_stream, openai_stream, openai_text, stream
from tests.support.server import Response, chat, chat_call, document

POISON = "xyzzy"


def refusal(message, status=400, **fields):
    return document({"error": {"message": message} | fields}, status)


TOO_LARGE = [
    refusal("This model's maximum context length is 8192 tokens.", code="context_length_exceeded"),
    Response([b"<html><title>413 Request Entity Too Large</title>"], 413, {}),
    refusal("Invalid 'input[3].output': string too long."),
    refusal("Your input exceeds the model's context window."),
    refusal("Request too large for this model on tokens per min (TPM): Limit 30000", 429),
    refusal("Die Anfrage ist zu umfangreich."),
    refusal("Unprocessable", 422),
    Response([b"Bad Request"], 400, {}),
]
FILTERED = [
    refusal("The response was filtered.", code="content_filter"),
    refusal("This model requires moderation. Your input was flagged for violence.", 403),
    refusal("Nein."),
    Response([b"<html><title>Attention Required! | Cloudflare</title>"], 403, {}),
]


def _chat(said):
    return chat(said) if isinstance(said, str) else chat(chat_call("fetch", said))


def _anthropic(said):
    block = {"type": "tool_use", "id": "t", "name": "fetch", "input": said}
    return claude_stream({"type": "text", "text": said} if isinstance(said, str) else block)


def _gemini(said):
    call = {"functionCall": {"name": "fetch", "args": said}, "thoughtSignature": "c2ln"}
    return gemini_stream({"text": said} if isinstance(said, str) else call)


def _responses(said):
    call = {"type": "function_call", "call_id": "c", "name": "fetch", "arguments": json.dumps(said)}
    return openai_stream(openai_text(said) if isinstance(said, str) else call)


def _ollama(said):
    calls = {"tool_calls": [{"function": {"name": "fetch", "arguments": said}}]}
    return document({"message": {"content": said} if isinstance(said, str) else calls, "done": True})


def _converse(said):
    call = {"toolUse": {"toolUseId": "t", "name": "fetch", "input": said}}
    return converse_stream({"text": said} if isinstance(said, str) else call)


VENDORS = {
    "openai_compatible:m": (vendor_rules.chat, _chat, chat(finish="content_filter")),
    "mistral:mistral-large": (vendor_rules.mistral, _chat, chat(finish="content_filter")),
    "deepseek:deepseek-chat": (vendor_rules.deepseek, _chat, chat(finish="content_filter")),
    "anthropic:claude-haiku-4-5": (vendor_rules.anthropic, _anthropic, claude_stream(stop="refusal")),
    "gemini:gemini-3.5-flash": (
        vendor_rules.gemini,
        _gemini,
        stream([{"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}]),
    ),
    "openai:gpt-5.2": (vendor_rules.responses, _responses, FILTERED[0]),
    "ollama:m": (vendor_rules.ollama, _ollama, FILTERED[2]),
}
WITH_BEDROCK = VENDORS | {
    "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0": (
        lambda body: vendor_rules.converse(body, "claude"),
        _converse,
        converse_stream(stop="content_filtered"),
    ),
}


@dataclass
class StrictVendor:
    """It calls `fetch` for a last message such as "fetch 500 word.", and otherwise says "Answered."."""

    spec: str = "openai_compatible:m"
    limit: int = 40_000
    too_large: Response = field(default_factory=lambda: TOO_LARGE[0])
    filtered: Response | None = None
    """None for the protocol's own way to refuse with status 200."""
    refused: int = 0
    broken_rules: list = field(default_factory=list)

    def provider(self, server):
        return ai.provider(self.spec, base_url=server.url, api_key="test-key", retries=0)

    def __call__(self, request):
        check, say, declined = WITH_BEDROCK[self.spec]
        if request.path.endswith("/api/show"):
            return document({"capabilities": ["completion", "tools", "vision"]})
        self.refused += 1
        if len(request.body) > self.limit:
            return self.too_large
        try:
            check(body := request.json)
        except AssertionError as error:
            self.broken_rules.append(error)
            return refusal("Invalid request.")
        if POISON.encode() in request.body:
            return self.filtered or declined
        self.refused -= 1
        last = json.dumps((body.get("messages") or body.get("contents") or body["input"])[-1])
        last = last.replace(', {"cachePoint": {"type": "default"}}', "")
        has_tools = body.get("tools") or body.get("toolConfig")
        wish = re.search(r'fetch (\d+) (\w+)\."[]}]+$', last) if has_tools else None
        return say({"size": int(wish[1]), "word": wish[2].upper()} if wish else "Answered.")


async def fetch(size: int, word: str) -> str:
    """The word comes in capitals, so that the call itself passes the filter."""
    return f"{word.lower()} " + "data " * (size // 5)
