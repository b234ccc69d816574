"""Running prepared stacks: simulate, predict, judge."""

from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from actlab.analysis.advice import next_step
from actlab.analysis.notes import idle_keys, layers_with_skips, theory_notes, weight_factor
from actlab.analysis.verdict import judge
from actlab.config.entries import show_value
from actlab.config.keys import StackKeys
from actlab.decimals import UNBOUNDED, format_number
from actlab.network.initializers import parse_initializer
from actlab.network.stack import Stack
from actlab.network.steps.linear import Linear
from actlab.records.stacks import StackResult
from actlab.results.assessment import describe_widths, tabulate
from actlab.simulation.blas import one_blas_thread
from actlab.simulation.ensemble import simulate_and_predict
from actlab.simulation.propagation import Request
from actlab.simulation.resources import Resources
from actlab.simulation.tasks import pooled_seeds
from actlab.stacks.preparation import Prepared, request_of
from actlab.theory import meanfield

_SHOWN_KEYS = ("gain", "bias_mean", "bias_std", "norm", "dropout", "residual", "branch_scale", "tokens")


def _weight_variance(linear: Linear) -> str:
    square = UNBOUNDED.power(UNBOUNDED.create_decimal(linear.std), 2) * linear.fan_in
    return f"{float(square):.4g}" if 1e-300 < square < 1e300 else format_number(square)


def _weight_variances(stack: Stack) -> str | None:
    """A written block has several maps in each layer, and no one figure."""
    if stack.block:
        return None
    first, last = (_weight_variance(stack.graphs[layer].linears[0]) for layer in (0, -1))
    return last if first == last else f"{first} first, {last} last"


def _describe(keys: StackKeys, stack: Stack, request: Request) -> dict[str, Any]:
    idle = idle_keys(stack)
    changed = [key for key in _SHOWN_KEYS if getattr(keys, key) != getattr(StackKeys, key) and key not in idle]
    shown = {key: show_value(getattr(keys, key)) for key in changed}
    if "residual" in shown and (reached := layers_with_skips(stack)):
        shown["residual"] += f" in {reached}"
    return {
        "formula": stack.activation.formula,
        **({"block": stack.block.text} if stack.block else {}),
        "init": keys.init if "init" in stack.settings.formulas else parse_initializer(keys.init, keys.params)[0],
        "weight_variance": _weight_variances(stack),
        "weight_factor": weight_factor(stack),
        "depth": stack.depth,
        "width": describe_widths(stack.widths),
        "blocks": shown,
        "histogram_seeds": len(pooled_seeds(stack, request)),
    }


@np.errstate(all="ignore")
def run_stacks(
    ready: Prepared, resources: Resources, histograms: bool = True, theory: bool = True
) -> list[StackResult]:
    request, results = request_of(ready.config, histograms), []
    with one_blas_thread():
        predict = meanfield.predict if theory else None
        simulated = simulate_and_predict(predict, ready.stacks, request, resources.workers, resources.progress)
        stacks = zip_longest(ready.config.entries, ready.stacks, ready.given, *simulated)
        for entry, stack, given, measured, predicted in stacks:
            result = tabulate(stack.label, measured, judge(measured, partial(next_step, given)), predicted)
            description = _describe(ready.config.keys_of(entry), stack, request)
            notes = theory_notes(result.layers, stack.widths, len(request.seeds))
            results.append(replace(result, description=description, notes=tuple(notes)))
    return results
