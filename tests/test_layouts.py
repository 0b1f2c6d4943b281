"""One model in the layouts and spellings that converters write, and keys that contradict it."""

import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

import checkpoints
import cuca
import lora
from cuca import ModelFileError, sources
from cuca._native import Gguf
from cuca.config import LocalModelConfig
from cuca.graph.ops import Attention, Experts
from cuca.models import trace
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from cuca.verify.tensors import InMemory
from gguf_files import write_gguf
from test_families import TINY, logits, tiny

TOKENS = list(range(5, 25))
# From a fused tensor to its parts, in order.
FUSED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "ffn_up": ["ffn_gate", "ffn_up"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}


def unpacked(source):
    return {
        name: np.frombuffer(source.floats(name), np.float32).reshape(shape)
        for name, (_, shape) in source.tensors().items()
    }


def packed(keys, tensors):
    table = {name: ("F32", values.shape) for name, values in tensors.items()}
    return InMemory(dict(keys), table, {name: v.view(np.uint8) for name, v in tensors.items()})


def fused(source, ends=("weight", "bias")):
    tensors = unpacked(source)
    for layer in {name.split(".")[1] for name in tensors if name.startswith("blk.")}:
        for whole, parts in FUSED.items():
            # Only Q, K and V may keep their biases apart.
            for end in ends if whole == "attn_qkv" else ("weight", "bias"):
                names = [f"blk.{layer}.{part}.{end}" for part in parts]
                if all(name in tensors for name in names):
                    axis = whole.endswith("_exps")
                    joined = np.concatenate([tensors.pop(name) for name in names], int(axis))
                    tensors[f"blk.{layer}.{whole}.{end}"] = joined
    return packed(source.metadata(), tensors)


def converted(folder, case):
    checkpoints.write_checkpoint(folder / "m", case)
    return Gguf(sources.resolve(LocalModelConfig(folder / "m", quantize="f16", cache_dir=folder)))


def without(source, *keys):
    prefix = source.keys["general.architecture"] + "."
    return replace(
        source, keys={k: v for k, v in source.keys.items() if k[len(prefix) :] not in keys}
    )


def attentions(source):
    return [node.op for node in trace(source).graph.nodes if isinstance(node.op, Attention)]


@pytest.mark.parametrize("name", TINY)
def test_fused_tensors_and_a_copied_head_change_nothing(name):
    source = synthetic.in_memory(SHAPES[name])
    tensors = unpacked(fused(source))
    tensors.setdefault("output.weight", tensors["token_embd.weight"])
    tensors["blk.0.attn_k.k_scale"] = np.float32([0.02])
    found = logits(packed(source.keys, tensors), TOKENS)
    np.testing.assert_allclose(found, logits(source, TOKENS), atol=2e-3)


def test_biases_may_lie_apart_beside_a_fused_matrix():
    source = tiny("qwen2")
    found = logits(fused(source, ["weight"]), TOKENS)
    np.testing.assert_allclose(found, logits(source, TOKENS), atol=2e-3)


def test_a_delta_net_with_merged_inputs_matches_transformers(tmp_path):
    source = fused(converted(tmp_path, "qwen3_5_text"))
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"} <= source.table.keys()
    assert checkpoints.matches(logits(source, checkpoints.PROMPT)[-2:], "qwen3_5_text")


def test_an_early_file_of_qwen3_next_matches_transformers(tmp_path):
    file = converted(tmp_path, "qwen3_next")
    tensors, stored = unpacked(file), checkpoints.weights(checkpoints.config_of("qwen3_next"))
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = stored["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    found = logits(packed(file.metadata(), tensors), checkpoints.PROMPT)
    assert checkpoints.matches(found[-2:], "qwen3_next")


def test_an_early_file_of_deepseek_matches_transformers(tmp_path):
    file = converted(tmp_path, "deepseek_v2")
    tensors, stored = unpacked(file), checkpoints.weights(checkpoints.config_of("deepseek_v2"))
    for layer in (0, 1):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        both = stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = both
    sizes = {"key_length": 24, "value_length": 24, "head_count_kv": 4}
    keys = file.metadata() | {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    newer = "attention.key_length_mla", "attention.value_length_mla", "expert_gating_func"
    found = logits(without(packed(keys, tensors), *newer), checkpoints.PROMPT)
    assert checkpoints.matches(found[-2:], "deepseek_v2")


def test_ollamas_file_of_glm_flash_matches_transformers(tmp_path):
    file = converted(tmp_path, "deepseek_v2")
    keys = {key.replace("deepseek2", "glm4moelite"): v for key, v in file.metadata().items()}
    keys |= {"general.architecture": "glm4moelite", "glm4moelite.attention.head_count_kv": 4}
    for key in "glm4moelite.attention.key_length", "glm4moelite.attention.value_length":
        keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
    found = logits(packed(keys, unpacked(file)), checkpoints.PROMPT)
    assert checkpoints.matches(found[-2:], "deepseek_v2")


@pytest.mark.parametrize("name", ["deepseek2", "nemotron_h_moe", "gpt-oss"])
def test_a_scale_beside_a_matrix_multiplies_it(name):
    """Powers of two, so that the matrices divided by them are exact."""
    source = tiny(name)
    tensors = unpacked(source)
    for tensor, shape, role in synthetic.tensors(SHAPES[f"tiny-{name}"]):
        if role == "matrix":
            count = shape[0] if len(shape) == 3 else 1
            scales = np.float32(2.0 ** (1 + (np.arange(count) + len(tensor)) % 3))
            tensors[tensor] = (tensors[tensor].reshape(count, -1) / scales[:, None]).reshape(shape)
            tensors[tensor.replace(".weight", ".scale")] = scales
    found = logits(packed(source.keys, tensors), TOKENS)
    np.testing.assert_allclose(found, logits(source, TOKENS), atol=2e-3)


def test_longrope_without_its_magnitude_matches_transformers(tmp_path):
    file = converted(tmp_path, "phi3-short")
    source = without(packed(file.metadata(), unpacked(file)), "rope.scaling.attn_factor")
    assert checkpoints.matches(logits(source, checkpoints.PROMPT)[-2:], "phi3-short")


def test_an_adapter_fits_a_model_whose_file_fuses_its_matrices(tmp_path):
    shape, rows = SHAPES["tiny-qwen35"], []
    adapter = lora.write(
        tmp_path / "a.gguf", shape, targets=r"blk\.\d+\.(attn_\w|attn_qkv|attn_gate)"
    )
    apart = Gguf(synthetic.write(shape, tmp_path / "apart.gguf"))
    merged = write_again(tmp_path / "fused.gguf", tmp_path / "apart.gguf", unpacked(fused(apart)))
    for path in (tmp_path / "apart.gguf", merged):
        with cuca.load(path, adapters={"a": adapter}, threads=1) as model:
            rows.append(model.logits(TOKENS, adapter="a"))
            assert np.abs(rows[-1] - model.logits(TOKENS)).max() > 0.1
    np.testing.assert_allclose(*rows, atol=2e-3)


def write_again(path, like, tensors, **changes):
    reader = gguf.GGUFReader(like)
    keys = {k: field.contents() for k, field in reader.fields.items() if not k.startswith("GGUF.")}
    architecture = keys.pop("general.architecture")
    return write_gguf(path, keys | changes, tensors, architecture)


def test_gemma_3_as_ollama_writes_it_matches_transformers(tmp_path):
    file = converted(tmp_path, "gemma3_text")
    source = packed(file.metadata(), unpacked(file))
    source.keys["gemma3.rope.global.freq_base"] = source.keys.pop("gemma3.rope.freq_base")
    source.keys["gemma3.rope.local.freq_base"] = source.keys.pop("gemma3.rope.freq_base_swa")
    source.add("v.blk.0.attn_q.weight", (32, 32), "matrix", gguf.GGMLQuantizationType.F32)
    assert checkpoints.matches(logits(source, checkpoints.PROMPT)[-2:], "gemma3_text")
    # The scaling of the larger models is not in its files.
    source = without(source, "rope.scaling.type", "rope.scaling.factor")
    assert not checkpoints.matches(logits(source, checkpoints.PROMPT)[-2:], "gemma3_text")
    source.keys["gemma3.context_length"] = 131072
    assert checkpoints.matches(logits(source, checkpoints.PROMPT)[-2:], "gemma3_text")


GPT_OSS = {"rope.freq_base": 150000.0, "rope.scaling.factor": 32.0}
GPT_OSS |= {"rope.scaling.original_context_length": 4096}


@pytest.mark.parametrize(
    ("keys", "expected"),  # transformers' frequencies for the pairs 9, 13 and 17
    [
        ({}, [0.0317057, 0.00386036, 0.000129319]),
        ({"rope.scaling.yarn_truncate": False}, [0.0317057, 0.00386036, 0.000129319]),
        ({"rope.scaling.yarn_truncate": True}, [0.0316208, 0.00406955, 0.000227948]),
    ],
)
def test_the_yarn_of_gpt_oss_has_a_ramp_with_exact_ends(keys, expected):
    for op in attentions(tiny("gpt-oss", **GPT_OSS, **keys)):
        np.testing.assert_allclose(op.rope.frequencies.values()[9:18:4], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("keys", "magnitude"),  # transformers' for a factor of 4
    [
        ({}, 1.138629),
        ({"yarn_attn_factor": 1.5}, 1.5),
        ({"yarn_attn_factor": 0.8782489}, 1.138629),  # from DeepSeek-R1-0528-Qwen3's `attn_factor`
        ({"yarn_attn_factor": 1.0, "yarn_ext_factor": 1.0}, 1.138629),
    ],
)
def test_the_magnitude_of_yarn(keys, magnitude):
    source = tiny("qwen3", **{f"rope.scaling.{key}": value for key, value in keys.items()})
    assert attentions(source)[0].rope.magnitude == pytest.approx(magnitude)


def test_keys_that_only_some_models_of_a_family_have_are_honoured():
    turning = [True, False, True, True]
    found = attentions(tiny("smollm3", **{"attention.rope_pattern": turning}))
    assert [op.rope is not None for op in found] == turning

    olmo = tiny("olmo2", **{"attention.sliding_window": 8, "rope.freq_base_swa": 100.0})
    assert attentions(olmo)[0].rope.frequencies.values()[16] == pytest.approx(0.1)

    nodes = trace(tiny("qwen3moe", norm_top_k_prob=False)).graph.nodes
    assert {node.op.renormalise for node in nodes if isinstance(node.op, Experts)} == {False}

    capped = tiny("gemma4", final_logit_softcapping=30.0)
    free = logits(without(capped, "final_logit_softcapping"), TOKENS)
    np.testing.assert_allclose(logits(capped, TOKENS), 30 * np.tanh(free / 30), atol=1e-4)


def test_a_window_that_spans_the_context_is_none():
    assert attentions(tiny("phi3", **{"attention.sliding_window": 4096}))[0].cache.window is None


SIZES = re.compile(
    r"block_count|embedding_length.*|.*feed_forward_length|expert_count|attention\.head_count.*"
    r"|attention\.(key|value)_length.*|ssm\..*|full_attention_interval|shortconv\..*"
)


@pytest.mark.parametrize("name", TINY)
def test_every_size_that_disagrees_with_the_tensors_raises(name):
    shape = SHAPES[name]
    source = synthetic.in_memory(shape)
    sizes = {
        k: v for k, v in synthetic.metadata(shape).items() if SIZES.fullmatch(k.split(".", 1)[1])
    }
    if not any(tensor.endswith("ffn_down.weight") for tensor in source.table):
        del sizes[f"{shape.arch}.feed_forward_length"]  # no tensor has that size
    sizes[f"{shape.arch}.vocab_size"] = shape.vocab
    for key, value in sizes.items():
        for wrong in (np.multiply(value, 2) + 2, np.floor_divide(value, 2)):
            if wrong.tolist() != value:
                with pytest.raises(ModelFileError):
                    trace(replace(source, keys=source.keys | {key: wrong.tolist()}))


@pytest.mark.parametrize(
    ("family", "keys", "complaint"),
    [
        ("llama", {"embedding_length": 128}, r"length` is 128, but `token_embd.weight` shows 256"),
        ("llama", {"expert_count": 8}, "no layer has experts"),
        ("llama", {"nextn_predict_layers": 1}, "block 3 is no MTP block"),
        ("llama", {"attention.head_count_kv": [2] * 5}, "the file has 4 blocks"),
        ("llama", {"rope.scaling.type": "longrope"}, "lacks the tensor `rope_factors_short"),
        ("qwen2", {"rope.dimension_count": 128}, "a head has 64 columns"),
        ("mixtral", {"expert_shared_feed_forward_length": 64}, "no layer has a shared expert"),
        ("gemma4", {"attention.shared_kv_layers": 4}, "have their own keys"),
        ("glm4moe", {"leading_dense_block_count": 0}, "the first layer with experts shows 1"),
        ("olmoe", {"attention.sliding_window": 8}, "does not implement"),
    ],
)
def test_a_key_that_the_tensors_contradict_is_named(family, keys, complaint):
    with pytest.raises(ModelFileError, match=complaint):
        trace(tiny(family, **keys))


def test_only_markers_may_lack_an_embedding(tmp_path):
    path = synthetic.write(replace(SHAPES["tiny-llama"], layers=1), tmp_path / "whole.gguf")
    tensors, types = unpacked(Gguf(path)), [2, 3, 3] + [6] * 256 + [1] * 252
    tensors["token_embd.weight"] = tensors["token_embd.weight"][:-1]
    with pytest.raises(ModelFileError, match="has 512 tokens, but the model embeds 511"):
        cuca.load(write_again(tmp_path / "word.gguf", path, tensors))
    control = {"tokenizer.ggml.token_type": [*types, 3]}
    with cuca.load(write_again(tmp_path / "marker.gguf", path, tensors, **control)) as model:
        assert model.logits(TOKENS).shape == (len(TOKENS), 511)


def test_weights_that_need_a_hadamard_transform_are_refused():
    source = tiny("qwen3")
    source.keys["prism.hadamard.version"] = 1
    with pytest.raises(ModelFileError, match="Hadamard"):
        trace(source)
