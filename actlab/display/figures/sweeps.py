"""A sweep as curves, or as a phase diagram."""

from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from actlab.config.entries import show_value
from actlab.display import sentences
from actlab.display.figures.canvas import NO_VALUE, line_style, panels
from actlab.records.experiments import SweepRecord
from actlab.records.tables import Row
from actlab.scaled import Array

_TITLES = {
    "log10_var": "log10 variance, last layer",
    "log10_grad_var": "log10 gradient variance, layer 0",
    "corr": "cosine between inputs, last layer",
    "rank": "rank, last layer",
}
_HEALTHY_FILLS = {"healthy": "white", "healthy, with warnings": "#F0E442"}
_MAX_CURVES = 42


def _positions(values: list[Any]) -> tuple[Array, dict[str, Any]]:
    """Where each value lies on its axis, and the axis's settings, for `x` or `y` to be put before."""
    if not all(isinstance(value, int | float) for value in values):
        labels = [sentences.shorten(show_value(value), 14) for value in values]
        return np.arange(len(values)), {"ticks": range(len(values)), "ticklabels": labels}
    points = np.array(values, float)
    return points, {"scale": "log"} if _is_geometric(np.unique(points)) else {}


def _is_geometric(points: Array) -> bool:
    """Whether these rising values are more evenly spaced on a logarithmic axis."""
    if len(points) < 3 or points[0] <= 0:
        return False
    linear, logarithmic = np.diff(points), np.diff(np.log(points))
    return bool(logarithmic.std() / logarithmic.mean() < linear.std() / linear.mean())


def _configure(axes: Any, letter: str, key: str, settings: dict[str, Any]) -> None:
    for name, value in {"label": key, **settings}.items():
        axes.set(**{letter + name: value})
    if "scale" in settings:
        axis = getattr(axes, f"{letter}axis")
        low, high = axis.get_data_interval()
        span = high / low
        axis.set_major_formatter("{x:g}")
        subs = (1, 2, 5) if span < 30 else (1,)
        axis.set_major_locator(MaxNLocator(3) if span < 5 else LogLocator(subs=subs, numticks=6))
        axis.set_minor_formatter("")
        axes.tick_params(letter, labelsize="small")
    elif settings and letter == "x":
        axes.tick_params("x", labelrotation=20, labelsize="x-small")


def _column(rows: list[Row], name: str) -> Array:
    return np.array([np.nan if row[name] is None else row[name] for row in rows], float)


def _have_findings(rows: list[Row]) -> Array:
    return np.array([bool(row["finding"]) for row in rows])


def curves(record: SweepRecord) -> Figure:
    """Against the first swept key, with a curve for each stack and each setting of any other keys."""
    key, *others = record.axes
    groups: dict[str, list[Row]] = {}
    for row in record.rows:
        fixed = (f"{name}={show_value(row[name])}" for name in others)
        groups.setdefault(" ".join([row["stack"], *fixed]), []).append(row)
    subtitle = sentences.setting(record) + (f"; the first {_MAX_CURVES} curves" if len(groups) > _MAX_CURVES else "")
    if len(record.seed_numbers) > 1:
        subtitle += "; bands span the 5th to 95th percentile"
    dots = {"healthy": "o", "healthy, with warnings": "^"}
    keys = [Line2D([], [], color="black", marker=dot, linestyle="", label=name) for name, dot in dots.items()]
    figure, axes = panels(f"Sweep over {key}", subtitle, [1] * len(_TITLES), list(groups), keys)
    x, settings = _positions(record.axes[key])
    order, shade = x.argsort(), min(0.2, 0.8 / len(groups))
    for each, (name, title) in zip(axes, _TITLES.items(), strict=True):
        for index, (label, rows) in enumerate(list(groups.items())[:_MAX_CURVES]):
            y, healthy = _column(rows, name), _column(rows, "healthy") == 1
            each.plot(x[order], y[order], marker=".", markersize=3, linewidth=1.5, label=label, **line_style(index))
            low, high = (_column(rows, f"{name}_{end}")[order] for end in ("low", "high"))
            each.fill_between(x[order], low, high, color=sentences.colour(index), alpha=shade, linewidth=0)
            warned = _have_findings(rows)
            for dot, where in zip(dots.values(), (healthy & ~warned, healthy & warned), strict=True):
                each.plot(x[where], y[where], dot, color=sentences.colour(index), markersize=6)
        each.set_title(title.replace(", ", ",\n"))
        _configure(each, "x", key, settings)
    return figure


def _edges(centres: Array, settings: dict[str, Any]) -> Array:
    points = np.log(centres) if "scale" in settings else centres
    middles = (points[1:] + points[:-1]) / 2 if len(points) > 1 else points + 0.5
    last = 2 * points[-1] - middles[-1] + (len(points) == 1)
    edges = np.r_[2 * points[0] - middles[0], middles[: len(points) - 1], last]
    return np.exp(edges) if "scale" in settings else edges


def _tick_within(axis: Axis, low: float, high: float) -> None:
    """Drop the ticks past the swept values, which the cells overhang."""
    slack = 1e-9 * (high - low)
    inside = [tick for tick in axis.get_majorticklocs() if low - slack <= tick <= high + slack]
    axis.set_ticks(inside if len(inside) > 1 else [low, high])


def phase_diagram(record: SweepRecord, label: str) -> Figure:
    (across, columns), (up, lines) = record.axes.items()
    rows = [row for row in record.rows if row["stack"] == label]
    (x, x_settings), (y, y_settings) = _positions(columns), _positions(lines)
    critical = np.array(record.critical.get(label, [])).reshape(-1, 2)[:, :: 1 if across == "gain" else -1]
    dots: dict[str, Any] = {"color": "black", "marker": "o", "markersize": 5, "linestyle": ""}
    keys = [Line2D([], [], markerfacecolor=fill, label=name, **dots) for name, fill in _HEALTHY_FILLS.items()]
    keys += [Line2D([], [], color="black", label="theory: the edge of chaos")] if len(critical) else []
    subtitle = f"Grey is 0 or beyond measure; {sentences.setting(record)}"
    figure, axes = panels(f"{sentences.shorten(label, 40)}: phase diagram", subtitle, [1, 1, 1], (), keys)
    figure.subplots_adjust(left=0.07, right=0.92, wspace=0.55)

    def arranged(values: Array) -> Array:
        return values.reshape(len(x), len(y))[np.ix_(x.argsort(), y.argsort())].T

    def grid(name: str) -> Array:
        return arranged(_column(rows, name))

    first = "log10_grad_var" if np.isfinite(grid("log10_grad_var")).any() else "log10_var"
    reach = max(10.0, float(np.nan_to_num(np.abs(grid(first))).max()))
    looks: dict[str, dict[str, Any]] = {
        first: {"cmap": "RdBu_r", "norm": SymLogNorm(3, vmin=-reach, vmax=reach)},
        "corr": {"cmap": "cividis", "vmin": 0, "vmax": 1},
        "rank": {"cmap": "viridis", "vmin": 1},
    }
    edges = _edges(np.sort(x), x_settings), _edges(np.sort(y), y_settings)
    healthy_y, healthy_x = np.nonzero(grid("healthy") == 1)
    warned = arranged(_have_findings(rows))
    fills = [list(_HEALTHY_FILLS.values())[int(each)] for each in warned[healthy_y, healthy_x]]
    for each, (name, look) in zip(axes, looks.items(), strict=True):
        each.grid(False)
        each.set_facecolor(NO_VALUE)
        ticks = [tick for size in (0, 3, 10, 30, 100, 1000) for tick in {-size, size} if size <= reach]
        cells, beside = each.pcolormesh(*edges, grid(name), **look), each.inset_axes((1.04, 0, 0.06, 1))
        figure.colorbar(cells, cax=beside, format="{x:g}", ticks=ticks if name == first else None).minorticks_off()
        size = 16 if len(rows) < 500 else 4
        each.scatter(np.sort(x)[healthy_x], np.sort(y)[healthy_y], size, fills, edgecolors="black", linewidths=0.6)
        each.plot(*critical.T, color="black")
        _configure(each, "x", across, x_settings)
        _configure(each, "y", up if each is axes[0] else "", y_settings)
        each.set(title=_TITLES[name].replace(", ", ",\n"), xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
        for axis, values, settings in ((each.xaxis, x, x_settings), (each.yaxis, y, y_settings)):
            if not settings:
                _tick_within(axis, values.min(), values.max())
    return figure
