"""Models that reference.npz lacks, and the recording of llama.cpp's logits for them.

    python tests/variants.py PATH/TO/libllama.so    # rewrites variants.npz

The present record is from llama.cpp b9222, on the CPU, with the weights stored as F32.
"""

import ctypes
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from cuca import Tokenizer
from cuca.verify import synthetic
from cuca.verify.shapes import DELTA_NET, SHAPES, YARN, Shape, gemma4

RECORD = Path(__file__).with_suffix(".npz")
TOKENS = [1, *(3 + np.random.PCG64(5).random_raw(99) % 250).tolist()]
ROWS = [0, 1, 17, 31, 32, 33, 64, 65, 80, 99]
CONTEXT = 512


def variant(name, keys=(), **fields):
    shape = SHAPES[f"tiny-{name}"]
    return replace(shape, **{"vocab": 263, **fields}, keys={**shape.keys, **dict(keys)})


DEEP = {"width": 64, "ffn": 32, "heads": 2, "kv_heads": 1, "head": 64}
VARIANTS: dict[str, Shape] = {
    "mistral3": variant("mistral3"),
    "mixtral": variant("mixtral"),
    "IQ1_M": variant("llama", type="IQ1_M"),
    "llama-576": variant("llama", width=576, ffn=608, heads=9, kv_heads=3, type="Q5_0"),
    "llama-linear-rope": variant("llama", {"rope.scale_linear": 4.0}, ffn=250),
    "qwen2-896": variant("qwen2", width=896, ffn=160, heads=14, layers=2, type="Q8_0"),
    "qwen3moe-60": variant("qwen3moe", {"expert_used_count": 4}, ffn=96, experts=60, head=80),
    "olmo3": variant("olmo2", {"attention.sliding_window": 16, **YARN}),
    "granite-no-rope": variant("granite", {"rope.scaling.finetuned": False}),
    "gemma2-27b": variant("gemma2", layers=46, **DEEP),
    "gemma3-27b": variant("gemma3", layers=62, **DEEP),
    "gemma3-pattern": variant("gemma3", {"attention.sliding_window_pattern": 2}),
    "gemma4-e4b": variant("gemma4", gemma4(9, 3, 3, 128, 24, 32, 4.0), layers=9, kv_heads=2),
    "qwen35-6-heads": variant(
        "qwen35",
        {**DELTA_NET, "ssm.state_size": 32, "ssm.time_step_rank": 6, "ssm.inner_size": 192},
    ),
}

POOLED: dict[str, Shape] = {
    "mean": variant("qwen3", {"pooling_type": 1}),
    "last": variant("qwen3", {"pooling_type": 3}),
    "rank": variant("qwen3", {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}),
}
QUERY, DOCUMENT = "Which way is north?", "The needle of a compass points that way."


class Opaque(ctypes.Structure):
    """Room for any of llama.cpp's parameter structs, which are passed by value."""

    _fields_ = (("words", ctypes.c_uint32 * 256),)


def llama_cpp_rows(library, path, shape, adapter=None):
    """The logits of `TOKENS`, or what a model with pooling makes of the query and the document."""

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    def handle(name, *arguments):
        pointer = call(name, ctypes.c_void_p, *arguments)
        assert pointer, f"llama_{name} failed"
        return ctypes.c_void_p(pointer)

    model = handle("model_load_from_file", bytes(path), call("model_default_params", Opaque))
    parameters = call("context_default_params", Opaque)
    parameters.words[0], parameters.words[5], parameters.words[6] = CONTEXT, 1, 1  # and threads
    context, floats = handle("init_from_model", model, parameters), ctypes.POINTER(ctypes.c_float)
    if adapter:
        lora, scale = handle("adapter_lora_init", model, bytes(adapter)), ctypes.c_float(1)
        arguments = context, ctypes.byref(lora), ctypes.c_size_t(1), ctypes.byref(scale)
        assert call("set_adapters_lora", ctypes.c_int, *arguments) == 0

    def decode(*tokens):
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = call("batch_get_one", Opaque, ids, len(tokens))
        assert call("decode", ctypes.c_int, context, batch) == 0

    if pooling := shape.keys.get("pooling_type"):
        encode = Tokenizer.from_gguf(path).encode
        call("set_embeddings", None, context, True)
        decode(1, *encode(QUERY) * (pooling == 4), *encode(DOCUMENT))
        rows = call("get_embeddings_seq", floats, context, 0)[: 1 if pooling == 4 else shape.width]
    else:
        rows = []
        for position, token in enumerate(TOKENS):
            decode(token)
            rows += [call("get_logits", floats, context)[: shape.vocab]] * (position in ROWS)
    call("free", None, context)
    call("model_free", None, model)
    return np.array(rows, np.float16)


if __name__ == "__main__":
    llama = ctypes.CDLL(sys.argv[1])
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        record = {
            name: llama_cpp_rows(llama, synthetic.write(shape, file, dequantized=True), shape)
            for name, shape in (VARIANTS | POOLED).items()
        }
    np.savez_compressed(RECORD, **record)
