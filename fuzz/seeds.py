"""Writes the inputs that the Rust targets start from: python fuzz/seeds.py [CORPUS]."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cuca.graph import Graph
from cuca.verify.operations import CASES, Kit

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from gguf_files import write_gguf

TOKENS = {"<unk>": 2, "<s>": 3, "<|im_end|>": 3, "</think>": 4, "<0xC3>": 6, "x": 5}
TOKENS |= dict.fromkeys(["a", "b", "ab", "▁", "▁ab", "Ġ", "Ġab", "\n", "é"], 1)


def write_files(folder):
    for model, pre in ("llama", ""), ("gemma4", ""), ("gpt2", "llama3"), ("gpt2", "default"):
        tokenizer = {
            "model": model,
            "pre": pre or "none",
            "tokens": list(TOKENS),
            "token_type": list(TOKENS.values()),
            "scores": [-float(rank) for rank in range(len(TOKENS))],
            "merges": ["a b", "▁ ab", "Ġ ab"],
            "bos_token_id": 1,
            "add_bos_token": True,
        }
        keys = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
        write_gguf(folder / f"{model}-{pre}", {"general.name": "phi3", **keys})
    keys = {"general.alignment": 8, "general.type": "model", "split.count": 1, "split.no": 0}
    tensors = {"a": np.ones((2, 3), np.float32), "b": np.ones((1, 1, 5), np.float16)}
    write_gguf(folder / "tensors", {**keys, "split.tensors.count": 2}, tensors)


def write_graphs(folder):
    def describe(source, description, constants, _codebooks):
        for weight in description["weights"]:
            weight["bytes"] = len(source.raw(weight.pop("tensor")))
        return description | {"constants": [len(constant) // 4 for constant in constants]}

    for name, case in CASES.items():
        kit = Kit()
        graph = Graph.of(case.build(kit))
        description = graph.to_native(SimpleNamespace(Graph=describe), kit.source, kit.on_host)
        (folder / name).write_text(json.dumps(description, separators=(",", ":")))


if __name__ == "__main__":
    corpus = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("corpus")
    for target, write in ("gguf", write_files), ("graph", write_graphs):
        (corpus / target).mkdir(parents=True, exist_ok=True)
        write(corpus / target)
