"""The loop that `tune` and `fix` share: propose, measure, judge, and keep the best."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from actlab.records.findings import FAULT, Finding

P = TypeVar("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Trial(Generic[P]):
    """A proposal, and what was found under it. A `strain` of at most 1 is comfortable."""

    proposal: P
    findings: tuple[Finding, ...]
    strain: float = 0.0

    @property
    def faults(self) -> int:
        return sum(finding.severity == FAULT for finding in self.findings)


def best_trial(proposals: Iterable[P], attempt: Callable[[P], Trial[R]], lasting_faults: int = 0) -> Trial[R] | None:
    """The first proposal that is comfortable, or else the one that comes nearest. Smaller changes come first."""
    best = None
    for trial in map(attempt, proposals):
        if best is None or (trial.faults, trial.strain) < (best.faults, best.strain):
            best = trial
        if trial.faults <= lasting_faults and trial.strain <= 1:
            break
    return best
