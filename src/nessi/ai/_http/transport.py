"""HTTP on aiohttp: connections, timeouts, and its errors turned into ours. Imported at the first request."""

import asyncio
import errno
import os
import ssl
import time
import urllib.request
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any, Literal
from urllib.parse import urlsplit
from weakref import WeakSet

import aiohttp
import aiohttp.abc
from aiohttp.client_proto import ResponseHandler
from msgspec.structs import replace
from yarl import URL

from ..._base.limits import ERROR_BODY_BYTES, FRAME_BYTES, RESPONSE_BYTES
from .._errors import ProviderError, too_large, truncated, vendor_error
from .._events import Issue
from .service import Timeouts

_ERROR_BODY_SECONDS = 10

# asyncio allocates 256 KB for each read, and a long history is as large. glibc gets such blocks from the kernel anew
# each time, until the process has once freed a larger one; see M_MMAP_THRESHOLD in mallopt(3).
bytes(2 * 1024 * 1024)

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}
_on_reused_connection = ContextVar("on_reused_connection", default=False)


class _Protocol(ResponseHandler):
    """aiohttp resumes its parser after each HTTP chunk that is read, which is a fifth of a delta's cost.

    That does nothing on a connection that was never paused. After a pause, the parser may hold data back.
    """

    _was_paused = False

    def pause_reading(self) -> None:
        self._was_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._was_paused:
            super().resume_reading(resume_parser)


class _Connector(aiohttp.TCPConnector):
    """Notes whether a request goes out on a reused connection, which aiohttp tells only its costly tracing."""

    def __init__(self) -> None:
        super().__init__(limit=0)
        self._used: WeakSet[Any] = WeakSet()
        # aiohttp has no public way to choose the protocol. If it drops this name, only speed is lost.
        self._factory: Any = partial(_Protocol, loop=asyncio.get_running_loop())

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **kwargs)
        if (protocol := connection.protocol) in self._used:
            _on_reused_connection.set(True)
        else:
            self._used.add(protocol)
        return connection


async def _session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        for closed in [other for other in list(_sessions) if other.is_closed()]:
            _sessions.pop(closed, None)
        # No cap on connections, and no cookies that would pass from one user's request to another's.
        session = aiohttp.ClientSession(connector=_Connector(), cookie_jar=aiohttp.DummyCookieJar())
        _sessions[loop] = session, _close_with_loop(loop, session)
        await anext(_sessions[loop][1])
    return _sessions[loop][0]


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
) -> AsyncGenerator[None]:
    """asyncio has no shutdown hook, but `asyncio.run` closes suspended generators."""
    try:
        yield
    finally:
        _sessions.pop(loop, None)
        await session.close()


async def close_session() -> None:
    if entry := _sessions.get(asyncio.get_running_loop()):
        await entry[1].aclose()


@cache
def _tls_context(*ca_variables: str | None) -> ssl.SSLContext:
    """Keyed by the variables that OpenSSL reads, since aiohttp's own context is fixed at import."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


class Endpoint:
    """An address, with all that is worked out once for the requests to it."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        timeouts: Timeouts,
        session: aiohttp.ClientSession | None = None,
        proxy: str | None = None,
        sign: Callable[[str, Mapping[str, str], Sequence[bytes]], Awaitable[dict[str, str]]] | None = None,
    ) -> None:
        self.url = URL(url)
        if "%3A" in urlsplit(url).path:  # yarl has unescaped it, and AWS's clients do not
            path = self.url.raw_path
            self.url = URL(str(self.url).replace(path, path.replace(":", "%3A"), 1), encoded=True)
        self.sign = sign
        self.timeouts = timeouts
        self.session = session
        self.options: dict[str, Any] = {
            "headers": headers,
            "allow_redirects": False,
            "raise_for_status": False,
            "timeout": aiohttp.ClientTimeout(total=None, connect=timeouts.connect),
        }
        if session is None:
            # Read here, because aiohttp's trust_env would read them again for every request.
            if proxy is None and not urllib.request.proxy_bypass(self.url.host_port_subcomponent or ""):
                proxies = urllib.request.getproxies()
                proxy = proxies.get(self.url.scheme) or proxies.get("all")
            if self.url.scheme == "https":
                self.options["ssl"] = _tls_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
        self.route = str(self.url.origin())
        if proxy:
            self.options["proxy"] = _proxy_url(proxy)
            self.route += f" through the proxy {self.options['proxy'].origin()}"

    async def post(self, body: list[bytes] | aiohttp.FormData) -> Response:
        """Send JSON in pieces, or a form. Raises for a bad status; a good response is the caller's to close."""
        options = self.options
        if self.sign:
            headers = await self.sign(
                str(self.url), options["headers"], body if isinstance(body, list) else ()
            )
            options = options | {"headers": headers}
        response = await self._post(_Body(body) if isinstance(body, list) else body, options)
        if response.status < 300:
            return response
        try:
            raise await response.error()
        finally:
            response.close()

    async def _post(self, body: aiohttp.Payload | aiohttp.FormData, options: dict[str, Any]) -> Response:
        try:
            async with asyncio.timeout(self.timeouts.first_byte):
                response = await self._send(body, options)
            return Response(response, self.timeouts)
        except aiohttp.ConnectionTimeoutError:
            pool = "" if self.session is None else " (or no free one in the session's pool)"
            failure = _timeout("connect", f"no connection to {self.route}{pool}", self.timeouts.connect)
        except TimeoutError:
            failure = _timeout("first_byte", "no response", self.timeouts.first_byte)
        except (aiohttp.ClientError, OSError) as error:
            failure = ProviderError(
                f"cannot reach {self.route}: {_describe(error)}",
                retryable=not isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL),
                reason="connection",
            )
        raise failure  # not chained: aiohttp's errors hold the request's headers

    async def _send(
        self, body: aiohttp.Payload | aiohttp.FormData, options: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        session = self.session or await _session()
        if _on_reused_connection.get():
            _on_reused_connection.set(False)
        try:
            return await session.post(self.url, data=body, **options)
        except aiohttp.ClientConnectionError:
            if not _on_reused_connection.get():
                raise
        # The server had closed the idle connection, as llama.cpp does unannounced after each stream.
        return await session.post(self.url, data=body, **options)


class _Body(aiohttp.Payload):
    _autoclose = True  # it holds nothing to close

    def __init__(self, pieces: list[bytes]) -> None:
        super().__init__(pieces, content_type="application/json")
        self._size = sum(map(len, pieces))

    async def write(self, writer: aiohttp.abc.AbstractStreamWriter) -> None:
        for piece in self._value:
            await writer.write(piece)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)


def _proxy_url(proxy: str) -> URL:
    with suppress(ValueError):  # its text may quote the password
        url = URL(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ProviderError(
        'the proxy must be an http:// or https:// address; check the proxy variables, or pass proxy=""',
        reason="connection",
    )


class Response:
    """A response whose reads are timed. Only time spent waiting for the server counts."""

    def __init__(self, response: aiohttp.ClientResponse, timeouts: Timeouts) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self.without_output = 0.0
        """Seconds waited since the model last wrote; the reader sets it back to 0."""
        self._response = response
        self._content = response.content
        self._timeouts = timeouts
        self._waiting_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._received = 0

    @property
    def has_arrived(self) -> bool:
        """Whether the whole body has."""
        return self._content.is_eof()

    async def read(self) -> bytes:
        """What has arrived since the last read; empty at the end."""
        self._waiting_since = started = time.monotonic()
        if self._timer is None and not self._content.is_eof():
            self._check_time()
        try:
            chunk = await self._content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            problem = _describe(error)
        else:
            self._waiting_since = None
            self.without_output += time.monotonic() - started
            self._received += len(chunk)
            if self._received > RESPONSE_BYTES:
                raise too_large("the response", RESPONSE_BYTES)
            return chunk
        raise truncated(problem)

    async def read_start(self) -> bytes:
        """The first read that holds more than blank space, from its first byte that does."""
        while chunk := await self.read():
            if chunk := chunk.lstrip(b"\xef\xbb\xbf \t\r\n"):
                break
        return chunk

    async def read_all(self) -> bytes:
        """The rest of the body, which is one frame."""
        body = await self._read_past(FRAME_BYTES)
        if self._received > FRAME_BYTES:
            raise too_large("the response", FRAME_BYTES)
        return body

    async def _read_past(self, limit: int) -> bytes:
        chunks = []
        while self._received <= limit and (chunk := await self.read()):
            chunks.append(chunk)
        return b"".join(chunks)

    async def error(self) -> ProviderError:
        """What a bad status means."""
        if self.status < 400:
            target = self.headers.get("location", "").partition("?")[0]
            message = f"HTTP {self.status}: redirected to {target}, which is not followed; check base_url"
            return ProviderError(message, status=self.status, reason="redirect")
        body = b""
        with suppress(ProviderError, TimeoutError):  # the status says more than a failure to read its body
            async with asyncio.timeout(_ERROR_BODY_SECONDS):
                body = await self._read_past(ERROR_BODY_BYTES)
        error = vendor_error(body[:ERROR_BODY_BYTES], self.status, _retry_after(self.headers))
        # OpenAI and Anthropic may overrule the status, and their SDKs obey.
        verdict = self.headers.get("x-should-retry")
        if verdict in ("true", "false") and error.reason not in ("quota", "context_overflow"):
            return ProviderError(
                replace(error.issue, retryable=verdict == "true"), retry_after=error.retry_after
            )
        return error

    async def finish(self) -> None:
        """Give the body a moment to end, so that its connection can be used again."""
        if not self.has_arrived:
            try:
                async with asyncio.timeout(0.25):
                    await self._content.wait_eof()
            except TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError:
                pass

    def close(self) -> None:
        """Drop the connection, unless the body has ended and it went back to the pool."""
        if self._timer:
            self._timer.cancel()
        if self._response.connection:
            self._response.close()

    def _check_time(self) -> None:
        # One timer that looks again when it fires costs far less than a timeout for each read.
        self._timer = None
        if self._waiting_since is None:
            return
        waited = time.monotonic() - self._waiting_since
        silence, progress = self._timeouts.silence, self._timeouts.progress
        silence_left = float("inf") if silence is None else silence - waited
        progress_left = float("inf") if progress is None else progress - waited - self.without_output
        if silence_left <= 0:
            self._content.set_exception(_timeout("silence", "nothing from the server", silence))
        elif progress_left <= 0:
            self._content.set_exception(_timeout("progress", "no output from the model", progress))
        else:
            seconds = min(silence_left, progress_left, 3600)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check_time)


def _timeout(
    scope: Literal["connect", "first_byte", "silence", "progress"], what: str, seconds: float | None
) -> ProviderError:
    message = f"timed out: {what} for {seconds} s (Timeouts.{scope})"
    return ProviderError(Issue("timeout", message, retryable=True, reason=scope, scope=scope))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            return max(0, float(headers["retry-after-ms"]) / 1000)
        value = headers.get("retry-after", "")
        return max(
            0, parsedate_to_datetime(value).timestamp() - time.time() if ":" in value else float(value)
        )
    except ValueError, OverflowError:
        return None


def _describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.status} {error.message}"  # its own text has the URL, a proxy's password included
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED:
        return f"{error.host}:{error.port} refused the connection. Is the server running?"
    return str(error) or type(error).__name__
