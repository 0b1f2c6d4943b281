"""Passages a second through all-MiniLM-L6-v2, tokenizing included, in cuca or in its peers.

python tests/benchmarks/embedding_rate.py cuca [--device cuda]
python tests/benchmarks/embedding_rate.py transformers [--device cuda]   # and sentence-transformers

The passages have 20 to 256 tokens. The peers run in float32 on the CPU and in float16 on a GPU, at
each of the batch sizes, and plain transformers gets its passages sorted by length.
"""

import argparse
import json
import random
import statistics
import time
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"


def passages(count):
    """Each word is one token, and the model adds two."""
    tokenizer = json.loads(Path(hf_hub_download(SOURCE, "tokenizer.json")).read_bytes())
    words = [word for word in tokenizer["model"]["vocab"] if word.isascii() and word.isalpha()]
    draw = random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(18, 254))) for _ in range(count)]


def with_cuca(args):
    import cuca

    yield "cuca", cuca.load(SOURCE, device=args.device, quantize="f16", threads=args.threads).embed


def with_transformers(args):
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModel, AutoTokenizer

    torch.set_num_threads(args.threads or torch.get_num_threads())
    dtype = torch.float32 if args.device == "cpu" else torch.float16
    whole = SentenceTransformer(SOURCE, device=args.device).to(dtype)
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    model = AutoModel.from_pretrained(SOURCE, dtype=dtype).to(args.device)

    @torch.inference_mode()
    def plain(texts, batch_size):
        texts, rows = sorted(texts, key=len), []
        for first in range(0, len(texts), batch_size):
            batch = tokenizer(texts[first : first + batch_size], padding=True, return_tensors="pt")
            batch = batch.to(args.device)
            sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            rows.append(torch.nn.functional.normalize(sums.float()))
        return torch.cat(rows).cpu()

    for size in args.batch_sizes:
        yield f"sentence-transformers, batches of {size}", partial(whole.encode, batch_size=size)
        yield f"transformers, batches of {size}", partial(plain, batch_size=size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["cuca", "transformers"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--passages", type=int, default=10_000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    texts = passages(args.passages)
    for name, embed in (with_cuca if args.engine == "cuca" else with_transformers)(args):
        embed(texts[: len(texts) // 8])
        times = []
        for _ in range(args.runs):
            start = time.perf_counter()
            assert len(embed(texts)) == len(texts)
            times.append(time.perf_counter() - start)
        print(f"{name}: {len(texts) / statistics.median(times):,.0f} passages/s", flush=True)


if __name__ == "__main__":
    main()
