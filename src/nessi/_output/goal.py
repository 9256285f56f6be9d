"""What a loop with an output asks of the model, and where in the log it finds the answer.

With tools, the answer is a call to `submit_result`: a response format would rule out calls on some servers, and
some models refuse a forced call. Without tools it is the reply's text, held to the schema where that is possible.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from .._aggregate import Aggregate
from .._base.callbacks import MaybeAwaitable
from .._context import LoopContext
from .._errors import StructuredOutputError
from .._log.loops import Turn
from .._tools.definition import AnyTool, Tool
from .._tools.toolset import Toolset
from ..ai import ResponseFormat, ToolCall, ToolSpec
from ..ai._for_loops import as_meant
from ..records import Correction
from .extract import extract_json
from .types import output_type

SUBMIT = "submit_result"

type Check = Callable[[LoopContext[Any], Any], MaybeAwaitable[str | None]]


class Rejected(Exception):
    """Its text is the complaint that the model gets. `problem` is for the application, if the loop gives up."""

    def __init__(
        self, complaint: str, kind: Correction | Literal["cut_off"] = "invalid", *, problem: str = ""
    ) -> None:
        super().__init__(complaint)
        self.kind = kind
        self.problem = problem or complaint


class Goal:
    def __init__(
        self,
        output: object,
        check: Check | None,
        retries: int,
        name: str | None = None,
        *,
        is_unattended: bool = False,
    ) -> None:
        self.type = output_type(output)
        self.check = check
        self.retries = retries
        name = name or (output.name if isinstance(output, ResponseFormat) else "output")
        self.format = ResponseFormat(self.type.schema, name)
        self._is_unattended = is_unattended

    def instruction(self, *, with_tools: bool) -> str:
        if with_tools:
            return f"When you have the final result, call {SUBMIT} with it. Do not answer in text."
        # Said in native mode too: local servers enforce a schema without showing it to the model.
        return f"Reply with JSON alone that fits this JSON Schema:\n{self.type.schema_text}"

    def submit_beside(self, tools: Toolset) -> AnyTool:
        """The tool `submit_result`. Raises if one of the agent's tools rules it out."""
        for tool in tools.by_name.values():
            if tool.name == SUBMIT or (self._is_unattended and (tool.is_client or tool.needs_approval)):
                why = (
                    "its name is taken"
                    if tool.name == SUBMIT
                    else "client tools and approvals need agent.run()"
                )
                raise StructuredOutputError(
                    f"Cannot use the tool {tool.name}: {why}.", "unsupported_tool", Aggregate()
                )
        return self._submit

    @cached_property
    def _submit(self) -> AnyTool:
        async def receive(args: object, ctx: object) -> str:
            return "Received."

        description = f"Submit the final {self.format.name}."
        made = Tool.from_schema(
            self.type.schema, receive, name=SUBMIT, description=description, idempotent=True
        )
        made.schema_check = None  # the loop judges the value, as it does one in the text
        return made

    def candidate(self, turn: Turn, *, with_tools: bool) -> object:
        """The JSON data of a turn that has one. Raises `Rejected`."""
        assert turn.message
        if submitted := submissions(turn):
            if any(args != submitted[0] for args in submitted):
                what = f"called {SUBMIT} with different results."
                raise Rejected(f"You {what} Call it once.", problem=f"The model {what}")
            return self.type.unwrapped(submitted[0])
        if turn.message.stop_reason == "max_tokens":
            raise Rejected("The output was cut off at the token limit.", "cut_off")
        if with_tools:
            problem = f"The model answered in text. An agent with tools needs it to call {SUBMIT}."
            raise Rejected(f"Call {SUBMIT} with the final result now.", "missing", problem=problem)
        try:
            data, text = extract_json(turn.message.text)
        except ValueError as error:
            raise self.invalid(str(error), with_tools=False) from None
        if isinstance(data, dict):  # as in a call, a Decimal keeps its digits and a plain slip is mended
            data = as_meant(ToolCall("", SUBMIT, data), [text], [ToolSpec(SUBMIT, "", self.type.schema)]).args
        return self.type.unwrapped(data)

    def invalid(self, problem: str, *, with_tools: bool) -> Rejected:
        remedy = (
            f"Call {SUBMIT} again, with a corrected result."
            if with_tools
            else "Send the corrected JSON alone."
        )
        what = f"result is invalid: {problem.rstrip('.')}."
        return Rejected(f"That {what} {remedy}", problem=f"The model's {what}")


def submissions(turn: Turn) -> list[dict[str, Any]]:
    """The arguments of the turn's successful calls to `submit_result`."""
    calls = turn.message.tool_calls if turn.message else ()
    results = turn.results
    return [
        call.args
        for call in calls
        if call.name == SUBMIT and call.id in results and not results[call.id].is_error
    ]
