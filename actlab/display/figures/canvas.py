"""The look that every figure shares. Layouts are fixed, since matplotlib's solvers cost more than drawing."""

import io
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.lines import Line2D

from actlab.display.figures.overlaps import uncovered
from actlab.display.figures.scales import use_true_values
from actlab.display.sentences import colour, colour_round, shorten
from actlab.network.syntax import WARNINGS_LOCK

Drawing = Callable[[], Figure]

WIDTH = 11.0
_IN_A_ROW = 4  # more panels than this would be too narrow to read
TOGETHER = 8  # more curves than this get a panel each
MOST_STACKS = 60  # in one figure
GREY, NO_VALUE = "#555555", "#999999"
_STYLE: dict[Any, Any] = {
    "font.size": 12,
    "text.parse_math": False,  # a label with $ in it is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": "medium",
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "lines.linewidth": 2,
    "legend.frameon": False,
    "legend.fontsize": "small",
    "svg.hashsalt": "actlab",
}
_KEPT = ("text.parse_math", "text.usetex", "figure.autolayout", "figure.constrained_layout.use")  # whatever the user's
_DPI = 130
_LETTERS = 135  # of a small font, across a figure
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextmanager
def own_style(under_users: bool = False) -> Iterator[None]:
    """actlab's style: whatever the user's, or else under those settings that the user has changed."""
    defaults: dict[Any, Any] = {key: value for key, value in matplotlib.rcParamsDefault.items() if "backend" not in key}
    with WARNINGS_LOCK, matplotlib.rc_context(), warnings.catch_warnings():
        users = {key: matplotlib.rcParams[key] for key in defaults if under_users and key not in _KEPT}
        changed = {key: value for key, value in users.items() if value != defaults[key]}
        matplotlib.rcParams.update(defaults | _STYLE | changed)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _png(pixels: Any) -> bytes:
    imsave(buffer := io.BytesIO(), pixels, format="png", origin="upper", dpi=_DPI, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def _vector(figure: Figure, format: str) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=format, metadata=_UNDATED[format])
    return buffer.getvalue()


def render(draw: Drawing, formats: Collection[str]) -> dict[str, bytes]:
    """The figure's bytes in each format. One thread can compress a PNG while another draws."""
    with own_style():
        figure = uncovered(draw())
        images = {format: _vector(figure, format) for format in formats if format != "png"}
        if "png" not in formats:
            return images
        figure.set_dpi(_DPI)
        (canvas := FigureCanvasAgg(figure)).draw()
    return images | {"png": _png(canvas.buffer_rgba())}


def line_style(index: int) -> dict[str, Any]:
    return {"color": colour(index), "linestyle": ("-", "-.", ":")[colour_round(index) % 3]}


def dots(points: int, most: int = 20, size: int = 4) -> dict[str, Any]:
    """Return the style that marks a curve's points, if they are few."""
    return {"marker": "o" if points <= most else "", "markersize": size}


def short_labels(labels: Sequence[str], length: int) -> list[str]:
    """Each cut in the middle, and numbered where that leaves two alike."""
    head, tail = 2 * length // 3 - 3, length // 3
    cut = [label if len(label) <= length else f"{label[:head]}...{label[-tail:]}" for label in labels]
    return [label if cut.count(label) == 1 else f"{label} #{place + 1}" for place, label in enumerate(cut)]


def title_for(title: str, stacks: int) -> str:
    return title + (f" (the first {MOST_STACKS} stacks)" if stacks > MOST_STACKS else "")


def titled(title: str, subtitle: str, height: float) -> Figure:
    figure = Figure(figsize=(WIDTH, height))
    figure.text(0.02, 1 - 0.38 / height, shorten(title, 78), fontsize="large", fontweight="bold")
    figure.text(0.02, 1 - 0.66 / height, shorten(subtitle, _LETTERS), fontsize="small", color=GREY)
    return figure


def _legend_columns(names: Sequence[str]) -> int:
    """The most that fit across the figure."""

    def letters(columns: int) -> int:
        return sum(lengths.max() + 8 for lengths in np.array_split([len(name) for name in names], columns))

    room = _LETTERS * min(1, _STYLE["font.size"] / matplotlib.rcParams["font.size"])
    return next((columns for columns in range(len(names), 1, -1) if letters(columns) <= room), 1)


def panels(
    title: str, subtitle: str, widths: Sequence[float], labels: Sequence[str] = (), extra: Sequence[Line2D] = ()
) -> tuple[Figure, list[Axes]]:
    """Panels under a title, over a legend with a line for each of `labels`. Many panels take several rows."""
    rows = math.ceil(len(widths) / _IN_A_ROW)
    across = math.ceil(len(widths) / rows)
    handles = [Line2D([], [], **line_style(index)) for index in range(min(len(labels), 42))] + list(extra)
    names = short_labels(labels[:42], 110) + [str(line.get_label()) for line in extra]
    columns = _legend_columns(names)
    legend = 0.25 * math.ceil(len(names) / columns)
    height = 2.5 + 3 * rows + legend
    figure = titled(title, subtitle, height)
    margins = {"left": 0.1, "right": 0.98, "top": 1 - 1.3 / height, "bottom": (0.72 + legend) / height}
    figure.subplots_adjust(wspace=0.1 + 0.08 * across, hspace=0.45, **margins)
    grid = figure.add_gridspec(rows, across, width_ratios=widths[:across])
    axes = [figure.add_subplot(grid[place]) for place in range(len(widths))]
    if names:
        figure.legend(handles, names, loc="lower center", ncols=columns, borderaxespad=0.2)
    for each in axes:
        each.locator_params(nbins=6)
    return figure, axes


def small_multiples(title: str, subtitle: str, labels: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A small panel for each label, against the layer, where one panel for all would be a tangle."""
    rows = math.ceil(len(labels) / 5)
    columns = math.ceil(len(labels) / rows)
    height = 1.6 + 9 / columns * rows
    figure = titled(title, subtitle, height)
    margins: dict[str, Any] = {"left": 0.07, "right": 0.98, "top": 1 - 1.15 / height, "bottom": 0.6 / height}
    spec = figure.add_gridspec(rows, columns, hspace=0.1 * columns, wspace=0.07 * columns, **margins)
    names = short_labels(labels, 90 // columns)
    axes = [figure.add_subplot(spec[place], title=name) for place, name in enumerate(names)]
    for each in axes:
        each.locator_params(nbins=3)
        each.tick_params(labelsize="x-small")
    for each in axes[-columns:]:
        each.set_xlabel("layer")
    return figure, axes


def say_in_place(axes: Axes, words: str) -> None:
    """For a panel that has nothing to draw."""
    axes.text(0.5, 0.5, words, transform=axes.transAxes, ha="center", va="center", color=GREY)
    axes.set(xticks=[], yticks=[])


def for_editing(figure: Figure) -> Figure:
    """With true values on its log axes, and a layout that follows its size. Its subtitle is left to a caption."""
    for axes in figure.axes:
        use_true_values(axes)
    title, subtitle = figure.texts[:2]
    if all(axes.get_subplotspec() for axes in figure.axes):
        title.remove()
        subtitle.remove()
        figure.suptitle(title.get_text(), fontweight="bold")
        for legend in figure.legends:
            legend.set_loc("outside lower center")
        figure.set_layout_engine("constrained")
    return figure
