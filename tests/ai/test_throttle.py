"""By default, one 429 holds back all requests to that model."""

import asyncio
import itertools
import sys
import time

import pytest

from nessi import ai
from tests.support.outside import ROOT
from tests.support.server import Server, chat, document

_models = (f"model-{number}" for number in itertools.count())


@pytest.fixture
def name():
    """A hold outlives its test, and a later server can get the same port."""
    return next(_models)


def busy(retry_after=None):
    return document({"error": {"message": "Slow down."}}, 429, retry_after and {"retry-after": retry_after})


def allowing(count, retry_after=None):
    """Serves so many requests, and again as many once a quarter of a second has passed."""
    left, since = count, time.monotonic()

    def answer(request):
        nonlocal left, since
        if left <= 0 and time.monotonic() > since + 0.25:
            left, since = count, time.monotonic()
        left -= 1
        return chat("Hi") if left >= 0 else busy(retry_after)

    return answer


async def batch(size, make):
    return await asyncio.gather(*(make().complete("Go") for _ in range(size)), return_exceptions=True)


@pytest.mark.parametrize("retry_after", [None, "0.1"])
async def test_a_batch_slows_down_and_finishes_with_a_provider_for_each_request(name, retry_after):
    async with Server(allowing(30, retry_after)) as server:
        results = await batch(150, lambda: ai.vllm(name, base_url=server.url, retries=1))
    assert [result.text for result in results] == ["Hi"] * 150
    assert 150 < len(server.requests) < 400


async def test_threads_with_event_loops_of_their_own_are_held_back_together(name):
    async with Server(allowing(30, "0.1")) as server:
        model = ai.vllm(name, base_url=server.url)
        shares = await asyncio.gather(
            *(asyncio.to_thread(asyncio.run, batch(40, lambda: model)) for _ in "abc")
        )
    assert [result.text for share in shares for result in share] == ["Hi"] * 120


async def test_a_hold_binds_only_the_same_model_and_key_and_can_be_left(name):
    async with Server(busy("50"), chat("Hi")) as server:

        def ask(model=name, **options):
            return ai.vllm(model, base_url=server.url, **{"api_key": "one"} | options).complete("Go")

        with pytest.raises(ai.ProviderError, match="Slow down"):
            await ask(retries=0)
        held = asyncio.create_task(ask())
        others = [await ask("other"), await ask(api_key="two"), await ask(retries=0)]
        assert [each.text for each in others] == ["Hi"] * 3
        assert len(server.requests) == 4 and held.cancel()
        with pytest.raises(asyncio.CancelledError):
            await held


async def test_a_wait_that_is_too_long_holds_nobody(name):
    async with Server(busy("86400"), chat("Hi")) as server:
        model = ai.vllm(name, base_url=server.url)
        with pytest.raises(ai.ProviderError):
            await model.complete("Go")
        assert (await model.complete("Go")).text == "Hi"


async def test_without_retries_each_request_is_sent_once(name):
    async with Server(chat("Hi"), busy("0")) as server:
        results = await batch(20, lambda: ai.vllm(name, base_url=server.url, retries=0))
    assert len(server.requests) == 20
    assert sum(isinstance(result, ai.ProviderError) for result in results) == 19


async def test_a_request_that_is_alone_has_only_its_retries(name):
    async with Server(chat("Hi"), busy("0")) as server:
        model = ai.vllm(name, base_url=server.url)
        await model.complete("Go")
        with pytest.raises(ai.ProviderError, match="Slow down"):
            await model.complete("Go")
    assert len(server.requests) == 1 + 3


async def test_a_batch_fails_together_if_nobody_is_served_and_the_next_request_is_tried(name):
    async with Server(busy("0.05")) as server:
        model = ai.vllm(name, base_url=server.url)
        results = await batch(100, lambda: model)
        assert {(error.reason, error.status) for error in results} == {("rate_limit", 429)}
        assert len(server.requests) < 200
        server.responses = [chat("Hi")]
        assert (await model.complete("Go")).text == "Hi"


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit of this kind.")
async def test_a_batch_with_more_calls_than_the_process_has_sockets_finishes():
    options = "--calls", "300", "--open-files", "100", "--only", "defaults"
    process = await asyncio.create_subprocess_exec(
        sys.executable, ROOT / "benchmarks" / "rate_limit.py", *options, stdout=asyncio.subprocess.PIPE
    )
    out, _ = await process.communicate()
    assert out.startswith(b"defaults: 0 failed") and process.returncode == 0
