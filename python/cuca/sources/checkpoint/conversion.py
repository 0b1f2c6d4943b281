"""The plan of a conversion, from the checkpoint's headers alone, and the writing of it."""

from __future__ import annotations

import math
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format

from cuca.errors import ModelFileError
from cuca.models import trace
from cuca.models.projectors import PROJECTORS
from cuca.sources.cache import replacing
from cuca.sources.checkpoint.families import recipe
from cuca.sources.checkpoint.lazy import Lazy, Rows, whole_matrix
from cuca.sources.checkpoint.recipe import RECURRENT
from cuca.sources.checkpoint.tensors import gguf_tensors
from cuca.sources.checkpoint.towers import tower
from cuca.sources.checkpoint.vocabulary import vocabulary_keys
from cuca.sources.files import Files, Outline, Watch

_CHUNK = 2**20  # weights converted at once
# Small, and a routing choice or a state would magnify their rounding. An encoder's tables of
# positions are f32 on every device, and its score is one small head's.
_EXACT = re.compile(
    r"ffn_gate_inp|conv(?!_proj)|_(clip|query|coef|rel_bias)\.|indexer\.|_ctrl_"
    r"|ssm_(a$|d$|norm)|position_embd|^token_types|^cls\."
)


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    format: Format
    rows: Callable[[int, int], Rows]  # (first, count) -> [count, columns]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.format)


class _Conversion:
    _wide_keys: tuple[str, ...] = ()  # the ends of keys that list 64-bit integers

    def __init__(self, files: Files, format: str, tensors: dict[str, Lazy], head: int) -> None:
        """A tensor's rows are read in multiples of `head`."""
        self.files, self.format, self._head = files, format.upper(), head
        self.tensors = {name: self._plan(name, tensor) for name, tensor in tensors.items()}
        try:
            self._trace(self.outline())
        except ModelFileError as error:
            raise ModelFileError(f"{files} does not fit its config.json: {error}") from None

    def _trace(self, outline: Outline) -> None:
        raise NotImplementedError

    def _keys(self) -> dict[str, Any]:
        """Those that tracing needs."""
        raise NotImplementedError

    def _other_keys(self, name: str) -> dict[str, Any]:
        return {"general.name": name}

    def _plan(self, name: str, tensor: Lazy) -> _Tensor:
        format = Format[self.format]
        if len(tensor.shape) == 1 or _EXACT.search(name):
            format = Format.F32
        elif tensor.shape[-1] % 32 or name.startswith("v.patch_embd"):
            format = Format.F16
        elif format == Format.Q4_0 and not name.startswith("blk."):
            format = Format.Q8_0  # the embeddings and the head suffer most from 4 bits
        return _Tensor(name, tensor.shape, format, tensor.rows)

    def outline(self) -> Outline:
        table = {name: (tensor.format.name, tensor.shape) for name, tensor in self.tensors.items()}
        return Outline(self._keys(), table)

    def write(self, path: Path, source: str, watch: Watch) -> None:
        """Progress counts the bytes of the new file's tensors."""
        total, done = sum(math.prod(tensor.byte_shape) for tensor in self.tensors.values()), 0
        watch.report("convert", done, total)
        writer = self._header(source)
        with replacing(path) as partial:
            if (free := shutil.disk_usage(path.parent).free) < total:
                raise ModelFileError(f"{path} needs {total} bytes, but its disk has {free} free")
            try:
                writer.write_header_to_file(partial)
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
            finally:
                writer.close()
            with open(partial, "ab") as out:
                for tensor in self.tensors.values():
                    writer.write_padding(out, out.tell())
                    for data in self._encode(tensor):
                        done += out.write(data)
                        watch.report("convert", done, total)
                writer.write_padding(out, out.tell())
        whole_matrix.cache_clear()

    def _header(self, source: str) -> gguf.GGUFWriter:
        keys = self.outline().keys
        writer = gguf.GGUFWriter(None, keys.pop("general.architecture"))
        keys |= self._other_keys(Path(source).name.encode(errors="replace").decode())
        keys["general.file_type"] = gguf.LlamaFileType[f"MOSTLY_{self.format}"].value
        keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
        add: dict[type, Callable[[str, Any], None]] = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
            bytes: writer.add_array,
        }
        for key, value in keys.items():
            if value == "":  # which `add_string` would leave out
                writer.add_key_value(key, value, gguf.GGUFValueType.STRING)
            elif key.endswith(self._wide_keys):
                kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
                writer.add_key_value(key, value, *kinds)
            elif key.endswith("sampling.top_k"):
                writer.add_int32(key, value)
            else:
                add[type(value)](key, value)
        for tensor in self.tensors.values():
            shape = tensor.byte_shape
            writer.add_tensor_info(
                tensor.name, shape, np.dtype(np.uint8), math.prod(shape), tensor.format
            )
        return writer

    def _encode(self, tensor: _Tensor) -> Iterator[bytes]:
        height, head = math.prod(tensor.shape[:-1]), self._head
        step = max(1, _CHUNK // (tensor.shape[-1] * head)) * head
        # Every format but F32 holds its values or its scales as f16.
        largest = np.finfo(np.float32 if tensor.format == Format.F32 else np.float16).max
        for first in range(0, height, step):
            with np.errstate(all="ignore"):
                rows = tensor.rows(first, min(step, height - first))
                if not np.abs(rows).max() <= largest:
                    raise ModelFileError(
                        f"{self.files}: `{tensor.name}` holds a NaN, or a value that "
                        f"{tensor.format.name} cannot"
                    )
                data = gguf.quantize(rows, tensor.format).tobytes()
            yield data


class Conversion(_Conversion):
    """Of the language model."""

    def __init__(self, files: Files, format: str) -> None:
        self.recipe = recipe(files)
        self._wide_keys = tuple(self.recipe.integers.values())
        super().__init__(files, format, gguf_tensors(files, self.recipe), self.recipe.head)

    def _trace(self, outline: Outline) -> None:
        trace(outline)

    def _keys(self) -> dict[str, Any]:
        architecture = self.recipe.architecture
        own = dict(self.recipe.keys)
        if f"blk.{own['block_count']}.nextn.eh_proj.weight" in self.tensors:  # an MTP block
            own |= {"block_count": own["block_count"] + 1, "nextn_predict_layers": 1}
            own |= {name: [*own[name], False] for name in own.keys() & {RECURRENT}}
        keys = {f"{architecture}.{name}": value for name, value in own.items()}
        return {"general.architecture": architecture} | keys

    def _other_keys(self, name: str) -> dict[str, Any]:
        keys = vocabulary_keys(self.files, self.tensors["token_embd.weight"].shape[0])
        # Readers know by the name alone that Phi-3's special tokens swallow the space after them.
        is_phi3 = (self.recipe.architecture, keys["tokenizer.ggml.model"]) == ("phi3", "llama")
        return keys | {"general.name": f"{name} (Phi-3)" if is_phi3 else name}


class ProjectorConversion(_Conversion):
    """Of the vision model. Where the language model gets 4 bits, it gets 8."""

    def __init__(self, files: Files, format: str) -> None:
        self._tower = tower(files)
        format = "q8_0" if format == "q4_0" else format
        super().__init__(files, format, self._tower.tensors(files), 1)

    def _trace(self, outline: Outline) -> None:
        PROJECTORS[self._tower.kind](outline, None)

    def _keys(self) -> dict[str, Any]:
        return self._tower.metadata()
