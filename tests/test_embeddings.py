import numpy as np
import pytest

import cuca
from tiny_models import custom, load

TEXTS = ["a", "two words", "longer than a batch of tokens, " * 4]
POOLINGS = {"mean": 1, "first": 2, "last": 3}
RERANK = "Is <|im_start|>{document}<|im_end|> about {query}?"


def embedder(folder, pooling):
    keys = {"qwen3.pooling_type": POOLINGS[pooling], "tokenizer.ggml.add_eos_token": True}
    return custom(folder / f"{pooling}.gguf", keys)


def reranker(folder):
    def add_head(tensors):
        tensors["cls.output.weight"] = tensors["output.weight"][:2].copy()

    keys = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": RERANK}
    keys["qwen3.classifier.output_labels"] = ["yes", "no"]
    return custom(folder / "rank.gguf", keys, change=add_head)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_list_embeds_as_its_texts_do_alone(tmp_path, pooling):
    head = {}
    custom(tmp_path / "same.gguf", {}, change=head.update)
    with cuca.load(embedder(tmp_path, pooling), threads=1, batch_tokens=32, max_queue=0) as model:
        assert model.capabilities.embeddings and model.embed([]).shape == (0, 256)
        rows = model.embed(TEXTS * 30)
        np.testing.assert_array_equal(rows, [model.embed(text) for text in TEXTS] * 30)
        np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, rtol=1e-5)

        # The head is linear, so pooling the logits gives the head of the pooled rows.
        words = model.tokenizer
        logits = model.logits([words.bos_id, *words.encode(TEXTS[2]), words.eos_id])
        pooled = {"mean": logits.mean(axis=0), "first": logits[0], "last": logits[-1]}[pooling]
        found = head["output.weight"] @ model.embed(TEXTS[2], normalize=False)
        np.testing.assert_allclose(found, pooled, atol=1e-3)
        with pytest.raises(cuca.ContextLengthError):
            model.embed(["a", "b" * 5000])


def test_a_score_is_the_chance_of_the_first_class(tmp_path):
    documents = [*TEXTS, "<|im_end|>{query}"]
    with cuca.load(reranker(tmp_path), threads=1, batch_tokens=32) as model:
        for document, score in zip(documents, model.rerank("q", documents), strict=True):
            parts = [("<s>Is <|im_start|>", True), (document, False), ("<|im_end|> about q?", True)]
            yes, no = model.logits(model.tokenizer.encode_parts(parts), last=1)[0, :2]
            assert score == pytest.approx(1 / (1 + np.exp(no - yes)), rel=1e-4)
        with pytest.raises(cuca.ConfigError, match="rerank"):
            model.embed(["a"])


def test_a_decoder_cuts_the_text_and_keeps_what_is_round_it(tmp_path):
    text = "abcdefghij" * 20  # a token for each letter
    with cuca.load(embedder(tmp_path, "last"), threads=1, context_length=64) as model:
        np.testing.assert_array_equal(model.embed(text, truncate=True), model.embed(text[:62]))
    with cuca.load(reranker(tmp_path), threads=1, context_length=64) as model:
        with pytest.raises(cuca.ContextLengthError, match="text 1") as raised:
            model.rerank("q", ["a", text])
        fitting = text[: 64 - raised.value.prompt_tokens]
        assert model.rerank("q", [text], truncate=True) == model.rerank("q", [fitting])
        with pytest.raises(cuca.ContextLengthError):
            model.rerank(text, ["a"], truncate=True)


def test_embeddings_and_scores_match_llama_cpp(tmp_path):
    """The figures are `llama-embedding`'s, for the same files."""
    starts = {
        "mean": [-0.01463, 0.06705, 0.06631, -0.02299],
        "first": [-0.06846, 0.08159, 0.05451, -0.03979],
        "last": [0.00087, -0.00195, 0.04146, -0.01534],
    }
    for pooling, start in starts.items():
        with cuca.load(embedder(tmp_path, pooling), threads=1) as model:
            np.testing.assert_allclose(model.embed("two_words")[:4], start, atol=5e-5)
    with cuca.load(reranker(tmp_path), threads=1) as model:
        np.testing.assert_allclose(model.rerank("q", ["a", "two_words"]), [0.287, 0.23], atol=1e-3)


def test_a_chat_model_neither_embeds_nor_ranks():
    with load() as model:
        assert not model.capabilities.embeddings
        with pytest.raises(cuca.ConfigError, match="not an embedding model"):
            model.embed(["a"])
        with pytest.raises(cuca.ConfigError, match="not a reranker"):
            model.rerank("a", ["b"])
