"""A provider over HTTP. An adapter subclasses it with plain code: rounds to a body, frames to deltas."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Unpack

from msgspec.structs import replace

from ..._base.checks import refuse_unknown
from .._errors import ProviderError, truncated, unreadable
from .._history.repair import Round, Rules
from .._outlet import Memo, Outlet, origin_of
from .._prices import dollar_rates, known_context_window
from .._provider import WritingProvider
from .._reply.assembly import Reply
from .._request import Completion, Options, Rates, Request
from .body import BodyEncoder
from .framing import AwsEvents, Lines, ServerSentEvents
from .parameters import tuning_of, without_named
from .service import Host, Service, ServiceOptions, bearer
from .throttle import LONGEST_WAIT, Throttle, account_of, backoff

if TYPE_CHECKING:
    from .transport import Endpoint, Response


_ENCODERS_PER_MEMO = (
    8  # each holds a copy of the history, and a program may make a new provider for each loop
)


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
    """The base of an adapter for a wire protocol. It does the connection, history repair, framing and retries."""

    framing: ClassVar[type[Lines]] = ServerSentEvents
    messages_key: ClassVar[str] = "messages"
    id_header: ClassVar[str | None] = None
    """Holds the response's id, where the body has none."""
    rules = Rules()

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        refuse_unknown(f"{host.name}()", options, ProviderOptions.__optional_keys__)
        self.name, self.model = host.name, model
        self._service = Service(host, options)
        self.base_url = self._service.base_url
        self._account = account_of(self.name, model, self.base_url, options)
        if window := options.get("context_window"):
            self.context_window = window
        rates = options.get("rates")
        self.rates = dollar_rates(f"{self.name}:{model}") if rates == "dollars" else rates
        self.retries = options.get("retries", 2)
        self.streams = options.get("stream", True)
        self._media_types = options.get("media_types")
        self._adjustments: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """Parameters that the model refused, and those that it took instead."""
        self._last_head = b""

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
    def decoder(self, reply: Reply) -> Decoder:
        """A new decoder for one response."""

    def key_headers(self, key: str) -> dict[str, str]:
        """The headers that carry the API key. By default it is a bearer token."""
        return bearer(key)

    def finish_body(self, pieces: list[bytes], request: Request) -> list[bytes]:
        """For what depends on the whole conversation, such as a mark at its end. `pieces` is a new list."""
        return pieces

    # What all adapters share

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        retries, encoder = 0, self._encoder({} if outlet.memo is None else outlet.memo)
        for refused, taken in self._adjustments:
            if refused == tuning_of(request):
                request = replace(request, **taken)
        asked, has_signed_in_again = request, False
        throttle = Throttle(self._account, self.retries)
        while True:
            await throttle.wait()
            try:
                with throttle:
                    await self._attempt(outlet.begin(self, request), outlet, encoder)
                break
            except ProviderError as error:
                plainer = without_named(request, error.issue)
                is_renewable = self._service.may_sign_in_again(error)
                failure = self._service.explain(error, origin_of(self))
            delay = failure.retry_after
            if delay is None:
                delay = backoff(retries)
            if plainer:
                request, delay = plainer, 0
            elif is_renewable and not has_signed_in_again:
                has_signed_in_again, delay = True, 0
            elif throttle.excuses(failure):
                pass
            elif failure.retryable and retries < self.retries and delay <= LONGEST_WAIT:
                retries += 1
            else:
                raise failure
            await outlet.retry(failure.issue, delay)
            await asyncio.sleep(delay)
        if request is not asked:
            self._adjustments = [*self._adjustments[-15:], (tuning_of(asked), tuning_of(request))]
        return outlet.finish()

    def _encoder(self, memo: Memo) -> BodyEncoder:
        if self not in memo:
            if len(memo) >= _ENCODERS_PER_MEMO:
                memo.clear()
            rules, takes = self.rules, self._media_types
            memo[self] = BodyEncoder(
                self, rules if takes is None else replace(rules, media_types=tuple(takes))
            )
        encoder: BodyEncoder = memo[self]
        return encoder

    async def _attempt(self, reply: Reply, outlet: Outlet, encoder: BodyEncoder) -> None:
        response = await self._post(reply, encoder)
        try:
            if self.id_header:
                reply.response_id = response.headers.get(self.id_header)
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
                    chunk = b""  # a waiting stream holds no bytes that it has read
                    if reply.events and not (reply.done and response.has_arrived):  # the last go with the end
                        response.without_output, start = 0, b""
                        await outlet.flush()
                    if not reply.done:
                        chunk = await response.read()
                if not reply.done:
                    _decode(reply, decoder.frame, framer.flush(), may_be_cut=True)
                if not (reply.done or reply.finish_reason):
                    is_stream = reply.has_output or not start or start[:1] in b"{:deir\0"  # as frames start
                    raise truncated("it ended without a finish reason") if is_stream else unreadable(start)
            await response.finish()
        except ProviderError as error:
            # A line that drops after the finish reason has lost only the usage.
            if not (reply.finish_reason and (error.reason == "truncated" or error.issue.kind == "timeout")):
                raise
        finally:
            response.close()

    async def _post(self, reply: Reply, encoder: BodyEncoder) -> Response:
        endpoint, body = self._endpoint, self.finish_body(encoder.encode(reply.request), reply.request)
        reply.sent = True
        try:
            return await endpoint.post(body)
        except ProviderError as error:
            reply.sent = error.reason == "first_byte"
            raise

    @cached_property
    def _endpoint(self) -> Endpoint:
        return self._service.endpoint(self.path(), self.key_headers)

    def _is_whole(self, response: Response, start: bytes) -> bool:
        """Servers mislabel streams, and some ignore the wish for one, so the body has the last word."""
        if start.startswith(b"<"):
            raise unreadable(start)
        if self.framing in (ServerSentEvents, AwsEvents):
            return start.startswith((b"{", b"["))
        return bool(start) and response.headers.get("content-type", "").startswith("application/json")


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
    if transport := sys.modules.get("nessi.ai._http.transport"):
        await transport.close_session()
