"""What one reply may consist of. Its grammar and its parser both follow from this."""

from __future__ import annotations

from dataclasses import dataclass

from cuca.chat.options import ChatOptions
from cuca.chat.syntax.layouts import Syntax, Thought
from cuca.chat.tools import Toolbox


@dataclass(frozen=True)
class Shape:
    syntax: Syntax
    options: ChatOptions
    toolbox: Toolbox
    may_think: bool = False
    must_think: bool = False
    starts_in_thought: bool = False
    budget: int | None = None  # tokens of thinking

    @property
    def thought(self) -> Thought | None:
        return self.syntax.thought

    @property
    def plain(self) -> bool:
        """Whether all of the output is the answer's text."""
        tagged = self.syntax.answer_opening or self.syntax.answer_closing
        return not (self.thought or self.toolbox.tools or tagged)

    @property
    def constrains(self) -> bool:
        """Whether a grammar decides what follows the thinking."""
        toolbox, options = self.toolbox, self.options
        chosen = toolbox.mode != "auto" or toolbox.strict or options.parallel_tool_calls is False
        return options.constrains_answer or (bool(toolbox.tools) and chosen)
