"""Measuring a real PyTorch model. This is the only module that imports PyTorch.

The model runs on float64 copies of its weights and buffers, so its own are never written to, and a
gradient that float32 would flush to zero is still measured.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from actlab.errors import ActlabError, unknown
from actlab.network.formulas import is_reserved
from actlab.network.properties import SATURATED_BELOW
from actlab.results import Ending, Histogram
from actlab.simulation.histograms import bin_values
from actlab.simulation.scaled import Scaled
from actlab.simulation.statistics import Sheet, Statistics, flatness, gradient_statistics, signal_statistics
from actlab.wide import Array, Wide

_MIXING = (nn.Softmax, nn.Softmin, nn.LogSoftmax, nn.Softmax2d, nn.GLU)
_TINY = 1e-280


@dataclass(frozen=True)
class Observation:
    """For each call of a watched module: its name, its class's name and its width; and what was measured."""

    modules: list[str]
    kinds: list[str]
    widths: list[int]
    batch: int
    input_var: float
    columns: dict[str, Wide]
    histograms: tuple[Histogram, ...]
    endings: tuple[Ending, ...]
    notes: tuple[str, ...]


@dataclass
class _Call:
    name: str
    kind: str
    z: Array | None
    h: Array
    flat: Array | None
    tap: Any  # zeros added to the output, whose gradient is the output's
    gradient: Array | None = None


def _is_activation(module: Any) -> bool:
    """PyTorch's own activations, and leaf modules named like one, as `tune`'s Activation is."""
    name = type(module).__name__
    if isinstance(module, nn.MultiheadAttention) or next(module.children(), None) is not None:
        return False
    if any(kind.__module__ == "torch.nn.modules.activation" for kind in type(module).__mro__):
        return True
    own = not any(kind.__module__.startswith("torch.") for kind in type(module).__mro__[:-2])
    return own and next(module.parameters(), None) is None and (name.endswith("Activation") or is_reserved(name))


def _watched(model: Any, watch: Any) -> dict[Any, str]:
    named = {module: name or type(module).__name__ for name, module in model.named_modules()}
    if watch is None:
        return {module: name for module, name in named.items() if _is_activation(module)}
    found = {}
    for wanted in watch if isinstance(watch, list | tuple | set | nn.ModuleList) else [watch]:
        if isinstance(wanted, str):
            matches = [module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, wanted)]
        else:
            matches = [module for module in named if module is wanted or (isinstance(wanted, type) and isinstance(module, wanted))]
        if not matches:
            raise unknown("module to watch", wanted, named.values())
        found |= {module: named[module] for module in matches}
    return found


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield from [value] if value.is_floating_point() else []
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _rows(tensor: Any) -> Array:
    """A float64 copy, (1, batch, units)."""
    array = tensor.detach().cpu().to(torch.float64, copy=True).numpy()
    return np.ascontiguousarray(array.reshape(1, len(array) if array.ndim > 1 else 1, -1))


def _copied(value: Any, dtype: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.tensor(value)
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(dtype if dtype and value.is_floating_point() else value.dtype, copy=True)


def _flat(module: Any, z: Any) -> Array:
    """Where the module's slope is under 0.005 of its steepest, by autograd."""

    def slope(x: Any) -> Any:
        x = x.detach().clone().requires_grad_()
        out = module.forward(x.clone())
        return torch.autograd.grad(out.sum(), x)[0].abs() if out.requires_grad else torch.zeros_like(x)

    grid = torch.linspace(-10, 10, z.numel(), dtype=z.dtype, device=z.device).reshape(z.shape)
    here = slope(z)
    steepest = max(slope(grid).nan_to_num().max(), slope(grid / 20).nan_to_num().max())
    return _rows(here < SATURATED_BELOW * steepest) > 0


class _Recorder:
    """Hooks that keep what each watched module was given and gave."""

    def __init__(self, names: Mapping[Any, str], gradients: bool) -> None:
        self.names, self.gradients = names, gradients
        self.calls: list[_Call] = []
        self._entered: list[tuple[Any, Any]] = []

    def before(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        given = args[0] if args and next(_tensors(args[:1]), None) is args[0] else None
        self._entered.append((given, None if given is None else given.detach().clone()))
        return (given.clone(), *args[1:]) if given is not None and getattr(module, "inplace", False) else None

    def after(self, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        given, z = self._entered.pop()
        if not (isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel()):
            raise ActlabError(f"watch: {self.names[module]} must give one tensor of floats")
        elementwise = z is not None and _is_activation(module) and not isinstance(module, _MIXING)
        with torch.enable_grad():
            flat = _flat(module, z) if elementwise and z.shape == output.shape else None
        tap = torch.zeros_like(output, requires_grad=self.gradients)
        self.calls.append(_Call(self.names[module], type(module).__name__, None if z is None else _rows(z), _rows(output), flat, tap))
        # An in-place module ran on a copy, so its caller's tensor gets the result here.
        return given.copy_(output + tap) if given is not None and getattr(module, "inplace", False) else output + tap


def _record(model: Any, inputs: Any, names: Mapping[Any, str], gradients: bool, seed: int, dtype: Any) -> list[_Call]:
    recorder = _Recorder(names, gradients)
    with ExitStack() as scope:
        for context in (torch.inference_mode(False), torch.random.fork_rng(), torch.enable_grad()):
            scope.enter_context(context)
        torch.manual_seed(seed)
        for module in names:
            scope.enter_context(module.register_forward_pre_hook(recorder.before))
            scope.enter_context(module.register_forward_hook(recorder.after))
        state = {name: _copied(each, dtype) for name, each in (*model.named_parameters(), *model.named_buffers())}
        keywords = {key: _copied(each, dtype) for key, each in inputs.items()} if isinstance(inputs, Mapping) else {}
        args = () if keywords else tuple(_copied(each, dtype) for each in (inputs if isinstance(inputs, tuple) else [inputs]))
        outputs = [each for each in _tensors(torch.func.functional_call(model, state, args, keywords)) if each.requires_grad]
        if gradients and outputs and recorder.calls:
            noise = [torch.randn_like(output) for output in outputs]
            found = torch.autograd.grad(outputs, [call.tap for call in recorder.calls], noise, allow_unused=True)
            for call, gradient in zip(recorder.calls, found, strict=True):
                call.gradient = None if gradient is None else _rows(gradient)
    return recorder.calls


def _fault(values: Array) -> str | None:
    peak = float(np.abs(values).max())
    return "undefined" if peak != peak else "overflow" if peak == np.inf else "underflow" if 0 < peak < _TINY else None


def _statistics(call: _Call, h: Scaled, z: Scaled) -> Statistics:
    found = signal_statistics(h, z, lambda which: np.array(call.flat is not None and call.flat.all()))
    if call.z is None:
        del found["pre_var"]
        found.pop("corr", None)
    return found | ({} if call.flat is None else flatness(call.flat[None]))


def _measure(calls: list[_Call], shown: tuple[int, ...], bins: int, seed: int) -> tuple[dict[str, Wide], list[Histogram], list[Ending]]:
    sheet, histograms = Sheet(1, len(calls)), []

    def walk(quantity: str, order: range) -> list[Ending]:
        for layer in order:
            call = calls[layer]
            if (values := call.h if quantity == "output" else call.gradient) is None:
                continue
            if kind := _fault(values):
                return [Ending(kind, layer, seed, backward=quantity == "gradient")]
            scaled = Scaled(values).balanced()
            if quantity == "output":
                sheet.add(layer, partial(_statistics, call), scaled, scaled if call.z is None else Scaled(call.z).balanced())
            else:
                sheet.add(layer, gradient_statistics, scaled)
            if layer in shown:
                histograms.append(bin_values(quantity, layer, [Scaled(scaled.values[0], scaled.powers()[0])], bins))
        return []

    endings = walk("output", range(len(calls))) or walk("gradient", range(len(calls) - 1, -1, -1))
    return sheet.columns(), sorted(histograms, key=lambda each: (each.quantity == "gradient", each.layer)), endings


def observe(
    model: Any, inputs: Any, watch: Any, gradients: bool, shown: Callable[[int], tuple[int, ...]], bins: int, seed: int
) -> Observation:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ActlabError(f"probe takes a torch.nn.Module that isn't scripted, found {type(model).__name__}")
    names, notes = _watched(model, watch), []
    try:
        calls = _record(model, inputs, names, gradients, seed, torch.float64) if names else []
    except (RuntimeError, TypeError):  # the model insists on its own dtype; any other fault shows again
        calls = []
        notes.append("The model doesn't run in float64, so it was measured in its own precision.")
    if notes:
        calls = _record(model, inputs, names, gradients, seed, None)
    if not calls:
        some = [name for name, module in model.named_modules() if name and next(module.children(), None) is None][:2]
        raise ActlabError(
            "the model called no activation module (a function such as F.relu can't be seen). Name the modules "
            f"whose outputs to measure, as in probe(model, x, watch={some}) or watch=nn.Linear."
        )
    entering = next(_tensors(torch.tensor(inputs) if isinstance(inputs, np.ndarray) else inputs), None)
    x = np.zeros((1, 1, 1)) if entering is None else _rows(entering)
    if not np.isfinite(x).all():
        raise ActlabError("the inputs hold NaN or infinity")
    with np.errstate(all="ignore"):
        columns, histograms, endings = _measure(calls, shown(len(calls)), bins, seed)
        histograms.insert(0, bin_values("input", None, [Scaled(x[0])], bins))
        input_var = float(x.var())
    return Observation(
        [call.name for call in calls],
        [call.kind for call in calls],
        [call.h.shape[-1] for call in calls],
        calls[-1].h.shape[-2],
        input_var,
        columns,
        tuple(histograms[entering is None :]),
        tuple(endings),
        tuple(notes),
    )
