import json

import pytest

from nessi import Agent, Tool
from nessi.testing import Scripted
from nessi.web import App
from tests.web.harness import Dictated, approval, by_header, served

HI = {"input": "Hi"}
RUN = {"threadId": "c", "runId": "r", "messages": []}
CHAT = {"id": "c", "messages": [{"id": "u", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]}
ON_A_CONVERSATION = [
    ("GET", "conversations/c", None),
    ("DELETE", "conversations/c", None),
    ("GET", "conversations/c/events", None),
    ("POST", "conversations/c/answers", []),
    ("GET", "conversations/c/state", None),
    ("POST", "conversations/c/resume", None),
    ("POST", "conversations/c/regenerate", None),
    ("POST", "conversations/c/messages", HI | {"replaces": "u"}),
    ("POST", "conversations/c/steer", {"text": "x"}),
    ("POST", "conversations/c/abort", None),
]
ALL = [
    *ON_A_CONVERSATION,
    ("GET", "conversations", None),
    ("POST", "conversations/c/messages", HI),
    ("POST", "ag-ui", RUN),
    ("POST", "ai-sdk", CHAT),
    ("GET", "ai-sdk/c/stream", None),
    ("GET", "ai-sdk/c/messages", None),
    ("GET", "approvals", None),
    ("POST", "markdown", ["a"]),
    ("POST", "approvals/x", {"approved": True}),
]


@pytest.fixture
async def client(database):
    options = {"max_body_bytes": 300_000, "origins": ["https://app.example"]}
    async with served(Agent(Scripted("Hello.", repeat=True)), database, **options) as client:
        yield client


@pytest.mark.parametrize("other", ["bob", "ad", "ada/", "ADA", "ada%2F"])
async def test_another_users_conversation_is_out_of_reach(database, refund, refunded, other):
    model, headers = Scripted(Scripted.call("refund", order=7), "Bob's own."), {"x-user": other}
    async with served(Agent(model, tools=[refund]), database) as client:
        stream = await client.stream("messages", {"input": "Secret", "loopId": "u"})
        [request] = (await stream.rest())[-1]["pending"]
        before = await client.history()
        headers["last-event-id"] = stream.last_id
        for route in [*ON_A_CONVERSATION, ("POST", "conversations/c/answers", [approval(request)])]:
            assert await client.status(*route, headers=headers) == 404, route
        assert await (await client.open("GET", "conversations", headers=headers)).json() == []
        assert "Secret" not in await (await client.open("POST", "ag-ui", RUN, headers=headers)).text()
        await client.run("messages", HI, headers=headers)
        assert [message.text for message in model.requests[-1].messages] == ["Hi"]
        assert (await client.history(), refunded) == (before, [])


async def test_the_other_protocols_reach_only_the_callers_own_conversation(database):
    model, bob = Dictated(), {"headers": {"x-user": "bob"}}

    def agent(request, user):
        return Agent(model if user == "ada" else Scripted("Bob's own."))

    rewind = RUN | {
        "messages": [{"id": "u", "role": "user", "content": "Hi"}],
        "forwardedProps": {"rewind": True},
    }
    async with served(agent, database, may_answer=lambda *_: True) as client:
        stream = await client.stream("messages", {"input": "Secret", "loopId": "u"})
        assert await client.status("GET", "ai-sdk/c/stream", **bob) == 204
        assert await client.get("ai-sdk/c/messages", **bob) == []
        for path, body in [
            ("ai-sdk", CHAT | {"trigger": "regenerate-message"}),
            ("ai-sdk", CHAT | {"messageId": "u"}),
            ("ag-ui", rewind),
        ]:
            assert "Secret" not in await (await client.open("POST", path, body, **bob)).text()
        model.say("Ada's own.", end=True)
        await stream.rest()
        assert await client.said() == ["Secret", "Ada's own."]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-user": ""}, 401),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
    ],
)
async def test_strangers_and_foreign_origins_are_refused_everywhere(client, database, headers, status):
    assert [await client.status(*route, headers=headers) for route in ALL] == [status] * len(ALL)
    assert await database.sessions() == []


async def test_the_own_and_the_listed_origins_are_let_in(client):
    assert (
        await client.status("GET", "conversations", headers={"origin": client.url.removesuffix("/chat/")})
        == 200
    )
    behind_a_proxy = {"origin": "https://public.example", "sec-fetch-site": "same-origin"}
    assert await client.status("GET", "conversations", headers=behind_a_proxy) == 200
    listed = {"origin": "https://app.example", "sec-fetch-site": "cross-site"}
    asking = listed | {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for response in [
        await client.open("OPTIONS", "ag-ui", headers=asking),
        await client.open("POST", "ag-ui", RUN, headers=listed),
    ]:
        assert (response.status, response.headers["access-control-allow-origin"]) == (
            200,
            "https://app.example",
        )
        await response.read()


@pytest.mark.parametrize("path", ["conversations/c/messages", "ag-ui"])
async def test_an_oversized_body_is_refused(client, database, path):
    async def without_a_length():
        for _ in range(4):
            yield b" " * 100_000

    assert await client.status("POST", path, {"input": "x" * 300_000}) == 413
    assert (
        await client.status(
            "POST", path, data=without_a_length(), headers={"content-type": "application/json"}
        )
        == 413
    )
    assert await database.sessions() == []


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("conversations/c/messages", "{", "JSON"),
        ("conversations/c/messages", "[" * 100_000, "JSON"),
        ("conversations/c/messages", '{"input": " "}', "empty"),
        ("conversations/c/messages", '{"input": 1}', "input"),
        ("conversations/c/messages", '{"input": "Hi", "messages": []}', "messages"),
        ("conversations/c/messages", '{"input": "Hi", "loopId": ""}', "loop's id"),
        (
            "conversations/c/messages",
            '{"input": [{"type": "file", "data": "?", "mediaType": "image/png"}]}',
            "base64",
        ),
        ("conversations/a b/messages", '{"input": "Hi"}', "conversation's id"),
        ("ai-sdk", "[" * 100_000, "JSON"),
        ("ai-sdk", '{"id": "c", "messages": []}', "empty"),
        ("ai-sdk", '{"id": "../bob/c", "messages": []}', "conversation's id"),
        (
            "ai-sdk",
            '{"id": "c", "messages": [{"id": "u", "role": "user", "parts": [{"type": "file", "url": "https://example.com/a.png"}]}]}',
            "data URL",
        ),
        ("ag-ui", "[" * 100_000, "JSON"),
        ("ag-ui", '{"threadId": "c"}', "runId"),
        ("ag-ui", '{"threadId": "../bob/c", "runId": "r", "messages": []}', "conversation's id"),
        (
            "ag-ui",
            '{"threadId": "c", "runId": "r", "messages": [], "tools": [{"name": "a b", "description": ""}]}',
            "a b",
        ),
    ],
    ids=lambda value: value[:40],
)
async def test_bad_input_is_told_its_cause(client, database, path, body, cause):
    response = await client.open("POST", path, data=body, headers={"content-type": "application/json"})
    assert response.status == 400
    assert cause in (await response.json())["error"]
    assert await database.sessions() == []


async def test_a_form_cannot_post(client):
    assert await client.status("POST", "conversations/c/messages", data='{"input": "Hi"}') == 415


async def test_loops_requests_and_steering_are_limited(database):
    async def start(id, user):
        async with await client.open(
            "POST", f"conversations/{id}/messages", HI, headers={"x-user": user}
        ) as response:
            return response.status

    async with served(Agent(Dictated()), database, max_loops=4, max_per_user=3) as client:
        assert [await start(id, "ada") for id in "abcd"] == [200, 200, 200, 429]
        assert [await start(id, "bob") for id in "ab"] == [200, 503]
        steered = [await client.status("POST", "conversations/c/steer", {"text": "x"}) for _ in range(33)]
        assert steered == [202] * 32 + [429]
        streams = [await client.stream("events") for _ in range(3)]
        assert await client.status("GET", "conversations") == 429
        for stream in streams:
            stream.drop()


def test_the_application_must_say_who_the_user_is(database):
    agent = Agent(Scripted())
    with pytest.raises(TypeError, match="user"):
        App(agent, database)
    for origins in (["*"], "https://app.example", ["https://app.example/"]):
        with pytest.raises(ValueError, match="origins="):
            App(agent, database, user=by_header, origins=origins)


@pytest.mark.parametrize("option", ["deps", "credits"])
def test_a_value_in_place_of_a_function_is_refused_before_any_request(database, option):
    with pytest.raises(TypeError, match=f"{option}= takes a function"):
        App(Agent(Scripted()), database, user=by_header, **{option: object()})


@pytest.mark.parametrize("prefix", ["", "bot", "web/admin/"])
def test_no_prefix_can_lead_into_another_apps_conversations(database, prefix):
    # Beside "bot2", the user 2ada would be ada. Beside "web/", the user admin would list everybody's.
    with pytest.raises(ValueError, match="prefix="):
        App(Agent(Scripted()), database, user=by_header, prefix=prefix)


async def test_a_broken_file_in_a_result_is_refused_and_the_call_stays_open(database):
    pick = Tool.from_schema({}, name="pick")
    async with served(Agent(Scripted(Scripted.call("pick"), "Done."), tools=[pick]), database) as client:
        [request] = (await client.run("messages", HI))[-1]["pending"]
        file = {"type": "file", "mediaType": "image/png", "data": "!!"}
        answer = {"type": "tool_result", "callId": request["callId"], "result": "x", "files": [file]}
        assert await client.status("POST", "conversations/c/answers", [answer]) == 400
        assert len((await client.history())["pending"]) == 1


async def test_a_result_that_is_too_deep_is_refused_before_any_answer_is_stored(database, refund):
    calls = [Scripted.call("refund", order=7), Scripted.call("pick")]
    agent = Agent(Scripted(calls), tools=[refund, Tool.from_schema({}, name="pick")])
    async with served(agent, database) as client:
        first, second = (await client.run("messages", HI | {"loopId": "u"}))[-1]["pending"]
        id, deep = second["callId"], json.loads("[" * 200 + "]" * 200)
        part = {"type": "tool-pick", "toolCallId": id, "state": "output-available", "output": deep}
        for path, body in {
            "conversations/c/answers": [
                approval(first),
                {"type": "tool_result", "callId": id, "result": deep},
            ],
            "ai-sdk": {"id": "c", "messages": [{"id": "u/assistant", "role": "assistant", "parts": [part]}]},
        }.items():
            assert await client.status("POST", path, body) == 400
        assert len((await client.history())["pending"]) == 2


async def test_an_ag_ui_message_id_is_limited_since_every_event_repeats_it(client, database):
    message = {"id": "x" * 257, "role": "user", "content": "Hi"}
    response = await client.open("POST", "ag-ui", {"threadId": "c", "runId": "r", "messages": [message]})
    assert (response.status, await response.json()) == (
        400,
        {"error": "A message's id is 1 to 256 characters."},
    )
    assert await database.sessions() == []
