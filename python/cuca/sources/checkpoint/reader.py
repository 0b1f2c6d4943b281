"""A checkpoint's JSON and safetensors files, checked before anything in them is trusted."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
from cuca.sources.files import Files

JSON_BYTES = 2**27
TENSORS = 2**18
_INDEX = "model.safetensors.index.json"
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    _INDEX,
)
_MODULE_FILE = re.compile(r"[0-9]_\w+/(config\.json|model\.safetensors)")
_SHARD = re.compile(r"model(?:\.safetensors)?-[0-9]+-of-([0-9]+)\.safetensors")
_AXES = range(1, 4)  # of a language model's tensors
_FLOATS = {"F32": 4, "F16": 2, "BF16": 2}
_ITEM_BYTES = _FLOATS | {"I64": 8}
_HASHES = (".layer_multipliers", ".ngram_heads_offsets", ".ngram_heads_vocab_sizes")  # all I64


def _weight_files(names: Collection[str]) -> list[str]:
    if "model.safetensors" in names:
        return ["model.safetensors"]
    others = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    # Some repositories hold the weights twice, as `consolidated.safetensors` too.
    return [name for name in others if _SHARD.fullmatch(name)] or others


def needed_files(names: Collection[str]) -> list[str]:
    """What a conversion reads. The weights come last, so a download that has them is whole."""
    modules = sorted(filter(_MODULE_FILE.fullmatch, names))
    return [name for name in _SETTINGS if name in names] + modules + _weight_files(names)


def processor_files(names: Collection[str]) -> list[str]:
    """What only the conversion of a projector reads."""
    return [name for name in ("preprocessor_config.json", "processor_config.json") if name in names]


def is_checkpoint(names: Collection[str], whole: bool = False) -> bool:
    """With `whole`, only where no numbered shard is missing."""
    weights = _weight_files(names)
    if "config.json" not in names or not weights:
        return False
    shard = _SHARD.fullmatch(weights[0])
    return not (whole and shard and len(weights) < int(shard[1]))


def read_text(files: Files, name: str, start: int = 0, size: int | None = None) -> str:
    size = files.size(name) if size is None else size
    if size > JSON_BYTES:
        raise ModelFileError(f"{files}/{name} has {size} bytes of text; the limit is {JSON_BYTES}")
    data = files.read(name, start, size)
    _refuse_mistakes(f"{files}/{name}", data)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{files}/{name} is damaged: {error}") from None


def read_json(files: Files, name: str, start: int = 0, size: int | None = None) -> dict[str, Any]:
    """A file that is absent reads as empty."""
    value = _parsed(files, name, start, size) if name in files.names else {}
    if not isinstance(value, dict):
        raise ModelFileError(f"{files}/{name} is damaged: it holds no JSON object")
    return value


def read_list(files: Files, name: str) -> list[dict[str, Any]]:
    value = _parsed(files, name) if name in files.names else []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ModelFileError(f"{files}/{name} is damaged: it holds no list of JSON objects")
    return value


def _parsed(files: Files, name: str, start: int = 0, size: int | None = None) -> Any:
    try:
        return json.loads(read_text(files, name, start, size))
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{files}/{name} is damaged or incomplete: {error}") from None


def _refuse_mistakes(label: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{label} is a Git LFS pointer; run `git lfs pull` to fetch it")
    if start[:32].lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ModelFileError(f"{label} is an HTML page, not the file that it shows")


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    files: Files
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int

    def rows(self, first: int, count: int) -> NDArray[np.float32]:
        """[count, columns]. All axes but the last count as rows, so a vector is one row."""
        row = self.shape[-1] * _ITEM_BYTES[self.dtype]
        data = self.files.read(self.file, self.start + first * row, count * row)
        if self.dtype == "BF16":
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, f"<f{_ITEM_BYTES[self.dtype]}").astype(np.float32)
        return values.reshape(count, -1)

    def integers(self) -> list[int]:
        """Those of a short I64 vector, exactly."""
        if (count := math.prod(self.shape)) > 2**10:
            raise ModelFileError(f"{self.files}/{self.file} has {count} hash constants in a tensor")
        return list(
            np.frombuffer(self.files.read(self.file, self.start, 8 * count), "<i8").tolist()
        )


def read_tensors(files: Files, unwanted: re.Pattern[str], axes: range = _AXES) -> dict[str, Stored]:
    """The tensors of all shards, but for those whose names match `unwanted`."""
    shards = _weight_files(files.names)
    if shards != ["model.safetensors"] and _INDEX in files.names:
        places = read_json(files, _INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
            raise ModelFileError(f"{files}/{_INDEX} is damaged: it has no map of weights")
        shards = sorted(set(places.values()))
    if not shards:
        raise ModelFileError(f"{files} has no .safetensors file; PyTorch's pickles are never read")
    tensors: dict[str, Stored] = {}
    for shard in shards:
        if shard not in files.names:
            raise ModelFileError(f"{files} is incomplete: the shard {shard!r} is missing")
        found = read_table(files, shard, unwanted, axes)
        if twice := found.keys() & tensors.keys():
            raise ModelFileError(f"{files} has the tensor {min(twice)!r} in two files")
        tensors |= found
        if len(tensors) > TENSORS:
            raise ModelFileError(f"{files} has more tensors than the limit of {TENSORS}")
    return tensors


def read_table(
    files: Files, file: str, unwanted: re.Pattern[str], axes: range = _AXES
) -> dict[str, Stored]:
    label, size = f"{files}/{file}", files.size(file)
    first = files.read(file, 0, min(size, 32))
    _refuse_mistakes(label, first)
    data_start = 8 + int.from_bytes(first[:8], "little")
    if data_start > size:
        raise ModelFileError(f"{label} is incomplete or damaged: it ends inside its header")
    tensors, spans = {}, []
    for name, entry in read_json(files, file, 8, data_start - 8).items():
        if name == "__metadata__" or unwanted.search(name):
            continue
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
                pass
            case _:
                raise ModelFileError(f"{label} is damaged: the tensor {name!r} is not described")
        if dtype not in (allowed := ["I64"] if name.endswith(_HASHES) else list(_FLOATS)):
            known = ", ".join(allowed)
            raise ModelFileError(f"{label} stores {name!r} as {dtype!r}; supported are {known}")
        sound = len(shape) in axes and all(type(n) is int and 0 < n <= 2**24 for n in shape)
        if not sound or start < 0 or end - start != math.prod(shape) * _ITEM_BYTES[dtype]:
            raise ModelFileError(f"{label} is damaged: {name!r} has an impossible shape or place")
        if data_start + end > size:
            raise ModelFileError(f"{label} is incomplete: it ends before the end of {name!r}")
        tensors[name] = Stored(files, file, dtype, tuple(shape) or (1,), data_start + start)
        spans.append((start, end))
    spans.sort()
    if any(before[1] > after[0] for before, after in pairwise(spans)):
        raise ModelFileError(f"{label} is damaged: its tensors overlap")
    return tensors
