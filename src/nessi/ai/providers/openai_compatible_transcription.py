"""Speech to text over `/audio/transcriptions`."""

import asyncio
import io
import os
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO, Unpack

from msgspec import Struct
from msgspec.structs import replace

from ..._base.checks import refuse_unknown
from ..._base.json import decode, scrub
from ..._base.limits import FILE_BYTES, MB
from .._errors import ProviderError, unreadable, vendor_error
from .._http.service import Host, Service, ServiceOptions, Timeouts
from .openai import HOST as OPENAI

if TYPE_CHECKING:
    import aiohttp

    from .._http.transport import Endpoint

type Audio = str | os.PathLike[str] | bytes | BinaryIO

_NO_TIMEOUTS = Timeouts(connect=None, first_byte=None, silence=None, progress=None)


class Transcription(Struct, frozen=True):
    """The words that a speech model has recognised."""

    text: str


class TranscriptionProvider(ABC):
    """A speech model behind some service. A subclass implements `transcribe`."""

    name: str = "custom"
    model: str = "unknown"

    @abstractmethod
    async def transcribe(
        self,
        file: Audio,
        *,
        filename: str | None = None,
        language: str | None = None,
        prompt: str | None = None,
    ) -> Transcription:
        """Recognise the speech in a recording, or raise `ProviderError`.

        Args:
            file: A path, bytes, or a file that is open in binary mode.
            filename: Services tell the format from its ending. The default is the file's own name.
            language: The spoken language, such as `"sv"`.
            prompt: Text that guides the spelling and the style.
        """

    def __repr__(self) -> str:
        return f"<{self.name}:{self.model}>"


def openai_compatible_transcription(model: str, **options: Unpack[ServiceOptions]) -> TranscriptionProvider:
    """A speech model on a server with OpenAI's `/audio/transcriptions`. `base_url` ends with `/v1`.

    Without `base_url`, it goes to `OPENAI_BASE_URL`, and only then are OpenAI's other variables read.
    There are no retries, and no timeouts unless you pass some.
    """
    refuse_unknown("openai_compatible_transcription()", options, ServiceOptions.__optional_keys__)
    options["timeouts"] = options.get("timeouts") or _NO_TIMEOUTS
    return _Transcriber(model, options)


class _Transcriber(TranscriptionProvider):
    name = "openai_compatible_transcription"

    def __init__(self, model: str, options: ServiceOptions) -> None:
        self.model = model
        host = Host(self.name) if options.get("base_url") else replace(OPENAI, name=self.name, base_url=None)
        self._service = Service(host, options)

    async def transcribe(
        self,
        file: Audio,
        *,
        filename: str | None = None,
        language: str | None = None,
        prompt: str | None = None,
    ) -> Transcription:
        import aiohttp

        audio, own_name = await asyncio.to_thread(_read, file)
        form = aiohttp.FormData()
        form.add_field("file", io.BytesIO(audio), filename=scrub(filename or own_name))
        fields = {"model": self.model, "response_format": "json", "language": language, "prompt": prompt}
        for name, value in fields.items():
            if value:
                form.add_field(name, scrub(value))
        try:
            return Transcription(await self._ask(form))
        except ProviderError as error:
            failure = self._service.explain(error, f"transcription:{self.model}")
        raise failure

    @cached_property
    def _endpoint(self) -> Endpoint:
        return self._service.endpoint("/audio/transcriptions")

    async def _ask(self, form: aiohttp.FormData) -> str:
        response = await self._endpoint.post(form)
        try:
            body = await response.read_all()
        finally:
            response.close()
        try:
            answer: object = decode(body)
        except ValueError:
            answer = None
        if isinstance(answer, dict):
            if answer.get("error"):  # whisper.cpp refuses bad input with status 200
                raise ProviderError(vendor_error(body).message, reason="bad_request")
            if isinstance(text := answer.get("text"), str):
                return text
        elif response.headers.get("content-type", "").startswith("text/plain"):
            return body.decode("utf-8", "replace")
        raise unreadable(body, "it has no transcript")


def _read(file: Audio) -> tuple[bytes, str]:
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return _read(opened)
    path = getattr(file, "name", None)
    name = os.path.basename(path) if isinstance(path, str) and path != "<stdin>" else "audio"
    audio = file if isinstance(file, bytes | bytearray | memoryview) else file.read(FILE_BYTES + 1)
    if isinstance(audio, str):
        raise TypeError(f'{name} is open as text. Open it with mode "rb".')
    if not audio:
        raise ValueError(f"{name} is empty.")
    if len(audio) > FILE_BYTES:
        raise ValueError(f"{name} is larger than the limit of {FILE_BYTES // MB} MB.")
    return audio, name
