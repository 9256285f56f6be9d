"""A reader in another thread gets each event in time to act on it."""

import asyncio
import threading

import nessi
from nessi import ai
from nessi.testing import Scripted

_PATIENCE = 20


class Seen(dict):
    """Lets code inside the loop wait until the reader has had an event of some type."""

    def of(self, type):
        return self.setdefault(type, threading.Event())

    def read(self, loop):
        for event in loop:
            self.of(event.type).set()
        return event


def test_it_sees_a_turn_start_while_the_model_is_silent():
    seen = Seen()

    async def answer(request):
        return f"Seen: {await asyncio.to_thread(seen.of('turn_start').wait, _PATIENCE)}"

    assert seen.read(nessi.Agent(Scripted(answer)).run("Hi")).text == "Seen: True"


def test_it_sees_the_start_and_progress_of_a_tool_that_never_awaits():
    seen, in_time = Seen(), []

    async def work(ctx: nessi.ToolContext) -> None:
        in_time.append(seen.of("tool_execution_start").wait(_PATIENCE))
        threading.Event().wait(0.05)  # so that the reader is asleep again
        ctx.progress("half")
        in_time.append(seen.of("tool_progress").wait(_PATIENCE))

    seen.read(nessi.Agent(Scripted(Scripted.call("work"), "Done."), tools=[work]).run("Hi"))
    assert in_time == [True, True]


def test_it_sees_the_deltas_of_a_provider_that_never_awaits():
    seen, in_time = Seen(), []

    class Blocking(ai.Provider):
        name, model = "blocking", "1"

        async def stream(self, messages, **options):
            yield ai.BlockStart("b0", 0, "text")
            yield ai.BlockDelta("b0", "text", "Hello")
            in_time.append(seen.of("block_delta").wait(_PATIENCE))
            yield ai.BlockEnd("b0", 0, ai.Text("Hello"))
            yield ai.UsageEvent(ai.Usage(input=1, output=1), "stop")

    assert seen.read(nessi.Agent(Blocking()).run("Hi")).text == "Hello"
    assert in_time == [True]


def test_steering_sent_at_the_end_of_a_turn_is_in_the_next_request():
    def look() -> str:
        return "Nothing."

    provider = Scripted(*(Scripted.call("look") for _ in range(10)), "Done.")
    loop = nessi.Agent(provider, tools=[look]).run("Hi")
    for event in loop:
        if event.type == "turn_end" and event.turn_index < 10:
            loop.steer(f"After {event.turn_index}")
    assert [each.messages[-1].text for each in provider.requests[1:]] == [f"After {n}" for n in range(10)]
