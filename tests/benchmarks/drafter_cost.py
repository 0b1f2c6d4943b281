"""What each kind of drafter adds to a step, at the full size of the model that it is made for.

    python tests/benchmarks/drafter_cost.py [lookup mtp eagle3 dflash assistant small] [--device ..]

The weights are seeded, so guesses are wrong and there is no gain to measure. A drafter's cost is
the time of a step with its drafts, less that of a step with as many from lookup, which are free.
That does not depend on the model's depth, so `--layers` can shorten it. The last figure is the rate
that is left when the engine decides whether to draft, and the guesses are nearly all wrong.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cuca
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES, gemma4

sys.path.insert(0, str(Path(__file__).parents[1]))
from mtp_drafters import with_mtp_block

MODELS = {
    "lookup": "llama-8b",
    "mtp": "qwen35-35b-a3b",
    "eagle3": "llama-8b",
    "dflash": "llama-8b",
    "small": "llama-8b",
    "assistant": "gemma4-e2b",
}


def write(shape, path, tensors):
    with mock.patch.object(synthetic, "tensors", lambda _: tensors):
        synthetic.write(replace(shape, type="Q8_0"), path, special_tokens={"mask": 7})


def feature_drafter(kind, model, path):
    """EAGLE-3 with one layer or DFlash with five, of the model's size and with its whole head."""
    eagle, width, taps = kind == "eagle3", model.width, [0, model.layers // 2, model.layers - 1]
    shape = replace(model, arch=kind, layers=1 if eagle else 5, keys={"target_layers": taps})
    tensors = [("output_norm.weight", (width,), "gain")]
    tensors.append(("fc.weight", (width, len(taps) * width), "matrix"))
    for layer in range(shape.layers):
        like = replace(shape, arch="llama" if eagle else "qwen3")
        for name, size, role in synthetic.layer_tensors(like, layer):
            doubled = eagle and name.startswith(("attn_q", "attn_k", "attn_v"))
            tensors.append((f"blk.{layer}.{name}", (size[0], 2 * width) if doubled else size, role))
    norm = "blk.0.attn_norm_2" if eagle else "enc.output_norm"
    write(shape, path, [*tensors, (f"{norm}.weight", (width,), "gain")])


def assistant(model, path):
    """Four layers of 256 columns."""
    keys = gemma4(4, 4, 4, model.head, model.keys["attention.sliding_window"], 0, 0.0)
    keys |= {"nextn_predict_layers": 4, "embedding_length_out": model.width}
    keys["feed_forward_length"] = 2048
    del keys["final_logit_softcapping"]
    shape = replace(model, width=256, ffn=1024, layers=4, keys=keys)
    tensors = [
        *synthetic.tensors(shape),
        ("nextn.pre_projection.weight", (shape.width, 2 * model.width), "matrix"),
        ("nextn.post_projection.weight", (model.width, shape.width), "matrix"),
    ]
    write(replace(shape, arch="gemma4-assistant"), path, tensors)


def files(kind, args):
    """The model's file, and its `drafter`. Both are kept in the folder."""

    def kept(name, writer):
        path = args.folder / f"drafter-cost-{name}.gguf"
        if not path.exists():
            writer(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        return str(path)

    shape = SHAPES[MODELS[kind]]
    if args.layers and kind != "assistant":  # whose model lists its layers' settings
        shape = replace(shape, layers=args.layers)
    name = f"{MODELS[kind]}-{shape.layers}"
    if kind == "mtp":
        return kept(name, lambda path: with_mtp_block(shape, path)), "mtp"
    model = kept(name, lambda path: synthetic.write(shape, path))
    if kind == "lookup":
        return model, kind
    writers = {
        "small": lambda path: synthetic.write(SHAPES["llama-1b"], path),
        "assistant": lambda path: assistant(shape, path),
    }
    writer = writers.get(kind, lambda path: feature_drafter(kind, shape, path))
    return model, kept(f"{name}-{kind}", writer)


def totals(args, source, words=1, **fields):
    """The seconds, tokens and steps of decoding, in replies that say so many `words` at random.

    Lookup always guesses one word, and seldom one of eight. No other drafter guesses any.
    """
    fields |= {"device": args.device, "threads": args.threads, "draft_tokens": args.drafts}
    options = {"max_tokens": args.tokens, "temperature": 0 if words == 1 else 20}
    options["logit_bias"] = dict.fromkeys(range(300, 300 + words), 1000)
    with cuca.load(source, context_length=512, batch_tokens=32, max_sequences=1, **fields) as model:
        _, *replies = (
            model.complete([300] * 200, seed=seed, **options) for seed in range(args.rounds + 1)
        )
    tokens = sum(len(reply.tokens) - 1 for reply in replies)
    steps = tokens - sum(reply.usage.accepted_tokens for reply in replies)
    return sum(reply.timings.decode_s for reply in replies), tokens, steps


def step_seconds(args, source, drafter):
    seconds, _, steps = totals(args, source, drafter=drafter, adaptive_drafts=False)
    return seconds / steps


def token_seconds(args, source, drafter, words=1):
    seconds, tokens, _ = totals(args, source, words, drafter=drafter)
    return seconds / tokens


def measure(args):
    known = {}
    for kind in args.kinds:
        source, drafter = files(kind, args)
        if source not in known:
            known[source] = step_seconds(args, source, None), step_seconds(args, source, "lookup")
            plain, checking = known[source]
            print(
                f"{MODELS[kind]}: a plain step {1e6 * plain:,.0f} us, with {args.drafts} guesses "
                f"to check {1e6 * checking:,.0f} ({checking / plain:.2f}x)",
                flush=True,
            )
        if kind == "lookup":
            plain, adaptive = (token_seconds(args, source, own, 8) for own in (None, drafter))
            print(f"  lookup: adaptive {plain / adaptive:.3f}x", flush=True)
            continue
        plain, checking = known[source]
        drafting, adaptive = (
            step_seconds(args, source, drafter),
            token_seconds(args, source, drafter),
        )
        print(
            f"  {kind}: drafting them {1e6 * (drafting - checking):,.0f} us more; "
            f"adaptive {plain / adaptive:.3f}x",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    defaults = {"layers": None, "drafts": 5, "tokens": 193, "rounds": 3, "threads": None}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    measure(parser.parse_args())
