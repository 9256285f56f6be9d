"""Limits the size of a server's messages. The SDK itself limits only the events of an HTTP stream."""

import codecs
from collections.abc import AsyncIterator
from encodings import utf_8
from typing import Any

import httpx2

MESSAGE_BYTES = 64 * 1024 * 1024  # the SDK's 1 MB for an event is less than a screenshot
LIMITED_LINES = "nessi_mcp_lines"
"""The name of a codec: UTF-8 that refuses a line over the limit.

The encoding is the only way to see a child's output before the SDK has buffered a whole line.
"""

_TOO_LARGE = f"The server's message is larger than the limit of {MESSAGE_BYTES >> 20} MB."


class _LineDecoder(utf_8.IncrementalDecoder):
    _line_bytes = 0

    def decode(self, input: Any, final: bool = False) -> str:
        _, line_feed, rest = input.rpartition(b"\n")
        self._line_bytes = len(rest) + (0 if line_feed else self._line_bytes)
        if self._line_bytes > MESSAGE_BYTES:
            raise ConnectionError(_TOO_LARGE)  # which the SDK logs, and takes for the end of the connection
        return super().decode(input, final)


_CODEC = codecs.CodecInfo(utf_8.encode, codecs.lookup("utf-8").decode, incrementaldecoder=_LineDecoder)
codecs.register({LIMITED_LINES: _CODEC}.get)


def limit_body(response: httpx2.Response) -> None:
    is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    if not (is_stream and response.is_success) and isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _LimitedBody(response.stream)


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MESSAGE_BYTES:
                raise httpx2.StreamError(_TOO_LARGE)
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
