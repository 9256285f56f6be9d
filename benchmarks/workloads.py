"""What the mock, the workers and the runners agree on. Every peer's process imports it, so it stays light."""

import json
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

SYSTEM_PROMPT = "You are concise."
PROMPT = "How is the weather?"
HELP = "Looks up the weather."
KEY = "not-a-key"
MAX_TURNS = 1000
# The mock counts these in each request and ends its reply with the counts, so a client cannot drop messages.
OLD_MARK, RESULT_MARK = "~old~", "~result~"
_TOKENS = (" It", " stays", " cloudy", " in", " Malmö", ",", " and", " the", " wind", " drops", ".\n")


class Role(IntEnum):
    """What a script's calls go to."""

    PLAIN = 0
    DELEGATES = 1
    """To the sub-agent `helper`, with a `task`."""
    DELEGATES_AS_INPUT = 2
    HELPER = 3
    """Its answer counts as a result. It is sent whole to a client that does not ask for a stream."""
    FIRST = 4
    SECOND = 5
    """These two hand over to each other."""


class Script(NamedTuple):
    """What the mock does. It travels as the model's name, so that the mock needs no state."""

    deltas: int = 10
    gap_ms: int = 0
    """Between deltas. With 0 the reply is a burst: one write."""
    calls: int = 0
    """Turns with one tool call each, before the answer."""
    argument_chars: int = 0
    as_json: int = 0
    fault: int = 0
    """A `mock.Fault`."""
    value_chars: int = 0
    """The answer is a table of about this size, as JSON."""
    role: int = Role.PLAIN
    width: int = 1
    """Delegations in each turn."""

    @classmethod
    def of(cls, model: str) -> Script:
        return cls(*map(int, model.split("-")[1:]))

    @property
    def helper(self) -> Script:
        return Script(self.deltas, role=Role.HELPER)

    @property
    def model(self) -> str:
        return "script-" + "-".join(f"{value:d}" for value in self)

    def answer(self, old_messages: int, results: int) -> list[str]:
        counts = f" ({old_messages}, {results})"
        if self.value_chars:
            rows = [
                {"city": f"Lisbon {row:05}", "days": row % 9, "outlook": prose(54)}
                for row in range(self.value_chars // 100)
            ]
            text = json.dumps({"rows": rows, "counts": counts}, ensure_ascii=False, separators=(",", ":"))
            cuts = [len(text) * index // self.deltas for index in range(self.deltas + 1)]
            return [text[start:end] for start, end in pairwise(cuts)]
        tokens = [_TOKENS[index % len(_TOKENS)] for index in range(self.deltas - 1)]
        return [*tokens, RESULT_MARK if self.role == Role.HELPER else counts]

    def call(self, turn: int) -> tuple[str, dict[str, object]]:
        return f"tool_{turn % 10}", {"city": f"Lisbon {turn}" + prose(self.argument_chars), "days": turn}


class Workload(NamedTuple):
    script: Script = Script()
    method: str = "warm"
    """The function of `worker` that measures it."""
    tools: int = 1
    history: int = 0
    loops: int = 1
    result_chars: int = 0

    @property
    def is_paced(self) -> bool:
        """Its client sleeps for seconds and wakes on any core, so no reading tells which speed it had."""
        return self.script.gap_ms > 0


class Setup(NamedTuple):
    """What a runner is made from."""

    url: str
    """The mock's bare host."""
    model: str
    tools: list[Callable]
    variant: str
    folder: str
    """Empty, and removed afterwards."""
    postgres: str


class Exchange(NamedTuple):
    """Four old messages: a question, a call, its result and an answer."""

    question: str
    call_id: str
    tool: str
    args: dict[str, object]
    result: str
    answer: str


def prose(chars: int) -> str:
    sentence = "".join(_TOKENS)
    return (sentence * (chars // len(sentence) + 1))[:chars]


def exchanges(messages: int) -> Iterator[Exchange]:
    """A history of so many messages, with about 400 characters each."""
    for first in range(0, messages, 4):
        question, city, result, answer = (f"{OLD_MARK} {first + step} {prose(390)}" for step in range(4))
        yield Exchange(question, f"call_old_{first}", "tool_0", {"city": city, "days": 1}, result, answer)


def chat_history(history: list[Exchange]) -> list[dict]:
    messages = []
    for old in history:
        function = {"name": old.tool, "arguments": json.dumps(old.args)}
        calls = [{"id": old.call_id, "type": "function", "function": function}]
        messages.append({"role": "user", "content": old.question})
        messages.append({"role": "assistant", "content": None, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": old.call_id, "content": old.result})
        messages.append({"role": "assistant", "content": old.answer})
    return messages


def responses_history(history: list[Exchange]) -> list[dict]:
    items = []
    for old in history:
        call = {"call_id": old.call_id, "name": old.tool, "arguments": json.dumps(old.args)}
        items.append({"role": "user", "content": old.question})
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": old.call_id, "output": old.result})
        items.append({"role": "assistant", "content": old.answer})
    return items


def make_tool(name: str, on_call: Callable[[str, dict], None], padding: str = "") -> Callable:
    async def forecast(city: str, days: int, units: str = "metric") -> str:
        """Tell the weather in a city for the next days."""
        on_call(name, {"city": city, "days": days})
        return f"{city[:20]}: cloudy for {days} days ({units}) {padding}{RESULT_MARK}"

    forecast.__name__ = forecast.__qualname__ = name
    return forecast


def declaration(tool: Callable, schema_key: str = "parameters") -> dict:
    """A tool of `make_tool`, as one would declare it by hand."""
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": ["city", "days"]}
    return {"name": tool.__name__, "description": tool.__doc__, schema_key: schema}


def chat_tools(tools: list[Callable]) -> list[dict]:
    return [{"type": "function", "function": declaration(tool)} for tool in tools]
