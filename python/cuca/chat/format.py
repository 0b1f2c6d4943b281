"""A model's chat template and tokenizer, which together make a conversation into a `Prompt`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cuca.chat.declarations import Declarer
from cuca.chat.derive import syntax_of
from cuca.chat.grammar.lark import Lark
from cuca.chat.grammar.reply import reply_grammar
from cuca.chat.guard import Guard
from cuca.chat.history import Arranger
from cuca.chat.images import Images, Parts, Shown, Sight, roles_with_images
from cuca.chat.interrupt import uninterrupted
from cuca.chat.messages import Message, Messages, json_copy, normalized
from cuca.chat.options import LEVEL_BUDGETS, ChatOptions
from cuca.chat.parsing.parser import OutputParser
from cuca.chat.probe import QUESTION, Probe, tool
from cuca.chat.schema import as_schema
from cuca.chat.shape import Shape
from cuca.chat.syntax.layouts import Syntax, Thought
from cuca.chat.tools import Toolbox
from cuca.errors import ConfigError, TemplateError
from cuca.tokenizer import Tokenizer

_OWN_VARIABLES = ("messages", "tools", "bos_token", "eos_token", "add_generation_prompt")
_NO_SIGHT = "the model reads no images"
_COMPLETION_OPTIONS = ("schema", "regex", "grammar")


@dataclass(frozen=True)
class Capabilities:
    tools: bool = False
    reasoning: bool = False
    can_disable_thinking: bool = False
    embeddings: bool = False
    images: bool = False
    infill: bool = False


@dataclass(frozen=True)
class Prompt:
    """All that the engine needs for one request."""

    tokens: list[int]
    grammar: str | None  # llguidance's Lark; any of `end_tokens` may follow a whole match
    end_tokens: frozenset[int]  # they end the reply, and the parser is not given them
    marker_tokens: frozenset[int]  # control tokens whose names the parser must be given
    shape: Shape
    markers: Mapping[str, int]  # the tokens that the grammar is built with, by name
    checkpoints: tuple[int, ...] = ()  # prefix lengths that later prompts will go on from
    images: Sequence[Shown] = ()

    def looser_grammars(self) -> Iterator[str]:
        """To try in turn if `grammar` does not compile: a tool that is not strict never fails."""
        for looseness in (1, 2) if not all(t.strict for t in self.shape.toolbox.allowed) else ():
            yield reply_grammar(self.shape, Lark(self.markers, self.end_tokens, looseness)) or ""

    def parser(self) -> OutputParser:
        return OutputParser(self.shape)


class ChatFormat:
    """Safe to share between threads. A file's template that is broken raises only in `chat`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        tools_template: str = "",
        sight: Sight | str = _NO_SIGHT,
    ) -> None:
        """`tools_template` is the one that some files keep apart, for requests with tools.

        `sight` is the model's projector, or else says why it reads no images.
        """
        self._tokenizer, self._sight = tokenizer, sight
        self._source = template or ""
        self._with_tools = (
            ChatFormat(tokenizer, tools_template, sight=sight) if tools_template else None
        )
        special = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        self._probe = Probe(self._source, {key: self._name(i) for key, i in special.items()})
        self._declarer = Declarer(self._probe)

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        metadata: Mapping[str, Any],
        template: str | None = None,
        sight: Sight | str = _NO_SIGHT,
    ) -> ChatFormat:
        """For a file's metadata, or for the `chat_template` of a config if there is one."""
        if template is not None:
            made = cls(tokenizer, template, sight=sight)
            if template and "{" not in template:  # a name or a path, which can never work
                made._probe.check({})
            return made
        key = "tokenizer.chat_template"
        usual, for_tools = (str(metadata.get(name, "")) for name in (key, f"{key}.tool_use"))
        return cls(tokenizer, usual, for_tools, sight)

    @cached_property
    def capabilities(self) -> Capabilities:
        reasoning = self._thought is not None and (
            self._switch is not None
            or self._ends_in_thought(self._probe.plain)
            or bool(self._syntax.answer_opening)
            # One that only tidies old thinking away may belong to a model that does not think.
            or "reasoning_content" not in self._source
        )
        tools = self._has_tools or (self._with_tools is not None and self._with_tools._has_tools)
        sees = not isinstance(self._sight, str)
        return Capabilities(
            tools, reasoning, self._switch is not None or self._has_no_effort, images=sees
        )

    def completion(self, tokens: list[int], options: ChatOptions) -> Prompt:
        """A prompt that no template made, whose output is plain text."""
        for name, value in vars(options).items():
            if value is not None and name not in _COMPLETION_OPTIONS:
                raise ConfigError(f"`{name}` is an option of chat, not of a completion")
        shape = Shape(Syntax(), options, Toolbox())
        ends = self._tokenizer.end_ids
        return Prompt(tokens, reply_grammar(shape, Lark({}, ends)), ends, frozenset(), shape, {})

    def chat(self, messages: Messages, options: ChatOptions) -> Prompt:
        if options.tools and self._with_tools is not None:
            return self._with_tools.chat(messages, options)
        images = Images(self._sight)
        history, toolbox = normalized(images.taken_from(messages)), Toolbox.of(options)
        variables = dict(json_copy(options.template_args or {}, "`template_args`"))
        for name in _OWN_VARIABLES:
            if name in variables:
                raise ConfigError(f"`template_args` cannot set `{name}`")
        self._probe.check(variables)
        if toolbox.tools and not self._has_tools:
            raise TemplateError("the model's chat template does not support tools")
        thinks, budget = self._set_thinking(options, variables)
        begun = self._take_beginning(history, options) if options.continue_final_message else ""
        if options.schema is not None and options.show_schema is not False:
            _show_schema(history, options, toolbox)
        parts = self._render(self._arranger.arranged(history), toolbox, variables, begun, images)
        tokens, pictures = self._tokenized(parts, images)
        if not tokens:
            raise TemplateError("the chat template made an empty prompt")

        tail, _ = parts[-1]
        # Granite's template drops its request to think if there are tools or a system message.
        unasked = thinks and self._switch == "thinking" and not _holds(parts, "<think>")
        in_thought = not begun and self._ends_in_thought(tail)
        shape = Shape(
            Syntax(answer_closing=self._syntax.answer_closing) if begun else self._syntax,
            options,
            toolbox,
            may_think=(thinks or in_thought) and not begun,
            must_think=unasked and not begun,
            starts_in_thought=in_thought,
            budget=budget,
        )
        markers, ends = self._markers, self._end_tokens
        shown = frozenset(() if shape.plain else markers.values())
        grammar = reply_grammar(shape, Lark(markers, ends))
        return Prompt(tokens, grammar, ends, shown, shape, markers, images=pictures)

    def _tokenized(self, parts: Parts, images: Images) -> tuple[list[int], Sequence[Shown]]:
        tokenizer, sight = self._tokenizer, self._sight
        if isinstance(sight, str) or not images.pictures:
            return tokenizer.with_bos(tokenizer.encode_parts(parts)), ()
        tokens = tokenizer.with_bos(tokenizer.encode_parts(images.marked(parts)))
        return images.expanded(tokens, tokenizer.markers[sight.placeholder])

    def _set_thinking(
        self, options: ChatOptions, variables: dict[str, Any]
    ) -> tuple[bool, int | None]:
        """Sets the template's variables. Gives whether the model may think, and how long."""
        wanted, budget, switch = options.thinking, options.thinking_budget, self._switch
        if wanted is None and budget:
            wanted = True
        if switch in variables:
            if wanted is not None and bool(wanted) != bool(variables[switch]):
                raise ConfigError(f"`thinking` contradicts `{switch}` in `template_args`")
            wanted = wanted or bool(variables[switch])
        if not self.capabilities.reasoning:
            if wanted:
                raise ConfigError("`thinking` was asked for, but the model's template has none")
            return False, None
        if switch is not None:
            variables[switch] = bool(wanted)
        elif wanted is False and self._has_no_effort:
            if variables.setdefault("reasoning_effort", "none") != "none":
                raise ConfigError("`thinking` contradicts `reasoning_effort` in `template_args`")
            return False, None
        elif wanted is False:
            raise ConfigError("this model always thinks; `thinking_budget` can limit how long")
        if isinstance(wanted, str):
            if "reasoning_effort" not in self._source:
                budget = LEVEL_BUDGETS[wanted] if budget is None else budget
            elif variables.setdefault("reasoning_effort", wanted) != wanted:
                raise ConfigError("`thinking` contradicts `reasoning_effort` in `template_args`")
        thinks = bool(wanted) or switch is None
        return thinks, budget if thinks else None

    @staticmethod
    def _take_beginning(history: list[Message], options: ChatOptions) -> str:
        if len(history) < 2 or history[-1]["role"] != "assistant" or "tool_calls" in history[-1]:
            raise ConfigError("`continue_final_message` needs an assistant's text as last message")
        if (
            options.constrains_answer
            or options.thinking
            or options.thinking_budget
            or options.tools
        ):
            raise ConfigError(
                "a final message cannot be continued with thinking, tools, a schema or a grammar"
            )
        return str(history.pop()["content"])

    def _render(
        self,
        history: list[Message],
        toolbox: Toolbox,
        variables: dict[str, Any],
        begun: str,
        images: Images,
    ) -> Parts:
        """The prompt's text in parts, each with whether it may hold control tokens."""
        guard, thought = self._guard, self._thought
        tools = [self._declarer.declared(each) for each in toolbox.tools]
        mark = guard.free_mark([history, tools, variables, begun, self._source])

        def render(own_tags: Thought | None = None) -> tuple[str, list[tuple[int, int]]]:
            messages = guard.marked(history, mark)
            for given, message in zip(history, messages, strict=True):
                if own_tags and (parts := _around_thought(given, own_tags)):
                    parts[::2] = guard.marked(parts[::2], mark)
                    message["content"] = "".join(parts)
            self._arranger.write_calls(messages)
            if images.pictures:
                images.make_parts(messages, self._roles_with_images)
            marked = [self._declarer.disguised(guard.marked(t, mark, True), mark) for t in tools]
            text = self._probe.run(messages, marked or None, guard.marked(variables, mark))
            if begun:
                text += (
                    self._closing_of_thought(text) + self._syntax.lead + self._syntax.answer_opening
                )
            return guard.resolve(text + guard.marked(begun, mark), mark)

        text, literal = render()
        # Some templates cut thinking out of an earlier answer, and must see its tags for that.
        if thought and any(_around_thought(message, thought) for message in history):
            cut = render(thought)
            text, literal = (text, literal) if cut[0] == text else cut
        edges = [0, *(edge for span in literal for edge in span), len(text)]
        return [(text[edges[i] : edges[i + 1]], i % 2 == 0) for i in range(len(edges) - 1)]

    def _name(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.token_bytes(token).decode(errors="replace")

    def _ends_in_thought(self, text: str) -> bool:
        return self._thought is not None and text.rstrip().endswith(self._thought.opener.rstrip())

    def _closing_of_thought(self, text: str) -> str:
        thought = self._thought
        return thought.closer + thought.gap if thought and self._ends_in_thought(text) else ""

    @cached_property
    def _syntax(self) -> Syntax:
        with uninterrupted():
            return syntax_of(self._probe, list(map(self._name, self._tokenizer.end_ids)))

    @property
    def _thought(self) -> Thought | None:
        return self._syntax.thought

    @cached_property
    def _arranger(self) -> Arranger:
        return Arranger(self._probe, self._syntax.frame if self._has_tools else None)

    @cached_property
    def _roles_with_images(self) -> frozenset[str]:
        sight = self._sight
        return frozenset() if isinstance(sight, str) else roles_with_images(self._probe, sight)

    @cached_property
    def _guard(self) -> Guard:
        return Guard([name for name in self._tokenizer.markers if name])

    @cached_property
    def _markers(self) -> dict[str, int]:
        """The tokens that this family's output is built with."""
        whole = self._syntax.text
        return {name: i for name, i in self._tokenizer.markers.items() if name and name in whole}

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        known = self._tokenizer.markers
        own = {known[name] for name in self._syntax.end_markers if name in known}
        return (self._tokenizer.end_ids | own) - set(self._markers.values())

    @cached_property
    def _has_tools(self) -> bool:
        tools = [tool("cuca_tool", {"a": "string"})]
        return self._syntax.frame is not None and "cuca_tool" in self._probe([QUESTION], tools)

    @cached_property
    def _has_no_effort(self) -> bool:
        """Whether the template has a level of effort that turns thinking off, as Inkling's has."""
        if not (self._thought and "reasoning_effort" in self._source and '"none"' in self._source):
            return False
        off = self._probe([QUESTION], None, reasoning_effort="none")
        unknown = self._probe([QUESTION], None, reasoning_effort="cuca_effort")
        return off not in ("", self._probe.plain) and not unknown

    @cached_property
    def _switch(self) -> str | None:
        """The variable that turns thinking on and off."""
        for name in ("enable_thinking", "thinking") if self._thought else ():
            on, off = (self._probe([QUESTION], None, **{name: value}) for value in (True, False))
            if on != off:
                return name
        return None


def _around_thought(message: Message, thought: Thought) -> list[str]:
    """An answer that begins with thinking, as text, opener, text, closer, text. Else nothing."""
    before, closer, after = message["content"].partition(thought.closer)
    if message["role"] != "assistant" or not closer:
        return []
    space, opener, inner = before.partition(thought.opener.rstrip())
    if opener and space.strip():
        return []
    return [space, opener, inner, closer, after]


def _holds(parts: list[tuple[str, bool]], marker: str) -> bool:
    return any(trusted and marker in text for text, trusted in parts)


def _show_schema(history: list[Message], options: ChatOptions, toolbox: Toolbox) -> None:
    """In the last question, since not every template has a system message."""
    schema = json.dumps(as_schema(options.schema), ensure_ascii=False)
    lead = "When you answer without calling a tool, answer" if toolbox.allowed else "Answer"
    asked = next((m for m in reversed(history) if m["role"] == "user"), history[-1])
    asked["content"] += f"\n\n{lead} with JSON that follows this schema:\n{schema}"
