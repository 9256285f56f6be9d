import asyncio
import json

import pytest

import nessi
from nessi import Agent
from nessi.stores import Postgres, SQLite
from nessi.testing import Scripted
from tests.support import postgres
from tests.web.harness import Dictated, Redact, approval, eventually, served, text_of

HI = {"input": "Hi"}
REFUND = Scripted.call("refund", order=7)


async def said(client):
    messages = await client.app.store("ada", "c").messages()
    return [message.text for message in messages if message.role != "tool_result" and message.text]


async def test_a_message_streams_the_events_of_its_loop(database):
    async with served(Agent(Scripted("Hello there.")), database) as client:
        events = await client.run("messages", HI)
        assert [event.type for event in nessi.from_json(json.dumps(events), list[nessi.Event])] == [
            *("loop_start", "turn_start", "block_start", "block_delta", "block_delta", "block_end"),
            *("usage", "turn_end", "loop_end"),
        ]
        [loop] = (await client.history())["loops"]
        assert [message["content"][0]["text"] for message in loop["messages"]] == ["Hi", "Hello there."]
        [listed] = await (await client.open("GET", "conversations")).json()
        assert (listed["id"], listed["title"]) == ("c", "Hi")


async def test_a_dropped_line_goes_on_after_its_last_event(database):
    model = Dictated()
    async with served(Agent(model), database) as client:
        first = await client.stream("messages", HI)
        model.say("one ")
        seen = await first.until("block_delta")
        first.drop()
        model.say("two ")
        second = await client.stream("events", headers={"last-event-id": first.last_id})
        seen += await second.until("block_delta")
        second.drop()
        model.say("three", end=True)
        await eventually(client.is_idle)
        third = await client.stream("events", headers={"last-event-id": second.last_id})
        seen += await third.rest()
        assert text_of(seen) == seen[-1]["text"] == "one two three"
        assert third.last_id.endswith(f"-{len(seen)}")
        assert (
            await client.status("GET", "conversations/c/events", headers={"last-event-id": third.last_id})
            == 204
        )


async def test_a_reload_gets_the_history_and_then_the_rest(database):
    model = Dictated("Earlier.")
    async with served(Agent(model), database) as client:
        await client.run("messages", {"input": "First"})
        first = await client.stream("messages", HI)
        model.say("one ", "two ")
        await first.until("block_delta")
        await first.until("block_delta")
        reloaded = await client.stream("events")
        history = await reloaded.next()
        model.say("three", end=True)
        assert [len(loop["messages"]) for loop in history["loops"]] == [2]
        assert history["live"]["input"]["content"][0]["text"] == "Hi"
        assert text_of(history["live"]["events"] + await reloaded.rest()) == "one two three"
        await first.rest()


async def test_a_reader_far_behind_gets_everything_in_one_frame(database):
    model, words = Dictated(), [f"{number:0999} " for number in range(3000)]
    async with served(Agent(model), database) as client:
        fast = await client.stream("messages", HI)
        await fast.until("turn_start")
        early = fast.last_id
        fast.drop()
        model.say(*words)
        await eventually(lambda: asyncio.sleep(0, model.pieces.empty()))
        late = await client.stream("events", headers={"last-event-id": early})
        missed = (await late.next())["live"]["events"]
        model.say("end", end=True)
        assert [event["type"] for event in missed] == [
            "loop_start",
            "turn_start",
            "block_start",
            "block_delta",
        ]
        assert text_of(missed + await late.rest()) == "".join(words) + "end"


async def test_a_message_sent_twice_runs_once(database):
    model, message = Dictated(), HI | {"loopId": "m1"}
    async with served(Agent(model), database) as client:
        streams = await asyncio.gather(client.stream("messages", message), client.stream("messages", message))
        assert await client.status("POST", "conversations/c/messages", {"input": "Other"}) == 409
        model.say("Once.", end=True)
        assert [text_of(await stream.rest()) for stream in streams] == ["Once."] * 2
        assert (await client.run("messages", message))[-1]["text"] == "Once."
        assert await said(client) == ["Hi", "Once."]


async def test_a_double_click_approves_once(database, refund, refunded):
    async with served(Agent(Scripted(REFUND, "Done."), tools=[refund]), database) as client:
        end = (await client.run("messages", HI))[-1]
        assert (end["reason"], refunded) == ("paused", [])
        [request] = end["pending"]
        wrong_kind = [{"type": "tool_result", "callId": request["callId"], "result": "forged"}]
        assert await client.status("POST", "conversations/c/answers", wrong_kind) == 409
        clicks = [client.status("POST", "conversations/c/answers", [approval(request)]) for _ in range(2)]
        assert sorted(await asyncio.gather(*clicks)) == [200, 409]
        assert (refunded, await said(client)) == ([7], ["Hi", "Done."])


async def test_answers_that_come_together_or_out_of_order_all_count(database, refund, refunded):
    calls = [Scripted.call("refund", order=order) for order in (1, 2, 3)]
    async with served(Agent(Scripted(calls, "Done."), tools=[refund]), database) as client:
        pending = (await client.run("messages", HI))[-1]["pending"]
        await asyncio.gather(*(client.run("answers", [approval(request)]) for request in reversed(pending)))
        assert (refunded, await said(client)) == ([1, 2, 3], ["Hi", "Done."])


async def test_a_running_tool_can_ask(database):
    async def wipe(ctx: nessi.ToolContext) -> bool:
        return await ctx.request_approval("Really?")

    async with served(Agent(Scripted(Scripted.call("wipe"), "Done."), tools=[wipe]), database) as client:
        stream = await client.stream("messages", HI)
        request = (await stream.until("tool_action_request"))[-1]
        assert (await client.history())["pending"] == [request]
        after = await client.run("answers", [approval(request)])
        assert after == await stream.rest()
        assert (after[0]["result"], after[-1]["reason"]) == (True, "stop")


async def test_steering_reaches_the_model(database):
    model = Dictated()
    async with served(Agent(model), database) as client:
        stream = await client.stream("messages", HI)
        await eventually(lambda: asyncio.sleep(0, model.requests))
        assert await client.status("POST", "conversations/c/steer", {"text": "Shorter"}) == 202
        model.say("Long.", None, "Short.", end=True)
        await stream.rest()
        assert await said(client) == ["Hi", "Long.", "Shorter", "Short."]
        assert await client.status("POST", "conversations/c/steer", {"text": "Late"}) == 409


@pytest.mark.parametrize(("text", "delivered"), [("To 4111", ["To [card]"]), ("forbidden", [])])
async def test_steering_that_an_error_left_over_is_delivered_once_on_resume(database, text, delivered):
    async def fails(request):
        assert await client.status("POST", "conversations/c/steer", {"text": text}) == 202
        return nessi.ai.ProviderError("Down.")

    model = Scripted(fails, nessi.ai.ProviderError("Still down."), "Done.")
    async with served(Agent(model, middleware=[Redact()]), database) as client:
        ends = [await client.run("messages", HI), await client.run("resume"), await client.run("resume")]
        assert [events[-1]["reason"] for events in ends] == ["error", "error", "stop"]
        assert await said(client) == ["Hi", *delivered, "Done."]
        assert (await client.history())["loops"][0]["undelivered"] == ([] if delivered else ["[withheld]"])


async def pause_with_steering(agent, database):
    """Steer while the model writes a call that needs approval."""
    asked, release = asyncio.Event(), asyncio.Event()

    async def held(request):
        asked.set()
        await release.wait()
        return REFUND

    async with served(agent.replace(provider=Scripted(held)), database) as client:
        stream = await client.stream("messages", HI)
        await asked.wait()
        await client.status("POST", "conversations/c/steer", {"text": "To my card"})
        release.set()
        end = (await stream.rest())[-1]
        history = await client.history()
        assert history["steering"] == history["loops"][0]["undelivered"] == ["To my card"]
        return end["pending"][0]


async def test_steering_outlasts_a_pause_and_a_restart(database, refund):
    agent = Agent(Scripted("Done."), tools=[refund])
    request = await pause_with_steering(agent, database)
    async with served(agent, database) as client:
        await client.run("answers", [approval(request)])
        assert await said(client) == ["Hi", "To my card", "Done."]
        assert (await client.history())["loops"][0]["undelivered"] == []


async def test_abort_closes_a_paused_loop_and_keeps_its_steering(database, refund, refunded):
    agent = Agent(Scripted(), tools=[refund])
    request = await pause_with_steering(agent, database)
    async with served(agent, database) as client:
        assert await client.status("POST", "conversations/c/abort") == 204
        history = await client.history()
        [loop] = history["loops"]
        assert (loop["reason"], loop["undelivered"], history["pending"]) == ("aborted", ["To my card"], [])
        assert await client.status("POST", "conversations/c/answers", [approval(request)]) == 409
        assert refunded == []


async def test_abort_keeps_what_has_arrived(database):
    model = Dictated()
    async with served(Agent(model), database) as client:
        stream = await client.stream("messages", HI)
        model.say("Half")
        await stream.until("block_delta")
        assert await client.status("POST", "conversations/c/abort") == 204
        assert (await stream.rest())[-1]["reason"] == "aborted"
        assert await said(client) == ["Hi", "Half"]


async def test_a_shutdown_leaves_the_loop_resumable(database):
    model = Dictated()
    async with served(Agent(model), database) as client:
        stream = await client.stream("messages", HI)
        model.say("Half")
        await stream.until("block_delta")
        await client.status("POST", "conversations/c/steer", {"text": "Shorter"})
        await client.app.aclose()
        await stream.rest()
        assert await client.status("POST", "conversations/c/resume") == 503
    async with served(Agent(Scripted("Whole.")), database) as client:
        assert (await client.history())["loops"][0]["final"] is False
        assert (await client.run("resume"))[-1]["reason"] == "stop"
        assert await said(client) == ["Hi", "Half", "Shorter", "Whole."]


async def test_a_shutdown_lets_a_running_tool_finish(database):
    started, release = asyncio.Event(), asyncio.Event()

    async def pay() -> str:
        started.set()
        await release.wait()
        return "paid"

    async with served(
        Agent(Scripted(Scripted.call("pay")), tools=[pay]), database, shutdown_grace=60
    ) as client:
        stream = await client.stream("messages", HI)
        await started.wait()
        await asyncio.gather(client.app.aclose(), set_soon(release))
        end = (await stream.rest())[-1]
        assert (end["reason"], end["aggregate"]["turns"][0]["toolCalls"][0]["result"]) == ("paused", "paid")


async def set_soon(event):
    await asyncio.sleep(0.01)
    event.set()


async def test_a_loop_of_another_app_is_followed_and_stopped(database):
    model = Dictated()
    async with served(Agent(model), database) as one, served(Agent(Scripted()), database) as other:
        stream = await one.stream("messages", HI)
        model.say("one ")
        await stream.until("block_delta")
        watching = await other.stream("events")
        history = await watching.next()
        assert (history["running"], history["loops"]) == (True, [])
        assert await other.status("POST", "conversations/c/messages", HI) == 409
        model.say("two")
        await stream.until("block_delta")
        assert await other.status("POST", "conversations/c/abort") == 204
        rest = await watching.rest()
        assert (text_of(history["live"]["events"] + rest), rest[-1]["reason"]) == ("one two", "aborted")
        await stream.rest()


async def test_deps_and_credits_come_from_the_application(database):
    async def whoami(ctx: nessi.ToolContext[str]) -> str:
        return ctx.deps

    options = {"deps": lambda request, user: user.upper(), "credits": lambda request, user: nessi.Budget(1)}
    async with served(
        Agent(Scripted(Scripted.call("whoami")), tools=[whoami]), database, **options
    ) as client:
        end = (await client.run("messages", HI))[-1]
        assert (end["reason"], end["aggregate"]["turns"][0]["toolCalls"][0]["result"]) == (
            "no_credits",
            "ADA",
        )


async def test_delete_stops_the_loop_and_leaves_nothing(database):
    async with served(Agent(Dictated()), database) as client:
        stream = await client.stream("messages", HI)
        await stream.next()
        assert await client.status("DELETE", "conversations/c") == 204
        assert await database.sessions() == []
        assert (
            await client.status("GET", "conversations/c/events", headers={"last-event-id": stream.last_id})
            == 404
        )
        await stream.rest()


@pytest.mark.postgres
async def test_any_worker_on_postgres_takes_the_answer(refund, refunded):
    agent = Agent(Scripted(REFUND, "Done."), tools=[refund])
    with postgres.Server() as server:
        url = server.new_database()
        async with (
            Postgres(url) as first,
            Postgres(url) as second,
            served(agent, first) as one,
            served(agent, second) as other,
        ):
            [request] = (await one.run("messages", HI))[-1]["pending"]
            await other.run("answers", [approval(request)])
            assert (refunded, await said(one)) == ([7], ["Hi", "Done."])


async def test_what_one_worker_deletes_no_other_shows(database, tmp_path):
    async def titles():
        async with await one.open("GET", "conversations") as response:
            return [each["title"] for each in await response.json()]

    agent = Agent(Scripted("Secret answer.", "New answer."))
    async with (
        SQLite(tmp_path / "web.db") as same,
        served(agent, database) as one,
        served(agent, same) as two,
    ):
        stream = await one.stream("messages", {"input": "Secret question", "loopId": "first"})
        await stream.next()
        reattach = {"last-event-id": stream.last_id}
        await stream.rest()
        assert await titles() == ["Secret question"]
        assert text_of(await one.run("events", headers=reattach)) == "Secret answer."
        await two.status("DELETE", "conversations/c")
        assert await one.status("GET", "conversations/c/events", headers=reattach) == 404
        await two.run("messages", {"input": "New question", "loopId": "first"})
        assert await titles() == ["New question"]
        assert "Secret" not in json.dumps(await one.run("events", headers=reattach))
