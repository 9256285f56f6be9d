"""Spans and metrics for loops, model requests and tools, by OpenTelemetry's GenAI conventions."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, assert_never
from urllib.parse import urlsplit

import nessi
from nessi.ai import Provider, needs_extra, result_text

with needs_extra("otel"):
    from opentelemetry import metrics, trace

__all__ = ["instrument"]

type _Attributes = dict[str, Any]

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
}
_FINISH_REASONS = {"tool_use": "tool_call", "max_tokens": "length"}
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_LOOP_SECOND_BUCKETS = [0.1 * 2**power for power in range(13)]

_stop: Callable[[], None] | None = None


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    include_content: bool = False,
) -> Callable[[], None]:
    """Report every loop in this process as spans and metrics. A second call replaces the first.

    Args:
        tracer_provider: Where spans go. The default is OpenTelemetry's global provider.
        meter_provider: Where metrics go. The default is the global provider.
        include_content: Also record prompts, messages, tool arguments and results, and the text of errors.

    Returns:
        A function that stops the reporting.
    """
    global _stop
    remove = nessi.observe(_Telemetry(tracer_provider, meter_provider, include_content).observe)

    def stop() -> None:
        global _stop
        if _stop is stop:
            _stop = None
            remove()

    if _stop:
        _stop()
    _stop = stop
    return stop


@dataclass(slots=True)
class _Operation:
    span: trace.Span
    labels: _Attributes
    """The attributes that also go on metrics. Each must have only a few possible values."""
    shows_content: bool

    def set(self, attributes: Mapping[str, Any]) -> None:
        self.span.set_attributes(_present(attributes))

    def label(self, labels: Mapping[str, Any]) -> None:
        self.labels |= _present(labels)
        self.set(labels)

    def fail(self, error_type: str, text: str | None = None) -> None:
        self.label({"error.type": error_type})
        self.span.set_status(trace.StatusCode.ERROR, text if self.shows_content else None)


class _Telemetry:
    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        include_content: bool,
    ) -> None:
        self._tracer = trace.get_tracer("nessi", version("nessi"), tracer_provider)
        self._include_content = include_content
        meter = metrics.get_meter("nessi", version("nessi"), meter_provider)

        def histogram(name: str, unit: str, buckets: list[Any]) -> metrics.Histogram:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)

        self._tokens = histogram("gen_ai.client.token.usage", "{token}", _TOKEN_BUCKETS)
        self._durations = {
            "invoke_agent": histogram("gen_ai.invoke_agent.duration", "s", _LOOP_SECOND_BUCKETS),
            "chat": histogram("gen_ai.client.operation.duration", "s", _SECOND_BUCKETS),
            "execute_tool": histogram("gen_ai.execute_tool.duration", "s", _SECOND_BUCKETS),
        }

    def observe(self, step: nessi.Step) -> AbstractContextManager[None]:
        match step:
            case nessi.LoopStep():
                return self._loop(step)
            case nessi.RequestStep():
                return self._request(step)
            case nessi.ToolStep():
                return self._tool(step)
            case _:
                assert_never(step)

    @contextmanager
    def _operation(self, name: str, target: str, labels: _Attributes) -> Iterator[_Operation]:
        labels = _present({"gen_ai.operation.name": name, **labels})
        started = time.perf_counter()
        with self._tracer.start_as_current_span(
            f"{name} {target}",
            kind=trace.SpanKind.CLIENT if name == "chat" else trace.SpanKind.INTERNAL,
            attributes=labels,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            operation = _Operation(span, labels, self._include_content and span.is_recording())
            try:
                yield operation
            except Exception as error:  # being cancelled is no failure
                operation.fail(type(error).__qualname__)
                raise
            finally:
                self._durations[name].record(time.perf_counter() - started, operation.labels)

    @contextmanager
    def _loop(self, step: nessi.LoopStep) -> Iterator[None]:
        labels = {"gen_ai.agent.name": step.agent_id, **_model(step.provider)}
        with self._operation("invoke_agent", step.agent_id, labels) as operation:
            operation.set({"gen_ai.conversation.id": step.conversation_id, "nessi.loop.id": step.loop_id})
            if operation.shows_content and step.input:
                operation.set({"gen_ai.input.messages": result_text([_message(step.input)])})
            yield
            if not (end := step.end):
                return
            # No usage here: a resumed or repeated loop's aggregate holds requests that earlier spans reported.
            operation.set({"nessi.loop.end_reason": end.reason})
            if end.reason not in ("stop", "paused", "aborted"):
                issue = end.error if end.reason == "error" else None
                operation.fail(issue.kind if issue else end.reason, issue.message if issue else None)
            if operation.shows_content and end.reason == "stop":
                answer = nessi.AssistantMessage([nessi.Text(end.text)])
                operation.set({"gen_ai.output.messages": _output(answer, "stop")})

    @contextmanager
    def _request(self, step: nessi.RequestStep) -> Iterator[None]:
        provider, request = step.provider, step.request
        with self._operation("chat", provider.model, _model(provider) | _address(provider)) as operation:
            operation.set(
                {
                    "gen_ai.request.temperature": request.temperature,
                    "gen_ai.request.max_tokens": request.max_output_tokens,
                    "gen_ai.output.type": "json" if request.response_format else None,
                }
            )
            if operation.shows_content:
                operation.set(_request_content(request))
            try:
                yield
            finally:  # an interrupted request has used tokens too
                self._report_reply(operation, step)

    def _report_reply(self, operation: _Operation, step: nessi.RequestStep) -> None:
        # After a fallback, another vendor has answered than the one that was asked.
        if step.origin:
            vendor, _, model = step.origin.partition(":")
            operation.label({"gen_ai.provider.name": _vendor(vendor), "gen_ai.response.model": model})
        if usage := step.usage:
            operation.set(_usage(usage))
            if not usage.estimated:  # the conventions allow no guesses in this metric
                self._tokens.record(usage.input, operation.labels | {"gen_ai.token.type": "input"})
                self._tokens.record(usage.output, operation.labels | {"gen_ai.token.type": "output"})
        ending = (step.message and step.message.stop_reason) or ("error" if step.failure else "interrupted")
        reason = _FINISH_REASONS.get(ending, ending)
        operation.set({"gen_ai.response.finish_reasons": [reason]})
        if operation.shows_content and step.message:
            operation.set({"gen_ai.output.messages": _output(step.message, reason)})
        if issue := step.failure:
            operation.fail(str(issue.status or issue.kind), issue.message)

    @contextmanager
    def _tool(self, step: nessi.ToolStep) -> Iterator[None]:
        labels = {"gen_ai.tool.name": step.tool.name, "gen_ai.tool.type": "function"}
        with self._operation("execute_tool", step.tool.name, labels) as operation:
            operation.set(
                {"gen_ai.tool.call.id": step.call.id, "gen_ai.tool.description": step.tool.description}
            )
            if operation.shows_content:
                operation.set({"gen_ai.tool.call.arguments": result_text(step.call.args)})
            yield
            if step.result and step.result.is_error and step.issue:
                operation.fail(step.issue.reason or step.issue.kind, step.issue.message)
            elif step.result and operation.shows_content:
                operation.set({"gen_ai.tool.call.result": result_text(step.result.result)})


def _present(attributes: Mapping[str, Any]) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _vendor(name: str) -> str:
    return _PROVIDER_NAMES.get(name, name)


def _model(provider: Provider) -> _Attributes:
    return {"gen_ai.provider.name": _vendor(provider.name), "gen_ai.request.model": provider.model}


def _address(provider: Provider) -> _Attributes:
    base_url = provider.base_url if isinstance(provider, nessi.ai.HttpProvider | nessi.ai.Wrapper) else ""
    url = urlsplit(base_url)
    return {
        "server.address": url.hostname,
        "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
    }


def _usage(usage: nessi.Usage) -> _Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning or None,
        "nessi.usage.estimated": usage.estimated or None,
    }


def _request_content(request: nessi.ai.Request) -> _Attributes:
    prompt = request.system_prompt
    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
        }
        for tool in request.functions
    ] + [
        {"type": "vendor", "name": tool.name}
        for tool in request.tools
        if isinstance(tool, nessi.ai.VendorTool)
    ]
    return {
        "gen_ai.system_instructions": result_text([_part(prompt)]) if prompt else None,
        "gen_ai.input.messages": result_text([_message(message) for message in request.messages]),
        "gen_ai.tool.definitions": result_text(tools) if tools else None,
    }


def _output(message: nessi.AssistantMessage, finish_reason: str) -> str:
    return result_text([_message(message) | {"finish_reason": finish_reason}])


def _message(message: nessi.Message) -> _Attributes:
    if isinstance(message, nessi.ToolResultMessage):
        response = {"type": "tool_call_response", "id": message.call_id, "response": message.result}
        return {"role": "tool", "parts": [response, *map(_part, message.files)]}
    return {"role": message.role, "parts": [_part(part) for part in message.content]}


def _part(part: str | nessi.Block) -> _Attributes:
    match part:
        case str(text) | nessi.Text(text=text):
            return {"type": "text", "content": text}
        case nessi.Thinking():
            return {"type": "reasoning", "content": part.thinking}
        case nessi.ToolCall():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.args}
        case nessi.VendorBlock():  # its data is long, and mostly encrypted
            return {"type": "vendor", "name": part.name}
        case nessi.File():  # its bytes would outgrow what collectors take
            return {"type": "attachment", "mime_type": part.media_type}
        case _:
            assert_never(part)
