"""Ticks and logarithmic scales. Curves are drawn as their log10, since matplotlib's own log scale ends at 1e308."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from actlab.scaled import Array

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_FLOAT_DECADES = 300


def whole_ticks(axes: Axes, label: str, most: int = 6) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def log_layers(axes: Axes, depth: int, is_backward: bool) -> None:
    """Stretch the layers where a curve sets out, which are the last ones if it goes backward."""
    origin, sign = (depth - 1, -1) if is_backward else (0, 1)
    axes.set_xscale("function", functions=(lambda x: np.arcsinh(x - origin), lambda x: np.sinh(x) + origin))
    decades = range(1, math.ceil(math.log10(depth / 3)), 1 if depth <= 3000 else 2)
    axes.set_xticks([origin + sign * distance for distance in (0, *(10**power for power in decades), depth - 1)])
    axes.set_xlim(sorted([origin - sign * 0.4, origin + sign * 1.4 * depth]))
    axes.set_xlabel("layer (log scale\nfrom the end)" if is_backward else "layer (log scale)")


def power_label(log: float, position: int | None = None) -> str:
    if abs(log) < 3.5:
        return f"{10**log:.3g}" if log < 2.9 else f"{10**log:.0f}"
    power = math.floor(log + 1e-9)
    digit = f"{10 ** (log - power):.2g}"
    return ("" if digit == "1" else f"{digit}×") + "10" + str(power).translate(_SUPERSCRIPTS)


def log_scale(axes: Axes, most: int = 6, least_decades: float = 0.8) -> None:
    """Label a y axis that holds log10 values."""
    low, high = axes.get_ylim()
    if high - low < least_decades:
        low, high = (low + high - least_decades) / 2, (low + high + least_decades) / 2
        axes.set_ylim(low, high)
    if high - low < 2.5:
        ticks = (power + math.log10(digit) for power in range(math.floor(low), math.ceil(high)) for digit in (1, 2, 5))
        axes.set_yticks([tick for tick in ticks if low <= tick <= high])
    else:
        axes.yaxis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(power_label))


def _powers(logs: object) -> Array:
    return 10 ** np.clip(np.asarray(logs, float), -_FLOAT_DECADES, _FLOAT_DECADES)


def use_true_values(axes: Axes) -> None:
    """Turn what `log_scale` labelled into matplotlib's log scale, so that limits and added lines are in true values."""
    limits = axes.get_ylim()
    if getattr(axes.yaxis.get_major_formatter(), "func", None) is not power_label:
        return
    if max(map(abs, limits)) > _FLOAT_DECADES / 2:  # its ticks reach well past the limits
        return
    for line in axes.lines:
        line.set_ydata(_powers(line.get_ydata()))
    for path in (path for band in axes.collections for path in band.get_paths()):
        vertices = np.asarray(path.vertices)
        vertices[:, 1] = _powers(vertices[:, 1])
    axes.set_ylim(*_powers(limits))
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    if limits[1] - limits[0] < 2.5:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.relim()


def plain_log_axis(axes: Axes, side: str) -> None:
    """Put the x or y axis on a log scale. Its own labels would be formulas, which actlab's style leaves as text."""
    axes.set(**{f"{side}scale": "log"})
    axis = axes.xaxis if side == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
