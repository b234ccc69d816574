"""The copy of a model that is run in its place, so that nothing can happen to the original."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actlab.pytorch.containers import map_tensors, tensors_in
from actlab.pytorch.editing import named_parameters
from actlab.pytorch.object_graph import Copier, tensors_within
from actlab.pytorch.process_state import run_eagerly
from actlab.pytorch.shared_memory import SharedMemory
from actlab.traces.graph import reach


def converted(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def first_parameter(model: nn.Module) -> Any:
    """Return the tensor that gives its format and device to inputs that have none of their own."""
    return next((each for each in model.parameters() if each.is_floating_point()), torch.zeros(()))


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Tensor) -> Tensor:
    """Return the whole of a tensor that is spread over processes, which must all ask for it."""
    return tensor.detach().full_tensor() if is_distributed(tensor) else tensor


def leaves_behind(ends: list[Tensor]) -> list[Any]:
    """Return the tensors at which a backward pass from these would leave a gradient."""
    steps = reach(
        filter(None, (each.grad_fn for each in ends)),
        lambda step: {earlier for earlier, _ in step.next_functions if earlier is not None},
    )
    return [step.variable for step in steps if hasattr(step, "variable")]


def backward_within(ends: list[Tensor], weights: list[Tensor] | None, is_ours: Callable[[Tensor], bool]) -> None:
    """Run a backward pass that stops at the edge of the copy, so that any graph of the user's survives."""
    leaves = leaves_behind(ends)
    if ours := list(filter(is_ours, leaves)):
        # Reentrant checkpointing refuses `inputs`, so they are named only where they must be.
        torch.autograd.backward(ends, weights, inputs=ours if len(ours) < len(leaves) else None)


class StandIns:
    """The tensors that take the place of the user's. They read the same memory, but have their own gradients."""

    def __init__(self, shares: bool) -> None:
        self.memory = SharedMemory(shares)
        self.parameters: dict[str, Tensor] = {}  # by name
        self.writes: dict[str, int] = {}  # for each original parameter
        self._by_identity: dict[int, tuple[Any, Any]] = {}  # each tensor, held so that its id lasts, and its stand-in

    def get(self, tensor: Tensor) -> Tensor | None:
        """Return the stand-in of a user's tensor, or None if it has none. A stand-in is its own."""
        return self._by_identity.get(id(tensor), (None, None))[1]

    def put(self, original: Tensor, stand_in: Tensor) -> Tensor:
        self._by_identity[id(original)] = original, stand_in
        self._by_identity[id(stand_in)] = stand_in, stand_in
        return stand_in

    def of(self, original: Tensor, change: Callable[[Any], Any] = lambda values: values) -> Tensor:
        """Return the tensor's stand-in. If it has none yet, make one, with `change` applied to its values."""
        if (known := self.get(original)) is not None:
            return known
        if nn.parameter.is_lazy(original):
            return self.put(original, type(original)(original.requires_grad, original.device, original.dtype))
        self.memory.guard(original)
        stand_in = change(self.memory.lend(gathered(original)))
        if isinstance(original, nn.Parameter):
            stand_in = nn.Parameter(stand_in, original.requires_grad)
        elif original.requires_grad:  # gradients end here, and never enter a graph of the user's
            stand_in = stand_in.requires_grad_() if original.is_leaf else self.with_gradient_path(stand_in)
        vars(stand_in).update({} if is_distributed(original) else vars(original))
        self.memory.follow(stand_in)
        return self.put(original, stand_in)

    def with_gradient_path(self, tensor: Tensor) -> Tensor:
        """Return the same values, made to carry a gradient though nothing before them is trained."""
        if tensor.requires_grad or not torch.is_grad_enabled():
            return tensor
        leaf = tensor.detach().requires_grad_()
        return self.put(leaf, leaf).clone()


def _buffer_values(given: Any, dtype: torch.dtype | None, own: Tensor) -> Any:
    """Return a buffer's values in memory of their own, since most buffers are written to at every pass."""
    return converted((own if given is None else given).clone(), dtype)


class ModelCopy:
    """A model, its inputs, its loss and any optimiser, none of which can reach the user's own.

    It is made inside `seeded`. `values` replace those of some parameters or buffers. `dtype` replaces their format,
    and that of the inputs. Unless it `shares` the original's memory, it has its own from the start.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        loss: Any,
        values: Mapping[str, Tensor],
        dtype: torch.dtype | None = None,
        shares: bool = True,
        optimiser: Any = None,
    ) -> None:
        self.stand_ins = stand_ins = StandIns(shares)
        for name, parameter in named_parameters(model).items():
            new_values = partial(self._parameter_values, values.get(name), dtype)
            stand_ins.parameters[name] = stand_ins.of(parameter, new_values)
            is_counted = not (nn.parameter.is_lazy(parameter) or parameter.is_inference())
            stand_ins.writes[name] = parameter._version if is_counted else 0
        for name, buffer in model.named_buffers():
            stand_ins.of(buffer, partial(_buffer_values, values.get(name), dtype))
        to_input = partial(self._input, first_parameter(model), dtype)
        inputs = map_tensors(inputs, to_input)
        self.input_tensors = list(tensors_in(inputs))
        in_objects = [each for each in tensors_within(inputs) if stand_ins.get(each) is None]
        self.input_tensors += [stand_ins.put(each, to_input(each)) for each in in_objects]
        self.counterpart = Copier([model, inputs, optimiser], [loss], stand_ins.of)
        self.model, self.inputs, self.loss = map(self.counterpart, (model, inputs, loss))
        self.optimiser = self.counterpart(optimiser)
        run_eagerly()
        if shares:
            stand_ins.memory.install()

    def _parameter_values(self, given: Any, dtype: torch.dtype | None, own: Tensor) -> Any:
        if given is None:
            return converted(own, dtype)
        self.stand_ins.memory.guard(given)  # a later pass may need them too
        return converted(self.stand_ins.memory.lend(given), dtype)

    def _input(self, like: Tensor, dtype: torch.dtype | None, value: Any) -> Any:
        """Return a copy of an input, which the model may change. An array takes the parameters' format and device."""
        if isinstance(value, np.ndarray):
            value = converted(torch.tensor(value, device=like.device), like.dtype)
        tensor = converted(gathered(value).detach().clone(), dtype)
        if value.requires_grad:
            tensor = tensor.requires_grad_() if value.is_leaf else self.stand_ins.with_gradient_path(tensor)
        # A loss that differentiates by an input must name the very tensor that the model is given.
        may_be_named = value.requires_grad and self.stand_ins.get(value) is None
        return self.stand_ins.put(value if may_be_named else tensor, tensor)
