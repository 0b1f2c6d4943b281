"""Learns how a family writes thinking and calls, from what its template makes of made-up turns."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeVar

from cuca.chat.options import ChatOptions
from cuca.chat.parsing.parser import OutputParser
from cuca.chat.probe import ANSWER, QUESTION, THINKING, Probe, calling, tool
from cuca.chat.shape import Shape
from cuca.chat.syntax.frame import ID, INDEX, Frame, Notation, Parameters, is_tag, pieces, tags
from cuca.chat.syntax.layouts import HARMONY, INKLING, MUSE, Syntax, Thought
from cuca.chat.tools import Toolbox

T = TypeVar("T")

# In each table, the first row whose signs are all in the template is taken.
_CHANNELS = {
    "<|channel|> <|message|>": HARMONY,
    "to=self<|message|> <atem:invoke": MUSE,
    "<|content_invoke_tool_json|>": INKLING,
}
# For templates that do not show the thinking of an earlier turn, or not between plain tags.
_THOUGHTS = {
    "<|channel>thought": Thought("<|channel>thought\n", "<channel|>"),
    "<response></response>": Thought("<think>", "</think>", "", ("<response>", "</response>")),
    "<answer> </think>": Thought("<think>", "</think>", "\n", ("<answer>", "</answer>")),
    "[THINK]": Thought("[THINK]", "[/THINK]"),
    "<|inner_prefix|>": Thought("<|inner_prefix|>", "<|inner_suffix|>"),
    "[BEGIN RESPONSE] steps:": Thought("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"),
    "<|START_THINKING|>": Thought("<|START_THINKING|>", "<|END_THINKING|>"),
}
_THINK = Thought("<think>", "</think>", "\n\n")


def _objects(start: str, between: str | None, end: str, key: str = "arguments") -> Frame:
    head = '{"name": "'
    return Frame(start + head, f'", "{key}": ', "}" + end, between and f"}}{between}{head}")


_PYTHON = Frame("<|tool_call_start|>[", "", "]<|tool_call_end|>", ", ", Notation(python=True))
# For templates that declare tools, but do not show earlier calls in a way that parses.
_FRAMES = {
    "<|tool_call>call:": Frame(
        "<|tool_call>call:", "", "<tool_call|>", "<tool_call|><|tool_call>call:", Notation('<|"|>')
    ),
    "<function= <parameter=": Frame(
        "<tool_call>\n<function=",
        ">",
        "\n</function>\n</tool_call>",
        "\n</function>\n</tool_call>\n<tool_call>\n<function=",
        Parameters("\n<parameter=", ">\n", "\n</parameter>", ">\n"),
    ),
    "[TOOL_CALLS] [ARGS]": Frame("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]"),
    "[TOOL_CALLS]": _objects("[TOOL_CALLS][", ", ", "]"),
    "<|tool|> <|/tool|>": _objects("<|tool_call|>[", ", ", "]<|/tool_call|>"),
    "<|tool_call|>": _objects("<|tool_call|>[", ", ", "]"),
    "<tool_call>": _objects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "<|start_header_id|> ipython": _objects("", None, "", "parameters"),
    "<|im_start|> List of tools:": _PYTHON,
}

_NAMES, _KEYS, _VALUES = ("cuca_f", "cuca_g"), ("cuca_a", "cuca_b"), ("cuca_x", "cuca_y")
_NUMBER = 70707
_TEXTS = dict(zip(_KEYS, _VALUES, strict=True))
_MIXED = {_KEYS[0]: _NUMBER, _KEYS[1]: 'a "b" c', "cuca_c": [1.5, {"d": "e"}], "cuca_d": True}
_TOOLS = [tool(name, dict.fromkeys(_MIXED, "string")) for name in _NAMES]


def syntax_of(probe: Probe, end_tokens: Collection[str]) -> Syntax:
    """`end_tokens` are the names of those that end a reply in the model's vocabulary."""
    if channels := _row(_CHANNELS, probe.source):
        return replace(channels, lead="" if probe.plain.endswith(channels.lead) else channels.lead)
    study = _Study(probe, end_tokens)
    syntax = study.syntax()
    # Llama 4 is asked for bare JSON. Tags that it may put around that stay out of the text.
    if all(sign in probe.source for sign in ("<|python_start|>", '"parameters"')):
        frame, ends = _objects("", None, "", "parameters"), (*syntax.end_markers, "<|eom|>")
        return replace(syntax, frame=frame, end_markers=ends)
    listed = _row(_FRAMES, probe.source)
    # Bare JSON in an earlier turn says less than a tag that the template asks the model to write.
    bare = syntax.frame is not None and not syntax.frame.opener
    if listed and ((bare and listed.opener) or (syntax.frame is None and study.allows(listed))):
        syntax = replace(syntax, frame=listed)
    if syntax.frame is not None and not syntax.frame.opener:
        syntax = replace(syntax, end_markers=(*syntax.end_markers, "<|eom_id|>"))
    return syntax


def _row(table: Mapping[str, T], source: str) -> T | None:
    rows = (row for signs, row in table.items() if all(s in source for s in signs.split()))
    return next(rows, None)


def _common_start(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]


class _Study:
    def __init__(self, probe: Probe, end_tokens: Collection[str]) -> None:
        self._probe, self._ends = probe, list(filter(None, end_tokens))
        self._before, _, self._after = self._turn({"content": ANSWER}).partition(ANSWER)

    def syntax(self) -> Syntax:
        thought = self._thought()
        # A tag that opens every answer, and that the prompt does not already end with.
        last = (pieces(self._before) or [""])[-1]
        opened = self._probe.plain.rpartition(QUESTION["content"])[2]
        own = is_tag(last) and last not in opened and "think" not in last.lower()
        opening = last if own and not (thought and thought.closer.endswith(last)) else ""
        closing, ends = self._split_end(self._after)
        syntax = Syntax(None, thought, opening, closing.strip() if opening else "", ends)
        try:
            return self._with_calls(syntax)
        except (
            ValueError,
            IndexError,
        ):  # a made-up name or value is not where any known layout has it
            return syntax

    def allows(self, frame: Frame) -> bool:
        """Whether the template writes no calls, or begins them as `frame` does."""
        text = "".join(self._turn(calling((_NAMES[0], _TEXTS))).split())
        return _VALUES[0] not in text or "".join(frame.start.split()) in text

    def _turn(self, message: dict[str, Any]) -> str:
        """What follows the question, when the assistant's `message` ends the conversation."""
        messages = [QUESTION, {"role": "assistant", **message}]
        text = self._probe.plain and self._probe(messages, _TOOLS, add_generation_prompt=False)
        return text.rpartition(QUESTION["content"])[2]

    def _thought(self) -> Thought | None:
        if listed := _row(_THOUGHTS, self._probe.source):
            return listed
        keys = dict.fromkeys(("reasoning_content", "reasoning"), THINKING)
        before, shown, rest = self._turn({"content": ANSWER, **keys}).partition(THINKING)
        opener, after = pieces(before.rstrip())[-1:], pieces(rest.partition(ANSWER)[0].lstrip())
        if shown and opener and after and is_tag(opener[0]) and is_tag(after[0]):
            gap = "".join(after[1 : -1 if len(after) > 1 and is_tag(after[-1]) else None])
            return Thought(opener[0], after[0], gap)
        return _THINK if "think>" in self._probe.source else None

    def _split_end(self, text: str) -> tuple[str, tuple[str, ...]]:
        """What closes a turn before the token that ends it, and that token."""
        found = [(text.index(name), name) for name in self._ends if name in text]
        if not found and (usual := self._after.strip()):
            last = (tags(text) if tags(usual) else (usual,))[-1:]
            found = [(text.rindex(name), name) for name in last if name in text]
        at, name = min(found, default=(len(text), ""))
        return text[:at], (name,) if name else ()

    def _calls(self, syntax: Syntax, *arguments: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
        """The text of a turn's calls, and the token that ends it."""
        text = self._turn(calling(*zip(_NAMES, arguments, strict=False)))
        head = text[: text.index(_NAMES[0])]
        start = len("".join(_common_start(pieces(head), pieces(self._before))))
        thought = syntax.thought
        for passed in (thought and thought.closer, *tags(syntax.answer_closing)[:1]):
            if passed and passed in head[start:]:
                start = head.rindex(passed) + len(passed)
        if any(name in head[start:] for name in self._ends):
            raise ValueError("the calls come in a later turn")
        calls, ends = self._split_end(text[len(head) :])
        return (head[start:] + calls).strip(), ends

    def _with_calls(self, syntax: Syntax) -> Syntax:
        text, ends = self._calls(syntax, _TEXTS)
        text = _with_holes(text)
        start, rest = text.split(_NAMES[0])
        end = rest.split(_VALUES[1])[1]
        between = None
        if _NAMES[1] in self._turn(calling(*((name, _TEXTS) for name in _NAMES))):
            both = _with_holes(self._calls(syntax, _TEXTS, _TEXTS)[0])
            between = both.split(_VALUES[1])[1].split(_NAMES[1])[0]
        middle, form, closing = self._arguments(syntax, rest)
        between = between and between.removeprefix(closing)
        frame = Frame(start, middle, end.removeprefix(closing), between, form)
        if not frame.opener and not frame.in_object:
            raise ValueError("nothing sets a call apart from text")
        syntax = replace(syntax, frame=frame, end_markers=(*syntax.end_markers, *ends))
        self._verify(syntax)
        return syntax

    def _arguments(self, syntax: Syntax, text: str) -> tuple[str, Notation | Parameters, str]:
        """From the text after a name: the frame's middle, the arguments' form, and their end."""
        head, link, gap, _, _ = re.split("|".join((*_KEYS, *_VALUES)), text)
        if found := re.search(r'\{\s*"$', head):
            return head[: found.start()], Notation(), re.findall(r'"\s*\}|$', text)[0]
        if head.endswith("("):
            return head[:-1], Notation(python=True), link[-1] + ")"
        if head.endswith("{"):
            quote = link.lstrip(": ")
            return head[:-1], Notation(quote), quote + "}"
        before = "".join(_common_start(pieces(head)[::-1], pieces(gap)[::-1])[::-1])
        after = gap.removesuffix(before).rstrip()
        if not (before.strip() and after):
            raise ValueError("no tags stand around an argument")
        numbered = self._calls(syntax, {_KEYS[0]: _NUMBER})[0]
        other = numbered[numbered.index(_KEYS[0]) + len(_KEYS[0]) : numbered.index(str(_NUMBER))]
        return head.removesuffix(before), Parameters(before, link, after, other), after

    def _verify(self, syntax: Syntax) -> None:
        """The parser must read back what the template writes."""
        kinds = dict(zip(_MIXED, ("integer", "string", "array", "boolean"), strict=True))
        options = ChatOptions(tools=[tool(name, kinds) for name in _NAMES])
        assert syntax.frame is not None
        given = [_MIXED, {}] if syntax.frame.between is not None else [_MIXED]
        parser = OutputParser(Shape(syntax, options, Toolbox.of(options)))
        parser.feed(self._calls(syntax, *given)[0])
        parser.finish()
        if parser.text or [call.arguments for call in parser.tool_calls] != given:
            raise ValueError("its calls do not parse")


def _with_holes(text: str) -> str:
    text = re.sub(r', "id": "cucacall\d"', "", text)  # the model is not asked to invent one
    text = re.sub(r"cucacall\d", ID, text)
    return re.sub(r"""(?<=[:"'=])\d(?!\w)""", INDEX, text)
