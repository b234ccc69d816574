"""Training a copy of a model on one batch."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from actlab.errors import ActlabError, unknown
from actlab.pytorch.containers import has_values, tensors_in
from actlab.pytorch.isolation import ModelCopy, backward_within
from actlab.pytorch.loops.glance import Glance
from actlab.pytorch.loops.patches import uncompiled
from actlab.pytorch.loops.weights import gradient_norm
from actlab.pytorch.losses import users_loss
from actlab.pytorch.process_state import accelerators, seeded
from actlab.pytorch.subjects import Subject
from actlab.records.trials import Descent

T = TypeVar("T")

_NAMED = {"adam": (torch.optim.Adam, {}), "sgd": (torch.optim.SGD, {"momentum": 0.9})}
_RUNAWAY = 1e3  # times the first loss
_NUDGE = 0.1  # of the inputs' deviation: models that went on to train kept their fit, and chaotic ones lost it


def check_optimiser(optimiser: Any, subject: Subject) -> None:
    if isinstance(optimiser, str):
        if optimiser not in _NAMED:
            raise unknown("optimizer", optimiser, _NAMED)
    elif not isinstance(optimiser, torch.optim.Optimizer):
        raise ActlabError(f'optimizer: expected "adam", "sgd" or a PyTorch optimiser, found {type(optimiser).__name__}')
    elif {id(each) for group in optimiser.param_groups for each in group["params"]}.isdisjoint(
        map(id, subject.model.parameters())
    ):
        raise ActlabError("optimizer: it holds none of this model's parameters")
    elif not own_rate(optimiser):
        raise ActlabError("optimizer: its first group has no learning rate, which the others would be set against")
    if not any(each.requires_grad for each in subject.model.parameters()):
        raise ActlabError("the model has no trainable parameter")


def _planned_rate(group: Mapping[str, Any]) -> float:
    """A schedule may have begun its warm-up already."""
    return float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0)


def own_rate(optimiser: Any) -> float | None:
    return None if isinstance(optimiser, str) else _planned_rate(optimiser.param_groups[0])


def _returned_loss(output: Any) -> Tensor:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    terms = [named.mean()] if isinstance(named, Tensor) else [each for each in tensors_in(output) if not each.ndim]
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class Trainee:
    """A model with its batch and loss, and "adam", "sgd" or the user's optimiser."""

    subject: Subject
    optimiser: Any
    values: Mapping[str, Tensor] = field(default_factory=dict)  # in place of these parameters'
    may_memorise: bool = False  # whether a fit counts only if it holds for inputs near the batch

    def in_a_copy(self, work: Callable[[Subject, ModelCopy], T]) -> T:
        original = self.subject

        def run() -> T:
            torch.set_grad_enabled(True)
            # To share memory costs time at every operator, so it is done only where it spares the frozen weights.
            frozen = sum(each.numel() * (-1 if each.requires_grad else 1) for each in original.model.parameters())
            copy = ModelCopy(original.model, original.inputs, original.loss, self.values, shares=frozen > 0)
            return work(Subject(copy.model, copy.inputs, copy.loss), copy)

        return seeded(run, original.seed, accelerators(original.model))

    def _new_optimiser(self, copy: ModelCopy, rate: float) -> Any:
        if isinstance(self.optimiser, str):
            kind, options = _NAMED[self.optimiser]
            return kind([each for each in copy.model.parameters() if each.requires_grad], lr=rate, **options)
        groups, first = [], _planned_rate(self.optimiser.param_groups[0])
        for group in self.optimiser.param_groups:
            settings = {key: value for key, value in group.items() if key in self.optimiser.defaults}
            if held := [each for each in map(copy.stand_ins.get, group["params"]) if each is not None]:
                groups.append(settings | {"params": held, "lr": rate * _planned_rate(group) / first})
        accepted = inspect.signature(kind := type(self.optimiser)).parameters
        return kind(groups, **{key: value for key, value in self.optimiser.defaults.items() if key in accepted})

    def train(self, subject: Subject, copy: ModelCopy, rate: float, steps: int) -> list[float]:
        """Return the loss before each step, until one runs away."""
        optimiser, losses = self._new_optimiser(copy, rate), []

        def closure() -> Tensor:
            subject.model.zero_grad()
            _backward(loss := _loss(subject), copy)
            return loss.detach()

        for _ in range(steps):
            try:
                losses.append(float(optimiser.step(closure)))
            except (RuntimeError, ValueError):  # as a function that refuses NaN raises
                if not losses or all(each.isfinite().all() for each in subject.model.parameters()):
                    raise
                losses.append(math.nan)
            if not abs(losses[-1]) <= _RUNAWAY * max(abs(losses[0]), 1e-30):
                return [*losses[:-1], math.inf]
        return losses

    def descend(self, rate: float, steps: int) -> Descent:
        def work(subject: Subject, copy: ModelCopy) -> Descent:
            losses = self.train(subject, copy, rate, steps)
            if not math.isfinite(losses[-1]) or not all(each.isfinite().all() for each in subject.model.parameters()):
                return Descent(rate, (*losses, math.inf))
            with Glance(uncompiled) as glance:
                last = float(_loss(subject).detach())
            # The whole loss may be some multiple of the term that is compared with a constant.
            fit = min(glance.fits, key=lambda each: each.skill, default=None)
            descent = Descent(rate, (*losses, last), last * fit.constant / fit.loss if fit and fit.loss else None)
            if not self.may_memorise:
                return descent
            _nudge(subject.inputs)
            return descent._replace(nearby=float(_loss(subject).detach()))

        return self.in_a_copy(work)

    def natural_rate(self) -> float | None:
        """Return the rate at which a step of SGD would remove the whole loss, if the slope held. Else None."""

        def work(subject: Subject, copy: ModelCopy) -> float | None:
            _backward(loss := _loss(subject), copy)
            norm = gradient_norm(subject.model.parameters())
            return abs(float(loss.detach())) / norm**2 if norm else 1.0

        return self.in_a_copy(work) if self.optimiser == "sgd" or isinstance(self.optimiser, torch.optim.SGD) else None


def _loss(subject: Subject) -> Tensor:
    """A model may edit its inputs in place, but one that is differentiated by must stay the same tensor."""
    saved = [
        (each, each.clone()) for each in tensors_in(subject.inputs) if not each.requires_grad and not each.is_sparse
    ]
    versions = [each._version for each, _ in saved]
    output = subject.call()
    loss = users_loss(subject, output) if subject.loss else _returned_loss(output)
    for (each, before), version in zip(saved, versions, strict=True):
        if each._version != version:
            each.data = before
    return loss


def _backward(loss: Tensor, copy: ModelCopy) -> None:
    backward_within([loss], None, lambda leaf: copy.stand_ins.get(leaf) is leaf)


def _nudge(inputs: Any) -> None:
    for each in tensors_in(inputs):
        if each.is_floating_point() and each.numel() > 1 and has_values(each):
            each.data = each.data + _NUDGE * each.data.std().nan_to_num(0) * torch.randn_like(each.data)
