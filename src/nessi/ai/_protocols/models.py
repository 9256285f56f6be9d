"""What OpenAI's and Anthropic's models take, under any name that a host gives them.

A name is searched, not matched: "openai/gpt-5", "ft:gpt-4.1:acme", "us.anthropic.claude-opus-4-7-v1:0".
A model that is newer than these rules is treated like the newest.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from .._request import Options

NOT_CLAUDE = (0, 0)
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_GPT = re.compile(r"gpt[-_]?([3-9])(?:[-._]?(\d)(?![\db])|(?!\d))", re.I)
_O_SERIES = re.compile(r"(^|[/:._-])o[1-9]($|[-:_])|^(\w+/)?codex", re.I)
_CLAUDE = re.compile(r"claude[-_ ]?(?:[a-z]+[-_ ]?)?(\d{1,2})(?:[-._](\d{1,2}))?(?!\d)", re.I)


class OpenAIModel(Struct, frozen=True):
    efforts: Sequence[str]
    """Those that it takes, from the least. Empty if it does not reason."""
    thinks_unasked: bool = True


@lru_cache(maxsize=256)
def openai_model(name: str) -> OpenAIModel | None:
    """None if the name is not that of one of OpenAI's models."""
    name = name.lower()
    if not (found := _GPT.search(name)):
        return OpenAIModel(_LEVELS[2:5]) if _O_SERIES.search(name) else None
    version, kind = (int(found[1]), int(found[2] or 0)), name[found.end() :].partition(":")[0]
    end = 7 if version >= (5, 6) else 6 if version >= (5, 2) or "codex-max" in kind else 5
    if version < (5, 0) or (version == (5, 0) and "-chat" in kind):
        return OpenAIModel((), thinks_unasked=False)
    if "-chat" in kind:
        return OpenAIModel(["medium"])
    if re.search(r"-pro\b", kind):
        return OpenAIModel(["high"] if version == (5, 0) else _LEVELS[3:end])
    if "-codex" in kind or "-astra" in kind or version > (6, 0):
        return OpenAIModel(_LEVELS[2:end])
    if version == (5, 0):
        return OpenAIModel(_LEVELS[1:end])
    return OpenAIModel(["none", *_LEVELS[2:end]], thinks_unasked=version >= (5, 5))


def is_named_by_openai(name: str) -> bool:
    """Whether the name is OpenAI's own, without a host's prefix, so that OpenAI's rules hold."""
    return re.match(r"o\d|gpt-\d", name) is not None


@lru_cache(maxsize=256)
def claude_version(name: str) -> tuple[int, int]:
    """(4, 5) for claude-sonnet-4-5-20250929, (3, 5) for claude-3-5-haiku and (4, 6) if it has no number."""
    if found := _CLAUDE.search(name):
        return int(found[1]), int(found[2] or 0)
    return (4, 6) if "claude" in name.lower() else NOT_CLAUDE


def claude_takes_temperature(name: str, thinks: bool) -> bool:
    """An alias without a number stands for a recent model."""
    return not thinks and bool(_CLAUDE.search(name)) and claude_version(name) < (4, 7)


def sampling(name: str, options: Options, *, has_max: bool = True) -> tuple[float | None, str | None]:
    """The temperature and the effort to send over OpenAI's protocols. Chat Completions lacks "max"."""
    effort, extra = options.reasoning_effort, options.extra_body or {}
    takes_temperature = True
    if model := openai_model(name):
        effort = _nearest(effort, [each for each in model.efforts if has_max or each != "max"])
        takes_temperature = not (model.efforts and _thinks(effort, extra, model.thinks_unasked))
    elif claude_version(name) != NOT_CLAUDE:
        takes_temperature = claude_takes_temperature(name, _thinks(effort, extra, False))
    return options.temperature if takes_temperature else None, effort


def _nearest(effort: str | None, efforts: Sequence[str]) -> str | None:
    if not efforts or effort not in _LEVELS:
        return effort if efforts else None
    return next((each for each in efforts if _LEVELS.index(each) >= _LEVELS.index(effort)), efforts[-1])


def _thinks(effort: str | None, extra: Mapping[str, Any], unasked: bool) -> bool:
    """`extra_body` has the last word, in the spelling of whichever host."""
    reasoning, thinking = (
        each if isinstance(each := extra.get(key), Mapping) else {} for key in ("reasoning", "thinking")
    )
    if thinking.get("type") not in (None, "disabled") or reasoning.get("mode") == "pro":
        return True
    if reasoning.get("enabled") or reasoning.get("max_tokens"):
        return True
    effort = reasoning.get("effort", extra.get("reasoning_effort", effort))
    return effort != "none" if effort else unasked
