from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host

_HOST = Host(
    "anthropic",
    "https://api.anthropic.com",
    ("ANTHROPIC_API_KEY",),
    url_variable="ANTHROPIC_BASE_URL",
    token_variable="ANTHROPIC_AUTH_TOKEN",
    header_variables=(("ANTHROPIC_CUSTOM_HEADERS", ""),),
)


def anthropic(model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """Claude, or any server that speaks Messages. `base_url` is the bare host. Reads ANTHROPIC_API_KEY."""
    from .._protocols.anthropic import Messages

    return Messages(model, _HOST, **options)
