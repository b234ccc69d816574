"""Whether the best rate moves with the width as `trial --over` says. It needs scikit-learn and mup.

    python benchmarks/widths.py

Each model is trained with Adam on fresh batches of digits, at rates a factor of two apart. The best rate is the
lowest point of a parabola through the least training loss and its two neighbours.
"""

import math

import mup
import numpy as np
import torch
import torch.nn.functional as F
from rates import batches, digits
from torch import nn

import actlab

WIDTHS, STEPS, SEEDS = [32, 64, 128, 256, 512], 60, 2
RATES = [2.0**power for power in range(-12, -2)]


def build(width, is_mup, rate=1e-3):
    def layers(width):
        head = (mup.MuReadout if is_mup else nn.Linear)(width, 10)
        hidden = (part for inputs in (64, width, width) for part in (nn.Linear(inputs, width), nn.ReLU()))
        return nn.Sequential(*hidden, head)

    model, (x, y) = layers(width), batches(digits()[1], 1)[0]
    if is_mup:
        mup.set_base_shapes(model, layers(WIDTHS[0]), delta=layers(WIDTHS[1]))
    optimiser = (mup.MuAdam if is_mup else torch.optim.Adam)(model.parameters(), lr=rate, fused=True)
    return model, x, lambda logits: F.cross_entropy(logits, y), optimiser


def training_loss(width, is_mup, rate, seed):
    torch.manual_seed(seed)
    model, _, _, optimiser = build(width, is_mup, rate)
    losses = []
    for x, y in batches(digits()[1], STEPS):
        optimiser.zero_grad()
        losses.append(F.cross_entropy(model(x), y))
        losses[-1].backward()
        optimiser.step()
    return float(torch.stack(losses[STEPS // 2 :]).detach().mean())


def best_rate(width, is_mup):
    losses = [np.mean([training_loss(width, is_mup, rate, seed) for seed in range(SEEDS)]) for rate in RATES]
    at = int(np.clip(np.argmin(losses), 1, len(RATES) - 2))
    curvature, slope, _ = np.polyfit(np.log(RATES[at - 1 : at + 2]), np.log(losses[at - 1 : at + 2]), 2)
    return math.exp(-slope / (2 * curvature))


torch.set_num_threads(1)
torch.set_flush_denormal(True)
for name, is_mup in (("With the mup package", True), ("Without muP", False)):
    trial = actlab.trial(build, args={"is_mup": is_mup}, over={"width": WIDTHS})
    print(f"{name}: carries_over is {trial.carries_over}. {' '.join(trial.notes)}")
    best = [best_rate(width, is_mup) for width in WIDTHS]
    power = np.polyfit(np.log(WIDTHS), np.log(best), 1)[0]
    print(f"  The best rates are {', '.join(f'{each:.2g}' for each in best)}: width ** {power:.2f}", flush=True)
