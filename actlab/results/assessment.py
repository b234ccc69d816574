"""From a measurement to its judged result, for a stack or a model."""

from collections.abc import Sequence

import numpy as np

from actlab.analysis.notes import leaves_range
from actlab.records.columns import BAND, LAYER_COLUMNS, SEED_COLUMNS, SPREAD
from actlab.records.findings import Verdict
from actlab.records.measurement import Columns, Measurement
from actlab.records.stacks import StackResult
from actlab.scaled import Scaled


def _logarithms(columns: Columns) -> dict[str, Scaled]:
    """A true zero has no logarithm, so its cell is empty."""
    logs = {f"log10_{name}": columns[name].log10() for name in SPREAD}
    return {name: Scaled(np.where(np.isinf(log), np.nan, log)) for name, log in logs.items()}


def describe_widths(widths: Sequence[int]) -> int | str:
    return widths[0] if len(set(widths)) == 1 else f"{widths[0]} to {widths[-1]}"


@np.errstate(all="ignore")
def tabulate(label: str, measurement: Measurement, verdict: Verdict, predicted: Columns | None = None) -> StackResult:
    """Return the columns of layers.csv and seeds.csv with the verdict, and no description or notes as yet."""
    seeds = dict(measurement.seeds.columns)
    seeds |= _logarithms(seeds) | {"failing_seeds": Scaled(verdict.failing.astype(float))}

    layers = {name: column[0] for name, column in measurement.median.columns.items()}
    layers |= _logarithms(layers) | {"failing_seeds": Scaled(verdict.failing.mean(axis=0))} | dict(predicted or {})
    for name in SPREAD:
        layers[f"{name}_low"], layers[f"{name}_high"] = seeds[name].quantiles(*BAND)
    empty = Scaled.empty(measurement.seeds.depth)

    return StackResult(
        label,
        measurement.engine,
        {},
        {name: layers.get(name, empty) for name in LAYER_COLUMNS},
        {name: seeds[name] for name in SEED_COLUMNS},
        measurement.histograms,
        verdict.healthy,
        verdict.findings,
        (),
        leaves_range(layers),
        measurement.layout.sites,
        measurement.steps,
        verdict.seed_faults,
    )
