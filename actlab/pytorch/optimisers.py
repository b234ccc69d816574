"""The optimiser of a trial: one that is named, or a copy of the user's own."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from actlab.errors import ActlabError, unknown
from actlab.pytorch.isolation import ModelCopy
from actlab.pytorch.subjects import Subject

_NAMED = {"adam": (torch.optim.Adam, {}), "sgd": (torch.optim.SGD, {"momentum": 0.9})}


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


def is_sgd(optimiser: Any) -> bool:
    return optimiser == "sgd" or isinstance(optimiser, torch.optim.SGD)


def at_rate(copy: ModelCopy, rate: float) -> Any:
    """Return the copy's optimiser, with this rate in its first group. The other groups keep their ratios to it."""
    if isinstance(copy.optimiser, str):
        kind, options = _NAMED[copy.optimiser]
        return kind([each for each in copy.model.parameters() if each.requires_grad], lr=rate, **options)
    factor = rate / _planned_rate(copy.optimiser.param_groups[0])
    for group in copy.optimiser.param_groups:
        group["params"][:] = map(copy.stand_ins.of, group["params"])  # even in a list too long to have been searched
        group["lr"] = factor * _planned_rate(group)
    return copy.optimiser


def take_step(optimiser: Any, with_gradients: Callable[[], Tensor]) -> float:
    """Take one step, and return the loss before it. The optimiser may ask for the loss again, as L-BFGS does."""

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        return with_gradients()

    unasked = [loss := evaluate()]
    if "closure" in inspect.signature(optimiser.step).parameters:
        optimiser.step(lambda: unasked.pop() if unasked else evaluate())
    else:
        optimiser.step()
    return float(loss)
