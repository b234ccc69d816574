"""How often `actlab check` fails when only rounding differs, and passes a 0.1% change of gain.

    python benchmarks/false_alarms.py [--configs 240]

Random configs are kept if some of their numbers aren't reproducible. They are then checked by a process
with NumPy's vector instructions off and another BLAS kernel. Needs an x86 machine with AVX-512.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import actlab

MACHINES = {
    "no AVX-512, Haswell BLAS": {
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Haswell",
    },
    "no AVX, Nehalem BLAS": {
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Nehalem",
    },
}
STACKS = [
    *({"activation": name, "gain": gain} for name in ("tanh", "erf", "sin", "hard_tanh") for gain in (2, 3, 5)),
    {"activation": "softsign", "gain": 6},
    {"activation": "sigmoid", "gain": 30},
    {"activation": "relu6", "gain": 4},
    {"activation": "relu", "norm": "batch"},
    {"activation": "gelu", "norm": "batch"},
    {"activation": "selu", "norm": "layer", "gain": 2},
    {"activation": "tanh", "gain": 4, "dropout": 0.1},
    {"activation": "sin", "gain": 2, "residual": 0.5},
]


def write_if_chaotic(index, folder):
    """Gives whether a small change of gain was caught; None for a config that isn't chaotic."""
    pick = random.Random(index).choice
    stack = pick(STACKS)
    config = {
        "name": str(index),
        "activations": [{**stack, "label": "s"}],
        "init": pick(["xavier_normal", "xavier_uniform", "orthogonal"]),
        "depth": pick([100, 200, 400]),
        "width": pick([16, 32, 64, 100]),
        "batch": pick([2, 8] if stack.get("norm") == "batch" else [1, 2, 8]),
        "seeds": pick([1, 2, 3, 8]),
        "bias_std": pick([0, 0.1]),
        "seed": 100 * index,
    }
    actlab.check(config, baselines=folder, update=True, workers=1)
    if not actlab.check(config, baselines=folder, workers=1).configs[0].by_spread:
        return None
    Path(folder, f"{index}.yaml").write_text(json.dumps(config))
    if "norm" in stack:
        return "blind"  # a norm undoes a change of gain, so there is nothing to catch
    changed = [{**stack, "label": "s", "gain": stack["gain"] * 1.001}]
    return not actlab.check(config, baselines=folder, workers=1, activations=changed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, default=240)
    wanted, caught, tried = parser.parse_args().configs, [], 0
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as pool:
        while missing := wanted - len(caught):
            found = pool.map(write_if_chaotic, range(tried, tried := tried + missing), [folder] * missing)
            caught += [each for each in found if each is not None]
        print(
            f"{wanted} chaotic configs of {tried}. Gain changes caught: {caught.count(True)}, "
            f"missed: {caught.count(False)}"
        )
        for machine, env in MACHINES.items():
            command = [sys.executable, "-m", "actlab", "check", folder, "--baselines", folder, "--json"]
            configs = json.loads(subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE).stdout)[
                "configs"
            ]
            alarms = [each for each in configs if not each["passed"]]
            print(f"{machine}: {len(alarms)} false alarms in {len(configs)}")
            for each in alarms:
                print(Path(folder, f"{each['name']}.yaml").read_text(), each["changes"])
