"""The Vercel AI SDK, as its own chat client sees it. That client validates every chunk."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from yarl import URL

import nessi
from nessi import Agent
from nessi.ai import openai_compatible
from nessi.testing import Scripted
from tests.support.node import package
from tests.support.server import DROP, Response, Server, chat, chat_delta
from tests.web.harness import Dictated, Redact, eventually, process, served

pytestmark = pytest.mark.node

REFUND = Scripted.call("refund", order=7)
PNG = nessi.File.from_bytes(b"\x89PNG kettle")
PNG_PART = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG.data}"}


@nessi.client_tool
def locate() -> str:
    """Find the user."""


@asynccontextmanager
async def official(client):
    script = Path(__file__).with_name("ai_sdk_client.mjs")
    command = "node", script, package("ai"), f"{client.url}ai-sdk"
    async with process(*command, stdin=asyncio.subprocess.PIPE, limit=2**24) as node:

        async def do(method, argument=None, *, until=None, fails=False):
            node.stdin.write(
                json.dumps({"method": method, "argument": argument, "until": until}).encode() + b"\n"
            )
            result = json.loads(await node.stdout.readline())
            assert bool(result.get("error")) == fails, result.get("error")
            return result

        yield do
        node.stdin.close()


def shown(result):
    """Of each message, its texts and its calls' states."""
    return [
        [
            part.get("text") or f"{part['type']} {part['state']}"
            for part in message["parts"]
            if {"text", "state"} & set(part)
        ]
        for message in result["messages"]
    ]


def parts(result, type):
    return [part for part in result["messages"][-1]["parts"] if part["type"] == type]


def approving(result, approved=True):
    [id] = [
        x["approval"]["id"] for x in result["messages"][-1]["parts"] if x.get("state") == "approval-requested"
    ]
    return "addToolApprovalResponse", {"id": id, "approved": approved}


async def assert_a_new_client_gets_the_same(client, result):
    def essentials(result):
        return [
            (
                message["id"],
                message.get("metadata", {}).get("reason"),
                [{k: v for k, v in part.items() if k not in ("id", "approval")} for part in message["parts"]],
            )
            for message in result["messages"]
        ]

    async with official(client) as do:
        assert essentials(await do("load")) == essentials(result)


async def test_text_reasoning_a_server_tool_sources_and_files(database):
    def add(a: int, b: int, ctx: nessi.ToolContext) -> int:
        ctx.progress("adding")
        return a + b

    model = Scripted(
        [nessi.Thinking("Add them."), "One moment.", Scripted.call("add", a=1, b=2)],
        [
            nessi.VendorBlock("search", {"q": "3"}),
            nessi.Text("It is 3.", [nessi.Citation("https://example.com/")]),
            PNG,
        ],
    )
    async with served(Agent(model, tools=[add]), database) as client, official(client) as do:
        result = await do("sendMessage", {"text": "1 + 2?", "files": [PNG_PART]})
        assert shown(result) == [
            ["1 + 2?"],
            ["Add them.", "One moment.", "tool-add output-available", "It is 3."],
        ]
        assert (result["requests"], result["calls"], parts(result, "tool-add")[0]["output"]) == (1, [], 3)
        assert (parts(result, "file"), parts(result, "source-url")[0]["url"]) == (
            [PNG_PART],
            "https://example.com/",
        )
        assert parts(result, "data-vendor")[0]["data"] == {"name": "search", "data": {"q": "3"}}
        assert model.requests[0].messages[0].content[0] == PNG
        await assert_a_new_client_gets_the_same(client, result)


@pytest.mark.parametrize(("approved", "state", "paid"), [(True, "available", [7]), (False, "denied", [])])
async def test_an_approval_across_a_restart(database, refund, refunded, approved, state, paid):
    def note() -> None: ...

    agent = Agent(Scripted(["Sure.", REFUND, Scripted.call("note")], "Done."), tools=[refund, note])
    first = served(agent, database)
    client = await first.__aenter__()
    async with official(client) as do:
        try:
            asked = await do("sendMessage", {"text": "Refund 7"})
        finally:
            await first.__aexit__(None, None, None)
        async with served(agent, database, port=URL(client.url).port):
            result = await do(*approving(asked, approved))
    assert shown(result)[1:] == [
        ["Sure.", f"tool-refund output-{state}", "tool-note output-available", "Done."]
    ]
    assert (refunded, result["requests"]) == (paid, 2)


async def test_an_approval_two_levels_down_is_answered_after_a_reload(database, desk, refund, refunded):
    async with served(desk(refund), database) as client:
        async with official(client) as do:
            asked = await do("sendMessage", {"text": "Hi"})
        assert shown(asked)[1] == ["tool-billing input-available", "tool-refund approval-requested"]
        await assert_a_new_client_gets_the_same(client, asked)
        async with official(client) as do:
            result = await do(*approving(await do("load")))
    assert shown(result)[1:] == [["tool-billing output-available", "tool-refund output-available", "Done."]]
    assert (refunded, result["data"][0]["type"]) == ([7], "data-subAgent")


async def test_a_running_tools_question_is_an_approval(database):
    async def wipe(ctx: nessi.ToolContext) -> bool:
        return await ctx.request_approval("Really?")

    agent = Agent(Scripted(["Wiping.", Scripted.call("wipe")], "Done."), tools=[wipe])
    async with served(agent, database) as client, official(client) as do:
        asked = await do("sendMessage", {"text": "Wipe"})
        assert parts(asked, "tool-wipe")[0]["approval"]["requestReason"] == "Really?"
        result = await do(*approving(asked))
    assert shown(result)[1:] == [["Wiping.", "tool-wipe output-available", "Done."]]
    assert parts(result, "tool-wipe")[0]["output"] is True


async def test_a_client_tool(database):
    model = Scripted(Scripted.call("locate"), "You are in Ulm.")
    async with served(Agent(model, tools=[locate]), database) as client, official(client) as do:
        result = await do("sendMessage", {"text": "Where am I?"})
        assert shown(result)[1:] == [["tool-locate output-available", "You are in Ulm."]]
        assert (result["calls"], result["requests"], model.requests[1].messages[-1].result) == (
            ["locate"],
            2,
            "Ulm",
        )
        await assert_a_new_client_gets_the_same(client, result)


async def test_a_client_tool_behind_an_approval_is_sent_once(database, refund, refunded):
    agent = Agent(Scripted([REFUND, Scripted.call("locate")], "Done."), tools=[refund, locate])
    async with served(agent, database) as client, official(client) as do:
        result = await do(*approving(await do("sendMessage", {"text": "Hi"})))
    assert shown(result)[1] == ["tool-refund output-available", "tool-locate output-available", "Done."]
    assert (refunded, result["calls"], result["requests"]) == ([7], ["locate"], 3)


async def test_an_approvers_request_is_shown_as_waiting(database, managed):
    async with served(Agent(Scripted(REFUND), tools=[managed]), database) as client, official(client) as do:
        await do("sendMessage", {"text": "Refund 7"})
        result = await do("sendMessage", {"text": "Any news?"})
    assert shown(result) == [["Refund 7"], ["tool-refund input-available"], ["Any news?"]]
    assert result["messages"][1]["metadata"]["waitingFor"] == ["manager"]


async def test_an_edited_steering_message_reaches_the_model(database, managed, refunded):
    agent = Agent(Scripted(REFUND, "Done.", "Bye.", "Soon.", "Sooner.", "Now."), tools=[managed])
    rule = {"may_answer": lambda request, user, action: user == "kim"}
    async with served(agent, database, **rule) as client, official(client) as do:
        await do("sendMessage", {"text": "Refund 7"})
        id = (await do("sendMessage", {"text": "Any news?"}))["messages"][2]["id"]
        for _ in range(2):
            await do("sendMessage", {"text": "By card, please", "messageId": id})
        assert (await client.history())["steering"] == ["Any news?", "By card, please"]
        kim = {"headers": {"x-user": "kim"}}
        [entry] = await client.get("approvals", **kim)
        await client.status("POST", f"approvals/{entry['id']}", {"approved": True}, **kim)
        await eventually(client.is_idle)
        await do("sendMessage", {"text": "Thanks"})

        kept = ["Refund 7", "Any news?", "By card, please", "Done."]
        for text, reply in [("When?", "Soon."), ("Any news?", "Sooner.")]:
            result = await do("sendMessage", {"text": text, "messageId": id})
            assert (shown(result)[2:], await client.said()) == ([[text], [reply]], [*kept, text, reply])
        assert shown(await do("regenerate"))[2:] == [["Any news?"], ["Now."]]
        assert await client.said() == [*kept, "Any news?", "Now."]
    assert refunded == [7]


async def test_a_stream_is_resumed_after_a_drop_and_on_another_app(database):
    def note() -> None: ...

    model = Dictated(["First.", Scripted.call("note")])
    agent = Agent(model, tools=[note])
    async with (
        served(agent, database) as one,
        served(agent, database) as two,
        official(one) as dropped,
        official(two) as reloaded,
    ):
        assert (await reloaded("resumeStream"))["messages"] == []
        model.say("one ")
        await dropped("sendMessage", {"text": "Count"}, until="one ")
        one.drop_connections()
        await dropped("wait", fails=True)
        await reloaded("load")
        model.say("two ")
        for do in (dropped, reloaded):
            await do("resumeStream", until="two ")
        model.say("three", end=True)
        for do in (dropped, reloaded):
            assert shown(await do("wait")) == [
                ["Count"],
                ["First.", "tool-note output-available", "one two three"],
            ]


async def test_regenerate_and_edit(database):
    model = Scripted("1", "2", "3", "4", "5", "6")
    async with served(Agent(model, middleware=[Redact()]), database) as client, official(client) as do:
        await do("sendMessage", {"text": "a"})
        await do("sendMessage", {"text": "b"})
        await do("regenerate")
        result = await do("regenerate")
        assert (shown(result), await client.said()) == ([["a"], ["1"], ["b"], ["4"]], ["a", "1", "b", "4"])
        for text, reply in [("A", "5"), ("B", "6")]:
            result = await do("sendMessage", {"text": text, "messageId": result["messages"][0]["id"]})
            assert (shown(result), await client.said()) == ([[text], [reply]], [text, reply])
        await assert_a_new_client_gets_the_same(client, result)


async def test_a_stopped_loop_gives_way_to_the_next_message(database):
    model = Dictated()
    async with served(Agent(model), database) as client, official(client) as do:
        model.say("Half")
        await do("sendMessage", {"text": "a"}, until="Half")
        await do("stop")
        model.unused.append("Whole.")
        assert shown(await do("sendMessage", {"text": "b"})) == [["a"], ["Half"], ["b"], ["Whole."]]
        assert [loop["reason"] for loop in (await client.history())["loops"]] == ["aborted", "stop"]


async def test_steering_and_an_abort_show_in_the_stream(database):
    model = Dictated()
    async with served(Agent(model), database) as client, official(client) as do:
        model.say("one")
        await do("sendMessage", {"text": "Count"}, until="one")
        await client.status("POST", "conversations/c/steer", {"text": "In German"})
        model.say(None, "eins")
        await do("wait", until="eins")
        await client.status("POST", "conversations/c/abort")
        result = await do("wait")
        assert parts(result, "steering-message")[0]["parts"][0]["text"] == "In German"
        await assert_a_new_client_gets_the_same(client, result)


async def test_a_typed_answer_comes_as_it_forms(database):
    @dataclass
    class Note:
        text: str

    async with (
        served(Agent(Scripted('{"text": "one two"}'), output=Note), database) as client,
        official(client) as do,
    ):
        assert [part["data"] for part in parts(await do("sendMessage", {"text": "Hi"}), "data-output")] == [
            {"text": "one two"}
        ]
    model = Dictated()
    async with served(Agent(model, output=Note), database) as client, official(client) as do:
        model.say('{"text": "one')
        assert parts(await do("sendMessage", {"text": "Hi"}, until='{"text":"one"}'), "data-output")


async def test_the_text_of_a_failed_attempt_is_taken_back(database):
    async with Server(Response([0.2, chat_delta(content="Wrong"), 0.2, DROP]), chat("Right.")) as model:
        agent = Agent(openai_compatible("m", base_url=model.url))
        async with served(agent, database) as client, official(client) as do:
            assert shown(await do("sendMessage", {"text": "Hi"})) == [["Hi"], ["Right."]]
        await nessi.aclose()


async def test_a_failure_is_an_error_and_the_chat_goes_on(database):
    model = Scripted(nessi.ai.ProviderError("The model is down."), "Back.")
    async with served(Agent(model, middleware=[Redact()]), database) as client, official(client) as do:
        assert (await do("sendMessage", {"text": "forbidden"}, fails=True))["error"].endswith("not allowed.")
        assert (await do("sendMessage", {"text": "Hi"}, fails=True))["error"] == "The model is down."
        assert shown(await do("regenerate"))[-1] == ["Back."]
        assert await client.said() == ["Hi", "Back."]


async def test_a_client_far_behind_gets_each_character_once(database):
    model, words = Dictated(), [f"{number:0999} " for number in range(12_000)]
    body = {"id": "c", "messages": [{"id": "u", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]}
    async with served(Agent(model), database) as client:
        response = await client.open("POST", "ai-sdk", body)
        model.say(*words, end=True)
        await eventually(client.is_idle)
        *chunks, last = [
            line.removeprefix("data: ") for line in (await response.text()).split("\n\n") if line
        ]
    assert ("".join(json.loads(chunk).get("delta", "") for chunk in chunks), last) == (
        "".join(words),
        "[DONE]",
    )


async def test_regenerating_after_steering_keeps_it_and_the_approved_call(database, managed, refunded):
    agent = Agent(Scripted(REFUND, "Done.", "Paid.", "Sent."), tools=[managed])
    rule, kim = {"may_answer": lambda request, user, action: user == "kim"}, {"headers": {"x-user": "kim"}}
    async with served(agent, database, **rule) as client, official(client) as do:
        await do("sendMessage", {"text": "Refund 7"})
        await do("sendMessage", {"text": "By card"})
        [entry] = await client.get("approvals", **kim)
        await do("regenerate")
        assert (await client.history())["steering"] == ["By card"]
        assert await client.status("POST", f"approvals/{entry['id']}", {"approved": True}, **kim) == 204
        await eventually(client.is_idle)
        for reply in ("Paid.", "Sent."):
            assert shown(await do("regenerate"))[2:] == [["By card"], [reply]]
            assert await client.said() == ["Refund 7", "By card", "Done.", "By card", reply]
    assert refunded == [7]


class Shout(nessi.Middleware):
    def input(self, ctx, message):
        return nessi.UserMessage(message.text.upper())


@pytest.mark.parametrize("middleware", [[], [Shout()]])
async def test_an_edit_that_is_sent_twice_does_not_abort_its_own_loop(database, middleware):
    model = Dictated("1")
    async with served(Agent(model, middleware=middleware), database) as client, official(client) as do:
        id = (await do("sendMessage", {"text": "a"}))["messages"][0]["id"]
        model.say("one ")
        edited = await do("sendMessage", {"text": "b", "messageId": id}, until="one ")
        body = {"id": "c", "messages": edited["messages"][:1], "messageId": id}
        async with await client.open("POST", "ai-sdk", body) as again:
            model.say("two", end=True)
            await again.read()
        assert shown(await do("wait")) == [["b"], ["one two"]]


async def test_an_imported_message_cannot_be_rewound(database):
    agent, store = Agent(Scripted("1", "2")), database.session("elsewhere")
    await agent.run("a", store=store)
    async with served(agent, database) as client, official(client) as do:
        await client.app.store("ada", "c").import_messages(await store.messages())
        id = (await do("load"))["messages"][0]["id"]
        for request in [("regenerate", None), ("sendMessage", {"text": "b", "messageId": id})]:
            assert "imported" in (await do(*request, fails=True))["error"]
        async with official(client) as reloaded:
            assert shown(await reloaded("load")) == [["a"], ["1"]]
