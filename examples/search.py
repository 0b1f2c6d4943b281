"""Search over documents: python examples/search.py [MODEL]

An embedding model, such as Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0, ranks them by similarity. Any other
model ranks them by how likely the question is after each, which needs a pass for every pair.
"""

import os
import sys

import numpy as np

import cuca

SOURCE = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "How do plants get energy from sunlight?"
DOCUMENTS = [
    "The central bank raised interest rates by half a point.",
    "Leaves turn light, water and carbon dioxide into sugar by photosynthesis.",
    "The striker scored twice in the second half.",
]


def likelihood(model: cuca.BlockingModel, document: str) -> float:
    """The mean log-probability of the question's tokens."""
    question = model.tokenizer.encode(" " + QUESTION)
    before = model.tokenizer.with_bos(model.tokenizer.encode(f"{document}\nQuestion:"))
    logits = model.logits(before + question[:-1], last=len(question))
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return float(logprobs[np.arange(len(question)), question].mean())


with cuca.load(SOURCE, device=os.environ.get("CUCA_LOCAL_DEVICE") or "cpu") as model:
    if model.capabilities.embeddings:
        scores = model.embed(DOCUMENTS) @ model.embed([QUESTION])[0]
    else:
        scores = np.array([likelihood(model, document) for document in DOCUMENTS])
for index in np.argsort(-scores):
    print(f"{scores[index]:6.2f}  {DOCUMENTS[index]}")
