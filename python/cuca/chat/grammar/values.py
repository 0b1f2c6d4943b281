"""The grammar of a call's arguments, in any notation. Members may come in any order."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from cuca.chat.grammar import patterns
from cuca.chat.grammar.lark import ANY_TEXT, Lark, either, quoted, regex
from cuca.chat.schema import Schema
from cuca.chat.syntax.frame import Notation, Parameters
from cuca.chat.tools import Tool
from cuca.chat.variants import ANNOTATIONS, CONFLICT, Resolver
from cuca.errors import ConfigError

_BITS = 64  # of a Lark rule's parameter, which records the members that have come
_MAX_RULES = 20_000  # llguidance counts symbols in 16 bits, and a rule has about three
_COMMA, _COLON = "/, ?/", "/: ?/"
_BARE_KEY, _JSON_KEY = r"/[\w.-]+/", r'/"[^"\\\x00-\x1f]*"/'
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[\\'"nrt])*'/"""

_ENFORCED = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("minItems", "maxItems"),
}
_ONLY_IN_JSON = ("minProperties", "maxProperties", "patternProperties")
_UNENFORCED = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("propertyNames", "dependentRequired", "dependentSchemas", "dependencies"),
}
_STRUCTURE = ("type", "properties", "required", "additionalProperties", "items", "prefixItems")


def arguments_grammar(lark: Lark, tool: Tool, form: Notation | Parameters) -> str:
    """What a grammar cannot enforce raises for a strict tool, and is left free for any other."""
    if tool.strict and len(lark) > _MAX_RULES:
        raise ConfigError(f"the strict tools' grammar is over the limit of {_MAX_RULES:,} rules")
    if tool.strict or (lark.looseness < 2 and len(lark) < _MAX_RULES // 2):
        try:
            return _Rules(lark, tool, tool.parameters, form).arguments()
        except (ConfigError, RecursionError) as error:
            if tool.strict:
                raise ConfigError(f"the strict tool `{tool.name}`: {error}") from None
    return _Rules(lark, tool, {"type": "object"}, form).arguments()


def _with_constants_joined(variants: list[Schema]) -> list[Schema]:
    """A union of constants becomes one `enum` for each type, which needs one rule and not many."""
    joined: dict[str, Schema] = {}
    others = []
    for variant in variants:
        if variant.keys() - ANNOTATIONS == {"type", "enum"}:
            joined.setdefault(variant["type"], {**variant, "enum": []})["enum"] += variant["enum"]
        else:
            others.append(variant)
    return [*joined.values(), *others]


class _Rules:
    def __init__(self, lark: Lark, tool: Tool, root: Schema, form: Notation | Parameters) -> None:
        self._lark, self._strict, self._form = lark, tool.strict, form
        self._resolver = Resolver(root)
        # Between tags, templates write values that are not strings as JSON or as Python does.
        self._notation = form if isinstance(form, Notation) else Notation(python=True)
        self._names: dict[str, str | None] = {}
        self._pending: list[tuple[str, list[Schema]]] = []

    def arguments(self) -> str:
        variants = self._variants(self._resolver.root)
        bodies = [self._top(variant) for variant in variants if variant["type"] == "object"]
        if not bodies:
            raise ConfigError("no arguments fit its schema")
        while self._pending:  # not by recursion, since schemas can refer to themselves
            name, variants = self._pending.pop()
            self._lark.rule(either(map(self._value, variants)), name=name)
        return either(bodies)

    def _top(self, variant: Schema) -> str:
        form, lark = self._form, self._lark
        variant = {"additionalProperties": "properties" not in variant, **variant}
        if isinstance(form, Notation) and not form.python:
            return self._object(variant)
        self._refuse(variant, (*_ONLY_IN_JSON, "enum"))
        if isinstance(form, Notation):
            return f'"(" {self._members(variant, False, self._after_link(quoted("=")))} ")"'
        return self._members(variant, False, self._tagged, lark.literal(form.before), "")

    def _variants(self, schema: Any) -> list[Schema]:
        variants = self._resolver.variants(schema, exclusive=self._strict)
        for variant in variants:
            if variant.get("propertyNames") in ({"type": "string"}, {}, True):
                del variant["propertyNames"]
            if "unevaluatedProperties" in variant:
                variant.setdefault("additionalProperties", variant["unevaluatedProperties"])
            self._refuse(
                variant, ("not", "if", "$unresolved", *_UNENFORCED.get(variant["type"], ()))
            )
            if self._strict and CONFLICT in variant:
                raise ConfigError(f"this `{variant[CONFLICT]}` cannot be enforced")
        if self._lark.looseness and not self._strict:
            return [{k: v for k, v in each.items() if k in _STRUCTURE} for each in variants]
        return _with_constants_joined(variants)

    def _refuse(self, variant: Schema, keywords: tuple[str, ...]) -> None:
        for key in keywords if self._strict else ():
            if key in variant and not (key == "uniqueItems" and variant[key] is False):
                what = f"`$ref` {str(variant[key])[:80]!r}" if key == "$unresolved" else f"`{key}`"
                raise ConfigError(f"{what} cannot be enforced")

    def _rule(self, schema: Any) -> str | None:
        """The rule of a value, or None if no value fits."""
        if isinstance(schema, dict):
            schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        key = json.dumps(schema)
        if key not in self._names:
            self._resolver.spend(len(key) // 64)
            variants = self._variants(schema)
            name = self._names[key] = self._lark.reserve() if variants else None
            self._pending += [(name, variants)] if name else []
        return self._names[key]

    def _value(self, variant: Schema) -> str:
        lark, notation, kind = self._lark, self._notation, variant["type"]
        if kind == "object":
            return self._object(variant)
        if kind == "array":
            return self._array(variant)
        if kind in ("boolean", "null"):
            values = variant.get("enum", [None] if kind == "null" else [True, False])
            spell = (json.dumps, repr) if notation.python else (json.dumps,)
            return either(quoted(written(value)) for value in values for written in spell)
        if kind == "string" and notation.quote:
            text = lark.text_through(notation.quote, self._raw_string(variant))
            return f"{lark.literal(notation.quote)} {text}"
        leaf = self._leaf(variant)
        if "pattern" in leaf:
            leaf["pattern"] = patterns.searching(leaf["pattern"])
        if notation.python and leaf == {"type": "string"}:
            return either([lark.json(leaf), _SINGLE_QUOTED])
        return lark.json(leaf)

    def _leaf(self, variant: Schema) -> Schema:
        """The keywords of a string or a number that a grammar enforces."""
        kept = ("type", "enum", *_ENFORCED[variant["type"].replace("integer", "number")])
        leaf = {key: variant[key] for key in kept if key in variant}
        if str(leaf.get("format")) not in patterns.FORMATS:  # any other is only an annotation
            leaf.pop("format", None)
        if not patterns.is_regular(leaf.get("pattern", "")):
            if self._strict:
                raise ConfigError("a `pattern` that looks around or back cannot be enforced")
            del leaf["pattern"]
        return {k: int(v) if k.endswith("Length") else v for k, v in leaf.items()}

    def _raw_string(self, variant: Schema) -> str:
        """A terminal for the unescaped text of a string."""
        leaf, parts = self._leaf(variant), []
        if "enum" in leaf:
            parts.append(either(map(quoted, leaf["enum"])))
        if "minLength" in leaf or "maxLength" in leaf:
            parts.append(f"/(?s:.{{{leaf.get('minLength', 0)},{leaf.get('maxLength', '')}}})/")
        if "pattern" in leaf:
            parts.append(regex(patterns.whole(leaf["pattern"])))
        if "format" in leaf:
            parts.append(regex(patterns.FORMATS[leaf["format"]]))
        return self._lark.terminal(" & ".join(parts) or ANY_TEXT)

    def _delegated(self, variant: Schema, keywords: tuple[str, ...]) -> str | None:
        """llguidance's own rule for a container, where only that enforces one of `keywords`."""
        if not self._strict or variant.keys().isdisjoint(keywords):
            return None
        if self._notation.quote:
            self._refuse(variant, keywords)
        return self._lark.json({**variant, "$defs": self._resolver.root.get("$defs", {})})

    def _array(self, variant: Schema) -> str:
        if delegated := self._delegated(variant, ("enum",)):
            return delegated
        least, most = int(variant.get("minItems", 0)), variant.get("maxItems")
        most = None if most is None else int(most)
        fixed = [self._rule(schema) for schema in variant.get("prefixItems", [])[:most]]
        item = self._rule(variant.get("items", True))
        if item is None:
            most = len(fixed)
        if None in fixed or (most is not None and least > most):
            raise ConfigError("no array fits its schema")
        first = [str(rule) for rule in fixed] or ([] if most == 0 else [str(item)])
        body = f" {_COMMA} ".join(first)
        if most is None or most > len(first):
            times = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            body += f" ({_COMMA} {item}){{{times}}}"
        optional = first and not least and not fixed
        return f'"[" ({body})? "]"' if optional else f'"[" {body} "]"'

    def _object(self, variant: Schema) -> str:
        if delegated := self._delegated(variant, (*_ONLY_IN_JSON, "enum")):
            return delegated
        members = self._members(variant, not self._notation.quote, self._after_link(_COLON))
        return f'"{{" {members} "}}"'

    def _after_link(self, link: str) -> Callable[[Any], str | None]:
        return lambda schema: (rule := self._rule(schema)) and f"{link} {rule}"

    def _tagged(self, schema: Any) -> str | None:
        """A value between tags, with those that follow its name."""
        form, lark = self._form, self._lark
        assert isinstance(form, Parameters)
        variants = self._variants(schema)
        strings = [self._raw_string(v) for v in variants if v["type"] == "string"]
        others = [variant for variant in variants if variant["type"] != "string"]
        choices = []
        if strings:
            text = lark.terminal(either(strings))
            # The parser takes what begins like an array or an object for one, where it may be.
            for bracket, kind in (("[", "array"), ("{", "object")):
                if any(variant["type"] == kind for variant in others):
                    text = lark.terminal(f'{text} & ~("{bracket}" {ANY_TEXT})')
            choices.append(f"{lark.literal(form.link)} {lark.text_through(form.after, text)}")
        if lark.terminal(ANY_TEXT) in strings and form.link == form.other_link:
            others = [v for v in others if v["type"] in ("array", "object")]  # text spells the rest
        for variant in others:
            link, after = lark.literal(form.link_of(variant["type"])), lark.literal(form.after)
            choices.append(f"{link} {self._value(variant)} {after}")
        return either(choices) if choices else None

    def _members(
        self,
        variant: Schema,
        json_keys: bool,
        value: Callable[[Any], str | None],
        before: str = "",
        separator: str = _COMMA,
    ) -> str:
        """Each at most once. Only a schema that names none, or asks for them, takes other keys."""
        lark, named = self._lark, variant.get("properties", {})
        other = variant.get("additionalProperties", not named)
        if variant.get("patternProperties"):
            other = True
        required = dict.fromkeys(variant.get("required", ()))
        self._resolver.spend(len(named))
        needed: list[str] = []
        optional: list[str] = []
        keys = {key: quoted(quoted(key) if json_keys else key) for key in {**named, **required}}
        for key, written in keys.items():
            if rest := value(named.get(key, True if other is False else other)):
                pair = lark.rule(f"{before} {written} {rest}")
                (needed if key in required else optional).append(pair)
            elif key in required:
                raise ConfigError(f"no value fits `{key[:80]}`")
        pairs = [*needed[-_BITS:], *optional]
        free = pairs[_BITS:]  # these have no bit, and can come twice
        if rest := value(other):
            any_key = _JSON_KEY if json_keys else _BARE_KEY
            key = lark.terminal(f"{any_key} & ~{either(keys.values())}" if keys else any_key)
            free.append(lark.rule(f"{before} {key} {rest}"))
        in_order = "".join(f"{pair} {separator} " for pair in needed[:-_BITS])
        return in_order + lark.any_order(pairs[:_BITS], len(needed[-_BITS:]), free, separator)
