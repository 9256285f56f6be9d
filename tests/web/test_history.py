"""Editing, regenerating, pages, and buttons that name what they were shown."""

import asyncio
import gc
import tracemalloc

import pytest

import nessi
from nessi import Agent
from nessi.testing import Scripted
from tests.web.harness import Dictated, Redact, served


def said(text, **more):
    return {"input": text, "loopId": text, **more}


async def test_an_edit_replaces_its_loop_and_all_after_it(database):
    model = Scripted("1", "2", "3", "4")
    async with served(Agent(model), database) as client:
        for text in "abc":
            await client.run("messages", said(text))
        for _ in range(2):  # sent twice, it runs once
            assert (await client.run("messages", said("B", replaces="b")))[-1]["text"] == "4"
        assert await client.said() == ["a", "1", "B", "4"]
        assert [message.text for message in model.requests[-1].messages] == ["a", "1", "B"]


async def test_regenerating_sends_a_loops_message_again(database):
    async with served(Agent(Scripted("1", "2", "3", "4")), database) as client:
        for text in "ab":
            await client.run("messages", said(text))
        await client.run("regenerate")
        assert await client.said() == ["a", "1", "b", "3"]
        await client.run("regenerate", {"replaces": "a"})
        assert await client.said() == ["a", "4"]


async def test_a_refused_edit_loses_nothing(database):
    async with served(Agent(Dictated("1", "2"), middleware=[Redact()]), database, max_loops=1) as client:
        await client.run("messages", said("a"))
        await client.run("messages", said("b", replaces="a"))
        for body in (said("c", replaces="a"), said("a", replaces="b"), said("b", replaces="b")):
            assert await client.status("POST", "conversations/c/messages", body) == 409
        assert await client.status("POST", "conversations/c/messages", said("forbidden", replaces="b")) == 400
        async with await client.open("POST", "conversations/other/messages", said("x")):
            assert await client.status("POST", "conversations/c/regenerate") == 503
        assert await client.said() == ["b", "2"]


def ui_edit(id):
    message = {"id": id, "role": "user", "parts": [{"type": "text", "text": "forbidden"}]}
    return {"id": "c", "messageId": id, "messages": [message]}


def ag_ui_edit(id, **more):
    messages = [{"id": id, "role": "user", "content": "forbidden"}]
    return {"threadId": "c", "runId": "r", "messages": messages, **more}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("conversations/c/messages", said("forbidden", replaces="a")),
        ("ai-sdk", ui_edit("a")),
        ("ai-sdk", ui_edit("b")),
        ("ag-ui", ag_ui_edit("a")),
        ("ag-ui", ag_ui_edit("a", forwardedProps={"rewind": True})),
        ("ag-ui", ag_ui_edit("new", forwardedProps={"rewind": True})),
    ],
)
async def test_an_edit_that_middleware_blocks_loses_nothing_on_any_route(database, path, body):
    async with served(Agent(Scripted("1", "2"), middleware=[Redact()]), database) as client:
        for text in "ab":
            await client.run("messages", said(text))
        assert (await client.status("POST", path, body), await client.said()) == (400, ["a", "1", "b", "2"])


async def test_a_button_acts_only_on_the_loop_that_it_names(database):
    model = Dictated("1")
    async with served(Agent(model), database) as client:
        await client.run("messages", said("a"))
        stream = await client.stream("messages", said("b"))
        for action, body in {"abort": {}, "resume": {}, "steer": {"text": "x"}}.items():
            assert await client.status("POST", f"conversations/c/{action}", body | {"loopId": "a"}) == 409
        assert await client.status("POST", "conversations/c/regenerate", {"replaces": "a"}) == 409
        assert await client.status("POST", "conversations/c/abort", {"loopId": "b"}) == 204
        assert (await stream.rest())[-1]["reason"] == "aborted"


async def test_the_version_tells_a_tab_that_it_is_behind(database):
    async with served(Agent(Scripted("1", "2")), database) as client:
        await client.run("messages", said("a"))
        shown = (await client.history())["version"]
        assert await client.get("conversations/c/state") == {"version": shown, "running": False}
        await client.status("DELETE", "conversations/c")
        assert await client.status("GET", "conversations/c/state") == 404
        await client.run("messages", said("b"))
        assert (await client.get("conversations/c/state"))["version"] != shown


async def test_the_history_comes_in_pages(database):
    agent = Agent(Scripted("Yes.", repeat=True))
    async with served(agent, database) as client:
        store = client.app.store("ada", "c")
        await store.import_messages([nessi.UserMessage("Old")])
        for text in "abcde":
            await agent.run(text, store=store, loop_id=text)
        pages = [await client.get("conversations/c?limit=2")]
        while pages[-1]["more"]:
            pages.append(await client.get(f"conversations/c?limit=2&before={pages[-1]['earlier']}"))
        first, *_ = await client.get("ai-sdk/c/messages?limit=2")
        older = await client.get(f"ai-sdk/c/messages?limit=2&before={first['metadata']['earlier']}")
        assert [message["id"] for message in older] == ["b", "b/assistant", "c", "c/assistant"]
        for before in range(25):  # one that no page gave does no harm
            assert await client.status("GET", f"conversations/c?before={before}") == 200
        for query in ("limit=0", "limit=x", "limit=1001", "before=z"):
            assert await client.status("GET", f"conversations/c?{query}") == 400
    assert [
        ("".join(x["loopId"] for x in page["loops"]), page["more"], len(page["imported"])) for page in pages
    ] == [("de", True, 0), ("bc", True, 0), ("a", False, 1)]


async def test_the_list_comes_in_pages(database):
    agent = Agent(Scripted("Yes.", repeat=True))
    async with served(agent, database) as client:
        await asyncio.gather(
            *(agent.run("Hi", store=client.app.store("ada", f"c{n}")).result() for n in range(25))
        )
        whole, paged = await client.get("conversations"), await client.get("conversations?limit=2")
        while page := await client.get("conversations", params={"limit": 2, "before": paged[-1]["cursor"]}):
            paged += page
    assert (len(whole), paged) == (25, whole)


async def test_ended_loops_hold_a_bounded_amount_of_memory(database):
    image = nessi.File.from_bytes(b"\x89PNG" + bytes(3_000_000))
    async with served(lambda request, user: Agent(Scripted(image)), database) as client:
        tracemalloc.start()
        try:
            for number in range(20):  # 240 MB of events
                await client.status("POST", f"conversations/c{number}/messages", said("Draw"))
            gc.collect()
            only_frames = tracemalloc.Filter(True, "*/nessi/web/*")
            held = sum(each.size for each in tracemalloc.take_snapshot().filter_traces([only_frames]).traces)
        finally:
            tracemalloc.stop()
    assert 0 < held < 33 * 1024 * 1024
