"""Remarks that go beside a verdict: settings with no effect, and where a narrower float or the theory gives out."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from actlab.config.keys import BATCH_NORM_BATCH, StackKeys
from actlab.decimals import format_number
from actlab.network.stack import Stack
from actlab.network.steps.arithmetic import Activate
from actlab.network.steps.attention import Attention
from actlab.records.measurement import Columns

# The smallest normal number and the largest number of each format.
_FORMATS = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 3.3895e38), "float32": (2.0**-126, 3.4028e38)}


def leaves_range(layers: Columns) -> dict[str, dict[str, int | None]]:
    """For each format, the first layer whose typical output, and gradient, is outside its normal numbers."""
    size = np.fmax(layers["var"].log10() / 2, layers["mean"].log10())
    gradient = layers["grad_var"].log10() / 2
    found = {}
    for name, ends in _FORMATS.items():
        low, high = np.log10(ends)
        forward, backward = (
            np.flatnonzero(np.isfinite(log) & ((log < low) | (log > high))) for log in (size, gradient)
        )
        found[name] = {
            "output": int(forward[0]) if forward.size else None,
            "gradient": int(backward[-1]) if backward.size else None,
        }
    return found


@np.errstate(invalid="ignore")
def theory_notes(layers: Columns, widths: Sequence[int], seeds: int) -> list[str]:
    """Say where the measured variance differs from the infinite-width one, if it does."""
    gap = np.abs(layers["var"].log10() - layers["theory_var"].log10())
    (known,) = np.nonzero(np.isfinite(gap))
    if not known.size or gap[known[-1]] < math.log10(2):
        return []
    last = int(known[-1])
    last_close = np.max(known[gap[known] < math.log10(2)], initial=-1)
    ratio = sum(1 / width for width in widths[: last + 1])
    predicted, measured = (format_number(layers[column].number(last)) for column in ("theory_var", "var"))
    return [
        f"The theory predicts a variance of {predicted} at layer {last}, but "
        f"{'the median seed' if seeds > 1 else 'this seed'} has {measured}. They differ by over 2 times from layer "
        f"{known[known > last_close][0]}. The theory takes layers to be infinitely wide, and here the depth is "
        f"{ratio:.2g} times the width."
    ]


def weight_factor(stack: Stack) -> float | None:
    """Return what each layer's weights multiply a gradient's size by, if only the activation acts on it besides."""
    last, linears = stack.last, stack.graphs[-1].linears
    if stack.block or not stack.is_uniform or stack.has_skips or stack.has_noise or last.norm != "none":
        return None
    is_square = len(set(stack.widths)) == 1 and stack.activation.elementwise
    return float(linears[0].amplification) if is_square and 0 < linears[0].amplification < math.inf else None


def layers_with_skips(stack: Stack) -> str | None:
    """Where a list of widths keeps `residual` from some layers, how many it reaches: '1 of 4 layers'."""
    if not stack.settings.residual or len(set(stack.widths)) == 1:
        return None
    count = sum(fan_in == fan_out for fan_in, fan_out in itertools.pairwise(stack.fans))
    return f"{count:,} of {stack.depth:,} layers"


def idle_keys(stack: Stack) -> dict[str, str]:
    """Each key that is set and has no effect, with the reason."""
    settings, idle = stack.settings, {}
    if settings.residual and all(fan_in != fan_out for fan_in, fan_out in stack.shapes):
        idle["residual"] = "only a layer that keeps its width gets a skip, and none does"
    if settings.branch_scale != 1 and not stack.has_skips:
        idle["branch_scale"] = "no layer adds a branch to a skip"
    if stack.block and not stack.linears:
        given = {"gain": settings.gain != 1, "bias_mean": settings.bias_mean, "bias_std": settings.bias_std}
        idle |= {key: "the block has no linear map" for key, is_set in given.items() if is_set}
    if stack.block and stack.linears and not stack.block.uses_the_stacks_init and settings.init != StackKeys.init:
        idle["init"] = "every linear map in the block has its own"
    return idle


def setting_notes(stack: Stack, batch: int) -> list[str]:
    """What the stack does that its keys don't say, and what they say that it doesn't do."""
    idle = idle_keys(stack)
    notes = [f"{key} has no effect: {reason}." for key, reason in idle.items()]
    if "residual" not in idle and (reached := layers_with_skips(stack)):
        notes.append(f"residual has no effect where a layer changes the width, so there is a skip in only {reached}.")
    graphs = stack.distinct_graphs if stack.block else ()
    if graphs and not any(op.is_the_stacks for graph in graphs for _, op in graph.find(Activate)):
        notes.append("the stack's activation has no effect: the block never calls act.")
    if stack.block:
        own = (step.name for step in stack.block.statements if step.name not in stack.block.names)
        hidden = [name for name in own if name in stack.settings.params]
        notes += [f"params: {name} doesn't reach the block, which sets that name itself." for name in hidden]
    if stack.tokens == 1 and any(graph.find(Attention) for graph in graphs):
        notes.append("with one token, attention only passes v on, and q and k have no effect.")
    if stack.has_batch_norm and batch * stack.tokens < BATCH_NORM_BATCH / 2:
        notes.append("batch norm amplifies gradients more in a small batch. Set --batch to the size you train with.")
    if stack.maps_inputs:
        notes.append(
            f"a plain linear map, which keeps the variance, first takes the {stack.inputs.features:,} input "
            f"features to the block's width of {stack.widths[0]:,}."
        )
    return notes
