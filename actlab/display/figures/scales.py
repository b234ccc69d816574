"""Ticks and logarithmic scales. Curves are drawn as their log10, since matplotlib's own log scale ends at 1e308."""

import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from actlab.scaled import Array

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_FLOAT_DECADES = 300
_MAGNIFIED = 0.5  # of a panel's width


def whole_ticks(axes: Axes, label: str, most: int = 6) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def magnify(axes: Axes, depth: int, count: int, is_backward: bool) -> None:
    """Give the first few layers, or the last few, a shaded part of the x axis to themselves."""
    last = depth - 1
    edge = last - count if is_backward else count
    layers = [-depth, 0, edge, last, last + depth]
    places = [0, 1 - _MAGNIFIED if is_backward else _MAGNIFIED, 1]
    places = [-depth * places[1] / edge, *places, 1 + depth * (1 - places[1]) / (last - edge)]
    to_place, to_layer = partial(np.interp, xp=layers, fp=places), partial(np.interp, xp=places, fp=layers)
    axes.set_xscale("function", functions=(to_place, to_layer))
    axes.set(xticks=[0, edge, last], xlim=to_layer([-0.05, 1.05]))
    axes.axvspan(*((edge, last) if is_backward else (0, edge)), color="#f3f3f3", zorder=0)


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
