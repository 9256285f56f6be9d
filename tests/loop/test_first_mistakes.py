"""What a newcomer gets wrong is refused, in words that name the remedy."""

import pytest

import nessi
from nessi.testing import Scripted


def restart(service: str) -> str:
    return "restarted"


def test_a_tool_with_an_approver_cannot_run_unasked_by_oversight():
    with pytest.raises(TypeError, match="needs_approval=True"):
        nessi.tool(approver="lead")(restart)
    with pytest.raises(TypeError, match="needs_approval=True"):
        nessi.Agent(Scripted()).as_tool(approver="lead")


async def test_a_tool_that_asks_by_itself_can_have_an_approver():
    @nessi.tool(needs_approval=False, approver="lead", idempotent=True)
    async def drain(ctx: nessi.ToolContext) -> bool:
        return await ctx.request_approval("Drain the node?")

    (request,) = (await nessi.Agent(Scripted(Scripted.call("drain")), tools=[drain]).run("Go.")).pending
    assert (request.message, request.approver) == ("Drain the node?", "lead")


def unannotated(service: str, ctx): ...


def of_a_callback(service: str, ctx: nessi.LoopContext[str]): ...


@pytest.mark.parametrize("function", [unannotated, of_a_callback])
def test_the_model_is_not_asked_for_a_tools_context(function):
    with pytest.raises(TypeError, match=r"ctx: nessi\.ToolContext"):
        nessi.Agent(Scripted(), tools=[function])


def test_an_agent_among_the_tools_is_pointed_to_as_tool():
    with pytest.raises(TypeError, match=r"as_tool\(\)"):
        nessi.Agent(Scripted(), tools=[nessi.Agent(Scripted())])


def test_a_redactor_whose_method_is_misspelt_is_refused():
    class Redact(nessi.Middleware):
        def on_input(self, ctx, message):
            return nessi.UserMessage("[secret]")

    with pytest.raises(TypeError, match=r"Redact would do nothing.*input"):
        nessi.Agent(Scripted(), middleware=[Redact()])


async def test_a_middleware_that_has_no_methods_yet_changes_nothing():
    class Later(nessi.Middleware):
        pass

    assert (await nessi.Agent(Scripted("Hello."), middleware=[Later()]).run("Hi")).text == "Hello."


async def test_a_missing_argument_is_not_explained_in_pythons_terms():
    end = await nessi.Agent(Scripted(Scripted.call("restart"), "Sorry."), tools=[restart]).run("Go.")
    assert end.aggregate.issues[0].message == "Invalid arguments: service: Field required"


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("7", "The model answered in text"),
        (Scripted.call("submit_result", value="many"), "The model's result is invalid"),
        ([Scripted.call("submit_result", value=n) for n in (1, 2)], "The model called submit_result"),
    ],
)
async def test_a_loop_without_output_tells_the_developer_why_and_gives_no_orders(reply, said):
    with pytest.raises(nessi.LoopError, match=said) as raised:
        await nessi.Agent(Scripted(reply, repeat=True), tools=[restart], output=int).run("Count.")
    assert "Call " not in str(raised.value)
