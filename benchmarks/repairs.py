"""Whether models train after `fix`, and after LSUV and AnyInit. It needs mlxtend, torchvision, lsuv and anyinit.

python benchmarks/repairs.py [failing | trained | others | peers]
"""

import contextlib
import io
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from train_models import TRAINS, digits, sgd_accuracy

import actlab

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import reported_faults
from model_family import build
from support import DATA, read_csv

TABLES = ("models.csv", "models-held-out.csv")


def with_fix(model, x):
    """Each of these gives whether it changed the model."""
    repair = actlab.fix(model, x)
    repair.apply(model)
    return bool(repair.edits)


def with_lsuv(model, x):
    from lsuv import lsuv_with_singlebatch

    lsuv_with_singlebatch(model, x, verbose=False)
    return True


def with_anyinit(model, x):
    import anyinit

    anyinit.initialize(model, "empirical", x, seed=0)
    return True


def outcome(row, method):
    """Only a model that was edited is trained again, so the others are counted apart."""
    model = build(row)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            changed = method(model, digits()[0][:64])
    except Exception:
        if method is with_fix:
            raise
        return "raised an error"
    if not changed:
        return "not edited"
    return "edited, and trains" if sgd_accuracy(model) >= TRAINS else "edited, and fails"


def score(label, methods, tables=TABLES):
    for table in tables:
        rows = [row for row in read_csv(DATA / table) if row["trains"] == label]
        for method in methods:
            counts = Counter(outcome(row, method) for row in rows)
            print(f"{table}, trains={label}, {method.__name__}, of {len(rows)}: {dict(counts)}", flush=True)


def enlarged(network, channels):
    """For 14 x 14 digits."""
    return nn.Sequential(nn.Upsample(32), nn.Conv2d(1, channels, 1).requires_grad_(False), network)


def resnet_without_norm():
    import torchvision

    network = torchvision.models.resnet50(num_classes=10, norm_layer=lambda channels: nn.Identity())
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)  # each block then doubles the variance
    return enlarged(network, 3)


def vgg_without_norm():
    return nn.Sequential(nn.Upsample(32), reported_faults.vgg_without_norm()[0])


def last_loss(model, batch, steps=300):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9), []
    for _ in range(steps):
        x, y = batch()
        losses.append(loss := F.cross_entropy(model(x).flatten(0, -2), y.flatten()))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return f"a loss of {losses[0].item():.2f}, then {torch.stack(losses[-20:]).mean().item():.2f}"


def copy_tokens(vocabulary, length):
    tokens = torch.randint(vocabulary, (16, length))
    return tokens, tokens


def first_sign():
    x = torch.randn(64, 50, 4)
    x[:, 1:, 0] = 0
    return x, (x[:, 0, 0] > 0).long()


def some_digits():
    x, y = reported_faults.digits()
    rows = torch.randint(len(y), (64,))
    return x[rows].flatten(1), y[rows]


def others():
    for make in (vgg_without_norm, resnet_without_norm):
        torch.manual_seed(0)
        before = sgd_accuracy(model := make())
        with_fix(model, digits()[0][:32])
        print(f"{make.__name__}: {before:.0%} before, {sgd_accuracy(model):.0%} after", flush=True)
    tasks = {
        "lm_head_too_large": partial(copy_tokens, 1000, 16),
        "post_norm_deep": partial(copy_tokens, 20, 16),
        "lora_both_zero": some_digits,
        "lstm_forget_bias": first_sign,
        "nan_in_head": lambda: (tokens := torch.randint(100, (32, 8)), tokens[:, 0] % 2),
    }
    for name, batch in tasks.items():
        make = getattr(reported_faults, name)
        with_fix(*(fixed := make()))
        print(f"{name}: {last_loss(make()[0], batch)} before; {last_loss(fixed[0], batch)} after", flush=True)


PARTS = {
    "failing": partial(score, "false", [with_fix]),
    "trained": partial(score, "true", [with_fix]),
    "others": others,
    "peers": partial(score, "false", [with_lsuv, with_anyinit], TABLES[:1]),
}
torch.set_num_threads(1)
torch.set_flush_denormal(True)
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
