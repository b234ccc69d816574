"""The estimate of a run's memory, against what it truly takes."""

import sys
import tracemalloc

import pytest
from random_blocks import random_block_config

import actlab
from actlab.config.builder import Builder
from actlab.config.model import load_config
from actlab.simulation import free_memory, heap, tasks
from actlab.simulation.propagation import propagate
from actlab.simulation.tasks import plan
from actlab.stacks.preparation import request_of

WIDE_DROPOUT = "h + linear(dropout(act(linear(h, {})), 0.1))"


def planned(keys, workers=1, **more):
    config = load_config(keys)
    return plan(Builder(config).stacks(), request_of(config), workers, **more)


@pytest.fixture
def estimate_and_peak(monkeypatch):
    """A function from a config's keys to the bytes that its last task is said to need, and to those that it takes."""
    monkeypatch.setattr(heap, "_BLOCKS", 1)  # the reserve is never written to, so it takes no memory

    def measure(keys, **more):
        cut = planned(keys, **more)
        tracemalloc.start()
        try:
            propagate(cut.tasks[-1], lambda amount: None)
            return cut.task_bytes, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


def test_the_estimate_covers_the_peak_of_random_blocks_and_is_near_it(estimate_and_peak):
    found = {seed: estimate_and_peak(random_block_config(seed)) for seed in range(30)}
    assert [seed for seed, (estimate, peak) in found.items() if estimate < peak] == []
    large = sorted(estimate / peak for estimate, peak in found.values() if peak > 20e6)
    assert len(large) >= 10 and large[len(large) // 2] < 1.75


@pytest.mark.parametrize(
    "keys",
    [
        {"block": WIDE_DROPOUT.format(10_000), "depth": 2, "width": 128},
        {"block": "h + linear(linear(h, 10**5) * linear(h, 10**5))", "depth": 2, "init": "orthogonal", "batch": 1},
        {"width": [32, 64, 64, 32] * 25, "seeds": 8},
    ],
    ids=["dropout in a wide branch", "padded orthogonal maps", "changing widths"],
)
def test_the_estimate_is_within_twice_the_peak(estimate_and_peak, keys):
    estimate, peak = estimate_and_peak({"activations": "tanh", "seeds": 1, **keys})
    assert peak <= estimate < 2 * peak


def test_wide_branches_dont_pile_up_while_they_wait_to_be_measured(estimate_and_peak):
    keys = {"activations": "tanh", "block": "h + linear(act(linear(h, 20000)))", "width": 8, "gradients": False}
    shallow, deep = (estimate_and_peak({**keys, "depth": depth, "seeds": 1})[1] for depth in (2, 30))
    assert deep < 1.2 * shallow


def test_dropout_in_a_branch_too_wide_for_memory_is_refused():
    with pytest.raises(actlab.ActlabError, match="GiB of memory"):
        actlab.compare("tanh", block=WIDE_DROPOUT.format(4_000_000), depth=2, width=128)


LARGE_BATCH = {"activations": "tanh", "depth": 1000, "width": 500, "batch": 1000}


@pytest.mark.parametrize(("seeds", "workers"), [(1, 2), (8, 1), (8, 4)])
@pytest.mark.parametrize("free", [12 * 2**30, 2**40])
def test_the_tasks_that_run_at_once_share_a_quarter_of_the_free_memory(monkeypatch, free, seeds, workers):
    monkeypatch.setattr(tasks, "free_memory", lambda: free)
    cut, allowed = planned({**LARGE_BATCH, "seeds": seeds}, workers), min(free / 4, tasks.MAX_MEMORY)
    assert 0.9 * allowed < min(seeds, workers) * cut.task_bytes <= allowed


def test_a_run_that_gains_nothing_from_more_memory_takes_none():
    keys = {"activations": ["sigmoid", "tanh"]}
    assert planned(keys, memory=2**40).task_bytes == planned(keys, memory=0).task_bytes


def test_no_number_depends_on_the_free_memory(monkeypatch):
    keys = {"activations": "tanh", "depth": 24, "width": 200, "batch": 400, "seeds": 1, "init": "orthogonal"}
    monkeypatch.setattr(tasks, "_TAPE", 0)
    least, most = (planned(keys, memory=memory).task_bytes for memory in (0, 2**40))
    kept, layers = [], []
    for free in (0, 2 * (least + most), 2**40):
        monkeypatch.setattr(tasks, "free_memory", lambda free=free: free)
        kept.append(planned(keys).tasks[0].kept)
        layers.append(actlab.run(keys, workers=1).layers)
    assert kept[0] < kept[1] < kept[2] == 24
    assert layers[0] == layers[1] == layers[2]


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 5000, "memory.current": 2000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/memory.current": 2000, "job/step/memory.max": "max"}),
        ("1:cpu:/\n4:memory:/docker/a1", {"memory/memory.limit_in_bytes": 5000, "memory/memory.usage_in_bytes": 2000}),
    ],
    ids=["a container", "a step in a batch job", "version 1"],
)
def test_free_memory_is_within_a_control_groups_limit(tmp_path, monkeypatch, membership, files):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(free_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    assert free_memory.free_memory() == 3000
