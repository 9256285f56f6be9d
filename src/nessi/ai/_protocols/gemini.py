"""Requests in Google's generateContent protocol."""

import re
from collections.abc import Sequence
from typing import Any, Unpack
from urllib.parse import quote

from ..._base.json import encode
from ..._base.limits import MB
from .._history.repair import Round, Rules
from .._http.provider import Decoder, HttpProvider, ProviderOptions
from .._http.service import Host
from .._messages import Block, File, Text, ToolCall, ToolResultMessage, media_types
from .._reply.assembly import Reply
from .._request import Options, ResponseFormat
from .._schemas.vendors import gemini_schema, is_recursive, tool_schema
from .._tools import vendor_tools, with_usable_choice
from .common import NO_ANSWER, UNSIGNED, CamelCase
from .gemini_decoder import GROUNDING, GeminiDecoder

_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24_576}
_CHOICES = {"none": {"mode": "NONE"}, "required": {"mode": "ANY"}}
_VENDOR_FORMS: dict[str, dict[str, Any]] = {
    "web_search": {"googleSearch": {}},
    "code_execution": {"codeExecution": {}},
}
_IN_RESULTS = ("image/png", "image/jpeg", "image/webp", "application/pdf", "text/plain")
_HAS_MINIMAL_LEVEL = re.compile(r"gemini-3(\.[1-6])?-flash")


class GenerateContent(HttpProvider):
    messages_key = "contents"
    takes_call_ids = True
    rules = Rules(
        call_id=r"[a-zA-Z0-9_-]{1,64}",
        media_types=(
            *_IN_RESULTS,
            "image/heic",
            "image/heif",
            "audio/mp3",
            *media_types("audio/", "video/"),
            "text/csv",
            "text/html",
        ),
        url_types=("",),
        url_schemes=("https", "http", "gs"),
        takes_own_files=True,
        file_limit=100 * MB,
    )

    def __init__(self, model: str, host: Host, **options: Unpack[ProviderOptions]) -> None:
        super().__init__(model, host, **options)
        self._before_gemini_3 = bool(re.search(r"gemini-[12]\b", model))

    def path(self) -> str:
        return (
            f"{self._model_path()}:{'streamGenerateContent?alt=sse' if self.streams else 'generateContent'}"
        )

    def _model_path(self) -> str:
        return "/v1beta/" + quote(self.model if "/" in self.model else f"models/{self.model}")

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def supports_format(self, response_format: ResponseFormat) -> bool:
        return not is_recursive(response_format.schema)  # a cycle is unrolled only a few times, or refused

    def settings(self, options: Options) -> dict[str, Any]:
        options = with_usable_choice(options)
        format, effort, prompt = options.response_format, options.reasoning_effort, options.system_prompt
        config = {
            "temperature": options.temperature,
            "maxOutputTokens": options.max_output_tokens,
            "thinkingConfig": self._thinking(effort) if effort else None,
            "responseMimeType": format and "application/json",
            "responseJsonSchema": format and gemini_schema(format.schema),
        }
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parametersJsonSchema": gemini_schema(tool_schema(tool.parameters)),
            }
            for tool in options.functions
        ]
        tools = vendor_tools(options, _VENDOR_FORMS)
        tool_config: dict[str, Any] = {}
        if options.tool_choice == "none":
            tools = []  # the mode governs only functions
        has_both = functions and (tools or (options.extra_body or {}).get("tools"))
        if has_both and not self._before_gemini_3 and self.name != "vertex":  # Vertex refuses the field
            tool_config["includeServerSideToolInvocations"] = True
        if functions and (choice := options.tool_choice):
            named = {"mode": "ANY", "allowedFunctionNames": [choice]}
            tool_config["functionCallingConfig"] = _CHOICES.get(choice, named)
        return {
            "generationConfig": {key: value for key, value in config.items() if value is not None} or None,
            "tools": [{"functionDeclarations": functions}, *tools] if functions else tools or None,
            "toolConfig": tool_config or None,
            "systemInstruction": {"parts": [{"text": prompt}]} if prompt else None,
        }

    def _thinking(self, effort: str) -> dict[str, Any]:
        effort = "high" if effort in ("xhigh", "max") else effort
        if effort not in _BUDGETS:
            raise ValueError(f"reasoning_effort must be {', '.join(_BUDGETS)}, xhigh or max; not {effort!r}.")
        if self._before_gemini_3:
            budget = max(_BUDGETS[effort], 128 if "-pro" in self.model else 0)  # these cannot stop thinking
            return {"thinkingBudget": budget, "includeThoughts": effort != "none"}
        least = "minimal" if _HAS_MINIMAL_LEVEL.search(self.model) else "low"
        level = least if effort in ("none", "minimal") else effort
        return {"thinkingLevel": level, "includeThoughts": effort != "none"}

    def messages(self, round: Round) -> list[Any]:
        contents = [_Content("model", self._model_parts(round.blocks))] if round.blocks else []
        user: list[object] = []
        if round.results:  # they are one turn, which holds nothing else
            contents.append(turn := _Content("user", []))
            for result in round.results:
                turn.parts.append(self._result(result, user))
        for part in round.user:
            user.append(_Text(part.text) if type(part) is Text else _file(part))
        if user:
            contents.append(_Content("user", user))
        return contents

    def _model_parts(self, blocks: Sequence[Block]) -> list[object]:
        parts: list[object] = []
        stand_in = None if self._before_gemini_3 else UNSIGNED
        for block in blocks:
            signature = block.signature or None
            if type(block) is Text:
                parts.append(_Text(block.text, None, signature))
            elif type(block) is ToolCall:
                call = _Call(block.name, block.args, block.id if self.takes_call_ids else None)
                parts.append(_CallPart(call, signature or stand_in))
                stand_in = None  # only the first call is signed
            elif block.type == "thinking":
                if signature:
                    parts.append(_Text(block.thinking, True, signature))
            elif block.type == "file" or block.name != GROUNDING:
                part = _file(block) if block.type == "file" else block.data
                parts.append(part | {"thoughtSignature": signature} if signature else part)
        return parts or [_Text(NO_ANSWER)]

    def _result(self, message: ToolResultMessage, next_turn: list[object]) -> object:
        """Files that the model does not take inside a result are added to `next_turn`."""
        value, files = message.result, message.files
        if not isinstance(value, str) and b'"$ref"' in (text := encode(value)):
            value = text.decode()  # as a key, it would have to name an attached file
        response = {"error" if message.is_error else "output": value}
        result = _Result(message.name, response, message.call_id if self.takes_call_ids else None)
        if files and (
            self._before_gemini_3 or any(each.url or each.media_type not in _IN_RESULTS for each in files)
        ):
            next_turn += _Text(f"Files returned by {message.name}:"), *map(_file, files)
        elif files:
            result.parts = list(map(_file, files))
        return _ResultPart(result)

    def decoder(self, reply: Reply) -> Decoder:
        return GeminiDecoder(reply)


class _Content(CamelCase):
    role: str
    parts: list[object]


class _Text(CamelCase):
    text: str
    thought: bool | None = None
    thought_signature: str | None = None


class _Call(CamelCase):
    name: str
    args: dict[str, Any]
    id: str | None = None


class _CallPart(CamelCase):
    function_call: _Call
    thought_signature: str | None = None


class _Result(CamelCase):
    name: str
    response: dict[str, Any]
    id: str | None = None
    parts: Sequence[object] | None = None


class _ResultPart(CamelCase):
    function_response: _Result


def _file(file: File) -> dict[str, Any]:
    if file.url:
        return {"fileData": {"mimeType": file.media_type, "fileUri": file.url}}
    return {"inlineData": {"mimeType": file.media_type, "data": file.data}}
