"""Processor time and peak memory of requests at a usual size and at ten times that. Linux only.

python tests/benchmarks/request_cost.py
"""

import json
import multiprocessing
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from scaling import measure

from serving import CHAT, HELLO, TEMPLATE, serving, write_model

COUNT = "/v1/messages/count_tokens"  # all of a chat's work but the model's own
SHOWING_TOOLS = TEMPLATE.replace("tool.function.name", "tool | tojson")
WRITING = {"messages": HELLO, "max_tokens": 100, "ignore_eos": True, "seed": 1}


def schema(count):
    properties = {f"p{i}": {"type": "string", "description": "A value."} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def messages_of_200_characters(count):
    turns = [{"role": ("user", "assistant")[i % 2], "content": "w12 " * 50} for i in range(count)]
    return COUNT, {"messages": turns + HELLO}


def tools_of_10_parameters(count):
    tools = [{"name": f"t{i}", "input_schema": schema(10)} for i in range(count)]
    return COUNT, {"messages": HELLO, "tools": tools}


def properties_in_a_schema(count):
    return CHAT, {"messages": HELLO, "max_tokens": 1, "json_schema": schema(count)}


def stop_strings(count):
    return CHAT, WRITING | {"stop": [f"zq{i}" for i in range(count)]}


def choices(count):
    return CHAT, WRITING | {"n": count}


def tokens_with_20_alternatives(count):
    return CHAT, WRITING | {"max_tokens": count, "logprobs": True, "top_logprobs": 20}


def texts_to_embed(count):
    return "/v1/embeddings", {"input": ["w12 " * 25] * count}


REQUESTS = {
    messages_of_200_characters: 400,
    tools_of_10_parameters: 50,
    properties_in_a_schema: 50,
    stop_strings: 16,
    choices: 8,
    tokens_with_20_alternatives: 500,
    texts_to_embed: 100,
}


def asking(request, server, count):
    server.ok(*request(1))  # imports, and what is built once
    route, body = request(count)
    data = json.dumps(body).encode()

    def ask():
        with closing(server.send(route, data)) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            while response.read(1 << 16):
                pass

    return ask


def cost(request, path, count):
    with serving(path, context_length=8192, chat_template=SHOWING_TOOLS) as server:
        return measure(partial(asking, request), server, count)


if __name__ == "__main__":
    fresh = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with fresh, tempfile.TemporaryDirectory() as name:
        path = write_model(Path(name))
        for request, usual in REQUESTS.items():
            figures = [fresh.apply(cost, (request, path, n)) for n in (usual, 10 * usual)]
            print(
                f"{usual:,} {request.__name__.replace('_', ' ')}", *figures, sep=" | ", flush=True
            )
