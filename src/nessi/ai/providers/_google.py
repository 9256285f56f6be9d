"""Google's Application Default Credentials, as google-auth finds and refreshes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._base.checks import needs_extra
from .._errors import ProviderError
from .._http.sign_in import FromLibrary, Signed, failed

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GoogleSignIn(FromLibrary[dict[str, str]]):
    loggers = ("google.auth.transport.requests", "google.auth.transport._http_client")

    project: str | None = None
    """The one that the credentials name, once they are loaded."""
    _source: Any = None

    def renew(self) -> dict[str, str]:
        with needs_extra("vertex"):
            import google.auth
            from google.auth.exceptions import TransportError
            from google.auth.transport.requests import Request
        headers: dict[str, str] = {}
        self._current = None  # the source is valid again a moment before its new token is kept
        try:
            if (source := self._source) is None:
                source, project = google.auth.default(_SCOPES)
                self.project = project or source.quota_project_id
            source.refresh(Request())
            source.apply(headers)
        except Exception as error:
            self._source = None  # the user may sign in again meanwhile
            # Only its first argument, since the second is the whole response.
            why = str(error.args[0] if error.args else type(error).__name__)
            is_outage = isinstance(error, TransportError) or getattr(error, "retryable", False)
            failure = failed(why, is_outage=is_outage)
        else:
            self._source = source
            return headers
        raise failure

    def is_fresh(self, credentials: dict[str, str]) -> bool:
        return bool(self._source and self._source.valid)

    async def sign(self, url: str, headers: Mapping[str, str], body: Sequence[bytes]) -> Signed:
        own = await self.current()
        return {name: value for name, value in own.items() if name not in headers}, [_token(own)]

    def refused(self, error: ProviderError, secrets: Sequence[str]) -> bool:
        """A token may end before its time."""
        if error.status == 401 and self._current and _token(self._current) in secrets:
            self._current = None
        return error.status == 401


def _token(headers: Mapping[str, str]) -> str:
    return headers["authorization"].removeprefix("Bearer ")
