"""`cuca perplexity`: how well a model predicts a text, and how far it strays from another model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import cuca
from cuca import ConfigError, sources
from cuca.cli.flags import AdapterFlag, Json, ModelFlags
from cuca.cli.output import print_json, print_table, progress_bars
from cuca.cli.piped import file_or_piped

WINDOW = 2048  # tokens, unless --context-length is given or the model's is shorter
_WINDOWS_AT_ONCE = 8
_ROWS_AT_ONCE = 64  # of logits, whose float64 copies are the largest temporaries


@dataclass(frozen=True)
class Window:
    """Tokens that are only read, and those after them that are scored."""

    context: list[int]
    scored: list[int]


def command(
    flags: ModelFlags,
    path: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The text. By default, stdin.")
    ] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="FILE, as a flag.")] = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, help="New tokens in each window after the first. By default, all."),
    ] = None,
    chunks: Annotated[int | None, typer.Option(min=1, help="Stop after so many windows.")] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            "--reference",
            "--kl",
            metavar="MODEL",
            help="Also give the KL divergence from this model. A checkpoint is read as f16.",
        ),
    ] = None,
    adapter: AdapterFlag = None,
    as_json: Json = False,
) -> None:
    """Measure a model's perplexity on a text, and its KL divergence from another model."""
    if flags.model is not None and flags.source is not None and path is None:  # -m MODEL FILE
        path, flags = Path(flags.source), replace(flags, source=None)
    if path and file:
        raise ConfigError(f"two texts were named: `{path}` and `{file}`")
    flags.config()  # checks them before any wait for input
    if not (text := file_or_piped(path or file, "there is no text: give a FILE or piped input")):
        raise ConfigError("the text is empty")
    with progress_bars() as on_progress, ExitStack() as stack:
        config = replace(flags.config(on_progress=on_progress), projector=None)
        if flags.context_length is None:
            config = replace(config, context_length=min(WINDOW, cuca.plan(config).context_length))
        model = stack.enter_context(cuca.load(config))
        windows = list(windows_of(model.tokenizer, text, model.context_length, stride))[:chunks]

        def report(done: int) -> None:
            on_progress(cuca.Progress("score", done, len(windows)))

        if reference is None:
            figures = _perplexity(_scores(model, adapter, windows, report))
        else:
            other = stack.enter_context(cuca.load(_reference_config(model, reference)))
            _check_vocabularies(model, other)
            figures = _comparison(model, adapter, other, windows, report)
    tokens = sum(len(window.scored) for window in windows)
    figures |= {"tokens": tokens, "windows": len(windows), "context_length": model.context_length}
    if as_json:
        print_json(figures)
    else:
        shown = ((name, f"{x:.6g}" if isinstance(x, float) else x) for name, x in figures.items())
        print_table(("FIGURE", "VALUE"), shown)


def windows_of(
    tokenizer: cuca.Tokenizer, text: str, size: int, stride: int | None
) -> Iterator[Window]:
    """Each token is scored once, but for the first, which needs a BOS before it. A window starts
    with BOS if the model wants one, and else with at least the last token of the one before."""
    start = tokenizer.with_bos([])
    tokens = start + tokenizer.encode(text)
    if len(tokens) < 2 or size < 2:
        raise ConfigError("the text and the context must each have at least 2 tokens")
    if stride is not None and stride >= size:
        raise ConfigError(f"--stride must be below the context length, {size}")
    done, end = 1, min(size, len(tokens))
    while done < len(tokens):
        first = done + (stride or size - 1) - size if done > 1 else 0
        yield Window(start + tokens[first + len(start) : done], tokens[done:end])
        done, end = end, end + (stride or size - 1)


def _scores(
    model: cuca.BlockingModel,
    adapter: str | None,
    windows: list[Window],
    report: Callable[[int], None],
) -> NDArray[np.float64]:
    scores = []
    for first in range(0, len(windows), _WINDOWS_AT_ONCE):
        report(first)
        pairs = [(it.context, it.scored) for it in windows[first : first + _WINDOWS_AT_ONCE]]
        scores += model.score_many(pairs, adapter=adapter, cache=False)
    return np.concatenate(scores, dtype=np.float64)


def _error(values: NDArray[np.float64]) -> float:
    """The standard error of the mean, as if tokens were independent."""
    return float(values.std() / np.sqrt(max(len(values) - 1, 1)))


def _perplexity(scores: NDArray[np.float64]) -> dict[str, Any]:
    perplexity = float(np.exp(-scores.mean()))
    return {"perplexity": perplexity, "perplexity_error": perplexity * _error(scores)}


def _reference_config(model: cuca.BlockingModel, source: str) -> cuca.LocalModelConfig:
    """On the same device, but with nothing that costs accuracy."""
    config = replace(model.config, source=source, context_length=model.context_length)
    config = replace(config, quantize=None, kv_type="f16", drafter=None, adapters={})
    return replace(config, quantize="f16") if sources.is_checkpoint(config) else config


def _check_vocabularies(model: cuca.BlockingModel, other: cuca.BlockingModel) -> None:
    ours, theirs = model.tokenizer, other.tokenizer
    if len(ours) != len(theirs) or any(
        ours.token_bytes(token) != theirs.token_bytes(token) for token in range(len(ours))
    ):
        raise ConfigError(f"`{model.name}` and `{other.name}` have different vocabularies")


def _comparison(
    model: cuca.BlockingModel,
    adapter: str | None,
    reference: cuca.BlockingModel,
    windows: list[Window],
    report: Callable[[int], None],
) -> dict[str, Any]:
    """The divergence needs both whole distributions, so a window's logits come to the host."""
    parts: list[NDArray[np.float64]] = []
    for done, window in enumerate(windows):
        report(done)
        parts += _compared(model, adapter, reference, window)
    scores, reference_scores, divergences, agreements = np.concatenate(parts, axis=1)
    return {
        **_perplexity(scores),
        "reference_perplexity": _perplexity(reference_scores)["perplexity"],
        "kl_divergence": float(divergences.mean()),
        "kl_divergence_error": _error(divergences),
        "kl_divergence_median": float(np.median(divergences)),
        "kl_divergence_p99": float(np.percentile(divergences, 99)),
        "kl_divergence_max": float(divergences.max()),
        "same_top_token": float(agreements.mean()),
    }


def _compared(
    model: cuca.BlockingModel, adapter: str | None, reference: cuca.BlockingModel, window: Window
) -> Iterator[NDArray[np.float64]]:
    """For some tokens at a time, four rows: both scores, the divergence, and whether tops agree."""
    tokens, count = window.context + window.scored, len(window.scored)
    asked = (model, adapter), (reference, None)
    tables = [each.logits(tokens, count + 1, adapter=name)[:-1] for each, name in asked]
    width = min(table.shape[1] for table in tables)  # past the vocabulary, rows may be padded
    for first in range(0, count, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        ours, theirs = (_log_softmax(table[rows])[:, :width] for table in tables)
        own = np.arange(len(ours)), window.scored[rows]
        divergence = np.einsum("ij,ij->i", np.exp(theirs), theirs - ours)
        agreement = ours.argmax(axis=1) == theirs.argmax(axis=1)
        yield np.stack([ours[own], theirs[own], divergence, agreement])


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
