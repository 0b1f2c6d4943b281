"""Model families. `docs/contributing/extending.md` shows how to add one."""

from cuca.models import (  # noqa: F401  (each registers itself)
    gemma2,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral3,
    olmo2,
    olmoe,
    qwen2,
    qwen3,
    qwen35,
    smollm3,
)
from cuca.models.registry import families, family
from cuca.models.tracing import Pooling, Traced, trace

__all__ = ["Pooling", "Traced", "families", "family", "trace"]
