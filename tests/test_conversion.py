"""Checkpoint conversion, and the cache that holds its results."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import cuca
from checkpoints import config_of, weights, write_checkpoint
from cuca import ClosedError, ConfigError, ModelFileError, Tokenizer, sources
from cuca._native import Gguf
from cuca.config import LocalModelConfig
from cuca.sources.checkpoint import Conversion


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUCA_CACHE_DIR", str(tmp_path / "a [cache] é"))
    return tmp_path / "a [cache] é"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "my [model] é")


def resolve(source, progress=None, cancelled=None, **fields):
    return sources.resolve(LocalModelConfig(source, **fields), progress, cancelled)


def converts(source):
    """Whether resolving `source` takes a conversion."""
    events = []
    Gguf(resolve(source, events.append))
    return bool(events)


def kept(cache):
    return sorted(path.suffix for path in cache.glob("*/*") if path.suffix != ".lock")


def floats(file):
    return {name: np.frombuffer(file.floats(name), np.float32) for name in file.tensors()}


@pytest.mark.parametrize("case", checkpoints.CONFIGS)
def test_converted_logits_are_those_of_transformers(tmp_path, case):
    with cuca.load(write_checkpoint(tmp_path / "m", case, shards=3), quantize="f16") as model:
        found = model.logits(checkpoints.PROMPT, last=2)
    assert checkpoints.matches(found, case)


def test_a_head_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    tensors = weights(config_of("llama"))
    copied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    for name, each in {"own": tensors, "copied": copied}.items():
        folder = write_checkpoint(tmp_path / name, tensors=each, tie_word_embeddings=True)
        assert ("output.weight" in Gguf(resolve(folder)).tensors()) == (name == "own")


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_next"])
def test_an_mtp_block_is_converted_for_drafting(tmp_path, case):
    tensors = weights(config_of(case))
    last = {name.partition("layers.1.")[2]: t for name, t in tensors.items() if "layers.1." in name}
    tensors |= {f"mtp.layers.0.{name}": values for name, values in last.items()}
    tensors["mtp.fc.weight"] = np.eye(64, 128, dtype=np.float32)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = np.full(64, 0.5, np.float32)
    folder = write_checkpoint(tmp_path / "m", case, tensors=tensors)
    with cuca.load(folder, quantize="f16", drafter="in-trunk") as model:
        assert checkpoints.matches(model.logits(checkpoints.PROMPT, last=2), case)
        drafted = model.complete(checkpoints.PROMPT, max_tokens=8, temperature=0).tokens
    with cuca.load(folder, quantize="f16") as model:
        assert model.complete(checkpoints.PROMPT, max_tokens=8, temperature=0).tokens == drafted
    assert set(floats(Gguf(resolve(folder)))["blk.2.nextn.hnorm.weight"]) == {1.5}


def test_experts_that_are_stored_transposed_convert_alike(tmp_path):
    tensors = weights(config_of("qwen3_vl_moe"))
    tensors |= {n: t.swapaxes(1, 2).copy() for n, t in tensors.items() if t.ndim == 3}
    published = write_checkpoint(tmp_path / "published", "qwen3_vl_moe", tensors=tensors)
    saved = write_checkpoint(tmp_path / "saved", "qwen3_vl_moe")
    assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == (4, 48, 64)
    np.testing.assert_equal(floats(Gguf(resolve(published))), floats(Gguf(resolve(saved))))


def test_a_missing_expert_is_named(tmp_path):
    tensors = {n: t for n, t in weights(config_of("qwen3_moe")).items() if "experts.1." not in n}
    with pytest.raises(ModelFileError, match=r"experts of 'model\.layers\.1.* have a gap"):
        resolve(write_checkpoint(tmp_path / "m", "qwen3_moe", tensors=tensors))


def test_shards_and_float_types_do_not_matter(tmp_path):
    variants = [("BF16", 1), ("F16", 2), ("F32", 5)]
    folders = [write_checkpoint(tmp_path / d, shards=n, dtype=d) for d, n in variants]
    first, *others = (floats(Gguf(resolve(folder))) for folder in folders)
    for other in others:
        np.testing.assert_equal(other, first)


def test_gemma_with_vision_converts_as_its_text_model(tmp_path):
    config = config_of("gemma3_text")
    tensors = {f"language_model.{name}": values for name, values in weights(config).items()}
    tensors["vision_tower.patches.weight"] = np.ones((2, 2, 2, 2), np.float32)
    options = {"tensors": tensors, "model_type": "gemma3", "text_config": config}
    both = write_checkpoint(tmp_path / "both", "gemma3_text", **options)
    text = write_checkpoint(tmp_path / "text", "gemma3_text")
    np.testing.assert_equal(floats(Gguf(resolve(both))), floats(Gguf(resolve(text))))


@pytest.mark.parametrize(
    ("quantize", "matrices", "embeddings", "error"),
    [("f16", "F16", "F16", 0), (None, "Q8_0", "Q8_0", 0.0012), ("q4_0", "Q4_0", "Q8_0", 0.032)],
)
def test_each_tensor_gets_the_format_that_it_can_have(
    folder, quantize, matrices, embeddings, error
):
    events = []
    file = Gguf(resolve(folder, events.append, quantize=quantize))
    formats = {name: format for name, (format, _) in file.tensors().items()}
    assert formats["blk.0.attn_v.weight"] == matrices
    assert formats["token_embd.weight"] == formats["output.weight"] == embeddings
    assert formats["blk.0.ffn_down.weight"] == "F16"  # its rows are not whole blocks
    assert formats["output_norm.weight"] == "F32"
    original = weights(config_of("llama"))["model.layers.0.self_attn.v_proj.weight"]
    assert np.abs(floats(file)["blk.0.attn_v.weight"] - original.ravel()).max() <= error
    done = [event.done for event in events]
    assert done == sorted(done) and events[-1] == ("convert", done[-1], done[-1])


def test_the_header_is_known_without_converting(folder, cache):
    outline = sources.header(LocalModelConfig(folder, quantize="q4_0"))
    assert not cache.exists()
    file = Gguf(resolve(folder, quantize="q4_0"))
    assert outline.tensors() == file.tensors()
    assert outline.metadata() == pytest.approx({k: file.metadata()[k] for k in outline.metadata()})


@pytest.mark.parametrize(
    ("case", "pieces"),
    [("qwen2", ["hello", " hello", "<think>"]), ("phi3", [" hello", " hello", "<think>"])],
)
def test_tokenizer_template_and_sampling_are_carried_over(tmp_path, case, pieces):
    path = resolve(write_checkpoint(tmp_path / "m", case))
    tokenizer, metadata = Tokenizer.from_gguf(path), Gguf(path).metadata()
    ids = tokenizer.encode("hello hello<think>")
    assert [tokenizer.token_bytes(token).decode() for token in ids] == pieces
    assert tokenizer.decode(tokenizer.encode("é <|turn|>"), special=False) == "é <|turn|>"
    assert (len(tokenizer), tokenizer.with_bos([]), tokenizer.end_ids) == (288, [1], {2, 3})
    assert metadata["tokenizer.chat_template"] == checkpoints.TEMPLATE
    assert (metadata["general.sampling.temp"], metadata["general.sampling.top_k"]) == (0.5, 20)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "'t5', and only llama, .*gemma3"),
        ({"quantization_config": {"bits": 4}}, "quantized checkpoint"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "`rope_type` = 'dynamic' is not supported"),
        ({"is_causal": False}, "`is_causal` = False"),
        ({"hidden_act": "relu"}, "`hidden_act` = 'relu'"),
        ({"hidden_size": None}, "lacks `hidden_size`"),
        ({"num_attention_heads": 0}, "`num_attention_heads` = 0"),
        ({"num_hidden_layers": 10**9}, "has 1000000000 layers"),
        ({"num_hidden_layers": 1}, "does not fit its config.json: .* the tensor `blk.1"),
        ({"num_hidden_layers": 3}, "does not fit its config.json: .* lacks the tensor `blk.2"),
        ({"num_key_value_heads": 4}, "does not fit its config.json: .* has 64 rows"),
        ({"head_dim": 48}, "not made of heads of 48"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tmp_path, cache, changes, message):
    with pytest.raises(ModelFileError, match=message):
        resolve(write_checkpoint(tmp_path / "m", **changes))
    assert kept(cache) == []


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, None, f"the shard '{SHARD}' is missing"),
        (SHARD, lambda data: data[:-1], f"{SHARD} is incomplete"),
        (SHARD, lambda data: data[:50], "ends inside its header"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SHARD, lambda data: data.replace(b'"BF16"', b'"I8"  ', 1), "as 'I8'"),
        (SHARD, lambda data: data.replace(b"[128, 64]", b"[129, 64]", 1), "impossible shape"),
        (SHARD, lambda data: data[:-2] + b"\xc0\x7f", "holds a NaN"),
        ("model.safetensors.index.json", lambda d: d.replace(b': "m', b': "../m'), "is missing"),
        ("config.json", None, "neither a GGUF file nor a checkpoint"),
        ("config.json", lambda data: b"<!DOCTYPE html>", "HTML page"),
        ("config.json", lambda data: b"[" * 100_000, "damaged"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: data.replace(b'"BPE"', b'"Unigram"'), "only BPE"),
        ("tokenizer.json", lambda data: data.replace(b"ByteLevel", b"Novel"), "unknown pre-tok"),
        ("tokenizer.json", lambda data: data.replace(b"hello", rb"\ud800"), "damaged"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, cache, name, change, message):
    path = write_checkpoint(tmp_path / "m", shards=2) / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(ModelFileError, match=message):
        resolve(path.parent)
    assert kept(cache) == []


def test_quantize_is_an_error_on_a_gguf_file(folder):
    with pytest.raises(ConfigError, match="is for checkpoints"):
        resolve(resolve(folder), quantize="q4_0")


def test_a_checkpoint_is_converted_once_until_it_changes(folder, cache):
    assert [converts(folder), converts(folder)] == [True, False]
    (folder / "chat_template.jinja").write_text("new")
    assert [converts(folder), converts(folder)] == [True, False]
    assert Gguf(resolve(folder)).metadata()["tokenizer.chat_template"] == "new"
    assert kept(cache) == [".gguf", ".json"]


@pytest.mark.parametrize(
    ("suffix", "change", "again"),
    [
        (".gguf", lambda data: data[:-1], True),
        (".gguf", lambda data: data[:-99] + bytes(99), True),
        (".gguf", lambda data: data, False),  # as when the cache is copied
        (".json", lambda data: data[:20], True),
        (".json", lambda data: json.dumps(json.loads(data) | {"version": 0}).encode(), True),
    ],
)
def test_a_damaged_entry_is_made_again(folder, suffix, change, again):
    model = resolve(folder)
    sound, path = model.read_bytes(), model.with_suffix(suffix)
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, (1, 1))
    assert converts(folder) == again
    assert model.read_bytes() == sound


@pytest.mark.parametrize("keys", [{"rope.freq_base": 9.0}, {"attention.key_length": None}])
def test_an_entry_with_other_keys_than_todays_is_made_again(folder, monkeypatch, keys):
    header = Conversion._header

    def earlier_header(conversion, source):
        merged = conversion.recipe.keys | keys
        conversion.recipe.keys = {key: value for key, value in merged.items() if value}
        return header(conversion, source)

    with monkeypatch.context() as patch:
        patch.setattr(Conversion, "_header", earlier_header)
        resolve(folder)
    assert [converts(folder), converts(folder)] == [True, False]


def test_a_cancelled_conversion_leaves_nothing(folder, cache):
    events = []
    with pytest.raises(ClosedError, match="cancelled"):
        resolve(folder, events.append, lambda: len(events) == 5)
    assert (len(events), kept(cache)) == (5, [])


def test_a_killed_conversion_is_cleared_away_by_the_next(folder, cache):
    script = (
        "import os, sys, cuca.config, cuca.sources\n"
        "config = cuca.config.LocalModelConfig(sys.argv[1])\n"
        "cuca.sources.resolve(config, lambda event: event.done and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == 9
    assert kept(cache) == [".partial"]
    (next(cache.glob("converted-*")) / "with-no-record.gguf").touch()
    resolve(folder, quantize="f16")  # another entry
    assert kept(cache) == [".gguf", ".json"]


def test_callers_at_once_share_one_conversion(folder):
    with ThreadPoolExecutor(4) as pool:  # the lock is a file's, so threads stand for processes
        assert sorted(pool.map(converts, [folder] * 4)) == [False, False, False, True]


def test_a_full_disk_is_named_and_leaves_nothing(folder, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ModelFileError, match="No space left"):
        patch.setattr(os, "fsync", full)
        resolve(folder)
    with monkeypatch.context() as patch, pytest.raises(ModelFileError, match="has 10 free"):
        usage = shutil.disk_usage(folder)._replace(free=10)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        resolve(folder)
    assert kept(cache) == []
    assert converts(folder)


def test_a_home_that_cannot_be_written_falls_back_but_a_chosen_folder_does_not(
    folder, tmp_path, monkeypatch, caplog
):
    (blocked := tmp_path / "file").touch()
    with pytest.raises(ModelFileError, match=f"{re.escape(str(blocked))}.* cannot be written"):
        resolve(folder, cache_dir=blocked)
    monkeypatch.delenv("CUCA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    monkeypatch.setenv("LOCALAPPDATA", str(blocked))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert Path(resolve(folder)).relative_to(tmp_path).parts[0].startswith("cuca-")
    assert "cannot be written" in caplog.text
