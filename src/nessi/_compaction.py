"""Running a compactor, and keeping its cut away from open calls. Nothing is ever deleted."""

from collections.abc import Sequence

from ._callbacks import settled
from ._events import CompactionEnd, CompactionStart
from ._request import ModelRequest
from ._run import Run
from ._settings import CompactionContext, Compactor
from .ai import (
    AssistantMessage,
    Completion,
    Message,
    NessiError,
    Provider,
    ProviderError,
    Request,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from .ai._json import scrub
from .records import Compacted


async def is_due(run: Run) -> bool:
    threshold = run.agent.compact_at
    if threshold is None:
        if not run.agent.compacts_early:
            return False
        threshold = 0.85
    if callable(threshold):
        with run.calling("compact_at"), run.control.interruptible():
            return await settled(threshold(run.context()))
    window = run.agent.provider.context_window
    return window is not None and run.context().tokens >= threshold * window


async def compact(run: Run, compactor: Compactor, *, overflowed: bool = False) -> Compacted:
    record = Compacted(run.loop_id)

    async def request(provider: Provider, request: Request) -> Completion:
        await run.require_credits()
        made = ModelRequest(run, provider, request, shown=False)
        reply = made.reply
        try:
            await made.make()
        finally:
            if reply.total_usage:
                record.usage = (record.usage or Usage()) + reply.total_usage
        run.control.check()
        if reply.failure:
            raise ProviderError(reply.failure)
        assert reply.message and reply.finish_reason
        return Completion(reply.message, reply.total_usage or Usage(), reply.finish_reason)

    context = CompactionContext(
        **vars(run.context()), overflowed=overflowed, new_from=run.view.messages().new_from, request=request
    )
    run.emit(CompactionStart(**run.scope))
    stored = None
    try:
        try:
            with run.calling("compactor"), run.control.interruptible():
                await _propose(run, compactor, context, record)
        finally:
            if record.summary or record.usage:
                await run.journal.write(record)
                stored = record.summary
    finally:
        run.emit(CompactionEnd(stored, **run.scope))
    await run.pay()
    return record


async def _propose(
    run: Run, compactor: Compactor, context: CompactionContext[object], record: Compacted
) -> None:
    try:
        proposal = await settled(compactor(context))
    except ProviderError as error:  # the history stays as it was, and may still fit
        run.report(error.issue)
        return
    if proposal is None:
        return
    text, end = proposal
    if not 0 <= end <= len(context.messages):
        raise NessiError(f"its summary ends at {end}, but there are {len(context.messages)} messages.")
    end = safe_cut(context.messages, end, has_open_calls=bool(run.conversation.open_calls))
    if end and text.strip():
        record.summary, record.end = scrub(text), run.view.offset + end


def safe_cut(messages: Sequence[Message], end: int, *, has_open_calls: bool = False) -> int:
    """The last index up to `end` that parts no call from its result."""
    after = next((message for message in messages[end:] if not isinstance(message, UserMessage)), None)
    if isinstance(after, ToolResultMessage) or (after is None and has_open_calls):
        return next((i for i in range(end - 1, -1, -1) if isinstance(messages[i], AssistantMessage)), 0)
    return end
