"""Prometheus metrics: the application's own, and the engine's as they are when asked for."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAUGES = {
    "active": ("cuca_requests_active", "Requests that are running."),
    "queued": ("cuca_requests_queued", "Requests that are waiting."),
    "kv_tokens_used": ("cuca_kv_tokens_used", "Tokens of the K/V pool that are in use."),
    "kv_tokens": ("cuca_kv_tokens", "Tokens that the K/V pool holds."),
}
_COUNTERS = {
    "prompt_tokens": ("cuca_prompt_tokens", "Prompt tokens, cached ones included."),
    "cached_tokens": ("cuca_cached_tokens", "Prompt tokens that were found in the cache."),
    "completion_tokens": ("cuca_completion_tokens", "Tokens generated."),
    "drafted": ("cuca_drafted_tokens", "Tokens drafted."),
    "accepted": ("cuca_accepted_tokens", "Drafted tokens that were accepted."),
    "expert_hits": ("cuca_expert_cache_hits", "Uses of an expert that the GPU's cache served."),
    "expert_misses": ("cuca_expert_cache_misses", "Uses that it left to the CPU."),
}


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._stats: dict[str, int] = {}
        self.requests = Counter(
            "cuca_http_requests",
            "Requests that have ended.",
            ("route", "status"),
            registry=registry,
        )
        self.seconds = Histogram(
            "cuca_request_seconds",
            "Time to the end.",
            ("route",),
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = Histogram(
            "cuca_first_token_seconds",
            "Time to a stream's start.",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        for key, value in self._stats.items():
            if key in _GAUGES:
                yield GaugeMetricFamily(*_GAUGES[key], value=value)
            elif key in _COUNTERS:
                yield CounterMetricFamily(*_COUNTERS[key], value=value)
        hits, misses = (self._stats.get(f"expert_{key}", 0) for key in ("hits", "misses"))
        if hits + misses:
            name, meaning = "cuca_expert_cache_hit_rate", "Hits over all uses, since the load."
            yield GaugeMetricFamily(name, meaning, value=hits / (hits + misses))

    def text(self, stats: dict[str, int]) -> bytes:
        self._stats = stats
        return generate_latest(self._registry)
