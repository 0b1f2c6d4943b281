"""LoRA adapters: their mathematics, their mixing, and the ways to choose one."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

import cuca
import lora
import parity
import serving
import variants
from backends import KERNELS
from cuca import _lower, _native
from cuca.cli import main
from cuca.graph import Bundle
from cuca.models import trace
from cuca.verify import synthetic
from cuca.verify.interpreter import Interpreter
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import row_errors, steps
from test_placement import GIB, SPLITS, machine
from test_row_split import assert_equal_to_the_whole, graphs
from tiny_models import KINDS, ids, load, tiny

SEEDED = {"max_tokens": 12, "seed": 7, "ignore_eos": True, "logprobs": 1}
NAMES = [None, "a", "b"]


def pair(folder, shape):
    """They differ in rank, format and the tensors that they change."""
    some = {"targets": r"blk\.\d+\.(attn_v|ffn_down)|output", "rank": 5, "kind": "F32", "seed": 2}
    return {
        "a": lora.write(folder / "a.gguf", shape),
        "b": lora.write(folder / "b.gguf", shape, **some),
    }


def together(path, prompts, fields, **options):
    """A reply to each prompt under each of `NAMES`, all asked for at once."""

    async def ask():
        async with await cuca.LocalModel.load(path, threads=1, **fields) as model:
            calls = [model.complete(p, adapter=n, **options) for p in prompts for n in NAMES]
            return await asyncio.gather(*calls)

    return asyncio.run(ask())


@pytest.mark.parametrize("case", lora.CASES)
def test_an_adapter_matches_llama_cpp(tmp_path, case):
    shape, arguments = lora.CASES[case]
    adapters = {
        "other": lora.write(tmp_path / "other.gguf", shape, rank=6, seed=9),
        "own": lora.write(tmp_path / "own.gguf", shape, **arguments),
    }
    path = synthetic.write(shape, tmp_path / "model.gguf")
    with cuca.load(path, adapters=adapters, context_length=variants.CONTEXT, threads=1) as model:
        own, plain = (model.logits(variants.TOKENS, adapter=name) for name in ("own", None))
    record = np.load(lora.RECORD)[case]
    assert np.median(row_errors(own[variants.ROWS], record)) <= parity.TOLERANCE["F32"]
    assert row_errors(plain[variants.ROWS], record).min() > 0.1


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("drafter", [None, "lookup"])
def test_a_mixed_batch_gives_each_request_its_solo_result(tmp_path, family, drafter):
    adapters, prompts = pair(tmp_path, SHAPES[f"tiny-{family}"]), [ids(90), ids(3) * 9]
    fields = {"adapters": adapters, "batch_tokens": 48, "drafter": drafter}
    mixed = [(r.tokens, r.logprobs) for r in together(tiny(family), prompts, fields, **SEEDED)]
    assert len({str(result) for result in mixed}) == len(mixed)
    for index, name in enumerate(NAMES):
        with load(family, adapters=adapters) as model:
            alone = [model.complete(prompt, adapter=name, **SEEDED) for prompt in prompts]
        assert mixed[index :: len(NAMES)] == [(reply.tokens, reply.logprobs) for reply in alone]


def test_a_request_without_an_adapter_gets_the_plain_model(tmp_path):
    with load(adapters=pair(tmp_path, SHAPES["tiny-llama"])) as model, load() as plain:
        np.testing.assert_array_equal(model.logits(ids(20)), plain.logits(ids(20)))


@pytest.mark.parametrize("family", KINDS)
def test_each_adapter_has_its_own_cached_prefixes(tmp_path, family):
    with load(family, adapters=pair(tmp_path, SHAPES[f"tiny-{family}"])) as model:
        replies = [model.complete(ids(80), adapter=name, **SEEDED) for name in NAMES * 3]
    assert [reply.usage.cached_tokens for reply in replies[:3] + replies[6:]] == [0] * 3 + [79] * 3
    assert [reply.logprobs for reply in replies[:3]] == [reply.logprobs for reply in replies[6:]]


def test_the_plan_counts_adapters(tmp_path):
    shape = SHAPES["tiny-llama"]
    adapters = {"a": lora.write(tmp_path / "a.gguf", shape, rank=32)}
    (plain,), (adapted,) = (cuca.plan(tiny(), adapters=given).parts for given in ({}, adapters))
    size = sum(tensor.nbytes for tensor in lora.tensors(shape, rank=32).values())
    gains = 4 * shape.width * (2 * shape.layers + 1)
    assert size <= adapted.weights_bytes - plain.weights_bytes <= size + gains
    with load(adapters=adapters) as model:
        assert model.placement.parts == (adapted,)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("family", ["phi3", "gemma4moe", "qwen35moe"])
def test_every_placement_hands_the_mask_on(tmp_path, family, split):
    shape = SHAPES[f"tiny-{family}"]
    files = {name: _native.Gguf(path, adapter=True) for name, path in pair(tmp_path, shape).items()}
    source = Bundle(synthetic.in_memory(shape), files)
    config = cuca.LocalModelConfig(**{"device": "cuda", **SPLITS[split]})
    runs = _lower.planner_for(machine(GIB, GIB), source, config).plan().layout.partitions
    whole = trace(source).graph
    (spans,) = steps([[(0, 4, 2), (1, 2, 1)]], whole, range(512))
    live = masks = [np.array(source.adapters.masks())[[1, 1, 1, 1, 2, 2]]]
    for _, run, _ in runs:
        run.to_native(_native, source)
        live = Interpreter(source, run).run(spans, live)
    np.testing.assert_allclose(live, Interpreter(source, whole).run(spans, masks), atol=2e-3)
    assert "by-" not in split or {0, 1} <= {place for place, _, _ in runs}


@pytest.mark.parametrize("family", ["phi3", "gemma4moe", "qwen35moe"])
def test_a_split_by_row_divides_the_adapters_too(tmp_path, family):
    shape = SHAPES[f"tiny-{family}"]
    files = {name: _native.Gguf(path, adapter=True) for name, path in pair(tmp_path, shape).items()}
    source = Bundle(synthetic.in_memory(shape), files)
    masks = np.array(source.adapters.masks())

    def inputs(spans):
        return [masks[[1 + at for at, span in enumerate(spans) for _ in span.tokens]]]

    assert_equal_to_the_whole(source, graphs(source, [1, 2, 1]), inputs)


A = "blk.0.attn_q.weight.lora_a"
LLAMA = SHAPES["tiny-mixtral"]


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        (SHAPES["tiny-qwen2"], {}, "for another model: its architecture is `qwen2`"),
        (replace(LLAMA, width=128), {}, "for another model: its matrices for `blk.0.attn_q"),
        (replace(LLAMA, layers=5), {}, "for another model: this one has no tensor `blk.4"),
        (LLAMA, {"targets": r"blk\.0\.ffn_up_exps"}, "ffn_up_exps.weight`, but only plain"),
        (LLAMA, {"targets": "nothing"}, "has no tensors"),
        (LLAMA, {"change": lambda t: t.pop(A)}, "only half a pair"),
        (LLAMA, {"change": lambda t: t.update({"output_norm.weight": t[A]})}, "replaces `output_"),
        (LLAMA, {"change": lambda t: t[A].fill(np.nan)}, "NaN"),
        (LLAMA, {"alpha": float("nan")}, "alpha"),
        (LLAMA, {"keys": {"adapter.type": "control_vector"}}, "control_vector"),
        (LLAMA, {"keys": {"adapter.alora.invocation_tokens": [5]}}, "activated"),
        (LLAMA, {"keys": {"general.type": "model"}}, "is not a LoRA adapter"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_at_load(tmp_path, shape, arguments, message):
    with pytest.raises(cuca.ModelFileError, match=message):
        load("mixtral", adapters={"a": lora.write(tmp_path / "a.gguf", shape, **arguments)})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return serving.write_model(folder), pair(folder, serving.SHAPE)


def test_an_unknown_name_is_refused(served):
    with cuca.load(served[0], adapters=served[1]) as model:
        for call in (model.chat, model.logits, model.embed):
            with pytest.raises(cuca.ConfigError, match=r"no adapter named 'c'.*'a', 'b'"):
                call("Hello", adapter="c")


def test_the_server_offers_each_adapter_as_a_model(served):
    body = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
    with serving.serving(served[0], adapters=served[1]) as server:
        assert [card["id"] for card in server.ask("/v1/models")[1]["data"]] == ["tiny", "a", "b"]
        texts = set()
        for name, adapter in zip(["tiny", "a", "b"], NAMES, strict=True):
            assert server.ask(f"/v1/models/{name}")[1]["id"] == name
            answer = server.ask("/v1/completions", {**body, "model": name})[1]
            call = server.model.complete("Hello", max_tokens=12, temperature=0, adapter=adapter)
            assert (answer["model"], answer["choices"][0]["text"]) == (name, server.run(call).text)
            (row,) = server.ask("/v1/embeddings", {"input": "Hello", "model": name})[1]["data"]
            assert (
                row["embedding"]
                == server.run(server.model.embed("Hello", adapter=adapter)).tolist()
            )
            texts.add(str(row))
        assert len(texts) == 3
        for stream in (False, True):
            assert server.ask("/v1/completions", {**body, "model": "c", "stream": stream})[0] == 404


def test_the_commands_choose_an_adapter(served, tmp_path, capsys):
    path, adapters = served
    flags = [str(path), "--device", "cpu", "--adapters", f"a={adapters['a']}", "--temperature", "0"]
    with cuca.load(path, adapters=adapters) as model:
        plain, adapted = (
            model.chat("Hello", max_tokens=12, temperature=0, adapter=n).text for n in (None, "a")
        )
    body = {"messages": serving.HELLO, "max_tokens": 12}
    rows = [{"custom_id": name, "body": {**body, "model": name}} for name in ("tiny", "a")]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    batch = ["batch", *flags, str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]
    with pytest.raises(SystemExit, match="0"):
        main(batch)
    found = serving.answers(serving.read_results(tmp_path / "out.jsonl"))
    assert found == {"tiny": plain, "a": adapted} and plain != adapted
    with pytest.raises(SystemExit, match=r"[1-9]"):
        main([*batch, "--adapter", "c"])
    assert "no adapter named 'c'" in capsys.readouterr().err


@pytest.mark.parametrize("fields", [{}, {"gpu_layers": 1}], ids=str)
def gpu_matches_cpu_with_mixed_adapters(gpu_device, tmp_path, fields):
    shape = replace(serving.SHAPE, layers=2, tied=False, keys={})
    path = synthetic.write(shape, tmp_path / "model.gguf")
    small = {"context_length": 64, "batch_tokens": 16, "max_sequences": 4}
    small["adapters"] = pair(tmp_path, shape)
    options = {"max_tokens": 4, "temperature": 0, "logprobs": shape.vocab, "logit_bias": {9: 1000}}
    results = [
        together(path, [[*range(3, 24)]], {**small, **own}, **options)  # 3 rows, replayed as 4
        for own in ({"device": gpu_device, "kernels": KERNELS, **fields}, {})
    ]
    ours, theirs = (
        np.array([[[row[t] for t in range(shape.vocab)] for row in r.logprobs] for r in replies])
        for replies in results
    )
    assert np.abs(ours - theirs).max() < 0.05
    assert np.abs(theirs - np.roll(theirs, 1, axis=0)).max(axis=2).min() > 0.25
