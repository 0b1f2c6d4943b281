"""Small GGUF files for the tests of the reader and the tokenizers."""

import gguf
import numpy as np


def write_gguf(path, keys=None, tensors=None, architecture="llama", **options):
    """`tensors` maps a name to an array, or to (rows of bytes, format)."""
    out = gguf.GGUFWriter(path, architecture, **options)
    add = {
        bool: out.add_bool,
        int: out.add_uint32,
        float: out.add_float32,
        str: out.add_string,
        list: out.add_array,
    }
    for key, value in (keys or {}).items():
        if key == "general.alignment":
            out.add_custom_alignment(value)
        else:
            add[type(value)](key, value)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        out.add_tensor(name, data, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def some_tensors(count=3):
    return {f"t{i}": np.arange(64, dtype=np.float32).reshape(2, 32) + i for i in range(count)}
