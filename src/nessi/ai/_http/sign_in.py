"""Credentials that change while a provider lives: a key function, or what a cloud's own library finds.

- Whatever may block runs on a thread, and requests that wait for the same renewal share it.
- A failure to sign in is a `ProviderError`. It is not chained, since a library's error may hold a credential.
- What a library logs for debugging while it signs in is dropped, since it quotes the tokens.
"""

import asyncio
import inspect
import logging
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import ClassVar

from ..._base.callbacks import MaybeAwaitable, settled
from .._errors import ProviderError

type KeyFunction = Callable[[], MaybeAwaitable[str]]
type Signed = tuple[dict[str, str], Sequence[str]]
"""The headers to add, and the secrets in them."""

_THREAD = "nessi-sign-in"
_TOKEN = r"eyJ[\w.-]{20,}|ya29\.[\w.-]+|1//[\w-]{20,}"  # a JWT, and Google's two kinds
_starting = threading.Lock()  # a provider may serve several event loops


class SignIn(ABC):
    @abstractmethod
    async def sign(self, url: str, headers: Mapping[str, str], body: Sequence[bytes]) -> Signed:
        """Called for each request."""

    def refused(self, error: ProviderError, secrets: Sequence[str]) -> bool:
        """The vendor did not accept a request with these secrets. Whether another try may do better."""
        return False


class FromFunction(SignIn):
    def __init__(self, function: KeyFunction, key_headers: Callable[[str], dict[str, str]]) -> None:
        self._function = function
        self._key_headers = key_headers

    async def sign(self, url: str, headers: Mapping[str, str], body: Sequence[bytes]) -> Signed:
        function = self._function
        key: object
        try:
            is_async = inspect.iscoroutinefunction(function)
            key = await settled(function() if is_async else await asyncio.to_thread(function))
        except ProviderError:
            raise
        except Exception as error:
            is_outage = isinstance(error, ConnectionError | TimeoutError)
            # Not its text, which may quote a secret in any form.
            failure = failed(f"api_key() raised {type(error).__name__}", is_outage=is_outage)
        else:
            if isinstance(key, str) and (key := key.strip()):
                return self._key_headers(key), [key]
            found = "an empty string" if isinstance(key, str) else type(key).__name__
            failure = failed(f"api_key() must return the key as a string, and returned {found}")
        raise failure


class FromLibrary[T](SignIn):
    """Keeps credentials until they are about to expire."""

    loggers: ClassVar[tuple[str, ...]] = ()
    """Those of the library that quote credentials."""

    _current: T | None = None
    _renewal: Future[T] | None = None

    @abstractmethod
    def renew(self) -> T:
        """Runs on a thread, one at a time. Raises `ProviderError`."""

    @abstractmethod
    def is_fresh(self, credentials: T) -> bool: ...

    async def current(self) -> T:
        if (credentials := self._current) is not None and self.is_fresh(credentials):
            return credentials
        with _starting:
            if self._renewal is None or self._renewal.done():
                self._renewal = Future()
                self._renewal.set_running_or_notify_cancel()  # so that no single request can cancel it
                threading.Thread(target=self._run, args=[self._renewal], name=_THREAD, daemon=True).start()
            renewal = self._renewal
        return await asyncio.wrap_future(renewal)

    def _run(self, renewal: Future[T]) -> None:
        for name in self.loggers:
            logging.getLogger(name).addFilter(_is_safe)
        try:
            self._current = credentials = self.renew()
        except BaseException as error:
            renewal.set_exception(error)
        else:
            renewal.set_result(credentials)


def _is_safe(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG or threading.current_thread().name != _THREAD


def failed(why: str, *, is_outage: bool = False) -> ProviderError:
    """The error of a failed sign-in. Tokens are masked, since a token service may quote what it was sent."""
    return ProviderError(
        f"cannot sign in: {re.sub(_TOKEN, '***', why)}",
        retryable=is_outage,
        reason="connection" if is_outage else "auth",
    )
