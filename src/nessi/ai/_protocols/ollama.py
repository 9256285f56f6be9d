"""Ollama's own API. Its Chat Completions route cannot set the context length, and cuts long prompts unseen."""

import re
from typing import Any, Unpack

from msgspec import Struct
from msgspec.json import Decoder as JsonDecoder

from ..._base.json import decode, encode, to_json
from .._errors import ProviderError, vendor_error
from .._history.repair import Round, Rules
from .._http.framing import Lines
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import File, Text, ToolCall, Usage
from .._outlet import Outlet
from .._reply.assembly import Reply
from .._request import Completion, Options, Request, ResponseFormat, has_file, result_text
from .._schemas.vendors import object_schema
from .._tools import asked_in_prompt, vendor_tools
from .chat import MISTRAL_BRIDGE, MISTRAL_MODELS, Said, files_of, function_tools

_THINK_LEVELS = {"none": False, "minimal": "low", "xhigh": "high"}


class _Ollama(HttpProvider):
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
        if len(blocks) == 1 and type(only := blocks[0]) is Text:
            messages.append(Said("assistant", only.text))
        elif blocks:
            message: dict[str, Any] = {"role": "assistant", "content": ""}
            for block in round.blocks:
                if type(block) is Text:
                    message["content"] += block.text
                elif type(block) is ToolCall:
                    call = {"id": block.id, "function": {"name": block.name, "arguments": block.args}}
                    message.setdefault("tool_calls", []).append(call)
                elif block.type == "thinking":
                    message["thinking"] = message.get("thinking", "") + block.thinking
            messages.append(message)
        for result in round.results:
            value = result.result
            messages.append(
                _ToolSaid(result.name, result.call_id, value if type(value) is str else result_text(value))
            )
            if result.files and user is round.user:
                user = files_of(round.results) + user
        if user:
            if round.results and re.search(MISTRAL_MODELS, self.model):
                messages.append(MISTRAL_BRIDGE)
            messages.append(_user_message(user))
        return messages

    def decoder(self, reply: Reply) -> Decoder:
        return _Decoder(reply)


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


class _ToolSaid(Struct, tag_field="role", tag="tool", gc=False):
    tool_name: str
    tool_call_id: str
    content: str


def _user_message(parts: list[Text | File]) -> object:
    if len(parts) == 1 and type(parts[0]) is Text:
        return Said("user", parts[0].text)
    text = "\n\n".join(part.text for part in parts if isinstance(part, Text))
    images = [part.data for part in parts if isinstance(part, File)]
    return {"role": "user", "content": text} | ({"images": images} if images else {})


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    id: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Struct, gc=False):
    message: _Message | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    eval_count: int | None = None
    error: Any = None


class _Shown(Struct):
    capabilities: list[str] | None = None


class _Named(Struct):
    model: Any = None


_NAMED = JsonDecoder(_Named)
_LINE = JsonDecoder(_Line)
_SHOWN = JsonDecoder(_Shown)


class _Decoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        reply.expect_think_tags()

    def whole(self, body: bytes) -> None:
        for line in re.split(rb"(?<=\})\s*\n(?=\{)", body):  # a gateway may label a stream as JSON
            self.frame(line)

    def frame(self, data: bytes) -> None:
        reply = self.reply
        line = decode(data, _LINE, reply.halves)
        if line.error:
            raise vendor_error(data)
        if message := line.message:
            if message.thinking:
                reply.write("thinking", message.thinking)
            if message.content:
                reply.write("text", message.content)
            for call in message.tool_calls or ():
                function = call.function or _Function()
                arguments = function.arguments
                draft = reply.call(call.id, function.name)
                reply.write(draft, arguments if isinstance(arguments, str) else to_json(arguments or {}))
        if line.done:
            reply.done = True
            reply.identify(None, decode(data, _NAMED).model)
            reply.finish_reason = "max_tokens" if line.done_reason == "length" else "stop"
            if line.prompt_eval_count or line.eval_count:
                cached = line.prompt_eval_cached_count or 0
                reply.usage = Usage(line.prompt_eval_count or 0, line.eval_count or 0, cache_read=cached)
