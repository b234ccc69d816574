"""What becomes of the gradients between one step and the next, as one parameter's gradient shows it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actlab.pytorch.loops.weights import local, samples

_FIRST_STEPS = 20
_LISTED, _SMALL = 256, 2**14  # numbers: a gradient that costs nothing to read


class Ledger:
    """Its witness is an early, small parameter, which a NaN in the backward pass is sure to reach."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self.witness: Tensor | None = None
        self.losses: list[float | Tensor | None] = []  # of the passes whose gradients wait for a step
        self.is_carried = False  # whether the gradient still holds what the last step used
        self.has_dropped = False  # whether a gradient has been zeroed since the last step, with no use made of it
        self.is_suspected = False  # whether one ever was, so that each pass is searched for another use
        self.was_stale = False  # whether the last step used a gradient that the one before had used
        self.served_an_optimiser = False  # whether another optimiser has stepped while the gradient waited
        self._zeroes_in_place, self._steps = False, 0
        self._has_values = True  # whether the waiting gradient is known not to have been zero
        self._state: tuple[int, int] | None = None
        self.was_used = False  # whether the waiting gradient served another optimiser, or an input
        self._values: np.ndarray | None = None  # the witness's, where they are compared

    @property
    def is_on_the_cpu(self) -> bool:
        return self.witness is None or self.witness.is_cpu

    def _gradient_state(self) -> tuple[int, int] | None:
        """Return the gradient's identity and its count of writes, which can be read without waiting for a device."""
        gradient = getattr(self.witness, "grad", None)
        return None if gradient is None else (id(gradient), gradient._version)

    def is_zero(self) -> bool:
        gradient = getattr(self.witness, "grad", None)
        return gradient is None or (not gradient.is_sparse and not local(gradient).any())

    def _choose_witness(self) -> None:
        given = [each for each in self._parameters() if each.grad is not None]
        given[:2] = sorted(given[:2], key=Tensor.numel)  # a layer's bias before its weights
        # A bias before batch norm has a gradient of zero, so it can't show whether that was zeroed.
        small = (
            each for each in given if each.numel() <= _SMALL and not each.grad.is_sparse and local(each.grad).any()
        )
        self.witness = next(small, min(given, key=Tensor.numel, default=None))

    def remember_values(self) -> None:
        self._values = samples([self.witness])

    def has_moved(self) -> bool:
        """Return whether the witness has changed since its values were remembered."""
        return self._values is not None and not np.array_equal(self._values, samples([self.witness]), equal_nan=True)

    def was_cleared(self) -> bool:
        """Return whether a gradient that was waiting, or that a step had used, has been zeroed."""
        if not (self.losses or self.is_carried):
            return False
        if (state := self._gradient_state()) is None:
            return True
        if state != self._state and not self.losses:
            self._zeroes_in_place = True
            return True
        if not self.is_on_the_cpu:
            return self._zeroes_in_place and state != self._state and self.is_zero()
        return (not self.losses or self._has_values) and self.is_zero()

    def note_clearing(self) -> None:
        if self.was_cleared():
            self.has_dropped |= bool(self.losses) and not (self.was_used or self.has_moved())
            self.is_suspected |= self.has_dropped
            self.losses, self.is_carried = [], False

    def before_backward(self) -> None:
        if (state := self._gradient_state()) is None and not self.losses:  # as after any zero_grad()
            self.is_carried = False
        else:
            self.note_clearing()
        self._state = state

    def after_backward(self, loss: float | Tensor | None) -> bool:
        """Return whether the pass reached these parameters."""
        if self.witness is None:
            self._choose_witness()
        state = self._gradient_state()
        is_reached, self._state = state is not None and state != self._state, state
        if is_reached:
            # A write through `.data` isn't counted, so only the values show it. They may also be zero from the start.
            is_careful = self.is_suspected or self._steps < _FIRST_STEPS or self._zeroes_in_place
            self._has_values = is_careful and self.is_on_the_cpu and not self.is_zero()
            self.was_used, self.served_an_optimiser, self._values = False, False, None
            self.losses.append(loss)
        return is_reached

    def has_other_gradients(self) -> bool:
        """Return whether there are gradients that the witness knows nothing of, and if so, choose another."""
        self._choose_witness()
        return self.witness is not None and not self.is_zero()

    def is_finite(self) -> bool:
        gradient: Any = getattr(self.witness, "grad", None)
        if type(gradient) is Tensor and gradient.ndim == 1 and gradient.numel() <= _LISTED:  # quicker than an operator
            return math.isfinite(sum(gradient.tolist()))
        return gradient is None or math.isfinite(local(gradient).sum(dtype=torch.float64).item())

    def after_step(self) -> None:
        self._steps += 1
        self.was_stale = self.is_carried and bool(self.losses)
        self._state, self._values = self._gradient_state(), None
        self.losses, self.is_carried, self.has_dropped = [], self._state is not None, False
