import pytest

import nessi
from nessi.ai import ProviderError, estimate_tokens, ollama, openai_compatible, repair
from nessi.testing import Scripted
from tests.support.loops import ListStore, agent_of, call, collect, story
from tests.support.outside import live_url

OVERFLOW = ProviderError("Too long", context_overflow=True)


def chatter(rounds, words=40):
    return [
        message
        for number in range(rounds)
        for message in (
            nessi.UserMessage(f"Q{number} " + "word " * words),
            nessi.AssistantMessage([nessi.Text("Ok")]),
        )
    ]


async def read(size: int) -> str:
    return "x" * size


def small_model(window, turns, size):
    """Refuses what does not fit, as a server would, and calls `read` so many times."""
    left = iter(range(turns))

    def reply(request):
        if estimate_tokens(request.messages, request) > window:
            return OVERFLOW
        assert len(repair(request.messages)) == len(request.messages) - request.messages[1:2].count(
            nessi.UserMessage("Go")
        )
        if not request.tools:
            return "A summary."
        return "Done" if next(left, None) is None else Scripted.call("read", size=size)

    return reply


@pytest.mark.parametrize("known_window", [1500, None])
async def test_500_turns_finish_in_a_small_window(known_window):
    store = ListStore()
    provider = Scripted(small_model(1500, 500, 300), repeat=True, context_window=known_window)
    agent = nessi.Agent(provider, tools=[read], max_turns=501, compactor=nessi.summarize())
    end = await agent.run("Go", store=store)
    assert (end.text, end.aggregate.tool_call_count, len(await store.messages())) == ("Done", 500, 1002)
    assert bool(end.aggregate.issues) == (known_window is None)


@pytest.mark.parametrize("known_window", [1500, None])
async def test_one_result_larger_than_the_window_does_not_end_the_conversation(known_window):
    provider = Scripted(small_model(1500, 1, 1_000_000), repeat=True, context_window=known_window)
    assert (await nessi.Agent(provider, tools=[read], compactor=nessi.summarize()).run("Go")).text == "Done"


async def test_a_history_many_windows_long_is_summarised_in_pieces_and_charged():
    store, budget = nessi.MemoryStore(chatter(100)), nessi.Budget(1e6)
    provider = Scripted(small_model(1000, 0, 0), repeat=True, context_window=1000)
    events = await collect(nessi.Agent(provider).compact(store, credits=budget))
    assert story(events) == ["loop_start", "compaction_start", "compaction_end", "loop_end stop"]
    assert events[2].summary == "A summary."
    summarised = "".join(request.messages[0].text for request in provider.requests)
    assert (
        len(provider.requests) > 5
        and "Q0 " in summarised
        and "Q90 " in summarised
        and "Q99 " not in summarised
    )
    assert 1e6 - budget.remaining() == events[-1].aggregate.usage.total > 5000
    assert await store.messages() == chatter(100)


async def test_an_overflow_compacts_once():
    def compactor(ctx):
        return ("Earlier", len(ctx.messages) - 1) if ctx.overflowed else None

    agent = agent_of(OVERFLOW, OVERFLOW, compactor=compactor)
    events = await collect(agent.run("Go", store=nessi.MemoryStore(chatter(2))))
    failed_turn = ["turn_start", "issue provider_error context_overflow", "turn_end None"]
    assert story(events) == [
        "loop_start", *failed_turn, "compaction_start", "compaction_end", *failed_turn, "loop_end context_overflow",
    ]  # fmt: skip
    assert [message.text[-7:] for message in agent.provider.requests[1].messages] == ["Earlier", "Go"]


@pytest.mark.parametrize(
    "summary",
    ["", ProviderError("Down"), nessi.AssistantMessage([nessi.Text("The user")], stop_reason="max_tokens")],
)
async def test_a_failed_or_empty_summary_leaves_the_history(summary):
    agent = agent_of(summary, "Done", compactor=nessi.summarize(), compact_at=lambda ctx: True)
    assert (await agent.run("Go", store=nessi.MemoryStore(chatter(5)))).text == "Done"
    assert agent.provider.requests[1].messages == [*chatter(5), nessi.UserMessage("Go")]


@pytest.mark.parametrize("end", [4, 5])
async def test_a_cut_between_a_call_and_its_result_moves_back(end):
    calls = [call("read", "a", size=1), call("read", "b", size=1)]
    agent = agent_of(
        calls,
        "Done",
        tools=[read],
        compactor=lambda ctx: ("S", end),
        compact_at=lambda ctx: ctx.turn_index == 1,
    )
    await agent.run("Go", store=nessi.MemoryStore(chatter(1)))
    assert [each.role for each in agent.provider.requests[1].messages] == [
        "user",
        "assistant",
        "tool_result",
        "tool_result",
    ]


async def test_compacting_a_paused_conversation_keeps_its_open_call():
    store = nessi.MemoryStore()
    tool = nessi.tool(read, needs_approval=True)
    agent = agent_of(
        call("read", size=1), "Done", tools=[tool], compactor=lambda ctx: ("S", len(ctx.messages))
    )
    await agent.run("Go", store=store)
    await agent.compact(store)
    loop = agent.run(store=store)
    loop.push(nessi.ApprovalResponse("c1", True))
    await loop
    assert [each.role for each in agent.provider.requests[1].messages] == ["user", "assistant", "tool_result"]


async def test_a_failing_compactor_ends_the_loop():
    events = await collect(agent_of(compactor=lambda ctx: 1 / 0, compact_at=lambda ctx: True).run("Go"))
    assert story(events) == [
        "loop_start",
        "compaction_start",
        "issue runtime_error compactor",
        "compaction_end",
        "loop_end error",
    ]


async def test_unseen_input_is_kept_and_steering_during_a_compaction_makes_the_next_request():
    def summary(request):
        loop.steer("Later")
        return "S"

    agent = agent_of(summary, "Done", compactor=nessi.summarize(), compact_at=lambda ctx: True)
    loop = agent.run("word " * 500, store=nessi.MemoryStore(chatter(1)))
    loop.steer("Briefly")
    await loop
    assert [each.text for each in agent.provider.requests[1].messages[1:]] == [
        "word " * 500,
        "Briefly",
        "Later",
    ]


async def test_a_prompt_that_fills_the_window_does_not_bring_a_summary_in_every_turn():
    provider = Scripted(small_model(10_000, 20, 10), repeat=True, context_window=10_000)
    await nessi.Agent(provider, system_prompt="x" * 35_000, tools=[read], compactor=nessi.summarize()).run(
        "Go"
    )
    assert 0 < sum(not request.tools for request in provider.requests) <= 3


@pytest.mark.live
@pytest.mark.timeout(600)
@pytest.mark.parametrize("server", ["llama", "ollama"])
async def test_a_real_overflow_recovers(server):
    url = live_url(server)
    provider = (
        ollama("smollm2", base_url=url)
        if server == "ollama"
        else openai_compatible("smollm2", base_url=f"{url}/v1")
    )
    output = [nessi.AssistantMessage([call("read")]), nessi.ToolResultMessage("c1", "read", "a 1 " * 1500)]
    store = nessi.MemoryStore(
        [nessi.UserMessage("Read it."), *output, nessi.AssistantMessage([nessi.Text("Read.")])]
    )
    summariser = nessi.summarize(prompt="Say in five words what happened.")
    end = await nessi.Agent(provider, max_output_tokens=8, compactor=summariser).run(
        "Say hello.", store=store
    )
    assert [issue.reason for issue in end.aggregate.issues] == ["left_out"]
    assert end.reason == "stop" and end.text
