"""The look that every figure shares. Layouts are fixed, since matplotlib's solvers cost more than drawing."""

import io
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from actlab.display.sentences import colour, colour_round, shorten
from actlab.network.syntax import SETTINGS_LOCK

Drawing = Callable[[], Figure]

WIDTH = 11.0
TOGETHER = 8  # more curves than this get a panel each
GREY = "#555555"
_STYLE: dict[Any, Any] = {
    "font.size": 12,
    "text.parse_math": False,  # a label with $ in it is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 12,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "lines.linewidth": 2,
    "legend.frameon": False,
    "svg.hashsalt": "actlab",
}
_DPI = 130
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@contextmanager
def own_style() -> Iterator[None]:
    """actlab's style, whatever the user's."""
    defaults: dict[Any, Any] = {key: value for key, value in matplotlib.rcParamsDefault.items() if "backend" not in key}
    with SETTINGS_LOCK, matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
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
        figure = draw()
        images = {format: _vector(figure, format) for format in formats if format != "png"}
        if "png" not in formats:
            return images
        figure.set_dpi(_DPI)
        (canvas := FigureCanvasAgg(figure)).draw()
    return images | {"png": _png(canvas.buffer_rgba())}


def line_style(index: int) -> dict[str, Any]:
    return {"color": colour(index), "linestyle": ("-", "-.", ":")[colour_round(index) % 3]}


def titled(title: str, subtitle: str, height: float) -> Figure:
    figure = Figure(figsize=(WIDTH, height))
    figure.text(0.02, 1 - 0.38 / height, shorten(title, 78), fontsize=16, fontweight="bold")
    figure.text(0.02, 1 - 0.66 / height, shorten(subtitle, 125), fontsize=11, color=GREY)
    return figure


def panels(
    title: str, subtitle: str, widths: Sequence[float], labels: Sequence[str] = (), extra: Sequence[Line2D] = ()
) -> tuple[Figure, list[Axes]]:
    """A row of panels under a title, over a legend with a line for each of `labels`."""
    handles = [Line2D([], [], **line_style(index)) for index in range(min(len(labels), 42))] + list(extra)
    names = [shorten(label, 90) for label in labels[:42]] + [str(line.get_label()) for line in extra]
    columns = max(1, min(len(names), 105 // (max(map(len, names), default=0) + 7)))
    legend = 0.27 * math.ceil(len(names) / columns)
    height = 5.5 + legend
    figure = titled(title, subtitle, height)
    margins = {"left": 0.1, "right": 0.98, "top": 1 - 1.15 / height, "bottom": (0.72 + legend) / height}
    figure.subplots_adjust(wspace=0.1 + 0.08 * len(widths), **margins)
    axes = figure.subplots(1, len(widths), squeeze=False, width_ratios=widths)
    if names:
        figure.legend(handles, names, loc="lower center", ncols=columns, fontsize=11, borderaxespad=0.2)
    for each in axes[0]:
        each.locator_params(nbins=6)
    return figure, list(axes[0])


def small_multiples(title: str, subtitle: str, labels: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A small panel for each label, where one panel for all would be a tangle."""
    rows = math.ceil(len(labels) / 5)
    height = 1.4 + 1.8 * rows
    figure = titled(title, subtitle, height)
    margins: dict[str, Any] = {"left": 0.07, "right": 0.98, "top": 1 - 1.15 / height, "bottom": 0.4 / height}
    spec = figure.add_gridspec(rows, 5, hspace=0.55, wspace=0.45, **margins)
    axes = [figure.add_subplot(spec[place], title=shorten(label, 18)) for place, label in enumerate(labels)]
    for each in axes:
        each.locator_params(nbins=3)
        each.tick_params(labelsize=9)
    return figure, axes


def whole_ticks(axes: Axes, label: str, most: int = 6) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _power_label(log: float, position: int) -> str:
    if abs(log) < 3.5:
        return f"{10**log:.3g}" if log < 2.9 else f"{10**log:.0f}"
    power = math.floor(log + 1e-9)
    digit = f"{10 ** (log - power):.2g}"
    return ("" if digit == "1" else f"{digit}×") + "10" + str(power).translate(_SUPERSCRIPTS)


def log_scale(axes: Axes, most: int = 6, least_decades: float = 0.8) -> None:
    """Label a y axis that holds log10 values. matplotlib's own log scale ends at 1e308."""
    low, high = axes.get_ylim()
    if high - low < least_decades:
        low, high = (low + high - least_decades) / 2, (low + high + least_decades) / 2
        axes.set_ylim(low, high)
    if high - low < 2.5:
        ticks = (power + math.log10(digit) for power in range(math.floor(low), math.ceil(high)) for digit in (1, 2, 5))
        axes.set_yticks([tick for tick in ticks if low <= tick <= high])
    else:
        axes.yaxis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(_power_label))
