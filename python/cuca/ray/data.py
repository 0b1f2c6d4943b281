"""Stages for Ray Data. Each replica loads the model once, and takes batch after batch."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import cuca
from cuca import ConfigError, CucaError, LocalModelConfig, Reply
from cuca.protocols.service import checked_defaults
from cuca.ray.cluster import Share

if TYPE_CHECKING:
    from ray.data import Dataset

_SPARE_CPUS = 1  # or the stages that read and write would never be scheduled


def generate(
    dataset: Dataset,
    config: LocalModelConfig | str,
    *,
    column: str = "prompt",
    replicas: int = 1,
    batch_size: int = 256,
    **options: Any,
) -> Dataset:
    """Answers each row's `column`, a string or a list of messages, as `chat` does with `options`.

    Adds the columns `text`, `thinking`, `tool_calls` (JSON), `finish_reason`, `prompt_tokens`,
    `completion_tokens` and `error`, which is null but for a row that failed.
    """
    return _stage(dataset, _Generate, config, replicas, batch_size, column, options)


def embed(
    dataset: Dataset,
    config: LocalModelConfig | str,
    *,
    column: str = "text",
    replicas: int = 1,
    batch_size: int = 256,
    adapter: str | None = None,
) -> Dataset:
    """Adds the columns `embedding` and `error`, one of which is null."""
    return _stage(dataset, _Embed, config, replicas, batch_size, column, {"adapter": adapter})


def _stage(
    dataset: Dataset,
    worker: type[_Stage],
    config: LocalModelConfig | str,
    replicas: int,
    batch_size: int,
    column: str,
    options: dict[str, Any],
) -> Dataset:
    from ray.data import ActorPoolStrategy

    share = Share.of(config, replicas, _SPARE_CPUS)
    return dataset.map_batches(
        worker,
        fn_constructor_args=(share, column, checked_defaults(options, share.config)),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=replicas),
        num_cpus=share.cpus,
        num_gpus=share.gpus,
    )


class _Stage:
    def __init__(self, share: Share, column: str, options: dict[str, Any]) -> None:
        self.model, self.options = cuca.load(share.config_here()), options
        self._column = column

    def columns(self, inputs: list[Any]) -> dict[str, Any]:
        raise NotImplementedError

    def __call__(self, table: Any) -> Any:
        if self._column not in table.column_names:
            raise ConfigError(f"there is no column `{self._column}` among {table.column_names}")
        for name, values in self.columns(table[self._column].to_pylist()).items():
            if name in table.column_names:
                raise ConfigError(f"the dataset already has a column `{name}`: rename it first")
            table = table.append_column(name, values)
        return table


def _errors(outcomes: list[Any]) -> Any:
    import pyarrow as pa

    return pa.array([str(o) if isinstance(o, CucaError) else None for o in outcomes], pa.string())


class _Generate(_Stage):
    def columns(self, inputs: list[Any]) -> dict[str, Any]:
        import pyarrow as pa

        by_index = dict(self.model.chat_many(inputs, **self.options))
        outcomes = [by_index[index] for index in range(len(inputs))]

        def column(read: Any, kind: Any) -> Any:
            return pa.array([read(o) if isinstance(o, Reply) else None for o in outcomes], kind)

        return {
            "text": column(lambda reply: reply.text, pa.string()),
            "thinking": column(lambda reply: reply.thinking, pa.string()),
            "tool_calls": column(
                lambda r: json.dumps(r.message.get("tool_calls", [])), pa.string()
            ),
            "finish_reason": column(lambda reply: reply.finish_reason, pa.string()),
            "prompt_tokens": column(lambda reply: reply.usage.prompt_tokens, pa.int64()),
            "completion_tokens": column(lambda reply: reply.usage.completion_tokens, pa.int64()),
            "error": _errors(outcomes),
        }


class _Embed(_Stage):
    def columns(self, inputs: list[Any]) -> dict[str, Any]:
        import pyarrow as pa

        outcomes = self._vectors(inputs)
        vectors = [None if isinstance(outcome, CucaError) else outcome for outcome in outcomes]
        return {"embedding": pa.array(vectors, pa.list_(pa.float32())), "error": _errors(outcomes)}

    def _vectors(self, texts: list[Any]) -> list[Any]:
        """A batch with a bad row is halved until that row stands alone."""
        try:
            return list(self.model.embed(texts, **self.options))
        except (ConfigError, cuca.ContextLengthError) as error:
            half = len(texts) // 2
            return self._vectors(texts[:half]) + self._vectors(texts[half:]) if half else [error]
