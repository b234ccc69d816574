"""The same jobs as careful plain scripts: one process, float64 unless asked, results written as CSV.

    python benchmarks/peers.py numpy --depth 1000 --batch 1 --seeds 1 --out DIR

Each activation is run in turn. With --share, one draw of each matrix serves every activation.
"""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("library", choices=["numpy", "torch", "jax"])
parser.add_argument("--activations", default="sigmoid,tanh")
for name, default in {"depth": 1000, "width": 500, "batch": 8, "seeds": 8}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("no-gradients", "figures", "share", "float32", "train"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--init", default="xavier_normal", choices=["xavier_normal", "xavier_uniform", "orthogonal"])
parser.add_argument("--out", type=Path, required=True)
job = parser.parse_args()
N, DTYPE = job.width, "float32" if job.float32 else "float64"
UNIFORM, ORTHOGONAL = job.init == "xavier_uniform", job.init == "orthogonal"
SCALE = 1 if ORTHOGONAL else (12 / N) ** 0.5 if UNIFORM else N**-0.5
SHOWN = range(0, job.depth, max(1, job.depth // 10))
SLOPES = {"sigmoid": lambda h: h * (1 - h), "tanh": lambda h: 1 - h * h}


def eager(names, normal, matrix, functions, variance):
    """Both passes by hand, which beats autograd here. Gives rows of statistics, and the shown layers."""
    outputs, rows, shown, tape = dict.fromkeys(names, normal((job.batch, N))), [], {}, []
    for layer in range(job.depth):
        w = matrix()
        outputs = {name: functions[name](h @ w * SCALE) for name, h in outputs.items()}
        rows += [(float(h.mean()), float(variance(h))) for h in outputs.values()]
        if job.figures and layer in SHOWN:
            shown |= {(name, layer): np.asarray(h) for name, h in outputs.items()}
        if not job.no_gradients:
            tape.append((w, outputs))
    gradients = dict.fromkeys(names, normal((job.batch, N)))
    for w, outputs in reversed(tape):
        rows += [(0.0, float(variance(g))) for g in gradients.values()]
        gradients = {name: (g * SLOPES[name](outputs[name])) @ w.T * SCALE for name, g in gradients.items()}
    return rows, shown


def with_numpy(names, seed):
    random = np.random.Generator(np.random.SFC64(seed))

    def matrix():
        if not UNIFORM:
            w = random.standard_normal((N, N), DTYPE)
            return np.linalg.qr(w)[0] if ORTHOGONAL else w
        w = random.random((N, N), DTYPE)
        w -= 0.5
        return w

    functions = {"sigmoid": lambda z: 1 / (1 + np.exp(-z)), "tanh": np.tanh}
    return eager(names, lambda shape: random.standard_normal(shape, DTYPE), matrix, functions, np.var)


def with_torch(names, seed):
    import torch

    torch.manual_seed(seed)
    torch.set_default_dtype(getattr(torch, DTYPE))

    def matrix():
        w = torch.empty(N, N)
        return torch.nn.init.orthogonal_(w) if ORTHOGONAL else w.uniform_(-0.5, 0.5) if UNIFORM else w.normal_()

    return eager(names, torch.randn, matrix, {"sigmoid": torch.sigmoid, "tanh": torch.tanh}, torch.var)


compiled = {}


def with_jax(names, seed):
    import jax

    jax.config.update("jax_enable_x64", not job.float32)
    functions = {"sigmoid": jax.nn.sigmoid, "tanh": jax.numpy.tanh}

    def forward(outputs, key):
        w = jax.random.uniform(key, (N, N)) - 0.5 if UNIFORM else jax.random.normal(key, (N, N))
        w = jax.numpy.linalg.qr(w)[0] if ORTHOGONAL else w
        outputs = {name: functions[name](h @ w * SCALE) for name, h in outputs.items()}
        tape = None if job.no_gradients else (w, outputs)
        return outputs, ([(h.mean(), h.var()) for h in outputs.values()], tape, outputs if job.figures else {})

    def backward(gradients, entry):
        w, outputs = entry
        before = {name: (g * SLOPES[name](outputs[name])) @ w.T * SCALE for name, g in gradients.items()}
        return before, [(g.mean(), g.var()) for g in gradients.values()]

    def both(key):
        keys = jax.random.split(key, job.depth + 2)
        x, g = (dict.fromkeys(names, jax.random.normal(each, (job.batch, N))) for each in keys[:2])
        rows, tape, outputs = jax.lax.scan(forward, x, keys[2:])[1]
        return rows + ([] if job.no_gradients else jax.lax.scan(backward, g, tape, reverse=True)[1]), outputs

    rows, outputs = compiled.setdefault(tuple(names), jax.jit(both))(jax.random.key(seed))
    shown = {(name, layer): np.asarray(h)[layer] for name, h in outputs.items() for layer in SHOWN}
    return np.concatenate([np.column_stack(pair) for pair in rows]).tolist(), shown


def draw_histograms(shown):
    from matplotlib.figure import Figure

    for name in {name for name, _ in shown}:
        figure = Figure(figsize=(11, 6))
        for axes, layer in zip(figure.subplots(2, 5).flat, SHOWN, strict=False):
            axes.stairs(*np.histogram(shown[name, layer], 40), fill=True)
            axes.set_title(f"layer {layer}")
        figure.savefig(job.out / f"{name}.png")


def train():
    """`actlab train sigmoid tanh relu:he`: the same data, seeds and rates, one network at a time."""
    import torch
    from torch import nn

    from actlab.data.datasets import spirals
    from actlab.simulation.training import AUTO_RATES

    torch.set_default_dtype(getattr(torch, DTYPE))
    torch.set_num_threads(1)  # faster than two, at this size
    x, y = spirals()
    x, y, rows = torch.tensor((x - x.mean(axis=0)) / x.std(axis=0), dtype=getattr(torch, DTYPE)), torch.tensor(y), []
    held, fitted = torch.randperm(len(y)).tensor_split([len(y) // 5])
    for activation, rate, seed in (
        (a, r, s) for a in (nn.Sigmoid, nn.Tanh, nn.ReLU) for r in AUTO_RATES["sgd"] for s in range(3)
    ):
        torch.manual_seed(seed)
        linears = [nn.Linear(fan_in, 64) for fan_in in [2] + [64] * 9]
        for linear in linears:
            (nn.init.kaiming_normal_ if activation is nn.ReLU else nn.init.xavier_normal_)(linear.weight)
        model = nn.Sequential(*(part for linear in linears for part in (linear, activation())), nn.Linear(64, 3))
        optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, fused=True)
        for _ in range(10):
            for batch in fitted[torch.randperm(len(fitted))].split(64):
                optimizer.zero_grad()
                (loss := nn.functional.cross_entropy(model(x[batch]), y[batch])).backward()
                optimizer.step()
            with torch.no_grad():
                rows.append((loss.item(), (model(x[held]).argmax(dim=1) == y[held]).float().mean().item()))
    return rows


job.out.mkdir(parents=True, exist_ok=True)
table, pictures, every = train() if job.train else [], {}, job.activations.split(",")
for group in [] if job.train else [every] if job.share else [[name] for name in every]:
    for seed in range(job.seeds):
        rows, shown = globals()[f"with_{job.library}"](group, seed)
        table += rows
        pictures |= shown
(job.out / "table.csv").write_text("".join(f"{mean},{variance}\n" for mean, variance in table))
if job.figures:
    draw_histograms(pictures)
