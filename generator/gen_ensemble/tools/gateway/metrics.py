"""The gateway's Prometheus metrics. A share is the rate of a counter over that of `results_total`."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from gen_ensemble.data.contract import FALLBACK_COUNT, UNKNOWN_KEY_COUNT
from gen_ensemble.tools.gateway.service import Part

_PREFIX = "gen_ensemble"
_LABELS = ("pipeline", "release")
_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._requests = self._counter("requests", "Requests, by HTTP status.", (*_LABELS, "status"))
        self._seconds = Histogram(
            "request_seconds", "The time to answer.", _LABELS, _PREFIX, registry=self._registry, buckets=_SECONDS
        )
        self._results = self._counter("results", "Results, of which a request has one for each user.")
        self._empty = self._counter("empty_results", "Results with no item.")
        self._monitored = {
            FALLBACK_COUNT: self._counter("fallback_results", "Results in which some item is a fallback."),
            UNKNOWN_KEY_COUNT: self._counter("unknown_key_results", "Results for a user with an unknown or null key."),
        }
        self.lost_log_lines = self._counter("lost_log_lines", "Lines that could not be written to the log.", ())

    def _counter(self, name: str, description: str, labels: tuple[str, ...] = _LABELS) -> Counter:
        return Counter(name, description, labels, _PREFIX, registry=self._registry)

    def count_request(self, pipeline: str, release: str, status: int, seconds: float) -> None:
        self._requests.labels(pipeline, release, status).inc()
        self._seconds.labels(pipeline, release).observe(seconds)

    def count_results(self, part: Part) -> None:
        labels = (part.pipeline, part.release.number)
        self._results.labels(*labels).inc(len(part.results))
        if part.release.contract.top_k:
            self._empty.labels(*labels).inc(part.empty_count)
        for name, counts in part.monitored.items():
            self._monitored[name].labels(*labels).inc(sum(count > 0 for count in counts))

    def text(self) -> bytes:
        return generate_latest(self._registry)
