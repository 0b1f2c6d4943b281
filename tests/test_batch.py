"""`cuca batch` on one machine."""

import asyncio
import codecs
import json
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest

import cuca
from cuca.batch import Job, Settings
from cuca.cli import main
from cuca.protocols import ApiError
from serving import (
    HELLO,
    TEMPLATE,
    answers,
    batch_file,
    batch_row,
    eventually,
    read_results,
    write_model,
)

FLAGS = ["--device", "cpu", "-t", "1", "-c", "512"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("batch"))


@pytest.fixture
def batch(path, tmp_path, capsys):
    """Runs the command on a file's bytes, and gives (status, results, stderr)."""

    def run(data, *flags, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        files = [str(path), str(tmp_path / "in.jsonl"), "--output", str(tmp_path / output)]
        with pytest.raises(SystemExit) as ending:
            main(["batch", *files, *FLAGS, *flags])
        results = None if ending.value.code else read_results(tmp_path / output)
        return ending.value.code, results, capsys.readouterr().err

    return run


def test_rows_equal_the_librarys_replies(path, batch):
    other = [
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}},
        {"custom_id": "vector", "url": "/v1/embeddings", "body": {"model": "m", "input": "a"}},
    ]
    _, results, _ = batch(batch_file(70) + "\n".join(map(json.dumps, other)), "--temp", "0.5")
    by_id = {result["custom_id"]: result for result in results}
    assert len(results) == len(by_id) == 72
    assert {(r["response"]["status_code"], r["error"]) for r in results} == {(200, None)}
    assert len(by_id["vector"]["response"]["body"]["data"][0]["embedding"]) == 64
    with cuca.load(path, threads=1) as model:
        expected = model.chat(**batch_row(69)["body"], temperature=0.5).text
    assert answers([by_id["row-69"]]) == {"row-69": expected}


def test_a_field_with_no_effect_is_named_once(batch):
    rows = [batch_row(number) for number in range(3)]
    lines = [json.dumps(row | {"body": row["body"] | {"wallpaper": 1}}) for row in rows]
    _, results, notes = batch("\n".join(lines))
    assert len(answers(results)) == 3 and notes.count("wallpaper") == 1


def test_a_bad_row_gets_an_error_with_its_line(batch):
    def changed(number, **fields):
        return json.dumps({**batch_row(number), **fields}).encode()

    long = {"messages": [{"role": "user", "content": "x" * 600}]}
    lines = {
        b"{oops": "not valid JSON",
        b'{"custom_id": "caf\xe9"}': "UTF-8",
        b"3": "JSON object",
        changed(1, custom_id=7): "custom_id",
        changed(2, url="/v1/images"): "url",
        changed(3, body={"messages": [], "stream": True}): "stream",
        changed(4, body=long): "512",
        changed(5, body={**long, "mirostat": 1}): "mirostat",
    }
    status, results, said = batch(b"\n\n".join([changed(0), *lines, changed(6)]))
    errors = {r["error"]["line"]: r["error"]["message"] for r in results if r["error"]}
    assert (status, len(results), len(errors)) == (0, 10, 8) and "8 of them errors" in said
    for index, cause in enumerate(lines.values()):
        assert cause in errors[3 + 2 * index]


def test_a_repeated_id_is_refused_before_any_work(batch, tmp_path):
    status, _, said = batch(batch_file(3) + json.dumps(batch_row(1)))
    assert status == 1 and "'row-1' is on both line 2 and line 4" in said
    assert not (tmp_path / "out.jsonl").exists()


def test_files_as_people_save_them(batch):
    clean = batch_file(3)
    expected = answers(batch(clean)[1])
    forms = [
        codecs.BOM_UTF8 + clean.replace("\n", "\r\n").encode(),
        "\n \n" + clean.replace("\n", "\r\r").rstrip(),
        clean.replace('"max_tokens": 4', '"max_tokens": 4.0').replace("POST", "post"),
        clean.replace("\n", "\n\ufeff") + "\x1a",
        *(clean.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ]
    for index, form in enumerate(forms):
        assert answers(batch(form, output=f"{index}.jsonl")[1]) == expected
    assert "no rows" in batch("\n")[2]
    assert "one whole JSON object" in batch(json.dumps([batch_row(0)], indent=1))[2]


def test_a_killed_job_resumes(path, batch, tmp_path):
    text, output = batch_file(300, max_tokens=40), tmp_path / "out.jsonl"
    expected = answers(batch(text, output="whole.jsonl")[1])
    command = [sys.executable, "-m", "cuca", "batch", path, tmp_path / "in.jsonl", "-o", output]
    with subprocess.Popen([*command, *FLAGS], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: output.exists() and output.read_bytes().count(b"\n") > 2)
        finally:
            process.kill()
    kept = output.read_bytes()[:-20]  # as if the kill had come in the middle of a write
    output.write_bytes(kept)
    _, results, said = batch(text)
    assert len(results) == 300 and answers(results) == expected and "Resuming" in said
    assert output.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert batch(text)[1] == results


def test_resuming_takes_corrected_rows_and_refuses_changed_ones(batch, tmp_path):
    good = batch_file(2)
    first = batch(good.replace('"body"', '"bdy"', 1))[1]
    second = batch(good)[1]
    assert [r["error"] for r in second] == [None, None] and second[0] in first
    assert "another request" in batch(good.replace("Row", "Line"))[2]
    assert "another request" in batch(good, "--temp", "0")[2]
    assert "another request" in batch(good, "--kv-type", "q8_0")[2]
    assert "another request" in batch(good, "--chat-template", TEMPLATE)[2]
    assert read_results(tmp_path / "out.jsonl") == second


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 90, "n": 2}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 90}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 90}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 90}),
    ],
)
def test_a_longer_context_answers_again_what_a_shorter_one_limited(batch, url, body):
    rows = {
        "whole": {"body": {"messages": HELLO, "max_tokens": 2}},
        "refused": {"url": "/v1/completions", "body": {"prompt": [5] * 70}},
        "cut": {"url": url, "body": body},
    }
    text = "\n".join(json.dumps({"custom_id": name, **row}) for name, row in rows.items())

    def run(context):
        return {r["custom_id"]: r for r in batch(text, "--ignore-eos", "-c", context)[1]}

    short = run("64")
    assert short["refused"]["error"] and run("64") == short
    long = run("256")
    assert long["whole"] == short["whole"] and not long["refused"]["error"]
    usage = long["cut"]["response"]["body"]["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 90 * body.get("n", 1)
    assert run("512") == long


def test_a_job_with_no_valid_row_fails(batch, tmp_path):
    status, _, said = batch("id,text\n1,Hi\n")
    assert status == 1 and "no valid row (line 1" in said and not (tmp_path / "out.jsonl").exists()
    status, _, said = batch('{"custom_id": "a", "body": {"question": "Hi"}}')
    assert status == 1 and "every row failed" in said


def test_resuming_knows_a_model_by_its_weights_and_not_its_name(path, batch, tmp_path):
    def resume(model):
        with pytest.raises(SystemExit) as ending:
            main(["batch", str(model), str(tmp_path / "in.jsonl"), "-o", str(output), *FLAGS])
        return ending.value.code

    batch(batch_file(1))
    output, weights = tmp_path / "out.jsonl", path.read_bytes()
    (tmp_path / "moved.gguf").write_bytes(weights)
    (tmp_path / path.name).write_bytes(weights[:-4200] + b"\1\2" + weights[-4198:])
    assert (resume(tmp_path / "moved.gguf"), resume(tmp_path / path.name)) == (0, 1)


@pytest.mark.parametrize(
    "content", ["notes", "notes\n", '{"id": 1, "error": 0, "cuca_format": 2}\n']
)
def test_another_file_is_not_written_over(batch, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    assert batch(batch_file(1))[0] == 1
    assert (tmp_path / "out.jsonl").read_text() == content
    assert "cannot be the input" in batch(batch_file(1), output="in.jsonl")[2]
    flags = "--chat-template", f"@{tmp_path / 'out.jsonl'}"
    assert "cannot be the input" in batch(batch_file(1), *flags)[2]


@pytest.mark.skipif(sys.platform == "win32", reason="the lock is flock")
def test_two_jobs_cannot_share_an_output(batch, tmp_path):
    (tmp_path / "other.jsonl").write_text(batch_file(1), encoding="utf-8")
    with closing(Job(tmp_path / "other.jsonl", tmp_path / "out.jsonl", Settings())):
        assert "another job" in batch(batch_file(1))[2]


def run_job(folder, answer):
    with closing(Job(folder / "in.jsonl", folder / "out.jsonl", Settings())) as job:
        asyncio.run(job.run(answer, 8, 512))


async def nothing(route, body):
    return {}


def test_a_failing_engine_stops_the_job_and_costs_no_row(tmp_path):
    async def broken(route, body):
        raise ApiError("the device is lost", 500)

    (tmp_path / "in.jsonl").write_text(batch_file(100), encoding="utf-8")
    with pytest.raises(cuca.CucaError, match="the device is lost"):
        run_job(tmp_path, broken)
    run_job(tmp_path, nothing)
    assert [result["error"] for result in read_results(tmp_path / "out.jsonl")] == [None] * 100


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(rows):
        (folder := tmp_path / str(rows)).mkdir()
        (folder / "in.jsonl").write_text(batch_file(rows), encoding="utf-8")
        tracemalloc.start()
        try:
            run_job(folder, nothing)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < peak(300) + 50_000
