"""Ollama's own API. Its Chat Completions route cannot set the context length, and cuts long prompts unseen."""

import re
from typing import Any, Unpack

from msgspec import Struct
from msgspec.json import Decoder as JsonDecoder

from ..._base.json import decode, encode
from .._errors import ProviderError
from .._history.repair import Round, Rules
from .._http.framing import Lines
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import File, Text, ToolCall, result_text
from .._outlet import Outlet
from .._reply.assembly import Reply
from .._request import Completion, Options, Request, ResponseFormat, has_file
from .._schemas.vendors import object_schema
from .._tools import asked_in_prompt, vendor_tools
from .chat import MISTRAL_BRIDGE, MISTRAL_MODELS, function_tools
from .common import Said, files_after
from .ollama_decoder import OllamaDecoder

_THINK_LEVELS = {"none": False, "minimal": "low", "xhigh": "high"}


class _Ollama(HttpProvider):
    """The protocol, whatever the model can see."""

    framing = Lines
    rules = Rules(media_types=("image/png", "image/jpeg", "image/webp"))

    def path(self) -> str:
        return "/api/chat"

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return True

    def settings(self, options: Options) -> dict[str, Any]:
        options = asked_in_prompt(options) if options.tool_choice else options  # Ollama has no tool choice
        effort, system = options.reasoning_effort, options.system_prompt
        model_options = {
            "temperature": options.temperature,
            "num_predict": options.max_output_tokens,
            "num_ctx": self.context_window,
        }
        return {
            "model": self.model,
            "stream": self.streams,
            # By default it drops the start of a prompt that is, or grows, too long.
            "truncate": False,
            "shift": False,
            "think": _THINK_LEVELS.get(effort, effort) if effort else None,
            "format": options.response_format and object_schema(options.response_format.schema),
            "tools": function_tools(options.functions) + vendor_tools(options, {}) or None,
            "options": {name: value for name, value in model_options.items() if value is not None},
            "messages": [{"role": "system", "content": system}] if system else [],
        }

    def messages(self, round: Round) -> list[Any]:
        messages: list[Any] = []
        blocks, user = round.blocks, round.user
        if len(blocks) == 1 and type(said := blocks[0]) is Text:
            messages.append(Said("assistant", said.text))
        elif blocks:
            messages.append(message := _Reply(""))
            for block in blocks:
                if type(block) is ToolCall:
                    message.tool_calls += (_Call(block.id, _Function(block.name, block.args)),)
                elif type(block) is Text:
                    message.content += block.text
                elif block.type == "thinking":
                    message.thinking += block.thinking
        for result in round.results:
            value = result.result
            messages.append(
                _ToolSaid(result.name, result.call_id, value if type(value) is str else result_text(value))
            )
            if result.files and user is round.user:
                user = files_after(round.results) + user
        if user:
            if round.results and re.search(MISTRAL_MODELS, self.model):
                messages.append(MISTRAL_BRIDGE)
            only = user[0] if len(user) == 1 else None
            messages.append(Said("user", only.text) if type(only) is Text else _user_message(user))
        return messages

    def decoder(self, reply: Reply) -> Decoder:
        return OllamaDecoder(reply)


class Ollama(_Ollama):
    """Sends a model no images that it would not see."""

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        super().__init__(model, host, **options)
        self._sees: bool | None = None if options.get("media_types") is None else True
        options["media_types"] = ()
        self._text_only = _Ollama(model, host, **options)

    async def send(self, request: Request, outlet: Outlet) -> Completion:
        if self._sees is None and has_file(request.messages, "image/"):
            self._sees = await self._has_vision()
        return await (self._text_only.send if self._sees is False else super().send)(request, outlet)

    async def _has_vision(self) -> bool | None:
        """None if the server, or the model, is not there yet. Old servers and gateways do not tell, and are trusted."""
        try:
            response = await self._service.endpoint("/api/show").post([encode({"model": self.model})])
            try:
                capabilities = decode(await response.read_all(), _SHOWN).capabilities
            finally:
                response.close()
        except ProviderError as error:
            return True if error.status and not error.retryable and "model" not in error.message else None
        except ValueError:
            return True
        return not capabilities or "vision" in capabilities


class _Shown(Struct):
    capabilities: list[str] | None = None


_SHOWN = JsonDecoder(_Shown)


class _Function(Struct, gc=False):
    name: str
    arguments: dict[str, Any]


class _Call(Struct, gc=False):
    id: str
    function: _Function


class _Reply(Struct, tag_field="role", tag="assistant", omit_defaults=True, gc=False):
    content: str
    thinking: str = ""
    tool_calls: tuple[_Call, ...] = ()


class _ToolSaid(Struct, tag_field="role", tag="tool", gc=False):
    tool_name: str
    tool_call_id: str
    content: str


def _user_message(parts: list[Text | File]) -> object:
    text = "\n\n".join(part.text for part in parts if isinstance(part, Text))
    images = [part.data for part in parts if isinstance(part, File)]
    return {"role": "user", "content": text} | ({"images": images} if images else {})
