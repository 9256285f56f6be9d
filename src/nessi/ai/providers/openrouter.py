from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import media_types
from .._protocols.chat import ChatCompletions, Dialect

_HOST = Host("openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",))
_DIALECT = Dialect(
    effort=lambda effort: {"reasoning": {"effort": effort}},
    maps_options=True,
    media_types=(*Dialect().media_types, *media_types("video/")),
    url_types=("image/", "video/", "application/pdf"),
    audio_models="",
    strict=True,
    obeys_choice=True,
    vendor_forms={"web_search": {"type": "openrouter:web_search"}},
    cache_control_models="^~?anthropic/",
)


def openrouter(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """OpenRouter, with a model such as "openai/gpt-4.1-mini". Reads `OPENROUTER_API_KEY`."""
    return ChatCompletions(model, _HOST, _DIALECT, **options)
