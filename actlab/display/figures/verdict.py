"""The figure that explains the verdict: all that the rules weigh, side by side, with each finding marked."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from actlab.analysis.rules.rule import last_known
from actlab.display import leads, sentences
from actlab.display.figures.canvas import MOST_STACKS, NO_VALUE, TOGETHER, panels, short_labels, title_for, titled
from actlab.display.figures.depth import END_MARK, draw_curves, series, spaced_layers, wants_log
from actlab.display.figures.quantities import DECADES, MARKS, PANELS, findings_in, mark_keys, shown_columns
from actlab.display.figures.scales import log_scale, magnify, power_label, whole_ticks
from actlab.records.experiments import Record
from actlab.records.stacks import StackResult
from actlab.scaled import Array

_TITLE = "Do the input and the gradient get through?"
_REACH = 12  # decades from where the curves set out: one that goes further would flatten the others
_BACKWARD = ("grad_var", "sensitivity")  # these set out from the last layer
# In a stack this deep, trouble within this share of the layers, or within the first few, would be a vertical line.
_DEEP, _SUDDEN, _FIRST_FEW = 40, 0.05, 6


def _with_verdict(label: str, stack: StackResult) -> str:
    details = [finding.kind for finding in stack.findings[:1]]
    if failing := leads.failing_seeds(stack):
        details.append(": ".join([failing, *list(stack.seed_faults)[:1]]))
    reasons = f" ({'; '.join(details)})" if details else ""
    return f"{label}: {sentences.verdict_word(stack)}{reasons}"


def _layers_to_magnify(record: Record, column: str) -> int:
    """Return enough layers to show the trouble that starts almost where this quantity sets out, or else 0."""
    depth = max(stack.depth for stack in record.stacks)
    starts = (each.layer for stack in record.stacks for each in findings_in(stack, column))
    distances = (depth - 1 - layer if column in _BACKWARD else layer for layer in starts)
    sudden = [distance for distance in distances if distance < max(_SUDDEN * depth, _FIRST_FEW) and depth >= _DEEP]
    return 5 * (max(sudden) // 3 + 1) if sudden else 0


def _limit_reach(axes: Axes, column: str, curves: list[Array]) -> None:
    """Keep the scale near where the curves set out, and say how far those go that leave it."""
    known = {index: curve[np.isfinite(curve)] for index, curve in enumerate(curves) if np.isfinite(curve).any()}
    starts = [curve[-1 if column in _BACKWARD else 0] for curve in known.values()]
    if column == "signal_share":
        axes.set_ylim(-DECADES, 0.3)
    elif known:
        low = max(min(curve.min() for curve in known.values()), min(starts) - _REACH)
        high = min(max(curve.max() for curve in known.values()), max(starts) + _REACH)
        margin = max(0.06 * (high - low), 0.1)
        axes.set_ylim(low - margin, high + margin)
    log_scale(axes, least_decades=DECADES)
    low, high = axes.get_ylim()
    below = [(index, curve.min()) for index, curve in known.items() if curve.min() < low]
    above = [(index, curve.max()) for index, curve in known.items() if curve.max() > high]
    across, side = (0.03, "left") if column in _BACKWARD else (0.98, "right")  # away from where the curves set out
    for arrow, edge, step, beyond in (("↓", 0.02, 0.065, below), ("↑", 0.93, -0.065, above)):
        for place, (index, log) in enumerate(beyond):
            style: dict[str, Any] = {"color": sentences.colour(index), "fontsize": "x-small", "ha": side}
            axes.text(across, edge + step * place, f"{arrow} {power_label(log)}", transform=axes.transAxes, **style)


def _panel(axes: Axes, record: Record, column: str) -> None:
    log, depth = wants_log(record.stacks, column), max(stack.depth for stack in record.stacks)
    curves = [series(stack, column, np.arange(stack.depth), log) for stack in record.stacks]
    if not draw_curves(axes, record, column, 0, depth, is_overview=True):
        return
    if count := _layers_to_magnify(record, column):
        magnify(axes, depth, count, is_backward=column in _BACKWARD)
    if log:
        _limit_reach(axes, column, curves)
    for index, (stack, curve) in enumerate(zip(record.stacks, curves, strict=True)):
        for finding in findings_in(stack, column):
            is_zero = column in stack.layers and stack.layers[column].number(finding.layer) == 0
            beyond = np.inf if last_known(curve) > 0 and not is_zero else -np.inf  # where a curve that ended went
            height = np.clip(np.nan_to_num(curve[finding.layer], nan=beyond), *axes.get_ylim())
            style = {"color": sentences.colour(index), **MARKS[finding.severity]}
            axes.plot(finding.layer, height, clip_on=False, zorder=4, scalex=False, scaley=False, **style)


def _strips(axes: Axes, stacks: tuple[StackResult, ...], column: str) -> None:
    """A strip of colour for each stack."""
    depth, log = max(stack.depth for stack in stacks), wants_log(stacks, column)
    layers = spaced_layers(0, depth)
    cells = np.full((len(stacks), len(layers)), np.nan)
    for row, stack in enumerate(stacks):
        cells[row, layers < stack.depth] = series(stack, column, layers[layers < stack.depth], log)
        for finding in findings_in(stack, column):
            axes.plot(finding.layer, row, color="white", clip_on=False, zorder=4, **MARKS[finding.severity])
        if stack.depth < depth:
            axes.barh(row, depth - stack.depth, 1, stack.depth - 0.5, color="white", hatch="///", edgecolor=NO_VALUE)
    if column == "var":  # the rules judge it against the input's, which may have any size
        cells -= np.nan_to_num(cells[:, :1])
    name, low, high = PANELS[column].shades
    shades, extent = colormaps[name].with_extremes(bad=NO_VALUE), (-0.5, depth - 0.5, len(stacks) - 0.5, -0.5)
    look: dict[str, Any] = {"origin": "upper", "aspect": "auto", "interpolation": "nearest"}
    image = axes.imshow(cells, shades, vmin=low, vmax=high, extent=extent, **look)
    rows = len(stacks)
    bar = axes.figure.colorbar(image, axes.inset_axes((0.1, -3.1 / rows, 0.8, 0.45 / rows)), orientation="horizontal")
    bar.set_ticks(ends := image.get_clim(), labels=[power_label(end) if log else f"{end:.2g}" for end in ends])
    bar.ax.tick_params(labelsize="small")
    whole_ticks(axes, "layer", 3)
    axes.grid(False)


def _for_many_stacks(record: Record, columns: list[str]) -> tuple[Figure, list[Axes]]:
    stacks = tuple(record.stacks[:MOST_STACKS])
    height = 2.9 + 0.26 * len(stacks)
    title = title_for(_TITLE, len(record.stacks))
    figure = titled(title, f"Pale is good; {sentences.setting(record)}", height)
    margins = {"left": 0.29, "right": 0.98, "top": 1 - 1.3 / height, "bottom": 1.6 / height, "wspace": 0.15}
    axes = list(figure.subplots(1, len(columns), sharey=True, squeeze=False, gridspec_kw=margins)[0])
    for each, column in zip(axes, columns, strict=True):
        _strips(each, stacks, column)
    labels = zip(short_labels([stack.label for stack in stacks], 18), stacks, strict=True)
    axes[0].set_yticks(range(len(stacks)), [f"{label}: {sentences.verdict_word(stack)}" for label, stack in labels])
    keys = [*mark_keys(record), Patch(color=NO_VALUE, label="0, or beyond measure")]
    figure.legend(handles=keys, loc="lower center", ncols=len(keys), borderaxespad=0.2)
    return figure, axes


def _for_few_stacks(record: Record, columns: list[str]) -> tuple[Figure, list[Axes]]:
    labels = list(map(_with_verdict, short_labels(record.labels, 48), record.stacks))
    keys = mark_keys(record)
    curves = (series(each, name, np.arange(each.depth), True) for each in record.stacks for name in columns[:4])
    if any(0 < np.isnan(curve[[0, -1]]).sum() < 2 for curve in curves):
        keys.append(Line2D([], [], color=NO_VALUE, label="then 0, or beyond measure", **END_MARK))
    shading = ", and shaded layers are magnified" if any(_layers_to_magnify(record, each) for each in columns) else ""
    subtitle = f"Marks show where a limit is passed{shading}; {sentences.setting(record)}"
    figure, axes = panels(_TITLE, subtitle, [1] * len(columns), labels, keys)
    figure.subplots_adjust(left=0.06)
    for each, column in zip(axes, columns, strict=True):
        _panel(each, record, column)
    return figure, axes


def explained(record: Record) -> Figure:
    columns = shown_columns(record)
    figure, axes = (_for_many_stacks if len(record.stacks) > TOGETHER else _for_few_stacks)(record, columns)
    for each, column in zip(axes, columns, strict=True):
        each.set_title(
            PANELS[column].title, fontsize="small" if len(record.stacks) > TOGETHER and columns[4:] else "medium"
        )
        each.tick_params(labelsize="small")
    if len(record.stacks) > TOGETHER:
        axes[0].title.set_text("variance, over\nlayer 0's")
    return figure
