"""What `monitor` adds to a training run's time and peak memory, and what a long run leaves it holding.

    python benchmarks/monitor_cost.py [peers | memory | long]

The times include the first batch's probe. `peers` needs torch-audit and torchmortem. `memory` and `long` need Linux.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

import actlab


def mlp(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def transformer(width):
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2))
    return nn.Sequential(
        nn.Unflatten(1, (16, 4)), nn.Linear(4, width), *layers, nn.Flatten(), nn.Linear(16 * width, 10)
    )


# The model, its width, the batch, the steps of a run, and how many rounds of runs.
CASES = {"MLP": (mlp, 64, 32, 4000, 5), "transformer": (transformer, 128, 48, 500, 2)}


def torch_audit(model, optimiser):
    from torch_audit import autopatch

    autopatch(model, optimizer=optimiser, every_n_steps=10, reporters=[])
    return nullcontext()


def torchmortem(model, optimiser):
    from torchmortem import Autopsy

    return Autopsy(model, optimizer=optimiser)


WATCHERS = {"plain": lambda *_: nullcontext(), "actlab": lambda *_: actlab.monitor()}
PEERS = {"torch-audit, at every tenth step": torch_audit, "torchmortem": torchmortem}


def train(watcher, make, width, batch, steps):
    """Return the time of the first step, and the mean time of all."""
    torch.manual_seed(0)
    model, x = make(width), torch.randn(64, batch, 64)
    optimiser, labels = torch.optim.Adam(model.parameters(), 1e-3, fused=True), x[..., :10].argmax(2)
    start, first = time.perf_counter(), None
    with watcher(model, optimiser) as watching:
        for step in range(steps):
            optimiser.zero_grad()
            (loss := nn.functional.cross_entropy(model(x[step % 64]), labels[step % 64])).backward()
            optimiser.step()
            if watcher is torchmortem:
                watching.step(loss=loss.item())
            first = first or time.perf_counter() - start
    return first, (time.perf_counter() - start) / steps


def compare(watchers, name, *case, rounds):
    """The watchers take turns, so that they meet the same machine."""
    for watcher in watchers.values():
        train(watcher, *case[:3], 3)
    times = [{label: train(watcher, *case) for label, watcher in watchers.items()} for _ in range(rounds)]
    print(f"{name}: a step takes {1000 * statistics.median(each['plain'][1] for each in times):.2f} ms")
    for label in list(watchers)[1:]:
        ratio = statistics.median(each[label][1] / each["plain"][1] for each in times)
        first = statistics.median(each[label][0] for each in times)
        print(f"  {label}: {ratio:.3f} times as long, with {first:.2f} s for the first step", flush=True)


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(label):
    train(WATCHERS[label], transformer, 256, 128, 11)
    return megabytes("VmHWM")


def median_peak(label):
    """The allocator's luck moves one process's peak by several percent."""
    return statistics.median(
        float(subprocess.check_output([sys.executable, __file__, "peak", label])) for _ in range(5)
    )


def long_run(steps):
    with actlab.monitor() as run, tempfile.TemporaryDirectory() as folder:
        optimiser, x = torch.optim.SGD((model := nn.Linear(4, 2)).parameters(), 0.01), torch.randn(8, 4)
        for step in range(1, steps + 1):
            optimiser.zero_grad()
            nn.functional.mse_loss(model(x), x[:, :2]).backward()
            optimiser.step()
            if step in (steps // 10, steps):
                size = sum(each.stat().st_size for each in run.save(f"{folder}/run", plots=False).folder.iterdir())
                print(f"After {step:,} steps: {megabytes('VmRSS'):.1f} MB in memory, {size / 1024:.0f} kB on disk")


match sys.argv[1:]:
    case ["peak", label]:
        print(peak(label))
    case ["memory"]:
        plain, ours = map(median_peak, WATCHERS)
        print(f"Peak memory: {ours / plain:.3f} times {plain:.0f} MB")
    case ["long"]:
        long_run(1_000_000)
    case other:
        for name, (*case, rounds) in CASES.items():
            if other == ["peers"]:
                compare(WATCHERS | PEERS, name, *case[:3], case[3] // 4, rounds=1)
            else:
                compare(WATCHERS, name, *case, rounds=rounds)
