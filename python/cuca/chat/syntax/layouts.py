"""How a family lays out a reply: its thinking, its answer and its calls."""

from __future__ import annotations

from dataclasses import dataclass

from cuca.chat.syntax.frame import Frame, Literals, Parameters, spellings, tags


@dataclass(frozen=True)
class Thought:
    """How a family sets thinking apart."""

    opener: str
    closer: str
    gap: str = ""  # between the closer and the answer
    answer_tags: tuple[str, str] | None = None  # around the answer that follows

    @property
    def first_tag(self) -> str:
        """Of the opener, since a model may leave out the word after it."""
        tag, bracket, _ = self.opener.partition(">")
        return tag + bracket if "<" not in self.opener[1:] else ""


@dataclass(frozen=True)
class Syntax:
    """Thinking, then text and calls. By itself, that of a family with no thinking and no tools."""

    frame: Frame | None = None
    thought: Thought | None = None
    answer_opening: str = ""
    answer_closing: str = ""
    end_markers: Literals = ()  # tokens that end a reply
    lead: str = ""  # what a reply begins with, where the prompt leaves that to the model

    @property
    def text(self) -> str:
        """All of its fixed text, in which to look for tokens."""
        pieces = [self.lead, self.answer_opening, self.answer_closing]
        if self.frame is not None:
            pieces += [self.frame.text, "" if self.frame.opener else "<|python_tag|>"]
        if (thought := self.thought) is not None:
            pieces += [thought.opener, thought.closer, thought.gap, *(thought.answer_tags or ())]
        return " ".join(pieces)


@dataclass(frozen=True)
class Channels(Syntax):
    """A row of messages, each with a header that says what it holds.

    A frame with no `start` holds only the arguments, since the header names the tool.
    """

    call_header: str = ""  # with `{0}` for the tool's name
    header_tags: Literals = ()  # that begin or divide a header
    body_tags: Literals = ()  # that end one
    message_ends: Literals = ()
    thinking_signs: Literals = ()  # one of them stands in the header of thinking
    call_signs: Literals = ()  # likewise for a call, where headers name no recipient

    @property
    def text(self) -> str:
        return " ".join([super().text, *self.header_tags, *self.body_tags, self.message_ends[0]])


HARMONY = Channels(
    Frame("", ""),
    Thought("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    answer_opening="<|channel|>final<|message|>",
    end_markers=("<|call|>", "<|return|>"),
    call_header="<|channel|>commentary to=functions.{0} <|constrain|>json<|message|>",
    header_tags=("<|start|>", "<|channel|>", "<|constrain|>"),
    body_tags=("<|message|>",),
    message_ends=("<|end|>", "<|call|>", "<|return|>"),
    thinking_signs=("analysis",),
)
MUSE = Channels(
    Frame(
        '<atem:function_calls>\n<atem:invoke name="',
        '">',
        "\n</atem:invoke>\n</atem:function_calls>",
        "",
        Parameters('\n<atem:parameter name="', '">', "</atem:parameter>", '">'),
    ),
    Thought(" to=self<|message|>", "<|eom|>", "<|start|>assistant"),
    answer_opening=" to=user<|message|>",
    end_markers=("<|eot|>",),
    call_header=" to={0}<|message|>",
    header_tags=("<|start|>",),
    body_tags=("<|message|>",),
    message_ends=("<|eom|>", "<|eot|>"),
    thinking_signs=("to=self",),
)
INKLING = Channels(
    Frame('{"name":"', '","args":', "}", ""),
    Thought("<|content_thinking|>", "<|end_message|>", "<|message_model|>"),
    answer_opening="<|content_text|>",
    answer_closing="<|end_message|>",
    end_markers=("<|content_model_end_sampling|>",),
    lead="<|message_model|>",
    call_header="{0}<|content_invoke_tool_json|>",
    header_tags=("<|message_model|>",),
    body_tags=tags("<|content_invoke_tool_json|><|content_thinking|><|content_text|>"),
    message_ends=("<|end_message|>",),
    thinking_signs=("<|content_thinking|>",),
    call_signs=spellings(["<|content_invoke_tool_json|>"]),
)
