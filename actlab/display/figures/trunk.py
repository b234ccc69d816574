"""A model's statistics down its trunk, with a row for each site."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from actlab.display import sentences
from actlab.display.figures.canvas import dots, line_style, titled
from actlab.display.figures.depth import series, wants_log
from actlab.display.figures.quantities import MARKS, PANELS, findings_in, shown_columns
from actlab.records.experiments import Record

_MOST_LABELS = 44
_LABEL_LENGTH = 44
_FLAGGED = "#B3261E"


def _labelled(depth: int, flagged: set[int]) -> list[int]:
    """Evenly spaced rows, giving way to those with a finding."""
    step = math.ceil(depth / _MOST_LABELS)
    shown: list[int] = []
    for layer in (*sorted(flagged), 0, depth - 1, *range(0, depth, step)):
        if all(abs(layer - other) >= step for other in shown):
            shown.append(layer)
    return sorted(shown)


def _log_axis(axes: Axes, is_share: bool) -> None:
    """The x axis holds log10 values. At least two decades keep a steady line from looking wild."""
    low, high = axes.get_xlim()
    room = max(0, 2.2 - (high - low)) / 2
    axes.set_xlim(*((low - 2 * room, high + 0.1) if is_share else (low - room, high + room)))
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.xaxis.set_major_formatter(lambda log, _: f"{10**log:g}" if abs(log) < 3 else f"1e{log:.0f}")


def along_the_trunk(record: Record) -> Figure:
    first = record.stacks[0]
    flagged = {finding.layer for finding in first.findings}
    layers = _labelled(first.depth, flagged)
    names = [sentences.shorten_start(first.site(layer), _LABEL_LENGTH) for layer in layers]
    columns = shown_columns(record)

    height = 3.1 + 0.19 * max(8, min(first.depth, _MOST_LABELS))
    subtitle = f"The input is at the top; {sentences.setting(record)}"
    verdicts = ", and then ".join(map(sentences.verdict_word, record.stacks))
    figure = titled(f"{sentences.shorten(record.name, 30)}: {verdicts}", subtitle, height)
    left = 0.04 + 0.0062 * max(map(len, names))
    margins = {"left": left, "right": 0.98, "top": 1 - 1.35 / height, "bottom": 0.85 / height, "wspace": 0.16}
    axes = figure.subplots(1, len(columns), sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for each, column in zip(axes, columns, strict=True):
        log = wants_log(record.stacks, column)
        for index, stack in enumerate(record.stacks):
            rows = np.arange(stack.depth)
            style = dots(stack.depth, most=60, size=3) | line_style(index)
            each.plot(series(stack, column, rows, log), rows, label=stack.label, **style)
        shown = findings_in(first, column)
        for finding in (*shown, *findings_in(first, None)):  # a finding with no quantity of its own crosses them all
            each.axhline(finding.layer, color=_FLAGGED, linewidth=0.8, linestyle=":")
        for finding in shown:
            value = series(first, column, np.array([finding.layer]), log)
            each.plot(value, finding.layer, color=_FLAGGED, clip_on=False, zorder=4, **MARKS[finding.severity])
        size = "small" if len(columns) < 6 else "x-small"
        each.set_title(PANELS[column].title, fontsize=size, color=_FLAGGED if shown else "black")
        each.tick_params(labelsize="x-small")
        each.locator_params("x", nbins=3)
        if log:
            _log_axis(each, column == "signal_share")
        else:
            each.set_xlim(left=min(0, each.get_xlim()[0]), right=max(1.05, 1.05 * each.get_xlim()[1]))
    axes[0].set_ylim(first.depth - 0.5, -0.5)
    axes[0].set_yticks(layers, names)
    for layer, label in zip(layers, axes[0].get_yticklabels(), strict=True):
        label.set_color(_FLAGGED if layer in flagged else "black")
    keys = [Line2D([], [], label=stack.label, **line_style(index)) for index, stack in enumerate(record.stacks)]
    starts = sentences.shorten(f"starts here: {', '.join(each.kind for each in first.findings)}", 100)
    keys = keys if len(keys) > 1 else []
    keys += [Line2D([], [], color=_FLAGGED, linewidth=0.8, linestyle=":", label=starts)] if flagged else []
    if keys:
        figure.legend(handles=keys, loc="lower center", ncols=len(keys), borderaxespad=0.2)
    return figure
