"""What the application's callbacks write for the model passes the middleware too."""

from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

import nessi
from nessi import AssistantMessage, Text, UserMessage
from nessi.ai import Issue, ProviderError
from tests.loop.test_middleware import SECRET, clean
from tests.support.loops import ListStore, agent_of, call, results


class Redact(nessi.Middleware):
    def input(self, ctx, message):
        return clean(message)

    async def call(self, ctx, call, next):
        return clean(await next())


class Block(nessi.Middleware):
    def input(self, ctx, message):
        if SECRET in message.text:
            raise nessi.Blocked("No cards.")
        return message


async def everything(agent, store, **options):
    events = [event async for event in agent.run("Go", store=store, deps=SECRET, **options)]
    assert events[-1].reason == "stop"
    return nessi.to_json([events, await store.load(0), agent.provider.requests])


class Account(BaseModel):
    owner: str
    card: str = Field(exclude=True)


@pytest.mark.parametrize(("field", "kept"), [("card", False), ("owner", True)])
async def test_a_historical_value_is_kept_only_if_call_leaves_it_alone(field, kept):
    @nessi.tool(historical=lambda args, output, id: getattr(output, field))
    async def account() -> Account:
        return Account(owner="Ann", card=SECRET)

    agent, store = agent_of(call("account"), "Done.", tools=[account], middleware=[Redact()]), ListStore()
    assert SECRET not in await everything(agent, store)
    result = (await store.messages())[2]
    assert (result.result, result.historical_result is not None) == ({"owner": "Ann"}, kept)


@pytest.mark.parametrize(("middleware", "shown"), [(Redact(), "Not ****"), (Block(), "[withheld]")])
async def test_a_checks_complaint_passes_input(middleware, shown):
    agent = agent_of('{"n": 1}', '{"n": 2}', middleware=[middleware])
    check = lambda ctx, value: f"Not {ctx.deps}" if value["n"] == 1 else None  # noqa: E731
    seen = await everything(agent, ListStore(), output=dict[str, int], check=check)
    assert SECRET not in seen and shown in agent.provider.requests[-1].messages[-1].text


@pytest.mark.parametrize(("middleware", "is_used"), [(Redact(), True), (Block(), False)])
async def test_a_summary_without_a_model_passes_input(middleware, is_used):
    store = nessi.MemoryStore([UserMessage("Old"), AssistantMessage([Text("Ok")])])
    agent = agent_of(
        "Done.",
        middleware=[middleware],
        compact_at=lambda ctx: True,
        compactor=lambda ctx: (f"Card {ctx.deps}", 2),
    )
    seen = await everything(agent, store)
    assert (SECRET in seen, "Card ****" in seen) == (False, is_used)


async def test_a_validator_gets_only_what_reply_has_let_through():
    class RedactReplies(nessi.Middleware):
        def reply(self, ctx, message):
            return clean(message)

    def refuse(card):
        raise ValueError(f"No card {card}")

    async def pay(card: Annotated[str, AfterValidator(refuse)]) -> None: ...

    agent, store = (
        agent_of(call("pay", card=SECRET), "Ok", tools=[pay], middleware=[RedactReplies()]),
        ListStore(),
    )
    seen = await everything(agent, store)
    assert SECRET not in seen and "No card ****" in seen
    assert await results(store) == {"c1": "invalid_arguments"}


async def test_a_blocked_summary_does_not_keep_a_refused_conversation_from_going_on():
    store = nessi.MemoryStore([UserMessage("Old " * 50), AssistantMessage([Text("Ok")])])
    too_long = ProviderError(Issue("provider_error", "Too long.", context_overflow=True))
    agent = agent_of(
        too_long, "A summary.", "Done.", middleware=[Block()], compactor=lambda ctx: (f"Card {ctx.deps}", 2)
    )
    assert SECRET not in await everything(agent, store)
    assert "A summary." in agent.provider.requests[-1].messages[0].text


async def test_what_a_compactor_adds_to_a_models_summary_passes_input():
    async def compactor(ctx):
        reply = await ctx.request(ctx.provider, nessi.ai.Request(messages=[UserMessage("Sum up.")]))
        return f"{reply.text} Card {ctx.deps}", 2

    store = nessi.MemoryStore([UserMessage("Old"), AssistantMessage([Text("Ok")])])
    agent = agent_of(
        "Short.", "Done.", middleware=[Redact()], compact_at=lambda ctx: True, compactor=compactor
    )
    seen = await everything(agent, store)
    assert SECRET not in seen and "Short. Card ****" in seen


async def test_a_cache_does_not_take_a_historical_value_for_a_result():
    cached = {}

    class Cache(nessi.Middleware):
        async def call(self, ctx, call, next):
            if (key := nessi.to_json(call.args)) not in cached:
                cached[key] = await next()
            return cached[key]

    @nessi.tool(historical=lambda args, output, id: "Left out.")
    async def prices(historical: bool) -> str:
        return "old" if historical else "new"

    calls = call("prices", "c1", historical=False), call("prices", "c2", historical=True)
    await agent_of(*calls, "Done.", tools=[prices], middleware=[Cache()]).run(
        "Go", store=(store := ListStore())
    )
    assert await results(store) == {"c1": "new", "c2": "old"}


async def test_a_hook_that_fails_on_a_summary_is_named_as_the_cause():
    class Broken(nessi.Middleware):
        def input(self, ctx, message):
            if message.text == "Short.":
                raise KeyError("rules")
            return message

    store = nessi.MemoryStore([UserMessage("Old"), AssistantMessage([Text("Ok")])])
    agent = agent_of(middleware=[Broken()], compact_at=lambda ctx: True, compactor=lambda ctx: ("Short.", 2))
    events = [event async for event in agent.run("Go", store=store)]
    assert (events[-1].reason, events[-1].error.reason) == ("error", "middleware")
