"""Stages on a local Ray cluster, beside one process: replies, memory, rates and a hop's cost.

    python tests/benchmarks/stages.py MODEL --threads 4 --stages 1 2 3

The rates mean something only with `threads` idle cores for each stage. A hop is what a token of a
tiny model, whose arithmetic takes next to nothing, gains in time with each further stage.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import ray

import cuca
import cuca.ray
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES

PLAIN = {"ignore_eos": True, "cache": False}


def workers_mib():
    """Each worker's resident memory (Linux): in all, and of the model's file."""
    actors = ray._private.state.actors().values()
    for pid in [actor["Pid"] for actor in actors if actor["State"] == "ALIVE"]:
        total = of_file = 0
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            if not line.split()[0].endswith(":"):
                is_model = line.endswith(".gguf")
            elif line.startswith("Rss:"):
                total += int(line.split()[1])
                of_file += is_model * int(line.split()[1])
        yield {"resident": total >> 10, "of_the_file": of_file >> 10}


def rates(model, prompt_tokens, reply_tokens):
    """Tokens a second."""
    prompt = random.Random(0).choices(range(3, 300), k=prompt_tokens)
    prompt_s = model.complete(prompt, max_tokens=1, **PLAIN).timings.prompt_s
    figures = {"prompt": round(prompt_tokens / prompt_s, 1)}
    for count in (1, 16):
        began = time.perf_counter()
        options = {"max_tokens": reply_tokens, **PLAIN}
        with ExitStack() as running:
            streams = [model.complete_stream([3 + n], **options) for n in range(count)]
            for stream in [running.enter_context(stream) for stream in streams]:
                list(stream)
        figures[f"decode_{count}"] = round(count * reply_tokens / (time.perf_counter() - began), 1)
    return figures


def token_ms(model):
    replies = [model.complete([3], max_tokens=21, **PLAIN) for _ in range(25)]
    each = [reply.timings.decode_s / 20 * 1000 for reply in replies]
    return {"median": round(statistics.median(each), 3), "least": round(min(each), 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=4, help="for each worker")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--prompt", type=int, default=4096, help="tokens")
    parser.add_argument("--reply", type=int, default=128, help="tokens")
    asked = parser.parse_args()
    config = cuca.LocalModelConfig(asked.model, threads=asked.threads)
    small = {"width": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "head": 32}
    shape = replace(SHAPES["tiny-llama"], **small, layers=max(asked.stages))
    cluster = cuca.ray.local_cluster(num_cpus=asked.threads * max(asked.stages))
    with tempfile.TemporaryDirectory() as folder, cluster:
        tiny = cuca.LocalModelConfig(synthetic.write(shape, Path(folder, "tiny.gguf")), threads=1)
        expected = None
        for stages in [None, *asked.stages]:

            def load(config, stages=stages):
                return cuca.ray.load(config, stages=stages) if stages else cuca.load(config)

            with load(config) as model:
                tokens = model.chat("Why is the sky blue?", seed=1, max_tokens=48).tokens
                expected = expected or tokens
                row = {"stages": stages, "same_reply": tokens == expected}
                row["weights_mib"] = [part.weights_bytes >> 20 for part in model.placement.parts]
                row["workers_mib"] = list(workers_mib())
                row |= rates(model, asked.prompt, asked.reply)
            with load(tiny) as model:
                print(json.dumps(row | {"tiny_token_ms": token_ms(model)}), flush=True)


if __name__ == "__main__":
    main()
