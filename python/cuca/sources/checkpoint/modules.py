"""What sentence-transformers keeps beside an encoder: pooling, dense layers, prompts, a length."""

from __future__ import annotations

from cuca.errors import ModelFileError
from cuca.sources.checkpoint.reader import read_json, read_list
from cuca.sources.checkpoint.recipe import Recipe
from cuca.sources.checkpoint.settings import Settings
from cuca.sources.files import Files

# GGUF's number for each way of pooling, by its older name and its newer one.
_POOLINGS = {"mean_tokens": 1, "mean": 1, "cls_token": 2, "cls": 2, "lasttoken": 3}
_DENSE = ("dense_2", "dense_3")


def add_modules(made: Recipe, files: Files) -> None:
    _add_texts(made, files)
    modules = [Settings(f"{files}/modules.json", each) for each in read_list(files, "modules.json")]
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds in ([], ["Transformer"]):
        return
    dense = kinds[2 : len(kinds) - (kinds[-1] == "Normalize")]
    if kinds[:2] != ["Transformer", "Pooling"] or dense != ["Dense"] * len(dense[: len(_DENSE)]):
        raise ModelFileError(
            f"{files}/modules.json has the modules {kinds!r:.200}; supported are a Transformer, "
            "its Pooling, up to two Dense, and a last Normalize"
        )
    _add_pooling(made, _settings(files, f"{modules[1].get('path')}/config.json"))
    for name, module in zip(_DENSE[: len(dense)], modules[2:], strict=False):
        _add_dense(made, files, name, str(module.get("path")))


def _settings(files: Files, name: str) -> Settings:
    return Settings(f"{files}/{name}", read_json(files, name))


def _add_texts(made: Recipe, files: Files) -> None:
    """What happens to a text before the model sees it."""
    own = _settings(files, "sentence_bert_config.json")
    usual = _settings(files, "tokenizer_config.json").get("model_max_length")
    positions = made.keys["context_length"]
    usual = usual if type(usual) is int and 0 < usual < positions else positions
    made.keys["context_length"] = min(positions, own.count("max_seq_length", usual))
    if own.get("do_lower_case"):
        made.keys["lowercase"] = True
    whole = _settings(files, "config_sentence_transformers.json")
    prompts = whole.inner("prompts").values
    for name, text in prompts.items():
        if not isinstance(text, str) or not f"{name}{text}".replace("\n", "").isprintable():
            raise whole.refuse("prompts")
        made.keys[f"prompts.{name}"] = text
    whole.require("default_prompt_name", *prompts)
    if whole.get("default_prompt_name"):
        made.keys["default_prompt"] = whole.get("default_prompt_name")


def _add_pooling(made: Recipe, config: Settings) -> None:
    prefix = "pooling_mode_"
    flagged = [
        k.removeprefix(prefix) for k, on in config.values.items() if k.startswith(prefix) and on
    ]
    named = config.get("pooling_mode", flagged)
    ways = named if isinstance(named, list) else [named]
    if len(ways) != 1 or str(ways[0]) not in _POOLINGS:
        raise ModelFileError(
            f"{config.label} pools by {ways!r:.80}; supported is one of mean, cls and lasttoken"
        )
    made.keys["pooling_type"] = _POOLINGS[ways[0]]
    if any(text for key, text in made.keys.items() if key.startswith("prompts.")):
        config.require("include_prompt", True)


def _add_dense(made: Recipe, files: Files, name: str, folder: str) -> None:
    config, weights = _settings(files, f"{folder}/config.json"), f"{folder}/model.safetensors"
    curve = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if curve not in ("Identity", "Tanh", "GELU", "SiLU"):
        raise config.refuse("activation_function")
    if curve != "Identity":
        made.keys[f"{name}.activation"] = curve.lower()
    config.require("use_residual", False)
    if weights not in files.names:
        raise ModelFileError(f"{files} lacks {weights}; PyTorch's pickles are never read")
    made.added_files[weights] = name
