"""Structured output: the ordinary loop, with a schema to meet and one correction if it is missed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

from ._aggregate import Aggregate
from ._base.callbacks import settled
from ._base.json import encode, to_json
from ._context import LoopContext, ToolContext
from ._errors import LoopError, StructuredErrorCode, StructuredOutputError, ToolError
from ._events import LoopEnd, Steer
from ._log.conversation import Conversation
from ._loop.handle import Loop
from ._loop.inbox import ask_steering
from ._loop.lifecycle import Answering
from ._loop.settings import RunOptions, Settings
from ._loop.turns import Goal
from ._tools.definition import Tool, ToolLike, Toolset
from ._tools.extract import extract_json
from .ai import AssistantMessage, ResponseFormat, UserMessage

T = TypeVar("T")
SUBMIT = "submit_result"
_WRAPPER = "value"


@dataclass(frozen=True)
class StructuredMeta:
    mode: Literal["native", "fallback", "repair", "tool_loop"]
    attempts: int
    """The model's replies."""


@dataclass(frozen=True)
class Structured(Generic[T]):
    output: T
    meta: StructuredMeta
    aggregate: Aggregate


class OutputType:
    """A type with its schema. Vendors want an object at the root, so anything else is wrapped in one."""

    def __init__(self, annotation: Any) -> None:
        from pydantic import TypeAdapter

        from ._tools.signature import schema_of

        self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        schema = schema_of(self._adapter)
        definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        if "$ref" in schema:  # a recursive model
            schema = definitions["$defs"][schema["$ref"].rpartition("/")[2]]
        self._is_wrapped = schema.get("type") != "object"
        if self._is_wrapped:
            schema = {"type": "object", "properties": {_WRAPPER: schema}, "required": [_WRAPPER]}
        self.schema: dict[str, Any] = schema | definitions
        self.schema_text = to_json(self.schema)

    def validate(self, value: object) -> Any:
        """Raises `ValueError`, saying what is wrong."""
        from pydantic import ValidationError

        from ._tools.signature import explain

        if self._is_wrapped and isinstance(value, dict) and value.keys() == {_WRAPPER}:
            value = value[_WRAPPER]
        try:
            return self._adapter.validate_json(encode(value))
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def parse(self, text: str) -> Any:
        return self.validate(extract_json(text))


_output_type = lru_cache(maxsize=256)(OutputType)


class Extraction:
    def __init__(self, agent: Settings, output: Any, name: str, options: RunOptions) -> None:
        try:
            self._type = _output_type(output)
        except TypeError:  # not hashable
            self._type = OutputType(output)
        if options.get("on_request") == "wait":
            raise ValueError('structured() has nobody to answer a request. Use run() for on_request="wait".')
        self._agent = agent
        self._options = options
        self._format = ResponseFormat(self._type.schema, name)
        self._uses_tools = agent.fixed_tools is None or bool(agent.fixed_tools.specs)
        self._is_native = not self._uses_tools and agent.provider.supports_format(self._format)

    async def result(self, input: UserMessage | None) -> Structured[Any]:
        goal = Goal(self._is_over, self._format if self._is_native else None)
        run = self._run = Answering(
            self._variant(), self._options | RunOptions(steering=self._steering), input, goal
        )
        try:
            end = await Loop(run)
        except LoopError as error:
            if isinstance(run.cause, StructuredOutputError):
                raise _error(error.result, run.cause.code, str(run.cause)) from None
            code: StructuredErrorCode = "max_turns" if error.result.reason == "max_turns" else "loop_failed"
            raise _error(
                error.result, "truncated" if _was_cut_off(error.result) else code, str(error)
            ) from error
        return self._read(end)

    def _variant(self) -> Settings:
        agent = self._agent
        if self._uses_tools:
            # A response format would rule out calls on some servers, and some models refuse a forced call.
            instruction = f"When you have the final result, call {SUBMIT} with it. Do not answer in text."
            tools = (
                self._with_submit(agent.fixed_tools.by_name.values()) if agent.fixed_tools else self._resolve
            )
        else:
            # Said in native mode too: local servers enforce a schema without showing it to the model.
            instruction = f"Reply with JSON alone that fits this JSON Schema:\n{self._type.schema_text}"
            tools = []
        prompt = f"{agent.system_prompt}\n\n{instruction}" if agent.system_prompt else instruction
        return Settings(**agent.options_with(system_prompt=prompt, tools=tools))

    async def _resolve(self, ctx: LoopContext[Any]) -> list[ToolLike]:
        tools = self._agent.tools
        return self._with_submit(await settled(tools(ctx)) if callable(tools) else tools)

    def _with_submit(self, tools: Iterable[ToolLike]) -> list[ToolLike]:
        members = Toolset(tools).by_name.values()
        for tool in members:
            if tool.is_client or tool.needs_approval or tool.name == SUBMIT:
                message = (
                    f"structured() cannot use the tool {tool.name}: client tools and approvals need agent.run(), "
                    f"and the name {SUBMIT} is taken."
                )
                raise StructuredOutputError(message, "unsupported_tool", Aggregate())
        description = f"Submit the final {self._format.name}."
        submit = Tool.from_schema(
            self._type.schema, self._submit, name=SUBMIT, description=description, idempotent=True
        )
        submit.schema_check = None
        return [*members, submit]

    async def _submit(self, args: dict[str, Any], ctx: ToolContext[Any]) -> str:
        try:
            self._type.validate(args)
        except ValueError as error:
            raise ToolError(f"Invalid result: {error}") from None
        return "Accepted."

    def _is_over(self, conversation: Conversation) -> bool:
        turns = conversation.loops[self._run.loop_id].turns
        results = (
            turns[-1].results.values()
            if turns and not isinstance(conversation.messages[-1], UserMessage)
            else ()
        )
        return conversation.answered or any(each.name == SUBMIT and not each.is_error for each in results)

    async def _steering(self, ctx: LoopContext[Any]) -> list[Steer]:
        """The caller's steering, or else a correction, whose fixed id lets it be sent only once."""
        callback = self._options.get("steering")
        if callback and (found := await ask_steering(callback, ctx)):
            return found
        last = ctx.messages[-1]
        if not isinstance(last, AssistantMessage) or last.tool_calls or last.stop_reason != "stop":
            return []
        if self._uses_tools:
            return [Steer(f"Call {SUBMIT} with the final result now.", f"{ctx.loop_id}:repair")]
        try:
            self._type.parse(last.text)
        except ValueError as error:
            return [
                Steer(
                    f"That reply is invalid: {error}. Send the corrected JSON alone.", f"{ctx.loop_id}:repair"
                )
            ]
        return []

    def _read(self, end: LoopEnd) -> Structured[Any]:
        if end.reason == "aborted":
            raise _error(end, "aborted", "The loop was aborted, or newer input has superseded it.")
        if end.reason == "paused":
            raise _error(end, "unsupported_tool", "A tool asked a question, which needs agent.run().")
        turns = end.aggregate.turns
        submitted = [call for call in turns[-1].tool_calls if call.name == SUBMIT and call.is_error is False]
        if not submitted and _was_cut_off(end):
            raise _error(
                end, "truncated", "The output was cut off at the token limit. Raise max_output_tokens."
            )
        if self._uses_tools and not submitted:
            raise _error(end, "invalid_output", f"The model did not call {SUBMIT}.")
        try:
            output = self._type.validate(submitted[0].args) if submitted else self._type.parse(end.text)
        except ValueError as error:
            raise _error(end, "invalid_output", f"The model's output is invalid: {error}") from None
        mode: Literal["native", "fallback", "repair", "tool_loop"]
        if self._uses_tools:
            mode = "tool_loop"
        elif f"{end.loop_id}:repair" in self._run.journal.conversation.steering_ids:
            mode = "repair"
        else:
            mode = "native" if self._is_native else "fallback"
        return Structured(output, StructuredMeta(mode, len(turns)), end.aggregate)


def _was_cut_off(end: LoopEnd) -> bool:
    return bool(end.aggregate.turns) and end.aggregate.turns[-1].message.stop_reason == "max_tokens"


def _error(end: LoopEnd, code: StructuredErrorCode, message: str) -> StructuredOutputError:
    return StructuredOutputError(message, code, end.aggregate, end.text)
