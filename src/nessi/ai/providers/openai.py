from typing import Literal, Unpack

from msgspec.structs import replace

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._protocols.chat import ChatCompletions, Dialect

HOST = Host(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    url_variable="OPENAI_BASE_URL",
    header_variables=(
        ("OPENAI_ORG_ID", "openai-organization"),
        ("OPENAI_PROJECT_ID", "openai-project"),
        ("OPENAI_CUSTOM_HEADERS", ""),
    ),
)
DIALECT = Dialect(max_tokens="max_completion_tokens", strict=True, obeys_choice=True)
_OWN_DIALECT = replace(DIALECT, audio_models="audio", cache_key_models=r"^(ft:)?(o\d|(chat)?gpt-(?!oss))")


def openai(
    model: str, *, api: Literal["responses", "chat"] = "responses", **options: Unpack[ProviderOptions]
) -> HttpProvider:
    """OpenAI. Reads `OPENAI_API_KEY`. Recent reasoning models take tools only over the Responses API."""
    if api not in ("responses", "chat"):
        raise ValueError(f'api must be "responses" or "chat", not {api!r}.')
    if api == "chat":
        return ChatCompletions(model, HOST, _OWN_DIALECT, **options)
    from .._protocols.responses import Responses

    return Responses(model, HOST, **options)
