"""Time whole processes: actlab beside the NumPy, PyTorch and JAX scripts of peers.py.

    python benchmarks/speed.py [--alone] [WORD ...]     # only the cases whose name has one of the words

Needs psutil, PyTorch and JAX. Memory is the peak, summed over actlab's processes. A peer with many
seeds is timed on fewer and scaled, start-up apart; its figure is then marked with ~.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

ACTLAB = [sys.executable, "-m", "actlab"]
PEER = [sys.executable, str(Path(__file__).with_name("peers.py"))]
LIBRARIES = ("numpy", "torch", "jax")


@dataclass(frozen=True)
class Case:
    name: str
    flags: str
    seeds: int
    target: float = 1
    stacks: str = "sigmoid,tanh"
    figures: bool = False
    peer_seeds: int | None = None


CASES = [
    Case("forward, batch 1, 1 seed", "--batch 1 --no-gradients", 1, 10),
    Case("the same, with figures", "--batch 1 --no-gradients", 1, 3, figures=True),
    Case("forward, batch 1, 100 seeds", "--batch 1 --no-gradients", 100, 150, peer_seeds=1),
    Case(
        "forward, xavier_uniform, batch 1, 8 seeds",
        "--batch 1 --no-gradients --init xavier_uniform",
        8,
        4,
        peer_seeds=2,
    ),
    Case("forward, depth 100, batch 1000, 4 seeds", "--depth 100 --batch 1000 --no-gradients", 4, 1.2),
    Case("both passes, the defaults", "", 8, 20, peer_seeds=1),
    Case(
        "both, tanh, depth 50, width 4096, batch 16, 2 seeds",
        "--depth 50 --width 4096 --batch 16",
        2,
        40,
        "tanh",
        peer_seeds=1,
    ),
    Case("both, tanh, batch 1000, 1 seed", "--batch 1000", 1, stacks="tanh"),
    Case("both, orthogonal, depth 100", "--depth 100 --init orthogonal", 8, peer_seeds=1),
    Case("both, width 2", "--width 2", 8),
    Case("both, width 32, batch 256", "--width 32 --batch 256", 8),
    Case("both, depth 100,000, width 16, 1 seed", "--depth 100000 --width 16", 1),
    Case("both, depth 10, width 16, 1 seed", "--depth 10 --width 16", 1),
]


def timed(command, watch_memory=False):
    """Seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([*command, "--out", f"{folder}/out"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.02)
        errors = process.communicate()[1]
        assert process.returncode == 0, errors.decode()
        return time.perf_counter() - start, peak / 1e6


def best(command):
    first = timed(command)[0]
    return min([first, *(timed(command)[0] for _ in range(4 if first < 1 else 1 if first < 3 else 0))])


def fastest_peer(case, libraries, *more):
    seeds, found = case.peer_seeds or case.seeds, {}
    for library in libraries:
        command = [
            *PEER,
            library,
            *case.flags.split(),
            "--activations",
            case.stacks,
            *["--figures"] * case.figures,
            *more,
        ]
        seconds = best([*command, "--seeds", str(seeds)])
        if seeds < case.seeds:
            start_up = timed([*command, "--seeds", "1", "--depth", "1"])[0]
            seconds = start_up + (seconds - start_up) * case.seeds / seeds
        found[library] = seconds
    return min(found.items(), key=lambda item: item[1])


def row(case, alone):
    command = [
        *ACTLAB,
        "compare",
        case.stacks,
        *case.flags.split(),
        "--seeds",
        str(case.seeds),
        *["--no-plots"] * (not case.figures),
    ]
    ours, memory = best(command), timed(command, watch_memory=True)[1]
    cells, mark = [case.name, f"{ours:.2f} s", f"{memory:.0f} MB"], "~" * bool(case.peer_seeds)
    if not alone:
        library, seconds = fastest_peer(case, LIBRARIES)
        shared = fastest_peer(case, [library], "--share")[1] if "," in case.stacks else seconds
        single = fastest_peer(case, ["torch"], "--float32")[1]
        cells += [f"{library} {mark}{seconds:.3g} s", f"**{seconds / ours:.3g}x**", f"{case.target:g}x"]
        cells += [f"{shared / ours:.3g}x", f"{single / ours:.3g}x"]
    return cells


def bare_products():
    """Two stacks, four seeds and a hundred layers, on all of BLAS's threads."""
    inputs, matrix, out = np.ones((1000, 500)), np.ones((500, 500)), np.empty((1000, 500))
    return timeit.timeit(lambda: np.matmul(inputs, matrix, out), number=800)


def training_row():
    ours = best([*ACTLAB, "train", "sigmoid", "tanh", "relu:he", "--no-plots"])
    pictured = best([*ACTLAB, "train", "sigmoid", "tanh", "relu:he"])
    double, single = (best([*PEER, "torch", "--train", *more]) for more in ([], ["--float32"]))
    ratios = f"**{double / ours:.3g}x** ({double / pictured:.3g}x with figures)"
    return [
        "train sigmoid tanh relu:he",
        f"{ours:.2f} s",
        "",
        f"torch {double:.3g} s",
        ratios,
        "2x",
        "",
        f"{single / ours:.3g}x",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--alone", action="store_true", help="time actlab only")
    given = parser.parse_args()
    print("| Work | actlab | Memory | Fastest peer | Ratio | Target | Peer shares draws | PyTorch in float32 |")
    print("|---" * 8 + "|")
    for case in CASES:
        if any(word in case.name for word in given.words):
            print("|", " | ".join(row(case, given.alone)), "|", flush=True)
    if any(word in "products" for word in given.words):
        print(f"The bare matrix products of the case with batch 1000 and 4 seeds take {bare_products():.2f} s.")
    if any(word in "train" for word in given.words) and not given.alone:
        print("|", " | ".join(training_row()), "|")
