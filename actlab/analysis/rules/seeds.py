"""Seeds that fail alone, which a median hides."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actlab.analysis.rules.inputs import COLLAPSED_INPUTS
from actlab.analysis.rules.models import ModelTest
from actlab.analysis.rules.rule import Limit, Rule, Symptom
from actlab.records.findings import FAULT, WARNING
from actlab.records.measurement import Measurement
from actlab.scaled import Array
from actlab.wording import listing

_WARNING_SHARE, _FAULT_SHARE = 0.25, 0.5

FAILING_SEEDS = Rule(
    "failing_seeds",
    "Use wider layers, orthogonal weights, or an activation with a leak.",
    gist="many random draws of the weights fail",
    column="failing_seeds",
)


@dataclass(frozen=True)
class SeedFaults:
    """For each seed, the kind of the first fault that it would get alone, or ''; and where that starts."""

    kinds: Array
    layers: Array

    def by_layer(self, depth: int) -> Array:
        return (self.kinds != "")[:, None] & (self.layers[:, None] <= np.arange(depth))

    def counts(self) -> dict[str, int]:
        """Return how many seeds have each kind, the commonest first."""
        return dict(Counter(self.kinds[self.kinds != ""].tolist()).most_common())

    def symptom(self) -> Symptom | None:
        failing = self.kinds != ""
        if (share := failing.mean()) <= _WARNING_SHARE:
            return None
        causes = listing([f"{count:,} with {kind}" for kind, count in self.counts().items()])
        evidence = f"{failing.sum():,} of {len(failing):,} random draws of the weights would fail alone: {causes}."
        return Symptom(int(np.median(self.layers[failing])), FAULT if share > _FAULT_SHARE else WARNING, evidence)


def seed_faults(measurement: Measurement, rules: Sequence[Rule]) -> SeedFaults:
    count = len(measurement.seeds.reached)
    kinds, layers = np.full(count, "", object), np.zeros(count, int)
    if measurement.layout.has_noise and measurement.layout.batch > 1:  # identical inputs, which only noise tells apart
        kinds[~(measurement.seeds.entering["signal_var"].values[:, 0] > 0)] = COLLAPSED_INPUTS.kind
    for breakdown in measurement.breakdowns:
        index = measurement.seed_numbers.index(breakdown.seed)
        kinds[index], layers[index] = breakdown.kind, breakdown.layer
    for rule in rules:
        for test, judged in rule.tests(measurement):
            if isinstance(test, Limit) and not np.isnan(threshold := test.thresholds(measurement.layout)[FAULT]):
                passed, onsets = test.passes(judged.seeds, threshold)
                new = passed & (kinds == "")
                kinds[new], layers[new] = rule.kind, onsets[new]
            for index, symptoms in enumerate(test.by_seed(judged) if isinstance(test, ModelTest) else ()):
                if not kinds[index] and (faults := [each for each in symptoms if each.severity == FAULT]):
                    kinds[index], layers[index] = rule.kind, faults[0].layer
    return SeedFaults(kinds, layers)
