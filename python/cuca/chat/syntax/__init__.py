"""How each family writes thinking and tool calls, told from the text of its template."""

from __future__ import annotations

from cuca.chat.shape import Thought
from cuca.chat.syntax.base import Syntax
from cuca.chat.syntax.gemma import Gemma
from cuca.chat.syntax.harmony import Harmony
from cuca.chat.syntax.json_calls import Granite, Hermes, Llama, Mistral, MistralNamed, Phi
from cuca.chat.syntax.qwen_xml import QwenXml

__all__ = ["Syntax", "syntax_of", "thought_of"]

# The first whose signs are all in the template is taken.
_SYNTAXES = (Harmony, Gemma, QwenXml, MistralNamed, Mistral, Phi, Granite, Hermes, Llama)
_THOUGHTS = {
    "<|channel|>analysis": Thought(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"
    ),
    "<|channel>thought": Thought("<|channel>thought\n", "<channel|>"),
    "<response></response>": Thought("<think>", "</think>", "", ("<response>", "</response>")),
    "[THINK]": Thought("[THINK]", "[/THINK]"),
    "think>": Thought("<think>", "</think>", "\n\n"),
}


def syntax_of(template: str) -> Syntax:
    return next((s for s in _SYNTAXES if all(sign in template for sign in s.signs)), Syntax)()


def thought_of(template: str) -> Thought | None:
    return next((thought for sign, thought in _THOUGHTS.items() if sign in template), None)
