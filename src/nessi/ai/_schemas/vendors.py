"""JSON Schema as vendors need it. A caller's schema is never changed."""

import re
from collections.abc import Iterable
from typing import Any

from ..._base.json import to_json
from .portable import Portable, portable
from .shapes import DEFINITIONS, NOT_FOR_THE_MODEL, TYPES, Schema, children, listed, map_children, walk

# What constrained decoding takes at every vendor, and what it cannot do without changing the meaning.
_STRUCTURE = {
    *("type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const"),
    *("$ref", "title", "description", *DEFINITIONS),
}
_INEXPRESSIBLE = {"allOf", "not", "if", "prefixItems", "patternProperties", "dependentSchemas"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_OPENAI_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems")
}
_KEYWORD_TYPES: dict[str, type] = {
    **dict.fromkeys(("enum", "required", "anyOf"), list),
    **dict.fromkeys(("items", "properties", *DEFINITIONS), dict),
    "$ref": str,
}
_MOST_INLINED = 10_000  # references that share references grow exponentially


class _Unconvertible(Exception):
    pass


def strict_schema(schema: Schema) -> Schema | None:
    """The schema for OpenAI's strict mode, or None where that cannot express it.

    Strict mode has no optional fields. They become required, but not nullable, so that every answer is
    still valid for the caller's type; the description tells the model the default.
    """
    recursive = is_recursive(schema)

    def require_all(node: Any) -> Any:
        node = map_children(node, require_all)
        if "properties" not in node:
            return node
        optional = node["properties"].keys() - node.get("required", ())
        if recursive and any(_is_reference(node["properties"][name]) for name in optional):
            raise _Unconvertible  # if it were required, the answer might never end
        return node | {"required": list(node["properties"])}

    try:
        strict: Schema = require_all(_closed_root(schema, _OPENAI_BOUNDS))
    except _Unconvertible:
        return None
    return strict if _within_strict_limits(strict) else None


def _within_strict_limits(schema: Schema) -> bool:
    def chars(values: Iterable[object]) -> int:
        return sum(len(str(value)) for value in values)

    nodes = list(walk(schema))
    enums = [node["enum"] for node in nodes if "enum" in node]
    names = [node.get(key, ()) for node in nodes for key in ("properties", *DEFINITIONS)]
    constants = [node["const"] for node in nodes if "const" in node]
    return (
        sum(len(node.get("properties", ())) for node in nodes) <= 5000
        and sum(map(len, enums)) <= 1000
        and all(len(enum) <= 250 or chars(enum) <= 15_000 for enum in enums)
        and sum(map(chars, (*names, *enums, constants))) <= 120_000
        and _nesting(schema) <= 10
    )


def anthropic_schema(schema: Schema) -> Schema | None:
    """The schema for Anthropic's structured outputs, or None where they cannot express it."""
    try:
        closed = _closed_root(_without_references(schema) or {}, set())
    except _Unconvertible:
        return None
    objects = [node for node in walk(closed) if "properties" in node]
    fields = [field for node in objects for field in node["properties"].values()]
    optional = len(fields) - sum(len(node.get("required", ())) for node in objects)
    unions = sum("anyOf" in field or isinstance(field.get("type"), list) for field in fields)
    return closed if optional <= 24 and unions <= 16 else None


def gemini_schema(schema: Schema) -> Schema:
    """A response format without references, since Gemini refuses most cycles. A tool's schema is one."""
    return schema if isinstance(schema, Portable) else portable(schema, "flat format")


def object_schema(schema: Schema) -> Schema:
    """A response format for a server that has no strict mode, or for a schema that is beyond it."""
    return portable(schema, "format")


def tool_schema(schema: Schema) -> Schema:
    """A tool's parameters in the form that hosted and local servers all take."""
    return portable(schema, "tool")


def schema_prompt(system_prompt: str | None, schema: Schema) -> str:
    """The system prompt for a model that cannot be held to the schema, only asked."""
    return f"{system_prompt or ''}\n\nAnswer with JSON that fits this schema: {to_json(schema)}".lstrip()


def is_recursive(schema: Schema) -> bool:
    return _without_references(schema) is None


def _without_references(schema: Schema) -> Schema | None:
    inlined = 0

    def inline(node: Any, path: tuple[str, ...]) -> Any:
        nonlocal inlined
        if not isinstance(node, dict):
            return node
        if "$ref" not in node:
            own = {key: value for key, value in node.items() if key not in DEFINITIONS}
            return map_children(own, lambda inner: inline(inner, path))
        inlined += 1
        if node["$ref"] in path or inlined > _MOST_INLINED:
            raise _Unconvertible
        return inline(_resolve(node, schema), (*path, node["$ref"]))

    try:
        result: Schema = inline(schema, ("#",))
    except _Unconvertible:
        return None
    return result


def _resolve(node: Schema, root: Schema) -> Schema:
    """What the node's reference names, with the keywords that stand beside the reference."""
    start, *steps = str(node["$ref"]).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise _Unconvertible
    return target | {key: value for key, value in node.items() if key != "$ref"}


def _closed_root(schema: Schema, bounds: set[str]) -> Schema:
    """An object schema in which no object takes unnamed keys. Other constraints move to descriptions."""

    def close(node: Any) -> Schema:
        if not isinstance(node, dict) or not _INEXPRESSIBLE.isdisjoint(node):
            raise _Unconvertible
        node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
        if not (_is_well_formed(node) and _has_fixed_shape(node)):
            raise _Unconvertible
        if "$ref" in node:
            _resolve(node, schema)
            if not re.fullmatch(r"#(/(\$defs|definitions)/[^/]+)?", node["$ref"]):
                raise _Unconvertible
        node.pop("additionalProperties", None)
        keep = _STRUCTURE | {key for key in bounds if type(node.get(key)) in (int, float)}
        keep |= {"format"} if node.get("format") in _FORMATS else set()
        closed = map_children({key: value for key, value in node.items() if key in keep}, close)
        if hints := {key: value for key, value in node.items() if key not in keep | NOT_FOR_THE_MODEL}:
            closed["description"] = f"{node.get('description', '')} {to_json(hints)}".lstrip()
        if "properties" in closed:
            closed["additionalProperties"] = False
        return _lone_reference(closed)

    root = _resolve(schema, schema) if "$ref" in schema else schema
    if root.get("type") != "object":
        raise _Unconvertible
    return close(root)


def _is_well_formed(node: Schema) -> bool:
    if not all(isinstance(node[key], kind) for key, kind in _KEYWORD_TYPES.items() if key in node):
        return False
    return node.get("enum") != [] and all(isinstance(name, str) for name in node.get("required", ()))


def _has_fixed_shape(node: Schema) -> bool:
    values = (*listed(node.get("enum")), node.get("const"))
    if any(isinstance(value, dict | list) or re.search(r'["\n]', str(value)) for value in values):
        return False
    if "anyOf" in node or "$ref" in node:
        return "type" not in node and "properties" not in node
    types = listed(node.get("type")) or ([node["type"]] if "type" in node else [])
    if any(name not in TYPES for name in types) or ("properties" in node and "object" not in types):
        return False
    if "object" in types:
        is_open = "properties" not in node or node.get("additionalProperties", False) is not False
        return not is_open and all(name in node["properties"] for name in node.get("required", ()))
    if "array" in types:
        return "items" in node
    return bool(types) or "enum" in node or "const" in node


def _lone_reference(node: Schema) -> Schema:
    """Vendors refuse a `$ref` that has a description beside it, but take a union of one."""
    if "$ref" not in node or all(key.startswith("$") for key in node):
        return node
    return {key: value for key, value in node.items() if key != "$ref"} | {"anyOf": [{"$ref": node["$ref"]}]}


def _is_reference(node: Schema) -> bool:
    return all("$ref" in option for option in node.get("anyOf", [node]))


def _nesting(node: Schema) -> int:
    return ("properties" in node) + max(map(_nesting, children(node)), default=0)
