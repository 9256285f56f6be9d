"""What is measured. A suite is made of cases, and a case of the entries that are compared in it."""

from typing import NamedTuple

from .harness import Entry
from .workloads import Role, Script, Workload


class Case(NamedTuple):
    entries: dict[str, Entry]
    unit: str = "ms"
    per: int = 1
    """The deltas or turns that a time is divided by."""

    def scaled(self, seconds: float) -> float:
        return seconds * (1e6 if self.unit.startswith("µs") else 1e3) / self.per


NESSI, FLOOR, PLAIN = "nessi", "aiohttp floor", "plain async"
ON_SQLITE, WEB = "nessi on SQLite", "web app on SQLite"
INTERFACES = {NESSI: "", "sync API": "sync", "nessi chat": "chat", ON_SQLITE: "sqlite", WEB: "web"}
NEW_WORKER, IN_MEMORY = "nessi, new worker", "bare SDK, in memory"
COMPACTED = ("compacted 100", "compacted 10,000")
PEERS = {
    "bare openai SDK": "openai_sdk",
    "Agno": "agno",
    "Strands": "strands",
    "OpenAI Agents": "openai_agents",
    "LangChain": "langchain",
    "Pydantic AI": "pydantic_ai",
}
VENDORS = (
    "Responses",
    "Anthropic",
    "Gemini",
    "Mistral",
    "Ollama",
    "Bedrock",
    "Vertex Gemini",
    "Vertex Claude",
)

_STANDARD = {
    "stream": (Workload(Script(2000)), "µs a delta", 2000),
    "paced": (Workload(Script(200, gap_ms=5)), "µs a delta", 200),
    "tools": (Workload(Script(5, calls=20), tools=10), "ms a turn", 21),
    "history": (Workload(history=1000), "ms", 1),
    "fanout": (Workload(Script(200, gap_ms=20), "fanout", loops=200), "µs a delta", 200 * 200),
    "cold": (Workload(method="cold"), "ms", 1),
    "short": (Workload(), "ms", 1),
}


def _case(name: str, runners: dict[str, str], needs: str = "", **changes: object) -> Case:
    workload, unit, per = _STANDARD[name]
    workload = workload._replace(**changes)
    return Case({label: Entry(runner, workload, needs) for label, runner in runners.items()}, unit, per)


def _interfaces(name: str) -> Case:
    case = _case(name, {PLAIN: "nessi", "sync API": "nessi_sync", "tool resolver": "nessi:resolver"})
    plain = case.entries[PLAIN].workload
    calls = plain.script.calls
    case.entries["TLS"] = Entry("nessi", plain, "tls")
    if not calls:
        case.entries["complete()"] = Entry("nessi_complete", plain)
    as_json = plain._replace(script=plain.script._replace(as_json=1), tools=plain.tools if calls else 0)
    case.entries["structured()"] = Entry("nessi_structured", as_json)
    if name != "short":  # one short reply from the command line is `cold`
        case.entries["nessi chat"] = Entry("nessi_cli", plain)
    return case


def _tenfold(size: int, workload_of, runner: str = "nessi") -> Case:
    return Case({"a tenth": Entry(runner, workload_of(size // 10)), "full": Entry(runner, workload_of(size))})


def _feature(workload: Workload, peers: dict[str, str], unit: str, per: int, variant: str = "") -> Case:
    ours = {label: f"nessi_agents:{variant} {word}".strip(": ") for label, word in INTERFACES.items()}
    if workload.history:  # the others would have to read it from a file, which `reopening` measures
        ours = {label: ours[label] for label in (NESSI, "sync API")}
    return Case({label: Entry(runner, workload) for label, runner in (ours | peers).items()}, unit, per)


def _middleware(history: int) -> Case:
    workload, unit, per = _STANDARD["tools"]
    case = _feature(workload._replace(history=history), {}, unit, per, "middleware")
    case.entries[NESSI] = Entry(
        "nessi_agents:middleware", workload._replace(history=history, method="paired")
    )
    return case


def _value(chars: int) -> Workload:
    return Workload(Script(chars // 6, value_chars=chars))


def _delegating(calls: int, width: int = 1) -> Workload:
    return Workload(Script(5, calls=calls, role=Role.DELEGATES, width=width))


_TYPED = {"Pydantic AI": "pydantic_ai_agents"}
_TEAMS = {"OpenAI Agents": "openai_agents_teams", **_TYPED}


def _reopening(needs: str, agents_runner: str) -> Case:
    def reopened(runner: str, history: int = 1000) -> Entry:
        return Entry(runner, Workload(method="reopened", history=history), needs)

    return Case(
        {
            NESSI: reopened("nessi_reopened"),
            NEW_WORKER: reopened("nessi_reopened:new"),
            IN_MEMORY: Entry("openai_sdk", Workload(history=1000)),
            "LangGraph": reopened("langgraph_stores"),
            "OpenAI Agents": reopened(agents_runner),
            COMPACTED[0]: reopened("nessi_reopened:compacted", 100),
            COMPACTED[1]: reopened("nessi_reopened:compacted", 10_000),
        }
    )


_EVERYONE = {NESSI: "nessi", **PEERS, FLOOR: "floor_aiohttp"}
_STORED = {NESSI: "nessi_stores", "LangGraph": "langgraph_stores"}
_LONG_LOOP = Workload(Script(5, calls=500), "drift", tools=10)
_CROWD = Workload(Script(40, gap_ms=100), "fanout", loops=2000)

SUITES: dict[str, dict[str, Case]] = {
    "peers": {
        name: _case(name, _EVERYONE) for name in ("stream", "tools", "history", "cold", "paced", "fanout")
    },
    "vendors": {
        f"{vendor} {name}": _case(name, {NESSI: f"nessi:{runner}", "SDK": f"{runner}_sdk"})
        for vendor in VENDORS
        for runner in [vendor.lower().replace(" ", "_")]
        for name in ("stream", "history")
    },
    "interfaces": {
        **{name: _interfaces(name) for name in ("stream", "tools", "short")},
        "cold": _case("cold", {PLAIN: "nessi", "nessi chat": "nessi_cli"}),
    },
    "agents": {
        "value": _feature(_value(100_000), _TYPED, "ms", 1),
        "paced value": _feature(Workload(Script(1000, gap_ms=2, value_chars=100_000)), _TYPED, "ms", 1),
        "middleware": _middleware(0),
        "middleware, 1,000 messages": _middleware(1000),
        "delegation": _feature(_delegating(10), _TEAMS, "ms each", 10),
        "hand-over": _feature(Workload(Script(5, calls=10, role=Role.FIRST)), _TEAMS, "ms each", 10),
        "1 MB value": _tenfold(10**6, _value, "nessi_agents"),
        "100 parallel sub-agents": _tenfold(100, lambda size: _delegating(1, size), "nessi_agents"),
    },
    "stores": {
        "SQLite": _case("tools", _STORED | {"OpenAI Agents": "openai_agents_stores"}, method="stored"),
        "Postgres": _case("tools", _STORED, "postgres", method="stored"),
    },
    "reopening": {
        "SQLite": _reopening("", "openai_agents_stores"),
        "Postgres": _reopening("postgres", "openai_agents_postgres"),
    },
    "growth": {
        "10,000 old messages": _tenfold(10_000, lambda size: Workload(history=size)),
        "1 MB argument in fragments": _tenfold(
            10**6, lambda size: Workload(Script(calls=1, argument_chars=size))
        ),
        "10 MB result": _tenfold(10**7, lambda size: Workload(Script(calls=1), result_chars=size)),
        "200 tools, 21 turns": _tenfold(200, lambda size: Workload(Script(5, calls=20), tools=size)),
        "200 tools, defined and sent once": _tenfold(200, lambda size: Workload(method="define", tools=size)),
        "long loop": Case({NESSI: Entry("nessi", _LONG_LOOP)}, "ms a turn", 501),
        "crowd": Case({NESSI: Entry("nessi", _CROWD)}, "µs a delta", 2000 * 40),
    },
}
