"""What a rule for a training run is made of, and the measures of progress that several share."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from actlab.records.findings import FAULT
from actlab.records.runs import RunLog

PATIENCE = 40  # steps that a run gets before its progress is judged
_NO_SKILL, _SOME_SKILL = 0.05, 0.15  # shares of a constant output's loss
_NO_FALL, _SOME_FALL = 0.02, 0.2  # shares of the first loss
_RECENT_LOOKS = 3


class RunSymptom(NamedTuple):
    """`step` is where it starts. No `site` means the whole model, and no `advice` the rule's own."""

    step: int
    evidence: str
    site: str | None = None
    severity: str = FAULT
    advice: str | None = None
    line: str | None = None


@dataclass(frozen=True, eq=False)
class RunRule:
    kind: str
    advice: str
    test: Callable[[RunLog], RunSymptom | None]
    may_pass: bool = False  # whether it is taken back if the run goes on to learn
    needs_no_other: bool = False  # whether it is given only where no other fault explains the run


def skill(log: RunLog, looks: int = _RECENT_LOOKS) -> float:
    """Return how far the latest losses lie under a constant output's, as a share. NaN if that isn't known."""
    known = [each.fit.skill for each in log.looks[-looks:] if each.fit]
    return statistics.median(known) if known else math.nan


def fall(log: RunLog) -> float:
    """Return the share of the first loss that has gone."""
    return (log.first_loss - log.blocks[-1].loss) / abs(log.first_loss) if log.first_loss else math.nan


def is_stalled(log: RunLog) -> bool:
    """Return whether the model does no better than a constant output or, failing that, than at its start."""
    if log.is_adversary:
        return False
    known = skill(log)
    return fall(log) < _NO_FALL if math.isnan(known) else known < _NO_SKILL


def is_learning(log: RunLog) -> bool:
    known = skill(log)
    return not log.jump and (fall(log) > _SOME_FALL if math.isnan(known) else known > _SOME_SKILL)


def is_warming_up(log: RunLog) -> bool:
    return log.step - log.rate_rose_at <= 2
