"""What several protocols do alike."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, json

from ..._base.json import to_json
from .._errors import ProviderError
from .._events import BlockKind
from .._messages import File, Text, ToolResultMessage, result_text
from .._reply.assembly import Draft, Reply
from .._request import Options, Request, ResponseFormat
from .._schemas.vendors import object_schema
from .._tools import asked_in_prompt, with_usable_choice

# Requests

UNSIGNED = "skip_thought_signature_validator"
"""Google's stand-in for the signature of a call that another model made."""
NO_ANSWER = "[No answer.]"
"""For a reply that holds only blocks which cannot go back."""
AFTER_RESULTS = "I have the results."
"""The model is made to say this where a vendor refuses a user's words right after a tool's result."""


# A long history is written as structs, which are made and encoded faster than dicts.
class Said(Struct, gc=False):
    role: str
    content: object


class CamelCase(Struct, gc=False, rename="camel", omit_defaults=True):
    """A part of a request or a response, in a protocol whose keys are in camelCase."""


def files_after(results: Sequence[ToolResultMessage]) -> list[Text | File]:
    """The results' files as parts of a user message, for protocols whose results hold only text."""
    parts: list[Text | File] = []
    for result in results:
        if result.files:
            parts += Text(f"Files from {result.name} (call {result.call_id}):"), *result.files
    return parts


def nonblank_text(result: object) -> str:
    """A tool's result as text. Blank text, which Anthropic and Bedrock refuse, is put in quotes."""
    text = result if type(result) is str else result_text(result)
    return text if text and not text.isspace() else to_json(text)


def openai_choice(options: Options, *, is_obeyed: bool) -> tuple[Options, str | None]:
    """The options and the `tool_choice` to send. A server that may ignore a choice is also asked in the prompt."""
    options = with_usable_choice(options)
    if is_obeyed or not options.tool_choice:
        return options, options.tool_choice
    return asked_in_prompt(options), None if options.tool_choice == "none" else "required"


def format_name(format: ResponseFormat) -> str:
    return re.sub("[^a-zA-Z0-9_-]", "_", format.name)[:64] or "output"


def is_object(format: ResponseFormat) -> bool:
    return object_schema(format.schema).get("type") == "object"


def data_url(file: File) -> str:
    return file.url or f"data:{file.media_type};base64,{file.data}"


def cache_key(options: Options) -> str | None:
    return options.conversation if isinstance(options, Request) else None


# Responses

FIELDS = json.Decoder(dict[str, Any])
"""Reads an object with all its fields."""
TOKEN_LIMITS = ("max_tokens", "model_context_window_exceeded")
"""Anthropic's and Bedrock's stop reasons for a reply that ran out of tokens."""


def arguments_text(arguments: object) -> str:
    """A call's arguments as JSON text. Some servers send them parsed."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else to_json(arguments)


def objects_in(value: object) -> list[dict[str, Any]]:
    """The objects in a list. Sources and the like are extras, so one of another shape does not fail the reply."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def made_file(data: object, media_type: object, **fields: Any) -> File:
    """A file that the model made, from whatever the vendor has sent."""
    try:
        return File(data, media_type, **fields)  # type: ignore[arg-type]
    except TypeError, ValueError:
        raise ProviderError("cannot read a file in the response", reason="invalid_response") from None


def open_block(reply: Reply, kind: BlockKind) -> Draft:
    """The current block if it is of this kind, or else a new one."""
    return reply.current if reply.current and reply.current.kind == kind else reply.start(kind)
