"""Running a user's code under a seed, so that the process is afterwards as it was, however the code ends.

A `with` block isn't enough, since an interrupt can arrive inside its own entry or exit. So the state is recorded
before the work and put back after it. PyTorch has no public way to read its modes or the compiler's stance, and its
private names for them are kept to this file.
"""

import ctypes
import platform
import random
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")

_TURN = threading.RLock()  # random states belong to the whole process, so threads take turns
_SAVING_HOOKS: list[Any] = []  # those that are on, which PyTorch can't be asked for


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class FunctionMode(TorchFunctionMode):
    """A mode that sees each call of a PyTorch function inside its `with` block."""

    @property
    def is_on(self) -> bool:
        return self in _get_current_function_mode_stack()

    def __exit__(self, *error: object) -> None:
        """An interrupt may find the mode already taken off, and PyTorch would then raise an error in its place."""
        modes = _get_current_function_mode_stack()
        if self in modes:
            del modes[-1 - modes[::-1].index(self)]
            _set_function_modes(modes)


class OperatorMode(TorchDispatchMode):
    """A mode that sees each of PyTorch's operators, with its schema, and carries it out in `run`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while the mode is on, and importing the compiler would take seconds."""
        return False

    def run(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not torch._C._len_torch_function_stack():
            return self.run(operator, args, kwargs or {})
        modes = _get_current_function_mode_stack()
        _set_function_modes([])  # they have seen the call already, if they were meant to
        try:
            return self.run(operator, args, kwargs or {})
        finally:
            _set_function_modes(modes)

    def install(self) -> None:
        """Put the mode on, until the enclosing `seeded` returns."""
        torch._C._push_on_torch_dispatch_stack(self)


def _pop_operator_mode() -> Any:
    mode = torch._C._get_dispatch_stack_at(torch._C._len_torch_dispatch_stack() - 1)  # PyTorch 2.6 frees it too soon
    torch._C._pop_torch_dispatch_stack(None)
    return mode


def unobserved(work: Callable[..., T], *args: Any) -> T:
    """Do some measuring of actlab's own with its operator mode taken off, which spares the mode's cost."""
    count = torch._C._len_torch_dispatch_stack()
    if not (count and isinstance(torch._C._get_dispatch_stack_at(count - 1), OperatorMode)):
        return work(*args)
    mode = _pop_operator_mode()
    try:
        return work(*args)
    finally:
        mode.install()


def has_foreign_modes() -> bool:
    """Return whether other code is watching PyTorch's operators, as selective checkpointing does."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not all(isinstance(each, OperatorMode) for each in modes)


is_running_a_copy: Callable[[], bool] = _TURN._is_owned  # type: ignore[attr-defined]  # in `seeded`, in this thread


def is_transforming() -> bool:
    """Return whether vmap or another transform of torch.func is running, whose tensors can't be read."""
    return torch._C._are_functorch_transforms_active()


def all_accelerators() -> list[torch.device]:
    """Return every device that code which has yet to run may draw random numbers on."""
    if not torch.accelerator.is_available():
        return []
    kind = torch.accelerator.current_accelerator().type
    return [torch.device(kind, index) for index in range(torch.accelerator.device_count())]


def accelerators(model: nn.Module) -> list[Any]:
    devices = {each.device for each in (*model.parameters(), *model.buffers())}
    return sorted((device for device in devices if device.type != "cpu"), key=str)


def random_states(devices: list[torch.device]) -> list[Any]:
    return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]


def _set_random_states(devices: list[torch.device], states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for device, state in zip(devices, states[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)


def _compiler() -> Any:
    """Return the compiler's module, or None if it isn't loaded, in which case nothing is compiled."""
    return sys.modules.get("torch._dynamo.eval_frame")


def run_eagerly() -> None:
    """Make compiled code run as it was written, until the enclosing `seeded` returns."""
    if _compiler():
        torch.compiler.set_stance("force_eager")


def _refuse_to_unpack(nothing: None) -> Tensor:
    raise RuntimeError("this pass kept no values for a backward pass")


def save_no_tensors() -> None:
    """Have autograd build its graph but keep no values for a backward pass, until the enclosing `seeded` returns."""
    _SAVING_HOOKS.append(hooks := torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_to_unpack))
    hooks.__enter__()


def trim_heap() -> None:
    """Give the pages that a pass has freed back to the system, since glibc would keep them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _record_state(devices: list[torch.device]) -> Callable[[], None]:
    """Return a function that puts the process back as it is now."""
    torch_random, numpy_random, python_random = random_states(devices), np.random.get_state(), random.getstate()
    function_modes, operator_modes = _get_current_function_mode_stack(), torch._C._len_torch_dispatch_stack()
    has_gradients, stance = torch.is_grad_enabled(), _compiler() and _compiler()._stance
    autocast = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", *(each.type for each in devices))}
    saving_hooks = len(_SAVING_HOOKS)

    def restore() -> None:
        while len(_SAVING_HOOKS) > saving_hooks:
            with suppress(RuntimeError):  # an interrupt came before they were on, or after they were off
                _SAVING_HOOKS[-1].__exit__()
            _SAVING_HOOKS.pop()
        _set_function_modes(function_modes)
        while torch._C._len_torch_dispatch_stack() > operator_modes:
            _pop_operator_mode()
        torch.set_grad_enabled(has_gradients)
        for kind, is_enabled in autocast.items():
            torch.set_autocast_enabled(kind, is_enabled)
        if stance:
            _compiler()._stance = stance
        _set_random_states(devices, torch_random)
        np.random.set_state(numpy_random)
        random.setstate(python_random)

    return restore


def seed_torch(seed: int, devices: list[torch.device]) -> None:
    generators = [torch.Generator(device).manual_seed(seed) for device in ("cpu", *devices)]
    _set_random_states(devices, [each.get_state() for each in generators])


def _seed(seed: int, devices: list[torch.device]) -> None:
    seed_torch(seed, devices)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _finish_contexts(error: BaseException) -> None:
    """Release any context manager that the error caught half way, which would otherwise finish at some later time."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            with suppress(RuntimeError):
                frame.clear()


def seeded(work: Callable[[], T], seed: int, devices: list[torch.device]) -> T:
    """Do the work with Python, NumPy and PyTorch seeded, the last on the CPU and these devices alone."""
    with _TURN:
        restore = _record_state(devices)
        try:
            try:
                _seed(seed, devices)
                with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                    return work()
            except BaseException as error:
                _finish_contexts(error)
                raise
            finally:
                restore()
        except BaseException:  # it may have come while the state was being put back
            restore()
            raise
