"""Train `actlab tune --emit torch` code in real PyTorch, beside torch.nn.init and, if installed, dks.

    python benchmarks/tuning.py [--depth 100] [ACTIVATION ...]

Width 64, standardised inputs, a fifth held out, Adam, batch 64, 10 epochs, the median of 3 seeds.
The rate is 3e-4 at depth 100, and otherwise the one that `tune` gives.
"""

import argparse
import importlib.util
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import actlab
from actlab.data.datasets import spirals

MODULES = {
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "softsign": nn.Softsign,
}
DKS_NAMES = {"gelu": "gelu_exact", "relu": "leaky_relu"}
WIDTH = 64


def accuracy(build, data, rate, seed):
    features, labels = data
    torch.manual_seed(seed)
    order = np.random.RandomState(seed).permutation(len(labels))
    held, fitted = order[: len(order) // 5], torch.tensor(order[len(order) // 5 :])
    spread = features[fitted].std(axis=0)
    x = torch.tensor((features - features[fitted].mean(axis=0)) / np.where(spread, spread, np.inf)).float()
    y = torch.tensor(labels)
    model = build(x.shape[1], int(y.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    for _ in range(10):
        for rows in fitted[torch.randperm(len(fitted))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return (model.eval()(x[held]).argmax(dim=1) == y[held]).float().mean().item()


def plain(activation, draw, depth):
    def build(features, classes):
        linears = [
            nn.Linear(a, b) for a, b in zip([features] + [WIDTH] * depth, [WIDTH] * depth + [classes], strict=True)
        ]
        for linear in linears:
            draw(linear.weight)
            nn.init.zeros_(linear.bias)
        return nn.Sequential(*(part for linear in linears[:-1] for part in (linear, activation())), linears[-1])

    return build


def torch_init(name, depth):
    gain = nn.init.calculate_gain({"softsign": "tanh"}.get(name, name if name in ("sigmoid", "tanh") else "relu"))
    return plain(MODULES[name], lambda weight: nn.init.normal_(weight, std=gain / weight.shape[1] ** 0.5), depth)


def dks(name, depth):
    from dks.pytorch import activation_transform, parameter_sampling_functions

    name = DKS_NAMES.get(name, name)
    options = {"method": "DKS", "max_slope_func": lambda slope: slope**depth}
    if name == "leaky_relu":

        def compose(value, function):
            for _ in range(depth):
                value = function(value)
            return value

        options = {"method": "TAT", "subnet_max_func": compose}
    function = activation_transform.get_transformed_activations([name], **options)[name]
    module = type("Transformed", (nn.Module,), {"forward": lambda self, x: function(x)})
    return plain(module, parameter_sampling_functions.scaled_uniform_orthogonal_, depth)


def row(name, depth, peers):
    torch.set_num_threads(1)
    result, code = actlab.tune(name, depth=depth, width=WIDTH, workers=1), {}
    exec(result.to_torch(), code)
    rate, digits = 3e-4 if depth == 100 else result.tuning["learning_rate"], load_digits(return_X_y=True)

    def median(build, data):
        return f"{statistics.median(accuracy(build, data, rate, seed) for seed in range(3)):.1%}"

    cells = [median(code["build"], digits), median(code["build"], spirals())]
    if peers:
        has_dks = importlib.util.find_spec("dks") and name not in ("silu", "mish")  # its PyTorch side has neither
        cells += [median(torch_init(name, depth), digits), median(dks(name, depth), digits) if has_dks else "-"]
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("activations", nargs="*", default=list(MODULES))
    parser.add_argument("--depth", type=int, default=100)
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    print(
        "| | actlab, digits | actlab, spirals |" + ("" if given.no_peers else " torch.nn.init, digits | dks, digits |")
    )
    with ProcessPoolExecutor() as pool:
        for line in [pool.submit(row, name, given.depth, not given.no_peers) for name in given.activations]:
            print(line.result(), flush=True)
