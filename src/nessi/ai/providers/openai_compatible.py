from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._protocols.chat import ChatCompletions, Dialect


def openai_compatible(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """Any server that speaks Chat Completions. `base_url` ends with `/v1`; no key variable is read."""
    return ChatCompletions(model, Host("openai_compatible"), Dialect(), **options)
