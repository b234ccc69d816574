"""Gaussian noise that a model adds to something it learns, as a VAE does to its code."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from actlab.pytorch.containers import has_values, tensors_in
from actlab.pytorch.process_state import FunctionMode
from actlab.traces import functions

_ALIGNED = 0.9  # the cosine between a mean and its gradient, which is 1 under a KL term, and less under a policy's loss
_DRAWS = ("randn", "randn_like", "normal")
_SCALING = functions.PRODUCTS | functions.MOVES
_ADDING = functions.SUMS | {"addcmul"}


class ScaledNoise(FunctionMode):
    """Multiplies every Gaussian draw by a factor."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if functions.name_of(function) in _DRAWS:
            result.data.mul_(self._factor)
        return result


class _Codes(FunctionMode):
    """Finds each learned value that noise is added to, and has it and the sum keep their gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Tensor, Tensor]] = []
        self._noise: dict[int, Tensor] = {}  # each is held, so that its id lasts

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, result = functions.name_of(function), function(*args, **(kwargs or {}))
        has_noise = any(id(each) in self._noise for each in tensors_in(args))
        if name in _DRAWS or (has_noise and name in _SCALING):
            self._noise[id(result)] = result
        elif has_noise and name in _ADDING:
            signal = next((each for each in tensors_in(args) if id(each) not in self._noise), None)
            if signal is not None and signal.grad_fn and signal.ndim and has_values(signal):
                signal.retain_grad()
                result.retain_grad()
                self.found.append((signal, result))
        return result


def _price(mean: Any, sample: Any) -> float:
    """The gradient that reaches the mean without passing the sample is the penalty's: a KL term's weight times it."""
    from_the_penalty = (mean.grad - sample.grad.sum_to_size(mean.shape)).float()
    values = mean.detach().float()
    pull = float((from_the_penalty * values).sum())
    is_a_kl_term = pull > _ALIGNED * float(from_the_penalty.norm() * values.norm())
    return len(mean) * pull / float(values.square().sum()) if is_a_kl_term else 0


def price_of_a_nat(run_both_passes: Callable[[], Any]) -> float | None:
    """Return what the loss charges for one nat in every sample's code, or None if the model has no noisy code."""
    with _Codes() as codes:
        run_both_passes()
    used = [(mean, sample) for mean, sample in codes.found if mean.grad is not None and sample.grad is not None]
    return min((_price(*each) for each in used), default=None)
