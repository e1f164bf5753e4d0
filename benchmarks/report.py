"""Latencies as a Markdown table."""

from collections.abc import Mapping, Sequence

import numpy as np

# Seconds per request, by contender.
Latencies = Mapping[str, Sequence[float]]

HEADINGS = ["Rows", "Contender", "Median, ms", "p99, ms", "Rows per second", "Median ratio", "Requests"]


def ratio(latencies: Latencies, contender: str, baseline: str) -> float:
    return float(np.median(latencies[contender]) / np.median(latencies[baseline]))


def table(results: Mapping[int, Latencies], baseline: str) -> str:
    """One line per request size and contender. The ratio is to the median of `baseline`."""
    lines = [HEADINGS, ["--:", "---", "--:", "--:", "--:", "--:", "--:"]]
    for rows, latencies in results.items():
        for contender, seconds in latencies.items():
            median, p99 = 1000 * np.percentile(seconds, [50, 99])
            lines.append(
                [
                    f"{rows:,}",
                    contender,
                    f"{median:.2f}",
                    f"{p99:.2f}",
                    f"{rows / np.mean(seconds):,.0f}",
                    f"{ratio(latencies, contender, baseline):.2f}",
                    f"{len(seconds):,}",
                ]
            )
    return markdown(lines)


def markdown(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
