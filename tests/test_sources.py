"""Sources by name, against a mock of the Hub, and the commands that manage them."""

import json
import os
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import mock_hub
from checkpoints import checkpoint_files, write_checkpoint
from cuca import ClosedError, ConfigError, DownloadError, ModelFileError, cli, sources
from cuca._native import Gguf
from cuca.config import LocalModelConfig
from cuca.sources import digest
from cuca.sources.cache import replacing
from cuca.sources.hub import cached_repositories
from cuca.sources.names import HubName, choose
from gguf_files import some_tensors, write_gguf
from mock_hub import TOKEN, MockHub
from other_programs import empty_home

PRESET = "qwen3-0.6b-q8_0"


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")

    def model(name, **options):
        tensors = some_tensors() | {"big": np.zeros(options.pop("floats", 20_000), np.float32)}
        write_gguf(
            folder / "m.gguf", {"general.name": name, **options.pop("keys", {})}, tensors, **options
        )
        return [(path.read_bytes(), path.unlink())[0] for path in sorted(folder.iterdir())]

    shards = model("Q8_0", split_max_tensors=2)
    return {
        "Qwen/Qwen3-0.6B-GGUF": {"Qwen3-0.6B-Q8_0.gguf": model("preset")[0]},
        "me/one": {"README.md": b"", "one.gguf": model("one")[0], "mmproj-F16.gguf": b"x"},
        "me/many": {
            "m-Q4_K_M.gguf": model("Q4_K_M")[0],
            "m-Q4_K_S.gguf": model("Q4_K_S")[0],
            **{f"Q8_0/m-Q8_0-0000{i + 1}-of-00002.gguf": data for i, data in enumerate(shards)},
        },
        "me/large": {"l.gguf": model("l", floats=4_000_000, keys={"long": "x" * 1_500_000})[0]},
        "me/checkpoint": checkpoint_files(shards=2) | {"onnx/model.onnx": bytes(10**6)},
        "me/empty": {"pytorch_model.bin": b""},
    }


@pytest.fixture(autouse=True)
def hub(repositories, tmp_path, monkeypatch):
    hub = MockHub()
    hub.repositories = {name: dict(files) for name, files in repositories.items()}
    empty_home(monkeypatch, tmp_path)
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 4096,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()


def resolve(source, progress=None, cancelled=None, **fields):
    return sources.resolve(LocalModelConfig(source, **fields), progress, cancelled)


def name_in(source, **fields):
    return Gguf(resolve(source, **fields)).metadata()["general.name"]


def run(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as ended:
        cli.main([str(argument) for argument in arguments])
    output = capsys.readouterr()
    assert ended.value.code == status, output.err
    return output.err if status else output.out


def listed(capsys):
    return [(row["name"], row["kind"]) for row in json.loads(run(capsys, "list", "--json"))]


SOURCES = {
    PRESET.upper(): "preset",
    "me/one": "one",
    "me/many:q4_k_m": "Q4_K_M",
    "me/many:Q8_0": "Q8_0",
    "me/many:m-Q4_K_S.gguf": "Q4_K_S",
    "me/many:main:m-Q4_K_S.gguf": "Q4_K_S",
    "me/many:main:Q8_0/m-Q8_0-00002-of-00002.gguf": "Q8_0",
    "me/checkpoint": "checkpoint",
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_is_fetched_once_and_then_works_offline(hub, monkeypatch, capfd, source):
    events = []
    resolve(source, events.append)
    downloads = [event for event in events if event.stage == "download"]
    peek = len(hub.repositories["me/checkpoint"]["config.json"]) if "checkpoint" in source else 0
    assert downloads[-1].done == downloads[-1].total == hub.sent - peek < 10**6
    assert [event.done for event in downloads] == sorted({event.done for event in downloads})
    hub.sent = 0
    assert name_in(source, progress=pytest.fail) == SOURCES[source]
    hub.status = 503
    assert name_in(source) == SOURCES[source]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert name_in(source) == SOURCES[source]
    assert hub.sent == 0
    assert capfd.readouterr() == ("", "")


def test_a_new_commit_is_followed_and_an_old_download_stays_usable(hub):
    pinned = f"me/many:{hub.commit('me/many')}:m-Q4_K_S.gguf"
    assert name_in(pinned) == name_in("me/many:Q4_K_S") == "Q4_K_S"
    resolve("me/many:Q4_K_M")
    hub.repositories["me/many"]["m-Q4_K_M.gguf"] = hub.repositories["me/one"]["one.gguf"]
    assert name_in("me/many:Q4_K_M") == "one"
    hub.down = True
    assert name_in("me/many:Q4_K_M") == "one"
    assert name_in(pinned) == name_in("me/many:Q4_K_S") == "Q4_K_S"


def test_a_commit_that_changes_no_weights_converts_nothing(hub):
    resolve("me/checkpoint")
    hub.repositories["me/checkpoint"]["README.md"] = b"new"
    events, hub.sent = [], 0
    resolve("me/checkpoint", events.append)
    assert hub.sent == len(hub.repositories["me/checkpoint"]["config.json"])
    assert "convert" not in {event.stage for event in events}


def test_a_checkpoint_of_another_family_is_refused_before_its_download(hub):
    hub.repositories["me/other"] = checkpoint_files(model_type="t5")
    with pytest.raises(ModelFileError, match="'t5', and only llama"):
        resolve("me/other")
    assert hub.sent < 1000
    hub.repositories["me/other"] |= hub.repositories["me/one"]
    assert name_in("me/other") == "one"


def test_a_cut_download_is_fetched_again(hub):
    resolve("me/one").write_bytes(b"GGUF")
    assert name_in("me/one") == "one"


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("qwen3-0.6b", ConfigError, f"did you mean `{PRESET}`"),
        ("qwne3-0.6b-q8", ConfigError, f"did you mean `{PRESET}`"),
        ("zzz", ConfigError, "unknown model `zzz`; a source is a GGUF file"),
        ("ftp://localhost/m.gguf", ConfigError, "is a URL"),
        ("models/m.gguf", ModelFileError, "does not exist"),
        (Path("me/one"), ModelFileError, "does not exist"),
        ("me/one:main:../x.gguf", ConfigError, "outside its repository"),
        ("me/many", ConfigError, "could mean any of .*m-Q4_K_M.gguf, m-Q4_K_S.gguf"),
        ("me/many:Q4KM", DownloadError, "no file for `Q4KM`, only .*did you mean `Q4_K_M`"),
        ("me/many:main:m-Q4_KM.gguf", DownloadError, "no file .*did you mean `m-Q4_K_M.gguf`"),
        ("me/many:v9:m-Q4_K_M.gguf", DownloadError, "no revision `v9`"),
        ("me/checkpoint:Q4_0", DownloadError, "set `quantize`"),
        ("me/empty", DownloadError, "neither a GGUF model nor a checkpoint"),
        ("Qwen/Qwen3-06B-GGUF", DownloadError, "private.*did you mean `Qwen/Qwen3-0.6B-GGUF`"),
    ],
)
def test_a_wrong_name_is_explained(hub, source, error, message):
    with pytest.raises(error, match=message):
        resolve(source)
    assert hub.sent == 0


def test_a_quant_matches_as_a_whole_word():
    files = ["a-F16.gguf", "a-BF16.gguf", "a.Q6_K.gguf", "a.Q6_K_L.gguf", "a-UD-Q6_K.gguf"]
    files += ["mmproj-F16.gguf", "MTP/mtp-a-F16.gguf", "a-IQ4_XS.gguf"]
    picks = {"f16": 0, "BF16": 1, "q6_k": 2, "Q6_K_L": 3, "UD-Q6_K": 4, "IQ4_XS": 7}
    assert {quant: files.index(choose(HubName("o/n", quant), files)) for quant in picks} == picks


def test_what_is_on_disk_wins_and_a_folder_may_hold_a_gguf_file(hub):
    Path("me/one").mkdir(parents=True)
    write_gguf("me/one/local.gguf", {"general.name": "local"})
    assert name_in("me/one") == "local"
    with pytest.raises(ModelFileError, match=r"did you mean `local\.gguf`"):
        resolve("me/one/locl.gguf")
    write_gguf("me/one/other.gguf")
    with pytest.raises(ConfigError, match="several models"):
        resolve("me/one")


def test_quantize_on_a_gguf_repository_fails_before_the_download(hub):
    with pytest.raises(ConfigError, match="is for checkpoints"):
        resolve("me/one", quantize="f16")
    assert hub.sent == 0


@pytest.mark.parametrize("source", ["me/one", PRESET])
def test_gated_offline_and_unreachable_each_have_their_message(hub, monkeypatch, source):
    hub.gated = set(hub.repositories)
    with pytest.raises(DownloadError, match="is gated: accept its terms"):
        resolve(source)
    with pytest.raises(DownloadError) as caught:
        resolve(source, hf_token="hf_se\ncret")
    assert "cret" not in str(caught.value)
    with monkeypatch.context() as patch, pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        resolve(source)
    assert Gguf(resolve(source, hf_token=TOKEN)).tensors()
    hub.down = True
    with pytest.raises(DownloadError, match="has not been downloaded, and the Hub cannot be reac"):
        resolve("me/many:Q8_0")


def test_a_stalled_download_can_be_cancelled_and_leaves_no_model(hub, capsys):
    hub.flowing.clear()
    events = []
    with pytest.raises(ClosedError, match="cancelled"):
        resolve("me/one", events.append, lambda: bool(events and events[-1].done))
    assert listed(capsys) == [("me/one", "incomplete")]
    hub.flowing.set()
    for thread in threading.enumerate():
        if thread.name == "cuca-download":
            thread.join()
    assert listed(capsys) == []
    assert name_in("me/one") == "one"


def test_a_broken_transfer_resumes(hub):
    hub.drops = 1
    whole = hub.repositories["me/one"]["one.gguf"]
    assert resolve("me/one").read_bytes() == whole
    assert hub.sent <= len(whole) + 4096


def test_a_mirror_that_names_no_commit_is_not_blamed_on_the_token(hub, monkeypatch):
    monkeypatch.setattr(mock_hub._Handler, "describe", lambda _, data, __: {"X-Linked-Size": 1})
    with pytest.raises(DownloadError, match="missing the 'X-Repo-Commit' header"):
        resolve("me/one")


def test_a_xet_transfer_reports_its_progress_and_its_failure(hub, monkeypatch):
    def transfer(*_, tqdm_class, **__):
        options = {"reconstruction_desc": "", "log_level": 0, "tqdm_class": tqdm_class}
        with XetDownloadProgressReporter(**options) as reporter:
            counts = {"total_bytes_completed": 100, "total_transfer_bytes_completed": 700}
            rates = {f"total_{kind}bytes_completion_rate": 1.0 for kind in ("", "transfer_")}
            reporter.update_progress(SimpleNamespace(total_bytes=900, **counts, **rates))
            assert reported.wait(60)
            raise RuntimeError("No space left on device (os error 28)")

    reported = threading.Event()
    monkeypatch.setattr("huggingface_hub.file_download.http_get", transfer)
    with pytest.raises(DownloadError, match=r"download of me/one/one.gguf failed: No space left"):
        resolve("me/one", lambda progress: progress.done == 700 and reported.set())


def test_a_half_fetched_set_is_not_a_model_offline(hub, capsys):
    first = resolve("me/many:Q8_0")
    first.with_name("m-Q8_0-00002-of-00002.gguf").unlink()
    hub.down = True
    with pytest.raises(DownloadError, match="has not been downloaded"):
        resolve("me/many:Q8_0")
    assert [kind for _, kind in listed(capsys)] == ["incomplete"]


@pytest.mark.parametrize(
    ("source", "most"), [("me/large", 4 << 20), ("me/many:Q8_0", 10**5), ("me/checkpoint", 10**4)]
)
def test_the_header_comes_without_the_download(hub, capsys, source, most):
    outline = sources.header(LocalModelConfig(source))
    assert hub.sent < most and listed(capsys) == []
    file = Gguf(resolve(source))
    assert outline.tensors() == file.tensors()
    assert outline.metadata() == pytest.approx({k: file.metadata()[k] for k in outline.metadata()})
    hub.sent = 0
    assert sources.header(LocalModelConfig(source)).tensors() == file.tensors() and hub.sent == 0


def test_pull_list_and_rm(capsys):
    for source in (PRESET, "me/many:Q8_0", "me/many:Q4_K_M", "me/checkpoint"):
        assert Path(run(capsys, "pull", source).strip()).is_file()
    run(capsys, "pull", "me/checkpoint", "--quantize", "f16")
    left = [
        ("me/checkpoint", "checkpoint"),
        ("me/checkpoint", "converted f16"),
        ("me/checkpoint", "converted q8_0"),
        ("me/many:main:m-Q4_K_M.gguf", "gguf"),
        ("me/many:main:Q8_0/m-Q8_0-00001-of-00002.gguf", "gguf"),
        (PRESET, "gguf"),
    ]
    assert listed(capsys) == left
    assert "could mean any of" in run(capsys, "rm", "me/many", status=1)
    assert f"did you mean `{PRESET}`" in run(capsys, "rm", "me/checkpoint", "qwen3", status=1)
    assert listed(capsys) == left
    for index, arguments in [
        (5, [PRESET]),
        (4, ["me/many:q8_0"]),
        (3, ["me/many"]),
        (2, ["me/checkpoint", "--quantize", "q8_0"]),
        (1, ["me/checkpoint"]),
        (0, ["me/checkpoint", "--checkpoint"]),
    ]:
        assert "removed" in run(capsys, "rm", *arguments)
        assert listed(capsys) == left[:index]
    assert [list(folder.glob("blobs/*")) for folder in cached_repositories().values()] == [[]] * 3
    assert PRESET in run(capsys, "list", "--presets")


def test_convert_writes_where_it_is_told_and_rm_spares_own_files(capsys, tmp_path):
    folder, out = write_checkpoint(tmp_path / "mine"), tmp_path / "out.gguf"
    run(capsys, "convert", folder, out, "--quantize", "q4_0")
    assert Gguf(out).tensors()["blk.0.attn_q.weight"][0] == "Q4_0"
    assert "--force" in run(capsys, "convert", folder, "-o", out, status=1)
    run(capsys, "convert", folder, "-o", out, "--force")
    assert Gguf(out).tensors()["blk.0.attn_q.weight"][0] == "Q8_0"
    assert "GGUF already" in run(capsys, "convert", out, status=1)
    assert "is not among" in run(capsys, "rm", out, status=1)
    cached = Path(json.loads(run(capsys, "convert", "mine", "--json"))["path"])
    run(capsys, "rm", "mine")
    assert not cached.exists() and out.exists() and (folder / "model.safetensors").exists()


def test_convert_never_replaces_a_file_of_its_checkpoint(capsys, tmp_path):
    folder = write_checkpoint(tmp_path / "mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        assert "cannot be the input" in run(capsys, "convert", folder, path, "--force", status=1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_sigterm_leaves_no_partial_file(capsys, tmp_path, monkeypatch):
    folder, out = write_checkpoint(tmp_path / "mine"), tmp_path / "out.gguf"
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    run(capsys, "convert", folder, out, status=128 + signal.SIGTERM)
    assert not list(tmp_path.glob("out*"))


def test_a_killed_writers_file_is_cleared_away_but_not_a_living_ones(tmp_path):
    out = tmp_path / "out[1]"
    (tmp_path / "out[1].0123abcd.partial").touch()
    with replacing(out) as slow:
        with replacing(out):
            pass
        assert set(tmp_path.glob("out*")) == {out, slow}


def test_a_killed_download_is_cleared_away_by_the_next():
    blob = resolve("me/one").resolve()
    left = blob.rename(blob.with_suffix(".0123abcd.incomplete"))
    assert name_in("me/one") == "one" and not left.exists()


def test_another_branch_never_stands_in_for_main(hub):
    refs = resolve("me/one").parents[2] / "refs"
    (refs / "main").rename(refs / "experiment")
    hub.down = True
    assert name_in("me/one:experiment:one.gguf") == "one"
    with pytest.raises(DownloadError):
        resolve("me/one")


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("me/many:Q8_0", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
        ("me/checkpoint", "tokenizer_config.json"),
    ],
)
def test_a_models_identity_follows_each_of_its_files(hub, source, file):
    config, files = LocalModelConfig(source), hub.repositories[source.partition(":")[0]]
    before = sources.identity(config)
    files["README.md"] = b"new"
    assert sources.identity(config) == before
    files[file] = files[file][:-1] + b"\1"
    assert sources.identity(config) != before


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_BLOCK", 1000)
    path = Path(resolve("me/one")).resolve()
    config, events, status = LocalModelConfig(path), [], path.stat()
    before = sources.identity(config, events.append)
    assert events[-1].done == status.st_size and sources.identity(config, pytest.fail) == before
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sources.identity(config) != before
