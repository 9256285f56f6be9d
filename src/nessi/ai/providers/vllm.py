from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._protocols.chat import IMAGES, ChatCompletions, Dialect

_HOST = Host("vllm", "http://localhost:8000/v1")


def vllm(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """A vLLM server, by default on this machine. No key variable is read."""
    return ChatCompletions(
        model,
        _HOST,
        Dialect(media_types=IMAGES, url_types=("image/", "video/"), obeys_choice=True),
        **options,
    )
