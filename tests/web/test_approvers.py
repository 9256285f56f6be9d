"""Requests that somebody other than the conversation's owner must answer."""

import asyncio
import base64
import json

import pytest

import nessi
from nessi import Agent
from nessi.testing import Scripted
from tests.web.harness import Stream, approval, eventually, served

HI = {"input": "My secret kettle broke."}
KIM, BOB = {"headers": {"x-user": "kim"}}, {"headers": {"x-user": "bob"}}
YES = {"approved": True}
REFUND = Scripted.call("refund", order=7)


def kim_manages_ada(request, user, action):
    return (user, action.approver, action.owner) == ("kim", "manager", "ada")


async def inbox(client):
    return [f"approvals/{entry['id']}" for entry in await client.get("approvals", **KIM)]


async def test_a_manager_sees_only_the_request_and_lowers_it(database, desk, managed, refunded):
    async with served(desk(managed), database) as client:
        await client.run("messages", HI)
        await client.run("messages", HI, **BOB)
    async with served(desk(managed), database, may_answer=kim_manages_ada) as client:
        [entry] = await client.get("approvals", **KIM)
        assert (entry["owner"], entry["request"]["args"]) == ("ada", {"order": 7})
        assert "secret" not in json.dumps(entry)
        path = f"approvals/{entry['id']}"
        assert await client.status("POST", path, YES | {"args": {"order": "x"}}, **KIM) == 400
        assert await client.status("POST", path, YES | {"by": "boss"}, **KIM) == 400
        assert await client.status("POST", path, YES | {"args": {"order": 5}}, **KIM) == 204
        assert await inbox(client) == []
        assert await client.status("POST", path, YES, **KIM) == 409
        await eventually(client.is_idle)
        assert (refunded, (await client.said())[-1]) == ([5], "Done.")
        assert [each.answer.by for each in await client.app.store("ada", "c").approvals()] == ["kim"]
        assert await client.status("GET", "conversations/c", **KIM) == 404


@pytest.mark.parametrize("may_answer", [None, kim_manages_ada])
@pytest.mark.parametrize("approved", [True, False])
async def test_nobody_else_may_answer_on_any_route(database, managed, refunded, may_answer, approved):
    agent = Agent(Scripted(REFUND), tools=[managed])
    async with served(agent, database, may_answer=kim_manages_ada) as client:
        [request] = (await client.run("messages", HI | {"loopId": "u"}))[-1]["pending"]
        [path] = await inbox(client)
    id, verdict = request["callId"], {"approved": approved}
    part = {"type": "tool-refund", "state": "approval-responded", "approval": {"id": id, **verdict}}
    resume = [{"interruptId": id, "status": "resolved", "payload": verdict}]
    async with served(agent, database, may_answer=may_answer) as client:
        before = await client.history()
        for route, body in {
            path: verdict,
            "conversations/c/answers": [approval(request, approved)],
            "ag-ui": {"threadId": "c", "runId": "r", "messages": [], "resume": resume},
            "ai-sdk": {"id": "c", "messages": [{"id": "u/assistant", "role": "assistant", "parts": [part]}]},
        }.items():
            assert await client.status("POST", route, body) == 403, route
        assert await client.status("POST", path, verdict, **BOB) == 403
        assert [await client.get("approvals"), await client.get("approvals", **BOB)] == [[], []]
        assert (await client.history(), before["answerable"], refunded) == (before, [], [])


async def test_a_request_without_an_approver_is_only_its_owners(database, refund):
    agent = Agent(Scripted(REFUND), tools=[refund])
    async with served(agent, database, may_answer=lambda *_: True) as client:
        [request] = (await client.run("messages", HI))[-1]["pending"]
        assert await inbox(client) == []
        assert await client.status("POST", "approvals/nonsense", YES, **KIM) == 404
        assert (await client.history())["answerable"] == [request["callId"]]


async def test_the_loop_goes_on_as_its_owner(database):
    @nessi.tool(needs_approval=True, approver="manager")
    def whoami(ctx: nessi.ToolContext) -> list:
        return ctx.deps

    def agent(request, user):
        return Agent(
            Scripted(lambda r: f"Bye {user}." if r.messages[1:] else Scripted.call("whoami")), tools=[whoami]
        )

    def deps(request, user):
        return [user, list(request.headers), request.cookies]

    async with served(agent, database, deps=deps, may_answer=kim_manages_ada) as client:
        await client.run("messages", HI)
        credentials = {"x-user": "kim", "authorization": "Bearer kims", "cookie": "session=kims"}
        await client.status("POST", *await inbox(client), YES, headers=credentials)
        await eventually(client.is_idle)
        *_, result, reply = await client.app.store("ada", "c").messages()
    assert (result.result, reply.text) == (["ada", ["host"], {}], "Bye ada.")


NEWS = {"id": "u2", "role": "user", "content": "Any news?", "parts": [{"type": "text", "text": "Any news?"}]}
asking_for_news = pytest.mark.parametrize(
    ("path", "body"),
    [
        ("conversations/c/messages", {"input": "Any news?", "loopId": "u2"}),
        ("ag-ui", {"threadId": "c", "runId": "r", "messages": [NEWS]}),
        ("ai-sdk", {"id": "c", "messages": [NEWS]}),
    ],
)


@asking_for_news
async def test_the_owners_message_waits_as_steering_after_an_error(database, managed, refunded, path, body):
    failures = []

    def tools(ctx):
        if failures:
            raise failures[0]
        return [managed]

    agent = Agent(Scripted(REFUND, "Done."), tools=tools)
    async with served(agent, database, may_answer=kim_manages_ada) as client:
        await client.run("messages", HI)
        [request] = await inbox(client)
        failures.append(OSError("The catalogue is down."))
        assert (await client.run("resume"))[-1]["reason"] == "error"
        refused = await client.open("POST", path, body)
        assert (refused.status, "resolver failed" in await refused.text()) == (503, True)
        failures.clear()
        assert await client.status("POST", path, body) == 200
        assert ((await client.history())["steering"], await inbox(client)) == (["Any news?"], [request])
        assert await client.status("POST", request, YES, **KIM) == 204
        await eventually(client.is_idle)
        assert (refunded, await client.said()) == ([7], [HI["input"], "Any news?", "Done."])


@asking_for_news
async def test_the_owners_message_waits_as_steering(database, managed, refunded, path, body):
    agent = Agent(Scripted(REFUND, "Done."), tools=[managed])
    async with served(agent, database, may_answer=kim_manages_ada) as client:
        await client.run("messages", HI)
        [request] = await inbox(client)
        assert [await client.status("POST", path, body) for _ in range(2)] == [200, 200]
        assert (await client.history())["steering"] == ["Any news?"]
        assert await client.status("POST", request, YES, **KIM) == 204
        await eventually(client.is_idle)
        assert await client.status("POST", path, body) == 200
        assert (refunded, await client.said()) == ([7], [HI["input"], "Any news?", "Done."])


async def test_an_answer_does_not_fit_another_request_with_the_same_call_id(database, managed, refunded):
    calls = [nessi.ToolCall("call_0", "refund", {"order": order}) for order in (5, 500)]
    async with served(
        Agent(Scripted(*calls), tools=[managed]), database, may_answer=kim_manages_ada
    ) as client:
        await client.run("messages", HI | {"loopId": "u"})
        [shown] = await inbox(client)
        await client.status("DELETE", "conversations/c")
        await client.run("messages", HI | {"loopId": "u"})
        assert (await client.status("POST", shown, YES, **KIM), refunded) == (409, [])


async def test_an_approver_hears_of_an_invalid_edit_that_only_the_loop_can_check(database, managed, refunded):
    agent = Agent(Scripted(REFUND, "Done."), tools=lambda ctx: [managed])
    async with served(agent, database, may_answer=kim_manages_ada) as client:
        await client.run("messages", HI)
        [path] = await inbox(client)
        response = await client.open("POST", path, YES | {"args": {}}, **KIM)
        assert (response.status, "stays open" in await response.text()) == (400, True)
        assert await client.status("POST", path, YES | {"args": {"order": 5}}, **KIM) == 204
        assert refunded == [5]


async def test_over_ag_ui_an_approvers_request_is_no_interrupt(database, managed):
    run = {"threadId": "c", "runId": "r", "messages": [{"id": "u", "role": "user", "content": "Hi"}]}
    async with served(Agent(Scripted(REFUND), tools=[managed]), database) as client:
        *_, waiting, end = await Stream(await client.open("POST", "ag-ui", run)).rest()
    assert (waiting["value"]["approver"], end["outcome"]) == ("manager", {"type": "success"})


async def test_an_id_that_names_no_possible_owner_is_unknown(database):
    id = base64.urlsafe_b64encode(json.dumps(["漢" * 400, "c", "x"]).encode()).decode()
    async with served(Agent(Scripted()), database, may_answer=kim_manages_ada) as client:
        assert await client.status("POST", f"approvals/{id}", YES, **KIM) == 404


async def test_the_owner_cannot_answer_before_the_request_is_made(database, managed, refunded):
    async def early() -> int:
        return await client.status("POST", "conversations/c/answers", [approval({"callId": "pay"})])

    calls = [Scripted.call("early"), nessi.ToolCall("pay", "refund", {"order": 7})]
    async with served(Agent(Scripted(calls), tools=[early, managed]), database) as client:
        [request] = (await client.run("messages", HI))[-1]["pending"]
        *_, result = await client.app.store("ada", "c").messages()
    assert (result.result, request["callId"], refunded) == (409, "pay", [])


@pytest.mark.parametrize(("action", "body"), [("regenerate", None), ("messages", HI | {"replaces": "u"})])
async def test_a_loop_that_paid_needs_a_new_approval_when_it_is_redone(
    database, managed, refunded, action, body
):
    model = Scripted(nessi.ToolCall("pay", "refund", {"order": 7}), "Done.", repeat=True)
    async with served(Agent(model, tools=[managed]), database, may_answer=kim_manages_ada) as client:
        await client.run("messages", HI | {"loopId": "u"})
        [first] = await inbox(client)
        await client.status("POST", first, YES, **KIM)
        await eventually(client.is_idle)
        [request] = (await client.run(action, body))[-1]["pending"]
        assert await client.status("POST", first, YES, **KIM) == 409
        assert await client.status("POST", "conversations/c/answers", [approval(request)]) == 403
        assert (refunded, len(await inbox(client))) == ([7], 1)


async def test_an_approval_counts_while_a_front_end_tool_waits(database, managed, refunded):
    run = {
        "threadId": "c",
        "runId": "r",
        "messages": [{"id": "u", "role": "user", "content": "Hi"}],
        "tools": [{"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}],
    }
    result = {"id": "t", "role": "tool", "toolCallId": "where", "content": "Ulm"}
    model = Scripted([REFUND, nessi.ToolCall("where", "locate", {})], "Done.")
    async with served(Agent(model, tools=[managed]), database, may_answer=kim_manages_ada) as client:
        await client.status("POST", "ag-ui", run)
        assert await client.status("POST", *await inbox(client), YES, **KIM) == 204
        assert await client.status("POST", "ag-ui", run | {"messages": [*run["messages"], result]}) == 200
        assert (refunded, (await client.said())[-1]) == ([7], "Done.")


async def test_a_message_over_the_ai_sdk_does_not_cut_off_what_an_approver_has_approved(database):
    started, release = asyncio.Event(), asyncio.Event()

    @nessi.tool(needs_approval=True, approver="manager")
    async def pay() -> str:
        started.set()
        await release.wait()
        return "Paid."

    agent = Agent(Scripted(Scripted.call("pay"), "Done."), tools=[pay])
    async with served(agent, database, may_answer=kim_manages_ada) as client:
        await client.run("messages", HI)
        await client.status("POST", *await inbox(client), YES, **KIM)
        await started.wait()
        async with await client.open("POST", "ai-sdk", {"id": "c", "messages": [NEWS]}) as response:
            release.set()
            await response.read()
        *_, result, question, reply = await client.app.store("ada", "c").messages()
    assert (result.result, question.text, reply.text) == ("Paid.", "Any news?", "Done.")


@pytest.mark.parametrize("broken", ["may_answer", "agent"])
async def test_a_function_that_fails_for_one_owner_hides_no_other_request(database, managed, caplog, broken):
    agent = Agent(Scripted(REFUND, repeat=True), tools=[managed])
    async with served(agent, database) as client:
        await client.run("messages", HI, **BOB)
        await client.run("messages", HI)

    def may_answer(request, user, action):
        return user == {"ada": "kim"}[action.owner] if broken == "may_answer" else user == "kim"

    async with served(lambda _, user: {"ada": agent}[user], database, may_answer=may_answer) as client:
        listed = {x["owner"]: bool(x["tool"]) for x in await client.get("approvals", **KIM)}
    assert listed == ({"ada": True} if broken == "may_answer" else {"ada": True, "bob": False})
    assert "KeyError: 'bob'" in caplog.text


async def test_an_owner_keeps_the_conversation_if_may_answer_fails(database, managed, refunded):
    agent = Agent(Scripted(REFUND), tools=[managed])
    async with served(agent, database, may_answer=lambda *_: 1 / 0) as client:
        [request] = (await client.run("messages", HI))[-1]["pending"]
        assert (await client.history())["answerable"] == []
        assert await client.status("POST", "conversations/c/answers", [approval(request)]) == 403
    assert refunded == []
