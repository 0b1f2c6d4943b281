"""`cuca batch` on tables. Most tests answer each row with its own prompt, and load no model."""

import asyncio
import csv
import datetime
import json
import subprocess
import sys
import tracemalloc
import unicodedata
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cuca
from cuca.batch import Settings
from cuca.batch.tables import Chat, TableJob, Template
from cuca.cli import main
from cuca.cli.table_flags import TableFlags
from cuca.protocols import ApiError
from encoders import write_encoder
from serving import eventually, write_model

EXAMPLES = Path(__file__).parents[1] / "examples"
FLAGS = ["--device", "cpu", "-t", "1"]
CLEAN = 'id,review,note\n007,"good, cheap",\n008,"two\nlines",x\n009,café {id},y\n'
REPLIES = [("007", "good, cheap"), ("008", "two\nlines"), ("009", "café {id}")]


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.fixture
def echo(tmp_path):
    """Runs a job whose replies are its prompts, and gives the output's rows."""

    def run(data, prompt="{review}", name="in.csv", to="out.csv", schema=None, **flags):
        async def answer(route, body):
            run.asked.append(text := body["messages"][-1]["content"])
            if text == "refused":
                raise ApiError("too long")
            await asyncio.sleep(0.01 * (len(run.asked) == 1))  # the first row ends last
            ending = "length" if text.endswith("...") else "stop"
            choice = {"message": {"content": text}, "finish_reason": ending}
            return {"choices": [choice], "usage": {"completion_tokens": 1}}

        source, output, run.asked = tmp_path / name, tmp_path / to, []
        if isinstance(data, pa.Table):
            pq.write_table(data, source)
        else:
            source.write_bytes(data if isinstance(data, bytes) else data.encode())
        rows = TableFlags(prompt, **flags).read(source, output)
        with closing(TableJob(rows, Chat(schema), output, Settings())) as job:
            asyncio.run(job.run(answer, 4, 512))
            job.write(flags.get("delimiter"))
        return read(output)

    return run


SAVED = {
    "clean": CLEAN,
    "semicolons": 'id;review;note\n007;good, cheap;\n008;"two\nlines";x\n009;café {id};y\n',
    "tabs": 'id\treview\tnote\n007\tgood, cheap\t\n008\t"two\nlines"\tx\n009\tcafé {id}\ty\n',
    "Excel's hint": "sep=,\n" + CLEAN,
    "a mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "empty rows": "\n" + CLEAN.replace("008", "\n  \n,,\n008") + ",,\n\x1a",
    "a title": "Reviews of March,,\n,,\n" + CLEAN,
    "a title that is a column's name": "Review\n" + CLEAN,
    "export details": "# From: a shop, a year, a day\nExported,today,by me\n\n" + CLEAN,
    "groups above": "Key,Texts,\n" + CLEAN,
    "names respelt": CLEAN.replace("review,", " REVIEW\xa0,"),
    "spaces": 'id, review, note\n007, "good, cheap",\n008, "two\nlines", x\n009, café {id}, y',
    "spare delimiters": CLEAN.replace(",\n", ",,\n").replace("e\n", "e,\n").replace("y\n", "y,\n"),
    "a short row": CLEAN.replace(",\n", "\n"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "spaces in the rows alone": CLEAN.replace(',"', ', "'),
    "a title with commas": "Reviews, March, 2025\n" + CLEAN,
    "a title over short rows": "March\n" + CLEAN.replace(",\n", "\n").replace("y\n", "y,\n"),
    "joined files": CLEAN.replace("008", "\ufeffid,review,note\n008"),
    "a pasted block": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(echo, form):
    rows = echo(SAVED[form])
    assert [name.lower() for name in rows[0]] == ["id", "review", "note", "reply", "error"]
    assert [(row["id"], row["reply"]) for row in rows] == REPLIES
    assert [(row["note"], row["error"]) for row in rows] == [("", ""), ("x", ""), ("y", "")]


@pytest.mark.parametrize(
    ("data", "replies"),
    [
        ("review\ngood, cheap\nbad; slow\n", ["good, cheap", "bad; slow"]),
        ('My report\n\nReview\n"a, b"\nreview\n', ["a, b", "review"]),
        ("review\nfine\nprice, review, all\nfair\n", ["fine", "price, review, all", "fair"]),
        (",review\n0,review\n1,b\n", ["review", "b"]),
        ("id\treview\n1\ta,review,b\n2\tc,d,e\n", ["a,review,b", "c,d,e"]),
        ('id\treview\n1\t"Dune is long\n2\tof 5"\n', ['"Dune is long', 'of 5"']),
        ('id\treview\n1\t"say ""hi"""\n', ['say "hi"']),
        ("id,review\n1,a,,\n2,b\n", ["a", "b"]),
        ('id,review\n1, "Dune" is long\n', ['"Dune" is long']),
        ("review\nprice, review, all\ngood, cheap\n", ["price, review, all", "good, cheap"]),
    ],
)
def test_data_is_not_taken_for_layout(echo, data, replies):
    assert [row["reply"] for row in echo(data)] == replies


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("A title\nid;text\n1;a\n2;b\n", "no column `review`. Its columns are `id`, `text`"),
        ("id,kind\n1,memo\n2,review\n3,memo\n", "`id`, `kind`. If the header is line 3"),
        ("Review\nid,text\n1,a\n", "names one column, but each row below has 2"),
        ("A title\nid,review\n1,a,b\n", "is line 2, give --header-line 2"),
        ("Review,REVIEW\na,b\n", "fits both column 1"),
        ('id,review\n1,a\n2,"open\n3,c\n', "row at line 3"),
        ("id,review\n1,good, cheap\n", "line 2 .* has 3 cells"),
        ("id,review,note\n1,good, cheap,\n2,bad,\n", "line 2 .* has 4 cells"),
        (CLEAN.encode("cp1252"), "line 5 .* --encoding"),
        ("id,review\n,\n", "no rows"),
        ("", "no rows"),
        ("review" + ",a" * 20_000 + "\n1", "16,384 columns"),
    ],
    ids=range(12),
)
def test_an_ambiguous_table_is_refused_with_the_cause(echo, tmp_path, data, cause):
    with pytest.raises(cuca.ConfigError, match=cause):
        echo(data)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_a_title_and_totals_are_pointed_out(echo, caplog):
    caplog.set_level("INFO", "cuca")
    assert len(echo(f"A title\n{CLEAN}Total,,3\n")) == 4
    assert "is line 2; what is above" in caplog.text and "line 7 looks like totals" in caplog.text


def test_flags_settle_what_is_ambiguous(echo, tmp_path):
    rows = echo(CLEAN.encode("cp1252"), encoding="cp1252")
    assert [(row["id"], row["reply"]) for row in rows] == REPLIES
    assert (tmp_path / "out.csv").read_text("utf-8").startswith("\ufeffid,")  # for Excel
    assert echo("March,2025\nid,review\n1,a\n", to="b.csv", header_line=2)[0]["reply"] == "a"
    echo("id^review\n1^a\n", to="c.csv", delimiter="^")
    assert (tmp_path / "c.csv").read_bytes() == b"id^review^reply^error\n1^a^a^\n"


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{a.b} {c: [d]} { a.b }", "{c: [d]} 2 {c: [d]}"),
        ('{{a.b}} {{"k": {{"l": {c: [d]}}}}}', '{a.b} {"k": {"l": 2}}'),
        ('{"k": {"l": {c: [d]}}} {}', '{"k": {"l": 2}} {}'),
    ],
)
def test_templates(text, filled):
    assert Template(text).fill({"a.b": "{c: [d]}", "c: [d]": "2"}) == filled


@pytest.mark.parametrize("to", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_each_format_to_each_other(echo, kind, to):
    texts = ["a\tb", "refused", " ", "a\tb", 'c "d"\u2028']
    rows = [{"id": f"00{n}", "review": text} for n, text in enumerate(texts)]
    data = {
        "csv": 'id,review\n000,a\tb\n001,refused\n002, \n003,a\tb\n004,c "d"\u2028',
        "jsonl": "\n".join(map(json.dumps, rows)),
        "parquet": pa.Table.from_pylist(rows),
    }
    found = echo(data[kind], name=f"in.{kind.upper()}", to=f"out.{to}")
    assert [{"id": row["id"], "review": row["review"]} for row in found] == rows
    assert [row["reply"] or None for row in found[:4]] == ["a\tb", None, None, "a\tb"]
    errors = [None, "too long", "the row has nothing in `review`", None, None]
    assert [row["error"] or None for row in found] == errors


def test_parquet_keeps_its_types(echo, tmp_path):
    table = pa.table(
        {
            "review": pa.array(["a", "b"]).dictionary_encode(),
            "at": pa.array([1, None], pa.timestamp("ns")),
            "day": [datetime.date(2025, 1, 2), None],
            "price": [Decimal("1.50"), None],
            "score": pa.array([0.1, None], pa.float32()),
            "more": [{"tags": [b"x"]}, None],
        }
    )
    rows = echo(table, "{review} {at} {day} {price} {score} {more}", "in.parquet", "out.jsonl")
    first = 'a 1970-01-01 00:00:00.000000001 2025-01-02 1.50 0.1 {"tags": ["eA=="]}'
    assert [row["reply"].strip() for row in rows] == [first, "b"]
    echo(table, name="in.parquet", to="out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select(range(6)) == table
    with pytest.raises(cuca.ConfigError, match="cannot be read as Parquet"):
        echo(CLEAN, name="in.parquet")


def test_json_values_lose_nothing(echo, tmp_path):
    first = '{"review": 1.50, "n": 9007199254740993, "mixed": 1, "tags": [], "day": "2025-01-02"'
    data = first + '}\n\n{"review": 2, "mixed": "a", "tags": ["\\ud800"], "late": true}\n'
    assert [row["reply"] for row in echo(data, name="in.jsonl", to="out.jsonl")] == ["1.50", "2"]
    assert (tmp_path / "out.jsonl").read_text().startswith(first)
    one, two = (list(row.values())[:6] for row in echo(data, name="in.jsonl", to="out.parquet"))
    assert one == [1.5, 9007199254740993, "1", [], "2025-01-02", None]
    assert two == [2, None, "a", ["\\ud800"], None, True]
    with pytest.raises(cuca.ConfigError, match="line 4 is not"):
        echo(data + "{oops\n", name="in.jsonl")


def test_a_reply_stays_text_in_a_spreadsheet(echo):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\r=A1"], ["-2.5", "a\r=b"]
    data = "\n".join(json.dumps({"review": text}) for text in formulas + harmless)
    for to in ("out.csv", "out.tsv"):
        rows = echo(data, name="in.jsonl", to=to)
        expected = [f"'{text}" for text in formulas] + harmless
        assert [row["reply"] for row in rows] == [row["review"] for row in rows] == expected
    assert echo(data, name="in.jsonl", to="out.jsonl")[0]["reply"] == "=1+1"
    assert echo("review\n=1+1", to="b.csv") == [{"review": "=1+1", "reply": "'=1+1", "error": ""}]


def test_a_schemas_fields_become_columns_and_replace_none(echo):
    fields = {
        "Review": {"$ref": "#/$defs/mood"},
        "stars": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "error": {"type": "object"},
    }
    schema = {"properties": fields, "$defs": {"mood": {"enum": ["=)", "=("]}}}
    whole = '{"Review": "=)", "stars": -4.0, "tags": ["a"], "error": {"b": 1}}'
    replies = [whole, "{}", '{"stars": ...', f'{{"stars": {2**70}}}']
    data = "\n".join(json.dumps({"review": reply}) for reply in replies)
    rows = echo(data, name="in.jsonl", to="out.parquet", schema=schema)
    assert list(rows[0]) == ["review", "Review_2", "stars", "tags", "error_2", "error"]
    assert list(rows[0].values()) == [whole, "=)", -4, ["a"], '{"b": 1}', None]
    assert set(rows[1].values()) == {"{}", None}
    assert "cut before its end" in rows[2]["error"] and "64 bits" in rows[3]["error"]
    row = echo(data, name="in.jsonl", schema=schema | {"additionalProperties": True})[0]
    assert list(row.values())[1:] == ["'=)", "-4", '["a"]', '{"b": 1}', whole, ""]


def test_a_finished_job_answers_only_new_and_corrected_rows(echo):
    echo("review\na\nrefused\nb\na\n")
    rows = echo("review\nnew\nb\na\nmended\na\na\n")
    assert [row["reply"] for row in rows] == ["new", "b", "a", "mended", "a", "a"]
    assert echo.asked == ["new", "mended", "a"]
    assert echo("review\nnew\nb\na\nmended\na\na\n") == rows and echo.asked == []


def test_nothing_but_the_jobs_own_table_is_replaced(echo, tmp_path):
    output = tmp_path / "out.csv"
    output.write_text("notes")
    with pytest.raises(cuca.ConfigError, match="not as this job wrote it"):
        echo(CLEAN)
    with pytest.raises(cuca.ConfigError, match="cannot be the input"):
        echo(CLEAN, to="in.csv")
    assert output.read_text() == "notes" and len(list(tmp_path.iterdir())) == 2
    output.unlink()
    rows = echo(CLEAN)
    for data, prompt in ((CLEAN, "Now {review}"), ("review\nanother month\n", "{review}")):
        with pytest.raises(cuca.ConfigError, match="answers from another prompt"):
            echo(data, prompt)
    assert read(output) == rows
    output.write_bytes(output.read_bytes() + b"edited\n")
    with pytest.raises(cuca.ConfigError, match="not as this job wrote it"):
        echo(CLEAN)
    output.unlink()
    assert echo(CLEAN) == rows and echo.asked == []
    output.unlink()
    assert echo(CLEAN, "Now {review}")[0]["reply"] == "Now good, cheap"


def test_rows_stay_with_their_answers_across_parquets_batches(echo):
    rows = echo("review\n" + "".join(f"{n}\n" for n in range(1100)), to="out.parquet")
    assert [(row["review"], row["reply"]) for row in rows] == [(f"{n}",) * 2 for n in range(1100)]


def test_memory_does_not_grow_with_the_rows(tmp_path):
    async def answer(route, body):
        return {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}

    def peak(rows):
        source, output = tmp_path / f"{rows}.csv", tmp_path / f"{rows}.tsv"
        source.write_text("review\n" + "".join(f"Row {n}\n" for n in range(rows)))
        tracemalloc.start()
        try:
            prompt = TableFlags("{review}").read(source, output)
            with closing(TableJob(prompt, Chat(None), output, Settings())) as job:
                asyncio.run(job.run(answer, 8, 512))
                job.write()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < peak(300) + 50_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tables"))


@pytest.fixture
def batch(path, tmp_path, capsys):
    """Runs the command on the sample table, and gives (the output's rows or None, stderr)."""

    def run(*flags, model=path, source=EXAMPLES / "reviews.csv", to="out.csv"):
        with pytest.raises(SystemExit) as ending:
            main(["batch", *map(str, (model, source, "-o", tmp_path / to, *FLAGS, *flags))])
        return None if ending.value.code else read(tmp_path / to), capsys.readouterr().err

    return run


def test_rows_equal_the_librarys_replies(path, batch, tmp_path):
    (tmp_path / "system.txt").write_text("You sell a {product}.\n")
    flags = ["--system", f"@{tmp_path / 'system.txt'}", "--temp", 0, "-n", 6, "-c", 512]
    rows, said = batch("--prompt", "@{id}: {Review Text}", *flags, to="out.jsonl")
    assert "replies were cut" in said
    with cuca.load(path, threads=1, context_length=512) as model:
        for given, row in zip(read(EXAMPLES / "reviews.csv"), rows, strict=True):
            messages = [
                {"role": "system", "content": f"You sell a {given['product']}."},
                {"role": "user", "content": f"@{given['id']}: {given['review_text']}"},
            ]
            reply = model.chat(messages, temperature=0, max_tokens=6).text
            assert row == given | {"reply": reply, "error": None}


def test_the_sample_schema_and_a_longer_context(batch):
    flags = "--prompt", "{review_text}", "--schema", f"@{EXAMPLES / 'reviews.schema.json'}"
    assert "every row failed" in batch(*flags, "-c", 64)[1]
    rows, _ = batch(*flags, "-c", 1024)
    assert {row["sentiment"] for row in rows} <= {"positive", "negative"}
    assert {row["stars"] for row in rows} <= {*"12345"} and {row["error"] for row in rows} == {""}


def test_embeddings(path, batch, tmp_path):
    texts = [row["product"] for row in read(EXAMPLES / "reviews.csv")]
    encoder, cache = write_encoder(tmp_path / "bert", "bert"), tmp_path / "cache"
    for model, to, flags in ((encoder, "a.parquet", ()), (path, "b.csv", ("--embed", "-c", 64))):
        rows, _ = batch("--prompt", "{product}", "--cache-dir", cache, *flags, model=model, to=to)
        vectors = [json.loads(str(row["embedding"])) for row in rows]
        with cuca.load(model, threads=1, cache_dir=cache) as loaded:
            np.testing.assert_allclose(vectors, loaded.embed(texts), atol=1e-6)
    assert pq.read_schema(tmp_path / "a.parquet").field("embedding").type.value_type == pa.float32()


@pytest.mark.parametrize(
    ("flags", "files", "cause"),
    [
        (["--prompt", "{text}"], {"model": "none.gguf"}, "columns are `id`, `product`"),
        ([], {}, "needs a prompt"),
        (["--system", "Hi"], {"source": "in.jsonl", "to": "out.jsonl"}, "with --system"),
        (["--prompt", "{{id}}"], {}, "names no column"),
        (["--prompt", "{id}"], {"to": "out.xlsx"}, "must end in .csv"),
        (["--prompt", "{id}", "--encoding", "rot13"], {}, "not known"),
        (["--prompt", "{id}", "--truncate"], {}, "add --embed"),
        (["--prompt", "{id}", "--embed", "--top-k", 1], {}, "no use for --top-k"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(batch, tmp_path, flags, files, cause):
    rows, said = batch(*flags, **files)
    assert rows is None and cause in said and not list(tmp_path.iterdir())


def test_a_killed_job_resumes(path, batch, tmp_path):
    source, journal = tmp_path / "in.csv", tmp_path / "out.csv.journal"
    source.write_text("id,text\n" + "".join(f"{n:04},Row {n % 150}\n" for n in range(300)))
    flags = ["--prompt", "{text}", "--temp", "0", "-n", "40", "-c", "512", "--regex", "[a-z]+"]
    command = [sys.executable, "-m", "cuca", "batch", path, source, "-o", tmp_path / "out.csv"]
    with subprocess.Popen([*command, *FLAGS, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 2)
        finally:
            process.kill()
    journal.write_bytes(journal.read_bytes()[:-20])  # as if in the middle of a write
    rows, said = batch(*flags, source=source)
    assert "Resuming" in said and rows == batch(*flags, source=source, to="whole.csv")[0]
    assert [row["id"] for row in rows] == [f"{n:04}" for n in range(300)]
