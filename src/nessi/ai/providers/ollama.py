import os
from typing import Unpack
from urllib.parse import urlsplit

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host


def ollama(model: str, *, num_ctx: int | None = None, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """An Ollama server: at `base_url`, else at `OLLAMA_HOST`, else on this machine.

    `num_ctx` is Ollama's word for `context_window`. Either one makes it load the model with that length.
    """
    if num_ctx:
        options["context_window"] = num_ctx
    address = options.get("base_url") or _default_address()
    keys = ("OLLAMA_API_KEY",) if urlsplit(address).hostname == "ollama.com" else ()
    from .._protocols.ollama import Ollama

    return Ollama(model, Host("ollama", address, keys), **options)


def _default_address() -> str:
    """`OLLAMA_HOST` also tells the server where to listen, so it may be "0.0.0.0" or ":11500"."""
    value = os.getenv("OLLAMA_HOST", "").strip()
    if "://" in value:
        return value
    address = urlsplit(f"//{value}")
    host = "127.0.0.1" if address.hostname in (None, "0.0.0.0") else address.hostname
    return f"http://{f'[{host}]' if ':' in str(host) else host}:{address.port or 11434}{address.path}"
