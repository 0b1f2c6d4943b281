"""Synthetic LoRA adapters, and the recording of llama.cpp's logits under them.

    python tests/lora.py PATH/TO/libllama.so    # rewrites lora.npz

The present record is from llama.cpp b9222, on the CPU.
"""

import ctypes
import math
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import variants
from cuca.verify import synthetic
from cuca.verify.tensors import Type, fill
from gguf_files import write_gguf

RECORD = Path(__file__).with_suffix(".npz")
LAYERS = r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_shexp)?|ssm_out)"

# A model, and the arguments of its adapter.
CASES = {
    "llama": (variants.variant("llama"), {}),
    "qwen2-ends": (variants.variant("qwen2"), {"targets": "token_embd|output", "alpha": 0.0}),
    "phi3-fused": (variants.variant("phi3"), {"rank": 3}),
    "gemma4": (variants.variant("gemma4"), {"rank": 40, "kind": "F32"}),
    "qwen35moe": (variants.variant("qwen35moe"), {}),
}


def tensors(shape, targets=LAYERS, rank=8, kind="F16", seed=1):
    found = {}
    for name, dims, _ in synthetic.tensors(shape):
        if re.fullmatch(rf"({targets})\.weight", name):
            *experts, rows, cols = dims
            a, b = (*experts, rank, cols), (*experts, rows, rank)
            if name == "token_embd.weight":
                a, b = (rows, rank), (cols, rank)
            for part, size in ((f"{name}.lora_a", a), (f"{name}.lora_b", b)):
                values = fill(part, size, "matrix", Type.F32, seed).view(np.float32) / math.e
                found[part] = values.astype(np.float16 if kind == "F16" else np.float32)
    return found


def write(path, shape, alpha=16.0, keys=(), change=lambda tensors: None, **arguments):
    """`change` edits its tensors."""
    keys = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
        **dict(keys),
    }
    change(found := tensors(shape, **arguments))
    return write_gguf(path, keys, found, shape.arch)


if __name__ == "__main__":
    llama, record = ctypes.CDLL(sys.argv[1]), {}
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        for name, (shape, arguments) in CASES.items():
            model = synthetic.write(shape, Path(folder, "model.gguf"))
            adapter = write(Path(folder, "adapter.gguf"), shape, **arguments)
            record[name] = variants.llama_cpp_rows(llama, model, shape, adapter)
    np.savez_compressed(RECORD, **record)
