"""A provider over HTTP. An adapter subclasses it with plain code: rounds to a body, frames to deltas."""

import asyncio
import random
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Unpack

from msgspec.structs import replace

from ._body import BodyEncoder
from ._errors import ProviderError, truncated, unreadable
from ._events import Issue
from ._framing import Lines, ServerSentEvents
from ._keywords import refuse_unknown
from ._messages import Message
from ._parameters import tuning_of, without_named
from ._prices import dollar_rates, known_context_window
from ._provider import WritingProvider
from ._repair import Round, Rules
from ._reply import Reply
from ._request import History, Options, Rates
from ._service import Host, Service, ServiceOptions, bearer

if TYPE_CHECKING:
    from ._transport import Endpoint, Response

__all__ = ["Decoder", "Host", "HttpProvider", "ProviderOptions", "aclose"]

_LONGEST_RETRY_WAIT = 60
_ENCODERS_PER_HISTORY = 8  # each holds a copy of it, and a program may make a new provider for each loop


class ProviderOptions(ServiceOptions, total=False):
    """The keywords that every built-in provider takes."""

    context_window: int | None
    retries: int
    stream: bool
    rates: Rates | Literal["dollars"] | None
    media_types: Sequence[str] | None
    """The files that the model reads, where they differ from what its vendor takes."""


class Decoder(ABC):
    """Reads one response into a `Reply`, and raises `ProviderError` for an error inside it."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    @abstractmethod
    def frame(self, data: bytes) -> None:
        """One frame of a stream. The stream is whole once `reply.finish_reason` or `reply.done` is set."""

    def whole(self, body: bytes) -> None:
        """A response that was not streamed."""
        self.frame(body)


class HttpProvider(WritingProvider):
    framing: ClassVar[type[Lines]] = ServerSentEvents
    messages_key: ClassVar[str] = "messages"
    rules = Rules()

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        refuse_unknown(f"{host.name}()", options, ProviderOptions.__optional_keys__)
        self.name, self.model = host.name, model
        self._service = Service(host, options)
        self.base_url = self._service.base_url
        if window := options.get("context_window"):
            self.context_window = window
        rates = options.get("rates")
        self.rates = dollar_rates(f"{self.name}:{model}") if rates == "dollars" else rates
        self.retries = options.get("retries", 2)
        self.streams = options.get("stream", True)
        self._media_types = options.get("media_types")
        self._adjustments: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """Parameters that the model refused, and those that it took instead."""

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        """Looked up when first asked for, since loading the list of models takes a moment."""
        return known_context_window(self.name, self.model)

    # What an adapter supplies

    @abstractmethod
    def path(self) -> str:
        """What follows `base_url`."""

    @abstractmethod
    def settings(self, options: Options) -> dict[str, Any]:
        """The request body. Its `messages_key`, if there, holds what goes before the conversation."""

    @abstractmethod
    def messages(self, round: Round) -> list[Any]:
        """One repaired round as the vendor's messages."""

    @abstractmethod
    def decoder(self, reply: Reply) -> Decoder: ...

    def key_headers(self, key: str) -> dict[str, str]:
        return bearer(key)

    # What all adapters share

    async def answer(self, reply: Reply) -> AsyncGenerator[None, None]:
        retries, asked = 0, reply.request
        encoder = self._encoder(asked.messages)
        for refused, taken in self._adjustments:
            if refused == tuning_of(asked):
                asked = reply.request = replace(asked, **taken)
        while True:
            try:
                async with aclosing(self._attempt(reply, encoder)) as reads:
                    async for _ in reads:
                        yield
                break
            except ProviderError as error:
                plainer = without_named(reply.request, error.issue)
                failure = self._service.explain(error, f"{self.name}:{self.model}")
            if failure.reason == "tool_use_failed":
                _reject_call(reply, failure.issue)
                break
            delay = failure.retry_after
            if delay is None:
                delay = 0.5 * 2 ** min(retries, 4) * random.uniform(0.75, 1)
            if plainer:
                reply.request, delay = plainer, 0
            elif failure.retryable and retries < self.retries and delay <= _LONGEST_RETRY_WAIT:
                retries += 1
            else:
                raise failure
            reply.retry(failure.issue, delay)
            yield
            await asyncio.sleep(delay)
        if reply.request is not asked:
            self._adjustments = [*self._adjustments[-15:], (tuning_of(asked), tuning_of(reply.request))]

    def _encoder(self, messages: Sequence[Message]) -> BodyEncoder:
        cache = messages.cache if isinstance(messages, History) else {}
        if self not in cache:
            if len(cache) >= _ENCODERS_PER_HISTORY:
                cache.clear()
            takes = self.rules.media_types if self._media_types is None else tuple(self._media_types)
            cache[self] = BodyEncoder(self, replace(self.rules, media_types=takes))
        encoder: BodyEncoder = cache[self]
        return encoder

    async def _attempt(self, reply: Reply, encoder: BodyEncoder) -> AsyncGenerator[None, None]:
        response = await self._send(reply, encoder)
        try:
            decoder = self.decoder(reply)
            start = chunk = await response.read_start()
            if self._is_whole(response, start):
                body = start + await response.read_all()
                _decode(reply, decoder.whole, [body], may_be_cut=not body.rstrip().endswith((b"}", b"]")))
                if not (reply.has_output or reply.finish_reason):
                    raise unreadable(body)
            else:
                framer = self.framing()
                while chunk:
                    _decode(reply, decoder.frame, framer.feed(chunk))
                    if reply.events:
                        response.without_output = 0
                        yield
                    chunk = b"" if reply.done else await response.read()
                if not reply.done:
                    _decode(reply, decoder.frame, framer.flush(), may_be_cut=True)
                if not (reply.done or reply.finish_reason):
                    is_stream = reply.has_output or not start or start[:1] in b"{:deir"  # SSE's fields
                    raise truncated("it ended without a finish reason") if is_stream else unreadable(start)
            await response.finish()
        except ProviderError as error:
            # A line that drops after the finish reason has lost only the usage.
            if not (reply.finish_reason and (error.reason == "truncated" or error.issue.kind == "timeout")):
                raise
        finally:
            response.close()

    async def _send(self, reply: Reply, encoder: BodyEncoder) -> "Response":
        endpoint, body = self._endpoint, encoder.encode(reply.request)
        reply.sent = True
        try:
            return await endpoint.post(body)
        except ProviderError as error:
            reply.sent = error.reason == "first_byte"
            raise

    @cached_property
    def _endpoint(self) -> "Endpoint":
        return self._service.endpoint(self.path(), self.key_headers)

    def _is_whole(self, response: "Response", start: bytes) -> bool:
        """Servers mislabel streams, and some ignore the wish for one, so the body has the last word."""
        if start.startswith(b"<"):
            raise unreadable(start)
        if self.framing is ServerSentEvents:
            return start.startswith((b"{", b"["))
        return bool(start) and response.headers.get("content-type", "").startswith("application/json")


def _reject_call(reply: Reply, failure: Issue) -> None:
    """The vendor checks calls itself, and has failed the request for one. The model can try again."""
    if reply.has_output:
        reply.retry(failure, 0)
    named = re.search(r"(?:for tool |call tool ')([\w.-]+)", failure.message)
    name = named[1] if named else None
    issue = Issue("malformed_tool_call", failure.message, reason="invalid_arguments", name=name)
    reply.rejected_calls.append(issue)
    reply.report(issue)
    reply.sent, reply.finish_reason = True, "stop"


def _decode(
    reply: Reply, read: Callable[[bytes], None], frames: Sequence[bytes], may_be_cut: bool = False
) -> None:
    frame = b""
    try:
        for frame in frames:
            read(frame)
    except ValueError as error:  # malformed JSON, whichever parser the adapter uses
        if reply.done:  # what follows the end marker would not have been read if it had come later
            return
        if may_be_cut and frame.startswith((b"{", b"[")):
            raise truncated("it ended in the middle of its JSON") from None
        raise unreadable(frame, str(error)) from None
    except (TypeError, AttributeError, LookupError, RecursionError, OverflowError) as error:
        # JSON of a shape that the adapter does not expect is the server's fault, not the caller's.
        raise unreadable(frame, f"{type(error).__name__}: {error}") from None


async def aclose() -> None:
    """Close this event loop's connections. `asyncio.run` does so by itself."""
    if transport := sys.modules.get("nessi.ai._transport"):
        await transport.close_session()
