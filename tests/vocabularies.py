"""Made-up vocabularies, a text in many scripts, and llama.cpp's ids for them.

The merges ignore word boundaries, so that a cut in another place gives other ids.
`python tests/vocabularies.py` records the ids again, with `llama-tokenize` on the PATH.
"""

import hashlib
import json
import random
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from gguf_files import write_gguf

RECORD = Path(__file__).with_name("vocabularies.json")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PRE_TOKENIZERS = (  # noqa: SIM905
    "gpt-2 llama-bpe smaug-bpe dbrx qwen2 deepseek-r1-qwen qwen35 gpt-4o tekken refact smollm olmo "
    "deepseek-v3 default mpt phi-2 starcoder command-r llama3 llama-v3 falcon3 pixtral stablelm2 "
    "llama4 lfm2 hunyuan hunyuan-dense minimax-m2 afmoe"
).split()
CASES = [*PRE_TOKENIZERS, "llama", "llama-no-prefix", "llama-phi3", "gemma4"]
SPECIALS = {
    "<unk>": UNKNOWN,
    "<s>": CONTROL,
    "</s>": CONTROL,
    "<|endoftext|>": CONTROL,
    "<|eot_id|>": CONTROL,
    "<think>": USER_DEFINED,
    "</think>": USER_DEFINED,
    "<table>": USER_DEFINED,
    "le>longer<": USER_DEFINED,
    "\t\t\t": USER_DEFINED,
}
# fmt: off
PIECES = [
    "Hello", "world", "CamelCase", "ALLCAPS", "xY", "a", "Z", "'s", "'T", "'re", "'VE", "'lL", "'d",
    "'ſ", "'", "’s", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x0c",
    "\x1c", "\x85", "\xa0", "\u2003", "\u2028", "\u3000", "\u200b", "\u200d", "\ufeff", "\xad",
    "\0", "\x7f", "1", "23", "456", "7890123", "٣٤٥٦", "²", "Ⅳ", "½", "３", ".", ",", "...", "?!",
    "/", "//", "\\", "_", "-", "~", "`", "$", "+=", "^|", "(", "}", "#", "@", '"', "«»", "—",
    "€", "©", "。", "、", "・", "ー", "▁", "Éléphant", "e\u0301", "Straße", "ǅ", "ʰ", "İı", "Việt",
    "Привет", "МИР", "Ελλάς",
    "שָׁלוֹם", "مَرْحَبًا", "नमस्ते", "বাংলা", "தமிழ்", "สวัสดี", "ភាសា", "မြန်မာ", "ሰላም",
    "ქართ", "你好", "世界", "龦", "𠀀", "こんにちは", "カタカナ", "안녕", "🦙", "😶‍🌫️", "🇸🇪",
    "\ue000", "\ufffd", "\U0001fae9", "\U00010d50", "\U00010d40", "\U0010ffff",
    "<table>longer<", *SPECIALS,
]
# fmt: on


def text(seed=0, pieces=6000):
    draw = random.Random(seed).random
    return "".join(PIECES[int(draw() * len(PIECES))] for _ in range(pieces))


@cache
def byte_alphabet():
    kept = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = [byte for byte in range(256) if byte not in kept]
    return {byte: chr(byte) for byte in kept} | {b: chr(256 + i) for i, b in enumerate(moved)}


@cache
def merges(symbols):
    """Every pair of neighbours in a seeded order, then the pairs of what those make, and so on."""
    draw, found = random.Random(1).random, {}
    for _ in range(3):
        pairs = dict.fromkeys(zip(symbols, symbols[1:], strict=False))  # noqa: RUF007
        found |= dict.fromkeys(sorted(pairs, key=lambda _: draw()))
        rest, symbols = list(reversed(symbols)), []
        while rest:
            symbols.append(rest.pop() + (rest.pop() if rest and draw() < 0.8 else ""))
    # As in a trained vocabulary, no merges lead to a special token.
    return [pair for pair in found if not any("".join(pair) in name for name in SPECIALS)]


def write_vocabulary(path, case, specials=SPECIALS, architecture="llama", **keys):
    model = "gpt2" if case in PRE_TOKENIZERS else case.split("-")[0]
    types = dict(specials)
    if model == "gpt2":
        keys = {"pre": case, **keys}
        types |= dict.fromkeys(byte_alphabet().values(), NORMAL)
        symbols = "".join(byte_alphabet()[byte] for byte in text().encode())
    else:
        types |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
        # Some characters get no token, so that they fall back to bytes.
        symbols = "".join(c for c in text().replace(" ", "▁") if c not in "\0世🦙ß")
        types |= dict.fromkeys(symbols, NORMAL)
    pairs = merges(symbols)
    types |= dict.fromkeys(map("".join, pairs), NORMAL)
    if model == "llama":
        # Scores come in equal runs, as a real vocabulary's white space has them.
        keys["scores"] = [float(-(index // 50) + 20) for index in range(len(types))]
    else:
        types |= {"\n" * 3: NORMAL}
        keys["merges"] = [f"{left} {right}" for left, right in pairs]
    if case == "llama-no-prefix":
        keys["add_space_prefix"] = False
    keys = {"model": model, "bos_token_id": 1, "eos_token_id": 2, **keys}
    keys |= {"tokens": list(types), "token_type": list(types.values())}
    name = "Phi-3 mini" if case == "llama-phi3" else "test"
    keys = {"general.name": name} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    return write_gguf(path, keys, architecture=architecture)


def llama_cpp_ids(path, text, special):
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape"]
    command += ["--log-disable", *([] if special else ["--no-parse-special"])]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


def digest(ids):
    return f"{len(ids)} ids, {hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = {case: write_vocabulary(Path(folder, f"{case}.gguf"), case) for case in CASES}
        ids = {case: digest(llama_cpp_ids(path, text(), True)) for case, path in paths.items()}
    RECORD.write_text(json.dumps(ids, indent=2) + "\n")
