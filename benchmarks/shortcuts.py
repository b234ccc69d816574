"""What each of the simulator's shortcuts earns: a run that it serves, timed with it and without it.

python benchmarks/shortcuts.py [WORD ...]     # only the shortcuts whose name has one of the words
"""

import subprocess
import sys
import tempfile
import time

# Each shortcut's name, the arguments of `actlab compare`, and the code that switches it off.
SHORTCUTS = [
    ("forked helpers, for a run", "sigmoid tanh --width 2 --no-plots", "workers.can_fork = tasks.can_fork = bool"),
    (
        "forked helpers, for figures",
        "sigmoid tanh --batch 1 --no-gradients --seeds 1",
        "workers.can_fork = tasks.can_fork = bool",
    ),
    (
        "merged inputs, computed once",
        "sigmoid tanh --depth 100 --batch 1000 --no-gradients --seeds 2 --no-plots",
        "propagation.WORTH_MERGING = weights.WORTH_MERGING = 2**62",
    ),
    ("slopes from values", "sigmoid tanh --width 32 --batch 256 --no-plots", "scale._WORTH_REUSING = 2**62"),
    (
        "Cholesky in place of QR",
        "tanh --depth 100 --width 1000 --batch 64 --seeds 2 --no-plots",
        "weights._GRAM_NUMBERS = 2**62",
    ),
    (
        "one seed on several cores",
        "tanh --depth 60 --batch 1000 --seeds 1 --no-plots",
        "spare = workers.spare_cores; propagation.spare_cores = lambda cores: spare(1)",
    ),
    ("long tapes", "sigmoid tanh --depth 20000 --width 16 --seeds 1 --no-plots", "tasks._SHARE_OF_FREE = 0"),
    ("long tapes, for large batches", "tanh --depth 100 --batch 1000 --seeds 1 --no-plots", "tasks._SHARE_OF_FREE = 0"),
    (
        "a worker for a deep stack's theory",
        "sigmoid tanh --depth 20000 --width 16 --seeds 1 --no-plots",
        "ensemble._LONG_PREDICTION = 2**62",
    ),
    ("freed memory, kept for reuse", "sigmoid tanh --no-plots", "heap._BLOCKS = 1"),
    ("the same, for large batches", "sigmoid tanh --width 32 --batch 256 --no-plots", "heap._BLOCKS = 1"),
]
SCRIPT = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from actlab.cli import main
from actlab.network import activation_at_scale as scale
from actlab.simulation import ensemble, heap, propagation, tasks, weights, workers
{}
main()
"""


def seconds(arguments, change):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-c", SCRIPT.format(change), "compare", *arguments.split(), "--out", f"{folder}/out"]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start


print("| Shortcut | `actlab compare` | With it | Without it, over that |\n|---|---|---|---|")
for name, arguments, change in SHORTCUTS:
    if any(word in name for word in sys.argv[1:] or [""]):
        pairs = [(seconds(arguments, ""), seconds(arguments, change)) for _ in range(5)]
        with_it, without = map(min, zip(*pairs, strict=True))
        print(f"| {name} | `{arguments}` | {with_it:.2f} s | {without / with_it:.2f}x |", flush=True)
