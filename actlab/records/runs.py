"""What is kept of one model's training run. Its size has a bound, however long the run."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from actlab.records.findings import Finding
from actlab.records.models import Blowup
from actlab.scaled import Array

BLOCK = 10  # steps that are taken in together
_MOST_BUCKETS, _MOST_LOOKS, _KEPT_FIRST = 1024, 128, 4
_CALM_BLOCKS = 3
_JUMP_SHARE, _JUMP_SPREADS, _LEARNED = 0.35, 4, 0.8  # of the loss's fall so far; of its noise; of the first loss


class Step(NamedTuple):
    step: int
    loss: float | None
    rate: float | None
    grad_norm: float | None


class Habit(Enum):
    """Something that a loop may do at step after step."""

    KEEPS_GRADIENTS = auto()
    DROPS_GRADIENTS = auto()
    HAS_NO_BACKWARD = auto()
    IN_EVAL_MODE = auto()
    HAS_NO_RATE = auto()


class SiteState(NamedTuple):
    """`dead` and `saturated` are shares. The second is None for a function that is half flat by design, as ReLU is."""

    var: float
    dead: float | None = None
    saturated: float | None = None
    attention_entropy: float | None = None


class Fit(NamedTuple):
    """A batch's loss, beside that of the best output that ignores the inputs."""

    loss: float
    constant: float
    floor: float = 0.0  # the least that any output could get, which is the entropy of soft targets

    @property
    def skill(self) -> float:
        """The share of the way from a constant output's loss to the floor that the model has gone."""
        return (self.constant - self.loss) / (self.constant - self.floor)


class ParameterFacts(NamedTuple):
    name: str
    size: int
    is_matrix: bool
    format: str


@dataclass(frozen=True, eq=False)
class WeightStates:
    """Arrays with a number for each trainable parameter, from a sample of its values. NaN is not measured."""

    parameters: tuple[ParameterFacts, ...]
    size: Array  # the root mean square, after the step
    growth: Array  # that size over the first
    gradient: Array  # the root mean square
    update: Array  # this step's change, over the size
    moved: Array  # the same, since the look before
    travel: Array  # the same, since the parameter was first seen
    unchanged: Array  # the share of the values with a gradient that are as they were first seen
    age: Array  # the steps since it first had a gradient
    rate: Array  # NaN if no optimiser holds it
    decay: Array  # weight decay's pull, over the gradient's
    under_epsilon: Array  # the share of the values at which Adam's epsilon outweighs the gradient

    def of_matrices(self, values: Array) -> Array:
        """Return the known values of the weight matrices that have had a gradient, or else of all parameters."""
        is_known = np.isfinite(values) & (self.age >= 0)
        is_matrix = is_known & np.array([each.is_matrix for each in self.parameters], bool)
        return values[is_matrix if is_matrix.any() else is_known]


@dataclass(frozen=True, eq=False)
class Look:
    """A close look at one step. `kept_gradient` is the share of a scaled gradient's norm that the optimiser got."""

    step: int
    sites: dict[str, SiteState]
    weights: WeightStates
    fit: Fit | None
    grad_norm: float | None
    kept_gradient: float | None
    extremity: float  # how much would be lost with it, if the history were thinned


@dataclass(frozen=True)
class Breakdown:
    """The first NaN or infinity in a run. Its `holder` may also be the targets, loss, gradient or optimiser."""

    step: int
    blowup: Blowup
    line: str | None = None


class Jump(NamedTuple):
    """A rise of the loss that it has yet to recover from."""

    step: int
    before: float
    after: float
    rate_rose: bool


class Block(NamedTuple):
    step: int
    loss: float  # the median
    spread: float
    rate: float


def _rank(value: float | None) -> float:
    return -math.inf if value is None else math.inf if math.isnan(value) else value


def _extremes(steps: list[Step]) -> list[Step]:
    """Return the steps with the least and greatest loss, and with the greatest gradient."""
    by_loss = sorted(steps, key=lambda each: _rank(each.loss))
    steepest = max(steps, key=lambda each: _rank(each.grad_norm))
    kept = by_loss[0], max(steps, key=lambda each: _rank(each.loss)), steepest if steepest.grad_norm else by_loss[0]
    return sorted({each.step: each for each in kept}.values(), key=lambda each: each.step)


class ThinnedSteps:
    """Every step of a short run. A longer one is cut into equal stretches, of which each keeps its extremes."""

    def __init__(self) -> None:
        self._buckets: list[list[Step]] = []
        self._open: list[Step] = []
        self._width = 2
        self.last: Step | None = None

    def add(self, step: Step) -> None:
        self._open.append(step)
        self.last = step
        if (step.step + 1) % self._width == 0:
            self._buckets.append(_extremes(self._open) if len(self._open) > 2 else self._open)
            self._open = []
            if len(self._buckets) == _MOST_BUCKETS:
                pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
                self._buckets, self._width = [_extremes(first + second) for first, second in pairs], 2 * self._width
        elif len(self._open) > _MOST_BUCKETS:
            self._open = _extremes(self._open)

    def all(self) -> list[Step]:
        steps = [*(step for bucket in self._buckets for step in bucket), *self._open]
        return [*steps, self.last] if self.last and steps[-1] is not self.last else steps


@dataclass(eq=False)
class RunLog:
    label: str
    step: int = 0  # how many have been taken
    has_optimiser: bool = False
    has_moved: bool = False
    is_adversary: bool = False  # whether another optimiser's loss passes through it, as through a GAN's critic
    is_fixed_part: bool = False  # whether it has no optimiser and is in eval() mode, as a teacher is
    others_learn: bool = False
    waiting_passes: int = 0  # backward passes that no step has followed
    is_over: bool = False
    steps: ThinnedSteps = field(default_factory=ThinnedSteps)
    looks: list[Look] = field(default_factory=list)
    blocks: deque[Block] = field(default_factory=lambda: deque(maxlen=_CALM_BLOCKS))
    first_loss: float | None = None
    highest_loss: float = -math.inf
    largest_update: float = 0.0  # the most that one step has changed a weight matrix, as a share of its size
    largest_typical_update: float = 0.0  # the same, of the median matrix
    peak_rate: float = 0.0
    rate_rose_at: int = -BLOCK  # the last step at which the rate reached a new peak
    jump: Jump | None = None
    habits: dict[Habit, int] = field(default_factory=dict)  # the step at which each unbroken one began
    mode_matters: tuple[str, bool] | None = None  # a module that eval() changes, and whether it had been training
    scales: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=64))  # a loss scaler's, by step
    breakdown: Breakdown | None = None
    replicas_differ: tuple[int, str, bool] | None = None  # the step, a parameter, and whether DDP wraps the model
    findings: dict[str, Finding] = field(default_factory=dict)  # by kind
    first_findings: tuple[Finding, ...] = ()  # a probe's, of the first batch

    def lasted(self, habit: Habit) -> int:
        return self.step - self.habits.get(habit, self.step)

    def add_look(self, look: Look) -> None:
        looks = self.looks
        looks.append(look)
        if updates := look.weights.of_matrices(look.weights.update).tolist():
            self.largest_update = max(self.largest_update, *updates)
            self.largest_typical_update = max(self.largest_typical_update, statistics.median(updates))
        if len(looks) > _MOST_LOOKS:  # of the two that are nearest, the less extreme goes
            at = min(range(_KEPT_FIRST, len(looks) - BLOCK), key=lambda at: looks[at + 1].step - looks[at - 1].step)
            del looks[at + (looks[at + 1].extremity < looks[at].extremity)]

    def add_steps(self, steps: list[Step]) -> None:
        for step in steps:
            self.steps.add(step)
            if not (step.loss is None or math.isfinite(step.loss) or self.breakdown):  # it was read late, from a device
                self.breakdown = Breakdown(step.step, Blowup("loss", "loss", "", "", math.isnan(step.loss), False, 0))
        losses = [each.loss for each in steps if each.loss is not None and math.isfinite(each.loss)]
        if not losses:
            return
        self.first_loss = losses[0] if self.first_loss is None else self.first_loss
        self.highest_loss = max(self.highest_loss, *losses)
        middle = statistics.median(losses)
        spread = statistics.median([abs(each - middle) for each in losses])
        block = Block(steps[0].step, middle, spread, steps[-1].rate or 0.0)
        self._follow_jumps(block, steps, self.first_loss)
        self.blocks.append(block)

    def _follow_jumps(self, block: Block, steps: list[Step], first: float) -> None:
        if self.jump:
            after = max(self.jump.after, block.loss)
            has_recovered = block.loss < (self.jump.before + min(after, first)) / 2
            self.jump = None if has_recovered else self.jump._replace(after=after)
        elif self.blocks and (calm := min(self.blocks, key=lambda each: each.loss)).loss < _LEARNED * first:
            limit = calm.loss + max(_JUMP_SHARE * (first - calm.loss), _JUMP_SPREADS * calm.spread)
            if block.loss > limit:
                self.jump = Jump(self._start_of_rise(limit, steps), calm.loss, block.loss, block.rate > 2 * calm.rate)

    def _start_of_rise(self, limit: float, steps: list[Step]) -> int:
        recent = (each for each in self.steps.all() if each.step >= steps[0].step - BLOCK)
        return next((each.step for each in recent if _rank(each.loss) > limit), steps[0].step)

    def loss_between(self, start: float, end: float) -> float:
        """Return the median loss of these steps, or NaN if none has one."""
        losses = [each.loss for each in self.steps.all() if start <= each.step <= end and each.loss is not None]
        return statistics.median(map(_rank, losses)) if losses else math.nan
