"""Schemas for syntaxes that write strings raw, between markers, where `%json` cannot serve."""

from __future__ import annotations

from typing import Any

from cuca.chat.lark import ANY_TEXT, Lark, either, quoted, regex
from cuca.chat.schema import Schema, referenced
from cuca.errors import ConfigError

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_VARIANTS = 4096


def variants(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of `schema`, each with a `const` or a single `type`."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_VARIANTS):
        if not pending:
            return found
        node = pending.pop(0)
        node = dict(node) if isinstance(node, dict) else {}
        if "$ref" in node:
            pending.append({**referenced(node.pop("$ref"), root), **node})
        elif [type(part) for part in node.get("allOf", ())] == [dict]:
            pending.append({**node.pop("allOf")[0], **node})
        elif choices := node.pop("anyOf", None) or node.pop("oneOf", None):
            pending += [{**node, **choice} for choice in choices if isinstance(choice, dict)]
        elif "const" in node or "enum" in node:
            found += [{"const": value} for value in node.get("enum", [node.get("const")])]
        else:
            kinds = node.get("type", "object" if "properties" in node else _TYPES)
            found += [{**node, "type": k} for k in ([kinds] if isinstance(kinds, str) else kinds)]
    raise ConfigError("the schema cannot be enforced: its alternatives do not end")


def is_string(variant: Schema) -> bool:
    return variant.get("type") == "string" or isinstance(variant.get("const"), str)


def raw_string(lark: Lark, variant: Schema) -> str:
    """A terminal for the unescaped text of a string."""
    if "const" in variant:
        return quoted(variant["const"])
    refuse_unenforced(variant)
    parts = [ANY_TEXT]
    if "minLength" in variant or "maxLength" in variant:
        parts = [f"/(?s:.{{{variant.get('minLength', 0)},{variant.get('maxLength', '')}}})/"]
    if pattern := variant.get("pattern"):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        body = (pattern[:-1] if anchored else pattern).removeprefix("^")
        parts.append(regex(f"{before}(?:{body}){'' if anchored else '(?s:.*)'}"))
    return lark.terminal(" & ".join(parts))


def raw_strings(lark: Lark, choices: list[Schema]) -> str:
    return lark.terminal(either(raw_string(lark, variant) for variant in choices))


def refuse_unenforced(variant: Schema) -> None:
    for key in ("allOf", "anyOf", "oneOf", "not", "if", "uniqueItems", "contains", "minProperties"):
        if variant.get(key):
            raise ConfigError(
                f"`{key}` in a tool's schema cannot be enforced in this model's syntax"
            )


def members(schema: Schema) -> list[tuple[str, Any, bool]]:
    """The name and schema of each member of an object, and whether it is required."""
    refuse_unenforced(schema)
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    named = dict(schema.get("properties", {}))
    named.update({key: {} for key in required if key not in named})
    return [(key, value, key in required) for key, value in named.items()]
