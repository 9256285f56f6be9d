"""Raw events: `messages.stream()` would also assemble the message."""

from anthropic import AsyncAnthropic

from ..workloads import KEY, PROMPT, SYSTEM_PROMPT, declaration


def _blocks(old):
    yield "user", {"type": "text", "text": old.question}
    yield "assistant", {"type": "tool_use", "id": old.call_id, "name": old.tool, "input": old.args}
    yield "user", {"type": "tool_result", "tool_use_id": old.call_id, "content": old.result}
    yield "assistant", {"type": "text", "text": old.answer}


class Runner:
    def __init__(self, setup):
        self.client = self.connect(setup.url)
        tools = [declaration(tool, "input_schema") for tool in setup.tools]
        self.options = {"model": setup.model, "system": SYSTEM_PROMPT, "tools": tools, "max_tokens": 4096}

    def connect(self, url):
        return AsyncAnthropic(base_url=url, api_key=KEY)

    def prepare(self, history):
        messages = [{"role": role, "content": [block]} for old in history for role, block in _blocks(old)]
        return [*messages, {"role": "user", "content": PROMPT}]

    async def run(self, messages, on_text):
        async for event in await self.client.messages.create(messages=messages, stream=True, **self.options):
            if event.type == "content_block_delta":
                on_text(event.delta.text)
