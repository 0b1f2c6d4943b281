"""Processor time and peak memory of jobs at a usual size and at ten times that. Linux only.

python tests/benchmarks/scaling.py
"""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import cuca
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from tiny_models import ids

# So small a model leaves cuca's own work to be seen.
SMALL = {"width": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "head": 32, "layers": 1}
SHAPE = replace(SHAPES["tiny-llama"], **SMALL, context=32768, type="Q8_0")
VOCABULARY = 26_000


def load(folder, vocabulary=512, **fields):
    return cuca.load(folder / f"{vocabulary}.gguf", threads=1, **fields)


def characters_of_a_message(folder, count):
    model, text = load(folder), "w12 w3 <s>" * (count // 10)
    return lambda: model.chat_tokens(text)


def tokens_of_a_prompt(folder, count):
    model, prompt = load(folder, context_length=count + 1), ids(count)
    return lambda: model.complete(prompt, max_tokens=1)


def tokens_of_a_cached_prompt(folder, count):
    ask = tokens_of_a_prompt(folder, count)
    ask()
    return lambda: [ask() for _ in range(100)]


def vocabulary_to_load(folder, count):
    return lambda: load(folder, count).chat("w1", max_tokens=1)


def vocabulary_to_sample(folder, count):
    model, options = load(folder, count), {"top_k": 0, "logprobs": 5, "repetition_penalty": 1.1}
    return lambda: model.complete([1], max_tokens=50, ignore_eos=True, seed=1, **options)


def vocabulary_to_constrain(folder, count):
    model = load(folder, count)
    return lambda: model.complete([1], max_tokens=20, regex="[w0-9 ]{900}", seed=1)


def requests_in_chat_many(folder, count):
    model, questions = load(folder), (f"w{i % 200} w{i // 200}" for i in range(count))
    return lambda: sum(1 for _ in model.chat_many(questions, max_tokens=2))


def requests_at_once(folder, count):
    async def main():
        async with await cuca.LocalModel.load(folder / "512.gguf", threads=1) as model:
            prompts = ([3 + i % 500, 3 + i // 500] for i in range(count))
            await asyncio.gather(*(model.complete(prompt, max_tokens=2) for prompt in prompts))

    return lambda: asyncio.run(main())


JOBS = {
    characters_of_a_message: 100_000,
    tokens_of_a_prompt: 2000,
    tokens_of_a_cached_prompt: 2000,
    vocabulary_to_load: VOCABULARY,
    vocabulary_to_sample: VOCABULARY,
    vocabulary_to_constrain: VOCABULARY,
    requests_in_chat_many: 1000,
    requests_at_once: 1000,
}


def mebibytes(field):
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1024


def measure(job, folder, count):
    work = job(folder, count)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    resident, start = mebibytes("VmRSS:"), time.process_time()
    work()
    return f"{time.process_time() - start:.2f} s, {mebibytes('VmHWM:') - resident:.0f} MiB"


if __name__ == "__main__":
    fresh = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with fresh, tempfile.TemporaryDirectory() as name:
        for size in (512, VOCABULARY, 10 * VOCABULARY):
            synthetic.write(replace(SHAPE, vocab=size), Path(name, f"{size}.gguf"))
        for job, usual in JOBS.items():
            figures = [fresh.apply(measure, (job, Path(name), n)) for n in (usual, 10 * usual)]
            print(f"{usual:,} {job.__name__.replace('_', ' ')}", *figures, sep=" | ", flush=True)
