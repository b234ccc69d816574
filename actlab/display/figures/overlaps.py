"""Curves that coincide. The one beneath is drawn wider, so that it shows as a border."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from actlab.scaled import Array

_HIDDEN = 0.3  # the share of its visible points at which a curve counts as covered
_NEAR = 0.006  # of the panel's size: about a line's width
_BORDER, _MOST_BORDER = 3.0, 7.5  # points of extra width, for each curve on top and for all of them
_MOST_CURVES = 16


def _is_a_curve(line: Line2D) -> bool:
    """A stack's own curve is solid and has a label. Marks, guides and the theory's line don't."""
    return line.get_linestyle() == "-" and not str(line.get_label()).startswith("_")


def _covers(upper: Array, lower: Array) -> bool:
    shared = min(len(upper), len(lower))
    is_visible: Array = np.logical_and.reduce((lower >= 0) & (lower <= 1), axis=1)
    is_near = np.hypot(*(upper[:shared] - lower[:shared]).T) < _NEAR
    return bool((is_near & is_visible[:shared]).sum() > _HIDDEN * is_visible.sum())


def _uncover(axes: Axes) -> None:
    curves = [line for line in axes.lines if _is_a_curve(line)]
    if not 1 < len(curves) <= _MOST_CURVES:
        return
    axes.autoscale_view()
    to_panel = axes.transScale + axes.transLimits
    points = [to_panel.transform(np.asarray(line.get_xydata())) for line in curves]
    levels = [0] * len(curves)  # how many borders each needs, to show from under the widest that covers it
    for index in reversed(range(len(curves))):
        above = (other for other in range(index + 1, len(curves)) if _covers(points[other], points[index]))
        levels[index] = max((levels[other] + 1 for other in above), default=0)
    for line, level in zip(curves, levels, strict=True):
        extra = level * min(_BORDER, _MOST_BORDER / max(1, *levels))
        line.set(linewidth=line.get_linewidth() + extra, markersize=line.get_markersize() + extra)


@np.errstate(all="ignore")
def uncovered(figure: Figure) -> Figure:
    for axes in figure.axes:
        _uncover(axes)
    return figure
