"""`show` and `list` in the terminal."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from actlab.decimals import format_number
from actlab.display.console import Cell, Screen
from actlab.display.sentences import colour, shorten
from actlab.scaled import Array

About = Mapping[str, Any]

_KEY = (
    "The mean is for a standard normal x. Multiplying by 1/RMS then restores a mean square of 1, and by 1/std a "
    "variance of 1. ns is the time for each number, in nanoseconds."
)
_IN_FULL = 8  # more activations than this get a row each


def _number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _interval(ends: Sequence[float | None]) -> str:
    low, high = ends
    return f"{'-inf' if low is None else _number(low)} to {'inf' if high is None else _number(high)}"


def _flat(ends: Sequence[float | None]) -> str:
    low, high = ends
    if low is None:
        return "every x" if high is None else f"x < {high:.3g}"
    return f"x > {low:.3g}" if high is None else f"{low:.3g} < x < {high:.3g}"


def _polynomial(coefficients: Sequence[float] | None) -> str:
    if coefficients is None:
        return "none"
    terms = []
    for power, value in enumerate(coefficients):
        if value:
            ratio = Fraction(abs(value)).limit_denominator(720)
            exact = abs(ratio - abs(value)) < 5e-6 * abs(value) and ratio.numerator < 20
            size, variable = str(ratio) if exact else f"{abs(value):.5g}", ("", "x", f"x^{power}")[min(power, 2)]
            term = variable if size == "1" and variable else f"{size} {variable}".strip()
            terms.append(f"{'-' if value < 0 else '+'} {term}")
    return " ".join(terms).removeprefix("+ ") or "0"


def _taylor(series: About) -> str:
    if "both" in series:
        return _polynomial(series["both"])
    return f"left: {_polynomial(series['left'])}; right: {_polynomial(series['right'])}"


def _facts(about: About) -> dict[str, str | None]:
    centred = {True: "yes", False: "no", None: None}[about["zero_centred"]]
    averaged = about["mean"] is not None
    to_rms, to_std = (_number(about[key], 5) for key in ("gain_rms", "gain_std"))
    gains = f"{to_rms} restores a mean square of 1; {to_std}, a variance of 1"
    return {
        "range": _interval(about["range"]),
        "Taylor at 0": about["taylor"] and _taylor(about["taylor"]),
        "flat for": None if about["saturates"] is None else ", ".join(map(_flat, about["saturates"])) or "no x",
        "zero-centred": f"{centred} (mean {_number(about['mean'])} for a standard normal x)" if averaged else centred,
        "gain": gains if averaged else None,
        "cost": f"{about['cost_ns']:.2f} ns for each number, on this machine",
        "used for": about["use"],
    }


def _values(screen: Screen, about: About) -> None:
    columns = {"x": about["x"], "value": about["value"], "derivative": about["derivative"]}
    if "jacobian" in about:
        columns = {"logit": about["x"], "softmax": about["value"], "logit / sum": about["divided_by_sum"]}
    rows: list[list[Cell]] = [[_number(value, 7) for value in row] for row in zip(*columns.values(), strict=True)]
    if "jacobian" in about:
        for row, value in zip(rows, about["value"], strict=True):
            row[1] = f"{value:.7f}" if value >= 1e-3 else format_number(value, 7)
    heading: list[Cell] = list(columns)
    if draws := about.get("draws"):
        heading += ["draws", "share"]
        rows = [[*row, f"{count:,}", f"{count / sum(draws):.4f}"] for row, count in zip(rows, draws, strict=True)]
    screen.table([heading, *rows], ">" * len(heading), indent=2)


def _sketch(screen: Screen, values: Array, length: int) -> str:
    points = values[np.linspace(0, len(values) - 1, length).astype(int)]
    points = np.where(np.abs(points) < 1e100, points, np.nan)
    low, high = np.fmin.reduce(points), np.fmax.reduce(points)
    return screen.bars(np.maximum((points - low) / ((high - low) or 1), 1e-6))


def show_gallery(screen: Screen, activations: Sequence[About], curves: Mapping[str, Mapping[str, Array]]) -> None:
    if len(activations) > _IN_FULL:
        rows: list[list[Cell]] = [["activation", "shape", "range", "mean", "1/RMS", "1/std", "ns"]]
        for about in activations:
            values = curves[about["label"]].get("value")
            numbers = [_number(about[key], 3) for key in ("mean", "gain_rms", "gain_std")]
            shape = "" if values is None else _sketch(screen, values, 13)
            label, cost = shorten(about["label"], 17), f"{about['cost_ns']:.1f}"
            rows.append([label, (shape, colour(0)), _interval(about["range"]), *numbers, cost])
        screen.table(rows, "<<<>>>>")
        screen.paragraph((_KEY, "dim"))
    for index, about in enumerate(activations):
        curve = curves[about["label"]]
        if len(activations) > _IN_FULL and ("x" not in about or "value" not in curve):
            continue
        screen.paragraph((about["label"], f"bold {colour(index)}"), f" = {about['formula']}", hang=4)
        for key in ("value", "slope") if "value" in curve else ():
            span = f"  x from {curve['x'][0]:g} to {curve['x'][-1]:g}" if key == "value" else ""
            screen.line((f"  {key:14}", "dim"), (_sketch(screen, curve[key], 41), colour(index)), (span, "dim"))
        for name, fact in _facts(about).items():
            if fact:
                screen.paragraph((f"{name:14}", "dim"), fact, indent=2, hang=14 * (len(fact) + 16 > screen.width))
        if "x" in about:
            _values(screen, about)
        screen.line()


def show_catalogue(screen: Screen, catalogue: Mapping[str, Sequence[About]]) -> None:
    for title, entries in zip(("Activations", "Initialisers", "Blocks"), catalogue.values(), strict=True):
        screen.line((title, "bold"))
        for entry in entries:
            parameters = [key if value is None else f"{key}={value}" for key, value in entry["parameters"].items()]
            if title == "Blocks":
                screen.line(f"  {entry['name']}")
                for step in entry["formula"].split("; "):
                    screen.paragraph(step, indent=20, hang=2)
            else:
                screen.line(f"  {entry['name']:18}", entry["formula"])
            more = [f"({', '.join(parameters)})"] if parameters else []
            more += [f"also {', '.join(entry['aliases'])}"] if entry["aliases"] else []
            if more:
                screen.paragraph(("; ".join(more), "dim"), indent=20)
        screen.line()
    screen.paragraph(
        "Var W is a weight's variance. fan_in is a layer's number of inputs, fan_out its number of outputs, "
        "fan_avg their mean and fan_max the larger."
    )
    screen.paragraph(
        "A stack is ACTIVATION or ACTIVATION:INIT, as in relu:he, 'leaky_relu(alpha=0.2)' or any formula in x. "
        "--block takes a block's name, or a formula in h."
    )
