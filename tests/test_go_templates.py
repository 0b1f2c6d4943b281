"""Ollama's Go templates, rewritten as Jinja."""

import pytest

import cuca
from cuca.chat import ChatFormat, ChatOptions
from cuca.chat.template import Template
from cuca.sources.go_template import as_jinja
from serving import CITY, HELLO, write_model

SAID = [("system", "S"), ("user", "a"), ("user", "{{ b }}"), ("assistant", "c"), ("user", "d")]
CHAT = [{"role": role, "content": text} for role, text in SAID]
WITH_TOOLS = """
{{- if .Tools }}<tools>{{ range .Tools }}{{ .Function }}{{ end }}</tools>{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
[{{ .Role }}]
{{ if and $last .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}
{{- if and $last (ne .Role "assistant") }}[assistant]
{{ if and $.IsThinkSet (not $.Think) }}<think></think>{{ end }}{{ end }}
{{- end }}"""


@pytest.mark.parametrize(
    ("go", "prompt"),
    [
        ("{{ .System }}{{ range .Messages }}|{{ .Content }}{{ end }}", "S|S|a\n\n{{ b }}|c|d"),
        ('é"\\ {%\n {{- /* .Messages }} */ -}} \n{{ `}}` }}{{ "\\n" }} ', 'é"\\ {%}}\n '),
        (
            '{{ range $i, $m := .Messages }}{{ if eq $m.Role "system" "tool" }}{{ continue }}'
            "{{ else if lt $i 2 }}{{ $i }}{{ else }}{{ (index $.Messages $i).Role }}{{ end }}"
            "{{ end }}",
            "1assistantuser",
        ),
        (
            '{{ $s := "" }}{{ range .Messages }}{{ $s = printf "%s-%v" $s (len .Role) }}'
            "{{ $s := 0 }}{{ end }}{{ $s | json }}{{ with .System }}{{ . }}{{ end }}"
            "{{ with .Tools }}x{{ else }}{{ .System }}{{ end }}",
            '"-6-4-9-4"SS',
        ),
        (
            "{{ if .System }}({{ .System }}){{ end }}Q:{{ .Prompt }} A:{{ .Response }}.",
            "(S)Q:a\n\n{{ b }} A:c.Q:d A:",
        ),
        ("<{{ .Prompt }}>", "<a\n\n{{ b }}>c<d>"),
    ],
)
def test_it_renders_as_in_go(go, prompt):
    assert Template(as_jinja(go)).render({"messages": CHAT, "tools": None}) == prompt


@pytest.mark.parametrize(
    "go", ["{{ if .System }}", "{{ end }}", "{{ .Prompt", "{{ $x }}", "{{ js 1 }}", "{{ (1 }}"]
)
def test_what_is_not_understood_is_refused(go):
    with pytest.raises(ValueError):
        as_jinja(go)


def test_its_calls_and_thinking_are_found(tmp_path):
    tokenizer = cuca.Tokenizer.from_gguf(write_model(tmp_path))
    format = ChatFormat(tokenizer, as_jinja(WITH_TOOLS))
    able = format.capabilities
    assert able.tools and able.reasoning and able.can_disable_thinking
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    text = tokenizer.decode(format.chat(HELLO, ChatOptions(tools=tools, thinking=True)).tokens)
    assert '<tools>{"name":"weather"' in text and text.endswith("[user]\nHello[assistant]\n")
