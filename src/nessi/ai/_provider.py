"""The one seam between a loop and a model: `await provider.send(request, outlet)`.

A request is a plain value, events go to the outlet as they come, and the reply is returned. `stream` and
`complete` are that same call. A provider implements either `send` or `stream`, and gets the other.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from functools import cached_property
from typing import ClassVar, Self, Unpack, get_args

from msgspec.structs import replace

from .._base.sync import iterate
from ._errors import ProviderError
from ._events import Retry, StreamEvent
from ._history.recovery import Recovery
from ._messages import Message, Usage, UserMessage
from ._outlet import Outlet, Send
from ._request import Completion, Rates, Request, RequestOptions, ResponseFormat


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

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        """Answer one request, or raise `ProviderError`."""
        options = {name: getattr(request, name) for name in RequestOptions.__optional_keys__}
        if not request.tool_choice:
            del options["tool_choice"]  # a `stream` that names its keywords need not know this one
        stream = self.stream(request.messages, **options)
        if isinstance(stream, EventStream) and not self.rates:  # another provider's, handed on as it is
            return await stream.send(
                replace(stream.request, new_messages=request.new_messages, conversation=request.conversation),
                outlet,
            )
        return await self._relay(stream, request, outlet)

    async def _relay(
        self, stream: AsyncIterator[StreamEvent], request: Request, outlet: Outlet
    ) -> Completion:
        reply = outlet.begin(self, request)
        reply.sent = True
        try:
            async for event in stream:
                if isinstance(event, Retry):
                    reply.sent, reply.usage = False, None  # the `usage` event will have all of its attempts
                    await outlet.retry(event.issue, event.delay)
                    reply = outlet.begin(self, request)
                    reply.sent = True
                else:
                    reply.relay(event)
                    await outlet.flush()
        except ProviderError:
            reply.sent = reply.has_output
            raise
        finally:
            if isinstance(stream, AsyncGenerator | EventStream):
                await stream.aclose()
        return outlet.finish()

    def supports_format(self, response_format: ResponseFormat) -> bool:
        """Whether the service can be asked to keep to this schema."""
        return False

    async def complete(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]
    ) -> Completion:
        """The whole reply, or a `ProviderError`."""
        outlet = Outlet()
        completion = await _send_alone(self.send, _request_of(messages, options), outlet)
        return replace(completion, usage=outlet.usage or Usage(), issues=outlet.issues)

    def __repr__(self) -> str:
        return f"<{self.name}:{self.model}>"


class WritingProvider(Provider):
    """A provider that implements `send`. Its `stream` also works with `for` and `async with`."""

    _streamed_send: ClassVar[Callable[..., Awaitable[Completion]]]

    def __init_subclass__(cls) -> None:
        # A subclass that changes `stream` instead must be read through it, and its `super().stream` must not recurse.
        if "send" in vars(cls):
            cls._streamed_send = cls.send
        elif "stream" in vars(cls):
            cls.send = Provider.send  # type: ignore[method-assign]

    @abstractmethod
    async def send(self, request: Request, outlet: Outlet) -> Completion:
        """Write to `outlet.begin(self, request)`, flush after each read, and return `outlet.finish()`."""

    def stream(self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]) -> EventStream:
        return EventStream(_request_of(messages, options), self._streamed_send)


class Wrapper(WritingProvider):
    """A provider in front of another, whose name, address, rates, window and formats it has. Override `send`."""

    def __init__(self, provider: Provider | str) -> None:
        if isinstance(provider, str):
            from .. import ai  # the package knows the vendors, and is built on this module

            provider = ai.provider(provider)
        if not isinstance(provider, Provider):
            raise TypeError(f'Pass a provider or a "name:model" string, not {type(provider).__name__}.')
        self.provider = provider
        self.base_url = str(getattr(provider, "base_url", ""))
        self.name, self.model, self.rates = provider.name, provider.model, provider.rates

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        """That of the provider behind it."""
        return self.provider.context_window

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return self.provider.supports_format(response_format)

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        return await self.provider.send(request, outlet)


class EventStream:
    """The events of one reply, for `async for` or `for`. Leaving `async with` ends the request at once."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.send = send
        self._events = _flatten(request, send)

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        return self._events

    async def __anext__(self) -> StreamEvent:
        return await anext(self._events)

    def __iter__(self) -> Iterator[StreamEvent]:
        return iterate(_batches(self.request, self.send))

    async def aclose(self) -> None:
        """End the request, if it still runs."""
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _request_of(messages: str | Sequence[Message], options: RequestOptions) -> Request:
    if isinstance(messages, str):
        return Request(messages=[UserMessage(messages)], **options)
    given: object = messages
    if not (isinstance(given, Sequence) and set(map(type, given)) <= set(get_args(Message))):
        raise TypeError(
            "messages must be a string or a list of UserMessage, AssistantMessage and ToolResultMessage. "
            "from_json(text, list[Message]) reads them from JSON."
        )
    return Request(messages=messages, **options)


async def _send_alone(send: Send, request: Request, outlet: Outlet) -> Completion:
    """Only a loop has a memo. It recovers from a refusal by itself, and remembers what it found."""
    return await (Recovery(send).send if outlet.memo is None else send)(request, outlet)


async def _batches(request: Request, send: Send) -> AsyncGenerator[list[StreamEvent]]:
    """`send` runs in a task, which reads on only when the reader has taken its last batch."""
    batches: asyncio.Queue[list[StreamEvent] | None] = asyncio.Queue()

    def deliver(events: list[StreamEvent]) -> Awaitable[None]:
        batches.put_nowait(events)
        return batches.join()

    outlet = Outlet(deliver)
    task = asyncio.Task(_send_alone(send, request, outlet))
    task.add_done_callback(lambda _: batches.put_nowait(None))
    try:
        while (batch := await batches.get()) is not None:
            yield batch
            batches.task_done()
    finally:
        if task.cancel():
            await asyncio.wait([task])
    try:
        outlet.close(task.result())
    except ProviderError as error:
        outlet.close(None, error.issue)
    yield outlet.take()


async def _flatten(request: Request, send: Send) -> AsyncGenerator[StreamEvent]:
    async with aclosing(_batches(request, send)) as batches:
        async for batch in batches:
            for event in batch:
                yield event
