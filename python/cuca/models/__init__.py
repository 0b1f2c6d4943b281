"""Model families. `docs/contributing/extending.md` shows how to add one."""

from cuca.models import (  # noqa: F401  (each registers itself)
    afmoe,
    bert,
    deepseek2,
    gemma2,
    gemma3,
    gemma3n,
    gemma4,
    glm4moe,
    gpt_oss,
    granite,
    hunyuan,
    inkling2,
    laguna,
    lfm,
    llama,
    llama4,
    minimax,
    mistral3,
    muse_glimmer,
    nemotron_h,
    olmo2,
    olmoe,
    qwen2,
    qwen3,
    qwen4exp,
    qwen35,
    smollm3,
)
from cuca.models.pooling import Pooling
from cuca.models.registry import families, family
from cuca.models.tracing import Traced, trace

__all__ = ["Pooling", "Traced", "families", "family", "trace"]
