"""Seeded damage to model files: each mutant loads, or raises `ModelFileError`.

`CUCA_MUTATIONS` sets how many mutants a test tries.
"""

import json
import os
import random
from collections import Counter
from dataclasses import replace

import gguf
import pytest

import cuca
from checkpoints import CONFIGS, checkpoint_files
from cuca import LocalModelConfig, ModelFileError, sources
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES

MUTATIONS = int(os.environ.get("CUCA_MUTATIONS", 400))
NUMBERS = [
    0,
    1,
    2,
    3,
    8,
    9,
    31,
    33,
    255,
    2**16,
    2**24,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63,
    2**64 - 1,
]
NUMBERS += [0x7F800000, 0x7FC00000]  # infinity and NaN, as f32
VALUES = [None, True, -1, 0, 1, 3, 2**31, 10**40, 0.5, float("nan"), "", "\ud800", [], [[]], {}]


def damage_bytes(data, fields, draw):
    """`fields` are the (start, length) of the parts that hold counts, types and values."""
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 1, 2, 5])):
        start, length = draw.choice(fields)
        at, kind = min(start + draw.randrange(length), len(data) - 1), draw.random()
        if kind < 0.6:
            size = min(length, 8)
            data[start : start + size] = draw.choice(NUMBERS).to_bytes(8, "little")[:size]
        elif kind < 0.9:
            data[at] ^= 1 << draw.randrange(8)
        elif kind < 0.97:
            data[at : at + draw.randrange(9)] = draw.randbytes(draw.randrange(1, 9))
        else:
            return data[:at]
    return data


def damage_json(value, draw):
    if isinstance(value, dict | list) and value and draw.random() < 0.9:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if draw.random() < 0.1:
            del value[key]
        else:
            value[key] = damage_json(value[key], draw)
        return value
    return draw.choice(VALUES)


def header_fields(path):
    reader = gguf.GGUFReader(path)
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:20])]:
        start = field.offset
        for part in field.parts[:8]:
            # Values come oftener: their damage gets past the reader, to what must agree with it.
            yield from [(start, part.nbytes)] * (8 if part is field.parts[-1] else 1)
            start += part.nbytes


def use(path):
    with cuca.load(path, context_length=64, threads=1) as model:
        tokenizer = model.tokenizer
        tokenizer.decode(tokenizer.encode("<s>hello w1 é\n🦙</s>", special=True))
        model.complete([1, 5, 9], max_tokens=2)


def outcome(work, seed):
    try:
        work()
    except ModelFileError:
        return "refused"
    except Exception as error:
        if isinstance(error, cuca.CucaError) and "gave a NaN" in str(error):
            return "loads, and reports a NaN"  # a scale or a format that is valid, but wrong
        pytest.fail(f"mutant {seed}: {error!r}")
    return "works"


def test_mutated_gguf_files(tmp_path):
    originals = []
    for name in ("llama", "phi3", "gemma4", "qwen35moe", "gpt-oss"):
        shape = replace(SHAPES[f"tiny-{name}"], width=32, ffn=32, vocab=300, type="Q4_1")
        path = synthetic.write(shape, tmp_path / f"{name}.gguf")
        use(path)
        originals.append((path.read_bytes(), list(header_fields(path))))
    outcomes, path = Counter(), tmp_path / "mutant.gguf"
    for seed in range(MUTATIONS):
        draw = random.Random(seed)
        path.unlink(missing_ok=True)  # a mapped file must not be rewritten
        path.write_bytes(damage_bytes(*draw.choice(originals), draw))
        outcomes[outcome(lambda: use(path), seed)] += 1
    print(outcomes)
    assert min(outcomes["works"], outcomes["refused"]) > MUTATIONS // 20


def test_mutated_checkpoints(tmp_path):
    originals = [checkpoint_files(case, shards=2) for case in CONFIGS]
    (folder := tmp_path / "checkpoint").mkdir()
    config, outcomes = LocalModelConfig(folder, quantize="f16"), Counter()
    for seed in range(MUTATIONS // 4):
        draw = random.Random(seed)
        files = dict(draw.choice(originals))
        data = files[name := draw.choice([*files, "config.json", "tokenizer.json"])]
        if name.endswith(".json"):
            files[name] = json.dumps(damage_json(json.loads(data), draw)).encode()
        elif draw.random() < 0.3:
            files[name] = damage_bytes(data, [(0, 8), (8, 500)], draw)
        else:
            end = 8 + int.from_bytes(data[:8], "little")
            table = json.dumps(damage_json(json.loads(data[8:end]), draw)).encode()
            files[name] = len(table).to_bytes(8, "little") + table + data[end:]
        for name, data in files.items():
            (folder / name).write_bytes(data)
        outcomes[outcome(lambda: use(sources.convert(config, tmp_path / "out.gguf")), seed)] += 1
    print(outcomes)
    assert min(outcomes["works"], outcomes["refused"]) > MUTATIONS // 80
