"""JSON Schema's `pattern` and `format`, as regular expressions in llguidance's dialect.

A pattern is ECMAScript's: it may match anywhere, `\\d` and `\\w` are ASCII, and `.` matches no
line break of any kind.
"""

from __future__ import annotations

import re

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?(?::|<?[=!]|P?<\w+>)|.", re.S)
_BEYOND = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # what no finite automaton here can do
_SPACES = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}
_ANY = "(?s:.*)"
_WHOLE = {".": r"[^\n\r\u2028\u2029]", "[^]": "(?s:.)"}

_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOURS})"
_MINUTES = "[0-9]+M([0-9]+S)?"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9A-Fa-f]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_URI_TEXT = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
# The usual spellings of each: whatever matches is valid, though not all that is valid matches.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H({_MINUTES})?|{_MINUTES}|[0-9]+S))",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def is_regular(pattern: str) -> bool:
    """False for lookaround, word boundaries and back references."""
    return not any(_BEYOND.fullmatch(token) for token in _TOKEN.findall(pattern))


def searching(pattern: str) -> str:
    """With its anchors, for `%json`."""
    return "".join(map(_translated, _TOKEN.findall(pattern)))


def whole(pattern: str) -> str:
    """Matches, from end to end, the strings in which `pattern` is found."""
    return _unanchored([_translated(token) for token in _TOKEN.findall(pattern)])


def _translated(token: str) -> str:
    if token in _WHOLE:
        return _WHOLE[token]
    if token[0] == "[" and len(token) > 1:
        # Within a class, only Rust gives these a meaning.
        inner = re.sub(r"\\.|[\[&~]", lambda found: _escape(found[0]), token[1:-1], flags=re.S)
        return f"[{inner}]"
    return _escape(token) if token[0] == "\\" else token


def _escape(token: str) -> str:
    letter = token[-1]
    if letter.lower() in _CLASSES:
        return f"[{'^' * letter.isupper()}{_CLASSES[letter.lower()]}]"
    return token if letter.isascii() and letter.isalnum() else f"\\x{{{ord(letter):x}}}"


def _unanchored(tokens: list[str]) -> str:
    branches: list[list[str]] = [[]]
    depth, groups = 0, [0]  # how many groups and other things each branch has at its top
    for token in tokens:
        if token == "|" and not depth:
            branches.append([])
            groups.append(0)
            continue
        groups[-1] += not depth
        depth += (token[0] == "(") - (token == ")")
        branches[-1].append(token)
    choices = []
    for branch, count in zip(branches, groups, strict=True):
        if count == 1 and branch[-1] == ")" and len(branch) > 1:
            choices.append(_unanchored(branch[1:-1]))
            continue
        start, end = branch[:1] == ["^"], branch[-1:] == ["$"]
        body = "".join(branch[start : len(branch) - end])
        choices.append(f"{'' if start else _ANY}(?:{body}){'' if end else _ANY}")
    return f"(?:{'|'.join(choices)})"
