"""Running middleware. Whatever goes wrong in a hook, the thing that it was given does not pass."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from functools import partial
from types import CoroutineType
from typing import Any

import msgspec
from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.copies import detached
from .._base.ids import new_id
from .._base.json import copy_json, decode, encode, scrub
from .._context import LoopContext
from .._errors import Blocked, ToolError, logger
from .._events import ApprovalResponse
from .._log.calls import WITHHELD
from .._middleware import Middleware
from .._tools.invoke import crashed
from .._tools.results import Outcome, failure
from .._tools.values import normalise
from ..ai import (
    AssistantMessage,
    Block,
    File,
    NessiError,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    result_text,
)
from .input import checked_input

_GRACE_SECONDS = 5
type Hook = Callable[..., Any]


class Hooks:
    """The methods that some middleware has overridden, so that the others cost nothing."""

    def __init__(self, middleware: Iterable[Middleware[Any]]) -> None:
        self.middleware = list({id(each): each for each in middleware}.values())
        self.input, self.request, self.call = map(self._overridden, ("input", "request", "call"))
        self.reply = self._overridden("reply")[::-1]  # it travels outwards

    def __add__(self, inner: Hooks) -> Hooks:
        return Hooks([*self.middleware, *inner.middleware]) if inner.middleware else self

    def _overridden(self, name: str) -> list[Hook]:
        return [getattr(each, name) for each in self.middleware if overrides(each, name)]

    def on_answer(self, *, is_result: bool) -> int:
        """How many of them look at a client's result, or else at an approver's words."""
        return len(self.call if is_result else self.input)


def overrides(middleware: Middleware[Any], name: str) -> bool:
    return getattr(getattr(middleware, name), "__func__", None) is not getattr(Middleware, name)


def require_a_hook(middleware: Middleware[Any]) -> None:
    """A redactor whose method is misspelt would let everything through."""
    names = ("input", "request", "reply", "call", "tool_event")
    has_own_names = any(not (name.startswith("_") or name in names) for name in dir(type(middleware)))
    if has_own_names and not any(overrides(middleware, name) for name in names):
        raise TypeError(
            f"The middleware {type(middleware).__name__} would do nothing. "
            f"Override one of these methods: {', '.join(names)}."
        )


def is_hook_failure(error: BaseException) -> bool:
    """A `CancelledError` is one too, unless it is this task that is being cancelled."""
    if isinstance(error, asyncio.CancelledError):
        return not ((task := asyncio.current_task()) and task.cancelling())
    return isinstance(error, Exception)


NO_HOOKS = Hooks(())


async def within_grace[R](hooks: Callable[..., Coroutine[Any, Any, R]], *args: object) -> R:
    """Runs hooks with a time limit, for a loop that is ending and so cannot be stopped any more."""
    try:
        async with asyncio.timeout(_GRACE_SECONDS):
            return await hooks(*args)
    except asyncio.CancelledError as error:
        raise RuntimeError("A hook was cancelled.") from error


async def passed_through[T](hooks: Sequence[Hook], ctx: LoopContext[Any], value: T) -> T:
    kind = type(value)
    for hook in hooks:
        given = hook(ctx, value)
        value = await (given if type(given) is CoroutineType else settled(given))
        if type(value) is not kind:
            name = getattr(hook, "__qualname__", "a hook")
            raise NessiError(f"{name} must return the {kind.__name__}, not {type(value).__name__}.")
    return value


async def vetted_input(hooks: Hooks, ctx: LoopContext[Any], message: UserMessage) -> UserMessage:
    return checked_input(await passed_through(hooks.input, ctx, detached(message)))


async def vetted_text(hooks: Hooks, ctx: LoopContext[Any], text: str) -> str:
    """For text that the model will get in a user message."""
    return (await vetted_input(hooks, ctx, UserMessage(scrub(text)))).text


async def vetted_approval(
    hooks: Hooks, ctx: LoopContext[Any], call: ToolCall, answer: ApprovalResponse
) -> ApprovalResponse | Outcome:
    """An approver's words are input too. Edited arguments from which the hooks take something are refused.

    Those are not stored in a changed form, since the tool would then run with what nobody has approved.
    """

    async def vetted(text: str) -> str | None:
        try:
            return await vetted_text(hooks, ctx, text)
        except BaseException as error:  # which must not cost the answer, or keep it waiting for ever
            if not is_hook_failure(error):
                raise
            if not isinstance(error, Blocked):
                logger.exception("The middleware failed on an answer to %s.", call.name)
            return None

    edits = [value for name, value in (answer.args or {}).items() if value != call.args.get(name)]
    typed = "\n".join([*(answer.args or {}).keys() - call.args.keys(), *_texts(edits)]).strip()
    if typed and typed not in (await vetted(typed) or ""):
        if answer.approved:
            return failure(call, "invalid_arguments", "The middleware does not let them pass.")
        answer = replace(answer, args=None)
    if answer.reason and answer.reason.strip():
        answer = replace(answer, reason=await vetted(answer.reason) or WITHHELD)
    return answer


def _texts(data: object) -> Iterator[str]:
    """The keys and values in JSON data as they were typed, without JSON's escapes."""
    if isinstance(data, dict | list | tuple):
        for each in data.items() if isinstance(data, dict) else data:
            yield from _texts(each)
    else:
        yield result_text(data)


async def vetted_reply(
    hooks: Hooks, ctx: LoopContext[Any], message: AssistantMessage, call_ids: set[str]
) -> AssistantMessage:
    """The hooks decide on the content. How the reply ended and what it cost stay as they were."""
    content = (await passed_through(hooks.reply, ctx, detached(message))).content
    if content == message.content:
        return message
    own_ids, blocks = {call.id for call in message.tool_calls}, []
    for block in decode(encode(content), _BLOCKS):  # which also shows that they can be stored
        if block not in message.content and type(block) is not ToolCall:
            # These may repeat what was removed.
            block = replace(block, signature=None, extra=None, origin=None)
        if type(block) is ToolCall:
            if block.id not in own_ids:
                block = replace(block, id=f"call_{new_id()}")
                call_ids.add(block.id)
            own_ids.discard(block.id)
        blocks.append(block)
    message = replace(message, content=blocks)
    if message.stop_reason in ("stop", "tool_use"):
        message = replace(message, stop_reason="tool_use" if message.tool_calls else "stop")
    return message


_BLOCKS = msgspec.json.Decoder(list[Block])


async def around_call(
    hooks: Sequence[Hook],
    ctx: LoopContext[Any],
    call: ToolCall,
    run: Callable[[], Awaitable[Outcome]],
    has_run: bool = False,
) -> Outcome:
    """The outcome of `run()` as the `call` hooks leave it. `has_run` says that a client has run the tool already."""
    own: Outcome | None = None
    shown, reached, is_over = detached(call), -1, False

    async def layer(index: int) -> object:
        nonlocal own, reached
        if index <= reached or is_over:
            raise RuntimeError("next() runs the tool, so it works only once, and only until `call` returns.")
        reached = index
        if index < len(hooks):
            given = hooks[index](ctx, shown, partial(layer, index + 1))
            return await (given if type(given) is CoroutineType else settled(given))
        own = await run()
        return copy_json(own.message.result)

    try:
        value = await layer(0)
        attached = own.message.files if own else ()
        result, files = normalise(_with_files(value, attached) if attached else value)
    except ToolError as error:
        return crashed(call, error)
    except BaseException as error:
        if not is_hook_failure(error):
            raise
        has_run = has_run or reached == len(hooks)
        fate = "The tool ran, or may have." if has_run else "The tool was not run."
        if isinstance(error, Blocked):
            return failure(call, "denied", f"{error} {fate}" if has_run else str(error))
        logger.error("The middleware around %s failed.", call.name, exc_info=error)
        return failure(call, "exception", f"The middleware failed with {type(error).__name__}. {fate}")
    finally:
        is_over = True
    if own and list(files) == list(attached[: len(files)]) and encode(result) == encode(own.message.result):
        return own
    return _changed(call, own, result, files)


def _with_files(value: object, files: Sequence[File]) -> object:
    """Puts each file back in place of the note that names it, so that the remaining ones are numbered anew."""
    if isinstance(value, list | tuple):
        return [_with_files(each, files) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "file" and value.get("attachment") in range(1, len(files) + 1):
        return files[value["attachment"] - 1]
    return {key: _with_files(each, files) for key, each in value.items()}


def _changed(call: ToolCall, own: Outcome | None, result: object, files: Sequence[File]) -> Outcome:
    """The outcome for a changed result. Of the tool's own, only the files that the new one names are kept."""
    if own is None:
        return Outcome(ToolResultMessage(call.id, call.name, result, False, files=files))
    message = ToolResultMessage(call.id, call.name, result, own.message.is_error, files=files)
    if not (own.issue and message.is_error):
        return Outcome(message)
    text = result.get("error", result) if isinstance(result, dict) else result
    return Outcome(message, replace(own.issue, message=result_text(text)))
