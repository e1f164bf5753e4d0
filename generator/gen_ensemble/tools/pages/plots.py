"""Plots of values with their intervals, as SVG images that a page holds within itself."""

from __future__ import annotations

import base64
import io
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from gen_ensemble.tools.batch.bootstrap import Interval
from gen_ensemble.tools.tables import printable

BLUE = "#3b76af"
GREY = "#8b949e"
GREEN = "#2a7f4f"
RED = "#c0392b"
_INK = "#1f2328"
# A plot is as wide as a phone, so its text is never scaled down far. Sizes are in inches.
_WIDTH = 4.2
_ROW_HEIGHT = 0.42
_AXIS_HEIGHT = 0.3
_LABEL_LETTERS = 40
_STYLE = {
    # The browser draws the text, with its own fonts for every script. Text between dollar signs is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    # The same figures give the same bytes.
    "svg.hashsalt": "gen-ensemble",
    "font.size": 9.5,
    "font.sans-serif": ["Arial", "Helvetica", "DejaVu Sans"],
    "text.color": _INK,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": GREY,
}


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    interval: Interval | None = None
    color: str = BLUE


@dataclass(frozen=True)
class Plot:
    title: str
    bars: Sequence[Bar]
    # The format of the values.
    style: str = ".4f"

    def data_url(self) -> str:
        import matplotlib.style  # it is optional, and slow to import

        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            return "data:image/svg+xml;base64," + base64.b64encode(self._svg()).decode()

    def _svg(self) -> bytes:
        """Each label stands above its bar, so the layout does not depend on how wide the browser draws it."""
        from matplotlib.figure import Figure

        height = _ROW_HEIGHT * len(self.bars) + _AXIS_HEIGHT
        figure = Figure(figsize=(_WIDTH, height))
        axes = figure.add_axes((0.05, _AXIS_HEIGHT / height, 0.9, 1 - _AXIS_HEIGHT / height))
        across = axes.get_yaxis_transform()
        for row, bar in enumerate(self.bars):
            axes.barh(row, bar.value, height=0.34, color=bar.color, alpha=0.75)
            axes.vlines(0, row - 0.24, row + 0.24, color=GREY, linewidth=1, clip_on=False)
            if bar.interval:
                axes.plot(bar.interval, [row, row], color=_INK, linewidth=1.2, marker="|", markersize=6)
            axes.text(0, row - 0.3, _shortened(bar.label), transform=across)
            axes.text(1, row - 0.3, format(bar.value, self.style), transform=across, horizontalalignment="right")
        axes.use_sticky_edges = False
        if not any(end < 0 for bar in self.bars for end in (bar.value, *(bar.interval or ()))):
            axes.set_xlim(left=0)
        axes.set_ylim(len(self.bars) - 0.6, -0.7)
        axes.set_yticks([])
        axes.locator_params(axis="x", nbins=5)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return image.getvalue()


def _shortened(label: str) -> str:
    """Widths are guessed, since the browser chooses the font. The table beside a plot has the whole text."""
    label = printable(label)
    width = 0
    for index, char in enumerate(label):
        is_wide = char.isupper() or char in "mw@%" or unicodedata.east_asian_width(char) in ("W", "F")
        width += 2 if is_wide else 1
        if width > _LABEL_LETTERS:
            return label[:index] + "…"
    return label
