"""Cutting a run into tasks that keep every core busy and fit in memory. No number depends on the cut."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from actlab.errors import ActlabError
from actlab.network.stack import Stack
from actlab.simulation.propagation import Task
from actlab.simulation.weights import choose_engine

MAX_MEMORY = 8 * 2**30
_STEP = 2**16  # numbers in one layer's array, over a task's seeds: enough to hide Python, and still cached
_MATRICES = 2**18  # the same for a dense layer's matrices
_TAPE = 2**23  # numbers that a task's backward pass keeps before it turns to recomputing
_GROUP = 2**25  # numbers that the stacks of one task may hold between them
_POOLED = 2**18  # values that a histogram pools, from the first seeds
_WORTH_A_THREAD = 2**12  # under this many numbers a step, threads only fight over the interpreter


@dataclass(frozen=True)
class Request:
    """What to measure of each stack."""

    batch: int
    seeds: range
    gradients: bool = True
    engine: str = "auto"
    at_layers: tuple[int, ...] = ()
    bins: int = 40
    nudge: int = 0


def pooled_seeds(stack: Stack, request: Request) -> range:
    """The seeds whose values go into the histograms."""
    room = min(_POOLED, 16 * _POOLED // max(1, len(request.at_layers)))
    return request.seeds[: max(1, room // (request.batch * max(stack.fans))) if request.at_layers else 0]


def _split(items: Sequence, parts: int) -> list:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def _plan_group(stacks: list[Stack], engine: str, request: Request, workers: int) -> tuple[list[Task], int, bool]:
    """Tasks for stacks that share draws, the bytes that one needs, and whether threads would help."""
    first, seeds = stacks[0], request.seeds
    step = request.batch * max(first.fans)
    matrix = max(a * b for a, b in first.shapes)
    if engine == "implicit" and first.initializer.distribution == "normal":
        matrix = 0
    elif engine == "implicit":
        matrix = max((a * b for a, b in first.shapes if 2 * request.batch > max(a, b)), default=0)
    threaded = max(step, matrix // 8) * len(seeds) >= _WORTH_A_THREAD * 2 or max(step, matrix // 8) >= 2**15
    workers = workers if threaded else 1

    together = max(1, min(_STEP // step, _MATRICES // max(matrix, 1), 256))
    chunks = min(len(seeds), workers * math.ceil(len(seeds) / together / workers))
    together = math.ceil(len(seeds) / chunks)
    root = math.isqrt(first.depth) + 1
    held = (3 * root if request.gradients else 0) + 6 + 2 * len(request.at_layers)
    sharing = max(1, min(_GROUP // (together * (step * held + 12 * first.depth)), 32))
    groups = min(len(stacks), max(math.ceil(len(stacks) / sharing), workers // chunks))
    sharing = math.ceil(len(stacks) / groups)

    per_layer = together * (sharing * (3 * step + 150) + (matrix or step))
    segment = first.depth
    if request.gradients and per_layer * first.depth > _TAPE:
        # As many numbers in checkpoints as on the tape: the least memory, and the most of it cached.
        segment = max(1, math.isqrt(first.depth * together * sharing * step // per_layer))
    numbers = together * (sharing * step * 10 + 4 * matrix)
    if request.gradients:
        numbers += segment * per_layer + first.depth // segment * together * sharing * step
    shown, pooled = frozenset(request.at_layers), pooled_seeds(first, request)
    tasks = [
        Task(tuple(group), engine, chunk, request.batch, request.gradients, segment, shown, pooled, request.nudge)
        for group in _split(stacks, groups)
        for chunk in _split(seeds, chunks)
    ]
    samples = sharing * len(pooled) * step * (1 + 2 * len(shown))
    return tasks, 8 * (numbers + samples), threaded


def plan(stacks: Sequence[Stack], request: Request, workers: int) -> tuple[list[Task], int]:
    """The tasks, and how many to run at once. Refuses a run that can't fit in memory."""
    groups: dict[tuple[object, ...], list[Stack]] = {}
    for stack in stacks:
        engine = choose_engine(stack, request.batch, request.engine)
        groups.setdefault((engine, stack.initializer.distribution, stack.fans), []).append(stack)
    plans = [_plan_group(group, str(key[0]), request, workers) for key, group in groups.items()]
    tables = 200 * len(request.seeds) * sum(stack.depth for stack in stacks)
    largest = max(size for _, size, _ in plans)
    if tables + largest > MAX_MEMORY:
        raise ActlabError(
            f"this run needs about {(tables + largest) / 2**30:,.0f} GiB of memory, over the limit of "
            f"{MAX_MEMORY // 2**30} GiB. Lower {'seeds or depth' if tables > largest else 'width or batch'}."
        )
    at_once = min(workers, (MAX_MEMORY - tables) // largest) if any(threaded for *_, threaded in plans) else 1
    return [task for tasks, _, _ in plans for task in tasks], at_once
