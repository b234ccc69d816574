"""The estimate of a run's memory, against what it truly takes."""

import tracemalloc

import pytest
from random_blocks import random_block_config

import actlab
from actlab.config.builder import Builder
from actlab.config.model import load_config
from actlab.simulation import heap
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
        {"block": "h + linear(act(linear(h, 50000)))", "depth": 20, "width": 8, "batch": 16, "gradients": False},
        {"block": "h + linear(linear(h, 10**5) * linear(h, 10**5))", "depth": 2, "init": "orthogonal", "batch": 1},
        {"width": [32, 64, 64, 32] * 25, "seeds": 8},
    ],
    ids=["dropout in a wide branch", "a deep stack of wide branches", "padded orthogonal maps", "changing widths"],
)
def test_the_estimate_is_within_twice_the_peak(estimate_and_peak, keys):
    estimate, peak = estimate_and_peak({"activations": "tanh", "seeds": 1, **keys})
    assert peak <= estimate < 2 * peak


def test_dropout_in_a_branch_too_wide_for_memory_is_refused():
    with pytest.raises(actlab.ActlabError, match="GiB of memory"):
        actlab.compare("tanh", block=WIDE_DROPOUT.format(4_000_000), depth=2, width=128)
