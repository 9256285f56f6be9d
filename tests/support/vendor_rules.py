"""What vendors demand of a request body, from their documentation and SDKs. It uses nothing of nessi."""

import base64
import json
import re
import types
from collections import abc
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
IMAGES = {"image/png", "image/jpeg", "image/gif", "image/webp"}


@cache
def _fields(typed_dict):
    return get_type_hints(typed_dict, include_extras=True)


def _is_required(hint):
    return get_origin(hint) is Required or (get_origin(hint) is Annotated and _is_required(get_args(hint)[0]))


def mismatch(value, hint, path="body"):
    """Where JSON departs from an SDK's type, or None. Pydantic would check iterables only when read."""
    origin, args = get_origin(hint), get_args(hint)
    if hint in (object, Any):
        return None
    if origin in (Required, NotRequired, Annotated):
        return mismatch(value, args[0], path)
    if origin in (Union, types.UnionType):
        problems = []
        for option in args:
            problems.append(mismatch(value, option, path))
            if problems[-1] is None:
                return None
        return max(problems, key=lambda problem: problem.partition(" ")[0].count("."))
    if is_typeddict(hint) and isinstance(value, dict):
        fields = _fields(hint)
        missing = {name for name, field in fields.items() if _is_required(field)} - value.keys()
        if missing or value.keys() - fields.keys():
            return f"{path} lacks {missing} or has {value.keys() - fields.keys()} for {hint.__name__}"
        inner = ((item, fields[key], key) for key, item in value.items())
    elif origin in (dict, abc.Mapping) and isinstance(value, dict):
        inner = ((item, args[1], key) for key, item in value.items())
    elif origin in (list, abc.Iterable, abc.Sequence) and isinstance(value, list):
        inner = ((item, args[0], index) for index, item in enumerate(value))
    else:
        fits = (
            value in args if origin is Literal else type(value) is hint or (hint, type(value)) == (float, int)
        )
        return None if fits else f"{path} is {value!r}, not {hint}"
    return next(filter(None, (mismatch(item, field, f"{path}.{key}") for item, field, key in inner)), None)


def fits_openai_responses(body):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    assert mismatch(body, ResponseCreateParamsStreaming) is None


def fits_openai_chat(body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    assert mismatch(body, CompletionCreateParamsStreaming) is None


def fits_anthropic(body):
    from anthropic.types import message_create_params as stable
    from anthropic.types.beta import message_create_params as beta

    module = beta if "block_binding" in body.get("thinking", ()) else stable
    # The SDK has dropped `temperature`, which older models still take.
    body = {key: value for key, value in body.items() if key != "temperature"}
    assert mismatch(body, module.MessageCreateParamsStreaming) is None


def fits_gemini(body):
    """The SDK's models refuse unknown keys. It has none for the body as a whole."""
    from google.genai.types import Content, GenerationConfig, Tool, ToolConfig
    from pydantic import TypeAdapter

    fields = {
        "contents": list[Content],
        "systemInstruction": Content,
        "tools": list[Tool],
        "toolConfig": ToolConfig,
        "generationConfig": GenerationConfig,
    }
    for key, value in body.items():
        TypeAdapter(fields[key]).validate_json(json.dumps(value))


def _unique(values):
    assert len(values) == len(set(values)), f"repeated: {values}"


def anthropic(body):
    messages = body["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * (len(messages) // 2) + [
        "user"
    ]
    open_calls, ids = [], []
    for message in messages:
        content = message["content"]
        assert content, "an empty message"
        answered = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        assert sorted(answered) == sorted(open_calls), "each call needs its result in the next message"
        assert all(block["type"] == "tool_result" for block in content[: len(answered)]), "results go first"
        assert "thinking" not in content[-1]["type"], "a message cannot end in thinking"
        open_calls = [block["id"] for block in content if block["type"] == "tool_use"]
        ids += open_calls
        for block in content:
            _anthropic_block(block)
    _unique(ids)
    assert json.dumps(body).count('"cache_control"') <= 4
    if body.get("thinking", {}).get("type") == "enabled":
        assert 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]
        assert body.get("temperature", 1) == 1
    for tool in body.get("tools", ()):
        tool_parameters(tool["input_schema"])


def _anthropic_block(block):
    match block["type"]:
        case "text":
            assert block["text"].strip(), "blank text"
        case "thinking":
            assert block["signature"], "unsigned thinking"
        case "tool_use":
            assert re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]) and TOOL_NAME.fullmatch(block["name"])
            assert isinstance(block["input"], dict)
        case "tool_result":
            assert block["content"] or not block.get("is_error"), "an error needs content"
            for inner in block["content"] if isinstance(block["content"], list) else ():
                _anthropic_block(inner)
        case "image":
            assert block["source"]["media_type"] in IMAGES and block["source"]["data"]
        case "document":
            kind = {"base64": "application/pdf", "text": "text/plain"}[block["source"]["type"]]
            assert block["source"]["media_type"] == kind and block["source"]["data"]


def gemini(body, version=3):
    contents = body["contents"]
    assert contents[0]["role"] == contents[-1]["role"] == "user"
    assert not any(first["role"] == second["role"] == "model" for first, second in pairwise(contents))
    calls = []
    for content in contents:
        parts = content["parts"]
        assert parts, "an empty turn"
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        expected = [(part["functionCall"].get("id"), part["functionCall"]["name"]) for part in calls]
        assert [(result.get("id"), result["name"]) for result in results] == expected, "one turn of results"
        assert len(results) in (0, len(parts)), "results are mixed with other parts"
        for result in results:
            assert result["name"] and isinstance(result["response"], dict)
            assert '"$ref":' not in json.dumps(result["response"]), "a reference to a part that is not there"
            assert version >= 3 or "parts" not in result
        calls = [part for part in parts if "functionCall" in part]
        assert version < 3 or not calls or calls[0].get("thoughtSignature"), "the first call is unsigned"
        assert all(part.get("text") != "" or part.get("thoughtSignature") for part in parts), "empty text"
    assert '"$schema"' not in json.dumps([body.get("tools"), body.get("generationConfig")])
    for tool in body.get("tools", ()):
        for function in tool["functionDeclarations"]:
            tool_parameters(function["parametersJsonSchema"])


def vertex_gemini(body, version=3):
    gemini(body, version)
    parts = [part for content in body["contents"] for part in content["parts"]]
    assert not any(
        "id" in part.get(key, ()) for part in parts for key in ("functionCall", "functionResponse")
    )


def vertex_claude(body):
    anthropic(body)
    assert body["anthropic_version"] == "vertex-2023-10-16" and not body.keys() & {"model", "cache_control"}


def fits_vertex_claude(body):
    fits_anthropic({key: value for key, value in body.items() if key != "anthropic_version"} | {"model": "m"})


@cache
def _converse_shape():
    from botocore.session import get_session

    return get_session().get_service_model("bedrock-runtime").operation_model("ConverseStream").input_shape


def fits_converse(body):
    """botocore's own validation, and the enums, patterns and maxima of its model, which it leaves to the server."""
    from botocore.validate import validate_parameters

    def check(value, shape):
        rules = shape.metadata
        if shape.type_name == "structure" and not shape.is_document_type:
            for key, item in value.items():
                check(item, shape.members[key])
        elif shape.type_name == "list":
            for item in value:
                check(item, shape.member)
        elif shape.type_name == "blob":
            assert base64.b64decode(value, validate=True)
        assert "enum" not in rules or value in rules["enum"]
        assert "pattern" not in rules or re.fullmatch(rules["pattern"], value)
        assert "max" not in rules or (value if isinstance(value, int | float) else len(value)) <= rules["max"]

    try:
        validate_parameters(body | {"modelId": "model"}, _converse_shape())
    except Exception as error:
        raise AssertionError(error) from None
    check(body, _converse_shape())


def converse(body, family):
    """`family` is "claude", "nova" or any other word."""
    messages = body["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant"] * (len(messages) // 2) + ["user"]
    inside = {"claude": {"image", "document"}, "nova": {"image"}}.get(family, set())
    beside = {"claude": {"text", "image"}, "nova": {"text", "image", "document"}}.get(family, set())
    open_calls, ids, names = [], [], []
    for message in messages:
        content = message["content"]
        kinds = [next(iter(block)) for block in content]
        assert content and kinds[-1] != "reasoningContent"
        assert message["role"] == "user" or not {"image", "document"} & set(kinds)
        assert "document" not in kinds or "text" in kinds, "a document needs a text beside it"
        assert ("document", "cachePoint") not in pairwise(kinds)
        assert family != "nova" or ("toolResult", "cachePoint") not in pairwise(kinds)
        results = [block["toolResult"] for block in content if "toolResult" in block]
        if message["role"] == "user":
            assert [result["toolUseId"] for result in results] == open_calls
            assert not results or set(kinds[len(results) :]) <= {"cachePoint", *beside}
        uses = [block["toolUse"] for block in content if "toolUse" in block]
        open_calls = [use["toolUseId"] for use in uses if "type" not in use]
        ids += open_calls
        assert not uses or body["toolConfig"]["tools"], "toolConfig must be defined when using toolUse"
        for result in results if message["role"] == "user" else ():
            assert result["content"] and all(each.keys() <= {"text", *inside} for each in result["content"])
            assert "status" not in result or family in ("claude", "nova")
        for block in [*content, *(each for result in results for each in result["content"])]:
            assert block.get("text", "x").strip(), "blank text"
            names += [block["document"]["name"]] if "document" in block else []
            if family == "claude" and "reasoningText" in block.get("reasoningContent", ()):
                assert block["reasoningContent"]["reasoningText"]["signature"]
    _unique(ids)
    _unique(names)
    assert all(re.fullmatch(r"[a-zA-Z0-9()\[\]-]+( [a-zA-Z0-9()\[\]-]+)*", name) for name in names)
    assert json.dumps(body).count('"cachePoint"') <= (4 if family in ("claude", "nova") else 0)
    thinking = body.get("additionalModelRequestFields", {}).get("thinking", {})
    if thinking.get("type") in ("enabled", "adaptive"):
        assert "temperature" not in body["inferenceConfig"] and "toolChoice" not in body.get("toolConfig", ())
        assert 1024 <= thinking.get("budget_tokens", 1024) < body["inferenceConfig"]["maxTokens"]
    for tool in body.get("toolConfig", {}).get("tools", ()):
        assert family == "claude" or "cachePoint" not in tool
        if "toolSpec" in tool:
            tool_parameters(tool["toolSpec"]["inputSchema"]["json"])


def responses(body):
    items = body["input"]
    assert items and items[-1].get("role") != "assistant"
    open_calls, reasoned = [], False
    for item, following in pairwise([*items, {}]):
        kind = item.get("type", "message")
        if kind == "reasoning":
            assert item.get("encrypted_content") or item.get("content"), "by id alone it is not found"
            is_models = following.get("type") in ("reasoning", "function_call")
            assert is_models or following.get("role") == "assistant", "reasoning without its follower"
            reasoned = True
        elif kind == "function_call":
            assert 0 < len(item["call_id"]) <= 64 and TOOL_NAME.fullmatch(item["name"])
            assert isinstance(json.loads(item["arguments"]), dict)
            open_calls.append(item["call_id"])
        elif kind == "function_call_output":
            assert item["call_id"] in open_calls, "a result without its call"
            open_calls.remove(item["call_id"])
            reasoned = False
        elif item["role"] == "user":
            assert item["content"] and not open_calls, "a call without its result"
            reasoned = False
        assert reasoned or "id" not in item, "an item with its id, but without its reasoning"
    assert not open_calls, "a call without its result"
    _unique([item["call_id"] for item in items if item.get("type") == "function_call"])
    _unique([item["id"] for item in items if "id" in item])
    for tool in body.get("tools", ()):
        tool_parameters(tool["parameters"])


def chat(body, call_id=r".{1,40}", arguments=json.loads):
    messages = [message for message in body["messages"] if message["role"] != "system"]
    assert messages[0]["role"] == "user" and messages[-1]["role"] in ("user", "tool")
    open_calls, ids = [], []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] in open_calls, "a result without its call"
            assert isinstance(message["content"], str)
            open_calls.remove(message["tool_call_id"])
            continue
        assert not open_calls, "a call without its result"
        assert message.get("content") or message.get("tool_calls") or message.get("images"), (
            "an empty message"
        )
        assert message.get("tool_calls") != []
        for call in message.get("tool_calls", ()):
            assert re.fullmatch(call_id, call["id"]) and TOOL_NAME.fullmatch(call["function"]["name"])
            assert isinstance(arguments(call["function"]["arguments"]), dict)
            open_calls.append(call["id"])
        ids += open_calls
    assert not open_calls, "a call without its result"
    _unique(ids)
    # Many chat templates insist that the roles alternate.
    assert all(a["role"] != b["role"] or a["role"] == "tool" for a, b in pairwise(messages))
    for tool in body.get("tools", ()):
        tool_parameters(tool["function"]["parameters"])


def mistral(body):
    chat(body, call_id=r"[a-zA-Z0-9]{9}")
    assert ("tool", "user") not in pairwise(message["role"] for message in body["messages"])


def deepseek(body):
    chat(body)
    assert all("reasoning_content" in message for message in body["messages"] if "tool_calls" in message)
    assert "data:application/pdf" not in json.dumps(body), "of files it takes only images"


def ollama(body):
    chat(body, call_id=r".+", arguments=lambda value: value)
    assert all(isinstance(message["content"], str) for message in body["messages"])


def _subschemas(schema):
    yield schema
    others = schema.get("additionalProperties")
    inner = [
        *schema.get("properties", {}).values(),
        *schema.get("$defs", {}).values(),
        *schema.get("anyOf", ()),
    ]
    inner += [schema["items"]] if schema.get("items", {}) != {} else []
    for child in [*inner, *([others] if isinstance(others, dict) else [])]:
        assert isinstance(child, dict), "Ollama, llama.cpp and xAI refuse boolean schemas, and OpenAI tuples"
        yield from _subschemas(child)


def _depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


@cache
def _is_draft_2020(text):
    from jsonschema import Draft202012Validator

    return Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(json.loads(text))


def format_schema(schema):
    """What any server demands of a schema that is not in strict mode."""
    assert _is_draft_2020(json.dumps(schema)), "Anthropic, Groq and DeepSeek check it against the draft"
    assert _depth(schema) <= 64
    for node in _subschemas(schema):
        assert len(node.keys() & {"type", "anyOf", "$ref"}) == 1, "Ollama and Moonshot need just one of them"
        assert not node.keys() & {
            "$schema",
            "oneOf",
            "allOf",
            "not",
            "if",
            "prefixItems",
            "patternProperties",
        }
        assert not node.keys() & {"multipleOf", "uniqueItems", "contains", "propertyNames"}, (
            "vLLM refuses them"
        )
        assert isinstance(node.get("type", ""), str), "a list is no Go string"
        assert node.get("type") != "object" or "properties" in node, (
            "OpenAI: object schema missing properties"
        )
        assert node.get("type") != "array" or "items" in node, "OpenAI: array schema missing items"
        assert set(node.get("required", ())) <= set(node.get("properties", ())), (
            "Gemini: property not defined"
        )
        assert node.get("enum") != []
        has_bracket = "]" in "".join(node.get("properties", ()))
        assert not (has_bracket and node.get("additionalProperties")), "llama.cpp's grammar does not compile"
        assert "$ref" not in node.get("properties", ()), "llama.cpp takes it for a reference"
        if "$ref" in node:
            assert len(node) == 1 and node["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        assert re.fullmatch(r"\^[^\\(]*\$", node.get("pattern", "^$")), (
            "OpenAI and llama.cpp know few patterns"
        )
        assert all(node.get(key, 0) < 2000 for key in ("minLength", "maxLength", "minItems", "maxItems"))


def tool_parameters(schema):
    """The rules of all vendors together, since a gateway may pass a tool on to any of them."""
    format_schema(schema)
    assert schema["type"] == "object" and "enum" not in schema
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema["properties"]), (
        "Anthropic's rule"
    )
    for node in _subschemas(schema):
        assert "$ref" not in node, "Ollama drops references, and Gemini and xAI refuse cycles"
        assert not node.keys() & {"pattern", "format", "const"}, "xAI and gateways to Gemini refuse them"
        assert all(isinstance(value, str) and value and "/" not in value for value in node.get("enum", ()))


def strict_mode(schema, is_root=True):
    """OpenAI's rules for a schema in strict mode."""
    assert not is_root or (schema["type"] == "object" and "anyOf" not in schema)
    assert not schema.keys() & {"oneOf", "allOf", "not", "default", "prefixItems", "discriminator"}
    assert "$ref" not in schema or (len(schema) == 1 and schema["$ref"].count("/") in (0, 2))
    assert not isinstance(schema.get("exclusiveMinimum"), bool) and schema.get("enum") != []
    assert schema.keys() & {"type", "anyOf", "$ref", "enum", "const"}
    if schema.get("type") == "object":
        assert schema["additionalProperties"] is False and schema["required"] == list(schema["properties"])
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in [*inner, *schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else [])]:
        strict_mode(child, is_root=False)
