"""A tool loop: python examples/tools.py [MODEL]

SmolLM2-135M has no tools, so it is lent a template that has, shown a round, and made to begin with
a call. A model that was trained for tools, such as qwen3-0.6b-q8_0, needs none of that.
"""

import os
import sys
from typing import Literal

import cuca

TEMPLATE = """\
<|im_start|>system
Your tools: {% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}<|im_end|>
{% for message in messages %}
<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant

"""
SHOWN = [
    {"role": "user", "content": "How warm is it in Rome?"},
    {"role": "assistant", "tool_calls": [{"name": "temperature", "arguments": {"city": "Rome"}}]},
    {"role": "tool", "content": "24 degrees"},
    {"role": "assistant", "content": "It is 24 degrees in Rome."},
]
LENT = len(sys.argv) < 2
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct" if LENT else sys.argv[1]


def temperature(city: Literal["Oslo", "Lima", "Cairo"]) -> str:
    """Gives the temperature in a city.

    Args:
        city: Where to measure.
    """
    degrees = {"Oslo": -4, "Lima": 19, "Cairo": 31}[city]
    return f"{degrees} degrees"


tools = {"temperature": temperature}
device = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu"
with cuca.load(SOURCE, device=device, chat_template=TEMPLATE if LENT else None) as model:
    history = [*(SHOWN if LENT else []), {"role": "user", "content": "How warm is it in Lima?"}]
    for turn in range(5):
        reply = model.chat(
            history,
            tools=list(tools.values()),
            tool_choice=(temperature if turn == 0 else "none") if LENT else "auto",
            temperature=0,
            max_tokens=60,
        )
        history.append(reply.message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = tools[call.name](**call.arguments)
            print(f"{call.name}({call.arguments}) -> {result}")
            history.append(call.result(result))
    print(reply.text)
