"""BERT and its relatives, from tiny checkpoints, against what transformers gave for them."""

import json
import pickle

import numpy as np
import pytest

import cuca
from backends import DEVICE
from cuca.cli import main
from encoders import CONTEXT, EMBEDDERS, LONG, ODD, QUERY, RERANKERS, TEXTS, record, write_encoder
from serving import serving

on_device = pytest.mark.gpu if DEVICE.required_feature else lambda test: test
PROMPTS = {"prompts": {"query": "the hat: ", "document": ""}, "default_prompt_name": "query"}


@pytest.fixture
def load(tmp_path):
    def loaded(case="bert", files=None, **fields):
        folder = write_encoder(tmp_path / case, case, **files or {})
        return cuca.load(folder, quantize="f16", cache_dir=tmp_path, threads=1, **fields)

    return loaded


@on_device
@pytest.mark.parametrize("case", EMBEDDERS)
def test_embeddings_match_transformers(load, case):
    with load(case, device=DEVICE) as model:
        assert model.capabilities.embeddings and model.context_length == CONTEXT
        packed = model.embed([*TEXTS, LONG], normalize=False, truncate=True)
        alone = [model.embed(text, normalize=False, truncate=True) for text in [*TEXTS, LONG]]
    for found in packed, alone:
        np.testing.assert_allclose(found, record()[case], atol=0.02 * record()[case].std())


@on_device
@pytest.mark.parametrize("case", RERANKERS)
def test_scores_match_transformers(load, case):
    with load(case, device=DEVICE) as model:
        scores = [*model.rerank(QUERY, [*TEXTS, LONG], truncate=True)]
        scores += [*model.rerank(LONG, ["hello", LONG[9:]], truncate=True)]
    np.testing.assert_allclose(scores, record()[case], atol=3e-3)


@pytest.mark.parametrize("case", ["bert", "xlm-roberta", "modernbert"])
def test_ids_match_hugging_faces_tokenizers(load, case):
    with load(case) as model:
        ids = [model.tokenizer.encode(text) for text in TEXTS + ODD]
        assert ids == json.loads(record()[f"{case}.ids"].item())
        many = [text * 40 for text in TEXTS + ODD] * 20  # enough for several threads
        encoded = model.tokenizer.native.encode_many([text.encode() for text in many], 9, None)
        alone = map(model.tokenizer.encode, many)
        assert encoded == [(len(ids), np.uint32(ids[:9]).tobytes()) for ids in alone]


def test_a_long_job_keeps_its_order_and_reports_progress(load):
    events = []
    with load(max_queue=0) as model:
        rows = model.embed(iter(TEXTS * 250), on_progress=events.append)
        np.testing.assert_allclose(rows, np.tile(model.embed(TEXTS), (250, 1)), atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, rtol=1e-5)
    assert (events[0], events[-1]) == (("embed", 0, 1250), ("embed", 1250, 1250))
    assert len(events) > 10 and events == sorted(events)


def test_too_long_a_text_is_named_before_any_is_run(load):
    events = []
    with load() as model, pytest.raises(cuca.ContextLengthError, match=r"text 700 .* 64") as raised:
        model.embed(["a"] * 700 + [LONG], on_progress=events.append)
    assert not events and pickle.loads(pickle.dumps(raised.value)).index == 700
    with load("bert-rank") as model, pytest.raises(cuca.ContextLengthError, match="text 1 "):
        model.rerank(QUERY, ["a", LONG])


def test_the_models_own_files_give_its_prompts_and_its_length(load):
    files = {
        "config_sentence_transformers": PROMPTS,
        "sentence_bert_config": {"max_seq_length": 16},
    }
    with load(files=files) as model:
        assert model.context_length == 16 and model.prompts == PROMPTS["prompts"]
        prefixed = model.embed("the hat: cat", prompt_name="document")
        np.testing.assert_array_equal(model.embed("cat"), prefixed)
        assert not np.allclose(model.embed("cat", prompt_name="document"), prefixed, atol=1e-2)
        with pytest.raises(cuca.ConfigError, match=r"no prompt 'passage'.* query"):
            model.embed("cat", prompt_name="passage")


def test_a_wrong_call_says_what_the_model_is_for(load):
    with load() as model, load("bert-rank") as ranker:
        calls = model.chat, model.complete, model.logits, model.chat_tokens, model.chat_stream
        for call in (*calls, lambda text: model.rerank(text, [text])):
            with pytest.raises(cuca.ConfigError, match="use `embed`"):
                call("hello")
        for call in ranker.chat, ranker.embed:
            with pytest.raises(cuca.ConfigError, match="use `rerank`"):
                call("hello")
        with pytest.raises(cuca.ConfigError, match=r"texts\[1\] holds a lone surrogate"):
            model.embed(["a", "b\ud800"])


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"context_length": 65}, "64 positions"),
        ({"batch_tokens": 32}, "one step"),
        ({"drafter": "mtp"}, "writes no text"),
        ({"files": {"1_Pooling/config": {"pooling_mode_max_tokens": True}}}, "max_tokens"),
        ({"files": {"modules": [{"type": "a.Transformer"}, {"type": "a.LSTM"}]}}, "LSTM"),
        ({"files": {"modules": {}}}, "modules.json is damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, fields, problem):
    with pytest.raises((cuca.ConfigError, cuca.ModelFileError), match=problem):
        load(**fields)


def test_the_routes(tmp_path):
    fields = {"quantize": "f16", "cache_dir": tmp_path, "context_length": CONTEXT}
    with serving(write_encoder(tmp_path / "rank", "bert-rank"), **fields) as server:
        body = {"query": QUERY, "documents": [*TEXTS, LONG]}
        assert server.post("/v2/rerank", body).status == 400
        results = server.ok("/v2/rerank", body | {"truncate": True})["results"]
        scores = {result["index"]: result["relevance_score"] for result in results}
        assert scores == pytest.approx(dict(enumerate(record()["bert-rank"][:6])), abs=3e-3)
    with serving(write_encoder(tmp_path / "embed", "bert"), **fields) as server:
        (entry,) = server.ok("/v1/embeddings", {"input": LONG, "truncate": True})["data"]
        expected = record()["bert"][-1]
        assert entry["embedding"] == pytest.approx(expected / np.linalg.norm(expected), abs=3e-3)
        refusal = server.post(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}
        )
        assert refusal.status == 400 and "embeds texts" in str(refusal)


def test_the_command(tmp_path, capfd, monkeypatch):
    def run(*arguments):
        fixed = ["embed", str(tmp_path / "bert"), "--quantize", "f16", "--no-normalize"]
        with pytest.raises(SystemExit) as ended:
            main([*fixed, "--cache-dir", str(tmp_path), *map(str, arguments)])
        return ended.value.code, capfd.readouterr()

    monkeypatch.delenv("CUCA_LOCAL_DEVICE", raising=False)
    write_encoder(tmp_path / "bert", "bert")
    lines, saved = tmp_path / "lines.txt", tmp_path / "rows.npy"
    lines.write_bytes("\r\n".join([*TEXTS, ""]).encode("utf-8-sig"))
    assert run("-f", lines, "-o", saved)[0] == 0
    np.testing.assert_allclose(np.load(saved), record()["bert"][:-1], atol=0.02)
    status, printed = run("-f", lines, "-o", lines)
    assert status == 1 and "must be a new file" in printed.err
    status, printed = run("hello", LONG, "--truncate")
    rows = [json.loads(line) for line in printed.out.splitlines()]
    np.testing.assert_allclose(rows, record()["bert"][[0, -1]], atol=0.02)
