"""The grammar of a whole reply: its thinking, then an answer or calls."""

from __future__ import annotations

import re

from cuca.chat.grammar.lark import ANY_TEXT, Lark, either, quoted, regex
from cuca.chat.grammar.values import arguments_grammar
from cuca.chat.schema import as_schema
from cuca.chat.shape import Shape
from cuca.chat.syntax.frame import ID, INDEX, Frame
from cuca.chat.syntax.layouts import Channels, Thought

_HOLES = {ID: "/[A-Za-z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/"}


def reply_grammar(shape: Shape, lark: Lark) -> str | None:
    """None where the reply is free."""
    options, thought = shape.options, shape.thought if shape.may_think else None
    if not shape.constrains and shape.budget is None and not shape.must_think:
        return None
    alone = not (thought or shape.toolbox.allowed or shape.syntax.answer_opening)
    if options.grammar is not None and alone:
        return options.grammar
    body = _Body(shape, lark).grammar() if shape.constrains else f"{lark.token_except()}*"
    if thought is not None:
        thinking = f"{_thinking(lark, thought, shape.budget)} {lark.literal(thought.gap)}"
        if not shape.starts_in_thought:
            # Free text could spell a thought of any length, so a budget makes this one compulsory.
            bounded = options.constrains_answer or shape.toolbox.mode == "required"
            compulsory = shape.must_think or (shape.budget is not None and not bounded)
            thinking = f"({lark.literal(thought.opener)} {thinking}){'' if compulsory else '?'}"
        body = f"{thinking} {body}"
    return lark.build(f"{lark.literal(shape.syntax.lead)} {body}")


def _thinking(lark: Lark, thought: Thought, budget: int | None) -> str:
    """A thought's text, and its closer."""
    closer = thought.closer
    if budget == 0:
        return lark.literal(closer)
    if closer in lark.markers:
        times = "*" if budget is None else f"{{0,{budget}}}"
        return f"{lark.token_except(closer)}{times} {lark.literal(closer)}"
    if budget is None:
        return lark.text_through(closer)
    # Either the model closes it in time, or the budget cuts the text and the closer must follow.
    limit, text = f"max_tokens={budget}", lark.text_without(closer)
    cut = f"{lark.rule(text, limit)} {lark.literal(closer)}"  # first, as llguidance cuts that one
    return either([cut, lark.rule(f"{text} {quoted(closer)}", f"lazy, {limit}")])


class _Body:
    """What follows the thinking."""

    def __init__(self, shape: Shape, lark: Lark) -> None:
        self._lark, self._syntax = lark, shape.syntax
        self._options, self._toolbox = shape.options, shape.toolbox
        self._opening = lark.literal(self._syntax.answer_opening)
        self._closing = self._optional(self._syntax.answer_closing)

    def grammar(self) -> str:
        syntax, toolbox, lark = self._syntax, self._toolbox, self._lark
        if toolbox.mode == "required":
            return self._calls()
        if self._options.constrains_answer:
            answer = self._answer()
        elif isinstance(syntax, Channels):
            answer = lark.text_without(syntax.message_ends[0])
        else:
            return self._text_then_calls() if self._frame.opener else self._text_or_bare_call()
        answer = f"{self._opening} {answer} {self._closing}"
        return either([self._calls(), answer]) if toolbox.allowed else answer

    @property
    def _frame(self) -> Frame:
        assert self._syntax.frame is not None
        return self._syntax.frame

    def _answer(self) -> str:
        options = self._options
        if options.schema is not None:
            return self._lark.json(as_schema(options.schema))
        if options.grammar is not None:
            return self._lark.rule(f"%lark {{\n{options.grammar}\n}}")
        return regex(options.regex or "")

    def _calls(self) -> str:
        if isinstance(self._syntax, Channels):
            return self._messages(self._syntax)
        if not self._frame.opener:
            return self._bare_call(cut=True)
        return f"{self._lark.literal(self._frame.opener)} {self._after_opener()}"

    def _text_then_calls(self) -> str:
        lark, opener = self._lark, self._frame.opener
        opening = self._optional(self._syntax.answer_opening)
        if not self._toolbox.allowed:
            return f"{opening} {lark.text_without(opener)} {self._closing}"
        # Free text yields to a lazy rule. Before a backtick, the opener is only quoted.
        text = lark.text_without(opener) if lark.has_token(opener) else ANY_TEXT
        through = lark.text_through(opener)
        choices = [f"{text} {self._closing}", f"{through} {self._after_opener()}"]
        return f'{opening} ({through} "`")* {either(choices)}'

    def _after_opener(self) -> str:
        frame = self._frame
        middle = re.sub(rf"\[\w+\]{ID}", "", frame.middle)  # Mistral's models write no id
        call = self._any_call("{}" + middle.replace("{", "{{").replace("}", "}}"))
        start = self._fixed(frame.start.removeprefix(frame.opener))
        return f"{start} {self._row(call, frame.between)} {self._fixed(frame.end)}"

    def _messages(self, syntax: Channels) -> str:
        frame, thought = self._frame, syntax.thought
        assert thought is not None
        body = frame.start and frame.start.replace("{", "{{") + "{0}" + frame.middle
        call = f"{self._any_call(syntax.call_header + body)} {self._fixed(frame.end)}"
        between = None if frame.between is None else thought.closer + thought.gap
        return f"{self._row(call, between)} {self._closing}"

    def _any_call(self, head: str) -> str:
        """The rule of any tool's arguments, after `head` formatted with its name."""
        lark, form = self._lark, self._frame.arguments
        return lark.rule(
            either(
                f"{self._fixed(head.format(tool.name))} {arguments_grammar(lark, tool, form)}"
                for tool in self._toolbox.allowed
            )
        )

    def _row(self, call: str, between: str | None) -> str:
        several = self._toolbox.several and between is not None
        return f"{call} ({self._fixed(between or '')} {call})*" if several else call

    def _text_or_bare_call(self) -> str:
        head = r'/\s*(<\|python_tag\|>|\{\s*"(name|type)")/'
        text = self._lark.terminal(f"{ANY_TEXT} & ~({head} {ANY_TEXT})")
        return either([text, self._bare_call(cut=False)]) if self._toolbox.allowed else text

    def _bare_call(self, cut: bool) -> str:
        """The lexer cannot go back, so the head must be cut as a rival that starts alike is: in
        pieces beside a JSON answer, and whole beside free text."""
        frame, choices = self._frame, []
        for tool in self._toolbox.allowed:
            head = frame.start + tool.name + frame.middle
            lexemes = re.findall(r'"[^"]*"|[:,] ?|.', head, re.S) if cut else [head]
            arguments = arguments_grammar(self._lark, tool, frame.arguments)
            choices.append(f"{' '.join(map(quoted, lexemes))} {arguments}")
        return f"{either(choices)} {self._fixed(frame.end)}"

    def _optional(self, text: str) -> str:
        return text and f"({self._lark.literal(text)})?"

    def _fixed(self, text: str) -> str:
        """A frame's text."""
        parts = re.split(f"([{ID}{INDEX}])", text)
        return " ".join(_HOLES.get(part) or self._lark.literal(part) for part in parts)
