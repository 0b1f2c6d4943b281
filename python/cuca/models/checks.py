"""The refusal of a file that holds more than its family read, or less than its keys promise."""

from __future__ import annotations

from cuca.errors import ModelFileError
from cuca.graph import Builder

# Keys that change the mathematics, with the values that do not. A family must read the others.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "loop.count": (0, 1),
    "num_loops": (0, 1),
    "realtime_delay_tokens": (0,),
    "residual_scale": (0, 1),
    "rope.freq_scale": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "router_logit_softcapping": (0,),
    "ssm.v_head_reordered": (True,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "use_parallel_residual": (False,),
}
# Scales for engines that round inputs, keys or values to FP8. They change no exact result.
_CALIBRATION = (".input_scale", ".k_scale", ".v_scale")


def check_file(m: Builder) -> None:
    """For a file that has been traced."""
    name = m.architecture
    for key, neutral in _NEUTRAL.items():
        value = m.keys.get(key, neutral[0])
        entries = value if isinstance(value, list | tuple) else [value]
        if key not in m.keys_read and any(entry not in neutral for entry in entries):
            raise ModelFileError(
                f"the `{name}` family does not implement `{name}.{key}` = {value!r}"
            )
    if "prism.hadamard.version" in m.metadata:
        raise ModelFileError("weights with a Hadamard transform (`prism.hadamard`) are unsupported")
    if unused := [tensor for tensor in m.unused_tensors() if not tensor.endswith(_CALIBRATION)]:
        more = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise ModelFileError(f"the `{name}` family has no use for the tensor `{unused[0]}`{more}")
    _check_experts(m)


def _check_experts(m: Builder) -> None:
    """Blocks go by the tensors that a layer has, so only the keys show that all are missing."""
    routed, shared = (
        any(layer.has(tensor) for layer in m.layers) for tensor in ("ffn_gate_inp", "ffn_up_shexp")
    )
    if not routed and m.integer("expert_count", 0) > 1:
        raise m.disagrees("expert_count", "no layer has experts")
    for key in ("expert_shared_count", "expert_shared_feed_forward_length"):
        if routed and not shared and m.key(key, 0):
            raise m.disagrees(key, "no layer has a shared expert")
    if not routed:
        return
    first = next(layer for layer in m.layers if layer.has("ffn_gate_inp"))
    m.confirm("leading_dense_block_count", first.index, "the first layer with experts")
    if first.has("ffn_up_shexp") and "expert_shared_feed_forward_length" not in m.keys:
        times = first.weight("ffn_down_shexp").cols // first.weight("ffn_down_exps").cols
        m.confirm("expert_shared_count", times, "the shared expert's width")
