"""Rewrites one of Ollama's templates, which are in Go's language, as a Jinja chat template.

Ollama's own GGUF files often have no other. What is not understood raises `ValueError`.
"""

from __future__ import annotations

import json
import re
from collections import ChainMap, deque

_QUOTED = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf'\{{\{{(-\s)?\s*(/\*.*?\*/\s*?|(?:{_QUOTED}|[^"`])*?)(\s-)?\}}\}}', re.S)
_WORD = re.compile(rf'{_QUOTED}|:=|[(,|=]|\)[\w.]*|[^\s(),|=:"`]+|\S')
_SPACE = " \t\r\n"

# Ollama joins a role's successive messages. `go` holds the template's variables.
_OPENING = r"""{% set go = namespace(all=[], system=[], turns=[]) %}
{% macro shown(x) %}{{ x if x is string else "" if x is none else x|tojson(false, none, (",", ":")) }}{% endmacro %}
{% for m in messages %}
{% set _ = m.role == "system" and go.system.append(m.content) %}
{% set joins = go.all and go.all[-1].role == m.role != "tool" and m.content is string %}
{% set before = go.all.pop().content ~ "\n\n" if joins else "" %}
{% set _ = go.all.append(dict(m, content=before ~ m.content) if joins else m) %}
{% endfor %}
"""  # noqa: E501
# A template without `.Messages` is run once for each exchange.
_EACH_TURN = """{% for m in go.all if m.role in ("system", "user", "assistant") %}
{% set last = go.turns[-1] if go.turns else {} %}
{% set opens = not last or "assistant" in last or (m.role == "system" and "user" in last) %}
{% set _ = go.turns.append(dict({} if opens else go.turns.pop(), **{m.role: m.content})) %}
{% endfor %}
{% for turn in go.turns %}
"""
_UNTIL_RESPONSE = '{% if loop.last and "assistant" not in turn %}{% break %}{% endif %}'

_ROOT = "$"  # stands for the template's whole input
_COMMON = {
    "Think": "(enable_thinking is defined and enable_thinking)",
    "IsThinkSet": "(enable_thinking is defined)",
    "ThinkLevel": '(reasoning_effort|default(""))',
}
_OF_CHAT = {"Messages": "go.all", "System": r'go.system|join("\n\n")', "Tools": "tools"}
_OF_TURN = {
    name: f'turn.get("{role}", "")'
    for name, role in (("System", "system"), ("Prompt", "user"), ("Response", "assistant"))
}
_KEYS = {"Thinking": "reasoning_content", "ToolCalls": "tool_calls", "ToolName": "name"}
_ORDERS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def as_jinja(source: str) -> str:
    is_chat = ".Messages" in source
    if not is_chat and ".Response" not in source:
        source += "{{ .Response }}"
    body = _Rewriter(_COMMON | (_OF_CHAT if is_chat else _OF_TURN)).rewritten(source)
    return _OPENING + (body if is_chat else _EACH_TURN + body + "{% endfor %}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rewriter:
    """Each method gives Jinja's text for the Go that it consumes."""

    def __init__(self, inputs: dict[str, str]) -> None:
        self._inputs = inputs
        self._names = ChainMap({"$": _ROOT, ".": _ROOT})  # with a map for each open block
        self._ends: list[str] = []  # of those blocks
        self._words: deque[str] = deque()  # what is left of an action
        self._count = 0  # of variables

    def rewritten(self, source: str) -> str:
        pieces, start, trims = [], 0, False
        for action in (*_ACTION.finditer(source), None):
            text = source[start : action and action.start()]
            text = text.lstrip(_SPACE) if trims else text
            text = text.rstrip(_SPACE) if action and action[1] else text
            if "{{" in text:
                raise ValueError("an action is not closed")
            pieces.append(f"{{{{ {_literal(text)} }}}}" if text else "")
            if action is None:
                break
            start, trims = action.end(), bool(action[3])
            if not action[2].startswith("/*"):
                self._words = deque(_WORD.findall(action[2]))
                if "Response" in self._inputs and ".Response" in self._words:
                    pieces.append(_UNTIL_RESPONSE)
                pieces.append(self._action())
                if self._words:
                    raise ValueError(f"`{self._words[0]}` is out of place")
        if self._ends:
            raise ValueError("an `end` is missing")
        return "".join(pieces)

    def _takes(self, word: str) -> bool:
        return bool(self._words and self._words[0] == word and self._words.popleft())

    def _declared(self, name: str, value: str) -> str:
        self._count += 1
        self._names[name] = f"go.v{self._count}"
        return f"{{% set {self._names[name]} = {value} %}}"

    def _open(self, end: str) -> None:
        self._names = self._names.new_child()
        self._ends.append(f"{{% {end} %}}")

    def _action(self) -> str:
        words = self._words
        if self._takes("if"):
            self._open("endif")
            return f"{{% if {self._pipeline()} %}}"
        if self._takes("with"):
            self._open("endif")
            return self._declared(".", self._pipeline()) + f"{{% if {self._names['.']} %}}"
        if self._takes("range"):
            return self._range()
        if self._ends and self._takes("else"):
            self._names = self._names.parents.new_child()
            return f"{{% elif {self._pipeline()} %}}" if self._takes("if") else "{% else %}"
        if self._ends and self._takes("end"):
            self._names = self._names.parents
            return self._ends.pop()
        if list(words) in (["break"], ["continue"]):
            return f"{{% {words.popleft()} %}}"
        if len(words) > 1 and words[1] in (":=", "="):
            name, sign = words.popleft(), words.popleft()
            if sign == ":=":
                return self._declared(name, self._pipeline())
            return f"{{% set {self._named(name)} = {self._pipeline()} %}}"
        return f"{{{{ shown({self._pipeline()}) }}}}"

    def _range(self) -> str:
        """Over a list's places and items, or a map's sorted keys and their values."""
        names = []
        while ":=" in self._words:
            names.append(self._words.popleft())
            if not (self._takes(",") or self._takes(":=")):
                raise ValueError("a `range` is malformed")
        self._open("endfor")
        text = self._declared("range", f"{self._pipeline()} or []")
        items = self._names["range"]
        text += f"{{% for at in ({items}|sort if {items} is mapping else range({items}|length)) %}}"
        for name in (".", *names[-1:]):
            text += self._declared(name, f"{items}[at]")
        return text + (self._declared(names[0], "at") if len(names) > 1 else "")

    def _pipeline(self) -> str:
        value = self._command([])
        while self._takes("|"):
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        words = self._words
        if not words or not words[0].isidentifier() or words[0] in ("true", "false", "nil"):
            return self._operand()
        name, values = words.popleft(), []
        while words and words[0][0] not in "|)":
            values.append(self._operand())
        return f"({_call(name, values + piped)})"

    def _operand(self) -> str:
        word = self._words.popleft() if self._words else ")"
        if word == "(":
            value = self._pipeline()
            if not self._words or self._words[0][0] != ")":
                raise ValueError("a `)` is missing")
            return self._field(value, self._words.popleft().split(".")[1:])
        if word[0] in "$.":
            name, *path = word.split(".")
            return self._field(self._named(name or "."), [step for step in path if step])
        if len(word) > 1 and word[0] in '"`':
            return _literal(word[1:-1] if word[0] == "`" else json.loads(word))
        if re.fullmatch(r"-?[0-9]+|true|false|nil", word):
            return "none" if word == "nil" else word
        return f"({_call(word, [])})"

    def _named(self, name: str) -> str:
        if name not in self._names:
            raise ValueError(f"`{name}` is not declared")
        return self._names[name]

    def _field(self, value: str, path: list[str]) -> str:
        for step in path:
            if value == _ROOT:
                value = "(" + self._inputs.get(step, '""') + ")"
            else:
                value = f'({value} or {{}}).get({_literal(_KEYS.get(step, step.lower()))}, "")'
        if value == _ROOT:
            raise ValueError("`.` is used whole")
        return value


def _call(name: str, values: list[str]) -> str:
    match name, values:
        case "and" | "or", [_, *_]:
            return f" {name} ".join(values)
        case "not", [value]:
            return f"not {value}"
        case "eq", [value, *others]:
            return f"{value} in [{', '.join(others)}]"
        case _, [left, right] if name in _ORDERS:
            return f"{left} {_ORDERS[name]} {right}"
        case "len", [value]:
            return f"({value} or [])|length"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "slice", [value, start, *end] if len(end) < 2:
            return f"{value}[{start}:{''.join(end)}]"
        case "json", [value]:
            return f'{value}|tojson(false, none, (",", ":"))'
        case "printf", [layout, *others]:
            return f'{layout}|replace("%v", "%s")|format({", ".join(others)})'
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
    raise ValueError(f"`{name}` is not known")
