"""Calls that are made in another way than they were written."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np

from actlab.pytorch.call_attributes import Call
from actlab.traces import functions

_ALTERATION = 10  # a factor and a shift, under which even a term with a small weight moves the loss


@cache
def _body_of(function: FunctionType) -> FunctionType:
    """Return one of PyTorch's Python functions without its first step, which hands the whole call to the tracer."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    body = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def _chosen_branch(condition: Any, if_true: Callable, if_false: Callable, operands: Any = ()) -> Any:
    return (if_true if condition else if_false)(*operands)


def opened(call: Call) -> Callable[[], Any] | None:
    """Return the call as steps that the tracer can see, if it holds whole layers."""
    if call.name == functions.MULTI_HEAD:
        return partial(_body_of(call.function), *call.args, **call.keywords)
    return partial(_chosen_branch, *call.args, **call.keywords) if call.name == "cond" else None


def with_other_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function such as `item` or `tolist`, made to hand out other numbers than the tensor holds."""

    def altered(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        if isinstance(result, list):
            return ((np.array(result) + 1) * _ALTERATION).tolist()
        changed = (result + 1) * _ALTERATION
        return np.asarray(changed) if isinstance(result, np.ndarray) else changed

    return altered


def differentiable(call: Call) -> Call:
    """Return a recurrent layer in eval() mode as one that trains without dropout, as cuDNN's backward pass needs."""
    if call.name not in functions.RECURRENT:
        return call
    dropout = 5 if isinstance(call.args[3], bool) else 6  # packed sequences come with their lengths
    is_training = call.args[dropout + 1]
    return call if is_training else replace(call, args=(*call.args[:dropout], 0.0, True, *call.args[dropout + 2 :]))
