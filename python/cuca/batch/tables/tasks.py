"""What is asked of each row, and the columns that the answer fills."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from cuca.batch.tables.table import Column, Table, listed
from cuca.batch.tables.template import Template
from cuca.chat.references import inlined
from cuca.chat.schema import as_schema, load_json
from cuca.protocols import ApiError
from cuca.protocols.wire import Json

_SCALARS = ("string", "integer", "number", "boolean")
_MORE_FIELDS = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_COMBINED = ("anyOf", "oneOf", "allOf", "$ref", "if")


class Prompt:
    """The messages for each row of a table."""

    def __init__(self, user: Template, system: Template | None, table: Table) -> None:
        self._templates, self.table = {"system": system, "user": user}, table
        self._names = [*user.names, *(system.names if system else ())]
        self._places = [table.find(name) for name in self._names]

    def rows(self) -> Iterator[tuple[int, list[Json] | ApiError]]:
        """Each row's line, and its messages. A model would make up an answer to empty cells."""
        for line, cells in self.table.records(self._places):
            texts = dict(zip(self._names, map(self.table.in_prompt, cells), strict=True))
            if not any(map(str.strip, texts.values())):
                yield line, ApiError(f"the row has nothing in {listed(list(texts))}", code="empty")
                continue
            messages = [
                {"role": role, "content": template.fill(texts)}
                for role, template in self._templates.items()
                if template
            ]
            yield line, messages


class Task(Protocol):
    route: str
    columns: list[Column]
    options: Json  # of requests, in the place of the user's

    def body(self, messages: list[Json]) -> Json: ...
    def cells(self, answer: Json) -> list[Any]:
        """Raises `ValueError` for an answer that does not fit the columns."""


class Chat:
    route = "/v1/chat/completions"

    def __init__(self, schema: Json | None) -> None:
        self._is_typed = schema is not None
        root = inlined(as_schema(schema or {}))
        named = root.get("properties")
        named = named if isinstance(named, dict) and root.get("type", "object") == "object" else {}
        self._fields = [Column(name, _kind(field)) for name, field in named.items()]
        # `reply` holds what the fields' columns might not.
        self._keeps_reply = bool(
            not named
            or any(root.get(key, False) is not False for key in (*_MORE_FIELDS, *_COMBINED))
            or (
                isinstance(required := root.get("required"), list)
                and {*map(str, required)} - {*named}
            )
        )
        reply = Column("reply", _kind(root) if self._is_typed else "string")
        self.columns = self._fields + [reply] * self._keeps_reply
        # The model is not let spend tokens on fields that have no column.
        closed = {**(schema or {}), "additionalProperties": False}
        self.options: Json = {} if self._keeps_reply else {"schema": closed}

    def body(self, messages: list[Json]) -> Json:
        return {"messages": messages}

    def cells(self, answer: Json) -> list[Any]:
        choice = answer["choices"][0]
        text, is_cut = choice["message"]["content"], choice["finish_reason"] == "length"
        if is_cut and (self._is_typed or (not text and "reasoning_content" in choice["message"])):
            raise ValueError("the reply was cut before its end: raise --max-tokens or the context")
        if not self._is_typed:
            return [text]
        value = load_json(text)
        if self._fields and not isinstance(value, dict):
            raise ValueError(f"the reply is not an object: {text[:200]}")
        cells = [value.get(field.name) for field in self._fields] + [value] * self._keeps_reply
        return [_typed(cell, column) for cell, column in zip(cells, self.columns, strict=True)]


class Embedding:
    route = "/v1/embeddings"

    def __init__(self, truncate: bool, prompt_name: str | None) -> None:
        self.columns = [Column("embedding", "vector")]
        self.options: Json = {}
        self._fields = {"truncate": truncate, "prompt_name": prompt_name}

    def body(self, messages: list[Json]) -> Json:
        return {"input": messages[-1]["content"], "encoding_format": "base64", **self._fields}

    def cells(self, answer: Json) -> list[Any]:
        vector = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
        return [vector.astype(str).astype(float).tolist()]  # in the digits that a float32 needs


def _kind(schema: Any) -> str:
    """The kind of column for a field's values. Any column can hold null."""
    if not isinstance(schema, dict):
        return "json"
    kinds: Sequence[Any]
    if "type" in schema:
        kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    elif isinstance(values := schema.get("enum"), list):
        names = {str: "string", int: "integer", float: "number", bool: "boolean"}
        kinds = [names.get(type(value), "json") for value in values if value is not None]
    elif isinstance(options := schema.get("anyOf"), list):
        kinds = [_kind(option) for option in options if option != {"type": "null"}]
    else:
        return "json"
    found = {str(kind) for kind in kinds} - {"null"}
    if found == {"array"} and "prefixItems" not in schema:
        return f"{item}[]" if (item := _kind(schema.get("items"))) in _SCALARS else "json"
    if found == {"integer", "number"}:
        return "number"
    kind = found.pop() if len(found) == 1 else "json"
    return kind if kind.removesuffix("[]") in _SCALARS else "json"


def _typed(cell: Any, column: Column) -> Any:
    """JSON's numbers have no bounds, and `4.0` is one of its integers."""
    if cell is None or column.kind.removesuffix("[]") not in ("integer", "number"):
        return cell
    if isinstance(cell, list):
        return [_typed(item, column) for item in cell]
    if column.kind.startswith("integer"):
        if abs(cell) >= 2**63:
            raise ValueError(f"`{column.name}` is too large for 64 bits: {cell!s:.40}")
        return int(cell)
    return float(str(cell)) if abs(cell) > 2**53 else cell
