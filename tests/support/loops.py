"""Short ways to run loops and to compare what came out."""

import asyncio
import json

import nessi
from nessi.testing import Scripted


def call(name, id="c1", **args):
    return nessi.ToolCall(id, name, args)


def agent_of(*replies, **options):
    return nessi.Agent(Scripted(*replies), **options)


def echo(request):
    return f"Re: {request.messages[-1].text}"


class Gate:
    """Its `wait` is a tool that runs until the test opens the gate."""

    def __init__(self):
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def wait(self) -> str:
        """Wait for the test."""
        self.reached.set()
        await self.open.wait()
        return "waited"


async def collect(events):
    events = [event async for event in events]
    assert_balanced(events)
    assert nessi.from_json(nessi.to_json(events), list[nessi.Event]) == events
    return events


def brief(event):
    match event:
        case nessi.BlockStart():
            return f"block_start {event.kind}"
        case nessi.BlockDelta():
            return f"delta {event.delta}"
        case nessi.BlockEnd(block=None):
            return "block_end None"
        case nessi.UsageEvent():
            return f"usage {event.finish_reason}"
        case nessi.IssueEvent():
            return f"issue {event.issue.kind} {event.issue.reason}"
        case nessi.TurnStart(resumed=True):
            return "turn_start resumed"
        case nessi.TurnEnd(message=None):
            return "turn_end None"
        case nessi.ToolExecutionStart():
            return f"start {event.call_id}"
        case nessi.ToolActionRequest():
            return f"request {event.kind}"
        case nessi.ToolProgress():
            return f"progress {event.data}"
        case nessi.ToolExecutionEnd():
            outcome = "paused" if event.paused else "error" if event.is_error else json.dumps(event.result)
            return f"end {event.call_id} {outcome}"
        case nessi.SteerApplied():
            return f"steer {event.message}"
        case nessi.LoopEnd():
            return f"loop_end {event.reason}"
    return event.type


def story(events, blocks=True):
    hidden = () if blocks else ("block_start", "block_delta", "block_end", "usage")
    return [brief(event) for event in events if event.type not in hidden]


def assert_balanced(events):
    """Every start has its end, inside its turn and its loop."""
    open_now = set()
    for event in events:
        what, _, edge = event.type.rpartition("_")
        key = what, getattr(event, "block_id", None) or getattr(event, "call_id", None)
        if edge == "start":
            assert key not in open_now, story(events)
            open_now.add(key)
        elif edge == "end":
            open_now.remove(key)
            assert what != "turn" or open_now == {("loop", None)}, story(events)
        elif edge == "delta":
            assert key in open_now
    assert not open_now, story(events)
    assert [event.type for event in events if event.type.startswith("loop_")] == ["loop_start", "loop_end"]
    assert (events[0].type, events[-1].type) == ("loop_start", "loop_end")
    assert len({event.loop_id for event in events}) == 1


async def results(store):
    """Each stored result by call id; for an error, its reason."""
    return {
        message.call_id: message.result["reason"] if message.is_error else message.result
        for message in await store.messages()
        if isinstance(message, nessi.ToolResultMessage)
    }


class ListStore(nessi.Store):
    """A store with only the two required methods, which keeps JSON as a database would."""

    def __init__(self, rows=()):
        self.rows = list(rows)
        self.rows_read = 0

    async def load(self, after):
        self.rows_read += len(self.rows[after:])
        return [nessi.from_json(row, nessi.Record) for row in self.rows[after:]]

    async def append(self, records, expected_length):
        if len(self.rows) != expected_length:
            raise LookupError("wrong length")
        self.rows += map(nessi.to_json, records)
