from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host

_HOST = Host(
    "gemini",
    "https://generativelanguage.googleapis.com",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
)


def gemini(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """The Gemini API. `base_url` is the bare host. Reads GEMINI_API_KEY, or else GOOGLE_API_KEY."""
    from .._protocols.gemini import GenerateContent

    return GenerateContent(model, _HOST, **options)
