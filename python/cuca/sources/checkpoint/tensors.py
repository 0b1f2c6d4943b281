"""A checkpoint's tensors, under GGUF's names and in its layouts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import gguf
import numpy as np

from cuca.errors import ModelFileError
from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.reader import read_table, read_tensors
from cuca.sources.checkpoint.recipe import LAYER, Recipe
from cuca.sources.files import Files

_UNWANTED = re.compile(
    r"rotary_emb\.inv_freq$|vision_\w+\.|(^|\.)visual\.|multi_modal_projector\.|^mtp\.layers\.[1-9]"
    r"|embeddings\.(position|token_type)_ids$"
    r"|^model\.(connector|embed_vision|embed_audio|audio_tower)\."
)
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?(?=embed|layers|norm)")
_LAYER = f"^{LAYER}"
# What several families have, and the `gguf` package knows under another name or none.
_RENAMES = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.feed_forward\.experts\.": ".block_sparse_moe.experts.",
    rf"{_LAYER}.*\.(e_score_correction|expert)_bias$": r"blk.\1.exp_probs_b.bias",
    rf"{_LAYER}self_attn\.(g|gate)_proj\.": r"blk.\1.attn_gate.",
    rf"{_LAYER}post_operator_norm\.": r"blk.\1.post_attention_norm.",
    rf"{_LAYER}post_ffn_norm\.": r"blk.\1.post_ffw_norm.",
}
_EXPERT = re.compile(r"(?<=\.experts\.)([0-9]{1,6})\.")


def gguf_tensors(files: Files, recipe: Recipe) -> dict[str, Lazy]:
    """It adds the recipe's `integers` to its keys."""
    stored = read_tensors(files, _UNWANTED)
    layers = recipe.keys["block_count"]
    if layers > len(stored):
        raise ModelFileError(f"{files} has {len(stored)} tensors for {layers} layers")
    for end, key in recipe.integers.items():
        for old in [old for old in stored if old.endswith(end)]:
            recipe.keys[key] = stored.pop(old).integers()
    try:
        found = recipe.arrange({name: Lazy(x.shape, x.rows) for name, x in stored.items()})
    except ValueError as error:
        raise ModelFileError(f"{files} has tensors of the wrong shapes: {error}") from None
    gguf_name = _namer(recipe)
    tensors = {name: Lazy.of(values) for name, values in recipe.computed.items()}
    for file, layer in recipe.added_files.items():
        for old, part in read_table(files, file, _UNWANTED).items():
            tensors[f"{layer}.{old.removeprefix('linear.')}"] = Lazy(part.shape, part.rows)
    for old, tensor in _with_experts_stacked(str(files), found, recipe.keys["embedding_length"]):
        name = gguf_name(old)
        if name == "":
            continue
        if name is None or name in tensors:
            family = recipe.architecture
            raise ModelFileError(f"{files}: {family} has no place for the tensor {old!r}")
        try:
            tensors |= _edited(recipe, name, tensor)
        except ValueError as error:
            raise ModelFileError(f"{files}: `{name}` {error}") from None
    for name in ["token_embd.weight", *([] if recipe.tied else ["output.weight"])]:
        if name not in tensors:
            raise ModelFileError(f"{files} is incomplete: it has nothing for `{name}`")
    # As in transformers, a head that differs from the table counts, whatever the config says.
    head = tensors.get("output.weight")
    if recipe.tied and head and _look_alike(head, tensors["token_embd.weight"]):
        del tensors["output.weight"]
    return tensors


def _edited(recipe: Recipe, name: str, tensor: Lazy) -> dict[str, Lazy]:
    for end, parts in recipe.splits.items():
        if name.endswith(end):
            return {name.removesuffix(end) + part: edit(tensor) for part, edit in parts.items()}
    edit = next((edit for end, edit in recipe.edits.items() if name.endswith(end)), None)
    return {name: edit(tensor) if edit else tensor}


def _namer(recipe: Recipe) -> Callable[[str], str | None]:
    """By the recipe, or else the `gguf` package's names for the architecture, or else Llama's."""
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    blocks = recipe.keys["block_count"] + 1  # with an MTP block
    kinds = [
        known[name] for name in (recipe.architecture, *recipe.named_like, "llama") if name in known
    ]
    tables = [gguf.get_tensor_name_map(kind, blocks) for kind in kinds]

    def gguf_name(old: str) -> str | None:
        name = _TEXT_PREFIX.sub("model.", old).removeprefix("language_model.")
        for pattern, replacement in (recipe.renames | _RENAMES).items():
            name = re.sub(pattern, replacement, name)
        stem, _, suffix = name.rpartition(".")
        for pattern, own in recipe.names.items():
            if match := re.fullmatch(pattern, stem):
                return own and f"{match.expand(own)}.{suffix}"
        if not name or name.startswith("blk."):
            return name
        found = (table.get_name(name, try_suffixes=(".weight", ".bias")) for table in tables)
        return next(filter(None, found), None)

    return gguf_name


def _look_alike(a: Lazy, b: Lazy) -> bool:
    """Training changes every row of a head, so a few rows tell."""
    sample = np.linspace(0, a.height - 1, 5).astype(int).tolist()
    return a.shape == b.shape and all(np.array_equal(a.rows(i, 1), b.rows(i, 1)) for i in sample)


def _with_experts_stacked(
    label: str, tensors: dict[str, Lazy], width: int
) -> Iterator[tuple[str, Lazy]]:
    """Gives each of the experts' three matrices as one tensor, [experts, rows, columns]."""
    apart: dict[str, dict[int, Lazy]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if expert := _EXPERT.search(name):
            apart[_EXPERT.sub("", name)][int(expert[1])] = tensor
        elif len(tensor.shape) == 3 and name.endswith("experts.down_proj"):
            # Qwen3-VL's are stored transposed, and so are its gate and up.
            yield f"{name}.weight", tensor if tensor.shape[1] == width else tensor.transposed()
        elif len(tensor.shape) == 3 and name.endswith("experts.gate_up_proj"):
            both = tensor if tensor.shape[2] == width else tensor.transposed()
            if both.shape[1] % 2:
                raise ModelFileError(f"{label}: {name!r} does not hold two halves")
            rows = np.arange(both.height).reshape(both.shape[0], 2, -1)
            for half, part in enumerate(("gate", "up")):
                yield f"{name.replace('gate_up', part)}.weight", both.take(rows[:, half])
        else:
            yield name, tensor
    for name, experts in apart.items():
        if max(experts) >= len(experts) or len({e.shape for e in experts.values()}) > 1:
            raise ModelFileError(f"{label}: the experts of {name!r} have a gap or unequal shapes")
        yield name, Lazy.stack([experts[index] for index in range(len(experts))])
