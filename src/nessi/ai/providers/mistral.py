from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import MEDIA_TYPES
from .._protocols.chat import ChatCompletions, Dialect

_HOST = Host("mistral", "https://api.mistral.ai", ("MISTRAL_API_KEY",))
_DIALECT = Dialect(
    asks_for_usage=False,  # it comes unasked, and unknown fields are refused
    pdf=lambda name, url: {"type": "document_url", "document_url": url, "document_name": name},
    media_types=(*Dialect().media_types, MEDIA_TYPES["docx"], MEDIA_TYPES["pptx"]),
    url_types=("image/", "application/"),
    audio_models="voxtral",
    audio=lambda data, format: data,
    cache_key_models="",
    strict=True,
    obeys_choice=True,
    mistral_rules=True,
)


class _Mistral(ChatCompletions):
    def path(self) -> str:
        return "/v1/chat/completions"


def mistral(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """Mistral's API. `base_url` is the bare host. Reads `MISTRAL_API_KEY`."""
    return _Mistral(model, _HOST, _DIALECT, **options)
