"""Sweeps: every point is a stack, run here or on a Dask cluster, and journalled as it finishes."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actlab.analysis.verdict import judge
from actlab.config.builder import Builder
from actlab.config.entries import Entry
from actlab.config.model import Config
from actlab.errors import located
from actlab.network.stack import Stack
from actlab.records.columns import BAND, BANDED, SWEPT
from actlab.records.tables import Row
from actlab.results.assessment import tabulate
from actlab.results.kinds import SweepResult
from actlab.simulation.ensemble import simulate
from actlab.simulation.propagation import Request
from actlab.simulation.resources import Resources
from actlab.simulation.tasks import (
    POINT_MEMORY,
    group_stacks,
    is_portable,
    is_worth_helpers,
    room_for_points,
    rough_seconds,
    split,
)
from actlab.simulation.workers import Tick, core_count, run_tasks
from actlab.stacks.cluster import run_on_cluster
from actlab.stacks.preparation import Prepared, build, request_of, tune_stacks
from actlab.storage.journal import Journal, journal_for
from actlab.theory.critical import critical_point

_BATCH_SECONDS = 0.5  # points share their draws in batches about this long; a kill loses at most one each


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]
    stacks: Sequence[Stack]
    request: Request


def run_batch(batch: Batch, tick: Tick = lambda amount: None) -> dict[int, Row]:
    """The measured columns of sweep.csv, for each point."""
    rows = {}
    measurements = simulate(batch.stacks, batch.request, 1, lambda done, total: tick(0), POINT_MEMORY)
    for index, stack, measured in zip(batch.indices, batch.stacks, measurements, strict=True):
        result = tabulate(stack.label, measured, judge(measured))
        rows[index] = {name: result.layers[name].number(layer) for name, layer in SWEPT.items()}
        rows[index] |= {"healthy": result.healthy, "finding": result.findings[0].kind if result.findings else None}
        for name in BANDED:
            low, high = result.seeds[name][:, [SWEPT[name]]].quantiles(*BAND)
            rows[index] |= {f"{name}_low": low.number(0), f"{name}_high": high.number(0)}
    return rows


def _batches(todo: dict[Stack, int], request: Request, workers: int) -> tuple[list[Batch], float]:
    batches, total = [], 0.0
    for group in group_stacks(list(todo), request):
        total += (seconds := rough_seconds(group, request))
        parts = max(math.ceil(seconds / _BATCH_SECONDS), math.ceil(len(group.stacks) / 32))
        parts = min(len(group.stacks), workers * math.ceil(parts / workers))
        batches += [Batch([todo[stack] for stack in part], part, request) for part in split(group.stacks, parts)]
    return batches, total


def _compute(todo: dict[Stack, int], request: Request, resources: Resources) -> Generator[dict[int, Row], None, None]:
    cores = core_count(resources.workers)
    batches, seconds = _batches(todo, request, cores)
    if resources.scheduler:
        yield from run_on_cluster(run_batch, batches, resources.scheduler)
    else:
        workers = min(cores, room_for_points(list(todo), request)) if is_worth_helpers(seconds) else 1
        yield from run_tasks(run_batch, batches, workers, all(map(is_portable, todo)))


@np.errstate(all="ignore")
def _critical_line(config: Config, builder: Builder, swept: Entry) -> list[list[float]]:
    """[gain, other key] along the theory's edge of chaos, for a plain stack swept over gain and one more."""
    axes = dict(config.sweep or {})
    if axes.pop("gain", None) is None or len(axes) != 1:
        return []
    ((key, values),) = axes.items()
    if not all(isinstance(value, int | float) for value in values):
        return []
    if key == "bias_std":
        values = [*values, *(min(values) + np.ptp(values) * np.linspace(0, 1, 25) ** 2).tolist()]
    line = []
    along = {key: sorted(set(values))[:: len(values) // 200 + 1], "gain": [1.0]}
    for _, point, entry in replace(config, entries=(swept,), sweep=along).points():
        stack = builder.stack(entry)
        if not stack.is_uniform:
            continue
        keys, (linear,) = stack.last, stack.graphs[-1].linears
        plain = keys.norm == "none" and not (keys.residual or keys.dropout or keys.bias_mean)
        bias_std, scale = math.sqrt(linear.bias_var), linear.amplification
        if plain and scale and (critical := critical_point(stack.activation, bias_std)) and critical.stable:
            line.append([critical.gain / scale, point[key]])
    return line


def _measure_points(ready: Prepared, journal: Journal | None, resources: Resources) -> dict[int, Row]:
    done: dict[int, Any] = journal.read() if journal else {}
    todo = {stack: index for index, stack in enumerate(ready.stacks) if index not in done}
    if resources.progress:
        resources.progress(len(done), len(ready.stacks))
    if todo:
        with closing(_compute(todo, request_of(ready.config, histograms=False), resources)) as results:
            for rows in results:
                done |= rows
                if journal:
                    journal.append(rows)
                if resources.progress:
                    resources.progress(len(done), len(ready.stacks))
    return done


def run_sweep(config: Config, resources: Resources) -> SweepResult:
    ready = tune_stacks(build(config.expanded()), resources.workers)
    fields = ready.fields(config)
    done = _measure_points(ready, journal_for(fields["fingerprint"], resources.partial), resources)
    rows = [{"stack": entry.label, **point, **done[index]} for index, (entry, point, _) in enumerate(config.points())]
    with located(config.origin):
        lines = {entry.label: _critical_line(config, ready.builder, entry) for entry in config.entries}
    critical = {label: line for label, line in lines.items() if line}
    return SweepResult(**fields, axes=dict(config.sweep or {}), rows=rows, critical=critical)
