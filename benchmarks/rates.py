"""How often `trial`'s rate is good, beside torch-lr-finder's and a constant. It needs scikit-learn and torch-lr-finder.

    python benchmarks/rates.py [MODELS [SEED]]

Each model is drawn at random, and trained for 200 steps at every rate. A rate is good if the nearest of those gets
nine tenths of the way from the first held-out loss to the best. A model that no rate helps is left out.
"""

import contextlib
import copy
import io
import math
import random
import sys
from collections import Counter
from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import actlab

STEPS, BATCH, TRAINING_ROWS = 200, 32, 1400
RATES = [float(f"{digit}e{power}") for power in range(-5, 1) for digit in (1, 3)]
CONSTANT = {"adam": 3e-3, "sgd": 3e-2}


class Rows(nn.Module):
    """Reads a digit as a sequence of its eight rows."""

    def __init__(self, width, body):
        super().__init__()
        self.first, self.body, self.head = nn.Linear(8, width), body, nn.Linear(8 * width, 10)

    def forward(self, x):
        h = self.body(self.first(x.view(-1, 8, 8)))
        return self.head((h[0] if isinstance(h, tuple) else h).flatten(1))


def stack(width, depth, *after, outputs=10):
    layers = [(nn.Linear(width if at else 64, width), *map(copy.deepcopy, after)) for at in range(depth)]
    return nn.Sequential(*(part for layer in layers for part in layer), nn.Linear(width, outputs))


def convolutions(width, depth):
    channels = width // 4
    layers = [(nn.Conv2d(channels if at else 1, channels, 3, padding=1), nn.ReLU()) for at in range(depth)]
    parts = (part for layer in layers for part in layer)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *parts, nn.Flatten(), nn.Linear(64 * channels, 10))


FAMILIES = {
    "relu": lambda width, depth: stack(2 * width, depth, nn.ReLU()),
    "normed": lambda width, depth: stack(width, 2 * depth, nn.LayerNorm(width), nn.SiLU()),
    "autoencoder": lambda width, depth: stack(width, depth, nn.GELU(), outputs=64),
    "convolutional": convolutions,
    "lstm": lambda width, depth: Rows(width, nn.LSTM(width, width, batch_first=True)),
    "transformer": lambda width, depth: Rows(
        width, nn.TransformerEncoderLayer(width, 2, depth * width, 0.0, batch_first=True)
    ),
}


@cache
def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return ((x - x.mean()) / x.std()).float()[order], y[order]


def batches(targets, count=STEPS):
    rows = torch.randint(TRAINING_ROWS, (count, BATCH), generator=torch.Generator().manual_seed(0))
    return [(digits()[0][each], targets[each]) for each in rows]


def held_out_loss(model, loss, targets, optimiser=None):
    for x, y in batches(targets) if optimiser else ():
        optimiser.zero_grad()
        if not (value := loss(model(x), y)).isfinite():
            return math.inf
        value.backward()
        optimiser.step()
    with torch.no_grad():
        return float(loss(model(digits()[0][TRAINING_ROWS:]), targets[TRAINING_ROWS:]).nan_to_num(math.inf))


def with_optimiser(model, name, rate):
    model = copy.deepcopy(model)
    kind, options = (torch.optim.Adam, {}) if name == "adam" else (torch.optim.SGD, {"momentum": 0.9})
    return model, kind(model.parameters(), rate, fused=True, **options)


def range_test(model, name, loss, targets):
    """Return torch-lr-finder's suggestion: the rate at which the smoothed loss falls most steeply."""
    import matplotlib.pyplot as plt
    from torch_lr_finder import LRFinder

    finder = LRFinder(*with_optimiser(model, name, 1e-7), loss)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        finder.range_test(torch.utils.data.DataLoader(batches(targets, 100), None), end_lr=10, num_iter=100)
        plotted = finder.plot(ax=plt.Figure().subplots())
    return plotted[1] if isinstance(plotted, tuple) else None


def score(seed):
    """Return whether each method's rate is good for one random model, and the trial's steps."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    family, name, factor = draw.choice(list(FAMILIES)), draw.choice(list(CONSTANT)), draw.choice([0.1, 1, 1, 30])
    model, gain = FAMILIES[family](draw.choice([16, 32, 64]), draw.choice([1, 2, 3])), draw.choice([0.5, 1, 1, 3])
    for weight in model.parameters():
        weight.data *= gain if weight.ndim > 1 else 1
    targets, function = (digits()[0], F.mse_loss) if family == "autoencoder" else (digits()[1], F.cross_entropy)

    def loss(output, y):
        return factor * function(output, y)

    trained = {rate: with_optimiser(model, name, rate) for rate in RATES}
    start = held_out_loss(model, loss, targets)
    falls = {rate: start - held_out_loss(each, loss, targets, steps) for rate, (each, steps) in trained.items()}
    if max(falls.values()) < 0.05 * start:
        return {}
    x, y = batches(targets, 1)[0]
    trial = actlab.trial(model, x, loss=lambda output: loss(output, y), optimizer=name)
    chosen = {
        "trial": trial.rate,
        "torch-lr-finder": range_test(model, name, loss, targets),
        "constant": CONSTANT[name],
    }
    nearest = {key: rate and min(RATES, key=lambda each: abs(math.log(each / rate))) for key, rate in chosen.items()}
    good = [rate for rate, fall in falls.items() if fall >= 0.9 * max(falls.values())]
    print(f"{seed}, {family}, {name}: good are {good}; {nearest}", file=sys.stderr)
    return {"models": 1, **{key: rate in good for key, rate in nearest.items()}, "trial's steps": trial.step_count}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    count, first = (*map(int, sys.argv[1:]), *(60, 1000)[len(sys.argv) - 1 :])
    totals = Counter()
    for seed in range(first, first + count):
        totals.update(score(seed))
    print(dict(totals))
