"""Cutting a run into tasks that keep every core busy and fit in memory. No number depends on the cut."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from actlab.errors import ActlabError
from actlab.network.graph import Graph
from actlab.network.stack import Stack
from actlab.network.steps.attention import Attention
from actlab.simulation.footprint import Footprint, footprint, largest
from actlab.simulation.free_memory import free_memory
from actlab.simulation.propagation import Request, Task
from actlab.simulation.weights import choose_engine, is_implicit
from actlab.simulation.workers import can_fork, core_count
from actlab.statistics.layers import GATHERED

MAX_MEMORY = 8 * 2**30
_HELPER = 2**27  # bytes for a helper process: 50 MB of interpreter and libraries, and copies of its task
_TABLES = 200  # bytes for one row of a table
_STEP = 2**15  # numbers in one layer's array, over a task's seeds: enough to hide Python, and still cached
_MATRICES = 2**18  # the same for a dense layer's matrices
_TAPE = 2**23  # numbers that a task's backward pass keeps before it turns to recomputing
_SHARE_OF_FREE = 0.25  # of the free memory, that a run may fill with longer tapes where recomputing is dear
POINT_MEMORY = 2**28  # bytes in its place for a batch of a sweep's points, since many of those run at once
_SECONDS_TO_KEEP = 1.1e-8  # what a number on a long tape costs, as measured in a virtual machine: mostly page faults
_CHECKPOINTS = 2**22  # numbers that its checkpoints may take, even if fewer would do
_GROUP = 2**26  # numbers that the stacks of one task may hold between them
_BLOCKS_AT_ONCE = 3 * 2**28  # bytes that the tasks of written blocks take between them, beyond the first two
_POOLED = 2**18  # values that a histogram pools, from the first seeds
WORTH_A_PROCESS = 0.4  # seconds of work, for one that must start afresh
_FREES_THE_INTERPRETER = 2**17  # numbers in one operation
_MOST_SEEDS, _MOST_STACKS = 256, 32  # in one task

# What a task holds beside its stacks' footprints, as counts of numbers.
_STATISTICS = 12  # that are measured at each layer
_CHECKPOINT_OVERHEAD, _TAPE_OVERHEAD = 30, 40  # Python's own objects, for one checkpoint and for one step on the tape
_WAITING = 3 * GATHERED  # the small layers of one stack that wait to be measured together
_MEASURING = 8 * GATHERED  # the copies that are made of them then


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]
    workers: int
    processes: bool
    task_bytes: int  # the most that one task needs


@dataclass(frozen=True)
class Cut:
    """A group's tasks, and the bytes that one of them needs."""

    tasks: list[Task]
    task_bytes: int
    layer_bytes: int  # for one more layer on its tape
    wanted_layers: int  # how many more it would save time to keep

    def within(self, room: int) -> "Cut":
        """Return the cut with tapes as long as is of use, where a task may take `room` bytes."""
        more = min(self.wanted_layers, max(0, room - self.task_bytes) // self.layer_bytes)
        tasks = [replace(task, kept=task.kept + more) for task in self.tasks]
        return Cut(tasks, self.task_bytes + more * self.layer_bytes, self.layer_bytes, self.wanted_layers - more)


@dataclass(frozen=True)
class Group:
    """Stacks that share their draws, and one seed's sizes: its largest batch, and a layer's matrices."""

    stacks: list[Stack]
    engine: str
    step: int
    matrix: int
    inner: int  # the numbers that a written block's steps hold between them
    footprint: Footprint


def pooled_seeds(stack: Stack, request: Request) -> range:
    """The seeds whose values go into the histograms."""
    room = min(_POOLED, 16 * _POOLED // max(1, len(request.at_layers)))
    return request.seeds[: max(1, room // (request.batch * stack.tokens * max(stack.fans))) if request.at_layers else 0]


def is_portable(stack: Stack) -> bool:
    """Whether another process can be sent the stack cheaply, and will run the same code."""
    rows = stack.inputs.rows
    return stack.activation.source is not None and (rows is None or rows.nbytes < 2**24)


def is_worth_helpers(seconds: float) -> bool:
    return seconds > WORTH_A_PROCESS / (3 if can_fork() else 1)


def split(items: Sequence, parts: int) -> list:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def inner_numbers(graph: Graph, rows: int) -> int:
    """How many numbers a layer's steps give for one network, with attention's scores and weights."""
    scores = sum(4 * op.heads * op.tokens for _, op in graph.find(Attention))
    return rows * (sum(step.width for step in graph.steps) + scores)


def _sizes(stack: Stack, engine: str, rows: int) -> tuple[int, int, int]:
    graphs = stack.distinct_graphs
    formed = (
        sum(each.fan_in * each.fan_out for each in graph.linears if not is_implicit(each, engine, rows))
        for graph in graphs
    )
    inner = max(inner_numbers(graph, rows) for graph in graphs) if stack.block else 0
    return rows * stack.widest, max(formed), inner


def group_stacks(stacks: Sequence[Stack], request: Request) -> list[Group]:
    alike: dict[tuple[str, tuple[int, int, int], object], list[Stack]] = {}
    for stack in stacks:
        engine = choose_engine(stack, request.batch, request.engine)
        shape = frozenset(each.identity for each in stack.linears), stack.fans, stack.tokens
        alike.setdefault((engine, _sizes(stack, engine, request.batch * stack.tokens), shape), []).append(stack)
    return [
        Group(members, engine, *sizes, largest(footprint(stack, engine, request) for stack in members))
        for (engine, sizes, _), members in alike.items()
    ]


def _layer_seconds(group: Group, request: Request, seeds: int, stacks: int) -> float:
    """One core's time for a forward pass through one layer, to within a factor of a few."""
    numbers, rows = max(group.step, group.inner), request.batch * group.stacks[0].tokens
    per_seed = group.matrix * 2e-9 + stacks * (numbers * 8e-9 + group.matrix * rows * 4e-11)
    if any(linear.law == "orthogonal" for linear in group.stacks[0].linears):
        per_seed += group.matrix**1.5 * 2e-10
    return seeds * per_seed + stacks * 2.5e-5 * (4 if group.inner else 1)


def rough_seconds(group: Group, request: Request) -> float:
    per_layer = _layer_seconds(group, request, len(request.seeds), len(group.stacks))
    return group.stacks[0].depth * per_layer * (3.5 if request.gradients else 1)


def _segment(depth: int, per_layer: int, checkpoint: int) -> int:
    """Return how many layers the backward pass recomputes at a time. If that is all of them, it recomputes none."""
    if per_layer * depth <= _TAPE:
        return depth
    segment = math.isqrt(depth * checkpoint // per_layer)  # as much in checkpoints as on the tape is the least memory
    segment = min(segment, math.ceil(depth * checkpoint / _CHECKPOINTS))  # a shorter one stays in the cache
    return min(max(1, segment), depth)


def _share_out(group: Group, request: Request, workers: int) -> tuple[int, int]:
    """Return into how many parts the group's seeds are cut, and into how many its stacks."""
    stacks, seeds, depth = len(group.stacks), len(request.seeds), group.stacks[0].depth
    most_seeds = max(1, min(_STEP // group.step, _MATRICES // max(group.matrix, 1), _MOST_SEEDS))
    seed_parts = math.ceil(seeds / most_seeds)
    if seed_parts > 1 or group.matrix > 8 * group.step or stacks < 2 * workers:  # else the stacks are better shared out
        seed_parts = min(seeds, workers * math.ceil(seed_parts / workers))

    size = group.footprint
    shown = 2 * len(request.at_layers) * size.output  # a shown layer's output and gradient
    tape = math.isqrt(depth) * (size.output + size.taped_values) if request.gradients else 0
    per_network = size.carried + shown + tape + _STATISTICS * depth
    most_stacks = max(1, min(_GROUP // (math.ceil(seeds / seed_parts) * per_network), _MOST_STACKS))
    return seed_parts, min(stacks, max(math.ceil(stacks / most_stacks), workers // seed_parts))


def _cut(group: Group, request: Request, workers: int) -> Cut:
    """Return the group's tasks, with the shortest tapes. The sizes in here are counts of numbers."""
    stacks, size, seeds, depth = group.stacks, group.footprint, request.seeds, group.stacks[0].depth
    seed_parts, stack_parts = _share_out(group, request, workers)
    task_seeds, task_stacks = math.ceil(len(seeds) / seed_parts), math.ceil(len(stacks) / stack_parts)

    steps = max(len(graph.steps) for graph in stacks[0].distinct_graphs)
    checkpoint = task_stacks * (task_seeds * size.output + _CHECKPOINT_OVERHEAD)
    taped_layer = task_seeds * (size.taped_draws + task_stacks * size.taped_values)
    taped_layer += task_stacks * steps * _TAPE_OVERHEAD
    working = task_seeds * (size.working + task_stacks * size.carried) + task_stacks * _WAITING + _MEASURING
    segment = _segment(depth, taped_layer, checkpoint) if request.gradients else depth
    tape = (segment if request.gradients else 1) * taped_layer + math.ceil((depth - segment) / segment) * checkpoint
    is_dear = _layer_seconds(group, request, task_seeds, task_stacks) > _SECONDS_TO_KEEP * taped_layer
    pooled = pooled_seeds(stacks[0], request)
    whole = Task(**vars(request), stacks=(), kept=segment, segment=segment, sampled_seeds=pooled)
    tasks = [
        replace(whole, stacks=tuple(part), seeds=chunk, engine=group.engine)
        for part in split(stacks, stack_parts)
        for chunk in split(seeds, seed_parts)
    ]
    samples = task_stacks * len(pooled) * size.output * (1 + 2 * len(request.at_layers))  # for the histograms
    return Cut(tasks, 8 * (working + tape + samples), 8 * taped_layer, depth - segment if is_dear else 0)


def room_for(fixed: int, each: int, advice: str, processes: bool = False) -> int:
    """How many tasks of `each` bytes fit beside `fixed` bytes. Refuses a run where not one does.

    With `processes`, each task but the first needs a helper too.
    """
    if fixed + each > MAX_MEMORY:
        raise ActlabError(
            f"this run needs about {(fixed + each) / 2**30:,.0f} GiB of memory, over the limit of "
            f"{MAX_MEMORY // 2**30} GiB. Lower {advice}."
        )
    return 1 + (MAX_MEMORY - fixed - each) // max(each + processes * _HELPER, 1)


def room_for_points(stacks: Sequence[Stack], request: Request) -> int:
    """How many of a sweep's points may run at once. Their tables aren't kept, so only one's must fit."""
    sizes = []
    for group in group_stacks(stacks, request):
        cut = _cut(replace(group, stacks=group.stacks[:1]), request, 1).within(POINT_MEMORY)
        sizes.append(cut.task_bytes + _TABLES * len(request.seeds) * group.stacks[0].depth)
    return room_for(0, max(sizes), "width, batch, seeds or depth", all(map(is_portable, stacks)))


def _with_longer_tapes(cuts: list[Cut], at_once: int, fixed: int, memory: int | None) -> list[Cut]:
    """Share `memory`, less the `fixed` bytes, among the tasks that run at once."""
    if not any(cut.wanted_layers for cut in cuts):
        return cuts
    if memory is None:
        memory = int(_SHARE_OF_FREE * free_memory())
    return [cut.within((min(memory, MAX_MEMORY) - fixed) // at_once) for cut in cuts]


def plan(stacks: Sequence[Stack], request: Request, workers: int, memory: int | None = None) -> Plan:
    """Cut a run into tasks, or refuse one that can't fit.

    Where that saves redoing the forward pass, the run grows to `memory` bytes: by default, a share of what is free.
    """
    tables = _TABLES * len(request.seeds) * sum(stack.depth for stack in stacks)
    tables += _TABLES * len(stacks) * len(request.at_layers) * request.bins
    room_for(tables, 0, "seeds, depth or bins")
    groups = group_stacks(stacks, request)
    threads = all(max(group.step, group.matrix) >= _FREES_THE_INTERPRETER for group in groups)
    long = is_worth_helpers(sum(rough_seconds(group, request) for group in groups))
    workers = core_count(workers) if threads or long else 1
    cuts = [_cut(group, request, workers) for group in groups]
    processes = long and any(group.step < _FREES_THE_INTERPRETER for group in groups) and all(map(is_portable, stacks))
    task_bytes = max(cut.task_bytes for cut in cuts)
    advice = "width, batch or tokens" if any(stack.tokens > 1 for stack in stacks) else "width or batch"
    workers = min(workers, room_for(tables, task_bytes, advice, processes))
    if any(group.inner for group in groups):
        workers = min(workers, max(2, _BLOCKS_AT_ONCE // task_bytes))

    count = sum(len(cut.tasks) for cut in cuts)
    at_once = min(workers, count)
    cuts = _with_longer_tapes(cuts, at_once, tables + processes * (at_once - 1) * _HELPER, memory)
    cores = max(1, workers // count) if threads else 1
    tasks = [replace(task, cores=cores) for cut in cuts for task in cut.tasks]
    return Plan(tasks, workers, processes, max(cut.task_bytes for cut in cuts))
