"""Time whole processes: actlab beside the NumPy, PyTorch and JAX scripts of peers.py.

    python benchmarks/speed.py [--alone] [--avx2] [WORD ...]     # only the cases whose name has one of the words

Needs psutil, PyTorch and JAX. Memory is the peak, summed over actlab's processes. A peer with many
seeds is timed on fewer and scaled, start-up apart; its figure is then marked with ~.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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


FORWARD = "--batch 1 --no-gradients"
CASES = [
    Case("both passes, the defaults", "", 8, 40, peer_seeds=1),
    Case("forward, batch 1, 1 seed", FORWARD, 1, 16),
    Case("the same, with figures", FORWARD, 1, 7, figures=True),
    Case("forward, batch 1, 100 seeds", FORWARD, 100, 350, peer_seeds=1),
    Case("forward, batch 1, uniform weights", f"{FORWARD} --init xavier_uniform", 8, 6, peer_seeds=2),
    Case("tanh, 50 x 4096, batch 16, 2 seeds", "--depth 50 --width 4096 --batch 16", 2, 40, "tanh", peer_seeds=1),
    Case("forward, depth 100, batch 1000, 4 seeds", "--depth 100 --batch 1000 --no-gradients", 4, 1.7),
    Case("tanh, depth 400, batch 1000, 1 seed", "--depth 400 --batch 1000", 1, stacks="tanh"),
    Case("50,000 x 16, 1 seed", "--depth 50000 --width 16", 1),
    Case("orthogonal, depth 100", "--depth 100 --init orthogonal", 8, peer_seeds=1),
    Case("width 2", "--width 2", 8),
    Case("width 32, batch 256", "--width 32 --batch 256", 8),
    Case("10 x 16, 1 seed", "--depth 10 --width 16", 1),
]
AVX2 = {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # XLA's library of matrix products picks its own instructions, so it is left only the reductions.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=LIBRARY_FUSION_TYPE_REDUCE",
}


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
    return min([first, *(timed(command)[0] for _ in range(5 if first < 1 else 2 if first < 4 else 1))])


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
    parser.add_argument("--avx2", action="store_true", help="switch AVX-512 off in every library")
    given = parser.parse_args()
    os.environ.update(AVX2 if given.avx2 else {})
    print("| Work | actlab | Memory | Fastest peer | Ratio | Target | Peer shares draws | PyTorch in float32 |")
    print("|---" * 8 + "|")
    for case in CASES:
        if any(word in case.name for word in given.words):
            print("|", " | ".join(row(case, given.alone)), "|", flush=True)
    if any(word in "train" for word in given.words) and not given.alone:
        print("|", " | ".join(training_row()), "|")
