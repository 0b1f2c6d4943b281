"""JSON Schemas: from Python types, and back to Python values."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from cuca.chat.messages import json_copy
from cuca.errors import ConfigError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Schema: TypeAlias = dict[str, Any]

_ONE = ("items", "additionalProperties", "contains", "not")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to each subschema, innermost first."""
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            copy[key] = rewritten(value, change)
        elif key in _LISTS and isinstance(value, list):
            copy[key] = [rewritten(item, change) for item in value]
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
    return change(copy)


def referenced(reference: Any, root: Schema) -> Schema:
    """What a `$ref` names. Only the schema itself is searched: nothing is ever fetched."""
    found: Any = root if isinstance(reference, str) and reference.startswith("#") else None
    for step in str(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    if not isinstance(found, dict):
        raise ConfigError(f"the schema cannot be enforced: `$ref` {reference!r} is not in it")
    return found


def inlined(schema: Schema) -> Schema:
    """`schema` without `$ref`, which few templates can show. A recursive one stays as it is."""

    def expand(node: Schema) -> Schema:
        if "$ref" not in node:
            return node
        return {**rewritten(referenced(node.pop("$ref"), schema), expand), **node}

    try:
        return dict(rewritten({k: v for k, v in schema.items() if k != "$defs"}, expand))
    except RecursionError:
        return schema


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


@lru_cache(maxsize=256)
def _schema_text(kind: Any) -> str:
    return json.dumps(_adapter(kind).json_schema())


def of_type(kind: Any) -> Schema:
    """The schema of a pydantic class, a dataclass, a type such as `list[int]`, or a function."""
    try:
        return dict(json.loads(_schema_text(kind)))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{kind!r} has no JSON Schema: {cause}") from error


def _closed(node: Schema) -> Schema:
    return {**node, "additionalProperties": False} if _is_open(node) else node


def _is_open(node: Schema) -> bool:
    return "properties" in node and "additionalProperties" not in node


def as_schema(given: Any) -> Schema:
    """The schema that the `schema` option stands for."""
    if isinstance(given, Mapping):
        return dict(json_copy(given, "`schema`"))
    if not callable(given) and not hasattr(given, "__args__"):
        raise ConfigError(f"`schema` must be a JSON Schema dict or a pydantic class, not {given!r}")
    # A class would drop keys that it does not know, so the model is not let spend tokens on them.
    return dict(rewritten(of_type(given), _closed))


def load_json(text: str) -> Any:
    """Strict about what JSON lacks (NaN), but not about line breaks in strings."""

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    try:
        value = json.loads(text, strict=False, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # lone surrogates, 1e999
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def load(given: Any, text: str) -> Any:
    """`text` as a value of the `schema` option's kind, or a ValueError."""
    if given is None or isinstance(given, Mapping):
        return load_json(text)
    return _adapter(given).validate_json(text)
