"""Hosts that differ from OpenAI only in address and quirks. A row here is a name for `provider()`."""

from collections.abc import Callable
from typing import Any, Unpack

from msgspec import Struct
from msgspec.structs import replace

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._protocols.chat import IMAGES, ChatCompletions, Dialect
from .openai import DIALECT as OPENAI


class Row(Struct, frozen=True):
    host: Host
    dialect: Dialect
    adapter: Callable[..., HttpProvider] = ChatCompletions

    def __call__(self, model: str, **options: Unpack[ProviderOptions]) -> HttpProvider:
        return self.adapter(model, self.host, self.dialect, **options)


def _deepseek_effort(effort: str) -> dict[str, Any]:
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    return {"thinking": {"type": "enabled"}, "reasoning_effort": effort}


def _azure(model: str, host: Host, dialect: Dialect, **options: Unpack[ProviderOptions]) -> HttpProvider:
    from ._azure import azure

    return azure(model, host, dialect, **options)


ROWS = (
    Row(
        Host(
            "azure",
            None,
            ("AZURE_OPENAI_API_KEY",),
            "AZURE_OPENAI_ENDPOINT",
            "/openai/v1",
            "AZURE_OPENAI_AD_TOKEN",
        ),
        OPENAI,
        _azure,
    ),
    Row(
        Host("groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",), "GROQ_BASE_URL", "/openai/v1"),
        replace(OPENAI, media_types=IMAGES, schema_models="gpt-oss", streams_formats=False),
    ),
    Row(
        Host("deepseek", "https://api.deepseek.com/v1", ("DEEPSEEK_API_KEY",)),
        Dialect(
            effort=_deepseek_effort,
            media_types=IMAGES,
            file_models="flash",
            schema_models=None,
            wants_reasoning=True,
        ),
    ),
    Row(
        Host("xai", "https://api.x.ai/v1", ("XAI_API_KEY",)),
        replace(OPENAI, media_types=("image/png", "image/jpeg")),
    ),
    Row(
        Host("lmstudio", "http://localhost:1234/v1"),
        Dialect(media_types=("image/png", "image/jpeg")),  # its app reads WebP, but its API does not
    ),
    Row(
        Host("llamacpp", "http://localhost:8080/v1"),
        Dialect(media_types=("image/png", "image/jpeg", "image/gif")),
    ),
)
