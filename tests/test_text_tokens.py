"""Stop strings, and the tokens that make a reply's text, refer to what the caller sees."""

import pytest

from chat_families import WEATHER, prompt, tokenizer
from cuca._engine.detokenize import Decoder, engine_stops

THINKS = (
    "{{ messages[-1].content }}{{ tools }}<tool_call>"
    "{{ '' if enable_thinking else '<think></think>' }}"
)


def decoded(pieces, stops=(), **options):
    """The text and its tokens, after checking that a stream's list of them only ever grows."""
    decoder = Decoder(prompt(THINKS, **options), stops, lambda ids: pieces[ids[0]], aligns=True)
    earlier = []
    for index in range(len(pieces)):
        decoder.feed([index])
        earlier.append(decoder.text_tokens.copy())
        if decoder.stop:
            break
    decoder.finish(cut=False)
    found = decoder.text_tokens
    assert all(found[: len(some)] == some for some in earlier)
    assert b"".join(data for _, _, data in found).decode() == decoder.text
    return decoder.text, found


def test_thinking_and_calls_are_left_out():
    call = b'<tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    pieces = [b"<think>", b"Yes", b"</think>", b"\n\nYes", b", so.\n", call, b"Done"]
    assert decoded(pieces, thinking=True, tools=[WEATHER]) == (
        "Yes, so.\nDone",
        [(3, 0, b"Yes"), (4, 3, b", so."), (6, 8, b"\nDone")],
    )


@pytest.mark.parametrize(
    ("stop", "right"),
    [
        ("zz", [(0, 0, b"a\xc3"), (1, 1, b"\xa9b"), (3, 3, b"cd")]),
        ("bc", [(0, 0, b"a\xc3"), (1, 1, b"\xa9")]),
        ("é", [(0, 0, b"a")]),
        ("d", [(0, 0, b"a\xc3"), (1, 1, b"\xa9b"), (3, 3, b"c")]),
        ("bcx", [(0, 0, b"a\xc3"), (1, 1, b"\xa9b"), (3, 3, b"cd")]),
    ],
)
def test_a_token_is_clipped_at_a_stop_string(stop, right):
    assert decoded([b"a\xc3", b"\xa9b", b"", b"cd"], [stop])[1] == right


def test_a_stop_string_does_not_match_the_gap_after_a_thought_that_was_not_asked_for():
    assert decoded([b"<think>a</think>", b"\n\n", b"One", b"\n", b"Two"], ["\n"])[0] == "One"


def test_the_engine_is_not_given_a_stop_string_that_it_could_find_in_hidden_text():
    stops = ["END", " a", "im_", "<", "<|im_start|>", "\ufffd"]
    plain, thinking = prompt("{{ messages }}"), prompt(THINKS)
    assert engine_stops(stops, plain, tokenizer(), chat=False) == ["END", " a", "<|im_start|>"]
    assert engine_stops(stops, plain, tokenizer(), chat=True) == ["END", "<|im_start|>"]
    assert engine_stops(stops, thinking, tokenizer(), chat=True) == ["<|im_start|>"]
