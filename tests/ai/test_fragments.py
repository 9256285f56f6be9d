"""However a gateway sends a call, it is made once with what the model wrote, or reported and not made."""

import json
import random
from itertools import accumulate, pairwise

import pytest

import nessi
from nessi import ai
from tests.support.protocols import (
    claude_events,
    exchange,
    gemini_stream,
    openai_call,
    openai_events,
    stream,
)
from tests.support.server import Response, Server, chat, chat_call, chat_delta

# A step is (call, text): the call's announcement if text is None, and otherwise a fragment of its arguments.


def over_chat(steps, rng):
    always_named, key = rng.random() < 0.5, rng.choice(["both", "index", "id", "one index", "one id"])
    chunks = []
    for call, text in steps:
        at = {
            "index": 0 if key == "one index" else call["at"],
            "id": "same" if key == "one id" else call["id"],
        }
        at = {key: at[key]} if key in at else at
        name = call["name"] if text is None or always_named else None
        chunks.append(chat_delta(tool_calls=[at | {"function": {"name": name, "arguments": text}}]))
    return chat(*chunks)


def over_responses(steps, rng):
    key, events = rng.choice(["both", "no index", "one index", "one id"]), []
    for call, text in steps:
        at = {} if key == "no index" else {"output_index": 0 if key == "one index" else call["at"]}
        id = "same" if key == "one id" else call["id"]
        if text is None:
            item = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": call["name"]}
            events.append({"type": "response.output_item.added", "item": item} | at)
        else:
            events.append(
                {"type": "response.function_call_arguments.delta", "item_id": f"fc_{id}", "delta": text} | at
            )
    return stream([*events, {"type": "response.completed", "response": {}}])


def over_messages(steps, rng):
    one_id, events = rng.random() < 0.3, list(claude_events(stop="tool_use"))
    for call, text in steps:
        block = {
            "type": "tool_use",
            "id": "same" if one_id else call["id"],
            "name": call["name"],
            "input": {},
        }
        start = {"type": "content_block_start", "content_block": block}
        delta = {"type": "content_block_delta", "delta": {"partial_json": text}}
        events.insert(-2, (start if text is None else delta) | {"index": call["at"]})
        if rng.random() < 0.2:
            events.insert(-2, {"type": "content_block_stop", "index": call["at"]})
    return stream(events)


def over_gemini(steps, rng):
    calls = [
        {"id": call["id"], "name": call["name"], "args": json.loads(text or "{}")} for call, text in steps
    ]
    return gemini_stream(*({"functionCall": call} for call in calls))


def over_ollama(steps, rng):
    calls = [
        {"id": call["id"], "function": {"name": call["name"], "arguments": text or ""}}
        for call, text in steps
    ]
    lines = [*({"message": {"tool_calls": [call]}} for call in calls), {"done": True}]
    return Response([json.dumps(line).encode() + b"\n" for line in lines], headers={})


PROTOCOLS = {
    ai.openai_compatible: over_chat,
    ai.openai: over_responses,
    ai.anthropic: over_messages,
    ai.gemini: over_gemini,
    ai.ollama: over_ollama,
}
VALUES = ["tmp", "{}", '}{"', {"n": {"n": 1}}, [{}, {}], "", 12]


def fragments(args, rng, cuts):
    """One way to send the arguments, and whether it leaves no doubt about them."""
    text = json.dumps(args)

    def pieces():
        edges = sorted(rng.sample(range(1, len(text)), rng.randrange(5) if cuts else 0))
        return [text[start:end] for start, end in pairwise([0, *edges, len(text)])]

    ways = [
        (pieces(), True),
        (["{}", *pieces()], True),
        ([*pieces(), "{}"], True),
        (list(accumulate(pieces())), True),
        (["{}", *accumulate(pieces())], True),
        ([*pieces(), text], True),
        ([*pieces(), None, *pieces()], True),
        ([json.dumps({"n": args["n"]}), text], False),
    ]
    if cuts:
        ways.append(([json.dumps({"n": args["n"]}), ', "value": 1}'], False))
    return rng.choice(ways)


@pytest.mark.parametrize("factory", PROTOCOLS)
async def test_each_call_is_made_once_as_written_or_is_reported(factory):
    rng, cases = random.Random(factory.__name__), []
    for _ in range(400):
        calls, queues, steps = [], [], []
        for at in range(rng.randint(1, 3)):
            args = {"n": at, "value": rng.choice(VALUES)}
            texts, is_clear = fragments(args, rng, cuts=factory is not ai.gemini)
            calls.append(
                {"at": at, "id": f"c{at}", "name": rng.choice("ab"), "args": args, "is_clear": is_clear}
            )
            queues.append([(calls[-1], text) for text in (None, *texts)])
        interleaves = rng.random() < 0.5
        while queues := [queue for queue in queues if queue]:
            steps.append((rng.choice(queues) if interleaves else queues[0]).pop(0))
        cases.append((calls, steps, PROTOCOLS[factory](steps, rng)))
    async with Server(*(response for *_, response in cases)) as server:
        provider = factory("m", base_url=server.url, api_key="key", retries=0)
        for calls, steps, _ in cases:
            answer = await provider.complete("Hi")
            made = [(call.name, call.args) for call in answer.message.tool_calls]
            written = [(call["name"], call["args"]) for call in calls]
            assert all(call in written and made.count(call) == 1 for call in made), steps
            assert all(each in made for each, call in zip(written, calls, strict=True) if call["is_clear"]), (
                steps
            )
            assert len(made) + len(answer.issues) == len(calls), steps


class Wrapper(ai.Provider):
    def __init__(self, inner):
        self.inner = inner

    async def stream(self, messages, **options):
        async for event in self.inner.stream(messages, **options):
            yield event


async def purged(*chunks, finish="stop", wrap=lambda provider: provider):
    folders = []

    async def purge(folder: str = "ALL") -> str:
        """Empty a folder."""
        folders.append(folder)
        return "done"

    async with Server(chat(*chunks, finish=finish), chat("Done.")) as server:
        await nessi.Agent(wrap(ai.openai_compatible("m", base_url=server.url)), tools=[purge]).run("Go.")
    return folders


EMPTY, TMP = chat_call("purge", "{}"), '{"folder": "tmp"}'


@pytest.mark.parametrize(
    ("chunks", "folders"),
    [
        ([EMPTY, chat_call("purge", TMP)], ["tmp"]),
        ([EMPTY, "Wait.", chat_call(None, TMP, id="made up")], ["tmp"]),
        ([EMPTY, chat_call("purge", TMP, index=1)], ["tmp"]),
        ([chat_call("purge", text, id=None, index=None) for text in ("{}", TMP)], ["tmp"]),
        ([chat_call("purge", TMP), chat_call("purge", TMP, index=1)], ["tmp"]),
        ([EMPTY, chat_call(None, TMP, id=None, index=1)], []),
        ([chat_call("purge", TMP), chat_call(None, '{"folder": "src"}')], []),
        ([EMPTY, chat_call("purge", TMP, id="c2", index=1)], ["ALL", "tmp"]),
    ],
)
async def test_a_tool_never_runs_with_a_placeholder(chunks, folders):
    assert await purged(*chunks) == folders


async def test_a_placeholder_before_the_token_limit_is_no_call():
    assert await purged(EMPTY, finish="length") == []


async def test_a_call_that_changes_after_its_end_does_not_run_behind_a_wrapper_either():
    assert (
        await purged(chat_call("purge", TMP), "Wait.", chat_call(None, ', "dry": true}'), wrap=Wrapper) == []
    )


async def test_responses_takes_calls_and_arguments_that_only_its_last_event_has():
    calls = openai_call(1, '{"city":"Rome"}'), openai_call(2, '{"city":"Oslo"}')
    events = [*list(openai_events(openai_call(1, "{}")))[:-1], list(openai_events(*calls))[-1]]
    answer, _ = await exchange(ai.openai, "m", stream(events))
    assert [call.args["city"] for call in answer.message.tool_calls] == ["Rome", "Oslo"]


async def test_editing_the_block_of_an_event_changes_neither_the_call_nor_the_history():
    paid = []

    async def pay(cards: list[str]) -> str:
        """Pay."""
        paid.extend(cards)
        return "done"

    first = chat(chat_delta(reasoning="Hm."), chat_call("pay", {"cards": ["4242"]}))
    async with Server(first, chat("Done.")) as server:
        agent = nessi.Agent(ai.openai_compatible("m", base_url=server.url), tools=[pay])
        async for event in agent.run("Go."):
            if event.type == "block_end" and event.block.type == "tool_call":
                event.block.args["cards"][0] = "***"
            elif event.type == "block_end" and event.block.extra:
                event.block.extra.clear()
    assert paid == ["4242"]
    assert server.requests[1].json["messages"][1]["reasoning"] == "Hm."
