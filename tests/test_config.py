import math
import pickle
import re
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from cuca import ConfigError, LocalDevice, LocalModelConfig, Sampling


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"source": ""}, "source"),
        ({"source": None}, "source"),
        ({"device": "gpu"}, "unknown local device `gpu`"),
        ({"device": []}, "device"),
        ({"device": ["cuda", "cpu"]}, "GPUs only"),
        ({"context_length": 0}, "context_length"),
        ({"context_length": True}, "context_length"),
        ({"context_length": "max"}, '"fit"'),
        ({"context_length": 512, "kv_tokens": 256}, "kv_tokens"),
        ({"quantize": "q3"}, "'q3'"),
        ({"gpu_layers": 4}, "needs a GPU"),
        ({"device": "cuda", "gpu_layers": -2}, "gpu_layers"),
        ({"device": "cuda", "memory_limit": "lots"}, "'lots'"),
        ({"device": ["cuda:0", "cuda:1"], "tensor_split": [1]}, "tensor_split"),
        ({"device": ["cuda:0", "cuda:1"], "tensor_split": [0, 0]}, "tensor_split"),
        ({"draft_tokens": 17}, "from 1 to 16"),
        ({"max_queue": -1}, "max_queue"),
        ({"threads": 1.5}, "threads"),
        ({"sampling": {"top_k": 1}}, "Sampling"),
        ({"chat_template": "\ud800"}, "lone surrogate"),
        ({"on_progress": 3}, "on_progress"),
        ({"contxt_length": 5}, "did you mean `context_length`"),
    ],
)
def test_a_bad_field_is_named(fields, named):
    with pytest.raises(ConfigError, match=re.escape(named)):
        LocalModelConfig.of(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": 10**400},
        {"top_k": -1},
        {"top_p": 1.5},
        {"min_p": "0.1"},
        {"seed": 2**64},
        {"repetition_penalty": 0},
        {"presence_penalty": math.inf},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": [1]},
    ],
)
def test_a_bad_sampling_field_is_named(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        Sampling(**fields)


def test_values_are_normalised():
    config = LocalModelConfig("m", ["CUDA", "cuda:1"], gpu_layers=-1, memory_limit="1.5 GiB")
    assert config.device == config.devices == (LocalDevice.cuda(0), LocalDevice.cuda(1))
    assert (config.gpu_layers, config.memory_limit) == (None, 3 * 2**29)
    assert LocalModelConfig(device="cuda", memory_limit="2GB").memory_limit == 2 * 10**9
    assert LocalModelConfig(device=" Auto").device == "auto"
    assert Sampling(top_k=np.int64(3), logit_bias={"7": -math.inf}).logit_bias == {7: -math.inf}


def test_a_config_is_a_value_and_hides_its_token():
    config = LocalModelConfig("m", hf_token="hush", sampling=Sampling(logit_bias={1: 2}))
    assert {pickle.loads(pickle.dumps(config))} == {config}
    assert "hush" not in repr(config)
    with pytest.raises(FrozenInstanceError):
        config.source = "other"
