"""nessi's exceptions, and the one place that classifies a vendor's errors.

NessiError
├── ProviderError             a model request failed
├── LoopError                 an awaited loop ended badly
├── StructuredOutputError     no valid output was had
├── ToolError                 raised by a tool, for the model to read
├── Blocked                   raised by middleware
└── StoreError                a store failed
    ├── SessionBusy           another loop holds the conversation
    ├── StoreTimeout          its database stayed away
    └── StoreConflict         the log is not as long as expected

A caller's mistakes raise `ValueError`, `TypeError` or `RuntimeError`.
"""

import re
from typing import Any

from .._base.json import decode
from .._base.limits import ERROR_BODY_BYTES, MB
from ._events import Issue


class NessiError(Exception):
    """The base of every exception that nessi defines."""


class ProviderError(NessiError):
    """A model request has failed. Providers raise it, and a loop turns it into an `Issue`.

    Args:
        message: What went wrong, for people. Or an `Issue`, which then supplies the next four values.
        status: The HTTP status, if there was one.
        retryable: Whether the same request may pass later.
        context_overflow: Whether the request was too long for the model.
        reason: A word that a program can match on, such as `"rate_limit"` or `"auth"`.
        retry_after: The seconds that the vendor asks you to wait.

    Each is also an attribute, and `issue` holds the same failure as an event carries it.
    """

    def __init__(
        self,
        message: str | Issue,
        *,
        status: int | None = None,
        retryable: bool = False,
        context_overflow: bool = False,
        reason: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        if isinstance(message, str):
            reason = reason or ("context_overflow" if context_overflow else None)
            message = Issue("provider_error", message, retryable, reason, status, context_overflow)
        super().__init__(message.message)
        self.issue = message
        self.message = message.message
        self.status = message.status
        self.retryable = message.retryable
        self.context_overflow = message.context_overflow
        self.reason = message.reason
        self.retry_after = retry_after


_QUOTA = (
    "insufficient_quota",  # OpenAI's code, beside "You exceeded your current quota"
    "check your plan and billing details.{0,80}openai",  # the same inside a stream, without its code
    "billing_(hard_limit|not_active|error)",  # OpenAI's codes, and Anthropic's type
    "credit balance is too low",  # Anthropic, 400: "Your credit balance is too low to access the Anthropic API"
    "reached your specified [\\w ]*usage limits",  # Anthropic, 400: "You have reached your specified API usage limits"
    "insufficient (balance|credits)",  # DeepSeek: "Insufficient Balance"; OpenRouter: "Insufficient credits"
    "used all available credits",  # xAI, 403: "Your team ... has either used all available credits or ..."
    "spend(ing)?.(limit|cap)",  # Anthropic's code with 429: "enforced_spend_limit_reached"
    "budget.(has been )?exceeded",  # LiteLLM, 400: "Budget has been exceeded! Current cost: ..."
    "key limit exceeded",  # OpenRouter, 403
    "usage_limit_reached",  # ChatGPT's type, beside "The usage limit has been reached"
    "quotaId=\\w*PerDay",  # Gemini words a minute's limit and a day's alike; only this id tells them apart
    "free-models-per-day",  # OpenRouter, 429: "Rate limit exceeded: free-models-per-day"
    "exceeded_current_quota",  # Moonshot's type, with 429
    "too many tokens per day",  # Bedrock, 429: "Too many tokens per day, please wait before trying again."
)
_OVERFLOW = (
    "context.length.exceeded",  # OpenAI's and Groq's code
    "exceeds? (the )?(available |model's )?context",  # llama.cpp: "... exceeds the available context size"
    # Ollama: "the input length exceeds the context length"; OpenAI: "Your input exceeds the context window"
    "max(imum)? context length",  # vLLM, Mistral, OpenRouter: "This endpoint's maximum context length is 200000"
    "longer than the (maximum model|model's context) length",  # vLLM: "... is longer than the maximum model length"
    "context length is only",  # vLLM: "However, the model's context length is only 32768 tokens"
    "context size has been exceeded",  # llama.cpp, 500, and LM Studio: "Context size has been exceeded."
    "range of input length should be",  # Alibaba: "Range of input length should be [1, 8192]"
    "prompt exceeds max length",  # Z.ai: "Prompt exceeds max length"
    "prompt (is )?too long",  # Anthropic: "prompt is too long: 3333404 tokens > 200000 maximum"
    "string.(too long|above.max.length)|array.(too long|above.max.length)",  # OpenAI, for one text or the list
    "request_too_large",  # Anthropic's type for 413
    "input token count.{0,40}exceeds",  # Gemini: "The input token count (1196265) exceeds the maximum number of ..."
    "maximum prompt length",  # xAI: "This model's maximum prompt length is 131072 but the request contains ..."
    "reduce the length of the messages",  # Groq: "Please reduce the length of the messages or completion"
    "too_many_prompt_tokens",  # Perplexity's type, beside "The total length of all messages is too long"
    "input is too long",  # Bedrock: "Input is too long for requested model"
    "too many (input tokens|total text bytes)|input tokens exceeded",  # Bedrock, for Titan, Claude and Nova
    "prompt token count.{0,20}exceeds",  # Copilot: "prompt token count of 131835 exceeds the limit of 128000"
    "exceeded model token limit",  # Moonshot: "Your request exceeded model token limit: 262144"
    "context (the )?overflows|greater than the context length",  # LM Studio: "... is greater than the context length"
)
_NEVER_FITS = "request too large for"  # OpenAI, 429, for one request above a minute's tokens
_FILTERED = (
    "content.?(filter|policy|management policy)",  # Azure's code, beside "The response was filtered due to ..."
    "invalid_prompt|was flagged",  # OpenAI: "your prompt was flagged as ..."; OpenRouter, 403: "Your input was flagged"
    "content violates",  # xAI, 403: "Content violates usage guidelines"
    "content exists risk",  # DeepSeek
    "data.?inspection.?failed",  # Alibaba
    r"\(attention required! \| cloudflare\)",  # a firewall's page, for text that looks like an attack
)
_FAILED_CALL = (
    "tool_use_failed",  # Groq's code, beside "Failed to call a function. Please adjust your prompt."
    "error parsing tool call",  # Ollama, 500
)
_BAD_KEY = (
    "incorrect api key",  # xAI, 400: "Incorrect API key provided"
    "api key (not valid|expired)",  # Gemini, 400: "API key not valid. Please pass a valid API key."
)
_NO_MODEL = (
    "model.not.found",  # OpenAI's code, also with 400; xAI, 400: "Model not found: grok-..."
    "invalid_model",  # Mistral's type, 400, beside "Invalid model: ..."
    "not a valid model",  # OpenRouter, 400: "openai/... is not a valid model ID"
    "model identifier is invalid",  # Bedrock, 400: "The provided model identifier is invalid."
    "on-demand throughput isn.t supported",  # Bedrock, 400, for a model that needs an inference profile
    "supported api model names",  # DeepSeek, 400: "The supported API model names are ..., but you passed ..."
)
_NO_FILES = (
    "image input is not supported",  # llama.cpp, 500: "image input is not supported - hint: ..."
    r"unsupported content\[\]\.type",  # llama.cpp, for a PDF
    "invalid message format",  # Ollama's Chat Completions, for a PDF
    "missing data required for image input",  # Ollama: "this model is missing data required for image input"
    "is not a multimodal model",  # vLLM: "Qwen/Qwen3-8B is not a multimodal model"
    "support (image|multimodal)",  # OpenRouter, 404: "No endpoints found that support image input"
    "unknown variant `(image_url|file)`",  # DeepSeek: "unknown variant `image_url`, expected `text`"
    "image_url is only supported by certain models",  # OpenAI
    "expected to be either text or image_url",  # OpenAI: "Content blocks are expected to be either text or ..."
    "doesn.t support (the )?(image|document|video|audio)",  # Bedrock: "This model doesn't support documents."
    "content must be a string",  # Groq: "messages[0].content must be a string"
)
_BAD_REQUEST = (  # answered with another status, mostly 500, though no retry can help
    "did not allow prompt caching",  # Bedrock, 403: "You invoked an unsupported model or your request did not ..."
    "image: unknown format",  # Ollama, for a corrupt image; the others are llama.cpp's
    "failed to parse (tool call arguments|messages|tools)",  # "Failed to parse tool call arguments as JSON"
    "cannot use both",  # "Cannot use both json_schema and grammar"
    "jinja exception",  # "Jinja Exception: Conversation roles must alternate ..."
)
_PATTERNS = {
    "quota": _QUOTA,
    "tool_use_failed": _FAILED_CALL,
    "context_overflow": _OVERFLOW,
    "content_filter": _FILTERED,
    "unsupported_file": _NO_FILES,
    "auth": _BAD_KEY,
    "not_found": _NO_MODEL,
    "bad_request": _BAD_REQUEST,
}
_STATUS_REASONS = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    413: "too_large",
    429: "rate_limit",
    **dict.fromkeys((408, 409, 424), "server"),
    **dict.fromkeys((501, 505), "bad_request"),
}

# An error inside a stream has no status, but often a type or code that stands for one.
_CODE_STATUSES = {
    "rate_limit|too_many_requests|resource_exhausted|throttling": 429,
    "authentication|invalid_api_key|permission|accessdenied": 401,
    "not_found": 404,
    "server_error|overloaded": 500,
    "invalid|validation|bad_?request|content_filter|policy|image": 400,
}

# Ollama: "404 page not found"; llama.cpp: "File Not Found"; vLLM: "Not Found"
_NO_ROUTE = r"(?i)(404 )?(page |file )?not found\.?|an empty body"
_HTML = "an HTML page instead of JSON"


def vendor_error(body: bytes, status: int | None = None, retry_after: float | None = None) -> ProviderError:
    """Make a `ProviderError`, with its `reason` and `retryable`, from a vendor's error.

    Args:
        body: The body of an error response, or an error frame inside a stream.
        status: The HTTP status. Leave it out for a frame.
        retry_after: The seconds that the response's headers ask you to wait.
    """
    text = body[:ERROR_BODY_BYTES].decode("utf-8", "replace")
    try:
        message, fields = _unwrap(decode(body))
    except ValueError:
        message, fields = "", {}
    message = message[:ERROR_BODY_BYTES] or _describe(text)
    codes = [fields.get(name) for name in ("status_code", "code", "status", "type")]
    details = re.findall(r'"error_code":\s*"(\w+)', text)
    names = " ".join([*(code for code in codes if isinstance(code, str)), *details])
    # Not the whole body: some vendors quote the request in it, whose words must not decide.
    evidence = " ".join(
        [message, names, *(f"quotaId={id}" for id in re.findall(r'"quotaId":\s*"(\w+)', text))]
    )
    stated = status or next(
        (int(code) for code in map(str, codes) if re.fullmatch("[45][0-9][0-9]", code)), None
    )
    implied = next((status for code, status in _CODE_STATUSES.items() if re.search(code, names, re.I)), 500)
    reason = _reason(stated or implied, evidence)
    if reason == "unsupported_file":
        message += " (the model cannot read this kind of file)"  # some servers do not even mention a file
    if status == 404 and re.fullmatch(_NO_ROUTE, message):
        message += " (the server has no such path; check base_url for a missing or extra /v1)"
    if isinstance(parameter := fields.get("param"), str) and parameter not in message:
        message += f" (parameter {parameter[:100]})"
    delay = re.search(r'"retryDelay":\s*"([0-9]+(\.[0-9]+)?)s"', text)  # Gemini
    if delay and retry_after is None:
        retry_after = float(delay[1])
    return ProviderError(
        f"HTTP {status}: {message}" if status else message,
        status=stated,
        retryable=reason in ("server", "rate_limit"),
        context_overflow=reason in ("context_overflow", "too_large"),
        reason=reason,
        retry_after=retry_after,
    )


def is_refusal(issue: Issue) -> bool:
    """Whether the vendor has read the request and will not take it, so that a smaller one might pass."""
    if issue.context_overflow or issue.reason in ("bad_request", "content_filter", "refusal"):
        return True
    if issue.reason == "unsupported_file":
        return issue.status is not None  # otherwise it is nessi that refuses, and the file is new
    if issue.status == 403 and _HTML in issue.message:
        return True  # a firewall's, since vendors refuse a key in JSON
    return issue.reason is None and issue.status in (400, 413, 422)


def may_hide_size_limit(issue: Issue) -> bool:
    """Whether it looks like an outage or a wrong key, which is how some gateways refuse a large body."""
    return issue.reason == "connection" or (
        issue.status in (403, 500, 502) and issue.reason in ("auth", "server")
    )


def too_large(what: str, limit: int) -> ProviderError:
    return ProviderError(f"{what} is past the limit of {limit // MB} MB", reason="too_large")


def truncated(how: str) -> ProviderError:
    return ProviderError(f"the response was cut short: {how}", retryable=True, reason="truncated")


def unreadable(body: bytes, problem: str = "") -> ProviderError:
    """For a response that has a good status and is not what the protocol promises."""
    found = _describe(body[:ERROR_BODY_BYTES].decode("utf-8", "replace"))
    why = f" ({problem})" if problem else ""
    return ProviderError(f"cannot read the response{why}: {found}", reason="invalid_response")


def _reason(status: int, evidence: str) -> str:
    if re.search(_NEVER_FITS, evidence, re.I):
        return "context_overflow"
    for reason, patterns in _PATTERNS.items():
        # A rate limit may speak of tokens and lengths too.
        if (status != 429 or reason == "quota") and re.search("|".join(patterns), evidence, re.I):
            return reason
    return _STATUS_REASONS.get(status) or ("server" if status >= 500 else "bad_request")


def _describe(text: str) -> str:
    if not text.lstrip().startswith("<"):
        return text.strip() or "an empty body"
    title = re.search(r"<title>([^<]+)", text, re.I)
    return _HTML + (f" ({title[1].strip()})" if title else "") + "; check base_url"


def _unwrap(value: Any) -> tuple[str, dict[str, Any]]:
    """The message inside an error's envelopes, and their fields, of which the innermost count."""
    fields: dict[str, Any] = {}
    while True:
        if isinstance(value, list) and value:
            value = value[0]
        elif isinstance(value, dict):
            fields |= {name: field for name, field in value.items() if field is not None}
            inner = [value.get(name) for name in ("error", "message", "detail", "response")]
            value = next((each for each in inner if each and isinstance(each, dict)), None) or (
                value.get("message") or value.get("error") or value.get("detail") or value.get("Message")
            )
        else:
            break
    if not isinstance(value, str):
        value = f"{fields['msg']}: {fields.get('loc')}" if "msg" in fields else ""  # Mistral's 422
    metadata = fields.get("metadata")
    if isinstance(metadata, dict) and isinstance(metadata.get("raw"), str):
        value += f": {metadata['raw']}"  # OpenRouter's "Provider returned error" says no more itself
    return value, fields
