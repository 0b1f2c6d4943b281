"""What version 0.1.0 stored still opens whole. That version wrote the files in `stored/`:

    cuca batch checkpoint in.jsonl -o out.jsonl -c 64 --temperature 0
    cuca verify converted.gguf --json > verify.json

`converted.gguf` and `converted.json` are the cache's entry for `checkpoint`.
"""

import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pytest

import cuca
from cuca import cli, sources
from serving import read_results

TESTS = Path(__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("CUCA_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(TESTS / "stored", tmp_path / "stored").resolve()


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        cli.main([str(argument) for argument in arguments])
    return ending.value.code, capsys.readouterr().out


def test_a_cached_conversion_is_listed_and_used_as_it_is(stored, tmp_path, capsys):
    # An entry holds its checkpoint's place and times, so those two are redone as 0.1.0 did them.
    def digest(value):
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]

    folder = stored / "checkpoint"
    files = [*sorted(folder.glob("*.json")), folder / "model.safetensors"]
    stamps = [(f.name, str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    record = json.loads((stored / "converted.json").read_bytes())
    record |= {"source": str(folder), "checkpoint": digest(stamps)}
    entry = tmp_path / f"cache/converted-v1/checkpoint-{digest(str(folder))}-q8_0.gguf"
    entry.parent.mkdir(parents=True)
    shutil.copy(stored / "converted.gguf", entry)
    entry.with_suffix(".json").write_text(json.dumps(record))

    assert sources.resolve(cuca.LocalModelConfig(folder), pytest.fail) == entry
    assert str(entry) in [model["path"] for model in json.loads(run(capsys, "list", "--json")[1])]
    (then,) = (r for r in read_results(stored / "out.jsonl") if r["custom_id"] == "short")
    with cuca.load(folder, threads=1) as model:
        now = model.chat("hello", max_tokens=3, temperature=0, ignore_eos=True)
    assert now.text == then["response"]["body"]["choices"][0]["message"]["content"]


def test_a_batch_job_resumes(stored, capsys):
    def resume(*flags):
        files = stored / "checkpoint", stored / "in.jsonl", "-o", stored / "out.jsonl"
        return run(capsys, "batch", *files, "--device", "cpu", "-t", 1, "-c", 128, *flags)[0]

    def results():
        return {result["custom_id"]: result for result in read_results(stored / "out.jsonl")}

    before = results()
    assert resume("--temperature", 1) == 1 and results() == before
    with (stored / "in.jsonl").open("a") as file:
        file.write('{"custom_id": "new", "url": "/v1/completions", "body": {"prompt": "he"}}')
    assert resume("--temperature", 0) == 0
    after = results()
    assert len(read_results(stored / "out.jsonl")) == 6
    assert {name for name in before if after[name] == before[name]} == {"short", "text", "bad"}
    assert after["cut"]["response"]["body"]["usage"]["completion_tokens"] == 100
    assert not after["refused"]["error"] and not after["new"]["error"]
    assert resume("--temperature", 0) == 0 and results() == after
    assert resume("--temperature", 0, "--kv-type", "q8_0") == 1


def test_a_verify_record_makes_its_row_and_has_todays_fields(stored, capsys):
    then = json.loads((stored / "verify.json").read_bytes())
    table = runpy.run_path(str(TESTS.parent / ".ci/support_table.py"))["table"]
    row = "| AMD EPYC (avx512) | real: checkpoint-q8_0 | 97.4% | 1.2e-02 |"
    assert row in table({"card.json": then}, {}, "0.1.0")
    arguments = "verify", stored / "converted.gguf", "--device", "cpu", "--json"
    now = json.loads(run(capsys, *arguments)[1])
    assert (now["format"], now["passed"]) == (1, True) and then.keys() <= now.keys()
    assert then["checks"][0].keys() <= now["checks"][0].keys()
