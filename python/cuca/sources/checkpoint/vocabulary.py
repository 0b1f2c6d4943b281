"""A checkpoint's tokenizer, chat template and sampling defaults, as GGUF keys."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from cuca.errors import ModelFileError
from cuca.sources.checkpoint.encoders import ENCODERS
from cuca.sources.checkpoint.pieces import unigram, wordpiece
from cuca.sources.checkpoint.reader import read_json, read_text
from cuca.sources.files import Files

TOKENS = 2**22
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)


def _plain(digits: str, marks: bool = False) -> str:
    """With `marks`, combining marks count as letters."""
    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    word = f"[{letters}]" if marks else letters
    return rf"{_SUFFIX}|{_LEAD}{word}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# From the cuts that tokenizer.json lists to GGUF's name for them.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_plain(r"\p{N}{1,3}"),): "smaug-bpe",
    (_plain(r"\p{N}"),): "qwen2",
    (_plain(r"\p{N}", marks=True),): "qwen35",
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK): "deepseek-v3",
    (_cased(f"{_SUFFIX}?", r"\p{N}{1,3}"),): "gpt-4o",
    (_cased("", r"\p{N}"),): "tekken",
}
# Families whose cuts are none of those, and GGUF's name for theirs.
_OWN_PRE_TOKENIZERS = {"afmoe": "afmoe", "laguna": "laguna", "deepseek_v2": "deepseek-llm"}
_CUTTERS = {"WordPiece": wordpiece, "Unigram": unigram}


def vocabulary_keys(files: Files, rows: int) -> dict[str, Any]:
    """`rows` is the height of the embedding table, which the vocabulary is padded to."""
    if "tokenizer.json" not in files.names:
        raise ModelFileError(f"{files} has no tokenizer.json; save it again with transformers")
    if rows > TOKENS:
        raise ModelFileError(f"{files} has {rows} tokens, over the limit of {TOKENS}")
    tokenizer, config = read_json(files, "tokenizer.json"), read_json(files, "config.json")
    generation = read_json(files, "generation_config.json")
    settings = read_json(files, "special_tokens_map.json")
    settings |= read_json(files, "tokenizer_config.json")
    try:
        keys = _tokens(str(files), tokenizer, settings, rows, config.get("model_type"))
        keys = _special_ids(keys["tokens"], tokenizer, settings, [generation, config]) | keys
        if config.get("model_type") in ENCODERS:
            keys |= _frame(keys["tokens"], tokenizer)
        keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
        keys |= _templates(files, settings) | _sampling(generation)
        for value in keys.values():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str):
                    text.encode()  # JSON can spell a lone surrogate
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ModelFileError(f"the tokenizer files of {files} are damaged: {error!r}") from error
    return keys


def _tokens(label: str, tokenizer: Any, settings: Any, rows: int, family: Any) -> dict[str, Any]:
    model = tokenizer["model"]
    cuts = list(_steps(tokenizer.get("pre_tokenizer"), "pretokenizers"))
    changes = list(_steps(tokenizer.get("normalizer"), "normalizers"))
    kind = model.get("type", "BPE")
    if kind != "BPE" and (kind not in _CUTTERS or family not in ENCODERS):
        raise ModelFileError(
            f"{label} has a {kind!r} tokenizer; only BPE is supported, "
            "and WordPiece and Unigram for encoders"
        )
    keys = _CUTTERS[kind](label, model, changes, cuts) if kind in _CUTTERS else {}
    pieces = bool(model.get("byte_fallback"))
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [UNUSED] * rows
    for text, index in keys.pop("vocab", model["vocab"]).items():
        if not 0 <= index < rows:
            raise ModelFileError(f"{label} has the token id {index}, but {rows} embeddings")
        is_byte = pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[index], types[index] = text, BYTE if is_byte else NORMAL
    added = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    for index, token in added.items():
        if 0 <= index < rows:  # Gemma 3 names an image token that its text models lack
            text = token["content"]
            if token.get("special") or (text.startswith("<|") and text.endswith("|>")):
                tokens[index], types[index] = str(text), CONTROL
            else:
                tokens[index], types[index] = (
                    text.replace("▁", " ") if pieces else text,
                    USER_DEFINED,
                )

    keys |= {"tokens": tokens, "token_type": types}
    if "scores" in keys:
        keys["scores"] += [0.0] * (rows - len(keys["scores"]))
    if kind != "BPE":
        return keys
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    for change in changes:
        if change["type"] not in (("Prepend", "Replace") if pieces else ("NFC",)):
            raise ModelFileError(f"{label} has the unsupported normalizer {change['type']!r}")
    if not pieces:
        pre = _pre_tokenizer(label, cuts, bool(model.get("ignore_merges")), family)
        pre = "modern-bert" if (family, pre) == ("modernbert", "gpt-2") else pre  # with NFC
        return keys | {"model": "gpt2", "pre": pre, "merges": [f"{a} {b}" for a, b in merges]}

    if str(family).startswith("gemma4"):
        pairs = [f"{a} {b}" for a, b in merges]
        return keys | {"model": "gemma4", "merges": pairs, "add_space_prefix": False}

    # SentencePiece merges by the score of the result, which the order of the merges gives back.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    prefix = any(change["type"] == "Prepend" for change in changes)
    for cut in cuts:
        if cut["type"] == "Metaspace":
            prefix |= cut.get("add_prefix_space", True) and cut.get("prepend_scheme") != "never"
        elif cut.get("pattern") != {"String": " "}:  # which is gone by then
            raise ModelFileError(f"{label} has the unsupported pre-tokenizer {cut['type']!r}")
    return keys | {"model": "llama", "scores": scores, "add_space_prefix": prefix}


def _steps(step: Any, members: str) -> Iterator[Any]:
    if step and step["type"] == "Sequence":
        for member in step[members]:
            yield from _steps(member, members)
    elif step:
        yield step


def _pre_tokenizer(label: str, steps: list[Any], whole_words: bool, family: Any) -> str:
    cuts = []
    for step in steps:
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            cuts.append(repr(step))
        elif step["type"] == "Split":
            pattern = step["pattern"].get("Regex", repr(step))
            cuts.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
        elif step["type"] != "ByteLevel" or step.get("use_regex", True):
            cuts.append(step["type"])
    name = _PRE_TOKENIZERS.get(tuple(cuts), _OWN_PRE_TOKENIZERS.get(family))
    if name is None:
        raise ModelFileError(
            f"{label} has the unknown pre-tokenizer {cuts!r:.400}; those of llama-bpe, "
            f"{', '.join(_PRE_TOKENIZERS.values())} can be converted"
        )
    if name == "gpt-4o" and whole_words and str(family).startswith("inkling2"):
        return "inkling2"
    return "llama-bpe" if name == "smaug-bpe" and whole_words else name


def _special_ids(tokens: list[str], tokenizer: Any, settings: Any, configs: Any) -> dict[str, Any]:
    def candidates(role: str) -> list[int]:
        named = settings.get(f"{role}_token")
        named = named["content"] if isinstance(named, dict) else named
        found = [tokens.index(named)] if named in tokens else []
        for config in configs:
            listed = config.get(f"{role}_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(i for i in found if type(i) is int and 0 <= i < len(tokens)))

    keys: dict[str, Any] = {}
    for role, names in ("bos", ["bos"]), ("unk", ["unknown"]), ("eos", ["eos", "eot", "eom"]):
        keys |= {f"{name}_token_id": i for name, i in zip(names, candidates(role), strict=False)}
    # What frames a text: the post-processor's template, unless the settings say otherwise.
    processors = _steps(tokenizer.get("post_processor"), "processors")
    frame: Any = next((step["single"] for step in processors if "single" in step), [{}])
    for role, piece in ("bos", frame[0]), ("eos", frame[-1]):
        wanted = settings.get(f"add_{role}_token")
        keys[f"add_{role}_token"] = "SpecialToken" in piece if wanted is None else bool(wanted)
    return keys


def _frame(tokens: list[str], tokenizer: Any) -> dict[str, Any]:
    """The tokens that an encoder has round each text, and whether two end tokens part a pair."""
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        match step:
            case {"cls": [start, _], "sep": [end, _]}:
                doubled = step["type"] == "RobertaProcessing"
            case {"single": [{"SpecialToken": {"id": start}}, _, {"SpecialToken": {"id": end}}]}:
                doubled = sum("SpecialToken" in piece for piece in step["pair"]) > 3
            case _:
                continue
        ids = {"bos_token_id": tokens.index(start), "eos_token_id": tokens.index(end)}
        return ids | {"add_bos_token": True, "add_eos_token": True, "add_sep_token": doubled}
    return {}


def _templates(files: Files, settings: Any) -> dict[str, Any]:
    if "chat_template.jinja" in files.names:
        return {"tokenizer.chat_template": read_text(files, "chat_template.jinja")}
    found = (read_json(files, "chat_template.json") | settings).get("chat_template") or []
    named = [{"name": "default", "template": found}] if isinstance(found, str) else found
    suffixes = (
        "" if t["name"] == "default" else "." + re.sub(r"\W", "_", t["name"]) for t in named
    )
    return {
        f"tokenizer.chat_template{suffix}": str(each["template"])
        for suffix, each in zip(suffixes, named, strict=True)
    }


def _sampling(generation: Any) -> dict[str, Any]:
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    return {
        f"general.sampling.{key}": (int if name == "top_k" else float)(generation[name])
        for name, key in names.items()
        if generation.get(name) is not None and 0 <= generation[name] < 2**31
    }
