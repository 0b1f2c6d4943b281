"""Tiny seeded encoder checkpoints, and the ids, embeddings and scores that transformers gives.

`python tests/encoders.py` records those again; it needs torch, transformers and sentencepiece.
"""

import base64
import functools
import json
import string
import tempfile
from pathlib import Path

import numpy as np

from checkpoints import safetensors, tokenizer, weights

RECORD = Path(__file__).with_name("encoders.npz")
CONTEXT = 64
TEXTS = ["hello", "", "Hello, wörld: the cat's hats!", "the hello cat " * 3, " ﬁne \t 猫 ☃☃ "]
QUERY, LONG = "the cat", "a hat, the cat and hello " * 20
# Only tokenized.
ODD = [
    "x" * 101,
    "cafe\u0301 ÅÉ İ",
    "a\0b\u200bc\ufffd\u00a0d",
    "ｈａｔ①",
    "a▁cat",
    "\r\n",
    "¿hat?—",
]
BASE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
}
ROBERTA = {"model_type": "xlm-roberta", "type_vocab_size": 1, "pad_token_id": 1}
ROBERTA["max_position_embeddings"] = CONTEXT + 2
MODERN = {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 8}
MODERN |= {"bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
GEMMA = {"model_type": "gemma3_text", "use_bidirectional_attention": True, "sliding_window": 8}
GEMMA |= {"head_dim": 32, "num_key_value_heads": 1, "sliding_window_pattern": 2}
# Each with its pooling, and the activation of its dense layer if it has one.
EMBEDDERS = {
    "bert": ({"model_type": "bert"}, "mean_tokens", None),
    "bert-dense": ({"model_type": "bert", "hidden_act": "gelu_new"}, "lasttoken", "Tanh"),
    "xlm-roberta": (ROBERTA, "cls_token", None),
    "nomic_bert": ({"model_type": "nomic_bert"}, "mean_tokens", None),
    "modernbert": (MODERN, "mean_tokens", None),
    "gemma": (GEMMA, "mean_tokens", "Identity"),
}
RERANKERS = {
    "bert-rank": {"model_type": "bert", "num_labels": 1},
    "bert-rank-classes": {"model_type": "bert", "num_labels": 2},
    "xlm-roberta-rank": ROBERTA | {"num_labels": 1},
    "modernbert-rank": MODERN | {"num_labels": 1, "classifier_pooling": "mean"},
}
DENSE = {"linear.weight": (48, 64), "linear.bias": (48,)}
WORDS = [*string.ascii_lowercase, "the", "cat", "hat", "hel", "lo", "he", "at", "ne", "猫"]


@functools.cache
def record():
    return dict(np.load(RECORD))


def config_of(case):
    if case in EMBEDDERS:
        return BASE | EMBEDDERS[case][0]
    return BASE | RERANKERS[case] | {"architectures": ["AnyForSequenceClassification"]}


def added(tokens):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": i, "content": text, "special": True, **flags} for i, text in enumerate(tokens)]


def tokenizer_of(family, charsmap):
    frame = {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]}
    if family == "xlm-roberta":
        specials = ["<s>", "<pad>", "</s>", "<unk>"]
        pieces = enumerate(["▁", *WORDS, *(f"▁{word}" for word in WORDS[20:]), ",", "1"])
        scores = [[text, 0.0] for text in specials] + [[p, -3 - n * 7 % 11 / 4] for n, p in pieces]
        cuts = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁"}]
        encoded = base64.b64encode(charsmap).decode()
        return {
            "added_tokens": added(specials),
            "normalizer": {"type": "Precompiled", "precompiled_charsmap": encoded},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
            "post_processor": frame
            | {"type": "RobertaProcessing", "cls": ["<s>", 0]}
            | {"trim_offsets": False, "add_prefix_space": False},
            "model": {"type": "Unigram", "unk_id": 3, "vocab": scores},
        }
    if family in ("modernbert", "gemma3_text"):
        made = tokenizer(sentencepiece=family == "gemma3_text")
        if family == "modernbert":
            made["normalizer"] = {"type": "NFC"}
            made["pre_tokenizer"]["trim_offsets"] = False
        else:
            made["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        return made | {"added_tokens": added(["<unk>", "<s>", "</s>"]), "post_processor": frame}
    specials = ["[UNK]", "[CLS]", "[SEP]"]
    tokens = [*specials, *WORDS, *(f"##{word}" for word in WORDS), *",:'!?"]
    changes = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {t: i for i, t in enumerate(tokens)}}
    return {
        "added_tokens": added(specials),
        "normalizer": {"type": "BertNormalizer", **changes},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": frame | {"cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": model,
    }


def seeded(config, shapes):
    """Gains lie round 1, however they are spelled."""
    tensors = weights(config, shapes)
    for name in tensors:
        tensors[name] += "LayerNorm" in name or "emb_ln" in name
    return tensors


def write_encoder(folder, case, known=None, **more):
    """`more` are further JSON files, by their names without `.json`."""
    known, config = known or record(), config_of(case)
    words = tokenizer_of(config["model_type"], known["charsmap"].tobytes())
    files = {"config": config, "tokenizer": words, "tokenizer_config": {"add_bos_token": True}}
    files["tokenizer_config"] |= {"add_eos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    tensors = {"model": seeded(config, json.loads(known[f"{case}.shapes"].item()))}
    if case in EMBEDDERS:
        _, pooling, dense = EMBEDDERS[case]
        kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), "Normalize"]
        files["modules"] = [
            {"path": f"{i}_{k}", "type": f"models.{k}"} for i, k in enumerate(kinds)
        ]
        files["1_Pooling/config"] = {f"pooling_mode_{pooling}": True}
        if dense:
            files["2_Dense/config"] = {"activation_function": f"torch.nn.{dense}"}
            tensors["2_Dense/model"] = weights(config, DENSE)
    data = {f"{name}.json": json.dumps(value).encode() for name, value in (files | more).items()}
    data |= {f"{name}.safetensors": safetensors(own) for name, own in tensors.items()}
    for name, content in data.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content)
    return folder


def made_charsmap(folder):
    import sentencepiece
    from sentencepiece import sentencepiece_model_pb2

    rules = {"\t": " ", "\r": " ", "\n": " ", "ﬁ": "fi", "①": "1", "e\u0301": "e", "\u200b": ""}
    rules |= {"ｈ": "h", "ａ": "a", "ｔ": "t", "H": "h"}
    lines = ([" ".join(f"{ord(c):X}" for c in side) for side in rule] for rule in rules.items())
    (folder / "rules.tsv").write_text("".join(f"{old}\t{new}\n" for old, new in lines))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=folder / "trained",
        model_type="char",
        normalization_rule_tsv=folder / "rules.tsv",
        minloglevel=2,
    )
    proto = sentencepiece_model_pb2.ModelProto.FromString((folder / "trained.model").read_bytes())
    return np.frombuffer(proto.normalizer_spec.precompiled_charsmap, np.uint8)


def add_recorded(known, case, folder):
    import tokenizers
    import torch
    import transformers
    from safetensors.numpy import load_file

    config, ranks = config_of(case), case in RERANKERS
    auto = transformers.AutoModelForSequenceClassification if ranks else transformers.AutoModel
    (folder / "config.json").write_text(json.dumps(config))
    auto.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: t.shape for name, t in load_file(folder / "model.safetensors").items()}
    known[f"{case}.shapes"] = np.array(json.dumps(shapes).encode())
    write_encoder(folder, case, known)
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = [words.encode(text, add_special_tokens=False).ids for text in TEXTS + ODD]
    known[f"{case}.ids"] = np.array(json.dumps(ids).encode())
    words.enable_truncation(CONTEXT)

    def run(*texts):
        encoded = words.encode(*texts)
        types = {"token_type_ids": torch.tensor([encoded.type_ids])}
        with torch.no_grad():
            outputs = model(torch.tensor([encoded.ids]), **types if case[:4] == "bert" else {})
        return outputs[0][0].numpy()

    if ranks:
        pairs = [*((QUERY, text) for text in [*TEXTS, LONG]), (LONG, "hello"), (LONG, LONG[9:])]
        logits = np.array([run(*pair) for pair in pairs])
        chances = np.exp(logits[:, -1]) / np.exp(logits).sum(axis=1)
        known[case] = chances if logits.shape[1] > 1 else logits[:, 0]
        return
    _, pooling, dense = EMBEDDERS[case]
    pooled = {"cls_token": slice(1), "lasttoken": slice(-1, None)}.get(pooling, slice(None))
    rows = np.array([run(text)[pooled].mean(axis=0) for text in [*TEXTS, LONG]])
    if dense:
        matrix, bias = weights(config, DENSE).values()
        rows = rows @ matrix.T + bias
    known[case] = np.tanh(rows) if dense == "Tanh" else rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        found = {"charsmap": made_charsmap(Path(root))}
        for each in EMBEDDERS | RERANKERS:
            Path(root, each).mkdir()
            add_recorded(found, each, Path(root, each))
    np.savez_compressed(RECORD, **found)
