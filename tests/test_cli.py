"""The command's shared flags, and `run`, `devices` and `bench`."""

import dataclasses
import io
import json
import os
import signal
import subprocess
import sys

import pytest

import cuca
from cuca import LocalDevice
from cuca.cli import main, piped
from cuca.cli.flags import ModelFlags, RequestFlags, SamplingFlags
from cuca.cli.output import printable
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from encoders import write_encoder

COMMAND = [sys.executable, "-m", "cuca"]
GREEDY = ["--temperature", "0", "-n", "6", "--ignore-eos"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(synthetic.write(SHAPES["tiny-llama"], tmp_path_factory.mktemp("cli") / "tiny.gguf"))


@pytest.fixture(scope="module")
def greedy(path):
    with cuca.load(path) as model:
        yield lambda messages: model.chat(messages, temperature=0, max_tokens=6, ignore_eos=True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the command in this process, at a terminal, and gives (status, stdout, stderr)."""
    monkeypatch.delenv("CUCA_LOCAL_DEVICE", raising=False)

    def call(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", Terminal(typed))
        with pytest.raises(SystemExit) as ending:
            main(arguments)
        return ending.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def config_of(cli, monkeypatch):
    def stop(config):
        seen.append(config)
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(cuca, "load", stop)
    return lambda line: (cli("run", *line.split()), seen.pop())[1]


def test_help_loads_no_engine():
    code = "import sys, cuca.cli\ntry: cuca.cli.main(['--help'])\nfinally: print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "Commands:" in out and "cuca.cli.run" in out.split()
    assert not {"cuca._native", "huggingface_hub", "starlette", "matplotlib"} & set(out.split())


def test_every_field_has_a_flag():
    def names(kind):
        return {field.name for field in dataclasses.fields(kind)}

    assert names(cuca.LocalModelConfig) - names(ModelFlags) == {"sampling", "on_progress"}
    assert names(cuca.Sampling) == names(SamplingFlags)


def test_llama_cpps_spellings_mean_the_same(config_of):
    theirs = "-m a.gguf -c 512 -b 64 -t 3 -ngl 7 -mg 1 -sm layer -ts 3,1 -fa on --mmap"
    assert config_of(f"{theirs} --device cuda:0,cuda:1") == cuca.LocalModelConfig(
        "a.gguf",
        device=["cuda:1", "cuda:0"],
        context_length=512,
        batch_tokens=64,
        threads=3,
        gpu_layers=7,
        tensor_split=[3, 1],
    )
    assert config_of("-hf owner/name:Q4_0").source == "owner/name:Q4_0"
    assert config_of("a.gguf --device cuda --main-gpu 2").device == LocalDevice.cuda(2)


def test_the_device_defaults_to_the_environments(config_of, monkeypatch):
    assert config_of("a.gguf").device == LocalDevice.cpu()
    monkeypatch.setenv("CUCA_LOCAL_DEVICE", "vulkan:1")
    assert str(config_of("a.gguf").device) == "vulkan:1"
    assert config_of("a.gguf --device AUTO").device == "auto"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run", "name a model"),
        ("rnu", "Did you mean 'run'"),
        ("run missing.gguf hi", "missing.gguf"),
        ("run MODEL hi --device gpu", "unknown local device `gpu`"),
        ("run MODEL hi --device rocm:99", "`rocm:99` cannot be used"),
        ("run MODEL hi -ngl 5", "needs a GPU"),
        ("run MODEL hi -mg 1", "--main-gpu 1"),
        ("run MODEL hi -c many", "--context-length: `many`"),
        ("run MODEL hi -c 4", "context length is 4"),
        ("run MODEL hi -t x", "--threads"),
        ("run MODEL hi -fa off", "cannot be turned off"),
        ("run MODEL hi --schema {", "--schema"),
        ("run MODEL hi --schema @missing.json", "missing.json"),
        ("run MODEL --top-p 2", "top_p"),
        ("run MODEL --json", "give a prompt"),
        ("bench MODEL -p 0 -n 0", "nothing to measure"),
        ("bench MODEL --parallel 0", "--parallel"),
        ("bench MODEL --parallel 4 --max-sequences 2", "--max-sequences 4"),
        ("bench MODEL --sweep colour=red", "--sweep"),
        ("bench MODEL --sweep threads=1,x", "--sweep threads"),
        ("bench MODEL --plot chart.txt", "--plot"),
        ("bench MODEL --profile", "needs a GPU"),
        ("bench missing.gguf", "missing.gguf"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(cli, path, line, cause):
    status, out, err = cli(*(path if word == "MODEL" else word for word in line.split()))
    assert status != 0 and out == "" and "Traceback" not in err
    assert err.splitlines()[-1].startswith("error: ") and cause in err.splitlines()[-1]


def test_the_reply_goes_to_stdout_and_all_else_to_stderr(cli, path, greedy):
    status, out, err = cli("run", "-m", path, "w1 w2", *GREEDY)
    assert (status, out.rstrip("\n")) == (0, greedy("w1 w2").text.rstrip("\n"))
    assert "cpu" in err and "reply: 6 tokens" in err


def test_json_has_the_reply_and_its_usage(cli, path, greedy):
    reply = json.loads(cli("run", path, "w1", "--system", "w9", "--json", *GREEDY)[1])
    expected = greedy([{"role": "system", "content": "w9"}, {"role": "user", "content": "w1"}])
    assert (reply["text"], reply["finish_reason"]) == (expected.text, "length")
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


@pytest.mark.parametrize(("prompt", "whole"), [([], "w2 é"), (["w1"], "w1\n\nw2 é")])
def test_piped_input_is_read(path, greedy, prompt, whole):
    line = [*COMMAND, "run", path, *prompt, "--json", "--device", "cpu", *GREEDY]
    reply = json.loads(subprocess.run(line, input="w2 é\n".encode(), capture_output=True).stdout)
    assert reply["text"] == greedy(whole).text
    assert reply["usage"]["prompt_tokens"] == greedy(whole).usage.prompt_tokens


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_silent_pipe_of_the_callers_is_warned_of(monkeypatch, capsys):
    monkeypatch.setattr(piped, "PATIENCE_S", 0.01)
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "w"):
        monkeypatch.setattr(sys, "stdin", pipe)
        assert piped.read_piped(required=False) == ""
    assert "--stdin" in capsys.readouterr().err


def test_a_slow_program_in_a_pipeline_is_waited_for(monkeypatch):
    monkeypatch.setattr(piped, "PATIENCE_S", 0.01)
    slow = [sys.executable, "-c", "import time; time.sleep(0.3); print('late')"]
    with subprocess.Popen(slow, stdout=subprocess.PIPE) as process:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(process.stdout))
        assert piped.read_piped(required=False) == "late"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_file_reads_like_a_clean_one(tmp_path, monkeypatch, encoding):
    (file := tmp_path / "file").write_bytes('{"const":\r\n"é"}\r\n'.encode(encoding))
    clean, flag = '{"const":\n"é"}\n', f"@{file}"
    options = RequestFlags(schema=flag, grammar=flag).options()
    assert options == {"schema": {"const": "é"}, "grammar": clean}
    assert ModelFlags(chat_template=flag).fields()["chat_template"] == clean
    with file.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert piped.read_piped(required=True) == clean.rstrip()


def test_a_chart_does_not_replace_the_model(cli, tmp_path):
    (model := tmp_path / "model.png").write_bytes(b"weights")
    assert "cannot be the input" in cli("bench", str(model), "--plot", str(model))[2]


def test_a_chat_keeps_its_history_until_cleared(cli, path, monkeypatch):
    asked, stream = [], cuca.BlockingModel.chat_stream

    def record(model, messages, **options):
        asked.append([m["content"] if m["role"] == "user" else m["role"] for m in messages])
        return stream(model, messages, **options)

    monkeypatch.setattr(cuca.BlockingModel, "chat_stream", record)
    long = "w1 " * 300
    typed = f"a\n\nb\\\nc\n{long}\nd\n/clear\ne\n/exit\nf\n"
    status, _, err = cli("run", path, "-c", "256", *GREEDY, typed=typed)
    turns = ["a", "assistant", "b\nc", "assistant"]
    assert asked == [["a"], turns[:3], [*turns, long.strip()], [*turns, "d"], ["e"]]
    assert status == 0 and "/clear starts afresh" in err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_the_reply_and_not_the_chat(cli, path, monkeypatch):
    read, reads = cuca.stream.BlockingStream.__next__, iter(range(100))

    def interrupt_the_second_read(stream):
        if next(reads) == 1:
            signal.raise_signal(signal.SIGINT)
        return read(stream)

    monkeypatch.setattr(cuca.stream.BlockingStream, "__next__", interrupt_the_second_read)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, err = cli("run", path, *GREEDY, "-n", "40", typed="a\nb\n")
    finally:
        signal.signal(signal.SIGINT, handler)
    first, second = (line for line in err.splitlines() if line.startswith("[prompt"))
    assert status == 0 and "interrupted" in first and "reply: 40 tokens" in second


def test_a_models_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\x9b\r\n\té") == "a\\x1b[2J\\x9b\n\té"


def test_devices_and_version(cli):
    listing = json.loads(cli("devices", "--json")[1])
    assert listing["devices"][0]["device"] == "cpu"
    assert listing["backends"] == [vars(each) for each in cuca.backends()]
    assert listing["devices"][0]["name"] in cli("run", "--list-devices")[1]
    assert cli("--version")[1].startswith(f"cuca {cuca.__version__} (backends: cpu")


def test_bench_measures_each_test_at_each_setting(cli, path, tmp_path):
    chart = tmp_path / "chart.svg"
    flags = "-p 16 -n 4 -d 0,70 --parallel 1,3 -r 2 --sweep threads=1,2 --hf-token secret --json"
    status, out, _ = cli("bench", path, *flags.split(), "--plot", str(chart))
    results = json.loads(out)["results"]
    assert status == 0 and "secret" not in out and "threads=2" in chart.read_text()
    assert [result["settings"]["threads"] for result in results] == [1, 2]
    for result in results:
        assert [test["name"] for test in result["tests"]] == [
            kind + depth + parallel
            for kind in ("pp16", "tg4")
            for depth in ("", "@70")
            for parallel in ("", "x3")
        ]
        assert all(len(t["samples"]) == 2 and min(t["samples"]) > 0 for t in result["tests"])
        assert 0 < result["load_s"] < result["first_token_s"]
        assert result["devices"][0]["driver"] == cuca.devices()[0].driver
        assert result["placement"][0]["weights_bytes"] > 0


def test_bench_keeps_the_results_before_a_setting_that_fails(cli, path):
    flags = "-p 0 -n 2 -r 1 --sweep device=cpu,rocm:99"
    status, out, err = cli("bench", path, *flags.split())
    assert status == 1 and "device=cpu" in out and "tg2 " in out and "`rocm:99`" in err


@pytest.mark.parametrize(
    ("case", "flags", "advice"),
    [("bert", "-p 9000", "cuca embed"), ("bert-rank", "-p 4 -n 0", "rerank")],
)
def test_bench_tells_what_to_use_for_an_encoder(cli, tmp_path, case, flags, advice):
    model = write_encoder(tmp_path / case, case)
    status, _, err = cli(
        "bench", str(model), *flags.split(), "--cache-dir", str(tmp_path / "cache")
    )
    assert status == 1 and "is an encoder" in err and advice in err


def test_bench_profiles_the_weights_that_a_step_reads(cli, path, gpu_device):
    flags = f"-p 0 -n 2 -r 1 --profile --bandwidth 100 --json --device {gpu_device}"
    [result] = json.loads(cli("bench", path, *flags.split())[1])["results"]
    kernels = result["tests"][0]["profile"]
    assert all(kernel["seconds"] > 0 and kernel["launches"] for kernel in kernels)
    weights = synthetic.bytes_per_token(SHAPES["tiny-llama"])
    assert sum(kernel["bytes"] for kernel in kernels) == pytest.approx(weights, rel=0.05)
    assert result["devices"][0]["bandwidth"] == 10**11
