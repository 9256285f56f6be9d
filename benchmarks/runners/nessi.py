"""nessi with its defaults. A variant names a provider, or a way to use it."""

import os

import nessi
from nessi import ai

from ..workloads import KEY, MAX_TURNS, PROMPT, SYSTEM_PROMPT

_PROVIDERS = {
    "responses": ("openai", "/v1"),
    "anthropic": ("anthropic", ""),
    "gemini": ("gemini", ""),
    "mistral": ("mistral", "/mistral"),
    "ollama": ("ollama", ""),
}


def messages(history):
    for old in history:
        yield nessi.UserMessage(old.question)
        yield nessi.AssistantMessage(
            [nessi.ToolCall(old.call_id, old.tool, old.args)], stop_reason="tool_use"
        )
        yield nessi.ToolResultMessage(old.call_id, old.tool, old.result)
        yield nessi.AssistantMessage([nessi.Text(old.answer)], stop_reason="stop")


def _provider(setup):
    if setup.variant == "bedrock":  # so that each request is signed, as the SDK's is
        os.environ.pop("AWS_BEARER_TOKEN_BEDROCK", None)
        os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY, AWS_EC2_METADATA_DISABLED="true")
        return ai.bedrock(f"anthropic.claude-{setup.model}", region="us-east-1", base_url=setup.url)
    if setup.variant.startswith("vertex_"):
        model = f"{setup.variant.removeprefix('vertex_')}-{setup.model}"
        return ai.vertex(model, project="shop", location="global", base_url=setup.url, api_key=KEY)
    name, path = _PROVIDERS.get(setup.variant, ("openai_compatible", "/v1"))
    return getattr(ai, name)(setup.model, base_url=setup.url + path, api_key=KEY)


class Runner:
    def __init__(self, setup):
        provider = _provider(setup)
        # A resolver that returns plain functions, as the simplest one would.
        tools = (lambda ctx: list(setup.tools)) if setup.variant == "resolver" else setup.tools
        self.agent = nessi.Agent(provider, system_prompt=SYSTEM_PROMPT, tools=tools, max_turns=MAX_TURNS)

    def prepare(self, history):
        return nessi.MemoryStore(messages(history))

    async def run(self, store, on_text):
        async for event in self.agent.run(PROMPT, store=store):
            if isinstance(event, nessi.BlockDelta) and event.kind == "text":
                on_text(event.delta)
