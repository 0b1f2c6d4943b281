"""Models in other programs' stores, and `cuca show`."""

import json

import pytest

import cuca
import serving
from checkpoints import write_checkpoint
from cuca.cli import main
from other_programs import empty_home, in_ollama, put

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return serving.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def home(tmp_path, monkeypatch, path):
    home, data = empty_home(monkeypatch, tmp_path), path.read_bytes()
    params = {"temperature": 0.25, "repeat_penalty": 1.5, "seed": -1, "num_gpu": 9}
    in_ollama(home, f"{LIBRARY}/tiny/latest", model=path, params=params, system="Be brief.")
    in_ollama(home, "registry.ollama.ai/me/mine/v1", model=path)
    in_ollama(home, "hf.co/me/Tiny-GGUF/Q8_0", model=path)
    for file in ("Tiny-Q4_0.gguf", "mmproj-F16.gguf", "Half-00001-of-00002.gguf"):
        put(home / ".lmstudio/models/me/Tiny-GGUF" / file, data)
    put(home / "elsewhere/you/Moved/moved.gguf", data)
    settings = {"downloadsFolder": str(home / "elsewhere")}
    put(home / ".lmstudio/settings.json", json.dumps(settings).encode())
    put(home / "llama.cpp/me_Tiny_flat.gguf", data)
    put(home / "llama.cpp/models--me--Repo/snapshots/abc/new.gguf", data)
    return home


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output.err if status else output.out

    return call


LISTED = {
    "hf.co/me/Tiny-GGUF:Q8_0": "ollama",
    "me/mine:v1": "ollama",
    "me/Repo/new": "llama.cpp",
    "me/Tiny-GGUF/Tiny-Q4_0": "lm-studio",
    "me_Tiny_flat": "llama.cpp",
    "tiny:latest": "ollama",
    "you/Moved/moved": "lm-studio",
}


def test_they_are_listed_and_used_in_place_but_never_removed(home, run):
    def files():
        return {file: file.stat().st_mtime_ns for file in home.rglob("*")}

    before, rows = files(), json.loads(run("list", "--json"))
    assert {row["name"]: row["kind"] for row in rows} == LISTED
    for row in rows:
        assert run("pull", row["name"]).strip() == row["path"]
        assert f"belongs to {row['kind']}" in run("rm", row["name"], "--checkpoint", status=1)
        run("rm", row["path"], status=1)
    assert files() == before


def test_what_is_damaged_or_in_the_cloud_is_passed_over(home, run, path):
    manifests = home / "ollama/manifests" / LIBRARY
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": f"../../{path}"}
    for number, content in enumerate([[], {"layers": None}, {"layers": []}, {"layers": [outside]}]):
        put(manifests / f"bad/{number}", json.dumps(content).encode())
    put(manifests / "bad/cut", b'{"layers": [\xff')
    in_ollama(home, f"{LIBRARY}/bad/params", model=path, params=[1])
    put(home / ".lmstudio-home-pointer", b"\xff")
    for gone in ("snapshots/abc", "blobs/def.incomplete"):
        (link := put(home / "hub/models--me--gone" / gone, b"")).unlink()
        link.symlink_to("nowhere")
    assert {row["name"] for row in json.loads(run("list", "--json"))} == set(LISTED)


def test_a_load_takes_ollamas_names_and_sampling(home, path):
    with cuca.load("Tiny", threads=1, sampling=cuca.Sampling(temperature=0.5)) as model:
        assert (model.sampling.temperature, model.sampling.repetition_penalty) == (0.5, 1.5)
        assert model.sampling.repeat_last_n == 64
        model.metadata.clear()
        assert model.metadata["general.architecture"] == "llama"
    for name in (f"{LIBRARY}/tiny:latest", "tiny-q4_0"):
        assert cuca.plan(name).fits
    with pytest.raises(cuca.ConfigError, match="did you mean `tiny:latest`"):
        cuca.load("tiny:lates")
    in_ollama(home, f"{LIBRARY}/tuned/latest", model=path, adapter="a LoRA file")
    with pytest.raises(cuca.ConfigError, match="LoRA adapter"):
        cuca.load("tuned")


def test_ollamas_template_serves_a_file_that_has_none(home, path, run):
    bare = put(home / "bare.gguf", path.read_bytes().replace(b"chat_template", b"chat_templatx"))
    turns = "{{ range .Messages }}{{ .Role }}={{ .Content }};{{ end }}"
    for name, file, template in [
        ("bare", bare, turns),
        ("own", path, turns),
        ("base", bare, "{{ .Prompt }}"),
        ("odd", bare, '{{ template "other" }}'),
    ]:
        in_ollama(home, f"{LIBRARY}/{name}/latest", model=file, template=template)
    with cuca.load("bare", threads=1, context_length=64) as model:
        assert model.tokenizer.decode(model.chat_tokens(serving.HELLO)).endswith("user=Hello;")
    shown = {name: run("show", name, "--template") for name in ("own", "tiny", "base", "odd")}
    assert shown["own"] == shown["tiny"] != shown["base"] == shown["odd"] == "\n"


def test_a_downloaded_repository_keeps_its_name(home):
    (home / "hub/models--me--mine").mkdir(parents=True)
    with pytest.raises(cuca.DownloadError):
        cuca.plan("me/mine:v1")


def test_show(home, run, path):
    shown = json.loads(run("show", "tiny", "--json"))
    assert (shown["family"], shown["context_length"]) == ("llama", serving.SHAPE.context)
    assert shown["capabilities"] == ["completion", "embedding"] and shown["system"] == "Be brief."
    assert shown["size"] == 4 * shown["parameters"] < path.stat().st_size
    assert "F32" in run("show", path)
    assert run("show", path, "--template").strip() == shown["template"].strip()
    assert "error:" in run("show", put(home / "cut.gguf", b"GGUF"), status=1)


def test_show_finds_the_template_of_a_checkpoint_without_converting_it(home, run):
    folder = write_checkpoint(home / "mine")
    (folder / "chat_template.jinja").write_text(serving.TEMPLATE)
    shown = json.loads(run("show", folder, "--json"))
    assert shown["template"] == serving.TEMPLATE and "tools" in shown["capabilities"]
    assert not (home / "cache").exists()


def test_memory_limit_binds_the_host_where_there_is_no_gpu(path):
    free = cuca.plan(path, context_length="fit")
    limit = free.parts[0].total_bytes // 8
    limited = cuca.plan(path, context_length="fit", memory_limit=limit)
    assert limited.fits and limited.parts[0].total_bytes <= limit
    with pytest.raises(cuca.OutOfMemoryError):
        cuca.load(path, memory_limit=1000)
