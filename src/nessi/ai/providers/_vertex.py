"""Vertex AI serves Gemini and Claude in their own protocols, at its addresses and with Google's sign-in."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec.structs import replace

from ..._base.limits import MB
from .._errors import ProviderError
from .._http.body import BodyEncoder
from .._http.provider import HttpProvider
from .._http.service import bearer
from .._protocols.anthropic import Messages
from .._protocols.gemini import GenerateContent
from .._reply.assembly import Reply
from .._request import Options, Request
from ._google import GoogleSignIn

if TYPE_CHECKING:
    from .._http.transport import Response


class _OnVertex(HttpProvider):
    project: str | None
    location: str

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key.startswith(("AIza", "AQ.")) else bearer(key)

    def _resource(self, version: str, publisher: str) -> str:
        """Without a project it is Vertex's express mode, where the key tells the project."""
        name = self.model if "/" in self.model else f"publishers/{publisher}/models/{self.model}"
        if self.project and not name.startswith("projects/"):
            name = f"projects/{self.project}/locations/{self.location}/{name}"
        start = "" if re.search(r"/v1(beta1)?$", self.base_url) else f"/{version}"
        return f"{start}/{quote(name, safe='/@:')}"

    async def _post(self, reply: Reply, encoder: BodyEncoder) -> Response:
        if not (self.project or "_endpoint" in vars(self)):
            self._service.endpoint("")  # settles whether a key is used in place of Google's sign-in
            if isinstance(sign_in := self._service.sign_in, GoogleSignIn):
                await self._service.in_time(sign_in.current())
                self.project = sign_in.project
            if not self.project and (isinstance(sign_in, GoogleSignIn) or isinstance(self, Claude)):
                raise ProviderError("no project: pass project= or set GOOGLE_CLOUD_PROJECT", reason="auth")
        return await super()._post(reply, encoder)


class Gemini(_OnVertex, GenerateContent):
    takes_call_ids = False  # it refuses them, and matches results by their order

    def _model_path(self) -> str:
        return self._resource("v1beta1", "google")


class Claude(_OnVertex, Messages):
    rules = replace(Messages.rules, url_types=(), image_limit=5 * MB)
    vendor_forms: Mapping[str, Mapping[str, Any]] = {"web_search": Messages.vendor_forms["web_search"]}

    def path(self) -> str:
        return f"{self._resource('v1', 'anthropic')}:{'streamRawPredict' if self.streams else 'rawPredict'}"

    def settings(self, options: Options) -> dict[str, Any]:
        own = {"model": None, "cache_control": None, "anthropic_version": "vertex-2023-10-16"}
        return super().settings(options) | own

    def finish_body(self, pieces: list[bytes], request: Request) -> list[bytes]:
        """Vertex does not place the mark at the conversation's end by itself, so it goes into the last block."""
        if "cache_control" not in (request.extra_body or ()) and pieces[-1].endswith(b"}]}]}"):
            pieces[-1] = pieces[-1][:-5] + b',"cache_control":{"type":"ephemeral"}}]}]}'
        return pieces
