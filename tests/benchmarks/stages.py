"""Stages on a local Ray cluster, beside one process: replies, memory, rates and a hop's cost.

    python tests/benchmarks/stages.py MODEL --threads 4 --stages 1 2 3

0 stages is one process, without Ray. On Linux each worker is held to `threads` processors of its
own, and the rates mean something only if those are idle. All the models stay loaded and take
turns, so that a busy host slows each alike. A hop is what a token of a tiny model, whose arithmetic
takes next to nothing, gains in time with each further stage.
"""

import argparse
import json
import operator
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import ray

import cuca
import cuca.ray
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES

PLAIN = {"ignore_eos": True, "cache": False}
WORK = ["1:4096:1", "1:1:64", "16:1:64", "16:128:64", "32:1:64"]


def load(config, stages):
    return cuca.ray.load(config, stages=stages) if stages else cuca.load(config)


def workers():
    actors = ray._private.state.actors().values()
    return {actor["Pid"] for actor in actors if actor["State"] == "ALIVE"}


def hold_workers(pids, threads):
    """Gives each its own processors: one of every core before any core's second."""

    def place(cpu):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text().replace("-", ",").strip().split(",")[0] != str(cpu), cpu

    free = sorted(os.sched_getaffinity(0), key=place)
    held = [free[at * threads :][:threads] or free for at in range(len(pids))]
    for pid, cpus in zip(pids, held, strict=True):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
    return held


def workers_mib(pids):
    """Each worker's resident memory: in all, and of the model's file."""
    for pid in pids:
        total = of_file = 0
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            if not line.split()[0].endswith(":"):
                is_model = line.endswith(".gguf")
            elif line.startswith("Rss:"):
                total += int(line.split()[1])
                of_file += is_model * int(line.split()[1])
        yield {"resident": total >> 10, "of_the_file": of_file >> 10}


def rate(model, sequences, prompt_tokens, reply_tokens):
    """Tokens a second, read and written, from the first request to the last reply's end."""
    choices = random.Random(0).choices
    prompts = [choices(range(3, 300), k=prompt_tokens) for _ in range(sequences)]
    began = time.perf_counter()
    with ExitStack() as running:
        streams = [model.complete_stream(p, max_tokens=reply_tokens, **PLAIN) for p in prompts]
        for stream in [running.enter_context(stream) for stream in streams]:
            list(stream)
    return sequences * (prompt_tokens + reply_tokens - 1) / (time.perf_counter() - began)


def computed_s(pid):
    """How long the thread that leads a worker's steps has run."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # Ray's come and go
            name, _, fields = (thread / "stat").read_text().rpartition(")")
            if name.endswith("cuca-runner"):
                return sum(map(int, fields.split()[11:13])) / os.sysconf("SC_CLK_TCK")
    raise LookupError(f"worker {pid} has no stage")


def compare(models, work, rounds):
    """Each round's rates, the median of their multiples of the first model's, and the share of
    the time in which each worker computed."""
    rates, busy = {stages: [] for stages in models}, {}
    for number in range(rounds):
        for stages, (model, pids) in list(models.items())[:: -1 if number % 2 else 1]:
            before, began = {pid: computed_s(pid) for pid in pids}, time.perf_counter()
            rates[stages].append(round(rate(model, *map(int, work.split(":"))), 1))
            spent = time.perf_counter() - began
            busy[stages] = [round((computed_s(pid) - before[pid]) / spent, 2) for pid in pids]
    first, *later = rates.values()
    times = [round(statistics.median(map(operator.truediv, own, first)), 2) for own in later]
    return {"work": work, "rates": rates, "times_the_first": times, "busy": busy}


def token_ms(model):
    replies = [model.complete([3], max_tokens=21, **PLAIN) for _ in range(25)]
    each = [reply.timings.decode_s / 20 * 1000 for reply in replies]
    return {"median": round(statistics.median(each), 3), "least": round(min(each), 3)}


def report(**figures):
    print(json.dumps(figures), flush=True)


def time_model(asked):
    most = max(int(work.split(":")[0]) for work in asked.work)
    config = cuca.LocalModelConfig(
        asked.model, device="cpu", threads=asked.threads, max_sequences=most
    )
    with ExitStack() as loaded:
        models, expected = {}, None
        for stages in asked.stages:
            others = workers()
            model = loaded.enter_context(load(config, stages))
            own = sorted(workers() - others)
            models[stages] = model, own
            held = hold_workers(own, asked.threads)
            tokens = model.complete([*range(3, 20)], seed=1, max_tokens=8, **PLAIN).tokens
            expected = expected or tokens
            report(
                stages=stages,
                processors=held,
                same_reply=tokens == expected,
                layers=[part.layers for part in model.placement.parts],
                weights_mib=[part.weights_bytes >> 20 for part in model.placement.parts],
                workers_mib=list(workers_mib(own)),
            )
        for work in asked.work:
            report(**compare(models, work, asked.rounds))


def time_hops(counts):
    small = {"width": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "head": 32}
    shape = replace(SHAPES["tiny-llama"], **small, layers=max(counts))
    with tempfile.TemporaryDirectory() as folder:
        path = synthetic.write(shape, Path(folder, "tiny.gguf"))
        for stages in counts:
            with load(cuca.LocalModelConfig(path, device="cpu", threads=1), stages) as model:
                report(stages=stages, tiny_token_ms=token_ms(model))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=4, help="for each worker")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--work", nargs="+", default=WORK, metavar="SEQUENCES:PROMPT:REPLY")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    with cuca.ray.local_cluster(num_cpus=asked.threads * sum(asked.stages)):
        time_model(asked)
        time_hops(asked.stages)


if __name__ == "__main__":
    main()
