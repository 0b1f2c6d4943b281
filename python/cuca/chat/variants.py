"""A schema's references, unions and intersections, resolved into plain alternatives."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from cuca.chat.interrupt import checkpoint
from cuca.chat.references import LOCAL
from cuca.chat.schema import Schema, rewritten
from cuca.errors import ConfigError

KINDS = ("string", "number", "boolean", "null", "array", "object")
CONFLICT = "$conflict"  # in a variant, names a keyword that could not be resolved into it

KIND_OF: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "$defs")
_LEAST = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_MOST = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
ANNOTATIONS = ("title", "description", "default", "examples", "$comment", "deprecated")


def is_of(value: Any, kind: str) -> bool:
    own = KIND_OF[type(value)]
    whole = own == "number" and value.is_integer()
    return own == kind or (own, kind) == ("integer", "number") or (whole and kind == "integer")


class Resolver:
    """For one normalized schema. Its work is bounded by a multiple of the schema's size."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._budget = 4096 + 4 * len(json.dumps(root))

    def spend(self, work: int) -> None:
        checkpoint()
        self._budget -= work
        if self._budget < 0:
            raise ConfigError("the schema cannot be enforced: it has too many alternatives")

    def variants(self, schema: Any, exclusive: bool = False) -> list[Schema]:
        """Each has a single `type`, and an `enum` in place of any `const`.

        `oneOf` is read as `anyOf`. With `exclusive`, it is a conflict where the two may differ.
        """
        found: list[Schema] = []
        pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # what is merged, and the rest
        while pending:
            merged, parts = pending.pop()
            self.spend(1 + len(parts) + len(merged.get("properties", ())) // 4)
            if not parts:
                self.spend(len(merged.get("enum", ())) // 16)
                found += _by_kind(merged)
                continue
            node, *rest = parts
            if not isinstance(node, dict):
                pending += [] if node is False else [(merged, rest)]
                continue
            merged = _both(merged, {k: v for k, v in node.items() if k not in _COMBINING})
            rest += node.get("allOf", ())
            if "$ref" in node:
                rest.append(self.root["$defs"][node["$ref"].removeprefix(LOCAL)])
            if "anyOf" in node and "oneOf" in node:
                rest.append({"oneOf": node["oneOf"]})
            elif exclusive and "oneOf" in node and not self._apart(node["oneOf"]):
                merged[CONFLICT] = "oneOf"
            choices = node.get("anyOf") or node.get("oneOf") or [True]
            self.spend(len(choices) * len(rest))
            pending += [(merged, [choice, *rest]) for choice in reversed(choices)]
        return found

    def _apart(self, choices: list[Any]) -> bool:
        """Whether it is plain that no value fits two of `choices`."""
        groups: dict[str, list[Schema]] = {}
        for variant in (variant for choice in choices for variant in self.variants(choice)):
            groups.setdefault(variant["type"].replace("integer", "number"), []).append(variant)
        return all(
            len(group) == 1 or _distinct(group) or self._objects_apart(group)
            for group in groups.values()
        )

    def _objects_apart(self, group: list[Schema]) -> bool:
        """By a member that tells them apart, or because each requires one that no other takes."""
        if group[0]["type"] != "object":
            return False
        required = [set(variant.get("required", ())) for variant in group]
        members = [variant.get("properties", {}) for variant in group]
        for key in set.intersection(*required):
            if _distinct([value for named in members for value in self.variants(named.get(key))]):
                return True
        self.spend(len(group) * sum(map(len, required)))
        return all(variant.get("additionalProperties") is False for variant in group) and all(
            not (required[i] <= members[j].keys() and required[j] <= members[i].keys())
            for i in range(len(group))
            for j in range(i)
        )


def _distinct(variants: list[Schema]) -> bool:
    values = [json.dumps(value) for variant in variants for value in variant.get("enum", ())]
    return all("enum" in variant for variant in variants) and len(set(values)) == len(values)


def _kinds(given: Any) -> list[str]:
    """A name that JSON Schema lacks, such as "any", stands for every kind."""
    names = [name.lower() for name in ([given] if isinstance(given, str) else given)]
    return list(dict.fromkeys(names)) if set(names) <= {*KINDS, "integer"} else list(KINDS)


def _by_kind(node: Schema) -> Iterator[Schema]:
    implied = "object" if "properties" in node else "array" if "items" in node else KINDS
    for kind in _kinds(node.get("type", implied)):
        if "enum" not in node:
            yield {**node, "type": kind}
        elif values := [value for value in node["enum"] if is_of(value, kind)]:
            yield {**node, "type": kind, "enum": values}


def _both(first: Schema, second: Schema) -> Schema:
    """The schema of what fits both."""
    if "const" in second:
        first = _both(first, {"enum": [second.pop("const")]})
    merged = {**second, **first}
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if one == other or key in (*ANNOTATIONS, "properties"):
            continue
        if key == "type":
            kinds = [*_kinds(one), *_kinds(other)]
            merged[key] = [k for k in kinds if _admits(one, k) and _admits(other, k)]
        elif key == "enum":
            allowed = set(map(json.dumps, other))
            merged[key] = [value for value in one if json.dumps(value) in allowed]
        elif key == "required":
            merged[key] = list(dict.fromkeys([*one, *other]))
        elif key in (*_LEAST, *_MOST):
            merged[key] = (max if key in _LEAST else min)(one, other)
        elif key in ("items", "additionalProperties"):
            merged[key] = False if False in (one, other) else {"allOf": [one, other]}
        elif key in ("pattern", "format", "multipleOf", "prefixItems", "patternProperties"):
            merged[CONFLICT] = "allOf"
    sides = [side for side in (first, second) if {"properties", "additionalProperties"} & {*side}]
    if len(sides) == 2 and "properties" in merged:
        named = [(s.get("properties", {}), s.get("additionalProperties", True)) for s in sides]
        merged["properties"] = {
            key: {"allOf": [own.get(key, others) for own, others in named]}
            for key in {**named[0][0], **named[1][0]}
        }
    return merged


def _admits(types: Any, kind: str) -> bool:
    return not {kind, kind.replace("integer", "number")}.isdisjoint(_kinds(types))


class Expected:
    """What a schema says of one place in a call's arguments, for the parsers. It never fails."""

    def __init__(self, resolver: Resolver, schemas: list[Any]) -> None:
        self._resolver, self._schemas = resolver, schemas
        self._members: dict[str, Expected] = {}

    @classmethod
    def of(cls, root: Schema) -> Expected:
        return cls(Resolver(root), [root])

    @cached_property
    def variants(self) -> list[Schema]:
        try:
            found = [v for schema in self._schemas for v in self._resolver.variants(schema)]
        except ConfigError:
            found = []
        return found or list(_by_kind({}))

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(variant["type"] for variant in self.variants)

    def is_only(self, kind: str) -> bool:
        """Whether the value must be of `kind`, or else null."""
        return self.kinds - {"null"} == {kind}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the members that are declared."""
        return tuple({key: 0 for v in self.variants for key in v.get("properties", ())})

    @cached_property
    def all_names(self) -> frozenset[str]:
        """Of the members that are declared at any depth."""
        names: set[str] = set()

        def note(node: Schema) -> Schema:
            names.update(node.get("properties", ()))
            return node

        rewritten(self._resolver.root, note)
        return frozenset(names)

    def member(self, key: str) -> Expected:
        if key not in self._members:
            objects = [variant for variant in self.variants if variant["type"] == "object"]
            named = [v["properties"][key] for v in objects if key in v.get("properties", ())]
            others = [variant.get("additionalProperties") for variant in objects]
            self._members[key] = Expected(self._resolver, named or others)
        return self._members[key]

    @cached_property
    def item(self) -> Expected:
        arrays = [variant for variant in self.variants if variant["type"] == "array"]
        schemas = [s for v in arrays for s in (*v.get("prefixItems", ()), v.get("items"))]
        return Expected(self._resolver, schemas)

    def fits(self, value: Any) -> bool:
        """By its kind, its `enum` and a number's bounds. What it holds is not looked at."""
        return any(is_of(value, v["type"]) and _within(value, v) for v in self.variants)


def _within(value: Any, variant: Schema) -> bool:
    if "enum" in variant and value not in variant["enum"]:
        return False
    if variant["type"] not in ("integer", "number"):
        return True
    get, endless = variant.get, float("inf")
    return bool(
        get("minimum", value) <= value <= get("maximum", value)
        and get("exclusiveMinimum", -endless) < value < get("exclusiveMaximum", endless)
        and not (get("multipleOf") and (abs(value) > 1e300 or value % get("multipleOf")))
    )
