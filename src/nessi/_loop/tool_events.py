"""Middleware for what a running tool says before its result: its progress and its questions.

A middleware with `tool_event` decides for itself. One that has only `call` may be a redactor, and the tool may say
the very thing that it would take out of the result. So its progress is withheld, and its questions, which cannot
be, pass through `call`. Progress does not, since a cache or a quota would take each event for a call of the tool.
A `call` that never reads the result, such as a timer, cannot be a redactor and is left out of this.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from functools import cache
from types import CodeType
from typing import Any, TypeVar

from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.copies import detached
from .._base.json import copy_json
from .._context import LoopContext
from .._errors import Blocked, ToolError, logger
from .._events import ToolActionRequest, ToolProgress
from .._middleware import Middleware
from .._tools.values import normalise
from ..ai import ToolCall, result_text
from .hooks import WITHHELD, is_hook_failure, overrides, passed_through

E = TypeVar("E", ToolProgress, ToolActionRequest)


def guards_among(middleware: Iterable[Middleware[Any]]) -> list[Middleware[Any]]:
    """Those that a tool's events must pass, innermost first."""
    return [
        each
        for each in middleware
        if overrides(each, "tool_event")
        or (overrides(each, "call") and may_change_result(getattr(each.call, "__code__", None)))
    ][::-1]


async def vetted_event(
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


def _with_words_of(changed: E, event: E) -> E:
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
    words = request.message if is_approval else request.args

    if not words:
        return request

    async def ask() -> object:
        return copy_json(words)

    # With arguments of its own, so that a cache does not take the question for the tool's result.
    asking = detached(ToolCall(request.call_id, call.name, call.args | {"question": words}))
    if not is_approval:
        return _with_words_of(replace(request, args=await settled(guard.call(ctx, asking, ask))), request)
    try:
        message = result_text(normalise(await settled(guard.call(ctx, asking, ask)))[0])
    except (AttributeError, LookupError, TypeError):  # it expects the shape of the tool's result
        logger.exception("%s.call cannot read a question. Override its tool_event.", type(guard).__name__)
        message = WITHHELD
    return replace(request, message=message)


@cache
def _warn_of_withheld_progress(name: str) -> None:
    logger.warning(
        "Tools' progress is withheld, because %s.call may take something out of their results. "
        "To show it, add the method tool_event(self, ctx, event), which returns the event to show.",
        name,
    )


@cache
def may_change_result(code: CodeType | None) -> bool:
    """False only if the source of a `call` shows that it does nothing with `next()` but return what it gives."""
    if code is None or code.co_argcount != 4:
        return True
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError, ValueError):
        return True
    next = code.co_varnames[3]
    nodes, runs = list(ast.walk(function)), (f"{next}()", f"await {next}()")
    kept = [each for each in nodes if isinstance(each, ast.Assign) and ast.unparse(each.value) in runs]
    names = [ast.unparse(target) for each in kept for target in each.targets]
    returns = [each.value and ast.unparse(each.value) for each in nodes if isinstance(each, ast.Return)]
    mentions = sum(isinstance(each, ast.Name) and each.id in (next, *names) for each in nodes)
    refuses_after = kept and any(
        isinstance(each, ast.Raise) and each.lineno > kept[0].lineno for each in nodes
    )
    only_returns = returns and all(each in (*runs, *names) for each in returns)
    return bool(refuses_after) or not only_returns or mentions != len(returns) + len(kept) + len(names)
