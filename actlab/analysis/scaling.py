"""Whether each layer's change stays the same size as a model grows, so that its learning rate carries over."""

from collections.abc import Mapping

import numpy as np

from actlab.records.findings import FAULT, Finding

Changes = Mapping[float, Mapping[str, float]]  # by the argument's value, and then by layer

OFF = 0.3  # a power: under muP they are within 0.15 of zero, and a mistake gives 0.5 or 1


def comparable(changes: Changes) -> Changes:
    """Return the layers that every model has, and that changed by a finite amount in each."""
    first = next(iter(changes.values()))
    shared = [name for name in first if all(0 < each.get(name, 0) < np.inf for each in changes.values())]
    return {value: {name: layers[name] for name in shared} for value, layers in changes.items()}


def powers(changes: Changes) -> dict[str, float]:
    """Return the power of the argument that each layer's change grows as."""
    values, names = np.log(list(changes)), next(iter(changes.values()))
    return {name: float(np.polyfit(values, np.log([each[name] for each in changes.values()]), 1)[0]) for name in names}


def factor(argument: str, base: float, power: float) -> str:
    """Return the factor that undoes a power, to the nearest half."""
    halves = max(1, round(2 * abs(power)))
    ratio = f"{base:g} / {argument}" if power > 0 else f"{argument} / {base:g}"
    return {1: f"sqrt({ratio})", 2: ratio}.get(halves, f"({ratio}) ** {halves / 2:g}")


def scaling_findings(argument: str, base: float, found: Mapping[str, float]) -> list[Finding]:
    findings = []
    for layer, (name, power) in enumerate(found.items()):
        if abs(power) > OFF:
            evidence = f"This layer's own change {'grows' if power > 0 else 'falls'} as {argument} ** {power:.2f}."
            advice = f"Multiply its learning rate by {factor(argument, base, power)}."
            if layer == len(found) - 1 and layer and power > 0:
                advice += " With Adam, the same factor on this last layer's output does as well."
            findings.append(Finding("wrong_scaling", layer, name, FAULT, evidence, advice))
    return findings
