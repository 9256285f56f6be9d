"""Key functions, and signing in to AWS and Google against token servers on loopback."""

import asyncio
import base64
import itertools
import json
import logging
import sys
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

import nessi
from nessi import ai
from tests.support.clouds import converse_stream, isolate, signer_of
from tests.support.protocols import WEATHER, claude_stream, gemini_stream, openai_stream, openai_text
from tests.support.server import HANG, Response, Server, chat, document

NOVA, GEMINI, CLAUDE = "us.amazon.nova-2-lite-v1:0", "gemini-2.5-flash", "claude-haiku-4-5@20251001"
CONVERSED, GENERATED = converse_stream({"text": "OK"}), gemini_stream({"text": "OK"})
MESSAGED = claude_stream({"type": "text", "text": "OK"})
SECRETS = {"AKIDONE": "first/secret+key", "AKIDTWO": "second/secret+key"}
PRIVATE_KEY = rsa.generate_private_key(65537, 2048)


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


def quoting(request):
    return document({"message": f"Refused: {request.headers}"}, 403)


@pytest.mark.parametrize("style", ["sync", "async", "returns a coroutine"])
@pytest.mark.parametrize(
    ("spec", "response", "header", "prefix"),
    [
        ("azure:gpt-4.1", chat("OK"), "authorization", "Bearer "),
        ("azure:gpt-5.2", openai_stream(openai_text("OK")), "authorization", "Bearer "),
        ("anthropic:claude-haiku-4-5", MESSAGED, "x-api-key", ""),
        (f"gemini:{GEMINI}", GENERATED, "x-goog-api-key", ""),
        (f"vertex:{GEMINI}", GENERATED, "authorization", "Bearer "),
        (f"bedrock:{NOVA}", CONVERSED, "authorization", "Bearer "),
    ],
)
async def test_a_key_function_is_called_for_each_request(spec, response, header, prefix, style):
    numbers = itertools.count()

    async def later():
        return f"token-{next(numbers)}"

    key = {"sync": lambda: f"token-{next(numbers)}\n", "async": later, "returns a coroutine": lambda: later()}
    async with Server(document({}, 500, {"retry-after": "0"}), response) as server:
        provider = ai.provider(spec, base_url=server.url, api_key=key[style])
        assert [(await provider.complete("Hi")).text for _ in range(2)] == ["OK", "OK"]
    assert [each.headers[header] for each in server.requests] == [f"{prefix}token-{n}" for n in range(3)]


async def test_transcription_takes_a_key_function():
    async with Server(document({"text": "Hi"}), quoting) as server:
        speech = ai.openai_compatible_transcription("m", base_url=server.url, api_key=lambda: "spoken-secret")
        assert (await speech.transcribe(b"audio")).text == "Hi"
        with pytest.raises(ai.ProviderError, match=r"Bearer \*\*\*"):
            await speech.transcribe(b"audio")
    assert server.requests[0].headers["authorization"] == "Bearer spoken-secret"


async def test_a_slow_key_function_leaves_the_event_loop_free():
    loop, has_turned = asyncio.get_running_loop(), threading.Event()

    def key():
        loop.call_soon_threadsafe(has_turned.set)
        return "free" if has_turned.wait(10) else "blocked"

    async with Server(chat("OK")) as server:
        await ai.openai_compatible("m", base_url=server.url, api_key=key).complete("Hi")
    assert server.requests[0].headers["authorization"] == "Bearer free"


async def test_each_of_many_requests_at_once_has_its_own_key_masked():
    numbers = itertools.count()
    async with Server(quoting) as server:
        provider = ai.openai_compatible(
            "m", base_url=server.url, api_key=lambda: f"secret-{next(numbers):04}"
        )
        errors = await asyncio.gather(*(provider.complete("Hi") for _ in range(100)), return_exceptions=True)
    assert all("Bearer ***" in error.message and "secret-" not in error.message for error in errors)


def sealed():
    raise RuntimeError("the vault refused the password secret-word")


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (sealed, "raised RuntimeError"),
        (lambda: None, "returned NoneType"),
        (lambda: b"secret-bytes", "returned bytes"),
        (lambda: " ", "returned an empty string"),
        (lambda: "secret\r\nx: y", "a character that HTTP does not allow"),
    ],
)
async def test_a_key_function_that_fails_is_named_and_nothing_is_sent(key, words):
    async with Server(chat("OK")) as server:
        with pytest.raises(ai.ProviderError, match=words) as caught:
            await ai.openai_compatible("m", base_url=server.url, api_key=key).complete("Hi")
    error = caught.value
    assert (error.reason, error.__context__, server.requests) == ("auth", None, [])
    assert "secret" not in error.message


async def test_a_key_function_that_never_returns_times_out():
    options = {"api_key": asyncio.Event().wait, "timeouts": ai.Timeouts(first_byte=0.01), "retries": 0}
    async with Server(chat("OK")) as server:
        with pytest.raises(ai.ProviderError, match="no credentials after"):
            await ai.openai_compatible("m", base_url=server.url, **options).complete("Hi")


def test_a_key_of_another_type_is_refused_at_once():
    with pytest.raises(TypeError, match="a string or a function"):
        ai.anthropic("m", api_key=b"key")


# AWS


def write_profile(folder, key, token="session-token-1"):
    text = f"aws_access_key_id={key}\naws_secret_access_key={SECRETS[key]}\naws_session_token={token}"
    (folder / "AWS_SHARED_CREDENTIALS_FILE").write_text(f"[default]\n{text}\n")


@pytest.mark.parametrize(
    "model", [NOVA, "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.x-v1:0"]
)
@pytest.mark.parametrize("suffix", ["", "/gateway?team=a%20b"])
async def test_requests_to_bedrock_are_signed(model, suffix, tmp_path):
    write_profile(tmp_path, "AKIDONE")
    history = [ai.UserMessage("Köln " * 9000), ai.AssistantMessage([ai.Text("So.")])] * 5
    async with Server(CONVERSED) as server:
        headers = {"X-Amz-Team": "shop"}
        provider = ai.bedrock(model, region="eu-west-1", base_url=server.url + suffix, headers=headers)
        await provider.complete([*history, ai.UserMessage("Hi")])
    (request,) = server.requests
    assert signer_of(request, SECRETS) == ("AKIDONE", "eu-west-1")
    assert request.headers["x-amz-security-token"] == "session-token-1" and "-v1%3A0/converse" in request.path
    request.body += b" "
    with pytest.raises(AssertionError):
        signer_of(request, SECRETS)


async def test_a_bedrock_key_in_the_environment_needs_no_signature(monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key")
    async with Server(CONVERSED) as server:
        await ai.bedrock(NOVA, base_url=server.url).complete("Hi")
    assert server.requests[0].headers["authorization"] == "Bearer bedrock-key"


async def test_missing_aws_credentials_are_named_and_found_once_they_are_there(tmp_path):
    async with Server(CONVERSED) as server:
        provider = ai.bedrock(NOVA, region="us-east-1", base_url=server.url)
        with pytest.raises(ai.ProviderError, match="no AWS credentials"):
            await provider.complete("Hi")
        write_profile(tmp_path, "AKIDONE")
        await provider.complete("Hi")
    assert len(server.requests) == 1


async def test_expired_credentials_in_a_file_are_read_again(tmp_path):
    write_profile(tmp_path, "AKIDONE")
    expired = document({"message": "The security token included in the request is expired"}, 403)
    async with Server(CONVERSED, expired, CONVERSED) as server:
        provider = ai.bedrock(NOVA, region="us-east-1", base_url=server.url, retries=0)
        await provider.complete("Hi")
        write_profile(tmp_path, "AKIDTWO")
        await provider.complete("Hi")
    assert [signer_of(each, SECRETS)[0] for each in server.requests] == ["AKIDONE", "AKIDONE", "AKIDTWO"]


def role(key, minutes):
    ends = (datetime.now(UTC) + timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")
    fields = {
        "AccessKeyId": key,
        "SecretAccessKey": SECRETS[key],
        "SessionToken": "role-token",
        "Expiration": ends,
    }
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    result = f"<AssumeRoleWithWebIdentityResult><Credentials>{inner}</Credentials></AssumeRoleWithWebIdentityResult>"
    return Response([f"<Response>{result}</Response>".encode()], headers={"content-type": "text/xml"})


async def test_a_role_is_assumed_again_when_it_runs_out_and_no_log_or_event_tells(
    monkeypatch, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "identity").write_text("identity-token")
    # These servers share the test's event loop, so a sign-in that blocked it would never end.
    async with (
        Server(role("AKIDONE", 5), role("AKIDTWO", 60)) as sts,
        Server(CONVERSED, CONVERSED, quoting) as server,
    ):
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/shop")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "identity"))
        provider = ai.bedrock(NOVA, region="us-east-1", base_url=server.url)
        events = [event for _ in range(3) async for event in provider.stream("Hi")]
    assert [signer_of(each, SECRETS)[0] for each in server.requests] == ["AKIDONE", "AKIDTWO", "AKIDTWO"]
    assert len(sts.requests) == 2 and "Refused" in events[-1].issue.message
    told = ai.to_json(events) + caplog.text
    assert not [each for each in (*SECRETS.values(), "role-token", "identity-token") if each in told]


# Google


class TokenServer(Server):
    """Gives numbered tokens to a service account whose assertion it can verify."""

    def __init__(self, folder, *lifetimes, project="shop"):
        super().__init__(*(each if not isinstance(each, int) else self.grant(each) for each in lifetimes))
        self.file, self.project = folder / "GOOGLE_APPLICATION_CREDENTIALS", project

    async def __aenter__(self):
        await super().__aenter__()
        pem = PRIVATE_KEY.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        account = {"type": "service_account", "client_email": "a@example.com", "private_key": pem.decode()}
        self.file.write_text(json.dumps(account | {"project_id": self.project, "token_uri": self.url}))
        return self

    def grant(self, seconds):
        def answer(request):
            signed, _, signature = parse_qs(request.body.decode())["assertion"][0].rpartition(".")
            PRIVATE_KEY.public_key().verify(
                base64.urlsafe_b64decode(signature + "=="),
                signed.encode(),
                padding.PKCS1v15(),
                hashes.SHA256(),
            )
            assert b"auth/cloud-platform" in base64.urlsafe_b64decode(signed.split(".")[1] + "==")
            return document({"access_token": f"access-token-{len(self.requests)}", "expires_in": seconds})

        return answer


def tokens(server):
    return [
        int(each.headers["authorization"].removeprefix("Bearer access-token-")) for each in server.requests
    ]


@pytest.mark.parametrize(
    ("model", "call", "answer", "path"),
    [
        (
            GEMINI,
            gemini_stream({"functionCall": {"name": "weather", "args": {}}}),
            GENERATED,
            f"/v1beta1/projects/shop/locations/global/publishers/google/models/{GEMINI}:streamGenerateContent?alt=sse",
        ),
        (
            CLAUDE,
            claude_stream({"type": "tool_use", "id": "t1", "name": "weather", "input": {}}),
            MESSAGED,
            f"/v1/projects/shop/locations/global/publishers/anthropic/models/{CLAUDE}:streamRawPredict",
        ),
    ],
    ids=["gemini", "claude"],
)
async def test_a_token_expires_in_the_middle_of_a_conversation(
    model, call, answer, path, tmp_path, monkeypatch
):
    @nessi.tool
    def weather() -> str:
        """Tell the weather."""
        return "sunny"

    async with TokenServer(tmp_path, 1, 3600), Server(call, call, answer) as server:
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
        agent = nessi.Agent(ai.provider(f"vertex:{model}", base_url=server.url), tools=[weather])
        assert (await agent.run("Hi")).text == "OK"
    assert tokens(server) == [1, 2, 2] and {each.path for each in server.requests} == {path}


async def test_requests_at_once_share_one_token_and_one_renewal_after_it_is_revoked(tmp_path):
    revoked = set()

    def answer(request):
        return (
            document({"error": "revoked"}, 401) if request.headers["authorization"] in revoked else GENERATED
        )

    async with TokenServer(tmp_path, 3600) as google, Server(answer) as server:
        provider = ai.vertex(GEMINI, base_url=server.url, retries=0)
        for renewals in 1, 2:
            await asyncio.gather(*(provider.complete("Hi") for _ in range(30)))
            assert len(google.requests) == renewals
            revoked.add(f"Bearer access-token-{renewals}")
        revoked.add("Bearer access-token-3")
        with pytest.raises(ai.ProviderError, match="HTTP 401"):
            await provider.complete("Hi")


async def test_a_request_that_is_cancelled_does_not_end_the_renewal_of_others(tmp_path):
    async with TokenServer(tmp_path, 3600), Server(GENERATED) as server:
        provider = ai.vertex(GEMINI, base_url=server.url)
        first, second = (asyncio.create_task(provider.complete("Hi")) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        assert (await second).text == "OK"


async def test_no_google_token_reaches_an_event_or_a_log(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "google")

    def refusal(request):
        return document({"error": "invalid_grant", "error_description": request.body.decode()}, 400)

    async with TokenServer(tmp_path, 1, refusal), Server(quoting) as server:
        provider = ai.vertex(GEMINI, project="shop", base_url=server.url)
        events = [event for _ in range(2) async for event in provider.stream("Hi")]
    refused, failed = (event.issue for event in events if event.type == "issue")
    assert "Bearer ***" in refused.message and "invalid_grant" in failed.message and failed.reason == "auth"
    told = ai.to_json(events) + repr([vars(record) for record in caplog.records])
    assert "access-token" not in told and "eyJ" not in told


async def test_a_token_server_that_hangs_times_out(tmp_path):
    async with TokenServer(tmp_path, HANG), Server(GENERATED) as server:
        provider = ai.vertex(GEMINI, base_url=server.url, timeouts=ai.Timeouts(first_byte=0.3), retries=0)
        with pytest.raises(ai.ProviderError, match="no credentials after"):
            await provider.complete("Hi")


async def test_missing_google_credentials_and_a_missing_project_are_named(tmp_path):
    async with Server(GENERATED) as server:
        provider = ai.vertex(GEMINI, base_url=server.url)
        with pytest.raises(ai.ProviderError, match=r"cannot sign in: .*not found"):
            await provider.complete("Hi")
        async with TokenServer(tmp_path, 3600, project=None):
            with pytest.raises(ai.ProviderError, match="no project"):
                await provider.complete("Hi")


async def test_a_google_api_key_needs_no_project():
    async with Server(GENERATED) as server:
        await ai.vertex(GEMINI, base_url=server.url, api_key="AQ.express").complete("Hi")
    (request,) = server.requests
    assert request.headers["x-goog-api-key"] == "AQ.express" and "authorization" not in request.headers
    assert request.path.startswith(f"/v1beta1/publishers/google/models/{GEMINI}:")


async def test_claude_on_vertex_is_cached_up_to_the_last_block():
    async with Server(MESSAGED) as server:
        provider = ai.vertex(CLAUDE, project="shop", base_url=server.url, api_key="token")
        await provider.complete("Hi", tools=[WEATHER])
    body, mark = server.requests[0].json, {"type": "ephemeral"}
    assert body["messages"][0]["content"] == [{"type": "text", "text": "Hi", "cache_control": mark}]
    assert body["tools"][0]["cache_control"] == mark


@pytest.mark.parametrize(
    ("spec", "response"), [(f"bedrock:{NOVA}", CONVERSED), (f"vertex:{GEMINI}", GENERATED)]
)
async def test_the_command_line_signs_in(spec, response, tmp_path, monkeypatch):
    write_profile(tmp_path, "AKIDONE")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("HOME", str(tmp_path))
    async with TokenServer(tmp_path, 3600), Server(response) as server:
        command = "-m", "nessi", "chat", "--model", spec, "--base-url", server.url
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=tmp_path, **pipes)
        output, _ = await process.communicate(b"Hi\n")
    assert (process.returncode, output.strip()) == (0, b"OK") and server.requests[0].headers["authorization"]


@pytest.mark.parametrize(
    ("location", "host"),
    [(None, "aiplatform"), ("eu", "aiplatform.eu.rep"), ("europe-west4", "europe-west4-aiplatform")],
)
def test_vertex_has_an_address_for_each_location(location, host):
    assert ai.vertex(GEMINI, location=location).base_url == f"https://{host}.googleapis.com"
