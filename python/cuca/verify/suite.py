"""All that `cuca verify` checks, and the record that it gives."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from cuca import sources
from cuca._lower import trace_for
from cuca._runtime import VERSION, native_for
from cuca._runtime.hardware import best_device, find_card
from cuca.config import LocalModelConfig
from cuca.errors import ConfigError, CucaError
from cuca.graph.ops import Weight
from cuca.tokenizer import Tokenizer
from cuca.verify import synthetic
from cuca.verify.compare import Check, Comparison
from cuca.verify.operations import CASES
from cuca.verify.shapes import SHAPES, Shape
from cuca.verify.tensors import FORMATS

RECORD_FORMAT = 1
_MOST_INTERPRETED_WEIGHTS = 200_000_000  # 8 bytes each
_TEXT = (
    "The lighthouse stood at the end of a narrow spit of land, and for ninety years a keeper had "
    "climbed its 114 steps every evening. In 1987 the lamp was automated. The last keeper, who "
    "had grown used to the noise of the sea, moved to the village and opened a small shop, where "
    "he repaired clocks and radios. When visitors asked him whether he missed the work, he said "
    "that he missed the mornings most, and that he still woke up whenever the wind changed."
)


@dataclass(frozen=True)
class Record:
    """`model` is `None` where the operations and the built-in synthetic models were checked."""

    version: str
    device: str
    backend: str
    card: str
    kind: str
    driver: str
    system: str
    kernels: str
    reference: str
    model: str | None
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        """Adds the mean top-1 agreement and the largest logit error over the models."""
        models = [check for check in self.checks if check.kind == "model"]
        errors = [check.error for check in models if check.error is not None]
        shares = [check.top1_agreement or 0.0 for check in models]
        return {
            "format": RECORD_FORMAT,
            "passed": self.passed,
            "weights": "real" if self.model else "stand-in",
            "top1_agreement": sum(shares) / len(shares) if shares else None,
            "logit_error": max(errors) if errors and len(errors) == len(models) else None,
            **asdict(self),
        }


def verify(
    config: LocalModelConfig,
    own_model: bool = False,
    only: str = "",
    on_check: Callable[[Check], object] = lambda check: None,
) -> Record:
    """Checks `config.device`: on `config.source` if `own_model`, and else on all that is built in.

    `only` keeps the built-in checks whose name holds that text.
    """
    config = replace(config, device=best_device()) if config.device == "auto" else config
    if len(config.devices) > 1:
        raise ConfigError("verify checks one device at a time")
    device = config.devices[0]
    native = native_for(device, config)
    card, comparison = find_card(native, device), Comparison(native, config)
    checks = []
    for check in [_own_model(comparison)] if own_model else _built_in(comparison, only):
        checks.append(check)
        on_check(check)
    if not checks:
        raise ConfigError(f"no check has `{only}` in its name")
    return Record(
        version=VERSION,
        device=str(device),
        backend=device.backend,
        card=card["name"],
        kind=card["kind"],
        driver=card["driver"],
        system=f"{platform.system()} {platform.machine()}",
        kernels=config.kernels,
        reference="cpu" if comparison.on_gpu else "interpreter",
        model=checks[0].name if own_model else None,
        checks=checks,
    )


def synthetic_models() -> dict[str, Shape]:
    """One short model in each format; then every tiny family, as F32 and in the usual mix."""
    llama = replace(SHAPES["tiny-llama"], layers=2)
    shapes = {f"tiny-llama:{name}": replace(llama, type=name) for name in FORMATS}
    for name, shape in SHAPES.items():
        if name.startswith("tiny-"):
            # With 8-bit activations routing differs by chance, so there every expert is used.
            keys = shape.keys | ({"expert_used_count": shape.experts} if shape.experts else {})
            shapes[f"{name}:F32"] = shape
            shapes[f"{name}:Q4_K_M"] = replace(shape, type="Q4_K_M", keys=keys)
    return shapes


def _built_in(comparison: Comparison, only: str) -> Iterator[Check]:
    def operation(name: str) -> Check:
        return comparison.operations({name: CASES[name]}, CASES[name].schedule)[0]

    def model(name: str, shape: Shape) -> Check:
        source = synthetic.in_memory(shape)
        graph = trace_for(source, comparison.config).graph
        return comparison.model(name, source, graph, range(shape.vocab))

    jobs: list[tuple[str, str, Callable[[], Check]]] = [
        *((name, "operation", partial(operation, name)) for name in CASES),
        ("sampler", "sampler", partial(comparison.sampler, every_kernel=True)),
        *(
            (name, "model", partial(model, name, shape))
            for name, shape in synthetic_models().items()
        ),
    ]
    for name, kind, job in jobs:
        if only in name:
            try:
                yield job()
            except ConfigError:
                raise
            except CucaError as error:  # a kernel that does not compile, say
                yield Check(name, kind, False, None, 0.0, None, str(error))


def _own_model(comparison: Comparison) -> Check:
    config = comparison.config
    path = sources.resolve(config, config.on_progress)
    source = comparison.native.Gguf(path)
    graph = trace_for(source, config).graph
    weights = sum(weight.rows * weight.cols for weight in graph.uses(Weight))
    if not comparison.on_gpu and weights > _MOST_INTERPRETED_WEIGHTS:
        raise ConfigError(
            "the CPU is checked against a float64 interpreter, for which this model is too large: "
            "name a GPU, or leave the model out"
        )
    text = Tokenizer.from_gguf(path).encode(_TEXT)
    return comparison.model(path.name, source, graph, text, every_node=True)
