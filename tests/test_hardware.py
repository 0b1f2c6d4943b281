"""Backend wheels and the choice of a device, on made-up machines."""

import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

import cuca
from cuca import DeviceError, _runtime
from cuca._runtime import hardware
from cuca.device import GPU_BACKENDS

GB = 10**9


def card(device, kind, gigabytes, problem=None):
    return {
        **{"device": device, "name": f"card {device}", "kind": kind, "id": device, "driver": "1"},
        **{"total_memory": gigabytes * GB, "free_memory": gigabytes * GB, "problem": problem},
        **{"shared_memory": kind != "discrete", "compute_capability": None},
    }


@pytest.fixture
def install(monkeypatch):
    """Starts from a CPU-only cuca, and gives a function that adds a backend's wheel."""
    monkeypatch.setattr(_runtime.native_for(), "FEATURES", [])
    monkeypatch.setattr(hardware, "_seems_present", lambda backend: False)
    for backend in GPU_BACKENDS:
        monkeypatch.setitem(sys.modules, f"cuca_{backend}", None)

    def add(backend, *cards, problem=None, **changes):
        package, native = ModuleType(f"cuca_{backend}"), ModuleType("_native")
        package.__spec__ = ModuleSpec(package.__name__, None)
        listing = {"devices": cards, "cuda_version": None, "problem": problem}
        facts = {"VERSION": cuca.__version__, "GRAPH_SCHEMA": _runtime.GRAPH_SCHEMA}
        vars(native).update(facts | changes, FEATURES=[backend], devices=lambda _: listing)
        monkeypatch.setitem(sys.modules, f"cuca_{backend}", package)
        monkeypatch.setitem(sys.modules, f"cuca_{backend}._native", native)
        return native

    return add


def test_this_machine_lists_its_cpu_first():
    cpu = cuca.devices()[0]
    assert (cpu.device, cpu.kind, cpu.problem) == (cuca.LocalDevice.cpu(), "cpu", None)
    assert cpu.driver
    assert cuca.backends()[0] == cuca.BackendInfo("cpu", True, None)


def test_a_discrete_gpu_beats_a_larger_integrated_one(install):
    install(
        "vulkan",
        card("vulkan:integrated:0", "integrated", 32),
        card("vulkan:0", "discrete", 12),
        card("vulkan:software", "software", 64),
    )
    assert str(cuca.best_device()) == "vulkan:0"


def test_kind_counts_first_then_backend_then_free_memory(install):
    install("cuda", card("cuda:0", "discrete", 8), card("cuda:1", "discrete", 16))
    install("vulkan", card("vulkan:0", "discrete", 24))
    install("metal", card("metal:integrated:0", "integrated", 96))
    assert str(cuca.best_device()) == "cuda:1"
    assert str(cuca.best_device(("metal", "vulkan", "cuda"))) == "vulkan:0"
    assert str(cuca.best_device(["metal"])) == "metal:integrated:0"
    assert str(cuca.best_device(())) == "cpu"


def test_software_is_never_chosen_and_a_passed_over_gpu_is_warned_of(install, caplog):
    install("vulkan", card("vulkan:software", "software", 64))
    install("cuda", card("cuda:0", "discrete", 8, problem="it is too old"))
    with caplog.at_level(logging.INFO, "cuca"):
        assert str(cuca.best_device()) == "cpu"
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert "`cuda:0` (card cuda:0): it is too old" in caplog.text
    assert cuca.BackendInfo("cuda", True, "it is too old") in cuca.backends()


def test_a_gpu_without_its_wheel_is_warned_of(install, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "_seems_present", lambda backend: backend == "cuda")
    assert str(cuca.best_device()) == "cpu"
    assert "`cuda` feature is not installed" in caplog.text


@pytest.mark.parametrize("backends", ["cuda", ["cuda", "opencl"], ["cpu"]])
def test_unknown_backends_are_refused(backends):
    with pytest.raises(cuca.ConfigError, match="backends"):
        cuca.best_device(backends)


def test_a_missing_wheel_names_the_feature_and_the_command(install):
    vulkan = install("vulkan")
    assert _runtime.native_for(cuca.LocalDevice.vulkan()) is vulkan
    with pytest.raises(DeviceError, match=r"`cuda:0`.*`cuda` feature.*pip install.*cuda"):
        _runtime.native_for(cuca.LocalDevice.cuda())
    assert [each.name for each in cuca.backends() if each.installed] == ["cpu", "vulkan"]


@pytest.mark.parametrize("change", [{"VERSION": "0.0.9"}, {"GRAPH_SCHEMA": 0}])
def test_a_wheel_of_another_release_is_refused(install, change):
    install("rocm", card("rocm:0", "discrete", 8), **change)
    with pytest.raises(DeviceError, match=r"cuca-rocm is version .* the same release"):
        _runtime.native_for(cuca.LocalDevice.rocm())
    assert "same release" in cuca.backends()[-1].problem
    assert len(cuca.devices()) == 1
