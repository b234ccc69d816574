"""Hearing of each model's call, backward pass and optimiser step in the process.

Nothing is put on the user's own objects, so they can be copied, saved and compiled as ever. Compiled code passes
straight through. The private names that keep the compiler away from the listener are kept to this file.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

F = TypeVar("F", bound=Callable[..., Any])


class Listener(Protocol):
    is_deaf: bool  # as it is inside a model's call, so that inner modules cost next to nothing

    def around_call(self, run: Callable, module: nn.Module, args: tuple, keywords: dict[str, Any]) -> Any: ...
    def around_backward(self, run: Callable, args: tuple, keywords: dict[str, Any]) -> Any: ...
    def around_scaled_step(self, run: Callable, args: tuple, keywords: dict[str, Any]) -> Any: ...
    def on_scale(self, scaler: Any, loss: Any) -> None: ...
    def before_step(self, optimiser: Any, args: tuple, keywords: dict[str, Any]) -> Any: ...
    def after_step(self, optimiser: Any) -> None: ...


def never_compiled(function: F) -> F:
    """Keep the compiler from starting on this function. What the function calls may still be compiled."""
    if hasattr(eval_frame, "skip_code"):  # until PyTorch 2.6
        eval_frame.skip_code(function.__code__)
    else:
        actions = eval_frame._FrameAction
        eval_frame.set_code_exec_strategy(
            function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        )
    return function


@never_compiled
def uncompiled(work: Callable[..., Any], *args: Any) -> Any:
    """Do the work with the compiler off, for all that it calls too."""
    compiler = eval_frame.set_eval_frame(None)
    try:
        return work(*args)
    finally:
        if compiler is not None:
            eval_frame.set_eval_frame(compiler)


def install(listener: Listener) -> Callable[[], None]:
    """Start to listen, and return the function that stops it."""
    scaler_class = torch.amp.GradScaler
    module_call, run_backward = nn.Module.__call__, torch.autograd.backward
    scale_loss, scaled_step = scaler_class.scale, scaler_class.step

    def call(module: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() or listener.is_deaf:
            return module_call(module, *args, **keywords)
        return listener.around_call(module_call, module, args, keywords)

    def backward(*args: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return run_backward(*args, **keywords)
        return listener.around_backward(run_backward, args, keywords)

    def scale(scaler: Any, outputs: Tensor) -> Any:
        if not is_dynamo_compiling():
            listener.on_scale(scaler, outputs)
        return scale_loss(scaler, outputs)

    def step(scaler: Any, optimizer: Any, *args: Any, **keywords: Any) -> Any:
        return listener.around_scaled_step(scaled_step, (scaler, optimizer, *args), keywords)

    def before_step(optimiser: Any, args: tuple, keywords: dict[str, Any]) -> Any:
        return None if is_dynamo_compiling() else listener.before_step(optimiser, args, keywords)

    def after_step(optimiser: Any, args: tuple, keywords: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            listener.after_step(optimiser)

    patches: list[tuple[Any, str, Any, Any]] = [
        (nn.Module, "__call__", module_call, call),
        (torch.autograd, "backward", run_backward, backward),
        (scaler_class, "scale", scale_loss, scale),
        (scaler_class, "step", scaled_step, step),
    ]
    for owner, name, _, ours in patches:
        setattr(owner, name, never_compiled(ours))
    hooks = [
        register_optimizer_step_pre_hook(never_compiled(before_step)),
        register_optimizer_step_post_hook(never_compiled(after_step)),
    ]

    def uninstall() -> None:
        for hook in hooks:
            hook.remove()
        for owner, name, original, ours in patches:
            if getattr(owner, name) is ours:  # else other code has wrapped it since, and still calls it
                setattr(owner, name, original)

    return uninstall
