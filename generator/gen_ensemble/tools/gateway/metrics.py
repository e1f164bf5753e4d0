"""The gateway's Prometheus metrics. A share is the rate of a counter over that of `results_total`.

The event loop alone counts and reports, so plain integers serve. The library's own counters each take a lock.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from gen_ensemble.data.contract import FALLBACK_COUNT, UNKNOWN_KEY_COUNT
from gen_ensemble.tools.gateway.service import Portion

_PREFIX = "gen_ensemble_"
_LABELS = ("pipeline", "release")
_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)
_RESULT_COUNTERS = {
    "results": "Results, of which a request has one for each user.",
    "empty_results": "Results with no item.",
    "fallback_results": "Results in which some item is a fallback.",
    "unknown_key_results": "Results for a user with an unknown or null key.",
}
_MONITORED = {FALLBACK_COUNT: "fallback_results", UNKNOWN_KEY_COUNT: "unknown_key_results"}


@dataclass
class _Tally:
    """The counts for one release of one pipeline."""

    requests_by_status: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    # The last is for the requests that took longer than any of `_SECONDS`.
    requests_by_latency: list[int] = field(default_factory=lambda: [0] * (len(_SECONDS) + 1))
    seconds: float = 0
    results: dict[str, int] = field(default_factory=lambda: defaultdict(int))


class Metrics:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.lost_log_lines = Counter(
            f"{_PREFIX}lost_log_lines", "Lines that could not be written to the log.", registry=self._registry
        )

    def count_request(self, pipeline: str, release: str, status: int, seconds: float) -> None:
        tally = self._tallies[pipeline, release]
        tally.requests_by_status[status] += 1
        tally.requests_by_latency[bisect.bisect_left(_SECONDS, seconds)] += 1
        tally.seconds += seconds

    def count_answer(self, portion: Portion, seconds: float) -> None:
        release = str(portion.release.number)
        self.count_request(portion.pipeline, release, 200, seconds)
        results = self._tallies[portion.pipeline, release].results
        results["results"] += len(portion.results)
        if portion.release.contract.top_k:
            results["empty_results"] += portion.empty_count
        for name, counts in portion.monitored.items():
            results[_MONITORED[name]] += len(counts) - counts.count(0)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this."""
        requests = CounterMetricFamily(f"{_PREFIX}requests", "Requests, by HTTP status.", labels=[*_LABELS, "status"])
        latency = HistogramMetricFamily(f"{_PREFIX}request_seconds", "The time to answer.", labels=_LABELS)
        results = {
            name: CounterMetricFamily(_PREFIX + name, description, labels=_LABELS)
            for name, description in _RESULT_COUNTERS.items()
        }
        bounds = [*map(str, _SECONDS), "+Inf"]
        for labels, tally in self._tallies.items():
            for status, count in tally.requests_by_status.items():
                requests.add_metric([*labels, str(status)], count)
            buckets = list(zip(bounds, itertools.accumulate(tally.requests_by_latency), strict=True))
            latency.add_metric(labels, buckets, tally.seconds)
            for name, count in tally.results.items():
                results[name].add_metric(labels, count)
        yield from (requests, latency, *results.values())
