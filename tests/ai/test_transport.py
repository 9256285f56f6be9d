"""Framing, connections, proxies and certificates."""

import asyncio
import base64
import gzip
import json
import os
import ssl
import subprocess
import sys

import aiohttp
import pytest
import trustme

from nessi import ai
from tests.support.server import HANG, Response, Server, chat, chat_delta, document


def model(server, **options):
    return ai.vllm("m", base_url=server.url, retries=0, **options)


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_frames_are_the_same_however_the_bytes_arrive(newline, size):
    text = "ä\u2028\u2029\x85😀".encode()
    events = b": hi\n\nevent: a\nid: 1\ndata: %s\n\ndata:b\ndata: c\n\n\n\ndata: last" % text
    for framer, body, expected in [
        (ai.ServerSentEvents(), events, [text, b"b\nc", b"last"]),
        (ai.Lines(), b"%s\n\n \nlast" % text, [text, b"last"]),
    ]:
        body = body.replace(b"\n", newline)
        frames = [frame for at in range(0, len(body), size) for frame in framer.feed(body[at : at + size])]
        assert frames + framer.flush() == expected


async def test_a_line_of_many_megabytes_passes_in_both_directions():
    text = "ä\u2028" * 2_000_000
    frame = json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False).encode()
    async with Server(chat(b"\xef\xbb\xbfdata: %s\n\n" % frame)) as server:
        assert (await model(server).complete(text)).text == text
    assert server.requests[0].json["messages"][0]["content"] == text


@pytest.mark.parametrize("is_zipped", [False, True])
async def test_a_reader_that_falls_far_behind_gets_all_of_each_reply_on_one_connection(is_zipped):
    parts = [f"{number:4}" * 250 for number in range(3000)]
    long = chat(*parts)
    if is_zipped:
        long.chunks = [gzip.compress(b"".join(long.chunks))]
        long.headers["content-encoding"] = "gzip"
    async with Server(chat("a"), long, chat("b"), long) as server:
        for expected in (["a"], parts, ["b"], parts):
            deltas = []
            async for event in model(server, timeouts=ai.Timeouts(silence=20)).stream("Hi"):
                if event.type == "block_start":
                    await asyncio.sleep(0.2)  # the connection's buffer fills, and it is paused
                elif event.type == "block_delta":
                    deltas.append(event.delta)
            assert deltas == expected
        assert server.connections == 1


async def test_a_connection_is_reused_until_aclose_and_carries_no_cookies():
    response = chat("Hi")
    response.headers["set-cookie"] = "user=first"
    async with Server(response) as server:
        for _ in range(3):
            await model(server).complete("Hi")
        assert server.connections == 1
        await ai.aclose()
        await model(server).complete("Hi")
        assert server.connections == 2
    assert not any("cookie" in request.headers for request in server.requests)


def hang_up(request):
    raise ConnectionResetError


async def test_a_request_is_sent_again_only_if_a_reused_connection_was_closed():
    async with Server(chat("a"), hang_up, chat("b"), hang_up, document({"text": "c"})) as server:
        assert [(await model(server).complete("Hi")).text for _ in range(2)] == ["a", "b"]
        speech = ai.openai_compatible_transcription("m", base_url=server.url)
        assert (await speech.transcribe(b"some audio")).text == "c"
    assert server.requests[1].body == server.requests[2].body and b"some audio" in server.requests[4].body
    async with Server(hang_up) as server:
        with pytest.raises(ai.ProviderError, match="cannot reach"):
            await model(server).complete("Hi")
    assert len(server.requests) == 1


async def test_no_pool_holds_requests_back_and_cancelling_closes_them():
    async with Server(Response([HANG])) as server:
        provider = model(server)
        tasks = [asyncio.create_task(provider.complete("Hi")) for _ in range(150)]
        async with asyncio.timeout(30):
            while server.answering < len(tasks):
                await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await server.idle()
    assert all(task.cancelled() for task in tasks)


async def test_leaving_a_stream_hangs_up():
    async with Server(Response([chat_delta(content="Hi"), HANG])) as server:
        async with model(server).stream("Hi") as events:
            await anext(events)
            assert server.answering == 1
        await server.idle()


async def test_ones_own_session_is_used_left_open_and_its_full_pool_is_named():
    connector = aiohttp.TCPConnector(limit=1)
    async with (
        Server(chat("Hi"), Response([chat_delta(content="Hi"), HANG])) as server,
        aiohttp.ClientSession(
            connector=connector, headers={"x-app": "mine"}, raise_for_status=True
        ) as session,
    ):
        provider = model(server, session=session)
        await provider.complete("Hi")
        await ai.aclose()
        async with provider.stream("Hi") as events:
            await anext(events)
            with pytest.raises(ai.ProviderError, match="no free one in the session's pool"):
                await model(server, session=session, timeouts=ai.Timeouts(connect=0.05)).complete("Hi")
        assert server.requests[0].headers["x-app"] == "mine"


async def test_one_provider_serves_several_event_loops_without_warnings():
    script = """
import asyncio, sys
import nessi.ai
assert not {"aiohttp", "pydantic", "genai_prices"} & sys.modules.keys()
provider = nessi.ai.vllm("m", base_url=sys.argv[1], retries=0)
async def inside_a_running_loop():
    return nessi.ai.wait(provider.complete("Hi"))
for work in provider.complete("Hi"), provider.complete("Hi"), inside_a_running_loop():
    print(asyncio.run(work).text)
print(*[event.delta for event in provider.stream("Hi") if event.type == "block_delta"])
assert provider.context_window is None and "genai_prices" not in sys.modules
"""
    async with Server(chat("Hello")) as server:
        command = [sys.executable, "-W", "error", "-c", script, server.url]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "Hello\n" * 4)


async def test_a_redirect_takes_the_key_nowhere():
    async with Server(chat("Hi")) as other, Server(Response([], 307, {"location": other.url})) as server:
        with pytest.raises(ai.ProviderError, match="not followed"):
            await model(server, api_key="key").complete("Hi")
    assert not other.connections


async def test_proxy_variables_are_obeyed(monkeypatch):
    async with Server(chat("direct")) as server, Server(chat("proxied")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:secret@"))
        assert (await model(server).complete("Hi")).text == "proxied"
        assert proxy.requests[0].path == f"{server.url}/chat/completions"
        assert (
            proxy.requests[0].headers["proxy-authorization"].endswith(base64.b64encode(b"me:secret").decode())
        )
        assert (await model(server, proxy="").complete("Hi")).text == "direct"
        monkeypatch.setenv("NO_PROXY", "example.test,127.0.0.1")
        assert (await model(server).complete("Hi")).text == "direct"
        assert (await model(server, proxy=proxy.url).complete("Hi")).text == "proxied"


async def test_a_default_address_on_this_machine_needs_no_proxy(monkeypatch):
    async with Server(Response([b'{"done":true}\n'], 200, {})) as server, Server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        assert (await ai.ollama("m", retries=0).complete("Hi")).finish_reason == "stop"


@pytest.mark.parametrize(("scheme", "words"), [("http", "through the proxy"), ("socks5", "must be an http")])
async def test_a_failing_proxy_is_named_without_its_password(scheme, words):
    async with Server() as server, Server(Response([], 407, {})) as proxy:
        address = proxy.url.replace("http://", f"{scheme}://me:hunter2@")
        provider = ai.vllm("m", base_url=server.url.replace("http", "https"), proxy=address, retries=0)
        with pytest.raises(ai.ProviderError, match=words) as caught:
            await provider.complete("Hi")
    assert "hunter2" not in caught.value.message


async def test_an_unknown_authority_is_refused_until_ssl_cert_file_names_it(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with Server(chat("Hi"), ssl=context) as server:
        with pytest.raises(ai.ProviderError, match="certificate") as caught:
            await model(server).complete("Hi")
        assert not caught.value.retryable
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert (await model(server).complete("Hi")).text == "Hi"
        await ai.aclose()
