"""A synthetic model that has tools and thinking, and a server for it on loopback.

Its text is noise, so the tests make it say what they need with `regex` and `tool_choice`.
"""

import asyncio
import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cuca
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES

KEY = "sesame"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}\n{% endfor %}"
    "assistant:{% if enable_thinking %}<think>{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
ONLY_CITY = {**CITY, "additionalProperties": False}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
INFILL = "/infill"
HELLO = [{"role": "user", "content": "Hello"}]
_SMALL = {"width": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "head": 32, "layers": 1}
_KEYS = {**SHAPES["tiny-llama"].keys, "pooling_type": 3}
SHAPE = replace(SHAPES["tiny-llama"], **_SMALL, vocab=300, context=65536, type="F32", keys=_KEYS)


def write_model(folder, infill=False):
    markers = {"fim_pre": 297, "fim_suf": 298, "fim_mid": 299} if infill else {}
    return synthetic.write(SHAPE, folder / "tiny.gguf", special_tokens=markers)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class Answer(NamedTuple):
    status: int
    body: Any  # a dict, or a stream's list of events
    ignored: list[str]


def answer_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    if "event-stream" in response.headers["content-type"]:
        body = [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)$", text)]
    elif "ndjson" in response.headers["content-type"]:
        body = [json.loads(line) for line in text.splitlines()]
    else:
        body = json.loads(text)
    ignored = response.headers.get("x-cuca-ignored")
    return Answer(response.status, body, ignored.split(", ") if ignored else [])


@dataclass
class Server:
    port: int
    model: Any = None
    run: Any = None  # awaits a coroutine on the server's loop

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, **headers):
        """The connection, with the request sent. A header of None is left out."""
        headers = {"Authorization": f"Bearer {KEY}", **headers}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def post(self, path, body, **headers):
        return answer_on(self.send(path, body, **headers))

    def ok(self, path, body, **headers):
        answer = self.post(path, body, **headers)
        assert answer.status == 200, answer.body
        return answer.body

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text


@contextlib.contextmanager
def serving(path, wrap=lambda app: app, app_options=None, **fields):
    import uvicorn

    from cuca.server import create_app

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    fields = {"context_length": 512, "threads": 1, "chat_template": TEMPLATE, **fields}
    model = run(cuca.LocalModel.load(path, **fields))
    app = wrap(create_app(model, **{"api_key": KEY, **(app_options or {})}))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        done = asyncio.run_coroutine_threadsafe(server.serve([listener]), loop)
        try:
            eventually(lambda: server.started)
            yield Server(port, model, run)
        finally:
            server.should_exit = True
            done.result(60)
            run(model.close())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


@contextlib.contextmanager
def command(path, *flags, template=TEMPLATE, **popen):
    """`cuca serve` in a process of its own, whose stderr is left for the test to read."""
    line = [sys.executable, "-m", "cuca", "serve", *map(str, [path] if path else [])]
    line += ["--port", "0", "--device", "cpu"]
    line += ["--api-key", KEY, "-t", "1", *map(str, flags)]
    line += ["--chat-template", template] if template else []
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            yield Server(int(re.search(r"http://127\.0\.0\.1:(\d+)", ready)[1])), process
        finally:
            process.kill()


def batch_row(number, max_tokens=4):
    messages = [{"role": "user", "content": f"Row {number}: é\u2028😀"}]
    body = {"messages": messages, "max_tokens": max_tokens, "seed": number}
    return {
        "custom_id": f"row-{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }


def batch_file(rows, **options):
    return "".join(
        json.dumps(batch_row(n, **options), ensure_ascii=False) + "\n" for n in range(rows)
    )


def read_results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(results):
    return {
        r["custom_id"]: r["response"]["body"]["choices"][0]["message"]["content"] for r in results
    }
