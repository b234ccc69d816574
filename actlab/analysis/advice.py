"""The next command to try for a stack in trouble, ready to paste."""

import os
import re
import shlex
from dataclasses import fields, replace

import numpy as np

from actlab.config.entries import Entry, show_value
from actlab.config.keys import StackKeys
from actlab.config.model import BUILT_IN_DATA
from actlab.network.activations import Activation
from actlab.network.callables import name_of
from actlab.network.properties import is_homogeneous, is_saturated
from actlab.network.stack import Stack

_WEIGHT_KEYS = ("init", "gain", "bias_mean", "bias_std")


def flat_by_design(activation: Activation) -> float:
    """The share of entries that are saturated when all is well: half for ReLU, none for tanh."""
    if not activation.elementwise:
        return 0.0
    with np.errstate(all="ignore"):
        near, far = (is_saturated(activation, np.linspace(-reach, reach, 100)).mean() for reach in (1, 1000))
    return float(max(near, far if far < 0.6 else 0))


def _relative(path: str) -> str:
    try:
        return path if path in BUILT_IN_DATA else os.path.relpath(path)
    except ValueError:  # on another drive
        return path


def flags_for(keys: StackKeys) -> list[str]:
    """The flags that give these keys."""
    words = []
    for each in fields(keys):
        value = getattr(keys, each.name)
        if value == each.default or (each.name == "depth" and isinstance(keys.width, tuple)):
            continue
        if each.name == "params":
            words += [word for name, number in value.items() for word in ("--param", f"{name}={number!r}")]
        else:
            text = _relative(value) if each.name == "data" else show_value(value)
            words += [
                f"--{each.name.replace('_', '-')}",
                f"[{text}]" if isinstance(value, tuple) and len(value) < 3 else text,
            ]
    return words


def command(verb: str, stacks: list[str], keys: StackKeys) -> str:
    # Brackets keep a formula that opens with a minus from being read as a flag.
    names = [re.sub(r"^-[^:]*", r"(\g<0>)", stack) for stack in stacks]
    return shlex.join(["actlab", verb, *names, *flags_for(keys)])


def next_command(entry: Entry, keys: StackKeys, stack: Stack, undefined: bool, needs_skips: bool) -> str:
    """The same architecture with better weights; or, where weights can't help, with skips."""
    name, activation = entry.activation, stack.activation
    if not isinstance(name, str):
        return f"actlab.tune({name_of(name)}, depth={stack.depth}, width={max(stack.widths)})"
    if undefined:
        return command("show", [name], StackKeys(params=keys.params))
    fresh = replace(keys, **{key: getattr(StackKeys, key) for key in _WEIGHT_KEYS})
    if needs_skips or not activation.elementwise:
        return command("compare", [name], replace(fresh, residual=round(stack.depth**-0.5, 3), norm="layer"))
    kept = stack.amplification(stack.depth - 1)
    rectifier = is_homogeneous(activation) and abs(activation.slope(np.array([-1.0, 1.0])) ** 2 @ (1, 1) - 1) < 0.01
    he_would_help = rectifier and keys.norm == "none" and not keys.residual and abs(kept**2 - 2) > 0.02
    return command("compare", [f"{name}:{init}" for init in (("he", "tuned") if he_would_help else ("tuned",))], fresh)
