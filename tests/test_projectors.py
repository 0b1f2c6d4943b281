"""Each projector against transformers, and how a model finds its own."""

import json
import shutil

import numpy as np
import pytest
from gguf import GGUFReader, GGUFValueType, GGUFWriter

import cuca
import seeing
from cuca import ConfigError, ModelFileError, sources
from cuca._engine.describe import describe
from cuca.cli import main
from cuca.server.catalog import Entry
from cuca.sources import stored
from seeing import CASES, CONVERSATION, RECORD, VOCABULARY, drawing, shown
from test_sources import hub, repositories  # noqa: F401

ASKED = [{"role": "user", "content": [shown(drawing(1))]}]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a case's GGUF file, which has its mmproj file beside it."""
    folder = tmp_path_factory.mktemp("converted")

    def of(case):
        if not (path := folder / f"{case}.gguf").exists():
            checkpoint = seeing.write_checkpoint(folder / case, case)
            sources.convert(cuca.LocalModelConfig(checkpoint, quantize="f16"), path)
        return path

    return of


def projector_of(path):
    return path.with_name(f"mmproj-{path.name}")


def load(source, **fields):
    return cuca.load(source, **{"threads": 1, **fields})


def check_against_transformers(case, model):
    reply = model.chat(CONVERSATION, max_tokens=1, logprobs=VOCABULARY)
    record = np.load(RECORD)
    assert reply.usage.prompt_tokens == record[f"{case}-tokens"]
    found = np.array([reply.logprobs[0][token] for token in range(VOCABULARY)])
    assert np.abs(found - record[case]).max() < 0.02 * record[case].std()


@pytest.mark.parametrize("case", CASES)
def test_a_conversation_with_images_gets_transformers_logits(converted, case):
    # Small steps split an image's rows, unless they must see each other.
    with load(converted(case), batch_tokens=72) as model:
        check_against_transformers(case, model)


@pytest.mark.parametrize("case", CASES)
def test_a_projector_on_a_gpu_gets_transformers_logits(gpu_device, converted, case):
    with load(converted(case), device=gpu_device) as model:
        check_against_transformers(case, model)


def test_a_checkpoint_brings_its_projector_and_rm_removes_it(tmp_path):
    folder, cache = seeing.write_checkpoint(tmp_path / "m", "gemma3"), tmp_path / "cache"
    with load(folder, cache_dir=cache, quantize="f16") as model:
        check_against_transformers("gemma3", model)
    (entry,) = stored.matching(cuca.LocalModelConfig(folder, cache_dir=cache), checkpoint=False)
    assert cuca.plan(entry.path).projector_bytes
    entry.remove()
    assert not list(cache.rglob("*.gguf"))


def test_a_checkpoint_without_its_tower_still_writes_text(tmp_path):
    folder = seeing.write_checkpoint(tmp_path / "m", "gemma3")
    (folder / "preprocessor_config.json").unlink()
    with load(folder, cache_dir=tmp_path) as model:
        assert not model.capabilities.images and model.chat("a", max_tokens=1).tokens
        with pytest.raises(ConfigError, match=r"reads no images.*preprocessor_config"):
            model.chat(ASKED)


def test_a_repositorys_projector_is_fetched_at_the_first_image(hub, converted, tmp_path):  # noqa: F811
    path = converted("qwen3_5")
    files = {"m-Q8_0.gguf": path.read_bytes(), "m-Q4_0.gguf": b"", "mmproj-F32.gguf": b""}
    hub.repositories["me/sees"] = files | {"mmproj-F16.gguf": projector_of(path).read_bytes()}
    assert cuca.plan("me/sees:Q8_0").projector_bytes
    with load("me/sees:Q8_0") as model:
        assert model.capabilities.images and not list(tmp_path.rglob("mmproj*"))
        hub.down = True
        with pytest.raises(cuca.DownloadError):
            model.chat(ASKED)
        hub.down = False
        check_against_transformers("qwen3_5", model)
    for named in "me/sees", "me/sees:F16", "me/sees:main:mmproj-F16.gguf":
        with load(path, projector=named) as model:
            assert model.capabilities.images
    served = Entry(cuca.LocalModelConfig("me/sees:Q8_0")).fetched().config
    hub.down = True
    with load(served) as model:
        assert model.chat(ASKED, max_tokens=1).tokens
    with load("me/sees:Q8_0") as model:
        check_against_transformers("qwen3_5", model)


@pytest.mark.parametrize(
    ("files", "taken"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "cat-3b-Q8_0.gguf"], "mmproj-F16.gguf"),
        (
            ["mmproj-dog-3b-f16.gguf", "cat-3b.mmproj-Q8_0.gguf", "dog-3b.gguf"],
            "cat-3b.mmproj-Q8_0.gguf",
        ),
        (["mmproj-dog-3b-f16.gguf", "dog-3b.gguf"], None),
        (["mmproj-model-f16.gguf", "dog-3b.gguf"], None),
    ],
)
def test_only_a_models_own_projector_is_taken_from_its_folder(converted, tmp_path, files, taken):
    path = shutil.copy(converted("gemma3"), tmp_path / "cat-3b-UD-Q4_K_XL.gguf")
    for name in files:
        rewritten(projector_of(converted("gemma3")), tmp_path / name, {"general.name": "Dog"})
    first = next(iter(sources.Located(cuca.LocalModelConfig(path)).projectors()), None)
    assert (first and first.name) == (taken and str(tmp_path / taken))


def rewritten(source, path, keys=None, rename=str):
    reader, writer = GGUFReader(source), GGUFWriter(path, "clip")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = (keys or {}).get(key, field.contents())
            kinds = [GGUFValueType.STRING] if isinstance(value, str) else field.types[:2]
            writer.add_key_value(key, value, *kinds)
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_older_files_have_the_feed_forward_matrices_swapped(converted, tmp_path):
    def swap(name):
        return name.replace("_up", "_X").replace("_down", "_up").replace("_X", "_down")

    path = converted("idefics3")
    with load(path, projector=rewritten(projector_of(path), tmp_path / "p", rename=swap)) as model:
        check_against_transformers("idefics3", model)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"clip.projector_type": "mlp"}, "its type is 'mlp'; supported: idefics3"),
        ({"clip.projector_type": "pixtral"}, "for another model"),
        ({"clip.vision.image_std": [0.0, 1.0, 1.0]}, "image_std"),
        ({"clip.vision.patch_size": 8}, "position_embd"),
        ({"clip.vision.image_size": 1 << 20}, "patches at once"),
        ({"clip.vision.block_count": 1}, "no use for the tensor"),
    ],
)
def test_an_unsound_projector_is_refused(converted, tmp_path, keys, problem):
    path = converted("gemma3")
    with pytest.raises(ModelFileError, match=problem):
        load(path, projector=rewritten(projector_of(path), tmp_path / "p.gguf", keys))


def test_the_projector_of_another_model_is_refused(converted):
    for other in "gemma3", "qwen3_vl":  # another family's; one with rows for layers that this lacks
        with pytest.raises(ModelFileError, match="for another model"):
            load(converted("qwen3_5"), projector=projector_of(converted(other)))
    with pytest.raises(ModelFileError, match="not a vision projector"):
        load(converted("gemma3"), projector=converted("gemma3"))


@pytest.mark.parametrize("case", ["idefics3", "qwen3_5", "gemma4_unified", "mistral3"])
def test_max_image_tokens_bounds_an_image_of_any_shape(converted, case):
    with load(converted(case), max_image_tokens=40) as model:
        placeholder = model.tokenizer.markers[next(iter(CASES[case]["marks"].values()))]
        for size in (1, 1), (300, 200), (5000, 1), (2, 900):
            asked = [{"role": "user", "content": [shown(drawing(1, size))]}]
            assert 0 < model.chat_tokens(asked).count(placeholder) <= 40
            assert model.chat(asked, max_tokens=1).tokens


def test_a_step_holds_an_image_whose_tokens_see_each_other(converted):
    with load(converted("gemma4_unified"), max_image_tokens=700) as model:
        assert model.chat(ASKED, max_tokens=1).usage.prompt_tokens > 600


def test_the_plan_counts_the_projector_and_auto_gives_way(converted, capsys):
    path = converted("qwen3_5")
    small = {"context_length": 64, "max_sequences": 1}
    both, text = cuca.plan(path, **small), cuca.plan(path, projector=None, **small)
    assert both.projector_bytes > projector_of(path).stat().st_size and not text.projector_bytes
    assert both.parts[0].total_bytes >= text.parts[0].total_bytes + both.projector_bytes
    with pytest.raises(SystemExit):
        main(["plan", str(path), "--device", "cpu", "--mmproj", str(projector_of(path)), "--json"])
    assert json.loads(capsys.readouterr().out)["projector_bytes"] == both.projector_bytes

    assert "vision" in describe(cuca.LocalModelConfig(path)).capabilities

    with pytest.raises(cuca.OutOfMemoryError) as least:
        load(path, projector=None, memory_limit=1, **small)
    tight = {"memory_limit": least.value.needed + 1, **small}
    assert cuca.plan(path, **tight).fits
    with load(path, **tight) as model, pytest.raises(ConfigError, match="with its projector"):
        model.chat(ASKED)
    with pytest.raises(cuca.OutOfMemoryError):
        load(path, projector=projector_of(path), **tight)
