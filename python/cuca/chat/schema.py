"""JSON Schemas: from Python types, and back to Python values."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

from cuca import _checks as check
from cuca import _limits as limits
from cuca.chat.interrupt import checkpoint
from cuca.chat.messages import json_copy
from cuca.errors import ConfigError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Schema: TypeAlias = dict[str, Any]

_ONE = {"items", "additionalItems", "additionalProperties", "contains", "not", "if", "then", "else"}
_ONE |= {"propertyNames", "unevaluatedItems", "unevaluatedProperties"}
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def with_subschemas(
    schema: Schema, change: Callable[[Any], Any], without: Collection[str] = ()
) -> Schema:
    """A copy with `change` applied to the subschemas directly within it."""
    copy = {key: value for key, value in schema.items() if key not in without}
    for key, value in copy.items():
        if key in _LISTS and isinstance(value, list):
            copy[key] = [change(item) for item in value]
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: change(item) for name, item in value.items()}
        elif key in _ONE:
            copy[key] = change(value)
    return copy


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to each subschema, innermost first."""
    if not isinstance(schema, dict):
        return schema
    checkpoint()
    return change(with_subschemas(schema, lambda inner: rewritten(inner, change)))


def within_limits(what: str, node: Schema) -> Schema:
    for key in ("properties", "patternProperties", "required"):
        if isinstance(named := node.get(key), (dict, list)):
            limits.PROPERTIES.check(what, len(named))
    return node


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
        copy = json_copy(given, "`schema`", limits.SCHEMA_VALUES, limits.SCHEMA_TEXT)
        return dict(rewritten(copy, partial(within_limits, "`schema`")))
    if not callable(given) and not hasattr(given, "__args__"):
        check.refuse("`schema`", "a JSON Schema dict or a pydantic class", given)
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
