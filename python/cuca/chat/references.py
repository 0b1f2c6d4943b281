"""Brings a tool's schema, of any draft and with references of any kind, to one form."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from cuca import _limits as limits
from cuca.chat.interrupt import checkpoint
from cuca.chat.schema import Schema, rewritten, with_subschemas

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_PLACES = ("$defs", "definitions", "$id", "id", "$anchor", "$dynamicAnchor", "$schema")
LOCAL = "#/$defs/"


def normalized(schema: Schema) -> Schema:
    """In draft 2020-12's keywords, with each `$ref` naming an entry of the root's `$defs`.

    A reference that leads outside the schema becomes `$unresolved`: nothing is ever fetched.
    """
    text = json.dumps(schema)
    if not any(f'"{keyword}"' in text for keyword in _REFERENCES):
        return dict(_plain(schema))
    return _Localizer(schema).run()


def _plain(node: Any) -> Any:
    return _modern(with_subschemas(node, _plain, _PLACES)) if isinstance(node, dict) else node


def _modern(node: Schema) -> Schema:
    """Respells what older drafts and OpenAPI write."""
    node = {k: v for k, v in node.items() if v is not None or k in ("const", "default")}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
    if isinstance(node.get("required"), bool):
        del node["required"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if node.pop("nullable", None) is True:
        return {"anyOf": [node, {"type": "null"}]}
    return node


class _Localizer:
    def __init__(self, schema: Schema) -> None:
        from referencing import Registry
        from referencing.jsonschema import DRAFT201909, specification_with

        # This draft knows both `definitions` and `$defs`, and `items` as a list.
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT201909)
        self._schema = schema
        self._registry: Registry[Any] = Registry()
        self._names: dict[int, str] = {}  # by the identity of what is referred to
        self._pending: list[Any] = []
        self._visits = 0

    def run(self) -> Schema:
        root = self._draft.create_resource(self._schema)
        try:
            uri = root.id() or ""
            resolver = self._registry.with_resource(uri, root).crawl().resolver(uri)
        except (AttributeError, TypeError, ValueError):  # a keyword of the wrong type
            opaque = type(root).opaque(self._schema)
            resolver = self._registry.with_resource("", opaque).resolver()
        top, definitions = self._visit(self._schema, resolver), {}
        while self._pending:  # not by recursion, since a chain of references can be long
            target = self._pending.pop()
            name = self._names[id(target.contents)]
            definitions[name] = self._visit(target.contents, target.resolver)
        return {**top, "$defs": definitions}

    def _visit(self, node: Any, resolver: Any) -> Any:
        from referencing.exceptions import Unresolvable

        if not isinstance(node, dict):
            return node
        checkpoint()

        self._visits += 1  # what lies within several targets is copied for each
        limits.SCHEMA_VALUES.check("a schema with its references resolved", self._visits)

        def inner(child: Any) -> Any:
            scope = resolver
            if isinstance(child, dict) and isinstance(child.get("$id"), str):
                resource = self._draft.create_resource(child)
                with suppress(ValueError):  # an `$id` that is no URI
                    scope = resolver.in_subresource(resource)
            return self._visit(child, scope)

        copy = with_subschemas(node, inner, (*_PLACES, *_REFERENCES))
        for reference in (node[key] for key in _REFERENCES if key in node):
            try:
                target = resolver.lookup(reference)
            except (Unresolvable, AttributeError, TypeError, ValueError):
                copy["$unresolved"] = reference
                continue
            if id(target.contents) not in self._names:
                self._names[id(target.contents)] = f"d{len(self._names)}"
                self._pending.append(target)
            copy["$ref"] = LOCAL + self._names[id(target.contents)]
        return _modern(copy)


def inlined(schema: Schema) -> Schema:
    """`schema` without `$ref`, which takes fewer tokens. A recursive one stays as it is."""
    root = normalized(schema)
    definitions = root.pop("$defs", {})

    def expand(node: Schema) -> Schema:
        if "$ref" not in node:
            return node
        return {**rewritten(definitions[node.pop("$ref").removeprefix(LOCAL)], expand), **node}

    try:
        return dict(rewritten(root, expand))
    except RecursionError:
        return schema
