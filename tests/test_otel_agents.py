"""The spans of sub-agents and teams."""

import nessi
from nessi.testing import Scripted
from tests.test_otel import otel  # noqa: F401

# ruff: noqa: F811


def costing(tokens, *blocks):
    content = [nessi.Text(each) if isinstance(each, str) else each for each in blocks]
    return nessi.AssistantMessage(content, usage=nessi.Usage(tokens, 0))


def tree(*, needs_approval):
    """Each request costs another power of two, so that a sum shows which were counted."""

    @nessi.tool(needs_approval=needs_approval)
    def refund() -> str:
        return "refunded"

    def agent(agent_id, first, second, *tools):
        return nessi.Agent(Scripted(first, second), agent_id=agent_id, tools=tools)

    clerk = agent("clerk", costing(1, Scripted.call("refund")), costing(2, "Paid."), refund)
    auditor = agent(
        "auditor", costing(4, Scripted.call("clerk", task="Pay.")), costing(8, "Ok."), clerk.as_tool()
    )
    scout = nessi.Agent(Scripted(costing(16, "Found.")), agent_id="scout")
    both = costing(32, Scripted.call("auditor", task="Check."), Scripted.call("scout", task="Look."))
    return agent(
        "desk", both, costing(64, "Done."), *(each.as_tool(parallel=True) for each in (auditor, scout))
    )


def counted(otel):
    """The input tokens of all spans, and of the metric."""
    points = otel.metrics()["gen_ai.client.token.usage"].data.data_points
    return (
        sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in otel.spans()),
        sum(point.sum for point in points),
    )


async def test_sub_agents_nest_under_their_calls_and_each_request_counts_once(otel):
    end = await tree(needs_approval=False).run("Go.")
    desk = "invoke_agent desk"
    auditor = f"{desk} > execute_tool auditor > invoke_agent auditor"
    clerk = f"{auditor} > execute_tool clerk > invoke_agent clerk"
    scout = f"{desk} > execute_tool scout > invoke_agent scout"
    paths = otel.paths()
    chats = [f"{each} > chat scripted" for each in (desk, desk, auditor, auditor, clerk, clerk, scout)]
    assert sorted(path for path in paths if "chat" in path) == sorted(chats)
    assert f"{clerk} > execute_tool refund" in paths
    assert len({span.context.trace_id for span in otel.spans()}) == 1
    assert (*counted(otel), end.aggregate.usage.input) == (127, 127, 127)


async def test_a_pause_two_levels_down_is_no_error_and_counts_nothing_twice(otel):
    desk, store = tree(needs_approval=True), nessi.MemoryStore()
    (request,) = (await desk.run("Go.", store=store)).pending
    loop = desk.run(store=store)
    loop.push(nessi.ApprovalResponse(request.call_id, True))
    assert (await loop).aggregate.usage.input == 127
    assert counted(otel) == (127, 127)
    assert all(path.startswith("invoke_agent desk") for path in otel.paths())
    assert not any("error.type" in span.attributes for span in otel.spans())


async def test_a_team_shares_the_span_of_its_loop(otel):
    billing = nessi.Agent(Scripted("Here."), agent_id="billing")
    await nessi.Agent(Scripted(Scripted.call("transfer_to_billing")), agent_id="triage", team=[billing]).run(
        "Hi"
    )
    assert otel.paths() == [
        "invoke_agent triage > chat scripted",
        "invoke_agent triage > execute_tool transfer_to_billing",
        "invoke_agent triage > chat scripted",
        "invoke_agent triage",
    ]
