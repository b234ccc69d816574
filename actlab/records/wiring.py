"""Faults in how a model is put together, which leave every variance normal."""

from dataclasses import dataclass
from enum import Enum, auto


class Cause(Enum):
    RESHAPE = auto()  # a reshape deals one sample's values out to others
    OVER_THE_BATCH = auto()  # a softmax, attention or recurrence runs along the batch
    OVER_THE_ROWS = auto()  # the same, where the input may as well be one sequence
    POOLED_BATCH = auto()  # a mean, sum or maximum is taken over the batch
    POOLED_ROWS = auto()  # the same, where the input may as well be one set
    TIME_FIRST = auto()  # no fault, unless the input is batch-first; the numbers: its first two sizes
    LEFT_SORTED = auto()  # the batch is sorted, and its labels are not
    SEES_AHEAD = auto()
    UNSHIFTED = auto()
    OUT_OF_REACH = auto()  # the numbers: the least and greatest output, and the same of the targets
    NO_PROBABILITIES = auto()  # the same numbers, for a loss whose targets must be probabilities
    NARROW_LOGITS = auto()  # the numbers: the least and greatest output
    CLIPPED_LOGITS = auto()
    NO_LOGARITHMS = auto()
    BROADCAST = auto()  # the number: the length of each side
    LINEAR = auto()  # the number: how many layers
    NO_CURVATURE = auto()
    SAMPLED = auto()
    CUT_TERM = auto()
    DETACHED_TERM = auto()
    EXPORTED_TERM = auto()  # it was made a plain number, as by item()
    RAW_INPUT = auto()  # the numbers: its mean and deviation


@dataclass(frozen=True)
class Miswiring:
    cause: Cause
    site: str
    function: str
    line: str | None
    layer: int
    numbers: tuple[float, ...] = ()
