"""Training a copy of a model on one batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from actlab.pytorch import optimisers
from actlab.pytorch.containers import has_values, map_tensors, tensors_in
from actlab.pytorch.editing import apply_edits, named_parameters
from actlab.pytorch.isolation import ModelCopy, StandIns, backward_within
from actlab.pytorch.loops.glance import Glance
from actlab.pytorch.loops.patches import uncompiled
from actlab.pytorch.loops.weights import gradient_norm
from actlab.pytorch.losses import returned_loss, users_loss
from actlab.pytorch.noisy_codes import ScaledNoise, price_of_a_nat
from actlab.pytorch.process_state import FunctionMode, accelerators, seeded
from actlab.pytorch.subjects import Subject
from actlab.records.trials import Descent

T = TypeVar("T")

_RUNAWAY = 1e3  # times the first loss
_NUDGE = 0.1  # of the inputs' deviation: models that went on to train kept their fit, and chaotic ones lost it
_SKILL_EVERY = 10  # steps
_WARM_UP = 0.75  # of the steps, over which the noise grows to its full size


class _WithStandIns(FunctionMode):
    """Gives each call the stand-ins of any tensors of the user's, which a loss may have as global variables."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _counterpart(self, tensor: Tensor) -> Tensor:
        return tensor if (stand_in := self._stand_ins.get(tensor)) is None else stand_in

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, keywords = map_tensors((args, kwargs or {}), self._counterpart)
        return function(*args, **keywords)


class Training:
    """One copy of the model, and what can be done with it."""

    def __init__(self, copy: ModelCopy, original: Subject) -> None:
        self.copy, self.subject = copy, Subject(copy.model, copy.inputs, copy.loss, original.seed)
        self._original = original
        self.knows_a_constant = True

    def loss(self) -> Tensor:
        """A model may edit its inputs in place, but one that is differentiated by must stay the same tensor."""
        inputs = [each for each in tensors_in(self.subject.inputs) if not (each.requires_grad or each.is_sparse)]
        saved = [(each.clone(), each._version) for each in inputs]
        output = self.subject.call()
        with _WithStandIns(self.copy.stand_ins):
            loss = users_loss(self.subject, output) if self.subject.loss else returned_loss(output)
        for each, (before, version) in zip(inputs, saved, strict=True):
            if each._version != version:
                each.data = before
        return loss

    def loss_with_gradients(self, noise: float = 1) -> Tensor:
        """Run both passes, with the model's Gaussian draws multiplied by `noise`."""
        self.subject.model.zero_grad()
        with ScaledNoise(noise) if noise < 1 else nullcontext():
            loss = self.loss()
        backward_within([loss], None, lambda leaf: self.copy.stand_ins.get(leaf) is leaf)
        if isinstance(self.copy.optimiser, str):  # Adam refuses sparse gradients
            for each in self.subject.model.parameters():
                each.grad = each.grad.to_dense() if each.grad is not None and each.grad.is_sparse else each.grad
        return loss.detach()

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self.subject.model.parameters())

    def _raise_unless_it_ran_away(self) -> None:
        """After an error, raise it again if it also comes with the first weights. The copy can't be trained further."""
        if self.is_finite():  # even so, they may be large enough to give a NaN, which some functions refuse
            for name, first in named_parameters(self._original.model).items():
                self.copy.stand_ins.parameters[name].data = first.data.clone()
            self.loss_with_gradients()

    def steps(self, rate: float, count: int, warms_up: bool = False) -> Iterator[float]:
        """Take each step, and yield the loss before it. One that runs away is infinite, and is the last.

        A warm-up brings the model's noise in slowly. At full size it drowns a fresh encoder's signal for many steps.
        """
        optimiser, limit = optimisers.at_rate(self.copy, rate), None
        for step in range(count):
            noise = min(1, step / (_WARM_UP * count)) ** 2 if warms_up else 1
            try:
                loss = optimisers.take_step(optimiser, partial(self.loss_with_gradients, noise))
            except (RuntimeError, ValueError):
                if limit is None:
                    raise
                self._raise_unless_it_ran_away()
                loss = math.nan
            limit = limit or _RUNAWAY * max(abs(loss), 1e-30)
            if not abs(loss) <= limit:
                yield math.inf
                return
            yield loss

    def loss_and_skill(self, first: float) -> tuple[float, float]:
        """Where a constant output's loss isn't known, the skill is the share of the first loss that has gone."""
        try:
            with Glance(uncompiled) as glance:
                loss = float(self.loss().detach())
        except (RuntimeError, ValueError):
            self._raise_unless_it_ran_away()
            return math.inf, -math.inf
        self.knows_a_constant = bool(glance.fits)
        return loss, min((each.skill for each in glance.fits), default=(first - loss) / (abs(first) or 1))

    def nudge_inputs(self) -> None:
        for each in tensors_in(self.subject.inputs):
            if each.is_floating_point() and each.numel() > 1 and has_values(each):
                each.data = each.data + _NUDGE * each.data.std().nan_to_num(0) * torch.randn_like(each.data)


@dataclass(frozen=True)
class Trainee:
    """A model with its batch and loss, and "adam", "sgd" or the user's optimiser."""

    subject: Subject
    optimiser: Any
    edits: Sequence[dict[str, Any]] = ()  # which are made in each copy
    may_memorise: bool = False  # whether a fit counts only if it holds for inputs near the batch

    def in_a_copy(self, work: Callable[[Training], T]) -> T:
        original = self.subject

        def run() -> T:
            torch.set_grad_enabled(True)
            # To share memory costs time at every operator, so it is done only where it spares the frozen weights.
            frozen = sum(each.numel() * (-1 if each.requires_grad else 1) for each in original.model.parameters())
            copy = ModelCopy(
                original.model, original.inputs, original.loss, {}, shares=frozen > 0, optimiser=self.optimiser
            )
            for edit in self.edits:  # one at a time, so that no second set of weights is held
                apply_edits(copy.model, [edit], {})
            return work(Training(copy, original))

        return seeded(run, original.seed, accelerators(original.model))

    def descend(self, rate: float, steps: int, warms_up: bool = False) -> Descent:
        def work(training: Training) -> Descent:
            losses, skill = [], -math.inf
            for loss in training.steps(rate, steps, warms_up):
                losses.append(loss)
                if len(losses) % _SKILL_EVERY and len(losses) < steps and loss < math.inf:
                    continue
                if loss == math.inf or not training.is_finite():
                    return Descent(rate, (*losses, math.inf))
                last, now = training.loss_and_skill(losses[0])
                if last == math.inf:
                    return Descent(rate, (*losses, math.inf))
                skill = max(skill, now)
            descent = Descent(rate, (*losses, last), skill, training.knows_a_constant)
            if not self.may_memorise:
                return descent
            training.nudge_inputs()
            return descent._replace(nearby_skill=training.loss_and_skill(losses[0])[1])

        return self.in_a_copy(work)

    def price_of_a_nat(self) -> float | None:
        return self.in_a_copy(lambda training: price_of_a_nat(training.loss_with_gradients))

    def natural_rate(self) -> float | None:
        """Return the rate at which a step of SGD would remove the whole loss, if the slope held. Else None."""

        def work(training: Training) -> float | None:
            loss = float(training.loss_with_gradients())
            norm = gradient_norm(training.subject.model.parameters())
            return abs(loss) / norm**2 if norm else 1.0

        return self.in_a_copy(work) if optimisers.is_sgd(self.optimiser) else None
