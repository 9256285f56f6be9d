"""One clear error for each way a request can fail, retries, and keys that stay secret."""

import asyncio
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from nessi import ai
from tests.support.server import DROP, HANG, Response, Server, chat, chat_delta, document, sse

KEY = "sk-secret-0123456789"
NAMES = ["openai", "anthropic", "gemini", "mistral", "ollama", "openrouter", "vllm", "openai_compatible"]
HTML = {"content-type": "text/html"}


async def failure_of(provider):
    with pytest.raises(ai.ProviderError) as caught:
        await provider.complete("Hi")
    error = caught.value
    assert KEY not in "".join(traceback.format_exception(error)) + repr(error) + repr(provider)
    assert error.__context__ is None
    return error


async def failure(response, name="openai_compatible", **options):
    async with Server(response) as server:
        return await failure_of(
            ai.provider(f"{name}:m", base_url=server.url, api_key=KEY, retries=0, **options)
        )


def error(message, **fields):
    return {"error": {"message": message} | fields}


def gemini_limit(quota):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "34.5s"}]
    return error(
        "You exceeded your current quota, please check your plan and billing details.", details=details
    )


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (429, error("You exceeded your current quota.", code="insufficient_quota"), "quota"),
        (400, error("Your credit balance is too low to access the Anthropic API."), "quota"),
        (402, error("Payment needed"), "quota"),
        (429, gemini_limit("GenerateRequestsPerDayPerProjectPerModel"), "quota"),
        (429, gemini_limit("GenerateRequestsPerMinutePerProjectPerModel"), "rate_limit"),
        (429, error("Too many tokens a minute. Reduce the length of the messages."), "rate_limit"),
        (400, error("Too much.", code="context_length_exceeded"), "context_overflow"),
        (400, error("prompt is too long: 213462 tokens > 200000 maximum"), "context_overflow"),
        (
            400,
            [error("The input token count (1196265) exceeds the maximum number of tokens")],
            "context_overflow",
        ),
        (
            400,
            {"object": "error", "message": "This model's maximum context length is 4096"},
            "context_overflow",
        ),
        (400, error("prompt too long; exceeded max context length by 9 tokens"), "context_overflow"),
        (400, error("However, the model's context length is only 32768 tokens"), "context_overflow"),
        (500, error("Context size has been exceeded."), "context_overflow"),
        (400, error("Range of input length should be [1, 8192]"), "context_overflow"),
        (400, error("Prompt exceeds max length"), "context_overflow"),
        (400, error("Provider returned error", metadata={"raw": "prompt is too long"}), "context_overflow"),
        (
            422,
            {"detail": [{"msg": "Field required", "loc": ["x"], "input": "prompt is too long"}]},
            "bad_request",
        ),
        (400, {"code": "invalid-argument", "error": "Incorrect API key provided."}, "auth"),
        (400, {"message": "Invalid model: x", "type": "invalid_model"}, "not_found"),
        (500, error("Failed to parse tool call arguments as JSON"), "bad_request"),
        (501, error("Not here"), "bad_request"),
        (408, error("Slow"), "server"),
        (529, error("Overloaded", type="overloaded_error"), "server"),
        (503, None, "server"),
    ],
)
async def test_classification(status, body, reason):
    found = await failure(document(body, status))
    assert (found.status, found.reason) == (status, reason)
    assert found.retryable == (reason in ("server", "rate_limit"))
    assert found.context_overflow == (reason == "context_overflow")


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (sse(error("Boom")), "server"),
        (sse(error("Boom", code=429)), "rate_limit"),
        (sse(error("Boom", type="rate_limit_error")), "rate_limit"),
        (sse(error("Boom", type="invalid_request_error")), "bad_request"),
        (sse(error("Boom", code="insufficient_quota")), "quota"),
        (sse(error("Boom", code="context_length_exceeded")), "context_overflow"),
        (sse({"object": "error", "message": "Boom", "code": 400}), "bad_request"),
        (sse({"choices": [error("Boom", code=502) | {"finish_reason": "error"}]}), "server"),
        (sse({"choices": [], "usage": {"prompt_tokens": 1}, "x_groq": {"error": "Boom"}}), "server"),
        (b"event: error\ndata: Boom\n\n", "server"),
        (b'event: error\ndata: {"message": "Boom", "status_code": 400}\n\n', "bad_request"),
        (b'error: {"code": 400, "message": "Boom"}\n\n', "bad_request"),
        (b'{\n  "error": {\n    "code": 503,\n    "message": "Boom"\n  }\n}\n', "server"),
    ],
)
async def test_an_error_inside_a_stream_is_classified_too(frame, reason):
    found = await failure(Response([chat_delta(content="Hi"), frame]))
    assert (found.message, found.reason) == ("openai_compatible:m: Boom", reason)


async def test_a_server_that_gives_up_has_not_refused():
    found = await failure(chat("Hi", finish="insufficient_system_resource"))
    assert found.retryable and "insufficient_system_resource" in found.message


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("response", "reason", "words"),
    [
        (
            document(error("The model `m` does not exist"), 404),
            "not_found",
            "HTTP 404: The model `m` does not",
        ),
        (document(error(f"Incorrect key: {KEY}"), 401), "auth", "HTTP 401: Incorrect key: ***"),
        (document(error(f"Incorrect API key: {KEY}")), "auth", "Incorrect API key: ***"),
        (
            Response([b"<html><title>Log in</title>"], 200, HTML),
            "invalid_response",
            "HTML page instead of JSON (Log in)",
        ),
        (Response([b"<html>"], 502, HTML), "server", "HTTP 502: an HTML page"),
        (Response([b"OK"], 200, {}), "invalid_response", "OK"),
        (document({"status": "ok"}), "invalid_response", '{"status": "ok"}'),
        (Response([]), "truncated", "cut short"),
        (Response([b"\n", 0, DROP]), "truncated", "cut short"),
        (Response([b'{"a": "b'], 200, {"content-type": "application/json"}), "truncated", "cut short"),
        (Response([], 307, {"location": f"/elsewhere?key={KEY}"}), "redirect", "redirected to /elsewhere,"),
    ],
)
async def test_each_failure_names_its_cause(name, response, reason, words):
    found = await failure(response, name)
    assert found.message.startswith(f"{name}:m: ") and words in found.message
    assert found.reason == reason


async def test_server_down():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        found = await failure_of(ai.vllm("m", base_url=f"{url}/v1?key={KEY}", api_key=KEY, retries=0))
    assert url in found.message and "Is the server running?" in found.message
    assert found.retryable


@pytest.mark.parametrize("end", [[], [0, DROP], [b'data: {"choi']])
async def test_half_an_answer_does_not_pass_as_whole(end):
    found = await failure(Response([chat_delta(content="Hi"), *end]))
    assert (found.reason, found.retryable) == ("truncated", True)


FINISH = sse({"choices": [{"finish_reason": "stop"}]})


@pytest.mark.parametrize(
    "end",
    [
        [FINISH],
        [sse("[DONE]")],
        [b"data: [DONE]"],
        [FINISH, 0.05, DROP],
        [sse("[DONE]"), HANG],
        [sse("[DONE]") + sse("Bye")],
    ],
)
async def test_either_end_signal_is_enough(end):
    async with Server(Response([chat_delta(content="Hi"), *end])) as server:
        completion = await ai.vllm("m", base_url=server.url, retries=0).complete("Hi")
    assert (completion.text, completion.finish_reason, completion.usage.estimated) == ("Hi", "stop", True)
    assert completion.usage.input > 0 and completion.usage.output > 0


@pytest.mark.parametrize(
    ("scope", "response"),
    [
        ("first_byte", HANG),
        ("silence", Response([chat_delta(content="Hi"), HANG])),
        ("progress", Response([chat_delta(content="Hi"), *[b": alive\n\n", 0.01] * 3000])),
    ],
)
async def test_each_timeout_names_itself(scope, response):
    found = await failure(response, timeouts=ai.Timeouts(**{scope: 0.1}))
    assert (found.issue.kind, found.issue.scope, found.retryable) == ("timeout", scope, True)


async def test_a_slow_reader_counts_against_no_timeout():
    async with Server(chat("a", 0.05, "b")) as server:
        provider = ai.vllm(
            "m", base_url=server.url, timeouts=ai.Timeouts(silence=0.5, progress=0.5), retries=0
        )
        async with provider.stream("Hi") as events:
            await anext(events)
            await asyncio.sleep(0.7)
            assert [event async for event in events][-1].finish_reason == "stop"


async def test_a_retry_ends_the_blocks_of_its_attempt_and_its_tokens_count():
    async with Server(Response([chat_delta(content="Hel")]), chat("Hello")) as server:
        events = [event async for event in ai.vllm("m", base_url=server.url).stream("Hi")]
    block = ["block_start", "block_delta", "block_end"]
    assert [event.type for event in events] == [*block, "retry", *block, "usage"]
    assert (events[3].attempt, events[3].issue.reason) == (1, "truncated")
    assert events[0].block_id != events[4].block_id
    assert events[-1].usage.input > 10 and events[-1].usage.estimated
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize(
    ("status", "body", "headers", "requests"),
    [
        (503, error("Busy"), {"retry-after": "0"}, 3),
        (429, error("Busy"), {"retry-after": "86400"}, 1),
        (429, error("Pay", code="insufficient_quota"), {"retry-after": "0", "x-should-retry": "true"}, 1),
        (500, error("Never"), {"x-should-retry": "false"}, 1),
        (400, error("Again"), {"x-should-retry": "true", "retry-after": "0"}, 3),
        (400, error("Bad"), {}, 1),
    ],
)
async def test_only_what_may_pass_is_retried(status, body, headers, requests):
    async with Server(document(body, status, headers)) as server:
        await failure_of(ai.vllm("m", base_url=server.url))
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("body", "headers", "least", "most"),
    [
        (None, lambda: {"retry-after": "30"}, 30, 30),
        (None, lambda: {"retry-after": "9", "retry-after-ms": "30500"}, 30.5, 30.5),
        (None, lambda: {"retry-after": formatdate(time.time() + 50, usegmt=True)}, 20, 50),
        (None, lambda: {"retry-after": "soon"}, 0.3, 0.5),
        (gemini_limit("PerMinute"), dict, 34.5, 34.5),
    ],
)
async def test_the_wait_is_the_servers_and_can_be_left(body, headers, least, most):
    async with Server(document(body, 429, headers())) as server:
        async with ai.vllm("m", base_url=server.url).stream("Hi") as events:
            assert least <= (await anext(events)).delay <= most
        assert len(server.requests) == 1


@pytest.mark.parametrize("name", NAMES)
async def test_a_key_is_trimmed_and_travels_in_one_header(name):
    async with Server(document(error("No"), 400)) as server:
        await failure_of(ai.provider(f"{name}:m", base_url=server.url, api_key=f" {KEY}\r\n"))
    [request] = server.requests
    assert [value.split()[-1] for value in request.headers.values() if KEY in value] == [KEY]
    assert KEY not in request.path + request.body.decode()


@pytest.mark.parametrize(
    "options", [{"api_key": f"{KEY}\nX: y"}, {"api_key": f"{KEY}é"}, {"headers": {"a": f"{KEY}\n."}}]
)
async def test_an_illegal_header_is_refused_without_quoting_it(options):
    async with Server() as server:
        assert "does not allow" in (await failure_of(ai.vllm("m", base_url=server.url, **options))).message


async def test_a_gateways_secret_is_masked_and_other_headers_are_not():
    headers = {"X-Gateway-Token": KEY, "X-Feature": "long-feature-name"}
    async with Server(document(error(f"{KEY} may not use long-feature-name"), 403)) as server:
        found = await failure_of(ai.vllm("m", base_url=server.url, headers=headers))
    assert found.message.endswith("*** may not use long-feature-name")


async def test_a_key_in_the_query_of_base_url_is_masked():
    async with Server(lambda request: document(error(f"Cannot POST {request.path}"), 404)) as server:
        found = await failure_of(ai.vllm("m", base_url=f"{server.url}/v1?version=2027-01-01&api-key={KEY}"))
    assert found.message.endswith("?version=2027-01-01&api-key=***")


@pytest.mark.parametrize("name", ["openai", "anthropic", "mistral", "openrouter", "groq", "deepseek", "xai"])
async def test_a_missing_key_is_named_before_anything_is_sent(name, monkeypatch):
    variable = f"{name.upper()}_API_KEY"
    monkeypatch.delenv(variable, raising=False)
    async with Server(document(error("No"), 400)) as server:
        provider = ai.provider(f"{name}:m", base_url=server.url)
        assert variable in (await failure_of(provider)).message
        assert not server.connections
        monkeypatch.setenv(variable, KEY)
        await failure_of(provider)
    assert KEY in str(server.requests[0].headers)


@pytest.mark.parametrize("name", ["openai_compatible", "vllm", "ollama", "lmstudio", "llamacpp"])
async def test_ones_own_server_gets_no_key_from_the_environment(name, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv(f"{name.upper()}_API_KEY", KEY)
    async with Server(document(error("No"), 400)) as server:
        await failure_of(ai.provider(f"{name}:m", base_url=server.url))
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("body", [b"404 page not found\n", b'{"detail":"Not Found"}', b""])
def test_a_404_that_names_nothing_points_to_the_base_url(body):
    error = ai.vendor_error(body, 404)
    assert error.reason == "not_found"
    assert "check base_url for a missing or extra /v1" in error.message
    assert "base_url" not in ai.vendor_error(b'{"error":"model \'m\' not found"}', 404).message
