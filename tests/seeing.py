"""Tiny seeded checkpoints that read images, and what transformers makes of a conversation.

`python tests/seeing.py` records that again; it needs torch, torchvision and transformers.
"""

import json
import re
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

import checkpoints
from checkpoints import ALTERNATING, BASE, DELTA_NET, GEMMA

RECORD = Path(__file__).with_name("seeing.npz")
VOCABULARY = 320
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
TOWER |= {"num_attention_heads": 2}
COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.26, 0.3, 0.5]}
QWEN = {
    "vision": {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
    | {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25},
    "processor": COLOURS | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 4096}},
    "marks": {
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
}
GEMMA4_TEXT = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 128,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA4 = {
    "vision": TOWER | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 64},
    "processor": {"patch_size": 4, "max_soft_tokens": 70},
    "marks": {
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
    },
    "written": "<|image|>",
}
YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 16.0, "llama_4_scaling_beta": 0.3}
YARN |= {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
# `marks` are the tokens that config.json names, and `written` is what the template writes.
CASES = {
    "idefics3": {
        "text": {"model_type": "llama"},
        "vision": TOWER | {"image_size": 32},
        "processor": COLOURS
        | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "marks": {"image_token_id": "<image>"},
        "others": [
            "<fake_token_around_image>",
            "<global-img>",
            *(f"<row_{y}_col_{x}>" for y in "123" for x in "123"),
        ],
        "written": "<image>",
    },
    "qwen3_vl": QWEN
    | {
        "text": {"model_type": "qwen3_vl_text", "num_hidden_layers": 3, "head_dim": 16}
        | {"rope_parameters": checkpoints.QWEN_VL["rope_parameters"]},
        "vision": QWEN["vision"] | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": QWEN | {"text": DELTA_NET | {"model_type": "qwen3_5_text"}},
    "qwen4_exp": QWEN
    | {"text": checkpoints.CONFIGS["qwen4_exp_text"] | {"model_type": "qwen4_exp_text"}},
    "gemma3": {
        "text": GEMMA | ALTERNATING | {"num_hidden_layers": 2, "sliding_window": 24},
        "vision": TOWER | {"image_size": 32, "vision_use_head": False},
        "processor": COLOURS | {"size": {"height": 32, "width": 32}},
        "config": {"mm_tokens_per_image": 16},
        "marks": {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "written": "<start_of_image>",
    },
    "gemma4-experts": GEMMA4
    | {
        "text": GEMMA4_TEXT
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
        "vision": GEMMA4["vision"] | {"standardize": True},
    },
    "gemma4-small": GEMMA4
    | {
        "text": GEMMA4_TEXT
        | {"use_bidirectional_attention": None, "attention_k_eq_v": False}
        | {"num_hidden_layers": 4, "layer_types": GEMMA4_TEXT["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"num_global_key_value_heads": None, "hidden_size_per_layer_input": 32}
        | {"vocab_size_per_layer_input": VOCABULARY},
        "vision": GEMMA4["vision"] | {"use_clipped_linears": True},
    },
    "gemma4_unified": GEMMA4
    | {
        "text": GEMMA4_TEXT | {"model_type": "gemma4_unified_text"},
        "vision": {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48},
        "config": {"audio_config": {"audio_embed_dim": 32}},
    },
    "mistral3": {
        "text": {"model_type": "ministral3", "rope_parameters": YARN},
        "vision": TOWER | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"},
        "processor": COLOURS | {"size": {"longest_edge": 64}, "patch_size": 4},
        "marks": {"image_token_index": "[IMG]"},
        "others": ["[IMG_BREAK]", "[IMG_END]"],
        "written": "[IMG]",
    },
}
# As in SmolVLM's 2B models: three patches a token, and a tile's last pixels are in no patch.
CASES["idefics3-margin"] = CASES["idefics3"] | {
    "vision": TOWER | {"image_size": 26},
    "processor": COLOURS | {"size": {"longest_edge": 78}, "max_image_size": {"longest_edge": 26}},
    "config": {"scale_factor": 3},
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'WRITTEN' }}{% endfor %}"
    "{% endif %}<|turn|>{% endfor %}"
)


def drawing(seed, size=(75, 41)):
    """Blots of colour, at a size that every processor must change."""
    blots = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.NEAREST)


def shown(image):
    return {"type": "image", "image": image}


def said(text):
    return {"type": "text", "text": text}


PICTURES = [drawing(1), drawing(2, (23, 150)), drawing(3, (19, 17))]
CONVERSATION = [
    {"role": "user", "content": [said("one"), shown(PICTURES[0]), shown(PICTURES[1]), said("two")]},
    {"role": "assistant", "content": "so"},
    {"role": "user", "content": [shown(PICTURES[2])]},
]


def tokenizer_of(case):
    pieces, own = case.startswith("gemma4"), CASES[case]
    made = checkpoints.tokenizer(sentencepiece=pieces)
    made |= {"normalizer": {"type": "Replace"}} if pieces else {}
    vocabulary = made["model"]["vocab"]
    for mark in (*own["marks"].values(), *own.get("others", ())):
        vocabulary[mark] = len(vocabulary)
        made["added_tokens"].append({"id": vocabulary[mark], "content": mark, "special": True})
    return made


def weights(shapes):
    """Seeded by name, and exact in f16."""

    def fill(name, shape):
        if hashes := checkpoints.HASHES.get(name.rpartition(".")[2]):
            return np.array(hashes, "<i8")
        raw = np.random.PCG64(zlib.crc32(name.encode())).random_raw(shape)
        values = np.asarray((raw % 65).astype(np.float32) / 32 - 1)
        if bound := re.search(r"put_(min|max)$", name):
            return np.asarray((values / 4 + 1) * (1 if bound[1] == "max" else -1), np.float32)
        is_gain = re.search(r"(norm(_?[12])?|ln_pre|_ln.)\.weight$|scal(e|ar)$", name)
        return np.asarray(values / 4 + bool(is_gain), np.float32)

    return {name: fill(name, shape) for name, shape in shapes.items()}


def checkpoint_files(case, shapes=None):
    own, tokenizer = CASES[case], tokenizer_of(case)
    shapes = json.loads(np.load(RECORD)["shapes"].item())[case] if shapes is None else shapes
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
    text = BASE | sizes | own["text"]
    config = {
        "model_type": case.split("-")[0],
        "text_config": {k: v for k, v in text.items() if k != "rope_theta" or "gemma" not in case},
        "vision_config": own["vision"],
        "tie_word_embeddings": True,
        **{key: tokenizer["model"]["vocab"][mark] for key, mark in own["marks"].items()},
        **own.get("config", {}),
    }
    files = {
        "config.json": config,
        "preprocessor_config.json": own["processor"],
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": TEMPLATE.replace("WRITTEN", own["written"])},
    }
    files = {name: json.dumps(value).encode() for name, value in files.items()}
    return files | {"model.safetensors": checkpoints.safetensors(weights(shapes), "F32")}


def write_checkpoint(folder, case, shapes=None):
    folder.mkdir(exist_ok=True)
    for name, data in checkpoint_files(case, shapes).items():
        (folder / name).write_bytes(data)
    return folder


def processed(case):
    """The model's inputs for `PICTURES`, and the text that its processor puts for each."""
    import transformers

    kind, options = case.split("-")[0], CASES[case]["processor"]
    marks = list(CASES[case]["marks"].values())
    name, markers, settings = {
        "idefics3": (
            "Idefics3",
            {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>"}
            | {"image_seq_len": 16 if case == kind else 4},
            {"return_row_col_info": True},
        ),
        "gemma3": ("Gemma3", {"full_image_sequence": "\n\n{1}{0}{2}\n\n"}, {}),
        "gemma4": ("Gemma4", {"boi_token": "<|image>", "eoi_token": "<image|>"}, {}),
        "gemma4_unified": ("Gemma4Unified", {"boi_token": "<|image>", "eoi_token": "<image|>"}, {}),
        "mistral3": (
            "Pixtral",
            {"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
            | {"patch_size": 4, "spatial_merge_size": 2},
            {"patch_size": 8},
        ),
    }.get(kind, ("Qwen2VL", {}, {}))
    pillow = "" if kind == "gemma4_unified" else "Pil"  # it has only torchvision's
    processor = getattr(transformers, f"{name}ImageProcessor{pillow}")(**options)
    inputs = dict(processor([PICTURES], return_tensors="pt", **settings))
    own = SimpleNamespace(image_token=marks[0], image_processor=processor, **markers)
    if kind == "gemma3":
        own.full_image_sequence = own.full_image_sequence.format(marks[0] * 16, *marks[1:])
    replace = getattr(transformers, f"{name}Processor").replace_image_token
    texts = [replace(own, inputs, number) for number in range(len(PICTURES))]
    counts = ("rows", "cols", "num_crops", "num_soft_tokens_per_image")
    return {key: value for key, value in inputs.items() if key not in counts}, texts


def recorded(case, folder):
    """The tensors' shapes, the prompt's length, and the log-probabilities after it."""
    import jinja2
    import tokenizers
    import torch
    import transformers
    from safetensors.numpy import load_file

    auto, own = transformers.AutoModelForImageTextToText, CASES[case]
    write_checkpoint(folder, case, {})
    auto.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: t.shape for name, t in load_file(folder / "model.safetensors").items()}
    write_checkpoint(folder, case, shapes)
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report

    inputs, texts = processed(case)
    marks = list(own["marks"].values())
    placeholder = marks[0] if marks[0] in own["written"] else own["written"]
    text = jinja2.Template(TEMPLATE.replace("WRITTEN", own["written"])).render(
        messages=CONVERSATION
    )
    text = re.sub(re.escape(placeholder), lambda _: texts.pop(0), text)
    made = tokenizer_of(case)
    bpe = made["model"]
    merges = list(map(tuple, bpe["merges"]))
    cutter = tokenizers.Tokenizer(tokenizers.models.BPE(bpe["vocab"], merges, byte_fallback=True))
    if not bpe["byte_fallback"]:
        cutter.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    cutter.add_special_tokens([token["content"] for token in made["added_tokens"]])
    tokens = torch.tensor([cutter.encode(text).ids])
    if case.startswith(("gemma", "qwen")):
        key = "token_type_ids" if case == "gemma3" else "mm_token_type_ids"
        inputs[key] = (tokens == bpe["vocab"][marks[0]]).long()
    with torch.no_grad():
        logits = model(input_ids=tokens, **inputs).logits[0, -1]
    return shapes, tokens.shape[1], logits.log_softmax(-1).numpy()


if __name__ == "__main__":
    record, shapes = {}, {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            shapes[case], record[f"{case}-tokens"], record[case] = recorded(case, Path(folder))
    np.savez_compressed(RECORD, shapes=json.dumps(shapes).encode(), **record)
