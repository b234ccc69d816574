"""Every seed of every stack: plan the tasks, run them, and join what they measured."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from actlab.network.properties import flat_by_design
from actlab.network.stack import Stack
from actlab.network.steps.attention import Attention
from actlab.records.columns import SITE_COLUMNS
from actlab.records.measurement import Layout, Measurement, Progress, Steps
from actlab.scaled import Scaled
from actlab.simulation.propagation import Outcome, Request, Task, propagate
from actlab.simulation.tasks import plan
from actlab.simulation.workers import ALL_CORES, Tick, run_tasks
from actlab.statistics.histograms import bin_values
from actlab.statistics.sensitivity import profile_of

T = TypeVar("T")

_LONG_PREDICTION = 20_000  # layers, over all stacks


def _attention_sites(stack: Stack) -> dict[int, str]:
    """Where a layer has one attention, that step is the site of a finding about it."""
    found = {graph: graph.find(Attention) for graph in stack.distinct_graphs}
    sites = {graph: graph.steps[each[0][0]].site for graph, each in found.items() if len(each) == 1}
    layers = enumerate(stack.graphs if sites else ())
    return {layer: f"layer {layer}, {sites[graph]}" for layer, graph in layers if graph in sites}


def _layout(stack: Stack, batch: int) -> Layout:
    activations = [each[2] for graph in stack.distinct_graphs if (each := graph.measured_activation)]
    return Layout(
        batch,
        np.array(stack.widths) * stack.tokens,
        max(map(flat_by_design, activations), default=0.0),
        has_skips=stack.has_skips,
        has_batch_norm=stack.has_batch_norm,
        has_noise=stack.has_noise,
        has_zero_weights=any(not linear.std for linear in stack.linears),
        attention_sites=_attention_sites(stack),
    )


def _inner_steps(stack: Stack, outcomes: list[Outcome]) -> Steps | None:
    """Those of the layers that every task reached."""
    layers = [layer for layer in outcomes[0].steps if all(layer in each.steps for each in outcomes)]
    if not layers:
        return None
    places = [(layer, step.site) for layer in layers for step in stack.graphs[layer].steps]
    columns = {}
    for name in SITE_COLUMNS:
        parts = [Scaled.concatenate([each.steps[layer][name][:, 1:] for layer in layers], axis=1) for each in outcomes]
        (columns[name],) = Scaled.concatenate(parts).quantiles(0.5)
    return Steps(tuple(layer for layer, _ in places), tuple(site for _, site in places), columns)


def _join(stack: Stack, task: Task, outcomes: list[Outcome], request: Request) -> Measurement:
    columns = {name: Scaled.concatenate([each.columns[name] for each in outcomes]) for name in outcomes[0].columns}
    profile = profile_of(columns, stack.inputs.features * stack.tokens, _layout(stack, task.batch))
    breakdowns = tuple(breakdown for each in outcomes for breakdown in each.breakdowns)
    histograms = []
    for quantity, layer in sorted(outcomes[0].samples, key=lambda key: (key[0] == "gradient", key[1] or 0)):
        samples = [sample for each in outcomes for sample in each.samples.get((quantity, layer), ())]
        if samples and not any(breakdown.hides(quantity, layer) for breakdown in breakdowns):
            histograms.append(bin_values(quantity, layer, samples, request.bins))
    steps = _inner_steps(stack, outcomes)
    stuck = np.concatenate([each.stuck for each in outcomes])
    return Measurement(task.engine, request.seeds, profile, tuple(histograms), breakdowns, steps=steps, stuck=stuck)


def _steps(task: Task) -> int:
    depth = task.stacks[0].depth
    return len(task.stacks) * len(task.seeds) * (3 * depth - task.kept if task.gradients else depth)


def _ignoring_ticks(function: Callable[[Stack], T], stack: Stack, tick: Tick) -> T:
    return function(stack)


def simulate_and_predict(
    predict: Callable[[Stack], T] | None,
    stacks: Sequence[Stack],
    request: Request,
    workers: int,
    progress: Progress | None,
    memory: int | None = None,
) -> tuple[list[Measurement], list[T]]:
    """Each stack's measurement, and `predict(stack)`, which is left to the workers that finish first."""
    cut = plan(stacks, request, workers, memory)
    jobs: list[Any] = [partial(propagate, task) for task in cut.tasks]
    jobs += [partial(_ignoring_ticks, predict, stack) for stack in stacks] if predict else []
    count, total = min(cut.workers, len(cut.tasks)), sum(map(_steps, cut.tasks))
    is_long = predict is not None and sum(stack.depth for stack in stacks) > _LONG_PREDICTION
    if is_long and cut.processes and workers == ALL_CORES and count == len(cut.tasks):
        count += 1  # the tasks will end together, and a long prediction that began only then would leave cores idle
    results: Iterator[Any] = run_tasks(operator.call, jobs, count, cut.processes, total, progress)
    waiting: dict[Stack, list[Outcome]] = {}
    measured = {}
    for task, outcomes in zip(cut.tasks, results, strict=False):
        for stack, outcome in zip(task.stacks, outcomes, strict=True):
            waiting.setdefault(stack, []).append(outcome)
            if task.seeds[-1] == request.seeds[-1]:
                measured[stack] = _join(stack, task, waiting.pop(stack), request)
    return [measured[stack] for stack in stacks], list(results)


def simulate(
    stacks: Sequence[Stack],
    request: Request,
    workers: int = 1,
    progress: Progress | None = None,
    memory: int | None = None,
) -> list[Measurement]:
    return simulate_and_predict(None, stacks, request, workers, progress, memory)[0]
