"""What one reply may consist of. Its grammar and its parser both follow from this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cuca.chat.lark import ANY_TEXT, Lark, either, regex
from cuca.chat.options import ChatOptions
from cuca.chat.schema import as_schema
from cuca.chat.tools import Toolbox

if TYPE_CHECKING:
    from cuca.chat.syntax import Syntax


@dataclass(frozen=True)
class Thought:
    """How a family sets thinking apart."""

    opener: str
    closer: str
    gap: str = ""  # between the closer and the answer
    answer_tags: tuple[str, str] | None = None  # around the answer that follows


@dataclass(frozen=True)
class Shape:
    syntax: Syntax
    options: ChatOptions
    toolbox: Toolbox
    thought: Thought | None = None
    may_think: bool = False
    must_think: bool = False
    starts_in_thought: bool = False
    budget: int | None = None  # tokens of thinking

    def grammar(self, lark: Lark) -> str | None:
        """None where the reply is free."""
        options, toolbox = self.options, self.toolbox
        free_tools = not toolbox.tools or (
            toolbox.mode == "auto"
            and not toolbox.strict
            and options.parallel_tool_calls is not False
        )
        free = free_tools and not options.constrains_answer
        if free and self.budget is None and not self.must_think:
            return None
        thinks = self.thought is not None and self.may_think
        opening = self.syntax.answer_opening
        if options.grammar is not None and not (thinks or toolbox.allowed or opening):
            return options.grammar
        body = f"{lark.token_except()}*" if free else self._body(lark)
        if self.thought is None or not thinks:
            return lark.build(body)
        thought = f"{self._thinking(lark, self.thought)} {lark.literal(self.thought.gap)}"
        if self.starts_in_thought:
            return lark.build(f"{thought} {body}")
        # Free text could spell a thought of any length, so a budget makes this one compulsory.
        compulsory = self.must_think or (self.budget is not None and not self._bounded)
        opener = lark.literal(self.thought.opener)
        return lark.build(f"({opener} {thought}){'' if compulsory else '?'} {body}")

    @property
    def _bounded(self) -> bool:
        return self.options.constrains_answer or self.toolbox.mode == "required"

    def _thinking(self, lark: Lark, thought: Thought) -> str:
        closer = lark.literal(thought.closer)
        if self.budget == 0:
            return closer
        if thought.closer in lark.markers:
            times = "*" if self.budget is None else f"{{0,{self.budget}}}"
            return f"{lark.token_except(thought.closer)}{times} {closer}"
        if self.budget is None:
            return lark.text_through(thought.closer)
        # The lexer cannot go back, so a thought that may be cut anywhere holds no `<`.
        return f"{lark.rule('/[^<]*/', f'max_tokens={self.budget}')} {closer}"

    def _body(self, lark: Lark) -> str:
        syntax, toolbox = self.syntax, self.toolbox
        if not self.options.constrains_answer and toolbox.mode != "required":
            return syntax.text_or_calls(lark, toolbox)
        choices = [syntax.calls(lark, toolbox)] if toolbox.allowed else []
        if toolbox.mode != "required":
            choices.append(f"{lark.literal(syntax.answer_opening)} {self._answer(lark)}")
        return either(choices)

    def _answer(self, lark: Lark) -> str:
        options = self.options
        if options.schema is not None:
            return lark.json(as_schema(options.schema))
        if options.grammar is not None:
            return lark.rule(f"%lark {{\n{options.grammar}\n}}")
        return ANY_TEXT if options.regex is None else regex(options.regex)
