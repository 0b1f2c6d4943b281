"""Seeded EAGLE-3 and DFlash files, and their mathematics in float64, apart from cuca's graphs."""

from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES, Shape
from gguf_files import write_gguf

MODEL = replace(SHAPES["tiny-llama"], tied=False, keys={})
TAPS, MASK = [1, 3, 2], 7
WINDOWED = {"attention.sliding_window": 20, "attention.sliding_window_pattern": [True, False]}


@dataclass
class Case:
    arch: str
    keys: dict = field(default_factory=dict)
    extra: tuple = ()  # the optional tensors that it has
    width: int = MODEL.width


CASES = {
    "eagle3": Case("eagle3", extra=("d2t",)),
    "eagle3-normed": Case(
        "eagle3",
        {"norm_before_residual": True, "norm_before_fc": True},
        ("token_embd", "output"),
        width=128,
    ),
    "dflash": Case("dflash", {"block_size": 6}),
    "dflash-windowed": Case(
        "dflash",
        {**WINDOWED, "embedding_scale": 3.0, "hidden_activation": "gelu"},
        ("d2t", "post_attention_norm", "post_ffw_norm"),
    ),
    "dflash-causal": Case("dflash", {"attention.causal": True}, ("token_embd",)),
}


def filled(tensors):
    kind = synthetic.Type.F32
    return {
        name: synthetic.fill(name, size, role, kind, 5).view("float32").reshape(size)
        for name, size, role in tensors
    }


def write_model(path):
    return synthetic.write(MODEL, path, seed=5), filled(synthetic.tensors(MODEL))


def write(case, path, model=MODEL, taps=TAPS):
    """Gives the drafter's tensors."""
    eagle, width = case.arch == "eagle3", case.width
    keys = {"target_layers": taps, **case.keys}
    shape = Shape(case.arch, width, layers=1 if eagle else 2, keys=keys, vocab=model.vocab)
    like = replace(shape, arch="llama" if eagle else "qwen3")
    tensors = [("output_norm.weight", (width,), "gain")]
    tensors.append(("fc.weight", (width, len(taps) * model.width), "matrix"))
    for layer in range(shape.layers):
        for name, size, role in synthetic.layer_tensors(like, layer):
            doubled = eagle and name.startswith(("attn_q", "attn_k", "attn_v"))
            tensors.append((f"blk.{layer}.{name}", (size[0], 2 * width) if doubled else size, role))
        norms = ["attn_norm_2"] if eagle else [name for name in case.extra if "norm" in name]
        tensors += [(f"blk.{layer}.{name}.weight", (width,), "gain") for name in norms]
    if not eagle or keys.get("norm_before_fc"):
        size = len(taps) * model.width if eagle else width
        tensors.append(("enc.output_norm.weight", (size,), "gain"))
    for name in {"token_embd", "output"} & set(case.extra):
        tensors.append((f"own.{name}.weight", (model.vocab, width), "matrix"))
    if "d2t" in case.extra:
        tensors.append(("own.output.weight", (200, width), "matrix"))
    values = {name.removeprefix("own."): value for name, value in filled(tensors).items()}
    if "d2t" in case.extra:
        values["d2t"] = np.random.default_rng(0).permutation(np.arange(3, model.vocab))[:200]
    writer = mock.Mock()
    synthetic.add_metadata(writer, shape)
    words = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": writer.add_token_list.call_args.args[0],
        "tokenizer.ggml.token_type": writer.add_token_types.call_args.args[0],
        "tokenizer.ggml.scores": writer.add_token_scores.call_args.args[0],
        "tokenizer.ggml.mask_token_id": MASK,
    }
    write_gguf(path, {**synthetic.metadata(shape), **words}, values, case.arch)
    return values


class Network:
    """Heads of 64 columns, and two queries for each key."""

    def __init__(self, tensors):
        self.tensors = tensors

    def get(self, name):
        return self.tensors[f"{name}.weight"].astype(np.float64)

    def norm(self, name, x):
        """Where the file has it."""
        if f"{name}.weight" not in self.tensors:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.get(name)

    def attend(self, at, rows, sees, pairs):
        """`sees` is [queries, rows]: the queries are the last rows."""
        q, k, v = (
            (rows @ self.get(f"{at}.attn_{part}").T).reshape(len(rows), -1, 64) for part in "qkv"
        )
        frequencies = 1e4 ** (-np.arange(32) / 32) / self.tensors.get("rope_freqs.weight", 1)
        turns = np.exp(1j * np.arange(len(rows))[:, None, None] * frequencies)
        q, k = (
            (x[..., pairs[0]] + 1j * x[..., pairs[1]]) * turns
            for x in (self.norm(f"{at}.attn_q_norm", q), self.norm(f"{at}.attn_k_norm", k))
        )
        scores = np.einsum("qhd,khd->hqk", q[-len(sees) :], k.repeat(2, 1).conj()).real / 8
        shares = np.where(sees, np.exp(scores), 0)
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v.repeat(2, 1))
        return mixed.reshape(len(sees), -1) @ self.get(f"{at}.attn_output").T

    def ffn(self, at, x, gelu=False):
        x = self.norm(f"{at}.ffn_norm", x)
        gate, up = (x @ self.get(f"{at}.ffn_{part}").T for part in ("gate", "up"))
        slope = (8 / np.pi) ** 0.5 * (1 + 0.044715 * gate**2) if gelu else 1
        return (gate / (1 + np.exp(-slope * gate)) * up) @ self.get(f"{at}.ffn_down").T

    def llama_layer(self, at, x, rows):
        x = x + self.attend(at, rows, np.tri(len(x), dtype=bool), (np.s_[::2], np.s_[1::2]))
        return x + self.ffn(at, x)

    def logits(self, x):
        own = self.norm("output_norm", x) @ self.get("output").T
        logits = np.full((len(x), MODEL.vocab), -np.inf)
        logits[:, self.tensors.get("d2t", slice(None))] = own
        return logits


def reference(case, model_tensors, tensors, tokens, count):
    """The logits of `count` greedy guesses after `tokens`: [count, vocabulary]."""
    model, inputs = Network(model_tensors), []
    x = model.get("token_embd")[tokens[:-1]]
    for at in (f"blk.{layer}" for layer in range(MODEL.layers)):
        inputs.append(x)
        x = model.llama_layer(at, x, model.norm(f"{at}.attn_norm", x))
    features = np.hstack([inputs[layer] for layer in TAPS])
    borrowed = {name: model_tensors[name] for name in ("token_embd.weight", "output.weight")}
    run = _eagle3 if case.arch == "eagle3" else _dflash
    return run(Network(borrowed | tensors), case.keys, features, list(tokens), count)


def _eagle3(net, keys, features, tokens, count):
    hidden, logits = net.norm("enc.output_norm", features) @ net.get("fc").T, []
    for _ in range(count):
        normed = net.norm("blk.0.attn_norm_2", hidden)
        rows = np.hstack([net.norm("blk.0.attn_norm", net.get("token_embd")[tokens[1:]]), normed])
        last = net.llama_layer(
            "blk.0", normed if keys.get("norm_before_residual") else hidden, rows
        )
        hidden = np.vstack([hidden, last[-1:]])
        logits.append(net.logits(last[-1:])[0])
        tokens.append(logits[-1].argmax())
    return np.array(logits)


def _dflash(net, keys, features, tokens, count):
    context = net.norm("enc.output_norm", features @ net.get("fc").T)
    x = net.get("token_embd")[[tokens[-1]] + [MASK] * count] * keys.get("embedding_scale", 1)
    back = np.subtract.outer(len(context) + np.arange(len(x)), np.arange(len(context) + len(x)))
    for layer, windowed in enumerate(keys.get("attention.sliding_window_pattern", [False] * 2)):
        at, sees = f"blk.{layer}", back < (keys["attention.sliding_window"] if windowed else np.inf)
        sees &= (back >= 0) | (not keys.get("attention.causal"))
        rows = np.vstack([context, net.norm(f"{at}.attn_norm", x)])
        mixed = net.attend(at, rows, sees, (np.s_[:32], np.s_[32:]))
        x = x + net.norm(f"{at}.post_attention_norm", mixed)
        x = x + net.norm(f"{at}.post_ffw_norm", net.ffn(at, x, "hidden_activation" in keys))
    return net.logits(x[1:])
