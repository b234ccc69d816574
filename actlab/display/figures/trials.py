"""A trial: the loss at each rate, and each layer's change as the model grows."""

import math
from typing import Any

from matplotlib.figure import Figure

from actlab.display import sentences
from actlab.display.figures.canvas import NO_VALUE, panels
from actlab.display.figures.scales import plain_log_axis
from actlab.records.experiments import TrialRecord

_WRONG, _WORKS, _MOST_NAMED = "#b2182b", "#d8f0e0", 12


def loss_by_rate(record: TrialRecord) -> Figure:
    figure, (axes,) = panels("The loss after a few steps at each rate", sentences.comparison(record), [1])
    rows = record.rows["rates"]
    last, first = {row["rate"]: row["loss"] for row in rows}, rows[0]["loss"]
    known = {rate: loss for rate, loss in last.items() if math.isfinite(loss) and loss < first + 2 * abs(first)}
    axes.plot(list(known), list(known.values()), marker="o", color=sentences.colour(0), label="the last loss")
    axes.axhline(first, color=NO_VALUE, linestyle=":", label="the first loss")
    if lost := sorted(last.keys() - known.keys()):
        axes.plot(
            lost, [0.97] * len(lost), "x", color=_WRONG, transform=axes.get_xaxis_transform(), label="it ran away"
        )
    if record.rate and record.rate_range:
        axes.axvspan(*record.rate_range, color=_WORKS, zorder=0, label="rates that work")
        axes.axvline(record.rate, color="#0b5a2a", linestyle="--", label=f"the rate to use, {record.rate:g}")
    plain_log_axis(axes, "x")
    if 0 < 100 * min(known.values(), default=0) < first:
        plain_log_axis(axes, "y")
    axes.set_xticks(sorted(last))
    least = min(*last, record.rate or math.inf)
    axes.set(xlabel="learning rate", ylabel="loss", xlim=(least / 2, max(last) * 2))
    axes.legend(frameon=True, facecolor="white")
    return figure


def change_by_size(record: TrialRecord) -> Figure:
    (argument,), wrong = record.config["over"], {each.site for each in record.findings}
    title = f"Each layer's own change, against {argument}"
    figure, (axes,) = panels(title, "Where the rate carries over, every line is level. Red ones are off.", [1])
    figure.subplots_adjust(right=0.76)
    named = 0
    for site in dict.fromkeys(row["site"] for row in record.rows["scaling"]):
        rows = [row for row in record.rows["scaling"] if row["site"] == site]
        named += site in wrong
        label = (
            f"{sentences.shorten_start(site, 22)}: {rows[0]['power']:+.1f}"
            if site in wrong and named <= _MOST_NAMED
            else None
        )
        style: dict[str, Any] = (
            {"color": _WRONG, "marker": "osD^v<>PX*hp"[(named - 1) % _MOST_NAMED]}
            if site in wrong
            else {"color": NO_VALUE}
        )
        axes.plot(
            [row["value"] for row in rows], [row["change"] / rows[0]["change"] for row in rows], label=label, **style
        )
    for side in "xy":
        plain_log_axis(axes, side)
    low, high = axes.get_ylim()
    axes.set(xlabel=argument, ylabel="change, over that in the smallest model", ylim=(min(low, 0.09), max(high, 11)))
    axes.set_xticks(record.config["over"][argument])
    if named:
        some = f" ({_MOST_NAMED} of {named})" if named > _MOST_NAMED else ""
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title=f"layer: power{some}")
    return figure
