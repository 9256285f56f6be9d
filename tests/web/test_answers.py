"""An answer is used whole, or refused with nothing stored."""

import ipaddress
import json
import operator
import re
from typing import Annotated

import pytest
from pydantic import AfterValidator

import nessi
from nessi import Agent
from nessi.testing import Scripted
from tests.web.harness import Redact, Stream, approval, served

YES = {"status": "resolved", "payload": {"approved": True}}


@pytest.fixture
async def paused(database, refund):
    async with served(
        Agent(Scripted(Scripted.call("refund", order=7), "Done."), tools=[refund]), database
    ) as client:
        [request] = (await client.run("messages", {"input": "Refund 7"}))[-1]["pending"]
        yield client, request


async def refusal(client, path, body):
    store = client.app.store("ada", "c")
    before = await store.load(0)
    async with await client.open("POST", path, body) as response:
        assert response.status in (400, 409)
        assert await store.load(0) == before
        return (await response.json())["error"]


def run_input(request, *entries):
    resume = [{"interruptId": request["callId"], **entry} for entry in entries]
    return {"threadId": "c", "runId": "r", "messages": [], "resume": resume}


@pytest.mark.parametrize(
    "answer",
    [
        {"type": "approval_response", "callId": "c", "approved": True, "upTo": {"euros": 50}},
        {"type": "tool_result", "callId": "c", "result": "Declined.", "is_error": True},
    ],
)
def test_an_answer_with_an_unknown_key_is_not_read(answer):
    with pytest.raises(ValueError, match=f"unknown field `{list(answer)[-1]}`"):
        nessi.from_json(json.dumps(answer), nessi.Answer)


async def test_answers_with_a_part_that_would_be_ignored_are_refused(paused, refunded):
    client, request = paused
    for answers, cause in [
        ([approval(request) | {"editedArgs": {"order": 8}}], "`editedArgs`"),
        ([approval(request) | {"args": {"order": "eight"}}], "order: Input should be a valid integer"),
        ([approval(request), approval(request, False)], "more than one answer"),
    ]:
        assert cause in await refusal(client, "conversations/c/answers", answers)
    assert refunded == []
    await client.run("answers", [approval(request)])
    assert refunded == [7]


async def test_a_resume_with_a_part_that_would_be_ignored_is_refused(paused, refunded):
    client, request = paused
    for entries, cause in [
        ([YES | {"payload": {"approved": True, "editedArgs": {"order": "eight"}}}], "stays open"),
        ([YES | {"payload": {"approved": True, "editedArgs": [8]}}], "as an object"),
        ([YES | {"payload": {"approved": True, "args": {"order": 8}}}], "'args'"),
        ([YES | {"editedArgs": {"order": 8}}], "'editedArgs'"),
        ([YES | {"payload": {"approved": True, "reason": {"order": 8}}}], '"reason" as text'),
        ([YES | {"status": "cancelled"}], "cannot approve"),
        ([{"status": "cancelled"}, YES], "more than one answer"),
        ([YES, YES | {"interruptId": "other"}], "not open"),
    ]:
        assert cause in await refusal(client, "ag-ui", run_input(request, *entries))
    assert refunded == []
    for _ in range(2):  # a request that is sent again is no mistake
        events = await Stream(await client.open("POST", "ag-ui", run_input(request, YES))).rest()
        assert (events[-1]["type"], refunded) == ("RUN_FINISHED", [7])
    too_late = run_input(request, YES | {"payload": {"approved": False}})
    assert "not open" in await refusal(client, "ag-ui", too_late)


async def test_the_reason_of_a_cancelled_interrupt_reaches_the_model(paused):
    client, request = paused
    entry = {"status": "cancelled", "payload": {"reason": "Wrong order."}}
    events = await Stream(await client.open("POST", "ag-ui", run_input(request, entry))).rest()
    [result] = [event for event in events if event["type"] == "TOOL_CALL_RESULT"]
    assert "Wrong order." in result["content"]


@pytest.mark.parametrize(
    ("checker", "told"),
    [
        (ipaddress.IPv4Address, "host: Refused with AddressValueError"),
        (operator.methodcaller("secret_method"), "checking them raised AttributeError"),
    ],
)
async def test_an_edit_is_refused_without_the_words_of_a_library(database, checker, told):
    def known(host):
        return host if host == "here" else checker(f"secret-{host}")

    @nessi.tool(needs_approval=True)
    def restart(host: Annotated[str, AfterValidator(known)]) -> None: ...

    async with served(
        Agent(Scripted(Scripted.call("restart", host="here")), tools=[restart]), database
    ) as client:
        [request] = (await client.run("messages", {"input": "Restart"}))[-1]["pending"]
        edit = approval(request) | {"args": {"host": "there"}}
        error = await refusal(client, "conversations/c/answers", [edit])
        assert told in error and "secret" not in error


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("words", [{"reason": "Card 4111"}, {"args": {"order": 4111}}])
async def test_an_answer_is_not_shown_before_middleware_has_seen_it(database, refund, words, is_nested):
    agent = Agent(
        Scripted(Scripted.call("refund", order=7)), agent_id="clerk", tools=[refund], middleware=[Redact()]
    )
    if is_nested:
        agent = Agent(Scripted(Scripted.call("clerk", task="Pay.")), tools=[agent.as_tool()])
    async with served(agent, database) as client:
        [request] = (await client.run("messages", {"input": "Refund 7"}))[-1]["pending"]
        store, answer = client.app.store("ada", "c"), nessi.ApprovalResponse(request["callId"], True, **words)
        assert await store.push(answer)
        for method, path, body in [
            ("GET", "conversations/c", None),
            ("GET", "conversations/c/events", None),
            ("GET", "ai-sdk/c/messages", None),
            ("POST", "ag-ui", run_input(request)),
        ]:
            async with await client.open(method, path, body) as response:
                text = await response.text()
            assert response.status == 200 and not re.search(r"[ :]4111\b", text), path
        assert (await client.history())["calls"][-1]["state"] == "answered"
        assert (await store.snapshot()).answers == [answer]


async def test_a_resume_may_repeat_an_answer_that_waits_for_middleware(database, refund):
    agent = Agent(Scripted(Scripted.call("refund", order=7)), tools=[refund], middleware=[Redact()])
    async with served(agent, database) as client:
        [request] = (await client.run("messages", {"input": "Refund 7"}))[-1]["pending"]
        await client.app.store("ada", "c").push(nessi.ApprovalResponse(request["callId"], True, "Fine."))
        entry = YES | {"payload": {"approved": True, "reason": "Fine."}}
        assert await client.status("POST", "ag-ui", run_input(request, entry)) == 200
        assert "not open" in await refusal(client, "ag-ui", run_input(request, YES))
