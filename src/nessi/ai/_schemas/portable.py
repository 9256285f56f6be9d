"""Any JSON Schema in the one form that every vendor takes.

The form admits every value that the original does, and tells in descriptions what it no longer enforces.
Each node has one `type` or is an `anyOf` of such nodes; an object has `properties`, and an array `items`.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from ..._base.json import decode, encode, to_json
from .shapes import (
    ANNOTATIONS,
    DEFINITIONS,
    NOT_FOR_THE_MODEL,
    TYPES,
    Reader,
    Schema,
    Shape,
    TooLarge,
    type_of,
    walk,
)

Use = Literal["tool", "format", "flat format"]

_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")  # Anthropic's rule for the names of arguments
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LENGTHS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
_STRUCTURE = {"object": ("properties", "required", "additionalProperties"), "array": ("items",)}
# What the grammars of llama.cpp and vLLM can hold. A pattern beyond them may even crash Ollama.
_FORMATS = ("date-time", "date", "time", "uuid")
_PLAIN_PATTERN = r"(?a)\^((\[(\w-\w|\w)+\]|[\w @:-])([+*?]|\{\d\d?(,\d\d?)?\})?)+\$"
_LONGEST_REPETITION = 256
_LONGEST_ENUM = 500
_DEEPEST = 10
_OPEN_OBJECT: Schema = {"type": "object", "properties": {}, "additionalProperties": True}
# Spelt out, because llama.cpp reads {} as an object, and Ollama refuses a format's node without a type.
_ANYTHING: list[Schema] = [
    *({"type": name} for name in ("string", "number", "boolean")),
    *(_OPEN_OBJECT, {"type": "array", "items": {}}, {"type": "null"}),
]


class Portable(Schema):
    """A converted schema. It is shared between requests, so it must not be changed."""

    original_names: dict[str, str]
    """Of the arguments that had to be renamed, by the name that was sent."""


def portable(schema: Schema, use: Use) -> Portable:
    return from_text(encode(schema), use)


@lru_cache(maxsize=2048)
def from_text(text: bytes, use: Use) -> Portable:
    converted = _OPEN_OBJECT | {"description": text.decode()}
    for most_references in (32, 4, 2, 1):
        with suppress(TooLarge, RecursionError):
            reader = Reader(decode(text))
            reader.most_references, reader.steps_left = most_references, 2000 + len(text) // 4
            converted = _Converter(reader, use).root()
            break
    result = Portable(converted)
    result.original_names = _rename(result) if use == "tool" else {}
    return result


class _Converter:
    def __init__(self, reader: Reader, use: Use) -> None:
        self._reader = reader
        self._use = use
        self._is_format = use != "tool"  # a format is enforced, so it keeps what is safe to enforce
        self._mentioned: Schema = {}  # what the references in descriptions name
        self._cycles: list[str] = []

    def root(self) -> Schema:
        schema = self._reader.root
        if schema == {}:
            return {"type": "object", "properties": {}}
        if self._is_format and not (isinstance(schema, dict) and schema.get("type") == "object"):
            root = self._node(schema, frozenset(), 0)
        else:
            root = self._one_object(schema, frozenset(), 0)
        definitions: Schema = {}
        for reference in self._cycles:  # which grows meanwhile
            target = self._reader.target(reference)
            definitions[f"d{len(definitions)}"] = self._node(target, frozenset({id(target)}), 0)
        if self._mentioned:
            root = _noting(root, {"references": self._mentioned})
        return root | {"$defs": definitions} if definitions else root

    def _node(self, node: Any, inside: frozenset[int], depth: int) -> Schema:
        outer: Schema = {}
        if isinstance(node, dict):
            if node.get("type") == "object" and "properties" in node:
                return self._one_object(node, inside, depth)
            if "anyOf" in node or "oneOf" in node:
                outer = {key: node[key] for key in ANNOTATIONS if _is_annotation(key, node)}
                node = {key: value for key, value in node.items() if key not in outer}
        shapes = self._reader.shapes(node, inside)
        return _annotated(_either([self._shape(shape, depth) for shape in shapes]), outer)

    def _one_object(self, node: Any, inside: frozenset[int], depth: int) -> Schema:
        """Vendors refuse a union at the root, and one that stands beside `properties`."""
        shapes = self._reader.shapes(node, inside)
        if depth and {shape.types for shape in shapes} != {("object",)}:
            return _either([self._shape(shape, depth) for shape in shapes])
        objects = [shape._replace(types=("object",)) for shape in shapes if "object" in shape.types]
        if not objects:
            return _noting(_OPEN_OBJECT, self._mention({"allOf": [node]}))
        if len(objects) == 1:
            return self._shape(objects[0], depth)
        every = [shape.keywords for shape in objects]
        names = dict.fromkeys(name for each in every for name in each.get("properties", ()))
        required = every[0].get("required", ())
        folded = {key: node[key] for key in ANNOTATIONS if _is_annotation(key, node)} | {
            "properties": {name: _any_of(shape.member(name) for shape in objects) for name in names},
            "required": [
                name for name in required if all(name in each.get("required", ()) for each in every)
            ],
            "additionalProperties": _any_of(each.get("additionalProperties", True) for each in every),
        }
        told = {key: value for key, value in node.items() if key not in (*ANNOTATIONS, "type", "properties")}
        told = {key: value for key, value in told.items() if key not in (*DEFINITIONS, *NOT_FOR_THE_MODEL)}
        inside = inside.union(*(shape.inside for shape in objects))
        return _noting(self._shape(Shape(("object",), folded, inside), depth), self._mention(told))

    def _shape(self, shape: Shape, depth: int) -> Schema:
        rest = dict(shape.keywords)  # each keyword that is sent is taken out
        annotations = {key: rest.pop(key) for key in ANNOTATIONS if _is_annotation(key, rest)}
        reference = rest.get("$ref")
        if self._use == "format" and depth and reference and self._reader.target(reference) is not None:
            if reference not in self._cycles:
                self._cycles.append(reference)
            link = {"$ref": f"#/$defs/d{self._cycles.index(rest.pop('$ref'))}"}
            return _noting(
                {"anyOf": [link], **annotations} if annotations or rest else link, self._mention(rest)
            )
        types = [name for name in shape.types if name != "integer" or "number" not in shape.types]
        if shape.types == TYPES:  # the likeliest first
            types.sort(key=lambda name: rest.keys().isdisjoint(_STRUCTURE.get(name, ())))
        options = [self._typed(name, shape, rest, depth) for name in types]
        if all("enum" in option or option["type"] == "null" for option in options):
            rest.pop("enum", None)
        return _noting(_annotated(_either(options), annotations), self._mention(rest))

    def _typed(self, name: str, shape: Shape, rest: Schema, depth: int) -> Schema:
        node: Schema = {"type": name}
        if name in _STRUCTURE and (
            depth >= _DEEPEST or rest.keys().isdisjoint((*_STRUCTURE[name], "prefixItems"))
        ):
            is_bare = name == "array" and len(shape.types) == len(TYPES)
            node = (
                dict(_OPEN_OBJECT)
                if name == "object"
                else node | {"items": {} if is_bare else _either(_ANYTHING)}
            )
        elif name == "object":
            node |= self._members(shape, rest, depth)
        elif name == "array":
            prefix, longest = rest.get("prefixItems", []), rest.get("maxItems")
            is_full = prefix and isinstance(longest, int) and longest <= len(prefix)
            items = _any_of([*prefix, *(() if is_full else [rest.get("items", True)])])
            node["items"] = self._node(items, shape.inside, depth + 1)
            if not prefix:
                rest.pop("items", None)
        elif values := self._enum(name, rest.get("enum", ())):
            node["enum"] = values
        return node | {key: rest.pop(key) for key in list(rest) if self._keeps(name, key, rest[key])}

    def _members(self, shape: Shape, rest: Schema, depth: int) -> Schema:
        names = dict.fromkeys((*rest.pop("properties", ()), *rest.get("required", ())))
        required = rest.pop("required", None)
        if "$ref" in names and (depth or self._is_format):  # llama.cpp takes this name for a reference
            del names["$ref"]
            rest |= {"properties": {"$ref": shape.member("$ref")}, "additionalProperties": True}
            rest |= {"required": ["$ref"]} if "$ref" in (required or ()) else {}
        node: Schema = {
            "properties": {name: self._node(shape.member(name), shape.inside, depth + 1) for name in names}
        }
        if required is not None:
            node["required"] = [name for name in required if name in names]
        # Grammars take an object that does not say as closed, which would leave one without properties empty.
        others = rest.pop(
            "additionalProperties", None if shape.keywords.get("properties") or not depth else True
        )
        if others not in (None, False) and (depth or self._is_format) and re.search(r"[]\\]", "".join(names)):
            # llama.cpp cannot write "any name but these" for such names.
            rest["additionalProperties"] = others
        elif others is not None:
            sent = self._node(others, shape.inside, depth + 1) if isinstance(others, dict) else None
            is_open = sent is None or sent == {"anyOf": _ANYTHING}
            node["additionalProperties"] = others is not False if is_open else sent
        return node

    def _enum(self, name: str, values: Iterable[Any]) -> list[Any] | None:
        """Gateways to Gemini take only strings that are not empty, and xAI none with a slash."""
        kinds = ("string",) if name == "string" else ("number", "integer")
        own = list(dict.fromkeys(value for value in values if type_of(value) in kinds))
        if self._is_format:
            return own if name in ("string", "number", "integer") else None
        is_plain = name == "string" and all(value and "/" not in value for value in own)
        return own if is_plain and len(own) <= _LONGEST_ENUM else None

    def _keeps(self, name: str, key: str, value: Any) -> bool:
        if key in _BOUNDS and name in ("number", "integer"):
            return type(value) in (int, float) and abs(value) < 2**53 and (name == "number" or value % 1 == 0)
        if not self._is_format:
            return False
        if key in _LENGTHS.get(name, ()):
            return type(value) is int and value <= _LONGEST_REPETITION
        is_plain_pattern = (
            key == "pattern" and len(str(value)) < 100 and re.fullmatch(_PLAIN_PATTERN, str(value))
        )
        return name == "string" and bool(is_plain_pattern or (key == "format" and value in _FORMATS))

    def _mention(self, keywords: Schema) -> Schema:
        """Keywords that go into a description. What they refer to goes into the root's."""
        pending = [keywords] if keywords else []
        while pending:
            for node in walk(pending.pop()):
                if isinstance(reference := node.get("$ref"), str) and reference not in self._mentioned:
                    target = self._reader.target(reference)
                    if target is self._reader.root:
                        self._mentioned[reference] = "this whole schema"
                    elif target is not None:
                        self._mentioned[reference] = target
                        pending += [target] if isinstance(target, dict) else []
        return keywords


def _is_annotation(key: str, node: Schema) -> bool:
    if key == "default":  # llama.cpp looks for references in data too
        return key in node and b'"$ref":' not in encode(node[key])
    return isinstance(node.get(key), str)


def _any_of(nodes: Iterable[Any]) -> Any:
    distinct = list({id(node): node for node in nodes}.values())
    distinct.sort(key=lambda node: node is True)
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _either(nodes: list[Schema]) -> Schema:
    if not nodes:
        return {"type": "null", "description": "No value is valid here, so leave it out."}
    options = [option for node in nodes for option in (node["anyOf"] if node.keys() == {"anyOf"} else [node])]
    options = list({encode(option): option for option in options}.values())
    if len(options) == 1:
        return options[0]
    shared = {
        key: options[0][key]
        for key in ANNOTATIONS
        if all(key in option and option[key] == options[0][key] for option in options)
    }
    options = [{key: value for key, value in option.items() if key not in shared} for option in options]
    return {"anyOf": options, **shared}


def _annotated(node: Schema, annotations: Schema) -> Schema:
    if "description" in node and annotations.get("description", node["description"]) != node["description"]:
        annotations = annotations | {"description": f"{annotations['description']}\n{node['description']}"}
    return ({"anyOf": [node]} if annotations and "$ref" in node else node) | annotations


def _noting(node: Schema, keywords: Schema) -> Schema:
    if not keywords:
        return node
    return node | {"description": f"{node.get('description', '')} {to_json(keywords)}".lstrip()}


def _rename(root: Schema) -> dict[str, str]:
    """Give the arguments names that every vendor takes, and return the original ones by the new."""
    properties = root["properties"]
    originals: dict[str, str] = {}
    for name in sorted(name for name in properties if not _KEY.fullmatch(name)):
        letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        sent = stem = re.sub(r"[^\w.-]+", "_", letters).strip("_")[:56] or "argument"
        number = 1
        while sent in properties or sent in originals:
            sent = f"{stem}_{(number := number + 1)}"
        originals[sent] = name
    if new := {name: sent for sent, name in originals.items()}:
        root["properties"] = {
            new.get(name, name): _noting(node, {"name": name} if name in new else {})
            for name, node in properties.items()
        }
        if "required" in root:
            root["required"] = [new.get(name, name) for name in root["required"]]
    return originals
