"""Each stack's histograms against depth, on one scale, so that their shrinking or growth shows."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from actlab.display import sentences
from actlab.display.figures.canvas import MOST_STACKS, TOGETHER, panels, say_in_place, short_labels, small_multiples
from actlab.records.experiments import Record
from actlab.records.measurement import Histogram
from actlab.records.stacks import StackResult
from actlab.scaled import Array

_TITLE = "The distribution of each layer's output"
_MOST_LAYERS, _MOST_TICKS = 24, 6
_HAIR = 0.015  # the half-width of a bin that holds next to nothing
_SPIKE = 2  # times the next fullest bin: one that holds more, as ReLU's zeros do, is cut short
_THINNEST = 0.004  # of the axis: a distribution that has shrunk to a point is still drawn


def _outline(histogram: Histogram, edges: Array, place: int, least: float) -> Array:
    """A violin: the histogram on its side, mirrored."""
    if edges[-1] - edges[0] < least:
        edges, halves = edges.mean() + np.array([-least, least]) / 2, np.array([0.45])
    else:
        counts = histogram.counts
        fullest = min(counts.max(), _SPIKE * np.sort(counts)[-2:][0]) or counts.max()
        halves = np.clip(0.45 * counts / fullest, _HAIR * (counts > 0), 0.45)
    heights, widths = edges.repeat(2)[1:-1], halves.repeat(2)
    return np.column_stack([place + np.r_[widths, -widths[::-1]], np.r_[heights, heights[::-1]]])


def _unit(histograms: list[Histogram]) -> int:
    """The power of ten of the largest value, unless plain numbers are as easy to read."""
    peaks = ((each.exponent, np.abs(each.edges).max()) for each in histograms)
    power = max((exponent + math.floor(math.log10(peak)) for exponent, peak in peaks if peak), default=0)
    return power if abs(power) > 3 else 0


def _draw(axes: Axes, stack: StackResult, index: int, most_ticks: int) -> str:
    """Gives the unit of the values, where it isn't 1."""
    shown = [each for each in stack.histograms if each.quantity == "output"]
    shown = shown[:: len(shown) // _MOST_LAYERS + 1]
    if not shown:
        say_in_place(axes, "beyond measure")
        return ""
    power = _unit(shown)
    edges = [each.edges * 10.0 ** np.clip(each.exponent - power, -300, 300) for each in shown]
    low, high = min(each[0] for each in edges), max(each[-1] for each in edges)
    span = (high - low) or abs(high) or 1.0
    shapes = [_outline(each, edges[place], place, _THINNEST * span) for place, each in enumerate(shown)]
    axes.add_collection(PolyCollection(shapes, color=sentences.colour(index), linewidths=0.4, snap=False, zorder=2))
    ticks = range(0, len(shown), -(-len(shown) // most_ticks))
    axes.set_xticks(ticks, [str(shown[place].layer) for place in ticks])
    axes.set(xlim=(-0.6, len(shown) - 0.4), ylim=(low - 0.04 * span, high + 0.04 * span))
    return f" (x 1e{power})" if power else ""


def against_depth(record: Record) -> Figure:
    subtitle = f"Each stack has one scale for all its layers; {sentences.setting(record, seeds=False)}"
    stacks, is_row = record.stacks[:MOST_STACKS], len(record.stacks) <= TOGETHER // 2
    labels = [stack.label for stack in stacks]
    figure, axes = panels(_TITLE, subtitle, [1] * len(stacks)) if is_row else small_multiples(_TITLE, subtitle, labels)
    names = short_labels(labels, 80 // len(stacks) if is_row else 14)
    for index, (each, stack, name) in enumerate(zip(axes, stacks, names, strict=True)):
        unit = _draw(each, stack, index, _MOST_TICKS if len(stacks) < 3 else _MOST_TICKS // 2)
        each.set_title(name + unit)
        if is_row:
            each.set_xlabel("layer")
    axes[0].set_ylabel("value")
    return figure
