"""Every template in a folder: its calls parse back, fit its grammar, and no history loses a part.

CUCA_TEST_TEMPLATES names a folder of `.jinja` files, such as llama.cpp's models/templates.
"""

import functools
import os
import random
import re
import tempfile
from pathlib import Path

import pytest

from chat_families import TEMPLATES, admits, vocabulary_keys
from cuca import TemplateError, Tokenizer
from cuca.chat import ChatFormat, ChatOptions
from gguf_files import write_gguf


def made_up(call, before="", after="", between=""):
    """A template of our own, which writes `call` for each function `f`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}"
        "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


EACH = "{% for k, v in f.arguments.items() %}"
SOURCES = {
    "objects": made_up(
        '{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}', "<|do|>[", "]", ", "
    ),
    "named": made_up("<|run|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|done|>"),
    "fenced": made_up(  # with arguments as text, and a list of its own that it changes
        "{% set ids = [] %}{% set _ = ids.append(c.id) %}"
        "<tool_call>{{ f.name + '\\n```json\\n' + f.arguments }}\n```</tool_call>",
        "<tool_calls>",
        "</tool_calls>",
    ),
    "tagged": made_up(
        '<use tool="{{ f.name }}">' + EACH + '<set key="{{ k }}">'
        "{{ v if v is string else v | tojson }}</set>{% endfor %}</use>"
    ),
    "python": made_up(
        "{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})",
        "<calls>",
        "</calls>",
        "; ",
    ),
}
FOLDER = Path(os.environ.get("CUCA_TEST_TEMPLATES", TEMPLATES))
SOURCES |= {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
# The vocabulary here is SentencePiece's, which reads `▁` as a space.
SOURCES = {name: source.replace("▁", "_") for name, source in SOURCES.items()}
pytestmark = pytest.mark.parametrize("name", SOURCES)

# What real files declare as the end of a turn, beside those that the tokenizer knows by name.
ENDS = [
    "<|END_OF_TURN_TOKEN|>",
    "<|message_sep|>",
    "<|eot|>",
    "[e~[",
    "<SPECIAL_12>",
    "<｜end_of_sentence｜>",
]
TEXT, NUMBER = {"type": "string", "description": "A"}, {"type": "integer", "description": "A"}
FIELDS = {
    "city": TEXT,
    "days": NUMBER,
    "hours": {"type": "array", "items": NUMBER, "description": "A"},
    "near": {"type": "object", "properties": {"road": TEXT}, "description": "A"},
    "warm": {"type": "boolean", "description": "A"},
}
PARAMETERS = {"type": "object", "properties": FIELDS, "required": ["city"]}
TOOLS = [{"name": "look_up", "description": "A", "parameters": PARAMETERS}]
GIVEN = {"city": "12 é, {x}", "days": 2, "hours": [1, 2], "near": {"road": "b"}, "warm": True}


@functools.cache
def loaded(name):
    """The template's format, with a vocabulary in which its tags are tokens."""
    source, keys = SOURCES[name], vocabulary_keys(markers=False)
    pattern = (
        r"<\|[\w:\"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|</?[\w:]*(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"
    )
    tags = sorted({*re.findall(pattern, source), *(end for end in ENDS if end in source)})
    keys["tokenizer.ggml.tokens"] += tags
    keys["tokenizer.ggml.token_type"] += [3] * len(tags)
    keys["tokenizer.ggml.scores"] += [0.0] * len(tags)
    for end in set(ENDS) & set(tags):
        keys["tokenizer.ggml.eot_token_id"] = keys["tokenizer.ggml.tokens"].index(end)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tokenizer = Tokenizer.from_gguf(write_gguf(Path(folder, "v.gguf"), keys))
    return ChatFormat(tokenizer, source), tokenizer


def render(name, messages, **options):
    chat, tokenizer = loaded(name)
    return tokenizer.decode(chat.chat(messages, ChatOptions(**options)).tokens)


def calling(*given, text=None):
    calls = [
        {"id": f"call0000{i}", "function": {"name": "look_up", "arguments": arguments}}
        for i, arguments in enumerate(given)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def needs_tools(name):
    if not loaded(name)[0].capabilities.tools:
        assert (FOLDER / f"{name}.jinja").exists()
        pytest.skip(f"{name} gets no tools")


def test_a_rendered_call_parses_back(name):
    needs_tools(name)
    chat, tokenizer = loaded(name)
    question = {"role": "user", "content": "Where?"}
    asked = chat.chat([question], ChatOptions(tools=TOOLS))
    result = {"role": "tool", "tool_call_id": "call00000", "content": "RESULT"}
    whole = render(name, [question, calling(GIVEN), result], tools=TOOLS)
    # The model's part runs from the prompt's end to the token that ends a reply, or to the result.
    before, turn = (
        text.rpartition("Where?")[2] for text in (tokenizer.decode(asked.tokens), whole)
    )
    shared = os.path.commonprefix([before, turn])  # noqa: RUF071
    turn = turn[len(shared if shared == before else re.sub(r"<[^>]*$", "", shared)) :]
    tokens = tokenizer.encode(turn.partition("RESULT")[0], special=True)
    end = next((i for i, token in enumerate(tokens) if token in asked.end_tokens), len(tokens))
    parser = asked.parser()
    parser.feed(tokenizer.decode(tokens[:end]))
    parser.finish()
    assert [(call.name, call.arguments) for call in parser.tool_calls] == [("look_up", GIVEN)]


def test_the_grammar_admits_a_call_as_the_template_writes_it(name):
    needs_tools(name)
    chat, tokenizer = loaded(name)
    asked = chat.chat("Where?", ChatOptions(tools=TOOLS, tool_choice="required"))
    syntax, frame = asked.shape.syntax, asked.shape.syntax.frame
    if getattr(frame.arguments, "quote", ""):
        pytest.skip("test_chat_grammars.py writes Gemma's")
    text = frame.written([{"name": "look_up", "arguments": {"warm": True, "city": "A"}}])
    if header := getattr(syntax, "call_header", "").format("look_up"):
        text = syntax.lead + header + (text if frame.start else text.removeprefix("look_up"))
    text = re.sub(r"\[CALL_ID\]\0", "", text).replace("\0", "id").replace("\1", "0")
    if asked.shape.starts_in_thought:
        text = "Hm." + syntax.thought.closer + syntax.thought.gap + text
    assert admits(asked, tokenizer, text)
    assert not admits(asked, tokenizer, text.replace("city", "town"))
    parser = asked.parser()
    parser.feed(text)
    parser.finish()
    assert [call.arguments for call in parser.tool_calls] == [{"warm": True, "city": "A"}]
    assert parser.text == ""


def random_history(rng):
    history, words = [], []

    def word():
        words.append(f"kept{len(words)}.")
        return words[-1]

    for _ in range(rng.randint(1, 6)):
        role = rng.choice(
            ["system", "developer", "user", "user", "assistant", "call", "call", "tool"]
        )
        if role != "call":
            history.append({"role": role, "content": word()})
            continue
        given = [rng.choice([dict, str])({"city": word()}) for _ in range(rng.randint(1, 2))]
        history.append(calling(*given, text=word() if rng.random() < 0.5 else None))
        for call in history[-1]["tool_calls"] if rng.random() < 0.9 else ():
            history.append({"role": "tool", "tool_call_id": call["id"], "content": word()})
    return history, words


def test_any_history_renders_whole(name):
    try:
        render(name, "Hello")
    except TemplateError:
        pytest.skip(f"{name} takes no plain question")
    rng, tools = random.Random(name), TOOLS if loaded(name)[0].capabilities.tools else None
    for _ in range(60):
        history, words = random_history(rng)
        roles = "".join(
            "cC"[bool(m["content"])] if "tool_calls" in m else m["role"][0] for m in history
        )
        try:
            text = render(name, history, tools=tools if rng.random() < 0.8 else None)
        except TemplateError as error:
            pytest.fail(f"{roles}: {error}")
        assert [word for word in words if word not in text] == [], roles


ADDRESS = {"properties": {"street": TEXT, "next": {"$ref": "#/$defs/A~1b"}}, "$anchor": "home"}
PET = [{"properties": {"kind": {"const": k}, f"{k}_age": NUMBER}} for k in ("cat", "dog")]
REAL_SCHEMAS = [
    ({"properties": {"to": {"anyOf": [{"$ref": "#home"}, {"type": "null"}]}}}, "street next"),
    ({"$ref": "#/$defs/A~1b"}, "street next"),
    ({"allOf": [{"$ref": "#/$defs/A~1b"}, {"properties": {"extra": True}}]}, "street extra"),
    ({"properties": {"pets": {"type": "array", "items": {"oneOf": PET}}}}, "cat_age dog_age"),
    ({"properties": {"level": {"enum": [1, "loud", None], "default": 1}}}, "level loud"),
    ({"properties": {"pair": {"type": ["array", "null"], "items": [TEXT, PET[0]]}}}, "cat_age"),
    ({"properties": {"far": {"$ref": "https://example.com/a"}, "never": False}}, "far"),
    (
        {"properties": {key: {"description": f"of_{key}"} for key in ("type", "items")}},
        "of_type of_items",
    ),
    ({}, "look_up"),
]


def test_every_parameter_of_a_real_schema_is_shown(name):
    needs_tools(name)
    for schema, words in REAL_SCHEMAS:
        parameters = schema and {**schema, "$defs": {"A/b": ADDRESS}}
        text = render(name, "Hello", tools=[{"name": "look_up", "parameters": parameters}])
        assert [word for word in words.split() if word not in text] == [], schema
