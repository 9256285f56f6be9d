"""`ai.limited`. A slow machine only makes requests later, so what is asserted of time are lower bounds."""

import asyncio
import time

import pytest

import nessi
from nessi import ai
from nessi.testing import Scripted
from tests.support.server import Server, chat


def costing(tokens):
    return ai.AssistantMessage([ai.Text("Hi")], usage=ai.Usage(1, tokens - 1))


async def test_a_batch_reaches_the_server_no_faster_than_its_limit():
    arrivals = []

    def answer(request):
        arrivals.append(time.monotonic())
        return chat("Hi")

    async with Server(answer) as server:
        model = ai.limited(ai.vllm("m", base_url=server.url, retries=0), requests_per_minute=400 * 60)
        started = time.monotonic()
        results = await asyncio.gather(*(model.complete("Go") for _ in range(200)))
    assert [result.text for result in results] == ["Hi"] * 200
    assert all(at - started >= count / 400 - 0.02 for count, at in enumerate(arrivals))


async def test_tokens_count_as_the_vendor_reports_them():
    model = ai.limited(Scripted(costing(3000), repeat=True), tokens_per_minute=30_000 * 60)
    started = time.monotonic()
    for _ in range(4):
        await model.complete("Go")
    assert time.monotonic() - started > 0.28


async def test_a_request_above_a_minutes_tokens_is_sent_and_what_it_did_not_use_is_given_back():
    model = ai.limited(Scripted(costing(2), repeat=True), tokens_per_minute=6000)
    results = await asyncio.gather(model.complete("word " * 10**6), model.complete("Go"))
    assert [result.text for result in results] == ["Hi", "Hi"]


async def test_concurrency_holds_across_threads_and_in_order_within_one():
    running, counts = set(), []

    async def answer(request):
        running.add(text := request.messages[0].text)
        counts.append(len(running))
        await asyncio.sleep(0.005)
        running.remove(text)
        return "Hi"

    model = ai.limited(inner := Scripted(*[answer] * 30), concurrency=2)

    async def share(name):
        await asyncio.gather(*(model.complete(f"{name}{number}") for number in range(10)))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, share(name)) for name in "abc"))
    texts = [request.messages[0].text for request in inner.requests]
    assert (len(texts), max(counts)) == (30, 2)
    assert [text for text in texts if text[0] == "a"] == [f"a{number}" for number in range(10)]


async def test_a_request_that_fails_or_is_cancelled_frees_its_place():
    started = asyncio.Event()

    async def hang(request):
        started.set()
        await asyncio.Event().wait()

    model = ai.limited(Scripted(ai.ProviderError("Down"), hang, "Hi"), concurrency=1)
    with pytest.raises(ai.ProviderError):
        await model.complete("Go")
    running, waiting, last = (asyncio.create_task(model.complete("Go")) for _ in range(3))
    await started.wait()
    waiting.cancel()
    running.cancel()
    assert (await last).text == "Hi"


async def test_a_tool_can_ask_the_same_model_with_one_place():
    async def ask() -> str:
        """Ask."""
        return (await model.complete("Well?")).text

    model = ai.limited(Scripted(Scripted.call("ask"), "Yes.", "Done."), concurrency=1)
    assert (await nessi.Agent(model, tools=[ask]).run("Go")).text == "Done."


def test_it_takes_a_models_name_and_passes_for_that_model():
    model, inner = ai.limited("openai:gpt-4o-mini", concurrency=1), ai.openai("gpt-4o-mini")
    for name in ("name", "model", "base_url", "context_window", "rates"):
        assert getattr(model, name) == getattr(inner, name)
    with pytest.raises(TypeError, match="name:model"):
        ai.limited(ai.openai, concurrency=1)


@pytest.mark.parametrize(
    "limit",
    [
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"requests_per_minute": "60"},
        {"tokens_per_minute": float("nan")},
    ],
)
def test_a_bad_limit_is_named(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        ai.limited(Scripted(), **limit)
