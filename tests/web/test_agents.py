"""Sub-agents, teams, typed output and middleware, on our own routes."""

import asyncio
import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator

import nessi
from nessi import Agent
from nessi.testing import Scripted
from tests.web.harness import Dictated, Redact, approval, eventually, served, text_of

HI = {"input": "Hi"}


@dataclass
class Receipt:
    euros: int


async def test_an_approval_two_levels_down_is_edited_after_a_restart(database, desk, refund, refunded):
    async with served(desk(refund), database) as client:
        end = (await client.run("messages", HI))[-1]
        [request] = end["pending"]
        assert (end["reason"], request["agentId"], len(request["via"])) == ("paused", "clerk", 2)
    async with served(desk(refund), database) as client:
        history = await client.history()
        assert [(call["name"], call["state"]) for call in history["calls"]] == [
            ("billing", "started"),
            ("clerk", "started"),
            ("refund", "asked"),
        ]
        assert history["tools"][request["callId"]]["description"] == "Refund an order."
        wrong = approval(request) | {"args": {"order": "many"}}
        assert await client.status("POST", "conversations/c/answers", [wrong]) == 400
        assert await client.history() == history
        events = await client.run("answers", [approval(request) | {"args": {"order": 8}, "by": "kim"}])
        assert (events[-1]["text"], refunded) == ("Done.", [8])
        history = await client.history()
    [answer] = [each["answer"] for each in history["approvals"]]
    assert (answer["by"], answer["args"]) == ("ada", {"order": 8})
    [billing] = history["loops"][0]["subAgents"][request["via"][0]]
    [clerk] = billing["subAgents"][request["via"][1]]
    assert (billing["agentId"], clerk["agentId"]) == ("billing", "clerk")
    assert clerk["messages"][2]["editedArgs"] == {"order": 8}


async def test_an_invalid_edit_for_a_resolvers_tool_is_reported_in_the_stream(database, refunded):
    def known(order):
        if order != 7:
            raise ValueError("There is no such order.")
        return order

    @nessi.tool(needs_approval=True)
    def refund(order: Annotated[int, AfterValidator(known)]):
        refunded.append(order)

    agent = Agent(Scripted(Scripted.call("refund", order=7)), tools=lambda ctx: [refund])
    async with served(agent, database) as client:
        [request] = (await client.run("messages", HI))[-1]["pending"]
        assert (
            await client.status("POST", "conversations/c/answers", [approval(request) | {"args": {}}]) == 400
        )
        events = await client.run("answers", [approval(request) | {"args": {"order": 8}}])
    assert [event["issue"]["reason"] for event in events if event["type"] == "issue"] == ["invalid_edit"]
    assert ([each["callId"] for each in events[-1]["pending"]], refunded) == ([request["callId"]], [])


async def test_a_tool_that_cannot_start_again_waits_for_its_sub_agents_approval(database, refund, refunded):
    clerk = Agent(Scripted(Scripted.call("refund", order=7), "Paid."), agent_id="clerk", tools=[refund])

    async def settle(ctx: nessi.ToolContext) -> str:
        return (await ctx.run(clerk, "Pay.")).text

    async with served(Agent(Scripted(Scripted.call("settle"), "Done."), tools=[settle]), database) as client:
        stream = await client.stream("messages", HI)
        request = (await stream.until("tool_action_request"))[-1]
        assert (await client.history())["running"]
        await client.run("answers", [approval(request)])
        end = (await stream.rest())[-1]
    assert (end["aggregate"]["turns"][0]["toolCalls"][0]["result"], refunded) == ("Paid.", [7])


async def test_a_reload_gets_a_sub_agents_deltas_joined(database):
    model = Dictated()
    writer = Agent(model, agent_id="writer")
    agent = Agent(Scripted(Scripted.call("writer", task="Write.")), tools=[writer.as_tool()])
    async with served(agent, database) as client:
        stream = await client.stream("messages", HI)
        model.say("one ", "two")
        while (await stream.next()).get("event", {}).get("delta") != "two":
            pass
        events = (await client.history())["live"]["events"]
        inner = [event["event"] for event in events if event["type"] == "sub_agent_event"]
        assert [event["delta"] for event in inner if "delta" in event] == ["one two"]
        stream.drop()


async def test_a_reload_after_a_resume_shows_each_reply_once(database, refund):
    model = Dictated(nessi.ai.ProviderError("Down."), ["First.", Scripted.call("refund", order=7)])
    async with served(Agent(model, tools=[refund]), database) as client:
        await client.run("messages", HI)
        [request] = (await client.run("resume"))[-1]["pending"]
        stream = await client.stream("answers", [approval(request)])
        model.say("Second.")
        await stream.until("block_delta")
        history = await client.history()
        [loop] = history["loops"]
        assert [message["role"] for message in loop["messages"]] == ["user", "assistant", "tool_result"]
        assert (history["live"]["input"], text_of(history["live"]["events"])) == (None, "Second.")
        stream.drop()


async def test_the_history_says_who_speaks_and_has_the_output_but_no_correction(database):
    submit = [Scripted.call("submit_result", euros=euros) for euros in (500, 30)]
    billing = Agent(Scripted(*submit), agent_id="billing")
    triage = Agent(
        Scripted(Scripted.call("transfer_to_billing")), agent_id="triage", team=[billing], output=Receipt
    )
    plain = Agent(Scripted("Soon.", '{"euros": 30}'), output=Receipt)
    async with served(triage, database) as client:
        await client.run("messages", HI)
        history = await client.history()
        speakers = [message["agentId"] for message in history["loops"][0]["messages"] if "agentId" in message]
        assert (history["agentId"], speakers) == ("billing", ["triage", "billing"])
    async with served(plain, database, prefix="plain/") as client:
        assert (await client.run("messages", HI))[-1]["output"] == {"euros": 30}
        assert await client.said() == ["Hi", "Soon.", '{"euros": 30}']
        assert (await client.history())["loops"][0]["output"] == {"euros": 30}


async def test_what_middleware_takes_out_of_input_and_steering_is_never_sent(database):
    model = Dictated()
    async with served(Agent(model, middleware=[Redact()]), database) as client:
        refused = await client.run("messages", {"input": "forbidden"})
        assert refused[-1]["error"]["reason"] == "blocked"
        stream = await client.stream("messages", {"input": "Card 4111"})
        await eventually(lambda: asyncio.sleep(0, model.requests))
        await client.status("POST", "conversations/c/steer", {"text": "Or 4111"})
        during = await client.history()
        assert during["live"]["input"]["content"][0]["text"] == "Card [card]"
        model.say("A", None, "B", end=True)
        shown = [
            refused,
            during,
            await stream.rest(),
            await client.history(),
            await client.get("conversations"),
        ]
        assert await client.said() == ["Card [card]", "A", "Or [card]", "B"]
    assert [text for text in ("forbidden", " 4111") if text in json.dumps(shown)] == []


async def test_vendor_blocks_files_and_citations_pass(database):
    blocks = [
        nessi.VendorBlock("web_search_call", {"query": "kettles"}),
        nessi.Text("See there.", [nessi.Citation("https://example.com/", "Kettles")]),
        nessi.File.from_bytes(b"\x89PNG kettle"),
    ]
    async with served(Agent(Scripted(blocks)), database) as client:
        events = await client.run("messages", HI)
        stored = (await client.history())["loops"][0]["messages"][1]["content"]
        by_url = {"input": [{"type": "file", "url": "https://example.com/a.png"}]}
        assert await client.status("POST", "conversations/c/messages", by_url) == 400
    assert [event["block"] for event in events if event["type"] == "block_end"] == stored
    assert (stored[0]["data"], stored[1]["citations"][0]["title"], stored[2]["mediaType"]) == (
        {"query": "kettles"},
        "Kettles",
        "image/png",
    )


async def test_a_client_tools_request_comes_with_its_description_and_result_type(database):
    @nessi.client_tool
    def postcode() -> str:
        """Ask where the user lives."""

    async with served(Agent(Scripted(Scripted.call("postcode")), tools=[postcode]), database) as client:
        await client.run("messages", HI)
        [tool] = (await client.history())["tools"].values()
    assert (tool["description"], tool["returns"]) == ("Ask where the user lives.", {"type": "string"})


@pytest.mark.parametrize("is_async", [False, True])
async def test_each_user_can_have_an_agent_of_their_own(database, is_async):
    def agent(request, user):
        made = Agent(Scripted(f"Hello {user}."))
        return asyncio.sleep(0, made) if is_async else made

    async with served(agent, database) as client:
        ends = [(await client.run("messages", HI, headers={"x-user": user}))[-1] for user in ("ada", "bob")]
    assert [end["text"] for end in ends] == ["Hello ada.", "Hello bob."]
