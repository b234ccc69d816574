"""Whether each layer's change stays the same size as a model grows, so that its learning rate carries over."""

from collections.abc import Mapping, Sequence

import numpy as np

from actlab.records.findings import FAULT, Finding
from actlab.records.trials import ATTENTION

Changes = Mapping[float, Mapping[str, float]]  # by the argument's value, and then by layer

OFF = 0.3  # a power: under muP they are within 0.15 of zero, and a mistake gives 0.5 or 1
_BORDERS = (OFF, 0.75, 1.25)  # the powers at which the advice changes
_LEAST_SEEDS, _STANDARD_ERRORS = 3, 3


def _shared_layers(seeds: Sequence[Changes]) -> list[Changes]:
    """Return the seeds with only those layers that changed by a finite amount in every model."""
    models = [layers for changes in seeds for layers in changes.values()]
    shared = [name for name in models[0] if all(0 < each.get(name, 0) < np.inf for each in models)]
    return [{value: {name: layers[name] for name in shared} for value, layers in each.items()} for each in seeds]


def pooled(seeds: Sequence[Changes]) -> Changes:
    """Return each layer's geometric mean over the seeds."""
    seeds = _shared_layers(seeds)
    return {
        value: {name: float(np.exp(np.mean([np.log(each[value][name]) for each in seeds]))) for name in layers}
        for value, layers in seeds[0].items()
    }


def powers(changes: Changes) -> dict[str, float]:
    """Return the power of the argument that each layer's change grows as."""
    values, names = np.log(list(changes)), next(iter(changes.values()))
    return {name: float(np.polyfit(values, np.log([each[name] for each in changes.values()]), 1)[0]) for name in names}


def _power_sizes(seeds: Sequence[Changes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the size of each layer's mean power, and its standard error."""
    found = np.array([list(powers(each).values()) for each in _shared_layers(seeds)])
    return np.abs(found.mean(0)), found.std(0, ddof=len(seeds) > 1) / len(seeds) ** 0.5


def is_settled(seeds: Sequence[Changes]) -> bool:
    """Return whether more seeds would hardly change the answer. A narrow layer's change is noisy."""
    size, error = _power_sizes(seeds)
    if len(seeds) < _LEAST_SEEDS:
        return bool((size < OFF / 2).all())
    return all((np.abs(size - border) > _STANDARD_ERRORS * error).all() for border in _BORDERS)


def wrong_powers(seeds: Sequence[Changes]) -> dict[str, float]:
    """Return the powers that are off by more than their own standard error."""
    size, error = _power_sizes(seeds)
    return {
        name: power
        for (name, power), is_off in zip(powers(pooled(seeds)).items(), size - error > OFF, strict=True)
        if is_off
    }


def factor(argument: str, base: float, power: float) -> str:
    """Return the factor that undoes a power, to the nearest half."""
    halves = max(1, round(2 * abs(power)))
    ratio = f"{base:g} / {argument}" if power > 0 else f"{argument} / {base:g}"
    return {1: f"sqrt({ratio})", 2: ratio}.get(halves, f"({ratio}) ** {halves / 2:g}")


def whole_rate_notes(argument: str, base: float, seeds: Sequence[Changes]) -> list[str]:
    """Return a note on the factor that keeps the steepest layer's change from growing, if any does grow."""
    steepest = max((power for name, power in wrong_powers(seeds).items() if not name.endswith(ATTENTION)), default=0)
    return [f"As the model stands, multiply the whole rate by {factor(argument, base, steepest)}."] * (steepest > 0)


def scaling_findings(argument: str, seeds: Sequence[Changes], adds_layers: bool) -> list[Finding]:
    base, layers = next(iter(pooled(seeds).items()))
    findings, names = [], list(layers)
    matrices = [name for name in names if not name.endswith(ATTENTION)]
    for name, power in wrong_powers(seeds).items():
        moved = "these layers change the model's output" if adds_layers else "this layer changes its own output"
        amount = "more" if power > 0 else "less"
        evidence = f"In a step, {moved} {amount} the greater the {argument}: as {argument} ** {power:.2f}."
        advice = f"Multiply its learning rate by {factor(argument, base, power)}."
        if name.endswith(ATTENTION):
            evidence = f"Once training aligns queries with keys, their scores go as {argument} ** {power:.2f}."
            advice = (
                f"Multiply the scores, or the queries, by {factor(argument, base, power)}. "
                "Under muP, scores are divided by the size of a head, and not by its square root."
            )
        elif adds_layers and power < 0:
            advice = f"The deeper models may be losing their signal. Run a trial at the largest {argument} by itself."
        elif name == matrices[-1] and len(matrices) > 1 and power > 0 and not adds_layers:
            advice += " For a last layer under Adam, you can multiply its output by that instead."
        findings.append(Finding("wrong_scaling", names.index(name), name, FAULT, evidence, advice))
    return findings
