import pickle

import pytest

import cuca
from cuca import ConfigError, GpuAdapter, LocalDevice

FORMS = [
    ("cpu", LocalDevice.cpu(), "cpu", None),
    ("vulkan", LocalDevice.vulkan(GpuAdapter.default()), "vulkan", "vulkan"),
    ("vulkan:2", LocalDevice.vulkan(GpuAdapter.discrete(2)), "vulkan:2", "vulkan"),
    (
        "vulkan:integrated:0",
        LocalDevice.vulkan(GpuAdapter.integrated(0)),
        "vulkan:integrated:0",
        "vulkan",
    ),
    ("vulkan:software", LocalDevice.vulkan(GpuAdapter.software()), "vulkan:software", "vulkan"),
    ("metal", LocalDevice.metal(), "metal", "metal"),
    ("metal:0", LocalDevice.metal(GpuAdapter.discrete(0)), "metal:0", "metal"),
    (
        "metal:integrated:1",
        LocalDevice.metal(GpuAdapter.integrated(1)),
        "metal:integrated:1",
        "metal",
    ),
    ("cuda", LocalDevice.cuda(), "cuda:0", "cuda"),
    ("cuda:11", LocalDevice.cuda(11), "cuda:11", "cuda"),
    ("rocm", LocalDevice.rocm(0), "rocm:0", "rocm"),
    ("rocm:3", LocalDevice.rocm(3), "rocm:3", "rocm"),
]


@pytest.mark.parametrize(("text", "device", "shown", "feature"), FORMS)
def test_each_form_round_trips(text, device, shown, feature):
    assert LocalDevice.parse(text) == LocalDevice.parse(f" {text.upper()}\n") == device
    assert (str(device), device.required_feature) == (shown, feature)
    assert {pickle.loads(pickle.dumps(device)), LocalDevice.parse(shown)} == {device}


@pytest.mark.parametrize(
    "text",
    [
        *("", "gpu", "auto", "cpu:0", "cuda:", "cuda:-1", "cuda:+1", "cuda: 1", "cuda:1_0"),
        *("cuda:١", "vul\N{KELVIN SIGN}an", "cuda:0:0", "cuda:integrated:0", "cuda:" + "9" * 30),
        *("vulkan:integrated", "vulkan:software:0", "vulkan:discrete:0", "metal:software"),
    ],
)
def test_other_text_is_refused_with_the_forms(text):
    with pytest.raises(ConfigError, match="vulkan:integrated:N") as caught:
        LocalDevice.parse(text)
    assert str(caught.value).startswith(f"unknown local device `{text}` ")


@pytest.mark.parametrize(
    "make",
    [
        lambda: LocalDevice.cuda(-1),
        lambda: LocalDevice.cuda(True),
        lambda: LocalDevice.rocm("0"),
        lambda: LocalDevice.vulkan(0),
        lambda: LocalDevice.metal(GpuAdapter.software()),
        lambda: LocalDevice("tpu"),
        lambda: GpuAdapter.discrete(-1),
    ],
)
def test_a_value_without_a_text_form_cannot_be_made(make):
    with pytest.raises(ConfigError):
        make()


@pytest.mark.parametrize(
    "error",
    [
        cuca.OutOfMemoryError("too big", needed=5, available=3),
        cuca.ContextLengthError(prompt_tokens=65, context_length=64),
        cuca.OutputError("cut", reply="so far"),
    ],
)
def test_errors_cross_processes_whole(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
