"""Running one tool: its arguments are checked, it is called, and its output is checked and made storable.

Once a tool has returned, an error says that it ran, so that the model does not call it again. The text of the
application's exceptions, and its data, may hold secrets and go only to the logger.
"""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.json import copy_json, encode, scrub
from .._context import ToolContext
from .._errors import LoopError, ToolError, how_it_ended, logger
from .._events import ToolResult
from ..ai import File, HistoricalResult, Issue, ToolCall, ToolResultMessage
from .definition import AnyTool
from .results import FailureReason, Outcome, failure
from .values import NotJson, check_length, drained, is_plain, normalise, with_exact_integers


class _Output(Struct):
    value: object
    result: object
    files: Sequence[File]


class _Unusable(Struct):
    error: BaseException
    reason: FailureReason = "invalid_output"


def check_arguments(tool: AnyTool, call: ToolCall) -> dict[str, Any] | Outcome:
    """The arguments to call the tool with, or the error result for invalid ones."""
    try:
        if tool.signature:
            return tool.signature.validate(call.args)
        if not (problems := tool.schema_check and tool.schema_check.problems(call.args)):
            return copy_json(call.args)
    except ToolError as error:
        return crashed(call, error)
    except (Exception, SystemExit) as error:
        from .signature import Signature

        problems = Signature.explain(error, call.name)
    return failure(call, "invalid_arguments", f"Invalid arguments: {problems}")


async def call_tool(tool: AnyTool, args: dict[str, Any], context: ToolContext[Any] | None) -> object:
    """Gives what `returned` takes. A lazy result is read here, so within the timeout and in the tool's thread."""
    if not (signature := tool.signature):
        call = partial(tool.function, args, context)
    elif signature.context_parameter:
        call = partial(tool.function, **args, **{signature.context_parameter: context})
    else:
        call = partial(tool.function, **args)
    value: Any = call() if tool.is_async else await _call_in_thread(tool, call)
    if type(value) is CoroutineType or inspect.isawaitable(value):
        value = await value
    if type(value) is not str:
        if isinstance(value, _Output | _Unusable):
            return value
        try:
            value = await _items(value) if isinstance(value, Iterator | AsyncIterator) else value
        except Exception as error:
            return _cut_short(error)
    return _read(tool, value)


async def _call_in_thread(tool: AnyTool, call: Callable[[], object]) -> object:
    """A thread for each call: a pool would fill up with stuck tools, and hold up the interpreter's exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[object, BaseException | None]] = loop.create_future()

    def run() -> None:
        outcome: tuple[object, BaseException | None]
        try:
            value = call()
            is_async = inspect.isawaitable(value) or isinstance(value, AsyncIterator)
            outcome = value if is_async else _read(tool, value, lambda: not done.cancelled()), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # the event loop has closed
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(outcome))

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name=f"nessi-{tool.name}", daemon=True
    ).start()
    value, error = await done
    if error:
        raise error
    return value


async def _items(iterator: Iterator[object] | AsyncIterator[object]) -> list[object]:
    items: list[object] = []

    async def add(item: object) -> None:
        items.append(item)
        check_length(items)
        await asyncio.sleep(0)  # lets a timeout or a stop through

    if isinstance(iterator, AsyncIterator):
        async for item in iterator:
            await add(item)
    else:
        for item in iterator:
            await add(item)
    return items


def _read(tool: AnyTool, value: object, is_wanted: Callable[[], bool] = lambda: True) -> _Output | _Unusable:
    """Validates what the tool returned and turns it into JSON data. Iterators are read while `is_wanted()`."""
    returns = tool.signature.returns if tool.signature else Any
    if (returns is type(value) or returns is Any) and is_plain(value):
        return _Output(value, scrub(value) if type(value) is str else value, ())
    try:
        value = drained(value, is_wanted)
    except Exception as error:
        return _cut_short(error)
    adapter = tool.signature.output if tool.signature else None
    try:
        value = adapter.validate_python(with_exact_integers(value)) if adapter else value
        return _Output(value, *normalise(value, adapter))
    except (Exception, SystemExit) as error:
        return _Unusable(error)


def _cut_short(error: Exception) -> _Unusable:
    """A generator's body is the tool's own code, so what it raises is the tool's exception."""
    if isinstance(error, ToolError):
        raise error
    return _Unusable(error, "invalid_output" if isinstance(error, NotJson) else "exception")


def _read_answer(tool: AnyTool, answer: ToolResult) -> _Output | _Unusable:
    """A client's result."""
    adapter = tool.signature.output if tool.signature else None
    if answer.files or not adapter:
        return _Output(answer.result, answer.result, answer.files)
    try:
        value = adapter.validate_json(encode(answer.result))
        return _Output(value, *normalise(value, adapter))
    except (Exception, SystemExit) as error:
        return _Unusable(error)


def crashed(call: ToolCall, error: BaseException) -> Outcome:
    """The error result for an exception from the application's code."""
    if isinstance(error, ToolError):
        outcome = failure(call, "tool_error", str(error))
        return Outcome(replace(outcome.message, files=error.files), outcome.issue)
    if isinstance(error, LoopError):  # of a sub-agent; the exception's own text may quote a cause
        return failure(call, "tool_error", how_it_ended(error.result, "agent"))
    logger.error("The tool %s failed.", call.name, exc_info=error)
    return failure(call, "exception", f"The tool failed with {type(error).__name__}.")


async def returned(
    tool: AnyTool, call: ToolCall, args: dict[str, Any], output: object, loop_id: str
) -> Outcome:
    """The outcome of a call whose function has returned, or whose client has answered."""
    if isinstance(output, ToolResult):
        if output.is_error:
            issue = failure(call, "tool_error", "The tool reported an error.").issue
            return Outcome(
                ToolResultMessage(call.id, call.name, output.result, True, files=output.files), issue
            )
        output = _read_answer(tool, output)
    if type(output) is _Unusable:
        logger.error("The output of %s cannot be used.", call.name, exc_info=output.error)
        return failure(call, output.reason, f"The tool ran, but its output is invalid: {_why(tool, output)}")
    assert isinstance(output, _Output)
    message = ToolResultMessage(call.id, call.name, output.result, False, files=output.files)
    try:
        if (
            tool.historical
            and (value := await settled(tool.historical(args, output.value, call.id))) is not None
        ):
            message = replace(message, historical_result=HistoricalResult(loop_id, normalise(value)[0]))
    except (Exception, SystemExit) as error:
        logger.exception("The historical result of %s failed.", call.name)
        text = f"The historical result failed with {type(error).__name__}; the full result is kept."
        return Outcome(message, Issue("tool_historical_result_error", text, call_id=call.id, name=call.name))
    return Outcome(message)


def _why(tool: AnyTool, output: _Unusable) -> str:
    from pydantic import ValidationError

    from .adapters import explain_output

    if isinstance(output.error, NotJson | ToolError):
        return str(output.error)
    if isinstance(output.error, ValidationError) and tool.signature and tool.signature.output:
        return explain_output(output.error, tool.signature.output)
    return f"reading it raised {type(output.error).__name__}"
