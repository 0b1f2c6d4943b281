"""The families with several streams, sparse or chunked attention and n-grams, in the engine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cuca
from chat_families import WEATHER, parse, vocabulary_keys
from cuca import ConfigError, ModelFileError, Tokenizer
from cuca.chat import ChatFormat, ChatOptions
from cuca.graph.ops import Attention, Formula, Weight
from cuca.models import trace
from cuca.sources.files import Outline
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import row_errors
from gguf_files import write_gguf
from tiny_models import ids, load, tiny

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 1}


def header(name, shapes=(), drop=(), **keys):
    shape = SHAPES[f"tiny-{name}"]
    own = {key: value for key, value in (shape.keys | keys).items() if key not in drop}
    shape = replace(shape, keys=own, experts=keys.get("expert_count", shape.experts))
    table = {name: (kind.name, dims) for name, dims, _, kind in synthetic.typed_tensors(shape)}
    metadata = {"general.architecture": shape.arch, **synthetic.metadata(shape)}
    return Outline(metadata, table | dict(shapes))


def said(reply):
    return reply.tokens, reply.logprobs


@pytest.mark.parametrize("family", ["qwen4exp", "inkling2_loop", "llama4", "gemma3n"])
def test_a_reply_is_the_same_alone_in_a_batch_in_chunks_and_from_the_cache(family):
    # Past every window, chunk and sparse budget, and cut inside a page and inside a block.
    prompts = [ids(90), ids(71, 1), ids(2, 2)]
    with load(family) as model:
        alone = [said(model.complete(prompt, cache=False, **GREEDY)) for prompt in prompts]
        model.complete(prompts[0][:70], **GREEDY)
        cached = model.complete(prompts[0], **GREEDY)
        assert cached.usage.cached_tokens >= 70 and said(cached) == alone[0]
    with load(family, batch_tokens=13) as model, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda p: said(model.complete(p, **GREEDY)), prompts)) == alone


def test_a_drafter_hashes_the_same_ngrams_as_its_model():
    options = GREEDY | {"max_tokens": 16, "logprobs": None}
    with load("qwen4exp") as model, load("qwen4exp", drafter=tiny("qwen4exp")) as drafted:
        plain, fast = (each.complete(ids(60), **options) for each in (model, drafted))
        stats = drafted.stats()
    assert fast.tokens == plain.tokens and stats.accepted == stats.drafted > 0


def test_the_ngram_table_takes_no_memory_in_a_plan():
    def weights(rows):
        source = header("qwen4exp", {"per_layer_token_embd.weight": ("F16", (rows, 256))})
        return cuca._lower.plan(source, cuca.LocalModelConfig(device="cpu")).parts[0].weights_bytes

    assert weights(2**30) == weights(204)


def test_llama_4_as_llama_cpp_writes_it_has_the_published_settings():
    named = [key for key in SHAPES["tiny-llama4"].keys if key.startswith("attention.")]

    def attentions(**keys):
        source = header("llama4", drop=named, **keys)
        return [node.op for node in trace(source).graph.nodes if isinstance(node.op, Attention)]

    scout, maverick = attentions(), attentions(expert_count=128)
    assert (scout[0].mask, scout[0].cache.window) == ("chunked", 8192)
    assert scout[0].q_norm and not maverick[0].q_norm
    assert attentions(**{"attention.sliding_window": 0})[0].cache.window is None


def test_gemma_3n_may_count_its_shared_layers_in_a_float():
    source = header("gemma3n")
    source.keys["gemma3n.attention.shared_kv_layers"] = 1.0
    assert all(node.output_rows for node in trace(source).graph.nodes if node.layer == 2)


def test_inkling_gives_no_logit_to_the_padding_of_its_head():
    assert trace(header("inkling2", vocab_size_unpadded=500)).vocabulary == 500


def test_the_passes_of_a_loop_share_their_products():
    graph = trace(header("inkling2_loop", {"blk.1.ffn_up_exps.scale": ("F32", (8,))})).graph
    stacks = {node.op.weights for node in graph.nodes if node.op.kind == "matmul"}
    for weights in ([weight for stack in stacks for weight in stack], graph.uses(Weight)):
        assert len(weights) == len({weight.tensor for weight in weights})


def test_a_hyper_connection_takes_two_formulas():
    nodes = [node for node in trace(header("qwen4exp")).graph.nodes if "hc_ffn" in node.name]
    assert sum(isinstance(node.op, Formula) for node in nodes) == 2 * 2


@pytest.mark.parametrize(
    ("family", "key", "value", "complaint"),
    [
        ("qwen4exp", "ple.head_vocab_sizes", [101, 104], "has no 104 rows from 101"),
        ("qwen4exp", "ple.head_vocab_sizes", [0, 103], "has no 0 rows"),
        ("qwen4exp", "ple.layer_multipliers", [1, 2], "3 whole numbers are needed"),
        ("qwen4exp", "ple.layers", [0, 1], "ple.layers"),
        ("qwen4exp", "ple.conv_kernel", 1, "ple_conv1d"),
        ("qwen4exp", "attention.indexer.top_k", 50, "a block has 4 tokens"),
        ("qwen4exp", "hyper_connection.count", 2**30, "hyper_connection.count"),
        ("inkling2_loop", "loop.count", 2**30, "loop.count"),
        ("inkling2_loop", "loop.end", 3, "loop.end"),
        ("inkling2", "attention.relative_extent", 25, "attn_rel_bias"),
        ("gemma3n", "altup.active_idx", 4, "altup.active_idx"),
        ("gemma3n", "activation_sparsity_scale", [np.nan] * 3, "activation_sparsity_scale"),
    ],
)
def test_bad_metadata_is_refused_by_name(family, key, value, complaint):
    source = header(family)
    source.keys[f"{family}.{key}"] = value
    with pytest.raises(ModelFileError, match=complaint):
        cuca._lower.plan(source, cuca.LocalModelConfig(device="cpu"))


def chat_format(folder, template, markers):
    keys = vocabulary_keys(markers=False)
    keys["tokenizer.ggml.tokens"] += markers
    keys["tokenizer.ggml.token_type"] += [3] * len(markers)
    keys["tokenizer.ggml.scores"] += [0.0] * len(markers)
    tokenizer = Tokenizer.from_gguf(write_gguf(folder / "v.gguf", keys))
    return ChatFormat(tokenizer, template), tokenizer


def test_llama_4_calls_in_bare_json_though_its_history_has_tags(tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|header_start|>{{ m.role }}\n"
        "{% if m.tool_calls %}<|python_start|>{{ m.content }}<|python_end|>"
        '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": '
        "{{ c.function.arguments | tojson }}}{% endfor %}{% else %}{{ m.content }}{% endif %}"
        "<|eot|>{% endfor %}{% if add_generation_prompt %}<|header_start|>assistant\n{% endif %}"
    )
    markers = ["<|header_start|>", "<|python_start|>", "<|python_end|>", "<|eot|>", "<|eom|>"]
    chat, tokenizer = chat_format(tmp_path, template, markers)
    asked = chat.chat("Hello", ChatOptions(tools=[WEATHER]))
    call = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert [each.arguments for each in parse(asked, call * 2)[0].tool_calls] == [
        {"city": "Oslo"}
    ] * 2
    assert {tokenizer.markers[end] for end in markers[3:]} <= asked.end_tokens
    assert not asked.marker_tokens  # so the parser never sees a tag around a call


def test_inkling_stops_thinking_at_an_effort_of_none(tmp_path):
    template = (
        '{% set level = reasoning_effort or "high" %}{{ raise_exception("?") if level not in '
        '("none", "high") }}[{{ level }}]{% for m in messages %}{{ m.content }}{% endfor %}'
        "{# <|content_invoke_tool_json|> #}"
    )
    chat, tokenizer = chat_format(tmp_path, template, ["<|message_model|>"])

    def rendered(**options):
        return tokenizer.decode(chat.chat("Hello", ChatOptions(**options)).tokens)

    assert chat.capabilities.can_disable_thinking
    assert "[high]" in rendered() and "[none]" in rendered(thinking=False)
    with pytest.raises(ConfigError, match="contradicts"):
        rendered(thinking=False, template_args={"reasoning_effort": "high"})


@pytest.mark.parametrize("fields", [{"gpu_layers": 1}, {"cpu_experts": True}], ids=str)
@pytest.mark.parametrize("family", ["qwen4exp", "inkling2_loop", "llama4"])
def gpu_matches_cpu_with_a_part_on_the_host(gpu_device, tmp_path, family, fields):
    path = synthetic.write(SHAPES[f"tiny-{family}"], tmp_path / "model.gguf")
    small = {"context_length": 128, "batch_tokens": 16, "max_sequences": 1}
    with (
        cuca.load(path, device=gpu_device, **fields, **small) as model,
        cuca.load(path, device="cpu", **small) as cpu,
    ):
        errors = row_errors(*(each.logits(ids(70), last=10) for each in (model, cpu)))
        assert np.median(errors) <= 0.006
        assert model.complete(ids(70), **GREEDY).tokens == cpu.complete(ids(70), **GREEDY).tokens
