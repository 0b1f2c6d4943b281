"""`cuca verify`, the self-check, and the check that a graph passes before any kernel sees it."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cuca
from backends import DEVICE
from cuca import DeviceError, LocalModelConfig, ModelFileError, _native
from cuca._runtime import tuning
from cuca.cli import main
from cuca.graph import Graph, ops
from cuca.models import trace
from cuca.verify import selfcheck, synthetic
from cuca.verify.compare import Comparison
from cuca.verify.operations import CASES, Kit
from cuca.verify.shapes import SHAPES
from cuca.verify.tensors import FORMATS


def tampering(native, change):
    """The native module, but `change` edits each graph's description on its way in."""

    def graph(source, description, constants, codebooks):
        change(description | {"codebooks": codebooks})
        return native.Graph(source, description, constants, codebooks)

    return SimpleNamespace(**{**vars(native), "Graph": graph})


@pytest.fixture
def wrong_attention(monkeypatch):
    """The device under test, and not its judge, turns the wrong pairs of columns."""

    def swap_pairs(description):
        for node in description["nodes"]:
            if rope := node["op"].get("rope"):
                rope["pairs"] = "halves" if rope["pairs"] == "adjacent" else "adjacent"

    def open_wrong(self, *arguments):
        return honest(Comparison(tampering(self.native, swap_pairs), self.config), *arguments)

    honest = Comparison.open
    monkeypatch.setattr(Comparison, "open", open_wrong)


def run(capsys, *arguments, device=DEVICE):
    with pytest.raises(SystemExit) as ending:
        main(["verify", "--device", str(device), *map(str, arguments)])
    return ending.value.code, *capsys.readouterr()


def test_the_built_in_checks_cover_every_format():
    assert set(FORMATS) == set(_native.formats())


def test_the_self_check_has_a_case_for_every_operation():
    kinds = {op.kind for op in ops.Op.__subclasses__()} - {ops.Input.kind}
    assert selfcheck._cases_of(kinds) <= set(CASES)


def test_a_right_device_passes_and_gives_its_record(capsys):
    status, out, _ = run(capsys, "--only", "Q5_0", "--json")
    record = json.loads(out)
    assert (status, record["passed"], record["weights"]) == (0, True, "stand-in")
    assert [check["name"] for check in record["checks"]] == ["format-Q5_0", "tiny-llama:Q5_0"]
    assert record["card"] and record["driver"] and record["version"] == cuca.__version__
    assert record["top1_agreement"] > 0.8 and 0 < record["logit_error"] < 0.08


def test_a_wrong_kernel_fails_its_operation(capsys, wrong_attention):
    status, out, err = run(capsys, "--only", "attention-64")
    assert status == 1 and "FAIL attention-64" in out and "0 of 1 checks pass" in out
    assert "first differs in attention-64" in err


def test_a_wrong_kernel_is_named_in_the_users_model(capsys, tmp_path, request):
    path = synthetic.write(replace(SHAPES["tiny-qwen35"], type="IQ3_S"), tmp_path / "own.gguf")
    assert run(capsys, path)[0] == 0
    request.getfixturevalue("wrong_attention")
    status, out, _ = run(capsys, path, "--json")
    (check,) = json.loads(out)["checks"]
    assert status == 1 and check["difference"] == "`blk.3.attention` (attention)"


@pytest.mark.parametrize(
    ("arguments", "device", "complaint"),
    [((), "cuda:97", "cuda:97"), (("--only", "nothing"), "cpu", "no check has `nothing`")],
)
def test_nothing_to_check_is_an_error(capsys, arguments, device, complaint):
    status, out, err = run(capsys, *arguments, device=device)
    assert (status, out) == (1, "") and complaint in err


@pytest.fixture
def self_check(tmp_path, monkeypatch):
    """Runs it as a new process would, and gives the number of graphs that it loaded."""

    def check(name):
        opened, opener = [], Comparison.open
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "_known", {})
            patch.setattr(Comparison, "open", lambda *given: opened.append(1) or opener(*given))
            config = LocalModelConfig(device=DEVICE, cache_dir=tmp_path)
            graph = trace(synthetic.in_memory(SHAPES[name])).graph
            selfcheck.ensure(cuca._runtime.native_for(DEVICE), DEVICE, config, [graph])
        return len(opened)

    return check


def test_the_self_check_remembers_what_passed(self_check, monkeypatch):
    assert [self_check(f"tiny-{name}") for name in ("llama", "qwen2", "qwen35", "qwen35")] == [
        2,
        0,
        1,
        0,
    ]
    monkeypatch.setattr(cuca._runtime.native_for(DEVICE), "BUILD", "another")
    assert self_check("tiny-llama") == 2


@pytest.mark.parametrize("name", [name for name in SHAPES if name.startswith("tiny-")])
def test_the_self_check_has_a_case_for_all_that_a_family_uses(name, monkeypatch):
    wanted = set()
    monkeypatch.setattr(selfcheck, "check", lambda *given: wanted.update(given[-1]))
    selfcheck.ensure(None, DEVICE, None, [trace(synthetic.in_memory(SHAPES[name])).graph])
    assert wanted - CASES.keys() == {"sampler"}


def test_the_self_check_names_the_way_out_every_time(self_check, wrong_attention):
    for _ in range(2):
        with pytest.raises(DeviceError, match=r'`attention-128` is wrong.*kernels="burn"'):
            self_check("tiny-llama")


def gpu_matches_cpu_or_the_load_raises(gpu_device, tmp_path, monkeypatch, wrong_attention):
    monkeypatch.setattr(tuning, "_known", {})
    path = synthetic.write(SHAPES["tiny-llama"], tmp_path / "model.gguf")
    with pytest.raises(DeviceError, match="self-check failed"):
        cuca.load(path, device=gpu_device, cache_dir=tmp_path)
    cuca.load(path, device=gpu_device, cache_dir=tmp_path, kernels="burn").close()


@pytest.mark.parametrize(
    ("case", "path", "value", "complaint"),
    [
        ("format-Q4_K", "weights.0.selection.start", 1, "no row 75"),
        ("format-Q4_K", "weights.0.cols", 700, "not whole Q4_K blocks"),
        ("format-Q4_K", "weights.0.selection.start", 2**63, "sizes"),
        ("format-Q4_K", "weights.0.on_host", True, "cannot stay on the host"),
        ("format-IQ2_S", "codebooks.IQ2_S", [1], "codebook"),
        ("format-F16", "nodes.0.op.weights", [1], "no weight 1"),
        ("format-F16", "nodes.0.op.x.start", 1, "no 608 columns from 1"),
        ("format-F16", "nodes.0.op.x.value", 1, "read before it is written"),
        ("format-F16", "nodes.0.op.gate", "silu", "cannot join"),
        ("format-F16", "nodes.0.out", 9, "no value 9"),
        ("format-F16", "values.1.width", 80, "its width is 80"),
        ("format-F16", "values.1.rows", "outputs", "rows of value 0"),
        ("format-F16", "outputs.0.value", 2, "no value 2"),
        ("matmul-mixed", "nodes.0.op.weights", [2, 0, 1], r"\[5, 132, 36\] rows"),
        ("matmul-mixed", "nodes.0.op.bias", 0, "its bias"),
        ("matmul-mixed", "nodes.0.epilogue.residual.width", 9, "residual"),
        ("norm-groups", "nodes.0.op.norm.group", 0, "groups of 0"),
        ("attention-64", "caches.0.heads", 2, "evenly"),
        ("attention-64", "caches.0.window", 0, "sizes"),
        ("attention-64", "nodes.0.op.write", None, "cache 0 is read before"),
        ("attention-values-32-16", "caches.0.value_size", 32, "its values' width"),
        ("attention-uncached-32", "nodes.0.op.write", None, "neither a cache nor keys"),
        ("attention-mrope-128", "nodes.0.op.rope.axes", 0, "no axis"),
        ("attention-longrope-32", "nodes.2.op.rope.long.after", 9, "LongRoPE starts"),
        ("attention-longrope-32", "nodes.0.op.rope.long.magnitude", 0, "magnitude is 0"),
        ("route-groups", "nodes.0.op.groups.count", 7, "no 7 groups"),
        ("route-groups", "nodes.0.op.used", 129, "129 of 128"),
        ("layer_norm", "nodes.0.op.norm.group", 576, "its bias"),
        ("gather", "nodes.0.op.x.width", 76, "a column outside 76"),
        ("experts-60", "nodes.0.op.used", 61, "61 of 60"),
        ("experts-60", "nodes.0.op.logits.width", 59, "59 experts"),
        ("conv-4", "recurrences.0", 5, "state's size"),
        ("delta-48", "nodes.0.op.key_heads", 2, "cannot share"),
    ],
)
def test_a_broken_graph_is_refused(case, path, value, complaint):
    def change(item):
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        for key in parents:
            item = item[key]
        item[last] = value

    kit = Kit()
    with pytest.raises(ModelFileError, match=complaint):
        Graph.of(CASES[case].build(kit)).to_native(tampering(_native, change), kit.source)
