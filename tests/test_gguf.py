"""The GGUF reader: what it gives for sound files, and how it names what is wrong with others."""

import os
import struct

import gguf
import numpy as np
import pytest

from cuca import ModelFileError
from cuca._native import Gguf
from cuca.verify.tensors import block_of, dequantize, kind_of
from gguf_files import some_tensors, write_gguf

FORMATS = (  # noqa: SIM905
    "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 "
    "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S IQ1_M NVFP4 Q1_0 Q2_0 TQ1_0 TQ2_0"
).split()


def string(text):
    return struct.pack("<Q", len(text)) + text


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw(keys=(), tensors=(), version=3):
    counts = struct.pack("<IQQ", version, len(tensors), len(keys))
    return b"GGUF" + counts + b"".join([*keys, *tensors]) + bytes(1024)


def number(key, value):
    return string(key) + struct.pack("<II", 4, value)


def test_metadata_and_tensors_come_back_as_written(tmp_path):
    keys = {"a.int": 7, "a.float": 0.5, "a.flag": True, "a.text": "é\0", "a.list": [1, -2, 3]}
    keys |= {"a.words": ["x", "yz"], "general.alignment": 256}
    tensors = some_tensors()
    path = tmp_path / "a b\n%é'.gguf"
    file = Gguf(write_gguf(path, keys | {"tokenizer.ggml.tokens": ["a"]}, tensors))
    assert file.metadata() == keys | {"general.architecture": "llama"}
    assert file.tensors() == dict.fromkeys(tensors, ("F32", (2, 32)))
    assert all(file.floats(name) == values.tobytes() for name, values in tensors.items())
    with pytest.raises(ModelFileError, match="has no `absent`"):
        file.floats("absent")


@pytest.mark.parametrize("name", FORMATS)
def test_format_dequantizes_as_the_gguf_package_does(tmp_path, name):
    kind = kind_of(name)
    block, size = block_of(kind)
    rows = np.random.default_rng(0).integers(0, 256, (96, 512 // block * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = dequantize(rows, kind)
    grid = getattr(getattr(gguf.quants, name, None), "grid", None)
    codebook = None if grid is None else grid.astype(np.int8).tobytes()

    header = raw(tensors=[tensor(shape=(512, 96), kind=kind)])[:96]  # padded to its alignment
    (tmp_path / "f.gguf").write_bytes(header + rows.tobytes())
    file = Gguf(tmp_path / "f.gguf")
    assert file.tensors() == {"t": (name, (96, 512))}
    found = np.frombuffer(file.floats("t", codebook), np.float32).reshape(expected.shape)
    # Random bytes make some scales infinite or NaN, which no model has.
    finite = np.isfinite(expected)
    assert finite.mean() > 0.9
    np.testing.assert_array_equal(found[finite], expected[finite])
    if codebook:
        with pytest.raises(ModelFileError, match="needs a codebook"):
            file.floats("t")


def test_an_unknown_format_is_named_with_the_supported_ones(tmp_path):
    (path := tmp_path / "f.gguf").write_bytes(raw(tensors=[tensor(shape=(256,), kind=15)]))
    with pytest.raises(ModelFileError, match=r"`t`.*Q8_K, type 15") as caught:
        Gguf(path)
    assert set(str(caught.value).split("formats are ")[1].split(", ")) == set(FORMATS)


def test_a_file_cut_anywhere_is_incomplete(tmp_path):
    path = write_gguf(tmp_path / "f.gguf", {"k": ["ab", "c"], "n": [1, 2]}, some_tensors(2))
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ModelFileError, match=r"f\.gguf is incomplete"):
            Gguf(path)


def test_the_last_tensor_is_padded_wholly_or_not_at_all(tmp_path):
    path = write_gguf(tmp_path / "f.gguf", tensors={"t": np.ones(1, np.float32)})
    size = path.stat().st_size
    os.truncate(path, size - 1)
    with pytest.raises(ModelFileError, match="is incomplete"):
        Gguf(path)
    os.truncate(path, size - 28)
    assert Gguf(path).floats("t") == struct.pack("f", 1)


BAD_FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\xef\xbb\xbf\n <!DOCTYPE html><html>",
    "old GGML": b"tjgg\x03\0\0\0",
    "safetensors": struct.pack("<Q", 80) + b'{"__metadata__":',
    "PyTorch": b"PK\x03\x04",
    "incomplete download": bytes(4096),
    "starts with `hello`": b"hello",
    "version 1;": raw(version=1),
    "big-endian": raw(version=3 << 24),
    "tensors, over the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0),
    "keys, over the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40),
    "name, over the limit": raw([struct.pack("<Q", 2**64 - 1)]),
    "string, over the limit": raw([string(b"k") + struct.pack("<IQ", 8, 2**62)]),
    "array, over the limit": raw([string(b"k") + struct.pack("<IIQ", 9, 0, 2**61)]),
    "array of arrays": raw([string(b"k") + struct.pack("<IIQ", 9, 9, 1)]),
    "value type 99": raw([string(b"k") + struct.pack("<I", 99)]),
    "not UTF-8": raw([number(b"\xff", 1)]),
    "key `k` twice": raw([number(b"k", 1)] * 2),
    "alignment, 0,": raw([number(b"general.alignment", 0)]),
    "alignment, 24,": raw([number(b"general.alignment", 24)]),
    "5 dimensions": raw(tensors=[tensor(shape=(1,) * 5)]),
    r"impossible shape \[0, 32\]": raw(tensors=[tensor(shape=(32, 0))]),
    r"impossible shape \[2147": raw(tensors=[tensor(shape=(2**31,) * 4)]),
    "rows of 33": raw(tensors=[tensor(shape=(33,), kind=8)]),
    "offset 4,": raw(tensors=[tensor(offset=4)]),
    "offset 18446744073709551584": raw(tensors=[tensor(offset=2**64 - 32)]),
    "overlap": raw(tensors=[tensor(), tensor(b"u", offset=96)]),
    "`t` comes twice": raw(tensors=[tensor(), tensor(offset=128)]),
    "name must end in": raw([number(b"split.count", 2)]),
    "`split.no` is 2": raw([number(b"split.count", 2), number(b"split.no", 2)]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, message):
    (path := tmp_path / "f.gguf").write_bytes(BAD_FILES[message])
    with pytest.raises(ModelFileError, match=r"f\.gguf .*" + message):
        Gguf(path)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    with pytest.raises(ModelFileError, match="does not exist"):
        Gguf(tmp_path / "absent.gguf")
    with pytest.raises(ModelFileError, match="not a regular file"):
        Gguf(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(ModelFileError, match="not a regular file"):
            Gguf(tmp_path / "pipe")


def test_projectors_and_adapters_are_not_models(tmp_path):
    with pytest.raises(ModelFileError, match="vision or audio projector"):
        Gguf(write_gguf(tmp_path / "mmproj.gguf", architecture="clip"))
    adapter = write_gguf(tmp_path / "lora.gguf", {"general.type": "adapter"}, some_tensors(1))
    with pytest.raises(ModelFileError, match="is a LoRA adapter"):
        Gguf(adapter)
    assert list(Gguf(adapter, adapter=True).tensors()) == ["t0"]
    with pytest.raises(ModelFileError, match="is not a LoRA adapter"):
        Gguf(write_gguf(tmp_path / "model.gguf"), adapter=True)


@pytest.fixture
def shards(tmp_path):
    write_gguf(tmp_path / "m.gguf", {"k": 1}, some_tensors(5), split_max_tensors=2)
    return [tmp_path / f"m-0000{i}-of-00003.gguf" for i in (1, 2, 3)]


def test_any_shard_opens_the_whole_set(shards, tmp_path):
    (tmp_path / "link.gguf").symlink_to(shards[1])
    expected = {name: values.tobytes() for name, values in some_tensors(5).items()}
    for path in [*shards, tmp_path / "link.gguf"]:
        file = Gguf(path)
        assert file.metadata()["k"] == 1
        assert {name: file.floats(name) for name in file.tensors()} == expected


@pytest.mark.parametrize("missing", [0, 2])
def test_a_missing_shard_is_named(shards, missing):
    shards[missing].unlink()
    with pytest.raises(ModelFileError, match=f"{shards[missing].name} is missing"):
        Gguf(shards[1])


def test_a_cut_or_foreign_shard_is_named(shards, tmp_path):
    os.truncate(shards[2], shards[2].stat().st_size - 1)
    with pytest.raises(ModelFileError, match=f"{shards[2].name} is incomplete"):
        Gguf(shards[0])
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(ModelFileError, match="should be shard 3 of 3, but is shard 2 of 3"):
        Gguf(shards[0])
    write_gguf(tmp_path / "other.gguf", tensors=some_tensors(6), split_max_tensors=2)
    (tmp_path / "other-00003-of-00003.gguf").replace(shards[2])
    with pytest.raises(ModelFileError, match="declares 5 tensors but holds 6"):
        Gguf(shards[0])
