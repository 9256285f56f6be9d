"""Running a compactor, and keeping its cut away from open calls. Nothing is ever deleted."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .._base.callbacks import settled
from .._base.json import scrub
from .._errors import Blocked
from .._events import CompactionEnd, CompactionStart
from .._log.journal import Journal
from .._log.view import View
from ..ai import Completion, NessiError, Provider, ProviderError, Request, Usage
from ..ai._for_loops import is_refusal
from ..records import Compacted
from .control import Control
from .hooks import vetted_reply, vetted_text
from .reporter import Reporter
from .requests import Exchange, Requests
from .settings import CompactionContext, Compactor
from .speaker import Speaker
from .summarize import WHEN_REFUSED, is_reply, safe_cut, without_summary

_MOST_ROUNDS = 5


class Compaction(Struct, eq=False):
    _journal: Journal
    _control: Control
    _reporter: Reporter
    _requests: Requests
    _last_reply: str = ""
    """The text that a compactor last got from a model."""

    async def run_if_due(self, speaker: Speaker) -> bool:
        """Returns whether it was due."""
        agent, threshold = speaker.agent, speaker.agent.compact_at
        if agent.compactor is None or (agent.compactor is WHEN_REFUSED and threshold is None):
            return False
        if callable(threshold):
            is_due = await self._reporter.consult("compact_at", threshold, speaker.context())
        else:
            window = agent.provider.context_window
            is_due = window is not None and speaker.context().tokens >= (threshold or 0.85) * window
        if is_due:
            await self.run(speaker, agent.compactor)
        return is_due

    async def make_room(self, speaker: Speaker, round: int) -> bool:
        """After a refusal, tries the agent's compactor, then a summary, and last leaves messages out."""
        has_summary = bool(self._journal.conversation.summaries)

        async def rescue(ctx: CompactionContext[Any]) -> tuple[str, int] | None:
            if round == _MOST_ROUNDS or (has_summary and ctx.new_from == 1):
                return without_summary(ctx, keep=0)
            for compactor in dict.fromkeys([speaker.agent.compactor or WHEN_REFUSED, WHEN_REFUSED]):
                try:
                    proposal = await self._vetted(speaker, compactor, ctx)
                except ProviderError as error:
                    if not (is_refusal(error.issue) or error.reason == "unusable_summary"):
                        raise  # an outage must not cost the history
                    continue
                if proposal and proposal[0].strip() and safe_cut(ctx.messages, proposal[1]) > has_summary:
                    return proposal
            return without_summary(ctx, keep=0.25)

        if round > _MOST_ROUNDS:
            return False
        await self._requests.require_credits()
        return await self.run(speaker, rescue, overflowed=True)

    async def run(self, speaker: Speaker, compactor: Compactor, *, overflowed: bool = False) -> bool:
        """Returns whether a summary was stored."""
        reporter, record, stored = self._reporter, Compacted(self._reporter.loop_id), None
        context = CompactionContext(
            **vars(speaker.context()),
            overflowed=overflowed,
            new_from=speaker.view.new_from,
            request=partial(self._request, speaker, record),
        )
        if not overflowed:  # or it is the rescue, whose own note must always pass
            compactor = partial(self._vetted, speaker, compactor)
        reporter.emit(CompactionStart(**reporter.scope))
        try:
            try:
                await reporter.consult("compactor", self._propose, compactor, context, speaker.view, record)
            finally:
                if record.summary or record.usage:
                    await self._journal.write(record)
                    stored = record.summary
        finally:
            reporter.emit(CompactionEnd(stored, **reporter.scope))
        await self._requests.pay()
        return stored is not None

    async def _vetted(
        self, speaker: Speaker, compactor: Compactor, ctx: CompactionContext[Any]
    ) -> tuple[str, int] | None:
        """A summary that is not just a model's reply has not passed `reply`, so it passes `input`."""
        self._last_reply = ""
        proposal = await settled(compactor(ctx))
        if not (speaker.hooks.input and proposal) or is_reply(proposal[0], self._last_reply):
            return proposal
        return await self._through(vetted_text(speaker.hooks, speaker.context(), proposal[0])), proposal[1]

    async def _through[T](self, hooks: Awaitable[T]) -> T:
        """If a block ended the loop, every later loop would end here too. So it only drops the summary."""
        with self._reporter.calling("middleware"):
            try:
                return await hooks
            except Blocked as error:
                why = str(error)
        raise ProviderError(f"The summary was blocked. {why}", reason="unusable_summary")

    async def _request(
        self, speaker: Speaker, record: Compacted, provider: Provider, request: Request
    ) -> Completion:
        await self._requests.require_credits()
        try:
            await self._requests.unseen(speaker, provider, request, exchange := Exchange())
        finally:
            if exchange.usage:
                record.usage = (record.usage or Usage()) + exchange.usage
        self._control.check()
        if exchange.failure:
            raise ProviderError(exchange.failure)
        assert exchange.completion
        completion = replace(exchange.completion, usage=exchange.usage or Usage())
        if not speaker.hooks.reply:
            self._last_reply = completion.text
            return completion
        message = await self._through(
            vetted_reply(speaker.hooks, speaker.context(), completion.message, set())
        )
        self._last_reply = message.text
        return replace(completion, message=message, refusal=None, issues=())

    async def _propose(
        self, compactor: Compactor, context: CompactionContext[object], view: View, record: Compacted
    ) -> None:
        try:
            proposal = await settled(compactor(context))
        except ProviderError as error:  # the history stays as it was, and may still fit
            self._reporter.report(error.issue)
            return
        if proposal is None:
            return
        text, end = proposal
        if not 0 <= end <= len(context.messages):
            raise NessiError(f"its summary ends at {end}, but there are {len(context.messages)} messages.")
        end = safe_cut(context.messages, end, has_open_calls=bool(self._journal.conversation.open_calls))
        if end and text.strip():
            record.summary, record.end = scrub(text), view.offset + end
