"""Ollama's own client, on one port that serves SmolLM2 and e5-small-v2."""

import os
from typing import Literal

import numpy as np
import pydantic
import pytest

from serving import KEY, command

ollama = pytest.importorskip("ollama")
pytestmark = pytest.mark.skipif(
    not os.environ.get("CUCA_LIVE_MODELS"), reason="set CUCA_LIVE_MODELS to run real models"
)

CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "intfloat/e5-small-v2"
GREEDY = {"temperature": 0, "num_predict": 40}
# SmolLM2's own template has no tools, so a second name lends it one.
SETTINGS = f"""
[models.lent]
source = "{CHAT}"
chat_template = '''
<|im_start|>system
Your tools: {{% for tool in tools or [] %}}{{{{ tool.function.name }}}} {{% endfor %}}<|im_end|>
{{% for m in messages %}}
<|im_start|>{{{{ 'user' if m.role == 'tool' else m.role }}}}
{{{{ m.content }}}}{{% for call in m.tool_calls %}}<tool_call>
{{{{ call.function | tojson }}}}
</tool_call>{{% endfor %}}<|im_end|>
{{% endfor %}}
<|im_start|>assistant

'''
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    (file := tmp_path_factory.mktemp("settings") / "models.toml").write_text(SETTINGS)
    with (
        command(CHAT, EMBEDDER, "--config", file, template=None) as (server, _),
        ollama.Client(server.url, headers={"Authorization": f"Bearer {KEY}"}) as made,
    ):
        yield made


def user(text):
    return [{"role": "user", "content": text}]


def test_it_lists_and_shows(client):
    assert [model.model for model in client.list().models] == [CHAT, EMBEDDER, "lent"]
    assert client.show(CHAT).details.parameter_size == "134.5M"
    able = [client.show(name).capabilities for name in (CHAT, EMBEDDER, "lent")]
    assert able == [["completion"], ["embedding"], ["completion", "tools"]]


def test_a_streamed_chat(client):
    parts = list(
        client.chat(CHAT, user("What is the capital of France?"), options=GREEDY, stream=True)
    )
    assert len(parts) > 3 and "Paris" in "".join(part.message.content for part in parts)


def test_a_schema(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Rome", "Paris", "Lima"]

    asked = user("What is the capital of France?")
    answer = client.chat(CHAT, asked, format=Capital.model_json_schema(), options=GREEDY)
    assert Capital.model_validate_json(answer.message.content).city == "Paris"


def test_a_round_of_tools(client):
    def temperature(city: str) -> str:
        """Gives the temperature in a city."""

    history = []
    for city, degrees in (("Rome", 24), ("Oslo", 3), ("Cairo", 31)):  # so small a model needs these
        call = {"function": {"name": "temperature", "arguments": {"city": city}}}
        history += [
            *user(f"How warm is it in {city}?"),
            {"role": "assistant", "tool_calls": [call]},
        ]
        history += [{"role": "tool", "content": f"{degrees} degrees"}]
        history += [{"role": "assistant", "content": f"It is {degrees} degrees in {city}."}]
    history += user("How warm is it in Paris?")
    parts = client.chat("lent", history, tools=[temperature], options=GREEDY, stream=True)
    (message,) = [part.message for part in parts if part.message.tool_calls]
    assert message.tool_calls[0].function.arguments == {"city": "Paris"}
    history += [message, {"role": "tool", "tool_name": "temperature", "content": "19 degrees"}]
    assert "19" in client.chat("lent", history, tools=[temperature], options=GREEDY).message.content


def test_embeddings(client):
    texts = [
        "query: how do plants eat?",
        "passage: Leaves make sugar from light.",
        "passage: Taxes.",
    ]
    query, near, far = np.array(client.embed(EMBEDDER, texts).embeddings)
    assert len(query) == 384 and query @ near > query @ far
    assert EMBEDDER in [model.model for model in client.ps().models]
