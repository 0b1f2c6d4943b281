"""Public chat templates, a vocabulary of bytes and markers, and what each family's model writes."""

import functools
import json
import random
import tempfile
from pathlib import Path

import pytest

from cuca import Tokenizer
from cuca.chat import ChatFormat, ChatOptions, Text, Thinking, ToolCall, ToolCallDelta
from gguf_files import write_gguf

TEMPLATES = Path(__file__).parents[2] / "shared/yardstick/public/templates"
FILES = {
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3-coder": "Qwen3-Coder",
    "qwen3.5": "Qwen3.5-4B",
    "llama3": "meta-llama-Llama-3.2-3B-Instruct",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "granite": "ibm-granite-granite-3.3-2B-Instruct",
    "gemma4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
    "r1": "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "gemma2": "google-gemma-2-2b-it",
    "phi3": "microsoft-Phi-3.5-mini-instruct",
}
WITH_TOOLS = list(FILES)[:9]
ONE_CALL = ("llama3", "gpt-oss")
THINKERS = ["qwen3", "qwen3.5", "granite", "gemma4", "gpt-oss", "smollm3", "r1"]

_CONTROL = """<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>
<|python_tag|> [INST] [/INST] [TOOL_CALLS] [ARGS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]
[TOOL_RESULTS] [/TOOL_RESULTS] <|start_of_role|> <|end_of_role|> <|end_of_text|> <|tool_call|>
<|/tool_call|> <|turn> <turn|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>
<|return|> <start_of_turn> <end_of_turn> <|user|> <|assistant|>
<｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜>"""
_TAGS = """<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <|channel>
<channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>"""
CONTROL, TAGS = _CONTROL.split(), _TAGS.split()

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "é <b>",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name"},
                "days": {"type": "integer", "description": "How many"},
            },
            "required": ["city"],
        },
    },
}


def vocabulary_keys(markers=True):
    control, tags = (CONTROL, TAGS) if markers else (CONTROL[:2], [])
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *control, *tags]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [6] * 256 + [1] + [3] * len(control) + [4] * len(tags),
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.bos_token_id": 257,
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_space_prefix": False,
    }


@functools.cache
def tokenizer(markers=True):
    """Without `markers`, a family's syntax is spelled in bytes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return Tokenizer.from_gguf(write_gguf(Path(folder, "v.gguf"), vocabulary_keys(markers)))


def source(family):
    if not TEMPLATES.is_dir():
        pytest.skip("the public chat templates are not beside the repository")
    return (TEMPLATES / f"{FILES[family]}.jinja").read_text(encoding="utf-8")


@functools.cache
def chat_format(family, markers=True):
    return ChatFormat(tokenizer(markers), source(family) if family in FILES else family)


def prompt(family, messages="Hello", markers=True, **options):
    """`family` is one of FILES, or the text of a template."""
    return chat_format(family, markers).chat(messages, ChatOptions(**options))


def rendered(family, messages="Hello", **options):
    return tokenizer().decode(prompt(family, messages, **options).tokens)


def _gemma(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return json.dumps(value)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def written_calls(family, *calls):
    """What a model of `family` writes for calls given as (name, arguments)."""
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    if family in ("qwen2.5", "qwen3"):
        return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in objects)
    if family in ("qwen3-coder", "qwen3.5"):
        return "\n".join(
            f"<tool_call>\n<function={name}>\n"
            + "".join(
                f"<parameter={key}>\n{v if isinstance(v, str) else _json(v)}\n</parameter>\n"
                for key, v in arguments.items()
            )
            + "</function>\n</tool_call>"
            for name, arguments in calls
        )
    if family == "llama3":
        return "; ".join(_json({"name": name, "parameters": given}) for name, given in calls)
    if family == "gemma4":
        return "".join(f"<|tool_call>call:{n}{_gemma(given)}<tool_call|>" for n, given in calls)
    if family == "gpt-oss":
        return "<|end|><|start|>assistant".join(
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(given)}"
            for name, given in calls
        )
    return {"mistral": "[TOOL_CALLS]", "granite": "<|tool_call|>"}[family] + _json(objects)


def written_thought(family, text):
    return {
        "gpt-oss": f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant",
        "gemma4": f"<|channel>thought\n{text}<channel|>",
        "granite": f"<think>{text}</think>",
        "qwen3.5": f"{text}</think>\n\n",
        "r1": f"{text}</think>\n\n",
    }.get(family, f"<think>{text}</think>\n\n")


def written_answer(family, text):
    return f"<|channel|>final<|message|>{text}" if family == "gpt-oss" else text


def parse(asked, *pieces, cut=False):
    """The parser, and its events without ids and with neighbours of one kind joined."""
    parser, joined = asked.parser(), []
    for event in [*(e for piece in pieces for e in parser.feed(piece)), *parser.finish(cut)]:
        if isinstance(event, ToolCall):
            joined.append([ToolCall, event.index, event.name, event.arguments])
            continue
        head, text = [type(event)], event.text
        if isinstance(event, ToolCallDelta):
            head, text = [ToolCallDelta, event.index, event.name], event.arguments
        else:
            assert isinstance(event, (Text, Thinking)) and text
        if joined and joined[-1][:-1] == head:
            joined[-1][-1] += text
        else:
            joined.append([*head, text])
    return parser, joined


def parse_at_every_split(asked, text, cut=False):
    parser, whole = parse(asked, text, cut=cut)
    for pieces in [list(text), *((text[:at], text[at:]) for at in range(len(text)))]:
        split, events = parse(asked, *pieces, cut=cut)
        assert (events, split.problem) == (whole, parser.problem), pieces
    return parser, whole


@functools.cache
def _trie(ours):
    llguidance = pytest.importorskip("llguidance")

    class Vocabulary:
        eos_token_id, bos_token_id = ours.eos_id, ours.bos_id
        tokens = tuple(ours.token_bytes(token) for token in range(len(ours)))
        special_token_ids = tuple(ours.markers.values())

        def __call__(self, text):
            return list(text if isinstance(text, bytes) else text.encode())

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary()))


def matcher(asked, vocabulary):
    """`vocabulary` is a tokenizer, or the argument of `tokenizer`."""
    ours = tokenizer(vocabulary) if isinstance(vocabulary, bool) else vocabulary
    made = pytest.importorskip("llguidance").LLMatcher(_trie(ours), asked.grammar, log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def admits(asked, vocabulary, text):
    ours = tokenizer(vocabulary) if isinstance(vocabulary, bool) else vocabulary
    running, tokens = matcher(asked, ours), ours.encode(text, special=True)
    return all(running.consume_token(token) for token in tokens) and running.is_accepting()


def wander(asked, markers, seed):
    """Random output that the grammar admits, or None if it grows long."""
    running, rng, tokens = matcher(asked, markers), random.Random(seed), []
    while len(tokens) < 600:
        if running.is_accepting() and (running.is_stopped() or rng.random() < 0.5):
            return tokenizer(markers).decode(tokens)
        allowed = [token for token, on in enumerate(running.compute_logit_bias()) if on]
        closing = [token for token in allowed if token > 258 or chr(token) in '"]},\n']
        tokens.append(rng.choice(closing if closing and rng.random() < 0.4 else allowed))
        assert running.consume_token(tokens[-1]), running.get_error()
    return None
