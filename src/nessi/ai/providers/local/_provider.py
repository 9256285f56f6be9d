import os
import re
from importlib.util import find_spec
from pathlib import Path

from ...._base.checks import needs_extra
from ..._errors import ProviderError
from ..._http.provider import ProviderOptions
from ..._http.service import Host, Timeouts
from ..._outlet import Outlet
from ..._protocols.chat import ChatCompletions, Dialect
from ..._provider import Provider, WritingProvider
from ..._request import Completion, Rates, Request, ResponseFormat
from ._server import Endpoint, Settings, serve

_TEXT_ONLY = Dialect(media_types=())
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(:.+)?", re.IGNORECASE | re.ASCII)


def local(
    model: str | os.PathLike[str] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    *,
    context_window: int = 4096,
    threads: int | None = None,
    chat_template: str | None = None,
    timeouts: Timeouts | None = None,
    retries: int = 2,
    rates: Rates | None = None,
) -> Provider:
    """A model that runs on this machine, downloaded and loaded at the first request. Needs the extra `local`.

    Args:
        model: A GGUF file, or a Hugging Face repository: "owner/name", or "owner/name:Q8_0" to choose a file.
        context_window: The tokens that the model is loaded for.
        threads: The default is the number of physical cores that this process may use.
        chat_template: Jinja text to use in place of the model's own template.
        timeouts: As for any provider. Downloading and loading do not count.
        retries: As for any provider.
        rates: As for any provider.
    """
    if find_spec("xllamacpp") is None:
        with needs_extra("local"):
            raise ModuleNotFoundError(name="xllamacpp")
    if context_window < 1 or (threads is not None and threads < 1):
        raise ValueError("local() needs context_window and threads of at least 1.")
    path = Path(model).expanduser()
    if path.is_file():
        name, source = path.name, str(path.absolute())
    elif isinstance(model, str) and _REPOSITORY.fullmatch(model):
        name = source = model
    else:
        raise ValueError(
            f"{os.fspath(model)!r} is neither an existing file nor a Hugging Face repository (owner/name)."
        )
    settings = Settings(source, context_window, threads, chat_template)
    return _Local(name, settings, rates, ProviderOptions(timeouts=timeouts, retries=retries, rates=rates))


class _Local(WritingProvider):
    name = "local"

    def __init__(self, model: str, settings: Settings, rates: Rates | None, options: ProviderOptions) -> None:
        self.model = model
        self.context_window = settings.context_window
        self.rates = rates
        self._settings = settings
        self._options = options
        self._adapter: tuple[Endpoint, Provider] | None = None

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return True

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        try:
            endpoint = await serve(self._settings)
        except ChildProcessError as error:
            raise ProviderError(f"local:{self.model}: {error}", reason="model_load") from None
        self.context_window = endpoint.context_window
        if request.tools and not endpoint.supports_tools:
            raise ProviderError(
                f"local:{self.model}: its chat template would drop the tools. "
                "Choose a model made for tool calls, or pass chat_template=.",
                reason="bad_request",
            )
        return await self._adapter_for(endpoint).send(request, outlet)

    def _adapter_for(self, endpoint: Endpoint) -> Provider:
        if self._adapter is None or self._adapter[0] != endpoint:
            options = self._options | {"base_url": endpoint.url, "api_key": endpoint.key, "proxy": ""}
            self._adapter = endpoint, ChatCompletions(self.model, Host(self.name), _TEXT_ONLY, **options)
        return self._adapter[1]
