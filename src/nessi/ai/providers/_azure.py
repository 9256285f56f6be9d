"""Azure serves reasoning models, and PDFs for any model, only over Responses; not every model has Responses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Unpack

from msgspec.structs import replace

from .._errors import ProviderError
from .._http import Host, HttpProvider, ProviderOptions
from .._reply import Reply
from .._request import has_file
from ._chat import IMAGES, ChatCompletions, Dialect
from ._models import openai_model
from ._responses import Responses

_PDF = "application/pdf"


def azure(model: str, host: Host, dialect: Dialect, **options: Unpack[ProviderOptions]) -> HttpProvider:
    known = openai_model(model)
    if known and known.efforts:
        return Responses(model, host, **options)
    return _Deployment(model, host, replace(dialect, media_types=IMAGES), **options)


class _Deployment(ChatCompletions):
    """Its name need not tell the model, so Responses is tried when a conversation holds a PDF."""

    def __init__(self, model: str, host: Host, dialect: Dialect, **options: Unpack[ProviderOptions]) -> None:
        takes = options.get("media_types")
        self._responses = Responses(model, host, **options) if takes is None or _PDF in takes else None
        if takes:
            options["media_types"] = [each for each in takes if each != _PDF]
        super().__init__(model, host, dialect, **options)

    async def answer(self, reply: Reply) -> AsyncGenerator[None, None]:
        refusal = None
        if self._responses and has_file(reply.request.messages, _PDF):
            try:
                async with aclosing(self._responses.answer(reply)) as reads:
                    async for _ in reads:
                        yield
                return
            except ProviderError as error:
                if error.reason not in ("bad_request", "not_found"):
                    raise
                refusal = error
            reply.retry(refusal.issue, 0)
        try:  # here an older PDF is a note, and a new one an error
            async with aclosing(super().answer(reply)) as reads:
                async for _ in reads:
                    yield
        except ProviderError as error:
            raise refusal if refusal and error.reason == "unsupported_file" else error from None
