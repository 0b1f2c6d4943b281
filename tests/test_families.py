"""Each family's graph: against llama.cpp's logits, and against itself run another way."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cuca
import parity
import variants
from backends import DEVICE, runner
from cuca import LocalDevice, ModelFileError, _native
from cuca.graph import Builder, Graph, Value
from cuca.graph.ops import Experts, Matmul, Weight
from cuca.models import blocks, families, family, registry, rotary, trace
from cuca.verify import synthetic
from cuca.verify.interpreter import Interpreter
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import limits_for, row_errors, steps
from cuca.verify.suite import synthetic_models
from cuca.verify.tensors import Type

CPU = LocalDevice.cpu()
TINY = [name for name in SHAPES if name.startswith("tiny-")]
REFERENCE = np.load(Path(parity.__file__).with_name("reference.npz"))


def logits(source, tokens, chunks=None, **where):
    """A row for each token, from the backend under test."""
    model = trace(source)
    schedule = [[(0, count, count)] for count in chunks or [len(tokens)]]
    with runner(source, model.graph, limits_for(schedule), **where) as backend:
        return np.concatenate([backend.run(s)[0] for s in steps(schedule, model.graph, tokens)])


def tiny(name, **keys):
    source = synthetic.in_memory(SHAPES[f"tiny-{name}"])
    source.keys.update({f"{SHAPES[f'tiny-{name}'].arch}.{key}": v for key, v in keys.items()})
    return source


def test_every_family_has_a_synthetic_model():
    encoders = {"bert", "nomic-bert", "modern-bert", "gemma-embedding"}  # see test_encoders.py
    other_names = {"glm4moelite"}  # see test_layouts.py
    assert {SHAPES[name].arch for name in TINY} == set(families()) - encoders - other_names


@pytest.mark.parametrize("case", REFERENCE)
def test_parity_with_llama_cpp(case):
    shape, seed = parity.parse(case)
    found = logits(synthetic.in_memory(shape, seed), parity.prompt(seed))
    tolerance = parity.TOLERANCE.get(shape.type, parity.QUANTIZED_TOLERANCE)
    assert parity.error(shape, found, REFERENCE[case]) <= tolerance


@pytest.mark.parametrize("name", variants.VARIANTS)
def test_variant_matches_llama_cpp(name):
    shape = variants.VARIANTS[name]
    found = logits(synthetic.in_memory(shape), variants.TOKENS)
    errors = row_errors(found[variants.ROWS], np.load(variants.RECORD)[name])
    strict = shape.type == "F32" and not shape.experts and shape.layers < 10
    tolerance = parity.TOLERANCE.get(shape.type, parity.QUANTIZED_TOLERANCE)
    assert (errors.max() if strict else np.median(errors)) <= tolerance


@pytest.mark.parametrize("name", variants.POOLED)
def test_embeddings_and_scores_match_llama_cpp(tmp_path, name):
    path = synthetic.write(variants.POOLED[name], tmp_path / "model.gguf")
    with cuca.load(path, device=DEVICE, context_length=variants.CONTEXT) as model:
        if name == "rank":
            found = model.rerank(variants.QUERY, [variants.DOCUMENT])[None]
        else:
            found = model.embed([variants.DOCUMENT], normalize=False)
    assert row_errors(found, np.load(variants.RECORD)[name][None]) <= parity.TOLERANCE["F32"]


@pytest.mark.parametrize("name", TINY)
def test_fused_equals_unfused(name):
    source, results = synthetic.in_memory(SHAPES[name]), []
    for graph in (trace(source).graph, trace(source, fused=False).graph):
        graph.to_native(_native, source)
        (spans,) = steps([[(0, 20, 3), (1, 3, 1)]], graph, range(300))
        results += Interpreter(source, graph).run(spans)
    np.testing.assert_allclose(*results, atol=1e-9)


@pytest.mark.parametrize("name", TINY)
def test_stepwise_equals_the_whole_prompt_on_the_cpu(name):
    source, tokens = (
        synthetic.in_memory(replace(SHAPES[name], type="Q4_K_M")),
        parity.prompt(1)[:90],
    )
    in_steps = logits(source, tokens, [1, 1, 40, 1, 23, 3, 20, 1], device=CPU)
    np.testing.assert_array_equal(in_steps, logits(source, tokens, device=CPU))


@pytest.mark.parametrize("name", ["deepseek2", "nemotron_h_moe", "granitehybrid"])
def test_a_batch_and_the_prefix_cache_give_the_tokens_of_a_lone_request(tmp_path, name):
    path = synthetic.write(replace(SHAPES[f"tiny-{name}"], type="Q4_K_M"), tmp_path / "m.gguf")
    prompts = [parity.prompt(seed)[:length] for seed, length in ((1, 90), (2, 33), (3, 70))]
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with cuca.load(path, device=CPU, threads=1) as model:
        alone = [model.complete(prompt, **options).tokens for prompt in prompts]
    longer = [*prompts[0], *alone[0], 7, 8]
    with cuca.load(path, device=CPU, threads=1) as model:
        continued = model.complete(longer, **options).tokens
    with cuca.load(path, device=CPU, threads=1, batch_tokens=32) as model:
        with ThreadPoolExecutor(3) as pool:
            together = pool.map(lambda prompt: model.complete(prompt, **options).tokens, prompts)
        assert list(together) == alone
        reply = model.complete(longer, **options)
    assert (reply.tokens, reply.usage.cached_tokens >= 64) == (continued, True)


def test_a_latent_cache_holds_each_latent_once(tmp_path):
    path = synthetic.write(SHAPES["tiny-deepseek2"], tmp_path / "m.gguf")
    plan = cuca.plan(path, device=CPU, context_length=1024, kv_tokens=1024)
    assert plan.parts[0].kv_bytes == 2 * 1024 * (64 + 16) * 2  # layers, tokens, columns, f16


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("llama", 5), ("qwen2", 5), ("qwen3", 5), ("phi3", 5), ("granite", 5), ("qwen3moe", 5),
     ("gpt-oss", 5), ("gemma3", 7), ("gemma4", 10), ("qwen35", 7), ("qwen35moe", 9),
     ("deepseek2", 12), ("nemotron_h_moe", 4)],  # two of deepseek2's are its last layer's picks
)  # fmt: skip
def test_nodes_in_a_layer(name, nodes):
    assert sum(node.layer == 1 for node in trace(tiny(name)).graph.nodes) == nodes


def test_layers_that_share_kv_run_on_output_rows_alone():
    nodes = trace(tiny("gemma4")).graph.nodes
    assert all(node.output_rows for node in nodes if node.layer >= 3)
    assert not any(node.output_rows for node in nodes if node.layer < 2)


def test_a_tied_table_and_a_fused_tensor_are_one_weight_each():
    names = [weight.tensor for weight in trace(tiny("llama")).graph.uses(Weight)]
    assert names.count("token_embd.weight") == 1
    first = next(n.op for n in trace(tiny("phi3")).graph.nodes if isinstance(n.op, Matmul))
    assert [(w.tensor, w.rows) for w in first.weights] == [("blk.0.attn_qkv.weight", 512)]


@pytest.mark.parametrize("name", TINY)
def test_tracing_reads_no_tensor(name):
    source = synthetic.in_memory(SHAPES[name])
    source.data.clear()
    assert trace(source).vocabulary == 512


def test_blocks_that_only_draft_are_left_out():
    source = tiny("qwen35", block_count=5, nextn_predict_layers=1)
    source.add("blk.4.nextn.eh_proj.weight", (256, 512), "matrix", Type.F32)
    assert trace(source).layers == 4


def test_a_user_registers_a_family(monkeypatch):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))

    @family("mine")
    def mine(m: Builder) -> Value:
        x, rotation = m.embed(), rotary.rope(m, "halves")
        for layer in m.layers:
            x += blocks.attention(layer, layer.norm("attn_norm", x), rotation)
            x += blocks.gated_ffn(layer, layer.norm("ffn_norm", x))
        return m.head(m.norm("output_norm", x)) * 2.0

    theirs, ours = tiny("qwen2"), tiny("qwen2")
    ours.keys = {key.replace("qwen2.", "mine."): value for key, value in ours.keys.items()}
    ours.keys["general.architecture"] = "mine"
    np.testing.assert_allclose(logits(ours, [1, 2, 3]), 2 * logits(theirs, [1, 2, 3]), atol=1e-4)


def test_an_unknown_family_is_named_beside_the_known_ones():
    source = tiny("llama")
    source.keys["general.architecture"] = "mamba"
    with pytest.raises(
        ModelFileError, match=r"unknown architecture `mamba`.*gemma4.*llama.*extending"
    ):
        trace(source)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"rope.scaling.type": "dynamic"}, "unknown RoPE scaling `dynamic`.*yarn"),
        ({"attention.causal": False}, "llama.attention.causal"),
        ({"attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"attention.value_length": 32}, "values of 32"),
        ({"attention.head_count": 0}, "head_count` cannot be 0"),
        ({"attention.head_count": "four"}, "cannot be 'four'"),
        ({"attention.head_count": 8}, "attn_q.weight` has 256 rows"),
        ({"attention.head_count_kv": [2, 2]}, "head_count_kv"),
        ({"attention.layer_norm_rms_epsilon": float("nan")}, "epsilon` cannot be nan"),
        ({"block_count": 2**30}, "block_count"),
        ({"block_count": 5}, "lacks the tensor `blk.4.attn_norm.weight`"),
        ({"block_count": 3}, "no use for the tensor `blk.3."),
        ({"rope.dimension_count": 32}, "rope_freqs.weight"),
        ({"pooling_type": 9}, "pooling_type"),
    ],
)
def test_bad_metadata_is_refused_by_name(keys, complaint):
    with pytest.raises(ModelFileError, match=complaint):
        trace(tiny("llama", **keys))


def routing_margin(source, tokens):
    """The least lead of a chosen expert over one left out, in spreads of the router's logits."""
    nodes, schedule = trace(source).graph.nodes, [[(0, len(tokens), len(tokens))]]
    routers = [n.op for n in nodes if isinstance(n.op, Experts) and n.op.used < n.op.logits.width]
    if not routers:
        return np.inf
    graph = Graph(nodes, [op.logits.node for op in routers])
    with runner(source, graph, limits_for(schedule), device=CPU) as backend:
        ranked = map(np.sort, backend.run(next(steps(schedule, graph, tokens))))
    return min(
        (rows[:, -op.used] - rows[:, -op.used - 1]).min() / rows.std()
        for op, rows in zip(routers, ranked, strict=True)
    )


def gpu_against_cpu(shape, device):
    source, chunks = synthetic.in_memory(shape), [70] + [1] * 10
    # At a near tie, rounding sends a token to another expert, and that throws off all later rows.
    texts = [parity.prompt(seed)[:80] for seed in range(2, 10)]
    tokens = max(texts, key=lambda text: routing_margin(source, text))
    found, expected = (logits(source, tokens, chunks, device=each) for each in (device, CPU))
    errors = row_errors(found, expected)
    tolerance = parity.TOLERANCE.get(shape.type, parity.QUANTIZED_TOLERANCE)
    assert np.isfinite(errors).all()
    assert max(np.median(errors[:70]), np.median(errors[70:])) <= tolerance


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
def gpu_matches_cpu_on_the_tiny_gemma4(gpu_device, kind):
    gpu_against_cpu(replace(SHAPES["tiny-gemma4"], type=kind), gpu_device)


@pytest.mark.parametrize("kind", ["F32", "Q4_K_M"])
@pytest.mark.parametrize("name", TINY)
def gpu_matches_cpu_on_every_architecture(gpu_device, name, kind):
    gpu_against_cpu(synthetic_models()[f"{name}:{kind}"], gpu_device)


@pytest.mark.parametrize("kind", sorted(_native.formats()))
def gpu_matches_cpu_on_other_weight_dtypes(gpu_device, kind):
    gpu_against_cpu(replace(SHAPES["tiny-llama"], layers=2, type=kind), gpu_device)
