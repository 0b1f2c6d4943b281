"""The vision projector of a checkpoint, under the names and keys of llama.cpp's mmproj files."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from cuca.errors import ModelFileError
from cuca.sources.checkpoint.lazy import Lazy, Rows
from cuca.sources.checkpoint.reader import read_json, read_tensors
from cuca.sources.checkpoint.recipe import Edit, plus_one, rope_of
from cuca.sources.checkpoint.settings import Settings
from cuca.sources.files import Files

_PARTS = r"(?:model\.)?(?:vision_\w+|visual|connector|multi_modal_projector|embed_vision)\."
_UNWANTED = re.compile(rf"^(?!{_PARTS})|\.head\.|inv_freq$|position_ids$")
_LAYER = re.compile(r".*\.(?:layers|blocks)\.([0-9]+)\.(.+)")
# From the ends of a checkpoint's names, without `.weight` or `.bias`. The first that fits counts.
_IN_LAYERS = {
    r"\.([qkv])_proj": r"attn_\1",
    r"\.([qk])_norm": r"attn_\1_norm",
    r"attn\.qkv": "attn_qkv",
    r"\.(out_proj|o_proj|proj)": "attn_out",
    r"(norm1|input_layernorm|^attention_norm)": "ln1",
    r"(norm2|pre_feedforward_layernorm|ffn_norm)": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"fc1": "ffn_up",
    r"fc2": "ffn_down",
    r"\.(gate|up|down)_proj": r"ffn_\1",
}
_OUTSIDE = {
    r"(patch_embedding|patch_embed\.proj|patch_conv|input_proj|patch_dense)": "v.patch_embd",
    r"(position_embedding(_table)?|pos_embed(ding)?)": "v.position_embd",
    r"patch_ln([12])": r"v.patch_norm.\1",
    r"pos_norm": "v.patch_norm.3",
    r"ln_pre": "v.pre_ln",
    r"(post_layernorm|visual\.merger\.norm)": "v.post_ln",
    r"std_(bias|scale)": r"v.std_\1",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"modality_projection\.proj": "mm.model.fc",
    r"(mm_input_projection_weight|embedding_projection)": "mm.input_projection",
    r"mm_soft_emb_norm": "mm.soft_emb_norm",
    r"projector\.norm": "mm.input_norm",
    r"merging_layer": "mm.patch_merger",
    r"projector\.linear_([12])": r"mm.\1",
}
_SUFFIX = re.compile(r"(?:\.linear)?(\.(?:weight|bias|(?:in|out)put_(?:min|max)))$")


@dataclass
class Tower:
    kind: str
    keys: dict[str, Any]  # under `clip.vision.`
    gelu: bool = True
    names: dict[str, str] = field(default_factory=dict)  # as `_OUTSIDE`, and tried before it
    # Changes to the tensors whose GGUF names end so. Each makes one, and adds to its name.
    edits: dict[str, dict[str, Edit]] = field(default_factory=dict)

    def metadata(self) -> dict[str, Any]:
        own = {f"clip.vision.{name}": value for name, value in self.keys.items()}
        return own | {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.kind,
            "clip.use_gelu" if self.gelu else "clip.use_silu": True,
        }

    def tensors(self, files: Files) -> dict[str, Lazy]:
        tensors: dict[str, Lazy] = {}
        for old, stored in read_tensors(files, _UNWANTED, axes=range(6)).items():
            name, tensor = self._name(old), Lazy(stored.shape, stored.rows)
            if name is None or name in tensors:
                raise ModelFileError(f"{files}: {self.kind} has no place for the tensor {old!r}")
            edits = next((it for end, it in self.edits.items() if name.endswith(end)), {})
            try:
                tensors |= {name + k: edit(tensor) for k, edit in edits.items()} or {name: tensor}
            except (ValueError, IndexError):
                raise ModelFileError(f"{files}: {old!r} has the shape {stored.shape}") from None
        return tensors

    def _name(self, old: str) -> str | None:
        stem, suffix, _ = _SUFFIX.split(old) if _SUFFIX.search(old) else (old, ".weight", "")
        prefix, table = "", self.names | _OUTSIDE
        if layer := _LAYER.fullmatch(stem):
            prefix, stem, table = f"v.blk.{layer[1]}.", layer[2], _IN_LAYERS
        for pattern, name in table.items():
            if found := re.search(pattern + "$", stem):
                return prefix + found.expand(name) + suffix * ("std_" not in name)
        return None


def has_tower(files: Files) -> bool:
    config = read_json(files, "config.json")
    return str(config.get("model_type")) in _TOWERS and bool(config.get("vision_config"))


def tower(files: Files) -> Tower:
    if not has_tower(files):
        raise ModelFileError(f"{files} has no vision model of the types {', '.join(_TOWERS)}")
    config = Settings(f"{files}/config.json", read_json(files, "config.json"))
    # transformers 5 moved these settings into the processor's own file.
    own = read_json(files, "processor_config.json").get("image_processor")
    own = own or read_json(files, "preprocessor_config.json")
    if not own or not isinstance(own, dict):
        raise ModelFileError(f"{files} has no preprocessor_config.json, for its images' sizes")
    processor = Settings(f"{files}/preprocessor_config.json", own)
    processor.require("do_resize", True)
    processor.require("do_rescale", True)
    made = _TOWERS[config.get("model_type")](config, config.inner("vision_config"), processor)
    normalises = processor.get("do_normalize", not made.kind.startswith("gemma4"))
    for name, plain in ("image_mean", 0.0), ("image_std", 1.0):
        values = processor.get(name, [0.5] * 3) if normalises else [plain] * 3
        if not isinstance(values, list) or any(type(value) not in (int, float) for value in values):
            raise processor.refuse(name)
        made.keys[name] = list(map(float, values))
    made.keys["projection_dim"] = config.inner("text_config").count("hidden_size")
    return made


def _sizes(vision: Settings, epsilon: float) -> dict[str, Any]:
    return {
        "image_size": vision.count("image_size"),
        "patch_size": vision.count("patch_size"),
        "embedding_length": vision.count("hidden_size"),
        "feed_forward_length": vision.count("intermediate_size"),
        "block_count": len(vision.layers()),
        "attention.head_count": vision.count("num_attention_heads"),
        "attention.layer_norm_epsilon": epsilon,
    }


def _siglip(kind: str, vision: Settings) -> Tower:
    vision.require("hidden_act", "gelu_pytorch_tanh")
    vision = vision.over(intermediate_size=3072, num_hidden_layers=12, image_size=224)
    return Tower(kind, _sizes(vision, vision.number("layer_norm_eps", 1e-6)))


def _idefics3(config: Settings, vision: Settings, processor: Settings) -> Tower:
    made = _siglip("idefics3", vision.over(hidden_size=1152, num_attention_heads=16, patch_size=32))
    processor.require("resample", 1)  # Lanczos
    side = made.keys["image_size"]
    processor.inner("max_image_size").require("longest_edge", side)
    edge = processor.inner("size").count("longest_edge", 4 * side)
    made.keys["preproc_image_size"] = edge if processor.get("do_image_splitting", True) else side
    made.keys["projector.scale_factor"] = config.count("scale_factor", 2)
    return made


def _gemma3(config: Settings, vision: Settings, processor: Settings) -> Tower:
    made = _siglip("gemma3", vision.over(hidden_size=768, num_attention_heads=12, patch_size=16))
    processor.require("resample", 2)  # bilinear
    processor.require("do_pan_and_scan", False)
    across = math.isqrt(config.count("mm_tokens_per_image", 256))
    made.keys["projector.scale_factor"] = (
        made.keys["image_size"] // made.keys["patch_size"] // across
    )
    made.edits["soft_emb_norm.weight"] = {"": plus_one}
    return made


def _qwen3vl(config: Settings, vision: Settings, processor: Settings) -> Tower:
    vision.require("hidden_act", "gelu_pytorch_tanh")
    vision.require("temporal_patch_size", 2)
    processor.require("resample", 3)  # bicubic
    patch, size = vision.count("patch_size", 16), processor.inner("size")
    vision = vision.replace(
        patch_size=patch,
        image_size=math.isqrt(vision.count("num_position_embeddings", 2304)) * patch,
        num_hidden_layers=vision.count("depth"),
        num_attention_heads=vision.count("num_heads"),
    )
    made = Tower("qwen3vl_merger", _sizes(vision, 1e-6))
    if not isinstance(deep := vision.get("deepstack_visual_indexes", []), list):
        raise vision.refuse("deepstack_visual_indexes")
    made.keys |= {
        "spatial_merge_size": vision.count("spatial_merge_size", 2),
        "is_deepstack_layers": [layer in deep for layer in vision.layers()],
        "image_min_pixels": processor.count("min_pixels", size.get("shortest_edge", 65_536)),
        "image_max_pixels": processor.count("max_pixels", size.get("longest_edge", 1 << 24)),
    }
    for number, layer in enumerate(deep[: len(vision.layers())]):
        made.names[rf"_list\.{number}\.(?:linear_)?(\w+)"] = rf"v.deepstack.{layer}.\1"
    made.edits["patch_embd.weight"] = {  # [rows, channels, frames, patch, patch]
        "": _rearranged(lambda kernel: kernel[:, :, 0]),
        ".1": _rearranged(lambda kernel: kernel[:, :, 1]),
    }
    return made


def _pixtral(config: Settings, vision: Settings, processor: Settings) -> Tower:
    config.require("vision_feature_layer", -1)
    config.require("projector_hidden_act", "gelu")
    vision.require("hidden_act", "gelu", "silu")
    processor.require("resample", 3)
    made = Tower("pixtral", _sizes(vision, 1e-5), gelu=vision.get("hidden_act") != "silu")
    made.keys |= {
        "spatial_merge_size": config.count("spatial_merge_size", 2),
        "preproc_image_size": processor.inner("size").count("longest_edge", 1024),
        "rope.freq_base": rope_of(vision).number("rope_theta", vision.number("rope_theta", 1e4)),
    }
    heads = made.keys["attention.head_count"]

    def pair_neighbours(matrix: Lazy) -> Lazy:  # and not the two halves of a head
        return matrix.take(np.arange(matrix.height).reshape(heads, 2, -1).swapaxes(1, 2).ravel())

    made.edits = {f"attn_{part}.weight": {"": pair_neighbours} for part in "qk"}
    return made


def _gemma4(config: Settings, vision: Settings, processor: Settings) -> Tower:
    vision.require("hidden_activation", "gelu_pytorch_tanh")
    vision = vision.over(hidden_size=768, intermediate_size=3072, num_hidden_layers=16)
    made = _gemma4_sizes("gemma4v", vision.over(num_attention_heads=12), processor)
    made.keys["rope.freq_base"] = rope_of(vision).number("rope_theta", 100)
    patch = made.keys["patch_size"]
    made.edits["patch_embd.weight"] = {
        "": _rearranged(lambda matrix: matrix.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2))
    }

    def finite(bound: Lazy) -> Lazy:
        return bound.map(lambda value: value.clip(-3e38, 3e38))

    made.edits |= {"put_min": {"": finite}, "put_max": {"": finite}}
    return made


def _gemma4_unified(config: Settings, vision: Settings, processor: Settings) -> Tower:
    unused = dict.fromkeys(("intermediate_size", "num_hidden_layers", "num_attention_heads"), 1)
    vision = vision.replace(hidden_size=vision.count("mm_embed_dim", 3840), **unused)
    made = _gemma4_sizes("gemma4uv", vision, processor)
    made.keys |= {"block_count": 0, "feed_forward_length": 0, "attention.head_count": 0}

    def by_channel(values: Rows) -> Rows:
        return values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)

    for name in "patch_embd.weight", "patch_norm.1.weight", "patch_norm.1.bias":
        made.edits[name] = {"": lambda tensor: tensor.map(by_channel)}
    made.edits["position_embd.weight"] = {"": _rearranged(lambda table: table.swapaxes(0, 1))}
    return made


def _gemma4_sizes(kind: str, vision: Settings, processor: Settings) -> Tower:
    processor.require("resample", 3)
    vision = vision.over(patch_size=16, image_size=224)  # the latter has no use
    made = Tower(kind, _sizes(vision, vision.number("rms_norm_eps", 1e-6)))
    merge = made.keys["projector.scale_factor"] = vision.count("pooling_kernel_size", 3)
    token = (merge * made.keys["patch_size"]) ** 2
    made.keys["image_max_pixels"] = min(processor.count("max_soft_tokens", 280) * token, 2**31 - 1)
    return made


def _rearranged(change: Callable[[Rows], Rows]) -> Edit:
    """For a tensor that is small enough to be whole in memory."""

    def edit(tensor: Lazy) -> Lazy:
        shape = change(np.broadcast_to(np.float32(0), tensor.shape)).shape

        @cache
        def whole() -> Rows:
            return change(tensor.rows(0, tensor.height).reshape(tensor.shape)).reshape(
                -1, shape[-1]
            )

        return Lazy(shape, lambda first, count: whole()[first : first + count])

    return edit


_TOWERS: dict[str, Callable[[Settings, Settings, Settings], Tower]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3vl),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe", "qwen4"), _qwen3vl),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "mistral3": _pixtral,
}
