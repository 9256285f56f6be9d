"""The page in front of a real model server."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

import nessi
from nessi import Agent, ai
from tests.support.outside import live_url
from tests.web.browser import IN_CHROMIUM, chat, click, expect, send

pytestmark = [*IN_CHROMIUM, pytest.mark.live, pytest.mark.timeout(400)]

SLOW = {"timeout": 150_000}
STORY = "Tell me a long story about a kettle."


def llama(url=None):
    return ai.provider("llamacpp:smollm2", base_url=f"{url or live_url('llama')}/v1", retries=0)


@asynccontextmanager
async def breaking_proxy(url):
    """It breaks the first reply off after a few deltas, and lets the later ones through."""
    target, tasks, cuts = urlsplit(url), set(), [6]

    async def relay(reader, writer):
        upstream_reader, upstream = await asyncio.open_connection(target.hostname, target.port)
        tasks.update((asyncio.current_task(), asyncio.create_task(forward(reader, upstream))))
        try:
            while line := await upstream_reader.readline():
                if cuts and line.startswith(b"data:"):
                    cuts[0] -= 1
                    if not cuts[0]:
                        return cuts.clear()
                writer.write(line)
        finally:
            writer.close()
            upstream.close()

    async def forward(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def test_an_approval(page, database):
    cities = []

    @nessi.tool(needs_approval=True)
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "sunny, 21 degrees"

    async with chat(page, Agent(llama(), tools=[get_weather], temperature=0, max_output_tokens=60), database):
        await send(page, "What is the weather in Paris?")
        await expect(page.locator(".request pre").first).to_contain_text("Paris", **SLOW)
        assert cities == []
        await click(page, "Approve")
        await expect(page.locator(".state").first).to_have_text("done")
        assert cities == ["Paris"]


async def test_a_killed_stream_goes_on_to_the_token_limit(page, database):
    async with (
        breaking_proxy(live_url("llama")) as url,
        chat(page, Agent(llama(url), temperature=0, max_output_tokens=16), database) as client,
    ):
        await send(page, STORY)
        await expect(page.locator(".note")).to_contain_text("The connection to the model", **SLOW)
        await expect(page.locator("#transcript")).not_to_contain_text("Error")
        await expect(page.locator(".answer")).not_to_be_empty()
        await click(page, "Continue")
        await expect(page.locator(".note")).to_contain_text("cut off at the model's token limit", **SLOW)
        _, half, whole = await client.app.store("ada", page.url.partition("#c=")[2]).messages()
        assert len(half.text) < len(whole.text)
        await expect(page.locator(".answer")).to_have_count(1)
        await expect(page.locator(".answer")).to_contain_text(whole.text.split()[-1])
