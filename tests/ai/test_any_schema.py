"""Generated schemas of every draft: each vendor takes what is sent, and no valid call is lost on the way."""

import json
import random

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from nessi import ai
from nessi.testing import Scripted
from tests.support import vendor_rules
from tests.support.outside import live_url
from tests.support.server import Server, document

DRAFTS = {
    3: "http://json-schema.org/draft-03/schema#",
    4: "http://json-schema.org/draft-04/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
NAMES = ["a", "b", "filter[id]", "filter_id", "$ref", "城市", "properties", "x" * 70]
SCALARS = [None, True, False, 0, 1, 7, -2.5, "", "a", "A", "a/b", "1", "null", "[1]"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
VENDORS = {
    "openai:gpt-5.2": vendor_rules.responses,
    "anthropic:claude-sonnet-4-6": vendor_rules.anthropic,
    "gemini:gemini-3.5-flash": vendor_rules.gemini,
    "mistral:mistral-large-latest": vendor_rules.mistral,
    "deepseek:deepseek-chat": vendor_rules.deepseek,
    "groq:llama-3.3-70b-versatile": vendor_rules.chat,
    "vllm:qwen": vendor_rules.chat,
    "ollama:qwen3": vendor_rules.ollama,
}


def generate(seed):
    rng = random.Random(seed)
    draft = rng.choice([4, 7, 2020, 2020])
    definitions = "$defs" if draft == 2020 else "definitions"

    def node(depth, may_refer=True):
        """A reference stands only below a property or an item, so that validation ends."""
        if draft > 4 and rng.random() < 0.08:
            return rng.random() < 0.7

        def below():
            return node(depth + 1)

        def beside():
            return [node(depth + 1, may_refer) for _ in range(rng.randint(1, 3))]

        def members():
            return {"properties": {name: below() for name in rng.sample(NAMES, rng.randint(0, 3))}}

        makers = [
            lambda: {"type": rng.choice(TYPES)},
            lambda: {"type": rng.sample(TYPES, 3), "description": "Words."},
            lambda: {"enum": rng.sample(SCALARS[3:], 4) + rng.choice([[], [None], [[1], {}]])},
            lambda: {"const": rng.choice(SCALARS)} if draft > 4 else {},
            lambda: {"minimum": 0, "exclusiveMinimum": True} if draft == 4 else {"exclusiveMinimum": -0.5},
            lambda: {
                "pattern": rng.choice(["^(?!b)", r"\S", "^[a-z]+$"]),
                "maxLength": 5000,
                "format": "uri",
            },
            lambda: {"required": rng.sample(NAMES[:3], 1)},
            lambda: {"$ref": rng.choice(["#", f"#/{definitions}/a%20b", "#tag"])} if may_refer else {},
        ]
        if depth < 3:
            makers += [
                members,
                lambda: {"type": "object"} | members(),
                lambda: {"additionalProperties": rng.choice([False, below()])},
                lambda: {"patternProperties": {"^[ab]": below()}, "additionalProperties": False},
                lambda: {"type": "array", "items": below(), "uniqueItems": True},
                lambda: {
                    "prefixItems" if draft == 2020 else "items": [below()],
                    "maxItems": rng.randint(1, 2),
                },
                lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): beside()},
                lambda: {rng.choice(["not", "if", "then"]): beside()[0]},
            ]
        parts = [make() for make in rng.sample(makers, rng.randint(0, 3))] + [
            members() for _ in range(not depth)
        ]
        return {key: value for part in parts for key, value in part.items()}

    def whole(depth):
        return made if isinstance(made := node(depth, may_refer=False), dict) else {}

    anchor = {4: {"id": "#tag"}, 7: {"$id": "#tag"}, 2020: {"$anchor": "tag"}}[draft]
    return whole(0) | {"$schema": DRAFTS[draft], definitions: {"a b": whole(1), "c": whole(2) | anchor}}


def value(rng, depth=0):
    kind = rng.random() if depth else 0
    if depth > 2 or kind > 0.4:
        return rng.choice(SCALARS)
    if kind > 0.25:
        return [value(rng, depth + 1) for _ in range(rng.randint(0, 2))]
    return {name: value(rng, depth + 1) for name in rng.sample(NAMES, rng.randint(0, 3))}


def valid_values(schema, seed):
    rng, validator = random.Random(seed), validator_for(schema)(schema)
    return [each for each in (value(rng) for _ in range(40)) if validator.is_valid(each)]


def as_tools(schemas):
    return [ai.ToolSpec(f"tool{number}", "", schema) for number, schema in enumerate(schemas)]


async def body(name, **options):
    async with Server(document({"error": "seen"}, 400)) as server:
        provider = ai.provider(name, base_url=server.url, api_key="test-key")
        [event async for event in provider.stream("Hi", **options)]
        return server.requests[-1].json


SCHEMAS = [generate(seed) for seed in range(200)]
BY_HAND = [
    {"type": "object"},
    {"anyOf": [{"type": "object", "required": ["a"]}, {"type": "null"}]},
    {"type": "string"},
    {"enum": [{"a": 1}]},
    {"$schema": DRAFTS[3], "properties": {"a": {"type": "any", "required": True}}},
    {"type": "object", "properties": [], "required": None, "description": None},
    {"type": "object", "properties": {"a": {"$ref": "https://example.invalid/a.json"}, "b": {"enum": []}}},
    {"$id": "urn:a", "$dynamicAnchor": "n", "properties": {"a": {"$dynamicRef": "#n"}}},
]


@pytest.mark.parametrize("name", VENDORS)
async def test_every_vendor_takes_any_tool(name):
    VENDORS[name](await body(name, tools=as_tools([*BY_HAND, *SCHEMAS])))


async def test_every_valid_call_can_be_made_and_reaches_the_tool_as_it_was_meant():
    tools, checked = as_tools(SCHEMAS), 0
    sent = (await body("vllm:qwen", tools=tools))["tools"]
    for seed, tool in enumerate(tools):
        parameters = sent[seed]["function"]["parameters"]
        names = {}
        for name, field in parameters["properties"].items():
            if name not in NAMES or '{"name":' in field.get("description", ""):
                names[json.loads("{" + field["description"].rpartition("{")[2])["name"]] = name
        # A new name hides an undeclared argument that is spelt the same.
        meant = [
            each for each in valid_values(tool.parameters, seed) if each.keys().isdisjoint(names.values())
        ]
        written = [{names.get(name, name): member for name, member in each.items()} for each in meant]
        assert all(map(Draft202012Validator(parameters).is_valid, written)), seed
        reply = await Scripted([ai.ToolCall("", tool.name, each) for each in written]).complete(
            "Hi", tools=[tool]
        )
        assert json.dumps([call.args for call in reply.message.tool_calls]) == json.dumps(meant), seed
        checked += len(meant)
    assert checked > 1000


@pytest.mark.parametrize("name", ["openai:gpt-5.2", "gemini:gemini-3.5-flash", "vllm:qwen"])
async def test_any_format_is_taken_and_admits_every_valid_answer(name):
    for seed, schema in enumerate(SCHEMAS[:60]):
        schema = schema | {"type": "object"}
        request = await body(name, response_format=ai.ResponseFormat(schema))
        format = request.get("text", {}).get("format") or request.get("response_format", {}).get(
            "json_schema"
        )
        sent = format["schema"] if format else request["generationConfig"]["responseJsonSchema"]
        if format and format.get("strict"):
            vendor_rules.strict_mode(sent)
        else:
            vendor_rules.format_schema(sent)
            assert all(map(Draft202012Validator(sent).is_valid, valid_values(schema, seed))), seed


@pytest.mark.live
@pytest.mark.parametrize(("server", "name"), [("llama", "llamacpp"), ("ollama", "ollama")])
async def test_a_real_server_takes_them(server, name):
    url = live_url(server) + ("/v1" if server == "llama" else "")
    provider = ai.provider(f"{name}:smollm2", base_url=url, api_key="none", retries=0)
    for schema in [*BY_HAND, *SCHEMAS[:4]]:
        reply = await provider.complete("Hi", tools=as_tools([schema]), max_output_tokens=1)
        assert reply.message.usage.output == 1
