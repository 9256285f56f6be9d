"""A service's address and credentials. Keys go into headers, and are masked in what comes back."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypedDict
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from .._errors import ProviderError
from .sign_in import FromFunction, KeyFunction, SignIn, failed

if TYPE_CHECKING:
    import aiohttp

    from .transport import Endpoint


_LONGEST_MESSAGE = 4000
_SECRET_NAME = re.compile("auth|key|token|secret|cookie|pass|credential|signature", re.I)
_SHORTEST_SECRET = 8  # masking a placeholder such as "none" would only garble messages
_signed_with: ContextVar[Sequence[str]] = ContextVar("signed_with", default=())
"""The secrets of this task's last request, since requests at the same time may each have their own."""


class Timeouts(Struct, frozen=True, kw_only=True):
    """Seconds, or None for no limit. The defaults leave room for slow reasoning and local models."""

    connect: float | None = 15
    first_byte: float | None = 600
    """Until the head of the response."""
    silence: float | None = 600
    """Between any two reads."""
    progress: float | None = 1200
    """Without output from the model. Keep-alive comments do not count as output."""


class ServiceOptions(TypedDict, total=False):
    """How a service is reached."""

    base_url: str | None
    api_key: str | KeyFunction | None
    """A function, sync or async, is called for each request."""
    headers: Mapping[str, str] | None
    timeouts: Timeouts | None
    session: aiohttp.ClientSession | None
    proxy: str | None
    """In place of the proxy variables; "" for a direct connection."""


class Host(Struct, frozen=True):
    """Who serves a protocol."""

    name: str
    base_url: str | None = None
    key_variables: tuple[str, ...] = ()
    """Where the key is looked for. A host that has none needs no key."""
    url_variable: str | None = None
    url_suffix: str = ""
    """The variable that overrules `base_url`, and the path that the vendor's SDK adds to it."""
    token_variable: str | None = None
    """Holds a bearer token, which is used where there is no key."""
    header_variables: tuple[tuple[str, str], ...] = ()
    """Pairs of a variable and its header. Without a header's name, it holds lines of "name: value"."""
    sign_in: SignIn | None = None
    """The host's own way to sign in, which is used where there is no key."""

    def url_from_environment(self) -> str | None:
        """The address in `url_variable`, if that is set."""
        url = os.getenv(self.url_variable or "", "").strip().rstrip("/")
        return url.removesuffix(self.url_suffix) + self.url_suffix if url else None

    def headers_from_environment(self) -> dict[str, str]:
        """The headers that `header_variables` hold."""
        headers: dict[str, str] = {}
        for variable, name in self.header_variables:
            value = os.getenv(variable, "")
            pairs = [(name, ":", value)] if name else [line.partition(":") for line in value.splitlines()]
            headers |= {key.strip().lower(): text.strip() for key, _, text in pairs if text.strip()}
        return headers


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


class Service:
    def __init__(self, host: Host, options: ServiceOptions) -> None:
        if not isinstance(options.get("timeouts"), Timeouts | None):
            raise TypeError("timeouts must be a nessi.ai.Timeouts, such as Timeouts(silence=30).")
        if not (isinstance(key := options.get("api_key"), str | None) or callable(key)):
            raise TypeError(
                f"api_key must be a string or a function that returns one, not {type(key).__name__}."
            )
        self._host = host
        self._options = options
        self._secrets: list[str] = []
        self.sign_in = host.sign_in
        self._locate(host.base_url or "")

    def _locate(self, default: str) -> None:
        host, given = self._host, self._options.get("base_url")
        self.base_url = (given or host.url_from_environment() or default).strip().rstrip("/")
        self._address = address = urlsplit(self.base_url)
        if address.scheme not in ("http", "https") or not address.hostname:
            variable = f" (or {host.url_variable})" if host.url_variable and not given else ""
            raise ValueError(f"{host.name} needs a base_url{variable} that starts with http:// or https://.")
        if address.username or address.password:
            raise ValueError("Put credentials in api_key or headers, not in base_url.")
        if address.port == 0:  # reading the port also raises for one that is no number
            raise ValueError("The port in base_url cannot be 0.")

    def endpoint(self, path: str, key_headers: Callable[[str], dict[str, str]] = bearer) -> Endpoint:
        from .transport import Endpoint

        self._locate(self.base_url)  # the key is read now, and must go to the address that was set with it
        options, base = self._options, self._address
        path, _, query = path.partition("?")
        url = base._replace(
            path=base.path.rstrip("/") + path, query="&".join(filter(None, (base.query, query)))
        )
        proxy = options.get("proxy")
        if proxy is None and not options.get("base_url") and base.hostname in ("localhost", "127.0.0.1"):
            proxy = ""  # a proxy's own localhost is not the one that a default address means
        timeouts = options.get("timeouts") or Timeouts()
        headers = self._headers(key_headers)
        sign = partial(self._sign, self.sign_in) if self.sign_in else None
        return Endpoint(url.geturl(), headers, timeouts, options.get("session"), proxy, sign)

    async def _sign(
        self, sign_in: SignIn, url: str, headers: Mapping[str, str], body: Sequence[bytes]
    ) -> dict[str, str]:
        added, secrets = await self.in_time(sign_in.sign(url, headers, body))
        _signed_with.set(secrets)
        if not all(map(_is_header_text, added.values())):
            raise failed("a credential has a character that HTTP does not allow")
        return {**headers, **added}

    async def in_time[T](self, signing: Awaitable[T]) -> T:
        seconds = (self._options.get("timeouts") or Timeouts()).first_byte
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await signing
        raise failed(f"no credentials after {seconds} s (Timeouts.first_byte)", is_outage=True)

    def may_sign_in_again(self, error: ProviderError) -> bool:
        """Whether the vendor has refused credentials that can be renewed."""
        if not (self.sign_in and error.reason == "auth" and error.status):
            return False
        return self.sign_in.refused(error, _signed_with.get())

    def explain(self, error: ProviderError, who: str) -> ProviderError:
        """The error as a user gets it. Raise it outside of `except`, so that the unmasked one is not chained."""
        message = error.message
        for secret in (*self._secrets, *_signed_with.get()):  # some servers quote the key that they refuse
            if len(secret) >= _SHORTEST_SECRET:
                message = message.replace(secret, "***")
        issue = replace(error.issue, message=f"{who}: {message[:_LONGEST_MESSAGE]}")
        return ProviderError(issue, retry_after=error.retry_after)

    def _headers(self, key_headers: Callable[[str], dict[str, str]]) -> dict[str, str]:
        variables = self._host.key_variables
        key = self._options.get("api_key")
        given = self._host.headers_from_environment()
        if callable(key):
            self.sign_in, key = FromFunction(key, key_headers), ""
        elif key is None:
            key = next(filter(None, map(os.getenv, variables)), "")
            if not key and (token := os.getenv(self._host.token_variable or "", "").strip()):
                given |= bearer(token)
        key = key.strip()
        given |= {name.lower(): value.strip() for name, value in (self._options.get("headers") or {}).items()}
        secrets = [value for name, value in given.items() if _SECRET_NAME.search(name)]
        if key or ("authorization" in given and not isinstance(self.sign_in, FromFunction)):
            self.sign_in = None
        elif variables and not (secrets or self.sign_in):
            raise ProviderError(f"no API key: set {variables[0]} or pass api_key=", reason="auth")
        headers = given | (key_headers(key) if key else {})
        for name, value in headers.items():
            if not _is_header_text(name + value):
                what = "the API key" if key and key in value else f"the header {name!r}"
                raise ProviderError(f"{what} has a character that HTTP does not allow", reason="auth")
        secrets += [value for name, value in parse_qsl(self._address.query) if _SECRET_NAME.search(name)]
        self._secrets = [key, *(value.rpartition(" ")[2] for value in secrets)]
        return headers


def _is_header_text(text: str) -> bool:
    return text.isascii() and text.isprintable()
