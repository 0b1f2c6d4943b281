"""Answers a question from a folder of texts: python examples/ask.py FOLDER QUESTION

An embedder finds passages that are near the question, a reranker orders them, and a chat model
answers from the best. Three more arguments name other models for these.
"""

import os
import re
import sys
from pathlib import Path

import numpy as np

import cuca

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
DEVICE = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu"
WORDS, CANDIDATES, SOURCES = 120, 20, 3  # in a passage; passages to rerank; to answer from

if len(sys.argv) not in (3, 6):
    sys.exit(__doc__)
folder, question = Path(sys.argv[1]), sys.argv[2]
embedder, reranker, writer = sys.argv[3:] or MODELS

passages, files = [], []
for path in sorted([*folder.rglob("*.txt"), *folder.rglob("*.md")]):
    for paragraph in re.split(r"\n\s*\n", path.read_text("utf-8-sig", errors="replace")):
        words = paragraph.split()
        for start in range(0, len(words), WORDS):
            passages.append(" ".join(words[start : start + WORDS]))
            files.append(path)
if not passages:
    sys.exit(f"{folder} has no text in .txt or .md files")

with cuca.load(embedder, device=DEVICE) as model:
    named = {name: name for name in model.prompts}  # some models are told which kind a text is
    index = model.embed(passages, prompt_name=named.get("document"), truncate=True)
    nearness = index @ model.embed(question, prompt_name=named.get("query"))
candidates = np.argsort(-nearness)[:CANDIDATES]

with cuca.load(reranker, device=DEVICE) as model:
    scores = model.rerank(question, [passages[at] for at in candidates], truncate=True)
best = candidates[np.argsort(-scores)[:SOURCES]]

with cuca.load(writer, device=DEVICE) as model:
    context = "\n\n".join(passages[at] for at in best)
    prompt = f"{context}\n\nAnswer briefly, from the text above: {question}"
    print(model.chat(prompt, temperature=0, max_tokens=100).text)
print("Sources:", ", ".join(dict.fromkeys(str(files[at]) for at in best)))
