"""What extras and wrappers build on: snapshots, the end's error, and the provider seam."""

import pytest

import nessi
from nessi import ai
from nessi.testing import Scripted
from tests.support.loops import ListStore, agent_of, call, collect


async def test_a_snapshot_has_each_open_calls_state_from_one_read():
    @nessi.tool(idempotent=True)
    async def asks(ctx: nessi.ToolContext) -> bool:
        return await ctx.request_approval("Sure?")

    async def plain() -> None: ...

    guarded, store = nessi.tool(plain, name="guarded", needs_approval=True), ListStore()
    await store.import_messages([nessi.UserMessage("Old")])
    calls = [call("asks", "a"), call("guarded", "b"), call("guarded", "c"), call("plain", "d")]
    agent = agent_of(calls, tools=[asks, guarded, plain])
    await agent.run("Go", store=store, loop_id="loop")
    (loop := agent.run(store=store)).push(nessi.ApprovalResponse("c", True))
    end, store.rows_read = await loop, 0
    snapshot = await store.snapshot()
    assert [each.state for each in snapshot.calls] == ["started", "asked", "answered", "new"]
    assert (snapshot.pending, snapshot.imported) == (end.pending, [nessi.UserMessage("Old")])
    assert [each.messages for each in snapshot.loops] == [snapshot.messages[1:]]
    assert (snapshot.end_of("loop").reason, snapshot.end_of("other")) == ("paused", None)
    assert store.rows_read == len(store.rows)


async def test_a_log_in_which_a_call_starts_without_its_approval_is_refused():
    async def pay() -> None: ...

    store = nessi.MemoryStore()
    await agent_of(call("pay"), tools=[nessi.tool(pay, needs_approval=True)]).run("Go", store=store)
    await store.append([nessi.records.CallStarted("c1")], len(await store.load(0)))
    with pytest.raises(nessi.StoreError, match="does not fit"):
        await store.snapshot()


async def test_the_end_names_the_issue_that_ended_the_loop_and_no_earlier_one():
    agent, store = agent_of(call("missing"), ai.ProviderError("Down"), "Done."), nessi.MemoryStore()
    failed = (await collect(agent.run("Go", store=store)))[-1]
    assert failed.error.message == "Down" and (await store.loops())[0].error == failed.error
    assert (await agent.run(store=store)).error is None


class BySend(ai.Wrapper):
    async def send(self, request, outlet):
        return await self.provider.send(request.replace(temperature=0.5), outlet)


class ByStream(ai.Wrapper):
    async def stream(self, messages, **options):
        async for event in super().stream(messages, **options | {"temperature": 0.5}):
            yield event


class HandingOn(ai.Wrapper):
    def stream(self, messages, **options):
        return self.provider.stream(messages, **options | {"temperature": 0.5})


@pytest.mark.parametrize("wrapper", [BySend, ByStream, HandingOn])
async def test_a_wrapper_is_used_by_every_verb_and_forwards_what_it_wraps(wrapper):
    inner = Scripted("Hi there", repeat=True, context_window=900, native_formats=True)
    inner.rates = ai.Rates(0, 3)
    model, budget = wrapper(inner), nessi.Budget(100)
    assert (await collect(nessi.Agent(model).run("Go", credits=budget)))[-1].text == "Hi there"
    assert (await model.complete("Go")).text == "Hi there"
    assert [event.delta async for event in model.stream("Go") if event.type == "block_delta"] == [
        "Hi",
        " there",
    ]
    assert [request.temperature for request in inner.requests] == [0.5] * 3
    assert (budget.remaining(), model.context_window) == (94, 900)
    assert model.supports_format(ai.ResponseFormat({}))
