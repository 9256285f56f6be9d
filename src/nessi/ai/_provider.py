"""The interface of a provider, and the stream that the built-in ones return."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from typing import Self, Unpack, get_args

from msgspec import Struct

from ._billing import rates_for
from ._errors import ProviderError
from ._events import Issue, StreamEvent, UsageEvent
from ._messages import AssistantMessage, Message, StopReason, Usage, UserMessage
from ._recovery import Recovery, Writer
from ._reply import Reply
from ._request import History, Rates, Request, RequestOptions, ResponseFormat
from ._sync import iterate


class Completion(Struct, frozen=True):
    message: AssistantMessage
    usage: Usage
    finish_reason: StopReason
    issues: Sequence[Issue] = ()

    @property
    def text(self) -> str:
        return self.message.text


class Provider(ABC):
    """A model behind some service. A subclass implements `stream`."""

    name: str = "custom"
    model: str = "unknown"
    context_window: int | None = None
    rates: Rates | None = None

    @abstractmethod
    def stream(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]
    ) -> AsyncIterator[StreamEvent]:
        """Yield the events of one reply. A failure is the last event, an `issue`."""

    def supports_format(self, response_format: ResponseFormat) -> bool:
        """Whether the service can be asked to keep to this schema."""
        return False

    async def complete(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]
    ) -> Completion:
        """The whole reply, or a `ProviderError`."""
        reply = Reply(request_of(messages, options))
        async for _ in _recovering(self.write, reply):
            reply.events.clear()
        reply.close()
        assert reply.message and reply.finish_reason
        return Completion(reply.message, reply.total_usage or Usage(), reply.finish_reason, reply.issues)

    def write(self, reply: Reply) -> AsyncGenerator[None, None]:
        """This provider as a `Writer`: how a loop, or a provider that wraps this one, reads `stream`."""
        request = reply.request
        self._sign(reply)
        options = {name: getattr(request, name) for name in RequestOptions.__optional_keys__}
        stream = self.stream(request.messages, **options)
        if isinstance(stream, EventStream):
            reply.request = stream.request  # a wrapper may have changed it
            return stream.writer(reply)
        return _relay(stream, reply)

    def _sign(self, reply: Reply) -> None:
        reply.model, reply.origin = self.model, f"{self.name}:{self.model}"
        if self.rates or reply.rates:
            reply.rates = rates_for(reply.origin, self.rates, reply.rates)

    def __repr__(self) -> str:
        return f"<{self.name}:{self.model}>"


class WritingProvider(Provider):
    """A provider that writes to a `Reply`, which makes the events for it and passes them on in batches."""

    @abstractmethod
    def answer(self, reply: Reply) -> AsyncGenerator[None, None]:
        """See `Writer`."""

    def stream(self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]) -> "EventStream":
        return EventStream(request_of(messages, options), self._answer_as_self)

    def _answer_as_self(self, reply: Reply) -> AsyncGenerator[None, None]:
        self._sign(reply)
        return self.answer(reply)


class EventStream:
    """The events of one reply, for `async for` or `for`. Leaving `async with` ends the request at once."""

    def __init__(self, request: Request, writer: Writer) -> None:
        self.request = request
        self.writer = writer
        self._events = _flatten(request, writer)

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        return self._events

    async def __anext__(self) -> StreamEvent:
        return await anext(self._events)

    def __iter__(self) -> Iterator[StreamEvent]:
        return iterate(_batches(self.request, self.writer))

    async def aclose(self) -> None:
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def request_of(messages: str | Sequence[Message], options: RequestOptions) -> Request:
    if isinstance(messages, str):
        return Request(messages=[UserMessage(messages)], **options)
    if not _are_messages(messages):
        raise TypeError(
            "messages must be a string or a list of UserMessage, AssistantMessage and ToolResultMessage. "
            "from_json(text, list[Message]) reads them from JSON."
        )
    return Request(messages=messages, **options)


def _are_messages(value: object) -> bool:
    if isinstance(value, History):
        return True  # a loop's own, which must not be walked again each turn
    return isinstance(value, Sequence) and set(map(type, value)) <= set(get_args(Message))


def _recovering(writer: Writer, reply: Reply) -> AsyncGenerator[None, None]:
    """A loop recovers by itself, and remembers what it found."""
    return writer(reply) if isinstance(reply.request.messages, History) else Recovery(writer).write(reply)


async def _batches(request: Request, writer: Writer) -> AsyncGenerator[list[StreamEvent], None]:
    reply = Reply(request)
    try:
        async with aclosing(_recovering(writer, reply)) as reads:
            async for _ in reads:
                yield reply.take()
    except ProviderError as error:
        reply.close(error.issue)
    else:
        reply.close()
    yield reply.take()


async def _flatten(request: Request, writer: Writer) -> AsyncGenerator[StreamEvent, None]:
    async with aclosing(_batches(request, writer)) as batches:
        async for batch in batches:
            for event in batch:
                yield event


async def _relay(stream: AsyncIterator[StreamEvent], reply: Reply) -> AsyncGenerator[None, None]:
    reply.sent = True
    earlier = reply.total_usage  # of providers that a fallback tried before this one
    try:
        async for event in stream:
            if isinstance(event, UsageEvent):
                reply.total_usage = earlier  # the event is the total of this provider's attempts
            reply.relay(event)
            yield
    except ProviderError:
        reply.sent = reply.has_output
        raise
    finally:
        if isinstance(stream, AsyncGenerator):
            await stream.aclose()
