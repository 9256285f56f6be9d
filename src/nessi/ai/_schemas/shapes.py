"""A JSON Schema of any draft, read as a list of alternatives that have no references or combinators.

Every value that is valid for a schema fits one of its shapes. The reverse does not hold: a keyword that
cannot be worked in, such as `not`, stays in the shape unread.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
ANNOTATIONS = ("title", "description", "default")
DEFINITIONS = ("$defs", "definitions")
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS}
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
}
NOT_FOR_THE_MODEL = {
    *("$schema", "$id", "id", "$comment", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"),
    "discriminator",
}
_UNREAD = {*NOT_FOR_THE_MODEL, *DEFINITIONS, "$ref", "allOf", "anyOf", "oneOf"}
_VALUE_TYPES = {"properties": dict, "required": list, "enum": list, "title": str, "description": str}
_TYPE_NAMES = dict(zip((str, float, int, bool, dict, list, type(None)), TYPES, strict=True))
_MOST_COMBINATIONS = 64


class TooLarge(Exception):
    """References that share references grow exponentially."""


class Shape(NamedTuple):
    types: tuple[str, ...]
    keywords: Schema
    inside: frozenset[int] = frozenset()
    """The ids of the schemas that references led through."""

    def member(self, name: str) -> Any:
        return self.keywords.get("properties", {}).get(name, self.keywords.get("additionalProperties", True))

    def item(self, index: int) -> Any:
        prefix = self.keywords.get("prefixItems", ())
        return prefix[index] if index < len(prefix) else self.keywords.get("items", True)


class Reader:
    """Reads the nodes of one schema, which must be a private copy."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.steps_left = 0
        self.most_references = 32
        """Deeper references, like cyclic ones, are not followed: they stay in the shape as `$ref`."""
        self._named: dict[str, Any] = {"": root}
        self._is_old = isinstance(root, dict) and "/draft-0" in str(root.get("$schema"))
        self._index(root, "")

    def shapes(self, node: Any, inside: frozenset[int] = frozenset()) -> list[Shape]:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise TooLarge
        if not isinstance(node, dict):
            return [] if node is False else [Shape(TYPES, {}, inside)]
        if self._is_old and "$ref" in node:  # up to draft 7, a reference silences its neighbours
            node = {key: node[key] for key in ("$ref", *ANNOTATIONS) if key in node}
        shapes = [self._own(node, inside)]
        if isinstance(reference := node.get("$ref"), str):
            shapes = _combine(shapes, self._follow(reference, inside))
        for part in listed(node.get("allOf")):
            shapes = _combine(shapes, self.shapes(part, inside), {"allOf": [part]})
        for key in ("anyOf", "oneOf"):
            if options := listed(node.get(key)):
                either = [shape for option in options for shape in self.shapes(option, inside)]
                shapes = _combine(shapes, either, {key: options})
        return [shape for shape in shapes if shape.types]

    def target(self, reference: str) -> Any:
        """What a reference names, or None. Nothing is ever fetched."""
        if reference in self._named:
            return self._named[reference]
        address, _, pointer = reference.partition("#")
        node = self._named.get(address)
        first, *steps = unquote(pointer).split("/")
        for step in steps:
            members = {str(at): each for at, each in enumerate(node)} if isinstance(node, list) else node
            name = step.replace("~1", "/").replace("~0", "~")
            node = members.get(name) if isinstance(members, dict) else None
        return None if first else node

    def _index(self, node: Any, base: str) -> None:
        """Note what `$id` and anchors name, and spell every reference as an absolute `$ref`."""
        if not isinstance(node, dict):
            return
        if isinstance(name := node.get("$id", node.get("id") if self._is_old else None), str):
            name = _join(base, name).rstrip("#")
            self._named[name], base = node, name.partition("#")[0]
        for key in ("$anchor", "$dynamicAnchor"):
            if key in node:
                self._named[f"{base}#{node[key]}"] = node
        if isinstance(reference := node.get("$ref", node.get("$dynamicRef", node.get("$recursiveRef"))), str):
            node["$ref"] = _join(base, reference)
        for child in children(node):
            self._index(child, base)

    def _follow(self, reference: str, inside: frozenset[int]) -> list[Shape]:
        target = self.target(reference)
        if target is None or id(target) in inside or len(inside) >= self.most_references:
            is_plain = isinstance(target, dict) and "$ref" not in target
            return [Shape(_types(target) if is_plain else TYPES, {"$ref": reference}, inside)]
        return self.shapes(target, inside | {id(target)})

    def _own(self, node: Schema, inside: frozenset[int]) -> Shape:
        """The node's own keywords, as draft 2020-12 spells them."""
        own: Schema = {
            key: value
            for key, value in node.items()
            if key not in _UNREAD and isinstance(value, _VALUE_TYPES.get(key, object))
        }
        for key in ("type", "nullable", "$dynamicRef", "$recursiveRef"):
            own.pop(key, None)
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if self._is_old or not isinstance(own.get("prefixItems"), list):
            own.pop("prefixItems", None)
        if isinstance(own.get("items"), list):
            own["prefixItems"] = own.pop("items")
            if "additionalItems" in own:
                own["items"] = own.pop("additionalItems")
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and bound in own:
                own[exclusive] = own.pop(bound)
        if isinstance(patterns := own.get("patternProperties"), dict):
            own["additionalProperties"] = {
                "anyOf": [*patterns.values(), own.get("additionalProperties", True)]
            }
        # Draft 3 marks the required properties themselves.
        members = own.get("properties", {}).items()
        marked = [name for name, each in members if isinstance(each, dict) and each.get("required") is True]
        if marked or "required" in own:
            names = (*own.get("required", ()), *marked)
            own["required"] = list(dict.fromkeys(name for name in names if isinstance(name, str)))
        return Shape(_types(node), own, inside)


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def map_children(node: Schema, convert: Callable[[Any], Any]) -> Schema:
    """A copy with each direct subschema converted. Data, such as a default, is not mistaken for one."""
    copy = dict(node)
    for key, value in node.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: convert(inner) for name, inner in value.items()}
        elif key in _HOLD_SCHEMAS and isinstance(value, list):
            copy[key] = [convert(inner) for inner in value]
        elif key in _HOLD_SCHEMAS and isinstance(value, dict):
            copy[key] = convert(value)
    return copy


def children(node: Schema) -> list[Schema]:
    found: list[Any] = []
    map_children(node, found.append)
    return [child for child in found if isinstance(child, dict)]


def walk(node: Schema) -> Iterator[Schema]:
    yield node
    for child in children(node):
        yield from walk(child)


def _join(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _types(node: Schema) -> tuple[str, ...]:
    """With "integer" wherever there is "number", so that two lists can be intersected."""
    named = listed(node.get("type")) or [node.get("type")]
    if not all(name in TYPES for name in named):
        named = list(TYPES)
    named = [*named, *(["null"] if node.get("nullable") is True else ())]  # OpenAPI's word
    named += ["integer"] * ("number" in named)
    values = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(values, list):
        present = {type_of(value) for value in values}
        present |= {"integer"} if "number" in present else set()
        named = [name for name in named if name in present or (name == "number" and "integer" in present)]
    return tuple(dict.fromkeys(named))


def _combine(left: list[Shape], right: list[Shape], unread: Schema | None = None) -> list[Shape]:
    """The shapes that fit both sides. If there would be too many, `unread` stands for the right side."""
    if unread and len(left) > 1 < len(right) and len(left) * len(right) > _MOST_COMBINATIONS:
        right = [Shape(TYPES, unread)]
    return [_both(first, second) for first in left for second in right]


def _both(first: Shape, second: Shape) -> Shape:
    merged, added = dict(first.keywords), dict(second.keywords)
    if "prefixItems" in merged and "prefixItems" in added:
        unread = {key: added.pop(key) for key in ("prefixItems", "items") if key in added}
        added["allOf"] = [*added.get("allOf", ()), unread]
    for key, value in added.items():
        known = merged.setdefault(key, value)
        if known is value or key in ("title", "default"):
            continue
        if key == "properties":
            shared = {name: {"allOf": [known[name], value[name]]} for name in value if name in known}
            merged[key] = known | value | shared
        elif key in ("items", "additionalProperties"):
            merged[key] = {"allOf": [known, value]}
        elif key in ("required", "allOf"):
            merged[key] = known + [each for each in value if each not in known]
        elif key == "enum":
            merged[key] = [each for each in known if each in value]
        elif known != value and key == "description":
            merged[key] = f"{known}\n{value}"
        elif known != value:
            merged["allOf"] = [*merged.get("allOf", ()), {key: value}]
    order, other = (second, first) if first.types == TYPES else (first, second)
    types = tuple(name for name in order.types if name in other.types)
    return Shape(types, merged, first.inside | second.inside)
