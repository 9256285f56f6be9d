import copy
import datetime
import json
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

from nessi.ai import ResponseFormat, ToolSpec, anthropic, gemini, openai, vllm
from tests.support import vendor_rules
from tests.support.protocols import body_sent
from tests.support.server import Server, document


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0)


class Dog(BaseModel):
    kind: Literal["dog"]


class Owner(BaseModel):
    name: str = Field(min_length=1)
    first: Cat = Field(description="The first pet.")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    born: datetime.date | None = None
    default: set[str] = set()
    properties: bytes = b""


class Tree(BaseModel):
    children: list[Tree] = []


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


def holding(type):
    return create_model("Holder", value=(type, ...)).model_json_schema()


async def sent(factory, model, schema, as_tool=False):
    """The body, and whether the provider says that it supports the schema as a format."""
    before, format = copy.deepcopy(schema), ResponseFormat(schema)
    options = {"tools": [ToolSpec("save", "", schema)]} if as_tool else {"response_format": format}
    async with Server(document({"error": "seen"}, 400)) as server:
        provider = factory(model, base_url=server.url, api_key="test-key")
        body = json.loads(await body_sent(provider, server, "Hi", **options))
    assert schema == before
    return body, provider.supports_format(format)


def examples(node, root, depth=0):
    """Values that a closed schema admits, with each branch of each union among them."""
    if "$ref" in node:
        return examples(root["$defs"][node["$ref"].rpartition("/")[2]], root, depth + 1)
    if "anyOf" in node:
        return [value for option in node["anyOf"] for value in examples(option, root, depth)]
    if "const" in node:
        return [node["const"]]
    if node["type"] == "object":
        values = {name: examples(field, root, depth) for name, field in node["properties"].items()}
        first = {name: options[0] for name, options in values.items()}
        return [first | {name: value} for name, options in values.items() for value in options]
    if node["type"] == "array":
        return [[], examples(node["items"], root, depth)] if depth < 2 else [[]]
    return [{"string": "2020-02-02", "integer": 1, "null": None}[node["type"]]]


@pytest.mark.parametrize("model", [Owner, Tree])
async def test_strict_mode_admits_only_answers_that_are_valid_for_the_type(model):
    body, supported = await sent(openai, "gpt-5.2", model.model_json_schema())
    format = body["text"]["format"]
    assert supported and format["strict"] and "instructions" not in body
    vendor_rules.strict_mode(format["schema"])
    answers = examples(format["schema"], format["schema"])
    assert len(answers) > 1
    for answer in answers:
        model.model_validate_json(json.dumps(answer))


async def test_what_strict_mode_cannot_hold_is_told_in_descriptions():
    body, _ = await sent(openai, "gpt-5.2", Owner.model_json_schema())
    schema = body["text"]["format"]["schema"]
    assert list(schema["properties"]) == list(Owner.model_fields)
    assert schema["properties"]["first"]["description"] == "The first pet."
    assert schema["properties"]["name"]["description"] == '{"minLength":1}'
    lives = {"type": "integer", "title": "Lives", "minimum": 0, "description": '{"default":9}'}
    assert schema["$defs"]["Cat"]["properties"]["lives"] == lives


INEXPRESSIBLE = [
    *map(holding, [dict[str, int], dict, Any, list[Any], tuple[int, str], Open]),
    {"type": "object", "properties": {"next": {"$ref": "#"}}},
    {"type": "object", "properties": {"anything": True}},
    {"type": "object", "properties": {"far": {"$ref": "other.json#/a"}}},
    {"type": "object", "properties": {}, "required": ["unnamed"]},
]


PAST_STRICT_LIMITS = [
    holding(Literal[tuple(range(1001))]),
    holding(Literal[tuple(f"{number:060}" for number in range(251))]),
    holding(Literal["a" * 60_000, "b" * 60_001]),
]


@pytest.mark.parametrize("schema", [*INEXPRESSIBLE, *PAST_STRICT_LIMITS])
async def test_a_schema_that_strict_mode_cannot_express_is_sent_without_it(schema):
    body, supported = await sent(openai, "gpt-5.2", schema)
    assert supported
    format = body["text"]["format"]
    assert (format["type"], format["strict"]) == ("json_schema", False)
    vendor_rules.format_schema(format["schema"])


@pytest.mark.parametrize("slip", [{"required": [["a"]]}, {"enum": 1}, {"$defs": 1}, {"items": 1}])
async def test_a_malformed_schema_is_sent_without_strict_mode(slip):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}} | slip
    body, _ = await sent(openai, "gpt-5", schema)
    assert body["text"]["format"]["strict"] is False


@pytest.mark.parametrize("keyword", ["prefixItems", "items"])
async def test_an_array_with_an_empty_list_of_positions_takes_any_items(keyword):
    schema = {"type": "object", "properties": {"a": {"type": "array", keyword: []}}}
    body, _ = await sent(vllm, "m", schema, as_tool=True)
    Draft202012Validator(body["tools"][0]["function"]["parameters"]).validate({"a": [1, "b"]})


async def test_openai_is_asked_in_words_for_a_root_that_is_no_object():
    body, supported = await sent(openai, "gpt-5.2", TypeAdapter(list[int]).json_schema())
    assert not supported and "text" not in body and '"array"' in body["instructions"]


async def test_anthropic_gets_closed_objects_whose_optional_fields_stay_optional():
    body, supported = await sent(anthropic, "claude-sonnet-4-6", Owner.model_json_schema())
    schema = body["output_config"]["format"]["schema"]
    assert supported and schema["required"] == ["name", "first", "pet"]
    assert schema["additionalProperties"] is schema["properties"]["first"]["additionalProperties"] is False
    assert not any(f'"{key}":' in json.dumps(schema) for key in ("minimum", "minLength", "oneOf", "$ref"))


@pytest.mark.parametrize(
    "schema",
    [
        *INEXPRESSIBLE,
        Tree.model_json_schema(),
        create_model("Optional", **{f"f{n}": (int, 0) for n in range(25)}).model_json_schema(),
        create_model("Unions", **{f"f{n}": (int | None, ...) for n in range(17)}).model_json_schema(),
    ],
)
async def test_anthropic_is_asked_in_words_for_a_schema_that_it_would_refuse(schema):
    body, supported = await sent(anthropic, "claude-sonnet-4-6", schema)
    assert not supported and "output_config" not in body and "schema" in body["system"][0]["text"]


async def test_gemini_gets_json_schema_without_the_keyword_that_it_refuses():
    schema = Owner.model_json_schema() | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    body, _ = await sent(gemini, "gemini-3.5-flash", schema, as_tool=True)
    (function,) = body["tools"][0]["functionDeclarations"]
    parameters = function["parametersJsonSchema"]
    assert "parameters" not in function and "$schema" not in parameters
    assert parameters["properties"]["first"]["properties"]["kind"]["enum"] == ["cat"]
    body, supported = await sent(gemini, "gemini-3.5-flash", schema)
    assert supported
    config = body["generationConfig"]
    assert config["responseMimeType"] == "application/json"
    vendor_rules.format_schema(config["responseJsonSchema"])
    assert not (await sent(gemini, "gemini-3.5-flash", Tree.model_json_schema()))[1]


@pytest.mark.parametrize("key", ["$defs", "definitions"])
async def test_references_are_inlined_for_local_servers_but_data_is_not(key):
    field = {"$ref": f"#/{key}/a~1b", "default": {"$ref": "data"}}
    schema = {"type": "object", "properties": {"a": field}, key: {"a/b": {"type": "string"}}}
    inlined = {
        "type": "object",
        "properties": {"a": {"type": "string", "description": '{"default":{"$ref":"data"}}'}},
    }
    assert await parameters_sent(schema) == inlined


async def parameters_sent(schema):
    body, _ = await sent(vllm, "qwen", schema, as_tool=True)
    vendor_rules.chat(body)
    return body["tools"][0]["function"]["parameters"]


async def test_a_cycle_in_a_tool_is_told_in_words_and_one_in_a_format_is_enforced():
    schema = await parameters_sent(Tree.model_json_schema())
    assert json.loads(schema["properties"]["children"]["items"]["description"]) == {"$ref": "#/$defs/Tree"}
    assert json.loads(schema["description"]) == {
        "references": {"#/$defs/Tree": Tree.model_json_schema()["$defs"]["Tree"]}
    }
    body, _ = await sent(vllm, "qwen", Tree.model_json_schema())
    format = Draft202012Validator(body["response_format"]["json_schema"]["schema"])
    assert format.is_valid({"children": [{"children": [{}]}]})
    assert not format.is_valid({"children": [{"children": [{"children": 1}]}]})


async def test_schemas_that_are_very_deep_or_would_grow_exponentially_stay_small():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    wide = {"type": "object", "properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels | {"40": {}}}
    deep = {"type": "string"}
    for _ in range(80):
        deep = {"type": "object", "properties": {"a": deep}}
    for schema in wide, deep:
        assert len(json.dumps(await parameters_sent(schema))) < 3 * len(json.dumps(schema))


async def test_an_ordinary_schema_is_sent_as_it_is():
    unit = {"type": "string", "enum": ["m", "ft"], "default": "m"}
    days = {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}], "description": "How many."}
    schema = {"type": "object", "properties": {"unit": unit, "days": days}, "required": ["days"]}
    assert await parameters_sent(schema) == schema


@pytest.mark.parametrize(
    ("field", "told"),
    [
        ({"type": "string", "pattern": "^(?!x)"}, '"pattern":"^(?!x)"'),
        ({"type": "string", "maxLength": 65536}, '"maxLength":65536'),
        ({"enum": [1, 2]}, '"enum":[1,2]'),
        ({"const": "text/html"}, '"enum":["text/html"]'),
        ({"type": "array", "items": [{"type": "integer"}]}, '"prefixItems":[{"type":"integer"}]'),
        ({"type": "integer", "not": {"const": 3}}, '"not":{"const":3}'),
    ],
)
async def test_what_a_vendor_would_refuse_is_told_in_the_description(field, told):
    schema = await parameters_sent({"type": "object", "properties": {"a": field | {"description": "Mine."}}})
    assert schema["properties"]["a"]["description"] == f"Mine. {{{told}}}"


async def test_a_union_at_the_root_becomes_one_object_that_tells_of_the_choice():
    choice = [{"required": ["id"]}, {"required": ["name"]}]
    fields = {"id": {"type": "integer"}, "name": {"type": "string"}}
    schema = await parameters_sent({"type": "object", "properties": fields, "anyOf": choice})
    assert (schema["properties"], schema["required"]) == (fields, [])
    assert json.loads(schema["description"]) == {"anyOf": choice}
