"""Providers by name."""

from collections.abc import Callable
from typing import Unpack

from .._http.provider import ProviderOptions
from .._provider import Provider
from ._hosts import ROWS
from .anthropic import anthropic
from .bedrock import bedrock
from .gemini import gemini
from .local._provider import local
from .mistral import mistral
from .ollama import ollama
from .openai import openai
from .openai_compatible import openai_compatible
from .openrouter import openrouter
from .vertex import vertex
from .vllm import vllm

_NAMED: list[Callable[..., Provider]] = [
    anthropic,
    bedrock,
    gemini,
    local,
    mistral,
    ollama,
    openai,
    openai_compatible,
    openrouter,
    vertex,
    vllm,
]
_FACTORIES = {factory.__name__: factory for factory in _NAMED}
_FACTORIES |= {row.host.name: row for row in ROWS}


def provider(spec: str, **options: Unpack[ProviderOptions]) -> Provider:
    """The provider for "name:model", such as "anthropic:claude-sonnet-4-5" or "ollama:qwen3:8b"."""
    name, _, model = (part.strip() for part in spec.partition(":"))
    factory = _FACTORIES.get(name.lower())
    if factory is None:
        names = ", ".join(sorted(_FACTORIES))
        raise ValueError(f'Unknown provider {name!r}. Write "name:model", with one of these names: {names}.')
    if model:
        return factory(model, **options)
    if name.lower() == "local":  # it has a default model
        return factory(**options)
    raise ValueError(f'Name a model too, as in "{name}:MODEL".')
