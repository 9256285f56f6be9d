"""Parameters that a model refuses although the adapter's table does not know it: they are left out."""

import re
from typing import Any

from msgspec.structs import replace

from .._events import Issue
from .._request import Request

# The caller's options that only tune an answer, each with how refusals name it.
_OPTIONS = {
    "temperature": "temperature",
    "reasoning_effort": r"\beffort\b|reasoning_?(effort|config)|thinking[._ ]?(level|budget|config|type)"
    r"|adaptive thinking|outputConfig|support (thinking|reasoning)|['\"`]reasoning['\"`]"
    r"|(argument|parameter|field)[\w ]*:? reasoning\b|reasoning is (mandatory|not supported)",
}
# What adapters add by themselves, each with the `extra_body` that removes it.
_ADDITIONS: dict[str, dict[str, Any]] = {
    r"reasoning[. ]summar": {"reasoning": {"summary": None}},
    "stream_options": {"stream_options": None},
    "prompt_cache_key": {"prompt_cache_key": None},
    "cache_control|cache ?point|prompt caching": {"cache_control": None},
    "encrypted content is not supported": {"include": None},
}


def without_named(request: Request, issue: Issue) -> Request | None:
    """The request without a parameter that the refusal names. What `extra_body` sets is never touched."""
    if issue.reason != "bad_request":
        return None
    extra = request.extra_body or {}
    for pattern, removal in _ADDITIONS.items():
        applies = "reasoning" not in removal or request.reasoning_effort
        if applies and re.search(pattern, issue.message, re.I) and extra.keys().isdisjoint(removal):
            return replace(request, extra_body={**extra, **removal})
    for name, pattern in _OPTIONS.items():
        if getattr(request, name) is not None and re.search(pattern, issue.message, re.I):
            return replace(request, **{name: None})
    # OpenAI: "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    if "max_completion_tokens" in issue.message and request.max_output_tokens and "max_tokens" not in extra:
        renamed = {"max_tokens": None, "max_completion_tokens": request.max_output_tokens}
        return replace(request, extra_body={**extra, **renamed})
    return None


def tuning_of(request: Request) -> dict[str, Any]:
    """All that `without_named` reads or changes."""
    return {name: getattr(request, name) for name in (*_OPTIONS, "max_output_tokens", "extra_body")}
