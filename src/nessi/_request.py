"""One model request of a loop: streamed to the reader, timed, and owed for however it ends."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ._control import Ended
from ._observe import RequestStep, observed
from ._run import Run, logger
from .ai import Issue, Provider, ProviderError, Reply, Request
from .ai._billing import Unpriced, paying
from .ai._recovery import Writer


class ModelRequest:
    def __init__(self, run: Run, provider: Provider, request: Request, *, shown: bool) -> None:
        self.reply = Reply(request, run.scope, run.call_ids if shown else None)
        self.reply.rates = Unpriced(purse=run.purse) if run.purse else None
        self.seconds = 0.0
        """Without the time spent waiting for the reader."""
        self._run = run
        self._provider = provider
        self._shown = shown

    async def make(self, write: Writer | None = None) -> None:
        """Closes `reply` whatever happens. A provider's failure is left in it, not raised."""
        run, reply = self._run, self.reply
        failure, interrupted = None, False
        started = time.perf_counter()
        paying.set(run.purse)
        with observed(RequestStep(self._provider, reply)):
            try:
                with run.control.interruptible():
                    async with aclosing((write or self._provider.write)(reply)) as reads:
                        await self._pass_on(reads)
            except ProviderError as error:
                failure = error.issue
            except Ended:
                interrupted = True
            except Exception as error:
                logger.exception("The provider %r failed.", self._provider)
                run.cause = error
                failure = Issue(
                    "provider_error", f"The provider failed: {type(error).__name__}", reason="exception"
                )
            except BaseException:
                interrupted = True
                raise
            finally:
                self.seconds += time.perf_counter() - started
                reply.close(failure, interrupted=interrupted)
                run.owe(reply.total_usage)
        if self._shown:
            run.channel.put(reply.take())

    async def _pass_on(self, reads: AsyncGenerator[None, None]) -> None:
        channel, reply = self._run.channel, self.reply
        async for _ in reads:
            events = reply.take()
            if self._shown and channel.put(events) and (caught_up := channel.caught_up()):
                waiting_since = time.perf_counter()
                try:
                    await caught_up
                finally:
                    self.seconds -= time.perf_counter() - waiting_since
