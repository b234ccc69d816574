"""All that is known of one stack or model, once it is measured and judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actlab.records.findings import Finding
from actlab.records.measurement import Columns, Histogram, Steps, site_name
from actlab.scaled import Array

MODEL_ENGINE = "torch"


@dataclass(frozen=True, eq=False)
class StackResult:
    """`layers` has arrays over depth, and `seeds` over seeds and depth. Only a model's `sites` have names."""

    label: str
    engine: str
    description: Mapping[str, Any]
    layers: Columns
    seeds: Columns
    histograms: tuple[Histogram, ...]
    healthy: bool | None
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    leaves_range: Mapping[str, Mapping[str, int | None]]
    sites: tuple[str, ...] = ()
    steps: Steps | None = None
    seed_faults: Mapping[str, int] = field(default_factory=dict)  # as a Verdict has them

    @property
    def is_model(self) -> bool:
        return self.engine == MODEL_ENGINE

    @property
    def depth(self) -> int:
        return len(self.layers["var"].values)

    @property
    def failing_seeds(self) -> float | None:
        """The share of seeds that would get a fault alone."""
        return self.layers["failing_seeds"].number(-1)

    def site(self, layer: int) -> str:
        return site_name(self.sites, layer)

    @np.errstate(invalid="ignore")
    def signal_share(self) -> Array:
        """log10 of signal_var / var at each layer. The two are estimated differently, so it is capped at the whole."""
        share = self.layers["signal_var"].log10() - self.layers["var"].log10()
        return np.where(np.isfinite(share), np.minimum(share, 0), np.nan)

    def has(self, column: str) -> bool:
        return not self.layers[column].is_empty().all()

    def histogram(self, quantity: str, layer: int | None) -> Histogram | None:
        return next((each for each in self.histograms if (each.quantity, each.layer) == (quantity, layer)), None)


@dataclass(frozen=True, eq=False)
class Training:
    """Curves (seeds, epochs) at the chosen rate, measured at the end of each epoch."""

    learning_rate: float
    curves: Mapping[str, Array]
    diverged: tuple[int, ...]  # seeds
    chance: float  # the accuracy of always naming the commonest class
    drawings: Mapping[str, Any]  # `path`: one unit's descent; `regions`: a network's answers on a grid

    def median(self, column: str) -> Array:
        """For each epoch, over the seeds that still have a value; empty if half or more have none."""
        present = [values[~np.isnan(values)] for values in self.curves[column].T]
        seeds = len(self.curves[column])
        return np.array([np.median(values) if 2 * len(values) > seeds else np.nan for values in present])
