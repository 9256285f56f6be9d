"""Azure serves reasoning models, and PDFs for any model, only over Responses; not every model has Responses."""

from typing import Unpack

from msgspec.structs import replace

from .._errors import ProviderError
from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host
from .._outlet import Outlet
from .._protocols.chat import IMAGES, ChatCompletions, Dialect
from .._protocols.models import openai_model
from .._protocols.responses import Responses
from .._request import Completion, Request, has_file

_PDF = "application/pdf"


def azure(model: str, host: Host, dialect: Dialect, **options: Unpack[ProviderOptions]) -> HttpProvider:
    known = openai_model(model)
    if known and known.efforts:
        return Responses(model, host, **options)
    return _Deployment(model, host, replace(dialect, media_types=IMAGES), **options)


class _Deployment(ChatCompletions):
    """Its name need not tell the model, so Responses is tried for a PDF or a vendor's tool."""

    def __init__(self, model: str, host: Host, dialect: Dialect, **options: Unpack[ProviderOptions]) -> None:
        takes = options.get("media_types")
        self._responses = Responses(model, host, **options) if takes is None or _PDF in takes else None
        if takes:
            options["media_types"] = [each for each in takes if each != _PDF]
        super().__init__(model, host, dialect, **options)

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        refusal = None
        if self._responses and (
            len(request.functions) < len(request.tools) or has_file(request.messages, _PDF)
        ):
            try:
                return await self._responses.send(request, outlet)
            except ProviderError as error:
                if error.reason not in ("bad_request", "not_found"):
                    raise
                refusal = error
            await outlet.retry(refusal.issue)
        try:  # here an older PDF is a note, and a new one an error
            return await super().send(request, outlet)
        except ProviderError as error:
            is_unsupported = error.reason in ("unsupported_file", "unsupported_tool")
            raise refusal if refusal and is_unsupported else error from None
