"""Each layer's own part of the change that a few steps make."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from actlab.pytorch import adjustments
from actlab.pytorch.call_attributes import Call
from actlab.pytorch.containers import tensors_in
from actlab.pytorch.editing import named_parameters
from actlab.pytorch.fitting import Trainee
from actlab.pytorch.isolation import ModelCopy
from actlab.pytorch.process_state import FunctionMode, accelerators, seed_torch
from actlab.pytorch.reductions import moments
from actlab.pytorch.subjects import Subject
from actlab.traces import functions

STEPS = 3
_LAYERS = functions.MATRIX_PRODUCTS | functions.CONVOLUTIONS | functions.EMBEDDINGS


class _Changes(FunctionMode):
    """Makes each layer's call again with the weights that it began with. A factor on its result counts as its own."""

    def __init__(self, first: dict[int, tuple[str, Tensor]]) -> None:
        super().__init__()
        self.sizes: dict[str, float] = {}
        self._first = first  # each matrix's name and first values, by the trained one's identity
        self._latest: tuple[str, Tensor] | None = None

    def _measure(self, call: Call, result: Tensor) -> None:
        for given in tensors_in((call.args, call.keywords)):
            name, first = self._first.get(id(given if given._base is None else given._base), (None, None))
            if name and first is not None and name not in self.sizes:
                before = (
                    first
                    if given._base is None
                    else first.as_strided(given.shape, given.stride(), given.storage_offset())
                )
                with torch.no_grad():
                    self.sizes[name] = moments(result - call.replacing(given, before).run()).rms
                self._latest = name, result

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        call = Call(function, functions.name_of(function), args, kwargs or {})
        if opened := adjustments.opened(call):
            with self:
                return opened()
        tensors = list(tensors_in(args))
        follows = self._latest and any(each is self._latest[1] for each in tensors)
        scales = follows and call.name in functions.PRODUCTS and sum(each.numel() > 1 for each in tensors) == 1
        before = moments(self._latest[1]).rms if self._latest and scales else 0
        result = call.run()
        if call.name in _LAYERS:
            self._measure(call, result)
        elif self._latest and follows and (before or call.name in functions.MOVES) and isinstance(result, Tensor):
            self.sizes[self._latest[0]] *= moments(result).rms / before if before else 1
            self._latest = self._latest[0], result
        return result


def layer_changes(trainee: Trainee, rate: float) -> dict[str, float]:
    """Return the size of (W - W0) x by each layer's name, for the layers that changed."""
    originals = named_parameters(trainee.subject.model)

    def work(subject: Subject, copy: ModelCopy) -> dict[str, float]:
        trainee.train(subject, copy, rate, STEPS)
        matrices = {name: each for name, each in originals.items() if each.ndim > 1 and each.requires_grad}
        first = {id(copy.stand_ins.parameters[name]): (name, each.detach()) for name, each in matrices.items()}
        with _Changes(first) as changes:
            subject.call()
        return {name.removesuffix(".weight"): size for name, size in changes.sizes.items() if size > 0}

    return trainee.in_a_copy(work)


def _output(subject: Subject) -> Tensor:
    """Return the model's first output that is more than a loss, under the same random draws each time."""
    seed_torch(subject.seed, accelerators(subject.model))
    floats = [each.detach() for each in tensors_in(subject.call()) if each.is_floating_point()]
    return next((each for each in floats if each.ndim), floats[0])


def group_changes(trainee: Trainee, rate: float) -> dict[str, float]:
    """Return how far each group of layers has moved the output. A group's names differ only in their numbers.

    This is the measure for models of different depths, where what counts is the sum over many layers.
    """
    originals, groups = named_parameters(trainee.subject.model), defaultdict(list)
    for name, each in originals.items():
        if each.ndim > 1 and each.requires_grad:
            groups[re.sub(r"\d+", "*", name.removesuffix(".weight"))].append(name)

    def work(subject: Subject, copy: ModelCopy) -> dict[str, float]:
        trainee.train(subject, copy, rate, STEPS)
        output, sizes = _output(subject), {}
        for group, names in groups.items():
            trained = {name: copy.stand_ins.parameters[name].data for name in names}
            for name in names:
                copy.stand_ins.parameters[name].data = originals[name].data.clone()
            sizes[group if group != "*" else "all layers"] = moments(output - _output(subject)).rms
            for name in names:
                copy.stand_ins.parameters[name].data = trained[name]
        return sizes

    return trainee.in_a_copy(work)
