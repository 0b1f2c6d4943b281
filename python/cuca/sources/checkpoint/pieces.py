"""The encoders' tokenizers, WordPiece and Unigram, as GGUF keys under `tokenizer.ggml.`."""

from __future__ import annotations

import base64
from typing import Any

from cuca.errors import ModelFileError


def wordpiece(label: str, model: Any, changes: list[Any], cuts: list[Any]) -> dict[str, Any]:
    """GGUF marks the pieces that start a word, where the checkpoint marks the others."""
    usual = (
        [step["type"] for step in changes + cuts] == ["BertNormalizer", "BertPreTokenizer"]
        and changes[0]["clean_text"]
        and changes[0]["handle_chinese_chars"]
        and (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) == ("##", 100)
    )
    if not usual:
        raise ModelFileError(f"{label} has a WordPiece tokenizer with other settings than BERT's")
    lowercase, strips = bool(changes[0]["lowercase"]), changes[0].get("strip_accents")
    return {
        "vocab": {
            text[2:] if text.startswith("##") and text[2:] else f"▁{text}": index
            for text, index in model["vocab"].items()
        },
        "model": "bert",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else bool(strips),
        "unknown_token_id": int(model["vocab"][model["unk_token"]]),
    }


def unigram(label: str, model: Any, changes: list[Any], cuts: list[Any]) -> dict[str, Any]:
    keys = {
        "vocab": {text: index for index, (text, _) in enumerate(model["vocab"])},
        "model": "t5",
        "scores": [float(score) for _, score in model["vocab"]],
        "unknown_token_id": int(model["unk_id"]),
        "remove_extra_whitespaces": False,
    }
    for step in changes + cuts:
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
                if charsmap:
                    keys["precompiled_charsmap"] = base64.b64decode(charsmap)
            case {"type": "WhitespaceSplit" | "Strip"} | {"pattern": {"Regex": " {2,}"}}:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "replacement": "▁"}:
                prefix = (
                    step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
                )
                keys["add_space_prefix"] = bool(prefix)
            case _:
                raise ModelFileError(f"{label} has the unsupported tokenizer step {step['type']!r}")
    if model.get("byte_fallback") or "add_space_prefix" not in keys:
        raise ModelFileError(f"{label} has a Unigram tokenizer with other settings than XLM-R's")
    return keys
