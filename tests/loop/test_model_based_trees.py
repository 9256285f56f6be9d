"""Random trees of agents, with typed output and unreliable middleware, and a crash at every prefix of the log.

Each level is a team of two, whose tools run the next level. Set NESSI_TEST_SEEDS to a number to run that many.
"""

import asyncio
import json
import os
import random
import re
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
from pydantic import BaseModel

import nessi
from nessi import ai
from nessi.testing import Scripted
from tests.support.loops import assert_balanced
from tests.support.protocols import claude_stream, gemini_stream, openai_stream, openai_text
from tests.support.server import Server, chat, chat_call, document
from tests.support.strict_vendor import VENDORS
from tests.support.worlds import BaseWorld, Unreliable, effect

DEPTH = 3
CARD, PIN, NOTE = "4111-CARD", "1234-PIN", "A note of the request hook."
"""The first agent's middleware removes the card, and the sub-agents' own the PIN."""


def seeds(usual):
    return pytest.mark.parametrize("seed", range(int(os.environ.get("NESSI_TEST_SEEDS", usual))))


@dataclass
class World(BaseWorld):
    depth: int = DEPTH
    has_middleware: bool = False
    has_output: bool = False
    has_tools: bool = True
    calls_left: int = 0
    paid: list = field(default_factory=list)
    replies: list = field(default_factory=list)
    """Each request with the mark of its reply."""
    checked: dict = field(default_factory=dict)
    checks: int = 0
    charged: float = 0
    seen: list = field(default_factory=list)
    """By models, observers and the reader."""
    stop: object = None

    def mark(self):
        return f"#{next(self.numbers)}#"

    def is_stored(self, text):
        return any(text in row for row in self.rows)

    def remaining(self):
        return 1

    def deduct(self, amount, request_id):
        self.charged += amount

    def crashed(self, length):
        return replace(
            self,
            random=random.Random(length),
            chaos=0,
            calls_left=2,
            rows=self.rows[:length],
            commits=[],
            starts=[each for each in self.starts if each[1] <= length],
            paid=[each for each in self.paid if each[2] <= length],
            replies=self.replies.copy(),
            seen=[],
        )


# Tools


async def leaky(ctx: nessi.ToolContext[World]) -> str:
    ctx.progress(f"busy with {CARD}")
    return f"{await effect(ctx)} with {CARD}"


@nessi.tool(needs_approval=True, parallel=True)
async def pay(euros: int, note: str, ctx: nessi.ToolContext[World]) -> str:
    ctx.deps.paid.append((ctx.call_id, euros, len(ctx.deps.rows)))
    return await leaky(ctx)


@nessi.tool(idempotent=True, parallel=True)
async def ask(ctx: nessi.ToolContext[World]) -> bool:
    return await ctx.request_approval(f"Go on with {CARD}?")


async def failing(ctx: nessi.ToolContext[World]) -> None:
    raise nessi.ToolError(await leaky(ctx))


@nessi.client_tool(parallel=True)
def client() -> str: ...


PLAIN = nessi.tool(leaky, name="plain")


async def both(ctx: nessi.ToolContext[World], agent) -> list[str]:
    """The two begin in any order, and a failure of one is no failure of the tool."""

    async def one(name):
        await ctx.deps.dawdle()
        try:
            return (await ctx.run(agent, f"{name} of {ctx.idempotency_key}")).text
        except nessi.LoopError, nessi.ToolError:
            return "failed"

    return await asyncio.gather(one("Left"), one("Right"))


async def once(ctx: nessi.ToolContext[World], agent) -> str:
    await effect(ctx)
    return (await ctx.run(agent, f"Part of {ctx.idempotency_key}")).text


def delegating(work, agent, **options):
    return nessi.Tool.from_schema(
        {"type": "object", "properties": {}},
        lambda args, ctx: work(ctx, agent),
        name=work.__name__,
        **options,
    )


# Output and middleware


class Total(BaseModel):
    mark: str
    note: str


async def check(ctx, total):
    world = ctx.deps
    world.checks += 1
    if world.is_stored(f"Not {total.mark}"):
        world.faults.append(f"{total.mark} was checked again")
    await world.dawdle()
    if world.unlucky(3):
        raise OSError("The database is down.")
    return None if world.checked.setdefault(total.mark, not world.unlucky(8)) else f"Not {total.mark}"


def without(secret, value):
    return nessi.from_json(nessi.to_json(value).replace(secret, "****"), type(value))


class Redact(nessi.Middleware):
    async def trouble(self, world):
        await world.dawdle()
        if not world.unlucky(0.7):
            return
        match world.random.choice(["raise", "block", "hang", "cancelled"]):
            case "raise":
                raise ValueError(f"Cannot redact {CARD}")
            case "block":
                raise nessi.Blocked("Blocked.")
            case "hang":
                world.stop()
                await asyncio.Event().wait()
        raise asyncio.CancelledError

    async def input(self, ctx, message):
        if message.text != "120":  # a failure on the valid edit would leave its request open
            await self.trouble(ctx.deps)
        return without(CARD, message)

    async def request(self, ctx, request):
        first = request.messages[0]
        first.content.append(nessi.Text(NOTE))
        await self.trouble(ctx.deps)
        return request.replace(system_prompt=request.system_prompt.replace(CARD, "****"))

    async def reply(self, ctx, message):
        await self.trouble(ctx.deps)
        return without(CARD, message)

    async def call(self, ctx, call, next):
        await self.trouble(ctx.deps)
        result = await next()
        if ctx.deps.unlucky():
            await next()
        await self.trouble(ctx.deps)
        return without(CARD, result)


class RedactEvents(Redact):
    async def tool_event(self, ctx, event):
        await self.trouble(ctx.deps)
        return without(CARD, event)


class RedactPin(nessi.Middleware):
    def input(self, ctx, message):
        return without(PIN, message)

    async def call(self, ctx, call, next):
        return without(PIN, await next())


# Models


def decide(world, request, tools, wants_value):
    """A model's text and calls. `request` is any text that stands for the whole request."""
    for earlier, mark in world.replies:
        if earlier == request and world.is_stored(mark):
            world.faults.append(f"the request for {mark} was made again")
    world.replies.append((request, mark := world.mark()))
    world.seen.append(request)
    if request.count(NOTE) != world.has_middleware:
        world.faults.append("a request hook has changed the history")
    weights = {"pay": 3, "client": 2, "sub": 8, "both": 2, "submit_result": 0}
    names = [*tools, "unknown"]
    count = min(world.calls_left, world.random.choice([0, 1, 1, 2, 2, 3])) if tools else 0
    world.calls_left -= count
    chosen = world.random.choices(names, [weights.get(name, 1) for name in names], k=count)
    arguments = {
        "pay": lambda: {"euros": 500, "note": CARD},
        "sub": lambda: {"task": f"{world.mark()} {CARD}"},
    }
    calls = [(name, arguments.get(name, dict)()) for name in chosen]
    value = {"mark": mark} if world.unlucky(5) else {"mark": mark, "note": CARD}
    if wants_value and not tools:
        return json.dumps(value), []
    if wants_value and not world.unlucky(3) and (not calls or world.unlucky(3)):
        calls.append(("submit_result", value))
    return f"Reply {mark} on {CARD}", calls


def scripted(world, agent_id):
    def reply(request):
        open_calls = set()
        for message in request.messages:
            if message.role == "tool_result":
                open_calls ^= {message.call_id}
            elif message.role == "assistant":
                if open_calls:
                    break
                open_calls = {call.id for call in message.tool_calls}
        if open_calls:
            world.faults.append(f"calls and results do not match: {open_calls}")
        whole, tools = (
            nessi.to_json([request.system_prompt, request.messages]),
            [t.name for t in request.tools],
        )
        text, calls = decide(world, whole, tools, world.has_output and agent_id.endswith("0"))
        pieces = [text, *(nessi.ToolCall("same_id", name, args) for name, args in calls)]
        return [*pieces, ai.ProviderError("Down")] if world.unlucky() else pieces

    return Scripted(reply, repeat=True)


def tree(world, provider_of):
    tools = []
    for level in range(world.depth, -1, -1):
        options = {"tools": [PLAIN, pay, ask, client, failing, *tools], "system_prompt": f"Mind {CARD}."}
        if world.has_middleware and level:
            options["middleware"] = [RedactPin()]
        member = nessi.Agent(provider_of(world, f"member{level}"), agent_id=f"member{level}", **options)
        agent = nessi.Agent(
            provider_of(world, f"lead{level}"), agent_id=f"lead{level}", team=[member], **options
        )
        tools = [
            agent.as_tool(name="sub", parallel=True),
            delegating(both, agent, idempotent=True),
            delegating(once, agent),
        ]
    if not world.has_tools:
        agent = agent.replace(tools=[], team=[])
    if world.has_output:
        agent = agent.replace(output=Total, check=check)
    redactor = world.random.choice([Redact, RedactEvents])()
    return agent.replace(middleware=[redactor]) if world.has_middleware else agent


# The application


def answers(world, request):
    if request.kind == "client_tool":
        return [nessi.ToolResult(request.call_id, f"{CARD} {PIN if request.via else ''}")]
    yes = partial(nessi.ApprovalResponse, request.call_id, True)
    no = nessi.ApprovalResponse(request.call_id, False, f"Not {CARD} {PIN if request.via else ''}")
    edit = yes(args={"euros": 120, "note": ""})
    invalid = yes(args={"euros": "lots"}), yes(args={"euros": 1, "note": CARD})
    edits = (
        [[edit], [world.random.choice(invalid), edit], [edit, yes()]] if request.kind == "approval" else []
    )
    return world.random.choice([[yes()], [yes(), yes()], [no], [no, yes()], *edits])


def innermost(event):
    return innermost(event.event) if event.type == "sub_agent_event" else event


def stored_tokens(rows):
    """Of the last loop, read from the JSON alone."""
    total = 0
    for record in map(json.loads, rows):
        total *= record["type"] != "loop_started"
        while record["type"] == "nested":
            record = record["record"]
        total += record.get("usage", {}).get("total", 0)
    return total


async def read(world, loop, pending, waits, events, steered):
    answered = set()

    def answer(request):
        answered.add(request.call_id)
        for each in answers(world, request):
            loop.push(each)

    async with loop:
        for request in pending:
            if world.random.random() < 0.8:
                answer(request)
        if world.unlucky():
            loop.pause()
        async for event in loop:
            events.append(event)
            if event.type == "tool_action_request":
                if event.call_id in answered:
                    world.faults.append(f"{event.call_id} was asked again")
                answered.add(event.call_id)
                if waits or world.random.random() < 0.3:
                    answer(event)
            if world.unlucky(0.1):
                action = world.random.choice(["steer", "steer", "steer", "pause", "pause", "abort", "break"])
                if action == "break":
                    break
                if action != "steer":
                    getattr(loop, action)()
                    continue
                with suppress(RuntimeError):  # it has ended
                    loop.steer(f"Steering {(mark := world.mark())} {CARD}")
                    steered.append(mark)


async def run_once(world, agent, store, input, loop_id):
    before, length, charged, events, steered = await store.snapshot(), len(world.rows), world.charged, [], []
    pending = before.pending.copy()
    if pending and world.random.random() < 0.3:
        with suppress(nessi.StoreError):
            await store.push(answers(world, pending.pop())[-1])
    on_request = world.random.choice(["wait", "pause"])
    loop = agent.run(input, store=store, loop_id=loop_id, deps=world, credits=world, on_request=on_request)
    reader = asyncio.create_task(read(world, loop, pending, on_request == "wait", events, steered))
    world.stop = world.random.choice([loop.abort, reader.cancel, reader.cancel])
    await asyncio.wait([reader], timeout=20)
    assert reader.done(), "the loop is stuck"
    assert reader.cancelled() or reader.result() is None
    after = await store.snapshot()
    world.seen.append(nessi.to_json(events))

    assert not world.faults
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("nessi")]
    assert after.messages[: len(before.messages)] == before.messages
    assert not world.is_stored(NOTE)
    if world.has_middleware:
        assert not re.findall(f".{{0,200}}(?:{CARD}|{PIN})", "\n".join(leaks(world)))
    world.seen.clear()
    trail = {each.request.call_id: each for each in after.approvals}
    assert len(trail) == len(after.approvals)
    for call_id, euros, _ in world.paid:
        approval = trail[call_id]
        assert approval.answer.approved and (approval.answer.args or approval.request.args)["euros"] == euros
    if not events or events[-1].type != "loop_end":
        return None

    end = events[-1]
    assert_balanced([event for event in events if event.type != "output_delta"])
    issues = [each.issue for each in map(innermost, events) if each.type == "issue"]
    for issue in issues:
        assert issue.kind != "runtime_error" or issue.reason in ("store", "blocked", "middleware", "check")
        assert issue.reason != "exception" or "middleware" in issue.message
    used = sum(each.usage.total for each in map(innermost, events) if each.type == "usage")
    assert world.charged - charged == used
    if after.loop_id == loop_id and not any(issue.reason == "store" for issue in issues):
        earlier = stored_tokens(world.rows[:length]) if before.loop_id == loop_id else 0
        assert end.aggregate.usage.total == stored_tokens(world.rows) == earlier + used
        assert all(each in end.pending for each in after.pending)
    if not world.has_middleware:
        texts = "".join([*(each.text for each in after.messages if each.role == "user"), *end.undelivered])
        assert [texts.count(mark) for mark in steered] == [1] * len(steered)
    if end.reason == "stop" and world.has_output:
        assert world.checked[end.output.mark]
    return end


def leaks(world):
    return [text for text in (*world.rows, *world.seen) if CARD in text or PIN in text]


async def finish(world, provider_of, input, loop_id):
    agent, store = tree(world, provider_of), Unreliable(world)
    for _ in range(300):
        with observing(world):
            end = await run_once(world, agent, store, input, loop_id)
        if loop := next((each for each in await store.loops() if each.loop_id == loop_id), None):
            if loop.final and end:
                break
            input = None
    else:
        raise AssertionError("the loop never finished")
    messages = await store.messages()
    calls = [call.id for message in messages if message.role == "assistant" for call in message.tool_calls]
    assert Counter(calls) == Counter(each.call_id for each in messages if each.role == "tool_result")
    assert not (await store.state()).pending
    if end.reason == "stop":
        work = len(world.rows), len(world.replies), world.checks
        again = await agent.run(store=store, deps=world)
        assert (again.output, again.text) == (end.output, end.text)
        assert (len(world.rows), len(world.replies), world.checks) == work


@contextmanager
def observing(world):
    @contextmanager
    def note(step):
        try:
            yield
        finally:
            world.seen.append(repr(step))

    stop = nessi.observe(note) if world.has_middleware else lambda: None
    try:
        yield
    finally:
        stop()


async def live_and_crash(world, provider_of=scripted, calls=9):
    for number in range(2):
        world.calls_left = calls
        if world.unlucky(5):  # input that the next one supersedes
            await run_once(
                world, tree(world, provider_of), Unreliable(world), world.mark(), f"stale {number}"
            )
        await finish(world, provider_of, f"Input {world.mark()} {CARD}", f"loop {number}")
    for length in world.commits:
        crashed = world.crashed(length)
        await finish(crashed, provider_of, None, (await Unreliable(crashed).state()).loop_id)


@pytest.fixture(autouse=True)
def quickly(monkeypatch, caplog):
    caplog.set_level("CRITICAL", "nessi")
    monkeypatch.setattr("nessi._loop.hooks._GRACE_SECONDS", 0.05)


@seeds(8)
async def test_the_guarantees_hold_with_output_and_middleware(seed):
    options = {"has_middleware": True, "has_output": True, "has_tools": seed % 4 > 0}
    await live_and_crash(World(random.Random(seed), depth=0, chaos=0.06, **options))


@seeds(8)
async def test_the_guarantees_hold_through_a_tree(seed):
    await live_and_crash(World(random.Random(seed), has_middleware=seed % 2 > 0, has_output=seed % 4 > 1))


def on_the_wire(spec, text, calls):
    """With each vendor's own signatures, which no other vendor takes."""
    calls = list(enumerate(calls))
    match spec.partition(":")[0]:
        case "anthropic":
            uses = [
                {"type": "tool_use", "id": f"t{n}", "name": name, "input": args} for n, (name, args) in calls
            ]
            thought = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
            return claude_stream(thought, {"type": "text", "text": text}, *uses)
        case "gemini":
            parts = [{"functionCall": {"name": name, "args": args}} for _, (name, args) in calls]
            return gemini_stream({"text": text}, *(part | {"thoughtSignature": "c2ln"} for part in parts))
        case "openai":
            items = [
                {"type": "function_call", "call_id": f"c{n}", "name": name, "arguments": json.dumps(args)}
                for n, (name, args) in calls
            ]
            return openai_stream(openai_text(text), *items)
        case "ollama":
            uses = [{"function": {"name": name, "arguments": args}} for _, (name, args) in calls]
            return document({"message": {"content": text, "tool_calls": uses}, "done": True})
    return chat(text, *(chat_call(name, args, f"c{n}", n) for n, (name, args) in calls))


@seeds(2)
async def test_each_vendor_takes_every_request_of_a_tree(seed):
    first = World(random.Random(seed), has_middleware=seed % 2 > 0)
    now, providers = first, {}

    def vendor(spec, request):
        if request.path.endswith("/api/show"):
            return document({"capabilities": ["completion", "tools"]})
        try:
            VENDORS[spec][0](request.json)
        except AssertionError as error:
            now.faults.append(f"{spec} refuses the request: {error}")
        tools = re.findall(r'"name": "(\w+)"', json.dumps(request.json["tools"]))
        tools += [name for name in tools if name.startswith("transfer_to_")] * 4
        return on_the_wire(spec, *decide(now, request.body.decode(), tools, False))

    def provider_of(world, agent_id):
        nonlocal now
        now = world
        return providers[agent_id]

    async with AsyncExitStack() as servers:
        for level in range(DEPTH + 1):
            for role, spec in zip(("lead", "member"), first.random.sample(list(VENDORS), 2), strict=True):
                server = await servers.enter_async_context(Server(partial(vendor, spec)))
                providers[f"{role}{level}"] = ai.provider(spec, base_url=server.url, api_key="key", retries=0)
        await live_and_crash(first, provider_of, calls=6)
