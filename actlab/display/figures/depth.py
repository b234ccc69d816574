"""Statistics against depth, with the theory drawn over them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from actlab.display import sentences
from actlab.display.figures import canvas
from actlab.display.figures.scales import log_scale, whole_ticks
from actlab.records.columns import SPREAD
from actlab.records.experiments import Record
from actlab.records.stacks import StackResult
from actlab.scaled import Array


class Names(NamedTuple):
    stem: str  # of its figure's file
    axis: str
    title: str


NAMES = {
    "var": Names("variance", "variance", "Variance of each layer's output"),
    "grad_var": Names("gradient", "gradient variance", "Variance of the gradient at each layer's output"),
    "mean": Names("mean", "mean", "Mean of each layer's output"),
    "corr": Names("correlation", "cosine between inputs", "How alike two different inputs have become"),
    "signal_share": Names(
        "signal", "share that depends on the input", "The share of the variance that depends on the input"
    ),
    "rank": Names("rank", "rank (1 is a line)", "Effective rank of each layer's output"),
    "sensitivity": Names("sensitivity", "sensitivity", "Sensitivity of the output to each layer's input"),
    "token_corr": Names("tokens", "cosine between tokens", "How alike the tokens of a sequence have become"),
    "saturated": Names("saturated", "share of values that are flat", "Values that lie where the activation is flat"),
    "dead": Names("dead", "share of units that are dead", "Units that have no slope for any input"),
    "failing_seeds": Names("failing", "share of seeds that fail", "Seeds that have a fault by each layer"),
    "attention_entropy": Names("attention", "entropy (0 is one-hot)", "How widely each query spreads its attention"),
}
END_MARK: dict[str, Any] = {"marker": "s", "markersize": 5, "linestyle": ""}
_THEORY: dict[str, Any] = {"color": "black", "linewidth": 1, "linestyle": (0, (4, 3))}
_CLOSE_UP = 10
_MAX_POINTS, _NEAR_AN_END = 2000, 100
_PLAIN_DECADES = 100  # the farthest that matplotlib's own scales are trusted with
_UP_TO_ONE = ("corr", "token_corr", "attention_entropy", "saturated", "dead", "failing_seeds")
_SIZES = (*SPREAD, "signal_share", "sensitivity")


def is_measured(record: Record, column: str) -> bool:
    return any(stack.has("signal_var" if column == "signal_share" else column) for stack in record.stacks)


def _has_theory(stack: StackResult, column: str) -> bool:
    return f"theory_{column}" in stack.layers and stack.has(f"theory_{column}")


def wants_log(stacks: Sequence[StackResult], column: str) -> bool:
    """Means and cosines are drawn as they are, unless they grow too large for that."""
    return column in _SIZES or any((stack.layers[column].log10() > 3).any() for stack in stacks)


def series(stack: StackResult, column: str, layers: Array, log: bool) -> Array:
    if column == "signal_share":
        return stack.signal_share()[layers] if log else 10 ** stack.signal_share()[layers]
    values = stack.layers[column][layers].log10() if log else stack.layers[column][layers].floats()
    return np.where(np.isfinite(values) & (log or np.abs(values) < 10.0**_PLAIN_DECADES), values, np.nan)


def spaced_layers(start: int, stop: int) -> Array:
    return np.linspace(start, stop - 1, max(0, min(stop - start, _MAX_POINTS))).round().astype(int)


def _drawn_layers(start: int, stop: int) -> Array:
    """Return spaced layers, and every one near either end, where a curve may change fast."""
    ends = np.r_[start : min(start + _NEAR_AN_END, stop), max(start, stop - _NEAR_AN_END) : stop]
    return np.union1d(spaced_layers(start, stop), ends).astype(int)


def _curve(axes: Axes, stack: StackResult, column: str, layers: Array, log: bool, style: dict[str, Any]) -> bool:
    """With a mark where it ends early. Gives whether it has any value."""
    values = series(stack, column, layers, log)
    (line,) = axes.plot(layers, values, label=stack.label, **canvas.dots(len(layers)), **style)
    (known,) = np.nonzero(np.isfinite(values))
    if ends := [place for place in (*known[:1], *known[-1:]) if 0 < place < len(layers) - 1]:
        axes.plot(layers[ends], values[ends], color=line.get_color(), zorder=3, **END_MARK)
    if column in SPREAD and len(stack.seeds[column].values) > 1:
        low, high = (series(stack, f"{column}_{end}", layers, log) for end in ("low", "high"))
        axes.fill_between(layers, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return bool(known.size)


def _draw_theory(axes: Axes, stacks: Iterable[StackResult], column: str, start: int, stop: int, log: bool) -> None:
    name = f"theory_{column}"
    for place, stack in enumerate(each for each in stacks if _has_theory(each, column)):
        layers = spaced_layers(start, min(stop, stack.depth))
        axes.plot(layers, series(stack, name, layers, log), zorder=3, label=None if place else "theory", **_THEORY)


def _why_empty(stacks: Iterable[StackResult], column: str, start: int, stop: int) -> str:
    cells = (stack.layers["var" if column == "signal_share" else column][start:stop] for stack in stacks)
    return "exactly 0" if any((each.values == 0).any() for each in cells) else "beyond measure"


def draw_curves(
    axes: Axes, record: Record, column: str, start: int, stop: int, only: int | None = None, is_overview: bool = False
) -> bool:
    """Gives whether there was anything to draw. An overview has no theory, and its log scale is the caller's to set."""
    stacks = dict(enumerate(record.stacks)) if only is None else {only: record.stacks[only]}
    log, has_values = wants_log(list(stacks.values()), column), False
    for index, stack in stacks.items():
        style = canvas.line_style(index) if only is None else {"color": sentences.colour(index)}
        has_values |= _curve(axes, stack, column, _drawn_layers(start, min(stop, stack.depth)), log, style)
    if not has_values:
        canvas.say_in_place(axes, _why_empty(stacks.values(), column, start, stop))
        return False
    if not is_overview:
        _draw_theory(axes, stacks.values(), column, start, stop, log)
    margin = max(0.05 * (stop - 1 - start), 0.3)
    axes.set_xlim(start - margin, stop - 1 + margin)  # so that a curve that ends early is seen to
    whole_ticks(axes, *(("layer", 3 if is_overview else 5) if only is None else (axes.get_xlabel(), 3)))
    if log and not is_overview:
        log_scale(axes, 6 if only is None else 4)
    elif column in _UP_TO_ONE:
        axes.set_ylim(min(-0.05, axes.get_ylim()[0]), 1.05)
    elif column == "rank":
        axes.set_ylim(0.9, max(2.0, 1.03 * axes.get_ylim()[1]))
    return True


def _label(record: Record, column: str) -> str:
    if not wants_log(record.stacks, column):
        return NAMES[column].axis
    return f"{'size of the ' if column == 'mean' else ''}{NAMES[column].axis} (log scale)"


def _frame(record: Record, title: str, widths: Sequence[float], column: str) -> tuple[Figure, list[Axes]]:
    subtitle = sentences.setting(record)
    if column in SPREAD and len(record.seed_numbers) > 1:
        subtitle += "; bands span the 5th to 95th percentile"
    predicted = any(_has_theory(stack, column) for stack in record.stacks)
    theory = [Line2D([], [], label="theory (infinite width)", **_THEORY)] if predicted else []
    return canvas.panels(title, subtitle, widths, record.labels, theory)


def against_depth(record: Record, column: str) -> Figure:
    """Every layer, beside a close-up of the ten where the signal, or the gradient, sets out."""
    depth = max(stack.depth for stack in record.stacks)
    if len(record.stacks) > canvas.TOGETHER:
        shown = record.labels[: canvas.MOST_STACKS]
        subtitle = f"Any dashed line is the theory; {sentences.setting(record)}"
        title = canvas.title_for(NAMES[column].title, len(record.stacks))
        figure, axes = canvas.small_multiples(title, subtitle, shown)
        for index, each in enumerate(axes):
            draw_curves(each, record, column, 0, depth, only=index)
        return figure
    views = [("all layers", 0, depth)]
    has_close_up = depth > 2 * _CLOSE_UP and column != "sensitivity"
    if has_close_up and column == "grad_var":
        views.append(("the last ten, where it starts", depth - _CLOSE_UP, depth))
    elif has_close_up:
        views.insert(0, ("the first ten layers", 0, _CLOSE_UP))
    widths = [2 if stop - start == depth else 1 for _, start, stop in views]
    figure, axes = _frame(record, NAMES[column].title, widths, column)
    for each, (title, start, stop) in zip(axes, views, strict=True):
        draw_curves(each, record, column, start, stop)
        each.set_title(title if len(views) > 1 else "")
    axes[0].set_ylabel(_label(record, column))
    return figure


def before_and_after(record: Record) -> Figure:
    figure, axes = _frame(record, "Before and after tuning", [1, 1, 1], "var")
    for each, column in zip(axes, ("var", "grad_var", "corr"), strict=True):
        draw_curves(each, record, column, 0, record.stacks[0].depth)
        each.set_title(_label(record, column))
    return figure


def on_axes(axes: Axes, record: Record, column: str) -> None:
    """One statistic, in the axes' own style and beside whatever they hold."""
    is_log = wants_log(record.stacks, column)
    logs = (series(stack, column, np.arange(stack.depth), True) for stack in record.stacks)
    as_logarithms = is_log and any((np.abs(each) >= _PLAIN_DECADES).any() for each in logs)
    for stack in record.stacks:
        _curve(axes, stack, column, spaced_layers(0, stack.depth), as_logarithms, {})
    _draw_theory(axes, record.stacks, column, 0, max(stack.depth for stack in record.stacks), as_logarithms)
    whole_ticks(axes, "layer")
    axes.set_ylabel("log10 " * as_logarithms + NAMES[column].axis)
    if is_log and not as_logarithms and column in _SIZES:
        axes.set_yscale("log")
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
