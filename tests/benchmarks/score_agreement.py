"""Scores beside transformers': lm-evaluation-harness through the server, and `cuca perplexity`.

    python tests/benchmarks/score_agreement.py TEXT_FILE [--python PYTHON_WITH_TORCH]

That Python needs `torch`, `transformers` and `lm-eval[api]`. It runs the reference in float32, on
the CPU. The task is a few made-up questions: enough to compare scores, and not to rank models.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# Each with the right answer first.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Madrid", "São Paulo"],
    "What do bees make?": ["honey", "milk", "paper bags", "silk"],
    "How many legs has a spider?": ["eight", "six", "four", "twelve"],
    "Which planet is nearest to the Sun?": ["Mercury", "Venus", "Mars", "Neptune"],
    "What is frozen water called?": ["ice", "steam", "salt", "dry sand"],
    "Which organ pumps blood?": ["the heart", "the liver", "the lungs", "the skin"],
    "What is 7 times 8?": ["56", "54", "63", "48"],
    "Which metal is liquid at room temperature?": ["mercury", "iron", "gold", "tin"],
    "What do plants take from the air?": ["carbon dioxide", "helium", "neon", "methane"],
    "Which ocean is the largest?": ["the Pacific", "the Atlantic", "the Arctic", "the Indian"],
    "What is the opposite of early?": ["late.", "soon.", "quick.", "first."],
    "Which language is spoken in Brazil?": ["Portuguese", "Spanish", "Français", "日本語"],
}
REFERENCE_PERPLEXITY = """
import sys, torch, transformers
name, file, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
# As tokenizer.json has it. AutoTokenizer leaves out SmolLM2's rule for digits, and gives other ids.
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
ids = tokenizer.encode(open(file, encoding="utf-8").read())
windows = [torch.tensor([ids[at : at + size]]) for at in range(0, len(ids) - 1, size - 1)]
with torch.no_grad():
    loss = sum(model(w, labels=w).loss * (w.shape[1] - 1) for w in windows)
print(float(torch.exp(loss / (len(ids) - 1))))
"""


def output(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout


def write_task(folder):
    rows = ({"question": q, "choices": choices} for q, choices in QUESTIONS.items())
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "questions.yaml").write_text(json.dumps(task))


def harness(args, folder, backend, settings):
    """Each choice's log-likelihood and whether it is the greedy one, and the two accuracies."""
    output(
        *(args.python, "-m", "lm_eval", "--model", backend, "--model_args", settings),
        *("--tasks", folder / "questions.yaml", "--device", "cpu", "--batch_size", 16),
        *("--log_samples", "--output_path", folder / backend),
    )
    (samples,) = (folder / backend).rglob("samples_*.jsonl")
    rows = list(map(json.loads, samples.read_text(encoding="utf-8").splitlines()))
    choices = [(float(x), str(greedy)) for row in rows for x, greedy in row["filtered_resps"]]
    return choices, [sum(row[name] for row in rows) / len(rows) for name in ("acc", "acc_norm")]


def main(args, folder):
    cuca, flags = [sys.executable, "-m", "cuca"], [args.source, "--quantize", "f16", "-t", "1"]
    write_task(folder)
    serve = [*cuca, "serve", *flags, "--port", "0", "-c", "2048"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith("Serving"))
            url = re.search(r"http://127\.0\.0\.1:\d+", ready)[0]
            settings = f"model={args.source},base_url={url}/v1/completions"
            ours, accuracies = harness(args, folder, "local-completions", settings)
        finally:
            server.kill()
    theirs, wanted = harness(args, folder, "hf", f"pretrained={args.source},dtype=float32")
    pairs = list(zip(ours, theirs, strict=True))
    print(f"acc and acc_norm: {accuracies}, transformers {wanted}")
    print(f"of {len(pairs)} log-likelihoods, most apart: {max(abs(a[0] - b[0]) for a, b in pairs)}")
    print(f"greedy flags that differ: {sum(a[1] != b[1] for a, b in pairs)}")

    figures = json.loads(output(*cuca, "perplexity", *flags, "-f", args.text, "-c", 512, "--json"))
    reference = float(output(args.python, "-c", REFERENCE_PERPLEXITY, args.source, args.text, 512))
    print(f"{figures}, transformers {reference}: {figures['perplexity'] / reference - 1:+.4%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--python", default=sys.executable)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
