"""One GPU beside a split by layer and by row: rates, the cost of a sum, and a trace.

    python tests/benchmarks/splits.py MODEL --devices cuda:0 cuda:1
    python tests/benchmarks/splits.py MODEL --cases part-of-2 part-of-8
    python tests/benchmarks/splits.py MODEL --cases layer row --trace FOLDER

`part-of-N` runs only the main GPU's part of a split by row over N. Its sums have one term, so its
text is nonsense; but its time is that of such a split, less the transfers. A trace needs CUDA and
PyTorch, whose profiler sees every kernel of the process, and is written in Chrome's format.
"""

import argparse
import json
import random
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

import cuca
from cuca.placement import planner

PLAIN = {"ignore_eos": True, "cache": False, "temperature": 0}


def load(path, case, devices, context):
    fields = {"context_length": context, "max_sequences": 16}
    if case == "one":
        return cuca.load(path, device=devices[0], **fields)
    if case in ("layer", "row"):
        return cuca.load(path, device=devices, split_mode=case, **fields)
    count, by_row = int(case.removeprefix("part-of-")), planner.by_row
    with mock.patch.object(planner, "by_row", lambda *given: by_row(*given)[-1:]):
        return cuca.load(path, device=devices[:1] * count, split_mode="row", **fields)


def read(model, tokens):
    """Tokens a second."""
    prompt = random.Random(0).choices(range(3, 300), k=tokens)
    return tokens / model.complete(prompt, max_tokens=1, **PLAIN).timings.prompt_s


def decode(model, count, tokens):
    """Tokens a second."""
    began = time.perf_counter()
    with ExitStack() as running:
        streams = [model.complete_stream([3 + n], max_tokens=tokens, **PLAIN) for n in range(count)]
        for stream in [running.enter_context(stream) for stream in streams]:
            list(stream)
    return count * tokens / (time.perf_counter() - began)


def trace(work, path):
    """How long the two busiest streams run kernels, each and at once, and a picture of when."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    profiler.export_chrome_trace(str(path))
    streams = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        if event.get("cat") == "kernel":
            streams[event["args"]["stream"]].append((event["ts"], event["ts"] + event["dur"]))
    busiest = [np.array(it) for it in sorted(streams.values(), key=len)[-2:]]
    start, end = np.concatenate(busiest).min(), np.concatenate(busiest).max()
    busy = np.zeros((2, int(end - start) + 1), bool)  # for each microsecond
    for row, kernels in zip(busy, sorted(busiest, key=np.min), strict=True):
        for first, last in (kernels - start).round().astype(int):
            row[first:last] = True
    for row in busy:
        print("".join(" .:#"[round(3 * it.mean())] for it in np.array_split(row, 96)) + "|")
    times = {"span": busy.shape[1], "first": busy[0].sum(), "second": busy[1].sum()}
    times["both"] = busy.all(axis=0).sum()
    return {f"{name}_ms": round(float(time) / 1000, 1) for name, time in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--devices", nargs="+", default=["cuda:0", "cuda:0"])
    parser.add_argument("--cases", nargs="+", default=["one", "layer", "row"])
    parser.add_argument("--prompt", type=int, default=8192, help="tokens")
    parser.add_argument("--reply", type=int, default=128, help="tokens")
    parser.add_argument("--trace", type=Path, help="a folder")
    asked = parser.parse_args()
    for case in asked.cases:
        began = time.perf_counter()
        with load(asked.model, case, asked.devices, asked.prompt + 64) as model:
            row = {"case": case, "load_s": round(time.perf_counter() - began, 1)}
            works = {
                "prompt": lambda: read(model, asked.prompt),
                "decode_1": lambda: decode(model, 1, asked.reply),
                "decode_16": lambda: decode(model, 16, asked.reply),
            }
            for name, work in works.items():
                row[name] = round(max(work() for _ in range(1 if asked.trace else 2)), 1)
            print(json.dumps(row), flush=True)
            for name in ("prompt", "decode_16") if asked.trace else ():
                times = trace(works[name], asked.trace / f"{case}-{name}.json")
                print(json.dumps({"case": case, "trace": name, **times}), flush=True)


if __name__ == "__main__":
    main()
