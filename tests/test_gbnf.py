"""GBNF grammars allow just the texts that they define.

`CUCA_TEST_GRAMMARS=llama.cpp/grammars` also runs each grammar of that folder.
"""

import os
import random
import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

import cuca
from cuca.chat.grammar import lexemes
from cuca.chat.grammar.gbnf import gbnf_as_lark, is_gbnf
from test_model import CHATML
from tiny_models import custom

BYTES = LLTokenizer("byte")
FOLDER = os.environ.get("CUCA_TEST_GRAMMARS")


def matcher_for(grammar):
    start = LLMatcher(BYTES, gbnf_as_lark(grammar, {}), log_level=0)
    assert not start.is_error(), start.get_error()

    def matches(text):
        tokens = [*text.encode(), BYTES.eos_token]
        return start.validate_tokens(tokens) == len(tokens)

    return matches


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('\ufeff# "a\r\nroot ::= "a" | # <b>\r\n  "b"\r\n', ["a", "b"], ["", "ab"]),
        (r'root ::= "\u00e9a\x41\U0001F600\t\"\\\[#<x>"', ['éaA😀\t"\\[#<x>'], []),
        (r"root ::= [\u00e0-\u00ff&&~~/[\]\-]+ [^a-c\n-]", ["é&~/[]-d", "&😀"], ["&b", "&-"]),
        ("root ::= . [a-]", ["\na", "é-"], ["ab"]),
        ('root ::= "a"{2} "b"{1,} "c"{0,2} "d"{0}', ["aab", "aabbcc"], ["ab", "aabccc", "aabd"]),
        (
            'root ::= a-b aB start\na-b ::= "1"\naB ::= "2"\nstart ::= "(" root ")" |',
            ["12(12)"],
            [],
        ),
        ('root ::= [a-z]+ ws "\\n" root?\nws ::= [ \\n]*', ["a\nb \n\n"], ["a", "\n"]),
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["(cats)", "ss"], ["s", "(cat)"]),
    ],
)
def test_texts(grammar, good, bad):
    assert is_gbnf(grammar)
    assert list(filter(matcher_for(grammar), good + bad)) == good


def any_expression(draw, depth):
    """Its GBNF, and a function from a text and a start to the places where a match can end."""
    kind = draw.randrange(4 if depth == 0 else 9)
    if kind < 4:
        pattern = draw.choice(["a", "b", "c", "ab", "ba", "abc", "[ab]", "[^a]"])
        written, compiled = pattern if "[" in pattern else f'"{pattern}"', re.compile(pattern)
        return written, lambda text, at, _: {m.end() for m in [compiled.match(text, at)] if m}
    (a, first), (b, second) = any_expression(draw, depth - 1), any_expression(draw, depth - 1)
    if kind == 4:
        return f"({a} | {b})", lambda *place: first(*place) | second(*place)
    if kind == 5:
        return f'("c" root {a})', lambda text, at, root: {
            end
            for middle in (root(text, at + 1) if text[at : at + 1] == "c" else ())
            for end in first(text, middle, root)
        }
    if kind == 6:

        def repeated(text, at, root):
            ends = {at}
            while more := {end for e in ends for end in first(text, e, root)} - ends:
                ends |= more
            return ends

        return f"({a})*", repeated
    return f"({a} {b})", lambda text, at, root: {
        end for middle in first(text, at, root) for end in second(text, middle, root)
    }


@pytest.mark.parametrize("steps", [lexemes._MOST_STEPS, 0])
def test_the_lexer_never_changes_a_language(monkeypatch, steps):
    monkeypatch.setattr(lexemes, "_MOST_STEPS", steps)
    texts = ["".join(letters) for n in range(6) for letters in product("abc", repeat=n)]
    for seed in range(int(os.environ.get("CUCA_SEEDS", 40 if steps else 8))):
        draw = random.Random(seed)
        (a, first), (b, second) = any_expression(draw, 3), any_expression(draw, 2)

        @cache
        def root(text, at, first=first, second=second):
            return {
                end for middle in first(text, at, root) for end in second(text, middle, root)
            } | {at}

        grammar = f'root ::= {a} {b} | ""'
        wanted = [text for text in texts if len(text) in root(text, 0)]
        assert list(filter(matcher_for(grammar), texts)) == wanted, grammar


def test_text_that_nothing_can_run_into_stays_one_lexeme():
    grammar = 'root ::= "<" name ">" (text | root)? "</" name ">"\nname ::= [a-z]+\ntext ::= [^<]+'
    assert not re.search(r"(?m)^r\d+: /", gbnf_as_lark(grammar, {}))


def test_a_large_grammar_keeps_its_lexemes():
    members = ' "," '.join(f'"\\"key{n}\\":" value' for n in range(300))
    lark = gbnf_as_lark(f'root ::= "{{" {members} "}}"\nvalue ::= "\\"" [^"]* "\\"" | root', {})
    assert "key299" in lark and not re.search(r"(?m)^r\d+: /", lark)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = custom(tmp_path_factory.mktemp("gbnf") / "m.gguf", {"tokenizer.chat_template": CHATML})
    with cuca.load(path, threads=1) as model:
        yield model


def test_it_constrains_a_completion_and_an_answer_after_thinking(model):
    grammar = 'root ::= ("yes" | "no") [0-9]{2}'
    assert re.fullmatch(r"(yes|no)\d\d", model.complete("a", grammar=grammar).text)
    reply = model.chat("a", grammar=grammar, thinking_budget=3)
    assert re.fullmatch(r"(yes|no)\d\d", reply.text)


def test_it_can_name_tokens(model):
    opener, closer = (model.tokenizer.markers[name] for name in ("<think>", "</think>"))
    grammar = 'root ::= <think> !</think> <[65]> "b"'
    tokens = model.complete("a", grammar=grammar, logit_bias={closer: 100, 70: 50}).tokens
    assert tokens[:4] == [opener, 70, 65, ord("b")]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('item ::= "a"', "no rule `root`"),
        ("root ::= item", "no rule `item`"),
        ('root ::= "a"\nb ::= ("a"', "line 2"),
        ('root ::= "a\\', "backslash"),
        ("root ::= [z-a]", "empty range"),
        ('root ::= "a"{3,2}', "3 to 2"),
        (r'root ::= "\ud800"', "no character"),
        ("root ::= <nothing>", "no token `<nothing>`"),
        ("root ::= " + "(" * 9000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(model, grammar, cause):
    with pytest.raises(cuca.ConfigError, match=cause):
        model.complete("a", grammar=grammar)


@pytest.mark.parametrize("file", sorted(Path(FOLDER).glob("*.gbnf")) if FOLDER else [], ids=str)
def test_a_published_grammar_constrains(model, file):
    grammar = file.read_text(encoding="utf-8")
    matches, bias = matcher_for(grammar), dict.fromkeys([*b'"}])\n;', 258], 4.0)
    options = {"grammar": grammar, "max_tokens": 300, "logit_bias": bias}
    replies = [model.complete("a", seed=seed, **options) for seed in range(8)]
    ended = [reply.text for reply in replies if reply.finish_reason == "stop"]
    assert ended and all(map(matches, ended))
