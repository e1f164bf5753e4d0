"""Draws the throughput benchmark's figures."""

from collections.abc import Mapping

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.wrk import Speed

PANELS = {"per_second": "Requests a second (higher is better)", "p99_ms": "p99 latency, ms (lower is better)"}
COLOURS = ("#0072b2", "#9aa5ad", "#e69f00")
GROUP_WIDTH = 0.84


# Text stays text and ids are fixed, so that the SVG is small and changes only with the figures.
@mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
def draw(speeds: Mapping[str, Mapping[int, Speed]], title: str, path: str) -> None:
    """Takes each contender's speeds by the number of clients. The path's suffix chooses the format."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    width = GROUP_WIDTH / len(speeds)
    for axes, (field, heading) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for number, (label, by_clients) in enumerate(speeds.items()):
            offset = (number - (len(speeds) - 1) / 2) * width
            places = [group + offset for group in range(len(by_clients))]
            heights = [getattr(speed, field) for speed in by_clients.values()]
            bars = axes.bar(places, heights, width, label=label, color=COLOURS[number])
            axes.bar_label(bars, [f"{one:,.0f}" if one >= 10 else f"{one:.1f}" for one in heights], fontsize=8)
        axes.set_xticks(range(len(by_clients)), map(str, by_clients))
        axes.set(title=heading, xlabel="Clients", yticks=[])
        axes.margins(y=0.1)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(speeds), frameon=False)
    figure.savefig(path, metadata={"Date": None})
