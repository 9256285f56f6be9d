"""Middleware for what a running tool says before its result: its progress and its questions.

A middleware with `tool_event` decides for itself. One that has only `call` may be a redactor, and the tool may say
the very thing that it would take out of the result. So its progress is withheld, and its questions, which cannot
be, pass through `call`. Progress does not, since a cache or a quota would take each event for a call of the tool.
A `call` that never reads the result, such as a timer, cannot be a redactor and is left out of this.
"""

import ast
import asyncio
import inspect
import textwrap
from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from types import CodeType
from typing import Any

from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.copies import detached
from .._base.json import copy_json
from .._context import LoopContext
from .._errors import Blocked, ToolError, logger
from .._events import ToolActionRequest, ToolProgress
from .._log.calls import WITHHELD
from .._middleware import Middleware
from .._tools.values import normalise
from ..ai import ToolCall, result_text
from .hooks import Hook, is_hook_failure, overrides, passed_through

_SECONDS_TO_ASK = 5


def guards_among(middleware: Iterable[Middleware[Any]]) -> list[Middleware[Any]]:
    """Those that a tool's events must pass, innermost first."""
    return [
        each
        for each in middleware
        if overrides(each, "tool_event") or (overrides(each, "call") and may_change_result(each.call))
    ][::-1]


async def vetted_event[E: (ToolProgress, ToolActionRequest)](
    guards: Iterable[Middleware[Any]], ctx: LoopContext[Any], call: ToolCall, event: E
) -> E:
    """Raises `ToolError` if it must not pass."""
    try:
        for guard in guards:
            if overrides(guard, "tool_event"):
                event = _with_words_of(await passed_through([guard.tool_event], ctx, detached(event)), event)
            elif isinstance(event, ToolProgress):
                _warn_of_withheld_progress(type(guard).__name__)
                event = replace(event, data=WITHHELD)
            else:
                event = await _through_call(guard, ctx, call, event)
    except Blocked as error:
        raise ToolError(str(error)) from None
    except ToolError:
        raise
    except BaseException as error:
        if not is_hook_failure(error):
            raise
        logger.exception("The middleware failed on a %s of %s.", event.type, call.name)
        raise ToolError(f"The middleware failed with {type(error).__name__}.") from None
    return event


def _with_words_of[E: (ToolProgress, ToolActionRequest)](changed: E, event: E) -> E:
    if isinstance(changed, ToolProgress):
        return replace(event, data=normalise(changed.data)[0])
    message, args = normalise([changed.message, changed.args])[0]
    if not (isinstance(message, str | None) and isinstance(args, dict)):
        raise TypeError(
            "A question's message is text and its args are a dict. Override tool_event to keep that."
        )
    return replace(event, message=message, args=args)


async def _through_call(
    guard: Middleware[Any], ctx: LoopContext[Any], call: ToolCall, request: ToolActionRequest
) -> ToolActionRequest:
    is_approval = request.kind == "custom_approval"
    words: Any = request.message if is_approval else request.args
    if not words:
        return request

    async def ask() -> object:
        return copy_json(words)

    # With arguments of its own, so that a cache does not take the question for the tool's result.
    asking = detached(ToolCall(request.call_id, call.name, call.args | {"question": words}))
    try:
        words = await reentered(guard.call, ctx, asking, ask)
    except AttributeError, LookupError, TypeError, TimeoutError:  # it was written for results alone
        logger.exception("A question cannot pass %s.call. Override its tool_event.", type(guard).__name__)
        if not is_approval:
            raise ToolError("The middleware did not let the question pass.") from None
        words = WITHHELD
    if is_approval:
        return replace(request, message=result_text(normalise(words)[0]))
    return _with_words_of(replace(request, args=words), request)


async def reentered(
    hook: Hook, ctx: LoopContext[Any], call: ToolCall, next: Callable[[], Awaitable[object]]
) -> object:
    """Runs a `call` hook whose tool is still inside it. It must reach `next()` soon: it may wait for its own lock."""

    def go_on() -> Awaitable[object]:
        deadline.reschedule(None)
        return next()

    async with asyncio.timeout(_SECONDS_TO_ASK) as deadline:
        return await settled(hook(ctx, call, go_on))


@cache
def _warn_of_withheld_progress(name: str) -> None:
    logger.warning(
        "Tools' progress is withheld, because %s.call may take something out of their results. "
        "To show it, add the method tool_event(self, ctx, event), which returns the event to show.",
        name,
    )


def may_change_result(call: Hook) -> bool:
    """False only if the hook's source shows that it does nothing with `next()` but return what it gives."""
    code = getattr(call, "__code__", None)
    return code is None or code.co_argcount != 4 or not _only_returns_next(code)


@cache
def _only_returns_next(code: CodeType) -> bool:
    """Each `return` gives `next()`, or a variable that was set to it, and neither is used in any other way."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except OSError, SyntaxError, ValueError:
        return False
    next = code.co_varnames[3]
    runs = f"{next}()", f"await {next}()"
    variables, lines = [], []
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if ast.unparse(value) in runs:
                variables.append(name)
                lines.append(node.lineno)
    returned = [each.value and ast.unparse(each.value) for each in nodes if isinstance(each, ast.Return)]
    if not returned or not all(each in (*runs, *variables) for each in returned):
        return False
    if lines and any(isinstance(each, ast.Raise) and each.lineno > min(lines) for each in nodes):
        return False  # it may keep the whole result from passing
    uses = sum(isinstance(each, ast.Name) and each.id in (next, *variables) for each in nodes)
    return uses == len(returned) + 2 * len(variables)  # an assignment names both
