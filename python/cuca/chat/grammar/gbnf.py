"""llama.cpp's GBNF as Lark, with the same language.

llguidance's converter parses it. The Lark is written here, because that converter's own lets the
greedy lexer change the language (see `lexemes`), and garbles escapes such as `\\u00e9`.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

from cuca.chat.grammar.lark import quoted
from cuca.chat.grammar.lexemes import LAST_CHARACTER, Node, lexemes, reachable
from cuca.chat.interrupt import checkpoint
from cuca.chat.options import ChatOptions
from cuca.errors import ConfigError
from cuca.tokenizer import Tokenizer

_START = re.compile(r"\ufeff?(?:\s|#[^\r\n]*[\r\n])*[\w-]+\s*::=")
_PIECES = re.compile(
    r"""\#[^\r\n]* | (?P<text>"(?:\\.|[^"\\])*"? | \[(?:\\.|[^\]\\])*\]?)
        | (?P<token>!?<[^<>\s]+>)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_CHARACTER = r"\\x..|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(grammar: str) -> bool:
    """Whether it opens as `name ::=`, which no Lark does."""
    return _START.match(grammar) is not None


def in_lark(options: ChatOptions, tokenizer: Tokenizer) -> ChatOptions:
    """The same options, with a `grammar` in GBNF rewritten."""
    if options.grammar is None or not is_gbnf(options.grammar):
        return options
    rewritten = copy.copy(options)  # unchecked: the limit is on what the caller wrote
    object.__setattr__(rewritten, "grammar", gbnf_as_lark(options.grammar, tokenizer.markers))
    return rewritten


def gbnf_as_lark(grammar: str, markers: Mapping[str, int]) -> str:
    """`markers` are the tokens that the grammar can name, as in `<think>`."""
    try:
        root = _Reader(markers).read(grammar.removeprefix("\ufeff"))
    except RecursionError:
        raise ConfigError("the GBNF grammar is nested too deeply") from None
    whole = lexemes(root)
    numbers = {node: number for number, node in enumerate(reachable([root]))}

    def name(node: Node, lexical: bool) -> str:
        if node.lark and (lexical or node in whole or node.kind == "token"):
            return node.lark
        return f"{'T' if lexical or node in whole else 'r'}{numbers[node]}"

    def definition(node: Node, lexical: bool) -> str:
        parts = [name(child, lexical) for child in node.children]
        body = (" | " if node.kind == "choice" else " ").join(parts) or '""'
        if node.kind == "repeat":
            body += f"{{{node.least},{'' if node.most is None else node.most}}}"
        return f"{name(node, lexical)}: {body}"

    rules = [
        node for node in reachable([root], whole) if node not in whole and node.kind != "token"
    ]
    lines = [definition(node, False) for node in rules]
    lines += [definition(node, True) for node in reachable(list(whole)) if not node.lark]
    return "\n".join([f"start: {name(root, False)}", *lines, ""])


class _Reader:
    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._named: dict[str, Node] = {}  # the rules, and the tokens under names made for them
        self._characters: dict[str, Node] = {}

    def read(self, grammar: str) -> Node:
        from llguidance.gbnf_to_lark import GbnfToLarkError, GrammarParser

        try:
            rules = GrammarParser().parse(_PIECES.sub(self._respelled, grammar))
        except (GbnfToLarkError, ValueError) as error:
            raise ConfigError(f"the GBNF grammar is not valid: {error}") from None
        except IndexError:
            raise ConfigError("the GBNF grammar is not valid: it ends in a backslash") from None
        self._named |= {name: Node("sequence") for name in rules}
        for name, rule in rules.items():
            self._named[name].children.append(self._node(rule.alternatives.simplify()))
        return self._rule("root")

    def _respelled(self, piece: re.Match[str]) -> str:
        """Without what the parser lacks or garbles: tokens, and some escapes."""
        if piece["token"]:
            name = f"-token-{len(self._named)}"
            self._named[name] = Node("token", lark=self._token(piece["token"]))
            return f" {name} "
        return _ESCAPE.sub(_plainer, piece[0]) if piece["text"] else piece[0]

    def _token(self, text: str) -> str:
        negation, name = "^" * text.startswith("!"), text.removeprefix("!")
        if re.fullmatch(r"<\[[0-9,-]+\]>", name):
            return f"<[{negation}{name[2:]}"
        if name not in self._markers:
            raise ValueError(f"the model has no token `{name[:80]}`")
        return f"<[{negation}{self._markers[name]}]>"

    def _rule(self, name: str) -> Node:
        if name not in self._named:
            raise ConfigError(f"the GBNF grammar is not valid: it has no rule `{name[:80]}`")
        return self._named[name]

    def _node(self, parsed: Any) -> Node:
        checkpoint()
        kind, children = type(parsed).__name__, list(map(self._node, parsed.children()))
        if kind == "RuleRefNode":
            return self._rule(parsed.name)
        if kind == "RegexNode":
            return _class("[^]" if parsed.rx == "." else parsed.rx)
        if kind == "LiteralNode":
            text = "".join(map(_character, re.findall(_CHARACTER, parsed.value, re.DOTALL)))
            return Node("sequence", list(map(self._single, text)), quoted(text))
        if kind != "RepetitionNode":
            return Node("choice" if kind == "AlternativeNode" else "sequence", children)
        least, most = parsed.min_times, parsed.max_times
        if most is not None and most < least:
            raise ConfigError(f"the GBNF grammar is not valid: it repeats {least} to {most} times")
        return Node("sequence") if most == 0 else Node("repeat", children, least=least, most=most)

    def _single(self, character: str) -> Node:
        if character not in self._characters:
            ranges = [(ord(character),) * 2]
            self._characters[character] = Node("class", lark=quoted(character), ranges=ranges)
        return self._characters[character]


def _plainer(escape: re.Match[str]) -> str:
    if escape[3] is not None:
        return r"\x2d" if escape[3] == "-" else escape[0]
    code = int(escape[1] or escape[2], 16)
    if code > LAST_CHARACTER or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"`{escape[0]}` is no character")
    return f"\\x{code:02x}" if code < 256 else chr(code)


def _character(written: str) -> str:
    if len(written) == 4:
        return chr(int(written[2:], 16))
    return _CONTROLS.get(written[1], written[1]) if len(written) == 2 else written


def _class(written: str) -> Node:
    negated = written[1] == "^"
    pairs = _RANGE.findall(written[1 + negated : -1])
    ranges = [(ord(_character(first)), ord(_character(last or first))) for first, last in pairs]
    if not (ranges or negated) or any(first > last for first, last in ranges):
        raise ConfigError(f"the GBNF grammar is not valid: `{written[:80]}` has an empty range")
    members = "".join(f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in ranges)
    lark = f"/[{'^' * negated}{members}]/" if ranges else "/(?s:.)/"
    return Node("class", lark=lark, ranges=ranges, negated=negated)
