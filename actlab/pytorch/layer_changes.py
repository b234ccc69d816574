"""Each layer's own part of the change that a few steps make."""

import math
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from actlab.pytorch import adjustments
from actlab.pytorch.attention_scales import AttentionScales
from actlab.pytorch.call_attributes import Call
from actlab.pytorch.containers import tensors_in
from actlab.pytorch.editing import named_parameters
from actlab.pytorch.fitting import Trainee, Training
from actlab.pytorch.isolation import StandIns
from actlab.pytorch.process_state import FunctionMode, accelerators, seed_torch
from actlab.pytorch.reductions import moments
from actlab.pytorch.subjects import Subject
from actlab.records.trials import ATTENTION
from actlab.traces import functions

STEPS = 3
GENTLER = 30  # times under the rate to use: one layer's change then hardly alters what the next is given
_RECURRENT = functions.RECURRENT | functions.CELLS
_LAYERS = functions.MATRIX_PRODUCTS | functions.CONVOLUTIONS | functions.EMBEDDINGS | _RECURRENT


class _Changes(FunctionMode):
    """Makes each layer's call again with the weights that it began with.

    A factor on its result counts as its own, unless that result goes on to be attention's queries or keys.
    """

    def __init__(self, original: Subject, stand_ins: StandIns) -> None:
        super().__init__()
        self._sizes: dict[str, float] = {}
        self._factors: dict[str, float] = defaultdict(lambda: 1)
        self._attention = AttentionScales()
        self._original = original
        self._first: dict[int, Tensor] = {}  # each matrix's first values, by the trained one's identity
        self._names: dict[int, list[str]] = defaultdict(list)  # a tied matrix has several
        self._functions: dict[int, list[str]] = defaultdict(list)  # those that have used it so far
        self._latest: tuple[str, Tensor] | None = None
        for name, each in named_parameters(original.model, with_ties=True).items():
            if each.ndim > 1 and each.requires_grad:
                self._first[key := id(stand_ins.get(each))] = each.detach()
                self._names[key].append(name.removesuffix(".weight"))

    def attention_scales(self) -> dict[str, float]:
        return {each.layer + ATTENTION: each.aligned_score for each in self._attention.found}

    def sizes(self) -> dict[str, float]:
        factors = self._factors.copy()
        for scale in self._attention.found:
            factors.update({layer: 1 / factor for layer, factor in scale.input_factors.items()})
        return {name: size * factors[name] for name, size in self._sizes.items()}

    def _new_use(self, key: int, function: str) -> str | None:
        """Return the name of a matrix's first use by this function, as a tied read-out's follows its embedding's."""
        names, used = self._names[key], self._functions[key]
        if function in used:
            return None
        used.append(function)
        return names[len(used) - 1] if len(used) <= len(names) else f"{names[0]}:{function}"

    @torch.no_grad()
    def _result(self, call: Call) -> Tensor:
        seed_torch(self._original.seed, accelerators(self._original.model))  # a recurrent layer may have dropout
        return next(tensors_in(call.run()))

    def _measure(self, call: Call, result: Any) -> str | None:
        """Measure each matrix that the call is the first to use in this way, and return the name of the last."""
        measured = None
        for given in tensors_in((call.args, call.keywords)):
            key = id(given if given._base is None else given._base)
            if key in self._first and (name := self._new_use(key, call.name)):
                first = self._first[key]
                if given._base is not None:
                    first = first.as_strided(given.shape, given.stride(), given.storage_offset())
                self._sizes[name] = moments(self._result(call) - self._result(call.replacing(given, first))).rms
                self._latest, measured = (name, next(tensors_in(result))), name
        return measured

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        call = Call(function, functions.name_of(function), args, kwargs or {})
        if opened := adjustments.opened(call):
            with self:
                return opened()
        tensors = list(tensors_in(args))
        follows = self._latest and any(each is self._latest[1] for each in tensors)
        scales = follows and call.name in functions.PRODUCTS and sum(each.numel() > 1 for each in tensors) == 1
        before = moments(self._latest[1]).rms if self._latest and scales else 0
        result, layer = call.run(), None
        if call.name in _LAYERS:
            layer = self._measure(call, result)
        elif self._latest and follows and (before or call.name in functions.MOVES) and isinstance(result, Tensor):
            self._factors[self._latest[0]] *= moments(result).rms / before if before else 1
            self._latest = self._latest[0], result
        self._attention.follow(call, result, layer)
        return result


def _changes(trainee: Trainee, training: Training) -> _Changes:
    with _Changes(trainee.subject, training.copy.stand_ins) as changes:
        training.subject.call()
    return changes


def _survives_gentle_steps(training: Training, rate: float) -> bool:
    """Take the steps. A gentle rate shrinks the gradients behind a layer of zeros, so Adam's epsilon shrinks too."""
    for group in getattr(training.copy.optimiser, "param_groups", ()):
        if isinstance(group.get("eps"), float):
            group["eps"] /= GENTLER
    return max(training.steps(rate, STEPS)) < math.inf


def layer_changes(trainee: Trainee, rate: float) -> dict[str, float]:
    """Return the size of (W - W0) x by each layer's name, for the layers that changed, and each attention's scale."""

    def work(training: Training) -> dict[str, float]:
        if not _survives_gentle_steps(training, rate):
            return {}
        changes = _changes(trainee, training)
        return {name: size for name, size in (changes.sizes() | changes.attention_scales()).items() if size > 0}

    return trainee.in_a_copy(work)


def _output(subject: Subject) -> Tensor:
    """Return the model's first output that is more than a loss, under the same random draws each time."""
    seed_torch(subject.seed, accelerators(subject.model))
    floats = [each.detach() for each in tensors_in(subject.call()) if each.is_floating_point()]
    return next((each for each in floats if each.ndim), floats[0])


def _group_of(name: str) -> str:
    return re.sub(r"\d+", "*", name.removesuffix(".weight"))


def group_changes(trainee: Trainee, rate: float) -> dict[str, float]:
    """Return how far each group of layers has moved the output. A group's names differ only in their numbers.

    This is the measure for models of different depths, where what counts is the sum over many layers.
    """
    originals, groups = named_parameters(trainee.subject.model), defaultdict(list)
    for name, each in originals.items():
        if each.ndim > 1 and each.requires_grad:
            groups[_group_of(name)].append(name)

    def work(training: Training) -> dict[str, float]:
        if not _survives_gentle_steps(training, rate):
            return {}
        ours, output, sizes = training.copy.stand_ins.parameters, _output(training.subject), {}
        for group, names in groups.items():
            trained = {name: ours[name].data for name in names}
            for name in names:
                ours[name].data = originals[name].data.clone()
            sizes[group if group != "*" else "all layers"] = moments(output - _output(training.subject)).rms
            for name in names:
                ours[name].data = trained[name]
        scales = _changes(trainee, training).attention_scales()
        return sizes | {_group_of(name): scale for name, scale in reversed(scales.items())}  # each group's first

    return trainee.in_a_copy(work)
