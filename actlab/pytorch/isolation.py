"""Running a model so that it, its gradients and every random state are afterwards as they were."""

import copy
import random
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn


def accelerators(model: Any) -> list[Any]:
    devices = {each.device for each in (*model.parameters(), *model.buffers())}
    return sorted((device for device in devices if device.type != "cpu"), key=str)


def random_states(devices: list[Any]) -> list[Any]:
    return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]


def _set_random_states(devices: list[Any], states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    for device, state in zip(devices, states[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded(seed: int, devices: list[Any]) -> Iterator[None]:
    """Seed Python, NumPy, and PyTorch on the CPU and these devices alone; then put each back."""
    with ExitStack() as restore:
        restore.callback(_set_random_states, devices, random_states(devices))
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        generators = [torch.Generator(device).manual_seed(seed) for device in ("cpu", *devices)]
        _set_random_states(devices, [each.get_state() for each in generators])
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


@dataclass
class StandIns:
    """Leaves that take the parameters' places. They share the parameters' memory, but have their own gradients."""

    by_name: dict[str, Any] = field(default_factory=dict)
    by_original: dict[int, Any] = field(default_factory=dict)
    _backups: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def add(self, name: str, original: Any, values: Any) -> Any:
        stand_in = nn.Parameter(values.detach(), original.requires_grad)
        vars(stand_in).update(vars(original))
        self.by_name[name] = self.by_original[id(original)] = stand_in
        return stand_in

    def back_up(self, name: str) -> None:
        """Call before the model writes to this parameter's memory."""
        if name not in self._backups:
            memory = self.by_name[name].detach()
            self._backups[name] = memory, memory.clone()

    def restore(self) -> None:
        for memory, values in self._backups.values():
            memory.copy_(values)


def converted(tensor: Any, dtype: Any) -> Any:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


@contextmanager
def _own_attributes(module: Any) -> Iterator[None]:
    """Copy the module's containers, hooks and all, and afterwards put every attribute back."""
    attributes = vars(module)
    before = dict(attributes)
    generators = {each: each.get_state() for each in before.values() if type(each) is torch.Generator}
    attributes.update(
        {key: each.copy() for key, each in before.items() if type(each) in (dict, OrderedDict, list, set)}
    )
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)
        for generator, state in generators.items():
            generator.set_state(state)


@contextmanager
def isolated(model: Any, values: Mapping[str, Any], dtype: Any = None) -> Iterator[StandIns]:
    """Give the model stand-ins for its parameters, with `values` for some, and copies of its buffers.

    torch.func.functional_call would leave a module that is registered twice holding the stand-ins.
    """
    with ExitStack() as scope:
        for context in (torch.inference_mode(False), torch.enable_grad()):
            scope.enter_context(context)
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        stand_ins = StandIns()
        scope.callback(stand_ins.restore)
        for name, parameter in model.named_parameters():
            given = values.get(name, parameter)
            stand_ins.add(name, parameter, converted(given.clone() if given.is_inference() else given.detach(), dtype))
        buffers = {id(each): converted(each.detach().clone(), dtype) for each in model.buffers()}
        for module in list(model.modules()):
            scope.enter_context(_own_attributes(module))
            for kind, replacements in (("_parameters", stand_ins.by_original), ("_buffers", buffers)):
                held = vars(module)[kind]
                held.update({name: replacements.get(id(each)) for name, each in held.items()})
        yield stand_ins


def is_lazy(model: Any) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def copy_to_materialize(model: Any) -> Any:
    """A lazy model makes its parameters in its first pass, so that must be a copy's."""
    lazy = {
        id(each): type(each)(device=each.device, dtype=each.dtype)
        for each in model.buffers()
        if nn.parameter.is_lazy(each)
    }
    return copy.deepcopy(model, lazy)


def with_gradient_path(tensor: Any) -> Any:
    """The same values, made to carry a gradient though nothing before them is trained."""
    if tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    return tensor.detach().requires_grad_().clone()
