"""Tells the results that the context length limited, which a longer context would change."""

from __future__ import annotations

from cuca.batch.rows import Row
from cuca.protocols.wire import Json

_CEILINGS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
_COMPLETIONS_DEFAULT = 16  # OpenAI's, for /v1/completions alone


def token_ceiling(row: Row, defaults: Json) -> float | None:
    """The most tokens that the row asks of each reply."""
    usual = _COMPLETIONS_DEFAULT if row.route == "/v1/completions" else None
    for value in (*map(row.body.get, _CEILINGS), defaults.get("max_tokens", usual)):
        if isinstance(value, int | float):
            return min(value, 2**31) if value >= 0 else None
    return None


def may_be_limited(result: Json, ceiling: float | None) -> bool:
    """Whether its prompt did not fit, or a reply was cut before the ceiling that it asked for."""
    if result["error"]:
        return bool(result["error"]["code"] == "context_length_exceeded")
    body = result["response"]["body"]
    if body.get("stop_type") == "limit":  # /infill's
        return ceiling is None or bool(body.get("tokens_predicted", 0) < ceiling)
    endings = [choice.get("finish_reason") for choice in body.get("choices", ())]
    endings = endings or [body.get("stop_reason") or body.get("status")]
    if not {"length", "max_tokens", "model_context_window_exceeded", "incomplete"} & set(endings):
        return False
    written = body["usage"].get("completion_tokens", body["usage"].get("output_tokens"))
    return ceiling is None or bool(written < ceiling * len(endings))
