"""Spans and metrics as the OpenTelemetry SDK collects them."""

import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode
from pydantic import create_model

import nessi
import nessi.otel
from nessi.testing import Scripted
from tests.support.server import HANG, Response, Server, chat, chat_delta, document


class Collector:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.tracing.get_tracer("application")
        self.metering = MeterProvider([self.reader], shutdown_on_exit=False)

    def instrument(self, **options):
        self.stop = nessi.otel.instrument(
            tracer_provider=self.tracing, meter_provider=self.metering, **options
        )

    def spans(self, start=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]

    def paths(self):
        """Each span's name after those of its ancestors, in the order of their ends."""
        by_id = {span.context.span_id: span for span in self.spans()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return [path(span) for span in self.spans()]

    def metrics(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        scopes = [scope for scope in resource.scope_metrics if scope.scope.name == "nessi"]
        return {metric.name: metric for scope in scopes for metric in scope.metrics}


@pytest.fixture
def otel(caplog):
    collector = Collector()
    collector.instrument()
    yield collector
    collector.stop()
    # OpenTelemetry only logs a bad attribute, or a context that is left in another task.
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]


def weather(city: str) -> str:
    """Tell the weather."""
    if city == "secret-nowhere":
        raise nessi.ToolError("secret-error")
    if city == "secret-crash":
        raise KeyError("secret-exception")
    return "secret-sun"


def tool_loop(**options):
    usage = nessi.Usage(100, 20, cache_read=60, cache_write=10, reasoning=5)
    blocks = [nessi.Thinking("secret-thought"), nessi.ToolCall("c1", "weather", {"city": "secret-city"})]
    answer = nessi.AssistantMessage([nessi.Text("secret-answer")], usage=nessi.Usage(130, 7))
    provider = Scripted(nessi.AssistantMessage(blocks, usage=usage), answer)
    agent = nessi.Agent(
        provider, system_prompt="secret-prompt", tools=[weather], temperature=0.0, max_output_tokens=50
    )
    return agent.run(["secret-input", nessi.File("c2VjcmV0", "image/png")], **options)


async def test_a_loop_gives_the_conventional_spans(otel):
    await tool_loop(loop_id="l1")
    model = {"gen_ai.provider.name": "scripted", "gen_ai.request.model": "scripted"}
    request, tool, last, loop = otel.spans()
    assert [(span.name, span.kind, span.status.status_code) for span in (request, tool, loop)] == [
        ("chat scripted", SpanKind.CLIENT, StatusCode.UNSET),
        ("execute_tool weather", SpanKind.INTERNAL, StatusCode.UNSET),
        ("invoke_agent main", SpanKind.INTERNAL, StatusCode.UNSET),
    ]
    assert dict(request.attributes) == model | {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.response.model": "scripted",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_creation.input_tokens": 10,
        "gen_ai.usage.reasoning.output_tokens": 5,
    }
    assert dict(tool.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "weather",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.description": "Tell the weather.",
    }
    assert last.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert dict(loop.attributes) == model | {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "main",
        "nessi.loop.id": "l1",
        "nessi.loop.end_reason": "stop",
    }


async def test_names_are_those_of_the_conventions_package(otel, tmp_path):
    otel.instrument(include_content=True)
    async with nessi.stores.SQLite(tmp_path / "db") as db:
        await tool_loop(store=db.session("s1"))
    await nessi.Agent(Scripted('{"n": 1}', native_formats=True)).structured(
        "One?", output=create_model("One", n=int)
    )
    used = {name for span in otel.spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert {"gen_ai.output.type", "gen_ai.tool.call.result"} <= used
    assert used <= {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    assert otel.spans("invoke_agent")[0].attributes["gen_ai.conversation.id"] == "s1"


async def test_metrics_count_each_request_once(otel):
    store = nessi.MemoryStore()
    await tool_loop(store=store, loop_id="l1")
    await tool_loop(store=store, loop_id="l1")  # gives the stored end
    metrics = otel.metrics()
    tokens = metrics.pop(gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE)
    points = tokens.data.data_points
    assert {point.attributes["gen_ai.token.type"]: point.sum for point in points} == {
        "input": 230,
        "output": 27,
    }
    assert (tokens.unit, points[0].explicit_bounds[-1]) == ("{token}", 67108864)
    assert {name: (m.unit, [point.count for point in m.data.data_points]) for name, m in metrics.items()} == {
        gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION: ("s", [2]),
        "gen_ai.execute_tool.duration": ("s", [1]),
        "gen_ai.invoke_agent.duration": ("s", [2]),
    }
    assert sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in otel.spans()) == 230


async def test_spans_of_tools_and_sub_agents_nest_also_in_parallel_and_in_threads(otel):
    @nessi.tool(parallel=True)
    def blocking() -> None:
        otel.tracer.start_span("query").end()

    @nessi.tool(parallel=True)
    async def delegate() -> None:
        await nessi.Agent(Scripted("Hi."), agent_id="helper").run("Go.")

    provider = Scripted([Scripted.call("blocking"), Scripted.call("delegate")], "Done.")
    with otel.tracer.start_as_current_span("request"):
        await nessi.Agent(provider, tools=[blocking, delegate]).run("Go.")
    assert {
        "request > invoke_agent main > chat scripted",
        "request > invoke_agent main > execute_tool blocking > query",
        "request > invoke_agent main > execute_tool delegate > invoke_agent helper > chat scripted",
    } <= set(otel.paths())


def test_the_sync_api_keeps_the_callers_span_as_parent(otel):
    with otel.tracer.start_as_current_span("request"):
        nessi.wait(tool_loop())
        list(tool_loop())
    assert otel.paths().count("request > invoke_agent main") == 2


@pytest.mark.parametrize("leave", ["break", "cancel"])
async def test_a_reader_never_holds_a_span_and_may_leave_at_any_time(otel, leave):
    seen, started = [], asyncio.Event()

    async def read(agent):
        async for event in agent.run("Go."):
            seen.append(trace.get_current_span())
            if event.type == "block_delta":
                started.set()
                if leave == "break":
                    break

    async with Server(Response([chat_delta(content="Hel"), HANG])) as server:
        reader = asyncio.create_task(read(nessi.Agent(nessi.ai.openai_compatible("m", base_url=server.url))))
        await started.wait()
        if leave == "cancel":
            reader.cancel()
        async with asyncio.timeout(30):
            while len(otel.spans()) < 2:
                await asyncio.sleep(0.01)
    assert set(seen) == {trace.INVALID_SPAN}
    assert otel.paths() == ["invoke_agent main > chat m", "invoke_agent main"]
    assert [span.status.status_code for span in otel.spans()] == [StatusCode.UNSET] * 2
    assert otel.spans("chat")[0].attributes["nessi.usage.estimated"] is True
    assert gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE not in otel.metrics()


async def failing_loops():
    calls = [Scripted.call("weather", city=city) for city in ("secret-nowhere", "secret-crash")]
    await nessi.Agent(Scripted(calls, "Sorry."), tools=[weather]).run("Go.")
    async with Server(document({"error": {"message": "secret-refusal"}}, 400)) as server:
        with pytest.raises(nessi.LoopError):
            await nessi.Agent(nessi.ai.openai_compatible("m", base_url=server.url)).run("Go.")


async def test_failures_have_a_type_and_no_text_or_content_leaves(otel):
    await tool_loop()
    await failing_loops()
    failed = [span for span in otel.spans() if span.status.status_code == StatusCode.ERROR]
    assert [(span.name, span.attributes["error.type"]) for span in failed] == [
        ("execute_tool weather", "tool_error"),
        ("execute_tool weather", "exception"),
        ("chat m", "400"),
        ("invoke_agent main", "provider_error"),
    ]
    points = otel.metrics()[gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION].data.data_points
    assert {point.attributes.get("error.type") for point in points} == {None, "400"}
    assert "secret" not in "".join(span.to_json() for span in otel.spans())
    assert "secret" not in repr(otel.metrics())


async def test_content_comes_when_asked_for(otel):
    otel.instrument(include_content=True)
    await tool_loop()
    _, tool, request, loop = (span.attributes for span in otel.spans())
    question = [{"type": "text", "content": "secret-input"}, {"type": "attachment", "mime_type": "image/png"}]
    call = {"type": "tool_call", "id": "c1", "name": "weather", "arguments": {"city": "secret-city"}}
    assert json.loads(request["gen_ai.input.messages"]) == [
        {"role": "user", "parts": question},
        {"role": "assistant", "parts": [{"type": "reasoning", "content": "secret-thought"}, call]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "secret-sun"}]},
    ]
    answer = [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "secret-answer"}],
            "finish_reason": "stop",
        }
    ]
    assert (
        json.loads(request["gen_ai.output.messages"]) == json.loads(loop["gen_ai.output.messages"]) == answer
    )
    assert json.loads(request["gen_ai.system_instructions"]) == [{"type": "text", "content": "secret-prompt"}]
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == call["arguments"]
    assert tool["gen_ai.tool.call.result"] == "secret-sun"

    await failing_loops()
    descriptions = " ".join(span.status.description or "" for span in otel.spans())
    assert "secret-error" in descriptions
    assert "secret-refusal" in descriptions
    assert "secret-exception" not in descriptions


async def test_a_request_is_booked_to_the_provider_that_answered(otel):
    async with Server(document({}, 503)) as down, Server(chat("Hi.")) as up:
        first = nessi.ai.vllm("big", base_url=down.url, retries=0)
        second = nessi.ai.mistral("small", base_url=up.url, api_key="key")
        await nessi.Agent(second).run("Go.")
        await nessi.Agent(nessi.ai.fallback(first, second)).run("Go.")
    direct, fallen_back = (span.attributes for span in otel.spans("chat"))
    assert f"http://{direct['server.address']}:{direct['server.port']}" == up.url
    vendor = gen_ai_attributes.GenAiProviderNameValues.MISTRAL_AI.value
    for attributes in (direct, fallen_back):
        assert (attributes["gen_ai.provider.name"], attributes["gen_ai.response.model"]) == (vendor, "small")


async def test_a_second_call_replaces_the_first_and_stopping_ends_it(otel):
    stop_first = otel.stop
    otel.instrument()
    stop_first()
    await tool_loop()
    otel.stop()
    await tool_loop()
    assert len(otel.spans()) == 4


def test_opentelemetry_is_not_imported_when_off():
    program = (
        "import sys, nessi, nessi.testing as t; nessi.wait(nessi.Agent(t.Scripted('Hi.')).run('Go.'));"
        "print('opentelemetry' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("name", "convention"),
    {
        "anthropic": "ANTHROPIC",
        "azure": "AZURE_AI_OPENAI",
        "deepseek": "DEEPSEEK",
        "gemini": "GCP_GEMINI",
        "groq": "GROQ",
        "mistral": "MISTRAL_AI",
        "openai": "OPENAI",
        "xai": "X_AI",
    }.items(),
)
async def test_a_vendor_has_the_name_that_the_conventions_give_it(otel, name, convention):
    async with Server(document({}, 401)) as server:
        with pytest.raises(nessi.LoopError):
            await nessi.Agent(nessi.ai.provider(f"{name}:m", base_url=server.url, api_key="key")).run("Go.")
    names = {span.attributes["gen_ai.provider.name"] for span in otel.spans()}
    assert names == {gen_ai_attributes.GenAiProviderNameValues[convention].value}
