"""The tensors that the families with several streams add to a synthetic model."""

from __future__ import annotations

from collections.abc import Iterator

from cuca.verify.shapes import Shape

Tensor = tuple[str, tuple[int, ...], str]  # as in `synthetic.py`


def of_model(s: Shape) -> Iterator[Tensor]:
    if s.arch == "qwen4exp":
        yield from _hyper_connection(s, "output_hc", "down", 0)
        rows = s.keys["ple.head_offsets"][-1] + s.keys["ple.head_vocab_sizes"][-1]
        yield "per_layer_token_embd.weight", (rows, s.width), "matrix"
    elif s.arch == "gemma3n":
        for name in ("altup_proj", "altup_unembd_proj"):
            yield f"{name}.weight", (s.keys["altup.num_inputs"] - 1, s.width, s.width), "matrix"
    elif s.arch.startswith("inkling2"):
        yield "token_embd_norm.weight", (s.width,), "gain"
        yield "output_res_query.weight", (s.width,), "about-2"


def of_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    if s.arch == "qwen4exp":
        yield from _qwen4exp(s, layer)
    elif s.arch == "gemma3n":
        yield from _gemma3n(s)
    elif s.arch.startswith("inkling2"):
        yield from _inkling2(s, layer)


def _hyper_connection(s: Shape, name: str, down: str, more_rows: int) -> Iterator[Tensor]:
    wide, rank = s.keys["hyper_connection.count"] * s.width, s.keys["hyper_connection.low_rank"]
    yield f"{name}_norm.weight", (wide,), "gain"
    yield f"{name}_{down}.weight", (rank + more_rows, wide), "matrix"
    yield f"{name}_up.weight", (wide, rank), "matrix"


def _qwen4exp(s: Shape, layer: int) -> Iterator[Tensor]:
    count = s.keys["hyper_connection.count"]
    for name in ("hc_attn", "hc_ffn"):
        yield from _hyper_connection(s, name, "down_inject", count)
    if s.keys["attention.compress_ratios"][layer]:
        size = s.keys["attention.indexer.key_length"]
        for part, heads in ("q", s.keys["attention.indexer.head_count"]), ("k", 1):
            yield f"indexer.{part}_proj.weight", (heads * size, s.width), "f32-matrix"
            yield f"indexer.{part}_norm.weight", (size,), "gain"
    if layer in s.keys["ple.layers"]:
        hashed = len(s.keys["ple.head_offsets"]) * s.width
        yield "ple_key.weight", (count * s.width, hashed), "matrix"
        yield "ple_value.weight", (s.width, hashed), "matrix"
        yield "ple_conv1d.weight", (count * s.width, s.keys["ple.conv_kernel"]), "f32-matrix"
        for part in ("key", "query", "conv"):
            yield f"ple_norm_{part}.weight", (count * s.width,), "gain"


def _gemma3n(s: Shape) -> Iterator[Tensor]:
    count, rank = s.keys["altup.num_inputs"], 64
    yield "altup_router.weight", (count, s.width), "matrix"
    yield "altup_predict_coef.weight", (count * count, count), "about-2"
    yield "altup_correct_coef.weight", (count, count), "about-2"
    yield "laurel_l.weight", (rank, s.width), "matrix"
    yield "laurel_r.weight", (s.width, rank), "f32-matrix"
    for gain in ("altup_router_norm", "altup_correct_scale", "laurel_post_norm"):
        yield f"{gain}.weight", (s.width,), "gain"


def _inkling2(s: Shape, layer: int) -> Iterator[Tensor]:
    windowed, taps = s.keys["attention.sliding_window_pattern"][layer], s.keys["shortconv.l_cache"]
    rank = s.keys["attention.relative_length"]
    extent = s.keys["attention.sliding_window" if windowed else "attention.relative_extent"]
    for norm in ["attn_norm"] if windowed else [f"attn_{part}_inp_norm" for part in "qkv"]:
        yield f"{norm}.weight", (s.width,), "gain"
    if layer:
        yield "attn_res_query.weight", (1 if windowed else 3, s.width), "bias"
    yield "ffn_res_query.weight", (s.width,), "bias"
    yield "attn_q_clip.weight", (s.heads, s.head), "gain"
    yield "attn_rel.weight", (s.heads * rank, s.width), "matrix"
    yield "attn_rel_clip.weight", (s.heads, rank), "gain"
    yield "attn_rel_bias.weight", (extent, rank), "f32-matrix"
    yield "attn_sink_proj.weight", (s.heads, s.width), "matrix"
    for part in "kv":
        yield f"attn_{part}_conv.weight", (s.kv_heads * s.head, taps), "f32-matrix"
        if not windowed:
            yield f"attn_{part}_conv_proj.weight", (s.kv_heads * taps, s.width), "matrix"
    for block in ("attn", "ffn"):
        yield f"{block}_post_conv.weight", (s.width, taps), "f32-matrix"
    if s.keys.get("loop.start", 0) <= layer < s.keys.get("loop.end", 0):
        yield "loop_msg_query.weight", (4, s.width), "bias"
        for part in ("q", "k", "v", "ffn"):
            low = s.keys["loop.gate_rank"]
            yield f"loop_{part}_ctrl_down.weight", (low, 2 * s.width), "f32-matrix"
            for gate in ("forget", "gain"):
                yield f"loop_{part}_ctrl_{gate}.weight", (s.width, low), "f32-matrix"
